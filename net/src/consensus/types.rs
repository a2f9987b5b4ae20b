//! The types that openraft is instantiated with.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::NodeId;

/// A command as it stands in the log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamped {
    /// The leader's log time, in milliseconds.
    pub at: u64,
    #[serde(with = "serde_bytes")]
    pub command: Vec<u8>,
}

impl fmt::Display for Stamped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {}", self.command.len(), self.at)
    }
}

openraft::declare_raft_types!(
    /// Commands have no response: the proposer learns the outcome by applying the entry itself.
    pub Types: D = Stamped, R = (), NodeId = NodeId, Node = openraft::EmptyNode
);

pub(super) type Raft = openraft::Raft<Types, super::Applier>;
pub(super) type Entry = openraft::type_config::alias::EntryOf<Types>;
pub(super) type LogId = openraft::type_config::alias::LogIdOf<Types>;
pub(super) type Vote = openraft::type_config::alias::VoteOf<Types>;
pub(super) type SnapshotMeta = openraft::type_config::alias::SnapshotMetaOf<Types>;
pub(super) type Snapshot = openraft::type_config::alias::SnapshotOf<Types, Vec<u8>>;
