//! Every kind of record. The serialised form is the audit log's, so names here never change.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Capsule, Uid};

/// How far a claim has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ClaimStatus {
    #[default]
    Claimed,
    Working,
    Blocked,
    Review,
    /// Set by an offer, never by a user.
    HandingOff,
    Done,
    Abandoned,
}

impl ClaimStatus {
    pub fn is_open(self) -> bool {
        !matches!(self, Self::Done | Self::Abandoned)
    }
}

impl fmt::Display for ClaimStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// What an owner says about a claim. The newest record replaces the one before.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default)]
pub struct ClaimDetails {
    pub note: String,
    pub scope: String,
    pub waiting_on: Option<String>,
}

/// A lock, as events name it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema)]
pub struct LockRef {
    pub path: String,
    /// `A:B`, inclusive.
    pub region: Option<String>,
}

impl fmt::Display for LockRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.region {
            Some(region) => write!(f, "{}({region})", self.path),
            None => f.write_str(&self.path),
        }
    }
}

/// How a thread ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finish {
    pub thread: String,
    pub topic: String,
    pub parties: [String; 2],
    pub by: String,
    pub summary: String,
}

/// About a task that was delegated to an OpenCode session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskNote {
    pub session: String,
    pub project: String,
    /// The node that owns the project, and the agent that gave the task.
    pub node: String,
    pub agent: Option<String>,
    /// Its title, what it asks, or why it failed.
    pub text: String,
}

/// How far a direct message has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Receipt {
    Sent,
    /// On the disk of the addressee's node.
    Delivered,
    /// Shown to the addressee.
    Read,
}

impl fmt::Display for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One lock or claim that two agents both held while apart.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Contest {
    /// A lock's path, or `claim NAME`.
    pub what: String,
    /// Who keeps it, where both still held it.
    pub holder: Option<String>,
}

impl Contest {
    /// The digest that both agents get.
    pub fn describe([a, b]: &[String; 2], contests: &[Self]) -> String {
        let line = |Self { what, holder }: &Self| match holder {
            Some(holder) => format!("\n{what}: {holder} keeps it, and {} must stop", if holder == a { b } else { a }),
            None => format!("\n{what}"),
        };
        let lines: String = contests.iter().map(line).collect();
        format!("While apart, {a} and {b} both held these, so your work may conflict:{lines}")
    }
}

/// Something that happened on the bus. Agents are given by name, nodes by id.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
pub enum Event {
    #[serde(rename = "node.admitted")]
    NodeAdmitted { node: String, name: String, by: String },
    #[serde(rename = "node.removed")]
    NodeRemoved { node: String, name: String, actor: String },
    #[serde(rename = "node.promoted")]
    NodePromoted { node: String, name: String, actor: String },
    /// These are of the standing ticket, which any member redeems.
    #[serde(rename = "ticket.issued")]
    TicketIssued { node: String },
    #[serde(rename = "ticket.revoked")]
    TicketRevoked { node: String },
    #[serde(rename = "peer.joined")]
    PeerJoined { peer: String, rank: u32, host: String, cli: String },
    #[serde(rename = "peer.left")]
    PeerLeft { peer: String, released_locks: usize, reason: Option<String>, actor: Option<String> },

    #[serde(rename = "lock.acquired")]
    LockAcquired {
        #[serde(flatten)]
        lock: LockRef,
        owner: String,
        /// In seconds.
        #[serde(default)]
        lease: f64,
        /// `wait` when it came from the queue.
        via: Option<String>,
        #[serde(default)]
        shared: bool,
        #[serde(default)]
        token: u64,
        /// A hook took it for an edit.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        automatic: bool,
    },
    #[serde(rename = "lock.waiting")]
    LockWaiting {
        #[serde(flatten)]
        lock: LockRef,
        actor: String,
        holder: String,
    },
    #[serde(rename = "lock.wait_cancelled")]
    LockWaitCancelled {
        #[serde(flatten)]
        lock: LockRef,
        actor: String,
        /// Why the bus did it; none when the waiter did.
        reason: Option<String>,
    },
    #[serde(rename = "lock.released")]
    LockReleased {
        #[serde(flatten)]
        lock: LockRef,
        owner: String,
        #[serde(default)]
        shared: bool,
    },
    #[serde(rename = "lock.expired")]
    LockExpired {
        #[serde(flatten)]
        lock: LockRef,
        owner: String,
        #[serde(default)]
        shared: bool,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        automatic: bool,
    },
    #[serde(rename = "lock.force_released")]
    LockForced {
        #[serde(flatten)]
        lock: LockRef,
        owner: String,
        actor: String,
        #[serde(default)]
        shared: bool,
    },

    #[serde(rename = "claim.created")]
    ClaimCreated { claim: String, actor: String, note: String, scope: String },
    #[serde(rename = "claim.updated")]
    ClaimUpdated { claim: String, actor: String, status: ClaimStatus },
    #[serde(rename = "claim.closed")]
    ClaimClosed { claim: String, actor: String, status: ClaimStatus, owner: Option<String> },
    /// `opening` tells this use of the name from earlier ones.
    #[serde(rename = "claim.described")]
    ClaimDescribed { claim: String, opening: Uid, details: ClaimDetails },

    #[serde(rename = "msg.public")]
    Public { from: String, body: String, mentions: Vec<String> },
    #[serde(rename = "thread.created")]
    ThreadCreated {
        thread: String,
        topic: String,
        from: String,
        to: String,
        blocking: bool,
        body: String,
        rounds: u32,
        /// In Unix milliseconds; blocking threads only.
        deadline: Option<u64>,
    },
    #[serde(rename = "thread.replied")]
    ThreadReplied { thread: String, actor: String, to: String, body: String, rounds_left: Option<u32>, wakes: bool },
    /// `to` is the senior party, who must decide.
    #[serde(rename = "thread.escalated")]
    ThreadEscalated { thread: String, topic: String, to: String },
    #[serde(rename = "thread.resolved")]
    ThreadResolved(Finish),
    #[serde(rename = "thread.decided")]
    ThreadDecided(Finish),
    #[serde(rename = "thread.receipt")]
    ThreadReceipt { thread: String, agent: String, message: Uid, state: Receipt },

    #[serde(rename = "handoff.offered")]
    HandoffOffered { id: String, claim: String, from: String, to: Option<String>, capsule: Box<Capsule> },
    #[serde(rename = "handoff.accepted")]
    HandoffAccepted { id: String, claim: String, from: String, by: String, locks: usize },
    #[serde(rename = "handoff.rejected")]
    HandoffRejected { id: String, claim: String, from: String, actor: String, reason: String },
    /// One agent turned down an offer that stays open to the rest.
    #[serde(rename = "handoff.declined")]
    HandoffDeclined { id: String, claim: String, from: String, actor: String, reason: String },
    #[serde(rename = "handoff.cancelled")]
    HandoffCancelled { id: String, claim: String, from: String, to: Option<String>, actor: String, reason: String },
    #[serde(rename = "handoff.expired")]
    HandoffExpired { id: String, claim: String, from: String },
    #[serde(rename = "work.taken_over")]
    TakenOver { id: String, claim: String, from: String, to: String, reason: String, capsule: Box<Capsule> },

    #[serde(rename = "change.recorded")]
    ChangeRecorded {
        id: String,
        actor: String,
        summary: String,
        files: Vec<String>,
        commit: Option<String>,
        branch: Option<String>,
        detail: Option<String>,
    },
    #[serde(rename = "board.appended")]
    BoardAppended { actor: String, section: String, text: String },
    /// Clears exactly the entries that its author could see.
    #[serde(rename = "board.resetted")]
    BoardReset { actor: String, cleared: Vec<Uid> },

    #[serde(rename = "task.started")]
    TaskStarted(TaskNote),
    #[serde(rename = "task.resumed")]
    TaskResumed(TaskNote),
    #[serde(rename = "task.blocked")]
    TaskBlocked(TaskNote),
    #[serde(rename = "task.completed")]
    TaskCompleted(TaskNote),
    #[serde(rename = "task.failed")]
    TaskFailed(TaskNote),

    /// A command that was carried out with no quorum, for a leader to confirm. Only the ledger reads `intent`.
    #[serde(rename = "intent")]
    Intent { stream: Uid, seq: u64, intent: serde_json::Value },
    /// Tells one agent what an intent did, before it is confirmed.
    #[serde(rename = "intent.notice")]
    Notice { to: String, blocking: bool, event: Box<Event> },
    /// What became of an agent's intents.
    #[serde(rename = "merge.summary")]
    Merged { agent: String, confirmed: Vec<String>, lost: Vec<String>, void: Vec<String> },
    /// What two agents both held while apart. Where both still do, it opens a blocking `thread`.
    #[serde(rename = "merge.contested")]
    Contested { agents: [String; 2], contests: Vec<Contest>, thread: Option<String> },
    /// It joined offline under a name that was taken.
    #[serde(rename = "peer.renamed")]
    PeerRenamed { peer: String, was: String },
    #[serde(rename = "mesh.recovered")]
    Recovered { generation: u32, node: String },

    /// A line of an agent-bus event log that has no richer record.
    #[serde(rename = "imported")]
    Imported { original: serde_json::Map<String, serde_json::Value> },
}

/// Which document a record belongs in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shelf {
    /// State that later records revise: the board and claim details.
    Live,
    /// History that only grows, in one volume per month.
    Volume,
}

impl Event {
    pub fn shelf(&self) -> Shelf {
        match self {
            Self::BoardAppended { .. } | Self::BoardReset { .. } | Self::ClaimDescribed { .. } => Shelf::Live,
            _ => Shelf::Volume,
        }
    }

    /// False for bookkeeping that the audit log leaves out.
    pub fn is_listed(&self) -> bool {
        !matches!(
            self,
            Self::ThreadReceipt { .. } | Self::ClaimDescribed { .. } | Self::Intent { .. } | Self::Notice { .. }
        )
    }

    /// The thread, handoff, change record or task that this event is about.
    pub fn subject(&self) -> Option<&str> {
        match self {
            Self::ThreadCreated { thread, .. }
            | Self::ThreadReplied { thread, .. }
            | Self::ThreadEscalated { thread, .. }
            | Self::ThreadReceipt { thread, .. } => Some(thread),
            Self::ThreadResolved(finish) | Self::ThreadDecided(finish) => Some(&finish.thread),
            Self::HandoffOffered { id, .. }
            | Self::HandoffAccepted { id, .. }
            | Self::HandoffRejected { id, .. }
            | Self::HandoffDeclined { id, .. }
            | Self::HandoffCancelled { id, .. }
            | Self::HandoffExpired { id, .. }
            | Self::TakenOver { id, .. }
            | Self::ChangeRecorded { id, .. } => Some(id),
            Self::Contested { thread, .. } => thread.as_deref(),
            Self::Notice { event, .. } => event.subject(),
            _ => self.task().map(|note| note.session.as_str()),
        }
    }

    pub fn task(&self) -> Option<&TaskNote> {
        match self {
            Self::TaskStarted(note)
            | Self::TaskResumed(note)
            | Self::TaskBlocked(note)
            | Self::TaskCompleted(note)
            | Self::TaskFailed(note) => Some(note),
            _ => None,
        }
    }

    /// The event itself, or the provisional one that a notice is about.
    pub fn unwrapped(&self) -> &Self {
        if let Self::Notice { event, .. } = self { event } else { self }
    }
}
