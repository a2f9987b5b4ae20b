//! Who is a member and who owns what: a pure state machine, with no clock and no I/O.
//!
//! Every node applies the same commands in the same order with [`Ledger::apply`]. A refused
//! command changes nothing but its sender's activity. Times are log time, in milliseconds.

mod agents;
mod automatic;
mod claims;
mod command;
mod glob;
mod handoffs;
mod intent;
mod locks;
mod members;
mod merge;
mod queue;
mod recent;
mod reconcile;
mod table;
mod target;
#[cfg(test)]
mod tests;
mod tickets;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use meshbus_crdt::{Event, Record, Uid};
use meshbus_net::{NodeId, Roster};
use serde::{Deserialize, Serialize};

pub use agents::Agent;
pub use claims::Claim;
pub use command::*;
pub use glob::is_glob;
pub use handoffs::Offer;
pub use intent::{Holding, Intent, Rehearsal, Stream, in_merge_order};
pub use locks::{DEFAULT_TTL, TTL_RANGE, check_path_count};
pub use members::Member;
pub use merge::{Merge, Past};
pub use queue::Waiter;
pub use table::{Lock, LockTable};
pub use target::{Region, Target, TargetSpec, scope_targets};

use crate::Result;
use recent::Recent;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// Counts forced recoveries; each starts a new log.
    generation: u32,
    /// What to add to this generation's log time, so that the ledger's own time carries on.
    epoch: u64,
    now: u64,
    /// The causal clock of the last event.
    clock: u64,
    roster: Roster,
    members: BTreeMap<NodeId, Member>,
    standing_ticket: Option<tickets::Standing>,
    agents: BTreeMap<String, Agent>,
    agents_joined: u32,
    /// Who removed each agent that is gone, so that it can be told.
    removed_by: BTreeMap<String, String>,
    /// The node, old name and new name of each agent that a merge renamed.
    renamed: Vec<(NodeId, String, String)>,
    /// Both by folded name.
    claims: BTreeMap<String, Claim>,
    closed_claims: BTreeMap<String, Claim>,
    imported_claims: BTreeSet<Uid>,
    locks: LockTable,
    queue: Vec<Waiter>,
    offers: BTreeMap<String, Offer>,
    /// How the latest handoffs ended, for those who come too late.
    ended: VecDeque<(String, String)>,
    last_handoff: u64,
    /// The last intent of each stream that has been merged.
    watermarks: BTreeMap<Stream, u64>,
    /// The node that took the place of each one that was replaced.
    heirs: BTreeMap<NodeId, NodeId>,
    /// The token of the last command, which says how far this copy has come.
    progress: u64,
    merge_threads: u64,
    recent: Recent,
    #[serde(skip)]
    turn: Turn,
}

/// What is gathered while one command is applied.
#[derive(Clone, Debug, Default)]
struct Turn {
    id: Uid,
    token: u64,
    events: Vec<Event>,
    /// A lock or a place was given up or moved, so a waiter's turn may have come.
    unsettled: bool,
    /// Events that notices have told already, by fingerprint.
    told: BTreeSet<Uid>,
}

/// Where a command stands in the log of the present generation.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    pub index: u64,
    pub at: u64,
}

/// A fencing token is the generation above this many bits of log index, and still fits a JSON number.
const INDEX_BITS: u32 = 40;

/// How many entries lie between two values of [`Ledger::progress`], if they are of one generation.
pub fn entries_between(earlier: u64, later: u64) -> Option<u64> {
    (earlier >> INDEX_BITS == later >> INDEX_BITS).then(|| later.saturating_sub(earlier))
}

#[derive(Debug)]
pub struct Applied {
    pub outcome: Result<Outcome>,
    /// The same on every node, ids included.
    pub records: Vec<Record>,
}

impl Ledger {
    pub fn apply(&mut self, position: Position, command: Command) -> Applied {
        if let Some(outcome) = self.outcome_of(command.node, command.id) {
            return Applied { outcome: outcome.clone(), records: Vec::new() };
        }
        let Command { id, node, clock, time, mut op } = command;
        let mut events = Vec::new();
        if let Op::Seed(seed) = &mut op
            && seed.generation > self.generation
        {
            *self = Self { epoch: seed.now.wrapping_sub(position.at), ..std::mem::take(seed) };
            events.push(Event::Recovered { generation: self.generation, node: node.to_string() });
        }
        self.now = self.now.max(self.time_at(position.at));
        self.clock = self.clock.max(clock);
        let token = u64::from(self.generation) << INDEX_BITS | position.index;
        self.progress = token;
        self.turn = Turn { id, token, events, ..Turn::default() };
        self.pass_time();
        let repeatable = matches!(op, Op::Tick | Op::Renew(_) | Op::Merge(_) | Op::Seed(_));
        let outcome = self.perform(node, op);
        self.settle_queue();
        if !repeatable {
            self.recent.remember(node, id, self.now, outcome.clone());
        }
        let Turn { events, told, .. } = std::mem::take(&mut self.turn);
        let record = |(event, nth): (Event, u32)| {
            self.clock += 1;
            let told = !told.is_empty() && told.contains(&intent::fingerprint(&event));
            Record {
                told,
                ..Record::new(Uid::derived(&[&id.0, &token.to_le_bytes(), &nth.to_le_bytes()]), self.clock, time, event)
            }
        };
        Applied { outcome, records: events.into_iter().zip(0..).map(record).collect() }
    }

    fn pass_time(&mut self) {
        self.expire_offers();
        self.expire_locks();
        self.settle_queue();
    }

    fn perform(&mut self, node: NodeId, op: Op) -> Result<Outcome> {
        match op {
            Op::Tick | Op::Seed(_) => Ok(Outcome::Done),
            Op::Renew(agents) => Ok(self.renew(node, &agents)),
            Op::Merge(merge) => Ok(self.merge(merge)),
            Op::Admit { admission, profile, replaces } => self.admit(node, admission, profile, replaces),
            Op::IssueTicket { pass, expires } => self.issue_ticket(node, pass, expires),
            Op::RevokeTicket(only) => Ok(self.revoke_ticket(node, only)),
            Op::Join { name, cli, person, automatic } => self.join(node, (name, cli), person, automatic),
            Op::Act { agent, act } => self.note_activity(node, &agent).and_then(|agent| self.act(&agent, act)),
        }
    }

    fn act(&mut self, agent: &str, act: Act) -> Result<Outcome> {
        match act {
            Act::Appear => Ok(Outcome::Done),
            Act::Leave => Ok(self.leave(agent)),
            Act::RemoveAgent(name) => self.remove_agent(agent, &name),
            Act::RemoveNode(node) => self.remove_node(agent, node),
            Act::Promote(node) => self.promote(agent, node),
            Act::Claim { name, status, note, scope } => self.claim(agent, name, status, (note, scope)),
            Act::Unclaim { name, status } => self.unclaim(agent, &name, status),
            Act::Import(claims) => Ok(self.import_claims(agent, claims)),
            Act::Lock(request) => self.lock(agent, request),
            Act::Edit { targets, scopes } => self.edit(agent, targets, &scopes),
            Act::KeepEditing(targets) => Ok(self.keep_editing(agent, &targets)),
            Act::EndEdits { rests } => Ok(self.end_edits(agent, rests)),
            Act::Unlock { targets, force, owner } => self.unlock(agent, &targets, force, owner.as_deref()),
            Act::Withdraw(place) => {
                let withdrawn = self.withdraw(None, |waiter| waiter.id == place && waiter.owner == agent);
                Ok(Outcome::Released { locks: Vec::new(), withdrawn })
            }
            Act::Offer { id, claim, to, capsule, scopes } => self.offer(agent, id, &claim, to, *capsule, &scopes),
            Act::Accept { id } => self.accept(agent, &id),
            Act::Reject { id, reason } => self.reject(agent, &id, reason),
            Act::Takeover { id, claim, reason, capsule, scopes } => {
                self.take_over(agent, id, &claim, reason, *capsule, &scopes)
            }
        }
    }

    fn emit(&mut self, event: Event) {
        self.turn.events.push(event);
    }

    /// The answer that a recent command got.
    pub fn outcome_of(&self, node: NodeId, id: Uid) -> Option<&Result<Outcome>> {
        self.recent.get(node, id)
    }

    /// When a lease or an offer next runs out, so that the leader can send [`Op::Tick`].
    pub fn next_deadline(&self) -> Option<u64> {
        let leases = self.locks.owners().filter_map(|owner| self.first_expiry(owner));
        leases.chain(self.offers.values().map(|offer| offer.expires)).min()
    }

    /// The ledger's time at a moment of the present log's.
    pub fn time_at(&self, log_time: u64) -> u64 {
        log_time.wrapping_add(self.epoch)
    }

    /// The time of the last command.
    pub fn now(&self) -> u64 {
        self.now
    }

    pub fn progress(&self) -> u64 {
        self.progress
    }

    pub fn generation(&self) -> u32 {
        self.generation
    }

    /// This state as the seed of a later generation, or as what a node goes by until it has caught up.
    pub fn carried_into(self, generation: u32, now: u64) -> Self {
        Self { generation, now: self.now.max(now), turn: Turn::default(), ..self }
    }

    /// The causal clock of the last event.
    pub fn clock(&self) -> u64 {
        self.clock
    }
}
