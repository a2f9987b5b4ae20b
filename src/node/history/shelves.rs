//! The named documents. Only those in use are in memory; of the rest, only the heads are.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use meshbus_crdt::{Document, Head, Record, Shelf};
use meshbus_net::random;
use tokio::time::Instant;

use crate::store::{Database, documents};
use crate::{Error, Result};

const LIVE: &str = "live";
/// An old volume leaves memory this long after a peer last needed it.
const KEPT_OPEN: Duration = Duration::from_secs(30);
/// A document is saved whole once its loose changes outweigh both this and half of its last save,
/// which keeps the total cost of saving in proportion to its size.
const LOOSE_BYTES: usize = 1 << 20;

/// The document for a record that is written at `now`.
pub fn name_for(record: &Record, now: u64) -> String {
    match record.event.shelf() {
        Shelf::Live => LIVE.into(),
        Shelf::Volume => volume(now),
    }
}

fn volume(now: u64) -> String {
    chrono::DateTime::from_timestamp_millis(now as i64).unwrap_or_default().format("%Y-%m").to_string()
}

struct Open {
    document: Document,
    used: Instant,
    saved_bytes: usize,
    loose_bytes: usize,
}

pub struct Shelves {
    database: Arc<Database>,
    open: BTreeMap<String, Open>,
    /// None where the heads can be learned only by loading.
    closed: BTreeMap<String, Option<Vec<Head>>>,
}

impl Shelves {
    pub fn new(database: Arc<Database>) -> Result<Self> {
        let closed = database.read(documents::list)?.into_iter().collect();
        Ok(Self { database, open: BTreeMap::new(), closed })
    }

    pub fn names(&self) -> Vec<String> {
        self.open.keys().chain(self.closed.keys()).cloned().collect()
    }

    /// Loads the document, or starts it.
    pub fn get(&mut self, name: &str) -> Result<&mut Document> {
        if !self.open.contains_key(name) {
            let documents::Stored { saved, changes } = self.database.read_long(|db| documents::load(db, name))?;
            let (saved_bytes, loose_bytes) = (saved.as_ref().map_or(0, Vec::len), changes.iter().map(Vec::len).sum());
            let document =
                self.database.watch(Document::load(random(), saved.as_deref(), changes).map_err(Error::damaged))?;
            self.closed.remove(name);
            self.open.insert(name.into(), Open { document, used: Instant::now(), saved_bytes, loose_bytes });
        }
        let open = self.open.get_mut(name).expect("just opened");
        open.used = Instant::now();
        Ok(&mut open.document)
    }

    pub fn heads(&mut self, name: &str) -> Result<Vec<Head>> {
        match (self.open.get(name), self.closed.get(name)) {
            (Some(open), _) => Ok(open.document.heads()),
            (None, Some(Some(heads))) => Ok(heads.clone()),
            (None, Some(None)) => Ok(self.get(name)?.heads()),
            (None, None) => Ok(Vec::new()),
        }
    }

    pub fn contains(&mut self, name: &str, heads: &[Head]) -> Result<bool> {
        Ok(self.heads(name)? == heads || self.get(name)?.contains(heads))
    }

    pub fn note_stored(&mut self, name: &str, bytes: usize) {
        if let Some(open) = self.open.get_mut(name) {
            open.loose_bytes += bytes;
        }
    }

    /// After a failed write, memory is ahead of the disk; it is read again when next needed.
    pub fn discard(&mut self) {
        self.closed.extend(std::mem::take(&mut self.open).into_keys().map(|name| (name, None)));
    }

    /// Writes a document whole, in place of its changes.
    pub fn save(&mut self, name: &str) -> Result<()> {
        let Some(open) = self.open.get_mut(name) else { return Ok(()) };
        let saved = open.document.save();
        self.database.write(|db| documents::compact(db, name, &open.document.heads(), &saved))?;
        (open.saved_bytes, open.loose_bytes) = (saved.len(), 0);
        Ok(())
    }

    /// Saves what has grown, and closes old volumes. Says whether one is still open.
    pub fn tidy(&mut self, now: u64) -> Result<bool> {
        let current = volume(now);
        let is_old = |name: &String| name != LIVE && *name != current;
        for name in self.open.keys().cloned().collect::<Vec<_>>() {
            let Open { used, saved_bytes, loose_bytes, .. } = self.open[&name];
            let closing = is_old(&name) && used.elapsed() >= KEPT_OPEN;
            if loose_bytes > if closing { 0 } else { LOOSE_BYTES.max(saved_bytes / 2) } {
                self.save(&name)?;
            }
            if closing {
                self.closed.insert(name.clone(), self.open.remove(&name).map(|open| open.document.heads()));
            }
        }
        Ok(self.open.keys().any(is_old))
    }
}
