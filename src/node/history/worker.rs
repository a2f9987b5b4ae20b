//! Runs the history's jobs: signs and checks records, and stores them with their index.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use meshbus_crdt::{CausalClock, Event, Merged, Record, Sealer, open};
use meshbus_net::Transport;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, timeout_at};
use tracing::warn;

use super::audit::Audit;
use super::shelves::{self, Shelves};
use super::sync::Syncer;
use super::{Job, Shared, Work};
use crate::Result;
use crate::api::{Found, Hit};
use crate::error::Context;
use crate::node::machine::Clock;
use crate::store::index::{self, Source};
use crate::store::{Database, Identity, documents, query};

/// Ledger events that are news to nobody are indexed in batches this far apart.
const EVENTS_DELAY: Duration = Duration::from_millis(100);
/// Housekeeping waits for this much quiet, but never longer than `CHORES_AT_LATEST`.
const QUIET: Duration = Duration::from_millis(300);
const CHORES_AT_LATEST: Duration = Duration::from_secs(30);
/// Records in one transaction of bulk work. Consensus waits for the connection meanwhile.
const SLICE: usize = 256;
/// A merge of more changes than this is stored as a save of the whole document.
const LOOSE_CHANGES: usize = 4096;

/// Where the worker's results go.
pub struct Outlets {
    pub causal: Arc<CausalClock>,
    pub arrived: watch::Sender<u64>,
    pub indexed: mpsc::UnboundedSender<query::Entry>,
    pub transport: Arc<dyn Transport>,
}

/// What goes into the next transaction.
#[derive(Default)]
struct Batch {
    unsigned: Vec<Record>,
    records: Vec<(Record, Source)>,
    /// Each with its document, and whether it is this node's own.
    changes: Vec<(String, Vec<u8>, bool)>,
    work: Vec<Work>,
    waiting: Vec<oneshot::Sender<Result<()>>>,
}

pub struct Worker {
    bus: [u8; 16],
    sealer: Sealer,
    database: Arc<Database>,
    clock: Clock,
    shared: Arc<Shared>,
    outlets: Outlets,
    shelves: Shelves,
    syncer: Syncer,
    batch: Batch,
    leading: bool,
    events_due: Option<Instant>,
    /// When housekeeping is next due, and the latest that it may be put off to.
    chores: Option<(Instant, Instant)>,
}

/// Whether the node has something to do when this is indexed.
fn calls_for_action(event: &Event) -> bool {
    matches!(
        event,
        Event::ThreadCreated { .. }
            | Event::ThreadReplied { .. }
            | Event::ClaimClosed { .. }
            | Event::Contested { .. }
            | Event::Intent { .. }
    )
}

impl Worker {
    pub(super) fn new(
        identity: &Identity,
        database: Arc<Database>,
        clock: Clock,
        shared: Arc<Shared>,
        outlets: Outlets,
    ) -> Result<Self> {
        Ok(Self {
            bus: identity.bus.0,
            sealer: Sealer::new(identity.key.signing(), identity.bus.0),
            shelves: Shelves::new(database.clone(), clock.clone())?,
            syncer: Syncer::new(outlets.transport.clone()),
            database,
            clock,
            shared,
            outlets,
            batch: Batch::default(),
            leading: false,
            events_due: None,
            chores: None,
        })
    }

    pub(super) async fn run(mut self, mut queued: mpsc::UnboundedReceiver<Job>) {
        loop {
            let mut jobs = Vec::new();
            let receive = queued.recv_many(&mut jobs, SLICE);
            let due = [self.syncer.next_timer(), self.events_due, self.chores.map(|(due, _)| due)]
                .into_iter()
                .flatten()
                .min();
            let received = match due {
                Some(due) => timeout_at(due, receive).await.ok(),
                None => Some(receive.await),
            };
            if received == Some(0) {
                return;
            }
            let now = Instant::now();
            if received.is_some() {
                let latest = self.chores.map_or(now + CHORES_AT_LATEST, |(_, latest)| latest);
                self.chores = Some((latest.min(now + QUIET), latest));
            }
            let urgent = jobs.iter().filter(|job| matches!(job, Job::Events { urgent: true })).count();
            for job in jobs {
                let outcome = self.handle(job);
                self.check(outcome);
            }
            if urgent > 0 || self.events_due.is_some_and(|due| due <= now) {
                self.take_events();
            }
            let outcome =
                self.commit().and_then(|()| self.syncer.advance(&mut self.shelves)).and_then(|()| self.do_chores(now));
            self.check(outcome);
            self.shared.urgent.fetch_sub(urgent, SeqCst);
        }
    }

    fn check(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            warn!(%error, "a job of the history failed");
        }
    }

    fn handle(&mut self, job: Job) -> Result<()> {
        match job {
            Job::Write { records, work, done } => {
                self.batch.unsigned.extend(records);
                self.batch.work.extend(work);
                self.batch.waiting.push(done);
            }
            Job::Events { .. } => drop(self.events_due.get_or_insert_with(|| Instant::now() + EVENTS_DELAY)),
            Job::Gossip(from, gossip) => {
                for (document, merged) in self.syncer.handle_gossip(&mut self.shelves, from, gossip)? {
                    self.take_in(document, merged)?;
                }
            }
            Job::Frame(from, frame) => {
                // The sync protocol must not hand out a change that is not on disk.
                self.commit()?;
                if let Some((document, merged)) = self.syncer.handle_frame(&mut self.shelves, from, frame)? {
                    self.take_in(document, merged)?;
                }
            }
            Job::Announce => self.syncer.announce_soon(),
            Job::Link(node, up) => {
                let committed = self.commit();
                self.syncer.handle_link_change(&mut self.shelves, node, up).and(committed)?;
            }
            Job::Leading(leading) => self.leading = leading,
            Job::Inspect(inspect) => {
                let committed = self.commit();
                inspect(self);
                committed?;
            }
        }
        Ok(())
    }

    fn take_events(&mut self) {
        self.events_due = None;
        let events = std::mem::take(&mut *self.shared.events.lock());
        self.batch.records.extend(events.into_iter().map(|record| (record, Source::Ledger)));
    }

    /// Indexes what a merge brought. The changes are stored last, so after a crash they are fetched again.
    fn take_in(&mut self, document: String, Merged { changes, values }: Merged) -> Result<()> {
        for value in values {
            match open(&self.bus, &value) {
                Ok(opened) => {
                    self.batch.records.extend(opened.records.into_iter().map(|record| (record, Source::Document)))
                }
                Err(error) => warn!(document, %error, "left a record out of the index"),
            }
            if self.batch.records.len() >= SLICE {
                self.commit()?;
            }
        }
        if changes.len() > LOOSE_CHANGES {
            self.commit()?;
            return self.shelves.save(&document).inspect_err(|_| self.start_over());
        }
        self.batch.changes.extend(changes.into_iter().map(|change| (document.clone(), change, false)));
        Ok(())
    }

    fn start_over(&mut self) {
        self.shelves.discard();
        self.syncer.start_over();
    }

    /// Signs the batch's own records and adds them to their documents.
    fn sign(&mut self, batch: &mut Batch) -> Result<()> {
        let now = (self.clock.wall)();
        let mut by_document: BTreeMap<String, Vec<Record>> = BTreeMap::new();
        batch
            .unsigned
            .drain(..)
            .for_each(|record| by_document.entry(shelves::name_for(&record, now)).or_default().push(record));
        for (name, records) in by_document {
            for slice in records.chunks(SLICE) {
                let change =
                    self.shelves.get(&name)?.append(self.sealer.seal(slice)).context(format_args!("add to {name}"))?;
                batch.changes.push((name.clone(), change, true));
            }
            batch.records.extend(records.into_iter().map(|record| (record, Source::Document)));
        }
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        let mut batch = std::mem::take(&mut self.batch);
        if batch.records.is_empty() && batch.changes.is_empty() && batch.waiting.is_empty() && batch.unsigned.is_empty()
        {
            return Ok(());
        }
        let outcome = self.sign(&mut batch).and_then(|()| self.store(&mut batch));
        // Before the writers hear, or the work of their exits would come first.
        for (name, change, own) in batch.changes.into_iter().filter(|_| outcome.is_ok()) {
            self.shelves.note_stored(&name, change.len());
            if own {
                self.syncer.spread(name, change);
            }
        }
        for done in batch.waiting {
            done.send(outcome.clone().map(drop)).ok();
        }
        let Ok(seqs) = outcome else {
            let events = batch.records.into_iter().filter(|(_, source)| *source == Source::Ledger);
            self.shared.events.lock().extend(events.map(|(record, _)| record));
            self.events_due = Some(Instant::now() + EVENTS_DELAY * 10);
            self.start_over();
            return outcome.map(drop);
        };
        self.outlets.arrived.send_modify(|commits| *commits += 1);
        for ((record, _), seq) in batch.records.into_iter().zip(seqs) {
            if let Some(seq) = seq.filter(|_| calls_for_action(&record.event) && !record.imported) {
                self.outlets.indexed.send((seq, record)).ok();
            }
        }
        Ok(())
    }

    /// Returns each record's `seq`, if it was new.
    fn store(&self, batch: &mut Batch) -> Result<Vec<Option<u64>>> {
        // Before anyone can read them, so that an answer is sure to be ordered after.
        batch
            .records
            .iter()
            .filter(|(record, _)| !record.imported)
            .for_each(|(record, _)| self.outlets.causal.observe(record.clock));
        self.database.write(|db| {
            batch.changes.iter().try_for_each(|(name, change, _)| documents::add_change(db, name, change))?;
            let seqs = batch
                .records
                .iter()
                .map(|(record, source)| index::insert(db, record, *source))
                .collect::<Result<_>>()?;
            batch.work.drain(..).try_for_each(|work| work(db))?;
            Ok(seqs)
        })
    }

    /// A leader signs the ledger events that are in no document. Says whether any may be left.
    fn share_events(&mut self) -> Result<bool> {
        if !self.leading {
            return Ok(false);
        }
        self.batch.unsigned = self.database.read_long(|db| query::unshared(db, SLICE))?;
        let more = self.batch.unsigned.len() == SLICE;
        self.commit().map(|()| more)
    }

    /// One slice of each chore, so that a job never waits long.
    fn do_chores(&mut self, now: Instant) -> Result<()> {
        let Some((_, latest)) = self.chores.take_if(|(due, _)| *due <= now) else { return Ok(()) };
        let busy = self.share_events()? | self.database.write(|db| index::extend_search(db, SLICE))?;
        let later = now + CHORES_AT_LATEST;
        let old_volume_open = self.shelves.tidy()?;
        self.chores = if busy { Some((now, latest)) } else { old_volume_open.then_some((later, later)) };
        Ok(())
    }

    pub(super) fn settle(&mut self) -> Result<()> {
        self.take_events();
        self.commit()
    }

    pub(super) fn search(&mut self, words: &str, limit: usize) -> Result<Found> {
        while self.database.write(|db| index::extend_search(db, SLICE))? {}
        let records = self.database.read_long(|db| query::search(db, words, limit))?;
        Ok(Found { hits: records.into_iter().filter_map(|record| Hit::of(record, words)).collect() })
    }

    /// The store as it is between two jobs, when its documents and its index agree.
    pub(super) fn audit(&mut self) -> Result<Audit> {
        self.settle()?;
        while self.share_events()? {}
        Ok(Audit { bus: self.bus, view: self.database.frozen_view()? })
    }
}
