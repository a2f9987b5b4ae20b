//! Opens and accepts raw streams on a chosen connection. Strangers are offered only the join protocol.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::{Ready, ready};
use std::task::{Context, Poll};

use libp2p::core::Endpoint;
use libp2p::core::transport::PortUse;
use libp2p::core::upgrade::{InboundUpgrade, OutboundUpgrade, UpgradeInfo};
use libp2p::swarm::handler::ConnectionEvent;
use libp2p::swarm::{
    ConnectionDenied, ConnectionHandler, ConnectionHandlerEvent, ConnectionId, FromSwarm, NetworkBehaviour,
    NotifyHandler, SubstreamProtocol, ToSwarm,
};
use libp2p::{Multiaddr, PeerId, Stream};

use super::gate::Gate;

/// The names carry the wire version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    Join,
    /// Small, urgent frames.
    Control,
    Bulk,
}

impl AsRef<str> for Protocol {
    fn as_ref(&self) -> &str {
        match self {
            Self::Join => "/bus/join/1",
            Self::Control => "/bus/control/1",
            Self::Bulk => "/bus/bulk/1",
        }
    }
}

#[derive(Debug)]
pub(super) enum Outcome {
    Accepted(Protocol, Stream),
    Opened(Protocol, Stream),
    /// The peer would not or could not open it.
    Failed(Protocol),
}

#[derive(Debug)]
pub(super) struct StreamEvent {
    pub peer: PeerId,
    pub connection: ConnectionId,
    pub outcome: Outcome,
}

pub(super) struct Streams {
    gate: Gate,
    events: VecDeque<ToSwarm<StreamEvent, Protocol>>,
}

impl Streams {
    pub fn new(gate: Gate) -> Self {
        Self { gate, events: VecDeque::new() }
    }

    pub fn open(&mut self, peer_id: PeerId, connection: ConnectionId, event: Protocol) {
        self.events.push_back(ToSwarm::NotifyHandler { peer_id, handler: NotifyHandler::One(connection), event });
    }

    fn handler(&self, peer: &PeerId) -> Handler {
        let mut offered = vec![Protocol::Join];
        if self.gate.admits(peer) {
            offered.extend([Protocol::Control, Protocol::Bulk]);
        }
        Handler { offered, events: VecDeque::new() }
    }
}

impl NetworkBehaviour for Streams {
    type ConnectionHandler = Handler;
    type ToSwarm = StreamEvent;

    fn handle_established_inbound_connection(
        &mut self,
        _: ConnectionId,
        peer: PeerId,
        _: &Multiaddr,
        _: &Multiaddr,
    ) -> Result<Handler, ConnectionDenied> {
        Ok(self.handler(&peer))
    }

    fn handle_established_outbound_connection(
        &mut self,
        _: ConnectionId,
        peer: PeerId,
        _: &Multiaddr,
        _: Endpoint,
        _: PortUse,
    ) -> Result<Handler, ConnectionDenied> {
        Ok(self.handler(&peer))
    }

    fn on_swarm_event(&mut self, _: FromSwarm) {}

    fn on_connection_handler_event(&mut self, peer: PeerId, connection: ConnectionId, outcome: Outcome) {
        self.events.push_back(ToSwarm::GenerateEvent(StreamEvent { peer, connection, outcome }));
    }

    fn poll(&mut self, _: &mut Context<'_>) -> Poll<ToSwarm<StreamEvent, Protocol>> {
        self.events.pop_front().map_or(Poll::Pending, Poll::Ready)
    }
}

/// An open stream keeps its connection alive; without one the connection idles out.
pub(super) struct Handler {
    offered: Vec<Protocol>,
    events: VecDeque<ConnectionHandlerEvent<Offer, Protocol, Outcome>>,
}

impl ConnectionHandler for Handler {
    type FromBehaviour = Protocol;
    type ToBehaviour = Outcome;
    type InboundProtocol = Offer;
    type OutboundProtocol = Offer;
    type InboundOpenInfo = ();
    type OutboundOpenInfo = Protocol;

    fn listen_protocol(&self) -> SubstreamProtocol<Offer> {
        SubstreamProtocol::new(Offer(self.offered.clone()), ())
    }

    fn poll(&mut self, _: &mut Context<'_>) -> Poll<ConnectionHandlerEvent<Offer, Protocol, Outcome>> {
        self.events.pop_front().map_or(Poll::Pending, Poll::Ready)
    }

    fn on_behaviour_event(&mut self, wanted: Protocol) {
        let protocol = SubstreamProtocol::new(Offer(vec![wanted]), wanted);
        self.events.push_back(ConnectionHandlerEvent::OutboundSubstreamRequest { protocol });
    }

    fn on_connection_event(&mut self, event: ConnectionEvent<Offer, Offer, (), Protocol>) {
        let outcome = match event {
            ConnectionEvent::FullyNegotiatedInbound(done) => Outcome::Accepted(done.protocol.0, done.protocol.1),
            ConnectionEvent::FullyNegotiatedOutbound(done) => Outcome::Opened(done.info, done.protocol),
            ConnectionEvent::DialUpgradeError(failure) => Outcome::Failed(failure.info),
            _ => return,
        };
        self.events.push_back(ConnectionHandlerEvent::NotifyBehaviour(outcome));
    }
}

/// Negotiates one of these protocols and hands over the bare stream.
pub(super) struct Offer(Vec<Protocol>);

impl UpgradeInfo for Offer {
    type Info = Protocol;
    type InfoIter = Vec<Protocol>;

    fn protocol_info(&self) -> Vec<Protocol> {
        self.0.clone()
    }
}

impl InboundUpgrade<Stream> for Offer {
    type Output = (Protocol, Stream);
    type Error = Infallible;
    type Future = Ready<Result<Self::Output, Infallible>>;

    fn upgrade_inbound(self, stream: Stream, protocol: Protocol) -> Self::Future {
        ready(Ok((protocol, stream)))
    }
}

impl OutboundUpgrade<Stream> for Offer {
    type Output = Stream;
    type Error = Infallible;
    type Future = Ready<Result<Stream, Infallible>>;

    fn upgrade_outbound(self, stream: Stream, _: Protocol) -> Self::Future {
        ready(Ok(stream))
    }
}
