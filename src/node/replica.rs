//! This node's copy of the ledger, and its view: that copy with the known intents on top.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use futures::future::BoxFuture;
use meshbus_crdt::{CausalClock, Event, Record, Uid};
use meshbus_net::NodeId;
use meshbus_net::codec::{decode, encode};
use meshbus_net::consensus::{Machine, Uptime};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::sync::{oneshot, watch};

use super::history::History;
use super::machine::Clock;
use crate::Result;
use crate::ledger::{Command, Intent, Ledger, Outcome, Position, Stream, in_merge_order};

/// Where the events of applied commands go.
pub struct Feed {
    pub history: History,
    pub causal: Arc<CausalClock>,
}

pub struct View {
    pub ledger: Ledger,
    /// The last intent of each stream that is in it.
    pub applied: BTreeMap<Stream, u64>,
    contests: Vec<Event>,
}

#[derive(Default)]
pub struct State {
    confirmed: Ledger,
    /// What the node knew before its log was started afresh. It stands in until the new log has the node as a member.
    standby: Option<Ledger>,
    /// Intents that are not merged yet, each with whether it is on disk here.
    pub pending: BTreeMap<(Stream, u64), (Intent, bool)>,
    /// When agents were last active, which the ledger may not have heard.
    pub active: BTreeMap<String, u64>,
    cut_off: bool,
    /// Made when it is needed, and dropped when what it was made from changes.
    view: Option<View>,
}

impl State {
    pub fn base(&self) -> &Ledger {
        self.standby.as_ref().unwrap_or(&self.confirmed)
    }

    /// Those of a node, and of any that it replaced.
    pub fn intents_of(&self, node: NodeId) -> impl Iterator<Item = &Intent> {
        self.pending.values().map(|(intent, _)| intent).filter(move |intent| self.base().heir_of(intent.node()) == node)
    }

    pub fn last_intent(&self, stream: Stream) -> u64 {
        let last = self.pending.range((stream, 0)..=(stream, u64::MAX)).next_back();
        last.map_or_else(|| self.base().watermark(stream), |((_, seq), _)| *seq)
    }

    pub fn supposed(&mut self) -> &mut View {
        let view = self.view.take().unwrap_or_else(|| {
            let order = in_merge_order(self.base(), self.pending.values().map(|(intent, _)| intent));
            let applied = order.iter().map(|intent| (intent.stream, intent.seq)).collect();
            let (mut ledger, contests) = self.base().supposing(order.into_iter().cloned().collect());
            self.active.iter().for_each(|(agent, at)| ledger.suppose_active(agent, *at));
            View { ledger, applied, contests }
        });
        self.view.insert(view)
    }

    pub fn forget_view(&mut self) {
        self.view = None;
    }

    /// With a quorum, others' intents are about to be merged, and only confirmed state is shown.
    fn is_supposing(&self, me: NodeId) -> bool {
        self.cut_off || self.intents_of(me).next().is_some()
    }
}

/// How to get ledger time. It has a lock of its own, since time is asked for while the view is held.
#[derive(Clone, Copy)]
enum Time {
    /// Log time plus this.
    Log(u64),
    /// Uptime plus this.
    Standby(u64),
}

pub struct Replica {
    me: NodeId,
    generation: u32,
    state: Mutex<State>,
    time: Mutex<Time>,
    uptime: Uptime,
    awaited: Mutex<BTreeMap<Uid, Vec<oneshot::Sender<Result<Outcome>>>>>,
    changed: watch::Sender<()>,
    feed: Option<Feed>,
}

impl Replica {
    pub fn new(
        (me, generation): (NodeId, u32),
        (standby, active): (Option<Ledger>, BTreeMap<String, u64>),
        clock: &Clock,
        feed: Option<Feed>,
    ) -> Self {
        let resumed_at =
            |standby: &Ledger| active.values().copied().fold(standby.now(), u64::max).wrapping_sub((clock.uptime)());
        let time = Mutex::new(standby.as_ref().map_or(Time::Log(0), |standby| Time::Standby(resumed_at(standby))));
        let state = Mutex::new(State { standby, active, ..State::default() });
        Self {
            me,
            generation,
            state,
            time,
            uptime: clock.uptime.clone(),
            awaited: Mutex::default(),
            changed: watch::Sender::new(()),
            feed,
        }
    }

    /// What commands read.
    pub fn view(&self) -> MappedMutexGuard<'_, Ledger> {
        MutexGuard::map(self.state.lock(), |state| match state.is_supposing(self.me) {
            true => &mut state.supposed().ledger,
            false => state.standby.as_mut().unwrap_or(&mut state.confirmed),
        })
    }

    pub fn confirmed(&self) -> MappedMutexGuard<'_, Ledger> {
        MutexGuard::map(self.state.lock(), |state| &mut state.confirmed)
    }

    pub fn standby(&self) -> Option<Ledger> {
        self.state.lock().standby.clone()
    }

    pub fn is_standing_by(&self) -> bool {
        self.state.lock().standby.is_some()
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn time(&self, log_time: u64) -> u64 {
        match *self.time.lock() {
            Time::Log(epoch) => log_time.wrapping_add(epoch),
            Time::Standby(offset) => (self.uptime)().wrapping_add(offset),
        }
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub fn announce_change(&self) {
        self.changed.send_replace(());
    }

    pub fn is_cut_off(&self) -> bool {
        self.state.lock().cut_off
    }

    /// Whether it changed.
    pub fn set_cut_off(&self, cut_off: bool) -> bool {
        let changed = std::mem::replace(&mut self.state.lock().cut_off, cut_off) != cut_off;
        changed.then(|| self.announce_change()).is_some()
    }

    pub fn is_supposing(&self) -> bool {
        self.state.lock().is_supposing(self.me)
    }

    pub fn has_own_intents(&self) -> bool {
        self.state.lock().intents_of(self.me).next().is_some()
    }

    /// What `agent` and another both hold, among islands that have met but still have no quorum.
    pub fn contests_of(&self, agent: &str) -> Vec<Event> {
        let mut state = self.state.lock();
        let without_thread = |event: &Event| match event.clone() {
            Event::Contested { agents, contests, .. } if agents.iter().any(|party| party == agent) => {
                Some(Event::Contested { agents, contests, thread: None })
            }
            _ => None,
        };
        if state.cut_off { state.supposed().contests.iter().filter_map(without_thread).collect() } else { Vec::new() }
    }

    pub fn note_active(&self, agent: &str, at: u64) {
        let mut state = self.state.lock();
        state.active.insert(agent.into(), at);
        state.view.iter_mut().for_each(|view| view.ledger.suppose_active(agent, at));
    }

    /// Takes in the intents among records that are on disk.
    pub fn add_intents<'a>(&self, records: impl IntoIterator<Item = &'a Record>) {
        let intents = records.into_iter().filter_map(|record| match &record.event {
            Event::Intent { intent, .. } => serde_json::from_value::<Intent>(intent.clone()).ok(),
            _ => None,
        });
        for intent in intents {
            let mut state = self.state.lock();
            if intent.seq > state.base().watermark(intent.stream)
                && state.pending.insert((intent.stream, intent.seq), (intent, true)).is_none()
            {
                state.view = None;
            }
            self.announce_change();
        }
    }

    pub fn expect(&self, id: Uid) -> oneshot::Receiver<Result<Outcome>> {
        let (sender, outcome) = oneshot::channel();
        let mut awaited = self.awaited.lock();
        awaited.retain(|_, senders| senders.iter().any(|sender| !sender.is_closed()));
        awaited.entry(id).or_default().push(sender);
        outcome
    }

    fn answer(&self, id: Uid, outcome: &Result<Outcome>) {
        for sender in self.awaited.lock().remove(&id).unwrap_or_default() {
            sender.send(outcome.clone()).ok();
        }
    }

    fn confirmed_changed(&self, state: &mut State) {
        if state.confirmed.generation() == self.generation && state.confirmed.roster().admitted.contains_key(&self.me) {
            state.standby = None;
        }
        if state.standby.is_none() {
            let State { confirmed, pending, view, .. } = state;
            pending.retain(|(stream, seq), _| *seq > confirmed.watermark(*stream));
            (*self.time.lock(), *view) = (Time::Log(confirmed.time_at(0)), None);
        }
        self.feed.iter().for_each(|feed| feed.causal.observe(state.confirmed.clock()));
        self.announce_change();
    }
}

impl Machine for Replica {
    fn apply(&self, index: u64, at: u64, command: &[u8]) -> io::Result<()> {
        let unknown = |error| {
            io::Error::other(format!("a newer version of bus wrote log entry {index}; upgrade this node ({error})"))
        };
        let command: Command = decode(command).map_err(unknown)?;
        let (id, mut state) = (command.id, self.state.lock());
        let applied = state.confirmed.apply(Position { index, at }, command);
        // Before the seed there is no ledger to answer from; the command will be sent again.
        if state.confirmed.generation() == self.generation {
            self.answer(id, &applied.outcome);
        }
        self.confirmed_changed(&mut state);
        if let Some(feed) = &self.feed {
            feed.history.note_events(applied.records);
        }
        Ok(())
    }

    fn snapshot(&self) -> BoxFuture<'static, io::Result<Vec<u8>>> {
        let (state, settled) = (encode(&*self.confirmed()), self.feed.as_ref().map(|feed| feed.history.settled()));
        Box::pin(async move {
            futures::future::OptionFuture::from(settled).await.transpose().map(|_| state).map_err(io::Error::other)
        })
    }

    fn restore(&self, snapshot: &[u8]) -> io::Result<()> {
        let mut state = self.state.lock();
        state.confirmed = decode(snapshot)?;
        let awaited: Vec<Uid> = self.awaited.lock().keys().copied().collect();
        for id in awaited {
            state.confirmed.outcome_of(self.me, id).into_iter().for_each(|outcome| self.answer(id, outcome));
        }
        self.confirmed_changed(&mut state);
        Ok(())
    }
}
