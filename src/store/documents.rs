//! The bytes of the Automerge documents.

use meshbus_crdt::Head;
use rusqlite::{Connection, OptionalExtension, params};

use super::query::rows;
use crate::Result;

/// A document as [`Document::load`](meshbus_crdt::Document::load) takes it.
pub struct Stored {
    pub saved: Option<Vec<u8>>,
    pub changes: Vec<Vec<u8>>,
}

/// Each document, with its heads if they can be known without loading it.
pub fn list(connection: &Connection) -> Result<Vec<(String, Option<Vec<Head>>)>> {
    let sql = "SELECT name, heads FROM documents WHERE name NOT IN (SELECT document FROM changes)
               UNION ALL SELECT DISTINCT document, NULL FROM changes";
    rows(connection, sql, [], |row| {
        let heads: Option<Vec<u8>> = row.get(1)?;
        Ok((row.get(0)?, heads.map(|bytes| bytes.as_chunks().0.to_vec())))
    })
}

pub fn load(connection: &Connection, name: &str) -> Result<Stored> {
    Ok(Stored {
        saved: connection
            .query_row("SELECT saved FROM documents WHERE name = ?", [name], |row| row.get(0))
            .optional()?,
        changes: rows(connection, "SELECT change FROM changes WHERE document = ? ORDER BY seq", [name], |row| {
            row.get(0)
        })?,
    })
}

pub fn add_change(connection: &Connection, name: &str, change: &[u8]) -> Result<()> {
    connection
        .prepare_cached("INSERT INTO changes (document, change) VALUES (?, ?)")?
        .execute(params![name, change])?;
    Ok(())
}

/// Replaces a document's changes with a save that covers them.
pub fn compact(connection: &Connection, name: &str, heads: &[Head], saved: &[u8]) -> Result<()> {
    connection
        .execute("INSERT OR REPLACE INTO documents VALUES (?, ?, ?)", params![name, heads.as_flattened(), saved])?;
    connection.execute("DELETE FROM changes WHERE document = ?", [name])?;
    Ok(())
}
