//! The libp2p transport: a link to every member that can be reached, and a door for newcomers.

mod book;
mod circuits;
mod crowd;
mod driver;
mod enrol;
#[cfg(fuzzing)]
pub mod fuzzing;
mod gate;
mod join;
mod link;
mod members_only;
mod news;
mod redial;
mod relay;
mod stack;
mod streams;
mod swarm;
mod switchboard;
mod websocket;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::mpsc;

pub use book::{AddressBook, RelayList};
pub use crowd::Crowd;
pub use enrol::{Approach, JoinError, enrol};
pub use join::{Refusal, Welcome};
pub use relay::{Relay, RelayConfig, Served};
pub use swarm::Listen;

use crate::{BusId, Channel, Incoming, Link, NodeId, NodeKey, Pass, Roster, Survey, Transport};
use driver::{Command, Driver};
use link::LinkTable;

pub struct MeshConfig {
    pub bus: BusId,
    pub key: NodeKey,
    /// Shown to members.
    pub version: String,
    pub listen: Listen,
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
    bus: BusId,
    port: u16,
    members: LinkTable,
    relays: LinkTable,
    gate: gate::Gate,
    progress: Arc<AtomicU64>,
    survey: Arc<Mutex<Survey>>,
    commands: mpsc::UnboundedSender<Command>,
}

impl Mesh {
    /// Listens, and starts dialling the members. Needs a tokio runtime.
    pub async fn start(config: MeshConfig) -> Result<(Self, mpsc::UnboundedReceiver<Incoming>), MeshError> {
        let (incoming, received) = mpsc::unbounded_channel();
        let (commands, commanded) = mpsc::unbounded_channel();
        let (bus, driver) = (config.bus, Driver::new(config, incoming).await?);
        let mesh = Self {
            bus,
            port: driver.board.port,
            members: driver.board.members.clone(),
            relays: driver.board.relays.clone(),
            gate: driver.board.gate.clone(),
            progress: driver.board.sinks.progress.clone(),
            survey: driver.survey.clone(),
            commands,
        };
        tokio::spawn(driver.run(commanded));
        Ok((mesh, received))
    }

    /// The port of TCP, QUIC and WebSocket alike.
    pub fn port(&self) -> u16 {
        self.port
    }
}

impl Transport for Mesh {
    fn send(&self, to: NodeId, channel: Channel, bytes: Vec<u8>) -> bool {
        self.members.send(to, channel, bytes)
    }

    fn publish(&self, bytes: Vec<u8>) {
        if !self.members.is_empty() {
            self.commands.send(Command::Publish(bytes)).ok();
        }
    }

    fn links(&self) -> BTreeMap<NodeId, Link> {
        self.members.describe()
    }

    fn extend_roster(&self, roster: Roster) {
        self.commands.send(Command::Roster(roster)).ok();
    }

    fn roster(&self) -> Roster {
        self.gate.lock().buses[&self.bus].everyone()
    }

    fn set_passes(&self, passes: BTreeSet<Pass>) {
        self.commands.send(Command::Passes(passes)).ok();
    }

    fn set_progress(&self, progress: u64) {
        self.progress.store(progress, Relaxed);
    }

    fn survey(&self) -> Survey {
        Survey { relays: self.relays.describe(), ..self.survey.lock().clone() }
    }
}
