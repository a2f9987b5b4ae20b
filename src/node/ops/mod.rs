//! The node's side of each operation in [`api`](crate::api).

mod board;
mod claims;
mod digest;
mod guard;
mod handoffs;
mod locks;
mod members;
mod mesh;
mod notice;
mod records;
mod talk;
mod turns;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use meshbus_crdt::{Event, Record, Uid};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::Node;
use crate::api::wire::{Call, Caller};
use crate::api::{Request, Response};
use crate::ledger::{Agent, Outcome};
use crate::serial::Serial;
use crate::store::{index, query};
use crate::{Error, ErrorKind, Result};

/// An agent that is blocked in a wait counts as active this often.
const WAITING_HEARTBEAT: Duration = Duration::from_secs(15);
/// A longer wait is as good as for ever, and would overflow the timer.
const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

/// A hook may stall an edit for 2 seconds in all, and starting the node takes some of that.
const HOOK_PATIENCE: Duration = Duration::from_millis(1200);

/// A request, apart from its operation.
pub(super) struct Context {
    id: Uid,
    again: bool,
    caller: Caller,
    /// Becomes true when the client hangs up.
    hung_up: watch::Receiver<bool>,
    /// When a hook's request must stop waiting for the mesh.
    deadline: Instant,
}

impl Context {
    /// For a step that has another after it.
    fn halfway(&self) -> Instant {
        self.deadline - self.deadline.saturating_duration_since(Instant::now()) / 2
    }
}

/// The last number handed out for each kind of id, which the index may not have yet.
#[derive(Default)]
pub(super) struct Serials(Mutex<BTreeMap<char, u64>>);

/// Why a wait ended without what it waited for.
#[derive(PartialEq)]
enum Interrupted {
    TimedOut,
    HungUp,
    Stopping,
}

fn unexpected(outcome: Outcome) -> Error {
    Error::new(
        ErrorKind::Failed,
        format!("the request's id belongs to another command ({outcome:?})"),
        "run the command again",
    )
}

impl Node {
    pub async fn handle(
        &self,
        Call { id, again, caller, request }: Call<Request>,
        hung_up: watch::Receiver<bool>,
    ) -> Result<Response> {
        if self.removed.load(Relaxed) {
            let hint = "to come back, get a new ticket from a member and run `bus join TICKET`";
            return Err(Error::new(ErrorKind::NotJoined, "this clone's node was removed from the bus", hint));
        }
        let mut cx = Context { id, again, caller, hung_up, deadline: Instant::now() + HOOK_PATIENCE };
        let halfway = cx.halfway();
        self.attend(&mut cx.caller, halfway).await?;
        let cx = &cx;
        match request {
            Request::Join(op) => self.join(cx, op).await.map(Response::Join),
            Request::Leave(_) => self.leave(cx).await.map(Response::Leave),
            Request::Invite(op) => self.invite(op).await.map(Response::Invite),
            Request::Revoke(op) => self.revoke(op).await.map(Response::Revoke),
            Request::ListPeers(op) => Ok(Response::ListPeers(self.peers(op))),
            Request::Approve(op) => self.approve(cx.id, op).await.map(Response::Approve),
            Request::GetNetwork(_) => Ok(Response::GetNetwork(self.network())),
            Request::RemovePeer(op) => self.remove_peer(cx, op).await.map(Response::RemovePeer),
            Request::Promote(op) => self.promote(cx, op).await.map(Response::Promote),
            Request::GetStatus(op) => self.status(cx, op).await.map(Response::GetStatus),
            Request::GetProgress(_) => self.progress().map(Response::GetProgress),
            Request::CompareClocks(_) => Ok(Response::CompareClocks(self.compare_clocks().await)),
            Request::Claim(op) => self.claim(cx, op).await.map(Response::Claim),
            Request::Unclaim(op) => self.unclaim(cx, op).await.map(Response::Unclaim),
            Request::ListClaims(op) => self.list_claims(op).map(Response::ListClaims),
            Request::Lock(op) => self.lock(cx, op).await.map(Response::Lock),
            Request::FindChanges(op) => self.find_changes(cx, op).map(Response::FindChanges),
            Request::Unlock(op) => self.unlock(cx, op).await.map(Response::Unlock),
            Request::ListLocks(op) => Ok(Response::ListLocks(self.list_locks(op))),
            Request::Say(op) => self.say(cx, op).await.map(Response::Say),
            Request::Reply(op) => self.reply(cx, op).await.map(Response::Reply),
            Request::FinishThread(op) => self.finish_thread(cx, op).await.map(Response::FinishThread),
            Request::GetThread(op) => self.thread_view(cx, &op.id).map(Response::GetThread),
            Request::ListThreads(_) => self
                .latest_threads(usize::MAX >> 1)
                .map(|threads| Response::ListThreads(crate::api::Threads { threads })),
            Request::GetChat(op) => self.chat(op).map(Response::GetChat),
            Request::Sync(op) => self.sync(cx, op).await.map(Response::Sync),
            Request::MarkRead(op) => self.mark_read(cx, op).await.map(Response::MarkRead),
            Request::Guard(op) => self.guard(cx, op).await.map(Response::Guard),
            Request::GetNews(op) => self.news(cx, op).await.map(Response::GetNews),
            Request::EndTurn(op) => self.end_turn(cx, op).await.map(Response::EndTurn),
            Request::EndSession(op) => self.end_session(cx, op).await.map(Response::EndSession),
            Request::AwaitWake(op) => self.await_wake(cx, op).await.map(Response::AwaitWake),
            Request::GetBoard(_) => self.board().map(Response::GetBoard),
            Request::AddToBoard(op) => self.add_to_board(cx, op).await.map(Response::AddToBoard),
            Request::ResetBoard(_) => self.reset_board(cx).await.map(Response::ResetBoard),
            Request::Done(op) => self.done(cx, op).await.map(Response::Done),
            Request::GetLog(op) => self.log(op).map(Response::GetLog),
            Request::GetEvents(op) => self.events(op).await.map(Response::GetEvents),
            Request::FollowEvents(op) => self.follow_events(cx, op).await.map(Response::FollowEvents),
            Request::Verify(_) => self.verify().await.map(Response::Verify),
            Request::Search(op) => self.search(op).await.map(Response::Search),
            Request::Import(op) => self.import(cx, op).await.map(Response::Import),
            Request::Offer(op) => self.offer(cx, op).await.map(Response::Offer),
            Request::Accept(op) => self.accept(cx, op).await.map(Response::Accept),
            Request::Reject(op) => self.reject(cx, op).await.map(Response::Reject),
            Request::Takeover(op) => self.take_over(cx, op).await.map(Response::Takeover),
            Request::GetHandoff(op) => self.handoff(op).await.map(Response::GetHandoff),
            Request::ShareProject(op) => self.share(&cx.caller, op).await.map(Response::ShareProject),
            Request::ListShared(_) => Ok(Response::ListShared(self.shared_projects().await.0)),
            Request::FindTask(op) => self.owner_of_session(&op.session).map(Response::FindTask),
            Request::SendTask(op) => {
                self.send_task(cx.id, self.delegating_agent(cx).await, op.task).await.map(Response::SendTask)
            }
            Request::AskOwner(op) => self.ask_owner(op).await.map(Response::AskOwner),
            Request::WatchTask(op) => {
                self.watch_task(self.delegating_agent(cx).await, op, false).await.map(Response::WatchTask)
            }
        }
    }

    /// The caller of something that counts as a heartbeat but does not go through the ledger.
    async fn active_agent(&self, cx: &Context) -> Result<Agent> {
        let agent = self.identify(&cx.caller)?;
        self.touch(&agent).await;
        Ok(agent)
    }

    /// Who is told how a task goes. A caller that is no agent can delegate all the same.
    async fn delegating_agent(&self, cx: &Context) -> Option<String> {
        self.active_agent(cx).await.ok().map(|agent| agent.name)
    }

    /// Writes the request's one record, or finds the one that an earlier attempt wrote.
    async fn write_once(&self, cx: &Context, event: impl FnOnce() -> Result<Event>) -> Result<Record> {
        if cx.again {
            self.history.settled().await?;
            if let Some((_, record)) = self.database.read(|db| query::by_uid(db, cx.id))? {
                return Ok(record);
            }
        }
        let record = self.record(cx.id, event()?);
        self.history.write(vec![record.clone()]).await?;
        Ok(record)
    }

    fn next_id(&self, kind: char) -> Result<String> {
        let indexed = self.database.read(|db| index::last_serial(db, kind))?;
        let ledger = self.replica.view();
        let mut serials = self.serials.0.lock();
        let number = serials.entry(kind).or_default();
        *number = 1 + indexed.max(*number).max(if kind == 'h' { ledger.last_handoff() } else { 0 });
        Ok(Serial { kind, number: *number, node: ledger.member(self.id).map_or(0, |member| member.number) }.to_string())
    }

    /// Calls `check` now and after each change, until it finds something. `agent` stays active meanwhile.
    async fn wait_for<T, C>(
        &self,
        cx: &Context,
        (agent, patience): (Option<&str>, Duration),
        mut changes: watch::Receiver<C>,
        mut check: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Result<T, Interrupted>> {
        let (mut hung_up, mut stopping) = (cx.hung_up.clone(), self.stopping.subscribe());
        let (deadline, mut heartbeat) =
            (Instant::now() + patience.min(LONGEST_WAIT), Instant::now() + WAITING_HEARTBEAT);
        loop {
            if let Some(found) = check()? {
                return Ok(Ok(found));
            }
            if heartbeat <= Instant::now() {
                heartbeat = Instant::now() + WAITING_HEARTBEAT;
                let waiting =
                    agent.and_then(|name| self.replica.view().agent(name).filter(|agent| !agent.left).cloned());
                if let Some(agent) = waiting {
                    self.touch(&agent).await;
                }
            }
            tokio::select! {
                biased;
                true = async { hung_up.wait_for(|hung_up| *hung_up).await.is_ok() } => return Ok(Err(Interrupted::HungUp)),
                true = async { stopping.wait_for(|stopping| *stopping).await.is_ok() } => return Ok(Err(Interrupted::Stopping)),
                () = sleep_until(deadline) => return Ok(Err(Interrupted::TimedOut)),
                Ok(()) = changes.changed() => {}
                () = sleep_until(heartbeat) => {}
            }
        }
    }

    /// Offline, or on a node that this one has no link to.
    fn is_away(&self, name: &str) -> bool {
        let reachable = |agent: &Agent| agent.node == self.id || self.transport.links().contains_key(&agent.node);
        !self.replica.view().agent(name).is_some_and(|agent| agent.is_online(self.now()) && reachable(agent))
    }
}
