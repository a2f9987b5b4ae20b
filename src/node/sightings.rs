//! What was last known of each member, for when it is out of reach.

use std::collections::BTreeMap;

use meshbus_net::{Link, NodeId};
use serde::{Deserialize, Serialize};

use super::Node;
use crate::store::put_state;

pub const STATE: &str = "sightings";
/// In milliseconds. They are also saved whenever a member comes or goes.
const SAVE_EVERY: u64 = 60_000;

#[derive(Clone, Serialize, Deserialize)]
pub struct Sighting {
    /// In Unix milliseconds.
    pub time: u64,
    /// How far its ledger had come.
    pub progress: Option<u64>,
    pub version: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Sightings {
    last: BTreeMap<NodeId, Sighting>,
    /// When they were last saved, and who was linked then.
    #[serde(skip)]
    saved: (u64, Vec<NodeId>),
}

impl Node {
    /// Every member that was ever linked, as of now.
    pub(super) fn sightings(&self, links: &BTreeMap<NodeId, Link>) -> BTreeMap<NodeId, Sighting> {
        let (now, own) = (self.wall(), self.replica.confirmed().progress());
        let sight = |(node, link): (&NodeId, &Link)| {
            let time = now.saturating_sub(link.silent.as_millis() as u64);
            // It has presumably kept pace since it last said.
            let progress =
                link.progress.map(|[theirs, ours]| theirs.max(own.saturating_sub(ours.saturating_sub(theirs))));
            (*node, Sighting { time, progress, version: link.version.clone() })
        };
        let mut sightings = self.sightings.lock();
        sightings.last.extend(links.iter().map(sight));
        sightings.last.clone()
    }

    pub(super) fn note_sightings(&self) {
        let (links, now) = (self.transport.links(), (self.clock.uptime)());
        let last = self.sightings(&links);
        let (linked, saved) = (links.into_keys().collect::<Vec<_>>(), &mut self.sightings.lock().saved);
        if linked != saved.1 || (!linked.is_empty() && now >= saved.0 + SAVE_EVERY) {
            *saved = (now, linked);
            drop(self.history.transact(move |db| put_state(db, STATE, &Sightings { last, ..Sightings::default() })));
        }
    }
}
