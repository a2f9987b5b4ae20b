//! Who owns each piece of work. Notes and scopes are in the documents.

use meshbus_crdt::{ClaimStatus, Event, Uid};
use serde::{Deserialize, Serialize};

use super::{ImportedClaim, Ledger, Outcome, Scopes, Target};
use crate::text::{fold, quote, trim};
use crate::{Error, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub name: String,
    pub owner: String,
    pub status: ClaimStatus,
    /// The command that opened it, which keys its details.
    pub opening: Uid,
    /// The token under which the present owner got it.
    pub token: u64,
    /// The command that gave it to that owner.
    pub grant: Uid,
}

impl Ledger {
    pub fn open_claims(&self) -> impl Iterator<Item = &Claim> {
        self.claims.values()
    }

    pub fn closed_claims(&self) -> impl Iterator<Item = &Claim> {
        self.closed_claims.values()
    }

    /// Open or closed.
    pub fn find_claim(&self, name: &str) -> Result<&Claim> {
        let key = fold(trim(name));
        let found = self.claims.get(&key).or_else(|| self.closed_claims.get(&key));
        found.ok_or_else(|| Error::not_found(format!("no claim is called {name:?}"), "`bus claims --all` lists them"))
    }

    pub fn find_open_claim(&self, name: &str) -> Result<&Claim> {
        let claim = self.find_claim(name)?;
        if !claim.status.is_open() {
            let hint = format!("the name is free: `bus claim {}`", quote(&claim.name));
            return Err(Error::not_found(format!("claim {} is closed ({})", claim.name, claim.status), hint));
        }
        Ok(claim)
    }

    pub fn own_claim(&self, agent: &str, name: &str) -> Result<&Claim> {
        let claim = self.find_open_claim(name)?;
        if claim.owner != agent {
            let Claim { name, owner, status, .. } = claim;
            let hint = format!(
                "ask with `bus say {owner} …`, or if {owner} is gone, `bus takeover {} --reason …`",
                quote(name)
            );
            return Err(Error::conflict(format!("{name} is claimed by {owner} ({status})"), hint));
        }
        Ok(claim)
    }

    pub(super) fn claim(
        &mut self,
        agent: &str,
        name: String,
        status: Option<ClaimStatus>,
        (note, scope): (String, String),
    ) -> Result<Outcome> {
        let key = fold(&name);
        let created = !self.claims.contains_key(&key);
        if created {
            // Reopening one's own claim keeps its details.
            let before = self.closed_claims.remove(&key).filter(|claim| claim.owner == agent);
            let opening = before.map_or(self.turn.id, |claim| claim.opening);
            let (owner, status, token) = (agent.into(), ClaimStatus::Claimed, self.turn.token);
            self.claims
                .insert(key.clone(), Claim { name: name.clone(), owner, status, opening, token, grant: self.turn.id });
            self.emit(Event::ClaimCreated { claim: name.clone(), actor: agent.into(), note, scope });
        }
        let Claim { name, status: before, .. } = self.own_claim(agent, &name)?.clone();
        if let Some(offer) = self.offer_of(&name).filter(|_| status.is_some()) {
            let id = &offer.handoff.id;
            return Err(Error::conflict(
                format!("{name} is on offer as {id}"),
                format!("withdraw it first with `bus reject {id}`"),
            ));
        }
        let status = status.unwrap_or(before);
        if !status.is_open() {
            self.close_claim(agent, &name, status);
        } else if !created || status != before {
            self.set_claim_status(&name, status);
            self.emit(Event::ClaimUpdated { claim: name, actor: agent.into(), status });
        }
        Ok(Outcome::Claimed { created })
    }

    pub(super) fn unclaim(&mut self, agent: &str, name: &str, status: ClaimStatus) -> Result<Outcome> {
        let Claim { name, owner, .. } = self.find_open_claim(name)?.clone();
        if owner != agent {
            self.require_host(agent, &format!("close {name}, which {owner} owns"))?;
        }
        self.cancel_offers(agent, "the claim was closed", |handoff| handoff.claim == name);
        self.close_claim(agent, &name, status);
        Ok(Outcome::Done)
    }

    pub(super) fn import_claims(&mut self, importer: &str, claims: Vec<ImportedClaim>) -> Outcome {
        let (mut added, mut taken) = (0, Vec::new());
        for ImportedClaim { opening, name, owner, status } in claims {
            if self.imported_claims.contains(&opening) {
                continue;
            }
            if self.find_claim(&name).is_ok() {
                taken.push(name);
                continue;
            }
            let owner = if status.is_open() { self.reserve_agent(importer, owner) } else { owner };
            let shelf = if status.is_open() { &mut self.claims } else { &mut self.closed_claims };
            shelf.insert(fold(&name), Claim { name, owner, status, opening, token: self.turn.token, grant: opening });
            self.imported_claims.insert(opening);
            added += 1;
        }
        Outcome::Imported { added, taken }
    }

    pub(super) fn close_claim(&mut self, actor: &str, name: &str, status: ClaimStatus) {
        if let Some((key, claim)) = self.claims.remove_entry(&fold(name)) {
            self.emit(Event::ClaimClosed {
                claim: claim.name.clone(),
                actor: actor.into(),
                status,
                owner: Some(claim.owner.clone()),
            });
            self.closed_claims.insert(key, Claim { status, ..claim });
        }
    }

    pub(super) fn set_claim_status(&mut self, name: &str, status: ClaimStatus) {
        self.claims.entry(fold(name)).and_modify(|claim| claim.status = status);
    }

    pub(super) fn owns_claim(&self, agent: &str, name: &str) -> bool {
        self.claims.get(&fold(name)).is_some_and(|claim| claim.owner == agent && claim.name == name)
    }

    /// The claim of a lock that names none: the one whose scope covers it most narrowly, else the agent's only one.
    pub(super) fn implied_claim(&self, agent: &str, target: &Target, scopes: &Scopes) -> Option<String> {
        let covering = scopes.iter().filter(|(claim, _)| self.owns_claim(agent, claim)).filter_map(|(claim, paths)| {
            Some((paths.iter().filter(|path| path.overlaps(target)).map(|path| path.anchor().len()).max()?, claim))
        });
        covering.max().map(|(_, claim)| claim.clone()).or_else(|| {
            let mut owned = self.open_claims().filter(|claim| claim.owner == agent);
            owned.next().filter(|_| owned.next().is_none()).map(|claim| claim.name.clone())
        })
    }
}
