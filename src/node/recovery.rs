//! Going on when the log cannot: new generations, and the admission of nodes that have new keys.

use std::sync::Arc;

use meshbus_crdt::Uid;
use meshbus_net::consensus::{Generation, Upheaval};
use meshbus_net::{Admission, NodeId, random};
use rusqlite::Connection;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::Node;
use super::presence::Heard;
use crate::ledger::{Agent, Ledger, Op, Profile};
use crate::store::{Trouble, forget_consensus, put_state};
use crate::{Error, Result};

pub const GENERATION: &str = "generation";
pub const STANDBY: &str = "standby";
pub const REMOVED: &str = "removed";
/// Seconds for which the mesh must be stuck, since voters that have just met are briefly cut off too.
const STUCK_WATCHES: u32 = 3;

/// A node that members accept, by its chain of admissions, but that is not in the ledger.
#[derive(Clone, Serialize, Deserialize)]
pub struct Applicant {
    pub admission: Admission,
    /// Back to the founder, starting with `admission`.
    chain: Vec<Admission>,
    pub profile: Profile,
    pub replaces: Option<NodeId>,
}

/// Empties the log, leaving `standby` to go by. The founder of `generation` seeds the new log with it.
pub fn start_log_afresh(connection: &Connection, generation: Generation, standby: Option<Ledger>) -> Result<()> {
    forget_consensus(connection)?;
    put_state(connection, GENERATION, &generation)?;
    put_state(connection, STANDBY, &standby)
}

impl Node {
    fn as_applicant(&self) -> Applicant {
        Applicant {
            admission: self.identity.roster.admitted[&self.id].clone(),
            chain: self.identity.roster.chain(self.id),
            profile: self.identity.profile.clone(),
            replaces: self.identity.replaces,
        }
    }

    pub(super) fn application(&self) -> Option<Applicant> {
        self.replica.is_standing_by().then(|| self.as_applicant())
    }

    pub(super) async fn consider(self: Arc<Self>, Applicant { admission, chain, profile, replaces }: Applicant) {
        if self.consensus.standing().borrow().leader.is_some()
            && !self.replica.is_standing_by()
            && !self.replica.confirmed().roster().admitted.contains_key(&admission.key.id())
            // The link may be from before this node heard that the old key was removed.
            && self.replica.confirmed().roster().vouches(self.identity.bus, admission.key, &chain)
        {
            let admitted = self.commit(Uid(random()), Op::Admit { admission, profile, replaces }).await;
            admitted.err().iter().for_each(|error| warn!(%error, "could not admit a node that has a new key"));
        }
    }

    /// When a voter that was needed has been replaced, no quorum can ever admit its heir. If every
    /// other member is here and has none either, nobody can be granting anything, and the one
    /// whose ledger has come furthest starts the next generation.
    pub(super) async fn recover_if_stuck(&self, watches: &mut u32) {
        let heard = self.presence.heard();
        let heirs: Vec<Applicant> = heard
            .values()
            .filter_map(|node| node.applicant.clone())
            .chain(self.application())
            .filter(|heir| heir.replaces.is_some())
            .collect();
        let is_stuck = !heirs.is_empty() && self.replica.is_cut_off() && !heard.is_empty() && {
            let state = self.replica.state();
            let accounted_for = |node: NodeId| {
                node == self.id || heard.contains_key(&node) || heirs.iter().any(|heir| heir.replaces == Some(node))
            };
            let is_behind = |(node, other): (&NodeId, &Heard)| {
                other.cut_off && (other.progress, *node) < (state.base().progress(), self.id)
            };
            state.base().ranked_members().iter().all(|member| accounted_for(member.id)) && heard.iter().all(is_behind)
        };
        *watches = if is_stuck { *watches + 1 } else { 0 };
        if *watches == STUCK_WATCHES {
            let seat_heirs = |seed: &mut Ledger| {
                for Applicant { admission, profile, replaces, .. } in heirs {
                    if seed.member(admission.key.id()).is_none() {
                        seed.seat(self.id, admission, profile, replaces);
                    }
                }
            };
            self.found_generation(seat_heirs).await.err().iter().for_each(|error| warn!(%error, "could not recover"));
        }
    }

    pub(super) async fn force_recovery(&self, actor: &Agent, gone: NodeId) -> Result<u32> {
        if !actor.person {
            let message = "forcing a recovery can lose confirmed locks, so only a person may do it";
            return Err(Error::denied(
                message,
                "in a terminal of your own, run `bus join --name NAME --person`, then this again with --as NAME",
            ));
        }
        if gone == self.id || self.transport.links().contains_key(&gone) {
            return Err(Error::invalid(
                format!("node {} is not gone: it is running and in reach", gone.short()),
                "`bus peers` shows which voters are offline",
            ));
        }
        self.found_generation(|seed| seed.banish(&actor.name, gone)).await
    }

    async fn found_generation(&self, change: impl FnOnce(&mut Ledger)) -> Result<u32> {
        let generation =
            Generation { number: self.generation.number.max(self.identity.generation) + 1, founder: self.id };
        let mut seed = self.replica.state().base().clone();
        if seed.member(self.id).is_none() {
            let Applicant { admission, profile, replaces, .. } = self.as_applicant();
            seed.seat(self.id, admission, profile, replaces);
        }
        change(&mut seed);
        self.enter(generation, seed, false).await.map(|()| generation.number)
    }

    pub(super) async fn handle_upheaval(self: Arc<Self>, upheaval: Upheaval) {
        // Every frame from that member says the same.
        if self.restart.0.try_lock().is_err() || *self.restart.1.borrow() {
            return;
        }
        let outcome = match upheaval {
            Upheaval::Superseded(generation) => {
                let known = self.replica.state().base().clone();
                self.enter(generation, known, true).await
            }
            Upheaval::RolledBack => {
                self.restart_after("a member says that this store was rolled back", || {
                    self.remember(|saved| {
                        // It may have forgotten the very member that told it.
                        saved.roster.merge(self.transport.roster());
                        saved.trouble = Some(Trouble::Restored);
                    })
                })
                .await
            }
        };
        outcome.unwrap_or_else(|error| warn!(%error, ?upheaval, "could not recover"));
    }

    async fn enter(&self, generation: Generation, known: Ledger, superseded: bool) -> Result<()> {
        let standby = known.carried_into(generation.number, self.now());
        let roster = standby.roster().clone();
        let prepare = || async {
            if superseded && !self.replica.is_standing_by() {
                self.restate_holdings().await?;
            }
            self.history.settled().await?;
            self.history.transact(move |db| start_log_afresh(db, generation, Some(standby))).await?;
            self.remember(|saved| saved.roster.merge(roster)).await
        };
        self.restart_after(&format!("entering generation {}", generation.number), prepare).await
    }

    /// Stops consensus, lets `prepare` change the store, and has the node started again.
    async fn restart_after<F: Future<Output = Result<()>>>(
        &self,
        why: &str,
        prepare: impl FnOnce() -> F,
    ) -> Result<()> {
        let _recovering = self.restart.0.lock().await;
        if *self.restart.1.borrow() {
            return Err(Error::conflict("the node is starting again already", "run the command again"));
        }
        warn!(why, "recovering");
        self.consensus.shutdown().await;
        let prepared = prepare().await;
        self.restart.1.send_replace(true);
        prepared
    }
}
