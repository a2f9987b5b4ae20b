//! Builds the libp2p swarm and binds its port.

use std::error::Error;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::num::NonZeroU8;
use std::time::Duration;

use libp2p::multiaddr::Protocol;
use libp2p::swarm::NetworkBehaviour;
use libp2p::swarm::behaviour::toggle::Toggle;
use libp2p::{Multiaddr, PeerId, Swarm, dcutr, gossipsub, mdns, relay};
use sha2::{Digest, Sha256};

use super::circuits::Circuits;
use super::gate::Gate;
use super::members_only::MembersOnly;
use super::streams::Streams;
use super::{MeshError, stack};
use crate::{BusId, Carrier, Host, NodeKey};

/// How long a connection lasts with no stream open.
const IDLE: Duration = Duration::from_secs(3);
/// A node asks at once on each new interface. This is for a cable that comes back with no change of address.
const MDNS_EVERY: Duration = Duration::from_secs(60);

/// Where a node or relay listens.
#[derive(Clone, Debug)]
pub struct Listen {
    /// 0.0.0.0 takes every interface, in IPv6 too.
    pub bind: IpAddr,
    /// Tried in order; 0 takes any free port.
    pub ports: Vec<u16>,
    /// Announced ahead of the interfaces' own addresses.
    pub host: Option<Host>,
}

#[derive(Clone, Copy)]
pub(super) enum Role {
    Member { bus: BusId, mdns: bool },
    Newcomer { mdns: bool },
    Relay,
}

#[derive(NetworkBehaviour)]
pub(super) struct Behaviour {
    pub streams: Streams,
    pub gossip: Toggle<MembersOnly<gossipsub::Behaviour>>,
    mdns: Toggle<mdns::tokio::Behaviour>,
    relay_client: MembersOnly<relay::client::Behaviour>,
    circuits: Toggle<Circuits>,
    pub hole_punching: Toggle<MembersOnly<dcutr::Behaviour>>,
}

pub(super) fn build(key: &NodeKey, gate: &Gate, role: Role) -> Result<Swarm<Behaviour>, MeshError> {
    try_build(key, gate, role).map_err(|error| MeshError::Setup(error.to_string()))
}

fn try_build(key: &NodeKey, gate: &Gate, role: Role) -> Result<Swarm<Behaviour>, Box<dyn Error>> {
    let keypair = key.keypair();
    let peer = keypair.public().to_peer_id();
    let (circuit_transport, relay_client) = relay::client::new(peer);
    let bus = if let Role::Member { bus, .. } = role { Some(bus) } else { None };
    let mdns = matches!(role, Role::Member { mdns: true, .. } | Role::Newcomer { mdns: true })
        .then(|| mdns::tokio::Behaviour::new(mdns::Config { query_interval: MDNS_EVERY, ..Default::default() }, peer));
    let behaviour = Behaviour {
        streams: Streams::new(gate.clone()),
        gossip: bus.map(gossip).transpose()?.map(|gossip| MembersOnly::new(gossip, gate, Gate::admits_member)).into(),
        mdns: mdns.transpose()?.into(),
        relay_client: MembersOnly::new(relay_client, gate, Gate::admits),
        circuits: (!matches!(role, Role::Newcomer { .. })).then(|| Circuits::new(peer, gate.clone())).into(),
        hole_punching: bus.map(|_| MembersOnly::new(dcutr::Behaviour::new(peer), gate, Gate::admits_member)).into(),
    };
    // All of a member's addresses at once, or dead ones would hold up the rest.
    let config = libp2p::swarm::Config::with_tokio_executor()
        .with_idle_connection_timeout(IDLE)
        .with_dial_concurrency_factor(NonZeroU8::MAX);
    Ok(Swarm::new(stack::build(&keypair, circuit_transport, gate.clone())?, behaviour, peer, config))
}

pub(super) fn topic(bus: BusId) -> gossipsub::IdentTopic {
    gossipsub::IdentTopic::new(format!("bus/1/{bus}"))
}

fn gossip(bus: BusId) -> Result<gossipsub::Behaviour, Box<dyn Error>> {
    // Links are authenticated and records are signed, so gossip needs no signature of its own.
    let config = gossipsub::ConfigBuilder::default()
        .validation_mode(gossipsub::ValidationMode::Anonymous)
        .message_id_fn(|message| gossipsub::MessageId::new(&Sha256::digest(&message.data)[..16]))
        .validate_messages()
        .heartbeat_initial_delay(Duration::from_millis(200))
        .duplicate_cache_time(Duration::from_secs(10))
        .build()?;
    let mut gossip = gossipsub::Behaviour::new(gossipsub::MessageAuthenticity::Anonymous, config)?;
    gossip.subscribe(&topic(bus))?;
    Ok(gossip)
}

/// Stands in where libp2p wants an address but will not dial it.
pub(super) fn nowhere() -> Multiaddr {
    tcp_address((Ipv4Addr::UNSPECIFIED, 0).into())
}

/// The address of a circuit through a peer that is connected already.
pub(super) fn circuit_through(relay: PeerId) -> Multiaddr {
    nowhere().with(Protocol::P2p(relay)).with(Protocol::P2pCircuit)
}

pub(super) fn tcp_address(socket: SocketAddr) -> Multiaddr {
    Multiaddr::from(socket.ip()).with(Protocol::Tcp(socket.port()))
}

/// Listens on the first port that is free for both TCP and QUIC.
pub(super) fn listen(swarm: &mut Swarm<Behaviour>, Listen { bind, ports, .. }: &Listen) -> Result<u16, MeshError> {
    let mut failure = MeshError::Setup("no port to listen on".into());
    for &port in ports {
        let address = SocketAddr::new(*bind, port);
        match listen_at(swarm, address, address) {
            Ok(port) => return Ok(port),
            Err(cause) => failure = MeshError::Listen { address, cause },
        }
    }
    Err(failure)
}

fn listen_at(swarm: &mut Swarm<Behaviour>, address: SocketAddr, probe: SocketAddr) -> Result<u16, String> {
    // libp2p shares TCP ports, so it would bind a taken one without complaint. A plain bind finds
    // other programs, and QUIC's exclusive bind settles a race between two nodes.
    let port = TcpListener::bind(probe).and_then(|probe| probe.local_addr()).map_err(|error| error.to_string())?.port();
    let tcp = tcp_address((address.ip(), port).into());
    let quic = Carrier::Quic.applied_to(&tcp).expect("it is a TCP address");
    let quic = swarm.listen_on(quic).map_err(|_| "its UDP port is in use".to_owned())?;
    if swarm.listen_on(tcp).is_err() {
        swarm.remove_listener(quic);
        return Err("its TCP port is in use".into());
    }
    if address.ip() == Ipv4Addr::UNSPECIFIED {
        // Not every machine has IPv6. A probe of `::` would meet the IPv4 listener.
        listen_at(swarm, (Ipv6Addr::UNSPECIFIED, port).into(), (Ipv6Addr::LOCALHOST, port).into()).ok();
    }
    Ok(port)
}

/// Looks up names with the system's resolver, which honours the hosts file and VPNs' own DNS.
pub(super) async fn resolve(addresses: Vec<Multiaddr>) -> Vec<Multiaddr> {
    let resolve = async |address: Multiaddr| match address.iter().next() {
        Some(Protocol::Dns(name)) if matches!(Carrier::of(&address), Carrier::Tcp | Carrier::Quic) => {
            match tokio::net::lookup_host((name.as_ref(), 0)).await {
                Ok(found) => found.filter_map(|socket| address.replace(0, |_| Some(socket.ip().into()))).collect(),
                // Dialling it fails, and says so.
                Err(_) => vec![address.clone()],
            }
        }
        _ => vec![address],
    };
    futures::future::join_all(addresses.into_iter().map(resolve)).await.concat()
}
