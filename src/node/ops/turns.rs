//! A session's turn: the news that hooks show during it, what holds its end, and what starts the next.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Context, Interrupted, Node};
use crate::Result;
use crate::api::*;
use crate::ledger::{Act, Agent, Op};
use crate::store::mail::Reader;
use crate::text::quote;

/// In milliseconds. A turn that is interrupted sends no word, so it counts as over after this much quiet.
const BUSY_FOR: u64 = 120_000;
/// How long one hook has to show news before another may.
const SHOWING_FOR: u64 = 2000;
/// How often the end of a turn is held for one message or offer.
const HOLDS: u32 = 3;
const OWED_SHOWN: usize = 10;
const OUTCASTS_KEPT: usize = 100;
/// Lets the hook that runs beside a new waiter hold the turn, or show the mail, first.
const WAITER_GRACE: Duration = Duration::from_millis(150);
const WAITER_PATIENCE: Duration = Duration::from_secs(20);
const PROVISIONAL: &str = "There is no quorum, so your edits go ahead under provisional locks. \
    If an agent out of reach edits the same files, you are both told when the mesh reconnects.";

impl Node {
    pub(super) fn note_busy(&self, agent: &str) {
        self.turns.lock().of(agent).busy_until = (self.clock.uptime)() + BUSY_FOR;
    }

    fn owes_provisional_notice(&self, agent: &str) -> bool {
        if !self.replica.is_supposing() {
            self.turns.lock().of(agent).told_provisional = false;
            return false;
        }
        let is_provisional = self.replica.view().automatic_locks(agent).any(|(_, lock)| lock.token == 0);
        is_provisional && !self.turns.lock().of(agent).told_provisional
    }

    pub(super) fn has_news(&self, agent: &Agent) -> Result<bool> {
        let reader = Reader { agent: &agent.name, joined: agent.joined };
        Ok(self.owes_provisional_notice(&agent.name) || self.database.read(|db| reader.has_unread(db))?)
    }

    pub(super) async fn news(
        &self,
        cx: &Context,
        GetNews { may_introduce, restate, in_turn }: GetNews,
    ) -> Result<News> {
        let agent = match self.active_agent(cx).await {
            Ok(agent) => agent,
            Err(error) => {
                let told = &mut self.turns.lock().told_outcast;
                if told.contains(&cx.caller.session) && !restate {
                    return Ok(News::default());
                }
                told.push_front(cx.caller.session.clone());
                told.truncate(OUTCASTS_KEPT);
                let notice = format!("{error}. You take no locks, and others' still bind you; {}.", error.hint);
                return Ok(News { notices: vec![notice], ..News::default() });
            }
        };
        let shown_at_start = self.turns.lock().of(&agent.name).shown_at_start.take();
        if in_turn {
            self.note_busy(&agent.name);
            if let Some(shown) = shown_at_start {
                self.mark_read(cx, MarkRead { shown }).await?;
            }
        }
        self.history.mail_settled().await?;
        let (has_news, is_provisional) = (self.has_news(&agent)?, self.owes_provisional_notice(&agent.name));
        let is_whole = {
            let (mut turns, now) = (self.turns.lock(), (self.clock.uptime)());
            let turn = turns.of(&agent.name);
            let is_whole = (may_introduce && std::mem::take(&mut turn.needs_introduction)) | restate;
            if !is_whole && (!has_news || now < turn.showing_until) {
                return Ok(News::default());
            }
            turn.told_provisional |= is_provisional;
            is_whole
        };
        let digest = if is_whole { self.digest(&agent, false)? } else { self.digest_of_news(&agent)? };
        if digest.shown != Shown::default() {
            self.turns.lock().of(&agent.name).showing_until = (self.clock.uptime)() + SHOWING_FOR;
        }
        Ok(News {
            notices: is_provisional.then(|| PROVISIONAL.into()).into_iter().collect(),
            digest: Some(digest),
            is_whole,
        })
    }

    /// Each with a key that changes when there is something new to answer, and how often it may hold a turn.
    fn owed(&self, agent: &str) -> Result<Vec<(String, u32, String)>> {
        let mut owed = Vec::new();
        for thread in self.open_threads(Some(agent))? {
            let (id, other) = (&thread.id, thread.other_party(agent).unwrap_or_default());
            let next = match thread.status {
                ThreadStatus::NeedsDecision if self.senior(&thread.parties) == agent => {
                    format!("Thread {id} with {other} needs your decision: `bus thread {id}`, then `bus decide {id} …`")
                }
                ThreadStatus::NeedsDecision => continue,
                _ if thread.messages.last().is_some_and(|last| last.from == agent) => continue,
                _ if thread.parties[0] == agent => format!(
                    "{other} has answered, and waits for your word: `bus thread {id}`, then `bus reply {id} …` or `bus resolve {id} …`"
                ),
                _ => format!(
                    "{other} is blocked on your answer: `bus thread {id}`, then `bus reply {id} …` or `bus resolve {id} …`"
                ),
            };
            owed.push((format!("{id} {} {}", thread.messages.len(), thread.status), HOLDS, next));
        }
        for Handoff { id, from, to, .. } in
            self.replica.view().offers().filter(|offer| offer.is_open_to(agent)).map(|offer| &offer.handoff)
        {
            let (whom, holds, id) = if to.is_some() { ("you", HOLDS, quote(id)) } else { ("anyone", 1, quote(id)) };
            let next = format!(
                "{from} offers work to {whom}: `bus capsule {id}`, then `bus accept {id}` or `bus reject {id}`"
            );
            owed.push((id, holds, next));
        }
        Ok(owed)
    }

    pub(super) async fn end_turn(&self, cx: &Context, EndTurn { was_held }: EndTurn) -> Result<TurnEnd> {
        let Ok(agent) = self.active_agent(cx).await else { return Ok(TurnEnd { owed: Vec::new() }) };
        self.history.mail_settled().await?;
        let mut owed = self.owed(&agent.name)?;
        {
            let mut turns = self.turns.lock();
            let turn = turns.of(&agent.name);
            // A CLI may count a turn that was woken as one that was held.
            let may_hold = std::mem::take(&mut turn.was_woken) || !was_held;
            turn.holds.retain(|key, _| owed.iter().any(|(other, ..)| other == key));
            owed.retain(|(key, limit, _)| may_hold && turn.holds.get(key).is_none_or(|held| held < limit));
            owed.truncate(OWED_SHOWN);
            owed.iter().for_each(|(key, ..)| *turn.holds.entry(key.clone()).or_default() += 1);
            turn.busy_until = if owed.is_empty() { 0 } else { (self.clock.uptime)() + BUSY_FOR };
        }
        if owed.is_empty() {
            self.end_edits(cx, &agent.name, false).await?;
        }
        Ok(TurnEnd { owed: owed.into_iter().map(|(.., next)| next).collect() })
    }

    pub(super) async fn end_edits(&self, cx: &Context, agent: &str, rests: bool) -> Result<()> {
        if rests || self.replica.view().automatic_locks(agent).next().is_some() {
            let op = Op::Act { agent: agent.into(), act: Act::EndEdits { rests } };
            self.submit_by(Uid::derived(&[&cx.id.0]), op, Some(cx.deadline)).await?;
        }
        Ok(())
    }

    pub(super) async fn end_session(&self, cx: &Context, EndSession { cleared }: EndSession) -> Result<()> {
        let is_bound = self.residents.lock().bound(&cx.caller).is_some();
        let Some(agent) = self.identify(&cx.caller).ok().filter(|_| is_bound) else { return Ok(()) };
        {
            let mut turns = self.turns.lock();
            let turn = turns.of(&agent.name);
            (turn.has_ended, turn.waiter, turn.cleared_at) = (true, None, cleared.then(|| (self.clock.uptime)()));
        }
        self.waiters_changed.send_replace(());
        self.end_edits(cx, &agent.name, agent.automatic && !agent.left && !cleared).await
    }

    /// It is no sign of life, or an idle session would hold its locks for ever.
    pub(super) async fn await_wake(
        &self,
        cx: &Context,
        AwaitWake { waiter, is_new, in_turn }: AwaitWake,
    ) -> Result<Wake> {
        let Ok(agent) = self.identify(&cx.caller) else { return Ok(Wake::Never) };
        {
            let mut turns = self.turns.lock();
            let turn = turns.of(&agent.name);
            if is_new || turn.waiter.is_none() {
                (turn.waiter, turn.busy_until) = (Some(waiter), if in_turn { turn.busy_until } else { 0 });
            }
        }
        self.waiters_changed.send_replace(());
        if is_new {
            sleep(WAITER_GRACE).await;
        }
        let (reader, deadline) =
            (Reader { agent: &agent.name, joined: agent.joined }, Instant::now() + WAITER_PATIENCE);
        let check = || {
            let latest = self.database.read(|db| reader.latest_waking(db))?;
            let mut turns = self.turns.lock();
            let turn = turns.of(&agent.name);
            if turn.waiter != Some(waiter) || turn.has_ended {
                return Ok(Some(Wake::Never));
            }
            let is_needed = latest > turn.woken_for && turn.busy_until <= (self.clock.uptime)();
            if is_needed {
                (turn.woken_for, turn.was_woken) = (latest, true);
            }
            Ok(is_needed.then_some(Wake::Needed))
        };
        let mut waiters = self.waiters_changed.subscribe();
        loop {
            let patience = deadline.saturating_duration_since(Instant::now());
            tokio::select! {
                biased;
                waited = self.wait_for(cx, (None, patience), self.history.arrivals(), check) => {
                    return Ok(waited?.unwrap_or_else(|why| if why == Interrupted::HungUp { Wake::Never } else { Wake::NotYet }));
                }
                Ok(()) = waiters.changed() => {}
            }
        }
    }
}
