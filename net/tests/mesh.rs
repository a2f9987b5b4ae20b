//! Real swarms on loopback: who gets a link, and over what.

use std::time::Duration;

use futures::StreamExt;
use libp2p::multiaddr::Protocol;
use libp2p::swarm::SwarmEvent;
use libp2p::{SwarmBuilder, identity, noise, relay, yamux};
use meshbus_net::*;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{sleep, timeout};

/// Only a bound on how long a broken test hangs.
const PATIENCE: Duration = Duration::from_secs(60);

struct Node {
    mesh: Mesh,
    incoming: UnboundedReceiver<Incoming>,
}

fn key(node: u8) -> NodeKey {
    NodeKey([node; 32])
}

fn bus() -> BusId {
    BusId::founded_by(key(0).public())
}

fn loopback() -> Listen {
    Listen { bind: [127, 0, 0, 1].into(), ports: vec![0; 4], host: None }
}

fn id(node: u8) -> NodeId {
    key(node).public().id()
}

/// Each pair is an issuer and the node that it admitted.
fn roster(admissions: &[(u8, u8)]) -> Roster {
    let mut roster = Roster::default();
    admissions
        .iter()
        .for_each(|(issuer, node)| roster.admit(Admission::issue(bus(), &key(*issuer), key(*node).public())));
    roster
}

/// Starts a node that knows where node 0 is, if `founder` gives its addresses.
async fn start(node: u8, roster: Roster, founder: Vec<Multiaddr>) -> Node {
    let mut book = AddressBook::default();
    book.suggest(id(0), founder);
    start_with(node, roster, book).await
}

async fn start_with(node: u8, roster: Roster, book: AddressBook) -> Node {
    let config =
        MeshConfig { bus: bus(), key: key(node), version: "1".into(), listen: loopback(), mdns: false, roster, book };
    let (mesh, incoming) = Mesh::start(config).await.unwrap();
    Node { mesh, incoming }
}

impl Node {
    async fn until(&mut self, wanted: impl Fn(&Incoming) -> bool) {
        timeout(PATIENCE, async { while !wanted(&self.incoming.recv().await.unwrap()) {} }).await.unwrap();
    }

    /// Gossips until `other` hears it, since subscriptions take a moment to spread.
    async fn gossip_to(&self, other: &mut Self) {
        let publish = async {
            for nth in 0u32.. {
                self.mesh.publish(nth.to_le_bytes().to_vec());
                sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::select! {
            () = publish => {}
            () = other.until(|event| matches!(event, Incoming::Gossip { .. })) => {}
        }
    }
}

#[tokio::test]
async fn members_link_over_each_carrier_on_one_port_and_carry_large_frames() {
    for (carrier, form) in
        [(Carrier::Tcp, "tcp/PORT"), (Carrier::Quic, "udp/PORT/quic-v1"), (Carrier::Ws, "tcp/PORT/ws")]
    {
        let members = roster(&[(0, 0), (0, 1)]);
        let mut founder = start(0, members.clone(), Vec::new()).await;
        let address = format!("/dns/localhost/{}", form.replace("PORT", &founder.mesh.port().to_string()));
        let mut member = start(1, members, vec![address.parse().unwrap()]).await;
        member.until(|event| matches!(event, Incoming::Up(_))).await;
        assert_eq!(member.mesh.links()[&id(0)].route.carrier, carrier);
        assert!(member.mesh.send(id(0), Channel::Blobs, vec![7; 3 << 20]));
        founder.until(|event| matches!(event, Incoming::Frame { channel: Channel::Blobs, bytes, .. } if *bytes == vec![7; 3 << 20])).await;
        founder.gossip_to(&mut member).await;
    }
}

#[tokio::test]
async fn gossip_is_passed_on_to_a_member_that_its_author_has_no_link_to() {
    let founder = start(0, roster(&[(0, 0), (0, 1), (0, 2)]), Vec::new()).await;
    // Neither has heard of the other.
    let author = start(1, roster(&[(0, 0), (0, 1)]), founder.mesh.survey().addresses).await;
    let mut reader = start(2, roster(&[(0, 0), (0, 2)]), founder.mesh.survey().addresses).await;
    author.gossip_to(&mut reader).await;
    assert!(author.mesh.links().into_keys().eq([id(0)]));
}

#[tokio::test]
async fn a_stranger_and_a_removed_node_get_no_link_and_no_gossip() {
    let members = roster(&[(0, 0), (0, 1), (0, 2)]);
    let mut founder = start(0, members.clone(), Vec::new()).await;
    let addresses = founder.mesh.survey().addresses;
    // It knows the bus's id and the founder's key and address, and has signed its own admission.
    let mut stranger = start(9, roster(&[(0, 0), (9, 9)]), addresses.clone()).await;
    let mut removed = start(2, members, addresses.clone()).await;
    removed.until(|event| matches!(event, Incoming::Up(_))).await;
    founder.mesh.extend_roster(Roster { removed: [id(2)].into(), ..Roster::default() });
    removed.until(|event| matches!(event, Incoming::Removed)).await;

    let mut member = start(1, founder.mesh.roster(), addresses).await;
    for _ in 0..50 {
        [&stranger, &removed].iter().for_each(|outsider| outsider.mesh.publish(b"let me in".to_vec()));
        founder.mesh.publish(random::<8>().to_vec());
        sleep(Duration::from_millis(20)).await;
    }
    founder.gossip_to(&mut member).await;
    assert_eq!(founder.mesh.links().into_keys().collect::<Vec<_>>(), [id(1)]);
    for outsider in [&mut stranger, &mut removed] {
        assert!(!outsider.mesh.send(id(0), Channel::Consensus, vec![1]));
        while let Ok(event) = outsider.incoming.try_recv() {
            assert!(matches!(event, Incoming::Removed), "it got {:?}", std::mem::discriminant(&event));
        }
    }
    assert!(
        !std::iter::from_fn(|| founder.incoming.try_recv().ok()).any(|event| matches!(event, Incoming::Gossip { .. }))
    );
}

fn peer(node: u8) -> Protocol<'static> {
    Protocol::P2p(identity::Keypair::ed25519_from_bytes([node; 32]).unwrap().public().to_peer_id())
}

/// Whether a plain libp2p client with `node`'s key gets a reservation at `relay`, and a circuit to node 0.
async fn gets_relayed(node: u8, relay: &RelayAddress) -> [bool; 2] {
    let circuit = relay.to_string().parse::<Multiaddr>().unwrap().with(Protocol::P2pCircuit);
    let attempt = async |reserves: bool| {
        let mut swarm =
            SwarmBuilder::with_existing_identity(identity::Keypair::ed25519_from_bytes([node; 32]).unwrap())
                .with_tokio()
                .with_tcp(Default::default(), noise::Config::new, yamux::Config::default)
                .unwrap()
                .with_relay_client(noise::Config::new, yamux::Config::default)
                .unwrap()
                .with_behaviour(|_, client| client)
                .unwrap()
                .build();
        if reserves {
            swarm.listen_on(circuit.clone()).unwrap();
        } else {
            swarm.dial(circuit.clone().with(peer(0))).unwrap();
        }
        loop {
            match swarm.select_next_some().await {
                SwarmEvent::Behaviour(
                    relay::client::Event::ReservationReqAccepted { .. }
                    | relay::client::Event::OutboundCircuitEstablished { .. },
                ) => return true,
                SwarmEvent::ListenerClosed { .. } | SwarmEvent::OutgoingConnectionError { .. } => return false,
                _ => {}
            }
        }
    };
    timeout(PATIENCE, async { [attempt(true).await, attempt(false).await] }).await.unwrap()
}

async fn until_relayed(node: u8, relay: &RelayAddress, wanted: bool) {
    let settles = async {
        while gets_relayed(node, relay).await != [wanted; 2] {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(PATIENCE, settles).await.unwrap();
}

#[tokio::test]
async fn relays_and_members_give_circuits_to_members_only() {
    let config = RelayConfig {
        key: key(7),
        version: "1".into(),
        listen: loopback(),
        allowed: vec![bus()],
        served: Served::default(),
    };
    let mut relay = Relay::start(config).await.unwrap();
    let (mut book, alone) = (AddressBook::default(), relay.addresses().remove(0));
    book.relays.set(alone.clone(), false, 1);
    tokio::spawn(async move {
        loop {
            relay.run().await;
        }
    });
    let members = roster(&[(0, 0), (0, 1), (0, 2)]);
    let founder = start_with(0, members.clone(), book).await;
    founder.mesh.extend_roster(members.clone());
    let member = start(1, members, founder.mesh.survey().addresses).await;
    let relays = [alone, RelayAddress { key: key(1).public(), address: member.mesh.survey().addresses.remove(0) }];
    for relay in &relays {
        until_relayed(2, relay, true).await;
        assert_eq!(gets_relayed(9, relay).await, [false; 2]);
    }
    // Only the founder is told, and the others hear it from there.
    founder.mesh.extend_roster(Roster { removed: [id(2)].into(), ..Roster::default() });
    for relay in &relays {
        until_relayed(2, relay, false).await;
    }
}

#[tokio::test]
async fn a_secret_goes_to_no_node_that_cannot_prove_itself_a_member() {
    // It claims the bus's id, with itself as the founder.
    let mut impostor = start(9, roster(&[(9, 9)]), Vec::new()).await;
    let addresses = impostor.mesh.survey().addresses;
    let ticket =
        Ticket { bus: bus(), issuer: key(9).public(), secret: [1; 16], standing: true, addresses, relays: Vec::new() };
    let outcome = enrol(&Approach { bus: bus(), key: &key(5), profile: &[], ticket: Some(&ticket), mdns: false }).await;
    assert!(matches!(outcome, Err(JoinError::Unreachable(_))), "{outcome:?}");
    assert!(impostor.incoming.try_recv().is_err());
}
