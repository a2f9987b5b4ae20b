//! One immutable fact, and the id that makes writing it twice harmless.

use std::fmt;

use data_encoding::HEXLOWER;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::{Digest, Sha256};

use crate::Event;

/// Names one request, command or record across the whole bus.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Uid(pub [u8; 16]);

impl Uid {
    /// The id that every node computes for the same `parts`, so a fact noticed twice is kept once.
    pub fn derived(parts: &[&[u8]]) -> Self {
        let mut hash = Sha256::new();
        for part in parts {
            hash.update((part.len() as u64).to_le_bytes());
            hash.update(part);
        }
        let mut id = [0; 16];
        id.copy_from_slice(&hash.finalize()[..16]);
        Self(id)
    }
}

impl fmt::Display for Uid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        HEXLOWER.encode_write(&self.0, f)
    }
}

impl fmt::Debug for Uid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl schemars::JsonSchema for Uid {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Uid".into()
    }

    fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
        String::json_schema(generator)
    }
}

impl Serialize for Uid {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Uid {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let bytes = HEXLOWER.decode(text.as_bytes()).map_err(de::Error::custom)?;
        let id = bytes.try_into().map_err(|_| de::Error::custom("an id is 32 hex digits"))?;
        Ok(Self(id))
    }
}

/// An event with its identity and its place in history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub uid: Uid,
    /// From [`CausalClock`](crate::CausalClock); decides order.
    pub clock: u64,
    /// The writer's wall clock in Unix milliseconds; only ever displayed.
    pub time: u64,
    pub event: Event,
    /// Brought over from agent-bus: it is history, and news to nobody.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub imported: bool,
    /// It confirms what an [`Event::Notice`] has told already, so it is not mail again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub told: bool,
}

impl Record {
    pub fn new(uid: Uid, clock: u64, time: u64, event: Event) -> Self {
        Self { uid, clock, time, event, imported: false, told: false }
    }

    /// Sorts history the same way on every node. Of two records with one `uid`, the first counts.
    pub fn order(&self) -> (u64, Uid) {
        (self.clock, self.uid)
    }
}
