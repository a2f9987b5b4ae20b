//! This node's copy of the ledger, and the way that a command gets into it.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use meshbus_crdt::{CausalClock, Uid};
use meshbus_net::codec::{decode, encode};
use meshbus_net::consensus::Machine;
use meshbus_net::{NodeId, random};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep_until};

use super::Node;
use super::history::History;
use crate::ledger::{Act, Command, Ledger, Op, Outcome, Position};
use crate::{Error, ErrorKind, Result};

/// A proposal is sent again at once when the route changes. This is for one that a leader dropped.
const RESEND: Duration = Duration::from_millis(1500);
const COMMIT_PATIENCE: Duration = Duration::from_secs(10);

pub struct Replica {
    me: NodeId,
    ledger: Mutex<Ledger>,
    awaited: Mutex<BTreeMap<Uid, Vec<oneshot::Sender<Result<Outcome>>>>>,
    changed: watch::Sender<()>,
    history: History,
    causal: Arc<CausalClock>,
}

impl Replica {
    pub fn new(me: NodeId, history: History, causal: Arc<CausalClock>) -> Self {
        Self {
            me,
            ledger: Mutex::default(),
            awaited: Mutex::default(),
            changed: watch::Sender::new(()),
            history,
            causal,
        }
    }

    pub fn view(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    fn expect(&self, id: Uid) -> oneshot::Receiver<Result<Outcome>> {
        let (sender, outcome) = oneshot::channel();
        let mut awaited = self.awaited.lock();
        awaited.retain(|_, senders| senders.iter().any(|sender| !sender.is_closed()));
        awaited.entry(id).or_default().push(sender);
        outcome
    }

    fn answer(&self, id: Uid, outcome: &Result<Outcome>) {
        for sender in self.awaited.lock().remove(&id).unwrap_or_default() {
            sender.send(outcome.clone()).ok();
        }
    }
}

impl Machine for Replica {
    fn apply(&self, index: u64, at: u64, command: &[u8]) -> io::Result<()> {
        let unknown = |error| {
            io::Error::other(format!("a newer version of bus wrote log entry {index}; upgrade this node ({error})"))
        };
        let command: Command = decode(command).map_err(unknown)?;
        let id = command.id;
        let mut ledger = self.ledger.lock();
        let applied = ledger.apply(Position { token: index, at }, command);
        self.causal.observe(ledger.clock());
        drop(ledger);
        self.history.note_events(applied.records);
        self.answer(id, &applied.outcome);
        self.changed.send_replace(());
        Ok(())
    }

    fn snapshot(&self) -> BoxFuture<'static, io::Result<Vec<u8>>> {
        let (state, settled) = (encode(&*self.ledger.lock()), self.history.settled());
        Box::pin(async move { settled.await.map(|()| state).map_err(io::Error::other) })
    }

    fn restore(&self, snapshot: &[u8]) -> io::Result<()> {
        let restored: Ledger = decode(snapshot)?;
        self.causal.observe(restored.clock());
        let awaited: Vec<Uid> = self.awaited.lock().keys().copied().collect();
        for id in awaited {
            restored.outcome_of(self.me, id).into_iter().for_each(|outcome| self.answer(id, outcome));
        }
        *self.ledger.lock() = restored;
        self.changed.send_replace(());
        Ok(())
    }
}

impl Node {
    fn command(&self, id: Uid, op: Op) -> Vec<u8> {
        let time = self.wall();
        encode(&Command { id, node: self.id, clock: self.causal.next(time), time, op })
    }

    /// Gets a command committed, and returns its outcome once this node has applied it too.
    pub(super) async fn commit(&self, id: Uid, op: Op) -> Result<Outcome> {
        let (command, mut outcome) = (self.command(id, op), self.replica.expect(id));
        let mut standing = self.consensus.standing();
        let deadline = Instant::now() + COMMIT_PATIENCE;
        let (mut route, mut sent, mut resend) = (None, false, Instant::now());
        while Instant::now() < deadline {
            let (now_route, cut_off) = {
                let standing = standing.borrow_and_update();
                (Some(standing.route), standing.cut_off)
            };
            if cut_off {
                break;
            }
            if route != now_route || resend <= Instant::now() {
                sent |= self.consensus.propose(command.clone());
                (route, resend) = (now_route, Instant::now() + RESEND);
            }
            tokio::select! {
                biased;
                Ok(outcome) = &mut outcome => return outcome,
                Ok(()) = standing.changed() => {}
                () = sleep_until(resend.min(deadline)) => {}
            }
        }
        Err(if sent {
            let message = "the mesh lost its quorum before confirming, so the command may or may not have taken effect";
            Error::new(ErrorKind::Unknown, message, "run the same command again; it will not take effect twice")
        } else {
            let hint = "`bus peers` shows which voters are missing; `bus serve` in their clones starts them";
            Error::new(ErrorKind::NoQuorum, "this node cannot reach a quorum of voters", hint)
        })
    }

    pub(super) async fn act(&self, id: Uid, agent: &str, act: Act) -> Result<Outcome> {
        self.commit(id, Op::Act { agent: agent.into(), act }).await
    }

    pub(super) fn tick_if_leading(&self) {
        if self.consensus.standing().borrow().leader == Some(self.id) {
            self.consensus.propose(self.command(Uid(random()), Op::Tick));
        }
    }
}
