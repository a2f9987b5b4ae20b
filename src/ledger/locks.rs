//! Granting, releasing and expiring locks.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use meshbus_crdt::{Event, LockRef};

use super::table::{Lock, LockId, LockTable};
use super::{Ledger, LockRequest, Outcome, Target, Waiter};
use crate::text::{quote, shorten, span};
use crate::{Error, Result};

pub const DEFAULT_TTL: u64 = 15 * 60_000;
pub const TTL_RANGE: RangeInclusive<u64> = 60_000..=480 * 60_000;
const PATHS_PER_LOCK: usize = 1000;

pub fn check_path_count(paths: usize) -> Result<()> {
    if paths > PATHS_PER_LOCK {
        let message = format!("{paths} paths are over the limit of {PATHS_PER_LOCK} in one command");
        return Err(Error::invalid(message, "lock a directory, or a glob in quotes"));
    }
    Ok(())
}

impl Ledger {
    pub fn locks(&self) -> &LockTable {
        &self.locks
    }

    /// When the lease runs out. An open offer keeps its locks until it ends.
    pub fn expiry(&self, lock: &Lock) -> u64 {
        let renewed = self.agent(&lock.owner).filter(|_| !lock.automatic).map_or(0, |owner| owner.last_seen);
        let lease = renewed.max(lock.since) + lock.ttl;
        lock.pending.as_ref().and_then(|id| self.offers.get(id)).map_or(lease, |offer| offer.expires.max(lease))
    }

    /// The lock that `agent` holds on exactly this target.
    pub fn held<'a>(&'a self, agent: &str, target: &'a Target) -> Option<(LockId, &'a Lock)> {
        self.locks.at(target).find(|(_, lock)| lock.owner == agent && lock.target == *target)
    }

    /// Whether `agent` has that lock already, at least as wide and as strong.
    pub fn holds(&self, agent: &str, target: &Target, shared: bool) -> bool {
        self.held(agent, target).is_some_and(|(_, own)| (shared || !own.shared) && own.target.spans(target))
    }

    /// The locks in the way of a request, each with the target that it blocks. An agent's own lock
    /// counts while it is on offer, or accepting would leave two holders.
    pub fn locks_against<'a>(&'a self, request: &'a Waiter) -> impl Iterator<Item = (&'a Target, &'a Lock)> {
        let wanted = request.wanted.iter().map(|(target, _)| target);
        let fresh = wanted.filter(|target| !self.holds(&request.owner, target, request.shared));
        fresh.flat_map(move |target| {
            let foreign = |lock: &Lock| lock.owner != request.owner || lock.pending.is_some();
            let blocking = self
                .locks
                .overlapping(target)
                .filter(move |(_, lock)| foreign(lock) && lock.excludes(target, request.shared));
            blocking.map(move |(_, lock)| (target, lock))
        })
    }

    pub(super) fn lock(&mut self, agent: &str, request: LockRequest) -> Result<Outcome> {
        let LockRequest { targets, shared, note, ttl, wait, claim, scopes } = request;
        let named = claim.map(|name| self.own_claim(agent, &name).map(|claim| claim.name.clone())).transpose()?;
        let claim_of = |target: &Target| {
            let kept = || self.held(agent, target)?.1.claim.clone().filter(|claim| self.owns_claim(agent, claim));
            named.clone().or_else(kept).or_else(|| self.implied_claim(agent, target, &scopes))
        };
        let wanted = targets
            .into_iter()
            .map(|target| (claim_of(&target), target))
            .map(|(claim, target)| (target, claim))
            .collect();
        let request = Waiter { id: self.turn.id, owner: agent.into(), wanted, shared, note, ttl, automatic: false };
        let place = self.queue.iter().position(|waiter| waiter.asks_the_same(&request));
        match self.refusal(&request, place.unwrap_or(self.queue.len())) {
            None => {
                place.map(|place| self.queue.remove(place));
                self.grant(request, None);
                Ok(Outcome::Granted)
            }
            Some(_) if wait => self.enqueue(request, place),
            Some(refusal) => Err(refusal),
        }
    }

    /// Why a request at `place` in the queue cannot be granted now.
    pub(super) fn refusal(&self, request: &Waiter, place: usize) -> Option<Error> {
        let wait = match &request.wanted[..] {
            [(target, _)] => format!("`bus lock {} --wait`", target.arguments()),
            _ => "--wait".into(),
        };
        if let Some((target, lock)) = self.locks_against(request).next() {
            let Lock { owner, pending, .. } = lock;
            if let Some(id) = pending.as_ref().filter(|_| *owner == request.owner) {
                let hint =
                    format!("withdraw the offer with `bus reject {id}`, or leave these files to whoever accepts it");
                return Some(Error::conflict(format!("{} is part of your handoff {id}", lock.target), hint));
            }
            let hint = format!("queue with {wait}, or ask with `bus say {owner} …`");
            return Some(Error { hint, ..self.in_the_way(target, lock, self.now) });
        }
        let (target, Waiter { owner, .. }) = self.waiters_against(request, place).next()?;
        Some(Error::conflict(
            format!("{owner} is ahead of you in the queue for {target}"),
            format!("queue with {wait}"),
        ))
    }

    /// Says that another agent's `lock` keeps the caller from `target`.
    pub fn in_the_way(&self, target: &Target, lock: &Lock, now: u64) -> Error {
        let Lock { owner, note, .. } = lock;
        let through = if lock.target == *target { String::new() } else { format!(" through {}", lock.target) };
        let mode = if lock.shared { "shared" } else { "locked" };
        let note = match note.as_str() {
            _ if lock.automatic => ", who is editing it until its turn ends".into(),
            "" => String::new(),
            note => format!(": {:?}", shorten(note, 200)),
        };
        let left = span(self.expiry(lock).saturating_sub(now));
        Error::conflict(
            format!("{target} is {mode} by {owner}{through} ({left} left){note}"),
            format!("queue with `bus lock {} --wait`, or ask with `bus say {owner} …`", target.arguments()),
        )
    }

    pub(super) fn grant(&mut self, request: Waiter, via: Option<&str>) {
        let Waiter { id: grant, owner, wanted, shared, note, ttl, automatic } = request;
        let (since, token) = (self.now, self.turn.token);
        for (target, claim) in wanted {
            let mut lock = Lock {
                target,
                owner: owner.clone(),
                shared,
                note: note.clone(),
                claim,
                ttl,
                since,
                token,
                grant,
                pending: None,
                automatic,
            };
            if let Some((id, _)) = self.held(&owner, &lock.target) {
                let before = self.locks.remove(id);
                if before.pending.is_some() {
                    // What was offered stays as it was offered.
                    lock = Lock { note: lock.note, ttl, since, token, automatic, ..before };
                }
            }
            let (lease, via) = (ttl as f64 / 1000.0, via.map(Into::into));
            self.emit(Event::LockAcquired {
                lock: lock.target.reference(),
                owner: owner.clone(),
                lease,
                via,
                shared: lock.shared,
                token,
                automatic,
            });
            self.locks.insert(lock);
        }
        self.turn.unsettled = true;
    }

    pub(super) fn unlock(
        &mut self,
        agent: &str,
        targets: &[Target],
        force: bool,
        owner: Option<&str>,
    ) -> Result<Outcome> {
        if targets.is_empty() {
            let (locks, withdrawn) = self.release_all(agent);
            return Ok(Outcome::Released { locks, withdrawn });
        }
        let mut ids = BTreeSet::new();
        for target in targets {
            ids.extend(self.releasable(agent, target, force, owner)?);
        }
        let locks = ids.into_iter().map(|id| self.release(agent, id)).collect();
        let withdrawn =
            self.withdraw(None, |waiter| waiter.owner == agent && targets.iter().any(|target| waiter.wants(target)));
        Ok(Outcome::Released { locks, withdrawn })
    }

    /// A path with no region stands for all of its regions.
    fn releasable(&self, agent: &str, target: &Target, force: bool, only: Option<&str>) -> Result<Vec<LockId>> {
        let named = self.locks.at(target).filter(|(_, lock)| target.region().is_none() || lock.target == *target);
        let found: Vec<(LockId, &Lock)> = named
            .filter(|(_, lock)| (force || lock.owner == agent) && only.is_none_or(|only| only == lock.owner))
            .collect();
        if let Some(only) = only.filter(|_| found.is_empty()) {
            return Err(Error::conflict(format!("{only} does not hold {target}"), "`bus locks` shows who does"));
        }
        for (_, Lock { target, owner, pending, .. }) in &found {
            if let Some(id) = pending {
                let hint = format!("its sender can withdraw the offer with `bus reject {id}`");
                return Err(Error::conflict(format!("{target} is part of handoff {id}"), hint));
            }
            let holder = &self.agents[owner];
            if owner != agent && holder.is_online(self.now) && !self.outranks(agent, holder) {
                let hint =
                    format!("ask with `bus say {owner} …`, or queue with `bus lock {} --wait`", target.arguments());
                return Err(Error::denied(
                    format!("{target} is held by {owner}, who is online and senior to you"),
                    hint,
                ));
            }
        }
        if found.is_empty() && !self.queue.iter().any(|waiter| waiter.owner == agent && waiter.wants(target)) {
            return Err(self.not_held(agent, target));
        }
        Ok(found.into_iter().map(|(id, _)| id).collect())
    }

    fn not_held(&self, agent: &str, target: &Target) -> Error {
        match self.locks.overlapping(target).map(|(_, lock)| lock).min_by_key(|lock| lock.owner != agent) {
            Some(lock) if lock.owner == agent => Error::not_found(
                format!("you hold {}, not {target}", lock.target),
                format!("release that with `bus unlock {}`", lock.target.arguments()),
            ),
            Some(Lock { target: held, owner, .. }) => Error::conflict(
                format!("{held} is held by {owner}, not by you"),
                format!("ask with `bus say {owner} …`; a senior agent can `bus unlock {} --force`", quote(held.path())),
            ),
            None => Error::not_found(format!("{target} is not locked"), "`bus locks` lists what is"),
        }
    }

    pub(super) fn release(&mut self, actor: &str, id: LockId) -> (String, LockRef) {
        let Lock { target, owner, shared, .. } = self.locks.remove(id);
        let lock = target.reference();
        self.emit(if owner == actor {
            Event::LockReleased { lock: lock.clone(), owner: owner.clone(), shared }
        } else {
            Event::LockForced { lock: lock.clone(), owner: owner.clone(), actor: actor.into(), shared }
        });
        self.turn.unsettled = true;
        (owner, lock)
    }

    /// Everything but locks on offer, and every place in the queue.
    pub(super) fn release_all(&mut self, agent: &str) -> (Vec<(String, LockRef)>, Vec<LockRef>) {
        let ids: Vec<LockId> =
            self.locks.owned_by(agent).filter(|(_, lock)| lock.pending.is_none()).map(|(id, _)| id).collect();
        let locks = ids.into_iter().map(|id| self.release(agent, id)).collect();
        (locks, self.withdraw(None, |waiter| waiter.owner == agent))
    }

    /// An owner's locks that could expire by `time`, since no explicit one ends before its last activity plus its lease.
    fn due_by(&self, owner: &str, time: u64) -> impl Iterator<Item = (LockId, &Lock)> + use<'_> {
        let seen = self.agent(owner).map_or(0, |agent| agent.last_seen);
        self.locks.owned_by(owner).take_while(move |(_, lock)| lock.automatic || seen + lock.ttl <= time)
    }

    pub(super) fn first_expiry(&self, owner: &str) -> Option<u64> {
        let bound = self.expiry(self.locks.owned_by(owner).next()?.1);
        Some(self.due_by(owner, bound - 1).map(|(_, lock)| self.expiry(lock)).fold(bound, u64::min))
    }

    pub(super) fn expire_locks(&mut self) {
        let due = self.locks.owners().flat_map(|owner| self.due_by(owner, self.now));
        let expired: Vec<LockId> = due.filter(|(_, lock)| self.expiry(lock) <= self.now).map(|(id, _)| id).collect();
        expired.into_iter().for_each(|id| self.expire(id));
    }

    pub(super) fn expire(&mut self, id: LockId) {
        let Lock { target, owner, shared, automatic, .. } = self.locks.remove(id);
        self.emit(Event::LockExpired { lock: target.reference(), owner, shared, automatic });
        self.turn.unsettled = true;
    }
}
