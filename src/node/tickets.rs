//! The tickets that this node issues. Only the issuer redeems a counted one, so it alone counts the uses.

use std::collections::BTreeSet;
use std::time::Duration;

use meshbus_crdt::Uid;
use meshbus_net::{Pass, PublicKey, Refusal, RelayAddress, Scope, Ticket, random};
use serde::{Deserialize, Serialize};

use super::Node;
use crate::api::{Invitation, Invite, Revoke, Revoked};
use crate::ledger::Op;
use crate::store::put_state;
use crate::{Error, ErrorKind, Result};

pub const STATE: &str = "tickets";
const DEFAULT_TTL: Duration = Duration::from_secs(24 * 3600);
/// A dead ticket is kept this long, so that its holder is told why it no longer works.
const KEPT_FOR: u64 = 30 * 24 * 3600 * 1000;
/// Of the latest tickets, this many earn a circuit through a relay.
const PASSES_OFFERED: usize = 1000;
/// These keep a ticket short enough to paste.
const ADDRESSES_IN_TICKET: usize = 6;
const RELAYS_IN_TICKET: usize = 3;

#[derive(Clone, Serialize, Deserialize)]
struct Issued {
    /// A hash, so the store holds nothing that admits anyone.
    pass: Pass,
    uses: u32,
    /// In Unix milliseconds.
    expires: u64,
    redeemed_by: BTreeSet<PublicKey>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Tickets(Vec<Issued>);

fn milliseconds(ttl: Duration) -> u64 {
    ttl.as_millis().try_into().unwrap_or(u64::MAX)
}

impl Tickets {
    fn issue(&mut self, pass: Pass, uses: u32, ttl: Duration, now: u64) {
        self.0.retain(|issued| now < issued.expires.saturating_add(KEPT_FOR));
        let expires = now.saturating_add(milliseconds(ttl));
        self.0.push(Issued { pass, uses, expires, redeemed_by: BTreeSet::new() });
    }

    /// Takes one use for `key`. The same key may come again, as it does when a reply is lost.
    pub fn redeem(&mut self, pass: Pass, key: PublicKey, now: u64) -> Result<(), Refusal> {
        let issued = self.0.iter_mut().find(|issued| issued.pass == pass).ok_or(Refusal::Unknown)?;
        if issued.redeemed_by.contains(&key) {
            Ok(())
        } else if issued.redeemed_by.len() >= issued.uses as usize {
            Err(Refusal::Used)
        } else if now >= issued.expires {
            Err(Refusal::Expired)
        } else {
            issued.redeemed_by.insert(key);
            Ok(())
        }
    }

    pub fn refund(&mut self, key: &PublicKey) {
        self.0.iter_mut().for_each(|issued| issued.redeemed_by.retain(|other| other != key));
    }
}

impl Node {
    pub(super) async fn save_tickets(&self) -> Result<()> {
        self.offer_passes();
        let tickets = self.tickets.lock().clone();
        self.history.transact(move |db| put_state(db, STATE, &tickets)).await
    }

    /// Dead tickets too, so that their holders can be told why.
    pub(super) fn offer_passes(&self) {
        let mut passes: BTreeSet<Pass> =
            self.replica.confirmed().standing_ticket().map(|(pass, _)| pass).into_iter().collect();
        passes.extend(self.tickets.lock().0.iter().rev().take(PASSES_OFFERED).map(|issued| issued.pass));
        self.transport.set_passes(passes);
    }

    fn new_ticket(&self, standing: bool) -> Ticket {
        let survey = self.transport.survey();
        let mut relays: Vec<RelayAddress> = survey.book.relays.iter().collect();
        relays.sort_by_key(|relay| !survey.relays.contains_key(&relay.key.id()));
        // A member that this node could dial may be one that the newcomer can.
        let dialled =
            self.transport.links().into_iter().filter(|(_, link)| link.route.dialled && link.route.via.is_none());
        let roster = self.transport.roster();
        let mut members: Vec<RelayAddress> = dialled
            .filter_map(|(node, link)| {
                Some(RelayAddress { key: roster.admitted.get(&node)?.key, address: link.route.address })
            })
            .filter(|member| Scope::of(&member.address) != Scope::Loopback)
            .collect();
        members.sort_by_key(|member| Scope::of(&member.address));
        let relays = if relays.is_empty() { members } else { relays };
        let (loopback, outside): (Vec<_>, Vec<_>) =
            survey.addresses.into_iter().partition(|address| Scope::of(address) == Scope::Loopback);
        Ticket {
            bus: self.identity.bus,
            issuer: self.identity.key.public(),
            secret: random(),
            standing,
            addresses: outside.into_iter().take(ADDRESSES_IN_TICKET).chain(loopback).collect(),
            relays: relays.into_iter().take(RELAYS_IN_TICKET).collect(),
        }
    }

    pub(super) async fn invite(&self, Invite { uses, ttl, standing }: Invite) -> Result<Invitation> {
        let (ticket, ttl) = (self.new_ticket(standing), ttl.filter(|ttl| !ttl.is_zero()));
        let pass = Pass::of(&ticket.secret);
        let (uses, ttl) = match (standing, uses) {
            (true, Some(_)) => {
                return Err(Error::invalid("a committed ticket's uses are not counted", "leave out --uses"));
            }
            (false, Some(0)) => {
                return Err(Error::invalid("a ticket with no uses admits nobody", "give --uses 1 or more"));
            }
            (true, None) => {
                let expires = ttl.map(|ttl| self.wall().saturating_add(milliseconds(ttl)));
                self.commit(Uid(random()), Op::IssueTicket { pass, expires }).await?;
                (None, ttl)
            }
            (false, _) => {
                let (uses, ttl) = (uses.unwrap_or(1), ttl.unwrap_or(DEFAULT_TTL));
                self.tickets.lock().issue(pass, uses, ttl, self.wall());
                self.save_tickets().await?;
                (Some(uses), Some(ttl))
            }
        };
        Ok(Invitation { ticket: ticket.to_string(), uses, ttl_seconds: ttl.map(|ttl| ttl.as_secs()) })
    }

    pub(super) async fn revoke(&self, Revoke { ticket }: Revoke) -> Result<Revoked> {
        let ticket = ticket.as_deref().map(crate::client::parse_ticket).transpose()?;
        if let Some(ticket) = ticket.as_ref().filter(|ticket| !ticket.standing && ticket.issuer.id() != self.id) {
            let message = format!("node {} issued this ticket", ticket.issuer.id().short());
            return Err(Error::new(ErrorKind::Ticket, message, "revoke it in that node's clone"));
        }
        let (pass, now) = (ticket.as_ref().map(|ticket| Pass::of(&ticket.secret)), self.wall());
        let is_live = |issued: &Issued| now < issued.expires && issued.redeemed_by.len() < issued.uses as usize;
        let is_meant = |issued: &mut Issued| pass.is_none_or(|pass| pass == issued.pass);
        let counted = self.tickets.lock().0.extract_if(.., is_meant).filter(is_live).count();
        self.save_tickets().await?;
        let standing = self.replica.confirmed().standing_ticket();
        let standing = standing.filter(|(standing, _)| pass.is_none_or(|pass| pass == *standing));
        // Also where this node may have yet to hear of it.
        let may_stand = ticket.map_or(!self.replica.is_cut_off(), |ticket| ticket.standing);
        if standing.is_some() || may_stand {
            self.commit(Uid(random()), Op::RevokeTicket(pass)).await?;
        }
        Ok(Revoked { revoked: counted + usize::from(standing.is_some()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uses_are_counted_by_key_and_end_with_the_ticket() {
        let (mut tickets, key) = (Tickets::default(), |byte| PublicKey([byte; 32]));
        tickets.issue(Pass([1; 16]), 2, Duration::from_secs(1), 0);
        assert_eq!(tickets.redeem(Pass([9; 16]), key(1), 0), Err(Refusal::Unknown));
        assert_eq!(tickets.redeem(Pass([1; 16]), key(1), 999), Ok(()));
        assert_eq!(tickets.redeem(Pass([1; 16]), key(2), 1000), Err(Refusal::Expired));
        assert_eq!(tickets.redeem(Pass([1; 16]), key(2), 0), Ok(()));
        assert_eq!(tickets.redeem(Pass([1; 16]), key(1), 0), Ok(()), "a retry is not another use");
        assert_eq!(tickets.redeem(Pass([1; 16]), key(3), 0), Err(Refusal::Used));
        tickets.refund(&key(2));
        assert_eq!(tickets.redeem(Pass([1; 16]), key(3), 0), Ok(()));
    }
}
