//! The network of a bus: who is a member, links between members, and consensus over those links.
//!
//! Nothing here knows what is being agreed on or gossiped. [`Mesh`] is the libp2p
//! [`Transport`]; [`consensus`] runs over any transport and any state machine.

mod admission;
pub mod codec;
pub mod consensus;
mod id;
mod mesh;
mod ticket;
mod transport;

pub use admission::{Admission, Roster};
#[cfg(feature = "simulation")]
pub use id::seed_this_thread;
pub use id::{BusId, NodeId, NodeKey, PublicKey, random};
pub use libp2p::Multiaddr;
pub use mesh::{AddressBook, JoinError, Mesh, MeshConfig, MeshError, Refusal, redeem};
pub use ticket::{Secret, Ticket, TicketError};
pub use transport::{Channel, Incoming, JoinAttempt, Link, Transport};
