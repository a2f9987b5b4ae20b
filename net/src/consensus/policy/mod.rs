//! The rank policy: who campaigns, who votes, and when leadership moves back.
//!
//! It is pure. openraft keeps every action safe whatever this decides; a poor decision costs only
//! time. Call [`Policy::step`] whenever a fact changes, and again by [`Decision::stands_for`].

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::NodeId;

/// How often a leader sends heartbeats, which are most of what a node at rest does.
pub(super) const HEARTBEAT: Duration = Duration::from_millis(200);
/// Silence from a leader, beyond four round trips, that counts as its loss: a heartbeat, and time for TCP to send it again.
const LEADER_SILENCE: Duration = Duration::from_millis(500);
/// Voters answer every heartbeat, so a leader can tell that it has lost them sooner than pings would.
const VOTER_SILENCE: Duration = LEADER_SILENCE.saturating_mul(2);
/// Other members are heard through pings, once a second.
const MEMBER_SILENCE: Duration = Duration::from_millis(2500);
/// What an election gets, beyond four round trips, before another is started.
const ELECTION_PATIENCE: Duration = Duration::from_millis(250);
/// How long an absent voter keeps its vote. Two survivors of three are no worse off as one voter
/// and a learner, so this only has to outlast a restart.
const VOTER_GRACE: Duration = Duration::from_secs(4);
/// A member that dropped out waits this long to vote or lead, doubled for each recent drop.
const HOLD_DOWN: Duration = Duration::from_millis(500);
const LONGEST_HOLD_DOWN: Duration = Duration::from_secs(60);
const DROP_MEMORY: Duration = Duration::from_secs(300);

/// How stale a judgement may be, and how stale while the leader is heard and the voters answer it.
const RECHECK: Duration = Duration::from_millis(100);
const RECHECK_AT_REST: Duration = Duration::from_millis(500);

/// A member, in a list sorted by rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seat {
    pub node: NodeId,
    pub machine: u64,
}

/// Orders logs as Raft does: term, that term's leader, index.
pub(super) type LogRank = Option<(u64, NodeId, u64)>;

/// What each node tells the members that it is linked to, whenever it changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Report {
    /// Set by a node that has no live leader, to how far its log goes. Learners set it too, since
    /// one may have been made a voter by an entry that it has yet to receive.
    pub leaderless: Option<(LogRank,)>,
    /// It does not know itself for a voter, so it will not stand.
    pub learner: bool,
    /// Set by a leader that cannot reach a majority.
    pub stranded: bool,
    /// It is stopping, and wants to hand on its vote.
    pub leaving: bool,
    pub sees: BTreeSet<NodeId>,
}

/// A linked member.
#[derive(Clone, Debug, Default)]
pub(super) struct Peer {
    pub rtt: Duration,
    pub silent: Duration,
    pub report: Option<Report>,
    /// Known to a leader only: it has nearly the whole log.
    pub caught_up: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Facts {
    pub now: Duration,
    pub me: NodeId,
    pub leaving: bool,
    pub seats: Vec<Seat>,
    pub peers: BTreeMap<NodeId, Peer>,
    pub term: u64,
    pub log: LogRank,
    /// The leader that this node's vote is committed to, which may be itself.
    pub leader: Option<NodeId>,
    /// How long since that leader's last append arrived over the present link.
    pub leader_silent: Option<Duration>,
    /// One set of voters, or two while they change.
    pub voters: Vec<BTreeSet<NodeId>>,
    /// Voters and learners.
    pub replicas: BTreeSet<NodeId>,
    /// A change of membership is under way.
    pub changing: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Action {
    /// Stand for election now, without waiting out the lease.
    Campaign,
    AddLearners(BTreeSet<NodeId>),
    RemoveLearners(BTreeSet<NodeId>),
    SetVoters(BTreeSet<NodeId>),
    TransferTo(NodeId),
}

#[derive(Debug)]
pub(super) struct Decision {
    pub report: Report,
    /// A live leader that has a quorum.
    pub leader: Option<NodeId>,
    /// With no leader: whether enough voters are in reach to elect one.
    pub electable: bool,
    /// Nothing more can be handed on, so a leaving node may go.
    pub free_to_leave: bool,
    pub action: Option<Action>,
    pub stands_for: Duration,
}

#[derive(Default)]
struct Attendance {
    present_since: Option<Duration>,
    last_present: Duration,
    leaving: bool,
    drops: VecDeque<Duration>,
}

#[derive(Default)]
pub(super) struct Policy {
    attendance: BTreeMap<NodeId, Attendance>,
    term: Option<u64>,
    /// When the term last changed, or this node last campaigned or transferred.
    stirred: Option<Duration>,
}

impl Facts {
    fn majority(&self, counts: impl Fn(NodeId) -> bool) -> bool {
        let holds = |voters: &BTreeSet<NodeId>| voters.iter().filter(|node| counts(**node)).count() * 2 > voters.len();
        !self.voters.is_empty() && self.voters.iter().all(holds)
    }

    fn votes(&self, node: NodeId) -> bool {
        self.voters.iter().any(|voters| voters.contains(&node))
    }

    fn heard_within(&self, node: NodeId, silence: Duration) -> bool {
        node == self.me || self.peers.get(&node).is_some_and(|peer| peer.silent < silence + peer.rtt * 4)
    }

    fn reaches(&self, node: NodeId) -> bool {
        self.heard_within(node, MEMBER_SILENCE)
    }

    fn report_of(&self, node: NodeId) -> Option<&Report> {
        self.peers.get(&node).filter(|_| self.reaches(node))?.report.as_ref()
    }

    fn is_leaving(&self, node: NodeId) -> bool {
        if node == self.me { self.leaving } else { self.report_of(node).is_some_and(|report| report.leaving) }
    }

    /// How soon silence could count as a loss.
    fn time_to_doubt(&self, leader: Option<NodeId>) -> Duration {
        let quietest_voter =
            || self.peers.iter().filter(|(node, _)| self.votes(**node)).map(|(_, peer)| peer.silent).max();
        match leader {
            _ if self.leaving => RECHECK,
            Some(leader) if leader == self.me => {
                VOTER_SILENCE.saturating_sub(quietest_voter().unwrap_or_default()).clamp(RECHECK, RECHECK_AT_REST)
            }
            Some(leader) => {
                let allowed = self.peers.get(&leader).map_or(LEADER_SILENCE, silence_allowed_as_leader);
                allowed.saturating_sub(self.leader_silent.unwrap_or_default()).min(RECHECK_AT_REST)
            }
            None => RECHECK,
        }
    }

    fn live_leader(&self) -> Option<NodeId> {
        self.leader.filter(|leader| {
            let heard = |(silent, peer): (Duration, &Peer)| silent < silence_allowed_as_leader(peer);
            *leader == self.me || self.leader_silent.zip(self.peers.get(leader)).is_some_and(heard)
        })
    }
}

impl Policy {
    pub fn step(&mut self, facts: &Facts) -> Decision {
        self.take_attendance(facts);
        let live = facts.live_leader();
        let leading = live == Some(facts.me);
        let report = Report {
            leaderless: live.is_none().then_some((facts.log,)),
            learner: !facts.votes(facts.me),
            stranded: leading && !facts.majority(|node| facts.heard_within(node, VOTER_SILENCE)),
            leaving: facts.leaving,
            sees: facts.peers.keys().copied().filter(|node| facts.reaches(*node)).collect(),
        };
        let stranded =
            report.stranded || live.and_then(|leader| facts.report_of(leader)).is_some_and(|its| its.stranded);
        let leader = live.filter(|_| !stranded);
        let action = match leader {
            Some(_) if leading => self.govern(facts, &report),
            None if live.is_none() && self.is_calm(facts) && is_successor(facts, &report) => Some(Action::Campaign),
            _ => None,
        };
        if matches!(action, Some(Action::Campaign | Action::TransferTo(_))) {
            self.stirred = Some(facts.now);
        }
        let electable = !stranded && facts.majority(|node| facts.reaches(node));
        let has_heir = facts.seats.iter().any(|seat| facts.report_of(seat.node).is_some_and(|its| !its.leaving));
        let burdened = leading || facts.votes(facts.me);
        let free_to_leave = !burdened || !has_heir || (leader.is_none() && !electable);
        Decision { report, leader, electable, free_to_leave, action, stands_for: facts.time_to_doubt(leader) }
    }

    fn take_attendance(&mut self, facts: &Facts) {
        if self.term.replace(facts.term).is_some_and(|before| before != facts.term) {
            self.stirred = Some(facts.now);
        }
        self.attendance.retain(|node, _| facts.seats.iter().any(|seat| seat.node == *node));
        for seat in &facts.seats {
            let fresh = || Attendance { last_present: facts.now, ..Attendance::default() };
            let record = self.attendance.entry(seat.node).or_insert_with(fresh);
            if facts.reaches(seat.node) {
                record.present_since.get_or_insert(facts.now);
                (record.last_present, record.leaving) = (facts.now, facts.is_leaving(seat.node));
            } else if record.present_since.take().is_some() && !record.leaving {
                record.drops.push_back(facts.now);
            }
            record.drops.retain(|at| facts.now - *at < DROP_MEMORY);
        }
    }

    /// No election or transfer is likely to be under way.
    fn is_calm(&self, facts: &Facts) -> bool {
        let slowest = facts.peers.iter().filter(|(node, _)| facts.votes(**node)).map(|(_, peer)| peer.rtt).max();
        self.stirred.is_none_or(|at| facts.now - at >= ELECTION_PATIENCE + slowest.unwrap_or_default() * 4)
    }

    /// Here long enough, given how often it has dropped out lately, and up to date.
    fn is_steady(&self, facts: &Facts, node: NodeId) -> bool {
        let record = &self.attendance[&node];
        let hold = match record.drops.len() {
            0 => Duration::ZERO,
            drops => (HOLD_DOWN * (1 << drops.min(10))).min(LONGEST_HOLD_DOWN),
        };
        record.present_since.is_some_and(|since| facts.now - since >= hold) && is_fit(facts, node)
    }

    fn govern(&self, facts: &Facts, report: &Report) -> Option<Action> {
        if facts.changing || facts.seats.is_empty() {
            return None;
        }
        let seated: BTreeSet<NodeId> = facts.seats.iter().map(|seat| seat.node).collect();
        let newcomers = &seated - &facts.replicas;
        if !newcomers.is_empty() {
            return Some(Action::AddLearners(newcomers));
        }
        let front = self.front(facts, report)?;
        let voters = self.voters(facts, front);
        let strays = &facts.replicas - &seated;
        if facts.voters != [voters.clone()] {
            Some(Action::SetVoters(voters))
        } else if front.node != facts.me {
            let retrying = self.stirred.is_some() && facts.votes(facts.me) && !facts.leaving;
            (!retrying || self.is_calm(facts)).then_some(Action::TransferTo(front.node))
        } else {
            (!strays.is_empty()).then_some(Action::RemoveLearners(strays))
        }
    }

    /// Who should lead: the lowest rank that is steady and would cut off nobody whom this leader
    /// reaches. A leader that must go settles for any member that is up to date.
    fn front(&self, facts: &Facts, report: &Report) -> Option<Seat> {
        let staying = || facts.seats.iter().copied().filter(|seat| !facts.is_leaving(seat.node));
        let sees_all = |node: NodeId| {
            let seen_by = |its: &Report| report.sees.iter().all(|other| *other == node || its.sees.contains(other));
            facts.report_of(node).is_some_and(seen_by)
        };
        staying()
            .find(|seat| seat.node == facts.me || (self.is_steady(facts, seat.node) && sees_all(seat.node)))
            .or_else(|| staying().find(|seat| is_fit(facts, seat.node)))
    }

    /// The front seat and the next ranks that are present, up to 1, 3 or 5, one for each machine.
    fn voters(&self, facts: &Facts, front: Seat) -> BTreeSet<NodeId> {
        let present = |seat: &&Seat| {
            let record = &self.attendance[&seat.node];
            let keeps_vote = facts.votes(seat.node) && facts.now - record.last_present < VOTER_GRACE;
            !record.leaving && (seat.node == facts.me || keeps_vote || self.is_steady(facts, seat.node))
        };
        let spans_machines = facts.seats.iter().any(|seat| seat.machine != front.machine);
        let mut chosen = vec![front];
        for seat in facts.seats.iter().filter(present) {
            if !chosen.iter().any(|other| other.node == seat.node || (spans_machines && other.machine == seat.machine))
            {
                chosen.push(*seat);
            }
        }
        let count = [5, 3, 1].into_iter().find(|count| *count <= chosen.len()).unwrap_or(1);
        let voters: BTreeSet<NodeId> = chosen[..count].iter().map(|seat| seat.node).collect();
        // Absent voters may keep their seats, but not so many that the new set could not commit.
        let workable = voters.iter().filter(|node| facts.reaches(**node)).count() * 2 > voters.len();
        if workable { voters } else { BTreeSet::from([front.node]) }
    }
}

fn silence_allowed_as_leader(peer: &Peer) -> Duration {
    LEADER_SILENCE + peer.rtt * 4
}

/// Could take over at this moment.
fn is_fit(facts: &Facts, node: NodeId) -> bool {
    facts.heard_within(node, LEADER_SILENCE)
        && facts.peers.get(&node).is_some_and(|peer| peer.caught_up && peer.report.is_some())
}

/// Once a majority has lost the leader, the one with the longest log stands, since voters reject
/// any other; rank settles a tie.
fn is_successor(facts: &Facts, own: &Report) -> bool {
    let report_of = |node: NodeId| if node == facts.me { Some(own) } else { facts.report_of(node) };
    let log_of = |node: NodeId| report_of(node)?.leaderless;
    let would_stand = |node: &&NodeId| report_of(**node).is_some_and(|report| !report.learner);
    let rank = |node: NodeId| facts.seats.iter().position(|seat| seat.node == node).unwrap_or(usize::MAX);
    let candidates = facts
        .voters
        .iter()
        .flatten()
        .filter(would_stand)
        .filter_map(|node| Some((log_of(*node)?, std::cmp::Reverse((rank(*node), *node)))));
    facts.majority(|node| log_of(node).is_some()) && candidates.max().is_some_and(|(_, best)| best.0.1 == facts.me)
}

#[cfg(test)]
mod tests;
