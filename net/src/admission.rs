//! Who is a member, and how a node proves it to a member that has not heard of it yet.

use std::collections::{BTreeMap, BTreeSet};

use ed25519_dalek::{Signature, Signer, VerifyingKey};
use serde::{Deserialize, Serialize};

use crate::{BusId, NodeId, NodeKey, PublicKey};

const ADMISSION: &str = "bus admission";
const REMOVAL: &str = "bus removal";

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
        let signature = issuer.signing().sign(&statement(ADMISSION, bus, &key.0)).to_bytes();
        Self { key, issuer: issuer.public(), signature }
    }

    pub(crate) fn holds(&self, bus: BusId) -> bool {
        verify(self.issuer, &statement(ADMISSION, bus, &self.key.0), &self.signature)
    }
}

/// A member's signed word that a node was removed, which a relay can pass on but not make up.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Removal {
    pub node: NodeId,
    witness: PublicKey,
    #[serde(with = "serde_bytes")]
    signature: [u8; 64],
}

impl Removal {
    pub(crate) fn attest(bus: BusId, witness: &NodeKey, node: NodeId) -> Self {
        let signature = witness.signing().sign(&statement(REMOVAL, bus, &node.0)).to_bytes();
        Self { node, witness: witness.public(), signature }
    }

    pub(crate) fn holds(&self, bus: BusId, roster: &Roster) -> bool {
        roster.is_member(&self.witness) && verify(self.witness, &statement(REMOVAL, bus, &self.node.0), &self.signature)
    }
}

fn statement(label: &str, bus: BusId, subject: &[u8]) -> Vec<u8> {
    [label.as_bytes(), &bus.0, subject].concat()
}

fn verify(signer: PublicKey, statement: &[u8], signature: &[u8; 64]) -> bool {
    VerifyingKey::from_bytes(&signer.0)
        .is_ok_and(|signer| signer.verify_strict(statement, &Signature::from_bytes(signature)).is_ok())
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
    pub fn chain(&self, node: NodeId) -> Vec<Admission> {
        let up =
            |admission: &&Admission| self.admitted.get(&admission.issuer.id()).filter(|next| next.key != admission.key);
        std::iter::successors(self.admitted.get(&node), up).take(self.admitted.len()).cloned().collect()
    }

    /// Whether `chain` leads from `key` to a current member without passing a removed node.
    pub fn vouches(&self, bus: BusId, key: PublicKey, chain: &[Admission]) -> bool {
        let Some(last) = chain.iter().position(|admission| self.is_member(&admission.issuer)) else { return false };
        let chain = &chain[..=last];
        chain[0].key == key
            && chain.windows(2).all(|pair| pair[0].issuer == pair[1].key)
            && chain.iter().all(|admission| !self.removed.contains(&admission.key.id()))
            // From the member's end, so that a forgery costs one check.
            && chain.iter().rev().all(|admission| admission.holds(bus))
    }

    /// The roster of the founder alone, if `chain` ends with the admission that founded `bus`.
    pub(crate) fn of_founder(bus: BusId, chain: &[Admission]) -> Option<Self> {
        let first = chain.last().filter(|first| first.issuer == first.key && BusId::founded_by(first.key) == bus)?;
        first.holds(bus).then(|| Self { admitted: [(first.key.id(), first.clone())].into(), removed: BTreeSet::new() })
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
    fn only_its_founder_can_found_a_bus() {
        let bus = BusId::founded_by(key(0));
        let founding = |node: u8| [Admission::issue(bus, &NodeKey([node; 32]), key(node))];
        assert!(Roster::of_founder(bus, &founding(0)).unwrap().vouches(bus, key(0), &founding(0)));
        assert_eq!(Roster::of_founder(bus, &founding(9)), None);
        assert_eq!(
            Roster::of_founder(bus, &[Admission { key: key(0), issuer: key(0), ..founding(9)[0].clone() }]),
            None
        );
    }

    #[test]
    fn only_a_member_can_attest_a_removal() {
        let attested = |witness: u8| Removal::attest(BUS, &NodeKey([witness; 32]), key(1).id());
        assert!(attested(0).holds(BUS, &roster(2)));
        assert!(!attested(9).holds(BUS, &roster(2)));
        assert!(!Removal { node: key(0).id(), ..attested(0) }.holds(BUS, &roster(2)));
    }

    #[test]
    fn a_stranger_cannot_admit_itself() {
        let forged = Admission { issuer: key(0), ..Admission::issue(BUS, &NodeKey([9; 32]), key(9)) };
        assert!(!roster(1).vouches(BUS, key(9), &[forged]));
        assert!(!roster(1).vouches(BUS, key(9), &[Admission::issue(BUS, &NodeKey([9; 32]), key(9))]));
    }
}
