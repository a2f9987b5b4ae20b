//! Real processes under real faults. These need root, iproute2, nftables and vde:
//! `cargo test --test faults -- --ignored`.

#![cfg(target_os = "linux")]

#[allow(dead_code)]
#[path = "../support/mod.rs"]
mod support;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use support::namespaces::{cut, heal, hosts, impair, in_namespaces, shell};
use support::{Site, World, eventually, signal};

/// A confirmed lock, from the answer that granted it to the start of the command that released it.
#[derive(Debug)]
struct Tenure {
    host: usize,
    path: &'static str,
    token: u64,
    from: Instant,
    until: Instant,
}

#[derive(Default)]
struct History {
    tenures: Vec<Tenure>,
    said: Vec<String>,
    provisional: usize,
}

fn race(host: usize, site: &Site, done: &AtomicBool) -> History {
    let (mut history, mut random) = (History::default(), fastrand::Rng::with_seed(host as u64));
    while !done.load(SeqCst) {
        let path = ["a", "b"][random.usize(..2)];
        let ran = site.run(&["--json", "lock", path]);
        let from = Instant::now();
        let body = format!("{host}-{}", random.u64(..));
        history.said.extend((site.run(&["say", "all", &body]).code == 0).then_some(body));
        sleep(Duration::from_millis(random.u64(..60)));
        match ran.code {
            0 => {
                let token =
                    serde_json::from_str::<serde_json::Value>(&ran.out).unwrap()["locks"][0]["token"].as_u64().unwrap();
                history.tenures.push(Tenure { host, path, token, from, until: Instant::now() });
            }
            3 => history.provisional += 1,
            1 | 5 => {}
            _ => panic!("{ran:?}"),
        }
        while ran.code != 1 && site.run(&["unlock", "--all"]).code != 0 {}
    }
    history
}

fn inflict_faults(sites: &[Site], seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    for round in 0..16 {
        let (host, other) = (random.usize(..sites.len()), random.usize(..sites.len()));
        let mut suspended = None;
        match round % 4 {
            0 => (0..sites.len())
                .filter(|rest| ![host, other].contains(rest))
                .for_each(|rest| [host, other].into_iter().for_each(|apart| cut(apart, rest))),
            1 => sites[..=host].iter().filter_map(Site::running_pid).for_each(|pid| signal(pid, Signal::KILL)),
            2 => suspended = sites[host % 2].running_pid().inspect(|pid| signal(*pid, Signal::STOP)),
            _ => (0..sites.len()).for_each(|rest| cut(rest, host % 2)),
        }
        sleep(Duration::from_millis(random.u64(500..5000)));
        suspended.into_iter().for_each(|pid| signal(pid, Signal::CONT));
        heal(sites.len());
        sleep(Duration::from_millis(random.u64(..2000)));
    }
}

#[test]
#[ignore = "needs root"]
fn partitions_kills_and_suspends_never_give_two_holders_or_lose_a_write() {
    in_namespaces(|| {
        let (world, done) = (World::new(), AtomicBool::new(false));
        let sites: [Site; 5] = hosts(&world);
        let histories: Vec<History> = std::thread::scope(|scope| {
            let done = &done;
            let racers: Vec<_> =
                sites.iter().enumerate().map(|(host, site)| scope.spawn(move || race(host, site, done))).collect();
            inflict_faults(&sites, 1);
            done.store(true, SeqCst);
            racers.into_iter().map(|racer| racer.join().unwrap()).collect()
        });

        let mut tenures: Vec<&Tenure> = histories.iter().flat_map(|history| &history.tenures).collect();
        tenures.sort_by_key(|tenure| (tenure.path, tenure.from));
        for pair in tenures.windows(2).filter(|pair| pair[0].path == pair[1].path) {
            assert!(
                pair[0].until < pair[1].from && pair[0].token < pair[1].token,
                "{} and {}: {pair:?}",
                pair[0].host,
                pair[1].host
            );
        }
        let said: Vec<&String> = histories.iter().flat_map(|history| &history.said).collect();
        let provisional: usize = histories.iter().map(|history| history.provisional).sum();
        eprintln!("{} confirmed grants, {provisional} provisional ones, {} messages", tenures.len(), said.len());
        assert!(tenures.len() > 20 && provisional > 0, "the faults were too mild or too harsh to show anything");
        let chat = |site: &Site| site.column(&["chat", "-n", "1000000"], "messages", "body");
        eventually("every node has the same chat", || sites.iter().all(|site| chat(site) == chat(&sites[0])));
        let kept = chat(&sites[0]);
        assert!(said.iter().all(|body| kept.iter().filter(|other| other == body).count() == 1));
        for (host, site) in sites.iter().enumerate() {
            eventually("it grants again", || site.run(&["lock", &format!("own{host}")]).code == 0);
        }
        eventually("every node has the same locks", || sites.iter().all(|site| site.locks().len() == 5));
    });
}

fn elections(sites: &[Site]) -> Vec<usize> {
    sites.iter().map(|site| site.read(".git/bus/node.log").matches("action=Campaign").count()).collect()
}

#[test]
#[ignore = "needs root"]
fn a_slow_lossy_link_keeps_its_leader_and_commits() {
    in_namespaces(|| {
        let world = World::new();
        let sites: [Site; 3] = hosts(&world);
        // Both followers reach the leader only through this wire.
        impair(&world, 0, "-d 150+20 -l 1");
        let slow = |site: &Site| site.json(&["peers"])["nodes"][0]["rtt_ms"].as_f64().is_some_and(|rtt| rtt > 270.0);
        eventually("the delay is measured", || {
            sites[1..].iter().all(slow) && sites[1].json(&["peers"])["nodes"][0]["role"] == "leader"
        });
        let before = elections(&sites);
        for nth in 0..45 {
            sites[nth % 3].ok(&["lock", &format!("f{nth}")]);
            sleep(Duration::from_millis(300));
        }
        assert_eq!(elections(&sites), before);
    });
}

#[test]
#[ignore = "needs root"]
fn a_one_way_link_unsettles_nobody() {
    in_namespaces(|| {
        let world = World::new();
        let sites: [Site; 3] = hosts(&world);
        let before = elections(&sites);
        cut(0, 2);
        for nth in 0..30 {
            sites[nth % 2].ok(&["lock", &format!("f{nth}")]);
            sleep(Duration::from_millis(300));
        }
        assert_eq!(elections(&sites), before);
        eventually("the third grants through the second", || sites[2].run(&["lock", "own"]).code == 0);
        sites[0].sees(&["locks"], "own");
    });
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_refuses_writes_loses_nothing_and_stops_nobody_else() {
    in_namespaces(|| {
        let world = World::new();
        shell(&format!("mkdir {0}/bob; mount -t tmpfs -o size=6m none {0}/bob", world.root.display()));
        let [alice, bob, carol] = world.mesh(["alice", "bob", "carol"]);
        bob.ok(&["say", "all", "before"]);
        shell(&format!("head -c 9m /dev/zero > {}/filler 2>/dev/null || true", bob.dir.display()));
        let mut said = vec!["before".to_owned()];
        let refusal = loop {
            let body = format!("{} {}", said.len(), "x".repeat(20_000));
            let ran = bob.run(&["say", "all", &body]);
            if ran.code != 0 {
                break ran;
            }
            said.push(body);
        };
        assert!(refusal.code == 1 && refusal.err.contains("full"), "{refusal:?}");
        let ran = bob.run(&["lock", "own"]);
        assert!(ran.code == 0 || ran.err.contains("full") || ran.err.contains("space"), "{ran:?}");
        assert!(bob.ok(&["chat"]).contains("before"), "reads go on");
        carol.ok(&["lock", "f"]);
        alice.ok(&["say", "all", "meanwhile"]);
        said.push("meanwhile".into());

        std::fs::remove_file(bob.dir.join("filler")).unwrap();
        eventually("bob grants again", || bob.run(&["lock", "own"]).code == 0);
        for site in [&alice, &bob] {
            eventually("the chat is whole", || site.column(&["chat", "-n", "999"], "messages", "body") == said);
        }
        assert_eq!((bob.locks().len(), alice.column(&["peers"], "nodes", "id").contains(&bob.node_id())), (2, true));
    });
}
