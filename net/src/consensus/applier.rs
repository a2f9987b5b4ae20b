//! Feeds committed commands to the application's state machine, and snapshots it.

use std::io;
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::StoredMembershipOf;
use openraft::{EntryPayload, LogIdOptionExt, OptionalSend, RaftLogReader, RaftSnapshotBuilder};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::log::{Log, Write};
use super::types::{LogId, Snapshot, SnapshotMeta, Types};
use crate::codec::{decode, encode};

const SNAPSHOT: &str = "snapshot";

/// The state that consensus replicates. It lives in memory: at a start it is restored from the
/// last snapshot and given the later commands again.
pub trait Machine: Send + Sync + 'static {
    /// Must be deterministic. `at` is log time in milliseconds.
    fn apply(&self, index: u64, at: u64, command: &[u8]) -> io::Result<()>;

    /// Captures the state at the time of the call. The log up to here may be dropped once the
    /// future resolves, so it should wait until the commands' side effects are on disk.
    fn snapshot(&self) -> BoxFuture<'static, io::Result<Vec<u8>>>;

    fn restore(&self, snapshot: &[u8]) -> io::Result<()>;
}

#[derive(Serialize, Deserialize)]
struct Image {
    /// The last stamp that it covers.
    at: u64,
    state: ByteBuf,
}

/// openraft's state machine.
pub struct Applier {
    machine: Arc<dyn Machine>,
    log: Log,
    applied: Option<LogId>,
    membership: StoredMembershipOf<Types>,
    last_stamp: u64,
}

impl Applier {
    pub fn new(machine: Arc<dyn Machine>, log: Log) -> Self {
        Self { machine, log, applied: None, membership: Default::default(), last_stamp: 0 }
    }

    fn restore(&mut self, meta: &SnapshotMeta, image: &Image) -> io::Result<()> {
        self.log.clock.applied(meta.last_log_id.map_or(0, |id| id.index), image.at);
        (self.applied, self.membership, self.last_stamp) = (meta.last_log_id, meta.last_membership.clone(), image.at);
        self.machine.restore(&image.state)
    }
}

/// Brings `machine` to the last state known to be committed, without starting consensus.
pub async fn recall(mut log: Log, machine: Arc<dyn Machine>) -> io::Result<()> {
    let mut applier = Applier::new(machine, log.clone());
    if let Some(Snapshot { meta, snapshot }) = applier.get_current_snapshot().await? {
        applier.restore(&meta, &decode(&snapshot)?)?;
    }
    let (first, end) = (applier.applied.next_index(), log.committed().next_index());
    let entries = log.try_get_log_entries(first..end).await?;
    applier.apply(futures::stream::iter(entries.into_iter().map(|entry| Ok((entry, None))))).await
}

/// A snapshot that was being built while a newer one was installed must not replace it.
async fn save(log: &Log, meta: &SnapshotMeta, image: &[u8]) -> io::Result<()> {
    let mut newest = log.newest_snapshot.lock().await;
    if *newest <= meta.last_log_id {
        log.persist(vec![Write::Set { key: SNAPSHOT, value: encode(&(meta, serde_bytes::Bytes::new(image))) }]).await?;
        *newest = meta.last_log_id;
    }
    Ok(())
}

impl RaftStateMachine<Types> for Applier {
    type SnapshotData = Vec<u8>;
    type SnapshotBuilder = Capture;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembershipOf<Types>)> {
        Ok((self.applied, self.membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + OptionalSend,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Membership(membership) => {
                    self.membership = StoredMembershipOf::<Types>::new(Some(entry.log_id), membership);
                }
                EntryPayload::Normal(stamped) => {
                    self.last_stamp = self.last_stamp.max(stamped.at);
                    self.log.clock.applied(entry.log_id.index, self.last_stamp);
                    self.machine.apply(entry.log_id.index, self.last_stamp, &stamped.command)?;
                }
            }
            self.applied = Some(entry.log_id);
            if let Some(responder) = responder {
                responder.send(());
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Capture {
        let meta = SnapshotMeta { last_log_id: self.applied, last_membership: self.membership.clone() };
        let state = parking_lot::Mutex::new(Some(self.machine.snapshot()));
        Capture { meta, at: self.last_stamp, state, log: self.log.clone() }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, snapshot: Vec<u8>) -> io::Result<()> {
        let image: Image = decode(&snapshot)?;
        save(&self.log, meta, &snapshot).await?;
        self.restore(meta, &image)
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let stored: Option<(SnapshotMeta, ByteBuf)> = self.log.get(SNAPSHOT)?;
        Ok(stored.map(|(meta, image)| Snapshot { meta, snapshot: image.into_vec() }))
    }
}

/// The state at one log position, on its way to disk.
pub struct Capture {
    meta: SnapshotMeta,
    at: u64,
    state: parking_lot::Mutex<Option<BoxFuture<'static, io::Result<Vec<u8>>>>>,
    log: Log,
}

impl RaftSnapshotBuilder<Types> for Capture {
    type SnapshotData = Vec<u8>;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let state = self.state.get_mut().take().ok_or_else(|| io::Error::other("the snapshot was already built"))?;
        let snapshot = encode(&Image { at: self.at, state: ByteBuf::from(state.await?) });
        save(&self.log, &self.meta, &snapshot).await?;
        Ok(Snapshot { meta: self.meta.clone(), snapshot })
    }
}
