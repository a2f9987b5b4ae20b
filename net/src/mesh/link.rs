//! One connection to a member or a relay: two long-lived framed streams, and pings that time it.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures::io::BufReader;
use futures::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use libp2p::swarm::ConnectionId;
use libp2p::{Multiaddr, Stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};

use crate::codec::{decode, encode, put_frame, read_frame, read_value, write_value};
use crate::{BusId, Carrier, Channel, Incoming, Link, NodeId, Route};

const PING: u8 = 0x80;
const PONG: u8 = 0x81;
const NEWS: u8 = 0x82;
const PING_EVERY: Duration = Duration::from_secs(1);
/// Unanswered pings before a link is closed and dialled afresh.
const PINGS_MISSED: u32 = 5;
/// The same, once this machine has lost an address.
const PINGS_MISSED_IN_DOUBT: u32 = 2;
const HELLO_PATIENCE: Duration = Duration::from_secs(5);
const HELLO_LIMIT: usize = 4 << 10;
/// A first sync can carry a whole month's volume in one frame.
const MEMBER_FRAME_LIMIT: usize = 1 << 30;
/// A relay and a node tell each other only news.
const RELAY_FRAME_LIMIT: usize = 1 << 20;
/// Frames that queue up together leave in one write, up to this many bytes.
const WRITE_BATCH: usize = 64 << 10;

type Queue = mpsc::UnboundedSender<(u8, Vec<u8>)>;

/// The first frame in each direction.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub version: String,
    /// New at each start, so links to a node's previous run can be dropped.
    pub run: u64,
    /// None from a relay.
    pub bus: Option<BusId>,
    /// The receiver's address, as the sender sees it.
    pub observed: Multiaddr,
    /// What the sender dialled over. The receiver cannot tell, behind a proxy or on a shared port.
    pub carrier: Carrier,
}

pub(super) async fn greet(control: &mut Stream, hello: Hello) -> io::Result<Hello> {
    timeout(HELLO_PATIENCE, async {
        write_value(control, &hello).await?;
        read_value(control, HELLO_LIMIT).await
    })
    .await?
}

struct Health {
    /// What pings count their time from.
    epoch: Instant,
    heard: Instant,
    rtt: Option<Duration>,
    pings_unanswered: u32,
    doubted: bool,
    progress: Option<[u64; 2]>,
}

/// What all of a node's links share.
#[derive(Clone)]
pub(super) struct Sinks {
    /// None on a link between a node and a relay.
    pub frames: Option<mpsc::UnboundedSender<Incoming>>,
    pub news: mpsc::Sender<(ConnectionId, Vec<u8>)>,
    pub progress: Arc<AtomicU64>,
}

/// The sending end of a running link.
pub(super) struct LinkHandle {
    run: u64,
    route: Route,
    version: String,
    bulk: Queue,
    shared: Reader,
}

impl LinkHandle {
    /// The future carries the link's traffic, and ends when the link fails.
    pub fn start(
        (from, connection, route): (NodeId, ConnectionId, Route),
        hello: &Hello,
        [control_stream, bulk_stream]: [Stream; 2],
        sinks: Sinks,
    ) -> (Self, impl Future<Output = io::Error> + use<>) {
        let now = Instant::now();
        let health = Health { epoch: now, heard: now, rtt: None, pings_unanswered: 0, doubted: false, progress: None };
        let ((control, control_queued), (bulk, bulk_queued)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let reader = Reader { from, connection, sinks, health: Arc::new(Mutex::new(health)), control };
        let shared = reader.clone();
        let traffic = async move {
            // Separate tasks, so that a frame on one stream polls nothing else.
            let mut tasks = tokio::task::JoinSet::new();
            for (stream, queued) in [(control_stream, control_queued), (bulk_stream, bulk_queued)] {
                let (read_half, write_half) = stream.split();
                tasks.spawn(reader.clone().read(read_half));
                tasks.spawn(write(write_half, queued));
            }
            tasks.spawn(reader.keep_pinging());
            match tasks.join_next().await {
                Some(Ok(Err(error))) => error,
                _ => io::ErrorKind::ConnectionAborted.into(),
            }
        };
        (Self { run: hello.run, route, version: hello.version.clone(), bulk, shared }, traffic)
    }

    fn is_sound(&self) -> bool {
        let health = self.shared.health.lock();
        !health.doubted && health.pings_unanswered <= PINGS_MISSED_IN_DOUBT
    }
}

#[derive(Clone)]
struct Reader {
    from: NodeId,
    connection: ConnectionId,
    sinks: Sinks,
    health: Arc<Mutex<Health>>,
    control: Queue,
}

impl Reader {
    async fn read(self, stream: futures::io::ReadHalf<Stream>) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        let limit = if self.sinks.frames.is_some() { MEMBER_FRAME_LIMIT } else { RELAY_FRAME_LIMIT };
        loop {
            let (tag, bytes) = read_frame(&mut stream, limit).await?;
            if tag == NEWS {
                self.sinks.news.send((self.connection, bytes)).await.ok();
            } else {
                self.handle(tag, bytes)?;
            }
        }
    }

    fn handle(&self, tag: u8, bytes: Vec<u8>) -> io::Result<()> {
        let mut health = self.health.lock();
        (health.heard, health.pings_unanswered, health.doubted) = (Instant::now(), 0, false);
        if let Some((channel, frames)) = Channel::from_tag(tag).zip(self.sinks.frames.as_ref()) {
            frames.send(Incoming::Frame { from: self.from, channel, bytes }).ok();
        } else if tag == PING {
            let (sent, progress): (Duration, u64) = decode(&bytes)?;
            health.progress = Some([progress, self.sinks.progress.load(Relaxed)]);
            self.control.send((PONG, encode(&sent))).ok();
        } else if tag == PONG {
            let sample = health.epoch.elapsed().saturating_sub(decode(&bytes)?);
            health.rtt = Some(health.rtt.map_or(sample, |rtt| (rtt * 3 + sample) / 4));
        }
        Ok(())
    }

    fn ping(&self, health: &Health) {
        let progress = self.sinks.frames.as_ref().map_or(0, |_| self.sinks.progress.load(Relaxed));
        self.control.send((PING, encode(&(health.epoch.elapsed(), progress)))).ok();
    }

    /// Counts pings, not seconds, so that a pause of this process does not condemn the link.
    async fn keep_pinging(self) -> io::Result<()> {
        let mut timer = interval(PING_EVERY);
        timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            timer.tick().await;
            let mut health = self.health.lock();
            health.pings_unanswered += 1;
            if health.pings_unanswered > if health.doubted { PINGS_MISSED_IN_DOUBT } else { PINGS_MISSED } {
                return Err(io::ErrorKind::TimedOut.into());
            }
            self.ping(&health);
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

/// Each peer's links, the one in use first.
#[derive(Clone, Default)]
pub(super) struct LinkTable(Arc<Mutex<BTreeMap<NodeId, Vec<LinkHandle>>>>);

impl LinkTable {
    /// Adds a link, and returns the connection and run of each that is now spare. One that answers
    /// beats one that does not, then direct beats relayed, then the better carrier wins. Otherwise
    /// the newer does, since an older one may be dead without having said so.
    pub fn insert(&self, node: NodeId, link: LinkHandle) -> Vec<(ConnectionId, u64)> {
        let mut table = self.0.lock();
        let (links, run) = (table.entry(node).or_default(), link.run);
        links.insert(0, link);
        links.sort_by_cached_key(|link| {
            // The two ends of a circuit may reach its relay over different carriers, and must agree.
            let carrier = Some(link.route.carrier).filter(|_| link.route.via.is_none());
            (link.run != run, !link.is_sound(), carrier.is_none(), carrier)
        });
        links[1..].iter().map(|link| (link.shared.connection, link.run)).collect()
    }

    /// Whether that connection carried a link.
    pub fn remove(&self, node: NodeId, connection: ConnectionId) -> bool {
        let mut table = self.0.lock();
        let Some(links) = table.get_mut(&node) else { return false };
        let removed = links.extract_if(.., |link| link.shared.connection == connection).count() > 0;
        if links.is_empty() {
            table.remove(&node);
        }
        removed
    }

    pub fn contains(&self, node: NodeId) -> bool {
        self.0.lock().contains_key(&node)
    }

    pub fn nodes(&self) -> Vec<NodeId> {
        self.0.lock().keys().copied().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    fn with<T>(&self, node: NodeId, read: impl FnOnce(&LinkHandle) -> T) -> Option<T> {
        self.0.lock().get(&node).and_then(|links| links.first()).map(read)
    }

    /// The route of a link that is answering.
    pub fn sound_route(&self, node: NodeId) -> Option<Route> {
        self.with(node, |link| link.is_sound().then(|| link.route.clone())).flatten()
    }

    /// Has every link prove at once that it still works.
    pub fn doubt(&self) {
        for link in self.0.lock().values().flatten() {
            let mut health = link.shared.health.lock();
            health.doubted = true;
            link.shared.ping(&health);
        }
    }

    pub fn send(&self, to: NodeId, channel: Channel, bytes: Vec<u8>) -> bool {
        let send = |link: &LinkHandle| {
            let queue = if channel == Channel::Consensus { &link.shared.control } else { &link.bulk };
            queue.send((channel as u8, bytes)).is_ok()
        };
        self.with(to, send).unwrap_or(false)
    }

    pub fn tell(&self, to: NodeId, news: &super::news::News) {
        self.with(to, |link| link.shared.control.send((NEWS, encode(news))).ok());
    }

    pub fn describe(&self) -> BTreeMap<NodeId, Link> {
        let describe = |link: &LinkHandle| {
            let Health { rtt, heard, progress, .. } = *link.shared.health.lock();
            Link { route: link.route.clone(), rtt, silent: heard.elapsed(), version: link.version.clone(), progress }
        };
        self.0.lock().iter().filter_map(|(node, links)| Some((*node, describe(links.first()?)))).collect()
    }
}
