//! Tasks that go to another node.

use rustix::process::Signal;
use serde_json::json;

use crate::opencode::{OpenCode, task};
use crate::support::{World, eventually, finish, signal};

#[test]
fn a_shared_project_takes_tasks_and_their_ends_arrive_as_mail() {
    let world = World::new();
    let [alice, bob] = world.mesh(["alice", "bob"]);
    let mock = OpenCode::serving(&alice, &["api"]);
    alice.with("OPENCODE_SERVER_PASSWORD", "pw").ok(&["roster", "share", "api"]);
    assert_eq!(alice.column(&["roster"], "projects", "shared"), ["true"]);
    let listed = &bob.json(&["roster"])["projects"][0];
    assert!(listed["path"].is_null());
    let id = task(&bob, &format!("api@{}", listed["node"].as_str().unwrap()));
    assert_eq!(mock.state().authorizations.last().unwrap(), "Basic b3BlbmNvZGU6cHc=");

    mock.ask(&id, json!([{ "question": "Which schema?" }]));
    assert!(bob.ok(&["wait"]).contains("is blocked, and asks: \"Which schema?\""));
    assert_eq!(bob.json(&["task", "api", "the second", "--session", &id])["mode"], "question-reply");
    mock.ask_permission(&id, "make deploy");
    assert!(bob.ok(&["wait"]).contains("permission for bash: make deploy"));
    bob.fails(1, &["task", "--session", &id, "--allow"], "only the machine that owns");
    alice.ok(&["task", "--session", &id, "--allow"]);

    alice.end_node(Signal::KILL);
    mock.reply(&id, "it is done", json!({}));
    alice.ok(&["status"]);
    assert!(bob.ok(&["wait"]).contains(&format!("is complete: \"do it\". Read it with `bus result {id}`")));
    assert_eq!(bob.json(&["result", &id])["text"], "it is done");
    assert_eq!(bob.column(&["status"], "tasks", "state"), ["complete"]);
    let told = ["started", "blocked", "resumed", "blocked", "resumed", "completed"].map(|what| format!("task.{what}"));
    assert_eq!(bob.column(&["events", "--type", "task."], "events", "type"), told);

    bob.ok(&["task", "--session", &id, "once more"]);
    mock.reply(&id, "", json!({ "error": { "name": "APIError", "data": { "message": "no credit" } } }));
    assert!(bob.ok(&["wait"]).contains("failed: \"APIError: no credit\""));
}

#[test]
fn what_is_not_shared_with_a_node_is_out_of_its_reach() {
    let world = World::new();
    let [alice, bob, carol] = world.mesh(["alice", "bob", "carol"]);
    let mock = OpenCode::serving(&alice, &["api", "secret"]);
    let private = task(&alice, "secret");
    bob.sees(&["status"], &private);
    bob.fails(1, &["task", "api@alice", "go"], "is shared with you");
    alice.with("BUS_SESSION", "an agent").fails(1, &["roster", "share", "api"], "an agent's session");
    alice.ok(&["roster", "share", "api", "--with", "bob"]);
    let (own, bobs) = (task(&alice, "api"), task(&bob, "api"));
    mock.state().sessions.push(json!({ "id": "ses_by_hand", "directory": world.root.join("项目 api") }));
    carol.sees(&["status"], &bobs);
    bob.sees(&["status"], &own);
    assert_eq!(
        [bob.column(&["roster"], "projects", "name"), carol.column(&["roster"], "projects", "name")],
        [vec!["api"], vec![]]
    );
    assert_eq!(
        mock.state().sessions[2]["permission"][1],
        json!({ "permission": "bus_task", "pattern": "*", "action": "deny" })
    );

    let posted = mock.state().posted.len();
    bob.fails(1, &["task", "secret", "go"], "no project \"secret\"");
    carol.fails(1, &["task", "api@alice", "go"], "is shared with you");
    bob.fails(1, &["task", "--session", &own, "go"], "not started through the bus");
    let is_barred = |site: &crate::support::Site, session: &str| {
        assert_eq!(site.json(&["status", session])["state"], "not_found");
        assert_eq!(site.json(&["wait", session])["sessions"][0]["state"], "not_found");
        site.fails(1, &["result", session], "cannot find");
        site.fails(1, &["task", "--session", session, "--abort"], "cannot find");
    };
    [(&bob, private.as_str()), (&bob, "ses_by_hand"), (&carol, &bobs)]
        .into_iter()
        .for_each(|(site, session)| is_barred(site, session));
    let mut by_library = meshbus::Client::open(&bob.dir).unwrap();
    let asked = meshbus::api::AskOwner {
        node: serde_json::from_value(alice.node_id().into()).ok(),
        errand: meshbus::api::Errand::Result("ses_by_hand".into()),
    };
    assert!(by_library.call(asked).unwrap_err().message.contains("not started through the bus"));
    assert_eq!(mock.state().posted.len(), posted);

    alice.write("spacebus.json", alice.read("spacebus.json").replace("项目 api", "项目 secret"));
    task(&bob, "api");
    assert_eq!(mock.state().sessions[4]["directory"], json!(world.root.join("项目 api")));
    alice.ok(&["roster", "unshare", "api"]);
    is_barred(&bob, &bobs);
    alice.ok(&["task", "--session", &bobs, "--abort"]);
}

#[test]
fn a_retried_task_starts_once_and_an_offline_owner_is_named() {
    let world = World::new();
    let [bob, alice] = world.mesh(["bob", "alice"]);
    let mock = OpenCode::serving(&alice, &["api"]);
    alice.ok(&["roster", "share", "api"]);
    // The owner goes silent with the task in hand, and the caller's node dies before the answer.
    let (held, owner) = (mock.state(), alice.running_pid().unwrap());
    let sending = bob.spawn(&["task", "api@alice", "go"]);
    eventually("the owner has begun", || {
        std::fs::read(alice.store().join("bus.db-wal"))
            .is_ok_and(|log| memchr::memmem::find(&log, b"sent\x91").is_some())
    });
    bob.end_node(Signal::KILL);
    drop(held);
    let first = finish(sending);
    assert!(first.code == 0 || bob.ok(&["task", "api@alice", "go"]).contains("ses_1"), "{first:?}");
    assert_eq!(mock.posts_to("prompt_async").len(), 1);

    signal(owner, Signal::KILL);
    eventually("the link is lost", || bob.column(&["peers"], "nodes", "online")[1] == "false");
    for command in [&["task", "api@alice", "go"][..], &["task", "api", "go"], &["status", "ses_1"], &["wait", "ses_1"]]
    {
        bob.fails(1, command, "is offline");
    }
}

#[test]
fn one_wait_covers_several_machines_and_a_name_must_be_unique() {
    let world = World::new();
    let [alice, bob, carol] = world.mesh(["alice", "bob", "carol"]);
    let mocks = [&alice, &bob].map(|site| OpenCode::serving(site, &["api"]));
    [&alice, &bob].into_iter().for_each(|site| drop(site.ok(&["roster", "share", "api"])));
    carol.fails(1, &["task", "api", "go"], "several nodes share");
    mocks[1].state().sessions.push(json!({}));
    let [far, near] = ["api@alice", "api"].map(|project| task(&bob, project));
    for (mock, session, states) in
        [(&mocks[0], &far, ["running", "complete"]), (&mocks[1], &near, ["complete", "complete"])]
    {
        let waiting = bob.spawn(&["wait", &near, &far]);
        mock.reply(session, "done", json!({}));
        assert_eq!(finish(waiting).code, 0);
        assert_eq!(bob.column(&["wait", &near, &far], "sessions", "state"), states);
    }
    eventually("both ends are mail", || bob.ok(&["sync", "--peek"]).matches("is complete").count() == 2);
}
