//! Links that behave like TCP: ordered and reliable, stalled by a cut, and closed after a long one.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use meshbus_net::{Carrier, Channel, Incoming, Link, Multiaddr, NodeId, Pass, Roster, Route, Survey, Transport};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, timeout_at};

/// As on a real link: how long silence lasts before it is closed, and how often it is dialled again.
const GIVE_UP: Duration = Duration::from_secs(6);
const REDIAL: Duration = Duration::from_millis(300);

/// A place in the cluster, which keeps its number when its node restarts or takes a new key.
pub type Place = usize;

struct Endpoint {
    id: NodeId,
    run: u64,
    inbox: mpsc::UnboundedSender<Incoming>,
    removed: BTreeSet<NodeId>,
}

/// One direction of a link, as its receiver sees it.
struct Lane {
    from: NodeId,
    /// The sender's run; what another run sends does not use this link.
    run: u64,
    in_flight: VecDeque<(Instant, Incoming)>,
    heard: Instant,
    stalled: bool,
}

pub struct Wires {
    random: fastrand::Rng,
    endpoints: BTreeMap<Place, Endpoint>,
    /// By sender and receiver.
    lanes: BTreeMap<(Place, Place), Lane>,
    pub cuts: BTreeSet<(Place, Place)>,
    /// One way; up to a fifth more is added at random.
    pub delay: Duration,
    runs: u64,
    next_dial: Instant,
}

#[derive(Clone)]
pub struct Network {
    wires: Arc<Mutex<Wires>>,
    stirred: Arc<Notify>,
}

impl Network {
    pub fn start(seed: u64) -> Self {
        let (endpoints, lanes, cuts) = Default::default();
        let wires = Wires {
            random: fastrand::Rng::with_seed(seed),
            endpoints,
            lanes,
            cuts,
            delay: Duration::from_millis(1),
            runs: 0,
            next_dial: Instant::now(),
        };
        let network = Self { wires: Arc::new(Mutex::new(wires)), stirred: Arc::default() };
        let carrier = network.clone();
        tokio::spawn(async move {
            loop {
                let next = carrier.wires.lock().advance();
                timeout_at(next, carrier.stirred.notified()).await.ok();
            }
        });
        network
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut Wires) -> T) -> T {
        self.stirred.notify_one();
        change(&mut self.wires.lock())
    }

    pub fn plug(&self, place: Place, id: NodeId) -> (Socket, mpsc::UnboundedReceiver<Incoming>) {
        let (inbox, incoming) = mpsc::unbounded_channel();
        let run = self.change(|wires| {
            wires.runs += 1;
            wires.endpoints.insert(place, Endpoint { id, run: wires.runs, inbox, removed: BTreeSet::new() });
            wires.next_dial = Instant::now() + wires.delay * 6;
            wires.runs
        });
        (Socket { network: self.clone(), place, run }, incoming)
    }

    pub fn unplug(&self, place: Place) {
        self.change(|wires| {
            wires.endpoints.remove(&place);
            wires.lanes.retain(|(_, to), _| *to != place);
        });
    }

    pub fn inject(&self, place: Place, event: Incoming) {
        self.wires.lock().endpoints[&place].inbox.send(event).ok();
    }
}

impl Wires {
    /// Delivers what is due, opens and closes links, and returns when to look again.
    fn advance(&mut self) -> Instant {
        let now = Instant::now();
        let open: BTreeSet<(Place, Place)> = self.lanes.keys().copied().collect();
        self.lanes.retain(|&(from, to), lane| {
            let receiver = &self.endpoints[&to];
            // TCP needs both directions, for the acknowledgements.
            let cut = self.cuts.contains(&(from, to)) || self.cuts.contains(&(to, from));
            if cut && !lane.stalled {
                lane.heard = lane.heard.max(now - Duration::from_millis(500));
            }
            lane.stalled = cut;
            while !cut
                && let Some((_, event)) = lane
                    .in_flight
                    .front()
                    .is_some_and(|(due, _)| *due <= now)
                    .then(|| lane.in_flight.pop_front())
                    .flatten()
            {
                lane.heard = now;
                receiver.inbox.send(event).ok();
            }
            let sender_gone =
                self.endpoints.get(&from).is_none_or(|sender| sender.run != lane.run) || !open.contains(&(to, from));
            let closed = receiver.removed.contains(&lane.from)
                || if cut { now - lane.heard >= GIVE_UP } else { sender_gone && lane.in_flight.is_empty() };
            if closed {
                receiver.inbox.send(Incoming::Down(lane.from)).ok();
            }
            !closed
        });
        if self.next_dial <= now {
            self.next_dial = now + REDIAL;
            self.dial(now);
        }
        let due = self.lanes.values().filter(|lane| !lane.stalled).filter_map(|lane| Some(lane.in_flight.front()?.0));
        due.fold(self.next_dial, Instant::min)
    }

    fn dial(&mut self, now: Instant) {
        for ((a, one), (b, other)) in self
            .endpoints
            .iter()
            .flat_map(|first| self.endpoints.range(first.0 + 1..).map(move |second| (first, second)))
        {
            let directions = [((*a, *b), one, other), ((*b, *a), other, one)];
            if directions.iter().any(|(key, ..)| self.cuts.contains(key) || self.lanes.contains_key(key)) {
                continue;
            }
            if let Some((_, outcast, _)) =
                directions.iter().find(|(_, sender, receiver)| receiver.removed.contains(&sender.id))
            {
                outcast.inbox.send(Incoming::Removed).ok();
                continue;
            }
            for (key, sender, receiver) in directions {
                self.lanes.insert(
                    key,
                    Lane { from: sender.id, run: sender.run, in_flight: VecDeque::new(), heard: now, stalled: false },
                );
                receiver.inbox.send(Incoming::Up(sender.id)).ok();
            }
        }
    }
}

/// One run of one node's connection to the network.
pub struct Socket {
    network: Network,
    place: Place,
    run: u64,
}

impl Socket {
    fn carry(&self, wires: &mut Wires, to: NodeId, event: impl FnOnce(NodeId) -> Incoming) -> bool {
        let is_current = wires.endpoints.get(&self.place).is_some_and(|own| own.run == self.run);
        let place = wires
            .lanes
            .iter()
            .find(|((_, here), lane)| *here == self.place && lane.from == to)
            .map(|((there, _), _)| *there);
        let Some(place) = place.filter(|_| is_current) else { return false };
        let due = Instant::now() + wires.delay + wires.delay.mul_f64(wires.random.f64() / 5.0);
        if let Some(lane) = wires.lanes.get_mut(&(self.place, place)).filter(|lane| lane.run == self.run) {
            lane.in_flight.push_back((lane.in_flight.back().map_or(due, |(last, _)| due.max(*last)), event(lane.from)));
        }
        true
    }
}

impl Transport for Socket {
    fn send(&self, to: NodeId, channel: Channel, bytes: Vec<u8>) -> bool {
        self.network.change(|wires| self.carry(wires, to, |from| Incoming::Frame { from, channel, bytes }))
    }

    /// Gossip is lossy here, and nobody passes it on, so sync has to do its job.
    fn publish(&self, bytes: Vec<u8>) {
        for to in self.links().into_keys() {
            self.network.change(|wires| {
                wires.random.u8(..8) == 0
                    || self.carry(wires, to, |from| Incoming::Gossip { from, bytes: bytes.clone(), reached_all: true })
            });
        }
    }

    fn links(&self) -> BTreeMap<NodeId, Link> {
        let wires = self.network.wires.lock();
        let describe = |lane: &Lane| {
            // Pings keep a healthy link from ever seeming silent for long.
            let silent =
                if lane.stalled { lane.heard.elapsed() } else { lane.heard.elapsed().min(Duration::from_millis(500)) };
            let route = Route { via: None, carrier: Carrier::Tcp, address: Multiaddr::empty(), dialled: false };
            (lane.from, Link { route, rtt: Some(wires.delay * 2), silent, version: String::new(), progress: None })
        };
        wires.lanes.iter().filter(|((_, to), _)| *to == self.place).map(|(_, lane)| describe(lane)).collect()
    }

    fn extend_roster(&self, roster: Roster) {
        self.network.change(|wires| {
            wires
                .endpoints
                .get_mut(&self.place)
                .filter(|own| own.run == self.run)
                .map(|own| own.removed.extend(roster.removed))
        });
    }

    /// Everyone who is not removed is let in here, so there is nothing to add to what the node knows.
    fn roster(&self) -> Roster {
        Roster::default()
    }

    // There are no relays here, and nobody looks at the mesh.
    fn set_passes(&self, _: BTreeSet<Pass>) {}

    fn set_progress(&self, _: u64) {}

    fn survey(&self) -> Survey {
        Survey::default()
    }
}
