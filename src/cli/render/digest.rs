//! `sync` and `wait`. Nothing here is padded, so the text stays within the node's budget.

use super::history::whereabouts;
use super::{Page, Render, marks, ownership, talk};
use crate::api::*;
use crate::store::mail::COUNTED_UP_TO;
use crate::text::quote;

fn section<T>(page: &mut Page, title: &str, items: impl IntoIterator<Item = T>, mut show: impl FnMut(&mut Page, T)) {
    for (nth, item) in items.into_iter().enumerate() {
        if nth == 0 {
            page.title(title);
        }
        show(page, item);
    }
}

fn mail(page: &mut Page, Mail { from, body, about, .. }: &Mail) {
    match about {
        Some(id) => page.said(format_args!("[{id}] {from}"), body),
        None if from == "bus" => page.said(from, body),
        None => page.said(format_args!("[chat] {from}"), body),
    }
}

impl Render for Digest {
    fn render(&self, page: &mut Page) {
        let AgentView { name, rank, host, .. } = &self.agent;
        let others = if self.online.is_empty() {
            "Nobody else is online".into()
        } else {
            format!("Online: {}", self.online.join(", "))
        };
        page.line(format_args!(
            "You are {name} ({}). {others}.",
            marks([(true, &format!("rank {rank}")), (*host, "host")])
        ));
        page.unconfirmed(!self.quorum);
        let nothing = self.mail.is_empty()
            && self.offers.is_empty()
            && self.join_requests.is_empty()
            && self.changes.is_empty()
            && self.board.is_empty()
            && self.chat.is_empty();
        if nothing && self.remaining.mail + self.remaining.news == 0 {
            page.line("Nothing new.");
        }
        news(self, page);
    }
}

/// A digest without the lines on who the agent is.
pub fn news(digest: &Digest, page: &mut Page) {
    let name = &digest.agent.name;
    section(page, "Blocking", digest.mail.iter().filter(|mail| mail.blocking), mail);
    section(
        page,
        "Offers (`bus capsule ID`, then `bus accept ID` or `bus reject ID`)",
        &digest.offers,
        |page, offer| {
            page.said(
                format_args!("[{}] {} from {}, next", offer.id, quote(&offer.claim), offer.from),
                &offer.next_action,
            );
        },
    );
    section(page, "Mail", digest.mail.iter().filter(|mail| !mail.blocking), mail);
    ownership::stale(page, &digest.stale);
    section(page, "Undecided threads (`bus reply ID …`, `bus resolve ID …`)", &digest.threads, |page, thread| {
        let other = thread.parties.iter().find(|party| *party != name).unwrap_or(name);
        let turn = if thread.last == *name { "their turn" } else { "your turn" };
        page.said(
            format_args!("[{}] with {other} ({}, {turn})", thread.id, talk::state(thread.status, thread.rounds_left)),
            &thread.topic,
        );
    });
    super::mesh::join_requests(page, &digest.join_requests);
    section(page, "Changes", &digest.changes, |page, change| {
        page.said(format_args!("[{}] {}", change.id, change.author), &(change.summary.clone() + &whereabouts(change)));
    });
    section(page, "Board", &digest.board, |page, entry| {
        page.said(format_args!("{} in {}", entry.author, quote(&entry.section)), &entry.text)
    });
    section(page, "Chat", &digest.chat, |page, message| page.said(&message.from, &message.body));
    section(page, "Claims", &digest.claims, |page, ClaimView { name, owner, status, provisional, details, .. }| {
        let waiting = format!("waiting on {}", details.waiting_on.as_deref().unwrap_or_default());
        let state = marks([
            (true, &status.to_string()),
            (*provisional, "provisional"),
            (details.waiting_on.is_some(), &waiting),
            (!details.scope.is_empty(), &details.scope),
        ]);
        page.line(format!("{}: {owner} ({state}) {}", quote(name), details.note).trim_end());
    });
    section(page, "Locks", &digest.locks, |page, lock| {
        let state =
            Some(ownership::lock_marks(lock)).filter(|marks| !marks.is_empty()).map(|marks| format!("({marks}) "));
        page.line(format!("{}: {} {}{}", lock.lock, lock.owner, state.unwrap_or_default(), lock.note).trim_end());
    });
    remaining(page, &digest.remaining);
}

fn remaining(page: &mut Page, Remaining { mail, news, offers, threads, claims, locks }: &Remaining) {
    let at_least = |number: u64| format!("{number}{}", if number * 10 > COUNTED_UP_TO * 8 { "+" } else { "" });
    let unread = marks([
        (*mail > 0, &format!("{} unread", at_least(*mail))),
        (*news > 0, &format!("{} public", at_least(*news))),
    ]);
    let rest = marks([
        (
            !unread.is_empty(),
            &format!(
                "{unread} (`bus sync` again{})",
                if *news > 0 { "; --skip passes over the public ones" } else { "" }
            ),
        ),
        (offers + threads > 0, &format!("{} offers and threads (`bus status`)", offers + threads)),
        (*claims > 0, &format!("{claims} claims (`bus claims`)")),
        (*locks > 0, &format!("{locks} locks (`bus locks`)")),
    ]);
    if !rest.is_empty() {
        page.title(format_args!("Not shown: {rest}."));
    }
}
