//! What linked nodes and relays tell each other about the mesh itself.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{AddressBook, NodeId, Pass, Removal, Roster};

/// Sent when a link comes up and whenever something changes. What has not changed is left out.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct News {
    /// Only what the ledger has confirmed.
    pub roster: Option<Roster>,
    /// For relays, which the removed would not believe without them.
    pub removals: Vec<Removal>,
    /// The sender's own addresses, those that it knows for others, and the relays. Not for relays.
    pub book: Option<AddressBook>,
    /// The members that the sender is linked to, with the relay or member that each goes through.
    pub links: Option<BTreeMap<NodeId, Option<NodeId>>>,
    /// The tickets that the sender honours.
    pub passes: Option<BTreeSet<Pass>>,
}
