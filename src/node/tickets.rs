//! The tickets that this node has issued. Only the issuer redeems one, so it alone counts the uses.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use meshbus_crdt::Uid;
use meshbus_net::codec::{decode, encode};
use meshbus_net::{Admission, JoinAttempt, PublicKey, Refusal, Secret, Ticket, random};
use serde::{Deserialize, Serialize};
use tracing::info;

use super::Node;
use crate::api::{Invitation, Invite, Revoke, Revoked};
use crate::ledger::{Op, Profile};
use crate::store::put_state;
use crate::{Error, ErrorKind, Result, text};

pub const STATE: &str = "tickets";
const DEFAULT_TTL: Duration = Duration::from_secs(24 * 3600);
/// A dead ticket is kept this long, so that its holder is told why it no longer works.
const KEPT_FOR: u64 = 30 * 24 * 3600 * 1000;

#[derive(Clone, Serialize, Deserialize)]
struct Issued {
    /// A hash, so the store holds nothing that admits anyone.
    secret: Uid,
    uses: u32,
    /// In Unix milliseconds.
    expires: u64,
    redeemed_by: BTreeSet<PublicKey>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Tickets(Vec<Issued>);

fn hashed(secret: &Secret) -> Uid {
    Uid::derived(&[b"ticket", secret])
}

impl Tickets {
    fn issue(&mut self, secret: &Secret, uses: u32, ttl: Duration, now: u64) {
        self.0.retain(|issued| now < issued.expires.saturating_add(KEPT_FOR));
        let expires = now.saturating_add(ttl.as_millis().try_into().unwrap_or(u64::MAX));
        self.0.push(Issued { secret: hashed(secret), uses, expires, redeemed_by: BTreeSet::new() });
    }

    /// Takes one use for `key`. The same key may come again, as it does when a reply is lost.
    fn redeem(&mut self, secret: &Secret, key: PublicKey, now: u64) -> Result<(), Refusal> {
        let issued = self.0.iter_mut().find(|issued| issued.secret == hashed(secret)).ok_or(Refusal::Unknown)?;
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

    fn refund(&mut self, key: &PublicKey) {
        self.0.iter_mut().for_each(|issued| issued.redeemed_by.retain(|other| other != key));
    }
}

impl Node {
    async fn save_tickets(&self) -> Result<()> {
        let tickets = self.tickets.lock().clone();
        self.history.transact(move |db| put_state(db, STATE, &tickets)).await
    }

    pub(super) async fn invite(&self, Invite { uses, ttl }: Invite) -> Result<Invitation> {
        let (uses, ttl) = (uses.unwrap_or(1), ttl.filter(|ttl| !ttl.is_zero()).unwrap_or(DEFAULT_TTL));
        if uses == 0 {
            return Err(Error::invalid("a ticket with no uses admits nobody", "give --uses 1 or more"));
        }
        let ticket = Ticket {
            bus: self.identity.bus,
            issuer: self.identity.key.public(),
            secret: random(),
            addresses: self.transport.addresses(),
        };
        self.tickets.lock().issue(&ticket.secret, uses, ttl, self.wall());
        self.save_tickets().await?;
        Ok(Invitation { ticket: ticket.to_string(), uses, ttl_seconds: ttl.as_secs() })
    }

    pub(super) async fn revoke(&self, Revoke { ticket }: Revoke) -> Result<Revoked> {
        let ticket = ticket.as_deref().map(crate::client::parse_ticket).transpose()?;
        if let Some(issuer) = ticket.as_ref().map(|ticket| ticket.issuer.id()).filter(|issuer| *issuer != self.id) {
            return Err(Error::new(
                ErrorKind::Ticket,
                format!("node {} issued this ticket", issuer.short()),
                "revoke it in that node's clone",
            ));
        }
        let (secret, now) = (ticket.map(|ticket| hashed(&ticket.secret)), self.wall());
        let is_live = |issued: &Issued| now < issued.expires && issued.redeemed_by.len() < issued.uses as usize;
        let revoked = self
            .tickets
            .lock()
            .0
            .extract_if(.., |issued| secret.is_none_or(|secret| secret == issued.secret))
            .filter(is_live)
            .count();
        self.save_tickets().await?;
        Ok(Revoked { revoked })
    }

    pub(super) async fn answer_join(self: Arc<Self>, JoinAttempt { key, secret, profile, reply }: JoinAttempt) {
        let outcome = self.admit(key, &secret, &profile).await;
        info!(node = %key.id(), refusal = ?outcome.as_ref().err(), "a node asked to join");
        reply.send(outcome).ok();
    }

    async fn admit(&self, key: PublicKey, secret: &Secret, profile: &[u8]) -> Result<Vec<u8>, Refusal> {
        let profile: Profile = decode(profile).map_err(|_| Refusal::Other("the request is malformed".into()))?;
        let name = text::label("node's name", &profile.name).map_err(|error| Refusal::Other(error.message))?;
        self.tickets.lock().redeem(secret, key, self.wall())?;
        let admission = Admission::issue(self.identity.bus, &self.identity.key, key);
        let admitted = async {
            self.save_tickets().await?;
            self.commit(Uid(random()), Op::Admit { admission, profile: Profile { name, ..profile }, replaces: None })
                .await
        };
        if let Err(error) = admitted.await {
            if error.kind != ErrorKind::Unknown && self.replica.view().member(key.id()).is_none() {
                self.tickets.lock().refund(&key);
                self.save_tickets().await.ok();
            }
            return Err(Refusal::Other(format!("the inviter could not admit this node: {error}")));
        }
        let roster = self.replica.view().roster().clone();
        self.transport.extend_roster(roster.clone());
        Ok(encode(&roster))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uses_are_counted_by_key_and_end_with_the_ticket() {
        let (mut tickets, key) = (Tickets::default(), |byte| PublicKey([byte; 32]));
        tickets.issue(&[1; 16], 2, Duration::from_secs(1), 0);
        assert_eq!(tickets.redeem(&[9; 16], key(1), 0), Err(Refusal::Unknown));
        assert_eq!(tickets.redeem(&[1; 16], key(1), 999), Ok(()));
        assert_eq!(tickets.redeem(&[1; 16], key(2), 1000), Err(Refusal::Expired));
        assert_eq!(tickets.redeem(&[1; 16], key(2), 0), Ok(()));
        assert_eq!(tickets.redeem(&[1; 16], key(1), 0), Ok(()), "a retry is not another use");
        assert_eq!(tickets.redeem(&[1; 16], key(3), 0), Err(Refusal::Used));
        tickets.refund(&key(2));
        assert_eq!(tickets.redeem(&[1; 16], key(3), 0), Ok(()));
    }
}
