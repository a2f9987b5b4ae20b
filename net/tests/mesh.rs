//! Real swarms on loopback: who gets a link, and over what.

use std::time::Duration;

use meshbus_net::*;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{sleep, timeout};

const BUS: BusId = BusId([1; 16]);
/// Only a bound on how long a broken test hangs.
const PATIENCE: Duration = Duration::from_secs(60);

struct Node {
    mesh: Mesh,
    incoming: UnboundedReceiver<Incoming>,
}

fn key(node: u8) -> NodeKey {
    NodeKey([node; 32])
}

fn id(node: u8) -> NodeId {
    key(node).public().id()
}

/// Each pair is an issuer and the node that it admitted.
fn roster(admissions: &[(u8, u8)]) -> Roster {
    let mut roster = Roster::default();
    admissions
        .iter()
        .for_each(|(issuer, node)| roster.admit(Admission::issue(BUS, &key(*issuer), key(*node).public())));
    roster
}

/// Starts a node that knows where node 0 is, if `founder` gives its addresses.
async fn start(node: u8, roster: Roster, founder: Vec<Multiaddr>) -> Node {
    let mut book = AddressBook::default();
    book.suggest(id(0), founder);
    let (bind, ports) = ([127, 0, 0, 1].into(), vec![0; 4]);
    let config = MeshConfig {
        bus: BUS,
        key: key(node),
        version: "1".into(),
        bind,
        ports,
        host: None,
        mdns: false,
        roster,
        book,
    };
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
async fn members_link_over_tcp_or_else_quic_and_carry_large_frames() {
    for transport in ["tcp", "quic"] {
        let members = roster(&[(0, 0), (0, 1)]);
        let mut founder = start(0, members.clone(), Vec::new()).await;
        let addresses = founder.mesh.addresses().into_iter().filter(|address| address.to_string().contains(transport));
        let mut member = start(1, members, addresses.collect()).await;
        member.until(|event| matches!(event, Incoming::Up(_))).await;
        assert_eq!(member.mesh.links()[&id(0)].transport, transport);
        assert!(member.mesh.send(id(0), Channel::Blobs, vec![7; 3 << 20]));
        founder.until(|event| matches!(event, Incoming::Frame { channel: Channel::Blobs, bytes, .. } if *bytes == vec![7; 3 << 20])).await;
        founder.gossip_to(&mut member).await;
    }
}

#[tokio::test]
async fn a_stranger_and_a_removed_node_get_no_link_and_no_gossip() {
    let members = roster(&[(0, 0), (0, 1), (0, 2)]);
    let mut founder = start(0, members.clone(), Vec::new()).await;
    let addresses = founder.mesh.addresses();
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
