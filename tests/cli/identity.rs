//! Who is calling, and which project.

use crate::support::{Site, World};

fn who(site: &Site, arguments: &[&str]) -> String {
    site.json(&[arguments, &["sync"]].concat())["agent"]["name"].as_str().unwrap().into()
}

#[test]
fn the_first_rule_that_applies_names_the_caller() {
    let world = World::new();
    let clone = world.clone_repo("clone");
    clone.ok(&["join", "--name", "alice"]);
    assert_eq!(who(&clone.cd("src"), &[]), "alice");
    let peer_file = world.root.join("dave.json").display().to_string();
    let (session, file) = (clone.with("CODEX_SESSION_ID", "s1"), clone.with("BUS_PEER_FILE", &peer_file));
    session.ok(&["join", "--name", "bob"]);
    clone.ok(&["join", "--name", "carol"]);
    file.ok(&["join", "--name", "dave"]);

    clone.fails(1, &["sync"], "alice, bob, carol, dave");
    assert_eq!(who(&file.cd("../home"), &[]), "dave");
    let variable = file.with("BUS_AGENT", " Carol ");
    assert_eq!(who(&variable, &[]), "carol");
    let everything = variable.with("CODEX_SESSION_ID", "s1");
    assert_eq!(who(&everything, &[]), "bob");
    assert_eq!(who(&everything, &["--as", "alice"]), "alice");
    assert_eq!(who(&world.site("home"), &["-C", "..", "-C", "clone", "--as", "bob"]), "bob");
}

#[test]
fn two_sessions_that_give_no_name_are_two_agents() {
    let world = World::new();
    let clone = world.clone_repo("clone");
    let [first, second] = ["s1", "s2"].map(|id| clone.with("CLAUDE_CODE_SESSION_ID", id));
    [&first, &second, &first].iter().for_each(|session| drop(session.ok(&["join"])));
    assert_eq!(who(&second, &[]), who(&first, &[]) + "-2");
    assert_eq!(clone.column(&["peers"], "agents", "name").len(), 2);
}

#[test]
fn joining_again_resumes_but_another_node_cannot_take_an_online_name() {
    let world = World::new();
    let [alice, bob] = world.mesh(["alice", "bob"]);
    bob.ok(&["claim", "x"]);
    bob.ok(&["lock", "f"]);
    alice.ok(&["say", "bob", "unread"]);
    bob.ok(&["serve", "--port", "0"]);
    assert!(bob.ok(&["join", "--name", "BOB"]).contains("Resumed as bob (rank 1)"));
    bob.sees(&["sync"], "alice: unread");
    bob.ok(&["unlock", "f"]);
    alice.fails(1, &["join", "--name", "bob"], "bob is online");
    alice.fails(1, &["--as", "bob", "unclaim", "x"], "not of this clone");
    bob.ok(&["leave"]);
    alice.ok(&["join", "--name", "bob"]);
    alice.ok(&["--as", "bob", "unclaim", "x"]);
    bob.fails(1, &["lock", "f"], "not of this clone");
}

#[test]
fn work_trees_share_one_node_with_no_setup() {
    let world = World::new();
    world.site("").git(&["clone", "--quiet", "--bare", "origin", "bare.git"]);
    let (main, bare) = (world.clone_repo("main"), world.site("bare.git"));
    main.git(&["worktree", "add", "--quiet", "../linked"]);
    bare.git(&["worktree", "add", "--quiet", "../one"]);
    bare.git(&["worktree", "add", "--quiet", "../two"]);
    for (first, second) in [(main, world.site("linked")), (world.site("one"), world.site("two"))] {
        first.ok(&["join", "--name", "alice"]);
        first.git(&["add", ".bus"]);
        first.git(&["commit", "--quiet", "-m", "bus"]);
        first.ok(&["lock", "src/a.rs"]);
        assert_eq!(second.locks(), ["src/a.rs alice"]);
        second.ok(&["join", "--name", "bob"]);
        second.fails(1, &["lock", &first.dir.join("src/a.rs").display().to_string()], "src/a.rs is locked by alice");
        assert_eq!([who(&first, &[]), who(&second, &[])], ["alice", "bob"]);
        assert_eq!([&first, &second].map(|tree| tree.git(&["status", "--porcelain", "--ignored"])), ["", ""]);
        assert_eq!(first.node_id(), second.node_id());
        first.ok(&["stop"]);
    }
}

#[test]
fn a_directory_outside_git_works_too() {
    let world = World::new();
    let plain = world.site("plain");
    plain.write("docs/a.md", "");
    plain.ok(&["join", "--name", "alice"]);
    plain.cd("docs").ok(&["lock", "a.md"]);
    assert_eq!(plain.locks(), ["docs/a.md alice"]);
    plain.ok(&["stop"]);
}

#[test]
fn only_the_host_or_a_person_removes_agents_and_the_removed_one_is_told() {
    let world = World::new();
    let [alice, bob, carol] = world.agents(["alice", "bob", "carol"]);
    carol.ok(&["claim", "x"]);
    carol.ok(&["lock", "f"]);
    bob.fails(1, &["peers", "rm", "carol"], "only the host (alice)");
    alice.ok(&["peers", "rm", alice.json(&["peers"])["agents"][2]["id"].as_str().unwrap()]);
    assert!(alice.locks().is_empty());
    assert_eq!(alice.column(&["claims", "--all"], "claims", "status"), ["abandoned"]);
    carol.fails(1, &["sync"], "removed from the bus by alice");

    let session = bob.with("PI_SESSION_ID", "s");
    session.fails(1, &["join", "--name", "pat", "--person"], "agent's session");
    bob.ok(&["join", "--name", "pat", "--person"]);
    session.fails(1, &["--as", "pat", "peers", "rm", "alice"], "pat is a person");
    bob.ok(&["--as", "pat", "peers", "rm", "alice"]);
}

#[test]
fn leaving_drops_locks_and_the_host_role_until_the_next_activity() {
    let world = World::new();
    let [alice, bob] = world.agents(["alice", "bob"]);
    alice.ok(&["claim", "x"]);
    alice.ok(&["lock", "f"]);
    alice.ok(&["leave"]);
    assert_eq!((bob.locks().len(), bob.column(&["claims"], "claims", "owner")), (0, vec!["alice".into()]));
    assert_eq!(bob.column(&["peers"], "agents", "host"), ["false", "true"]);
    assert!(bob.ok(&["say", "alice", "hi"]).contains("alice is away"));
    alice.ok(&["sync"]);
    assert_eq!(bob.column(&["peers"], "agents", "host"), ["true", "false"]);
}
