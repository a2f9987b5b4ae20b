//! Gathers facts for the rank policy and carries out what it decides.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use openraft::async_runtime::WatchReceiver;
use openraft::raft::TransferLeaderRequest;
use openraft::{ChangeMembers, EmptyNode, RaftMetrics, ServerState};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tracing::{debug, info};

use super::policy::{Action, Decision, Facts, Peer, Policy, Report};
use super::rpc::Message;
use super::types::Types;
use super::{Shared, Standing};
use crate::NodeId;

/// While things are in flux, progress is looked for this often.
const BUSY_TICK: Duration = Duration::from_millis(5);
const BUSY_FOR: Duration = Duration::from_millis(250);
/// Entries that a member may lack and still count as caught up; a busy log never stands still.
const LAG_ALLOWED: u64 = 64;
/// A pause before the same failed action is tried again.
const RETRY: Duration = Duration::from_millis(50);
/// Voters are in reach but elect nobody: they see a leader that this node cannot.
const ELECTION_HOPE: Duration = Duration::from_secs(3);
/// After a start, how long members get to answer before they count as out of reach.
const FIRST_CONTACT: Duration = Duration::from_millis(700);

pub(super) struct Helm {
    shared: Arc<Shared>,
    standing: watch::Sender<Standing>,
    policy: Policy,
    started: Instant,
    busy_until: Instant,
    leaderless_since: Option<Instant>,
    told: Report,
    acting: JoinSet<()>,
}

impl Helm {
    pub fn new(shared: Arc<Shared>, standing: watch::Sender<Standing>) -> Self {
        let now = Instant::now();
        let (policy, told, acting) = Default::default();
        Self {
            shared,
            standing,
            policy,
            started: now,
            busy_until: now + BUSY_FOR,
            leaderless_since: None,
            told,
            acting,
        }
    }

    pub async fn run(mut self) {
        let shared = self.shared.clone();
        let mut votes = shared.raft.watch_vote_progress();
        loop {
            let stands_for = self.step();
            let tick = if Instant::now() < self.busy_until { BUSY_TICK } else { stands_for };
            tokio::select! {
                biased;
                () = shared.stirred.notified() => {}
                Ok(()) = votes.changed() => {}
                Some(_) = self.acting.join_next() => {}
                () = sleep(tick) => continue,
            }
            self.busy_until = Instant::now() + BUSY_FOR;
        }
    }

    fn step(&mut self) -> Duration {
        let watched = self.shared.raft.metrics();
        let metrics = watched.borrow_watched().clone();
        let facts = self.facts(&metrics);
        let decision = self.policy.step(&facts);
        let relinked = std::mem::take(&mut self.shared.heard.lock().relinked);
        let changed = decision.report != self.told;
        for node in facts.peers.keys().filter(|node| changed || relinked.contains(node)) {
            self.shared.wire.send(*node, &Message::Report(decision.report.clone()));
        }
        self.publish(&metrics, &facts, &decision, &relinked);
        self.told = decision.report;
        if let Some(action) = decision.action.filter(|action| self.acting.is_empty() || *action == Action::Campaign) {
            info!(?action, term = facts.term, "steering");
            self.acting.spawn(act(self.shared.clone(), action, metrics));
        }
        decision.stands_for
    }

    fn facts(&self, metrics: &RaftMetrics<Types>) -> Facts {
        let heard = self.shared.heard.lock();
        let membership = metrics.membership_config.membership();
        let behind = behind(metrics);
        let peers = self.shared.wire.transport.links().into_iter().map(|(node, link)| {
            let caught_up = behind.get(&node).is_some_and(|behind| *behind <= LAG_ALLOWED);
            let report = heard.reports.get(&node).cloned();
            (node, Peer { rtt: link.rtt.unwrap_or_default(), silent: link.silent, report, caught_up })
        });
        let last_log = self.shared.raft.data_metrics().borrow_watched().last_log;
        let me = metrics.id;
        let voted_for = Some(metrics.vote.leader_id.node_id).filter(|_| metrics.vote.committed);
        let leader = voted_for.filter(|leader| *leader != me || metrics.state == ServerState::Leader);
        Facts {
            now: self.started.elapsed(),
            me,
            leaving: heard.leaving,
            seats: heard.seats.clone(),
            peers: peers.collect(),
            term: metrics.current_term,
            log: last_log.map(|id| (id.leader_id.term, id.leader_id.node_id, id.index)),
            leader,
            leader_silent: leader.and_then(|leader| heard.appends.get(&leader)).map(Instant::elapsed),
            voters: membership.get_joint_config().clone(),
            replicas: membership.nodes().map(|(node, _)| *node).collect(),
            changing: !self.acting.is_empty() || metrics.membership_config != metrics.committed_membership_config,
        }
    }

    fn publish(
        &mut self,
        metrics: &RaftMetrics<Types>,
        facts: &Facts,
        decision: &Decision,
        relinked: &BTreeSet<NodeId>,
    ) {
        let failure = metrics.running_state.as_ref().err().map(ToString::to_string);
        let leader = decision.leader.filter(|_| failure.is_none());
        self.leaderless_since = leader.is_none().then(|| self.leaderless_since.unwrap_or_else(Instant::now));
        let hopeful =
            |since: Instant| (decision.electable && since.elapsed() < ELECTION_HOPE) || facts.now < FIRST_CONTACT;
        let before = self.standing.borrow().clone();
        let applied_in_term = metrics.last_applied.is_some_and(|id| id.leader_id.term == facts.term);
        let moved =
            (leader, facts.term) != (before.leader, before.term) || leader.is_some_and(|node| relinked.contains(&node));
        let standing = Standing {
            leader,
            term: facts.term,
            cut_off: failure.is_some() || self.leaderless_since.is_some_and(|since| !hopeful(since)),
            current: leader.is_some() && applied_in_term,
            voters: facts.voters.iter().flatten().copied().collect(),
            free_to_leave: facts.leaving && decision.free_to_leave,
            route: before.route + u64::from(moved),
            failure,
        };
        if standing != before {
            if (standing.leader, &standing.voters) != (before.leader, &before.voters) {
                info!(leader = ?standing.leader, voters = ?standing.voters, term = standing.term, "standing");
            }
            self.standing.send_replace(standing);
        }
    }
}

/// How many entries each member lacks, as far as a leader knows.
fn behind(metrics: &RaftMetrics<Types>) -> BTreeMap<NodeId, u64> {
    let last = metrics.last_log_index.unwrap_or(0);
    let matched = metrics.replication.iter().flatten();
    matched.filter_map(|(node, matched)| Some((*node, last.saturating_sub(matched.as_ref()?.index)))).collect()
}

async fn act(shared: Arc<Shared>, action: Action, metrics: RaftMetrics<Types>) {
    let raft = &shared.raft;
    let change = match action {
        // A former leader, or a candidate, has no other node's lease to get past.
        Action::Campaign if !metrics.vote.committed || metrics.vote.leader_id.node_id == metrics.id => {
            return drop(raft.trigger().elect(false).await);
        }
        Action::Campaign => {
            // A transfer from the present vote skips the lease and the pre-vote.
            let request = TransferLeaderRequest::new(metrics.vote, metrics.id, None);
            return drop(raft.handle_transfer_leader(request).await);
        }
        Action::TransferTo(node) => {
            raft.trigger().transfer_leader(node).await.ok();
            return sleep(RETRY).await;
        }
        Action::AddLearners(nodes) => {
            ChangeMembers::AddNodes(nodes.into_iter().map(|node| (node, EmptyNode {})).collect())
        }
        Action::RemoveLearners(nodes) => ChangeMembers::RemoveNodes(nodes),
        Action::SetVoters(voters) => ChangeMembers::ReplaceAllVoters(voters),
    };
    if let Err(error) = raft.change_membership(change, true).await {
        debug!(%error, "the membership did not change");
        sleep(RETRY).await;
    }
}
