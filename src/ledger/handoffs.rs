//! Moving a claim with its locks, by offer or by takeover, in one step or not at all.

use std::collections::BTreeSet;

use meshbus_crdt::{Capsule, ClaimStatus, Event};
use serde::{Deserialize, Serialize};

use super::table::{Lock, LockId};
use super::{Claim, Handoff, HandoffStatus, Ledger, Outcome, Scopes};
use crate::serial::Serial;
use crate::text::{fold, quote, span};
use crate::{Error, Result};

const OFFER_LASTS: u64 = 30 * 60_000;
/// After this long without a sign of its owner, anyone may take a claim over.
const ABANDONED_AFTER: u64 = 20 * 60_000;
const ENDINGS_KEPT: usize = 256;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offer {
    pub handoff: Handoff,
    pub expires: u64,
    /// Agents that turned down an offer to anyone.
    declined: BTreeSet<String>,
}

impl Offer {
    pub fn is_open_to(&self, agent: &str) -> bool {
        self.handoff.to.as_ref().map_or(self.handoff.from != agent && !self.declined.contains(agent), |to| to == agent)
    }
}

impl Ledger {
    pub fn offers(&self) -> impl Iterator<Item = &Offer> {
        self.offers.values()
    }

    /// The highest number that a handoff has had.
    pub fn last_handoff(&self) -> u64 {
        self.last_handoff
    }

    pub(super) fn offer_of(&self, claim: &str) -> Option<&Offer> {
        self.offers().find(|offer| offer.handoff.claim == claim)
    }

    pub fn find_offer(&self, id: &str) -> Result<&Offer> {
        self.offers.get(id).ok_or_else(|| match self.ended.iter().find(|(ended, _)| ended == id) {
            Some((_, how)) => {
                Error::conflict(format!("{id} {how}"), "`bus sync` shows the offers that are open to you")
            }
            None => Error::not_found(format!("no open offer is called {id}"), "`bus status` lists the handoffs"),
        })
    }

    /// The offer, if `agent` may take it.
    pub fn acceptable(&self, agent: &str, id: &str) -> Result<&Offer> {
        let offer = self.find_offer(id)?;
        match &offer.handoff.to {
            _ if offer.handoff.from == agent => {
                Err(Error::denied(format!("{id} is your own offer"), format!("`bus reject {id}` withdraws it")))
            }
            Some(to) if to != agent => Err(Error::denied(
                format!("{id} is offered to {to}"),
                format!("ask with `bus say {} …`", offer.handoff.from),
            )),
            _ => Ok(offer),
        }
    }

    /// The locks that go with a claim. One taken before its claim existed is placed now.
    fn locks_of(&self, claim: &Claim, scopes: &Scopes) -> BTreeSet<LockId> {
        let belongs = |lock: &Lock| {
            let named = lock.claim.clone().filter(|name| self.owns_claim(&claim.owner, name));
            lock.pending.is_none()
                && named.or_else(|| self.implied_claim(&claim.owner, &lock.target, scopes)).as_ref()
                    == Some(&claim.name)
        };
        self.locks.owned_by(&claim.owner).filter(|(_, lock)| belongs(lock)).map(|(id, _)| id).collect()
    }

    /// Pairs of a moving lock and one that stays, which could not have different holders.
    fn entangled<'a>(&'a self, moving: &'a BTreeSet<LockId>) -> impl Iterator<Item = (&'a Lock, LockId)> {
        moving.iter().map(|id| self.locks.get(*id)).flat_map(move |lock| {
            let staying = self
                .locks
                .overlapping(&lock.target)
                .filter(move |(id, other)| !moving.contains(id) && other.excludes(&lock.target, lock.shared));
            staying.map(move |(id, _)| (lock, id))
        })
    }

    fn labels(&self, locks: &BTreeSet<LockId>) -> Vec<String> {
        locks.iter().map(|id| self.locks.get(*id).target.to_string()).collect()
    }

    fn pending_in(&self, handoff: &Handoff) -> BTreeSet<LockId> {
        self.locks
            .owned_by(&handoff.from)
            .filter(|(_, lock)| lock.pending.as_ref() == Some(&handoff.id))
            .map(|(id, _)| id)
            .collect()
    }

    fn require_unused(&self, id: &str) -> Result<()> {
        if self.offers.contains_key(id) || self.ended.iter().any(|(ended, _)| ended == id) {
            return Err(Error::conflict(
                format!("another handoff has just taken the id {id}"),
                "run the command again",
            ));
        }
        Ok(())
    }

    pub(super) fn offer(
        &mut self,
        agent: &str,
        id: String,
        claim: &str,
        to: Option<String>,
        capsule: Capsule,
        scopes: &Scopes,
    ) -> Result<Outcome> {
        self.require_unused(&id)?;
        let claim = self.own_claim(agent, claim)?.clone();
        let to = to.map(|name| self.find_agent(&name).map(|to| to.name.clone())).transpose()?;
        if to.as_deref() == Some(agent) {
            return Err(Error::invalid("you cannot hand a claim to yourself", "name another agent, or `anyone`"));
        }
        if let Some(Offer { handoff: Handoff { id, .. }, .. }) = self.offer_of(&claim.name) {
            return Err(Error::conflict(
                format!("{} is already on offer as {id}", claim.name),
                format!("withdraw it with `bus reject {id}`"),
            ));
        }
        let moving = self.locks_of(&claim, scopes);
        if let Some((lock, staying)) = self.entangled(&moving).next() {
            let staying = &self.locks.get(staying).target;
            let hint =
                format!("release it, or add it with `bus lock {} --claim {}`", staying.arguments(), quote(&claim.name));
            return Err(Error::conflict(
                format!("your lock on {staying} is not part of {} but overlaps {}", claim.name, lock.target),
                hint,
            ));
        }
        let capsule = Capsule { locks: self.labels(&moving), ..capsule };
        moving.into_iter().for_each(|lock| self.locks.set_pending(lock, Some(id.clone())));
        self.set_claim_status(&claim.name, ClaimStatus::HandingOff);
        self.count_handoff(&id);
        let handoff =
            Handoff { id, claim: claim.name, from: agent.into(), to, status: HandoffStatus::Offered, capsule };
        let Handoff { id, claim, from, to, capsule, .. } = handoff.clone();
        self.offers.insert(
            id.clone(),
            Offer { handoff: handoff.clone(), expires: self.now + OFFER_LASTS, declined: BTreeSet::new() },
        );
        self.emit(Event::HandoffOffered { id, claim, from, to, capsule: capsule.into() });
        Ok(Outcome::Handoff(handoff.into()))
    }

    pub(super) fn accept(&mut self, agent: &str, id: &str) -> Result<Outcome> {
        let moving = self.pending_in(&self.acceptable(agent, id)?.handoff);
        let handoff = self.end_offer(id, HandoffStatus::Accepted, format!("was accepted by {agent}"));
        let Handoff { id, claim, from, .. } = handoff.clone();
        self.transfer(&claim, &moving, agent);
        self.emit(Event::HandoffAccepted { id, claim, from, by: agent.into(), locks: moving.len() });
        Ok(Outcome::Handoff(Handoff { to: Some(agent.into()), ..handoff }.into()))
    }

    pub(super) fn reject(&mut self, agent: &str, id: &str, reason: String) -> Result<Outcome> {
        let handoff = self.find_offer(id)?.handoff.clone();
        if handoff.from == agent {
            self.cancel_offers(agent, &reason, |handoff| handoff.id == id);
            return Ok(Outcome::Handoff(Handoff { status: HandoffStatus::Cancelled, ..handoff }.into()));
        }
        let Handoff { id, claim, from, to, .. } = self.acceptable(agent, id)?.handoff.clone();
        if to.is_none() {
            self.offers.entry(id.clone()).and_modify(|offer| offer.declined.extend([agent.into()]));
            self.emit(Event::HandoffDeclined { id, claim, from, actor: agent.into(), reason });
            return Ok(Outcome::Handoff(handoff.into()));
        }
        let handoff = self.end_offer(&id, HandoffStatus::Rejected, format!("was rejected by {agent}"));
        self.emit(Event::HandoffRejected { id, claim, from, actor: agent.into(), reason });
        Ok(Outcome::Handoff(handoff.into()))
    }

    pub(super) fn cancel_offers(&mut self, actor: &str, reason: &str, which: impl Fn(&Handoff) -> bool) {
        let ids: Vec<String> =
            self.offers().filter(|offer| which(&offer.handoff)).map(|offer| offer.handoff.id.clone()).collect();
        for id in ids {
            let Handoff { id, claim, from, to, .. } =
                self.end_offer(&id, HandoffStatus::Cancelled, format!("was cancelled by {actor}"));
            self.emit(Event::HandoffCancelled { id, claim, from, to, actor: actor.into(), reason: reason.into() });
        }
    }

    pub(super) fn expire_offers(&mut self) {
        let ids: Vec<String> =
            self.offers().filter(|offer| offer.expires <= self.now).map(|offer| offer.handoff.id.clone()).collect();
        for id in ids {
            let Handoff { id, claim, from, .. } = self.end_offer(&id, HandoffStatus::Expired, "has expired".into());
            self.emit(Event::HandoffExpired { id, claim, from });
        }
    }

    fn end_offer(&mut self, id: &str, status: HandoffStatus, how: String) -> Handoff {
        let handoff = self.offers.remove(id).expect("the caller found the offer").handoff;
        self.pending_in(&handoff).into_iter().for_each(|lock| self.locks.set_pending(lock, None));
        self.set_claim_status(&handoff.claim, ClaimStatus::Working);
        self.remember_ending(id, how);
        self.turn.unsettled = true;
        Handoff { status, ..handoff }
    }

    fn remember_ending(&mut self, id: &str, how: String) {
        self.ended.push_front((id.into(), how));
        self.ended.truncate(ENDINGS_KEPT);
    }

    fn count_handoff(&mut self, id: &str) {
        self.last_handoff = self.last_handoff.max(Serial::parse(id).map_or(0, |serial| serial.number));
    }

    /// The claim and its locks get a new owner, a new token and fresh leases.
    fn transfer(&mut self, claim: &str, locks: &BTreeSet<LockId>, to: &str) {
        let (since, token, grant) = (self.now, self.turn.token, self.turn.id);
        let moved: Vec<Lock> = locks.iter().map(|id| self.locks.remove(*id)).collect();
        for lock in moved {
            // Both agents may have shared one target.
            if let Some((twin, _)) = self.held(to, &lock.target) {
                if self.locks.get(twin).pending.is_some() {
                    continue;
                }
                self.locks.remove(twin);
            }
            self.locks.insert(Lock { owner: to.into(), claim: Some(claim.into()), since, token, grant, ..lock });
        }
        self.claims.entry(fold(claim)).and_modify(|claim| {
            (claim.owner, claim.status, claim.token, claim.grant) = (to.into(), ClaimStatus::Working, token, grant)
        });
        self.turn.unsettled = true;
    }

    pub(super) fn take_over(
        &mut self,
        agent: &str,
        id: String,
        claim: &str,
        reason: String,
        capsule: Capsule,
        scopes: &Scopes,
    ) -> Result<Outcome> {
        self.require_unused(&id)?;
        let claim = self.find_open_claim(claim)?.clone();
        self.require_may_take_over(agent, &claim)?;
        let offer = self.offer_of(&claim.name).map(|offer| offer.handoff.clone());
        let offered = offer.as_ref().map(|handoff| self.pending_in(handoff)).unwrap_or_default();
        let moving = &self.locks_of(&claim, scopes) | &offered;
        self.cancel_offers(agent, "the claim was taken over", |handoff| handoff.claim == claim.name);
        let leftovers: BTreeSet<LockId> = self.entangled(&moving).map(|(_, staying)| staying).collect();
        // Work that was on offer is better than any guess from the history.
        let capsule = Capsule { locks: self.labels(&moving), ..offer.map_or(capsule, |handoff| handoff.capsule) };
        leftovers.into_iter().for_each(|lock| drop(self.release(agent, lock)));
        self.transfer(&claim.name, &moving, agent);
        self.count_handoff(&id);
        self.remember_ending(&id, format!("was a takeover by {agent}"));
        let (from, to, claim) = (claim.owner, agent.to_owned(), claim.name);
        self.emit(Event::TakenOver {
            id: id.clone(),
            claim: claim.clone(),
            from: from.clone(),
            to: to.clone(),
            reason,
            capsule: capsule.clone().into(),
        });
        Ok(Outcome::Handoff(
            Handoff { id, claim, from, to: Some(to), status: HandoffStatus::TakenOver, capsule }.into(),
        ))
    }

    fn require_may_take_over(&self, agent: &str, Claim { name, owner, .. }: &Claim) -> Result<()> {
        if owner == agent {
            return Err(Error::invalid(format!("you already own {name}"), "`bus claims` shows the owners"));
        }
        let holder = &self.agents[owner];
        let quiet = self.now - holder.last_seen;
        if holder.left || quiet > ABANDONED_AFTER || self.outranks(agent, holder) {
            return Ok(());
        }
        let state = if holder.is_online(self.now) {
            "is online".into()
        } else {
            format!("has been quiet for only {}", span(quiet))
        };
        let hint = format!(
            "ask for a handoff with `bus say {owner} …`; anyone may take over after {} of silence",
            span(ABANDONED_AFTER)
        );
        Err(Error::denied(format!("{owner} owns {name}, is senior to you, and {state}"), hint))
    }
}
