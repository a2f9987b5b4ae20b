//! Every operation of a node, as a request type paired with its result.
//!
//! Lengths of time in requests are [`Duration`](std::time::Duration)s. In results, `time` is Unix
//! milliseconds by the writer's clock. A result's JSON form is what `bus --json` prints.

macro_rules! views {
    ($($item:item)*) => { $(#[derive(Clone, Debug, Serialize, Deserialize, schemars::JsonSchema)] $item)* };
}

mod convert;
mod mesh;
mod operation;
mod session;
mod task;
mod view;
pub(crate) mod wire;

pub use mesh::*;
pub use meshbus_crdt::{
    Capsule, Carried, ClaimDetails, ClaimStatus, Contest, Event, Finish, GitState, LockRef, Receipt, Record,
    Resolution, TaskNote, Thread, ThreadMessage, ThreadStatus, Uid,
};
pub use meshbus_net::{BusId, Carrier, Multiaddr, NodeId, RelayAddress, Scope};
pub use operation::*;
pub use session::*;
pub use task::*;
pub use view::*;

pub use crate::ledger::{Handoff, HandoffStatus, ImportedClaim, Region, Target};
pub use crate::store::Settings;
