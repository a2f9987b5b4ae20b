//! From sockets to encrypted, multiplexed connections, with bounds on what strangers can cost.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{AbortHandle, BoxFuture, Either, abortable};
use libp2p::core::muxing::{StreamMuxer, StreamMuxerBox, StreamMuxerEvent, StreamMuxerExt};
use libp2p::core::transport::timeout::TransportTimeout;
use libp2p::core::transport::{Boxed, DialOpts, ListenerId, TransportError, TransportEvent};
use libp2p::core::upgrade::Version;
use libp2p::identity::Keypair;
use libp2p::{Multiaddr, PeerId, Transport, noise, quic, relay, tcp, yamux};

use super::crowd::Crowd;
use super::gate::Gate;
use super::websocket;
use crate::address::ip_of;

const HANDSHAKE: Duration = Duration::from_secs(6);
/// Twice the largest mesh, and within the 256 descriptors that macOS gives a process.
const PENDING_HANDSHAKES: usize = 128;
/// Each open stream can buffer 256 KiB.
const STRANGER_STREAMS: usize = 8;
/// What one QUIC connection can have in flight, which at a 100 ms round trip allows 20 MB/s.
const QUIC_WINDOW: u32 = 2 << 20;

type Connection = (PeerId, StreamMuxerBox);

pub(super) fn build(
    keypair: &Keypair,
    circuits: relay::client::Transport,
    gate: Gate,
) -> Result<Boxed<Connection>, noise::Error> {
    let tcp = tcp::tokio::Transport::new(tcp::Config::default().nodelay(true)).and_then(async |stream, end| {
        if end.is_dialer() { Ok(Either::Left(stream)) } else { websocket::accept_either(stream).await }
    });
    let multiplexer = move |peer: &PeerId, _: &_| {
        let mut config = yamux::Config::default();
        if !gate.admits(peer) {
            config.set_max_num_streams(STRANGER_STREAMS);
        }
        config
    };
    let streams = circuits
        .or_transport(websocket::Dialler)
        .or_transport(tcp)
        .upgrade(Version::V1Lazy)
        .authenticate(noise::Config::new(keypair)?)
        .multiplex_ext(multiplexer)
        .map(|(peer, muxer), _| (peer, StreamMuxerBox::new(Abrupt(muxer))));
    let mut config = quic::Config::new(keypair);
    (config.max_connection_data, config.max_stream_data) = (QUIC_WINDOW + QUIC_WINDOW / 2, QUIC_WINDOW);
    let quic = quic::tokio::Transport::new(config).map(|(peer, muxer), _| (peer, StreamMuxerBox::new(Abrupt(muxer))));
    let both = streams.or_transport(quic).map(|either, _| either.into_inner());
    let inner = TransportTimeout::new(both, HANDSHAKE).boxed();
    Ok(Handshakes { inner, pending: Crowd::new(PENDING_HANDSHAKES) }.boxed())
}

/// Closes without waiting to flush, which on a dead network would take as long as TCP's retries.
struct Abrupt<M>(M);

impl<M: StreamMuxer + Unpin> StreamMuxer for Abrupt<M> {
    type Substream = M::Substream;
    type Error = M::Error;

    fn poll_inbound(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<M::Substream, M::Error>> {
        self.0.poll_inbound_unpin(context)
    }

    fn poll_outbound(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<M::Substream, M::Error>> {
        self.0.poll_outbound_unpin(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<(), M::Error>> {
        drop(self.0.poll_close_unpin(context));
        Poll::Ready(Ok(()))
    }

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<StreamMuxerEvent, M::Error>> {
        self.0.poll_unpin(context)
    }
}

/// Bounds the handshakes under way. A plain limit would let idle sockets lock members out.
struct Handshakes {
    inner: Boxed<Connection>,
    /// The second half is alive for as long as the handshake is.
    pending: Crowd<(AbortHandle, Weak<()>)>,
}

impl Transport for Handshakes {
    type Output = Connection;
    type Error = io::Error;
    type ListenerUpgrade = BoxFuture<'static, io::Result<Connection>>;
    type Dial = BoxFuture<'static, io::Result<Connection>>;

    fn listen_on(&mut self, id: ListenerId, address: Multiaddr) -> Result<(), TransportError<io::Error>> {
        self.inner.listen_on(id, address)
    }

    fn remove_listener(&mut self, id: ListenerId) -> bool {
        self.inner.remove_listener(id)
    }

    fn dial(&mut self, address: Multiaddr, options: DialOpts) -> Result<Self::Dial, TransportError<io::Error>> {
        self.inner.dial(address, options)
    }

    fn poll(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<TransportEvent<Self::ListenerUpgrade, io::Error>> {
        let event = std::task::ready!(Pin::new(&mut self.inner).poll(context));
        let from =
            if let TransportEvent::Incoming { send_back_addr, .. } = &event { ip_of(send_back_addr) } else { None };
        Poll::Ready(event.map_upgrade(|handshake| {
            let ((handshake, abort), alive) = (abortable(handshake), Arc::new(()));
            self.pending.retain(|(_, alive)| alive.strong_count() > 0);
            self.pending.enter(from, (abort, Arc::downgrade(&alive))).into_iter().for_each(|(abort, _)| abort.abort());
            async move {
                let _alive = alive;
                handshake.await.map_err(io::Error::other)?
            }
            .boxed()
        }))
    }
}
