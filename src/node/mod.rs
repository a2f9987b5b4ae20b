//! The node: one process for each clone, which holds its replica and answers its clients.
//!
//! Requests, consensus and the network share one thread. Two workers do what blocks: one writes
//! the Raft log, and the other owns the documents and the index.

mod admission;
mod blobs;
mod caller;
mod commit;
mod duties;
mod history;
pub mod machine;
mod merging;
mod offline;
mod ops;
mod presence;
pub mod process;
mod recovery;
mod replica;
mod sessions;
mod sightings;
#[cfg(all(test, tokio_unstable))]
mod simulation;
mod succession;
mod tasks;
mod tickets;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures::future::BoxFuture;
use meshbus_crdt::{CausalClock, Event, Record, Uid};
use meshbus_net::consensus::{Consensus, Generation, Log};
use meshbus_net::{Channel, Incoming, NodeId, Roster, Transport, random};
use parking_lot::Mutex;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::warn;

pub use admission::approval_code;
pub use caller::check_person;
pub use succession::forget_membership;

use crate::error::Context;
use crate::ledger::{Op, Stream};
use crate::store::{Database, Identity, StoreDir, Trouble, get_state, put_state, query};
use crate::{Error, Result};
use history::History;
use machine::Clock;
use replica::Replica;

/// How long a starting node may hold its first answer back, to catch up with the leader.
const WARM_UP: Duration = Duration::from_millis(200);

const RETRY_CONSENSUS: Duration = Duration::from_secs(3);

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
    /// As of the start. `saved` has the members and addresses learned since.
    identity: Identity,
    saved: Mutex<Identity>,
    store: StoreDir,
    generation: Generation,
    stream: Stream,
    database: Arc<Database>,
    clock: Clock,
    causal: Arc<CausalClock>,
    transport: Arc<dyn Transport>,
    consensus: Consensus,
    replica: Arc<Replica>,
    history: History,
    blobs: blobs::Blobs,
    residents: Mutex<caller::Residents>,
    turns: Mutex<sessions::Turns>,
    /// Held while a new session is given its agent.
    arriving: tokio::sync::Mutex<()>,
    waiters_changed: watch::Sender<()>,
    tickets: Mutex<tickets::Tickets>,
    tasks: tasks::Tasks,
    knocks: Mutex<admission::Knocks>,
    sightings: Mutex<sightings::Sightings>,
    activity: duties::Activity,
    serials: ops::Serials,
    /// The place in the queue that each blocked client waits on; several may share one.
    queued_clients: Mutex<Vec<Uid>>,
    removed: AtomicBool,
    stopping: watch::Sender<bool>,
    presence: presence::Presence,
    /// Held while an intent is made and written, so that intents reach the disk in order.
    intending: tokio::sync::Mutex<()>,
    /// Held from the start of a recovery, and true once the node must start again to go on.
    restart: (tokio::sync::Mutex<()>, watch::Sender<bool>),
}

impl Node {
    /// The node runs until the returned tasks are dropped.
    pub async fn start(host: Host) -> Result<(Arc<Self>, JoinSet<()>)> {
        let Host { store, database, identity, clock, transport, incoming, spawn_worker } = host;
        let (id, causal) = (identity.key.public().id(), Arc::new(CausalClock::default()));
        let (history, indexed, worker) =
            History::open(&identity, database.clone(), transport.clone(), clock.clone(), causal.clone())?;
        spawn_worker("history", Box::pin(worker));
        let (log, worker) =
            database.watch(Log::open(database.clone(), clock.uptime.clone()).map_err(Error::damaged))?;
        spawn_worker("raft-log", Box::pin(worker));
        let (generation, standby, active) = database.read(|db| {
            Ok((
                get_state::<Generation>(db, recovery::GENERATION)?,
                get_state(db, recovery::STANDBY)?,
                get_state(db, presence::STATE)?,
            ))
        })?;
        let feed = replica::Feed { history: history.clone(), causal: causal.clone() };
        let replica = Arc::new(Replica::new((id, generation.number), (standby, active), &clock, Some(feed)));
        let found = if generation.number == 0 { identity.founder } else { generation.founder == id };
        let consensus = Consensus::start(id, (generation, found), transport.clone(), log, replica.clone())
            .await
            .context("start consensus")?;
        let unmerged =
            database.read(|db| query::intents_after(db, |stream| replica.state().base().watermark(stream)))?;
        replica.add_intents(&unmerged);
        let (residents, tickets, removed) = database.read(|db| {
            Ok((get_state(db, caller::STATE)?, get_state(db, tickets::STATE)?, get_state(db, recovery::REMOVED)?))
        })?;
        let (sightings, knocks) =
            database.read(|db| Ok((get_state(db, sightings::STATE)?, admission::Knocks::load(db)?)))?;
        let tasks = tasks::Tasks::new(database.read(|db| get_state(db, tasks::STATE))?);
        let node = Arc::new(Self {
            tasks,
            id,
            blobs: blobs::Blobs::new(store.clone(), transport.clone()),
            presence: presence::Presence::new(&clock),
            intending: Default::default(),
            restart: Default::default(),
            saved: Mutex::new(identity.clone()),
            identity,
            store,
            generation,
            stream: Uid(random()),
            database,
            clock,
            causal,
            transport,
            consensus,
            replica,
            history,
            residents: Mutex::new(residents),
            turns: Mutex::default(),
            arriving: Default::default(),
            waiters_changed: watch::Sender::new(()),
            tickets: Mutex::new(tickets),
            knocks: Mutex::new(knocks),
            sightings: Mutex::new(sightings),
            activity: duties::Activity::default(),
            serials: ops::Serials::default(),
            queued_clients: Mutex::default(),
            removed: AtomicBool::new(removed),
            stopping: watch::Sender::new(false),
        });
        node.offer_passes();
        let mut tasks = JoinSet::new();
        tasks.spawn(node.clone().receive(incoming));
        node.spawn_duties(&mut tasks, indexed);
        node.warm_up(found).await?;
        Ok((node, tasks))
    }

    /// The founder of a bus, or of a generation, writes the log's first command.
    async fn warm_up(&self, found: bool) -> Result<()> {
        let mut standing = self.consensus.standing();
        timeout(WARM_UP, standing.wait_for(|standing| standing.current)).await.ok();
        if found && self.replica.confirmed().roster().admitted.is_empty() {
            let (admission, profile) = (self.identity.roster.admitted[&self.id].clone(), self.identity.profile.clone());
            let first = self
                .replica
                .standby()
                .map_or(Op::Admit { admission, profile, replaces: None }, |seed| Op::Seed(seed.into()));
            self.commit(Uid(random()), first).await?;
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
                        Channel::Consensus | Channel::Snapshot => {
                            self.consensus.handle_frame(from, &bytes).await.map(|upheaval| {
                                upheaval
                                    .into_iter()
                                    .for_each(|upheaval| drop(errands.spawn(self.clone().handle_upheaval(upheaval))));
                            })
                        }
                        Channel::Documents => self.history.handle_frame(from, &bytes),
                        Channel::Blobs => self.blobs.handle_frame(from, &bytes),
                        Channel::Tasks => self
                            .handle_task_frame(from, &bytes)
                            .map(|errand| errand.into_iter().for_each(|errand| drop(errands.spawn(errand)))),
                        Channel::Presence => self.handle_presence(from, &bytes).map(|applicant| {
                            applicant
                                .into_iter()
                                .for_each(|applicant| drop(errands.spawn(self.clone().consider(applicant))));
                        }),
                    };
                    if let Err(error) = handled {
                        warn!(%from, ?channel, %error, "dropped a frame that could not be read");
                    }
                }
                Incoming::Gossip { from, bytes, reached_all } => self.history.handle_gossip(from, &bytes, reached_all),
                Incoming::Up(node) => {
                    self.consensus.handle_link_change(node, true);
                    // Before the documents, so that a leader knows who is active when their intents arrive.
                    self.tell_presence([node], false);
                    self.history.handle_link_change(node, true);
                    // A fresh stamp tells a member that was away what time it is.
                    self.tick_if_leading();
                }
                Incoming::Down(node) => {
                    self.consensus.handle_link_change(node, false);
                    self.history.handle_link_change(node, false);
                    self.presence.forget(node);
                }
                Incoming::Join(attempt) => drop(errands.spawn(self.clone().answer_join(attempt))),
                Incoming::Addresses(book) => drop(self.remember(|saved| saved.book = book)),
                Incoming::Roster(roster) => self.learn_roster(roster),
                Incoming::Removed => self.note_removal(),
            }
        }
    }

    /// Changes the identity file. The future resolves when it is written, and may be dropped.
    fn remember(&self, change: impl FnOnce(&mut Identity)) -> BoxFuture<'static, Result<()>> {
        let mut saved = self.saved.lock();
        let before = saved.clone();
        change(&mut saved);
        let (changed, store) = (Some(saved.clone()).filter(|saved| *saved != before), self.store.clone());
        self.history.after_writes(move || changed.map_or(Ok(()), |identity| identity.write(&store)))
    }

    fn learn_roster(&self, roster: Roster) {
        if roster.removed.contains(&self.id) {
            self.note_removal();
        }
        self.transport.extend_roster(roster.clone());
        drop(self.remember(|saved| saved.roster.merge(roster)));
    }

    fn note_removal(&self) {
        if !self.removed.swap(true, Relaxed) {
            warn!("this node was removed from the bus");
            drop(self.history.transact(|db| put_state(db, recovery::REMOVED, &true)));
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

    /// Resolves when the node must be started again to go on.
    pub async fn needs_restart(&self) -> Result<()> {
        let (mut standing, mut restart, mut damage) =
            (self.consensus.standing(), self.restart.1.subscribe(), self.database.damage());
        // As on a full disk. The node goes on answering reads, and tries consensus again every few seconds.
        let failed = async {
            let cause = standing
                .wait_for(|standing| standing.failure.is_some())
                .await
                .ok()
                .and_then(|standing| standing.failure.clone());
            tokio::time::sleep(RETRY_CONSENSUS).await;
            let _not_mid_recovery = self.restart.0.lock().await;
            warn!(cause, "consensus stopped");
        };
        tokio::select! {
            biased;
            true = async { restart.wait_for(|wanted| *wanted).await.is_ok() } => Ok(()),
            true = async { damage.wait_for(|found| *found).await.is_ok() } => self.remember(|saved| saved.trouble = Some(Trouble::Damaged)).await,
            () = failed => Ok(()),
        }
    }

    /// Ledger time.
    fn now(&self) -> u64 {
        self.replica.time(self.consensus.now())
    }

    fn wall(&self) -> u64 {
        (self.clock.wall)()
    }

    fn record(&self, uid: Uid, event: Event) -> Record {
        let time = self.wall();
        Record::new(uid, self.causal.next(time), time, event)
    }
}
