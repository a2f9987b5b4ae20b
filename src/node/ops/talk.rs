//! Public chat and direct threads.

use std::time::Duration;

use super::{Context, Node};
use crate::api::*;
use crate::store::index::Kind;
use crate::store::{mail, query};
use crate::{Error, Result, text};

const DEFAULT_DEADLINE: Duration = Duration::from_millis(Thread::DEADLINE);
const TOPIC_CHARS: usize = 30;
const CHAT_SHOWN: usize = 30;

/// The agents named after an `@`. A name may run straight on into Chinese text or punctuation,
/// but not into more of a Latin word, and `a@b` is an address.
fn mentions<'a>(body: &str, agents: impl Iterator<Item = &'a String>) -> Vec<String> {
    if !body.contains('@') {
        return Vec::new();
    }
    let (body, is_word) = (text::fold(body), |c: char| c.is_ascii_alphanumeric() || c == '_');
    let mut agents: Vec<(String, &String)> = agents.map(|name| (text::fold(name), name)).collect();
    agents.sort_by_key(|(folded, _)| std::cmp::Reverse(folded.len()));
    let mut named = Vec::new();
    for (at, _) in body.match_indices('@').filter(|(at, _)| !body[..*at].ends_with(is_word)) {
        let ends_there = |rest: &str| !rest.strip_prefix('-').unwrap_or(rest).starts_with(is_word);
        let found = agents.iter().find(|(folded, _)| body[at + 1..].strip_prefix(folded).is_some_and(ends_there));
        named.extend(found.map(|(_, name)| (*name).clone()).filter(|name| !named.contains(name)));
    }
    named
}

impl Node {
    pub(super) async fn say(&self, cx: &Context, say: Say) -> Result<Said> {
        text::body("message", &say.body)?;
        let from = self.active_agent(cx).await?.name;
        let record = self.write_once(cx, || match say.to.clone() {
            Some(to) => self.opening(from, &to, say),
            None if say.blocking => {
                Err(Error::invalid("a public message cannot block", "name one agent: `bus say NAME … --blocking`"))
            }
            None => {
                let mentions = mentions(&say.body, self.replica.view().agents().map(|agent| &agent.name));
                Ok(Event::Public { from, body: say.body, mentions })
            }
        });
        Ok(self.said(record.await?))
    }

    fn opening(
        &self,
        from: String,
        to: &str,
        Say { body, blocking, rounds, deadline, topic, .. }: Say,
    ) -> Result<Event> {
        let to = self.replica.view().find_agent(to)?.name.clone();
        if to == from {
            return Err(Error::invalid("you cannot open a thread with yourself", "name another agent, or `all`"));
        }
        let one_line = |text: &str, chars| {
            text::prefix(
                &text::prefix(text::trim(text), 4 * chars).split_whitespace().collect::<Vec<_>>().join(" "),
                chars,
            )
            .to_owned()
        };
        let topic = topic
            .map(|topic| one_line(&topic, 200))
            .filter(|topic| !topic.is_empty())
            .unwrap_or_else(|| one_line(&body, TOPIC_CHARS));
        let allowed =
            deadline.filter(|deadline| !deadline.is_zero()).unwrap_or(DEFAULT_DEADLINE).min(super::LONGEST_WAIT);
        let (rounds, deadline) =
            (rounds.filter(|rounds| *rounds > 0).unwrap_or(Thread::ROUNDS), self.wall() + allowed.as_millis() as u64);
        Ok(Event::ThreadCreated {
            thread: self.next_id('t')?,
            topic,
            from,
            to,
            blocking,
            body,
            rounds,
            deadline: blocking.then_some(deadline),
        })
    }

    fn said(&self, record: Record) -> Said {
        let (thread, to, rounds_left, wakes) = match record.event {
            Event::ThreadCreated { thread, to, blocking, rounds, .. } => {
                (Some(thread), vec![to], blocking.then_some(rounds), true)
            }
            Event::ThreadReplied { thread, to, rounds_left, wakes, .. } => (Some(thread), vec![to], rounds_left, wakes),
            Event::Public { mentions, .. } => (None, mentions, None, true),
            _ => (None, Vec::new(), None, true),
        };
        Said { thread, away: to.iter().filter(|name| self.is_away(name)).cloned().collect(), to, rounds_left, wakes }
    }

    fn find_thread(&self, typed: &str) -> Result<Thread> {
        let found = self.database.read(|db| query::thread(db, &query::complete_id(db, 't', typed)?, self.wall()))?;
        found.ok_or_else(|| {
            Error::not_found(format!("no thread is called {typed:?}"), "`bus status` lists the latest ones")
        })
    }

    fn unfinished_thread(&self, typed: &str) -> Result<Thread> {
        let thread = self.find_thread(typed)?;
        if let Some(Resolution { by, .. }) = thread.resolutions.first() {
            let Thread { id, status, .. } = &thread;
            return Err(Error::conflict(
                format!("{id} was {status} by {by}"),
                format!("read it with `bus thread {id}`; to say more, open another with `bus say`"),
            ));
        }
        Ok(thread)
    }

    /// The party of lower rank, or a person, or the one that is still an agent.
    pub(in crate::node) fn senior<'a>(&self, parties: &'a [String; 2]) -> &'a String {
        let ledger = self.replica.view();
        let standing = |name: &String| ledger.agent(name).map_or((true, u32::MAX), |agent| (!agent.person, agent.rank));
        &parties[usize::from(standing(&parties[1]) < standing(&parties[0]))]
    }

    pub(super) async fn reply(&self, cx: &Context, Reply { thread, body }: Reply) -> Result<Said> {
        text::body("reply", &body)?;
        let actor = self.active_agent(cx).await?.name;
        let record = self.write_once(cx, || {
            let thread = self.unfinished_thread(&thread)?;
            let to = thread.other_party(&actor).ok_or_else(|| not_a_party(&thread))?.into();
            // Waking stops with the rounds, or two polite agents would answer each other for ever.
            let (wakes, rounds_left) =
                (thread.rounds_left > 0, thread.blocking.then_some(thread.rounds_left.saturating_sub(1)));
            Ok(Event::ThreadReplied { thread: thread.id, actor, to, body, rounds_left, wakes })
        });
        let said = self.said(record.await?);
        if said.rounds_left == Some(0) {
            self.escalate_threads().await?;
        }
        Ok(said)
    }

    pub(super) async fn finish_thread(
        &self,
        cx: &Context,
        FinishThread { thread: typed, summary, decide }: FinishThread,
    ) -> Result<ThreadView> {
        text::body("summary", &summary)?;
        let agent = self.active_agent(cx).await?;
        let finish = || {
            let thread = self.unfinished_thread(&typed)?;
            let senior = self.senior(&thread.parties);
            if decide && *senior != agent.name && !self.replica.view().has_host_powers(&agent, self.now()) {
                let hint = format!("ask {senior} to decide, or once you agree, use `bus resolve {} …`", thread.id);
                return Err(Error::denied(
                    format!("only the senior party ({senior}), the host or a person may decide {}", thread.id),
                    hint,
                ));
            }
            if !decide && thread.other_party(&agent.name).is_none() {
                return Err(not_a_party(&thread));
            }
            let finish = Finish {
                thread: thread.id,
                topic: thread.topic,
                parties: thread.parties,
                by: agent.name.clone(),
                summary,
            };
            Ok(if decide { Event::ThreadDecided(finish) } else { Event::ThreadResolved(finish) })
        };
        self.write_once(cx, finish).await?;
        Ok(ThreadView { thread: self.find_thread(&typed)?, shown: Shown::default() })
    }

    /// Anyone may read a thread. For a party, that shows its mail.
    pub(super) fn thread_view(&self, cx: &Context, typed: &str) -> Result<ThreadView> {
        // Looked up first, so that a message arriving in between is not marked without being shown.
        let unread = |agent: crate::ledger::Agent| {
            self.database.read(|db| {
                mail::Reader { agent: &agent.name, joined: agent.joined }
                    .unread_about(db, &query::complete_id(db, 't', typed)?)
            })
        };
        let mail = self.identify(&cx.caller).map_or(Ok(Vec::new()), unread)?;
        Ok(ThreadView { thread: self.find_thread(typed)?, shown: Shown { mail, ..Shown::default() } })
    }

    /// Oldest first.
    pub(super) fn latest_threads(&self, limit: usize) -> Result<Vec<ThreadSummary>> {
        self.database.read(|db| {
            let openings = query::latest(db, Kind::Thread, None, limit)?;
            let threads = openings
                .iter()
                .rev()
                .filter_map(|opening| query::thread(db, opening.event.subject()?, self.wall()).transpose());
            threads.map(|thread| Ok(ThreadSummary::from(&thread?))).collect()
        })
    }

    pub(super) fn chat(&self, GetChat { limit, before }: GetChat) -> Result<Chat> {
        let (records, earlier) =
            self.page(limit.unwrap_or(CHAT_SHOWN), |db, limit| query::latest(db, Kind::Chat, before, limit))?;
        Ok(Chat { messages: records.into_iter().rev().filter_map(Message::of).collect(), earlier })
    }
}

fn not_a_party(Thread { id, parties: [opener, addressee], .. }: &Thread) -> Error {
    Error::denied(
        format!("{id} is between {opener} and {addressee}"),
        "open a thread of your own with `bus say NAME …`",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mentions_end_where_a_reader_would_end_them() {
        let agents = ["bob", "bob-2", "小明"].map(String::from);
        let found = |body| mentions(body, agents.iter()).join(" ");
        assert_eq!(found("@Bob, @bob-2 and @bob."), "bob bob-2");
        assert_eq!(found("请@小明看一下，@bob也看"), "小明 bob");
        assert_eq!(found("@bobby @bob-3 me@bob.org @"), "");
    }
}
