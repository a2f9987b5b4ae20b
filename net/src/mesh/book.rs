//! Where members were last known to be, and when to try them again.

use std::collections::BTreeMap;
use std::time::Duration;

use libp2p::Multiaddr;
use libp2p::multiaddr::Protocol;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::NodeId;

/// Enough for two transports on a machine with many interfaces.
const ADDRESSES_PER_MEMBER: usize = 24;
const FIRST_RETRY: Duration = Duration::from_millis(100);
/// A node that starts dials at once, so this only bounds how long a healed network goes unnoticed.
const SLOWEST_RETRY: Duration = Duration::from_secs(2);

/// Members' addresses, the most promising first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AddressBook(BTreeMap<NodeId, Vec<Multiaddr>>);

impl AddressBook {
    pub fn of(&self, node: NodeId) -> &[Multiaddr] {
        self.0.get(&node).map_or(&[], Vec::as_slice)
    }

    /// Puts `addresses` first, and keeps older ones while there is room.
    pub fn suggest(&mut self, node: NodeId, addresses: impl IntoIterator<Item = Multiaddr>) {
        let mut merged = Vec::new();
        for mut address in addresses.into_iter().chain(self.0.remove(&node).unwrap_or_default()) {
            if matches!(address.iter().last(), Some(Protocol::P2p(_))) {
                address.pop();
            }
            if merged.len() < ADDRESSES_PER_MEMBER && !merged.contains(&address) {
                merged.push(address);
            }
        }
        self.0.insert(node, merged);
    }

    pub(super) fn forget(&mut self, node: NodeId) {
        self.0.remove(&node);
    }

    pub(super) fn into_entries(self) -> impl Iterator<Item = (NodeId, Vec<Multiaddr>)> {
        self.0.into_iter()
    }
}

pub(super) fn is_quic(address: &Multiaddr) -> bool {
    address.iter().any(|part| part == Protocol::QuicV1)
}

/// When to dial one member next. Attempts alternate between TCP and QUIC, TCP first: a killed
/// process closes its TCP connections at once, which is what makes failover quick.
pub(super) struct Redial {
    pub due: Instant,
    attempts: u32,
}

impl Redial {
    pub fn after(delay: Duration) -> Self {
        Self { due: Instant::now() + delay, attempts: 0 }
    }

    /// Schedules the next attempt, and says whether this one is over QUIC.
    pub fn attempt(&mut self) -> bool {
        self.due = Instant::now() + (FIRST_RETRY * 2u32.pow(self.attempts.min(8))).min(SLOWEST_RETRY);
        self.attempts += 1;
        self.attempts.is_multiple_of(2)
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
}
