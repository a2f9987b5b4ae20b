//! Work without a quorum: a command is carried out on this node's view and written down as an
//! intent, and a leader that it reaches later merges it.

use meshbus_crdt::{Event, Record, Uid};
use meshbus_net::{NodeId, random};

use super::Node;
use crate::Result;
use crate::ledger::{Act, Holding, Intent, Ledger, Op, Outcome, Rehearsal};
use crate::store::mail::{self, Urgency};

impl Node {
    /// Carries out a command provisionally.
    pub(super) async fn intend(&self, id: Uid, op: Op) -> Result<Outcome> {
        let _in_turn = self.intending.lock().await;
        if let Some(outcome) = self.replica.state().supposed().ledger.outcome_of(self.id, id) {
            return outcome.clone();
        }
        self.end_what_ran_out().await?;
        if let Op::Act { agent, .. } = &op {
            self.keep_holdings(agent).await?;
            self.replica.note_active(agent, self.now());
            self.presence.note_activity();
        }
        self.write_intent(id, op, |_, _| true).await
    }

    /// What an agent's activity does while nothing can be committed.
    pub(super) async fn carry_on_offline(&self, agent: &str) -> Result<()> {
        let _in_turn = self.intending.lock().await;
        self.presence.note_activity();
        self.end_what_ran_out().await?;
        self.keep_holdings(agent).await
    }

    pub(super) async fn let_time_pass(&self) -> Result<()> {
        let _in_turn = self.intending.lock().await;
        self.end_what_ran_out().await
    }

    async fn end_what_ran_out(&self) -> Result<()> {
        let is_due =
            self.replica.state().supposed().ledger.next_deadline().is_some_and(|deadline| deadline <= self.now());
        if !is_due {
            return Ok(());
        }
        self.write_intent(Uid(random()), Op::Tick, |_, rehearsal| !rehearsal.events.is_empty()).await.map(drop)
    }

    /// An agent that goes on working goes on believing in its confirmed locks, which may run out
    /// elsewhere. Saying so once lets the merge give them back, or tell it who has them.
    async fn keep_holdings(&self, agent: &str) -> Result<()> {
        let is_keeping =
            |intent: &Intent| matches!(&intent.command.op, Op::Act { agent: who, act: Act::Appear } if who == agent);
        let confirmed = |ledger: &Ledger| -> Vec<Holding> {
            let locks = ledger.locks().owned_by(agent).map(|(_, lock)| lock);
            locks.filter(|lock| lock.token != 0 && lock.pending.is_none()).cloned().map(Holding::Lock).collect()
        };
        let needed = {
            let mut state = self.replica.state();
            !state.intents_of(self.id).any(is_keeping) && !confirmed(&state.supposed().ledger).is_empty()
        };
        let keep = |ledger: &Ledger, rehearsal: &mut Rehearsal| {
            rehearsal.gained = confirmed(ledger);
            true
        };
        if needed {
            self.write_intent(Uid(random()), Op::Act { agent: agent.into(), act: Act::Appear }, keep).await.map(drop)
        } else {
            Ok(())
        }
    }

    /// Before this node's ledger is replaced by another generation's: what its agents hold becomes
    /// intents, so that the merge grants it again or tells them who has it.
    pub(super) async fn restate_holdings(&self) -> Result<()> {
        let _in_turn = self.intending.lock().await;
        let known = self.replica.state().base().clone();
        for agent in known.agents().filter(|agent| agent.node == self.id && !agent.left) {
            let held = |ledger: &Ledger| -> Vec<Holding> {
                let locks = ledger.locks().owned_by(&agent.name).map(|(_, lock)| Holding::Lock(lock.clone()));
                locks
                    .chain(ledger.open_claims().filter(|claim| claim.owner == agent.name).cloned().map(Holding::Claim))
                    .collect()
            };
            let restate = |ledger: &Ledger, rehearsal: &mut Rehearsal| {
                rehearsal.gained = held(ledger);
                !rehearsal.gained.is_empty()
            };
            let join = Op::Join {
                name: agent.name.clone(),
                cli: agent.cli.clone(),
                person: agent.person,
                automatic: agent.automatic,
            };
            self.write_intent(Uid(random()), join, |_, _| true).await?;
            self.write_intent(Uid(random()), Op::Act { agent: agent.name.clone(), act: Act::Appear }, restate).await?;
        }
        Ok(())
    }

    /// `review` may add to what the command did, and says whether it is worth recording.
    async fn write_intent(
        &self,
        id: Uid,
        op: Op,
        review: impl FnOnce(&Ledger, &mut Rehearsal) -> bool,
    ) -> Result<Outcome> {
        let (command, now, links) = (self.command(id, op), self.now(), self.transport.links());
        let in_reach = |node: NodeId| node == self.id || links.contains_key(&node);
        let (outcome, seq, records) = {
            let mut state = self.replica.state();
            let (seq, base) = (state.last_intent(self.stream) + 1, state.base().clock());
            let near = state.pending.values().map(|(intent, _)| intent.node()).collect();
            let view = state.supposed();
            let mut rehearsal = view.ledger.rehearse(now, &command, in_reach)?;
            if !review(&view.ledger, &mut rehearsal) {
                return Ok(rehearsal.outcome);
            }
            let Rehearsal { outcome, gained, lost, events } = rehearsal;
            let mut saw = view.applied.clone();
            saw.remove(&self.stream);
            view.applied.insert(self.stream, seq);
            let mut intent =
                Intent { command, stream: self.stream, seq, saw, near, base, at: now, gained, lost, told: Vec::new() };
            let notices: Vec<Event> =
                events.iter().flat_map(|event| self.notices(&view.ledger, event, &mut intent)).collect();
            let written =
                Event::Intent { stream: self.stream, seq, intent: serde_json::to_value(&intent).expect("plain data") };
            state.pending.insert((self.stream, seq), (intent, false));
            let records: Vec<Record> =
                std::iter::once(written).chain(notices).map(|event| self.record(Uid(random()), event)).collect();
            (outcome, seq, records)
        };
        let stored = self.history.write(records).await;
        if stored.is_err() {
            let mut state = self.replica.state();
            state.pending.remove(&(self.stream, seq));
            state.forget_view();
        }
        self.replica.announce_change();
        stored.map(|()| outcome)
    }

    /// Tells the agents that share this view. The others hear at the merge, if it comes true.
    fn notices(&self, view: &Ledger, event: &Event, intent: &mut Intent) -> Vec<Event> {
        let audience: Vec<(&String, Urgency)> = match event {
            Event::HandoffOffered { to: None, from, .. } => {
                view.agents().filter(|agent| agent.name != *from).map(|agent| (&agent.name, Urgency::Waking)).collect()
            }
            _ => mail::recipients(event),
        };
        let shares_view = |name: &String| {
            view.agent(name).is_some_and(|agent| agent.node == self.id || self.presence.is_cut_off_too(agent.node))
        };
        let (near, far): (Vec<_>, Vec<_>) = audience
            .into_iter()
            .filter(|(_, urgency)| *urgency != Urgency::Quiet)
            .partition(|(name, _)| shares_view(name));
        if far.is_empty() && !near.is_empty() {
            intent.note_told(event);
        }
        let notice = |(to, urgency): (&String, Urgency)| Event::Notice {
            to: to.clone(),
            blocking: urgency == Urgency::Blocking,
            event: event.clone().into(),
        };
        near.into_iter().map(notice).collect()
    }
}
