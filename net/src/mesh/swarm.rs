//! Builds the libp2p swarm and binds its port.

use std::error::Error;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::time::Duration;

use libp2p::multiaddr::Protocol;
use libp2p::swarm::NetworkBehaviour;
use libp2p::swarm::behaviour::toggle::Toggle;
use libp2p::{Multiaddr, Swarm, SwarmBuilder, connection_limits, gossipsub, mdns, noise, tcp, yamux};
use sha2::{Digest, Sha256};

use super::MeshError;
use super::gate::{Gate, MembersOnly};
use super::streams::Streams;
use crate::NodeKey;

/// How long a connection lasts with no stream open, which is a stranger's case.
const IDLE: Duration = Duration::from_secs(3);
const HANDSHAKE: Duration = Duration::from_secs(6);
/// Four times the largest mesh, all connecting at once.
const PENDING_HANDSHAKES: u32 = 256;

#[derive(NetworkBehaviour)]
pub(super) struct Behaviour {
    limits: connection_limits::Behaviour,
    pub streams: Streams,
    pub gossip: MembersOnly<gossipsub::Behaviour>,
    mdns: Toggle<mdns::tokio::Behaviour>,
}

pub(super) fn build(key: &NodeKey, gate: Gate, mdns: bool) -> Result<Swarm<Behaviour>, MeshError> {
    try_build(key, gate, mdns).map_err(|error| MeshError::Setup(error.to_string()))
}

fn try_build(key: &NodeKey, gate: Gate, mdns: bool) -> Result<Swarm<Behaviour>, Box<dyn Error>> {
    let keypair = key.keypair();
    let peer = keypair.public().to_peer_id();
    // Links are authenticated and records are signed, so gossip needs no signature of its own.
    let gossip = gossipsub::ConfigBuilder::default()
        .validation_mode(gossipsub::ValidationMode::Anonymous)
        .message_id_fn(|message| gossipsub::MessageId::new(&Sha256::digest(&message.data)[..16]))
        .heartbeat_initial_delay(Duration::from_millis(200))
        .duplicate_cache_time(Duration::from_secs(10))
        .build()?;
    let gossip = gossipsub::Behaviour::new(gossipsub::MessageAuthenticity::Anonymous, gossip)?;
    let limits = connection_limits::ConnectionLimits::default().with_max_pending_incoming(Some(PENDING_HANDSHAKES));
    let behaviour = Behaviour {
        limits: connection_limits::Behaviour::new(limits),
        streams: Streams::new(gate.clone()),
        gossip: MembersOnly::new(gossip, gate),
        mdns: mdns.then(|| mdns::tokio::Behaviour::new(mdns::Config::default(), peer)).transpose()?.into(),
    };
    Ok(SwarmBuilder::with_existing_identity(keypair)
        .with_tokio()
        .with_tcp(tcp::Config::default().nodelay(true), noise::Config::new, yamux::Config::default)?
        .with_quic()
        .with_behaviour(|_| behaviour)?
        .with_swarm_config(|config| config.with_idle_connection_timeout(IDLE))
        .with_connection_timeout(HANDSHAKE)
        .build())
}

/// TCP, then QUIC, at one host and port.
pub(super) fn both_transports(host: &Multiaddr, port: u16) -> [Multiaddr; 2] {
    [host.clone().with(Protocol::Tcp(port)), host.clone().with(Protocol::Udp(port)).with(Protocol::QuicV1)]
}

/// Listens on the first of `ports` that is free for both transports.
pub(super) fn listen(swarm: &mut Swarm<Behaviour>, bind: IpAddr, ports: &[u16]) -> Result<u16, MeshError> {
    let mut failure = MeshError::Setup("no port to listen on".into());
    for &port in ports {
        let address = SocketAddr::new(bind, port);
        match listen_at(swarm, address) {
            Ok(port) => return Ok(port),
            Err(cause) => failure = MeshError::Listen { address, cause },
        }
    }
    Err(failure)
}

fn listen_at(swarm: &mut Swarm<Behaviour>, address: SocketAddr) -> Result<u16, String> {
    // libp2p shares TCP ports, so it would bind a taken one without complaint. A plain bind finds
    // other programs, and QUIC's exclusive bind settles a race between two nodes.
    let port =
        TcpListener::bind(address).and_then(|probe| probe.local_addr()).map_err(|error| error.to_string())?.port();
    let [tcp, quic] = both_transports(&address.ip().into(), port);
    let quic = swarm.listen_on(quic).map_err(|_| "its UDP port is in use".to_owned())?;
    if swarm.listen_on(tcp).is_err() {
        swarm.remove_listener(quic);
        return Err("its TCP port is in use".into());
    }
    Ok(port)
}

/// Looks up a name with the system's resolver, which honours the hosts file and VPNs' own DNS.
pub(super) async fn resolve(address: Multiaddr) -> Vec<Multiaddr> {
    let Some(Protocol::Dns(name)) = address.iter().next() else { return vec![address] };
    let found = tokio::net::lookup_host((name.as_ref(), 0)).await.into_iter().flatten();
    found.filter_map(|socket| address.replace(0, |_| Some(socket.ip().into()))).collect()
}
