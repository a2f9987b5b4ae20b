//! The libp2p transport: a link to every member that can be reached, and a door for newcomers.

mod book;
mod driver;
mod gate;
mod join;
mod link;
mod streams;
mod swarm;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use libp2p::Multiaddr;
use parking_lot::Mutex;
use tokio::sync::mpsc;

pub use book::AddressBook;
pub use join::{JoinError, Refusal, redeem};

use crate::{BusId, Channel, Incoming, Link, NodeId, NodeKey, Roster, Transport};
use driver::{Command, Driver};
use link::LinkTable;

pub struct MeshConfig {
    pub bus: BusId,
    pub key: NodeKey,
    /// Shown to members.
    pub version: String,
    pub bind: IpAddr,
    /// Tried in order; 0 takes any free port.
    pub ports: Vec<u16>,
    /// A name or address to announce ahead of the interfaces' own.
    pub host: Option<String>,
    pub mdns: bool,
    pub roster: Roster,
    pub book: AddressBook,
}

#[derive(Debug, thiserror::Error)]
pub enum MeshError {
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: std::net::SocketAddr, cause: String },
    #[error("cannot set up the network: {0}")]
    Setup(String),
}

/// The handle of a running mesh. Dropping it closes every link.
pub struct Mesh {
    port: u16,
    links: LinkTable,
    gate: gate::Gate,
    addresses: Arc<Mutex<Vec<Multiaddr>>>,
    commands: mpsc::UnboundedSender<Command>,
}

impl Mesh {
    /// Listens, and starts dialling the members. Needs a tokio runtime.
    pub async fn start(config: MeshConfig) -> Result<(Self, mpsc::UnboundedReceiver<Incoming>), MeshError> {
        let (incoming, received) = mpsc::unbounded_channel();
        let (commands, commanded) = mpsc::unbounded_channel();
        let (links, addresses) = (LinkTable::default(), Arc::default());
        let (mut driver, port) = Driver::new(config, links.clone(), Arc::clone(&addresses), incoming)?;
        driver.learn_own_addresses().await;
        let gate = driver.gate.clone();
        tokio::spawn(driver.run(commanded));
        Ok((Self { port, links, gate, addresses, commands }, received))
    }

    /// The port of both TCP and QUIC.
    pub fn port(&self) -> u16 {
        self.port
    }
}

impl Transport for Mesh {
    fn send(&self, to: NodeId, channel: Channel, bytes: Vec<u8>) -> bool {
        self.links.send(to, channel, bytes)
    }

    fn publish(&self, bytes: Vec<u8>) {
        if !self.links.is_empty() {
            self.commands.send(Command::Publish(bytes)).ok();
        }
    }

    fn links(&self) -> BTreeMap<NodeId, Link> {
        self.links.describe()
    }

    fn extend_roster(&self, roster: Roster) {
        self.commands.send(Command::Roster(roster)).ok();
    }

    fn roster(&self) -> Roster {
        self.gate.0.lock().clone()
    }

    fn addresses(&self) -> Vec<Multiaddr> {
        self.addresses.lock().clone()
    }
}
