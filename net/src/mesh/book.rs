//! Where members and relays were last known to be.

use std::collections::BTreeMap;

use libp2p::Multiaddr;
use serde::{Deserialize, Serialize};

use crate::address::{is_circuit, without_peer};
use crate::{NodeId, PublicKey, RelayAddress};

/// Enough for a machine with many interfaces.
const ADDRESSES_PER_MEMBER: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AddressBook {
    /// The most promising first.
    members: BTreeMap<NodeId, Vec<Multiaddr>>,
    pub relays: RelayList,
}

impl AddressBook {
    pub fn of(&self, node: NodeId) -> &[Multiaddr] {
        self.members.get(&node).map_or(&[], Vec::as_slice)
    }

    /// Puts `addresses` first, and keeps older ones while there is room.
    pub fn suggest(&mut self, node: NodeId, addresses: impl IntoIterator<Item = Multiaddr>) {
        let mut merged = Vec::new();
        for address in addresses.into_iter().map(without_peer).chain(self.members.remove(&node).unwrap_or_default()) {
            if merged.len() < ADDRESSES_PER_MEMBER && !merged.contains(&address) && !is_circuit(&address) {
                merged.push(address);
            }
        }
        self.members.insert(node, merged);
    }

    pub(super) fn forget(&mut self, node: NodeId) {
        self.members.remove(&node);
    }
}

/// The relays of a bus. It needs no quorum, since a relay is often what brings the quorum back:
/// each has a numbered entry, and the highest number wins.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelayList(BTreeMap<PublicKey, (u64, Option<Multiaddr>)>);

impl RelayList {
    pub fn iter(&self) -> impl Iterator<Item = RelayAddress> + '_ {
        self.0.iter().filter_map(|(key, (_, address))| Some(RelayAddress { key: *key, address: address.clone()? }))
    }

    /// Whether it is in use, or was once.
    pub fn has_known(&self, relay: &PublicKey) -> bool {
        self.0.contains_key(relay)
    }

    /// Sets a relay's address, or with none, drops the relay. `now` is in Unix milliseconds.
    pub fn set(&mut self, relay: PublicKey, address: Option<Multiaddr>, now: u64) {
        let entry = self.0.entry(relay).or_default();
        if entry.1 != address {
            *entry = (now.max(entry.0.saturating_add(1)), address);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (relay, theirs) in &other.0 {
            let ours = self.0.entry(*relay).or_default();
            *ours = theirs.max(ours).clone();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_addresses_come_first_and_push_out_the_oldest() {
        let address = |port: usize| format!("/ip4/127.0.0.1/tcp/{port}").parse::<Multiaddr>().unwrap();
        let (mut book, node) = (AddressBook::default(), NodeId::from(1));
        book.suggest(node, (0..ADDRESSES_PER_MEMBER).map(address));
        book.suggest(node, [address(99), address(1)]);
        assert_eq!(book.of(node)[..4], [address(99), address(1), address(0), address(2)]);
        assert_eq!(book.of(node).len(), ADDRESSES_PER_MEMBER);
    }

    #[test]
    fn a_dropped_relay_stays_dropped_whatever_the_clocks_say() {
        let (relay, mut added) = (PublicKey([1; 32]), RelayList::default());
        added.set(relay, Some("/dns/example.org/tcp/1".parse().unwrap()), 5000);
        let mut dropped = added.clone();
        dropped.set(relay, None, 10);
        dropped.merge(&added);
        assert_eq!((added.iter().count(), dropped.iter().count()), (1, 0));
        added.merge(&dropped);
        assert_eq!(added, dropped);
    }
}
