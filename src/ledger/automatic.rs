//! What hooks ask for on a session's behalf: locks that follow its edits, and an agent that can be forgotten.

use meshbus_crdt::Event;

use super::table::{Lock, LockId};
use super::{Agent, Ledger, Outcome, Scopes, Target, Waiter};
use crate::Result;

/// From the last edit of the file. The owner's other activity does not renew it.
const EDIT_TTL: u64 = 5 * 60_000;
const NOTE: &str = "auto(hook)";
/// The agents of ended sessions that are kept, in case one is resumed.
const PAST_SESSIONS_KEPT: usize = 200;

impl Ledger {
    /// The agent's lock under which it may write to `target`, the explicit one if there are both.
    pub fn cover<'a>(&'a self, agent: &str, target: &'a Target) -> Option<(LockId, &'a Lock)> {
        let covers = |lock: &Lock| {
            let is_its_own = lock.owner == agent && (lock.pending.is_none() || lock.target.same_path(target));
            let spans = |held: super::Region| target.region().is_some_and(|lines| held.contains(lines));
            is_its_own && !lock.shared && lock.target.region().is_none_or(spans)
        };
        self.locks.overlapping(target).filter(|(_, lock)| covers(lock)).min_by_key(|(_, lock)| lock.automatic)
    }

    pub(super) fn edit(&mut self, agent: &str, targets: Vec<Target>, scopes: &Scopes) -> Result<Outcome> {
        let (covered, fresh): (Vec<_>, Vec<_>) =
            targets.into_iter().partition(|target| self.cover(agent, target).is_some());
        let wanted = fresh.into_iter().map(|target| (self.implied_claim(agent, &target, scopes), target));
        let mut request = Waiter {
            id: self.turn.id,
            owner: agent.into(),
            wanted: wanted.map(|(claim, target)| (target, claim)).collect(),
            shared: false,
            note: NOTE.into(),
            ttl: EDIT_TTL,
            automatic: true,
        };
        if let Some(refusal) = self.refusal(&request, self.queue.len()) {
            return Err(refusal);
        }
        // A grant would replace the agent's own shared lock, which would then end with the turn.
        request.wanted.retain(|(target, _)| self.held(agent, target).is_none());
        self.grant(request, None);
        self.keep_editing(agent, &covered);
        Ok(Outcome::Granted)
    }

    pub(super) fn keep_editing(&mut self, agent: &str, targets: &[Target]) -> Outcome {
        for target in targets {
            if let Some((id, _)) = self.cover(agent, target).filter(|(_, lock)| lock.automatic) {
                self.locks.restart_lease(id, self.now);
            }
        }
        Outcome::Done
    }

    /// Those that the end of a turn releases.
    pub fn automatic_locks(&self, agent: &str) -> impl Iterator<Item = (LockId, &Lock)> + use<'_> {
        self.locks.owned_by(agent).take_while(|(_, lock)| lock.automatic).filter(|(_, lock)| lock.pending.is_none())
    }

    /// With `rests`, the agent goes offline too. Unlike one that leaves, it keeps its explicit locks and offers.
    pub(super) fn end_edits(&mut self, agent: &str, rests: bool) -> Outcome {
        let ids: Vec<LockId> = self.automatic_locks(agent).map(|(id, _)| id).collect();
        let locks: Vec<_> = ids.into_iter().map(|id| self.release(agent, id)).collect();
        if rests {
            self.agents.entry(agent.into()).and_modify(|agent| agent.left = true);
            let reason = Some("session-ended".into());
            self.emit(Event::PeerLeft { peer: agent.into(), released_locks: locks.len(), reason, actor: None });
        }
        Outcome::Released { locks, withdrawn: Vec::new() }
    }

    /// Whether it is the agent of a session that is over, and has left nothing that others must know of.
    pub fn is_past_session(&self, agent: &Agent, now: u64) -> bool {
        let name = &agent.name;
        agent.automatic
            && !agent.is_online(now)
            && self.locks.owned_by(name).next().is_none()
            && self.open_claims().all(|claim| claim.owner != *name)
            && self.queue.iter().all(|waiter| waiter.owner != *name)
            && self.offers().all(|offer| offer.handoff.to.as_ref() != Some(name))
    }

    pub(super) fn forget_past_sessions(&mut self) {
        let mut past: Vec<&Agent> = self.agents().filter(|agent| self.is_past_session(agent, self.now)).collect();
        past.sort_by_key(|agent| std::cmp::Reverse(agent.last_seen));
        let forgotten: Vec<String> =
            past.into_iter().skip(PAST_SESSIONS_KEPT).map(|agent| agent.name.clone()).collect();
        forgotten.iter().for_each(|name| drop(self.agents.remove(name)));
    }
}
