//! Gets a link to every member and relay: directly if it can, and otherwise through one that has.

use std::collections::BTreeSet;
use std::time::Duration;

use libp2p::multiaddr::Protocol;
use libp2p::swarm::dial_opts::{DialOpts, PeerCondition};
use libp2p::swarm::{DialError, FromSwarm, NetworkBehaviour, NewExternalAddrCandidate};
use libp2p::{Multiaddr, PeerId};
use tokio::time::Instant;

use super::Driver;
use crate::address::{ip_of, is_circuit};
use crate::mesh::book::FAREWELL;
use crate::mesh::redial::{self, Attempt, Redial};
use crate::mesh::swarm;
use crate::{Carrier, PublicKey};

/// More than a member has addresses, so only hole punching, which tries ever new ports, reaches it.
const TROUBLES_KEPT: usize = 24;

impl Driver {
    /// Brings the gate, the links and the dialling into line with who the members and relays are.
    pub(super) fn review_peers(&mut self, delay: Duration) {
        let now = crate::unix_millis();
        self.relays = self.book.relays.dialled_at(now).map(|relay| (relay.key, relay.address)).collect();
        self.farewell = (self.relays.len() > self.book.relays.iter().count()).then(|| Instant::now() + FAREWELL);
        let relays: BTreeSet<PublicKey> = self.relays.keys().copied().collect();
        let mut wanted = relays.clone();
        {
            let mut access = self.board.gate.lock();
            wanted.extend(access.buses[&self.bus].members().filter(|key| key.id() != self.board.me));
            access.relays = relays;
        }
        self.board.expel();
        self.redials.retain(|key, _| wanted.contains(key));
        self.survey.lock().troubles.retain(|node, _| wanted.iter().any(|key| key.id() == *node));
        for key in wanted {
            self.redials.entry(key).or_insert_with(|| Redial::after(delay));
        }
    }

    pub(super) fn dial_soon(&mut self, key: PublicKey, delay: Duration) {
        let access = self.board.gate.lock();
        if key.id() != self.board.me && (access.is_member(&key) || access.relays.contains(&key)) {
            self.redials.insert(key, Redial::after(delay));
        }
    }

    pub(super) fn dial_due(&mut self) {
        let now = Instant::now();
        if self.farewell.is_some_and(|end| end <= now) {
            self.review_peers(Duration::ZERO);
        }
        let due: Vec<PublicKey> =
            self.redials.iter().filter(|(_, redial)| redial.due <= now).map(|(key, _)| *key).collect();
        due.into_iter().for_each(|key| self.dial(key));
    }

    fn dial(&mut self, key: PublicKey) {
        let relay = self.relays.get(&key).map(|address| [address.clone()]);
        let route = if relay.is_some() { &self.board.relays } else { &self.board.members }.sound_route(key.id());
        let is_direct = route.as_ref().is_some_and(|route| route.via.is_none());
        let Some((peer, redial)) = key.peer().zip(self.redials.get_mut(&key)).filter(|_| !is_direct) else {
            self.redials.remove(&key);
            return;
        };
        let Attempt { direct, detour } =
            redial.attempt(relay.as_ref().map_or(self.book.of(key.id()), |relay| relay), route.is_some());
        if self.board.is_greeting(&key) {
            return;
        }
        let options = move || DialOpts::peer_id(peer).condition(PeerCondition::Always);
        if !direct.is_empty() {
            // A relay is dialled from the listening port, to learn what a NAT makes of that. A
            // member is not: two such dials would merge into one connection on which both speak first.
            let options = if relay.is_some() { options() } else { options().allocate_new_port() };
            self.lookups.spawn(async move { options.addresses(swarm::resolve(direct).await).build() });
        }
        if let Some(through) = detour.and_then(|nth| self.detour(&key, nth)) {
            self.board.swarm.dial(options().addresses(vec![swarm::circuit_through(through)]).build()).ok();
        }
    }

    /// One of the relays and members that have a direct link both to this node and to `key`.
    fn detour(&self, key: &PublicKey, nth: usize) -> Option<PeerId> {
        let is_direct = |other: &PublicKey| {
            let route =
                self.board.relays.sound_route(other.id()).or_else(|| self.board.members.sound_route(other.id()));
            route.is_some_and(|route| route.via.is_none())
        };
        let leads_there = self.reach.iter().filter(|(other, reach)| reach.contains(&key.id()) && is_direct(other));
        let mut ways: Vec<&PublicKey> = leads_there.map(|(other, _)| other).collect();
        // A relay first: it is there for this, and is not about to close its lid.
        ways.sort_by_key(|other| self.book.relays.iter().all(|relay| relay.key != **other));
        ways.get((nth - 1) % ways.len().max(1))?.peer()
    }

    /// Lets every directly linked member and relay pass circuits on to this node.
    pub(super) fn reserve_circuits(&mut self) {
        let direct = self.board.linked().filter(|(.., route)| route.via.is_none()).map(|(key, ..)| key);
        let lacking: BTreeSet<PublicKey> =
            direct.filter(|key| self.reservations.values().all(|other| other != key)).collect();
        for key in lacking {
            let listener = key.peer().and_then(|peer| self.board.swarm.listen_on(swarm::circuit_through(peer)).ok());
            self.reservations.extend(listener.map(|listener| (listener, key)));
        }
    }

    /// Gives hole punching the addresses to offer. Most NATs keep a port's number if they can, so
    /// the listening port is worth a try beside the one that was seen.
    pub(super) fn note_outside_address(&mut self, seen_by: &PublicKey, observed: &Multiaddr) {
        let Some(ip) = ip_of(observed).filter(|ip| !ip.is_loopback()) else { return };
        let guess = [swarm::tcp_address((ip, self.board.port).into())];
        let mut candidates = redial::over(&[Carrier::Tcp, Carrier::Quic], &guess);
        if self.board.relays.contains(seen_by.id()) {
            candidates.push(observed.clone());
            self.survey.lock().seen_as.insert(seen_by.id(), ip);
        }
        for addr in &candidates {
            let event = FromSwarm::NewExternalAddrCandidate(NewExternalAddrCandidate { addr });
            self.board.swarm.behaviour_mut().hole_punching.on_swarm_event(event);
        }
    }

    /// QUIC and WebSocket are tried at every TCP address, and their failures there add nothing.
    pub(super) fn dial_failed(&mut self, key: PublicKey, error: DialError) {
        let relay = self.relays.get(&key).cloned();
        let describe = |(address, cause): (Multiaddr, String)| {
            let through =
                address.iter().find_map(|part| if let Protocol::P2p(peer) = part { Some(peer) } else { None });
            if is_circuit(&address) {
                return Some((format!("through {}", PublicKey::of_peer(&through?)?.id().short()), cause));
            }
            let is_given = self.book.of(key.id()).iter().chain(&relay).any(|known| *known == address);
            (is_given || Carrier::of(&address) == Carrier::Tcp).then(|| (address.to_string(), cause))
        };
        let troubles: Vec<_> = redial::failures(error).into_iter().filter_map(describe).collect();
        self.note_troubles(key, troubles);
    }

    pub(super) fn note_troubles(&self, key: PublicKey, troubles: impl IntoIterator<Item = (String, String)>) {
        if self.redials.contains_key(&key) {
            let mut survey = self.survey.lock();
            let kept = survey.troubles.entry(key.id()).or_default();
            if kept.len() > TROUBLES_KEPT {
                kept.clear();
            }
            kept.extend(troubles);
        }
    }
}
