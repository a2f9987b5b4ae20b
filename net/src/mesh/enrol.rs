//! The newcomer's side of joining: find a member by any means at hand, and apply.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::time::Duration;

use futures::StreamExt;
use libp2p::swarm::dial_opts::{DialOpts, PeerCondition};
use libp2p::swarm::{ConnectionId, SwarmEvent};
use libp2p::{Multiaddr, PeerId, Stream, Swarm, mdns};
use serde_bytes::ByteBuf;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::gate::{Access, Gate};
use super::join::{Application, Request, ask};
use super::streams::{Outcome, Protocol, StreamEvent};
use super::swarm::{self, Behaviour, BehaviourEvent, Role};
use super::{MeshError, Refusal, Welcome, redial};
use crate::address::{is_circuit, without_peer};
use crate::{Admission, BusId, Carrier, NodeKey, Pass, PublicKey, Roster, Secret, Ticket};

/// mDNS asks at once and again after a second, and members answer at once.
const LAN_PATIENCE: Duration = Duration::from_millis(2200);
/// An inviter that has just started, or just made the ticket, needs a moment to tell its relays.
const RELAY_TRIES: u32 = 15;
const RELAY_PAUSE: Duration = Duration::from_millis(200);
/// TCP gets this long to itself, since trying three carriers makes three handshakes.
const HEAD_START: Duration = Duration::from_millis(250);
/// Of the members that a relay offers.
const HOSTS_TRIED: usize = 3;
const ROUNDS: usize = 3;

/// How a node asks to join.
pub struct Approach<'a> {
    pub bus: BusId,
    pub key: &'a NodeKey,
    /// What it says about itself; opaque to the network.
    pub profile: &'a [u8],
    /// Without one, it asks the members on the LAN for approval.
    pub ticket: Option<&'a Ticket>,
    pub mdns: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum JoinError {
    #[error(transparent)]
    Refused(Refusal),
    /// With what was tried, and how each failed.
    #[error("the inviter cannot be reached ({})", .0.join("; "))]
    Unreachable(Vec<String>),
    #[error("the inviter did not answer ({0})")]
    Unanswered(io::Error),
    #[error(transparent)]
    Setup(#[from] MeshError),
}

/// Asking again with the same key is safe, so a lost reply does not waste a ticket.
pub async fn enrol(approach: &Approach<'_>) -> Result<Welcome, JoinError> {
    for _ in 1..ROUNDS {
        match Search::new(approach)?.run().await {
            Err(JoinError::Unanswered(error)) if error.kind() != io::ErrorKind::TimedOut => {}
            outcome => return outcome,
        }
    }
    Search::new(approach)?.run().await
}

enum Step {
    Dial(PublicKey, Vec<Multiaddr>),
    /// Apply on a new stream, or show a relay the pass.
    Open(ConnectionId),
    Hosts(ConnectionId, Vec<PublicKey>),
    /// None if the peer is no member of the bus.
    Applied(ConnectionId, io::Result<Option<Result<Welcome, Refusal>>>),
}

struct Contact {
    peer: PeerId,
    key: PublicKey,
    address: Multiaddr,
    tries: u32,
}

struct Search<'a> {
    approach: &'a Approach<'a>,
    swarm: Swarm<Behaviour>,
    relays: BTreeSet<PublicKey>,
    steps: JoinSet<Step>,
    contacts: HashMap<ConnectionId, Contact>,
    /// Dials and streams that the swarm has yet to report on.
    awaited: BTreeSet<ConnectionId>,
    failures: BTreeMap<String, String>,
    /// The best explanation so far, should nobody give a welcome.
    setback: Option<JoinError>,
}

impl<'a> Search<'a> {
    fn new(approach: &'a Approach<'a>) -> Result<Self, MeshError> {
        let relays: BTreeSet<_> =
            approach.ticket.iter().flat_map(|ticket| &ticket.relays).map(|relay| relay.key).collect();
        let gate = Gate::new(Access { relays: relays.clone(), ..Access::default() });
        let swarm = swarm::build(approach.key, &gate, Role::Newcomer { mdns: approach.mdns })?;
        let (steps, contacts, awaited, failures, setback) = Default::default();
        let mut search = Self { approach, swarm, relays, steps, contacts, awaited, failures, setback };
        if let Some(ticket) = approach.ticket {
            search.seek(ticket.issuer, ticket.addresses.clone());
            ticket.relays.iter().for_each(|relay| search.seek(relay.key, vec![relay.address.clone()]));
        }
        Ok(search)
    }

    fn seek(&mut self, key: PublicKey, addresses: Vec<Multiaddr>) {
        let others = redial::over(&[Carrier::Quic, Carrier::Ws], &addresses);
        self.steps.spawn(async move { Step::Dial(key, swarm::resolve(addresses).await) });
        self.steps.spawn(async move {
            sleep(HEAD_START).await;
            Step::Dial(key, swarm::resolve(others).await)
        });
    }

    async fn run(mut self) -> Result<Welcome, JoinError> {
        let lan_quiet = Instant::now() + if self.approach.mdns { LAN_PATIENCE } else { Duration::ZERO };
        loop {
            let is_idle = self.steps.is_empty() && self.awaited.is_empty();
            tokio::select! {
                Some(Ok(step)) = self.steps.join_next() => {
                    if let Some(outcome) = self.take(step) {
                        return outcome;
                    }
                }
                event = self.swarm.select_next_some() => self.handle(event),
                () = sleep_until(lan_quiet), if is_idle => {
                    let tried = self.failures.iter().map(|(what, cause)| format!("{what}: {cause}")).collect();
                    return Err(self.setback.unwrap_or(JoinError::Unreachable(tried)));
                }
            }
        }
    }

    fn dial(&mut self, key: PublicKey, addresses: Vec<Multiaddr>) {
        let Some(peer) = key.peer() else { return };
        let dial = DialOpts::peer_id(peer).condition(PeerCondition::Disconnected).addresses(addresses).build();
        let id = dial.connection_id();
        self.awaited.extend(self.swarm.dial(dial).ok().map(|()| id));
    }

    fn open(&mut self, id: ConnectionId) {
        if let Some(contact) = self.contacts.get_mut(&id) {
            contact.tries += 1;
            self.swarm.behaviour_mut().streams.open(contact.peer, id, Protocol::Join);
            self.awaited.insert(id);
        }
    }

    fn ask_relay_again(&mut self, id: ConnectionId) {
        let Some(contact) = self.contacts.get(&id) else { return };
        let cause = "the inviter is not linked to it, or has revoked the ticket";
        self.failures.insert(format!("relay {}", contact.address), cause.into());
        if contact.tries < RELAY_TRIES {
            self.steps.spawn(async move {
                sleep(RELAY_PAUSE).await;
                Step::Open(id)
            });
        }
    }

    fn take(&mut self, step: Step) -> Option<Result<Welcome, JoinError>> {
        match step {
            Step::Dial(key, addresses) => self.dial(key, addresses),
            Step::Open(id) => self.open(id),
            Step::Hosts(id, hosts) => {
                let circuit = swarm::circuit_through(self.contacts.get(&id)?.peer);
                let hosts: Vec<PublicKey> = hosts.into_iter().filter(|host| self.may_admit(host)).collect();
                hosts.into_iter().take(HOSTS_TRIED).for_each(|host| self.dial(host, vec![circuit.clone()]));
                self.ask_relay_again(id);
            }
            Step::Applied(id, Ok(Some(Ok(mut welcome)))) => {
                let direct = self.contacts.get(&id).filter(|contact| !is_circuit(&contact.address));
                direct
                    .into_iter()
                    .for_each(|contact| welcome.book.suggest(contact.key.id(), [contact.address.clone()]));
                return Some(Ok(welcome));
            }
            // One member may lack a quorum that another has.
            Step::Applied(_, Ok(Some(Err(refusal @ Refusal::Other(_))))) if self.takes_any_member() => {
                self.setback = Some(JoinError::Refused(refusal));
            }
            Step::Applied(_, Ok(Some(Err(refusal)))) => return Some(Err(JoinError::Refused(refusal))),
            Step::Applied(_, Ok(None)) => {}
            Step::Applied(_, Err(error)) => drop(self.setback.get_or_insert(JoinError::Unanswered(error))),
        }
        None
    }

    fn takes_any_member(&self) -> bool {
        self.approach.ticket.is_none_or(|ticket| ticket.standing)
    }

    fn may_admit(&self, key: &PublicKey) -> bool {
        self.takes_any_member() || self.approach.ticket.is_some_and(|ticket| ticket.issuer == *key)
    }

    fn handle(&mut self, event: SwarmEvent<BehaviourEvent>) {
        match event {
            SwarmEvent::Behaviour(BehaviourEvent::Mdns(mdns::Event::Discovered(found))) => {
                for (peer, address) in found.into_iter().filter(|(_, address)| Carrier::of(address) == Carrier::Tcp) {
                    if let Some(key) = PublicKey::of_peer(&peer).filter(|key| self.may_admit(key)) {
                        self.dial(key, vec![address]);
                    }
                }
            }
            SwarmEvent::ConnectionEstablished {
                peer_id: peer, connection_id: id, endpoint, num_established, ..
            } => {
                self.awaited.remove(&id);
                if let Some(key) = PublicKey::of_peer(&peer).filter(|_| num_established.get() == 1) {
                    let address = without_peer(endpoint.get_remote_address().clone());
                    self.contacts.insert(id, Contact { peer, key, address, tries: 0 });
                    self.open(id);
                }
            }
            SwarmEvent::Behaviour(BehaviourEvent::Streams(StreamEvent { connection, outcome, .. })) => {
                self.awaited.remove(&connection);
                if let Outcome::Opened(_, stream) = outcome {
                    self.speak(connection, stream);
                }
            }
            SwarmEvent::OutgoingConnectionError { connection_id, error, .. } => {
                self.awaited.remove(&connection_id);
                let is_telling = |(address, _): &(Multiaddr, String)| {
                    let given = self.approach.ticket.into_iter().flat_map(|ticket| {
                        ticket.addresses.iter().chain(ticket.relays.iter().map(|relay| &relay.address))
                    });
                    !is_circuit(address)
                        && (Carrier::of(address) == Carrier::Tcp || given.into_iter().any(|given| given == address))
                };
                let failures: Vec<_> = redial::failures(error).into_iter().filter(is_telling).collect();
                self.failures.extend(failures.into_iter().map(|(address, cause)| (address.to_string(), cause)));
            }
            SwarmEvent::ConnectionClosed { connection_id, .. } => {
                if self.awaited.remove(&connection_id) {
                    self.setback.get_or_insert(JoinError::Unanswered(io::ErrorKind::ConnectionAborted.into()));
                }
                self.contacts.remove(&connection_id);
            }
            _ => {}
        }
    }

    /// A member that a ticket names as a relay may also be able to redeem it, so it is asked both.
    fn speak(&mut self, id: ConnectionId, mut stream: Stream) {
        let Some(&Contact { key, tries, .. }) = self.contacts.get(&id) else { return };
        let (bus, secret) = (self.approach.bus, self.approach.ticket.map(|ticket| ticket.secret));
        let is_relay = self.relays.contains(&key);
        match secret.filter(|_| is_relay && (tries > 1 || !self.may_admit(&key))) {
            Some(secret) => self.steps.spawn(async move {
                let hosts = ask(&mut stream, Request::Show { pass: Pass::of(&secret) }).await;
                Step::Hosts(id, hosts.ok().and_then(Result::ok).unwrap_or_default())
            }),
            None => {
                let profile = self.approach.profile.to_vec();
                self.steps.spawn(async move {
                    match apply(stream, (bus, key), secret, profile).await {
                        Ok(None) if is_relay => Step::Open(id),
                        applied => Step::Applied(id, applied),
                    }
                })
            }
        };
    }
}

/// None if the peer cannot prove that it is a member.
async fn apply(
    mut stream: Stream,
    (bus, member): (BusId, PublicKey),
    secret: Option<Secret>,
    profile: Vec<u8>,
) -> io::Result<Option<Result<Welcome, Refusal>>> {
    let chain: Vec<Admission> = match ask(&mut stream, Request::Enrol { bus }).await? {
        Ok(chain) => chain,
        Err(Refusal::OtherBus) => return Ok(None),
        Err(refusal) => return Ok(Some(Err(refusal))),
    };
    if !Roster::of_founder(bus, &chain).is_some_and(|founder| founder.vouches(bus, member, &chain)) {
        return Ok(None);
    }
    ask(&mut stream, Application { secret, profile: ByteBuf::from(profile) }).await.map(Some)
}
