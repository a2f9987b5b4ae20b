//! The queue for locks: first come, first served, and never a cycle of waiting.

use std::collections::{BTreeMap, VecDeque};

use meshbus_crdt::{Event, LockRef, Uid};
use serde::{Deserialize, Serialize};

use super::{Ledger, Outcome, Target};
use crate::{Error, ErrorKind, Result};

const PLACES_PER_AGENT: usize = 32;

/// A request for locks, all or none.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Waiter {
    pub id: Uid,
    pub owner: String,
    /// Each target with the claim that it will belong to.
    pub wanted: Vec<(Target, Option<String>)>,
    pub shared: bool,
    pub note: String,
    pub ttl: u64,
    #[serde(default)]
    pub automatic: bool,
}

impl Waiter {
    pub fn targets(&self) -> impl Iterator<Item = &Target> {
        self.wanted.iter().map(|(target, _)| target)
    }

    pub(super) fn wants(&self, path: &Target) -> bool {
        self.targets().any(|target| target == path || (path.region().is_none() && target.same_path(path)))
    }

    pub(super) fn asks_the_same(&self, other: &Self) -> bool {
        (&self.owner, self.shared, self.wanted.len()) == (&other.owner, other.shared, other.wanted.len())
            && self.targets().all(|target| other.targets().any(|theirs| theirs == target))
    }

    pub fn contends(&self, target: &Target, shared: bool) -> bool {
        !(self.shared && shared) && self.targets().any(|mine| mine.overlaps(target))
    }
}

/// One agent waits for a target that another holds or is queued for.
struct Wait<'a> {
    agent: &'a str,
    target: &'a Target,
    on: &'a str,
}

impl Ledger {
    pub fn queue(&self) -> &[Waiter] {
        &self.queue
    }

    /// The waiters before `place` that a request must let go first. One that is itself waiting for
    /// the requester does not count: holding the requester back would only keep it waiting longer.
    pub fn waiters_against<'a>(
        &'a self,
        request: &'a Waiter,
        place: usize,
    ) -> impl Iterator<Item = (&'a Target, &'a Waiter)> {
        self.queue[..place].iter().filter(|earlier| earlier.owner != request.owner).filter_map(|earlier| {
            let is_new = |target: &&Target| !self.holds(&request.owner, target, request.shared);
            let target = request.targets().filter(is_new).find(|target| earlier.contends(target, request.shared))?;
            self.locks_against(earlier).all(|(_, lock)| lock.owner != request.owner).then_some((target, earlier))
        })
    }

    fn waits_of<'a>(&'a self, request: &'a Waiter, place: usize) -> impl Iterator<Item = Wait<'a>> {
        let holders = self.locks_against(request).map(|(target, lock)| (target, &lock.owner));
        let ahead = self.waiters_against(request, place).map(|(target, waiter)| (target, &waiter.owner));
        holders.chain(ahead).map(|(target, on)| Wait { agent: &request.owner, target, on })
    }

    /// The shortest chain of waits from this request back to its own agent, in words.
    fn cycle(&self, request: &Waiter, place: usize) -> Option<String> {
        let mut reached_by: BTreeMap<&str, Wait> = BTreeMap::new();
        let mut frontier: VecDeque<Wait> = self.waits_of(request, place).filter(|wait| wait.on != wait.agent).collect();
        while let Some(wait) = frontier.pop_front() {
            if wait.on == request.owner {
                let back = |wait: &&Wait| reached_by.get(wait.agent).filter(|_| wait.agent != request.owner);
                let describe = |Wait { agent, target, on }: &Wait| format!("{agent} waits on {on} for {target}");
                let mut steps: Vec<String> = std::iter::successors(Some(&wait), back).map(describe).collect();
                steps.reverse();
                return Some(steps.join(", "));
            }
            if !reached_by.contains_key(wait.on) {
                let theirs = self.queue.iter().enumerate().filter(|(_, waiter)| waiter.owner == wait.on);
                frontier.extend(theirs.flat_map(|(place, waiter)| self.waits_of(waiter, place)));
                reached_by.insert(wait.on, wait);
            }
        }
        None
    }

    /// Asking again for the same targets keeps the place.
    pub(super) fn enqueue(&mut self, request: Waiter, place: Option<usize>) -> Result<Outcome> {
        if let Some(place) = place {
            let id = self.queue[place].id;
            self.queue[place] = Waiter { id, ..request };
            return Ok(Outcome::Queued(id));
        }
        if let Some(cycle) = self.cycle(&request, self.queue.len()) {
            let hint =
                "release what they wait for with `bus unlock`, then ask for everything in one `bus lock … --wait`";
            return Err(Error::new(ErrorKind::Deadlock, format!("waiting would deadlock: {cycle}"), hint));
        }
        if self.queue.iter().filter(|waiter| waiter.owner == request.owner).count() >= PLACES_PER_AGENT {
            let hint = "give some up with `bus unlock PATH`, or wait for several paths in one command";
            return Err(Error::invalid(format!("you already have {PLACES_PER_AGENT} places in the queue"), hint));
        }
        let waiting = |Wait { agent, target, on }| Event::LockWaiting {
            lock: target.reference(),
            actor: agent.into(),
            holder: on.into(),
        };
        let event = self.waits_of(&request, self.queue.len()).next().map(waiting);
        self.turn.events.extend(event);
        let id = request.id;
        self.queue.push(request);
        Ok(Outcome::Queued(id))
    }

    pub(super) fn withdraw(&mut self, reason: Option<String>, which: impl Fn(&Waiter) -> bool) -> Vec<LockRef> {
        let mut withdrawn = Vec::new();
        for waiter in self.queue.extract_if(.., |waiter| which(waiter)) {
            for lock in waiter.targets().map(Target::reference) {
                let (actor, reason) = (waiter.owner.clone(), reason.clone());
                self.turn.events.push(Event::LockWaitCancelled { lock: lock.clone(), actor, reason });
                withdrawn.push(lock);
            }
            self.turn.unsettled = true;
        }
        withdrawn
    }

    /// Grants whatever has become free. A grant or a handoff can close a cycle among those who
    /// were already waiting; the newest of them then loses its place, and is told.
    pub(super) fn settle_queue(&mut self) {
        while std::mem::take(&mut self.turn.unsettled) {
            let mut place = 0;
            while let Some(waiter) = self.queue.get(place) {
                if self.waits_of(waiter, place).next().is_some() {
                    place += 1;
                } else {
                    let waiter = self.queue.remove(place);
                    self.grant(waiter, Some("wait"));
                }
            }
            let holds_or_waits_twice = |waiter: &Waiter| {
                self.locks.owned_by(&waiter.owner).next().is_some()
                    || self.queue.iter().filter(|other| other.owner == waiter.owner).count() > 1
            };
            let suspects = self
                .queue
                .iter()
                .enumerate()
                .rev()
                .filter(|(_, waiter)| !self.turn.unsettled && holds_or_waits_twice(waiter));
            let stuck = suspects.into_iter().find_map(|(place, waiter)| Some((waiter.id, self.cycle(waiter, place)?)));
            if let Some((id, cycle)) = stuck {
                self.withdraw(Some(format!("waiting would deadlock: {cycle}")), |waiter| waiter.id == id);
            }
        }
    }
}
