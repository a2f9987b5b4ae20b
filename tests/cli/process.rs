//! The node as a process: starting, stopping, crashing, upgrading, and losing replies.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::process::Signal;

use crate::support::{BUS, Site, World, eventually, finish};

fn starts(site: &Site) -> usize {
    site.read(".git/bus/node.log").matches(" starting ").count()
}

#[test]
fn twenty_racing_commands_start_one_node() {
    let world = World::new();
    let [alice] = world.mesh(["alice"]);
    alice.ok(&["stop"]);
    let racing: Vec<_> = (0..20).map(|nth| alice.spawn(&["say", "all", &nth.to_string()])).collect();
    assert!(racing.into_iter().map(finish).all(|ran| ran.code == 0));
    assert_eq!((starts(&alice), alice.column(&["chat"], "messages", "body").len()), (2, 20));
    alice.fails(1, &["serve", "--foreground"], "running already");
}

#[test]
fn racing_joins_found_one_bus() {
    let world = World::new();
    let clone = world.clone_repo("clone");
    let racing: Vec<_> = (0..6).map(|nth| clone.spawn(&["join", "--name", &format!("agent{nth}")])).collect();
    assert_eq!(racing.into_iter().map(finish).filter(|ran| ran.code == 0 && ran.out.contains("Founded")).count(), 1);
    assert_eq!(clone.column(&["peers"], "agents", "name").len(), 6);
}

#[test]
fn kills_under_writes_lose_nothing_acknowledged_and_the_log_agrees_with_the_state() {
    let world = World::new();
    let [alice] = world.mesh(["alice"]);
    let done = AtomicBool::new(false);
    let write = |writer: usize| {
        let attempts = (0..).take_while(|_| !done.load(SeqCst)).map(|nth| format!("w{writer}-{nth}"));
        let command =
            |name: &String| if writer == 0 { alice.run(&["lock", name]) } else { alice.run(&["say", "all", name]) };
        attempts.filter(|name| command(name).code == 0).collect::<Vec<String>>()
    };
    let [locked, said] = std::thread::scope(|scope| {
        let writers = [0, 1].map(|writer| scope.spawn(move || write(writer)));
        for round in 1..=5 {
            eventually("more is written", || {
                alice.run(&["chat", "-n", "999"]).out.lines().count() > round * 5 && alice.running_pid().is_some()
            });
            alice.end_node(Signal::KILL);
        }
        done.store(true, SeqCst);
        writers.map(|writer| writer.join().unwrap())
    });
    let (mut locks, chat) =
        (alice.column(&["locks"], "locks", "path"), alice.column(&["chat", "-n", "99999"], "messages", "body"));
    assert!(!locked.is_empty() && locked.iter().all(|name| locks.contains(name)));
    assert!(said.iter().all(|name| chat.iter().filter(|body| *body == name).count() == 1));
    let mut logged = alice.column(&["events", "--all", "--type", "lock.acquired"], "events", "path");
    logged.sort();
    locks.sort();
    assert_eq!(logged, locks);
    assert_eq!(alice.json(&["events", "--verify"])["problems"], serde_json::json!([]));
}

/// Stands between the next `drops` commands and the node: each request gets through, and its reply does not.
fn dropping_replies<T: Send>(site: &Site, drops: usize, run: impl FnOnce() -> T + Send) -> T {
    let link = site.store().join("socket");
    let real = fs::read_link(&link).unwrap();
    let proxy = real.with_extension("proxy");
    let listener = UnixListener::bind(&proxy).unwrap();
    let point_at = |socket: &std::path::Path| {
        symlink(socket, link.with_extension("new"))
            .and_then(|()| fs::rename(link.with_extension("new"), &link))
            .unwrap()
    };
    point_at(&proxy);
    std::thread::scope(|scope| {
        let running = scope.spawn(run);
        for left in (0..drops).rev() {
            let (client, mut node) = (listener.accept().unwrap().0, UnixStream::connect(&real).unwrap());
            node.write_all((BufReader::new(&client).lines().next().unwrap().unwrap() + "\n").as_bytes()).unwrap();
            BufReader::new(node).lines().next().unwrap().unwrap();
            if left == 0 {
                point_at(&real);
            }
        }
        fs::remove_file(proxy).unwrap();
        running.join().unwrap()
    })
}

#[test]
fn a_lost_reply_is_retried_and_takes_effect_once() {
    let world = World::new();
    let [alice, _] = world.agents(["alice", "bob"]);
    dropping_replies(&alice, 1, || alice.ok(&["say", "all", "once"]));
    dropping_replies(&alice, 2, || alice.ok(&["lock", "a.rs"]));
    assert!(dropping_replies(&alice, 1, || alice.ok(&["say", "bob", "once"])).contains(" t1."));
    assert!(dropping_replies(&alice, 1, || alice.ok(&["unlock", "a.rs"])).contains("Unlocked a.rs"));
    let types = alice.column(&["events"], "events", "type");
    assert_eq!(types[3..], ["msg.public", "lock.acquired", "thread.created", "lock.released"]);
}

#[test]
fn an_unknown_outcome_is_reported_as_such_and_running_again_is_safe() {
    let world = World::new();
    let [alice] = world.mesh(["alice"]);
    dropping_replies(&alice, 3, || alice.fails(5, &["say", "all", "once"], "may or may not have taken effect"));
    alice.ok(&["say", "all", "once"]);
    assert_eq!(alice.column(&["chat"], "messages", "body"), ["once"]);
    alice.ok(&["say", "all", "once"]);
    assert_eq!(alice.column(&["chat"], "messages", "body"), ["once", "once"]);
}

/// This binary, saying that it is version 0.0.1.
fn older_binary(world: &World, site: &Site) -> Site {
    let (mut bytes, mark) = (fs::read(BUS).unwrap(), concat!("bus version ", env!("CARGO_PKG_VERSION")));
    let at = memchr::memmem::find(&bytes, mark.as_bytes()).unwrap() + "bus version ".len();
    let older = format!("0.0.{}", "1".repeat(env!("CARGO_PKG_VERSION").len() - 4));
    bytes[at..at + older.len()].copy_from_slice(older.as_bytes());
    // Written by a child, since a descriptor that another test's fork inherits would make the file busy.
    let program = world.root.join("older-bus");
    let script = "cat > \"$0\" && chmod +x \"$0\" && { [ \"$(uname)\" != Darwin ] || codesign -fs - \"$0\"; }";
    let mut writer =
        site.program("sh").args(["-c", script]).arg(&program).stdin(std::process::Stdio::piped()).spawn().unwrap();
    writer.stdin.take().unwrap().write_all(&bytes).unwrap();
    assert_eq!(finish(writer).code, 0);
    let mut older = site.clone();
    older.program = program;
    older
}

#[test]
fn a_newer_command_replaces_an_older_node_and_an_older_one_says_how() {
    let world = World::new();
    let new = world.clone_repo("clone");
    let old = older_binary(&world, &new);
    old.ok(&["join", "--name", "alice"]);
    old.ok(&["lock", "a.rs"]);
    assert!(old.json(&["status"])["node"]["version"].as_str().unwrap().starts_with("0.0.1"));
    assert_eq!(new.json(&["status"])["node"]["version"], env!("CARGO_PKG_VERSION"));
    assert_eq!(new.locks(), ["a.rs alice"]);
    old.fails(1, &["locks"], "`bus stop`");
    assert!(old.ok(&["stop"]).contains("Stopped"));
    assert_eq!(old.locks(), ["a.rs alice"]);
    assert!(new.ok(&["stop"]).contains("Stopped"));
    assert!(new.ok(&["stop"]).contains("not running"));
}

#[test]
fn the_node_holds_none_of_its_starters_pipes() {
    let world = World::new();
    let clone = world.clone_repo("clone");
    let mut shell = clone.program("sh").args(["-c", "\"$0\" join --name alice 2>&1 7>&1", BUS]).spawn().unwrap();
    let mut out = String::new();
    shell.stdout.take().unwrap().read_to_string(&mut out).unwrap();
    assert!(out.contains("Joined") && shell.wait().unwrap().success() && clone.running_pid().is_some());
}

#[test]
fn serve_founds_remembers_its_settings_and_stops_cleanly_on_sigterm() {
    let world = World::new();
    let clone = world.clone_repo("clone");
    let serving = clone.spawn(&["serve", "--foreground", "--host", "localhost", "--port", "0"]);
    eventually("the node listens", || clone.store().join("socket").exists());
    let addresses = clone.json(&["status"])["node"]["addresses"].clone();
    assert!(addresses[0].as_str().unwrap().starts_with("/dns/localhost/tcp/"));
    world.clone_repo("bob").ok(&["join", &clone.ticket(), "--name", "bob"]);
    let socket = fs::read_link(clone.store().join("socket")).unwrap();
    for private in [clone.store(), clone.store().join("identity.json"), socket.clone()] {
        assert_eq!(fs::metadata(&private).unwrap().permissions().mode() & 0o077, 0, "{}", private.display());
    }
    clone.end_node(Signal::TERM);
    let ran = finish(serving);
    assert!(
        ran.code == 0 && ran.out.contains("Founded") && ran.out.contains("bus invite") && !socket.exists(),
        "{ran:?}"
    );
    assert!(clone.json(&["status"])["node"]["addresses"][0].as_str().unwrap().starts_with("/dns/localhost/"));
}

#[test]
fn a_taken_port_is_refused_and_not_remembered() {
    let world = World::new();
    let [alice] = world.mesh(["alice"]);
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    alice.fails(1, &["serve", "--port", &port], "cannot listen on");
    alice.fails(1, &["serve", "--foreground", "--port", &port], "cannot listen on");
    alice.ok(&["lock", "a.rs"]);
}

#[test]
fn state_can_live_elsewhere_and_never_shows_in_git() {
    let world = World::new();
    let clone = world.clone_repo("clone");
    clone.ok(&["serve", "--dir", ".bus"]);
    clone.ok(&["join", "--name", "alice"]);
    clone.ok(&["say", "all", "hello"]);
    assert!(clone.dir.join(".bus/local/bus.db").exists());
    assert_eq!(clone.git(&["status", "--porcelain", "-uall"]), "?? .bus/mesh.json\n");
}

#[test]
fn a_node_whose_clone_is_deleted_exits() {
    let world = World::new();
    let [alice] = world.mesh(["alice"]);
    let lock = fs::File::open(alice.store().join("node.lock")).unwrap();
    eventually("the clone is deleted", || fs::remove_dir_all(&alice.dir).is_ok());
    eventually("the node exits", || lock.try_lock().is_ok());
}
