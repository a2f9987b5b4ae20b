//! The complete record: changes, events, archives and imports.

use std::io::{BufRead, BufReader};

use meshbus::{Client, api};

use crate::support::{Site, World, eventually};

fn client(site: &Site) -> Client {
    Client::open(&site.dir).unwrap().acting_as("alice")
}

#[test]
fn a_long_history_is_complete_and_the_same_on_a_node_that_joins_after_the_log_was_trimmed() {
    let world = World::new();
    let [alice] = world.mesh(["alice"]);
    let mut bus = client(&alice);
    let targets = bus.targets(&["f"], None).unwrap();
    for nth in 0..2600 {
        bus.call(api::Lock { targets: targets.clone(), ..Default::default() }).unwrap();
        bus.call(api::Unlock { all: true, ..Default::default() }).unwrap();
        if nth < 1100 {
            bus.call(api::Say { body: format!("message {nth}"), ..Default::default() }).unwrap();
        }
    }
    alice.ok(&["lock", "kept"]);
    alice.ok(&["done", "moved", "--detail", "only readable through the bus"]);
    let bob = world.clone_repo("bob");
    bob.ok(&["join", &alice.ticket(), "--name", "bob"]);
    let events = |site: &Site| site.json(&["events", "--all"])["events"].clone();
    eventually("the histories agree", || events(&bob) == events(&alice));
    assert_eq!(bob.column(&["events", "--all", "--type", "lock."], "events", "type").len(), 5201);
    assert_eq!(
        bob.column(&["chat", "-n", "5000"], "messages", "body"),
        (0..1100).map(|nth| format!("message {nth}")).collect::<Vec<_>>()
    );
    assert_eq!(bob.locks(), ["kept alice"]);
    assert!(bob.ok(&["log", "1"]).contains("only readable through the bus"));
    assert!(bob.ok(&["sync"]).contains("Nothing new"));
    assert!(bob.json(&["events", "--verify"])["verified"].as_u64().unwrap() > 6300);
}

#[test]
fn sync_stays_small_puts_blocking_mail_first_and_loses_nothing() {
    let world = World::new();
    let [alice, bob] = world.agents(["alice", "bob"]);
    let mut bus = client(&alice);
    for nth in 0..500 {
        let body = format!("<{nth}>{}", "行\n\"".repeat(if nth % 50 == 0 { 5000 } else { nth % 7 }));
        bus.call(api::Say { to: (nth % 2 == 0).then(|| "bob".into()), body, ..Default::default() }).unwrap();
    }
    let paths: Vec<String> = (0..300).map(|nth| format!("src/module{nth}/file.rs")).collect();
    bus.call(api::Lock { targets: bus.targets(&paths, None).unwrap(), ..Default::default() }).unwrap();
    alice.ok(&["say", "bob", "urgent", "--blocking"]);
    let first = bob.ok(&["sync", "--peek"]);
    assert!(
        first.find("urgent") < first.find("<0>")
            && first.contains("Not shown: ")
            && first.contains("locks (`bus locks`)"),
        "{first}"
    );
    let mut all = String::new();
    while !all.contains("Nothing new") {
        let (json, text) = (bob.ok(&["--json", "sync", "--peek"]), bob.ok(&["sync"]));
        assert!(json.chars().count() < 8000 && text.chars().count() < 8000);
        all += &text;
    }
    (0..500).for_each(|nth| assert_eq!(all.matches(&format!("<{nth}>")).count(), 1, "message {nth}"));
}

#[test]
fn follow_prints_one_event_a_line_as_they_happen() {
    let world = World::new();
    let [alice, bob] = world.mesh(["alice", "bob"]);
    alice.ok(&["lock", "before"]);
    let mut following = bob.spawn(&["events", "--json", "--follow", "--type", "lock"]);
    let mut lines = BufReader::new(following.stdout.take().unwrap()).lines();
    let mut next = || serde_json::from_str::<serde_json::Value>(&lines.next().unwrap().unwrap()).unwrap();
    assert_eq!(next()["path"], "before");
    alice.ok(&["say", "all", "filtered out"]);
    alice.ok(&["unlock", "before"]);
    assert_eq!(next()["type"], "lock.released");
    following.kill().and_then(|()| following.wait()).unwrap();
}

#[test]
fn verify_notices_an_edited_index() {
    let world = World::new();
    let [alice] = world.mesh(["alice"]);
    alice.ok(&["say", "all", "original"]);
    alice.ok(&["events", "--verify"]);
    alice.ok(&["stop"]);
    let database = rusqlite::Connection::open(alice.store().join("bus.db")).unwrap();
    database.execute("UPDATE history SET record = replace(record, 'original', 'forged')", []).unwrap();
    let ran = alice.run(&["events", "--verify"]);
    assert!(ran.code == 1 && ran.out.contains("matches no signed record"), "{ran:?}");
}

#[test]
fn an_archive_has_everything() {
    let world = World::new();
    let [alice, bob] = world.agents(["alice", "bob"]);
    let mut bus = client(&alice);
    for nth in 0..120 {
        bus.call(api::Say { body: format!("message {nth}"), ..Default::default() }).unwrap();
        bus.call(api::Done {
            summary: format!("change {nth}"),
            detail: Some("# not a heading".into()),
            ..Default::default()
        })
        .unwrap();
    }
    alice.ok(&["say", "bob", "which?"]);
    bob.ok(&["resolve", "t1", "the second"]);
    alice.ok(&["claim", "auth"]);
    alice.ok(&["handoff", "bob", "auth", "--next", "write tests"]);
    alice.ok(&["archive", "../archive"]);
    let page = |name: &str| alice.read(&format!("../archive/{name}"));
    assert_eq!(
        [page("chat.md").matches("> message ").count(), page("changes.md").matches("\n> # not a heading").count()],
        [120, 120]
    );
    for (name, words) in [
        ("threads/t1.md", "the second"),
        ("board.md", "the second"),
        ("claims.md", "auth"),
        ("handoffs.md", "write tests"),
        ("events.md", "peer.joined"),
    ] {
        assert!(page(name).contains(words), "{name}");
    }
}

/// A small agent-bus directory, as a Windows editor would leave it.
fn old_directory(site: &Site) {
    let state = serde_json::json!({
        "token": "feedfacefeedfacefeedfacefeedface",
        "peers": {"aa": {"name": "alice"}, "bb": {"name": "team/bob"}},
        "public": [{"from": "aa", "from_name": "alice", "body": "收到\nsecond line", "ts": 1700000001.5}],
        "threads": {"t1": {
            "topic": "tokens", "parties": ["bb", "aa"], "blocking": true, "rounds_left": 5, "deadline": 1700001802.0,
            "status": "resolved", "created": 1700000002.0,
            "messages": [
                {"from": "bb", "from_name": "team/bob", "body": "JWT?", "ts": 1700000002.0},
                {"from": "aa", "from_name": "alice", "body": "yes", "ts": 1700000003.0}],
            "resolution": {"by_name": "alice", "summary": "JWT", "ts": 1700000004.0}}},
        "changes": [{"id": 1, "name": "alice", "summary": "moved", "files": ["a.rs"], "commit": "5b49422", "detail_file": "changes/0001-moved.md", "ts": 1700000005.0}],
        "claims": {"文档": {"owner_name": "team/bob", "owner_rank": 1, "note": "rewrite", "scope": "docs/", "status": "handing_off", "waiting_on": "", "created": 1700000000.0, "updated": 1700000006.0}},
    });
    let windows =
        |name: &str, text: &str| site.write(&format!("old/{name}"), format!("\u{feff}{}", text.replace('\n', "\r\n")));
    windows("state.json", &serde_json::to_string_pretty(&state).unwrap());
    windows(
        "board.md",
        "# 共享黑板\n\n> about\n\n## 决策记录\n\n- ✅ **tokens**：JWT\n\n## Rules\n\n- test first\n  and often\n- push\n",
    );
    windows(
        "changes/0001-moved.md",
        "# moved\n\n- 作者: alice\n- 时间: -\n- 文件: a.rs\n- commit: 5b49422\n\nThe old route redirects.\n",
    );
    windows(
        "events.jsonl",
        "{\"seq\": 1, \"ts\": 1700000000.0, \"type\": \"lock.acquired\", \"path\": \"a.rs\"}\n{\"seq\": 2, \"ts\"",
    );
}

#[test]
fn an_import_takes_effect_once_from_any_node_and_leaves_the_token_behind() {
    let world = World::new();
    let [alice, carol] = world.mesh(["alice", "carol"]);
    old_directory(&world.site(""));
    let first = alice.ok(&["import", "../old"]);
    assert!(first.contains("Imported 10 records and 1 claim") && first.contains("1 line of events.jsonl"), "{first}");
    carol.sees(&["board"], "push");
    carol.sees(&["log", "1"], "The old route redirects.");
    for site in [&alice, &carol] {
        assert!(site.ok(&["import", "../old"]).contains("Nothing new"));
    }
    assert_eq!(carol.column(&["board"], "entries", "text"), ["✅ **tokens**：JWT", "test first\n  and often", "push"]);
    assert_eq!(carol.column(&["chat"], "messages", "body"), ["收到\nsecond line"]);
    assert_eq!(carol.column(&["thread", "t1"], "messages", "from"), ["team-bob", "alice"]);
    assert_eq!(carol.json(&["events", "--all"])["events"][0]["path"], "a.rs");
    assert!(carol.ok(&["sync"]).contains("Nothing new"));
    carol.ok(&["join", "--name", "team-bob"]);
    assert_eq!(carol.json(&["--as", "team-bob", "claim", "文档"])["note"], "rewrite");
    alice.ok(&["stop"]);
    for file in std::fs::read_dir(alice.store()).unwrap().flatten() {
        assert!(memchr::memmem::find(&std::fs::read(file.path()).unwrap_or_default(), b"feedface").is_none());
    }
    alice.fails(1, &["import", "src"], "state.json");
}

#[test]
fn a_few_large_commands_do_not_pile_up_in_the_log() {
    let world = World::new();
    let [alice] = world.mesh(["alice"]);
    let mut client = meshbus::Client::open(&alice.dir).unwrap();
    let paths: Vec<String> = (0..500).map(|nth| format!("{nth:04000}")).collect();
    // Each is refused, but only once its 2 MB are in the log.
    for _ in 0..20 {
        let targets = paths.iter().map(|path| path.parse().unwrap()).collect();
        client.call(meshbus::api::Unlock { targets, ..Default::default() }).unwrap_err();
    }
    alice.ok(&["lock", "README.md"]);
    alice.ok(&["stop"]);
    let database = rusqlite::Connection::open(alice.store().join("bus.db")).unwrap();
    let kept: f64 = database.query_row("SELECT total(length(entry)) FROM raft_log", [], |row| row.get(0)).unwrap();
    assert!(kept < 25e6, "{kept}");
    assert_eq!(alice.locks(), ["README.md alice"]);
}
