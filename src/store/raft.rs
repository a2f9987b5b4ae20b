//! Consensus's log, vote and snapshot in SQLite.

use std::io;

use meshbus_net::consensus::{Disk, Write};
use rusqlite::{Connection, params};

use super::database::{Database, get_bytes, put_bytes};
use crate::Result;

fn state_key(key: &str) -> String {
    format!("raft.{key}")
}

fn apply(connection: &Connection, write: &Write) -> Result<()> {
    match write {
        Write::Append { index, entry } => connection
            .prepare_cached("INSERT OR REPLACE INTO raft_log VALUES (?, ?)")?
            .execute(params![index, entry])?,
        Write::Truncate { from } => connection.execute("DELETE FROM raft_log WHERE position >= ?", [from])?,
        Write::Purge { through } => connection.execute("DELETE FROM raft_log WHERE position <= ?", [through])?,
        Write::Set { key, value } => return put_bytes(connection, &state_key(key), value),
    };
    Ok(())
}

/// Forgets the log, the vote and the snapshot. Only a new id or a new generation makes that safe.
pub fn forget_consensus(connection: &Connection) -> Result<()> {
    Ok(connection.execute_batch("DELETE FROM raft_log; DELETE FROM state WHERE key LIKE 'raft.%';")?)
}

impl Disk for Database {
    fn entries(&self) -> io::Result<Vec<Vec<u8>>> {
        let all = |connection: &Connection| {
            super::query::rows(connection, "SELECT entry FROM raft_log ORDER BY position", [], |row| row.get(0))
        };
        self.read(all).map_err(io::Error::other)
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.read(|connection| get_bytes(connection, &state_key(key))).map_err(io::Error::other)
    }

    fn write(&self, writes: &[Write]) -> io::Result<()> {
        Self::write(self, |connection| writes.iter().try_for_each(|write| apply(connection, write)))
            .map_err(io::Error::other)
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;
    use std::ops::RangeBounds;
    use std::sync::Arc;

    use futures::future::BoxFuture;
    use meshbus_net::consensus::{Applier, Log, Machine, Types};
    use openraft::storage::{IOFlushed, RaftLogStorage};
    use openraft::testing::log::{StoreBuilder, Suite};
    use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
    use openraft::{LogState, RaftLogReader, StorageError};

    use super::*;

    struct Blank;

    impl Machine for Blank {
        fn apply(&self, _: u64, _: u64, _: &[u8]) -> io::Result<()> {
            Ok(())
        }

        fn snapshot(&self) -> BoxFuture<'static, io::Result<Vec<u8>>> {
            Box::pin(async { Ok(Vec::new()) })
        }

        fn restore(&self, _: &[u8]) -> io::Result<()> {
            Ok(())
        }
    }

    fn open(database: &Arc<Database>) -> Log {
        let (log, worker) = Log::open(database.clone(), Arc::new(|| 0)).unwrap();
        tokio::spawn(worker);
        log
    }

    /// With `from_disk`, every read comes from a log opened afresh, so the suite checks SQLite and not the cache.
    #[derive(Clone)]
    struct Probe {
        log: Log,
        database: Arc<Database>,
        from_disk: bool,
    }

    impl Probe {
        async fn source(&self) -> Log {
            self.log.persist(Vec::new()).await.unwrap();
            if self.from_disk { open(&self.database) } else { self.log.clone() }
        }
    }

    impl RaftLogReader<Types> for Probe {
        async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
            &mut self,
            range: R,
        ) -> io::Result<Vec<EntryOf<Types>>> {
            self.source().await.try_get_log_entries(range).await
        }

        async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
            self.source().await.read_vote().await
        }
    }

    impl RaftLogStorage<Types> for Probe {
        type LogReader = Self;

        async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
            self.source().await.get_log_state().await
        }

        async fn read_committed(&mut self) -> io::Result<Option<LogIdOf<Types>>> {
            self.source().await.read_committed().await
        }

        async fn get_log_reader(&mut self) -> Self {
            self.clone()
        }

        async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
            self.log.save_vote(vote).await
        }

        async fn save_committed(&mut self, committed: Option<LogIdOf<Types>>) -> io::Result<()> {
            self.log.save_committed(committed).await
        }

        async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
        where
            I: IntoIterator<Item = EntryOf<Types>, IntoIter: Send> + Send,
        {
            self.log.append(entries, flushed).await
        }

        async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
            self.log.truncate_after(last).await
        }

        async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
            self.log.purge(last).await
        }
    }

    struct Builder {
        from_disk: bool,
    }

    impl StoreBuilder<Types, Probe, Applier, tempfile::TempDir> for Builder {
        async fn build(&self) -> Result<(tempfile::TempDir, Probe, Applier), StorageError<Types>> {
            let dir = tempfile::tempdir().unwrap();
            let database = Arc::new(Database::open(&dir.path().join("bus.db")).unwrap());
            let log = open(&database);
            Ok((
                dir,
                Probe { log: log.clone(), database, from_disk: self.from_disk },
                Applier::new(Arc::new(Blank), log),
            ))
        }
    }

    #[tokio::test(start_paused = true)]
    async fn passes_openrafts_storage_suite() {
        for from_disk in [false, true] {
            Suite::test_all(Builder { from_disk }).await.unwrap();
        }
    }
}
