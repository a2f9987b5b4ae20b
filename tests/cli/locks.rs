//! Locks through the command line. The rules themselves are tested in the ledger.

use std::os::unix::fs::symlink;

use rustix::process::Signal;

use crate::support::{World, eventually, finish, signal};

#[test]
fn every_spelling_of_a_file_is_the_same_lock() {
    let world = World::new();
    let [alice, bob] = world.mesh(["alice", "bob"]);
    symlink("src/New.rs", bob.dir.join("link")).unwrap();
    symlink("src", bob.dir.join("dir")).unwrap();
    alice.cd("src").ok(&["lock", "New.rs", "../caf\u{e9}.md"]);
    let absolute = bob.dir.join("src/New.rs").display().to_string();
    for spelling in [
        "./src/New.rs",
        &absolute,
        "src/auth/../New.rs",
        "src//New.rs",
        "SRC/new.RS",
        "link",
        "dir/New.rs",
        "src/*.rs",
        "src",
        ".",
        "./",
        "cafe\u{301}.md",
    ] {
        bob.fails(1, &["lock", spelling], "locked by alice");
    }
    bob.cd("src").fails(1, &["lock", "New.rs"], "locked by alice");
    assert_eq!(bob.locks(), ["caf\u{e9}.md alice", "src/New.rs alice"]);
}

#[test]
fn globs_conflict_in_both_orders_and_before_the_file_exists() {
    let world = World::new();
    let [alice, bob] = world.agents(["alice", "bob"]);
    for (first, second) in
        [("src/**", "src/app.rs"), ("src/app.rs", "src/**"), ("src/*.rs", "src/b*"), ("lib", "lib/x.rs")]
    {
        alice.ok(&["lock", first]);
        bob.fails(1, &["lock", second], "locked by alice");
        alice.ok(&["unlock", first]);
    }
    alice.ok(&["lock", "src/", "app/[id]/page.tsx"]);
    bob.ok(&["lock", "src2/", "app/i/page.tsx"]);
}

#[test]
fn several_paths_are_all_or_none_and_regions_and_sharing_narrow_a_conflict() {
    let world = World::new();
    let [alice, bob] = world.agents(["alice", "bob"]);
    alice.ok(&["lock", "b", "-r", "1:10"]);
    alice.ok(&["lock", "b", "-r", "20:30"]);
    bob.fails(1, &["lock", "a", "b"], "through b(1:10)");
    assert_eq!(bob.locks(), ["b alice", "b alice"]);
    bob.ok(&["lock", "b", "-r", "11:19"]);
    assert!(alice.ok(&["unlock", "b"]).contains("b(1:10), b(20:30)"));
    alice.ok(&["lock", "api/", "--shared"]);
    bob.ok(&["lock", "api/x", "--shared"]);
    bob.fails(1, &["lock", "api/x"], "shared by alice");
}

#[test]
fn wait_blocks_until_the_grant_reaches_another_node() {
    let world = World::new();
    let [alice, bob] = world.mesh(["alice", "bob"]);
    let first = alice.json(&["lock", "f"])["locks"][0]["token"].as_u64().unwrap();
    let waiting = bob.spawn(&["--json", "lock", "f", "--wait"]);
    alice.sees(&["sync"], "bob has queued for f");
    alice.ok(&["unlock", "f"]);
    let granted: serde_json::Value = serde_json::from_str(&finish(waiting).out).unwrap();
    assert!(granted["locks"][0]["token"].as_u64().unwrap() > first);
    assert!(bob.ok(&["sync"]).contains("Nothing new"), "the command has said it already");
}

#[test]
fn a_timeout_keeps_the_place_and_an_interrupt_gives_it_up() {
    let world = World::new();
    let [alice, bob, carol] = world.agents(["alice", "bob", "carol"]);
    let queue = || alice.column(&["locks"], "waiting", "owner");
    alice.ok(&["lock", "f"]);
    for _ in 0..2 {
        bob.fails(4, &["lock", "f", "--wait", "--timeout", "0.05", "--ttl", "120"], "you keep place 1");
    }
    let waiting = carol.spawn(&["lock", "f", "--wait"]);
    eventually("carol queues", || queue() == ["bob", "carol"]);
    // Not SIGINT, which a shell's background jobs and all their children ignore.
    signal(waiting.id() as i32, Signal::TERM);
    finish(waiting);
    eventually("carol's place is given up", || queue() == ["bob"]);
    carol.fails(4, &["lock", "f", "--wait", "--timeout", "0"], "place 2");
    assert!(carol.ok(&["unlock", "--all"]).contains("Left the queue for f"));
    alice.ok(&["unlock", "f"]);
    assert!(bob.ok(&["wait"]).contains("you were granted f"));
    assert!(bob.json(&["locks"])["locks"][0]["seconds_left"].as_u64().unwrap() > 7000);
}

#[test]
fn a_wait_that_would_deadlock_shows_the_cycle() {
    let world = World::new();
    let [alice, bob] = world.agents(["alice", "bob"]);
    alice.ok(&["lock", "p"]);
    bob.ok(&["lock", "q"]);
    alice.fails(4, &["lock", "q", "--wait", "--timeout", "0"], "place 1");
    bob.fails(1, &["lock", "p", "--wait"], "bob waits on alice for p, alice waits on bob for q");
}

#[test]
fn force_goes_by_rank_and_the_loser_is_told() {
    let world = World::new();
    let [alice, bob] = world.mesh(["alice", "bob"]);
    alice.ok(&["lock", "p"]);
    bob.ok(&["lock", "q"]);
    bob.fails(1, &["unlock", "p", "--force"], "senior to you");
    alice.fails(1, &["unlock", "q"], "held by bob");
    alice.ok(&["unlock", "q", "--force"]);
    assert!(bob.ok(&["wait"]).contains("alice forced your lock on q"));
}

#[test]
fn a_grant_warns_once_of_a_commit_that_this_checkout_lacks() {
    let world = World::new();
    let [alice, bob, carol] = world.mesh(["alice", "bob", "carol"]);
    alice.git(&["switch", "--quiet", "-c", "auth-v2"]);
    alice.write("src/auth/login.rs", "v2\n");
    alice.commit("login v2");
    alice.git(&["push", "--quiet", "origin", "auth-v2"]);
    let change = alice.json(&["done", "login moved"]);
    assert_eq!(change["files"], serde_json::json!(["src/auth/login.rs"]));
    bob.sees(&["log"], "login moved");
    assert!(!bob.ok(&["lock", "src/*.rs"]).contains("Stale"));
    let grant = bob.ok(&["lock", "src/auth/"]);
    assert!(
        grant.contains(&format!(
            "alice changed src/auth/login.rs in commit {} on branch auth-v2",
            change["commit"].as_str().unwrap()
        )),
        "{grant}"
    );
    assert!(!bob.ok(&["lock", "src/auth/login.rs"]).contains("Stale"));
    bob.ok(&["unlock", "--all"]);
    carol.git(&["pull", "--quiet", "origin", "auth-v2"]);
    carol.sees(&["log"], "login moved");
    assert!(!carol.ok(&["lock", "src/"]).contains("Stale"));

    carol.git(&["switch", "--quiet", "-c", "older", "origin/main"]);
    (0..12).for_each(|_| drop(bob.ok(&["done", "in a commit that all have", "--files", "src/auth/login.rs"])));
    carol.ok(&["unlock", "--all"]);
    alice.ok(&["lock", "src/auth/login.rs"]);
    carol.fails(4, &["lock", "src/auth/login.rs", "--wait", "--timeout", "0"], "place 1");
    alice.ok(&["unlock", "--all"]);
    assert_eq!(carol.sees(&["sync", "--peek"], "you were granted").matches("Stale copy: alice").count(), 1);
}
