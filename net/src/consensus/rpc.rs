//! openraft's calls as frames on the one long-lived link to each member.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, StreamAppendError, StreamAppendResult, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{EmptyNode, OptionalSend, RaftNetworkFactory, RaftNetworkV2};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::Generation;
use super::policy::Report;
use super::types::{LogId, Snapshot, SnapshotMeta, Types, Vote};
use crate::codec::encode;
use crate::{Channel, NodeId, Transport};

/// Appends in flight to one member. Waiting for each reply would cost a second round trip a write.
const PIPELINE: usize = 64;
/// A dead link fails its calls sooner; this is for a member that is linked but not listening.
const REPLY_PATIENCE: Duration = Duration::from_secs(5);
const SNAPSHOT_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    Call(u64, Call),
    Reply(u64, Reply),
    /// A command for the leader. It gets no reply: the sender repeats it until it sees it applied.
    Propose(ByteBuf),
    Report(Report),
    /// Sent first on each link, so that a node can tell whether it has forgotten part of its log.
    Committed(Option<LogId>),
    /// From a leader, to a member that no longer has entries which it acknowledged.
    RolledBack,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Call {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    Transfer(TransferLeaderRequest<Types>),
    Snapshot(Vote, SnapshotMeta, ByteBuf),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Append(StreamAppendResult<Types>),
    Vote(VoteResponse<Types>),
    Transfer(TransferLeaderResponse<Types>),
    Snapshot(SnapshotResponse<Types>),
}

struct Calls {
    last: u64,
    waiting: BTreeMap<(NodeId, u64), oneshot::Sender<Reply>>,
    /// Members whose commit point is known to agree with this log. No entries go to any other.
    cleared: BTreeSet<NodeId>,
    /// The term, and the highest index that each member has acknowledged in it.
    acknowledged: BTreeMap<NodeId, (u64, u64)>,
}

/// Sends messages and matches replies to calls.
#[derive(Clone)]
pub(super) struct Wire {
    pub transport: Arc<dyn Transport>,
    pub generation: Generation,
    calls: Arc<Mutex<Calls>>,
}

impl Wire {
    /// `first_call` must differ from run to run, so that a reply meant for an earlier run matches nothing.
    pub fn new(transport: Arc<dyn Transport>, generation: Generation, first_call: u64) -> Self {
        let (waiting, cleared, acknowledged) = Default::default();
        Self {
            transport,
            generation,
            calls: Arc::new(Mutex::new(Calls { last: first_call, waiting, cleared, acknowledged })),
        }
    }

    pub fn send(&self, to: NodeId, message: &Message) -> bool {
        let large = matches!(message, Message::Call(_, Call::Snapshot(..)));
        self.transport.send(
            to,
            if large { Channel::Snapshot } else { Channel::Consensus },
            encode(&(self.generation, message)),
        )
    }

    pub fn is_cleared(&self, node: NodeId) -> bool {
        self.calls.lock().cleared.contains(&node)
    }

    pub fn set_cleared(&self, node: NodeId, cleared: bool) {
        let mut calls = self.calls.lock();
        calls.cleared.retain(|other| *other != node);
        calls.cleared.extend(cleared.then_some(node));
    }

    pub fn handle_reply(&self, from: NodeId, call: u64, reply: Reply) {
        if let Some(caller) = self.calls.lock().waiting.remove(&(from, call)) {
            caller.send(reply).ok();
        }
    }

    /// Fails the calls to a member whose link has changed.
    pub fn abandon(&self, node: NodeId) {
        self.calls.lock().waiting.retain(|(to, _), _| *to != node);
    }

    /// Sends at once, so that calls leave in the order in which they are made.
    fn call(&self, to: NodeId, call: Call) -> impl Future<Output = Result<Reply, Unreachable<Types>>> + use<> {
        let patience = if matches!(call, Call::Snapshot(..)) { SNAPSHOT_PATIENCE } else { REPLY_PATIENCE };
        let (caller, reply) = oneshot::channel();
        let mut calls = self.calls.lock();
        calls.last = calls.last.wrapping_add(1);
        let number = calls.last;
        calls.waiting.retain(|_, caller| !caller.is_closed());
        let carries_log = matches!(call, Call::Append(_) | Call::Snapshot(..));
        if (!carries_log || calls.cleared.contains(&to)) && self.send(to, &Message::Call(number, call)) {
            calls.waiting.insert((to, number), caller);
        }
        async move { timeout(patience, reply).await.ok().and_then(Result::ok).ok_or_else(no_reply) }
    }
}

fn no_reply() -> Unreachable<Types> {
    Unreachable::new(&io::Error::other("no reply"))
}

impl RaftNetworkFactory<Types> for Wire {
    type Network = Peer;

    async fn new_client(&mut self, node: NodeId, _: &EmptyNode) -> Peer {
        Peer { wire: self.clone(), node }
    }
}

pub(super) struct Peer {
    wire: Wire,
    node: NodeId,
}

impl Peer {
    fn append(
        &self,
        request: AppendEntriesRequest<Types>,
    ) -> impl Future<Output = Result<AppendResult<Types>, RPCError<Types>>> + use<> {
        let (wire, node, term) = (self.wire.clone(), self.node, request.vote.leader_id.term);
        let acknowledged = wire.calls.lock().acknowledged.get(&node).copied();
        self.wire.call(node, Call::Append(request)).map(move |reply| match reply? {
            // openraft must never see a log go backwards. The member comes back under a new id instead.
            Reply::Append(Err(StreamAppendError::Conflict(at)))
                if acknowledged.is_some_and(|(of, index)| of == term && at.index <= index) =>
            {
                wire.send(node, &Message::RolledBack);
                Err(no_reply().into())
            }
            Reply::Append(result) => {
                if let Ok(Some(matched)) = &result {
                    let mut calls = wire.calls.lock();
                    let highest = calls.acknowledged.entry(node).or_default();
                    *highest = (term, matched.index).max(*highest);
                }
                Ok(result.map_err(Into::into))
            }
            _ => Err(no_reply().into()),
        })
    }

    async fn ballot(&self, call: Call) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let Reply::Vote(response) = self.wire.call(self.node, call).await? else { return Err(no_reply().into()) };
        Ok(response)
    }
}

impl RaftNetworkV2<Types> for Peer {
    type SnapshotData = Vec<u8>;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        self.append(request).await
    }

    fn stream_append<'s, S>(
        &'s mut self,
        input: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Result<BoxStream<'s, Result<AppendResult<Types>, RPCError<Types>>>, RPCError<Types>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + OptionalSend + Unpin + 'static,
    {
        let replies = input.map(move |request| self.append(request)).buffered(PIPELINE);
        Box::pin(std::future::ready(Ok(replies.boxed())))
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ballot(Call::Vote(request)).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ballot(Call::PreVote(request)).await
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        _cancel: impl Future<Output = ReplicationClosed> + OptionalSend + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let call = Call::Snapshot(vote, snapshot.meta, ByteBuf::from(snapshot.snapshot));
        let Reply::Snapshot(response) = self.wire.call(self.node, call).await? else { return Err(no_reply().into()) };
        Ok(response)
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let Reply::Transfer(response) = self.wire.call(self.node, Call::Transfer(request)).await? else {
            return Err(no_reply().into());
        };
        Ok(response)
    }
}

/// Answers a member's call; none if this node's Raft has stopped.
pub(super) async fn answer(raft: &super::types::Raft, call: Call) -> Option<Reply> {
    Some(match call {
        Call::Append(request) => Reply::Append(raft.append_entries(request).await.ok()?.map_err(Into::into)),
        Call::Vote(request) => Reply::Vote(raft.vote(request).await.ok()?),
        Call::PreVote(request) => Reply::Vote(raft.pre_vote(request).await.ok()?),
        Call::Transfer(request) => Reply::Transfer(raft.handle_transfer_leader(request).await.ok()?),
        Call::Snapshot(vote, meta, image) => {
            Reply::Snapshot(raft.install_full_snapshot(vote, Snapshot { meta, snapshot: image.into_vec() }).await.ok()?)
        }
    })
}
