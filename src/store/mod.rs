//! What a node keeps on disk: a few small files, blobs, and one SQLite database.

pub mod blobs;
mod database;
mod dir;
pub mod documents;
mod identity;
pub mod index;
pub mod mail;
pub mod query;
mod raft;
mod settings;

pub use database::{Database, get_state, put_state};
pub use dir::{StoreDir, age, remove_older, write_atomically};
pub use identity::{Fingerprint, Identity, STORE_FORMAT, Trouble, read_json, read_versioned, write_json};
pub use settings::{Remembered, Settings};

pub use raft::forget_consensus;
