//! Keeps strangers away from a behaviour: their connections get a handler that speaks nothing.

use std::collections::HashSet;
use std::task::{Context, Poll};

use either::Either;
use libp2p::core::Endpoint;
use libp2p::core::transport::PortUse;
use libp2p::swarm::{
    ConnectionDenied, ConnectionId, FromSwarm, NetworkBehaviour, THandler, THandlerInEvent, THandlerOutEvent, ToSwarm,
    dummy,
};
use libp2p::{Multiaddr, PeerId};

use super::gate::Gate;

/// Membership is judged once, when a connection opens; a new member connects again.
pub(super) struct MembersOnly<B> {
    pub inner: B,
    gate: Gate,
    admits: fn(&Gate, &PeerId) -> bool,
    admitted: HashSet<(PeerId, ConnectionId)>,
}

impl<B: NetworkBehaviour> MembersOnly<B> {
    pub fn new(inner: B, gate: &Gate, admits: fn(&Gate, &PeerId) -> bool) -> Self {
        Self { inner, gate: gate.clone(), admits, admitted: HashSet::new() }
    }

    fn handler(
        &mut self,
        peer: PeerId,
        connection: ConnectionId,
        make: impl FnOnce(&mut B) -> Result<THandler<B>, ConnectionDenied>,
    ) -> Result<THandler<Self>, ConnectionDenied> {
        if !(self.admits)(&self.gate, &peer) {
            return Ok(Either::Right(dummy::ConnectionHandler));
        }
        let handler = make(&mut self.inner)?;
        self.admitted.insert((peer, connection));
        Ok(Either::Left(handler))
    }

    fn admitted_count(&self, peer: PeerId) -> usize {
        self.admitted.iter().filter(|(other, _)| *other == peer).count()
    }
}

impl<B: NetworkBehaviour> NetworkBehaviour for MembersOnly<B> {
    type ConnectionHandler = Either<THandler<B>, dummy::ConnectionHandler>;
    type ToSwarm = B::ToSwarm;

    fn handle_established_inbound_connection(
        &mut self,
        connection: ConnectionId,
        peer: PeerId,
        local: &Multiaddr,
        remote: &Multiaddr,
    ) -> Result<THandler<Self>, ConnectionDenied> {
        self.handler(peer, connection, |inner| {
            inner.handle_established_inbound_connection(connection, peer, local, remote)
        })
    }

    fn handle_established_outbound_connection(
        &mut self,
        connection: ConnectionId,
        peer: PeerId,
        address: &Multiaddr,
        role: Endpoint,
        port: PortUse,
    ) -> Result<THandler<Self>, ConnectionDenied> {
        self.handler(peer, connection, |inner| {
            inner.handle_established_outbound_connection(connection, peer, address, role, port)
        })
    }

    /// The inner behaviour must see counts that leave out the connections hidden from it.
    fn on_swarm_event(&mut self, mut event: FromSwarm) {
        match &mut event {
            FromSwarm::ConnectionEstablished(opened) => {
                if !self.admitted.contains(&(opened.peer_id, opened.connection_id)) {
                    return;
                }
                opened.other_established = self.admitted_count(opened.peer_id) - 1;
            }
            FromSwarm::ConnectionClosed(closed) => {
                if !self.admitted.remove(&(closed.peer_id, closed.connection_id)) {
                    return;
                }
                closed.remaining_established = self.admitted_count(closed.peer_id);
            }
            FromSwarm::AddressChange(change) if !self.admitted.contains(&(change.peer_id, change.connection_id)) => {
                return;
            }
            _ => {}
        }
        self.inner.on_swarm_event(event);
    }

    fn on_connection_handler_event(&mut self, peer: PeerId, connection: ConnectionId, event: THandlerOutEvent<Self>) {
        let Either::Left(event) = event;
        self.inner.on_connection_handler_event(peer, connection, event);
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<ToSwarm<Self::ToSwarm, THandlerInEvent<Self>>> {
        self.inner.poll(context).map(|event| event.map_in(Either::Left))
    }
}
