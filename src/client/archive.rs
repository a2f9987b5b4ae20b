//! Reads whole histories page by page, and writes them out as Markdown.

use std::fs;
use std::path::Path;

use super::Client;
use crate::Result;
use crate::api::*;
use crate::error::Context;
use crate::store::query::Before;
use crate::text::{local_time, printable};

/// Small enough that the node stays responsive while a long history is read.
const PAGE: usize = 1000;

/// Users' text as a block quote, so that none of it can pass for a heading or another entry.
fn quoted(text: &str) -> String {
    printable(text).replace('<', "&lt;").lines().map(|line| format!("> {line}\n")).collect::<String>() + "\n"
}

fn inline(text: &str) -> String {
    printable(text).replace('<', "&lt;").replace('\n', " ")
}

fn when(time: u64) -> String {
    local_time(time, "%Y-%m-%d %H:%M:%S")
}

fn said(from: &str, time: u64, body: &str) -> String {
    format!("**{from}**, {}\n\n{}", when(time), quoted(body))
}

fn fields(pairs: &[(&str, &str)]) -> String {
    pairs
        .iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(key, value)| format!("- {key}: {}\n", inline(value)))
        .collect::<String>()
        + "\n"
}

fn change_page(Change { id, author, summary, files, commit, branch, detail, time }: Change) -> String {
    let (commit, branch) = (commit.unwrap_or_default(), branch.unwrap_or_default());
    let facts = fields(&[
        ("author", &author),
        ("time", &when(time)),
        ("files", &files.join(", ")),
        ("commit", &commit),
        ("branch", &branch),
    ]);
    format!("## {id}: {}\n\n{facts}{}", inline(&summary), detail.as_deref().map(quoted).unwrap_or_default())
}

fn thread_page(thread: &Thread) -> String {
    let facts = fields(&[("parties", &thread.parties.join(", ")), ("status", &thread.status.to_string())]);
    let messages = thread.messages.iter().map(|message| said(&message.from, message.time, &message.body));
    let outcomes = thread.resolutions.iter().map(|Resolution { by, summary, decided, time }| {
        format!("## {}\n\n{}", if *decided { "Decided" } else { "Resolved" }, said(by, *time, summary))
    });
    format!("# {}: {}\n\n{facts}{}", thread.id, inline(&thread.topic), messages.chain(outcomes).collect::<String>())
}

fn handoff_page(Handoff { id, claim, from, to, status, capsule }: Handoff) -> String {
    let facts = fields(&[
        ("from", &from),
        ("to", to.as_deref().unwrap_or("anyone")),
        ("status", &status.to_string()),
        ("goal", &capsule.goal),
        ("state", &capsule.current_state),
        ("blockers", &capsule.blockers.join(", ")),
        ("next", &capsule.next_action),
        ("locks", &capsule.locks.join(", ")),
    ]);
    format!("## {id}: {}\n\n{facts}", inline(&claim))
}

impl Client {
    /// Reads up to `limit` items, newest first, in as many requests as it takes.
    fn pages<O: Operation, T>(
        &mut self,
        limit: usize,
        request: impl Fn(Option<usize>, Before) -> O,
        mut open: impl FnMut(O::Output) -> (Vec<T>, Before),
    ) -> Result<(Vec<T>, Before)> {
        let (mut items, mut before) = (Vec::new(), None);
        loop {
            let (page, earlier) = open(self.call(request(Some((limit - items.len()).min(PAGE)), before))?);
            items.extend(page);
            before = earlier;
            if before.is_none() || items.len() >= limit {
                return Ok((items, before));
            }
        }
    }

    /// The latest `limit` public messages, however many that is.
    pub fn chat(&mut self, limit: usize) -> Result<Chat> {
        let open = |chat: Chat| (chat.messages.into_iter().rev().collect(), chat.earlier);
        let (mut messages, earlier) = self.pages(limit, |limit, before| GetChat { limit, before }, open)?;
        messages.reverse();
        Ok(Chat { messages, earlier })
    }

    /// The latest `limit` change records, however many that is.
    pub fn log(&mut self, limit: usize) -> Result<Log> {
        let (changes, earlier) =
            self.pages(limit, |limit, before| GetLog { id: None, limit, before }, |log| (log.changes, log.earlier))?;
        Ok(Log { changes, earlier })
    }

    /// The latest `limit` events whose type starts with `prefix`, however many that is.
    pub fn events(&mut self, prefix: &str, limit: usize) -> Result<Events> {
        let mut cursor = None;
        let open = |page: Events| {
            cursor.get_or_insert(page.cursor);
            (page.events.into_iter().rev().collect(), page.earlier)
        };
        let (mut events, earlier) =
            self.pages(limit, |limit, before| GetEvents { prefix: prefix.into(), limit, before }, open)?;
        events.reverse();
        Ok(Events { events, earlier, cursor: cursor.unwrap_or(0) })
    }

    /// Writes the board, chat, changes, claims, handoffs, events and every thread under `dir`.
    pub fn archive(&mut self, dir: impl AsRef<Path>) -> Result<Archived> {
        let board = self.call(GetBoard {})?.sections().into_iter().map(|(section, entries)| {
            format!(
                "## {}\n\n{}",
                inline(&section),
                entries.iter().map(|entry| said(&entry.author, entry.time, &entry.text)).collect::<String>()
            )
        });
        let chat =
            self.chat(usize::MAX)?.messages.into_iter().map(|message| said(&message.from, message.time, &message.body));
        let changes = self.log(usize::MAX)?.changes.into_iter().rev().map(change_page);
        let claims = self.call(ListClaims { all: true })?.claims.into_iter().map(
            |ClaimView { name, owner, status, details, .. }| {
                let ClaimDetails { note, scope, waiting_on } = details;
                let facts = [
                    ("owner", &*owner),
                    ("status", &status.to_string()),
                    ("note", &note),
                    ("scope", &scope),
                    ("waiting on", &waiting_on.unwrap_or_default()),
                ];
                format!("## {}\n\n{}", inline(&name), fields(&facts))
            },
        );
        let events = self.events("", usize::MAX)?.events;
        let mut handoffs = String::new();
        for event in events.iter().filter(|event| event.0.contains_key("capsule")) {
            handoffs += &handoff_page(self.call(GetHandoff { id: event.text("id").into(), fetch: false })?);
        }
        let events = events.iter().map(|event| {
            format!("- {} `{}` {}\n", when(event.time()), inline(event.text("type")), inline(&event.details()))
        });
        let mut pages: Vec<(String, String)> = vec![
            ("board.md".into(), format!("# Board\n\n{}", board.collect::<String>())),
            ("chat.md".into(), format!("# Chat\n\n{}", chat.collect::<String>())),
            ("changes.md".into(), format!("# Changes\n\n{}", changes.collect::<String>())),
            ("claims.md".into(), format!("# Claims\n\n{}", claims.collect::<String>())),
            ("handoffs.md".into(), format!("# Handoffs\n\n{handoffs}")),
            ("events.md".into(), format!("# Events\n\n{}", events.collect::<String>())),
        ];
        for ThreadSummary { id, .. } in self.call(ListThreads {})?.threads {
            let name: String = id.chars().filter(char::is_ascii_alphanumeric).collect();
            pages.push((format!("threads/{name}.md"), thread_page(&self.call(GetThread { id })?.thread)));
        }

        let dir = self.project.cwd().join(dir);
        let is_foreign = |(name, page): &&(String, String)| {
            fs::read_to_string(dir.join(name)).is_ok_and(|old| old.lines().next() != page.lines().next())
        };
        if let Some((name, _)) = pages.iter().find(is_foreign) {
            return Err(crate::Error::conflict(
                format!("{} exists and is no archive of this bus", dir.join(name).display()),
                "choose another directory",
            ));
        }
        let written = fs::create_dir_all(dir.join("threads"))
            .and_then(|()| pages.iter().try_for_each(|(name, page)| fs::write(dir.join(name), page)));
        written.context(format_args!("write to {}", dir.display()))?;
        Ok(Archived { directory: dir.display().to_string(), files: pages.len() })
    }
}
