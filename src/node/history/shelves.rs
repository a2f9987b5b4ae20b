//! The named documents. Only those in use are in memory; of the rest, only the heads are.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use meshbus_crdt::{Document, Head, Record, Shelf};
use meshbus_net::random;
use tokio::time::Instant;

use crate::node::machine::Clock;
use crate::store::{Database, documents};
use crate::{Error, Result};

pub const LIVE: &str = "live";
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
    clock: Clock,
    open: BTreeMap<String, Open>,
    /// None where the heads can be learned only by loading.
    closed: BTreeMap<String, Option<Vec<Head>>>,
    /// Much memory has been freed since the last tidying.
    has_freed: bool,
}

impl Shelves {
    pub fn new(database: Arc<Database>, clock: Clock) -> Result<Self> {
        let closed = database.read(documents::list)?.into_iter().collect();
        Ok(Self { database, clock, open: BTreeMap::new(), closed, has_freed: false })
    }

    pub fn names(&self) -> Vec<String> {
        self.open.keys().chain(self.closed.keys()).cloned().collect()
    }

    /// Loads the document, or starts it.
    pub fn get(&mut self, name: &str) -> Result<&mut Document> {
        if !self.open.contains_key(name) {
            let documents::Stored { saved, changes } = self.database.read_long(|db| documents::load(db, name))?;
            let (saved_bytes, loose_bytes) = (saved.as_ref().map_or(0, Vec::len), changes.iter().map(Vec::len).sum());
            let document = self.database.watch(Document::load(random(), saved, changes).map_err(Error::damaged))?;
            self.closed.remove(name);
            self.has_freed = true;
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
            (None, Some(None)) => Ok(self.turn_to(name)?.heads()),
            (None, None) => Ok(Vec::new()),
        }
    }

    /// [`get`](Self::get), for a walk through history: an old volume takes the place of any other, so that
    /// memory does not follow the total. What was merged into those must be indexed by now.
    pub fn turn_to(&mut self, name: &str) -> Result<&mut Document> {
        if self.is_old(name) && !self.open.contains_key(name) {
            for other in self.open.keys().filter(|other| self.is_old(other)).cloned().collect::<Vec<_>>() {
                self.close(&other)?;
            }
        }
        self.get(name)
    }

    /// Whether everything up to `heads` is here, as far as that is known without loading the document.
    pub fn surely_contains(&self, name: &str, heads: &[Head]) -> bool {
        let is_saved = || self.closed.get(name).is_some_and(|own| own.as_deref() == Some(heads));
        self.open.get(name).map_or_else(|| heads.is_empty() || is_saved(), |open| open.document.contains(heads))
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
        self.has_freed = true;
        Ok(())
    }

    pub fn is_old(&self, name: &str) -> bool {
        name != LIVE && name != volume((self.clock.wall)())
    }

    fn close(&mut self, name: &str) -> Result<()> {
        if self.open[name].loose_bytes > 0 {
            self.save(name)?;
        }
        self.closed.insert(name.into(), self.open.remove(name).map(|open| open.document.heads()));
        self.has_freed = true;
        Ok(())
    }

    /// Saves what has grown, and closes old volumes. Says whether one is still open.
    pub fn tidy(&mut self) -> Result<bool> {
        for name in self.open.keys().cloned().collect::<Vec<_>>() {
            let Open { used, saved_bytes, loose_bytes, .. } = self.open[&name];
            if self.is_old(&name) && used.elapsed() >= KEPT_OPEN {
                self.close(&name)?;
            } else if loose_bytes > LOOSE_BYTES.max(saved_bytes / 2) {
                self.save(&name)?;
            }
        }
        if std::mem::take(&mut self.has_freed) {
            crate::process::release_free_memory();
        }
        Ok(self.open.keys().any(|name| self.is_old(name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_walk_through_history_keeps_one_old_volume_in_memory_and_loses_nothing() {
        let dir = tempfile::tempdir().unwrap();
        let database = Arc::new(Database::open(&dir.path().join("bus.db")).unwrap());
        let clock = Clock { uptime: Arc::new(|| 0), wall: Arc::new(|| 0) };
        let (mut shelves, names) = (Shelves::new(database, clock).unwrap(), [LIVE, "1970-01", "1969-01", "1969-02"]);
        for name in names {
            let change = shelves.turn_to(name).unwrap().append(name.into()).unwrap();
            shelves.note_stored(name, change.len());
        }
        assert!(shelves.open.keys().eq(["1969-02", "1970-01", LIVE]));
        let heads = shelves.heads("1969-01").unwrap();
        assert!(shelves.surely_contains("1969-01", &heads) && !shelves.open.contains_key("1969-01"));
        for name in names {
            assert!(shelves.turn_to(name).unwrap().values().eq([name.as_bytes()]));
        }
    }
}
