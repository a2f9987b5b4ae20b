//! Chat, threads and the board.

use super::{Changed, Page, Render};
use crate::api::*;
use crate::text::{count, local_time};

pub fn when(time: u64) -> String {
    local_time(time, "%m-%d %H:%M")
}

/// `open, 5 rounds left` and the like.
pub fn state(status: ThreadStatus, rounds_left: Option<u32>) -> String {
    match (status, rounds_left) {
        (ThreadStatus::Open, Some(rounds)) => format!("open, {} left", count(rounds as usize, "round")),
        _ => status.to_string().replace('_', " "),
    }
}

pub fn threads(page: &mut Page, threads: &[ThreadSummary]) {
    let row = |ThreadSummary { id, topic, parties, status, rounds_left, .. }| {
        [id, parties.join(", "), state(status, rounds_left), topic]
    };
    page.table(["THREAD", "PARTIES", "STATUS", "TOPIC"], threads.iter().cloned().map(row));
}

impl Render for Said {
    fn render(&self, page: &mut Page) {
        let to = self.to.join(", ");
        match (&self.thread, self.rounds_left) {
            (None, _) if to.is_empty() => page.line("Posted."),
            (None, _) => page.line(format_args!("Posted, mentioning {to}.")),
            (Some(thread), None) => page.line(format_args!("Sent to {to} in {thread}.")),
            (Some(thread), Some(0)) => {
                page.line(format_args!("Sent to {to} in {thread}, which is out of rounds and needs a decision."))
            }
            (Some(thread), Some(rounds)) => {
                page.line(format_args!(
                    "Sent to {to} in {thread} (blocking, {} left). `bus wait` returns with the answer.",
                    count(rounds as usize, "round")
                ));
            }
        }
        self.away.iter().for_each(|name| page.alert(format_args!("{name} is away, and gets it on returning.")));
        if !self.wakes {
            page.alert(format_args!(
                "This thread no longer wakes {to}. End it with `bus resolve`, or open another if it matters."
            ));
        }
    }
}

impl Render for Chat {
    fn render(&self, page: &mut Page) {
        if self.messages.is_empty() {
            page.line("No messages.");
        }
        self.messages
            .iter()
            .for_each(|Message { from, body, time }| page.said(format_args!("{} {from}", when(*time)), body));
    }
}

impl Render for ThreadView {
    fn render(&self, page: &mut Page) {
        let Thread { id, topic, parties: [opener, addressee], status, rounds_left, deadline, .. } = &self.thread;
        let due =
            deadline.filter(|_| *status == ThreadStatus::Open).map(|deadline| format!(", until {}", when(deadline)));
        page.title(format_args!(
            "{id} between {opener} and {addressee} ({}{}): {topic}",
            state(*status, Some(*rounds_left)),
            due.unwrap_or_default()
        ));
        for ThreadMessage { from, body, time, state, .. } in &self.thread.messages {
            page.said(format_args!("{} {from} ({state})", when(*time)), body);
        }
        for Resolution { by, summary, decided, time } in &self.thread.resolutions {
            page.said(
                format_args!("{} {} by {by}", when(*time), if *decided { "decided" } else { "resolved" }),
                summary,
            );
        }
    }
}

impl Render for Changed<ThreadView> {
    fn render(&self, page: &mut Page) {
        page.line(format_args!("{} {}; the outcome is on the board.", self.0, self.1.thread.id));
    }
}

impl Render for Board {
    fn render(&self, page: &mut Page) {
        if self.entries.is_empty() {
            page.line("The board is empty.");
        }
        for (section, entries) in self.clone().sections() {
            page.title(format_args!("## {section}"));
            entries.iter().for_each(|entry| page.said(format_args!("- {}", entry.author), &entry.text));
        }
    }
}

impl Render for BoardEntry {
    fn render(&self, page: &mut Page) {
        page.line(format_args!("Added to {}.", self.section));
    }
}

impl Render for Cleared {
    fn render(&self, page: &mut Page) {
        page.line(format_args!("Cleared {} from the board.", count(self.cleared, "item")));
    }
}
