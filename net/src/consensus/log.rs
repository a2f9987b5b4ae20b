//! The Raft log: read from memory, and written in order to a [`Disk`] by one worker.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;
use std::time::Duration;

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogState, OptionalSend, RaftLogReader};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use super::time::{Anchor, LogClock, Uptime};
use super::types::{Entry, LogId, Types, Vote};
use crate::codec::{decode, encode};

/// The commit point only shortens recovery, so it is written this much later, or with a write in the second half of that.
const COMMIT_POINT_DELAY: Duration = Duration::from_millis(20);
/// The log is trimmed once this many bytes were appended, however few entries they are.
const HEAVY_BYTES: usize = 8 << 20;

/// One change to stored state. Entries and values are opaque bytes.
#[derive(Debug)]
pub enum Write {
    Append {
        index: u64,
        entry: Vec<u8>,
    },
    /// Removes the entries from this index on.
    Truncate {
        from: u64,
    },
    /// Removes the entries up to and including this index.
    Purge {
        through: u64,
    },
    Set {
        key: &'static str,
        value: Vec<u8>,
    },
}

/// Where consensus keeps its state.
pub trait Disk: Send + Sync + 'static {
    /// Every entry, in order of index.
    fn entries(&self) -> io::Result<Vec<Vec<u8>>>;

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>>;

    /// Applies all of `writes` or none, and returns once they would survive a power cut.
    fn write(&self, writes: &[Write]) -> io::Result<()>;
}

enum Job {
    Append(Vec<Write>, IOFlushed<Types>),
    Await(Vec<Write>, oneshot::Sender<io::Result<()>>),
    CommitPoint(Option<LogId>),
}

struct Memory {
    entries: VecDeque<Entry>,
    vote: Option<Vote>,
    committed: Option<LogId>,
    purged: Option<LogId>,
    /// Since the last trim.
    appended_bytes: usize,
}

/// openraft's log storage. The log is short, since snapshots trim it, so all of it is in memory.
#[derive(Clone)]
pub struct Log {
    memory: Arc<Mutex<Memory>>,
    jobs: mpsc::UnboundedSender<Job>,
    disk: Arc<dyn Disk>,
    pub(super) clock: LogClock,
    pub(super) heavy: Arc<Notify>,
    pub(super) newest_snapshot: Arc<tokio::sync::Mutex<Option<LogId>>>,
}

fn stored<T: DeserializeOwned>(disk: &dyn Disk, key: &str) -> io::Result<Option<T>> {
    disk.get(key)?.map(|bytes| decode(&bytes)).transpose()
}

impl Log {
    /// The future is the worker. It blocks on the disk, so give it a thread; it ends with the log.
    pub fn open(disk: Arc<dyn Disk>, uptime: Uptime) -> io::Result<(Self, impl Future<Output = ()> + Send + use<>)> {
        let (committed, anchor): (Option<LogId>, Anchor) = stored(&*disk, "committed")?.unwrap_or_default();
        let memory = Memory {
            entries: disk.entries()?.iter().map(|bytes| decode(bytes)).collect::<io::Result<_>>()?,
            vote: stored(&*disk, "vote")?,
            purged: stored(&*disk, "purged")?,
            committed,
            appended_bytes: 0,
        };
        let clock = LogClock::new(uptime, anchor);
        let (jobs, queued) = mpsc::unbounded_channel();
        let worker = work(disk.clone(), clock.clone(), queued);
        Ok((
            Self {
                memory: Arc::new(Mutex::new(memory)),
                jobs,
                disk,
                clock,
                heavy: Arc::default(),
                newest_snapshot: Arc::default(),
            },
            worker,
        ))
    }

    pub(super) fn get<T: DeserializeOwned>(&self, key: &str) -> io::Result<Option<T>> {
        stored(&*self.disk, key)
    }

    /// Log time in milliseconds, as far as this node can vouch for it.
    pub fn now(&self) -> u64 {
        self.clock.now()
    }

    pub(super) fn committed(&self) -> Option<LogId> {
        self.memory.lock().committed
    }

    /// Whether this very entry is in the log, or was before a snapshot took its place.
    pub(super) fn has(&self, id: LogId) -> bool {
        let memory = self.memory.lock();
        memory.purged.is_some_and(|purged| id.index <= purged.index)
            || memory.entries.iter().rev().any(|entry| entry.log_id == id)
    }

    /// Returns once these writes, and all before them, are on disk.
    pub async fn persist(&self, writes: Vec<Write>) -> io::Result<()> {
        let (done, outcome) = oneshot::channel();
        self.submit(Job::Await(writes, done))?;
        outcome.await.map_err(io::Error::other)?
    }

    fn submit(&self, job: Job) -> io::Result<()> {
        self.jobs.send(job).map_err(|_| io::Error::other("the log's writer has stopped"))
    }
}

/// Jobs that arrive together share one write. After a failure nothing more is written, or the
/// stored log would have a hole, and every later job is told its cause.
async fn work(disk: Arc<dyn Disk>, clock: LogClock, mut queued: mpsc::UnboundedReceiver<Job>) {
    let mut commit_point: Option<(Option<LogId>, Instant)> = None;
    let (mut open, mut outcome) = (true, Ok(()));
    while open {
        let mut jobs = Vec::new();
        let receive = queued.recv_many(&mut jobs, usize::MAX);
        let received = match &commit_point {
            Some((_, due)) => timeout_at(*due, receive).await.ok(),
            None => Some(receive.await),
        };
        open = received != Some(0);
        let mut writes = Vec::new();
        let mut urgent = jobs.is_empty();
        for job in &mut jobs {
            match job {
                Job::Append(more, _) | Job::Await(more, _) => {
                    writes.append(more);
                    urgent = true;
                }
                Job::CommitPoint(id) => {
                    commit_point =
                        Some((*id, commit_point.map_or(Instant::now() + COMMIT_POINT_DELAY, |(_, due)| due)));
                }
            }
        }
        if !urgent {
            continue;
        }
        let is_ripe = |(_, due): &mut (_, Instant)| *due <= Instant::now() + COMMIT_POINT_DELAY / 2;
        let is_owed = !open || jobs.iter().any(|job| matches!(job, Job::Await(..)));
        writes.extend(
            commit_point
                .take_if(|point| is_owed || is_ripe(point))
                .map(|(id, _)| Write::Set { key: "committed", value: encode(&(id, clock.anchor())) }),
        );
        if outcome.is_ok() && !writes.is_empty() {
            outcome = disk.write(&writes);
        }
        let copy = || outcome.as_ref().copied().map_err(|error| io::Error::new(error.kind(), error.to_string()));
        for job in jobs {
            match job {
                Job::Append(_, flushed) => flushed.io_completed(copy()),
                Job::Await(_, done) => drop(done.send(copy())),
                Job::CommitPoint(_) => {}
            }
        }
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + OptionalSend,
    {
        let entries = &self.memory.lock().entries;
        let before = |entry: &Entry| !(range.start_bound(), Bound::Unbounded).contains(&entry.log_id.index);
        let within = entries.range(entries.partition_point(before)..);
        Ok(within.take_while(|entry| range.contains(&entry.log_id.index)).cloned().collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.memory.lock().vote)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let memory = self.memory.lock();
        let last_log_id = memory.entries.back().map(|entry| entry.log_id).or(memory.purged);
        Ok(LogState { last_purged_log_id: memory.purged, last_log_id })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.persist(vec![Write::Set { key: "vote", value: encode(vote) }]).await?;
        self.memory.lock().vote = Some(*vote);
        Ok(())
    }

    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.memory.lock().committed = committed;
        self.submit(Job::CommitPoint(committed))
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        Ok(self.memory.lock().committed)
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + OptionalSend,
        I::IntoIter: OptionalSend,
    {
        let mut memory = self.memory.lock();
        let mut writes = Vec::new();
        for entry in entries {
            let encoded = encode(&entry);
            memory.appended_bytes += encoded.len();
            writes.push(Write::Append { index: entry.log_id.index, entry: encoded });
            memory.entries.push_back(entry);
        }
        if memory.appended_bytes > HEAVY_BYTES {
            memory.appended_bytes = 0;
            self.heavy.notify_one();
        }
        self.submit(Job::Append(writes, flushed))
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let from = last.map_or(0, |id| id.index + 1);
        self.memory.lock().entries.retain(|entry| entry.log_id.index < from);
        self.persist(vec![Write::Truncate { from }]).await
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        {
            let mut memory = self.memory.lock();
            memory.entries.retain(|entry| entry.log_id.index > last.index);
            (memory.purged, memory.appended_bytes) = (Some(last), 0);
        }
        self.persist(vec![Write::Purge { through: last.index }, Write::Set { key: "purged", value: encode(&last) }])
            .await
    }
}
