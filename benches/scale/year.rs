//! A million messages over twelve months, on nodes that run throughout while their wall clock is moved on.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::clock;
use crate::support::{BUS, World};
use crate::timing::nodes::{Memory, fill, records, settle};
use crate::timing::{self, median, word};

const MESSAGES: usize = 1_000_000;
const MONTHS: usize = 12;
/// Longer than a node keeps an old volume open.
const CLOSING: Duration = Duration::from_secs(35);

pub fn run() {
    let world = World::new();
    clock::set(&world, MONTHS - 1);
    let sites = clock::mesh(&world, ["alice", "bob"]);
    for month in 1..=MONTHS {
        clock::set(&world, MONTHS - month);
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
    println!("The first `sync` after a cold start took {:.0?}", timing::run(&bob, &[BUS, "sync", "--peek"]));
    let verified = timing::run(&bob, &[BUS, "events", "--verify"]);
    println!("`events --verify` took {verified:.0?}, and left {}", Memory::of(&bob));
    println!("The database has {} MB", bob.store().join("bus.db").metadata().unwrap().len() / 1_000_000);
}
