//! The task that runs a node's network: it keeps links up, spreads news of the mesh, and gossips.

mod dialling;
mod telling;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use libp2p::core::transport::ListenerId;
use libp2p::gossipsub::MessageAcceptance;
use libp2p::swarm::SwarmEvent;
use libp2p::swarm::dial_opts::DialOpts;
use libp2p::{Multiaddr, PeerId, dcutr, gossipsub, mdns};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tracing::info;

use super::gate::{Access, Circle, Gate};
use super::redial::Redial;
use super::swarm::{self, BehaviourEvent, Role};
use super::switchboard::{Happening, Switchboard};
use super::{MeshConfig, MeshError, Refusal};
use crate::address::is_circuit;
use crate::{AddressBook, BusId, Carrier, Incoming, NodeId, NodeKey, Pass, PublicKey, Roster, Route, Survey};

/// Of two members that lose their link, the higher id waits this long, so that they seldom both dial.
const GIVE_WAY: Duration = Duration::from_millis(50);
/// After an address is lost, a link that has not answered by then is dialled afresh.
const BENEFIT_OF_DOUBT: Duration = Duration::from_millis(250);

pub(super) enum Command {
    Publish(Vec<u8>),
    Roster(Roster),
    Passes(BTreeSet<Pass>),
}

pub(super) struct Driver {
    pub board: Switchboard,
    bus: BusId,
    key: NodeKey,
    topic: gossipsub::TopicHash,
    /// What the ledger has said, here or on another node. Unlike the gate's, it may be passed on.
    confirmed: Roster,
    passes: BTreeSet<Pass>,
    book: AddressBook,
    /// The relays to keep links to, and when to let go of those that were dropped.
    relays: BTreeMap<PublicKey, Multiaddr>,
    farewell: Option<Instant>,
    pub survey: Arc<Mutex<Survey>>,
    redials: BTreeMap<PublicKey, Redial>,
    lookups: JoinSet<DialOpts>,
    /// The members that each directly linked member or relay can pass a circuit to.
    reach: BTreeMap<PublicKey, BTreeSet<NodeId>>,
    reservations: HashMap<ListenerId, PublicKey>,
    untold: telling::Untold,
    incoming: mpsc::UnboundedSender<Incoming>,
}

impl Driver {
    pub async fn new(config: MeshConfig, incoming: mpsc::UnboundedSender<Incoming>) -> Result<Self, MeshError> {
        let MeshConfig { bus, key, version, listen, mdns, roster, book } = config;
        let mut circle = Circle::default();
        circle.roster = roster;
        let gate = Gate::new(Access { buses: [(bus, circle)].into(), ..Access::default() });
        let board =
            Switchboard::open((&key, Role::Member { bus, mdns }, version), &listen, gate, Some(incoming.clone()))
                .await?;
        let survey = Survey { addresses: board.addresses(), mdns, book: book.clone(), ..Survey::default() };
        let mut driver = Self {
            board,
            bus,
            key,
            topic: swarm::topic(bus).hash(),
            confirmed: Roster::default(),
            passes: BTreeSet::new(),
            book,
            relays: BTreeMap::new(),
            farewell: None,
            survey: Arc::new(Mutex::new(survey)),
            redials: BTreeMap::new(),
            lookups: JoinSet::new(),
            reach: BTreeMap::new(),
            reservations: HashMap::new(),
            untold: telling::Untold::default(),
            incoming,
        };
        driver.review_peers(Duration::ZERO);
        Ok(driver)
    }

    pub async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        loop {
            let due = self.redials.values().map(|redial| redial.due).chain(self.untold.due).chain(self.farewell).min();
            tokio::select! {
                biased;
                command = commands.recv() => match command {
                    Some(command) => self.handle_command(command),
                    None => return,
                },
                Some(Ok(dial)) = self.lookups.join_next() => drop(self.board.swarm.dial(dial)),
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                    self.dial_due();
                    self.tell_due();
                }
                happening = self.board.next() => self.handle(happening),
            }
        }
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Publish(bytes) => {
                // It fails for a large change or with no subscriber yet; sync repairs both.
                if let Some(gossip) = self.board.swarm.behaviour_mut().gossip.as_mut() {
                    gossip.inner.publish(self.topic.clone(), bytes).ok();
                }
            }
            Command::Roster(roster) => drop(self.extend_roster(roster)),
            Command::Passes(passes) if passes != self.passes => {
                self.passes = passes;
                self.untold.note().passes = true;
            }
            Command::Passes(_) => {}
        }
    }

    fn handle(&mut self, happening: Happening) {
        match happening {
            Happening::Linked { key, route, observed } => {
                self.note_outside_address(&key, &observed);
                self.linked(key, route);
            }
            Happening::Unlinked(key) => self.unlinked(key),
            Happening::News { from, bus, news } => self.hear(from, bus.is_some(), *news),
            // Membership is judged when a connection opens, so it takes a new one.
            Happening::Introduced(key, Ok(())) => self.dial_soon(key, Duration::ZERO),
            Happening::Introduced(key, Err(refusal)) => self.refused(key, &refusal),
            Happening::Other(event) => self.handle_swarm(*event),
        }
    }

    fn handle_swarm(&mut self, event: SwarmEvent<BehaviourEvent>) {
        match event {
            SwarmEvent::Behaviour(BehaviourEvent::Gossip(gossipsub::Event::Message {
                propagation_source,
                message_id,
                message,
            })) => self.gossiped(propagation_source, &message_id, message.data),
            SwarmEvent::Behaviour(BehaviourEvent::Mdns(mdns::Event::Discovered(found))) => {
                for (peer, address) in found.into_iter().filter(|(_, address)| Carrier::of(address) == Carrier::Tcp) {
                    if let Some(key) = PublicKey::of_peer(&peer).filter(|key| self.board.gate.lock().is_member(key)) {
                        self.book.suggest(key.id(), [address]);
                        self.dial_soon(key, Duration::ZERO);
                    }
                }
            }
            SwarmEvent::Behaviour(BehaviourEvent::HolePunching(dcutr::Event { remote_peer_id, result: Err(_) })) => {
                let trouble = ("hole punching".into(), "the NATs or firewalls on the way do not allow it".into());
                PublicKey::of_peer(&remote_peer_id)
                    .into_iter()
                    .for_each(|key| self.note_troubles(key, [trouble.clone()]));
            }
            SwarmEvent::OutgoingConnectionError { peer_id: Some(peer), error, .. } => {
                PublicKey::of_peer(&peer)
                    .into_iter()
                    .zip([error])
                    .for_each(|(key, error)| self.dial_failed(key, error));
            }
            SwarmEvent::NewListenAddr { address, .. } if !is_circuit(&address) => {
                self.addresses_changed();
                // A new network is the likeliest moment for old addresses to work again.
                self.redials.values_mut().for_each(|redial| *redial = Redial::after(Duration::ZERO));
            }
            SwarmEvent::ExpiredListenAddr { address, .. } if !is_circuit(&address) => {
                self.addresses_changed();
                self.board.members.doubt();
                self.board.relays.doubt();
                self.review_peers(BENEFIT_OF_DOUBT);
            }
            SwarmEvent::ListenerClosed { listener_id, .. } if self.reservations.remove(&listener_id).is_some() => {
                self.untold.retry_reservations();
            }
            _ => {}
        }
    }

    /// An author sends to all its links, so a message is passed on only if this node has one that the sender lacks.
    fn gossiped(&mut self, sender: PeerId, id: &gossipsub::MessageId, bytes: Vec<u8>) {
        let Some(from) = PublicKey::of_peer(&sender).map(|key| key.id()) else { return };
        let reached_all = self.survey.lock().neighbours.get(&from).is_some_and(|theirs| {
            self.board.members.nodes().iter().all(|node| *node == from || theirs.contains_key(node))
        });
        let verdict = if reached_all { MessageAcceptance::Ignore } else { MessageAcceptance::Accept };
        if let Some(gossip) = self.board.swarm.behaviour_mut().gossip.as_mut() {
            gossip.inner.report_message_validation_result(id, &sender, verdict);
        }
        self.report(Incoming::Gossip { from, bytes, reached_all });
    }

    fn addresses_changed(&mut self) {
        self.survey.lock().addresses = self.board.addresses();
        self.untold.note().book = true;
    }

    fn linked(&mut self, key: PublicKey, route: Route) {
        let node = key.id();
        if route.via.is_none() {
            self.survey.lock().troubles.remove(&node);
            self.reserve_circuits();
        } else {
            self.dial_soon(key, GIVE_WAY);
        }
        self.greet(node);
        info!(%node, via = ?route.via, carrier = %route.carrier, address = %route.address, "link up");
        if self.board.members.contains(node) {
            self.report(Incoming::Up(node));
            self.untold.note().links = true;
        }
    }

    fn unlinked(&mut self, key: PublicKey) {
        let node = key.id();
        self.dial_soon(key, if self.board.me < node { Duration::ZERO } else { GIVE_WAY });
        if self.board.members.contains(node) || self.board.relays.contains(node) {
            // News may have been lost with it.
            self.greet(node);
        } else {
            info!(%node, "link down");
            self.reach.remove(&key);
            self.survey.lock().neighbours.remove(&node);
        }
        if !self.book.relays.has_known(&key) {
            self.report(if self.board.members.contains(node) { Incoming::Up(node) } else { Incoming::Down(node) });
            self.untold.note().links = true;
        }
    }

    /// A relay is believed only with a member's signature.
    fn refused(&mut self, by: PublicKey, refusal: &Refusal) {
        if let Refusal::Removed(proof) = refusal {
            let access = self.board.gate.lock();
            let is_proved = |proof: &crate::Removal| {
                proof.node == self.board.me && proof.holds(self.bus, &access.buses[&self.bus].roster)
            };
            if access.is_member(&by) || proof.as_deref().is_some_and(is_proved) {
                self.report(Incoming::Removed);
            }
        }
        self.survey.lock().troubles.insert(by.id(), [("it answers, and refuses".into(), refusal.to_string())].into());
    }

    /// Whether any of it was new.
    fn extend_roster(&mut self, roster: Roster) -> bool {
        let before = self.confirmed.clone();
        self.confirmed.merge(roster.clone());
        if self.confirmed == before {
            return false;
        }
        roster.removed.iter().for_each(|node| self.book.forget(*node));
        self.board.gate.lock().buses.entry(self.bus).or_default().merge(self.bus, roster);
        self.untold.note().roster = true;
        self.review_peers(Duration::ZERO);
        true
    }

    fn report(&self, event: Incoming) {
        self.incoming.send(event).ok();
    }
}
