//! openraft's calls as frames on the one long-lived link to each member.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, StreamAppendResult, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{EmptyNode, OptionalSend, RaftNetworkFactory, RaftNetworkV2};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::policy::Report;
use super::types::{Snapshot, SnapshotMeta, Types, Vote};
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
}

/// Sends messages and matches replies to calls.
#[derive(Clone)]
pub(super) struct Wire {
    pub transport: Arc<dyn Transport>,
    calls: Arc<Mutex<Calls>>,
}

impl Wire {
    /// `first_call` must differ from run to run, so that a reply meant for an earlier run matches nothing.
    pub fn new(transport: Arc<dyn Transport>, first_call: u64) -> Self {
        Self { transport, calls: Arc::new(Mutex::new(Calls { last: first_call, waiting: BTreeMap::new() })) }
    }

    pub fn send(&self, to: NodeId, message: &Message) -> bool {
        let large = matches!(message, Message::Call(_, Call::Snapshot(..)));
        self.transport.send(to, if large { Channel::Snapshot } else { Channel::Consensus }, encode(message))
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
        if self.send(to, &Message::Call(number, call)) {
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
        self.wire.call(self.node, Call::Append(request)).map(|reply| match reply? {
            Reply::Append(result) => Ok(result.map_err(Into::into)),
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
