//! Change records, events, search, archive and import.

use serde::Serialize;

use super::talk::when;
use super::{Page, Render, few};
use crate::api::*;
use crate::text::{count, local_time};

/// Change records without their details.
#[derive(Serialize)]
pub struct Listed(pub Log);

/// The files and the commit, in brackets.
pub fn whereabouts(change: &Change) -> String {
    let commit = change
        .commit
        .as_ref()
        .map(|commit| change.branch.as_ref().map_or(commit.clone(), |branch| format!("{commit} on {branch}")));
    let detail = change.detail.as_ref().map(|_| format!("more: `bus log {}`", change.id));
    let parts: Vec<String> = [Some(few(change.files.iter())).filter(|files| !files.is_empty()), commit, detail]
        .into_iter()
        .flatten()
        .collect();
    if parts.is_empty() { String::new() } else { format!(" [{}]", parts.join("; ")) }
}

impl Render for Change {
    fn render(&self, page: &mut Page) {
        page.line(format_args!("Recorded {}{}.", self.id, whereabouts(&Self { detail: None, ..self.clone() })));
    }
}

impl Render for Listed {
    fn render(&self, page: &mut Page) {
        if self.0.changes.is_empty() {
            page.line("No changes are recorded.");
        }
        for change in &self.0.changes {
            page.said(
                format_args!("{} {} {}", change.id, when(change.time), change.author),
                &(change.summary.clone() + &whereabouts(change)),
            );
        }
    }
}

impl Render for Log {
    fn render(&self, page: &mut Page) {
        for Change { id, author, summary, files, commit, branch, detail, time } in self.changes.iter().cloned() {
            page.said(format_args!("{id} {} {author}", when(time)), &summary);
            let fields =
                [("files", Some(files.join(", "))), ("commit", commit), ("branch", branch), ("detail", detail)];
            let given =
                fields.into_iter().filter_map(|(label, value)| Some((label, value.filter(|value| !value.is_empty())?)));
            given.for_each(|(label, value)| page.said(label, &value));
        }
    }
}

impl Render for EventLine {
    fn render(&self, page: &mut Page) {
        page.line(format_args!(
            "{} {} {}",
            local_time(self.time(), "%m-%d %H:%M:%S"),
            self.text("type"),
            self.details()
        ));
    }
}

impl Render for Events {
    fn render(&self, page: &mut Page) {
        if self.events.is_empty() {
            page.line("No events.");
        }
        self.events.iter().for_each(|event| event.render(page));
    }
}

impl Render for Verified {
    fn render(&self, page: &mut Page) {
        self.problems.iter().for_each(|problem| page.alert(problem));
        let pending = if self.pending == 0 {
            String::new()
        } else {
            format!("; {} more await the leader's signature", self.pending)
        };
        page.line(format_args!("{} signed by members{pending}.", count(self.verified as usize, "record")));
    }
}

impl Render for Found {
    fn render(&self, page: &mut Page) {
        if self.hits.is_empty() {
            page.line("Nothing found.");
        }
        self.hits.iter().for_each(|Hit { source, from, text, time }| {
            page.said(format_args!("{} {source} {from}", when(*time)), text)
        });
    }
}

impl Render for Archived {
    fn render(&self, page: &mut Page) {
        page.line(format_args!("Wrote {} to {}.", count(self.files, "file"), self.directory));
    }
}

impl Render for Imported {
    fn render(&self, page: &mut Page) {
        match (self.records, self.claims) {
            (0, 0) => page.line("Nothing new to import."),
            (records, claims) => {
                page.line(format_args!("Imported {} and {}.", count(records, "record"), count(claims, "claim")))
            }
        }
        if !self.taken.is_empty() {
            page.alert(format_args!("Left out claims whose names this bus has already: {}.", few(self.taken.iter())));
        }
        if self.unreadable_events > 0 {
            page.alert(format_args!(
                "Left out {} of events.jsonl that could not be read.",
                count(self.unreadable_events, "line")
            ));
        }
    }
}
