//! Standing tickets, which any member redeems. They are here so that all agree on when one ends.

use meshbus_crdt::Event;
use meshbus_net::{NodeId, Pass, Refusal};
use serde::{Deserialize, Serialize};

use super::{Ledger, Outcome};
use crate::Result;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Standing {
    issuer: NodeId,
    expires: Option<u64>,
}

impl Ledger {
    /// Those that are not revoked and whose issuers are members, each with its issuer.
    pub fn standing_tickets(&self) -> impl Iterator<Item = (Pass, NodeId)> + '_ {
        let issued = self.standing_tickets.iter().map(|(pass, ticket)| (*pass, self.heir_of(ticket.issuer)));
        issued.filter(|(_, issuer)| self.members.contains_key(issuer))
    }

    pub fn honours(&self, pass: Pass) -> Result<(), Refusal> {
        if self.standing_tickets().all(|(other, _)| other != pass) {
            return Err(Refusal::Unknown);
        }
        if self.standing_tickets[&pass].expires.is_some_and(|end| end <= self.now) {
            Err(Refusal::Expired)
        } else {
            Ok(())
        }
    }

    pub(super) fn issue_ticket(&mut self, issuer: NodeId, pass: Pass, ttl: Option<u64>) -> Result<Outcome> {
        self.require_member(issuer)?;
        self.standing_tickets.insert(pass, Standing { issuer, expires: ttl.map(|ttl| self.now.saturating_add(ttl)) });
        self.emit(Event::TicketIssued { node: issuer.to_string() });
        Ok(Outcome::Done)
    }

    pub(super) fn revoke_tickets(&mut self, by: NodeId, passes: &[Pass]) -> Outcome {
        for pass in passes {
            if self.standing_tickets.remove(pass).is_some() {
                self.emit(Event::TicketRevoked { node: by.to_string() });
            }
        }
        Outcome::Done
    }
}
