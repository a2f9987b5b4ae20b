//! `lock` where every pair of three nodes is 100 ms apart.

use std::thread::sleep;
use std::time::Duration;

use crate::support::namespaces::{hosts, impair};
use crate::support::{Site, World, eventually};
use crate::timing::{median, time, word};

const ROUNDS: usize = 40;

/// In milliseconds, as the node's own pings measure it.
fn round_trip(site: &Site, to: usize) -> f64 {
    site.json(&["peers"])["nodes"][to]["rtt_ms"].as_f64().unwrap_or_default()
}

pub fn run() {
    let (world, mut random) = (World::new(), fastrand::Rng::new());
    let sites: [Site; 3] = hosts(&world);
    // A round trip passes two wires, each twice.
    (0..3).for_each(|host| impair(&world, host, "-d 25"));
    eventually("the delay is measured", || round_trip(&sites[1], 0) > 99.0);
    sleep(Duration::from_secs(15));
    assert_eq!(sites[0].column(&["peers"], "nodes", "role"), ["leader", "voter", "voter"]);
    for (role, site) in [("the leader", &sites[0]), ("a follower", &sites[1])] {
        let mut lock = |_| {
            sleep(Duration::from_millis(random.u64(0..250)));
            time(site.program(&site.program).args(["lock", &word(&mut random)]), 0).0
        };
        let (took, round_trip) = (median((0..ROUNDS).map(&mut lock).collect()), round_trip(&sites[1], 0));
        println!("`lock` at {role}: {took:.0} ms, {:.2} round trips of {round_trip:.0} ms", took / round_trip);
    }
}
