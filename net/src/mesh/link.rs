//! One connection to a member: two long-lived framed streams, and pings that time it.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::io::BufReader;
use futures::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use libp2p::Stream;
use libp2p::swarm::ConnectionId;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};

use crate::codec::{decode, encode, put_frame, read_frame, read_value, write_value};
use crate::{AddressBook, Channel, Incoming, Link, NodeId};

const PING: u8 = 0x80;
const PONG: u8 = 0x81;
const PING_EVERY: Duration = Duration::from_secs(1);
/// Unanswered pings before a link is closed and dialled afresh.
const PINGS_MISSED: u32 = 6;
const HELLO_PATIENCE: Duration = Duration::from_secs(5);
const HELLO_LIMIT: usize = 1 << 20;
/// A first sync can carry a whole month's volume in one frame.
const FRAME_LIMIT: usize = 1 << 30;
/// Frames that queue up together leave in one write, up to this many bytes.
const WRITE_BATCH: usize = 64 << 10;

type Queue = mpsc::UnboundedSender<(u8, Vec<u8>)>;

/// The first frame in each direction.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub version: String,
    /// New at each start, so links to a node's previous run can be dropped.
    pub run: u64,
    /// The sender's own addresses, and those that it knows for others.
    pub book: AddressBook,
}

pub(super) async fn greet(control: &mut Stream, hello: Hello) -> io::Result<Hello> {
    timeout(HELLO_PATIENCE, async {
        write_value(control, &hello).await?;
        read_value(control, HELLO_LIMIT).await
    })
    .await?
}

struct Health {
    heard: Instant,
    rtt: Option<Duration>,
    pings_unanswered: u32,
}

/// The sending end of a running link.
pub(super) struct LinkHandle {
    pub connection: ConnectionId,
    pub run: u64,
    quic: bool,
    version: String,
    control: Queue,
    bulk: Queue,
    health: Arc<Mutex<Health>>,
}

impl LinkHandle {
    /// The future carries the link's traffic, and ends when the link fails.
    pub fn start(
        (from, connection, quic): (NodeId, ConnectionId, bool),
        hello: &Hello,
        [control_stream, bulk_stream]: [Stream; 2],
        incoming: mpsc::UnboundedSender<Incoming>,
    ) -> (Self, impl Future<Output = io::Error> + use<>) {
        let health = Arc::new(Mutex::new(Health { heard: Instant::now(), rtt: None, pings_unanswered: 0 }));
        let ((control, control_queued), (bulk, bulk_queued)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let reader = Reader { from, incoming, health: health.clone(), control: control.clone(), epoch: Instant::now() };
        let traffic = async move {
            // Separate tasks, so that a frame on one stream polls nothing else.
            let mut tasks = tokio::task::JoinSet::new();
            for (stream, queued) in [(control_stream, control_queued), (bulk_stream, bulk_queued)] {
                let (read_half, write_half) = stream.split();
                tasks.spawn(reader.clone().read(read_half));
                tasks.spawn(write(write_half, queued));
            }
            tasks.spawn(reader.ping());
            match tasks.join_next().await {
                Some(Ok(Err(error))) => error,
                _ => io::ErrorKind::ConnectionAborted.into(),
            }
        };
        (Self { connection, run: hello.run, quic, version: hello.version.clone(), control, bulk, health }, traffic)
    }
}

#[derive(Clone)]
struct Reader {
    from: NodeId,
    incoming: mpsc::UnboundedSender<Incoming>,
    health: Arc<Mutex<Health>>,
    control: Queue,
    epoch: Instant,
}

impl Reader {
    async fn read(self, stream: futures::io::ReadHalf<Stream>) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        loop {
            let (tag, bytes) = read_frame(&mut stream, FRAME_LIMIT).await?;
            let mut health = self.health.lock();
            (health.heard, health.pings_unanswered) = (Instant::now(), 0);
            if let Some(channel) = Channel::from_tag(tag) {
                self.incoming.send(Incoming::Frame { from: self.from, channel, bytes }).ok();
            } else if tag == PING {
                self.control.send((PONG, bytes)).ok();
            } else if tag == PONG {
                let sample = self.epoch.elapsed().saturating_sub(decode(&bytes)?);
                health.rtt = Some(health.rtt.map_or(sample, |rtt| (rtt * 3 + sample) / 4));
            }
        }
    }

    /// Counts pings, not seconds, so that a pause of this process does not condemn the link.
    async fn ping(self) -> io::Result<()> {
        let mut timer = interval(PING_EVERY);
        timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            timer.tick().await;
            let mut health = self.health.lock();
            health.pings_unanswered += 1;
            if health.pings_unanswered > PINGS_MISSED {
                return Err(io::ErrorKind::TimedOut.into());
            }
            self.control.send((PING, encode(&self.epoch.elapsed()))).ok();
        }
    }
}

async fn write(
    mut stream: impl AsyncWrite + Unpin,
    mut queued: mpsc::UnboundedReceiver<(u8, Vec<u8>)>,
) -> io::Result<()> {
    while let Some((tag, payload)) = queued.recv().await {
        let mut buffer = Vec::new();
        put_frame(&mut buffer, tag, &payload);
        drop(payload);
        while buffer.len() < WRITE_BATCH
            && let Ok((tag, payload)) = queued.try_recv()
        {
            put_frame(&mut buffer, tag, &payload);
        }
        stream.write_all(&buffer).await?;
        stream.flush().await?;
    }
    Ok(())
}

/// Each member's links, the one in use first.
#[derive(Clone, Default)]
pub(super) struct LinkTable(Arc<Mutex<BTreeMap<NodeId, Vec<LinkHandle>>>>);

impl LinkTable {
    /// Adds a link, and returns the connection and run of each that is now spare. TCP beats QUIC,
    /// and otherwise the newer wins, since an older one may be dead without having said so.
    pub fn insert(&self, node: NodeId, link: LinkHandle) -> Vec<(ConnectionId, u64)> {
        let mut table = self.0.lock();
        let (links, run) = (table.entry(node).or_default(), link.run);
        links.insert(0, link);
        links.sort_by_key(|link| (link.run != run, link.quic));
        links[1..].iter().map(|link| (link.connection, link.run)).collect()
    }

    /// Whether that connection carried a link.
    pub fn remove(&self, node: NodeId, connection: ConnectionId) -> bool {
        let mut table = self.0.lock();
        let Some(links) = table.get_mut(&node) else { return false };
        let removed = links.extract_if(.., |link| link.connection == connection).count() > 0;
        if links.is_empty() {
            table.remove(&node);
        }
        removed
    }

    pub fn contains(&self, node: NodeId) -> bool {
        self.0.lock().contains_key(&node)
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn send(&self, to: NodeId, channel: Channel, bytes: Vec<u8>) -> bool {
        self.0.lock().get(&to).and_then(|links| links.first()).is_some_and(|link| {
            let queue = if channel == Channel::Consensus { &link.control } else { &link.bulk };
            queue.send((channel as u8, bytes)).is_ok()
        })
    }

    pub fn describe(&self) -> BTreeMap<NodeId, Link> {
        let describe = |link: &LinkHandle| {
            let health = link.health.lock();
            let transport = if link.quic { "quic" } else { "tcp" };
            Link { transport, rtt: health.rtt, silent: health.heard.elapsed(), version: link.version.clone() }
        };
        self.0.lock().iter().filter_map(|(node, links)| Some((*node, describe(links.first()?)))).collect()
    }
}
