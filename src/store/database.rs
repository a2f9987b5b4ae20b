//! The SQLite file: one connection for all writes and others for reads, so a read never waits for an fsync.

use std::path::{Path, PathBuf};

use meshbus_net::codec::{decode, encode};
use parking_lot::Mutex;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, OpenFlags, OptionalExtension, params};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::identity::{STORE_FORMAT, require_known_format};
use crate::{Error, ErrorKind, Result};

/// More than the statements that this program has, so each is prepared once.
const STATEMENTS: usize = 96;

pub struct Database {
    path: PathBuf,
    writer: Mutex<Connection>,
    reader: Mutex<Connection>,
    long_reader: Mutex<Connection>,
    damaged: watch::Sender<bool>,
}

fn connect(path: &Path) -> Result<Connection> {
    let connection = Connection::open(path)?;
    connection.set_prepared_statement_cache_capacity(STATEMENTS);
    // Otherwise a statement is compiled again whenever a value that the planner looked at, such as a limit, is bound.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    // `fullfsync` is what makes a commit durable on macOS. The size limit lets the log shrink after a large sync.
    connection.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = 8388608;",
    )?;
    Ok(connection)
}

/// rusqlite's own transactions compile their `BEGIN` and `COMMIT` each time, which takes longer than most reads.
fn transact<T>(connection: &Connection, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
    let run = |sql| -> Result<usize> { Ok(connection.prepare_cached(sql)?.execute([])?) };
    let outcome = run("BEGIN").and_then(|_| work(connection)).and_then(|value| run("COMMIT").map(|_| value));
    if !connection.is_autocommit() {
        run("ROLLBACK").ok();
    }
    outcome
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
            path: path.into(),
            writer: Mutex::new(writer),
            reader: Mutex::new(connect(path)?),
            long_reader: Mutex::new(connect(path)?),
            damaged: watch::Sender::new(false),
        })
    }

    /// Runs `work` in one transaction, which is on disk when this returns. It blocks.
    pub fn write<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let connection = self.writer.lock();
        let outcome = transact(&connection, work);
        // A long import takes the connection again at once; consensus must get its turn.
        parking_lot::MutexGuard::unlock_fair(connection);
        self.watch(outcome)
    }

    /// [`read`](Self::read) for work that takes long, on a connection of its own.
    pub fn read_long<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        self.watch(transact(&self.long_reader.lock(), work))
    }

    /// Runs `work` on one consistent view.
    pub fn read<T>(&self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        self.watch(transact(&self.reader.lock(), work))
    }

    /// A connection that goes on seeing the database as it is now.
    pub fn frozen_view(&self) -> Result<Connection> {
        let view = Connection::open_with_flags(&self.path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        // A transaction's view is fixed by its first read.
        view.execute_batch("BEGIN").map_err(Into::into).and_then(|()| get_bytes(&view, ""))?;
        Ok(view)
    }

    /// Passes on an outcome, and raises the alarm if it shows damage.
    pub fn watch<T>(&self, outcome: Result<T>) -> Result<T> {
        if outcome.as_ref().is_err_and(|error| error.kind == ErrorKind::Damaged) {
            self.damaged.send_replace(true);
        }
        outcome
    }

    /// Becomes true once any use of the store has found it damaged.
    pub fn damage(&self) -> watch::Receiver<bool> {
        self.damaged.subscribe()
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
    Ok(value.map_err(Error::damaged)?.unwrap_or_default())
}

pub fn put_state(connection: &Connection, key: &str, value: &impl Serialize) -> Result<()> {
    put_bytes(connection, key, &encode(value))
}
