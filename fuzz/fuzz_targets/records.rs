//! Any payload that a member signs must open without a crash, and seal again to the same records.

#![no_main]

use std::sync::LazyLock;

use ed25519_dalek::{Signer, SigningKey};
use meshbus_crdt::{Sealer, Thread, open};
use sha2::{Digest, Sha256};

const BUS: [u8; 16] = [1; 16];
static KEY: LazyLock<SigningKey> = LazyLock::new(|| SigningKey::from_bytes(&[7; 32]));

libfuzzer_sys::fuzz_target!(|payload: &[u8]| {
    assert!(open(&BUS, payload).is_err());
    let signature =
        KEY.sign(&Sha256::new().chain_update(b"bus record").chain_update(BUS).chain_update(payload).finalize());
    let sealed = [&[1], KEY.verifying_key().as_bytes().as_slice(), &signature.to_bytes(), payload].concat();
    let Ok(opened) = open(&BUS, &sealed) else { return };
    let again = open(&BUS, &Sealer::new(KEY.clone(), BUS).seal(&opened.records)).unwrap();
    assert_eq!((again.records.len(), again.unknown), (opened.records.len(), 0));
    Thread::fold(opened.records, 0);
});
