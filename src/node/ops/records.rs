//! Change records, the audit log, search and import.

use std::time::Duration;

use rusqlite::Connection;

use super::{Context, Interrupted, Node, unexpected};
use crate::api::*;
use crate::ledger::{Act, Outcome};
use crate::store::index::Kind;
use crate::store::query::{self, Before};
use crate::{Error, ErrorKind, Result, text};

const LOG_SHOWN: usize = 20;
const EVENTS_SHOWN: usize = 30;
const HITS_SHOWN: usize = 20;
/// The most that one request reads; clients ask for more page by page.
const PAGE: usize = 1000;
const FOLLOW_PATIENCE: Duration = Duration::from_secs(300);
const FILES_RECORDED: usize = 10_000;

impl Node {
    /// Reads backwards, and says where to go on from if there is more.
    pub(super) fn page(
        &self,
        limit: usize,
        read: impl FnOnce(&Connection, usize) -> Result<Vec<Record>>,
    ) -> Result<(Vec<Record>, Before)> {
        let limit = limit.min(PAGE);
        let mut records = self.database.read(|db| read(db, limit + 1))?;
        let more = records.len() > limit;
        records.truncate(limit);
        let earlier = records.last().filter(|_| more).map(Record::order);
        Ok((records, earlier))
    }

    pub(super) async fn done(
        &self,
        cx: &Context,
        Done { summary, files, commit, branch, detail }: Done,
    ) -> Result<Change> {
        text::body("summary", &summary)?;
        text::within("summary", &summary, text::NOTE_BYTES)?;
        text::within("detail", detail.as_deref().unwrap_or_default(), text::MESSAGE_BYTES)?;
        text::within("branch's name", branch.as_deref().unwrap_or_default(), text::NOTE_BYTES)?;
        let commit = commit.map(|commit| text::label("commit", &commit)).transpose()?;
        if files.len() > FILES_RECORDED {
            let message = format!("{} files are over the limit of {FILES_RECORDED} in one record", files.len());
            return Err(Error::invalid(message, "name their directories with --files"));
        }
        let actor = self.active_agent(cx).await?.name;
        let (author, detail) = (actor.clone(), detail.filter(|detail| !detail.is_empty()));
        let record = self
            .write_once(cx, || {
                Ok(Event::ChangeRecorded { id: self.next_id('c')?, actor, summary, files, commit, branch, detail })
            })
            .await?;
        // The record stands, and locks that could not be released run out by themselves.
        self.end_edits(cx, &author, false).await.ok();
        Change::of(record).ok_or_else(|| unexpected(Outcome::Done))
    }

    pub(super) fn log(&self, GetLog { id, limit, before }: GetLog) -> Result<Log> {
        let (records, earlier) = match &id {
            Some(typed) => (self.database.read(|db| query::about(db, &query::complete_id(db, 'c', typed)?))?, None),
            None => {
                self.page(limit.unwrap_or(LOG_SHOWN), |db, limit| query::latest(db, Kind::Change, before, limit))?
            }
        };
        let changes: Vec<Change> = records.into_iter().filter_map(Change::of).collect();
        match id.filter(|_| changes.is_empty()) {
            Some(id) => Err(Error::not_found(format!("no change record is called {id:?}"), "`bus log` lists them")),
            None => Ok(Log { changes, earlier }),
        }
    }

    pub(super) async fn events(&self, GetEvents { prefix, limit, before }: GetEvents) -> Result<Events> {
        self.history.settled().await?;
        let mut cursor = 0;
        let (records, earlier) = self.page(limit.unwrap_or(EVENTS_SHOWN), |db, limit| {
            cursor = query::last_seq(db)?;
            query::events(db, &text::fold(text::trim(&prefix)), before, limit)
        })?;
        Ok(Events { events: records.into_iter().rev().map(EventLine::from).collect(), earlier, cursor })
    }

    pub(super) async fn follow_events(
        &self,
        cx: &Context,
        FollowEvents { prefix, mut cursor }: FollowEvents,
    ) -> Result<Events> {
        let prefix = text::fold(text::trim(&prefix));
        let next = || {
            self.database.read(|db| {
                let entries = query::events_after(db, &prefix, cursor, PAGE)?;
                cursor = entries.last().map_or_else(|| query::last_seq(db), |(seq, _)| Ok(*seq))?;
                Ok((!entries.is_empty()).then_some(entries))
            })
        };
        let entries = match self.wait_for(cx, (None, FOLLOW_PATIENCE), self.history.arrivals(), next).await? {
            Err(Interrupted::Stopping) => {
                return Err(Error::new(ErrorKind::Unreachable, "the node was stopped", "run the command again"));
            }
            found => found.unwrap_or_default(),
        };
        Ok(Events { events: entries.into_iter().map(|(_, record)| record.into()).collect(), earlier: None, cursor })
    }

    pub(super) async fn verify(&self) -> Result<Verified> {
        let authors = self.replica.view().roster().admitted.values().map(|admission| admission.key.0).collect();
        self.database.watch(self.history.verify(authors).await)
    }

    pub(super) async fn search(&self, Search { words, limit }: Search) -> Result<Found> {
        text::body("search", &words)?;
        text::within("search", &words, text::NOTE_BYTES)?;
        self.history
            .search(text::trim(&words).replace('\0', " "), limit.unwrap_or(HITS_SHOWN).min(usize::MAX >> 1))
            .await
    }

    pub(super) async fn import(&self, cx: &Context, Import { records, claims }: Import) -> Result<Imported> {
        let agent = self.active_agent(cx).await?.name;
        let mut fresh = std::collections::BTreeMap::new();
        for (place, record) in records.into_iter().enumerate() {
            if self.database.read(|db| query::by_uid(db, record.uid))?.is_none() {
                fresh.entry(record.uid).or_insert((place, Record { imported: true, ..record }));
            }
        }
        let mut fresh: Vec<(usize, Record)> = fresh.into_values().collect();
        fresh.sort_by_key(|(place, _)| *place);
        let mut imported = Imported { records: fresh.len(), ..Imported::default() };
        self.history.write(fresh.into_iter().map(|(_, record)| record).collect()).await?;
        if !claims.is_empty() {
            claims.iter().try_for_each(|claim| {
                text::label("claim's name", &claim.name).and(text::agent_name(&claim.owner)).map(drop)
            })?;
            match self.act(cx.id, &agent, Act::Import(claims)).await?.outcome {
                Outcome::Imported { added, taken } => (imported.claims, imported.taken) = (added, taken),
                other => return Err(unexpected(other)),
            }
        }
        Ok(imported)
    }
}
