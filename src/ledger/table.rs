//! The held locks, indexed so that no common operation looks at all of them.

use std::collections::{BTreeMap, BTreeSet};

use meshbus_crdt::Uid;
use serde::{Deserialize, Serialize, Serializer};

use super::Target;

pub type LockId = u64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lock {
    pub target: Target,
    pub owner: String,
    pub shared: bool,
    pub note: String,
    pub claim: Option<String>,
    /// The lease, in milliseconds from the grant or the owner's last activity, whichever is later.
    pub ttl: u64,
    pub since: u64,
    /// 0 while it is provisional.
    pub token: u64,
    /// The command that gave it to this owner. Unlike the token, it is the same before and after a merge.
    pub grant: Uid,
    /// The open handoff that this lock is part of.
    pub pending: Option<String>,
    /// A hook took it. Its lease runs from `since` alone, which each edit moves on.
    #[serde(default)]
    pub automatic: bool,
}

impl Lock {
    fn place_among_owned(&self) -> u64 {
        if self.automatic { 0 } else { self.ttl }
    }

    pub fn excludes(&self, target: &Target, shared: bool) -> bool {
        !(self.shared && shared) && self.target.overlaps(target)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(from = "Vec<Lock>")]
pub struct LockTable {
    locks: BTreeMap<LockId, Lock>,
    by_anchor: BTreeSet<(String, LockId)>,
    /// Each owner's locks by lease, so that the first to expire is among the first here.
    by_owner: BTreeMap<String, BTreeSet<(u64, LockId)>>,
    /// While set: each lock that was inserted (true) or removed (false).
    pub(super) journal: Option<Vec<(bool, Lock)>>,
}

impl From<Vec<Lock>> for LockTable {
    fn from(locks: Vec<Lock>) -> Self {
        let mut table = Self::default();
        locks.into_iter().for_each(|lock| table.insert(lock));
        table
    }
}

impl Serialize for LockTable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.locks.values())
    }
}

impl LockTable {
    /// Ids are private to one copy of the table; only their order, that of insertion, is shared.
    pub fn insert(&mut self, lock: Lock) {
        let id = self.locks.last_key_value().map_or(0, |(last, _)| last + 1);
        self.by_anchor.insert((lock.target.anchor().into(), id));
        self.by_owner.entry(lock.owner.clone()).or_default().insert((lock.place_among_owned(), id));
        self.journal.iter_mut().for_each(|journal| journal.push((true, lock.clone())));
        self.locks.insert(id, lock);
    }

    pub fn remove(&mut self, id: LockId) -> Lock {
        let lock = self.locks.remove(&id).expect("lock ids come from this table");
        self.journal.iter_mut().for_each(|journal| journal.push((false, lock.clone())));
        self.by_anchor.remove(&(lock.target.anchor().into(), id));
        if let Some(owned) = self.by_owner.get_mut(&lock.owner) {
            owned.remove(&(lock.place_among_owned(), id));
            if owned.is_empty() {
                self.by_owner.remove(&lock.owner);
            }
        }
        lock
    }

    pub fn set_pending(&mut self, id: LockId, handoff: Option<String>) {
        self.locks.entry(id).and_modify(|lock| lock.pending = handoff);
    }

    pub fn restart_lease(&mut self, id: LockId, now: u64) {
        self.locks.entry(id).and_modify(|lock| lock.since = now);
    }

    pub fn get(&self, id: LockId) -> &Lock {
        &self.locks[&id]
    }

    pub fn len(&self) -> usize {
        self.locks.len()
    }

    /// In order of path.
    pub fn iter(&self) -> impl Iterator<Item = &Lock> {
        self.by_anchor.iter().map(|(_, id)| self.get(*id))
    }

    pub fn owners(&self) -> impl Iterator<Item = &str> {
        self.by_owner.keys().map(String::as_str)
    }

    /// The automatic ones, then by length of lease.
    pub fn owned_by(&self, owner: &str) -> impl Iterator<Item = (LockId, &Lock)> + use<'_> {
        self.by_owner.get(owner).into_iter().flatten().map(|(_, id)| (*id, self.get(*id)))
    }

    /// The locks on the same path, whatever their regions.
    pub fn at<'a>(&'a self, target: &'a Target) -> impl Iterator<Item = (LockId, &'a Lock)> {
        self.anchored(target.anchor()).filter(|(_, lock)| lock.target.same_path(target))
    }

    /// Only locks anchored above, at or beneath the target's anchor can overlap it.
    pub fn overlapping<'a>(&'a self, target: &'a Target) -> impl Iterator<Item = (LockId, &'a Lock)> {
        let anchor = target.anchor();
        let above = anchor.match_indices('/').map(|(at, _)| &anchor[..at]).chain((!anchor.is_empty()).then_some(""));
        let inside = if anchor.is_empty() { "\0".to_owned() } else { format!("{anchor}/") };
        let beneath = self
            .by_anchor
            .range((inside.clone(), 0)..)
            .take_while(move |(key, _)| anchor.is_empty() || key.starts_with(&inside));
        (std::iter::once(anchor).chain(above).flat_map(|key| self.anchored(key)))
            .chain(beneath.map(|(_, id)| (*id, self.get(*id))))
            .filter(|(_, lock)| lock.target.overlaps(target))
    }

    fn anchored(&self, anchor: &str) -> impl Iterator<Item = (LockId, &Lock)> + use<'_> {
        self.by_anchor
            .range((anchor.to_owned(), 0)..=(anchor.to_owned(), LockId::MAX))
            .map(|(_, id)| (*id, self.get(*id)))
    }
}
