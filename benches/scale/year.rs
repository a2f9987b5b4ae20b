//! A million messages over twelve months, on nodes that run throughout while their wall clock is moved on.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::support::{BUS, Site, World};
use crate::timing::nodes::{Memory, fill, records, settle};
use crate::timing::{self, median, word};

const MESSAGES: usize = 1_000_000;
const MONTHS: usize = 12;
/// Longer than a node keeps an old volume open.
const CLOSING: Duration = Duration::from_secs(35);

/// Its node takes the wall clock's offset from the file `clock`.
fn with_moving_clock(world: &World, name: &str) -> Site {
    let site = world.clone_repo(name);
    let library = timing::time(site.program("faketime").args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]), 0).1.stdout;
    site.with("LD_PRELOAD", String::from_utf8(library).unwrap().trim())
        .with("FAKETIME_TIMESTAMP_FILE", world.root.join("clock").to_str().unwrap())
        .with("FAKETIME_CACHE_DURATION", "1")
        .with("FAKETIME_DONT_FAKE_MONOTONIC", "1")
}

pub fn run() {
    let world = World::new();
    let set_clock = |months_ago: usize| {
        world.site("").write("clock.new", format!("-{}d", months_ago * 31));
        std::fs::rename(world.root.join("clock.new"), world.root.join("clock")).unwrap();
    };
    set_clock(MONTHS - 1);
    let sites = ["alice", "bob"].map(|name| with_moving_clock(&world, name));
    sites[0].ok(&["join", "--name", "alice"]);
    sites[1].ok(&["join", &sites[0].ticket(), "--name", "bob"]);
    for month in 1..=MONTHS {
        set_clock(MONTHS - month);
        sleep(Duration::from_secs(2));
        let started = Instant::now();
        fill(&[&sites[0], &sites[1]], MESSAGES.div_ceil(MONTHS), month);
        sleep(CLOSING.saturating_sub(started.elapsed()));
        settle(&sites);
        println!("Month {month:2}: {:7} records, {}", records(&sites[1]), Memory::of(&sites[1]));
    }

    let (bob, mut random) = (world.site("bob"), fastrand::Rng::new());
    for command in ["sync", "chat", "events", "search {}", "search 协议", "say all {}", "lock {}"] {
        let mut once = |_| {
            let line = format!("{BUS} {}", command.replace("{}", &word(&mut random)));
            timing::run(&bob, &line.split(' ').collect::<Vec<_>>())
        };
        println!("`{}`: {:.1} ms", command.replace(" {}", ""), median((0..20).map(&mut once).collect()));
    }

    let (newcomer, started) = (world.clone_repo("carol"), Instant::now());
    newcomer.ok(&["join", &sites[0].ticket(), "--name", "carol"]);
    while records(&newcomer) < MESSAGES {
        sleep(Duration::from_millis(200));
    }
    println!("A new node caught up in {:.0?}", started.elapsed());
    sleep(CLOSING);
    settle(std::slice::from_ref(&newcomer));
    println!(
        "It then has {}, and the others {} and {}",
        Memory::of(&newcomer),
        Memory::of(&sites[0]),
        Memory::of(&sites[1])
    );

    bob.ok(&["stop"]);
    println!("The first `sync` after a cold start took {:.0?}", timing::run(&bob, &[BUS, "sync", "--skip"]));
    let verified = timing::run(&bob, &[BUS, "events", "--verify"]);
    println!("`events --verify` took {verified:.0?}, and left {}", Memory::of(&bob));
    println!("The database has {} MB", bob.store().join("bus.db").metadata().unwrap().len() / 1_000_000);
}
