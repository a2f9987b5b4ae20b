//! The requests. A field left at its default takes the documented default of the command.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::mesh::*;
use super::session::*;
use super::task::*;
use super::view::*;
use super::{Capsule, ClaimStatus, Handoff, ImportedClaim, LockRef, NodeId, Record, Target, Uid};
use crate::delegate::{Context, ProjectEntry};

/// A request that [`Client::call`](crate::Client::call) can send.
pub trait Operation: Into<Request> {
    type Output;

    #[doc(hidden)]
    fn output(response: Response) -> Option<Self::Output>;
}

macro_rules! operations {
    ($($(#[$doc:meta])* $effect:ident $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty),* $(,)? } -> $output:ty;)*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
            #[serde(default)]
            pub struct $name { $($(#[$field_doc])* pub $field: $type),* }

            impl From<$name> for Request {
                fn from(operation: $name) -> Self {
                    Self::$name(operation)
                }
            }

            impl Operation for $name {
                type Output = $output;

                fn output(response: Response) -> Option<$output> {
                    if let Response::$name(output) = response { Some(output) } else { None }
                }
            }
        )*

        /// Any operation.
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[allow(clippy::large_enum_variant, reason = "there is one at a time, and boxing would burden every caller")]
        pub enum Request { $($name($name)),* }

        /// The result of the [`Request`] of the same name.
        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[allow(clippy::large_enum_variant, reason = "there is one at a time, and boxing would burden every caller")]
        pub enum Response { $($name($output)),* }

        impl Request {
            /// Whether it can change anything.
            pub fn writes(&self) -> bool {
                match self { $(Self::$name(_) => stringify!($effect) == "write"),* }
            }
        }
    };
}

operations! {
    /// Joins as an agent, or resumes the one of that name. [`Client::join`](crate::Client::join) also puts the clone on a bus.
    write Join {
        /// Default: the calling agent's, else `hostname-directory`.
        name: Option<String>,
        /// Which agent CLI this is, for display.
        cli: Option<String>,
        /// Has the host's powers at any rank.
        person: bool,
    } -> Joined;
    /// Goes offline, dropping locks, places in the queue and offers. Claims stay.
    write Leave {} -> Released;
    /// Makes a ticket; by default for one use within a day. [`Client::invite`](crate::Client::invite) also writes a standing one to `.bus/mesh.json`.
    write Invite {
        uses: Option<u32>,
        ttl: Option<Duration>,
        /// Any member redeems it, any number of times, and by default for ever. It ends the one before.
        standing: bool,
    } -> Invitation;
    /// Revokes one of this node's tickets or the standing one, or with none, all of those.
    write Revoke { ticket: Option<String> } -> Revoked;
    /// With `links`, also says who is linked to whom. With `all`, also lists the agents of past sessions.
    read ListPeers { links: bool, all: bool } -> Peers;
    /// Admits the node that asked to join with this code.
    write Approve { code: String } -> PeerChanged;
    /// How each member and relay is reached, or why it is not.
    read GetNetwork {} -> Network;
    /// Removes an agent or a node. For the host or a person. With `force`, a person removes a node
    /// even without a quorum, which starts a new generation.
    write RemovePeer { name: String, force: bool } -> PeerChanged;
    /// Gives a node the lowest rank. For the host or a person.
    write Promote { node: String } -> PeerChanged;
    /// With `links`, also says who is linked to whom. It lists up to `locks` locks; by default 100.
    read GetStatus { links: bool, locks: Option<usize> } -> Status;
    /// How far the node has come with what it is fetching or handing out.
    read GetProgress {} -> Progress;
    /// Asks the members in reach what time they have.
    read CompareClocks {} -> Vec<Skew>;

    /// Takes a claim, or updates one's own. Fields that are left out keep their values.
    write Claim {
        name: String,
        note: Option<String>,
        /// Paths or globs from the project's root, with commas between.
        scope: Option<String>,
        status: Option<ClaimStatus>,
        /// Another claim; the owner is told when it closes. Empty clears it.
        waiting_on: Option<String>,
    } -> Claimed;
    /// Closes a claim. Its locks stay.
    write Unclaim { name: String, abandoned: bool } -> Claimed;
    read ListClaims { all: bool } -> Claims;

    /// Takes all of the targets or none. [`Client::lock`](crate::Client::lock) also checks for stale copies.
    write Lock {
        targets: Vec<Target>,
        shared: bool,
        note: String,
        /// Default 15 minutes; clamped to between 1 and 480.
        ttl: Option<Duration>,
        claim: Option<String>,
        /// Queues, and waits this long. A timeout keeps the place; hanging up gives it up.
        wait: Option<Duration>,
        /// What is checked out, for [`Locked::unchecked_changes`]. The client fills it in.
        checkout: String,
    } -> Locked;
    /// Others' changes to these locks that the agent was not told of, and that `checkout` is not known to have.
    read FindChanges { locks: Vec<LockRef>, checkout: String } -> Log;
    /// Releases locks and places in the queue: those on `targets`, or with `all`, every one.
    write Unlock {
        targets: Vec<Target>,
        all: bool,
        force: bool,
        /// Only this agent's, so that a lock that has changed hands is left alone.
        owner: Option<String>,
    } -> Released;
    /// Lists the locks that overlap `under`, or with none, all of them.
    read ListLocks { under: Vec<Target>, limit: Option<usize> } -> Locks;

    /// Posts to everyone, or opens a thread with the agent `to`.
    write Say {
        to: Option<String>,
        body: String,
        blocking: bool,
        /// Default 6.
        rounds: Option<u32>,
        /// Default 30 minutes.
        deadline: Option<Duration>,
        /// Default: the first 30 characters.
        topic: Option<String>,
    } -> Said;
    write Reply { thread: String, body: String } -> Said;
    /// Ends a thread and files the outcome on the board: `resolve`, or with `decide`, a ruling.
    write FinishThread { thread: String, summary: String, decide: bool } -> ThreadView;
    read GetThread { id: String } -> ThreadView;
    /// Every thread, oldest first.
    read ListThreads {} -> Threads;
    /// The latest public messages; by default 30.
    read GetChat { limit: Option<usize>, before: Option<(u64, Uid)> } -> Chat;
    /// What is new for the calling agent, which stays unread until [`MarkRead`]. [`Client::sync`](crate::Client::sync) also checks for stale copies.
    read Sync {
        /// Waits up to this long for something that needs the agent.
        wait: Option<Duration>,
        /// Passes over the public news that does not fit.
        skip: bool,
    } -> Digest;
    /// Sent once a result has really been shown.
    write MarkRead { shown: Shown } -> ();

    /// Refuses writes to what others hold, and takes automatic locks. Repeating it changes nothing.
    read Guard {
        writes: Vec<Write>,
        /// Refuses where the lock would be provisional.
        confirmed_only: bool,
        checkout: String,
    } -> Guarded;
    /// What a hook should show, which stays unread until [`MarkRead`].
    read GetNews {
        /// A session that is new gets the whole picture.
        may_introduce: bool,
        /// So does this one, which has lost its context.
        restate: bool,
        in_turn: bool,
    } -> News;
    /// Releases the automatic locks, unless the agent owes an answer.
    read EndTurn {
        /// This turn was held before.
        was_held: bool,
    } -> TurnEnd;
    /// With `cleared`, the next session of the same CLI carries on as the same agent.
    read EndSession { cleared: bool } -> ();
    /// Waits a while for mail that an idle session should wake for. A new waiter replaces the one before.
    read AwaitWake {
        waiter: Uid,
        is_new: bool,
        /// It starts with a turn, in case that is interrupted and never reports its end.
        in_turn: bool,
    } -> Wake;

    read GetBoard {} -> Board;
    write AddToBoard { section: String, text: String } -> BoardEntry;
    /// Clears the entries that this node has. For the host or a person.
    write ResetBoard {} -> Cleared;

    /// Records a change. [`Client::done`](crate::Client::done) fills the gaps from git.
    write Done {
        summary: String,
        files: Vec<String>,
        commit: Option<String>,
        branch: Option<String>,
        detail: Option<String>,
    } -> Change;
    /// The latest change records (by default 20), or the one called `id`.
    read GetLog { id: Option<String>, limit: Option<usize>, before: Option<(u64, Uid)> } -> Log;
    /// The latest events (by default 30) whose type starts with `prefix`.
    read GetEvents { prefix: String, limit: Option<usize>, before: Option<(u64, Uid)> } -> Events;
    /// Events in order of arrival after [`Events::cursor`]; waits a while for the first.
    read FollowEvents { prefix: String, cursor: u64 } -> Events;
    /// Checks every signature, and the index against the signed records.
    read Verify {} -> Verified;
    /// Finds records that hold all the words; by default the latest 20.
    read Search { words: String, limit: Option<usize> } -> Found;
    /// Adds records and claims from agent-bus. [`Client::import`](crate::Client::import) reads them from a directory.
    write Import { #[schemars(skip)] records: Vec<Record>, #[schemars(skip)] claims: Vec<ImportedClaim> } -> Imported;

    /// Offers a claim to the agent `to`, or to anyone. [`Client::handoff`](crate::Client::handoff) adds the git state.
    write Offer { to: Option<String>, claim: String, capsule: Capsule } -> Moved;
    /// [`Client::accept`](crate::Client::accept) also delivers the carried work.
    write Accept { id: String } -> Moved;
    /// Rejects or declines an offer, or withdraws one's own.
    write Reject { id: String, reason: String } -> Moved;
    write Takeover { claim: String, reason: String } -> Moved;
    /// With `fetch`, waits until the carried work is on this node.
    read GetHandoff { id: String, fetch: bool } -> Handoff;

    /// Offers a project to the nodes in `with`, or to all; with no `source`, withdraws it. [`Delegator`](crate::Delegator) makes this call and the five after it.
    write ShareProject { name: String, #[schemars(skip)] source: Option<(ProjectEntry, Context)>, with: Vec<String> } -> Sharing;
    /// The projects that are shared with this node.
    read ListShared {} -> Projects;
    /// None unless the session is reached through a node.
    read FindTask { session: String } -> Option<Owner>;
    /// Sends a task to the node that owns its project or session.
    write SendTask { task: Task } -> Sourced<Dispatched>;
    /// Asks a node, by default this one, about its sessions.
    read AskOwner { node: Option<NodeId>, errand: Errand } -> Report;
    /// Has the node follow a task that was sent through a roster.
    write WatchTask { #[schemars(skip)] sent: Option<(Dispatched, (ProjectEntry, Context))>, title: String } -> ();
}
