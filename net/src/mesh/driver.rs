//! The task that polls the swarm: it dials members, turns connections into links, and gossips.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use libp2p::core::ConnectedPoint;
use libp2p::multiaddr::Protocol as Part;
use libp2p::swarm::dial_opts::{DialOpts, PeerCondition};
use libp2p::swarm::{ConnectionId, SwarmEvent};
use libp2p::{Multiaddr, PeerId, Stream, Swarm, gossipsub, mdns};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{debug, info};

use super::book::{Redial, is_quic};
use super::gate::Gate;
use super::link::{self, Hello, LinkHandle, LinkTable};
use super::streams::{Outcome, Protocol, StreamEvent};
use super::swarm::{self, Behaviour, BehaviourEvent};
use super::{MeshConfig, MeshError, Refusal, join};
use crate::{AddressBook, BusId, Incoming, NodeId, PublicKey, Roster, random};

/// Strangers being answered at one time.
const JOINS_AT_ONCE: usize = 16;
/// Interfaces report their addresses in one burst; this much quiet ends it.
const INTERFACES_QUIET: Duration = Duration::from_millis(5);
/// Of two members that lose their link, the higher id waits this long, so that they seldom both dial.
const GIVE_WAY: Duration = Duration::from_millis(50);

pub(super) enum Command {
    Publish(Vec<u8>),
    Roster(Roster),
}

/// How a task of the driver ended.
enum Done {
    Resolved(PeerId, Vec<Multiaddr>),
    Greeted(ConnectionId, Box<(Hello, [Stream; 2])>),
    Close(ConnectionId),
    Nothing,
}

/// A connection, from its opening until it closes.
struct Connection {
    key: PublicKey,
    quic: bool,
    /// The address that this side dialled.
    dialled: Option<Multiaddr>,
    control: Option<Stream>,
    bulk: Option<Stream>,
}

pub(super) struct Driver {
    bus: BusId,
    me: NodeId,
    version: String,
    run: u64,
    swarm: Swarm<Behaviour>,
    topic: gossipsub::IdentTopic,
    pub gate: Gate,
    links: LinkTable,
    book: AddressBook,
    announced: Vec<Multiaddr>,
    addresses: Arc<Mutex<Vec<Multiaddr>>>,
    connections: HashMap<ConnectionId, Connection>,
    redials: BTreeMap<PublicKey, Redial>,
    joins: Arc<Semaphore>,
    tasks: JoinSet<Done>,
    incoming: mpsc::UnboundedSender<Incoming>,
}

impl Driver {
    pub fn new(
        config: MeshConfig,
        links: LinkTable,
        addresses: Arc<Mutex<Vec<Multiaddr>>>,
        incoming: mpsc::UnboundedSender<Incoming>,
    ) -> Result<(Self, u16), MeshError> {
        let gate = Gate::default();
        let mut swarm = swarm::build(&config.key, gate.clone(), config.mdns)?;
        let port = swarm::listen(&mut swarm, config.bind, &config.ports)?;
        let topic = gossipsub::IdentTopic::new(format!("bus/1/{}", config.bus));
        swarm.behaviour_mut().gossip.inner.subscribe(&topic).map_err(|error| MeshError::Setup(error.to_string()))?;
        let host = config.host.map(|host| host.parse::<IpAddr>().map_or_else(|_| Part::Dns(host.into()), Part::from));
        let mut driver = Self {
            bus: config.bus,
            me: config.key.public().id(),
            version: config.version,
            run: u64::from_le_bytes(random()),
            swarm,
            topic,
            gate,
            links,
            book: config.book,
            announced: host.into_iter().flat_map(|host| swarm::both_transports(&host.into(), port)).collect(),
            addresses,
            connections: HashMap::new(),
            redials: BTreeMap::new(),
            joins: Arc::new(Semaphore::new(JOINS_AT_ONCE)),
            tasks: JoinSet::new(),
            incoming,
        };
        driver.extend_roster(config.roster);
        Ok((driver, port))
    }

    /// Waits for the listeners' addresses, so that the first ticket and greeting have them.
    pub async fn learn_own_addresses(&mut self) {
        let patience = |found: bool| if found { INTERFACES_QUIET } else { Duration::from_secs(1) };
        while let Ok(event) = timeout(patience(self.listens_on_both()), self.swarm.select_next_some()).await {
            let about_listening = matches!(event, SwarmEvent::NewListenAddr { .. });
            self.handle_swarm(event);
            if !about_listening && self.listens_on_both() {
                break;
            }
        }
    }

    fn listens_on_both(&self) -> bool {
        [true, false].into_iter().all(|quic| self.swarm.listeners().any(|address| is_quic(address) == quic))
    }

    pub async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        loop {
            let due = self.redials.values().map(|redial| redial.due).min();
            tokio::select! {
                biased;
                command = commands.recv() => match command {
                    // It fails for a large change or with no subscriber yet; sync repairs both.
                    Some(Command::Publish(bytes)) => drop(self.swarm.behaviour_mut().gossip.inner.publish(self.topic.hash(), bytes)),
                    Some(Command::Roster(roster)) => self.extend_roster(roster),
                    None => return,
                },
                Some(Ok(done)) = self.tasks.join_next() => self.handle_done(done),
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => self.dial_due(),
                event = self.swarm.select_next_some() => self.handle_swarm(event),
            }
        }
    }

    fn extend_roster(&mut self, roster: Roster) {
        self.gate.0.lock().merge(roster);
        let roster = self.gate.0.lock().clone();
        self.redials.retain(|key, _| roster.is_member(key));
        for key in roster.members().filter(|key| key.id() != self.me && !self.links.contains(key.id())) {
            self.redials.entry(key).or_insert_with(|| Redial::after(Duration::ZERO));
        }
        for (id, connection) in &self.connections {
            if roster.removed.contains(&connection.key.id()) {
                self.swarm.close_connection(*id);
            }
        }
        roster.removed.iter().for_each(|node| self.book.forget(*node));
    }

    fn dial_due(&mut self) {
        let now = Instant::now();
        for (key, redial) in self.redials.iter_mut().filter(|(_, redial)| redial.due <= now) {
            let quic = redial.attempt();
            let connecting = self.connections.values().any(|open| open.key == *key && open.dialled.is_some());
            let addresses: Vec<_> =
                self.book.of(key.id()).iter().filter(|address| is_quic(address) == quic).cloned().collect();
            if let Some(peer) = key.peer().filter(|_| !connecting && !addresses.is_empty()) {
                let resolving = futures::future::join_all(addresses.into_iter().map(swarm::resolve));
                self.tasks.spawn(async move { Done::Resolved(peer, resolving.await.concat()) });
            }
        }
    }

    fn handle_done(&mut self, done: Done) {
        match done {
            Done::Resolved(peer, addresses) => {
                // From a fresh port: two dials between listening ports would merge into one
                // connection on which both sides think that they speak first.
                let dial = DialOpts::peer_id(peer).condition(PeerCondition::Always).allocate_new_port();
                self.swarm.dial(dial.addresses(addresses).build()).ok();
            }
            Done::Greeted(id, greeted) => self.link(id, greeted.0, greeted.1),
            Done::Close(id) => drop(self.swarm.close_connection(id)),
            Done::Nothing => {}
        }
    }

    fn handle_swarm(&mut self, event: SwarmEvent<BehaviourEvent>) {
        match event {
            SwarmEvent::Behaviour(BehaviourEvent::Gossip(gossipsub::Event::Message {
                propagation_source,
                message,
                ..
            })) => {
                if let Some(key) = PublicKey::of_peer(&propagation_source) {
                    self.report(Incoming::Gossip { from: key.id(), bytes: message.data });
                }
            }
            SwarmEvent::Behaviour(BehaviourEvent::Streams(event)) => self.handle_stream(event),
            SwarmEvent::Behaviour(BehaviourEvent::Mdns(mdns::Event::Discovered(found))) => {
                for (peer, address) in found {
                    PublicKey::of_peer(&peer).into_iter().for_each(|key| self.suggest(key.id(), vec![address.clone()]));
                }
            }
            SwarmEvent::ConnectionEstablished { peer_id, connection_id, endpoint, .. } => {
                self.opened(peer_id, connection_id, endpoint);
            }
            SwarmEvent::ConnectionClosed { connection_id, .. } => self.closed(connection_id),
            SwarmEvent::NewListenAddr { .. } | SwarmEvent::ExpiredListenAddr { .. } => {
                let mut listening: Vec<_> = self.swarm.listeners().cloned().collect();
                listening
                    .sort_by_key(|address| matches!(address.iter().next(), Some(Part::Ip4(ip)) if ip.is_loopback()));
                *self.addresses.lock() = [self.announced.clone(), listening].concat();
                // A new network is the likeliest moment for old addresses to work again.
                self.redials.values_mut().for_each(|redial| *redial = Redial::after(Duration::ZERO));
            }
            SwarmEvent::IncomingConnectionError { send_back_addr, error, .. } => {
                debug!(from = %send_back_addr, %error, "dropped a connection that failed the handshake");
            }
            _ => {}
        }
    }

    fn opened(&mut self, peer: PeerId, id: ConnectionId, endpoint: ConnectedPoint) {
        let Some(key) = PublicKey::of_peer(&peer) else {
            self.swarm.close_connection(id);
            return;
        };
        let address = endpoint.get_remote_address();
        let dialled = endpoint.is_dialer().then(|| address.clone());
        if dialled.is_some() {
            let streams = &mut self.swarm.behaviour_mut().streams;
            [Protocol::Control, Protocol::Bulk].into_iter().for_each(|protocol| streams.open(peer, id, protocol));
        }
        self.connections.insert(id, Connection { key, quic: is_quic(address), dialled, control: None, bulk: None });
    }

    fn closed(&mut self, id: ConnectionId) {
        let Some(Connection { key, .. }) = self.connections.remove(&id) else { return };
        let node = key.id();
        if !self.links.remove(node, id) {
            return;
        }
        if self.links.contains(node) {
            return self.report(Incoming::Up(node));
        }
        info!(%node, "link down");
        self.report(Incoming::Down(node));
        if self.gate.0.lock().is_member(&key) {
            self.redials.insert(key, Redial::after(if self.me < node { Duration::ZERO } else { GIVE_WAY }));
        }
    }

    fn handle_stream(&mut self, StreamEvent { peer, connection: id, outcome }: StreamEvent) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        match outcome {
            Outcome::Accepted(Protocol::Control, stream) | Outcome::Opened(Protocol::Control, stream) => {
                connection.control = Some(stream);
            }
            Outcome::Accepted(Protocol::Bulk, stream) | Outcome::Opened(Protocol::Bulk, stream) => {
                connection.bulk = Some(stream)
            }
            Outcome::Accepted(Protocol::Join, stream) => {
                let key = connection.key;
                return self.serve_join(key, stream);
            }
            // The peer takes this node for a stranger, having missed its admission.
            Outcome::Failed(Protocol::Control) => self.swarm.behaviour_mut().streams.open(peer, id, Protocol::Join),
            Outcome::Opened(Protocol::Join, stream) => return self.introduce(id, stream),
            Outcome::Failed(Protocol::Join) => drop(self.swarm.close_connection(id)),
            Outcome::Failed(Protocol::Bulk) => {}
        }
        if connection.bulk.is_some()
            && let Some(mut control) = connection.control.take()
            && let Some(bulk) = connection.bulk.take()
        {
            let mut book = self.book.clone();
            book.forget(self.me);
            book.suggest(self.me, self.addresses.lock().clone());
            let hello = Hello { version: self.version.clone(), run: self.run, book };
            self.tasks.spawn(async move {
                let greeted = link::greet(&mut control, hello).await;
                greeted.map_or(Done::Close(id), |theirs| Done::Greeted(id, Box::new((theirs, [control, bulk]))))
            });
        }
    }

    fn serve_join(&mut self, key: PublicKey, stream: Stream) {
        let Ok(permit) = self.joins.clone().try_acquire_owned() else { return };
        let serving = join::serve(stream, (self.bus, key), self.gate.clone(), self.incoming.clone());
        self.tasks.spawn(async move {
            if let Err(error) = serving.await {
                debug!(node = %key.id(), %error, "dropped a malformed or stalled join request");
            }
            drop(permit);
            Done::Nothing
        });
    }

    fn introduce(&mut self, id: ConnectionId, stream: Stream) {
        let request = join::Request::Introduce { chain: self.gate.0.lock().chain(self.me) };
        let incoming = self.incoming.clone();
        self.tasks.spawn(async move {
            if let Ok(Err(Refusal::Removed)) = join::ask(stream, request).await {
                incoming.send(Incoming::Removed).ok();
            }
            Done::Close(id)
        });
    }

    fn link(&mut self, id: ConnectionId, hello: Hello, streams: [Stream; 2]) {
        // It may have been removed while the greetings crossed.
        let member = self.connections.get(&id).filter(|connection| self.gate.0.lock().is_member(&connection.key));
        let Some(Connection { key, quic, dialled, .. }) = member else { return };
        let (node, dialled) = (key.id(), dialled.clone());
        self.redials.remove(key);
        let (link, traffic) = LinkHandle::start((node, id, *quic), &hello, streams, self.incoming.clone());
        // One side chooses which spare link to close, or each might close the other's choice.
        for (spare, run) in self.links.insert(node, link) {
            if self.me < node || run != hello.run {
                self.swarm.close_connection(spare);
            }
        }
        info!(%node, version = hello.version, "link up");
        self.report(Incoming::Up(node));
        self.tasks.spawn(async move {
            let error = traffic.await;
            debug!(%node, %error, "link failed");
            Done::Close(id)
        });
        let before = self.book.clone();
        for (other, addresses) in hello.book.into_entries() {
            if other == node {
                self.book.forget(node);
                self.book.suggest(node, dialled.iter().cloned().chain(addresses));
            } else {
                self.suggest(other, addresses);
            }
        }
        if self.book != before {
            self.report(Incoming::Addresses(self.book.clone()));
        }
    }

    /// Hearsay matters only for a member that is not linked; a new address is tried at once.
    fn suggest(&mut self, node: NodeId, addresses: Vec<Multiaddr>) {
        let Some((_, redial)) = self.redials.iter_mut().find(|(key, _)| key.id() == node) else { return };
        if addresses.iter().any(|address| !self.book.of(node).contains(address)) {
            self.book.suggest(node, addresses);
            *redial = Redial::after(Duration::ZERO);
        }
    }

    fn report(&self, event: Incoming) {
        self.incoming.send(event).ok();
    }
}
