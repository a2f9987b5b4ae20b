//! The documents and the index over them, owned by one worker. This is its handle.
//!
//! Jobs run in order, and those that arrive together share one transaction.

mod audit;
mod shelves;
mod sync;
mod worker;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures::future::BoxFuture;
use meshbus_crdt::{CausalClock, Record};
use meshbus_net::codec::decode;
use meshbus_net::{NodeId, Transport};
use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::{mpsc, oneshot, watch};
use tracing::warn;

use super::machine::Clock;
use crate::api::{Found, Verified};
use crate::store::{Database, Identity, mail, query};
use crate::{Error, ErrorKind, Result};
use worker::Worker;

type Work = Box<dyn FnOnce(&Connection) -> Result<()> + Send>;

enum Job {
    /// Records to sign, and more work for the same transaction.
    Write {
        records: Vec<Record>,
        work: Option<Work>,
        done: oneshot::Sender<Result<()>>,
    },
    /// Ledger events are waiting. They are indexed at once if `urgent`, and otherwise soon.
    Events {
        urgent: bool,
    },
    Gossip(NodeId, sync::Gossip),
    /// Gossip may not have reached every member.
    Announce,
    Frame(NodeId, sync::Frame),
    Link(NodeId, bool),
    Leading(bool),
    /// Runs after the jobs before it are on disk.
    Inspect(Box<dyn FnOnce(&mut Worker) + Send>),
}

/// What the handle and the worker both touch.
#[derive(Default)]
struct Shared {
    /// Ledger events that are not indexed yet. The log can give them again, so they need no fsync of their own.
    events: Mutex<Vec<Record>>,
    /// Urgent [`Job::Events`] that are not done yet.
    urgent: AtomicUsize,
    /// Each audit loads the documents for itself, so they take turns.
    auditing: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone)]
pub struct History {
    jobs: mpsc::UnboundedSender<Job>,
    shared: Arc<Shared>,
    arrivals: watch::Receiver<u64>,
}

fn stopped<E>(_: E) -> Error {
    Error::new(ErrorKind::Unknown, "the node stopped before the write was confirmed", "run the same command again")
}

impl History {
    /// Also returns the newly indexed records that the node must act on, and the worker.
    pub fn open(
        identity: &Identity,
        database: Arc<Database>,
        transport: Arc<dyn Transport>,
        clock: Clock,
        causal: Arc<CausalClock>,
    ) -> Result<(Self, mpsc::UnboundedReceiver<query::Entry>, impl Future<Output = ()> + Send + use<>)> {
        causal.observe(database.read(query::last_clock)?);
        let ((jobs, queued), (indexed, to_act_on)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let (arrived, arrivals) = watch::channel(0);
        let shared = Arc::new(Shared::default());
        let outlets = worker::Outlets { causal, arrived, indexed, transport };
        let worker = Worker::new(identity, database, clock, shared.clone(), outlets)?;
        Ok((Self { jobs, shared, arrivals }, to_act_on, worker.run(queued)))
    }

    /// Queues the job at once. The future resolves when it is on disk, and may be dropped.
    fn submit(&self, records: Vec<Record>, work: Option<Work>) -> impl Future<Output = Result<()>> + use<> {
        let (done, outcome) = oneshot::channel();
        self.jobs.send(Job::Write { records, work, done }).ok();
        async { outcome.await.map_err(stopped)? }
    }

    /// Signs, stores, indexes and gossips records.
    pub fn write(&self, records: Vec<Record>) -> impl Future<Output = Result<()>> + use<> {
        self.submit(records, None)
    }

    /// [`write`](Self::write), with a change to local state in the same transaction.
    pub fn write_and<W>(&self, records: Vec<Record>, work: W) -> impl Future<Output = Result<()>> + use<W>
    where
        W: FnOnce(&Connection) -> Result<()> + Send + 'static,
    {
        self.submit(records, Some(Box::new(work)))
    }

    pub fn transact<W>(&self, work: W) -> impl Future<Output = Result<()>> + use<W>
    where
        W: FnOnce(&Connection) -> Result<()> + Send + 'static,
    {
        self.write_and(Vec::new(), work)
    }

    /// Resolves once everything given so far, ledger events included, is on disk and indexed.
    pub fn settled(&self) -> impl Future<Output = Result<()>> + use<> {
        self.inspect(|worker| worker.settle())
    }

    /// Runs something that blocks on the worker's thread, in its turn.
    pub fn after_writes(&self, work: impl FnOnce() -> Result<()> + Send + 'static) -> BoxFuture<'static, Result<()>> {
        Box::pin(self.inspect(|_| work()))
    }

    /// Like [`settled`](Self::settled), for a reader of mail; it seldom has to wait.
    pub async fn mail_settled(&self) -> Result<()> {
        if self.shared.urgent.load(SeqCst) > 0 { self.settled().await } else { Ok(()) }
    }

    pub async fn search(&self, words: String, limit: usize) -> Result<Found> {
        self.inspect(move |worker| worker.search(&words, limit)).await
    }

    /// `authors` are the keys that were ever members.
    pub async fn verify(&self, authors: Vec<[u8; 32]>) -> Result<Verified> {
        let turn = self.shared.auditing.clone().lock_owned().await;
        let audit = self.inspect(Worker::audit).await?;
        let run = move || {
            let (_turn, verified) = (turn, audit.run(&authors));
            crate::process::release_free_memory();
            verified
        };
        tokio::task::spawn_blocking(run).await.map_err(stopped)?
    }

    fn inspect<T, F>(&self, inspect: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Worker) -> Result<T> + Send + 'static,
    {
        let (done, outcome) = oneshot::channel();
        self.jobs.send(Job::Inspect(Box::new(move |worker| drop(done.send(inspect(worker)))))).ok();
        async { outcome.await.map_err(stopped)? }
    }

    /// Changes after each commit that could bring an agent news.
    pub fn arrivals(&self) -> watch::Receiver<u64> {
        let mut arrivals = self.arrivals.clone();
        arrivals.mark_unchanged();
        arrivals
    }

    pub fn note_events(&self, records: Vec<Record>) {
        let urgent = records.iter().any(|record| mail::is_news(&record.event));
        let mut events = self.shared.events.lock();
        // The worker is woken for the first event of a batch only.
        let first = events.is_empty() && !records.is_empty();
        events.extend(records);
        if urgent || first {
            self.shared.urgent.fetch_add(urgent.into(), SeqCst);
            self.jobs.send(Job::Events { urgent }).ok();
        }
    }

    /// The leader copies the ledger's events into the documents, where they outlive the log.
    pub fn set_leading(&self, leading: bool) {
        self.jobs.send(Job::Leading(leading)).ok();
    }

    pub fn handle_link_change(&self, node: NodeId, up: bool) {
        self.jobs.send(Job::Link(node, up)).ok();
    }

    pub fn handle_frame(&self, from: NodeId, bytes: &[u8]) -> io::Result<()> {
        decode(bytes).map(|frame| drop(self.jobs.send(Job::Frame(from, frame))))
    }

    pub fn handle_gossip(&self, from: NodeId, bytes: &[u8], reached_all: bool) {
        if !reached_all {
            self.jobs.send(Job::Announce).ok();
        }
        match decode(bytes) {
            Ok(gossip) => drop(self.jobs.send(Job::Gossip(from, gossip))),
            Err(error) => warn!(%from, %error, "dropped gossip that could not be read"),
        }
    }
}
