//! The one word that lets a new node find an inviter and prove that it was invited.
//!
//! After `bus` and the format digit comes base32 of: bus id, issuer's key, secret, a byte that is 1
//! for a standing ticket, addresses (each after its length; a relay's ends with its key), and four
//! bytes of SHA-256 to catch typing errors.

use std::fmt;
use std::str::FromStr;

use data_encoding::BASE32_NOPAD;
use libp2p::Multiaddr;
use sha2::{Digest, Sha256};

use crate::{BusId, PublicKey, RelayAddress};

const PREFIX: &str = "BUS";
const FORMAT: char = '1';

/// Proves an invitation to the node that issued it.
pub type Secret = [u8; 16];

/// It has no `Debug`, so that its secret cannot reach a log.
#[derive(Clone, PartialEq, Eq)]
pub struct Ticket {
    pub bus: BusId,
    pub issuer: PublicKey,
    pub secret: Secret,
    /// Any member redeems it, any number of times. Otherwise only its issuer does.
    pub standing: bool,
    /// The issuer's.
    pub addresses: Vec<Multiaddr>,
    /// Relays, or members that can be reached, which lead to the issuer.
    pub relays: Vec<RelayAddress>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TicketError {
    #[error("this is not a ticket: tickets start with `bus1`")]
    NotATicket,
    #[error("this ticket was made by a newer version of bus")]
    Newer,
    #[error("the ticket is mistyped or cut short")]
    Damaged,
}

fn checksum(body: &[u8]) -> [u8; 4] {
    *Sha256::digest(body).first_chunk().expect("a digest is longer than a checksum")
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut body = [self.bus.0.as_slice(), &self.issuer.0, &self.secret, &[self.standing.into()]].concat();
        for address in self.addresses.iter().cloned().chain(self.relays.iter().map(RelayAddress::to_multiaddr)) {
            if let Ok(length) = u8::try_from(address.len()) {
                body.push(length);
                body.extend_from_slice(address.as_ref());
            }
        }
        body.extend(checksum(&body));
        f.write_str(&format!("{PREFIX}{FORMAT}{}", BASE32_NOPAD.encode(&body)).to_lowercase())
    }
}

impl FromStr for Ticket {
    type Err = TicketError;

    /// Letter case, line breaks and the quotes that chat programs add make no difference.
    fn from_str(text: &str) -> Result<Self, TicketError> {
        let trimmed = text.trim_matches(|c: char| !c.is_ascii_alphanumeric());
        let text = trimmed.split_whitespace().collect::<String>().to_ascii_uppercase();
        let versioned = text.strip_prefix(PREFIX).ok_or(TicketError::NotATicket)?;
        let Some(encoded) = versioned.strip_prefix(FORMAT) else {
            let newer = versioned.starts_with(|c: char| ('2'..='9').contains(&c));
            return Err(if newer { TicketError::Newer } else { TicketError::NotATicket });
        };
        let bytes = BASE32_NOPAD.decode(encoded.as_bytes()).map_err(|_| TicketError::Damaged)?;
        Self::from_bytes(&bytes).ok_or(TicketError::Damaged)
    }
}

impl Ticket {
    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (body, _) = bytes.split_last_chunk().filter(|(body, sum)| checksum(body) == **sum)?;
        let (bus, rest) = body.split_first_chunk()?;
        let (issuer, rest) = rest.split_first_chunk()?;
        let (secret, rest) = rest.split_first_chunk()?;
        let (&standing, mut rest) = rest.split_first()?;
        let (mut addresses, mut relays) = (Vec::new(), Vec::new());
        while let Some((&length, tail)) = rest.split_first() {
            let (address, tail) = tail.split_at_checked(length.into())?;
            let address = Multiaddr::try_from(address.to_vec()).ok()?;
            match RelayAddress::from_multiaddr(address.clone()) {
                Some(relay) => relays.push(relay),
                None => addresses.push(address),
            }
            rest = tail;
        }
        let (bus, issuer) = (BusId(*bus), PublicKey(*issuer));
        Some(Self { bus, issuer, secret: *secret, standing: standing == 1, addresses, relays })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticket() -> Ticket {
        let addresses =
            vec!["/ip4/127.0.0.1/tcp/8977".parse().unwrap(), "/dns/example.org/udp/1/quic-v1".parse().unwrap()];
        let address = "/ip4/192.0.2.1/tcp/8978".parse().unwrap();
        let relays = vec![RelayAddress { key: crate::NodeKey([4; 32]).public(), address }];
        Ticket { bus: BusId([1; 16]), issuer: PublicKey([2; 32]), secret: [3; 16], standing: true, addresses, relays }
    }

    #[test]
    fn survives_being_pasted() {
        let text = ticket().to_string();
        let wrapped = format!("\u{feff} `{}\r\n  {}`.\n", &text[..40], text[40..].to_uppercase());
        assert!(text.parse::<Ticket>().unwrap() == ticket());
        assert!(wrapped.parse::<Ticket>().unwrap() == ticket());
    }

    #[test]
    fn every_typo_and_truncation_is_caught() {
        let text = ticket().to_string();
        for at in 4..text.len() {
            let mut typo = text.clone();
            typo.replace_range(at..=at, if &text[at..=at] == "a" { "b" } else { "a" });
            assert_eq!(typo.parse::<Ticket>().err(), Some(TicketError::Damaged));
            assert_eq!(text[..at].parse::<Ticket>().err(), Some(TicketError::Damaged));
        }
        assert_eq!("bus2abc".parse::<Ticket>().err(), Some(TicketError::Newer));
        assert_eq!("bob".parse::<Ticket>().err(), Some(TicketError::NotATicket));
    }
}
