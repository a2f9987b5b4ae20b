//! What the ledger can be asked, and what it answers. These types are stored in the Raft log and
//! its snapshots, so a field or variant may be added but never renamed.

use meshbus_crdt::{Capsule, ClaimStatus, LockRef, Uid};
use meshbus_net::{Admission, NodeId, Pass};
use serde::{Deserialize, Serialize};

use super::{Ledger, Merge, Target};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Command {
    /// A command with an id that was seen before has no effect, and gets the first outcome.
    pub id: Uid,
    pub node: NodeId,
    /// The sender's causal and wall clocks, for the events.
    pub clock: u64,
    pub time: u64,
    pub op: Op,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Op {
    /// Only moves time on.
    Tick,
    /// These agents of the sending node were active.
    Renew(Vec<String>),
    /// Starts a generation from the ledger that its founder had.
    Seed(Box<Ledger>),
    /// Confirms what was done without a quorum.
    Merge(Merge),
    /// With `replaces`, the new node takes over the agents of one whose store was damaged or restored.
    Admit {
        #[serde(default)]
        replaces: Option<NodeId>,
        admission: Admission,
        profile: Profile,
    },
    /// Makes the standing ticket, in the place of any before it.
    IssueTicket { pass: Pass, expires: Option<u64> },
    /// Ends the standing ticket, or with a pass, only if it is that one.
    RevokeTicket(Option<Pass>),
    Join {
        name: String,
        cli: String,
        person: bool,
        /// A hook joins it for a session, under a name of its own making.
        #[serde(default)]
        automatic: bool,
    },
    /// Something that an agent does, which also renews its leases.
    Act { agent: String, act: Act },
}

/// What a node says about itself when it is admitted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub name: String,
    pub machine: u64,
    pub battery: bool,
}

/// The paths in the scope of each of an agent's open claims.
pub type Scopes = Vec<(String, Vec<Target>)>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Act {
    /// Nothing but the activity, which brings back an agent that left.
    Appear,
    Leave,
    RemoveAgent(String),
    RemoveNode(NodeId),
    Promote(NodeId),
    /// `note` and `scope` only pass through to the event.
    Claim {
        name: String,
        status: Option<ClaimStatus>,
        note: String,
        scope: String,
    },
    Unclaim {
        name: String,
        status: ClaimStatus,
    },
    Import(Vec<ImportedClaim>),
    Lock(LockRequest),
    /// Takes automatic locks on whatever the agent's locks do not cover.
    Edit {
        targets: Vec<Target>,
        scopes: Scopes,
    },
    /// Renews automatic locks that are still held.
    KeepEditing(Vec<Target>),
    EndEdits {
        rests: bool,
    },
    /// With no targets, everything that the agent holds or waits for.
    Unlock {
        /// Only this agent's.
        #[serde(default)]
        owner: Option<String>,
        targets: Vec<Target>,
        force: bool,
    },
    /// Gives up a place in the queue, if it is still held.
    Withdraw(Uid),
    Offer {
        id: String,
        claim: String,
        to: Option<String>,
        capsule: Box<Capsule>,
        scopes: Scopes,
    },
    Accept {
        id: String,
    },
    Reject {
        id: String,
        reason: String,
    },
    Takeover {
        id: String,
        claim: String,
        reason: String,
        capsule: Box<Capsule>,
        scopes: Scopes,
    },
}

/// A claim from an agent-bus directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImportedClaim {
    /// The same each time that the directory is read.
    pub opening: Uid,
    pub name: String,
    pub owner: String,
    pub status: ClaimStatus,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LockRequest {
    pub targets: Vec<Target>,
    pub shared: bool,
    pub note: String,
    pub ttl: u64,
    pub wait: bool,
    pub claim: Option<String>,
    pub scopes: Scopes,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Joined {
        name: String,
        arrival: Arrival,
    },
    Claimed {
        created: bool,
    },
    /// How many claims came in, and the names that were taken already.
    Imported {
        added: usize,
        taken: Vec<String>,
    },
    Granted,
    /// The id of the place in the queue.
    Queued(Uid),
    Released {
        locks: Vec<(String, LockRef)>,
        withdrawn: Vec<LockRef>,
    },
    /// An offer that was made, accepted or ended, or a takeover.
    Handoff(Box<Handoff>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Arrival {
    New,
    Resumed,
    /// Resumed, from another node than before.
    Moved,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Handoff {
    pub id: String,
    pub claim: String,
    pub from: String,
    /// None for an offer to anyone.
    pub to: Option<String>,
    pub status: HandoffStatus,
    pub capsule: Capsule,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum HandoffStatus {
    Offered,
    Accepted,
    Rejected,
    Cancelled,
    Expired,
    TakenOver,
}

impl std::fmt::Display for HandoffStatus {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}
