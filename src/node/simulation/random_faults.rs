//! Racing agents under random faults. `BUS_SEEDS=200` runs more seeds, and `BUS_SEEDS=17..18` replays one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use meshbus_net::codec::encode;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::cluster::{Cluster, agent, lock};
use super::network::Place;
use super::simulate;
use crate::api::{self, Capsule, Target};
use crate::store::index::Kind;
use crate::store::query;

const PATHS: [&str; 4] = ["a", "b", "dir/", "dir/c"];
const LEASE: Duration = Duration::from_secs(60);
const TOPOLOGIES: [&[i8]; 7] =
    [&[1, 2], &[-1, 2], &[1, 1, 1], &[1, 2, 3], &[1, -2, -3], &[-1, -1, 2, 3], &[1, 2, 3, 4, 5]];

/// What the agents have been promised, judged from outside as a user would.
#[derive(Default)]
struct Promises {
    /// Until when each agent may take itself for the sole holder of a path, or of `claim NAME`.
    held: BTreeMap<(Place, String), Duration>,
    said: BTreeSet<(Place, String)>,
    trace: Vec<String>,
    broken: Vec<String>,
    /// The planted bug: a grant made without a quorum is reported as confirmed.
    hide_provisional: bool,
}

#[derive(Clone)]
struct Run {
    cluster: Cluster,
    promises: Arc<Mutex<Promises>>,
}

impl Run {
    fn note(&self, line: String) {
        self.promises.lock().trace.push(format!("{:7.3} {line}", self.cluster.elapsed().as_secs_f64()));
    }

    fn require(&self, holds: bool, promise: impl FnOnce() -> String) {
        if !holds {
            self.promises.lock().broken.push(format!("at {:?}: {}", self.cluster.elapsed(), promise()));
        }
    }

    fn granted(&self, place: Place, what: String, provisional: bool, until: Duration) {
        self.note(format!("{place} got {what}{}", if provisional { " provisionally" } else { "" }));
        // An answer that took longer than the lease promises nothing.
        if (provisional && !self.promises.lock().hide_provisional) || until <= self.cluster.elapsed() {
            return;
        }
        let overlaps = |other: &String| other.parse::<Target>().unwrap().overlaps(&what.parse().unwrap());
        let rival = self
            .promises
            .lock()
            .held
            .iter()
            .find(|((other, held), end)| *other != place && **end > self.cluster.elapsed() && overlaps(held))
            .map(|(key, _)| key.clone());
        self.require(rival.is_none(), || format!("two confirmed holders: {place} of {what}, and {rival:?}"));
        self.promises.lock().held.insert((place, what), until);
    }

    fn give_up(&self, place: Place, which: impl Fn(&str) -> bool) {
        self.promises.lock().held.retain(|(holder, what), _| *holder != place || !which(what));
    }

    async fn act(&self, place: Place, random: &mut Rng) {
        let (cluster, path, claim) =
            (&self.cluster, PATHS[random.usize(..PATHS.len())], format!("job{}", random.u8(..2)));
        let (label, lease_end) = (format!("claim {claim}"), cluster.elapsed() + LEASE);
        let outcome = match random.u8(..20) {
            0..6 => {
                let request = api::Lock {
                    ttl: Some(LEASE),
                    wait: (random.u8(..4) == 0).then_some(Duration::from_secs(1)),
                    ..lock(path)
                };
                cluster
                    .call(place, request)
                    .await
                    .map(|locked| self.granted(place, path.into(), locked.provisional, lease_end))
            }
            6..10 => {
                self.give_up(place, |what| !what.starts_with("claim"));
                cluster.call(place, api::Unlock { all: true, ..Default::default() }).await.map(drop)
            }
            10..12 => {
                let claimed = cluster.call(place, api::Claim { name: claim, ..Default::default() }).await;
                // A claim that is on offer can go at any moment.
                claimed.map(|claimed| {
                    if claimed.claim.status != api::ClaimStatus::HandingOff {
                        self.granted(place, label, claimed.claim.provisional, Duration::MAX)
                    }
                })
            }
            // The host may close others' claims, so this closes only one that was confirmed.
            12 if self.promises.lock().held.contains_key(&(place, label.clone())) => {
                self.give_up(place, |what| what == label);
                cluster.call(place, api::Unclaim { name: claim, abandoned: false }).await.map(drop)
            }
            13 => {
                self.give_up(place, |what| what == label || !what.starts_with("claim"));
                let capsule = Capsule { next_action: "go".into(), ..Capsule::default() };
                cluster.call(place, api::Offer { to: None, claim, capsule }).await.map(drop)
            }
            14..16 => {
                match cluster.call(place, api::Sync::default()).await.map(|digest| digest.offers.into_iter().next()) {
                    Ok(Some(offer)) => {
                        let accepted = cluster.call(place, api::Accept { id: offer.id }).await;
                        accepted.map(|moved| {
                            self.granted(place, format!("claim {}", offer.claim), moved.provisional, Duration::MAX)
                        })
                    }
                    other => other.map(drop),
                }
            }
            _ => {
                let body = format!("{:x}", random.u64(..));
                cluster
                    .call(place, api::Say { body: body.clone(), ..Default::default() })
                    .await
                    .map(|_| self.promises.lock().said.extend([(place, body)]))
            }
        };
        outcome.unwrap_or_else(|error| self.note(format!("{place} was told: {error}")));
        // What is on offer may be accepted at any moment, even if its owner has just locked it again.
        if let Some(node) = cluster.node(place) {
            let offered: Vec<String> = node
                .replica
                .view()
                .locks()
                .owned_by(&agent(place))
                .filter(|(_, lock)| lock.pending.is_some())
                .map(|(_, lock)| lock.target.to_string())
                .collect();
            self.give_up(place, |what| offered.iter().any(|path| path == what));
        }
        self.check_ledger(place);
    }

    fn check_ledger(&self, place: Place) {
        let Some(node) = self.cluster.node(place) else { return };
        let confirmed = node.replica.confirmed().clone();
        for ledger in [&confirmed, &*node.replica.view()] {
            for lock in ledger.locks().iter() {
                let rival = ledger.locks().overlapping(&lock.target).find(|(_, other)| other.owner != lock.owner);
                self.require(rival.is_none(), || format!("node {place} has both {lock:?} and {rival:?}"));
            }
        }
    }

    fn chat(&self, place: Place) -> Vec<String> {
        let records =
            self.cluster.node(place).unwrap().database.read(|db| query::latest(db, Kind::Chat, None, 100_000)).unwrap();
        records.into_iter().filter_map(api::Message::of).map(|message| message.body).collect()
    }

    /// `place` must have, once each, every message acknowledged at one of `from`.
    fn check_messages(&self, place: Place, from: impl Fn(Place) -> bool) {
        let (chat, said) = (self.chat(place), self.promises.lock().said.clone());
        for (_, body) in said.iter().filter(|(sender, _)| from(*sender)) {
            self.require(chat.iter().filter(|kept| *kept == body).count() == 1, || {
                format!("node {place} lost or repeated {body}")
            });
        }
    }

    async fn fault(&self, random: &mut Rng) {
        let cluster = &self.cluster;
        let (place, other) = (random.usize(cluster.places()), random.usize(cluster.places()));
        let kind = random.u8(..12);
        self.note(format!("fault {kind} at {place}, {other}"));
        match kind {
            0..2 => cluster.crash(place),
            2 => cluster.stop(place).await,
            3..6 => {
                for place in cluster
                    .places()
                    .filter(|place| cluster.node(*place).is_none())
                    .take(random.usize(1..3))
                    .collect::<Vec<_>>()
                {
                    cluster.start(place).await;
                    self.check_messages(place, |sender| sender == place);
                }
            }
            6..8 => cluster.split(&[place, other]),
            8 => cluster.network.change(|wires| wires.cuts.extend([(place, other)])),
            9 => cluster.set_wall_skew(place, random.i64(-5..=5) * 3_600_000),
            _ => cluster.heal(),
        }
    }

    /// Safety is not enough: once the faults end, every node must agree and grant again.
    async fn check_recovery(&self) {
        let cluster = &self.cluster;
        cluster.heal();
        for place in cluster.places() {
            cluster.start(place).await;
        }
        let state = |place: Place| {
            let node = cluster.node(place).unwrap();
            let events = node.database.read(|db| query::events(db, "", None, 100_000)).unwrap();
            let ledger = encode(&*node.replica.confirmed());
            (
                node.replica.is_supposing() || !node.replica.state().pending.is_empty(),
                ledger,
                events.iter().map(api::Record::order).collect::<Vec<_>>(),
            )
        };
        let mut agreed = false;
        for _ in 0..30 {
            sleep(Duration::from_secs(2)).await;
            let first = state(0);
            agreed = !first.0 && cluster.places().skip(1).all(|place| state(place) == first);
            if agreed {
                break;
            }
        }
        self.require(agreed, || {
            format!(
                "the nodes never agreed: {:?}",
                cluster
                    .places()
                    .map(state)
                    .map(|(apart, ledger, events)| (apart, ledger.len(), events.len()))
                    .collect::<Vec<_>>()
            )
        });
        for place in cluster.places() {
            self.check_messages(place, |_| true);
            let granted = cluster.call(place, lock(&format!("fresh{place}"))).await.map(|locked| locked.provisional);
            self.require(granted == Ok(false), || format!("node {place} does not grant: {granted:?}"));
        }
    }
}

fn run(seed: u64, hide_provisional: bool) -> Promises {
    simulate(seed, async {
        let mut random = Rng::with_seed(seed);
        let cluster = Cluster::new(seed, TOPOLOGIES[random.usize(..TOPOLOGIES.len())]).await;
        cluster.network.change(|wires| wires.delay = Duration::from_millis([1, 1, 20, 150][random.usize(..4)]));
        let run = Run { cluster, promises: Arc::new(Mutex::new(Promises { hide_provisional, ..Promises::default() })) };
        // Now and then, slowly enough for leases to run out.
        let pace = if random.u8(..10) == 0 { 8 } else { 1 };
        let (end, mut agents) = (run.cluster.elapsed() + Duration::from_secs(20 * pace), JoinSet::new());
        for place in run.cluster.places() {
            let (run, mut random) = (run.clone(), random.fork());
            agents.spawn(async move {
                while run.cluster.elapsed() < end {
                    sleep(Duration::from_millis(random.u64(..1200 * pace))).await;
                    run.act(place, &mut random).await;
                }
            });
        }
        while run.cluster.elapsed() < end {
            sleep(Duration::from_millis(random.u64(..3000 * pace))).await;
            run.fault(&mut random).await;
        }
        agents.join_all().await;
        run.check_recovery().await;
        run.cluster.shut_down();
        std::mem::take(&mut *run.promises.lock())
    })
}

#[test]
fn promises_hold_under_random_faults() {
    let wanted = std::env::var("BUS_SEEDS").unwrap_or("12".into());
    let (first, end) = wanted.split_once("..").unwrap_or(("0", &wanted));
    let (next, end, failed) =
        (AtomicU64::new(first.parse().unwrap()), end.parse::<u64>().unwrap(), Mutex::new(Vec::new()));
    let replaying = end == next.load(Relaxed) + 1;
    if replaying {
        tracing_subscriber::fmt().without_time().with_test_writer().try_init().ok();
    }
    let work = || {
        for seed in std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|seed| *seed < end) {
            let promises = std::panic::catch_unwind(|| run(seed, false))
                .unwrap_or_else(|_| Promises { broken: vec!["a panic".into()], ..Promises::default() });
            if replaying {
                println!("{}", promises.trace.join("\n"));
            }
            if let Some(broken) = promises.broken.first() {
                println!("seed {seed}: {broken}");
                failed.lock().push(seed);
            }
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().unwrap().get()).for_each(|_| drop(scope.spawn(work)))
    });
    assert_eq!(*failed.lock(), [0; 0], "these seeds broke a promise");
}

#[test]
fn a_seed_replays_exactly() {
    for seed in [3, 4] {
        assert_eq!(run(seed, false).trace, run(seed, false).trace);
    }
}

#[test]
fn a_grant_without_a_quorum_is_caught() {
    assert!((0..40).any(|seed| run(seed, true).broken.iter().any(|promise| promise.contains("two confirmed holders"))));
}
