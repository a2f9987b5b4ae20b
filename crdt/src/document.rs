//! A grow-only set of sealed values, as an Automerge document.
//!
//! Applying a change costs time in proportion to the object that it touches, so values go in
//! short lists ("pages") with one writer each. The root maps a unique key to each page, so no two
//! nodes ever create the same object and the document needs no shared first change.

use std::collections::HashSet;

use automerge::sync::{Message, State, SyncDoc};
use automerge::transaction::Transactable;
use automerge::{ActorId, Automerge, AutomergeError, Change, ChangeHash, ObjId, ObjType, ROOT, ReadDoc, ScalarValue};

const PAGE_ENTRIES: usize = 128;

/// The hash of a change that no other change follows.
pub type Head = [u8; 32];

#[derive(Debug, thiserror::Error)]
#[error("bad document data: {0}")]
pub struct DocumentError(String);

impl From<AutomergeError> for DocumentError {
    fn from(error: AutomergeError) -> Self {
        Self(error.to_string())
    }
}

/// What a merge added.
#[derive(Debug, Default)]
pub struct Merged {
    /// To be stored, in this order, and given back to [`Document::load`].
    pub changes: Vec<Vec<u8>>,
    /// To be checked with [`open`](crate::open).
    pub values: Vec<Vec<u8>>,
}

/// One side of a sync with one peer. It assumes that no message is lost.
#[derive(Default)]
pub struct SyncState(State);

impl SyncState {
    /// Notes heads that both sides are known to have, so that the next sync looks only past them.
    pub fn agree(&mut self, heads: &[Head]) {
        self.0.shared_heads = heads.iter().copied().map(ChangeHash).collect();
    }

    /// Forgets what is in flight, for use after a link has dropped.
    pub fn restart(&mut self) {
        self.0 = State { shared_heads: std::mem::take(&mut self.0.shared_heads), ..State::new() };
    }
}

pub struct Document {
    inner: Automerge,
    /// The page that this actor is filling, and how full it is.
    page: Option<(ObjId, usize)>,
    pages_made: u64,
}

impl Document {
    /// Rebuilds a document from a [`save`](Self::save) and the changes after it; with neither it
    /// is empty. `actor` must be new each time: peers reject a reused sequence number for good.
    pub fn load(actor: [u8; 16], saved: Option<Vec<u8>>, changes: Vec<Vec<u8>>) -> Result<Self, DocumentError> {
        let mut inner = saved.map(|saved| Automerge::load(&saved)).transpose()?.unwrap_or_default();
        inner.set_actor(ActorId::from(actor));
        inner.apply_changes(changes.into_iter().map(parse).collect::<Result<Vec<_>, _>>()?)?;
        if !inner.get_missing_deps(&[]).is_empty() {
            return Err(DocumentError("a stored change is missing".into()));
        }
        Ok(Self { inner, page: None, pages_made: 0 })
    }

    pub fn save(&self) -> Vec<u8> {
        self.inner.save_with_options(automerge::SaveOptions { deflate: false, retain_orphans: false })
    }

    pub fn heads(&self) -> Vec<Head> {
        self.inner.get_heads().into_iter().map(|hash| hash.0).collect()
    }

    /// Whether everything up to `heads` is here.
    pub fn contains(&self, heads: &[Head]) -> bool {
        heads.iter().all(|head| self.inner.get_change_meta_by_hash(&ChangeHash(*head)).is_some())
    }

    /// Adds a value and returns the change, to be stored and then gossiped.
    pub fn append(&mut self, value: Vec<u8>) -> Result<Vec<u8>, DocumentError> {
        let key = format!("{}-{}", self.inner.get_actor(), self.pages_made);
        let mut transaction = self.inner.transaction();
        let (page, filled) = match self.page.take().filter(|(_, filled)| *filled < PAGE_ENTRIES) {
            Some(page) => page,
            None => {
                self.pages_made += 1;
                (transaction.put_object(ROOT, key, ObjType::List)?, 0)
            }
        };
        transaction.insert(&page, filled, ScalarValue::Bytes(value))?;
        transaction.commit();
        self.page = Some((page, filled + 1));
        let change = self.inner.get_last_local_change().expect("a change was just committed");
        Ok(change.raw_bytes().to_vec())
    }

    /// Takes in one gossiped change. None means that it follows changes which are not here yet.
    pub fn merge_change(&mut self, bytes: Vec<u8>) -> Result<Option<Merged>, DocumentError> {
        let change = parse(bytes)?;
        if self.contains(&[change.hash().0]) {
            return Ok(Some(Merged::default()));
        }
        if !self.contains(&change.deps().iter().map(|hash| hash.0).collect::<Vec<_>>()) {
            return Ok(None);
        }
        let mut expected: HashSet<ChangeHash> = self.inner.get_heads().into_iter().collect();
        let before: Vec<ChangeHash> = expected.iter().copied().collect();
        expected.retain(|head| !change.deps().contains(head));
        expected.insert(change.hash());
        self.inner.apply_changes([change.clone()])?;
        // Automerge may have been holding later changes from a sync until this one came.
        let alone = self.inner.get_heads().iter().all(|head| expected.contains(head));
        Ok(Some(describe(if alone { vec![change] } else { self.inner.get_changes(&before) })))
    }

    /// The next message of Automerge's sync protocol, if there is anything to say.
    pub fn poll_sync(&self, state: &mut SyncState) -> Option<Vec<u8>> {
        self.inner.generate_sync_message(&mut state.0).map(Message::encode)
    }

    pub fn handle_sync(&mut self, state: &mut SyncState, message: &[u8]) -> Result<Merged, DocumentError> {
        let message = Message::decode(message).map_err(|error| DocumentError(error.to_string()))?;
        let before = self.inner.get_heads();
        self.inner.receive_sync_message(&mut state.0, message)?;
        let unchanged = self.inner.get_heads() == before;
        Ok(if unchanged { Merged::default() } else { describe(self.inner.get_changes(&before)) })
    }

    /// Every value, for an audit.
    pub fn values(&self) -> impl Iterator<Item = Vec<u8>> + '_ {
        let pages = self.inner.values(ROOT).map(|(_, page)| page);
        pages.flat_map(|page| self.inner.values(page)).filter_map(|(value, _)| value.into_bytes().ok())
    }
}

fn parse(bytes: Vec<u8>) -> Result<Change, DocumentError> {
    Change::from_bytes(bytes).map_err(|error| DocumentError(error.to_string()))
}

fn describe(changes: Vec<Change>) -> Merged {
    let mut merged = Merged::default();
    for change in changes {
        let operations = change.decode().operations.into_iter();
        merged.values.extend(operations.filter_map(|operation| operation.primitive_value()?.into_bytes().ok()));
        merged.changes.push(change.raw_bytes().to_vec());
    }
    merged
}

#[cfg(test)]
mod tests {
    use super::*;

    fn empty(actor: u8) -> Document {
        Document::load([actor; 16], None, vec![]).unwrap()
    }

    fn sorted(document: &Document) -> Vec<Vec<u8>> {
        let mut values: Vec<_> = document.values().collect();
        values.sort();
        values
    }

    /// Runs the protocol until both sides are quiet, and counts the values that each gained.
    fn sync(a: &mut Document, b: &mut Document) -> (usize, usize) {
        let (mut at_a, mut at_b, mut gained) = (SyncState::default(), SyncState::default(), (0, 0));
        loop {
            let (from_a, from_b) = (a.poll_sync(&mut at_a), b.poll_sync(&mut at_b));
            if from_a.is_none() && from_b.is_none() {
                return gained;
            }
            gained.1 += from_a.map_or(0, |message| b.handle_sync(&mut at_b, &message).unwrap().values.len());
            gained.0 += from_b.map_or(0, |message| a.handle_sync(&mut at_a, &message).unwrap().values.len());
        }
    }

    #[test]
    fn documents_begun_apart_merge_whole_across_pages() {
        let (mut a, mut b) = (empty(1), empty(2));
        for n in 0..300u32 {
            a.append(n.to_le_bytes().to_vec()).unwrap();
        }
        b.append(b"from b".to_vec()).unwrap();
        assert_eq!(sync(&mut a, &mut b), (1, 300));
        assert_eq!(sorted(&a), sorted(&b));
        assert_eq!(a.inner.length(ROOT), 4);
    }

    #[test]
    fn gossip_counts_once_and_only_in_order() {
        let (mut a, mut b) = (empty(1), empty(2));
        let (first, second) = (a.append(vec![1]).unwrap(), a.append(vec![2]).unwrap());
        assert!(b.merge_change(second.clone()).unwrap().is_none());
        assert_eq!(b.merge_change(first.clone()).unwrap().unwrap().values, [[1]]);
        assert!(b.merge_change(first).unwrap().unwrap().values.is_empty());
        assert_eq!(b.merge_change(second).unwrap().unwrap().values, [[2]]);
        assert!(b.merge_change(b"garbage".to_vec()).is_err());
        assert_eq!(a.heads(), b.heads());
    }

    #[test]
    fn loads_a_save_with_later_changes_and_notices_a_gap() {
        let mut a = empty(1);
        a.append(vec![1]).unwrap();
        let saved = a.save();
        let later = vec![a.append(vec![2]).unwrap(), a.append(vec![3]).unwrap()];
        assert_eq!(sorted(&Document::load([2; 16], Some(saved.clone()), later.clone()).unwrap()), sorted(&a));
        assert!(Document::load([2; 16], Some(saved), later[1..].to_vec()).is_err());
    }
}
