//! The SQLite file: one connection for all writes and others for reads, so a read never waits for an fsync.

use std::path::Path;

use meshbus_net::codec::{decode, encode};
use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::identity::{STORE_FORMAT, require_known_format};
use crate::Result;
use crate::error::Context;

/// More than the statements that this program has, so each is prepared once.
const STATEMENTS: usize = 96;

pub struct Database {
    writer: Mutex<Connection>,
    reader: Mutex<Connection>,
    long_reader: Mutex<Connection>,
}

fn connect(path: &Path) -> Result<Connection> {
    let connection = Connection::open(path)?;
    connection.set_prepared_statement_cache_capacity(STATEMENTS);
    // `fullfsync` is what makes a commit durable on macOS. The size limit lets the log shrink after a large sync.
    connection.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = 8388608;",
    )?;
    Ok(connection)
}

impl Database {
    pub fn open(path: &Path) -> Result<Self> {
        let writer = connect(path)?;
        let format: u32 = writer.pragma_query_value(None, "user_version", |row| row.get(0))?;
        require_known_format(format)?;
        if format == 0 {
            writer.execute_batch(&format!(
                "BEGIN; {} PRAGMA user_version = {STORE_FORMAT}; COMMIT;",
                include_str!("schema.sql")
            ))?;
        }
        Ok(Self {
            writer: Mutex::new(writer),
            reader: Mutex::new(connect(path)?),
            long_reader: Mutex::new(connect(path)?),
        })
    }

    /// Runs `work` in one transaction, which is on disk when this returns. It blocks.
    pub fn write<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let mut connection = self.writer.lock();
        let outcome = connection.transaction().map_err(Into::into).and_then(|transaction| {
            let value = work(&transaction)?;
            transaction.commit()?;
            Ok(value)
        });
        // A long import takes the connection again at once; consensus must get its turn.
        parking_lot::MutexGuard::unlock_fair(connection);
        outcome
    }

    /// [`read`](Self::read) for work that takes long, on a connection of its own.
    pub fn read_long<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        work(&*self.long_reader.lock().transaction()?)
    }

    /// Runs `work` on one consistent view.
    pub fn read<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        work(&*self.reader.lock().transaction()?)
    }
}

pub(super) fn get_bytes(connection: &Connection, key: &str) -> Result<Option<Vec<u8>>> {
    Ok(connection
        .prepare_cached("SELECT value FROM state WHERE key = ?")?
        .query_row([key], |row| row.get(0))
        .optional()?)
}

pub(super) fn put_bytes(connection: &Connection, key: &str, value: &[u8]) -> Result<()> {
    let upsert = "INSERT INTO state VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = ?2";
    connection.prepare_cached(upsert)?.execute(params![key, value])?;
    Ok(())
}

/// A value saved with [`put_state`], or its default.
pub fn get_state<T: DeserializeOwned + Default>(connection: &Connection, key: &str) -> Result<T> {
    let value = get_bytes(connection, key)?.map(|bytes| decode(&bytes)).transpose();
    Ok(value.context(format_args!("read `{key}` from the store"))?.unwrap_or_default())
}

pub fn put_state(connection: &Connection, key: &str, value: &impl Serialize) -> Result<()> {
    put_bytes(connection, key, &encode(value))
}
