//! Commands that were carried out with no quorum, on one node's view of the ledger.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use meshbus_crdt::{Event, Uid};
use meshbus_net::NodeId;
use serde::{Deserialize, Serialize};

use super::{Act, Claim, Command, Ledger, Lock, Op, Outcome, Turn};
use crate::text::fold;
use crate::{Error, ErrorKind, Result};

/// Something that an agent holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Holding {
    Lock(Lock),
    Claim(Claim),
}

impl Holding {
    pub fn owner(&self) -> &str {
        match self {
            Self::Lock(Lock { owner, .. }) | Self::Claim(Claim { owner, .. }) => owner,
        }
    }

    pub fn grant(&self) -> Uid {
        match self {
            Self::Lock(Lock { grant, .. }) | Self::Claim(Claim { grant, .. }) => *grant,
        }
    }

    pub(super) fn with_owner(mut self, name: &str) -> Self {
        let (Self::Lock(Lock { owner, .. }) | Self::Claim(Claim { owner, .. })) = &mut self;
        *owner = name.into();
        self
    }

    /// What it is, spelled as every node would.
    pub(super) fn key(&self) -> (String, String) {
        (self.owner().into(), fold(&self.label()).trim_end_matches('/').into())
    }

    pub(super) fn label(&self) -> String {
        match self {
            Self::Lock(lock) => lock.target.to_string(),
            Self::Claim(claim) => format!("claim {}", claim.name),
        }
    }
}

/// Names the intents of one run of one node. It is new at each start, so a store that was rolled
/// back never reuses a number that the ledger has passed.
pub type Stream = Uid;

/// A command with what its node saw and did, so that a merge can tell where the two sides disagree.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Intent {
    pub command: Command,
    pub stream: Stream,
    /// Counts the stream's intents, from 1.
    pub seq: u64,
    /// The last unconfirmed intent of each other stream that was in its view, and the nodes that made those.
    pub saw: BTreeMap<Stream, u64>,
    pub near: BTreeSet<NodeId>,
    /// The causal clock of the last confirmed event that it knew. Whatever is later happened apart.
    pub base: u64,
    /// The node's estimate of ledger time.
    pub at: u64,
    pub gained: Vec<Holding>,
    pub lost: Vec<Holding>,
    /// The events that agents were told of at once.
    pub told: Vec<Uid>,
}

impl Intent {
    pub fn node(&self) -> NodeId {
        self.command.node
    }

    /// Whether `earlier` was in the view that this one was made on.
    pub(super) fn follows(&self, earlier: &Self) -> bool {
        if self.stream == earlier.stream {
            earlier.seq <= self.seq
        } else {
            self.saw.get(&earlier.stream).is_some_and(|seq| earlier.seq <= *seq)
        }
    }

    pub fn note_told(&mut self, event: &Event) {
        self.told.push(fingerprint(event));
    }
}

/// The same for an event and for its provisional form, which has no token.
pub(super) fn fingerprint(event: &Event) -> Uid {
    let mut event = event.clone();
    match &mut event {
        Event::LockAcquired { token, .. } => *token = 0,
        Event::HandoffOffered { id, .. } => return Uid::derived(&[id.as_bytes()]),
        _ => {}
    }
    Uid::derived(&[&meshbus_net::codec::encode(&event)])
}

/// The intents that can be merged now: none before one that it saw, and otherwise the lower rank first.
pub fn in_merge_order<'a>(ledger: &Ledger, pending: impl IntoIterator<Item = &'a Intent>) -> Vec<&'a Intent> {
    let mut queues: BTreeMap<Stream, VecDeque<&Intent>> = BTreeMap::new();
    for intent in pending.into_iter().filter(|intent| intent.seq > ledger.watermark(intent.stream)) {
        queues.entry(intent.stream).or_default().push_back(intent);
    }
    let ranked: Vec<NodeId> = ledger.ranked_members().iter().map(|member| member.id).collect();
    let mut queues: Vec<VecDeque<&Intent>> = queues.into_values().collect();
    queues.sort_by_key(|queue| {
        ranked.iter().position(|member| *member == ledger.heir_of(queue[0].node())).unwrap_or(usize::MAX)
    });
    let (mut merged, mut order) = (BTreeMap::new(), Vec::new());
    loop {
        let reached = |stream: &Stream| merged.get(stream).copied().unwrap_or_else(|| ledger.watermark(*stream));
        let is_ready = |intent: &&Intent| {
            intent.seq == reached(&intent.stream) + 1 && intent.saw.iter().all(|(stream, seq)| *seq <= reached(stream))
        };
        let Some(intent) =
            queues.iter_mut().find(|queue| queue.front().is_some_and(is_ready)).and_then(VecDeque::pop_front)
        else {
            return order;
        };
        merged.insert(intent.stream, intent.seq);
        order.push(intent);
    }
}

/// What a command did to a view.
pub struct Rehearsal {
    pub outcome: Outcome,
    pub gained: Vec<Holding>,
    pub lost: Vec<Holding>,
    pub events: Vec<Event>,
}

impl Op {
    /// Whether it can take something from an agent that has not agreed.
    pub(super) fn can_evict(&self) -> bool {
        matches!(
            self,
            Self::Act { act: Act::Unlock { force: true, .. } | Act::Takeover { .. } | Act::Unclaim { .. }, .. }
        )
    }
}

fn needs_quorum(what: String) -> Error {
    let hint = "`bus peers` shows which voters are missing; if they are gone for good, a person can run `bus peers rm NODE --force`";
    Error::new(ErrorKind::NoQuorum, format!("{what}, and this node cannot reach a quorum"), hint)
}

impl Ledger {
    pub fn watermark(&self, stream: Stream) -> u64 {
        self.watermarks.get(&stream).copied().unwrap_or(0)
    }

    /// Notes activity that no command has recorded. For views only.
    pub fn suppose_active(&mut self, name: &str, at: u64) {
        if let Some(agent) = self.agents.get_mut(name) {
            agent.last_seen = agent.last_seen.max(at);
        }
    }

    /// Carries out a command on a view, as of `now`. [`Op::Tick`] ends what has run out, and no
    /// other command does. `in_reach` says which nodes would hear of it.
    pub fn rehearse(&mut self, now: u64, command: &Command, in_reach: impl Fn(NodeId) -> bool) -> Result<Rehearsal> {
        let out_of_reach = |name: &str| {
            self.find_agent(name).ok().filter(|agent| !in_reach(agent.node)).map(|agent| agent.name.clone())
        };
        match &command.op {
            Op::Act { act: Act::RemoveAgent(_) | Act::RemoveNode(_) | Act::Promote(_) | Act::Import(_), .. }
            | Op::Admit { .. } => {
                return Err(needs_quorum("this changes who is on the bus".into()));
            }
            Op::Join { name, .. } if self.resident(command.node, name).is_err() && self.find_agent(name).is_ok() => {
                let hint = "choose another name with `bus join --name NAME`";
                return Err(Error::conflict(
                    format!("{name} is an agent of another node, and without a quorum it cannot move here"),
                    hint,
                ));
            }
            op if op.can_evict() => {
                let lost = self.clone().observe(now, command)?.lost;
                if let Some(owner) = lost.iter().find_map(|holding| out_of_reach(holding.owner())) {
                    return Err(needs_quorum(format!("the node of {owner} is out of reach")));
                }
            }
            _ => {}
        }
        self.observe(now, command)
    }

    /// Performs a command, and reports what changed hands.
    pub(super) fn observe(&mut self, now: u64, command: &Command) -> Result<Rehearsal> {
        self.now = self.now.max(now);
        self.turn = Turn { id: command.id, ..Turn::default() };
        let claims_before = self.claims.clone();
        self.locks.journal = Some(Vec::new());
        if matches!(command.op, Op::Tick) {
            self.pass_time();
        }
        let outcome = self.perform(command.node, command.op.clone());
        self.settle_queue();
        let (journal, events) = (self.locks.journal.take().unwrap_or_default(), std::mem::take(&mut self.turn.events));
        let (mut gained, mut lost) = (BTreeMap::new(), Vec::new());
        for (inserted, lock) in journal {
            let holding = Holding::Lock(lock);
            if inserted {
                gained.insert(holding.key(), holding);
            } else if gained.remove(&holding.key()).is_none() {
                lost.push(holding);
            }
        }
        let only_in = |ours: &BTreeMap<String, Claim>, theirs: &BTreeMap<String, Claim>| -> Vec<Holding> {
            let changed =
                ours.iter().filter(|(key, claim)| theirs.get(*key).is_none_or(|other| other.grant != claim.grant));
            changed.map(|(_, claim)| Holding::Claim(claim.clone())).collect()
        };
        lost.extend(only_in(&claims_before, &self.claims));
        let gained = gained.into_values().chain(only_in(&self.claims, &claims_before)).collect();
        let outcome = outcome?;
        if !matches!(command.op, Op::Tick) {
            self.recent.remember(command.node, command.id, self.now, Ok(outcome.clone()));
        }
        Ok(Rehearsal { outcome, gained, lost, events })
    }
}
