//! Turns a swarm's connections into links, and answers strangers. Nodes and relays both run on it.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use futures::StreamExt;
use libp2p::core::{ConnectedPoint, Endpoint};
use libp2p::multiaddr::Protocol as Part;
use libp2p::swarm::{ConnectionId, SwarmEvent};
use libp2p::{Multiaddr, PeerId, Stream, Swarm};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tracing::debug;

use super::crowd::Crowd;
use super::gate::Gate;
use super::link::{self, Hello, LinkHandle, LinkTable, Sinks};
use super::news::News;
use super::streams::{Outcome, Protocol, StreamEvent};
use super::swarm::{self, Behaviour, BehaviourEvent, Role};
use super::{Listen, MeshError, Refusal, join};
use crate::address::{ip_of, is_circuit, without_peer};
use crate::codec::decode;
use crate::{BusId, Carrier, Incoming, NodeId, NodeKey, PublicKey, Route, Scope, random};

const STRANGERS_AT_ONCE: usize = 32;
const REQUESTS_PER_CONNECTION: u32 = 24;
/// A connection that has not become a link by then is closed. It also ends a ticket's circuit.
const UNLINKED_LIFE: Duration = join::REPLY_PATIENCE.saturating_add(Duration::from_secs(5));
/// Interfaces report their addresses in one burst; this much quiet ends it.
const INTERFACES_QUIET: Duration = Duration::from_millis(5);
const NEWS_QUEUED: usize = 64;

pub(super) enum Happening {
    Linked {
        key: PublicKey,
        route: Route,
        observed: Multiaddr,
    },
    /// One link has ended; the peer may have another.
    Unlinked(PublicKey),
    News {
        from: PublicKey,
        bus: Option<BusId>,
        news: Box<News>,
    },
    /// The answer of a peer that took this node for a stranger, and was shown its chain.
    Introduced(PublicKey, Result<(), Refusal>),
    Other(Box<SwarmEvent<BehaviourEvent>>),
}

/// How a task of a connection ended.
enum Done {
    Greeted(Box<(Hello, [Stream; 2])>),
    Introduced(io::Result<Result<(), Refusal>>),
    Served,
    Close,
}

/// A connection, from its opening until it closes.
struct Connection {
    key: PublicKey,
    route: Route,
    control: Option<Stream>,
    bulk: Option<Stream>,
    /// Set once it is a link, to the bus that the other end named.
    linked: Option<Option<BusId>>,
    requests: u32,
    serving: Option<AbortHandle>,
    /// What ends it: first its short life, then the link's traffic.
    life: AbortHandle,
}

pub(super) struct Switchboard {
    pub swarm: Swarm<Behaviour>,
    pub gate: Gate,
    pub me: NodeId,
    pub port: u16,
    /// The links to members, and on a node, those to relays.
    pub members: LinkTable,
    pub relays: LinkTable,
    pub sinks: Sinks,
    /// None on a relay.
    bus: Option<BusId>,
    announced: Option<Multiaddr>,
    version: String,
    run: u64,
    connections: HashMap<ConnectionId, Connection>,
    strangers: Crowd<ConnectionId>,
    tasks: JoinSet<(ConnectionId, Done)>,
    news: mpsc::Receiver<(ConnectionId, Vec<u8>)>,
}

impl Switchboard {
    /// Listens, and waits for the listeners' addresses, so that the first ticket and greeting have them.
    pub async fn open(
        (key, role, version): (&NodeKey, Role, String),
        listen: &Listen,
        gate: Gate,
        frames: Option<mpsc::UnboundedSender<Incoming>>,
    ) -> Result<Self, MeshError> {
        let mut swarm = swarm::build(key, &gate, role)?;
        let port = swarm::listen(&mut swarm, listen)?;
        let (told, news) = mpsc::channel(NEWS_QUEUED);
        let mut board = Self {
            swarm,
            gate,
            me: key.public().id(),
            port,
            members: LinkTable::default(),
            relays: LinkTable::default(),
            sinks: Sinks { frames, news: told, progress: Default::default() },
            bus: if let Role::Member { bus, .. } = role { Some(bus) } else { None },
            announced: listen.host.as_ref().map(|host| host.address(port)),
            version,
            run: u64::from_le_bytes(random()),
            connections: HashMap::new(),
            strangers: Crowd::new(STRANGERS_AT_ONCE),
            tasks: JoinSet::new(),
            news,
        };
        let is_listening = |board: &Self| board.swarm.listeners().any(|address| Carrier::of(address) == Carrier::Tcp);
        let patience = |found: bool| if found { INTERFACES_QUIET } else { Duration::from_secs(1) };
        while let Ok(event) = timeout(patience(is_listening(&board)), board.swarm.select_next_some()).await {
            let about_listening = matches!(event, SwarmEvent::NewListenAddr { .. });
            board.handle_swarm(event);
            if !about_listening && is_listening(&board) {
                break;
            }
        }
        Ok(board)
    }

    /// Where this side can be reached, the most promising first.
    pub fn addresses(&self) -> Vec<Multiaddr> {
        let is_useful = |address: &&Multiaddr| {
            let is_spare_loopback = ip_of(address).is_some_and(|ip| ip.is_ipv6() && ip.is_loopback())
                && self.swarm.listeners().any(|other| ip_of(other).is_some_and(|ip| ip.is_ipv4() && ip.is_loopback()));
            Carrier::of(address) == Carrier::Tcp
                && !is_circuit(address)
                && Scope::of(address) != Scope::LinkLocal
                && !is_spare_loopback
        };
        let mut own: Vec<Multiaddr> = self.swarm.listeners().filter(is_useful).cloned().collect();
        own.sort_by_key(|address| (Scope::of(address), address.len(), address.clone()));
        own.retain(|address| Some(address) != self.announced.as_ref());
        self.announced.iter().cloned().chain(own).collect()
    }

    /// It may be cancelled at any point.
    pub async fn next(&mut self) -> Happening {
        loop {
            let happening = tokio::select! {
                biased;
                Some(ended) = self.tasks.join_next() => ended.ok().and_then(|(id, done)| self.handle_done(id, done)),
                Some((id, bytes)) = self.news.recv() => self.handle_news(id, &bytes),
                event = self.swarm.select_next_some() => self.handle_swarm(event),
            };
            if let Some(happening) = happening {
                return happening;
            }
        }
    }

    /// Whether a connection that this side dialled is on its way to becoming a link.
    pub fn is_greeting(&self, key: &PublicKey) -> bool {
        self.connections.values().any(|open| open.key == *key && open.route.dialled && open.linked.is_none())
    }

    /// The peers that have a link, each with the bus that it named.
    pub fn linked(&self) -> impl Iterator<Item = (PublicKey, Option<BusId>, &Route)> {
        self.connections.values().filter_map(|open| Some((open.key, open.linked?, &open.route)))
    }

    /// Closes the links of those whom the gate no longer admits, and their circuits with them.
    pub fn expel(&mut self) {
        for (id, open) in &self.connections {
            if open.linked.is_some_and(|bus| !self.is_welcome(&open.key, bus)) {
                self.swarm.close_connection(*id);
            }
        }
    }

    fn is_welcome(&self, key: &PublicKey, bus: Option<BusId>) -> bool {
        let access = self.gate.lock();
        bus.map_or_else(|| access.relays.contains(key), |bus| access.is_member_of(bus, key))
    }

    fn table(&self, bus: Option<BusId>) -> &LinkTable {
        if bus.is_some() { &self.members } else { &self.relays }
    }

    fn spawn(&mut self, id: ConnectionId, task: impl Future<Output = Done> + Send + 'static) -> AbortHandle {
        self.tasks.spawn(async move { (id, task.await) })
    }

    fn handle_done(&mut self, id: ConnectionId, done: Done) -> Option<Happening> {
        match done {
            Done::Greeted(greeted) => return self.link(id, greeted.0, greeted.1),
            Done::Served => return None,
            Done::Introduced(_) | Done::Close => self.swarm.close_connection(id),
        };
        let Done::Introduced(answer) = done else { return None };
        Some(Happening::Introduced(self.connections.get(&id)?.key, answer.ok()?))
    }

    fn handle_news(&self, id: ConnectionId, bytes: &[u8]) -> Option<Happening> {
        let open = self.connections.get(&id)?;
        let bus = open.linked.filter(|bus| self.is_welcome(&open.key, *bus))?;
        let news = decode(bytes).inspect_err(|error| debug!(%error, "dropped news that could not be read")).ok()?;
        Some(Happening::News { from: open.key, bus, news })
    }

    fn handle_swarm(&mut self, event: SwarmEvent<BehaviourEvent>) -> Option<Happening> {
        match event {
            SwarmEvent::Behaviour(BehaviourEvent::Streams(event)) => self.handle_stream(event),
            SwarmEvent::ConnectionEstablished { peer_id, connection_id, endpoint, .. } => {
                self.opened(peer_id, connection_id, &endpoint);
            }
            SwarmEvent::ConnectionClosed { connection_id, .. } => return self.closed(connection_id),
            SwarmEvent::IncomingConnectionError { send_back_addr, error, .. } => {
                debug!(from = %send_back_addr, %error, "dropped a connection that failed the handshake");
            }
            other => return Some(Happening::Other(Box::new(other))),
        }
        None
    }

    fn route(&self, endpoint: &ConnectedPoint) -> Option<Route> {
        let (address, dialled) = match endpoint {
            ConnectedPoint::Dialer { address, .. } => (address, true),
            ConnectedPoint::Listener { local_addr, .. } if is_circuit(local_addr) => (local_addr, false),
            ConnectedPoint::Listener { send_back_addr, .. } => (send_back_addr, false),
        };
        if !is_circuit(address) {
            return Some(Route {
                via: None,
                carrier: Carrier::of(address),
                address: without_peer(address.clone()),
                dialled,
            });
        }
        // A dialled circuit names its relay; an accepted one gives the address of the connection to it.
        let relay: Multiaddr = address.iter().take_while(|part| *part != Part::P2pCircuit).collect();
        let carries = |open: &&Connection| match relay.iter().last() {
            Some(Part::P2p(peer)) => PublicKey::of_peer(&peer) == Some(open.key),
            _ => open.route.address == relay,
        };
        let first_hop = self.connections.values().filter(|open| open.route.via.is_none()).find(carries)?;
        Some(Route { via: Some(first_hop.key.id()), dialled, ..first_hop.route.clone() })
    }

    fn opened(&mut self, peer: PeerId, id: ConnectionId, endpoint: &ConnectedPoint) {
        let Some((key, route)) = PublicKey::of_peer(&peer).zip(self.route(endpoint)) else {
            self.swarm.close_connection(id);
            return;
        };
        // In a TCP hole punch both sides dial, and get one connection.
        let defers = matches!(endpoint, ConnectedPoint::Dialer { role_override: Endpoint::Listener, .. })
            && route.carrier != Carrier::Quic;
        if route.dialled && !defers {
            let streams = &mut self.swarm.behaviour_mut().streams;
            [Protocol::Control, Protocol::Bulk].into_iter().for_each(|protocol| streams.open(peer, id, protocol));
        }
        if !self.gate.admits(&peer)
            && let Some(displaced) = self.strangers.enter(ip_of(&route.address), id)
        {
            self.swarm.close_connection(displaced);
        }
        let life = self.spawn(id, async {
            sleep(UNLINKED_LIFE).await;
            Done::Close
        });
        let (control, bulk, linked, requests, serving) = Default::default();
        self.connections.insert(id, Connection { key, route, control, bulk, linked, requests, serving, life });
    }

    fn closed(&mut self, id: ConnectionId) -> Option<Happening> {
        let Connection { key, linked, serving, life, .. } = self.connections.remove(&id)?;
        serving.iter().chain([&life]).for_each(AbortHandle::abort);
        self.strangers.retain(|other| *other != id);
        if self.connections.values().all(|open| open.key != key) {
            let mut access = self.gate.lock();
            access.guests.remove(&key);
            access.passes.remove(&key);
        }
        self.table(linked?).remove(key.id(), id).then_some(Happening::Unlinked(key))
    }

    fn handle_stream(&mut self, StreamEvent { peer, connection: id, outcome }: StreamEvent) {
        let Some(open) = self.connections.get_mut(&id).filter(|open| open.linked.is_none()) else { return };
        match outcome {
            Outcome::Accepted(Protocol::Control, stream) | Outcome::Opened(Protocol::Control, stream) => {
                open.control = Some(stream);
            }
            Outcome::Accepted(Protocol::Bulk, stream) | Outcome::Opened(Protocol::Bulk, stream) => {
                open.bulk = Some(stream)
            }
            Outcome::Accepted(Protocol::Join, stream) => return self.serve_join(id, stream),
            // The peer takes this node for a stranger, having missed its admission.
            Outcome::Failed(Protocol::Control) => self.swarm.behaviour_mut().streams.open(peer, id, Protocol::Join),
            Outcome::Opened(Protocol::Join, stream) => return self.introduce(id, stream),
            Outcome::Failed(Protocol::Join) => drop(self.swarm.close_connection(id)),
            Outcome::Failed(Protocol::Bulk) => {}
        }
        if open.bulk.is_some()
            && let Some(mut control) = open.control.take()
            && let Some(bulk) = open.bulk.take()
        {
            let Route { address, carrier, via, .. } = open.route.clone();
            let observed = if via.is_none() { address } else { Multiaddr::empty() };
            let hello = Hello { version: self.version.clone(), run: self.run, bus: self.bus, observed, carrier };
            self.spawn(id, async move {
                let greeted = link::greet(&mut control, hello).await;
                greeted.map_or(Done::Close, |theirs| Done::Greeted(Box::new((theirs, [control, bulk]))))
            });
        }
    }

    /// One request at a time on each connection, so the bound on strangers bounds these too.
    fn serve_join(&mut self, id: ConnectionId, stream: Stream) {
        let Some(open) = self.connections.get_mut(&id) else { return };
        open.requests += 1;
        if open.requests > REQUESTS_PER_CONNECTION {
            self.swarm.close_connection(id);
            return;
        }
        let (key, from) = (open.key, ip_of(&open.route.address).filter(|_| open.route.via.is_none()));
        let host = self.sinks.frames.clone().map(|incoming| (self.me, incoming));
        let serving = join::serve(stream, (key, from), self.gate.clone(), host);
        let serving = self.tasks.spawn(async move {
            if let Err(error) = serving.await {
                debug!(node = %key.id(), %error, "dropped a malformed or stalled join request");
            }
            (id, Done::Served)
        });
        open.serving.replace(serving).iter().for_each(AbortHandle::abort);
    }

    fn introduce(&mut self, id: ConnectionId, mut stream: Stream) {
        let Some(bus) = self.bus else { return };
        let request = join::Request::Introduce { bus, chain: self.gate.lock().buses[&bus].roster.chain(self.me) };
        self.spawn(id, async move { Done::Introduced(join::ask(&mut stream, request).await) });
    }

    fn link(&mut self, id: ConnectionId, hello: Hello, streams: [Stream; 2]) -> Option<Happening> {
        let Connection { key, route, .. } = self.connections.get(&id)?;
        let (key, node, mut route) = (*key, key.id(), route.clone());
        // It may have been removed while the greetings crossed.
        if !self.is_welcome(&key, hello.bus) {
            self.swarm.close_connection(id);
            return None;
        }
        if !route.dialled && route.via.is_none() {
            route.carrier = hello.carrier;
        }
        let sinks = Sinks { frames: hello.bus.and(self.sinks.frames.clone()), ..self.sinks.clone() };
        let (link, traffic) = LinkHandle::start((node, id, route.clone()), &hello, streams, sinks);
        // One side chooses which spare link to close, or each might close the other's choice.
        // With a relay, that is the node.
        let chooses = self.bus.is_some() && (hello.bus.is_none() || self.me < node);
        for (spare, run) in self.table(hello.bus).insert(node, link) {
            if chooses || run != hello.run {
                self.swarm.close_connection(spare);
            }
        }
        let life = self.spawn(id, async move {
            let error = traffic.await;
            debug!(%node, %error, "link failed");
            Done::Close
        });
        let open = self.connections.get_mut(&id)?;
        std::mem::replace(&mut open.life, life).abort();
        (open.linked, open.route) = (Some(hello.bus), route.clone());
        Some(Happening::Linked { key, route, observed: hello.observed })
    }
}
