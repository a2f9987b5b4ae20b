//! The outcomes of recent commands, so that a repeated command takes effect once.

use std::collections::{BTreeMap, VecDeque};

use meshbus_crdt::Uid;
use meshbus_net::NodeId;
use serde::{Deserialize, Serialize};

use super::Outcome;
use crate::Result;

/// A node repeats a command within seconds, and a user within minutes. The limits are per node,
/// so that a busy node cannot push out the commands of one that is struggling to get through.
const PER_NODE: usize = 1024;
const KEPT_FOR: u64 = 60 * 60_000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Recent(BTreeMap<NodeId, OfNode>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct OfNode {
    order: VecDeque<(u64, Uid)>,
    outcomes: BTreeMap<Uid, Result<Outcome>>,
}

impl Recent {
    pub fn get(&self, node: NodeId, id: Uid) -> Option<&Result<Outcome>> {
        self.0.get(&node)?.outcomes.get(&id)
    }

    pub fn remember(&mut self, node: NodeId, id: Uid, now: u64, outcome: Result<Outcome>) {
        let recent = self.0.entry(node).or_default();
        while let Some(&(at, oldest)) = recent.order.front()
            && (recent.order.len() >= PER_NODE || at + KEPT_FOR < now)
        {
            recent.order.pop_front();
            recent.outcomes.remove(&oldest);
        }
        recent.order.push_back((now, id));
        recent.outcomes.insert(id, outcome);
    }
}
