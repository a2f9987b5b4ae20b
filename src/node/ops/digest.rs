//! `sync` and `wait`: what is new for an agent, most urgent first, within a fixed size.

use serde::Serialize;

use super::{Context, Interrupted, Node, notice};
use crate::api::{self, *};
use crate::ledger::{Agent, Claim};
use crate::store::mail::{self, Reader};
use crate::store::query;
use crate::text::{prefix, shorten, span};
use crate::{Error, ErrorKind, Result};

/// Of the 8,000 characters allowed, the rest is for the heading, the titles, stale copies and the last line.
const BUDGET: usize = 5600;
/// Kept from the news for the claims and locks, which come after it.
const KEPT_FOR_STATE: usize = 1200;
/// No single item takes more than this, so there is always room for the most urgent one.
const BODY_COST: usize = 2400;
const NOTE_CHARS: usize = 120;
const ONLINE_COST: usize = 400;
const JOIN_REQUESTS: usize = 3;
/// More items than could ever fit.
const ITEMS: usize = 128;

/// An item's size in the larger of its two forms: JSON, or text with each line set in.
fn cost(item: &impl Serialize) -> usize {
    let json = serde_json::to_string(item).expect("plain data");
    json.chars().count() + 4 * json.matches("\\n").count() + 10
}

/// Cuts a long body, and says which command shows the rest.
fn clip(body: &mut String, command: &str) {
    let mut chars = BODY_COST;
    while cost(&prefix(body, chars)) > BODY_COST {
        chars = chars * 3 / 4;
    }
    let kept = prefix(body, chars);
    if kept.len() < body.len() {
        *body = format!("{kept}… [{} more characters: `bus {command}`]", body[kept.len()..].chars().count());
    }
}

struct Budget(usize);

impl Budget {
    fn spend(&mut self, item: &impl Serialize) -> bool {
        self.0.checked_sub(cost(item)).map(|left| self.0 = left).is_some()
    }

    /// The items that fit, up to the first that does not.
    fn take<T: Serialize>(&mut self, items: impl IntoIterator<Item = T>) -> Vec<T> {
        items.into_iter().take_while(|item| self.spend(item)).collect()
    }
}

impl Node {
    pub(super) async fn sync(&self, cx: &Context, api::Sync { wait, skip }: api::Sync) -> Result<Digest> {
        let agent = self.active_agent(cx).await?;
        let reader = Reader { agent: &agent.name, joined: agent.joined };
        self.history.mail_settled().await?;
        if let Some(patience) = wait {
            let mut looked_to = self.database.read(|db| reader.cursor(db))?;
            let needed = || {
                self.database.read(|db| {
                    let needed = reader.is_needed(db, looked_to)?;
                    looked_to = query::last_seq(db)?;
                    Ok(needed.then_some(()))
                })
            };
            if let Err(why) = self.wait_for(cx, (Some(&agent.name), patience), self.history.arrivals(), needed).await? {
                let message = match why {
                    Interrupted::Stopping => "the node was stopped before anything arrived".into(),
                    _ => format!("nothing needed you in {}", span(patience.as_millis() as u64)),
                };
                return Err(Error::new(ErrorKind::Timeout, message, "run `bus wait` again to go on waiting"));
            }
        }
        self.digest(&agent, skip)
    }

    /// Only what the agent has not been shown, and did not write itself.
    pub(super) fn digest_of_news(&self, agent: &Agent) -> Result<Digest> {
        let (mut digest, name) = (self.digest(agent, false)?, &agent.name);
        let reader = Reader { agent: name, joined: agent.joined };
        let feed = self.database.read(|db| reader.feed(db, reader.cursor(db)?, ITEMS))?;
        let is_new = |id: &str| {
            feed.iter().any(|(seq, record)| Some(*seq) <= digest.shown.feed && record.event.subject() == Some(id))
        };
        digest.offers.retain(|offer| offer.to.is_none() && is_new(&offer.id));
        // What comes before the inbox's mail is standing, and would be shown every time.
        digest.mail.drain(..digest.mail.len() - digest.shown.mail.len());
        digest.changes.retain(|change| change.author != *name);
        digest.board.retain(|entry| entry.author != *name);
        digest.chat.retain(|message| message.from != *name);
        let remaining = Remaining { mail: digest.remaining.mail, news: digest.remaining.news, ..Remaining::default() };
        Ok(Digest {
            threads: Vec::new(),
            join_requests: Vec::new(),
            claims: Vec::new(),
            locks: Vec::new(),
            remaining,
            ..digest
        })
    }

    pub(super) fn digest(&self, agent: &Agent, skip: bool) -> Result<Digest> {
        let (name, mut budget) = (agent.name.as_str(), Budget(BUDGET));
        let reader = Reader { agent: name, joined: agent.joined };
        let (view, online, offers) = {
            let ledger = self.replica.view();
            let mut online: Vec<&Agent> =
                ledger.agents().filter(|other| other.name != name && other.is_online(self.now())).collect();
            online.sort_by_key(|other| other.rank);
            let offers: Vec<HandoffSummary> =
                ledger.offers().filter(|offer| offer.is_open_to(name)).map(|offer| (&offer.handoff).into()).collect();
            (
                self.agent_view(&ledger, ledger.agent(name).unwrap_or(agent)),
                Budget(ONLINE_COST).take(online.iter().map(|other| other.name.clone())),
                offers,
            )
        };
        let quorum = self.consensus.standing().borrow().leader.is_some();
        let (mail, offered, threads, changes, board, chat, claims, locks, remaining, shown) = Default::default();
        let (granted, stale) = Default::default();
        let mut digest = Digest {
            agent: view,
            quorum,
            online,
            mail,
            offers: offered,
            threads,
            join_requests: budget.take(self.join_requests().into_iter().take(JOIN_REQUESTS)),
            changes,
            board,
            chat,
            claims,
            locks,
            granted,
            stale,
            remaining,
            shown,
        };

        // Islands that have met but still have no quorum: the real digest comes with the merge.
        for event in self.replica.contests_of(name) {
            let mut mail = notice::mail(
                name,
                Record::new(
                    Uid::default(),
                    0,
                    self.wall(),
                    Event::Notice { to: name.into(), blocking: true, event: event.into() },
                ),
                true,
            );
            clip(&mut mail.body, "locks");
            digest.mail.extend(budget.take([Mail { about: None, ..mail }]));
        }
        let standing_mail = digest.mail.len();
        let threads: Vec<ThreadSummary> = self.open_threads(Some(name))?.iter().map(ThreadSummary::from).collect();
        self.database.read(|db| {
            let (blocking, plain): (Vec<_>, Vec<_>) =
                reader.inbox(db, ITEMS)?.into_iter().partition(|(_, blocking)| *blocking);
            let mut show_mail = |inbox: Vec<(query::Entry, bool)>, budget: &mut Budget| {
                let worded = inbox.into_iter().map(|((seq, record), blocking)| {
                    let granted = if let Event::LockAcquired { lock, .. } = record.event.unwrapped() {
                        Some(lock.clone())
                    } else {
                        None
                    };
                    let mut mail = notice::mail(name, record, blocking);
                    clip(
                        &mut mail.body,
                        &mail
                            .about
                            .as_ref()
                            .map_or(if mail.from == "bus" { "events" } else { "chat" }.into(), |thread| {
                                format!("thread {thread}")
                            }),
                    );
                    (seq, mail, granted)
                });
                for (seq, mail, granted) in budget.take(worded) {
                    digest.shown.mail.push(seq);
                    digest.mail.push(mail);
                    digest.granted.extend(granted);
                }
            };
            show_mail(blocking, &mut budget);
            // Standing items must never crowd out mail for good, so they get half at most.
            let (mut standing, set_aside) = (Budget(budget.0 / 2), budget.0 - budget.0 / 2);
            digest.offers = standing.take(offers.iter().cloned());
            digest.threads = standing.take(threads.iter().cloned());
            budget.0 = standing.0 + set_aside;
            show_mail(plain, &mut budget);
            digest.remaining.mail = reader.inbox_count(db)?.saturating_sub((digest.mail.len() - standing_mail) as u64);
            let kept = KEPT_FOR_STATE.min(budget.0.saturating_sub(BODY_COST + 400));
            budget.0 -= kept;
            add_news(db, reader, &mut digest, &mut budget, skip)?;
            budget.0 += kept;
            Ok(())
        })?;
        digest.remaining.offers = offers.len() - digest.offers.len();
        digest.remaining.threads = threads.len() - digest.threads.len();
        self.add_state(&mut digest, budget)?;
        Ok(digest)
    }

    fn add_state(&self, digest: &mut Digest, budget: Budget) -> Result<()> {
        let (mut for_claims, for_locks) = (Budget(budget.0 / 2), budget.0 - budget.0 / 2);
        // The agent's own come first, so that it always learns what it holds.
        let name = &digest.agent.name;
        let mut claims = self.claim_views(|ledger| {
            let (own, others) = (|claim: &&Claim| claim.owner == *name, |claim: &&Claim| claim.owner != *name);
            ledger
                .open_claims()
                .filter(own)
                .chain(ledger.open_claims().filter(others))
                .take(ITEMS / 2)
                .cloned()
                .collect()
        })?;
        for ClaimDetails { note, scope, .. } in claims.iter_mut().map(|claim| &mut claim.details) {
            (*note, *scope) = (shorten(note, NOTE_CHARS), shorten(scope, NOTE_CHARS));
        }
        digest.claims = for_claims.take(claims);
        let ledger = self.replica.view();
        let mut own: Vec<_> = ledger.locks().owned_by(name).map(|(_, lock)| lock).take(ITEMS).collect();
        own.sort_by_key(|lock| lock.target.anchor());
        let others = ledger.locks().iter().take(2 * ITEMS).filter(|lock| lock.owner != *name);
        let locks = own
            .into_iter()
            .chain(others)
            .map(|lock| LockView { note: shorten(&lock.note, NOTE_CHARS), ..self.lock_view(&ledger, lock) });
        digest.locks = Budget(for_claims.0 + for_locks).take(locks);
        digest.remaining.claims = ledger.open_claims().count() - digest.claims.len().min(ledger.open_claims().count());
        digest.remaining.locks = ledger.locks().len() - digest.locks.len();
        Ok(())
    }

    pub(super) async fn mark_read(&self, cx: &Context, MarkRead { shown }: MarkRead) -> Result<()> {
        let agent = self.identify(&cx.caller)?.name;
        if cx.caller.attendance.as_ref().is_some_and(|attendance| attendance.starts) {
            let mut turns = self.turns.lock();
            let turn = turns.of(&agent);
            (turn.shown_at_start, turn.showing_until) = (Some(shown), 0);
            return Ok(());
        }
        let reader = agent.clone();
        let read = self.database.read(|db| mail::still_unread(db, &agent, &shown.mail))?;
        let receipts = read.iter().filter_map(|record| self.receipt(record, Receipt::Read)).collect();
        let mark = move |db: &rusqlite::Connection| {
            mail::remove(db, &agent, &shown.mail)?;
            mail::mark_told(db, &agent, &shown.changes)?;
            shown.feed.map_or(Ok(()), |seq| mail::advance_cursor(db, &agent, seq))
        };
        let marked = self.history.write_and(receipts, mark).await;
        self.turns.lock().of(&reader).showing_until = 0;
        marked
    }
}

/// Changes, board entries and public chat, in order of arrival, for as long as they fit.
fn add_news(
    db: &rusqlite::Connection,
    reader: Reader,
    digest: &mut Digest,
    budget: &mut Budget,
    skip: bool,
) -> Result<()> {
    let mut cursor = reader.cursor(db)?;
    for (seq, record) in reader.feed(db, cursor, ITEMS)? {
        let fits = match &record.event {
            // A mention has come as mail, and an open offer is listed with the offers.
            Event::Public { from, mentions, .. }
                if from != reader.agent && mentions.iter().any(|name| name == reader.agent) =>
            {
                true
            }
            Event::Public { .. } => Message::of(record).is_none_or(|mut message| {
                clip(&mut message.body, "chat");
                add(budget, &mut digest.chat, message)
            }),
            Event::BoardAppended { .. } => BoardEntry::of(record).is_none_or(|mut entry| {
                clip(&mut entry.text, "board");
                add(budget, &mut digest.board, entry)
            }),
            _ => Change::of(record).is_none_or(|change| add(budget, &mut digest.changes, brief(change))),
        };
        if !fits {
            break;
        }
        (cursor, digest.shown.feed) = (seq, Some(seq));
    }
    digest.remaining.news = reader.feed_count(db, cursor)?;
    if skip && digest.remaining.news > 0 {
        (digest.shown.feed, digest.remaining.news) = (Some(query::last_seq(db)?), 0);
    }
    Ok(())
}

fn add<T: Serialize>(budget: &mut Budget, list: &mut Vec<T>, item: T) -> bool {
    budget.spend(&item).then(|| list.push(item)).is_some()
}

/// `bus log ID` has the rest.
fn brief(change: Change) -> Change {
    let mut files = Budget(NOTE_CHARS * 3).take(change.files.iter().cloned());
    files.extend((files.len() < change.files.len()).then(|| format!("and {} more", change.files.len() - files.len())));
    let (summary, branch) =
        (shorten(&change.summary, NOTE_CHARS * 2), change.branch.as_ref().map(|branch| shorten(branch, NOTE_CHARS)));
    Change {
        summary,
        files,
        branch,
        detail: change.detail.as_ref().map(|detail| shorten(detail, NOTE_CHARS / 2)),
        ..change
    }
}
