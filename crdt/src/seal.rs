//! Signs records and checks them. A sealed value is the one scalar that a document stores:
//! a format byte, the node's public key, its signature, then a JSON array of records.

use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use crate::Record;

const FORMAT: u8 = 1;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SealError {
    #[error("the record is cut short or is not a record")]
    Malformed,
    #[error("the record has format {0}, which this version cannot read")]
    Format(u8),
    #[error("the record's signature does not match")]
    Signature,
}

/// Signs as one node of one bus.
pub struct Sealer {
    key: SigningKey,
    bus: [u8; 16],
}

/// The contents of a sealed value whose signature holds.
#[derive(Debug)]
pub struct Opened {
    pub author: [u8; 32],
    /// Without those of a kind that only a newer version knows.
    pub records: Vec<Record>,
}

impl Sealer {
    pub fn new(key: SigningKey, bus: [u8; 16]) -> Self {
        Self { key, bus }
    }

    /// Records written together share one signature.
    pub fn seal(&self, records: &[Record]) -> Vec<u8> {
        let payload = serde_json::to_vec(records).expect("records have string keys only");
        let signature = self.key.sign(&digest(&self.bus, &payload));
        [&[FORMAT], self.key.verifying_key().as_bytes().as_slice(), &signature.to_bytes(), &payload].concat()
    }
}

/// Checks a sealed value. A signature made for another bus does not hold here.
pub fn open(bus: &[u8; 16], sealed: &[u8]) -> Result<Opened, SealError> {
    let (&format, rest) = sealed.split_first().ok_or(SealError::Malformed)?;
    if format != FORMAT {
        return Err(SealError::Format(format));
    }
    let (author, rest) = rest.split_first_chunk::<32>().ok_or(SealError::Malformed)?;
    let (signature, payload) = rest.split_first_chunk::<64>().ok_or(SealError::Malformed)?;
    VerifyingKey::from_bytes(author)
        .and_then(|key| key.verify_strict(&digest(bus, payload), &Signature::from_bytes(signature)))
        .map_err(|_| SealError::Signature)?;
    let raw: Vec<&RawValue> = serde_json::from_slice(payload).map_err(|_| SealError::Malformed)?;
    let records: Vec<Record> = raw.iter().filter_map(|json| serde_json::from_str(json.get()).ok()).collect();
    Ok(Opened { author: *author, records })
}

fn digest(bus: &[u8; 16], payload: &[u8]) -> [u8; 32] {
    Sha256::new().chain_update(b"bus record").chain_update(bus).chain_update(payload).finalize().into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Event, Uid};

    fn sealed() -> (Record, Vec<u8>) {
        let event = Event::Public { from: "alice".into(), body: "你好".into(), mentions: vec![] };
        let record = Record::new(Uid([3; 16]), 1, 2, event);
        let sealed = Sealer::new(SigningKey::from_bytes(&[7; 32]), [1; 16]).seal(std::slice::from_ref(&record));
        (record, sealed)
    }

    #[test]
    fn opens_only_on_its_own_bus() {
        let (record, sealed) = sealed();
        assert_eq!(open(&[1; 16], &sealed).unwrap().records, [record]);
        assert_eq!(open(&[2; 16], &sealed).unwrap_err(), SealError::Signature);
    }

    #[test]
    fn any_changed_or_missing_byte_is_refused() {
        let (_, sealed) = sealed();
        for at in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[at] ^= 1;
            assert!(open(&[1; 16], &changed).is_err(), "byte {at}");
            assert!(open(&[1; 16], &sealed[..at]).is_err(), "length {at}");
        }
    }
}
