//! Where members and relays were last known to be.

use std::collections::BTreeMap;
use std::time::Duration;

use libp2p::Multiaddr;
use serde::{Deserialize, Serialize};

use crate::address::{is_circuit, without_peer};
use crate::{NodeId, PublicKey, RelayAddress};

/// Enough for a machine with many interfaces.
const ADDRESSES_PER_MEMBER: usize = 16;
/// How long a relay is still used after it was dropped.
pub(super) const FAREWELL: Duration = Duration::from_secs(15);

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
pub struct RelayList(BTreeMap<PublicKey, Entry>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Entry {
    /// Unix milliseconds, unless that would not have been the highest.
    changed: u64,
    dropped: bool,
    address: Multiaddr,
}

impl RelayList {
    /// From what a file says: the relays in use, and when each that was ever known last changed.
    pub fn from_parts(relays: &[RelayAddress], changes: &BTreeMap<PublicKey, u64>) -> Self {
        let dropped =
            changes.iter().map(|(key, at)| (*key, Entry { changed: *at, dropped: true, address: Multiaddr::empty() }));
        let in_use = relays.iter().map(|RelayAddress { key, address }| {
            (*key, Entry { changed: changes.get(key).copied().unwrap_or(0), dropped: false, address: address.clone() })
        });
        Self(dropped.chain(in_use).collect())
    }

    pub fn changes(&self) -> BTreeMap<PublicKey, u64> {
        self.0.iter().map(|(key, entry)| (*key, entry.changed)).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = RelayAddress> + '_ {
        self.dialled_at(u64::MAX)
    }

    /// Those in use, and those just dropped, since the word of that may have no other way to the members.
    pub(super) fn dialled_at(&self, now: u64) -> impl Iterator<Item = RelayAddress> + '_ {
        let is_dialled =
            move |entry: &Entry| !entry.dropped || now.abs_diff(entry.changed) < FAREWELL.as_millis() as u64;
        let dialled = self.0.iter().filter(move |(_, entry)| is_dialled(entry) && !entry.address.is_empty());
        dialled.map(|(key, entry)| RelayAddress { key: *key, address: entry.address.clone() })
    }

    /// Whether it is in use, or was once.
    pub(super) fn has_known(&self, relay: &PublicKey) -> bool {
        self.0.contains_key(relay)
    }

    /// Adds, moves or drops a relay. `now` is in Unix milliseconds.
    pub fn set(&mut self, RelayAddress { key, address }: RelayAddress, dropped: bool, now: u64) {
        let before = self.0.get(&key);
        if before.is_none_or(|before| (before.dropped, &before.address) != (dropped, &address)) {
            let changed = before.map_or(now, |before| now.max(before.changed.saturating_add(1)));
            self.0.insert(key, Entry { changed, dropped, address });
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (relay, theirs) in &other.0 {
            let newest = self.0.get(relay).map_or(theirs, |ours| ours.max(theirs)).clone();
            self.0.insert(*relay, newest);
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
        let relay = RelayAddress { key: PublicKey([1; 32]), address: "/dns/example.org/tcp/1".parse().unwrap() };
        let mut added = RelayList::default();
        added.set(relay.clone(), false, 5000);
        let mut dropped = added.clone();
        dropped.set(relay, true, 10);
        assert_eq!([6000, 60_000].map(|now| dropped.dialled_at(now).count()), [1, 0]);
        let mut by_file = added.clone();
        by_file.merge(&RelayList::from_parts(&[], &dropped.changes()));
        assert_eq!(by_file.iter().count(), 0);
        dropped.merge(&added);
        assert_eq!((added.iter().count(), dropped.iter().count()), (1, 0));
        added.merge(&dropped);
        assert_eq!(added, dropped);
    }
}
