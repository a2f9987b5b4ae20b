//! Who may have what. Every behaviour of a node or relay asks here.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use libp2p::PeerId;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::Refusal;
use crate::{Admission, BusId, NodeId, Pass, PublicKey, Removal, Roster};

/// The members of one bus.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Circle {
    pub roster: Roster,
    /// Kept by a relay, to show to the removed.
    removals: BTreeMap<NodeId, Removal>,
    /// Nodes that the roster lacks, each with the chain that it showed.
    #[serde(skip)]
    introduced: BTreeMap<PublicKey, Vec<Admission>>,
}

impl Circle {
    pub fn has(&self, key: &PublicKey) -> bool {
        self.roster.is_member(key) || self.introduced.contains_key(key)
    }

    pub fn members(&self) -> impl Iterator<Item = PublicKey> + '_ {
        self.roster.members().chain(self.introduced.keys().copied())
    }

    /// The roster, with the nodes that were introduced.
    pub fn everyone(&self) -> Roster {
        let mut roster = self.roster.clone();
        self.introduced.values().for_each(|chain| roster.admit(chain[0].clone()));
        roster
    }

    /// A node that was only introduced loses its place when one on its chain is removed.
    pub fn merge(&mut self, bus: BusId, mut other: Roster) {
        other.admitted.retain(|node, admission| !self.roster.admitted.contains_key(node) && admission.holds(bus));
        self.roster.merge(other);
        let roster = &self.roster;
        self.introduced
            .retain(|key, chain| !roster.admitted.contains_key(&key.id()) && roster.vouches(bus, *key, chain));
    }

    pub fn keep_proof(&mut self, removals: Vec<Removal>) {
        for removal in removals.into_iter().filter(|removal| self.roster.removed.contains(&removal.node)) {
            self.removals.entry(removal.node).or_insert(removal);
        }
    }
}

#[derive(Default)]
pub(super) struct Access {
    /// One on a node. On a relay, those that it serves.
    pub buses: BTreeMap<BusId, Circle>,
    /// A relay that was given no bus serves the first that comes.
    pub takes_first: bool,
    /// The relays that a node uses.
    pub relays: BTreeSet<PublicKey>,
    /// The tickets that each linked member honours.
    pub passes: BTreeMap<PublicKey, BTreeSet<Pass>>,
    /// The ticket that each connected stranger has shown.
    pub guests: BTreeMap<PublicKey, Pass>,
}

impl Access {
    pub fn is_member(&self, key: &PublicKey) -> bool {
        self.buses.values().any(|circle| circle.has(key))
    }

    pub fn is_member_of(&self, bus: BusId, key: &PublicKey) -> bool {
        self.buses.get(&bus).is_some_and(|circle| circle.has(key))
    }

    /// The linked members that honour a ticket.
    pub fn hosts_for(&self, pass: &Pass) -> Vec<PublicKey> {
        let honours = |(key, passes): &(&PublicKey, &BTreeSet<Pass>)| passes.contains(pass) && self.is_member(key);
        self.passes.iter().filter(honours).map(|(key, _)| *key).collect()
    }

    pub fn allows_circuit(&self, from: &PublicKey, to: &PublicKey) -> bool {
        self.buses.values().any(|circle| circle.has(from) && circle.has(to))
            || self.guests.get(from).is_some_and(|pass| self.hosts_for(pass).contains(to))
    }

    /// The circle of `bus`, unless `key` was removed from it.
    pub fn circle_for(&mut self, bus: BusId, key: &PublicKey) -> Result<&mut Circle, Refusal> {
        let circle = self.buses.get_mut(&bus).ok_or(Refusal::OtherBus)?;
        if circle.roster.removed.contains(&key.id()) {
            return Err(Refusal::Removed(circle.removals.get(&key.id()).cloned().map(Box::new)));
        }
        Ok(circle)
    }

    /// Lets `key` in if its chain of admissions leads to a member, or at first contact, to the founder.
    pub fn introduce(&mut self, bus: BusId, key: PublicKey, chain: Vec<Admission>) -> Result<(), Refusal> {
        let is_first_contact =
            self.buses.get(&bus).map_or(self.takes_first, |circle| circle.roster.admitted.is_empty());
        if is_first_contact {
            let founder = Roster::of_founder(bus, &chain).filter(|founder| founder.vouches(bus, key, &chain));
            self.buses.insert(bus, Circle { roster: founder.ok_or(Refusal::Stranger)?, ..Circle::default() });
            self.takes_first = false;
        }
        let circle = self.circle_for(bus, &key)?;
        if !circle.has(&key) {
            if !circle.roster.vouches(bus, key, &chain) {
                return Err(Refusal::Stranger);
            }
            circle.introduced.insert(key, chain);
        }
        Ok(())
    }
}

#[derive(Clone, Default)]
pub(super) struct Gate(Arc<Mutex<Access>>);

impl Gate {
    pub fn new(access: Access) -> Self {
        Self(Arc::new(Mutex::new(access)))
    }

    pub fn lock(&self) -> MutexGuard<'_, Access> {
        self.0.lock()
    }

    pub fn admits_member(&self, peer: &PeerId) -> bool {
        PublicKey::of_peer(peer).is_some_and(|key| self.lock().is_member(&key))
    }

    /// A member, or one of this node's relays.
    pub fn admits(&self, peer: &PeerId) -> bool {
        self.admits_member(peer) || PublicKey::of_peer(peer).is_some_and(|key| self.lock().relays.contains(&key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NodeKey;

    fn key(node: u8) -> PublicKey {
        NodeKey([node; 32]).public()
    }

    /// `nodes[0]` founds a bus, and each later node is admitted by the one before.
    fn bus(nodes: &[u8]) -> (BusId, Roster) {
        let (bus, mut roster) = (BusId::founded_by(key(nodes[0])), Roster::default());
        for (issuer, node) in nodes[..1].iter().chain(nodes).zip(nodes) {
            roster.admit(Admission::issue(bus, &NodeKey([*issuer; 32]), key(*node)));
        }
        (bus, roster)
    }

    fn introduce(access: &mut Access, (bus, roster): &(BusId, Roster), node: u8) -> Result<(), Refusal> {
        access.introduce(*bus, key(node), roster.chain(key(node).id()))
    }

    #[test]
    fn a_relay_with_no_list_serves_the_first_bus_only() {
        let (first, second) = (bus(&[0, 1]), bus(&[5]));
        let mut access = Access { takes_first: true, ..Access::default() };
        assert_eq!(introduce(&mut access, &(first.0, second.1.clone()), 5), Err(Refusal::Stranger));
        assert_eq!(introduce(&mut access, &first, 1), Ok(()));
        assert_eq!(introduce(&mut access, &second, 5), Err(Refusal::OtherBus));
    }

    #[test]
    fn circuits_stay_within_a_bus_and_a_ticket_leads_only_to_who_honours_it() {
        let (first, second) = (bus(&[0, 1]), bus(&[5]));
        let buses = [first.0, second.0].map(|bus| (bus, Circle::default())).into();
        let mut access = Access { buses, ..Access::default() };
        introduce(&mut access, &first, 1).and_then(|()| introduce(&mut access, &second, 5)).unwrap();
        access.passes.insert(key(1), [Pass([7; 16])].into());
        access.guests.extend([(key(8), Pass([7; 16])), (key(9), Pass([6; 16]))]);
        let allowed = [(0, 1), (0, 5), (8, 1), (8, 0), (9, 1), (1, 8)];
        let allowed = allowed.map(|(from, to)| access.allows_circuit(&key(from), &key(to)));
        assert_eq!(allowed, [true, false, true, false, false, false]);
    }

    #[test]
    fn a_removal_ends_the_tickets_and_the_unconfirmed_admissions_of_the_removed() {
        let (known, whole) = (bus(&[0, 1]), bus(&[0, 1, 2]));
        let mut access = Access { takes_first: true, ..Access::default() };
        introduce(&mut access, &whole, 2).unwrap();
        access.buses.get_mut(&known.0).unwrap().merge(known.0, known.1.clone());
        access.passes.insert(key(1), [Pass([7; 16])].into());
        assert!(access.is_member(&key(2)));
        access.buses.get_mut(&known.0).unwrap().merge(known.0, Roster { removed: [key(1).id()].into(), ..known.1 });
        assert!(!access.is_member(&key(2)) && access.hosts_for(&Pass([7; 16])).is_empty());
        assert_eq!(introduce(&mut access, &whole, 1), Err(Refusal::Removed(None)));
        assert_eq!(introduce(&mut access, &whole, 2), Err(Refusal::Stranger));
    }
}
