//! The results that describe the mesh and its network.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::{AgentView, Carrier, Multiaddr, NodeId, RelayAddress, Scope};

views! {
    #[derive(Copy, PartialEq, Eq)]
    #[serde(rename_all = "snake_case")]
    pub enum Role { Leader, Voter, Learner }

    #[derive(Copy, PartialEq, Eq)]
    #[serde(rename_all = "snake_case")]
    pub enum LinkPath { Direct, Relay }

    /// This node's link to another. All is none for this node itself, and for one with no link.
    pub struct Reach {
        pub path: Option<LinkPath>,
        /// The relay or member that passes it on.
        pub via: Option<NodeId>,
        pub transport: Option<Carrier>,
        pub rtt_ms: Option<f64>,
    }

    pub struct NodeView {
        pub id: NodeId,
        pub name: String,
        pub rank: usize,
        pub role: Role,
        pub online: bool,
        #[serde(rename = "self")]
        pub is_self: bool,
        #[serde(flatten)]
        pub reach: Reach,
        /// These three are none for a node that this one has never been linked to.
        pub version: Option<String>,
        pub last_seen_seconds: Option<u64>,
        /// How many ledger entries it lacks.
        pub behind: Option<u64>,
    }

    pub struct LinkView {
        pub between: [NodeId; 2],
        pub via: Option<NodeId>,
    }

    /// A stranger that asks to join. It chose its `name`, and only its `code` is tied to its key.
    pub struct JoinRequest {
        pub code: String,
        pub name: String,
        pub from: Option<IpAddr>,
    }

    pub struct Peers {
        pub leader: Option<NodeId>,
        pub quorum: bool,
        pub nodes: Vec<NodeView>,
        pub agents: Vec<AgentView>,
        /// Agents that are left out, since their sessions are over and they hold nothing.
        pub past_sessions: usize,
        pub relays: Vec<RelayView>,
        pub join_requests: Vec<JoinRequest>,
        /// Who is linked to whom, if that was asked for.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub links: Vec<LinkView>,
    }

    #[derive(Default)]
    pub struct PeerChanged {
        pub name: String,
        /// Set when it was a node and not an agent.
        pub node: Option<NodeId>,
        /// Set when it took a forced recovery.
        pub generation: Option<u32>,
        /// A node was removed, and a committed ticket would let its owner join again.
        pub ticket_stands: bool,
    }

    /// One way to reach a member or relay, and why it did not work.
    pub struct Problem {
        pub tried: String,
        pub cause: String,
    }

    pub struct RelayView {
        pub id: NodeId,
        pub address: RelayAddress,
        pub online: bool,
        #[serde(flatten)]
        pub reach: Reach,
        pub problems: Vec<Problem>,
    }

    pub struct Address {
        #[schemars(with = "String")]
        pub address: Multiaddr,
        pub scope: Scope,
    }

    pub struct MemberReach {
        pub id: NodeId,
        pub name: String,
        pub online: bool,
        #[serde(flatten)]
        pub reach: Reach,
        /// The other end of a direct link.
        pub address: Option<Address>,
        /// Why there is no direct link.
        pub problems: Vec<Problem>,
    }

    pub struct Network {
        pub node: NodeId,
        /// Where this node listens or is announced, the most promising first.
        pub addresses: Vec<Address>,
        /// This machine's address as relays see it.
        pub seen_as: Vec<IpAddr>,
        pub mdns: bool,
        pub relays: Vec<RelayView>,
        pub members: Vec<MemberReach>,
    }

    #[derive(Copy, Default)]
    pub struct Share {
        pub done: u64,
        pub total: u64,
    }

    pub struct Progress {
        /// Records here, of as many as any member had when it was linked.
        pub history: Share,
        /// Bytes of the carried work that is on its way.
        pub work: Share,
    }

    pub struct Skew {
        pub node: String,
        pub ahead_ms: i64,
    }

    /// One way to set up the network, for the case in `when`.
    pub struct SetupWay {
        pub when: String,
        pub steps: Vec<String>,
    }

    pub struct Setup {
        /// What was found on this machine.
        pub findings: Vec<String>,
        /// The simplest first.
        pub ways: Vec<SetupWay>,
    }
}

impl From<Multiaddr> for Address {
    fn from(address: Multiaddr) -> Self {
        Self { scope: Scope::of(&address), address }
    }
}
