//! Files each record where reads will look for it. The result does not depend on the order of arrival.

use meshbus_crdt::{Event, Record, Uid};
use rusqlite::{Connection, OptionalExtension, params};

use super::{get_state, mail, put_state, query};
use crate::Result;
use crate::serial::Serial;
use crate::text::fold;

/// Text that is added to the search index in one transaction, for which consensus waits. It takes about 10 ms.
const SEARCH_SLICE_BYTES: usize = 48 << 10;

/// The lists that commands read. The numbers are stored.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Chat = 1,
    Change = 2,
    Thread = 3,
    Handoff = 4,
    Task = 5,
}

/// News for every agent. The numbers are stored.
#[derive(Clone, Copy)]
pub enum Feed {
    Quiet = 1,
    Waking = 2,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Document,
    /// Applied from the log here, and perhaps in no document yet.
    Ledger,
}

fn kind(event: &Event) -> Option<Kind> {
    match event {
        Event::Public { .. } => Some(Kind::Chat),
        Event::ChangeRecorded { .. } => Some(Kind::Change),
        Event::ThreadCreated { .. } | Event::Contested { thread: Some(_), .. } => Some(Kind::Thread),
        Event::HandoffOffered { .. } | Event::TakenOver { .. } => Some(Kind::Handoff),
        Event::TaskStarted(_) => Some(Kind::Task),
        _ => None,
    }
}

fn actor_and_feed(event: &Event) -> (Option<&str>, Option<Feed>) {
    match event {
        Event::Public { from, .. } | Event::HandoffOffered { from, to: None, .. } => (Some(from), Some(Feed::Waking)),
        Event::ChangeRecorded { actor, .. } | Event::BoardAppended { actor, .. } => (Some(actor), Some(Feed::Quiet)),
        _ => (None, None),
    }
}

/// An import brings its own event log, so its other records are not listed a second time.
fn listed_type<'a>(record: &'a Record, json: &'a str) -> Option<&'a str> {
    match &record.event {
        Event::Imported { original } => original.get("type")?.as_str(),
        event if record.imported || !event.is_listed() => None,
        // serde writes the tag first, and nothing before it is free text.
        _ => json.split_once(r#""type":""#)?.1.split('"').next(),
    }
}

/// Indexes a record, and returns its `seq` if it is new.
pub fn insert(connection: &Connection, record: &Record, source: Source) -> Result<Option<u64>> {
    let json = serde_json::to_string(record).expect("records have string keys only");
    let (actor, feed) = actor_and_feed(&record.event);
    let sql = "INSERT INTO history (uid, clock, type, kind, subject, actor, feed, unshared, record)
               VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING";
    let inserted = connection.prepare_cached(sql)?.execute(params![
        record.uid.0,
        record.clock,
        listed_type(record, &json),
        kind(&record.event).map(|kind| kind as u8),
        record.event.subject(),
        actor,
        feed.filter(|_| !record.imported && !record.told).map(|feed| feed as u8),
        (source == Source::Ledger).then_some(1),
        json,
    ])?;
    if inserted == 0 {
        if source == Source::Document {
            // Two nodes may note the same fact, such as a passed deadline; all keep the earlier note.
            let sql = "UPDATE history SET unshared = NULL, record = iif(?2 < clock, ?3, record), clock = min(clock, ?2)
                       WHERE uid = ?1 AND (unshared IS NOT NULL OR ?2 < clock)";
            connection.prepare_cached(sql)?.execute(params![record.uid.0, record.clock, json])?;
        }
        return Ok(None);
    }
    let seq = connection.last_insert_rowid() as u64;
    derive(connection, seq, record)?;
    if !record.imported {
        mail::deliver(connection, seq, record)?;
    }
    Ok(Some(seq))
}

fn derive(connection: &Connection, seq: u64, record: &Record) -> Result<()> {
    if let Some(serial) =
        kind(&record.event).filter(|kind| *kind != Kind::Task).and(record.event.subject()).and_then(Serial::parse)
    {
        let sql = "INSERT INTO serials VALUES (?1, ?2) ON CONFLICT DO UPDATE SET number = ?2 WHERE ?2 > number";
        connection.prepare_cached(sql)?.execute(params![serial.kind.to_string(), serial.number])?;
    }
    match &record.event {
        Event::Intent { stream, seq: number, .. } => {
            connection
                .prepare_cached("INSERT OR IGNORE INTO intents VALUES (?, ?, ?)")?
                .execute(params![stream.0, number, seq])?;
        }
        Event::ThreadCreated { thread, from, to, blocking: true, .. }
        | Event::Contested { thread: Some(thread), agents: [from, to], .. }
            if !query::is_finished(connection, thread)? =>
        {
            connection
                .prepare_cached("INSERT OR IGNORE INTO open_threads VALUES (?, ?, ?)")?
                .execute([thread, from, to])?;
        }
        Event::ThreadResolved(finish) | Event::ThreadDecided(finish) => {
            connection.prepare_cached("DELETE FROM open_threads WHERE id = ?")?.execute([&finish.thread])?;
            // An import brings its own board, outcomes included.
            if !record.imported {
                post(connection, Uid::derived(&[b"outcome", finish.thread.as_bytes()]), seq, record)?;
            }
        }
        Event::BoardAppended { .. } => post(connection, record.uid, seq, record)?,
        Event::BoardReset { cleared, .. } => {
            let sql = "INSERT INTO board (entry, cleared) VALUES (?, 1) ON CONFLICT DO UPDATE SET cleared = 1";
            for entry in cleared {
                connection.prepare_cached(sql)?.execute([entry.0])?;
            }
        }
        Event::ClaimDescribed { opening, details, .. } => {
            let sql = "INSERT INTO claim_details VALUES (?1, ?2, ?3, ?4)
                       ON CONFLICT DO UPDATE SET clock = ?2, uid = ?3, details = ?4 WHERE (?2, ?3) > (clock, uid)";
            let details = serde_json::to_string(details).expect("plain data");
            connection.prepare_cached(sql)?.execute(params![opening.0, record.clock, record.uid.0, details])?;
        }
        Event::ChangeRecorded { files, commit: Some(_), .. } if !record.imported => {
            for file in files {
                let path = fold(file.trim_end_matches('/'));
                connection
                    .prepare_cached("INSERT OR IGNORE INTO changed_files VALUES (?, ?)")?
                    .execute(params![path, seq])?;
            }
        }
        _ => {}
    }
    Ok(())
}

fn post(connection: &Connection, entry: Uid, seq: u64, record: &Record) -> Result<()> {
    let sql = "INSERT INTO board (entry, seq, clock, uid) VALUES (?1, ?2, ?3, ?4)
               ON CONFLICT DO UPDATE SET seq = ?2, clock = ?3, uid = ?4 WHERE (?3, ?4) < (clock, uid)";
    connection.prepare_cached(sql)?.execute(params![entry.0, seq, record.clock, record.uid.0])?;
    Ok(())
}

/// The words in a record that `search` looks through.
pub fn searchable(event: &Event) -> Option<String> {
    Some(match event {
        Event::Public { body, .. } | Event::ThreadReplied { body, .. } => body.clone(),
        Event::ThreadCreated { topic, body, .. } if body.starts_with(topic.as_str()) => body.clone(),
        Event::ThreadCreated { topic, body, .. } => format!("{topic}\n{body}"),
        Event::ThreadResolved(finish) | Event::ThreadDecided(finish) => finish.summary.clone(),
        Event::BoardAppended { section, text, .. } => format!("{section}: {text}"),
        Event::ChangeRecorded { summary, files, detail, .. } => {
            [summary.as_str(), &files.join(" "), detail.as_deref().unwrap_or_default()].join("\n").trim_end().into()
        }
        _ => return None,
    })
}

/// Adds up to `limit` more records to the text index, and says whether any may be left. Trigrams cost
/// more than the rest of a write, so this runs when the node is idle and before a search.
pub fn extend_search(connection: &Connection, limit: usize) -> Result<bool> {
    let searched: u64 = get_state(connection, "searched")?;
    let mut later = connection.prepare_cached("SELECT seq, record FROM history WHERE seq > ? ORDER BY seq")?;
    let (mut last, mut records, mut bytes) = (searched, 0, 0);
    let mut entries = later.query_map([searched], query::entry)?;
    while records < limit
        && bytes < SEARCH_SLICE_BYTES
        && let Some((seq, record)) = entries.next().transpose()?
    {
        if let Some(text) = searchable(&record.event) {
            connection
                .prepare_cached("INSERT INTO search (rowid, text) VALUES (?, ?)")?
                .execute(params![seq, fold(&text)])?;
            bytes += text.len();
        }
        (last, records) = (seq, records + 1);
    }
    if last > searched {
        put_state(connection, "searched", &last)?;
    }
    Ok(records == limit || bytes >= SEARCH_SLICE_BYTES)
}

pub fn last_serial(connection: &Connection, kind: char) -> Result<u64> {
    let mut statement = connection.prepare_cached("SELECT number FROM serials WHERE kind = ?")?;
    Ok(statement.query_row([kind.to_string()], |row| row.get(0)).optional()?.unwrap_or(0))
}
