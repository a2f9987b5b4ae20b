//! Keys, and the names of nodes and buses.

use std::fmt;

use data_encoding::HEXLOWER;
use ed25519_dalek::SigningKey;
use libp2p::PeerId;
use libp2p::identity::{self, ed25519};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::{Digest, Sha256};

use crate::Secret;

/// Bytes from the operating system's generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    #[cfg(feature = "simulation")]
    if SEEDED.with_borrow_mut(|seeded| seeded.as_mut().map(|generator| generator.fill(&mut bytes))).is_some() {
        return bytes;
    }
    getrandom::fill(&mut bytes).expect("the operating system has a random generator");
    bytes
}

#[cfg(feature = "simulation")]
thread_local! {
    static SEEDED: std::cell::RefCell<Option<fastrand::Rng>> = const { std::cell::RefCell::new(None) };
}

/// Makes [`random`] predictable on this thread, keys included.
#[cfg(feature = "simulation")]
pub fn seed_this_thread(seed: u64) {
    SEEDED.set(Some(fastrand::Rng::with_seed(seed)));
}

/// Defines fixed-size bytes that are hex in JSON and raw on the wire.
macro_rules! byte_string {
    ($(#[$doc:meta])* $name:ident, $length:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub [u8; $length]);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                HEXLOWER.encode_write(&self.0, f)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                String::json_schema(generator)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if serializer.is_human_readable() {
                    serializer.collect_str(self)
                } else {
                    serializer.serialize_bytes(&self.0)
                }
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                if !deserializer.is_human_readable() {
                    return serde_bytes::deserialize(deserializer).map(Self);
                }
                let bytes = HEXLOWER.decode(String::deserialize(deserializer)?.as_bytes()).map_err(de::Error::custom)?;
                let wrong_length = |_| de::Error::custom(concat!("expected ", $length, " bytes in hex"));
                bytes.try_into().map(Self).map_err(wrong_length)
            }
        }
    };
}

byte_string!(
    /// Names a bus. It is public, and admits nobody.
    BusId, 16
);
byte_string!(
    /// A node's Ed25519 public key.
    PublicKey, 32
);
byte_string!(
    /// The start of a node's public key, which is also its Raft id.
    NodeId, 8
);

byte_string!(
    /// The hash of a ticket's secret. It admits nobody, and earns a short circuit through a relay.
    Pass, 16
);

fn labelled_hash(label: &str, bytes: &[u8]) -> [u8; 16] {
    *Sha256::new().chain_update(label).chain_update(bytes).finalize().first_chunk().expect("a digest is longer")
}

impl BusId {
    /// The id names the founder's key, so whoever knows it can check a chain of admissions.
    pub fn founded_by(founder: PublicKey) -> Self {
        Self(labelled_hash("bus id", &founder.0))
    }
}

impl Pass {
    pub fn of(secret: &Secret) -> Self {
        Self(labelled_hash("bus pass", secret))
    }
}

impl NodeId {
    /// The form that people read and type.
    pub fn short(self) -> String {
        HEXLOWER.encode(&self.0[..4])
    }
}

impl From<u64> for NodeId {
    fn from(number: u64) -> Self {
        Self(number.to_be_bytes())
    }
}

impl PublicKey {
    pub fn id(&self) -> NodeId {
        NodeId(*self.0.first_chunk().expect("a key is longer than an id"))
    }

    pub(crate) fn peer(&self) -> Option<PeerId> {
        Some(identity::PublicKey::from(ed25519::PublicKey::try_from_bytes(&self.0).ok()?).to_peer_id())
    }

    /// An Ed25519 peer id holds its whole key; any other kind of peer cannot be a member.
    pub(crate) fn of_peer(peer: &PeerId) -> Option<Self> {
        let key = identity::PublicKey::try_decode_protobuf(peer.as_ref().digest()).ok()?;
        Some(Self(key.try_into_ed25519().ok()?.to_bytes()))
    }
}

/// A node's secret key. It has no `Debug`, so that it cannot reach a log.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeKey(pub [u8; 32]);

impl NodeKey {
    pub fn generate() -> Self {
        Self(random())
    }

    pub fn signing(&self) -> SigningKey {
        SigningKey::from_bytes(&self.0)
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.signing().verifying_key().to_bytes())
    }

    pub(crate) fn keypair(&self) -> identity::Keypair {
        identity::Keypair::ed25519_from_bytes(self.0).expect("any 32 bytes are a secret key")
    }
}
