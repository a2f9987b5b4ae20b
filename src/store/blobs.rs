//! Large bodies, each in a file named by its SHA-256.

use std::fs;
use std::path::PathBuf;

use data_encoding::HEXLOWER;
use sha2::{Digest, Sha256};

use super::{StoreDir, write_atomically};
use crate::error::Context;
use crate::{Error, Result};

pub fn hash(bytes: &[u8]) -> String {
    HEXLOWER.encode(&Sha256::digest(bytes))
}

/// Hashes come from other nodes, so one is checked before it becomes part of a path.
pub fn path(store: &StoreDir, hash: &str) -> Result<PathBuf> {
    if hash.len() != 64 || !hash.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(Error::invalid(
            format!("{hash:?} is not the hash of a blob"),
            "ask the sender to offer the work again",
        ));
    }
    Ok(store.blobs().join(hash))
}

pub fn put(store: &StoreDir, bytes: &[u8]) -> Result<String> {
    let hash = hash(bytes);
    fs::create_dir_all(store.blobs()).context(format_args!("create {}", store.blobs().display()))?;
    write_atomically(&path(store, &hash)?, bytes)?;
    Ok(hash)
}

pub fn get(store: &StoreDir, hash: &str) -> Result<Vec<u8>> {
    fs::read(path(store, hash)?).context("read the carried work")
}
