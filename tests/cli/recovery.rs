//! Working without a quorum, and stores that were copied, restored or damaged.

use std::fs;

use rustix::process::Signal;

use crate::support::{Site, World, eventually, finish};

fn copy(site: &Site, from: &str, to: &str) {
    assert_eq!(finish(site.program("cp").args(["-a", from, to]).spawn().unwrap()).code, 0);
}

/// Tries until the lock is confirmed; a provisional one is merged meanwhile.
fn confirm(site: &Site, path: &str) {
    eventually("the lock is confirmed", || site.run(&["lock", path]).code == 0);
}

fn node_count(site: &Site) -> usize {
    site.column(&["peers"], "nodes", "id").len()
}

#[test]
fn without_a_quorum_ownership_is_provisional_everywhere_until_the_merge() {
    let world = World::new();
    let [alice, bob] = world.mesh(["alice", "bob"]);
    alice.ok(&["lock", "held"]);
    bob.sees(&["locks"], "held");
    alice.end_node(Signal::KILL);
    for command in [["lock", "f"], ["claim", "job"]] {
        let ran = bob.run(&command);
        assert!(
            ran.code == 3 && ran.out.contains("You may go on working") && ran.out.contains("must give way"),
            "{ran:?}"
        );
    }
    bob.fails(1, &["lock", "held"], "locked by alice");
    bob.ok(&["join", "--name", "dave", "--person"]);
    bob.fails(1, &["--as", "dave", "lock", "f"], "locked by bob");
    bob.fails(1, &["--as", "dave", "unlock", "held", "--force"], "cannot reach a quorum");
    let bob = bob.with("BUS_AGENT", "bob");
    bob.ok(&["say", "all", "apart"]);
    bob.end_node(Signal::KILL);
    assert_eq!(bob.column(&["locks"], "locks", "provisional"), ["true", "false"]);
    assert_eq!(bob.column(&["claims"], "claims", "provisional"), ["true"]);
    bob.sees(&["locks"], "No quorum: this is unconfirmed");
    assert!(bob.ok(&["sync", "--peek"]).contains("f: bob (provisional)"));

    alice.sees(&["chat"], "apart");
    bob.sees(&["sync", "--peek"], "confirmed: f, claim job");
    assert_eq!(
        (alice.locks(), bob.column(&["locks"], "locks", "provisional")),
        (vec!["f bob".into(), "held alice".into()], vec!["false".into(); 2])
    );
}

#[test]
fn a_copied_clone_becomes_a_node_of_its_own() {
    let world = World::new();
    let [alice, bob] = world.mesh(["alice", "bob"]);
    alice.ok(&["lock", "f"]);
    let original = alice.node_id();
    copy(&alice, ".", "../twin");
    let twin = world.site("twin");
    assert_ne!(twin.node_id(), original);
    twin.fails(1, &["lock", "g"], "not of this clone");
    eventually("the copy is admitted", || node_count(&bob) == 3);
    twin.ok(&["join", "--name", "dave"]);
    twin.fails(1, &["lock", "f"], "locked by alice");
    confirm(&alice, "g");
    assert_eq!(alice.node_id(), original);
}

#[test]
fn a_restored_sole_voter_never_grants_from_its_forgotten_log() {
    for in_place in [false, true] {
        let world = World::new();
        let [alice, bob] = world.mesh(["alice", "bob"]);
        let old = alice.node_id();
        alice.end_node(Signal::KILL);
        copy(&alice, ".git/bus", "../backup");
        confirm(&alice, "after-the-backup");
        alice.ok(&["say", "all", "after the backup"]);
        confirm(&bob, "f");
        bob.sees(&["chat"], "after the backup");
        alice.end_node(Signal::KILL);
        if in_place {
            // The files keep their inodes, as after restoring a whole disk, so only a member can tell.
            ["bus.db", "bus.db-wal"].iter().for_each(|file| {
                fs::write(alice.store().join(file), fs::read(world.root.join("backup").join(file)).unwrap()).unwrap()
            });
        } else {
            fs::rename(alice.store(), world.root.join("lost")).unwrap();
            copy(&alice, "../backup", ".git/bus");
        }
        assert_ne!(alice.run(&["lock", "f"]).code, 0);
        confirm(&alice, "g");
        assert_eq!(alice.locks(), ["after-the-backup alice", "f bob", "g alice"]);
        alice.sees(&["chat"], "after the backup");
        confirm(&bob, "h");
        assert!(alice.node_id() != old && node_count(&bob) == 2);
    }
}

#[test]
fn a_follower_that_was_rolled_back_in_place_comes_back_under_a_new_id() {
    let world = World::new();
    let [alice, bob, carol] = world.mesh(["alice", "bob", "carol"]);
    let old = carol.node_id();
    carol.end_node(Signal::KILL);
    let saved =
        ["bus.db", "bus.db-wal"].map(|file| (carol.store().join(file), fs::read(carol.store().join(file)).unwrap()));
    ["f", "g"].iter().for_each(|path| confirm(&carol, path));
    carol.end_node(Signal::KILL);
    saved.iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
    eventually("it has a new id", || {
        carol.run(&["--json", "peers"]).out.contains("carol") && !alice.ok(&["--json", "peers"]).contains(&old)
    });
    confirm(&carol, "h");
    bob.sees(&["locks"], "h ");
    assert_eq!(carol.locks(), ["f carol", "g carol", "h carol"]);
}

#[test]
fn a_damaged_store_is_set_aside_and_refilled_from_the_members() {
    let world = World::new();
    let [alice, bob, carol] = world.mesh(["alice", "bob", "carol"]);
    alice.ok(&["say", "all", "before"]);
    bob.ok(&["lock", "f"]);
    [&bob, &carol].iter().for_each(|site| drop(site.sees(&["chat"], "before")));
    type Damage = fn(&mut Vec<u8>);
    let damages: [(&Site, Damage); 3] =
        [(&alice, Vec::clear), (&bob, |bytes| bytes[..100].fill(7)), (&carol, |bytes| bytes[4096..].fill(7))];
    for (nth, (site, damage)) in damages.into_iter().enumerate() {
        site.ok(&["stop"]);
        // Opening and closing it moves the write-ahead log into the file.
        rusqlite::Connection::open(site.store().join("bus.db"))
            .unwrap()
            .execute_batch("SELECT count(*) FROM state")
            .unwrap();
        let mut bytes = fs::read(site.store().join("bus.db")).unwrap();
        damage(&mut bytes);
        fs::write(site.store().join("bus.db"), &bytes).unwrap();
        site.sees(&["chat"], "before");
        confirm(site, &format!("own{nth}"));
        assert_eq!((&site.locks()[0], node_count(site)), (&"f bob".into(), 3));
        let aside = fs::read_dir(site.store())
            .unwrap()
            .flatten()
            .find(|entry| entry.file_name().to_string_lossy().starts_with("damaged-"));
        assert!(bytes.is_empty() || fs::read(aside.unwrap().path().join("bus.db")).unwrap() == bytes);
    }
}

/// As a move to another file system does.
fn move_by_copying(site: &Site) {
    site.ok(&["stop"]);
    copy(site, ".git/bus", ".git/moved");
    fs::remove_dir_all(site.store()).and_then(|()| fs::rename(site.dir.join(".git/moved"), site.store())).unwrap();
}

#[test]
fn a_moved_store_keeps_what_only_it_knew() {
    let world = World::new();
    let [alice, bob] = world.mesh(["alice", "bob"]);
    bob.ok(&["lock", "released-offline"]);
    alice.end_node(Signal::KILL);
    bob.ok(&["unlock", "released-offline"]);
    move_by_copying(&bob);
    bob.ok(&["serve"]);
    alice.ok(&["serve"]);
    confirm(&bob, "own");
    assert_eq!(alice.locks(), ["own bob"]);
    bob.end_node(Signal::KILL);
    alice.ok(&["lock", "unknown-to-bob"]);
    move_by_copying(&alice);
    eventually("they recover", || [alice.run(&["claim", "x"]).code, bob.run(&["claim", "y"]).code] == [0, 0]);
    assert_eq!(bob.locks(), ["own bob", "unknown-to-bob alice"]);
}

#[test]
fn a_backup_from_before_anyone_joined_finds_its_way_back() {
    let world = World::new();
    let ([alice], bob) = (world.mesh(["alice"]), world.clone_repo("bob"));
    alice.ok(&["serve", "--bind", if cfg!(target_os = "linux") { "127.0.0.78" } else { "127.0.0.1" }, "--port", "0"]);
    alice.ok(&["stop"]);
    copy(&alice, ".git/bus", "../backup");
    bob.ok(&["join", &alice.ticket(), "--name", "bob"]);
    ["f", "g", "h"].iter().for_each(|path| confirm(&bob, path));
    alice.end_node(Signal::KILL);
    fs::remove_dir_all(alice.store()).and_then(|()| fs::rename(world.root.join("backup"), alice.store())).unwrap();
    alice.sees(&["locks"], "bob");
    confirm(&alice, "own");
    alice.fails(1, &["lock", "f"], "locked by bob");
}

#[test]
fn a_lone_node_goes_on_after_it_is_moved_by_copying() {
    let world = World::new();
    let [alice] = world.mesh(["alice"]);
    alice.ok(&["lock", "f"]);
    alice.ok(&["stop"]);
    copy(&alice, ".", "../moved");
    fs::remove_dir_all(&alice.dir).unwrap();
    let moved = world.site("moved");
    moved.ok(&["lock", "g"]);
    assert_eq!((moved.locks(), node_count(&moved)), (vec!["f alice".into(), "g alice".into()], 1));
}

#[test]
fn after_a_forced_recovery_the_old_voter_is_fenced_off_and_keeps_its_words_if_admitted_again() {
    let world = World::new();
    let [alice, bob] = world.mesh(["alice", "bob"]);
    let gone = alice.node_id();
    bob.ok(&["lock", "f"]);
    bob.ok(&["stop"]);
    alice.ok(&["say", "all", "from the old generation"]);
    alice.end_node(Signal::KILL);
    bob.fails(1, &["peers", "rm", &gone, "--force"], "only a person");
    bob.ok(&["join", "--name", "pat", "--person"]);
    assert!(bob.ok(&["--as", "pat", "peers", "rm", &gone, "--force"]).contains("generation 1"));
    let bob = bob.with("BUS_AGENT", "bob");
    confirm(&bob, "g");
    eventually("the old voter is told", || alice.run(&["chat"]).err.contains("removed from the bus"));
    assert!(!bob.ok(&["chat"]).contains("old generation"));
    alice.ok(&["join", &bob.ticket(), "--name", "alice"]);
    bob.sees(&["chat"], "from the old generation");
    assert_eq!(alice.locks(), ["f bob", "g bob"]);
}
