//! Reads of the index. None walks a document, and each has a bound or an index.

use meshbus_crdt::{ClaimDetails, Event, Record, Thread, Uid};
use rusqlite::types::Type;
use rusqlite::{Connection, Params, Row, params};
use serde::de::DeserializeOwned;

use super::index::Kind;
use crate::Result;
use crate::ledger::Target;
use crate::serial::Serial;
use crate::text::fold;

/// A record with its place in the order of arrival.
pub type Entry = (u64, Record);

pub(super) fn rows<T>(
    connection: &Connection,
    sql: &str,
    parameters: impl Params,
    read: impl FnMut(&Row) -> rusqlite::Result<T>,
) -> Result<Vec<T>> {
    Ok(connection.prepare_cached(sql)?.query_map(parameters, read)?.collect::<Result<_, _>>()?)
}

pub(super) fn json<T: DeserializeOwned>(row: &Row, column: usize) -> rusqlite::Result<T> {
    serde_json::from_str(row.get_ref(column)?.as_str()?)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.into()))
}

pub(super) fn entry(row: &Row) -> rusqlite::Result<Entry> {
    Ok((row.get(0)?, json(row, 1)?))
}

pub(super) fn number(connection: &Connection, sql: &str, parameters: impl Params) -> Result<u64> {
    Ok(rows(connection, sql, parameters, |row| row.get::<_, Option<u64>>(0))?.pop().flatten().unwrap_or(0))
}

fn records(connection: &Connection, sql: &str, parameters: impl Params) -> Result<Vec<Record>> {
    rows(connection, sql, parameters, |row| json(row, 0))
}

pub fn last_seq(connection: &Connection) -> Result<u64> {
    number(connection, "SELECT max(seq) FROM history", [])
}

pub fn last_clock(connection: &Connection) -> Result<u64> {
    number(connection, "SELECT max(clock) FROM history WHERE type IS NOT NULL", [])
}

pub fn by_uid(connection: &Connection, uid: Uid) -> Result<Option<Entry>> {
    Ok(rows(connection, "SELECT seq, record FROM history WHERE uid = ?", [uid.0], entry)?.pop())
}

/// A place in the agreed order; reads go backwards from it.
pub type Before = Option<(u64, Uid)>;

fn bound(before: Before) -> (u64, [u8; 16]) {
    before.map_or((i64::MAX as u64, [0; 16]), |(clock, uid)| (clock, uid.0))
}

/// Newest first.
pub fn latest(connection: &Connection, kind: Kind, before: Before, limit: usize) -> Result<Vec<Record>> {
    let sql =
        "SELECT record FROM history WHERE kind = ? AND (clock, uid) < (?, ?) ORDER BY clock DESC, uid DESC LIMIT ?";
    let (clock, uid) = bound(before);
    records(connection, sql, params![kind as u8, clock, uid, limit])
}

/// The audit log, newest first.
pub fn events(connection: &Connection, prefix: &str, before: Before, limit: usize) -> Result<Vec<Record>> {
    let sql = "SELECT record FROM history INDEXED BY history_order
               WHERE type IS NOT NULL AND (clock, uid) < (?2, ?3) AND substr(type, 1, length(?1)) = ?1
               ORDER BY clock DESC, uid DESC LIMIT ?4";
    let (clock, uid) = bound(before);
    records(connection, sql, params![prefix, clock, uid, limit])
}

/// The audit log in order of arrival, so that a follower misses nothing that is merged late.
pub fn events_after(connection: &Connection, prefix: &str, seq: u64, limit: usize) -> Result<Vec<Entry>> {
    let sql =
        "SELECT seq, record FROM history WHERE seq > ?2 AND substr(type, 1, length(?1)) = ?1 ORDER BY seq LIMIT ?3";
    rows(connection, sql, params![prefix, seq, limit], entry)
}

/// Everything about one thread, handoff or change, in the agreed order.
pub fn about(connection: &Connection, subject: &str) -> Result<Vec<Record>> {
    records(connection, "SELECT record FROM history WHERE subject = ? ORDER BY clock, uid", [subject])
}

/// The id that a user means: the one typed, else the only one with that number.
pub fn complete_id(connection: &Connection, kind: char, typed: &str) -> Result<String> {
    let id = Serial::typed(kind, typed);
    let sql = "SELECT DISTINCT subject FROM history WHERE subject = ?1 OR subject BETWEEN ?1 || 'a' AND ?1 || '{' ORDER BY subject LIMIT 2";
    let mut found: Vec<String> = rows(connection, sql, [&id], |row| row.get(0))?;
    Ok(if found.len() == 1 && id.ends_with(|c: char| c.is_ascii_digit()) { found.remove(0) } else { id })
}

pub fn thread(connection: &Connection, id: &str, now: u64) -> Result<Option<Thread>> {
    Ok(Thread::fold(about(connection, id)?, now))
}

pub(super) fn is_finished(connection: &Connection, thread: &str) -> Result<bool> {
    Ok(about(connection, thread)?
        .iter()
        .any(|record| matches!(record.event, Event::ThreadResolved(_) | Event::ThreadDecided(_))))
}

/// The unfinished blocking threads that `agent` is a party to, or with none, all of them.
pub fn open_threads(connection: &Connection, agent: Option<&str>) -> Result<Vec<String>> {
    let sql = "SELECT id FROM open_threads WHERE ?1 IS NULL OR ?1 IN (opener, addressee) ORDER BY length(id), id";
    rows(connection, sql, [agent], |row| row.get(0))
}

/// The ids of an agent's latest change records, oldest first.
pub fn changes_by(connection: &Connection, agent: &str, limit: usize) -> Result<Vec<Record>> {
    let sql = "SELECT record FROM history WHERE kind = ? AND actor = ? ORDER BY clock DESC, uid DESC LIMIT ?";
    let mut changes = records(connection, sql, params![Kind::Change as u8, agent, limit])?;
    changes.reverse();
    Ok(changes)
}

/// Each standing entry with the id that a reset clears it by, oldest first.
pub fn board(connection: &Connection) -> Result<Vec<(Uid, Record)>> {
    let sql =
        "SELECT entry, record FROM board JOIN history USING (seq) WHERE cleared = 0 ORDER BY board.clock, board.uid";
    rows(connection, sql, [], |row| Ok((Uid(row.get(0)?), json(row, 1)?)))
}

pub fn claim_details(connection: &Connection, opening: Uid) -> Result<ClaimDetails> {
    let found =
        rows(connection, "SELECT details FROM claim_details WHERE opening = ?", [opening.0], |row| json(row, 0));
    Ok(found?.pop().unwrap_or_default())
}

/// Others' latest changes near `target` that `agent` has not been told about. The caller checks globs.
pub fn untold_changes(
    connection: &Connection,
    (agent, checkout): (&str, &str),
    target: &Target,
    limit: usize,
) -> Result<Vec<Entry>> {
    let sql = "SELECT seq, record FROM history WHERE seq IN (
                   SELECT seq FROM changed_files WHERE path = ?2
                   UNION SELECT seq FROM changed_files WHERE path >= ?3 AND path < ?4
               ) AND actor != ?1 AND NOT EXISTS (SELECT 1 FROM told WHERE agent = ?1 AND change = subject AND checkout IN ('', ?6))
               ORDER BY seq DESC LIMIT ?5";
    let anchor = target.anchor();
    // `0` is the character after `/`.
    let (from, to) = if anchor.is_empty() {
        (String::new(), char::MAX.to_string())
    } else {
        (format!("{anchor}/"), format!("{anchor}0"))
    };
    rows(connection, sql, params![agent, anchor, from, to, limit, checkout], entry)
}

/// Each stream's intents after the number that `watermark` gives for it.
pub fn intents_after(connection: &Connection, watermark: impl Fn(Uid) -> u64) -> Result<Vec<Record>> {
    let streams = rows(connection, "SELECT DISTINCT stream FROM intents", [], |row| row.get(0).map(Uid))?;
    let sql = "SELECT record FROM intents JOIN history USING (seq) WHERE stream = ? AND number > ?";
    let found = streams.iter().map(|stream| records(connection, sql, params![stream.0, watermark(*stream)]));
    Ok(found.collect::<Result<Vec<_>>>()?.concat())
}

/// The events after `clock` with which a lock or a claim ended, newest first.
pub fn endings_after(connection: &Connection, clock: u64, limit: usize) -> Result<Vec<Record>> {
    let sql = "SELECT record FROM history INDEXED BY history_order
               WHERE type IS NOT NULL AND clock > ? AND type IN ('lock.released', 'lock.expired', 'lock.force_released', 'claim.closed')
               ORDER BY clock DESC LIMIT ?";
    records(connection, sql, params![clock, limit])
}

/// Ledger events that are in no document, oldest first.
pub fn unshared(connection: &Connection, limit: usize) -> Result<Vec<Record>> {
    records(connection, "SELECT record FROM history WHERE unshared IS NOT NULL ORDER BY seq LIMIT ?", [limit])
}

/// The records that should be in a document, and how many others there are.
pub fn totals(connection: &Connection) -> Result<(Vec<Uid>, u64)> {
    let unshared = number(connection, "SELECT count(*) FROM history WHERE unshared IS NOT NULL", [])?;
    Ok((rows(connection, "SELECT uid FROM history WHERE unshared IS NULL", [], |row| row.get(0).map(Uid))?, unshared))
}

/// The records that hold every one of `words`, newest first.
pub fn search(connection: &Connection, words: &str, limit: usize) -> Result<Vec<Record>> {
    let words: Vec<String> = words.split_whitespace().map(fold).collect();
    // Trigrams narrow the search where they can. Shorter words, as most Chinese ones are, are only checked.
    let long = words.iter().filter(|word| word.chars().count() >= 3);
    let phrases: Vec<String> = long.map(|word| format!("\"{}\"", word.replace('"', "\"\""))).collect();
    let narrowed = if phrases.is_empty() { "?1 = ''" } else { "search MATCH ?1" };
    let sql = format!(
        "SELECT record FROM search JOIN history ON seq = search.rowid
         WHERE {narrowed} AND instr(text, ?4) > 0 AND NOT EXISTS (SELECT 1 FROM json_each(?2) WHERE instr(text, value) = 0)
         ORDER BY search.rowid DESC LIMIT ?3"
    );
    let all = serde_json::to_string(&words).expect("strings");
    let mut found = records(connection, &sql, params![phrases.join(" "), all, limit, words.first()])?;
    found.sort_by_key(|record| std::cmp::Reverse(record.order()));
    Ok(found)
}
