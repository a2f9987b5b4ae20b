//! Tasks on one machine, with no bus.

use std::time::Duration;

use meshbus::api::{Mode, Task, TaskState};
use meshbus::delegate::{Context, Workspace};
use serde_json::{Value, json};

use crate::mcp::Mcp;
use crate::opencode::{OpenCode, task, write_roster};
use crate::support::{Site, World, eventually, finish};

fn state(site: &Site, session: &str) -> Value {
    site.json(&["status", session])["state"].take()
}

/// Waits until a waiting command has looked at its session again, twice over.
fn looks_again(mock: &OpenCode) {
    let before = mock.state().looks;
    eventually("it looks again", || mock.state().looks > before + 1);
}

#[test]
fn accepted_is_not_complete_until_the_reply_exists() {
    let world = World::new();
    let site = world.site("seed");
    let mock = OpenCode::serving(&site, &["api"]);
    let sent = site.json(&["task", " API ", "do", "it"]);
    assert_eq!([&sent["sessionId"], &sent["project"], &sent["mode"]], ["ses_1", "api", "new"]);
    assert_eq!(mock.state().sessions[0]["directory"], json!(world.root.join("项目 api")));
    site.fails(1, &["result", "ses_1"], "still running");
    let timed_out = site.run(&["wait", "ses_1", "--timeout", "0"]);
    assert!(timed_out.code == 4 && timed_out.out.contains("not started yet"), "{timed_out:?}");

    let mut waiting = site.spawn(&["wait", "ses_1"]);
    for busy in [vec![], vec!["ses_1".into()], vec![]] {
        mock.state().busy = busy;
        mock.state().emit("session.idle", json!({ "sessionID": "ses_1" }));
        looks_again(&mock);
        assert!(waiting.try_wait().unwrap().is_none());
    }
    mock.reply("ses_1", "all done", json!({}));
    assert!(finish(waiting).out.contains("complete"));

    mock.state().unstored = Some(Vec::new());
    let mut follow_up = site.spawn(&["task", "--session", "ses_1", "api", "and", "more"]);
    eventually("the prompt is accepted", || mock.posts_to("prompt_async").len() == 2);
    looks_again(&mock);
    assert!(follow_up.try_wait().unwrap().is_none(), "the turn before would pass for this one");
    let unstored = mock.state().unstored.take().unwrap();
    assert_eq!(unstored[0]["parts"][0]["text"], "and more");
    mock.state().messages.extend(unstored);
    assert!(finish(follow_up).out.contains("follow-up"));
    assert_eq!(state(&site, "ses_1"), "running");
    mock.state().messages[2]["info"]["time"]["created"] = 0.into();
    assert!(site.ok(&["wait", "ses_1"]).contains("had not started on it"));
    assert!(!site.store().exists());
}

#[test]
fn a_permission_request_blocks_and_only_a_decision_answers_it() {
    let world = World::new();
    let site = world.site("seed");
    let mock = OpenCode::serving(&site, &["api"]);
    let id = task(&site, "api");
    mock.state().busy.push(id.clone());
    mock.state().sessions.push(json!({ "id": "ses_child", "parentID": id }));
    let waiting = site.spawn(&["wait", &id]);
    mock.ask_permission("ses_child", "rm -rf \u{1b}[2J/");
    assert!(finish(waiting).out.contains("blocked  do it\nasks permission for: bash: rm -rf \u{fffd}[2J/"));
    assert_eq!(site.json(&["roster"])["projects"][0]["sessions"][0]["pending"]["requestId"], "per_1");
    site.fails(1, &["task", "--session", &id, "yes"], "words do not give");
    site.fails(1, &["task", "--session", &id, "--allow", "--request", "per_0"], "no such question or request");
    assert!(mock.posts_to("/reply").is_empty());
    assert_eq!(site.json(&["task", "--session", &id, "--allow"])["mode"], "allowed");
    assert_eq!(mock.posts_to("/permission/per_1/reply"), [json!({ "reply": "once" })]);

    mock.reply(&id, "finished, though the status says busy", json!({}));
    assert_eq!(site.json(&["wait", &id])["sessions"][0]["state"], "complete");
}

#[test]
fn questions_are_answered_part_by_part_and_an_aborted_one_does_not_block() {
    let world = World::new();
    let site = world.site("seed");
    let mock = OpenCode::serving(&site, &["api", "web"]);
    let id = task(&site, "api");
    let part = |multiple| json!({ "question": "Which?", "options": [{ "label": "Red" }, { "label": "Blue" }], "multiple": multiple });
    mock.ask(&id, json!([part(false)]));
    site.fails(1, &["task", "web", "red", "--session", &id], "belongs to api");
    assert_eq!(site.json(&["task", "--session", &id, "red"])["mode"], "question-reply");
    mock.ask(&id, json!([part(false), part(true)]));
    site.fails(1, &["task", "--session", &id, "red"], "has 2 parts");
    site.ok(&["task", "--session", &id, "--answer", "green, or red", "--answer", "red, blue"]);
    assert_eq!(
        mock.posts_to("/reply"),
        [json!({ "answers": [["Red"]] }), json!({ "answers": [["green, or red"], ["Red", "Blue"]] })]
    );

    mock.ask(&id, json!([part(false)]));
    mock.reply(&id, "", json!({ "error": { "name": "MessageAbortedError", "data": { "message": "Aborted" } } }));
    let status = site.json(&["status", &id]);
    assert_eq!([&status["state"], &status["detail"]], ["failed", "MessageAbortedError: Aborted"]);
}

#[test]
fn a_wait_outlives_the_event_stream_and_hears_of_a_failure_that_only_an_event_tells() {
    let world = World::new();
    let site = world.site("seed");
    let mock = OpenCode::serving(&site, &["api", "web"]);
    let [one, two] = ["api", "web"].map(|project| task(&site, project));
    let waiting = site.spawn(&["--json", "wait", &one, &two]);
    eventually("it follows both projects", || mock.state().streams.len() == 2);
    mock.state().has_no_stream = true;
    mock.state().break_streams();
    mock.reply(&two, "done", json!({}));
    let waited: Value = finish(waiting).out.parse().unwrap();
    assert_eq!([&waited["sessions"][0]["state"], &waited["sessions"][1]["state"]], ["running", "complete"]);

    let waiting = site.spawn(&["wait", &one]);
    looks_again(&mock);
    mock.state().has_no_stream = false;
    eventually("it follows again", || mock.state().streams.len() == 1);
    mock.state()
        .emit("session.error", json!({ "sessionID": one, "error": { "data": { "message": "Agent not found" } } }));
    assert!(finish(waiting).out.contains("cause: Agent not found"));
}

#[test]
fn a_diff_says_where_it_came_from() {
    let world = World::new();
    let site = world.site("seed");
    let mock = OpenCode::serving(&site, &["api"]);
    let id = task(&site, "api");
    let diffs = |files: &[(&str, &str)]| json!({ "diffs": files.iter().map(|(file, patch)| json!({ "file": file, "patch": patch })).collect::<Vec<_>>() });
    let diff = || {
        let diff = site.json(&["result", &id])["diff"].take();
        json!([
            diff["source"],
            diff["files"].as_array().unwrap().iter().map(|file| [&file["file"], &file["patch"]]).collect::<Vec<_>>()
        ])
    };
    mock.reply(&id, "first", json!({}));
    assert_eq!(diff(), json!(["working-tree", [["dirty", null]]]));
    site.ok(&["task", "--session", &id, "again"]);
    mock.reply(&id, "second", json!({}));
    mock.state().messages[0]["info"]["summary"] = diffs(&[("a", "1"), ("b", "1")]);
    mock.state().messages[2]["info"]["summary"] = diffs(&[("b", "2")]);
    assert_eq!(diff(), json!(["turns", [["a", "1"], ["b", "2"]]]));
    mock.state().sessions[0]["summary"] = diffs(&[("c", "3")]);
    assert_eq!(diff(), json!(["session", [["c", "3"]]]));
    assert!(site.ok(&["result", &id]).contains("said: second"));
}

#[test]
fn bad_rosters_projects_and_sessions_are_named() {
    let world = World::new();
    let site = world.site("seed");
    site.fails(1, &["roster"], "no roster");
    let project = |name: &str| json!({ "name": name, "path": "~/gone" });
    let rosters = [
        (json!({ "projects": [] }).to_string(), "missing field `server`"),
        ("{\n\"server\": {},,".into(), "line 2"),
        (json!({ "server": {}, "projects": [] }).to_string(), "neither"),
        (
            json!({ "server": { "baseUrl": "http://localhost:1", "managed": {} }, "projects": [] }).to_string(),
            "both `baseUrl` and `managed`",
        ),
        (
            json!({ "server": { "baseUrl": "http://192.0.2.1:4096" }, "projects": [] }).to_string(),
            "192.0.2.1 is not loopback",
        ),
        (
            json!({ "server": { "managed": {} }, "projects": [project("a"), project("A ")] }).to_string(),
            "two projects are called",
        ),
        (format!("\u{feff}{}\r\n", json!({ "server": { "managed": {} }, "projects": [project("a")] })), "home/gone"),
    ];
    for (roster, cause) in rosters {
        site.write("spacebus.json", roster);
        site.cd("src").fails(1, &["task", "a", "go"], cause);
    }
    for path in ["spacebus.json", "https://example.org/spacebus.json"] {
        site.with("SPACE_BUS_CONFIG", path).fails(1, &["roster"], "SPACE_BUS_CONFIG is refused");
    }
    let mock = OpenCode::serving(&site, &["api"]);
    site.fails(1, &["task", "nope", "go"], "no project \"nope\"");
    site.fails(1, &["task", "api", " "], "prompt is empty");
    mock.state().sessions.push(json!({ "id": "ses_elsewhere", "directory": "/" }));
    for (session, cause) in
        [("ses_9", "no such session"), ("ses_elsewhere", "no project of this roster"), ("../config", "not the form")]
    {
        assert_eq!(state(&site, session), "not_found");
        assert!(site.ok(&["wait", session]).contains(cause));
        site.fails(1, &["result", session], cause);
    }
    assert!(mock.state().posted.is_empty());
}

#[test]
fn a_server_that_misbehaves_is_named_and_credentials_go_nowhere_else() {
    let world = World::new();
    let elsewhere = OpenCode::start();
    let site = ["HTTP_PROXY", "http_proxy", "ALL_PROXY"]
        .iter()
        .fold(world.site("seed"), |site, name| site.with(name, &elsewhere.url));
    let site = site.with("OPENCODE_SERVER_PASSWORD", "pw").with("OPENCODE_SERVER_USERNAME", "me");
    let mock = OpenCode::serving(&site, &["api"]);
    let answer = |head: &str, body: &str| format!("HTTP/1.1 {head}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let answers = [
        (answer("401 Unauthorized", ""), "refused the password"),
        (answer(&format!("307 Moved\r\nLocation: {}/session", elsewhere.url), ""), "redirect"),
        (answer("200 OK", "<!doctype html>"), "with HTML"),
        (answer("500 Oops", r#"{"_tag":"Oops","message":"disk full"}"#), "Oops: disk full"),
        (String::new(), "hangs"),
    ];
    for (raw, cause) in answers {
        mock.state().only_answer = Some(raw);
        site.fails(1, &["task", "api", "go"], cause);
    }
    assert_eq!(mock.state().authorizations, ["Basic bWU6cHc="; 5]);
    assert!(elsewhere.state().authorizations.is_empty());
    write_roster(&site, json!({ "baseUrl": "http://127.0.0.1:1" }), &["api"]);
    site.fails(1, &["status", "ses_1"], "is not running");
    assert!(site.ok(&["roster"]).contains("is not running"));
}

#[test]
fn the_six_tools_keep_their_names_and_find_the_roster_in_order() {
    let world = World::new();
    let (site, home) = (world.site("seed"), world.site("home"));
    let mock = OpenCode::serving(&site, &["api"]);
    let mut mcp = Mcp::start(&home);
    mcp.refused("bus_roster", json!({}), "no roster");
    mcp.call("bus_registry", json!({ "action": "register", "name": "work", "path": site.dir.join("spacebus.json") }));
    mcp.call(
        "bus_registry",
        json!({ "action": "create", "name": "play", "path": "~/play.json", "server": { "baseUrl": mock.url } }),
    );
    mcp.call("bus_registry", json!({ "action": "add-project", "roster": "play", "project": { "name": "toy", "path": "~", "description": "" } }));
    mcp.call("bus_registry", json!({ "action": "set-default", "name": "play" }));
    let stored: Value = home.read(".config/space-bus/rosters.json").parse().unwrap();
    assert_eq!(json!([stored["version"], stored["default"], stored["rosters"][0]["name"]]), json!([1, "play", "work"]));
    let first = |mcp: &mut Mcp, arguments| mcp.call("bus_roster", arguments)["projects"][0]["name"].take();
    assert_eq!(first(&mut mcp, json!({})), "toy");
    let mut named = Mcp::start(&home.with("SPACE_BUS_CONFIG", "~/../seed/spacebus.json"));
    assert_eq!(first(&mut named, json!({})), "api");
    assert_eq!(named.call("bus_registry", json!({ "action": "use", "roster": "play" }))["rosters"][1]["active"], true);
    assert_eq!([first(&mut named, json!({})), first(&mut named, json!({ "roster": "work" }))], ["toy", "api"]);

    for _retried in 0..2 {
        let sent =
            mcp.call("bus_task", json!({ "project": "toy", "prompt": "go", "sessionId": "", "messageId": "msg_once" }));
        assert_eq!([&sent["sessionId"], &sent["project"], &sent["mode"]], ["ses_1", "toy", "new"]);
    }
    assert_eq!(mock.posts_to("prompt_async").len(), 1);
    assert_eq!(mcp.call("bus_wait", json!({ "sessionIds": ["ses_1"], "timeoutMs": 10 }))["timedOut"], true);
    assert_eq!(mcp.call("bus_status", json!({ "sessionId": "ses_1" }))["todos"][0]["content"], "write it");
    mcp.refused("bus_result", json!({ "sessionId": "ses_1" }), "still running");
    mock.reply("ses_1", "done", json!({}));
    assert_eq!(mcp.call("bus_result", json!({ "sessionId": "ses_1" }))["text"], "done");
    mcp.refused("bus_registry", json!({ "action": "share" }), "unknown variant");
}

#[test]
fn the_registry_edits_a_roster_in_place_and_refuses_what_would_break_it() {
    let world = World::new();
    let site = world.site("seed");
    let roster = "{\r\n\t\"mine\": 1,\r\n\t\"server\": {\"managed\": {}},\r\n\t\"projects\": [\r\n\t\t{\"name\": \"api\", \"path\": \"~/api\"}\r\n\t]\r\n}";
    site.write("spacebus.json", roster);
    site.ok(&["registry", "register", "Work", "spacebus.json"]);
    site.fails(1, &["registry", "create", "work", "other.json"], "registered already");
    site.fails(1, &["registry", "create", "other", "spacebus.json"], "exists");
    site.fails(1, &["registry", "create", "far", "far.json", "--base-url", "http://192.0.2.1"], "not loopback");
    site.ok(&["registry", "add-project", "work", "web", "--path", "src"]);
    site.fails(1, &["registry", "update-project", "work", "web", "--rename", "API"], "two projects");
    site.ok(&["registry", "update-project", "work", "web", "--rename", "ui", "--description", "the page"]);
    let edited: Value = site.read("spacebus.json").parse().unwrap();
    assert_eq!(edited["projects"][1], json!({ "name": "ui", "path": site.dir.join("src"), "description": "the page" }));
    site.ok(&["registry", "remove-project", "work", "ui"]);
    assert_eq!(site.read("spacebus.json"), roster);

    let racers: Vec<_> =
        (0..8).map(|nth| site.spawn(&["registry", "register", &format!("r{nth}"), "spacebus.json"])).collect();
    racers.into_iter().for_each(|racer| assert_eq!(finish(racer).code, 0));
    assert_eq!(site.column(&["registry", "unregister", "work"], "rosters", "name").len(), 8);
    assert!(!site.dir.join("far.json").exists());
}

#[test]
fn the_library_needs_only_a_context() {
    let world = World::new();
    let site = world.site("seed");
    let mock = OpenCode::serving(&site, &["a", "b", "c", "d", "e"]);
    let workspace = Workspace::open(Context { roster: site.dir.join("spacebus.json"), ..Context::default() }).unwrap();
    let id =
        workspace.send(Task { project: Some("e".into()), prompt: "go".into(), ..Task::default() }).unwrap().session_id;
    mock.state().busy.push(id.clone());
    mock.ask(&id, json!([{ "question": "One?" }, { "question": "Two?" }]));
    let pending = workspace.snapshot().projects[4].sessions[0].pending.clone().unwrap();
    let answers = vec![vec!["1".into()], vec!["2".into(), "3".into()]];
    let answer =
        Task { session_id: Some(id.clone()), request_id: Some(pending.request_id), answers, ..Task::default() };
    assert_eq!(workspace.send(answer).unwrap().mode, Mode::QuestionReply);
    mock.reply(&id, "done", json!({}));
    assert_eq!(
        workspace.wait(std::slice::from_ref(&id), Duration::MAX).unwrap().sessions[0].state,
        TaskState::Complete
    );
    assert_eq!(workspace.messages(&id, 1).unwrap().iter().map(|message| &message.text).collect::<Vec<_>>(), ["done"]);
}

#[test]
fn a_message_id_takes_effect_once_and_in_one_place() {
    let world = World::new();
    let site = world.site("seed");
    let mock = OpenCode::serving(&site, &["api", "web"]);
    let racers: Vec<_> = (0..4).map(|_| site.spawn(&["task", "api", "go", "--message-id", "msg_a"])).collect();
    assert!(racers.into_iter().all(|racer| finish(racer).out.contains("Started ses_1")));
    site.fails(1, &["task", "web", "go", "--message-id", "msg_a"], "another project or session");
    mock.ask("ses_1", json!([{ "question": "Sure?" }]));
    for _retried in 0..2 {
        assert_eq!(
            site.json(&["task", "--session", "ses_1", "yes", "--message-id", "msg_b"])["mode"],
            "question-reply"
        );
    }
    assert_eq!(["/session", "prompt_async", "/reply"].map(|route| mock.posts_to(route).len()), [1, 1, 1]);
    site.with("BUS_GUEST", "1").fails(1, &["task", "web", "go"], "a task from another machine");
}
