//! WebSocket, for networks and tunnels that pass only HTTP. It shares the TCP port.

use std::io;
use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll};

use futures::future::{BoxFuture, Either, Ready, poll_fn, ready};
use futures::{FutureExt, TryFutureExt};
use libp2p::core::transport::{DialOpts, ListenerId, TransportError, TransportEvent};
use libp2p::multiaddr::Protocol;
use libp2p::tcp::tokio::TcpStream;
use libp2p::{Multiaddr, Transport};
use libp2p_websocket::{Config, tls};

use crate::Carrier;

/// Twice the largest Noise message. It bounds what a stranger can make a node buffer.
const MESSAGE_LIMIT: usize = 128 << 10;

type WebSocket = <Config<Connected> as Transport>::Output;

/// The public roots and the system's, read when first needed. A company's proxy has its own.
static TRUST: LazyLock<tls::Config> = LazyLock::new(|| {
    let mut builder = tls::Config::builder();
    for root in rustls_native_certs::load_native_certs().certs {
        builder.add_trust(&tls::Certificate::new(root.to_vec())).ok();
    }
    builder.finish()
});

fn over(stream: TcpStream) -> Config<Connected> {
    let mut websocket = Config::new(Connected(Some(stream)));
    websocket.set_max_data_size(MESSAGE_LIMIT);
    websocket
}

/// Takes an accepted connection as WebSocket if it starts with `GET`.
pub(super) async fn accept_either(stream: TcpStream) -> io::Result<Either<TcpStream, WebSocket>> {
    let mut first = [0];
    stream.0.peek(&mut first).await?;
    if first != *b"G" {
        return Ok(Either::Left(stream));
    }
    let (mut websocket, nowhere) = (over(stream), super::swarm::nowhere().with(Protocol::Ws("/".into())));
    websocket.listen_on(Connected::listener(), nowhere).map_err(io::Error::other)?;
    let arrival = poll_fn(|context| Pin::new(&mut websocket).poll(context)).await;
    let (handshake, _) = arrival.into_incoming().ok_or(io::ErrorKind::NotConnected)?;
    handshake.await.map(Either::Right).map_err(io::Error::other)
}

/// Hands libp2p's WebSocket code one connection that is open already.
pub(super) struct Connected(Option<TcpStream>);

impl Connected {
    fn listener() -> ListenerId {
        static ID: LazyLock<ListenerId> = LazyLock::new(ListenerId::next);
        *ID
    }

    fn take(&mut self) -> Ready<io::Result<TcpStream>> {
        ready(self.0.take().ok_or_else(|| io::ErrorKind::NotConnected.into()))
    }
}

impl Transport for Connected {
    type Output = TcpStream;
    type Error = io::Error;
    type ListenerUpgrade = Ready<io::Result<TcpStream>>;
    type Dial = Ready<io::Result<TcpStream>>;

    fn listen_on(&mut self, _: ListenerId, _: Multiaddr) -> Result<(), TransportError<io::Error>> {
        Ok(())
    }

    fn remove_listener(&mut self, _: ListenerId) -> bool {
        false
    }

    fn dial(&mut self, _: Multiaddr, _: DialOpts) -> Result<Self::Dial, TransportError<io::Error>> {
        Ok(self.take())
    }

    fn poll(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<TransportEvent<Self::ListenerUpgrade, io::Error>> {
        let (local_addr, send_back_addr) = (Multiaddr::empty(), Multiaddr::empty());
        Poll::Ready(TransportEvent::Incoming {
            listener_id: Self::listener(),
            upgrade: self.take(),
            local_addr,
            send_back_addr,
        })
    }
}

/// Dials `ws` and `wss` addresses. It looks up names itself, since TLS and proxies need them.
pub(super) struct Dialler;

impl Transport for Dialler {
    type Output = WebSocket;
    type Error = io::Error;
    type ListenerUpgrade = Ready<io::Result<WebSocket>>;
    type Dial = BoxFuture<'static, io::Result<WebSocket>>;

    fn listen_on(&mut self, _: ListenerId, address: Multiaddr) -> Result<(), TransportError<io::Error>> {
        Err(TransportError::MultiaddrNotSupported(address))
    }

    fn remove_listener(&mut self, _: ListenerId) -> bool {
        false
    }

    fn dial(&mut self, address: Multiaddr, options: DialOpts) -> Result<Self::Dial, TransportError<io::Error>> {
        let carrier = Carrier::of(&address);
        let target = match &address.iter().collect::<Vec<_>>()[..] {
            _ if !matches!(carrier, Carrier::Ws | Carrier::Wss) => None,
            [Protocol::Dns(name), Protocol::Tcp(port), ..] => Some((name.to_string(), *port)),
            [_, Protocol::Tcp(port), ..] => crate::address::ip_of(&address).map(|ip| (ip.to_string(), *port)),
            _ => None,
        };
        let Some(target) = target else { return Err(TransportError::MultiaddrNotSupported(address)) };
        let dialling = async move {
            let stream = tokio::net::TcpStream::connect(target).await?;
            stream.set_nodelay(true)?;
            let mut websocket = over(TcpStream(stream));
            if carrier == Carrier::Wss {
                websocket.set_tls_config(TRUST.clone());
            }
            websocket.dial(address, options).map_err(io::Error::other)?.map_err(io::Error::other).await
        };
        Ok(dialling.boxed())
    }

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<TransportEvent<Self::ListenerUpgrade, io::Error>> {
        Poll::Pending
    }
}
