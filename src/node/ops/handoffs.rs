//! Handoffs and takeovers: the capsule is put together here, and the ledger moves the work.

use super::{Context, Node, unexpected};
use crate::api::*;
use crate::ledger::{Act, Outcome};
use crate::node::commit::Submitted;
use crate::serial::Serial;
use crate::store::index::Kind;
use crate::store::query;
use crate::{Error, ErrorKind, Result, text};

const CHANGES_IN_CAPSULE: usize = 5;
/// A capsule rides in the ledger until its offer ends.
const CAPSULE_BYTES: usize = 64 << 10;

/// Reads a handoff out of its events.
fn fold(records: Vec<Record>) -> Option<Handoff> {
    let mut handoff = None;
    for record in records {
        match (record.event.unwrapped().clone(), &mut handoff) {
            (Event::HandoffOffered { id, claim, from, to, capsule }, _) => {
                handoff = Some(Handoff { id, claim, from, to, status: HandoffStatus::Offered, capsule: *capsule });
            }
            (Event::TakenOver { id, claim, from, to, capsule, .. }, _) => {
                handoff = Some(Handoff {
                    id,
                    claim,
                    from,
                    to: Some(to),
                    status: HandoffStatus::TakenOver,
                    capsule: *capsule,
                });
            }
            (Event::HandoffAccepted { by, .. }, Some(handoff)) => {
                (handoff.status, handoff.to) = (HandoffStatus::Accepted, Some(by))
            }
            (Event::HandoffRejected { .. }, Some(handoff)) => handoff.status = HandoffStatus::Rejected,
            (Event::HandoffCancelled { .. }, Some(handoff)) => handoff.status = HandoffStatus::Cancelled,
            (Event::HandoffExpired { .. }, Some(handoff)) => handoff.status = HandoffStatus::Expired,
            _ => {}
        }
    }
    handoff
}

impl Node {
    /// Adds what the bus knows of the owner's work to what the owner said.
    fn fill_capsule(&self, claim: &ClaimView, mut capsule: Capsule) -> Result<Capsule> {
        let changes = self.database.read(|db| query::changes_by(db, &claim.owner, CHANGES_IN_CAPSULE))?;
        let changes: Vec<Change> = changes.into_iter().filter_map(Change::of).collect();
        if capsule.goal.is_empty() {
            capsule.goal = claim.details.note.clone();
        }
        if capsule.partial {
            let latest = changes
                .last()
                .map(|change| format!("; its last recorded change was {}: {}", change.id, change.summary));
            capsule.current_state =
                format!("{} left it as {}{}", claim.owner, claim.status, latest.unwrap_or_default());
            capsule.blockers.extend(claim.details.waiting_on.iter().map(|other| format!("waiting on {other}")));
        }
        capsule.threads = self.database.read(|db| query::open_threads(db, Some(&claim.owner)))?;
        capsule.changes = changes.into_iter().map(|change| change.id).collect();
        Ok(capsule)
    }

    async fn move_work(&self, cx: &Context, agent: &str, act: Act) -> Result<Moved> {
        let Submitted { outcome, provisional } = self.act(cx.id, agent, act).await?;
        let handoff = match outcome {
            Outcome::Handoff(handoff) => *handoff,
            other => return Err(unexpected(other)),
        };
        let other = if handoff.from == agent { handoff.to.as_ref() } else { Some(&handoff.from) };
        let away = other.is_some_and(|other| self.is_away(other));
        Ok(Moved { handoff, provisional, copied: None, away, delivery: None, lacks: None, stale: Vec::new() })
    }

    pub(super) async fn offer(&self, cx: &Context, Offer { to, claim, capsule }: Offer) -> Result<Moved> {
        let agent = self.identify(&cx.caller)?.name;
        text::body("next step", &capsule.next_action)?;
        text::within(
            "capsule",
            [&*capsule.goal, &capsule.current_state, &capsule.next_action, &capsule.blockers.concat()].concat(),
            CAPSULE_BYTES,
        )?;
        let blob = capsule.wip_patch.as_ref().map(|carried| carried.blob.clone());
        if blob.as_ref().is_some_and(|blob| !self.blobs.has(blob)) {
            return Err(Error::invalid("the carried work is not in this clone's store", "use `bus handoff --patch`"));
        }
        let capsule = self.fill_capsule(&self.claim_view(&claim)?, Capsule { partial: false, ..capsule })?.into();
        let act = Act::Offer { id: self.next_id('h')?, claim, to, capsule, scopes: self.scopes(&agent)? };
        let mut moved = self.move_work(cx, &agent, act).await?;
        if let Some(blob) = blob {
            moved.copied = Some(self.blobs.copied(&blob).await);
        }
        Ok(moved)
    }

    /// The id that a user means. An open offer may be newer than the index.
    fn handoff_id(&self, typed: &str) -> Result<String> {
        let id = Serial::typed('h', typed);
        if self.replica.view().find_offer(&id).is_ok() {
            Ok(id)
        } else {
            self.database.read(|db| query::complete_id(db, 'h', typed))
        }
    }

    pub(super) async fn accept(&self, cx: &Context, Accept { id }: Accept) -> Result<Moved> {
        self.move_work(cx, &self.identify(&cx.caller)?.name, Act::Accept { id: self.handoff_id(&id)? }).await
    }

    pub(super) async fn reject(&self, cx: &Context, Reject { id, reason }: Reject) -> Result<Moved> {
        text::within("reason", &reason, text::NOTE_BYTES)?;
        self.move_work(cx, &self.identify(&cx.caller)?.name, Act::Reject { id: self.handoff_id(&id)?, reason }).await
    }

    pub(super) async fn take_over(&self, cx: &Context, Takeover { claim, reason }: Takeover) -> Result<Moved> {
        text::within("reason", &reason, text::NOTE_BYTES)?;
        let (agent, view) = (self.identify(&cx.caller)?.name, self.claim_view(&claim)?);
        let next_action = format!(
            "Nobody wrote this down. Read the changes and threads above, and look for work that {} did not push.",
            view.owner
        );
        let capsule = self.fill_capsule(&view, Capsule { partial: true, next_action, ..Capsule::default() })?.into();
        let act = Act::Takeover { id: self.next_id('h')?, claim, reason, capsule, scopes: self.scopes(&view.owner)? };
        self.move_work(cx, &agent, act).await
    }

    pub(super) async fn handoff(&self, GetHandoff { id: typed, fetch }: GetHandoff) -> Result<Handoff> {
        self.history.settled().await?;
        let id = self.handoff_id(&typed)?;
        let open = self.replica.view().find_offer(&id).map(|offer| offer.handoff.clone()).ok();
        let handoff =
            open.map_or_else(|| self.database.read(|db| query::about(db, &id)).map(fold), |open| Ok(Some(open)))?;
        let handoff = handoff.ok_or_else(|| {
            Error::not_found(format!("no handoff is called {typed:?}"), "`bus status` lists the latest ones")
        })?;
        if let Some(carried) = handoff.capsule.wip_patch.as_ref().filter(|_| fetch)
            && !self.blobs.fetch(carried).await
        {
            let hint = format!("try again when the node of {} is back", handoff.from);
            return Err(Error::new(
                ErrorKind::Unreachable,
                format!("no node in reach has the work carried by {id}"),
                hint,
            ));
        }
        Ok(handoff)
    }

    /// The open offers, then the latest others.
    pub(super) fn latest_handoffs(&self, limit: usize) -> Result<Vec<HandoffSummary>> {
        let mut handoffs: Vec<HandoffSummary> =
            self.replica.view().offers().map(|offer| (&offer.handoff).into()).collect();
        self.database.read(|db| {
            for id in query::latest(db, Kind::Handoff, None, limit)?.iter().filter_map(|record| record.event.subject())
            {
                if handoffs.iter().all(|open| open.id != id) {
                    handoffs.extend(fold(query::about(db, id)?).as_ref().map(HandoffSummary::from));
                }
            }
            Ok(handoffs)
        })
    }
}
