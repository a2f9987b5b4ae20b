//! Reads tickets, and keeps the committed one in step with `.bus/mesh.json`.

use meshbus_net::{Ticket, TicketError};

use super::Client;
use crate::api::{Invitation, Invite, Revoke, Revoked};
use crate::project::mesh_file::MeshFile;
use crate::{Error, ErrorKind, Result, text};

pub(super) const ASK_AGAIN: &str = "ask a member to run `bus invite`, and copy the whole ticket";

pub(crate) fn parse_ticket(text: &str) -> Result<Ticket> {
    if ["http://", "https://"].iter().any(|scheme| text::fold(text::trim(text)).starts_with(scheme)) {
        return Err(Error::new(
            ErrorKind::Ticket,
            "this is the address of an agent-bus hub, and bus has no hub",
            "on the hub's machine run `bus join --name NAME`, `bus import .bus` and `bus invite`; then here, `bus join TICKET`",
        ));
    }
    text.parse().map_err(|error: TicketError| {
        let hint = match error {
            TicketError::Newer => "upgrade bus",
            TicketError::NotATicket => "to choose a name, use --name; for a ticket, ask a member to run `bus invite`",
            TicketError::Damaged => ASK_AGAIN,
        };
        Error::new(ErrorKind::Ticket, error.to_string(), hint)
    })
}

impl Client {
    /// Makes a ticket. A standing one goes into `.bus/mesh.json`, and ends the one before.
    pub fn invite(&mut self, invite: Invite) -> Result<Invitation> {
        if !invite.standing {
            return self.call(invite);
        }
        let file = self.own_mesh_file()?;
        let invitation = self.call(invite)?;
        MeshFile { ticket: Some(invitation.ticket.clone()), ..file }.write(&self.project)?;
        Ok(invitation)
    }

    /// Revokes one ticket, or with none, this node's and the standing one.
    pub fn revoke(&mut self, revoke: Revoke) -> Result<Revoked> {
        let named = revoke.ticket.as_deref().map(parse_ticket).transpose()?;
        let revoked = self.call(revoke)?;
        let Ok(file) = self.own_mesh_file() else { return Ok(revoked) };
        if let Ok(Some(committed)) = file.ticket()
            && named.is_none_or(|named| named.secret == committed.secret)
        {
            // By name too, which fails without a quorum even on a node that has not heard of it.
            self.call(Revoke { ticket: file.ticket.clone() })?;
            MeshFile { ticket: None, ..file }.write(&self.project)?;
        }
        Ok(revoked)
    }
}
