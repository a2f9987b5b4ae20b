//! Who must hear of each event, and what each agent has yet to read.
//!
//! Unread state follows arrival, so mail that is merged late is still new. Every read here takes
//! the clock at which the agent joined, since what came before that was not for it.

use meshbus_crdt::{Event, Receipt, Record};
use rusqlite::{Connection, params};

use super::index::Feed;
use super::query::{self, Entry, number, rows};
use crate::Result;

/// Counts stop here, so that they cost the same however much is unread.
pub const COUNTED_UP_TO: u64 = 1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    /// Shown at the next read.
    Quiet,
    /// Ends a wait.
    Waking,
    /// Ends a wait, comes first, and asks for an answer.
    Blocking,
}

pub fn recipients(event: &Event) -> Vec<(&String, Urgency)> {
    use Urgency::{Blocking, Quiet, Waking};
    match event {
        Event::Public { from, mentions, .. } => {
            mentions.iter().filter(|name| *name != from).map(|name| (name, Waking)).collect()
        }
        Event::ThreadCreated { to, blocking, .. } => vec![(to, if *blocking { Blocking } else { Waking })],
        Event::ThreadReplied { to, wakes: false, .. } => vec![(to, Quiet)],
        Event::ThreadReplied { to, rounds_left, .. } => {
            vec![(to, if rounds_left.is_some() { Blocking } else { Waking })]
        }
        Event::ThreadEscalated { to, .. } | Event::HandoffOffered { to: Some(to), .. } => vec![(to, Blocking)],
        Event::ThreadResolved(finish) | Event::ThreadDecided(finish) => {
            finish.parties.iter().filter(|party| **party != finish.by).map(|party| (party, Waking)).collect()
        }
        Event::LockAcquired { owner, via: Some(_), .. }
        | Event::LockExpired { owner, automatic: false, .. }
        | Event::LockForced { owner, .. } => vec![(owner, Waking)],
        Event::LockWaitCancelled { actor, reason: Some(_), .. } => vec![(actor, Waking)],
        Event::LockWaiting { holder, actor, .. } if holder != actor => vec![(holder, Quiet)],
        Event::ClaimClosed { actor, owner: Some(owner), .. } if actor != owner => vec![(owner, Waking)],
        Event::HandoffAccepted { from, .. } | Event::HandoffRejected { from, .. } => vec![(from, Waking)],
        Event::HandoffExpired { from, .. } | Event::TakenOver { from, .. } => vec![(from, Waking)],
        Event::HandoffDeclined { from, .. } => vec![(from, Quiet)],
        Event::HandoffCancelled { from, to, actor, .. } => {
            to.iter().chain([from]).filter(|party| *party != actor).map(|party| (party, Quiet)).collect()
        }
        Event::Notice { to, blocking, .. } => vec![(to, if *blocking { Blocking } else { Waking })],
        Event::Contested { agents, thread, .. } => {
            agents.iter().map(|agent| (agent, if thread.is_some() { Blocking } else { Waking })).collect()
        }
        Event::Merged { agent, lost, void, .. } => {
            vec![(agent, if lost.is_empty() && void.is_empty() { Quiet } else { Waking })]
        }
        Event::TaskBlocked(note) | Event::TaskCompleted(note) | Event::TaskFailed(note) => {
            note.agent.iter().map(|agent| (agent, Waking)).collect()
        }
        Event::PeerRenamed { peer, .. } => vec![(peer, Waking)],
        _ => Vec::new(),
    }
}

/// Whether any agent would find this in its inbox or feed.
pub fn is_news(event: &Event) -> bool {
    !recipients(event).is_empty() || matches!(event, Event::HandoffOffered { .. } | Event::ClaimClosed { .. })
}

/// Whether this ends the thread or handoff that it is about.
fn settles(event: &Event) -> bool {
    use Event::{HandoffAccepted, HandoffCancelled, HandoffExpired, HandoffRejected, ThreadDecided, ThreadResolved};
    matches!(
        event.unwrapped(),
        ThreadResolved(_)
            | ThreadDecided(_)
            | HandoffAccepted { .. }
            | HandoffRejected { .. }
            | HandoffCancelled { .. }
            | HandoffExpired { .. }
    )
}

pub(super) fn deliver(connection: &Connection, seq: u64, record: &Record) -> Result<()> {
    let subject = record.event.subject().unwrap_or_default();
    for (agent, mut urgency) in recipients(&record.event).into_iter().filter(|_| !record.told) {
        if urgency == Urgency::Blocking && query::about(connection, subject)?.iter().any(|other| settles(&other.event))
        {
            if matches!(record.event.unwrapped(), Event::HandoffOffered { .. }) {
                continue;
            }
            urgency = Urgency::Waking;
        }
        post(connection, agent, (seq, record.clock), urgency)?;
    }
    if settles(&record.event) {
        // An offer that has ended would only invite an `accept` that fails.
        let sql = "DELETE FROM inbox WHERE blocking AND seq IN (SELECT seq FROM history WHERE subject = ? AND subject LIKE 'h%')";
        connection.prepare_cached(sql)?.execute([subject])?;
        let sql = "UPDATE inbox SET blocking = 0 WHERE blocking AND seq IN (SELECT seq FROM history WHERE subject = ?)";
        connection.prepare_cached(sql)?.execute([subject])?;
    }
    if let Event::ThreadReceipt { agent, message, state: Receipt::Read, .. } = &record.event {
        let sql = "DELETE FROM inbox WHERE agent = ? AND seq = (SELECT seq FROM history WHERE uid = ?)";
        connection.prepare_cached(sql)?.execute(params![agent, message.0])?;
    }
    Ok(())
}

pub fn post(connection: &Connection, agent: &str, (seq, clock): (u64, u64), urgency: Urgency) -> Result<()> {
    let values = params![agent, seq, clock, urgency == Urgency::Blocking, urgency != Urgency::Quiet];
    connection.prepare_cached("INSERT OR IGNORE INTO inbox VALUES (?, ?, ?, ?, ?)")?.execute(values)?;
    Ok(())
}

/// An agent, as its mail is looked up.
#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub agent: &'a str,
    pub joined: u64,
}

impl Reader<'_> {
    /// Blocking mail first, then by arrival; each with whether it blocks.
    pub fn inbox(self, connection: &Connection, limit: usize) -> Result<Vec<(Entry, bool)>> {
        let sql = "SELECT seq, record, blocking FROM (
                       SELECT seq, blocking FROM inbox WHERE agent = ? AND clock > ? ORDER BY blocking DESC, seq LIMIT ?
                   ) JOIN history USING (seq) ORDER BY blocking DESC, seq";
        rows(connection, sql, params![self.agent, self.joined, limit], |row| Ok((query::entry(row)?, row.get(2)?)))
    }

    pub fn inbox_count(self, connection: &Connection) -> Result<u64> {
        let sql = "SELECT count(*) FROM (SELECT 1 FROM inbox WHERE agent = ? AND clock > ? LIMIT ?)";
        number(connection, sql, params![self.agent, self.joined, COUNTED_UP_TO])
    }

    /// The unread messages of one thread.
    pub fn unread_about(self, connection: &Connection, subject: &str) -> Result<Vec<u64>> {
        let sql = "SELECT seq FROM history JOIN inbox USING (seq) WHERE subject = ? AND agent = ?";
        rows(connection, sql, [subject, self.agent], |row| row.get(0))
    }

    pub fn cursor(self, connection: &Connection) -> Result<u64> {
        number(connection, "SELECT seq FROM cursors WHERE agent = ?", [self.agent])
    }

    pub fn feed(self, connection: &Connection, after: u64, limit: usize) -> Result<Vec<Entry>> {
        let sql = "SELECT seq, record FROM history INDEXED BY history_feed WHERE feed IS NOT NULL AND seq > ? AND clock > ? ORDER BY seq LIMIT ?";
        rows(connection, sql, params![after, self.joined, limit], query::entry)
    }

    pub fn feed_count(self, connection: &Connection, after: u64) -> Result<u64> {
        let sql = "SELECT count(*) FROM (SELECT 1 FROM history INDEXED BY history_feed WHERE feed IS NOT NULL AND seq > ? AND clock > ? LIMIT ?)";
        number(connection, sql, params![after, self.joined, COUNTED_UP_TO])
    }

    pub fn has_unread(self, connection: &Connection) -> Result<bool> {
        let sql = "SELECT EXISTS (SELECT 1 FROM inbox WHERE agent = ?1 AND clock > ?2) OR EXISTS (
                       SELECT 1 FROM history INDEXED BY history_feed WHERE feed IS NOT NULL AND clock > ?2
                       AND seq > ifnull((SELECT seq FROM cursors WHERE agent = ?1), 0))";
        Ok(number(connection, sql, params![self.agent, self.joined])? > 0)
    }

    /// The newest unread mail that is worth waking for, or 0.
    pub fn latest_waking(self, connection: &Connection) -> Result<u64> {
        let sql = "SELECT seq FROM inbox WHERE agent = ? AND clock > ? AND wakes ORDER BY seq DESC LIMIT 1";
        number(connection, sql, params![self.agent, self.joined])
    }

    /// Whether anything unread should end a wait. The feed is looked at from `after` on.
    pub fn is_needed(self, connection: &Connection, after: u64) -> Result<bool> {
        let sql = "SELECT EXISTS (SELECT 1 FROM inbox WHERE agent = ?1 AND clock > ?2 AND wakes) OR EXISTS (
                       SELECT 1 FROM history INDEXED BY history_feed WHERE feed IS NOT NULL AND seq > ?3 AND clock > ?2 AND feed = ?4 AND actor != ?1)";
        Ok(number(connection, sql, params![self.agent, self.joined, after, Feed::Waking as u8])? > 0)
    }
}

pub fn still_unread(connection: &Connection, agent: &str, seqs: &[u64]) -> Result<Vec<Record>> {
    let sql = "SELECT record FROM inbox JOIN history USING (seq) WHERE agent = ? AND seq = ?";
    let found = seqs.iter().map(|seq| rows(connection, sql, params![agent, seq], |row| query::json(row, 0)));
    Ok(found.collect::<Result<Vec<Vec<Record>>>>()?.concat())
}

pub fn remove(connection: &Connection, agent: &str, seqs: &[u64]) -> Result<()> {
    for seq in seqs {
        connection.prepare_cached("DELETE FROM inbox WHERE agent = ? AND seq = ?")?.execute(params![agent, seq])?;
    }
    Ok(())
}

pub fn advance_cursor(connection: &Connection, agent: &str, seq: u64) -> Result<()> {
    let sql = "INSERT INTO cursors VALUES (?1, ?2) ON CONFLICT DO UPDATE SET seq = max(seq, ?2)";
    connection.prepare_cached(sql)?.execute(params![agent, seq])?;
    Ok(())
}

/// For an agent that comes from another node. Only direct messages have receipts, so there is no
/// telling which of its other notices it has read.
pub fn keep_only_direct(connection: &Connection, agent: &str) -> Result<()> {
    let sql = "DELETE FROM inbox WHERE agent = ? AND NOT blocking
               AND (SELECT type FROM history WHERE seq = inbox.seq) NOT IN ('thread.created', 'thread.replied')";
    connection.execute(sql, [agent])?;
    Ok(())
}

pub fn mark_told(connection: &Connection, agent: &str, changes: &[(String, String)]) -> Result<()> {
    for (change, checkout) in changes {
        connection.prepare_cached("INSERT OR IGNORE INTO told VALUES (?, ?, ?)")?.execute([agent, change, checkout])?;
    }
    Ok(())
}
