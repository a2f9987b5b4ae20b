//! What the node does without being asked.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use meshbus_crdt::{Event, Receipt, Record, ThreadStatus, Uid};
use meshbus_net::consensus::Seat;
use meshbus_net::random;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::Node;
use crate::Result;
use crate::ledger::{Act, Agent, Op, Target};
use crate::store::mail::{self, Urgency};
use crate::store::query::{self, Entry};
use crate::text::fold;

/// Activity is committed at most this often, for all of the node's agents together.
const RENEW_EVERY: Duration = Duration::from_secs(1);
/// With no lease at stake, activity only decides who is online, which is counted in minutes.
const PRESENCE_EVERY: u64 = 10_000;
/// Timers stop during a suspend while log time and wall time go on, so none is set for longer.
const LONGEST_TIMER: Duration = Duration::from_secs(5);

/// Agents whose activity is not in the ledger yet.
#[derive(Default)]
pub struct Activity {
    agents: Mutex<BTreeSet<String>>,
    /// The files whose automatic locks are due for renewal.
    edits: Mutex<BTreeMap<String, Vec<Target>>>,
    noted: Notify,
}

impl Activity {
    pub fn note_edits(&self, agent: &str, targets: Vec<Target>) {
        if !targets.is_empty() {
            let mut edits = self.edits.lock();
            let noted = edits.entry(agent.into()).or_default();
            noted.retain(|target| !targets.contains(target));
            noted.extend(targets);
            self.noted.notify_one();
        }
    }
}

impl Node {
    pub(super) fn spawn_duties(self: &Arc<Self>, tasks: &mut JoinSet<()>, indexed: mpsc::UnboundedReceiver<Entry>) {
        let node = self.clone();
        tasks.spawn(async move { node.blobs.run().await });
        tasks.spawn(self.clone().follow_ledger());
        tasks.spawn(self.clone().renew_leases());
        tasks.spawn(self.clone().merge_intents());
        tasks.spawn(self.clone().keep_watch());
        tasks.spawn(self.clone().watch_tasks());
        tasks.spawn(self.clone().attend_to(indexed));
    }

    /// Counts as a heartbeat of the agent, and so renews its leases.
    pub(super) async fn touch(&self, agent: &Agent) {
        if agent.left {
            return drop(self.act(Uid(random()), &agent.name, Act::Appear).await);
        }
        if self.replica.is_supposing() {
            self.carry_on_offline(&agent.name).await.ok();
        }
        self.replica.note_active(&agent.name, self.now());
        if self.now() >= agent.last_seen + PRESENCE_EVERY
            || self.replica.view().locks().owned_by(&agent.name).next().is_some()
        {
            self.activity.agents.lock().insert(agent.name.clone());
            self.activity.noted.notify_one();
        }
    }

    async fn renew_leases(self: Arc<Self>) {
        loop {
            self.activity.noted.notified().await;
            let edits = std::mem::take(&mut *self.activity.edits.lock());
            for (agent, targets) in edits {
                self.act(Uid(random()), &agent, Act::KeepEditing(targets)).await.ok();
            }
            let agents = std::mem::take(&mut *self.activity.agents.lock());
            if !agents.is_empty() {
                self.commit(Uid(random()), Op::Renew(agents.into_iter().collect())).await.ok();
                sleep(RENEW_EVERY).await;
            }
        }
    }

    /// Passes the members on to the network and to consensus, fetches offered work, and ends what has run out.
    async fn follow_ledger(self: Arc<Self>) {
        let (mut changes, mut standing) = (self.replica.changes(), self.consensus.standing());
        let (mut known_seats, mut known_ticket, mut was_leading) = (Vec::new(), None, false);
        loop {
            let (leading, cut_off) = {
                let standing = standing.borrow_and_update();
                (standing.leader == Some(self.id), standing.cut_off)
            };
            if std::mem::replace(&mut was_leading, leading) != leading {
                self.history.set_leading(leading);
            }
            if self.replica.set_cut_off(cut_off) {
                self.tell_presence(self.transport.links().into_keys(), false);
            }
            let (seats, ticket, confirmed_deadline) = {
                let ledger = self.replica.confirmed();
                self.transport.set_progress(ledger.progress());
                let seats: Vec<Seat> = ledger
                    .ranked_members()
                    .iter()
                    .map(|member| Seat { node: member.id, machine: member.profile.machine })
                    .collect();
                (seats, ledger.standing_ticket(), ledger.next_deadline().filter(|_| leading))
            };
            if seats != known_seats {
                let roster = self.replica.confirmed().roster().clone();
                self.learn_roster(roster);
                self.consensus.set_seats(seats.clone());
                known_seats = seats;
            }
            if ticket != known_ticket {
                self.offer_passes();
                known_ticket = ticket;
            }
            let supposing = self.replica.is_supposing();
            let supposed_deadline = {
                let view = self.replica.view();
                view.offers()
                    .filter_map(|offer| offer.handoff.capsule.wip_patch.as_ref())
                    .for_each(|carried| self.blobs.want(carried));
                supposing.then(|| view.next_deadline()).flatten().filter(|_| cut_off)
            };
            let until = |deadline: u64| Duration::from_millis(deadline.saturating_sub(self.now())).min(LONGEST_TIMER);
            let mut pause = confirmed_deadline.or(supposed_deadline).map(until);
            if pause == Some(Duration::ZERO) {
                self.tick_if_leading();
                if !leading {
                    self.let_time_pass().await.ok();
                }
                pause = Some(RENEW_EVERY);
            }
            tokio::select! {
                biased;
                _ = changes.changed() => {}
                Ok(()) = standing.changed() => {}
                () = sleep(pause.unwrap_or_default()), if pause.is_some() => {}
            }
        }
    }

    /// Sends receipts, tells those who wait on a claim, and calls for decisions.
    async fn attend_to(self: Arc<Self>, mut indexed: mpsc::UnboundedReceiver<Entry>) {
        let mut entries = Vec::new();
        loop {
            self.replica.add_intents(entries.iter().map(|(_, record): &Entry| record));
            let attended = async {
                self.acknowledge(&entries).await?;
                for entry in &entries {
                    self.tell_dependants(entry).await?;
                }
                self.escalate_threads().await
            };
            let deadline = attended.await.unwrap_or_else(|error| {
                warn!(%error, "could not attend to new records");
                Some(0)
            });
            entries.clear();
            let receive = indexed.recv_many(&mut entries, usize::MAX);
            let pause = deadline.map(|deadline| {
                Duration::from_millis(deadline.saturating_sub(self.wall())).clamp(RENEW_EVERY / 10, LONGEST_TIMER)
            });
            if timeout(pause.unwrap_or(Duration::MAX), receive).await == Ok(0) {
                return;
            }
        }
    }

    fn is_local(&self, agent: &str) -> bool {
        self.replica.view().agent(agent).is_some_and(|agent| agent.node == self.id)
    }

    /// The record that tells a direct message's sender how far it has come.
    pub(super) fn receipt(&self, message: &Record, state: Receipt) -> Option<Record> {
        let (Event::ThreadCreated { thread, to, .. } | Event::ThreadReplied { thread, to, .. }) = &message.event else {
            return None;
        };
        let event = Event::ThreadReceipt { thread: thread.clone(), agent: to.clone(), message: message.uid, state };
        self.is_local(to).then(|| self.record(Uid::derived(&[&message.uid.0, &[state as u8]]), event))
    }

    async fn acknowledge(&self, entries: &[Entry]) -> Result<()> {
        let receipts: Vec<Record> =
            entries.iter().filter_map(|(_, record)| self.receipt(record, Receipt::Delivered)).collect();
        if receipts.is_empty() { Ok(()) } else { self.history.write(receipts).await }
    }

    async fn tell_dependants(&self, (seq, record): &Entry) -> Result<()> {
        let Event::ClaimClosed { claim: closed, actor, .. } = &record.event else { return Ok(()) };
        let waits = |claim: &crate::api::ClaimView| {
            claim.details.waiting_on.as_deref().map(fold) == Some(fold(closed)) && claim.owner != *actor
        };
        for claim in self.claim_views(|ledger| ledger.open_claims().cloned().collect())?.into_iter().filter(waits) {
            let place = (*seq, record.clock);
            self.history.transact(move |db| mail::post(db, &claim.owner, place, Urgency::Waking)).await?;
        }
        Ok(())
    }

    /// Either party's node may note that a thread needs a decision; the id keeps it to one note.
    /// Returns the next deadline, in Unix milliseconds.
    pub(super) async fn escalate_threads(&self) -> Result<Option<u64>> {
        let mut threads = self.open_threads(None)?;
        threads.retain(|thread| !thread.escalated && thread.parties.iter().any(|party| self.is_local(party)));
        let due = threads.extract_if(.., |thread| thread.status == ThreadStatus::NeedsDecision).map(|thread| {
            let to = self.senior(&thread.parties).clone();
            self.record(
                Uid::derived(&[b"escalated", thread.id.as_bytes()]),
                Event::ThreadEscalated { thread: thread.id, topic: thread.topic, to },
            )
        });
        let due: Vec<Record> = due.collect();
        if !due.is_empty() {
            self.history.write(due).await?;
        }
        Ok(threads.iter().filter_map(|thread| thread.deadline).min())
    }

    pub(super) fn open_threads(&self, agent: Option<&str>) -> Result<Vec<meshbus_crdt::Thread>> {
        self.database.read(|db| {
            query::open_threads(db, agent)?
                .iter()
                .filter_map(|id| query::thread(db, id, self.wall()).transpose())
                .collect()
        })
    }
}
