//! Circuit relay v2 for members only: reservations for them, and circuits within one bus.

use std::task::{Context, Poll};
use std::time::Duration;

use either::Either;
use libp2p::core::Endpoint;
use libp2p::core::transport::PortUse;
use libp2p::swarm::behaviour::ExternalAddrConfirmed;
use libp2p::swarm::{
    ConnectionDenied, ConnectionId, FromSwarm, NetworkBehaviour, THandler, THandlerInEvent, THandlerOutEvent, ToSwarm,
};
use libp2p::{Multiaddr, PeerId, relay};

use super::gate::Gate;
use crate::PublicKey;

/// libp2p offers no check of a circuit's destination, and does not export the event that has it.
type Request = <THandlerOutEvent<relay::Behaviour> as HasLeft>::Left;

trait HasLeft {
    type Left;
}

impl<L, R> HasLeft for Either<L, R> {
    type Left = L;
}

pub(super) struct Circuits {
    inner: relay::Behaviour,
    gate: Gate,
}

impl Circuits {
    pub fn new(me: PeerId, gate: Gate) -> Self {
        // Nothing may cut a member off. A ticket's holder is bounded by the short life of its connection.
        let config = relay::Config {
            max_reservations: usize::MAX,
            max_circuits: usize::MAX,
            // Twice the largest mesh, for circuits that are being replaced.
            max_circuits_per_peer: 128,
            max_circuit_duration: Duration::from_secs(u32::MAX.into()),
            max_circuit_bytes: 0,
            reservation_rate_limiters: Vec::new(),
            circuit_src_rate_limiters: Vec::new(),
            ..relay::Config::default()
        };
        let mut inner = relay::Behaviour::new(me, config);
        // A reservation must name an address, though members find a relay by other means.
        inner
            .on_swarm_event(FromSwarm::ExternalAddrConfirmed(ExternalAddrConfirmed { addr: &super::swarm::nowhere() }));
        Self { inner, gate }
    }

    fn allows(&self, peer: &PeerId, request: &Request) -> bool {
        match request {
            Request::ReservationReqReceived { .. } => self.gate.admits_member(peer),
            Request::CircuitReqReceived { inbound_circuit_req, .. } => PublicKey::of_peer(peer)
                .zip(PublicKey::of_peer(&inbound_circuit_req.dst()))
                .is_some_and(|(from, to)| self.gate.lock().allows_circuit(&from, &to)),
            _ => true,
        }
    }
}

impl NetworkBehaviour for Circuits {
    type ConnectionHandler = THandler<relay::Behaviour>;
    type ToSwarm = relay::Event;

    fn handle_established_inbound_connection(
        &mut self,
        connection: ConnectionId,
        peer: PeerId,
        local: &Multiaddr,
        remote: &Multiaddr,
    ) -> Result<THandler<Self>, ConnectionDenied> {
        self.inner.handle_established_inbound_connection(connection, peer, local, remote)
    }

    fn handle_established_outbound_connection(
        &mut self,
        connection: ConnectionId,
        peer: PeerId,
        address: &Multiaddr,
        role: Endpoint,
        port: PortUse,
    ) -> Result<THandler<Self>, ConnectionDenied> {
        self.inner.handle_established_outbound_connection(connection, peer, address, role, port)
    }

    /// This node's own circuit addresses stay out of the reservations that it grants, which have little room.
    fn on_swarm_event(&mut self, event: FromSwarm) {
        if !matches!(event, FromSwarm::ExternalAddrConfirmed(_) | FromSwarm::ExternalAddrExpired(_)) {
            self.inner.on_swarm_event(event);
        }
    }

    /// Dropping a request resets its stream.
    fn on_connection_handler_event(&mut self, peer: PeerId, connection: ConnectionId, event: THandlerOutEvent<Self>) {
        if event.as_ref().left().is_none_or(|request| self.allows(&peer, request)) {
            self.inner.on_connection_handler_event(peer, connection, event);
        }
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<ToSwarm<relay::Event, THandlerInEvent<Self>>> {
        self.inner.poll(context)
    }
}
