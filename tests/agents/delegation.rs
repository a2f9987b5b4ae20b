//! Tasks for the real `opencode serve`.

use std::io::{BufRead, BufReader};
use std::time::Instant;

use serde_json::{Value, json};

use crate::clis::Agent;
use crate::support::namespaces::in_namespaces;
use crate::support::{Site, World, eventually, finish};

/// A project in which shell commands need permission, in `owner`'s roster.
fn project(world: &World, owner: &Site, dir: &Site) -> Agent {
    let opencode = Agent::new(world, dir, "opencode");
    dir.write("opencode.json", json!({ "permission": { "bash": "ask" } }).to_string());
    owner.write(
        "spacebus.json",
        json!({ "server": { "managed": {} }, "projects": [{ "name": "api", "path": dir.dir }] }).to_string(),
    );
    opencode
}

/// When the server next says that a reply is complete, as a listener of its own hears it.
fn when_complete(opencode: &Agent, owner: &Site) -> std::thread::JoinHandle<Instant> {
    let log = std::path::PathBuf::from(owner.json(&["server", "status"])["log"].as_str().unwrap());
    let server: Value = std::fs::read_to_string(log.with_file_name("discovery.json")).unwrap().parse().unwrap();
    let password =
        data_encoding::BASE64.encode(format!("opencode:{}", server["password"].as_str().unwrap()).as_bytes());
    let request = ureq::get(format!("{}/event", server["url"].as_str().unwrap()))
        .query("directory", opencode.site.dir.to_str().unwrap());
    let stream = BufReader::new(
        request.header("authorization", format!("Basic {password}")).call().unwrap().into_body().into_reader(),
    );
    let is_end = |line: &String| line.contains("\"message.updated\"") && line.contains("\"completed\"");
    std::thread::spawn(move || stream.lines().map(Result::unwrap).find(is_end).map(|_| Instant::now()).unwrap())
}

/// Takes a task through a question, a permission, its result, a failure, a rejection and an abort.
fn every_state(opencode: &Agent, caller: &Site, owner: &Site) {
    let id = caller.json(&["task", "api", "add a greeting"])["sessionId"].as_str().unwrap().to_owned();
    let steer = |site: &Site, words: &[&str]| site.json(&[&["task", "--session", &id], words].concat())["mode"].take();
    let waited = || caller.json(&["wait", &id])["sessions"][0].take();
    let step = opencode.step().has_heard("add a greeting");
    assert_eq!(caller.json(&["status", &id])["state"], "running");
    step.call((
        "todowrite".into(),
        json!({ "todos": [{ "content": "greet", "status": "in_progress", "priority": "high" }] }),
    ));
    let part =
        |question| json!({ "question": question, "header": "Pick", "options": [{ "label": "A", "description": "a" }] });
    let question = || ("question".to_owned(), json!({ "questions": [part("Which tongue?"), part("Which file?")] }));
    opencode.step().call(question());
    assert_eq!(waited()["pending"]["text"], "Which tongue?\nWhich file?");
    assert_eq!(caller.json(&["status", &id])["todos"][0]["content"], "greet");
    assert_eq!(steer(caller, &["--answer", "Welsh", "--answer", "A"]), "question-reply");

    opencode.step().has_heard("Welsh").call(opencode.shell("echo shwmae > greeting"));
    assert_eq!(waited()["pending"]["text"], "bash: echo shwmae > greeting");
    assert!(!opencode.site.dir.join("greeting").exists());
    assert_eq!(steer(owner, &["--allow"]), "allowed");
    let (step, waiting) = (opencode.step(), caller.spawn(&["wait", &id]));
    // Long enough for the wait to be following the stream, so that the figure below is that of an event.
    std::thread::sleep(std::time::Duration::from_millis(1500));
    let event = when_complete(opencode, owner);
    step.finish();
    assert!(finish(waiting).out.contains("complete"));
    let returned = Instant::now();
    eprintln!(
        "the wait returned {:?} after the server's event",
        returned.saturating_duration_since(event.join().unwrap())
    );
    let result = caller.json(&["result", &id]);
    assert_eq!(
        [&result["text"], &result["diff"]["source"], &result["diff"]["files"][0]["file"]],
        ["Finished.", "turns", "greeting"]
    );
    assert!(result["diff"]["files"][0]["patch"].as_str().unwrap().contains("+shwmae"));

    let fails_with = |cause: &str| {
        let status: Value = waited();
        assert!(status["state"] == "failed" && status["detail"].as_str().unwrap().contains(cause), "{status}");
    };
    assert_eq!(steer(caller, &["now in French"]), "follow-up");
    assert_eq!(caller.json(&["status", &id])["state"], "running");
    opencode.step().has_heard("now in French").fail("out of credit");
    fails_with("out of credit");
    for (call, decision, cause) in
        [(opencode.shell("true"), "--reject", "rejected permission"), (question(), "--abort", "Aborted")]
    {
        steer(caller, &["try again"]);
        opencode.step().call(call);
        assert_eq!(waited()["state"], "blocked");
        steer(caller, &[decision]);
        fails_with(cause);
    }
}

#[test]
#[ignore = "needs root and the agent CLIs"]
fn on_one_machine_with_no_bus() {
    in_namespaces(|| {
        let world = World::new();
        let opencode = project(&world, &world.site("seed"), &world.clone_repo("项目 one"));
        let caller = opencode.site.cd("../seed");
        every_state(&opencode, &caller, &caller);

        caller.ok(&["server", "stop"]);
        opencode.site.write("opencode.json", json!({ "model": "mock/nope" }).to_string());
        let id = caller.json(&["task", "api", "go"])["sessionId"].as_str().unwrap().to_owned();
        assert!(caller.ok(&["wait", &id]).contains("Model not found: mock/nope"));
        assert!(caller.ok(&["status", &id]).contains("Model not found: mock/nope"));
        caller.ok(&["server", "stop"]);
        let processes = finish(caller.program("sh").args(["-c", "cat /proc/[0-9]*/comm"]).spawn().unwrap()).out;
        assert!(!processes.contains("opencode") && !processes.contains("bus"), "{processes}");
    });
}

#[test]
#[ignore = "needs root and the agent CLIs"]
fn from_a_second_node_under_the_buss_locks() {
    in_namespaces(|| {
        let world = World::new();
        let [bob, owner] = world.mesh(["bob", "owner"]);
        let opencode = project(&world, &owner, &owner);
        opencode.site.ok(&["roster", "share", "api", "--with", "bob"]);
        opencode.site.ok(&["server", "start"]);
        every_state(&opencode, &bob, &owner);

        bob.sees(&["sync"], "Aborted");
        bob.ok(&["lock", "src/a.rs"]);
        bob.ok(&["task", "api@owner", "edit it"]);
        let step = opencode.step();
        assert!(step.everything().contains("\"bus_lock\"") && !step.everything().contains("\"bus_task\""));
        step.call(opencode.write("src/a.rs", "mine\n"));
        opencode.step().has_heard("locked by bob").finish();
        assert!(bob.ok(&["wait"]).contains("is complete"));
        eventually("its agent leaves with the task", || bob.column(&["peers"], "agents", "name") == ["bob", "owner"]);
        assert_eq!(owner.read("src/a.rs"), "one\ntwo\nthree\n");
    });
}

#[test]
#[ignore = "needs root and the agent CLIs"]
fn as_tools_inside_opencode() {
    in_namespaces(|| {
        let world = World::new();
        let workspace = world.site("seed");
        let mut boss = Agent::new(&world, &workspace, "opencode");
        workspace.write("spacebus.json", json!({ "server": { "managed": {} }, "projects": [{ "name": "api", "path": world.clone_repo("api").dir }] }).to_string());
        boss.prompt(false);
        boss.step().call(("bus_registry".into(), json!({ "action": "list" })));
        boss.step().has_heard("rosters").call(("bus_roster".into(), json!({})));
        boss.step().has_heard("api").call(("bus_task".into(), json!({ "project": "api", "prompt": "the errand" })));
        // Both sessions call the one model, in either order.
        let mut steps = [boss.step(), boss.step()];
        steps.sort_by_key(|step| step.news().contains("ses_"));
        let [worker, step] = steps;
        worker.has_heard("the errand").finish();
        let id = format!(
            "ses_{}",
            step.news().split("ses_").nth(1).unwrap().split(|c: char| !c.is_alphanumeric()).next().unwrap()
        );
        step.call(("bus_wait".into(), json!({ "sessionIds": [id] })));
        boss.step().has_heard("complete").call(("bus_status".into(), json!({ "sessionId": id })));
        boss.step().has_heard("complete").call(("bus_result".into(), json!({ "sessionId": id })));
        boss.step().has_heard("Finished.").finish();
        boss.exits();
        eventually("the server outlives its caller", || boss.site.json(&["server", "status"])["running"] == true);
    });
}
