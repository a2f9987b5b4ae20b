//! Times the gap from a leader's fault to the next confirmed lock, beside a three-node etcd with
//! default settings. It needs `etcd` on the PATH: `cargo bench --bench failover`.

#[allow(dead_code)]
#[path = "../tests/support/mod.rs"]
mod support;
#[allow(dead_code)]
mod timing;

use std::thread::sleep;
use std::time::{Duration, Instant};

use meshbus::{Client, api};
use rustix::process::Signal;
use support::{World, signal};
use timing::etcd::Etcd;

const TRIALS: usize = 9;
/// A write that slips in before the signal has arrived is no recovery.
const SIGNAL_ARRIVES: Duration = Duration::from_millis(2);

/// So that the fault falls anywhere between two heartbeats.
fn settle() {
    sleep(Duration::from_millis(fastrand::u64(500..800)));
}

fn bus_gap(fault: Signal) -> Duration {
    let world = World::new();
    let [leader, _, survivor] = world.mesh(["alice", "bob", "carol"]);
    let mut client = Client::open(&survivor.dir).unwrap();
    let lock = api::Lock { targets: client.targets(&["f"], None).unwrap(), ..Default::default() };
    client.lock(lock.clone()).unwrap();
    settle();
    let (pid, started) = (leader.running_pid().unwrap(), Instant::now());
    signal(pid, fault);
    sleep(SIGNAL_ARRIVES);
    while client.lock(lock.clone()).unwrap().provisional {}
    started.elapsed()
}

/// Returns the requests made and failed while the leader stops cleanly, and the slowest.
fn clean_stop() -> (usize, usize, Duration) {
    let world = World::new();
    let [leader, _, survivor] = world.mesh(["alice", "bob", "carol"]);
    let mut client = Client::open(&survivor.dir).unwrap();
    let lock = api::Lock { targets: client.targets(&["f"], None).unwrap(), ..Default::default() };
    let (mut stopping, mut until) = (leader.spawn(&["stop"]), None);
    let (mut made, mut failed, mut slowest) = (0, 0, Duration::ZERO);
    while until.is_none_or(|until| Instant::now() < until) {
        let started = Instant::now();
        failed += usize::from(!client.lock(lock.clone()).is_ok_and(|locked| !locked.provisional));
        (made, slowest) = (made + 1, slowest.max(started.elapsed()));
        until = until.or_else(|| stopping.try_wait().unwrap().map(|_| Instant::now() + Duration::from_millis(200)));
    }
    stopping.wait().unwrap();
    (made, failed, slowest)
}

fn etcd_gap(fault: Signal) -> Duration {
    let etcd = Etcd::start();
    settle();
    let (leader, started) = (etcd.leader(), Instant::now());
    signal(etcd.members[leader].id() as i32, fault);
    sleep(SIGNAL_ARRIVES);
    while !etcd.put(leader + 1) {}
    started.elapsed()
}

fn main() {
    println!("Milliseconds to the next confirmed write, over {TRIALS} trials: median (worst).");
    for (name, fault) in [("killed", Signal::KILL), ("silent", Signal::STOP)] {
        let (mut bus, mut etcd): (Vec<Duration>, Vec<Duration>) =
            (0..TRIALS).map(|_| (bus_gap(fault), etcd_gap(fault))).unzip();
        bus.sort();
        etcd.sort();
        let [ours, our_worst, theirs, their_worst] =
            [bus[TRIALS / 2], bus[TRIALS - 1], etcd[TRIALS / 2], etcd[TRIALS - 1]]
                .map(|gap| gap.as_secs_f64() * 1000.0);
        println!(
            "{name}: bus {ours:.0} ({our_worst:.0}), etcd {theirs:.0} ({their_worst:.0}), ratio {:.3}",
            ours / theirs
        );
    }
    let stops: Vec<(usize, usize, Duration)> = (0..TRIALS).map(|_| clean_stop()).collect();
    let (made, failed): (usize, usize) = (stops.iter().map(|stop| stop.0).sum(), stops.iter().map(|stop| stop.1).sum());
    println!(
        "stopped cleanly: {failed} of {made} requests failed; the slowest took {:.0?}",
        stops.iter().map(|stop| stop.2).max().unwrap()
    );
}
