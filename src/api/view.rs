//! The results.

use serde::{Deserialize, Serialize};

use super::{
    BusId, ClaimDetails, ClaimStatus, Handoff, HandoffStatus, JoinRequest, LockRef, Multiaddr, NodeId, Peers, Thread,
    ThreadStatus, Uid,
};

views! {
    pub struct Joined {
        pub agent: AgentView,
        pub bus: BusId,
        /// It was an agent already, and has its rank, mail, claims and locks.
        pub resumed: bool,
        /// This call made the bus.
        pub founded: bool,
        /// Where the store of the clone's previous bus was moved.
        pub set_aside: Option<String>,
    }

    pub struct Invitation {
        pub ticket: String,
        /// These are none where there is no limit.
        pub uses: Option<u32>,
        pub ttl_seconds: Option<u64>,
    }

    pub struct Revoked {
        pub revoked: usize,
    }

    pub struct AgentView {
        pub name: String,
        pub id: String,
        pub rank: u32,
        pub node: NodeId,
        pub cli: String,
        pub online: bool,
        pub host: bool,
        pub person: bool,
        pub quiet_seconds: u64,
    }

    pub struct BusView {
        pub id: BusId,
    }

    pub struct ThisNode {
        pub id: NodeId,
        pub pid: u32,
        pub version: String,
        #[schemars(with = "Vec<String>")]
        pub addresses: Vec<Multiaddr>,
        /// Damaged databases that were kept, until someone deletes them.
        pub set_aside: Vec<String>,
    }

    pub struct Status {
        pub bus: BusView,
        pub node: ThisNode,
        /// The calling agent, if there is one.
        pub agent: Option<String>,
        #[serde(flatten)]
        pub peers: Peers,
        /// The open ones, then a few that are closed.
        pub claims: Vec<ClaimView>,
        #[serde(flatten)]
        pub locks: Locks,
        /// The open ones, and the latest others.
        pub handoffs: Vec<HandoffSummary>,
        pub threads: Vec<ThreadSummary>,
        /// The latest delegated ones.
        pub tasks: Vec<super::TaskSummary>,
    }

    pub struct ClaimView {
        pub name: String,
        pub owner: String,
        pub status: ClaimStatus,
        pub provisional: bool,
        pub token: u64,
        #[serde(flatten)]
        pub details: ClaimDetails,
    }

    pub struct Claimed {
        #[serde(flatten)]
        pub claim: ClaimView,
        pub created: bool,
        /// Others' open claims whose scopes overlap this one's.
        pub overlaps: Vec<ClaimView>,
    }

    pub struct Claims {
        pub claims: Vec<ClaimView>,
        /// There is no quorum, so these are as last confirmed, plus what was done since within reach.
        pub unconfirmed: bool,
    }

    pub struct LockView {
        #[serde(flatten)]
        pub lock: LockRef,
        /// The path is a pattern, and not a file's odd name.
        pub glob: bool,
        pub owner: String,
        /// Greater than that of any earlier grant; 0 while provisional.
        pub token: u64,
        pub provisional: bool,
        pub shared: bool,
        /// A hook took it, and it ends with the turn.
        pub automatic: bool,
        pub note: String,
        pub claim: Option<String>,
        /// The open handoff that it is part of.
        pub handoff: Option<String>,
        pub seconds_left: u64,
    }

    pub struct WaiterView {
        #[serde(flatten)]
        pub lock: LockRef,
        pub owner: String,
        /// Among those who wait for this path, from 1.
        pub position: usize,
    }

    pub struct Locks {
        pub locks: Vec<LockView>,
        /// There is no quorum, so these are as last confirmed, plus what was done since within reach.
        pub unconfirmed: bool,
        /// Locks beyond the limit.
        pub more_locks: usize,
        pub waiting: Vec<WaiterView>,
    }

    pub struct Locked {
        pub locks: Vec<LockView>,
        pub provisional: bool,
        /// Others' changes to these paths, in commits that this checkout lacks.
        pub stale: Vec<Change>,
        /// There are changes to check `stale` for, which takes the client's git.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub unchecked_changes: bool,
    }

    pub struct Release {
        #[serde(flatten)]
        pub lock: LockRef,
        pub owner: String,
    }

    pub struct Released {
        pub released: Vec<Release>,
        /// Places in the queue that were given up.
        pub withdrawn: Vec<LockRef>,
    }

    pub struct Said {
        /// None for a public message.
        pub thread: Option<String>,
        /// The addressee, or those mentioned.
        pub to: Vec<String>,
        /// Those of them who are offline, or on a node that is out of reach.
        pub away: Vec<String>,
        /// In a blocking thread.
        pub rounds_left: Option<u32>,
        /// False once a thread has used its rounds.
        pub wakes: bool,
    }

    pub struct Message {
        pub from: String,
        pub body: String,
        pub time: u64,
    }

    pub struct Chat {
        /// Oldest first.
        pub messages: Vec<Message>,
        /// For `before`, if there may be earlier ones.
        pub earlier: Option<(u64, Uid)>,
    }

    pub struct ThreadView {
        #[serde(flatten)]
        pub thread: Thread,
        pub shown: Shown,
    }

    pub struct Threads {
        pub threads: Vec<ThreadSummary>,
    }

    pub struct ThreadSummary {
        pub id: String,
        pub topic: String,
        pub parties: [String; 2],
        pub status: ThreadStatus,
        pub rounds_left: Option<u32>,
        /// Who wrote last.
        pub last: String,
    }

    pub struct Mail {
        /// An agent, or `bus` for a notice.
        pub from: String,
        pub body: String,
        pub time: u64,
        /// The thread or handoff that it is about.
        pub about: Option<String>,
        pub blocking: bool,
    }

    /// What a result showed, for [`MarkRead`](super::MarkRead).
    #[derive(Default, PartialEq)]
    pub struct Shown {
        pub mail: Vec<u64>,
        pub feed: Option<u64>,
        /// Changes that need no warning again: in one checkout, because it has them, or with none named, anywhere.
        pub changes: Vec<(String, String)>,
    }

    /// How much did not fit. Unread counts stop at 1,000.
    #[derive(Default)]
    pub struct Remaining {
        pub mail: u64,
        pub news: u64,
        pub offers: usize,
        pub threads: usize,
        pub claims: usize,
        pub locks: usize,
    }

    /// Under 8,000 characters, as text or as JSON.
    pub struct Digest {
        pub agent: AgentView,
        pub quorum: bool,
        /// Some of the other agents that are online.
        pub online: Vec<String>,
        /// Blocking mail first.
        pub mail: Vec<Mail>,
        pub offers: Vec<HandoffSummary>,
        /// The agent's undecided blocking threads.
        pub threads: Vec<ThreadSummary>,
        /// A few of the strangers that ask to join.
        pub join_requests: Vec<JoinRequest>,
        pub changes: Vec<Change>,
        pub board: Vec<BoardEntry>,
        pub chat: Vec<Message>,
        pub claims: Vec<ClaimView>,
        pub locks: Vec<LockView>,
        /// The locks that `mail` says were granted, and others' changes to them that this checkout lacks.
        pub granted: Vec<LockRef>,
        pub stale: Vec<Change>,
        pub remaining: Remaining,
        pub shown: Shown,
    }

    pub struct BoardEntry {
        pub section: String,
        pub text: String,
        pub author: String,
        pub time: u64,
    }

    pub struct Board {
        /// Oldest first.
        pub entries: Vec<BoardEntry>,
    }

    pub struct Cleared {
        pub cleared: usize,
    }

    pub struct Change {
        pub id: String,
        pub author: String,
        pub summary: String,
        pub files: Vec<String>,
        pub commit: Option<String>,
        pub branch: Option<String>,
        pub detail: Option<String>,
        pub time: u64,
    }

    pub struct Log {
        /// Newest first.
        pub changes: Vec<Change>,
        pub earlier: Option<(u64, Uid)>,
    }

    /// One line of the audit log: `seq`, `ts`, `uid`, `type`, and the fields of that type.
    pub struct EventLine(pub serde_json::Map<String, serde_json::Value>);

    pub struct Events {
        /// Oldest first.
        pub events: Vec<EventLine>,
        pub earlier: Option<(u64, Uid)>,
        /// For [`FollowEvents`](super::FollowEvents).
        pub cursor: u64,
    }

    pub struct Verified {
        /// Records whose signature holds and which the index agrees with.
        pub verified: u64,
        /// Ledger events that the leader has yet to sign.
        pub pending: u64,
        pub problems: Vec<String>,
    }

    pub struct Hit {
        /// `chat`, `board`, or the id of a thread or change record.
        pub source: String,
        pub from: String,
        /// The part around the first match.
        pub text: String,
        pub time: u64,
    }

    pub struct Found {
        /// Newest first.
        pub hits: Vec<Hit>,
    }

    #[derive(Default)]
    pub struct Imported {
        pub records: usize,
        pub claims: usize,
        /// Claims that were left out, because this bus has their names already.
        pub taken: Vec<String>,
        /// Lines of the event log that could not be read.
        pub unreadable_events: usize,
    }

    pub struct HandoffSummary {
        pub id: String,
        pub claim: String,
        pub from: String,
        pub to: Option<String>,
        pub status: HandoffStatus,
        pub next_action: String,
    }

    pub struct Moved {
        #[serde(flatten)]
        pub handoff: Handoff,
        pub provisional: bool,
        /// For an offer with carried work: whether another node has a copy yet.
        pub copied: Option<bool>,
        /// The other party is offline or out of reach, and has not heard.
        pub away: bool,
        /// What became of the carried work.
        pub delivery: Option<Delivery>,
        /// The sender's HEAD, when this checkout lacks it.
        pub lacks: Option<String>,
        /// Others' changes to the locks that moved, in commits that this checkout lacks.
        pub stale: Vec<Change>,
    }

    #[serde(rename_all = "snake_case")]
    pub enum Delivery {
        /// The path of a patch that is not applied.
        Saved(String),
        /// `commits` is a git reference to the sender's commits, if they came as uncommitted changes.
        Applied { files: usize, commits: Option<String> },
        /// The handoff stands, but its work did not arrive.
        Failed(crate::Error),
    }

    pub struct Archived {
        pub directory: String,
        pub files: usize,
    }
}
