//! The file that says who a node is.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use meshbus_net::{AddressBook, BusId, NodeId, NodeKey, Roster};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{StoreDir, write_atomically};
use crate::ledger::Profile;
use crate::{Error, ErrorKind, Result};

/// The version of everything in the store's directory.
pub const STORE_FORMAT: u32 = 1;

/// Who the node is, and enough to find the others again even if its database is lost.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    format: u32,
    pub bus: BusId,
    pub key: NodeKey,
    pub founder: bool,
    pub profile: Profile,
    pub roster: Roster,
    pub book: AddressBook,
    pub last_port: Option<u16>,
    /// The number of the last generation that it ran in.
    pub generation: u32,
    /// The database that this key belongs with.
    pub fingerprint: Option<Fingerprint>,
    /// Found while running, and dealt with at the next start.
    pub trouble: Option<Trouble>,
    /// The node that this one takes the place of.
    pub replaces: Option<NodeId>,
}

/// Why a store must not go on under its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trouble {
    /// The original may still be in use.
    Copied,
    /// From a backup, or moved to another file system.
    Restored,
    Damaged,
}

/// Tells a database file from a copy of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    /// The inode and its time of birth. Device numbers change from boot to boot.
    pub file: (u64, Option<SystemTime>),
    pub store: PathBuf,
}

impl Fingerprint {
    /// None if there is no database, or it is empty.
    pub fn of(store: &StoreDir) -> Option<Self> {
        let metadata = fs::metadata(store.database()).ok().filter(|metadata| metadata.len() > 0)?;
        Some(Self { file: (metadata.ino(), metadata.created().ok()), store: fs::canonicalize(store.path()).ok()? })
    }
}

impl Identity {
    pub fn new(bus: BusId, key: NodeKey, profile: Profile, roster: Roster, book: AddressBook) -> Self {
        let founder =
            roster.admitted.get(&key.public().id()).is_some_and(|admission| admission.issuer == admission.key);
        let (last_port, generation, fingerprint, trouble, replaces) = Default::default();
        Self {
            format: STORE_FORMAT,
            bus,
            key,
            founder,
            profile,
            roster,
            book,
            last_port,
            generation,
            fingerprint,
            trouble,
            replaces,
        }
    }

    pub fn read(store: &StoreDir) -> Result<Option<Self>> {
        read_versioned(&store.identity())
    }

    pub fn write(&self, store: &StoreDir) -> Result<()> {
        write_json(&store.identity(), self)
    }

    /// The key to join with: the one from an attempt that may have been admitted, or a new one.
    pub fn joining_key(store: &StoreDir, bus: BusId) -> Result<NodeKey> {
        if let Ok(Some((_, key))) =
            read_json::<(BusId, NodeKey)>(&store.joining_key()).map(|kept| kept.filter(|(of, _)| *of == bus))
        {
            return Ok(key);
        }
        let key = NodeKey::generate();
        write_json(&store.joining_key(), &(bus, &key))?;
        Ok(key)
    }
}

pub(super) fn require_known_format(format: u32) -> Result<()> {
    if format > STORE_FORMAT {
        let message =
            format!("this clone's store has format {format}, and this version of bus reads up to {STORE_FORMAT}");
        return Err(Error::new(ErrorKind::Version, message, "upgrade bus"));
    }
    Ok(())
}

/// Reads a file that has a `format`, which is checked first so that a newer one is not called damaged.
pub fn read_versioned<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    #[derive(Deserialize)]
    struct Format {
        format: u32,
    }
    if let Some(Format { format }) = read_json(path)? {
        require_known_format(format)?;
    }
    read_json(path)
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let damaged = |cause: &dyn std::fmt::Display| {
        let hint = "restore the file, or move its directory aside and join again with a ticket";
        Error::new(ErrorKind::Failed, format!("cannot read {}: {cause}", path.display()), hint)
    };
    match fs::read_to_string(path) {
        Ok(json) => serde_json::from_str(crate::text::trim(&json)).map(Some).map_err(|cause| damaged(&cause)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(damaged(&error)),
    }
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_atomically(path, &serde_json::to_vec(value).expect("plain data"))
}
