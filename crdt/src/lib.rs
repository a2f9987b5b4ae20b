//! The gossiped half of a bus: what was said and done, as signed records in Automerge documents.
//!
//! Every record is immutable, so merging is set union and the rules are about reading the set:
//! [`Record::order`] puts causes first, and [`Thread`] folds a conversation. This crate has no
//! network, runtime or disk; the caller stores and carries the bytes that it returns.

mod capsule;
mod clock;
mod document;
mod event;
mod record;
mod seal;
mod thread;

pub use capsule::{Capsule, Carried, GitState};
pub use clock::CausalClock;
pub use document::{Document, DocumentError, Head, Merged, SyncState};
pub use event::{ClaimDetails, ClaimStatus, Contest, Event, Finish, LockRef, Receipt, Shelf, TaskNote};
pub use record::{Record, Uid};
pub use seal::{Opened, SealError, Sealer, open};
pub use thread::{Resolution, Thread, ThreadMessage, ThreadStatus};
