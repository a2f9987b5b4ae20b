//! Reads an agent-bus data directory. Ids come from the content, so importing again adds only what is new.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::Client;
use crate::api::{BoardEntry, ClaimDetails, ClaimStatus, Event, Finish, Import, Imported, ImportedClaim, Record, Uid};
use crate::{Error, Result, text};

/// Records and claims in one request.
const BATCH: usize = 200;
/// agent-bus's heading for the outcomes of threads.
const DECISIONS: &str = "决策记录";

/// `state.json`. Its token has no field here, so it is never read.
#[derive(Deserialize)]
struct State {
    peers: BTreeMap<String, Peer>,
    #[serde(default)]
    public: Vec<Message>,
    #[serde(default)]
    threads: BTreeMap<String, Thread>,
    #[serde(default)]
    changes: Vec<Change>,
    #[serde(default)]
    claims: BTreeMap<String, Claim>,
}

#[derive(Deserialize)]
struct Peer {
    name: String,
}

#[derive(Deserialize)]
struct Message {
    #[serde(default)]
    from: String,
    from_name: String,
    body: String,
    ts: f64,
}

#[derive(Deserialize)]
struct Thread {
    topic: String,
    parties: [String; 2],
    blocking: bool,
    rounds_left: Option<u32>,
    deadline: Option<f64>,
    status: String,
    created: f64,
    messages: Vec<Message>,
    resolution: Option<Resolution>,
}

#[derive(Deserialize)]
struct Resolution {
    by_name: String,
    summary: String,
    ts: f64,
}

#[derive(Deserialize)]
struct Change {
    id: u64,
    name: String,
    summary: String,
    files: Vec<String>,
    commit: Option<String>,
    detail_file: Option<String>,
    ts: f64,
}

#[derive(Deserialize)]
struct Claim {
    owner_name: String,
    owner_rank: u32,
    status: ClaimStatus,
    created: f64,
    updated: f64,
    #[serde(flatten)]
    details: BTreeMap<String, Value>,
}

fn record(ts: f64, key: &str, event: Event) -> Record {
    let uid = Uid::derived(&[b"agent-bus", key.as_bytes(), &ts.to_le_bytes()]);
    Record { imported: true, ..Record::new(uid, (ts * 1e6) as u64, (ts * 1e3) as u64, event) }
}

/// The old id, then `a`, which no node's ids have there, then two letters that keep directories apart.
fn id(old: &str, ts: f64) -> String {
    let [first, second, ..] = Uid::derived(&[&ts.to_le_bytes()]).0.map(|byte| char::from(b'a' + byte % 26));
    format!("{old}a{first}{second}")
}

/// agent-bus allowed any name.
fn agent(name: &str) -> String {
    let plain: String = name.chars().map(|c| if text::is_name_char(c) { c } else { '-' }).collect();
    text::agent_name(&plain).unwrap_or_else(|_| format!("old-{}", text::prefix(&plain, text::NAME_CHARS - 4)))
}

fn read(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::invalid(
            format!("cannot read {}: {error}", path.display()),
            "it must be readable UTF-8, as agent-bus wrote it",
        )),
    }
}

fn thread_records(old: &str, thread: &Thread, peers: &BTreeMap<String, Peer>) -> Vec<Record> {
    // A party may have been deleted since, and then only its messages have its name.
    let name = |id: &String| {
        let wrote = thread.messages.iter().find(|message| message.from == *id).map(|message| &message.from_name);
        agent(peers.get(id).map(|peer| &peer.name).or(wrote).unwrap_or(id))
    };
    let (id, parties, topic) = (id(old, thread.created), thread.parties.each_ref().map(name), thread.topic.clone());
    let replies = thread.messages.len().saturating_sub(1) as u32;
    let message = |(nth, Message { from_name, body, ts, .. }): (usize, &Message)| {
        let (from, body) = (agent(from_name), body.clone());
        let to = parties[usize::from(parties[0] == from)].clone();
        let event = if nth == 0 {
            let (rounds, deadline) =
                (thread.rounds_left.unwrap_or(0) + replies, thread.deadline.map(|ts| (ts * 1e3) as u64));
            Event::ThreadCreated {
                thread: id.clone(),
                topic: topic.clone(),
                from,
                to,
                blocking: thread.blocking,
                body,
                rounds,
                deadline,
            }
        } else {
            Event::ThreadReplied { thread: id.clone(), actor: from, to, body, rounds_left: None, wakes: false }
        };
        record(*ts, &format!("{old} {nth}"), event)
    };
    let mut records: Vec<Record> = thread.messages.iter().enumerate().map(message).collect();
    records.extend(thread.resolution.as_ref().map(|Resolution { by_name, summary, ts }| {
        let finish = Finish { thread: id, topic, parties, by: agent(by_name), summary: summary.clone() };
        record(
            *ts,
            &format!("{old} end"),
            if thread.status == "decided" { Event::ThreadDecided(finish) } else { Event::ThreadResolved(finish) },
        )
    }));
    records
}

fn change_record(dir: &Path, change: Change) -> Result<Record> {
    let Change { id: number, name, summary, files, commit, detail_file, ts } = change;
    let inside = |file: &String| Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
    let page = detail_file.filter(inside).map(|file| read(&dir.join(file))).transpose()?.flatten();
    // A title, a blank line, four bullets and a blank line come before the detail.
    let detail =
        page.and_then(|page| Some(page.split_once("\n- commit: ")?.1.split_once("\n\n")?.1.trim_end().to_owned()));
    let (id, actor) = (id(&format!("c{number}"), ts), agent(&name));
    Ok(record(
        ts,
        &format!("change {number}"),
        Event::ChangeRecorded { id, actor, summary, files, commit, branch: None, detail },
    ))
}

/// Each bullet, with the lines that follow it, is an entry. The board has no authors or times.
fn board_records(board: &str, time: u64) -> Vec<Record> {
    let (mut section, mut entries) = (None, Vec::<(String, String)>::new());
    for line in board.lines().map(str::trim_end) {
        if let Some(heading) = line.strip_prefix("## ").map(text::trim) {
            section = Some(if heading == DECISIONS { BoardEntry::DECISIONS } else { heading });
        } else if let Some(section) = section.filter(|_| !line.is_empty()) {
            match (line.strip_prefix("- "), entries.last_mut().filter(|(last, _)| last == section)) {
                (None, Some((_, text))) => *text = format!("{text}\n{line}"),
                (bullet, _) => entries.push((section.into(), bullet.unwrap_or(line).into())),
            }
        }
    }
    let entry = |((section, text), nth): ((String, String), u64)| {
        let key = format!("board {section}\n{text}");
        Record {
            clock: nth,
            time,
            ..record(0.0, &key, Event::BoardAppended { actor: "agent-bus".into(), section, text })
        }
    };
    entries.into_iter().zip(1..).map(entry).collect()
}

fn claim(name: &str, claim: &Claim) -> (ImportedClaim, Record) {
    let field = |key: &str| claim.details.get(key).and_then(Value::as_str).unwrap_or_default().to_owned();
    let details = ClaimDetails {
        note: field("note"),
        scope: field("scope"),
        waiting_on: Some(field("waiting_on")).filter(|on| !on.is_empty()),
    };
    let opening = Uid::derived(&[b"agent-bus claim", name.as_bytes(), &claim.created.to_le_bytes()]);
    let name: String = text::prefix(text::trim(name), text::NAME_CHARS).into();
    // Offers do not come along, so their claims go back to their owners.
    let status = if claim.status == ClaimStatus::HandingOff { ClaimStatus::Working } else { claim.status };
    let described = record(
        claim.updated,
        &format!("claim {name}"),
        Event::ClaimDescribed { claim: name.clone(), opening, details },
    );
    (ImportedClaim { opening, name, owner: agent(&claim.owner_name), status }, described)
}

fn event_record(line: &str) -> Option<Record> {
    let original: Map<String, Value> = serde_json::from_str(line).ok()?;
    let (ts, key) =
        (original.get("ts")?.as_f64()?, format!("event {} {}", original.get("seq")?, original.get("type")?));
    Some(record(ts, &key, Event::Imported { original }))
}

impl Client {
    /// Brings over the board, chat, threads, changes, claims and events of an agent-bus directory.
    pub fn import(&mut self, dir: impl AsRef<Path>) -> Result<Imported> {
        let given = self.project.cwd().join(dir);
        let dir = Some(given.join(".bus")).filter(|inner| inner.join("state.json").exists()).unwrap_or(given);
        let path = dir.join("state.json");
        let hint = "name the directory that agent-bus served from, usually .bus on the hub's machine";
        let json = read(&path)?.ok_or_else(|| Error::not_found(format!("there is no {}", path.display()), hint))?;
        let state: State = serde_json::from_str(&json).map_err(|cause| {
            Error::invalid(format!("{} is not the state of agent-bus: {cause}", path.display()), hint)
        })?;

        let public = |message: &Message| {
            let event =
                Event::Public { from: agent(&message.from_name), body: message.body.clone(), mentions: Vec::new() };
            record(message.ts, &format!("public {}", message.body), event)
        };
        let mut records: Vec<Record> = state.public.iter().map(public).collect();
        records.extend(state.threads.iter().flat_map(|(old, thread)| thread_records(old, thread, &state.peers)));
        for change in state.changes {
            records.push(change_record(&dir, change)?);
        }
        let mut claims: Vec<(&String, &Claim)> = state.claims.iter().collect();
        claims.sort_by_key(|(_, claim)| claim.owner_rank);
        let (claims, described): (Vec<_>, Vec<_>) = claims.into_iter().map(|(name, old)| claim(name, old)).unzip();
        records.extend(described);
        let log = read(&dir.join("events.jsonl"))?.unwrap_or_default();
        let events: Vec<Option<Record>> =
            log.lines().filter(|line| !line.trim().is_empty()).map(event_record).collect();
        let mut total = Imported {
            unreadable_events: events.iter().filter(|event| event.is_none()).count(),
            ..Imported::default()
        };
        records.extend(events.into_iter().flatten());
        let last = records.iter().map(|record| record.time).max().unwrap_or(0);
        records.extend(board_records(&read(&dir.join("board.md"))?.unwrap_or_default(), last));

        let batches = records.chunks(BATCH).map(|records| Import { records: records.to_vec(), claims: Vec::new() });
        for batch in
            batches.chain(claims.chunks(BATCH).map(|claims| Import { records: Vec::new(), claims: claims.to_vec() }))
        {
            let Imported { records, claims, taken, .. } = self.call(batch)?;
            total.records += records;
            total.claims += claims;
            total.taken.extend(taken);
        }
        Ok(total)
    }
}
