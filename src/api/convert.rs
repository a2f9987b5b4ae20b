//! Makes results out of records, and regroups them for display.

use super::{
    Board, BoardEntry, Change, Event, EventLine, Handoff, HandoffSummary, Hit, Message, Record, Thread, ThreadSummary,
};

impl From<&Thread> for ThreadSummary {
    fn from(thread: &Thread) -> Self {
        Self {
            id: thread.id.clone(),
            topic: thread.topic.clone(),
            parties: thread.parties.clone(),
            status: thread.status,
            rounds_left: thread.blocking.then_some(thread.rounds_left),
            last: thread.messages.last().map(|message| message.from.clone()).unwrap_or_default(),
        }
    }
}

impl From<&Handoff> for HandoffSummary {
    fn from(handoff: &Handoff) -> Self {
        let Handoff { id, claim, from, to, status, .. } = handoff.clone();
        Self { id, claim, from, to, status, next_action: crate::text::shorten(&handoff.capsule.next_action, 200) }
    }
}

impl Change {
    pub(crate) fn of(record: Record) -> Option<Self> {
        let Event::ChangeRecorded { id, actor, summary, files, commit, branch, detail } = record.event else {
            return None;
        };
        Some(Self { id, author: actor, summary, files, commit, branch, detail, time: record.time })
    }
}

impl Message {
    pub(crate) fn of(record: Record) -> Option<Self> {
        let Event::Public { from, body, .. } = record.event else { return None };
        Some(Self { from, body, time: record.time })
    }
}

impl BoardEntry {
    /// The section that the outcomes of threads are filed under.
    pub const DECISIONS: &str = "Decisions";

    pub(crate) fn of(record: Record) -> Option<Self> {
        let outcome = |finish: super::Finish, how: &str| {
            let super::Finish { thread, topic, parties: [opener, addressee], by, summary } = finish;
            (
                Self::DECISIONS.into(),
                format!("{topic} ({thread}, {opener} and {addressee}; {how} {by} alone): {summary}"),
                by,
            )
        };
        let (section, text, author) = match record.event {
            Event::BoardAppended { actor, section, text } => (section, text, actor),
            Event::ThreadResolved(finish) => outcome(finish, "resolved by"),
            Event::ThreadDecided(finish) => outcome(finish, "decided by"),
            _ => return None,
        };
        Some(Self { section, text, author, time: record.time })
    }
}

impl Hit {
    /// Characters shown, and how many of them come before the match.
    const WINDOW: (usize, usize) = (240, 60);

    pub(crate) fn of(record: Record, words: &str) -> Option<Self> {
        let text = crate::store::index::searchable(&record.event)?;
        let (source, from) = match record.event {
            Event::Public { from, .. } => ("chat".into(), from),
            Event::BoardAppended { actor, .. } => ("board".into(), actor),
            Event::ThreadCreated { thread, from, .. } | Event::ThreadReplied { thread, actor: from, .. } => {
                (thread, from)
            }
            Event::ThreadResolved(finish) | Event::ThreadDecided(finish) => (finish.thread, finish.by),
            Event::ChangeRecorded { id, actor, .. } => (id, actor),
            _ => return None,
        };
        let (folded, word) = (crate::text::fold(&text), crate::text::fold(words.split_whitespace().next()?));
        let before = folded.find(&word).map_or(0, |at| folded[..at].chars().count());
        let skipped = if before + word.len() < Self::WINDOW.0 { 0 } else { before.saturating_sub(Self::WINDOW.1) };
        let rest = &text[crate::text::prefix(&text, skipped).len()..];
        let text = format!("{}{}", if skipped > 0 { "…" } else { "" }, crate::text::shorten(rest, Self::WINDOW.0));
        Some(Self { source, from, text, time: record.time })
    }
}

impl From<Record> for EventLine {
    fn from(record: Record) -> Self {
        let mut fields = match (serde_json::to_value(&record.event), record.event) {
            (_, Event::Imported { original }) => original,
            (Ok(serde_json::Value::Object(fields)), _) => fields,
            _ => unreachable!("an event is a JSON object"),
        };
        fields.insert("seq".into(), record.clock.into());
        fields.insert("ts".into(), (record.time as f64 / 1000.0).into());
        fields.insert("uid".into(), record.uid.to_string().into());
        Self(fields)
    }
}

impl EventLine {
    /// A field that holds text, or else nothing.
    pub fn text(&self, key: &str) -> &str {
        self.0.get(key).and_then(serde_json::Value::as_str).unwrap_or_default()
    }

    /// In Unix milliseconds.
    pub fn time(&self) -> u64 {
        (self.0.get("ts").and_then(serde_json::Value::as_f64).unwrap_or_default() * 1000.0) as u64
    }

    /// The fields that say something, as `key=value` on one line.
    pub fn details(&self) -> String {
        use serde_json::Value;
        let pairs = self.0.iter().filter(|(key, _)| {
            !["seq", "ts", "uid", "type", "capsule", "cleared", "wakes", "deadline"].contains(&key.as_str())
        });
        let shown = pairs.filter_map(|(key, value)| match value {
            Value::Null | Value::Bool(false) => None,
            Value::String(text) if text.is_empty() => None,
            Value::Array(items) if items.is_empty() => None,
            Value::String(text) if text.len() < 200 && !text.contains(|c: char| c.is_whitespace() || c == '"') => {
                Some(format!("{key}={text}"))
            }
            Value::String(text) => Some(format!("{key}={}", Value::from(crate::text::shorten(text, 80)))),
            other => Some(format!("{key}={}", crate::text::shorten(&other.to_string(), 200))),
        });
        shown.collect::<Vec<_>>().join(" ")
    }
}

impl Board {
    /// The entries by section, in order of first use. Letter case does not make another section.
    pub fn sections(self) -> Vec<(String, Vec<BoardEntry>)> {
        let (mut places, mut sections) = (std::collections::BTreeMap::new(), Vec::<(String, Vec<BoardEntry>)>::new());
        for entry in self.entries {
            let place = *places.entry(crate::text::fold(&entry.section)).or_insert_with(|| {
                sections.push((entry.section.clone(), Vec::new()));
                sections.len() - 1
            });
            sections[place].1.push(entry);
        }
        sections
    }
}
