//! What the layers above need from a network.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use libp2p::Multiaddr;
use tokio::sync::oneshot;

use crate::{AddressBook, Carrier, NodeId, Pass, PublicKey, Refusal, Roster, Secret, Welcome};

/// Which part of the node a frame is for. The numbers are wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    Consensus = 1,
    /// Consensus snapshots, which must not delay heartbeats.
    Snapshot = 2,
    Documents = 3,
    Blobs = 4,
    /// What nodes tell each other about themselves.
    Presence = 5,
    Tasks = 6,
}

impl Channel {
    pub(crate) fn from_tag(tag: u8) -> Option<Self> {
        [Self::Consensus, Self::Snapshot, Self::Documents, Self::Blobs, Self::Presence, Self::Tasks]
            .into_iter()
            .find(|channel| *channel as u8 == tag)
    }
}

/// The way that a connection takes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// The relay or member that passes it on.
    pub via: Option<NodeId>,
    /// These are of the first hop.
    pub carrier: Carrier,
    pub address: Multiaddr,
    /// This side dialled `address`, so others may be able to.
    pub dialled: bool,
}

/// The connection in use to one member.
#[derive(Clone, Debug)]
pub struct Link {
    pub route: Route,
    /// Smoothed; none until the first ping returns.
    pub rtt: Option<Duration>,
    /// How long since anything arrived.
    pub silent: Duration,
    /// The member's version of bus.
    pub version: String,
    /// What it last gave [`Transport::set_progress`], and what this node had given by then.
    pub progress: Option<[u64; 2]>,
}

/// What a transport knows of the network around it.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// Where this node can be reached, the most promising first.
    pub addresses: Vec<Multiaddr>,
    /// This machine's address as each relay last saw it.
    pub seen_as: BTreeMap<NodeId, IpAddr>,
    pub mdns: bool,
    pub book: AddressBook,
    /// Links to relays.
    pub relays: BTreeMap<NodeId, Link>,
    /// The links of each linked member and relay, with the relay or member that each goes through.
    pub neighbours: BTreeMap<NodeId, BTreeMap<NodeId, Option<NodeId>>>,
    /// For each member or relay with no direct link: what was tried, and how it failed.
    pub troubles: BTreeMap<NodeId, BTreeMap<String, String>>,
}

/// A stranger that asks to be admitted.
pub struct JoinAttempt {
    pub key: PublicKey,
    /// A ticket's secret. Without one, it asks for a member's approval.
    pub secret: Option<Secret>,
    /// What the newcomer says about itself; opaque to the network.
    pub profile: Vec<u8>,
    /// Where it called from, unless that was through a relay.
    pub from: Option<IpAddr>,
    pub reply: oneshot::Sender<Result<Welcome, Refusal>>,
}

/// What a transport reports, in order.
pub enum Incoming {
    /// A member is linked. It comes again whenever frames to or from that member may have been lost.
    Up(NodeId),
    Down(NodeId),
    Frame {
        from: NodeId,
        channel: Channel,
        bytes: Vec<u8>,
    },
    /// `from` is the neighbour that passed it on.
    Gossip {
        from: NodeId,
        bytes: Vec<u8>,
        /// That neighbour has a link to every member that this node has one to.
        reached_all: bool,
    },
    Join(JoinAttempt),
    /// Members' or relays' addresses changed, and are worth remembering for the next start.
    Addresses(AddressBook),
    /// A member told of admissions or removals that were new here.
    Roster(Roster),
    /// A member says that this node was removed from the bus.
    Removed,
}

/// Sends to members. Between one [`Incoming::Up`] and the next, a channel is reliable and ordered.
pub trait Transport: Send + Sync + 'static {
    /// False if there is no link.
    fn send(&self, to: NodeId, channel: Channel, bytes: Vec<u8>) -> bool;

    /// Gossips to all members, at best effort.
    fn publish(&self, bytes: Vec<u8>);

    fn links(&self) -> BTreeMap<NodeId, Link>;

    /// Adds confirmed admissions and removals, and spreads them. Links to removed nodes close.
    fn extend_roster(&self, roster: Roster);

    /// The admissions and removals given so far, and the nodes that have proved their admission.
    fn roster(&self) -> Roster;

    /// The tickets whose holders may reach this node through a relay.
    fn set_passes(&self, passes: BTreeSet<Pass>);

    /// How far this node has come, for members to compare with themselves.
    fn set_progress(&self, progress: u64);

    fn survey(&self) -> Survey;
}
