//! The bus's standing ticket, which any member redeems. It is here so that all agree on when it ends.

use meshbus_crdt::Event;
use meshbus_net::{NodeId, Pass, Refusal};
use serde::{Deserialize, Serialize};

use super::{Ledger, Outcome};
use crate::Result;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Standing {
    pass: Pass,
    issuer: NodeId,
    /// In Unix milliseconds, since ledger time stands still while the voters are off.
    expires: Option<u64>,
}

impl Ledger {
    /// With its issuer, unless that was removed.
    pub fn standing_ticket(&self) -> Option<(Pass, NodeId)> {
        let ticket = self.standing_ticket.as_ref()?;
        Some((ticket.pass, self.member(self.heir_of(ticket.issuer))?.id))
    }

    pub fn honours(&self, pass: Pass, wall: u64) -> Result<(), Refusal> {
        self.standing_ticket().filter(|(standing, _)| *standing == pass).ok_or(Refusal::Unknown)?;
        let has_expired =
            self.standing_ticket.as_ref().and_then(|ticket| ticket.expires).is_some_and(|end| end <= wall);
        if has_expired { Err(Refusal::Expired) } else { Ok(()) }
    }

    pub(super) fn issue_ticket(&mut self, issuer: NodeId, pass: Pass, expires: Option<u64>) -> Result<Outcome> {
        self.require_member(issuer)?;
        self.revoke_ticket(issuer, None);
        self.standing_ticket = Some(Standing { pass, issuer, expires });
        self.emit(Event::TicketIssued { node: issuer.to_string() });
        Ok(Outcome::Done)
    }

    pub(super) fn revoke_ticket(&mut self, by: NodeId, only: Option<Pass>) -> Outcome {
        if self.standing_ticket.take_if(|ticket| only.is_none_or(|pass| pass == ticket.pass)).is_some() {
            self.emit(Event::TicketRevoked { node: by.to_string() });
        }
        Outcome::Done
    }
}
