//! Replays intents: on the confirmed ledger, to merge them, or on a copy, to make a node's view.

use std::collections::{BTreeMap, BTreeSet};

use meshbus_crdt::Event;
use serde::{Deserialize, Serialize};

use super::reconcile::Beliefs;
use super::{Act, Command, Holding, Intent, Ledger, LockTable, Op, Outcome, Target, Turn};
use crate::text::fold;
use crate::{Error, Result};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Merge {
    /// From [`in_merge_order`](super::in_merge_order).
    pub intents: Vec<Intent>,
    /// When agents were last active, by the word of their own nodes. Renewals are in no intent.
    pub active: BTreeMap<String, u64>,
    /// What was held and given up since the oldest `base`, from the leader's history.
    pub past: Vec<Past>,
}

/// A lock or claim that has ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Past {
    pub owner: String,
    /// The causal clock of its end.
    pub clock: u64,
    /// Another agent ended it on purpose.
    pub forced: bool,
    /// A lock's target and whether it was shared, or a claim's name.
    pub what: std::result::Result<(Target, bool), String>,
}

impl Merge {
    /// Adds those of `endings` that overlap something gained.
    pub fn recall(&mut self, endings: impl Iterator<Item = Past>) {
        let (mut locks, mut claims) = (LockTable::default(), BTreeSet::new());
        for holding in self.intents.iter().flat_map(|intent| &intent.gained) {
            match holding {
                Holding::Lock(lock) => locks.insert(lock.clone()),
                Holding::Claim(claim) => claims.extend([fold(&claim.name)]),
            }
        }
        self.past.extend(endings.filter(|past| match &past.what {
            Ok((target, _)) => locks.overlapping(target).next().is_some(),
            Err(claim) => claims.contains(&fold(claim)),
        }));
    }
}

impl Past {
    pub fn of(clock: u64, event: Event) -> Option<Self> {
        let forced = matches!(event, Event::LockForced { .. });
        let (owner, what) = match event {
            Event::LockReleased { lock, owner, shared }
            | Event::LockExpired { lock, owner, shared, .. }
            | Event::LockForced { lock, owner, shared, .. } => (owner, Ok((Target::referred_to(lock).ok()?, shared))),
            Event::ClaimClosed { claim, owner, .. } => (owner?, Err(claim)),
            _ => return None,
        };
        Some(Self { owner, clock, forced, what })
    }
}

impl Ledger {
    /// This ledger with intents applied provisionally, and the contests among them. No time passes.
    pub fn supposing(&self, intents: Vec<Intent>) -> (Self, Vec<Event>) {
        let mut view = Self { turn: Turn::default(), ..self.clone() };
        view.merge(Merge { intents, ..Merge::default() });
        view.settle_queue();
        let mut events = std::mem::take(&mut view.turn.events);
        events.retain(|event| matches!(event, Event::Contested { thread: Some(_), .. }));
        (view, events)
    }

    pub(super) fn is_view(&self) -> bool {
        self.turn.token == 0
    }

    pub(super) fn merge(&mut self, Merge { mut intents, active, past }: Merge) -> Outcome {
        intents.iter_mut().for_each(|intent| intent.command.node = self.heir_of(intent.node()));
        let mut reached = self.watermarks.clone();
        let is_next = |intent: &&Intent| {
            let watermark = reached.entry(intent.stream).or_default();
            (intent.seq == *watermark + 1).then(|| *watermark += 1).is_some()
        };
        let intents: Vec<&Intent> = intents.iter().filter(is_next).collect();
        let mut beliefs = Beliefs::new(self, &intents, past, active);
        for intent in intents {
            self.watermarks.insert(intent.stream, intent.seq);
            self.turn.id = intent.command.id;
            self.turn.told.extend(&intent.told);
            let outcome = self.replay(intent);
            self.settle_queue();
            beliefs.note(self, intent, outcome.err());
        }
        beliefs.settle(self);
        Outcome::Done
    }

    fn replay(&mut self, intent: &Intent) -> Result<()> {
        let Command { id, node, op, .. } = &intent.command;
        if self.is_view() {
            self.now = self.now.max(intent.at);
            self.expire_offers();
        }
        // It may have been committed just as its node was cut off.
        if self.outcome_of(*node, *id).is_some() {
            return Ok(());
        }
        match op {
            Op::Tick => {
                self.replay_lapses(intent);
                return Ok(());
            }
            Op::Join { name, .. } => self.make_room_for(*node, name),
            Op::Act { agent, .. } if op.can_evict() => {
                let lost =
                    self.clone().observe(self.now, &intent.command).map(|rehearsal| rehearsal.lost).unwrap_or_default();
                let seen = |holding: &&Holding| {
                    holding.owner() == self.name_on(*node, agent)
                        || intent.lost.iter().any(|seen| seen.grant() == holding.grant())
                };
                if let Some(unseen) = lost.iter().find(|holding| !seen(holding)) {
                    let message =
                        format!("{} went to {} in the meantime, and was left alone", unseen.label(), unseen.owner());
                    return Err(Error::conflict(message, "look again with `bus status`"));
                }
            }
            // An update of a claim that has since been closed or moved must not open it afresh.
            Op::Act { agent, act: Act::Claim { name, .. } } if intent.gained.is_empty() => {
                self.own_claim(self.name_on(*node, agent), name)?;
            }
            Op::Act { .. } => {}
            _ => return Ok(()),
        }
        let first_event = self.turn.events.len();
        let outcome = self.perform(*node, op.clone());
        // Its agent was told that it had to wait, and so must hear that it need not.
        if outcome == Ok(Outcome::Granted) && intent.gained.is_empty() {
            for event in &mut self.turn.events[first_event..] {
                if let Event::LockAcquired { via, .. } = event {
                    *via = Some("wait".into());
                }
            }
        }
        self.recent.remember(*node, *id, self.now, outcome.clone());
        outcome.map(drop)
    }

    /// A cut-off node cannot see renewals elsewhere, so its word that a confirmed lease ran out
    /// counts only for its own agents.
    fn replay_lapses(&mut self, intent: &Intent) {
        for lapsed in &intent.lost {
            let Holding::Lock(lapsed) = lapsed else { continue };
            let owner = self.name_on(intent.node(), &lapsed.owner);
            let is_own = self.agent(owner).is_some_and(|agent| agent.node == intent.node());
            let held = self
                .held(owner, &lapsed.target)
                .filter(|(_, lock)| lock.grant == lapsed.grant && lock.pending.is_none());
            if let Some((id, _)) = held.filter(|(_, lock)| self.is_view() || is_own || lock.token == self.turn.token) {
                self.expire(id);
            }
        }
    }
}
