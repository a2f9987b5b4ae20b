//! What the layers above need from a network.

use std::collections::BTreeMap;
use std::time::Duration;

use libp2p::Multiaddr;
use tokio::sync::oneshot;

use crate::{AddressBook, NodeId, PublicKey, Refusal, Roster, Secret};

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
}

impl Channel {
    pub(crate) fn from_tag(tag: u8) -> Option<Self> {
        [Self::Consensus, Self::Snapshot, Self::Documents, Self::Blobs, Self::Presence]
            .into_iter()
            .find(|channel| *channel as u8 == tag)
    }
}

/// The connection in use to one member.
#[derive(Clone, Debug)]
pub struct Link {
    /// `tcp` or `quic`.
    pub transport: &'static str,
    /// Smoothed; none until the first ping returns.
    pub rtt: Option<Duration>,
    /// How long since anything arrived.
    pub silent: Duration,
    /// The member's version of bus.
    pub version: String,
}

/// A stranger presenting a ticket's secret.
pub struct JoinAttempt {
    pub key: PublicKey,
    pub secret: Secret,
    /// What the newcomer says about itself; opaque to the network.
    pub profile: Vec<u8>,
    /// Takes the welcome, also opaque, or the reason for refusing.
    pub reply: oneshot::Sender<Result<Vec<u8>, Refusal>>,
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
    },
    Join(JoinAttempt),
    /// Members' addresses changed, and are worth remembering for the next start.
    Addresses(AddressBook),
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

    /// Adds admissions and removals. Links to removed nodes close.
    fn extend_roster(&self, roster: Roster);

    /// The admissions and removals given so far, and the nodes that have proved their admission.
    fn roster(&self) -> Roster;

    /// Where this node can be reached.
    fn addresses(&self) -> Vec<Multiaddr>;
}
