//! Gets a command into the ledger: by a commit if there is a quorum, and otherwise as an intent.

use std::time::Duration;

use meshbus_crdt::Uid;
use meshbus_net::codec::encode;
use meshbus_net::random;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::Node;
use crate::ledger::{Act, Command, Op, Outcome};
use crate::{Error, ErrorKind, Result};

/// A proposal is sent again at once when the route changes. This is for one that a leader dropped.
const RESEND: Duration = Duration::from_millis(1500);
const ASK_AGAIN: Duration = Duration::from_millis(20);
const COMMIT_PATIENCE: Duration = Duration::from_secs(10);
/// How long a command waits for this node's earlier intents to be merged, so as to come after them.
const MERGE_PATIENCE: Duration = Duration::from_secs(3);

/// An outcome, and whether it still lacks a quorum's confirmation.
pub struct Submitted {
    pub outcome: Outcome,
    pub provisional: bool,
}

impl Node {
    pub(super) fn command(&self, id: Uid, op: Op) -> Command {
        let time = self.wall();
        Command { id, node: self.id, clock: self.causal.next(time), time, op }
    }

    /// With a `deadline`, it settles for an intent when that has passed.
    pub(super) async fn submit_by(&self, id: Uid, op: Op, deadline: Option<Instant>) -> Result<Submitted> {
        let confirmed = match deadline {
            Some(deadline) => self.confirm_by(id, op.clone(), deadline).await,
            None => self.confirm(id, op.clone()).await,
        };
        let unsure = match confirmed {
            Some(Err(error)) if error.kind == ErrorKind::Unknown => Some(error),
            Some(answered) => return answered.map(|outcome| Submitted { outcome, provisional: false }),
            None => None,
        };
        // With the same id, so that it takes effect once even if the first attempt was committed.
        let intended = self.intend(id, op).await.map_err(|refusal| unsure.unwrap_or(refusal));
        intended.map(|outcome| Submitted { outcome, provisional: true })
    }

    /// None if there is no quorum to ask.
    async fn confirm(&self, id: Uid, op: Op) -> Option<Result<Outcome>> {
        self.listen_before_granting().await;
        if !self.own_intents_merged().await {
            return None;
        }
        Some(self.commit(id, op).await)
            .filter(|outcome| !outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::NoQuorum))
    }

    /// A node that has just woken has no links yet, and its locks may have gone to others, so it keeps asking.
    pub(super) async fn confirm_by(&self, id: Uid, op: Op, deadline: Instant) -> Option<Result<Outcome>> {
        let asking = async {
            loop {
                let answer = self.confirm(id, op.clone()).await;
                let answer =
                    answer.filter(|outcome| !outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::Unknown));
                if answer.is_some() || !self.has_just_woken() {
                    return answer;
                }
                sleep(ASK_AGAIN).await;
            }
        };
        timeout_at(deadline, asking).await.ok().flatten()
    }

    async fn own_intents_merged(&self) -> bool {
        let (mut changes, deadline) = (self.replica.changes(), Instant::now() + MERGE_PATIENCE);
        while self.replica.has_own_intents() {
            if self.replica.is_cut_off() || timeout_at(deadline, changes.changed()).await.is_err() {
                return false;
            }
        }
        true
    }

    /// Gets a command committed, and returns its outcome once this node has applied it too.
    pub(super) async fn commit(&self, id: Uid, op: Op) -> Result<Outcome> {
        let (command, mut outcome) = (encode(&self.command(id, op)), self.replica.expect(id));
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
            let cause = standing
                .borrow()
                .failure
                .clone()
                .unwrap_or_else(|| "the mesh lost its quorum before confirming".into());
            let message = format!("{cause}, so the command may or may not have taken effect");
            Error::new(ErrorKind::Unknown, message, "run the same command again; it will not take effect twice")
        } else {
            let hint = "`bus peers` shows which voters are missing; `bus serve` in their clones starts them";
            Error::new(ErrorKind::NoQuorum, "this node cannot reach a quorum of voters", hint)
        })
    }

    pub(super) async fn act(&self, id: Uid, agent: &str, act: Act) -> Result<Submitted> {
        self.submit_by(id, Op::Act { agent: agent.into(), act }, None).await
    }

    pub(super) fn tick_if_leading(&self) {
        if self.consensus.standing().borrow().leader == Some(self.id) {
            self.consensus.propose(encode(&self.command(Uid(random()), Op::Tick)));
        }
    }
}
