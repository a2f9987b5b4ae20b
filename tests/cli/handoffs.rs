//! Handoffs, takeovers and the work that they carry.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::support::{Site, World, finish};

fn offer(site: &Site, arguments: &[&str]) -> String {
    site.json(&[&["handoff"], arguments, &["--next", "go on"]].concat())["id"].as_str().unwrap().into()
}

/// Every file that git sees, with its mode and bytes, and then the state of the index.
fn checkout(site: &Site) -> (Vec<(String, u32, Vec<u8>)>, String) {
    let listed = site.git(&["ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", ":!.bus*"]);
    let describe = |path: &str| {
        let file = site.dir.join(path);
        let metadata = fs::symlink_metadata(&file).ok().filter(|metadata| !metadata.is_dir())?;
        let contents = fs::read_link(&file)
            .map_or_else(|_| fs::read(&file).unwrap(), |to| to.into_os_string().into_encoded_bytes());
        Some((path.to_owned(), metadata.permissions().mode() & 0o170100, contents))
    };
    let mut files: Vec<_> = listed.split('\0').filter_map(describe).collect();
    files.sort();
    (files, site.git(&["ls-files", "--stage"]))
}

#[test]
fn every_kind_of_change_arrives_byte_for_byte_even_after_the_sender_has_gone() {
    let world = World::new();
    let [alice, bob, carol] = world.mesh(["alice", "bob", "carol"]);
    alice.write(".gitattributes", "*.txt text\n");
    alice.write("committed.md", "not pushed\n");
    alice.commit("unpushed");
    alice.write("src/a.rs", "staged\n");
    alice.git(&["add", "src/a.rs"]);
    alice.write("src/a.rs", "staged, then edited, with no final newline");
    alice.write("crlf.txt", "one\r\ntwo\n");
    alice.write("新 文件\"*.bin", (0..=255u8).cycle().take(1_500_000).collect::<Vec<u8>>());
    alice.write("empty", "");
    alice.write("run.sh", "#!/bin/sh\n");
    fs::set_permissions(alice.dir.join("run.sh"), fs::Permissions::from_mode(0o755)).unwrap();
    symlink("/etc/hostname", alice.dir.join("link")).unwrap();
    fs::remove_file(alice.dir.join("README.md")).unwrap();
    fs::remove_dir_all(alice.dir.join("src/auth")).unwrap();
    alice.write("src/auth", "a directory became a file");
    alice.write("key.secret", "must stay");
    let sent = checkout(&alice);

    alice.write(".bus-peer.alice.json", "must stay");
    alice.ok(&["claim", "work"]);
    alice.fails(1, &["handoff", "carol", "work", "--next", "go"], "--patch");
    carol.ok(&["stop"]);
    let offered = alice.json(&["handoff", "carol", "work", "--next", "go", "--patch"]);
    assert_eq!((&offered["copied"], checkout(&alice) == sent), (&true.into(), true));
    alice.ok(&["stop"]);
    carol.sees(&["sync"], "alice offered you work");
    carol.ok(&["accept", "h1", "--apply"]);
    assert!(checkout(&carol) == sent);
    assert_eq!(carol.git(&["rev-parse", "HEAD"]), alice.git(&["rev-parse", "HEAD"]));
    assert!(!carol.dir.join("key.secret").exists());
    assert!(!bob.ok(&["capsule", "h1", "--patch"]).contains("must stay"));
}

#[test]
fn a_saved_patch_applies_and_does_not_dirty_the_tree() {
    let world = World::new();
    let [alice, bob] = world.mesh(["alice", "bob"]);
    alice.ok(&["claim", "c"]);
    alice.write("src/a.rs", "one\n2\nthree\n");
    alice.write("untracked.rs", "new\n");
    let id = offer(&alice, &["bob", "c", "--patch"]);
    bob.ok(&["wait"]);
    assert!(bob.cd("src").ok(&["accept", &id]).contains("saved, not applied"));
    assert_eq!(bob.git(&["status", "--porcelain"]), "");
    assert_eq!(bob.read("h1-wip.patch"), bob.ok(&["capsule", &id, "--patch"]));
    bob.git(&["apply", "h1-wip.patch"]);
    assert!(checkout(&bob) == checkout(&alice));
}

#[test]
fn apply_never_overwrites_or_escapes_and_then_nothing_is_accepted() {
    let world = World::new();
    let [alice, bob] = world.mesh(["alice", "bob"]);
    alice.ok(&["claim", "c"]);
    ["src/a.rs", "new.rs", "forced.secret", "out/file"].iter().for_each(|path| alice.write(path, "theirs\n"));
    alice.git(&["add", "--force", "forced.secret"]);
    let id = offer(&alice, &["bob", "c", "--patch"]);
    bob.ok(&["wait"]);
    for path in ["src/a.rs", "new.rs", "forced.secret"] {
        bob.write(path, "mine\n");
        bob.fails(1, &["accept", &id, "--apply"], &format!("your own changes at {path}"));
        assert_eq!(bob.read(path), "mine\n");
        fs::remove_file(bob.dir.join(path)).unwrap();
        bob.git(&["checkout", "--", "."]);
    }
    bob.git(&["update-index", "--skip-worktree", "src/a.rs"]);
    bob.write("src/a.rs", "hidden from git status\n");
    bob.fails(1, &["accept", &id, "--apply"], "your own changes at src/a.rs");
    bob.git(&["update-index", "--no-skip-worktree", "src/a.rs"]);
    bob.write("new.rs/staged", "in a directory that a file would replace\n");
    bob.git(&["add", "new.rs"]);
    bob.fails(1, &["accept", &id, "--apply"], "new.rs");
    bob.git(&["reset", "--quiet", "--hard"]);
    bob.write(".git/index.lock", "");
    bob.fails(1, &["accept", &id, "--apply"], "index.lock");
    fs::remove_file(bob.dir.join(".git/index.lock")).unwrap();
    symlink(world.root.join("home"), bob.dir.join("out")).unwrap();
    bob.fails(1, &["accept", &id, "--apply"], "out/file");
    fs::remove_file(bob.dir.join("out")).unwrap();
    assert_eq!(
        (bob.column(&["claims"], "claims", "owner"), world.root.join("home/file").exists()),
        (vec!["alice".into()], false)
    );

    bob.write("own.rs", "committed\n");
    bob.commit("bob's own");
    bob.write("README.md", "unrelated edit\n");
    bob.ok(&["accept", &id, "--apply"]);
    assert_eq!(
        ["README.md", "own.rs", "src/a.rs"].map(|path| bob.read(path)),
        ["unrelated edit\n", "committed\n", "theirs\n"]
    );
}

#[test]
fn without_a_patch_both_sides_are_warned_of_an_unpushed_commit() {
    let world = World::new();
    let [alice, bob] = world.mesh(["alice", "bob"]);
    alice.ok(&["claim", "c"]);
    alice.write("x", "x");
    alice.commit("unpushed");
    assert!(alice.ok(&["handoff", "bob", "c", "--next", "go"]).contains("1 commit not pushed"));
    bob.ok(&["wait"]);
    assert!(bob.ok(&["accept", "h1"]).contains("lacks alice's commit"));
    assert!(alice.ok(&["wait"]).contains("bob accepted c"));
}

#[test]
fn the_sender_is_told_when_no_other_node_has_the_work() {
    let world = World::new();
    let [alice, bob] = world.agents(["alice", "bob"]);
    alice.ok(&["claim", "c"]);
    alice.write("x", "x");
    assert!(
        alice.ok(&["handoff", "bob", "c", "--next", "go", "--patch"]).contains("No other node has the carried work")
    );
    assert!(bob.ok(&["accept", "h1", "--apply"]).contains("0 files"), "they share a work tree");
}

#[test]
fn only_the_claims_own_locks_move_and_an_open_offer_has_one_winner() {
    let world = World::new();
    let [alice, bob, carol] = world.mesh(["alice", "bob", "carol"]);
    for name in ["one", "two"] {
        alice.ok(&["claim", name]);
        alice.ok(&["lock", &format!("{name}.rs"), "--claim", name]);
    }
    let id = offer(&alice, &["anyone", "one"]);
    alice.fails(1, &["unlock", "one.rs"], "part of handoff h1");
    alice.ok(&["lock", "one.rs"]);
    assert!(bob.ok(&["wait"]).contains("[h1] one from alice"));
    assert!(bob.ok(&["reject", &id, "busy"]).contains("stays open"));
    assert!(!bob.ok(&["sync"]).contains("[h1]"));
    carol.ok(&["wait"]);
    let results = [&bob, &carol].map(|site| site.spawn(&["accept", &id])).map(finish);
    let winner = ["bob", "carol"][results.iter().position(|ran| ran.code == 0).unwrap()];
    assert!(
        results.iter().any(|ran| ran.code == 1 && ran.err.contains(&format!("accepted by {winner}"))),
        "{results:?}"
    );
    assert_eq!(alice.locks(), [format!("one.rs {winner}"), "two.rs alice".into()]);
}

#[test]
fn a_takeover_goes_by_rank_rebuilds_a_capsule_and_tells_the_loser() {
    let world = World::new();
    let [alice, bob, carol] = world.agents(["alice", "bob", "carol"]);
    bob.ok(&["claim", "auth", "--note", "move login"]);
    bob.ok(&["lock", "src/auth/"]);
    bob.ok(&["done", "routes moved", "--files", "src/a.rs"]);
    bob.ok(&["say", "carol", "which cookie?", "--blocking"]);
    carol.fails(1, &["takeover", "auth"], "senior to you");
    let capsule = &alice.json(&["takeover", "auth", "--reason", "urgent"])["capsule"];
    assert_eq!(
        [&capsule["goal"], &capsule["locks"][0], &capsule["threads"][0], &capsule["changes"][0]],
        ["move login", "src/auth/", "t1", "c1"]
    );
    assert_eq!(capsule["partial"], true);
    assert!(bob.ok(&["wait"]).contains("alice took over auth with 1 lock"));
    alice.ok(&["leave"]);
    carol.ok(&["takeover", "auth"]);
    assert_eq!(carol.column(&["status"], "handoffs", "status"), ["taken_over", "taken_over"]);
}
