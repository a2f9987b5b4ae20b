//! Copies blobs between members. A node asks who has one, then fetches it piece by piece.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use meshbus_crdt::Carried;
use meshbus_net::codec::{decode, encode};
use meshbus_net::{Channel, NodeId, Transport};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tracing::warn;

use crate::api::Share;
use crate::project::carry::CARRIED_BYTES;
use crate::store::{StoreDir, blobs, remove_older};

/// Small enough that document sync, on the same stream, gets its turn.
const PIECE: u64 = 512 << 10;
/// With no progress for this long, members are asked again.
const STALLED: Duration = Duration::from_secs(2);
/// Twice the life of an offer.
const WANTED_FOR: Duration = Duration::from_secs(3600);
const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 3600);
const SWEEP_EVERY: Duration = Duration::from_secs(24 * 3600);

#[derive(Serialize, Deserialize)]
enum Frame {
    Who(String),
    Have(String),
    Get { hash: String, offset: u64 },
    Piece { hash: String, offset: u64, bytes: ByteBuf },
}

struct Download {
    size: u64,
    bytes: Vec<u8>,
    source: Option<NodeId>,
    stirred: Instant,
    since: Instant,
}

/// What is happening to one blob.
#[derive(Clone, Copy, Default, PartialEq)]
struct Progress {
    /// Pieces moved in either direction.
    pieces: u64,
    elsewhere: bool,
}

pub struct Blobs {
    store: StoreDir,
    transport: Arc<dyn Transport>,
    downloads: Mutex<BTreeMap<String, Download>>,
    progress: watch::Sender<BTreeMap<String, Progress>>,
    /// How far the latest piece that was asked of this node reached, and when.
    upload: Mutex<Option<(Share, Instant)>>,
    work: Notify,
}

impl Blobs {
    pub fn new(store: StoreDir, transport: Arc<dyn Transport>) -> Self {
        Self {
            store,
            transport,
            downloads: Mutex::default(),
            progress: watch::Sender::default(),
            upload: Mutex::default(),
            work: Notify::new(),
        }
    }

    pub fn has(&self, hash: &str) -> bool {
        blobs::path(&self.store, hash).is_ok_and(|path| path.exists())
    }

    pub fn in_transit(&self) -> Share {
        let downloads = self.downloads.lock();
        let fetched =
            downloads.values().filter(|download| download.source.is_some()).max_by_key(|download| download.size);
        let given = self.upload.lock().filter(|(_, at)| at.elapsed() < STALLED).map(|(share, _)| share);
        fetched
            .map(|download| Share { done: download.bytes.len() as u64, total: download.size })
            .or(given)
            .unwrap_or_default()
    }

    /// Starts fetching in the background, unless the blob is here or on its way.
    pub fn want(&self, Carried { blob, bytes: size, .. }: &Carried) {
        let mut downloads = self.downloads.lock();
        if !downloads.contains_key(blob) && *size <= CARRIED_BYTES * 2 && !self.has(blob) {
            let now = Instant::now();
            downloads.insert(
                blob.clone(),
                Download { size: *size, bytes: Vec::new(), source: None, stirred: now, since: now },
            );
            self.broadcast(&Frame::Who(blob.clone()));
            self.work.notify_one();
        }
    }

    /// Waits until the blob is here, for as long as it keeps arriving.
    pub async fn fetch(&self, carried: &Carried) -> bool {
        self.want(carried);
        self.wait(&carried.blob, STALLED * 2, |_| self.has(&carried.blob)).await
    }

    /// Waits until another node has the blob, for as long as one keeps fetching it.
    pub async fn copied(&self, hash: &str) -> bool {
        !self.transport.links().is_empty() && self.wait(hash, STALLED, |progress| progress.elsewhere).await
    }

    async fn wait(&self, hash: &str, patience: Duration, done: impl Fn(Progress) -> bool) -> bool {
        let mut watched = self.progress.subscribe();
        let of = |all: &BTreeMap<String, Progress>| all.get(hash).copied().unwrap_or_default();
        loop {
            let seen = of(&watched.borrow_and_update());
            if done(seen) {
                return true;
            }
            if timeout(patience, async { watched.wait_for(|all| of(all) != seen).await.is_ok() }).await != Ok(true) {
                return false;
            }
        }
    }

    fn note(&self, hash: &str, elsewhere: bool) {
        self.progress.send_modify(|all| {
            let progress = all.entry(hash.into()).or_default();
            *progress = Progress { pieces: progress.pieces + 1, elsewhere: progress.elsewhere || elsewhere };
        });
    }

    pub fn handle_frame(&self, from: NodeId, bytes: &[u8]) -> io::Result<()> {
        match decode(bytes)? {
            Frame::Who(hash) if self.has(&hash) => self.send(from, &Frame::Have(hash)),
            Frame::Who(_) => {}
            Frame::Have(hash) => {
                self.note(&hash, true);
                if let Some(download) =
                    self.downloads.lock().get_mut(&hash).filter(|download| download.source.is_none())
                {
                    (download.source, download.stirred) = (Some(from), Instant::now());
                    self.send(from, &Frame::Get { hash, offset: download.bytes.len() as u64 });
                }
            }
            Frame::Get { hash, offset } => {
                let file = File::open(blobs::path(&self.store, &hash).map_err(io::Error::other)?)?;
                let mut piece = vec![0; file.metadata()?.len().saturating_sub(offset).min(PIECE) as usize];
                file.read_exact_at(&mut piece, offset)?;
                *self.upload.lock() =
                    Some((Share { done: offset + piece.len() as u64, total: file.metadata()?.len() }, Instant::now()));
                self.note(&hash, false);
                self.send(from, &Frame::Piece { hash, offset, bytes: ByteBuf::from(piece) });
            }
            Frame::Piece { hash, offset, bytes } => {
                let mut downloads = self.downloads.lock();
                let expected = |download: &&mut Download| download.bytes.len() as u64 == offset && !bytes.is_empty();
                let Some(download) = downloads.get_mut(&hash).filter(expected) else { return Ok(()) };
                download.bytes.extend_from_slice(&bytes);
                download.stirred = Instant::now();
                self.note(&hash, false);
                match download.bytes.len() as u64 {
                    offset if offset < download.size => self.send(from, &Frame::Get { hash, offset }),
                    _ => self.work.notify_one(),
                }
            }
        }
        Ok(())
    }

    /// Stores finished downloads, revives stalled ones, and removes old blobs.
    pub async fn run(&self) {
        loop {
            let finished = self
                .downloads
                .lock()
                .iter_mut()
                .find(|(_, download)| download.bytes.len() as u64 >= download.size.max(1))
                .map(|(hash, download)| (hash.clone(), std::mem::take(&mut download.bytes)));
            if let Some((hash, bytes)) = finished {
                self.keep(hash, bytes).await;
                continue;
            }
            self.downloads.lock().retain(|hash, download| {
                if download.stirred.elapsed() >= STALLED {
                    (download.source, download.stirred) = (None, Instant::now());
                    self.broadcast(&Frame::Who(hash.clone()));
                }
                download.since.elapsed() < WANTED_FOR
            });
            let idle = self.downloads.lock().is_empty();
            if idle {
                remove_older(&self.store.blobs(), KEPT_FOR);
            }
            tokio::select! {
                biased;
                () = self.work.notified() => {}
                () = sleep(if idle { SWEEP_EVERY } else { STALLED / 2 }) => {}
            }
        }
    }

    async fn keep(&self, hash: String, bytes: Vec<u8>) {
        let (store, expected) = (self.store.clone(), hash.clone());
        let stored =
            tokio::task::spawn_blocking(move || (blobs::hash(&bytes) == expected).then(|| blobs::put(&store, &bytes)))
                .await;
        if let Ok(Some(Ok(_))) = stored {
            self.downloads.lock().remove(&hash);
            self.note(&hash, true);
            self.broadcast(&Frame::Have(hash));
        } else {
            warn!(hash, ?stored, "a blob was damaged or could not be stored, and will be fetched again");
        }
    }

    fn broadcast(&self, frame: &Frame) {
        self.transport.links().into_keys().for_each(|node| self.send(node, frame));
    }

    fn send(&self, to: NodeId, frame: &Frame) {
        self.transport.send(to, Channel::Blobs, encode(frame));
    }
}
