//! A relay alone: it passes ciphertext between members, and holds nothing of a bus but who they are.

use std::collections::BTreeMap;

use libp2p::Multiaddr;
use serde::{Deserialize, Serialize};
use tracing::info;

use super::gate::{Access, Circle, Gate};
use super::news::News;
use super::swarm::Role;
use super::switchboard::{Happening, Switchboard};
use super::{Listen, MeshError};
use crate::{BusId, NodeKey, PublicKey, RelayAddress};

/// All that a relay keeps: the signed admissions and removals of each bus.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Served(BTreeMap<BusId, Circle>);

impl Served {
    pub fn buses(&self) -> Vec<BusId> {
        self.0.keys().copied().collect()
    }
}

pub struct RelayConfig {
    pub key: NodeKey,
    /// Shown to members.
    pub version: String,
    pub listen: Listen,
    /// With none, it serves the buses in `served`, or if that is empty, the first that comes.
    pub allowed: Vec<BusId>,
    /// From its last run.
    pub served: Served,
}

pub struct Relay {
    key: PublicKey,
    board: Switchboard,
    served: Served,
}

impl Relay {
    /// Listens. Needs a tokio runtime.
    pub async fn start(config: RelayConfig) -> Result<Self, MeshError> {
        let RelayConfig { key, version, listen, allowed, served: Served(mut buses) } = config;
        if !allowed.is_empty() {
            buses = allowed.iter().map(|bus| (*bus, buses.get(bus).cloned().unwrap_or_default())).collect();
        }
        let gate = Gate::new(Access { takes_first: buses.is_empty(), buses: buses.clone(), ..Access::default() });
        let board = Switchboard::open((&key, Role::Relay, version), &listen, gate, None).await?;
        Ok(Self { key: key.public(), board, served: Served(buses) })
    }

    pub fn port(&self) -> u16 {
        self.board.port
    }

    /// The most promising first.
    pub fn addresses(&self) -> Vec<RelayAddress> {
        self.board.addresses().into_iter().map(|address: Multiaddr| RelayAddress { key: self.key, address }).collect()
    }

    pub fn served(&self) -> &Served {
        &self.served
    }

    /// Relays until [`served`](Self::served) has changed, and is worth saving. It may be cancelled.
    pub async fn run(&mut self) {
        loop {
            match self.board.next().await {
                Happening::Linked { key, route, .. } => {
                    info!(node = %key.id().short(), from = %route.address, "linked");
                    self.tell_who_is_here();
                }
                Happening::Unlinked(key) => {
                    info!(node = %key.id().short(), "unlinked");
                    self.tell_who_is_here();
                }
                Happening::News { from, bus: Some(bus), news } => {
                    let has_changed = self.hear(from, bus, *news);
                    if has_changed {
                        return;
                    }
                }
                _ => {}
            }
        }
    }

    /// Whether the members of the bus changed.
    fn hear(&mut self, from: PublicKey, bus: BusId, News { roster, removals, passes, .. }: News) -> bool {
        let circle = {
            let mut access = self.board.gate.lock();
            access.passes.extend(passes.map(|passes| (from, passes)));
            let circle = access.buses.entry(bus).or_default();
            circle.merge(bus, roster.unwrap_or_default());
            circle.keep_proof(removals);
            circle.clone()
        };
        self.board.expel();
        self.served.0.insert(bus, circle.clone()) != Some(circle)
    }

    /// Each member hears of its own bus only.
    fn tell_who_is_here(&self) {
        let mut present: BTreeMap<_, BTreeMap<_, _>> = BTreeMap::new();
        for (key, bus, _) in self.board.linked() {
            present.entry(bus).or_default().insert(key.id(), None);
        }
        for links in present.into_values() {
            let news = News { links: Some(links.clone()), ..News::default() };
            links.into_keys().for_each(|node| self.board.members.tell(node, &news));
        }
    }
}
