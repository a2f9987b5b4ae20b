//! A replicated log led by the lowest rank: openraft for safety, and a rank policy on top.
//!
//! The application supplies a [`Machine`], a [`Disk`] and the list of [`Seat`]s. It proposes a
//! command, and proposes it again whenever [`Standing::route`] changes, until its own machine has
//! applied it. The machine must therefore treat a repeated command as a no-op.

mod applier;
mod log;
mod policy;
mod proposals;
mod rpc;
mod steer;
mod time;
mod types;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use openraft::async_runtime::WatchReceiver;
use openraft::{Config, EmptyNode, SnapshotPolicy};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;

pub use applier::{Applier, Machine, recall};
pub use log::{Disk, Log, Write};
pub use policy::Seat;
pub use time::Uptime;
pub use types::Types;

use crate::codec::decode;
use crate::{NodeId, Transport, random};
use policy::Report;
use rpc::{Call, Message, Wire};
use types::Raft;

/// Entries between snapshots, and entries kept after one for members that lag a little.
const SNAPSHOT_EVERY: u64 = 4096;
const KEPT_ENTRIES: u64 = 1024;

/// One life of the log. When the voters are lost for good, a node starts the next, and nodes
/// of different generations ignore each other's consensus. The greater one is the one to follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Generation {
    pub number: u32,
    /// Settles which of two recoveries stands, if they were made apart.
    pub founder: NodeId,
}

/// Something learned from a member, after which this instance of consensus must be replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Upheaval {
    Superseded(Generation),
    /// This node's log has lost entries, as after a restore from backup. It must not vote again under this id.
    RolledBack,
}

/// Where this node stands in the mesh.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Standing {
    /// A leader that is in reach and has a quorum.
    pub leader: Option<NodeId>,
    pub term: u64,
    /// There is no leader, and no reason to expect one soon.
    pub cut_off: bool,
    /// This node has applied everything from before the leader's term.
    pub current: bool,
    pub voters: BTreeSet<NodeId>,
    /// After [`Consensus::begin_leaving`]: the vote is handed on, or cannot be.
    pub free_to_leave: bool,
    /// Changes whenever a proposal may have been lost.
    pub route: u64,
    /// Why consensus stopped for good, such as a failed write to disk.
    pub failure: Option<String>,
}

/// What the helm needs to know beyond openraft's metrics and the links.
#[derive(Default)]
struct Heard {
    seats: Vec<Seat>,
    leaving: bool,
    reports: BTreeMap<NodeId, Report>,
    /// When each member last sent an append, over its present link.
    appends: BTreeMap<NodeId, Instant>,
    relinked: BTreeSet<NodeId>,
}

struct Shared {
    raft: Raft,
    wire: Wire,
    heard: Mutex<Heard>,
    stirred: Notify,
}

/// One node's part in consensus.
pub struct Consensus {
    me: NodeId,
    shared: Arc<Shared>,
    log: Log,
    standing: watch::Receiver<Standing>,
    proposals: mpsc::UnboundedSender<Vec<u8>>,
    calls: mpsc::UnboundedSender<(NodeId, u64, Call)>,
    _tasks: JoinSet<()>,
}

fn config(me: NodeId) -> io::Result<Config> {
    // Staggered by id and not at random, so that a simulation can be replayed.
    let backstop = 2000 + u64::from_be_bytes(me.0) % 1000;
    let config = Config {
        heartbeat_interval: policy::HEARTBEAT.as_millis() as u64,
        // The lease is long so that slow links commit. The policy does not wait for it; openraft's
        // own elections are only the backstop for when the voters' reports do not get through.
        election_timeout_min: backstop - 1,
        election_timeout_max: backstop,
        enable_pre_vote: Some(true),
        // A restarted leader must win a new term, so that it has applied its log before it stamps.
        enable_leader_restore: Some(false),
        snapshot_policy: SnapshotPolicy::LogsSinceLast(SNAPSHOT_EVERY),
        max_in_snapshot_log_to_keep: KEPT_ENTRIES,
        install_snapshot_timeout: 120_000,
        broadcast_submitted_on_append: Some(true),
        backoff: Some("20ms 100ms 500ms".into()),
        ..Config::default()
    };
    config.validate().map_err(io::Error::other)
}

impl Consensus {
    /// Restores `machine` from `log` and joins in. Only the founder passes `found`, and only a
    /// blank log is affected by it.
    pub async fn start(
        me: NodeId,
        (generation, found): (Generation, bool),
        transport: Arc<dyn Transport>,
        log: Log,
        machine: Arc<dyn Machine>,
    ) -> io::Result<Self> {
        let wire = Wire::new(transport, generation, u64::from_le_bytes(random()));
        let applier = Applier::new(machine, log.clone());
        let raft =
            Raft::new(me, Arc::new(config(me)?), wire.clone(), log.clone(), applier).await.map_err(io::Error::other)?;
        if found && !raft.is_initialized().await.map_err(io::Error::other)? {
            raft.initialize(BTreeMap::from([(me, EmptyNode {})])).await.map_err(io::Error::other)?;
        }
        let shared = Arc::new(Shared { raft, wire, heard: Mutex::default(), stirred: Notify::new() });
        let (publisher, standing) = watch::channel(Standing::default());
        let ((proposals, proposed), (calls, called)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let mut tasks = JoinSet::new();
        tasks.spawn(steer::Helm::new(shared.clone(), publisher).run());
        tasks.spawn(proposals::append(shared.clone(), log.clone(), proposed));
        tasks.spawn(trim_heavy_log(shared.clone(), log.clone()));
        tasks.spawn(answer_calls(shared.clone(), called));
        Ok(Self { me, shared, log, standing, proposals, calls, _tasks: tasks })
    }

    pub fn standing(&self) -> watch::Receiver<Standing> {
        self.standing.clone()
    }

    /// Log time in milliseconds, as far as this node can vouch for it.
    pub fn now(&self) -> u64 {
        self.log.now()
    }

    /// Sends a command towards the leader. False if there is none to send it to.
    pub fn propose(&self, command: Vec<u8>) -> bool {
        let leader = self.standing.borrow().leader;
        match leader {
            Some(leader) if leader == self.me => self.proposals.send(command).is_ok(),
            Some(leader) => self.shared.wire.send(leader, &Message::Propose(ByteBuf::from(command))),
            None => false,
        }
    }

    /// Whether a linked member's commit point has been seen, and showed no loss in this node's log.
    pub fn agrees_with(&self, node: NodeId) -> bool {
        self.shared.wire.is_cleared(node)
    }

    /// Sets the members, in order of rank.
    pub fn set_seats(&self, seats: Vec<Seat>) {
        self.stir(|heard| heard.seats = seats);
    }

    /// Starts handing on this node's vote; watch for [`Standing::free_to_leave`].
    pub fn begin_leaving(&self) {
        self.stir(|heard| heard.leaving = true);
    }

    /// Call this for every `Up` and `Down`.
    pub fn handle_link_change(&self, node: NodeId, up: bool) {
        self.shared.wire.abandon(node);
        if up {
            self.shared.wire.send(node, &Message::Committed(self.log.committed()));
        } else {
            self.shared.wire.set_cleared(node, false);
        }
        self.stir(|heard| {
            heard.appends.remove(&node);
            heard.reports.retain(|from, _| up || *from != node);
            heard.relinked.insert(node);
        });
    }

    /// Takes a frame of the consensus or snapshot channel.
    pub async fn handle_frame(&self, from: NodeId, bytes: &[u8]) -> io::Result<Option<Upheaval>> {
        let (generation, message): (Generation, Message) = decode(bytes)?;
        if generation != self.shared.wire.generation {
            return Ok((generation > self.shared.wire.generation).then_some(Upheaval::Superseded(generation)));
        }
        match message {
            Message::RolledBack => return Ok(Some(Upheaval::RolledBack)),
            Message::Committed(theirs) => {
                // Nothing can be committed without a sole voter, so it has every committed entry unless it forgot some.
                let raft = &self.shared.raft;
                let is_sole_voter = raft.metrics().borrow_watched().membership_config.membership().get_joint_config()
                    == &[BTreeSet::from([self.me])];
                if is_sole_voter && theirs.is_some_and(|id| !self.log.has(id)) {
                    return Ok(Some(Upheaval::RolledBack));
                }
                self.shared.wire.set_cleared(from, true);
                raft.trigger().reset_backoff([from]).await.and(raft.trigger().heartbeat().await).ok();
            }
            Message::Call(number, call) => {
                if matches!(call, Call::Append(_)) {
                    self.shared.heard.lock().appends.insert(from, Instant::now());
                    if self.standing.borrow().leader.is_none() {
                        self.shared.stirred.notify_one();
                    }
                }
                self.calls.send((from, number, call)).ok();
            }
            Message::Reply(number, reply) => self.shared.wire.handle_reply(from, number, reply),
            Message::Propose(command) => drop(self.proposals.send(command.into_vec())),
            Message::Report(report) => self.stir(|heard| {
                heard.reports.insert(from, report);
            }),
        }
        Ok(None)
    }

    /// Stops Raft and writes out the commit point.
    pub async fn shutdown(&self) {
        self.shared.raft.shutdown().await.ok();
        self.log.persist(Vec::new()).await.ok();
    }

    fn stir(&self, change: impl FnOnce(&mut Heard)) {
        change(&mut self.shared.heard.lock());
        self.shared.stirred.notify_one();
    }
}

/// Calls reach Raft in their order of arrival, and none waits for the one before to reach the disk.
async fn answer_calls(shared: Arc<Shared>, mut called: mpsc::UnboundedReceiver<(NodeId, u64, Call)>) {
    let mut answering = FuturesUnordered::new();
    let shared = &shared;
    loop {
        tokio::select! {
            biased;
            Some(()) = answering.next() => {}
            Some((from, number, call)) = called.recv() => answering.push(async move {
                if let Some(reply) = rpc::answer(&shared.raft, call).await {
                    shared.wire.send(from, &Message::Reply(number, reply));
                }
            }),
            else => return,
        }
    }
}

/// openraft trims the log by its number of entries, but a few large ones could fill the memory.
async fn trim_heavy_log(shared: Arc<Shared>, log: Log) {
    loop {
        log.heavy.notified().await;
        let covered = shared.raft.metrics().borrow_watched().snapshot.map_or(0, |id| id.index);
        shared.raft.trigger().purge_log(covered).await.and(shared.raft.trigger().snapshot().await).ok();
    }
}

#[cfg(fuzzing)]
pub(crate) fn fuzz_frame(bytes: &[u8]) {
    decode::<(Generation, Message)>(bytes).ok();
}
