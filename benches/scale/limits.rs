//! Each limit, reached and then passed by one, with every process's memory capped.

use std::time::Instant;

use rustix::process::{Resource, Rlimit, setrlimit};
use serde_json::json;

use crate::support::{Ran, Site, World};
use crate::timing::hcom::event;
use crate::timing::nodes::Memory;

/// On the heap and other private memory, in each process.
const CAP: u64 = 512 << 20;
/// Random bytes grow a little when git packs them.
const PACKING: usize = 64 << 10;

/// What a limit is of, its size, the exit code of a refusal, and a command of a given size.
type Limit<'a> = (&'a str, usize, i32, &'a dyn Fn(usize) -> Box<dyn FnOnce() -> Ran + 'a>);

fn command<'a>(
    site: &'a Site,
    words: impl IntoIterator<Item: Into<String>>,
    input: Vec<u8>,
) -> Box<dyn FnOnce() -> Ran + 'a> {
    let words: Vec<String> = words.into_iter().map(Into::into).collect();
    Box::new(move || site.pipe(&words.iter().map(String::as_str).collect::<Vec<_>>(), &input))
}

fn noise(bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    fastrand::fill(&mut noise);
    noise
}

fn letters(count: usize) -> String {
    (0..count).map(|_| fastrand::alphanumeric()).collect()
}

pub fn run() {
    setrlimit(Resource::Data, Rlimit { current: Some(CAP), maximum: Some(CAP) }).unwrap();
    let world = World::new();
    let sites = world.mesh(["alice", "bob", "carol"]);
    let [alice, bob, carol] = &sites;
    let (guests, editor) = (world.site("carol").with("BUS_SESSION", "guest"), bob.with("BUS_AGENT", "bob"));
    let lock = |paths| {
        command(bob, ["lock".into()].into_iter().chain((0..paths).map(|_| format!("lib/{}", letters(100)))), vec![])
    };
    let carry = |bytes: usize| {
        let (claim, is_over) = (letters(8), bytes > 64 << 20);
        alice.ok(&["claim", &claim]);
        alice.write("noise.bin", noise(if is_over { bytes } else { bytes - PACKING }));
        command(alice, ["handoff", "bob", &claim, "--next", "go", "--patch"], vec![])
    };
    let hook = |bytes: usize| {
        let write = |content| {
            event(bob, "PreToolUse", "Write", json!({ "file_path": bob.dir.join("big"), "content": content }))
                .to_string()
        };
        command(&editor, ["hook", "claude"], write("x".repeat(bytes - write(String::new()).len())).into())
    };
    let limits: [Limit; 5] = [
        ("message, bytes", 256 << 10, 1, &|bytes| command(bob, ["say", "all", "-"], letters(bytes).into())),
        ("name, characters", 64, 1, &|chars| command(&guests, ["join", "--name", &"名".repeat(chars)], vec![])),
        ("paths in a lock", 1000, 1, &lock),
        ("carried work, bytes", 64 << 20, 1, &carry),
        ("hook input, bytes", 64 << 20, 2, &hook),
    ];
    println!("{:22} {:>9} {:>12} {:>12}", "", "limit", "at it, ms", "past it, ms");
    for (what, limit, refusal, prepare) in limits {
        let [at, past] = [(limit, 0), (limit + 1, refusal)].map(|(size, code)| {
            let (command, started) = (prepare(size), Instant::now());
            let ran = command();
            assert!(
                ran.code == code && (code == 0 || ["limit", "1 to 64"].iter().any(|words| ran.err.contains(words))),
                "{what}, {size}: {ran:?}"
            );
            started.elapsed().as_secs_f64() * 1000.0
        });
        println!("{what:22} {limit:9} {at:12.0} {past:12.0}");
    }

    let (offer, started) = (bob.column(&["status"], "handoffs", "id").remove(0), Instant::now());
    bob.ok(&["accept", &offer, "--apply"]);
    assert_eq!(bob.dir.join("noise.bin").metadata().unwrap().len() as usize, (64 << 20) - PACKING);
    println!("The carried work was fetched and applied in {:.1?}", started.elapsed());

    for _ in 0..300 {
        assert_eq!(lock(1000)().code, 0);
        bob.ok(&["unlock", "--all"]);
    }
    (0..100).for_each(|_| assert_eq!(bob.pipe(&["say", "carol", "-"], letters(256 << 10).as_bytes()).code, 0));
    let digest = carol.sees(&["--as", "carol", "sync", "--peek"], "Not shown").chars().count();
    assert!(digest < 8000);
    println!("After 300 locks of 1,000 paths and 100 messages of 256 KiB, `sync` prints {digest} characters");
    sites.iter().for_each(|site| println!("  a node has {}", Memory::of(site)));
    let restarts = sites.iter().map(|site| site.read(".git/bus/node.log").matches("starting").count() - 1);
    assert_eq!(restarts.sum::<usize>(), 0);
}
