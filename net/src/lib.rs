//! The network of a bus: who is a member, links between members, and consensus over those links.
//!
//! Nothing here knows what is being agreed on or gossiped. [`Mesh`] is the libp2p
//! [`Transport`]; [`consensus`] runs over any transport and any state machine. [`enrol`] gets a
//! new node in, and a [`Relay`] joins members that cannot reach each other.

mod address;
mod admission;
pub mod codec;
pub mod consensus;
mod id;
mod mesh;
mod ticket;
mod transport;

pub use address::{Carrier, Host, HostError, RelayAddress, RelayAddressError, Scope};
pub use admission::{Admission, Removal, Roster};
#[cfg(feature = "simulation")]
pub use id::seed_this_thread;
pub use id::{BusId, NodeId, NodeKey, Pass, PublicKey, random};
pub use libp2p::Multiaddr;
#[cfg(fuzzing)]
pub use mesh::fuzzing::fuzz_frames;
pub use mesh::{
    AddressBook, Approach, Crowd, JoinError, Listen, Mesh, MeshConfig, MeshError, Refusal, Relay, RelayConfig,
    RelayList, Served, Welcome, enrol,
};
pub use ticket::{Secret, Ticket, TicketError};
pub use transport::{Channel, Incoming, JoinAttempt, Link, Route, Survey, Transport};

/// The system's wall clock.
pub fn unix_millis() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
