//! Claims: the owner and status from the ledger, with the details from the documents.

use super::{Context, Node, unexpected};
use crate::api::{self, ClaimDetails, ClaimStatus, ClaimView, Claimed, Claims, Event, ListClaims, Unclaim};
use crate::ledger::{Act, Claim, Ledger, Outcome, Scopes, scope_targets};
use crate::node::commit::Submitted;
use crate::store::query;
use crate::{Error, Result, text};

impl Node {
    pub(in crate::node) fn claim_views(&self, choose: impl FnOnce(&Ledger) -> Vec<Claim>) -> Result<Vec<ClaimView>> {
        let claims = choose(&self.replica.view());
        if claims.is_empty() {
            return Ok(Vec::new());
        }
        self.database.read(|db| {
            let view = |Claim { name, owner, status, opening, token, .. }| {
                Ok(ClaimView {
                    name,
                    owner,
                    status,
                    provisional: token == 0,
                    token,
                    details: query::claim_details(db, opening)?,
                })
            };
            claims.into_iter().map(view).collect()
        })
    }

    pub(super) fn claim_view(&self, name: &str) -> Result<ClaimView> {
        let claim = self.replica.view().find_claim(name)?.clone();
        Ok(self.claim_views(|_| vec![claim])?.remove(0))
    }

    pub(super) fn scopes(&self, owner: &str) -> Result<Scopes> {
        let owned =
            self.claim_views(|ledger| ledger.open_claims().filter(|claim| claim.owner == owner).cloned().collect())?;
        Ok(owned
            .into_iter()
            .map(|claim| (claim.name, scope_targets(&claim.details.scope)))
            .filter(|(_, paths)| !paths.is_empty())
            .collect())
    }

    pub(super) async fn claim(&self, cx: &Context, request: api::Claim) -> Result<Claimed> {
        let agent = self.identify(&cx.caller)?.name;
        let name = text::label("claim's name", &request.name)?;
        if request.status == Some(ClaimStatus::HandingOff) {
            return Err(Error::invalid("only an offer sets the status handing_off", "use `bus handoff`"));
        }
        let before = self
            .claim_view(&name)
            .ok()
            .filter(|claim| claim.owner == agent)
            .map(|claim| claim.details)
            .unwrap_or_default();
        let details = ClaimDetails {
            note: request.note.unwrap_or_else(|| before.note.clone()),
            scope: request.scope.unwrap_or_else(|| before.scope.clone()),
            waiting_on: request
                .waiting_on
                .map_or(Ok(before.waiting_on.clone()), |other| self.awaited_claim(&name, &other))?,
        };
        text::within("note", &details.note, text::NOTE_BYTES)?;
        text::within("scope", &details.scope, text::NOTE_BYTES)?;
        let act = Act::Claim {
            name: name.clone(),
            status: request.status,
            note: details.note.clone(),
            scope: details.scope.clone(),
        };
        let Submitted { outcome, provisional } = self.act(cx.id, &agent, act).await?;
        let created = match outcome {
            Outcome::Claimed { created } => created,
            other => return Err(unexpected(other)),
        };
        if details != before {
            let Claim { name: claim, opening, .. } = self.replica.view().find_claim(&name)?.clone();
            self.write_once(cx, || Ok(Event::ClaimDescribed { claim, opening, details })).await?;
        }
        let claim = ClaimView { provisional, ..self.claim_view(&name)? };
        Ok(Claimed { overlaps: self.overlaps(&claim)?, claim, created })
    }

    fn awaited_claim(&self, waiting: &str, name: &str) -> Result<Option<String>> {
        if text::trim(name).is_empty() {
            return Ok(None);
        }
        let awaited = self.replica.view().find_claim(name)?.clone();
        if text::fold(&awaited.name) == text::fold(waiting) {
            return Err(Error::invalid("a claim cannot wait on itself", "name another claim; `bus claims` lists them"));
        }
        if !awaited.status.is_open() {
            return Err(Error::invalid(
                format!("{} is closed already ({})", awaited.name, awaited.status),
                "leave out --waiting-on",
            ));
        }
        Ok(Some(awaited.name))
    }

    fn overlaps(&self, claim: &ClaimView) -> Result<Vec<ClaimView>> {
        let mine = scope_targets(&claim.details.scope);
        if mine.is_empty() || !claim.status.is_open() {
            return Ok(Vec::new());
        }
        let mut others = self
            .claim_views(|ledger| ledger.open_claims().filter(|other| other.owner != claim.owner).cloned().collect())?;
        others.retain(|other| {
            scope_targets(&other.details.scope).iter().any(|theirs| mine.iter().any(|path| path.overlaps(theirs)))
        });
        Ok(others)
    }

    pub(super) async fn unclaim(&self, cx: &Context, Unclaim { name, abandoned }: Unclaim) -> Result<Claimed> {
        let status = if abandoned { ClaimStatus::Abandoned } else { ClaimStatus::Done };
        let name = text::label("claim's name", &name)?;
        self.act(cx.id, &self.identify(&cx.caller)?.name, Act::Unclaim { name: name.clone(), status }).await?;
        Ok(Claimed { claim: self.claim_view(&name)?, created: false, overlaps: Vec::new() })
    }

    pub(super) fn list_claims(&self, ListClaims { all }: ListClaims) -> Result<Claims> {
        let choose =
            |ledger: &Ledger| ledger.open_claims().chain(ledger.closed_claims().take_while(|_| all)).cloned().collect();
        Ok(Claims { claims: self.claim_views(choose)?, unconfirmed: self.replica.is_cut_off() })
    }
}
