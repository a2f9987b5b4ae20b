//! Who is a member, and how a node proves it to a member that has not heard of it yet.

use std::collections::{BTreeMap, BTreeSet};

use ed25519_dalek::{Signature, Signer, VerifyingKey};
use serde::{Deserialize, Serialize};

use crate::{BusId, NodeId, NodeKey, PublicKey};

/// A member's signed word that it let a key in. The founder admits itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Admission {
    pub key: PublicKey,
    pub issuer: PublicKey,
    #[serde(with = "serde_bytes")]
    signature: [u8; 64],
}

impl Admission {
    pub fn issue(bus: BusId, issuer: &NodeKey, key: PublicKey) -> Self {
        Self { key, issuer: issuer.public(), signature: issuer.signing().sign(&statement(bus, key)).to_bytes() }
    }

    fn holds(&self, bus: BusId) -> bool {
        let signature = Signature::from_bytes(&self.signature);
        VerifyingKey::from_bytes(&self.issuer.0)
            .is_ok_and(|issuer| issuer.verify_strict(&statement(bus, self.key), &signature).is_ok())
    }
}

fn statement(bus: BusId, key: PublicKey) -> Vec<u8> {
    [b"bus admission".as_slice(), &bus.0, &key.0].concat()
}

/// Every admission that a node knows of, and which of those nodes were removed since.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    pub admitted: BTreeMap<NodeId, Admission>,
    pub removed: BTreeSet<NodeId>,
}

impl Roster {
    pub fn admit(&mut self, admission: Admission) {
        self.admitted.entry(admission.key.id()).or_insert(admission);
    }

    /// Both halves only grow, so rosters merge in any order.
    pub fn merge(&mut self, other: Self) {
        other.admitted.into_values().for_each(|admission| self.admit(admission));
        self.removed.extend(other.removed);
    }

    pub fn is_member(&self, key: &PublicKey) -> bool {
        !self.removed.contains(&key.id()) && self.admitted.get(&key.id()).is_some_and(|known| known.key == *key)
    }

    pub fn members(&self) -> impl Iterator<Item = PublicKey> + '_ {
        self.admitted.values().map(|admission| admission.key).filter(|key| self.is_member(key))
    }

    /// The admissions from `node` back to the founder.
    pub(crate) fn chain(&self, node: NodeId) -> Vec<Admission> {
        let up =
            |admission: &&Admission| self.admitted.get(&admission.issuer.id()).filter(|next| next.key != admission.key);
        std::iter::successors(self.admitted.get(&node), up).take(self.admitted.len()).cloned().collect()
    }

    /// Whether `chain` leads from `key` to a current member without passing a removed node.
    pub(crate) fn vouches(&self, bus: BusId, mut key: PublicKey, chain: &[Admission]) -> bool {
        for admission in chain {
            if admission.key != key || self.removed.contains(&key.id()) || !admission.holds(bus) {
                return false;
            }
            key = admission.issuer;
            if self.is_member(&key) {
                return true;
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUS: BusId = BusId([1; 16]);

    /// Node 0 founds, and each later node is admitted by the one before.
    fn roster(nodes: u8) -> Roster {
        let mut roster = Roster::default();
        for node in 0..nodes {
            roster.admit(Admission::issue(BUS, &NodeKey([node.saturating_sub(1); 32]), key(node)));
        }
        roster
    }

    fn key(node: u8) -> PublicKey {
        NodeKey([node; 32]).public()
    }

    #[test]
    fn a_chain_convinces_a_member_that_slept_through_the_admissions() {
        let chain = roster(4).chain(key(3).id());
        assert_eq!(chain.len(), 4);
        assert!(roster(2).vouches(BUS, key(3), &chain));
        assert!(!roster(2).vouches(BUS, key(9), &chain), "the chain is someone else's");
        assert!(!roster(2).vouches(BusId([2; 16]), key(3), &chain), "the chain is another bus's");
    }

    #[test]
    fn a_removed_node_vouches_for_nobody() {
        let chain = roster(4).chain(key(3).id());
        for removed in [2, 3] {
            let mut known = roster(3);
            known.removed.insert(key(removed).id());
            assert!(!known.vouches(BUS, key(3), &chain));
        }
    }

    #[test]
    fn a_stranger_cannot_admit_itself() {
        let forged = Admission { issuer: key(0), ..Admission::issue(BUS, &NodeKey([9; 32]), key(9)) };
        assert!(!roster(1).vouches(BUS, key(9), &[forged]));
        assert!(!roster(1).vouches(BUS, key(9), &[Admission::issue(BUS, &NodeKey([9; 32]), key(9))]));
    }
}
