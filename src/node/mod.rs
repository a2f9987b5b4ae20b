//! The node: one process for each clone, which holds its replica and answers its clients.
//!
//! Requests, consensus and the network share one thread. Two workers do what blocks: one writes
//! the Raft log, and the other owns the documents and the index.

mod blobs;
mod caller;
mod duties;
mod history;
pub mod machine;
mod ops;
pub mod process;
mod replica;
mod tickets;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::future::BoxFuture;
use meshbus_crdt::{CausalClock, Event, Record, Uid};
use meshbus_net::consensus::{Consensus, Log};
use meshbus_net::{Channel, Incoming, NodeId, Transport, random};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::warn;

pub use caller::check_person;

use crate::Result;
use crate::error::Context;
use crate::ledger::Op;
use crate::store::{Database, Identity, StoreDir, get_state, put_state};
use history::History;
use machine::Clock;
use replica::Replica;

/// How long a starting node may hold its first answer back, to catch up with the leader.
const WARM_UP: Duration = Duration::from_millis(200);

/// What a node runs on.
pub struct Host {
    pub store: StoreDir,
    pub database: Arc<Database>,
    pub identity: Identity,
    pub clock: Clock,
    pub transport: Arc<dyn Transport>,
    pub incoming: mpsc::UnboundedReceiver<Incoming>,
    /// Runs a future that blocks on the disk.
    pub spawn_worker: fn(&'static str, BoxFuture<'static, ()>),
}

pub struct Node {
    id: NodeId,
    identity: Identity,
    database: Arc<Database>,
    clock: Clock,
    causal: Arc<CausalClock>,
    transport: Arc<dyn Transport>,
    consensus: Consensus,
    replica: Arc<Replica>,
    history: History,
    blobs: blobs::Blobs,
    residents: Mutex<caller::Residents>,
    tickets: Mutex<tickets::Tickets>,
    activity: duties::Activity,
    serials: ops::Serials,
    removed: AtomicBool,
    stopping: watch::Sender<bool>,
}

impl Node {
    /// The node runs until the returned tasks are dropped.
    pub async fn start(host: Host) -> Result<(Arc<Self>, JoinSet<()>)> {
        let Host { store, database, identity, clock, transport, incoming, spawn_worker } = host;
        let (id, causal) = (identity.key.public().id(), Arc::new(CausalClock::default()));
        let (history, indexed, worker) =
            History::open(&identity, database.clone(), transport.clone(), clock.clone(), causal.clone())?;
        spawn_worker("history", Box::pin(worker));
        let (log, worker) = Log::open(database.clone(), clock.uptime.clone()).context("read the Raft log")?;
        spawn_worker("raft-log", Box::pin(worker));
        let replica = Arc::new(Replica::new(id, history.clone(), causal.clone()));
        let consensus = Consensus::start(id, identity.founder, transport.clone(), log, replica.clone())
            .await
            .context("start consensus")?;
        let (residents, tickets, removed) = database.read(|db| {
            Ok((get_state(db, caller::STATE)?, get_state(db, tickets::STATE)?, get_state(db, "removed")?))
        })?;
        let node = Arc::new(Self {
            id,
            blobs: blobs::Blobs::new(store, transport.clone()),
            identity,
            database,
            clock,
            causal,
            transport,
            consensus,
            replica,
            history,
            residents: Mutex::new(residents),
            tickets: Mutex::new(tickets),
            activity: duties::Activity::default(),
            serials: ops::Serials::default(),
            removed: AtomicBool::new(removed),
            stopping: watch::Sender::new(false),
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(node.clone().receive(incoming));
        node.spawn_duties(&mut tasks, indexed);
        node.warm_up().await?;
        Ok((node, tasks))
    }

    async fn warm_up(&self) -> Result<()> {
        let mut standing = self.consensus.standing();
        timeout(WARM_UP, standing.wait_for(|standing| standing.current)).await.ok();
        if self.identity.founder && self.replica.view().roster().admitted.is_empty() {
            let admission = self.identity.roster.admitted[&self.id].clone();
            self.commit(Uid(random()), Op::Admit { admission, profile: self.identity.profile.clone() }).await?;
        }
        Ok(())
    }

    /// Passes what the network brings to the part that it is for.
    async fn receive(self: Arc<Self>, mut incoming: mpsc::UnboundedReceiver<Incoming>) {
        let mut errands = JoinSet::new();
        while let Some(event) = incoming.recv().await {
            while errands.try_join_next().is_some() {}
            match event {
                Incoming::Frame { from, channel, bytes } => {
                    let handled = match channel {
                        Channel::Consensus | Channel::Snapshot => self.consensus.handle_frame(from, &bytes),
                        Channel::Documents => self.history.handle_frame(from, &bytes),
                        Channel::Blobs => self.blobs.handle_frame(from, &bytes),
                    };
                    if let Err(error) = handled {
                        warn!(%from, ?channel, %error, "dropped a frame that could not be read");
                    }
                }
                Incoming::Gossip { from, bytes } => self.history.handle_gossip(from, &bytes),
                Incoming::Up(node) => {
                    self.consensus.handle_link_change(node, true).await;
                    self.history.handle_link_change(node, true);
                    // A fresh stamp tells a member that was away what time it is.
                    self.tick_if_leading();
                }
                Incoming::Down(node) => {
                    self.consensus.handle_link_change(node, false).await;
                    self.history.handle_link_change(node, false);
                }
                Incoming::Join(attempt) => drop(errands.spawn(self.clone().answer_join(attempt))),
                Incoming::Addresses(book) => drop(self.history.transact(move |db| put_state(db, "addresses", &book))),
                Incoming::Removed => self.note_removal(),
            }
        }
    }

    fn note_removal(&self) {
        if !self.removed.swap(true, Relaxed) {
            warn!("this node was removed from the bus");
            drop(self.history.transact(|db| put_state(db, "removed", &true)));
        }
    }

    /// Ends the waits, and hands on this node's vote if another can take it.
    pub async fn begin_stopping(&self, patience: Duration) {
        self.stopping.send_replace(true);
        self.consensus.begin_leaving();
        let mut standing = self.consensus.standing();
        timeout(patience, standing.wait_for(|standing| standing.free_to_leave || standing.failure.is_some()))
            .await
            .ok();
    }

    /// Writes out what was only in memory.
    pub async fn finish_stopping(&self) {
        self.consensus.shutdown().await;
        self.history.settled().await.ok();
    }

    /// Resolves when the node cannot go on, with the reason.
    pub async fn failure(&self) -> String {
        let mut standing = self.consensus.standing();
        let failed = standing.wait_for(|standing| standing.failure.is_some()).await;
        failed.ok().and_then(|standing| standing.failure.clone()).unwrap_or_else(|| "consensus stopped".into())
    }

    /// Log time.
    fn now(&self) -> u64 {
        self.consensus.now()
    }

    fn wall(&self) -> u64 {
        (self.clock.wall)()
    }

    fn record(&self, uid: Uid, event: Event) -> Record {
        let time = self.wall();
        Record::new(uid, self.causal.next(time), time, event)
    }
}
