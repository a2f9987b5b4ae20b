//! Keeps documents in step with the other members. Gossip makes it quick; announcing heads and
//! running Automerge's sync protocol wherever they differ makes it certain.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use meshbus_crdt::{Head, Merged, SyncState};
use meshbus_net::codec::encode;
use meshbus_net::{Channel, NodeId, Transport};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::time::Instant;

use super::shelves::{LIVE, Shelves};
use crate::Result;
use crate::error::Context;

/// Under gossipsub's limit of 64 KiB. A larger change is announced, and members fetch it.
const GOSSIP_BYTES: usize = 60 << 10;
/// After a write of its own, a node announces its heads in case the gossip missed someone.
const ANNOUNCE_AFTER: Duration = Duration::from_millis(250);
/// Every member hearing a change and then telling every other would cost the square of the mesh.
const ECHO_AFTER: Duration = Duration::from_secs(20);
/// How long a change may wait for those before it, which are usually close behind.
const GAP_PATIENCE: Duration = Duration::from_millis(50);
const EARLY_CHANGES: usize = 256;
const RETRY_AFTER: Duration = Duration::from_secs(2);
const PULL_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
pub struct Gossip {
    document: String,
    change: ByteBuf,
}

#[derive(Serialize, Deserialize)]
pub enum Frame {
    Heads(Vec<(String, Vec<Head>)>),
    AskHeads,
    /// `fresh` starts a session, in which nothing counts as sent already.
    Sync {
        document: String,
        message: ByteBuf,
        fresh: bool,
    },
}

/// A document, as one member has it.
type Source = (String, NodeId);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Lane {
    Old,
    Current,
    Live,
}

impl Lane {
    fn of(shelves: &Shelves, document: &str) -> Self {
        match document {
            LIVE => Self::Live,
            _ if shelves.is_old(document) => Self::Old,
            _ => Self::Current,
        }
    }
}

pub struct Syncer {
    transport: Arc<dyn Transport>,
    sessions: BTreeMap<Source, SyncState>,
    /// Heads that members have announced and this node lacks.
    wanted: BTreeMap<Source, Vec<Head>>,
    /// One pull in each lane at a time, or a new node would fetch every volume from every member at once.
    pulling: BTreeMap<Lane, (Source, Instant)>,
    /// Old volumes take turns in order of name, so the oldest comes first and none can starve the rest.
    last_old: String,
    early: Vec<(NodeId, Gossip)>,
    gap_due: Option<Instant>,
    announce_due: Option<Instant>,
    retry_due: Option<Instant>,
}

impl Syncer {
    pub fn new(transport: Arc<dyn Transport>) -> Self {
        let (sessions, wanted, pulling, last_old, early) = Default::default();
        Self {
            transport,
            sessions,
            wanted,
            pulling,
            last_old,
            early,
            gap_due: None,
            announce_due: None,
            retry_due: None,
        }
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.pulling
            .values()
            .map(|(_, due)| *due)
            .chain(self.gap_due)
            .chain(self.announce_due)
            .chain(self.retry_due)
            .min()
    }

    /// Spreads a change of this node's, once it is on disk.
    pub fn spread(&mut self, document: String, change: Vec<u8>) {
        let small = change.len() <= GOSSIP_BYTES;
        if small {
            self.transport.publish(encode(&Gossip { document, change: ByteBuf::from(change) }));
        }
        self.announce_within(if small { ANNOUNCE_AFTER } else { Duration::ZERO });
    }

    pub fn announce_soon(&mut self) {
        self.announce_within(ANNOUNCE_AFTER);
    }

    fn announce_within(&mut self, delay: Duration) {
        self.announce_due = self.announce_due.into_iter().chain([Instant::now() + delay]).min();
    }

    pub fn handle_gossip(
        &mut self,
        shelves: &mut Shelves,
        from: NodeId,
        gossip: Gossip,
    ) -> Result<Vec<(String, Merged)>> {
        self.early.truncate(EARLY_CHANGES);
        self.early.insert(0, (from, gossip));
        let mut merged = Vec::new();
        loop {
            let before = merged.len();
            for (from, gossip) in std::mem::take(&mut self.early).into_iter().rev() {
                match shelves.get(&gossip.document)?.merge_change(gossip.change.to_vec()) {
                    Ok(Some(gained)) => merged.push((gossip.document, gained)),
                    Ok(None) => self.early.insert(0, (from, gossip)),
                    Err(error) => tracing::warn!(%from, %error, "dropped a change"),
                }
            }
            if merged.len() == before || self.early.is_empty() {
                break;
            }
        }
        self.gap_due = (!self.early.is_empty()).then(|| self.gap_due.unwrap_or_else(|| Instant::now() + GAP_PATIENCE));
        self.announce_within(ECHO_AFTER);
        Ok(merged)
    }

    pub fn handle_link_change(&mut self, shelves: &mut Shelves, node: NodeId, up: bool) -> Result<()> {
        self.sessions.iter_mut().filter(|((_, with), _)| *with == node).for_each(|(_, session)| session.restart());
        self.wanted.retain(|(_, from), _| *from != node);
        self.pulling.retain(|_, ((_, from), _)| *from != node);
        if up { self.announce(shelves, [node]) } else { Ok(()) }
    }

    pub fn handle_frame(
        &mut self,
        shelves: &mut Shelves,
        from: NodeId,
        frame: Frame,
    ) -> Result<Option<(String, Merged)>> {
        match frame {
            Frame::AskHeads => self.announce(shelves, [from])?,
            Frame::Heads(announced) => {
                for (document, heads) in announced {
                    if shelves.surely_contains(&document, &heads) {
                        self.sessions.entry((document, from)).or_default().agree(&heads);
                    } else {
                        self.wanted.insert((document, from), heads);
                    }
                }
            }
            Frame::Sync { document, message, fresh } => {
                let session = self.sessions.entry((document.clone(), from)).or_default();
                if fresh {
                    session.restart();
                }
                let gained = shelves
                    .turn_to(&document)?
                    .handle_sync(session, &message)
                    .context(format_args!("sync {document}"))?;
                self.speak(shelves, &document, from, false)?;
                if !gained.changes.is_empty() {
                    self.announce_within(ANNOUNCE_AFTER);
                }
                return Ok(Some((document, gained)));
            }
        }
        Ok(None)
    }

    /// Starts the pulls that are needed, and does what is due.
    pub fn advance(&mut self, shelves: &mut Shelves) -> Result<()> {
        let now = Instant::now();
        if self.announce_due.take_if(|due| *due <= now).is_some() {
            self.announce(shelves, self.transport.links().into_keys())?;
        }
        if self.retry_due.take_if(|due| *due <= now).is_some() {
            self.transport.links().into_keys().for_each(|node| self.send(node, &Frame::AskHeads));
        }
        if self.gap_due.take_if(|due| *due <= now).is_some() {
            let senders: std::collections::BTreeSet<NodeId> = self.early.drain(..).map(|(from, _)| from).collect();
            senders.into_iter().for_each(|from| self.send(from, &Frame::AskHeads));
        }
        self.wanted.retain(|(document, _), heads| !shelves.surely_contains(document, heads));
        // A member that has not delivered in time goes to the back: its heads are asked for afresh.
        for (lane, ((_, slow), _)) in self.pulling.extract_if(.., |_, (_, due)| *due <= now).collect::<Vec<_>>() {
            self.wanted.retain(|(document, from), _| *from != slow || Lane::of(shelves, document) != lane);
            self.send(slow, &Frame::AskHeads);
        }
        self.pulling.retain(|_, (source, _)| self.wanted.contains_key(source));
        while let Some(source) = self.next_source(shelves) {
            self.pull(shelves, source)?;
        }
        if !self.pulling.contains_key(&Lane::Old) {
            self.last_old.clear();
        }
        Ok(())
    }

    /// Search lists by arrival, so a member's current volume waits for its older ones.
    fn next_source(&self, shelves: &Shelves) -> Option<Source> {
        let has_older =
            |member: &NodeId| self.wanted.keys().any(|(document, from)| from == member && shelves.is_old(document));
        let can_start = |(document, from): &&Source| match Lane::of(shelves, document) {
            lane if self.pulling.contains_key(&lane) => false,
            lane => lane != Lane::Current || !has_older(from),
        };
        self.wanted.keys().filter(can_start).min_by_key(|(document, _)| *document <= self.last_old).cloned()
    }

    /// A member may only be behind, which shows once the document is loaded.
    fn pull(&mut self, shelves: &mut Shelves, source: Source) -> Result<()> {
        let ((document, from), heads) = (&source, self.wanted.remove(&source).unwrap_or_default());
        if shelves.turn_to(document)?.contains(&heads) {
            self.sessions.entry(source).or_default().agree(&heads);
            return Ok(());
        }
        self.sessions.entry(source.clone()).or_default().restart();
        self.speak(shelves, document, *from, true)?;
        let lane = Lane::of(shelves, document);
        if lane == Lane::Old {
            self.last_old = document.clone();
        }
        self.pulling.insert(lane, (source.clone(), Instant::now() + PULL_PATIENCE));
        self.wanted.insert(source, heads);
        Ok(())
    }

    /// After a failed write, what was received since the last good one must be fetched again.
    pub fn start_over(&mut self) {
        self.sessions.clear();
        self.wanted.clear();
        self.retry_due = Some(Instant::now() + RETRY_AFTER);
    }

    fn speak(&mut self, shelves: &mut Shelves, document: &str, to: NodeId, fresh: bool) -> Result<()> {
        let session = self.sessions.entry((document.into(), to)).or_default();
        if let Some(message) = shelves.get(document)?.poll_sync(session) {
            self.send(to, &Frame::Sync { document: document.into(), message: ByteBuf::from(message), fresh });
        }
        Ok(())
    }

    fn announce(&self, shelves: &mut Shelves, to: impl IntoIterator<Item = NodeId>) -> Result<()> {
        let heads = shelves.names().into_iter().map(|name| Ok((name.clone(), shelves.heads(&name)?)));
        let frame = Frame::Heads(heads.collect::<Result<_>>()?);
        to.into_iter().for_each(|node| self.send(node, &frame));
        Ok(())
    }

    fn send(&self, to: NodeId, frame: &Frame) {
        self.transport.send(to, Channel::Documents, encode(frame));
    }
}
