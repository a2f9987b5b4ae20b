//! Reads a direct conversation out of its records, whatever order they arrived in.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Contest, Event, Receipt, Record, Uid};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ThreadStatus {
    /// Not blocking, and not finished.
    Chat,
    Open,
    NeedsDecision,
    Resolved,
    Decided,
}

impl fmt::Display for ThreadStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct ThreadMessage {
    pub uid: Uid,
    pub from: String,
    pub body: String,
    /// In Unix milliseconds.
    pub time: u64,
    pub state: Receipt,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Resolution {
    pub by: String,
    pub summary: String,
    pub decided: bool,
    pub time: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Thread {
    pub id: String,
    pub topic: String,
    /// The opener, then the addressee.
    pub parties: [String; 2],
    pub blocking: bool,
    pub status: ThreadStatus,
    /// Replies until a blocking thread needs a decision, or a plain one stops waking anybody.
    pub rounds_left: u32,
    pub deadline: Option<u64>,
    /// Whether the call for a decision is already on record.
    pub escalated: bool,
    pub messages: Vec<ThreadMessage>,
    /// The first one counts. There are more only when parties finished without seeing each other.
    pub resolutions: Vec<Resolution>,
}

impl Thread {
    /// The default number of replies, and of milliseconds, before a decision is called for.
    pub const ROUNDS: u32 = 6;
    pub const DEADLINE: u64 = 30 * 60_000;

    /// Folds one thread's records as of `now`, in Unix milliseconds. None until its opening is here.
    pub fn fold(mut records: Vec<Record>, now: u64) -> Option<Self> {
        records.sort_by_key(Record::order);
        let mut thread = records.iter().find_map(Self::opened)?;
        let mut receipts = Vec::new();
        for Record { uid, time, event, .. } in records {
            let decided = matches!(event, Event::ThreadDecided(_));
            match event {
                Event::ThreadReplied { actor, body, .. } => {
                    thread.rounds_left = thread.rounds_left.saturating_sub(1);
                    thread.messages.push(ThreadMessage { uid, from: actor, body, time, state: Receipt::Sent });
                }
                Event::ThreadEscalated { .. } => thread.escalated = true,
                Event::ThreadResolved(finish) | Event::ThreadDecided(finish) => {
                    thread.resolutions.push(Resolution { by: finish.by, summary: finish.summary, decided, time });
                }
                Event::ThreadReceipt { message, state, .. } => receipts.push((message, state)),
                _ => {}
            }
        }
        receipts.sort();
        let furthest: std::collections::BTreeMap<Uid, Receipt> = receipts.into_iter().collect();
        for message in &mut thread.messages {
            message.state = furthest.get(&message.uid).copied().unwrap_or(Receipt::Sent);
        }
        thread.status = thread.status_at(now);
        Some(thread)
    }

    fn opened(record: &Record) -> Option<Self> {
        let (thread, topic, from, parties, blocking, body, rounds, deadline) = match record.event.clone() {
            Event::ThreadCreated { thread, topic, from, to, blocking, body, rounds, deadline } => {
                (thread, topic, from.clone(), [from, to], blocking, body, rounds, deadline)
            }
            Event::Contested { agents, contests, thread: Some(thread) } => {
                let (body, deadline) = (Contest::describe(&agents, &contests), record.time + Self::DEADLINE);
                (thread, "held while apart".into(), "bus".into(), agents, true, body, Self::ROUNDS, Some(deadline))
            }
            _ => return None,
        };
        let first = ThreadMessage { uid: record.uid, from, body, time: record.time, state: Receipt::Sent };
        Some(Self {
            id: thread,
            topic,
            parties,
            blocking,
            status: ThreadStatus::Chat,
            rounds_left: rounds,
            deadline,
            escalated: false,
            messages: vec![first],
            resolutions: Vec::new(),
        })
    }

    fn status_at(&self, now: u64) -> ThreadStatus {
        let spent = self.escalated || self.rounds_left == 0 || self.deadline.is_some_and(|deadline| deadline <= now);
        match self.resolutions.first() {
            Some(resolution) if resolution.decided => ThreadStatus::Decided,
            Some(_) => ThreadStatus::Resolved,
            None if !self.blocking => ThreadStatus::Chat,
            None if spent => ThreadStatus::NeedsDecision,
            None => ThreadStatus::Open,
        }
    }

    /// The party that is not `agent`; none if `agent` is no party.
    pub fn other_party(&self, agent: &str) -> Option<&str> {
        let place = self.parties.iter().position(|party| party == agent)?;
        Some(&self.parties[1 - place])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Finish;

    fn record(clock: u8, event: Event) -> Record {
        Record::new(Uid([clock; 16]), clock.into(), 0, event)
    }

    fn opening(blocking: bool) -> Record {
        let (thread, topic, from, to, body) = ("t1".into(), "schema".into(), "a".into(), "b".into(), "which?".into());
        let deadline = blocking.then_some(1000);
        record(1, Event::ThreadCreated { thread, topic, from, to, blocking, body, rounds: 2, deadline })
    }

    fn reply(clock: u8) -> Record {
        let (thread, actor, to, body) = ("t1".into(), "b".into(), "a".into(), format!("reply {clock}"));
        record(clock, Event::ThreadReplied { thread, actor, to, body, rounds_left: None, wakes: true })
    }

    fn finish(by: &str) -> Finish {
        let parties = ["a".into(), "b".into()];
        Finish { thread: "t1".into(), topic: "schema".into(), parties, by: by.into(), summary: "v2".into() }
    }

    fn status(records: Vec<Record>, now: u64) -> ThreadStatus {
        Thread::fold(records, now).unwrap().status
    }

    #[test]
    fn rounds_or_the_deadline_call_for_a_decision_only_when_blocking() {
        assert_eq!(status(vec![opening(true), reply(2)], 999), ThreadStatus::Open);
        assert_eq!(status(vec![opening(true), reply(2)], 1000), ThreadStatus::NeedsDecision);
        assert_eq!(status(vec![opening(true), reply(2), reply(3)], 0), ThreadStatus::NeedsDecision);
        assert_eq!(status(vec![opening(false), reply(2), reply(3)], 5000), ThreadStatus::Chat);
    }

    #[test]
    fn concurrent_finishes_give_one_outcome_in_any_order_of_arrival() {
        let mut records = vec![
            opening(true),
            record(2, Event::ThreadResolved(finish("b"))),
            record(3, Event::ThreadDecided(finish("a"))),
        ];
        let thread = Thread::fold(records.clone(), 0).unwrap();
        records.reverse();
        assert_eq!(Thread::fold(records, 0).unwrap(), thread);
        assert_eq!((thread.status, thread.resolutions.len()), (ThreadStatus::Resolved, 2));
    }

    #[test]
    fn a_late_delivery_receipt_does_not_undo_a_read() {
        let receipt = |clock, state| {
            record(clock, Event::ThreadReceipt { thread: "t1".into(), agent: "b".into(), message: Uid([1; 16]), state })
        };
        let records = vec![opening(false), receipt(2, Receipt::Read), receipt(3, Receipt::Delivered), reply(4)];
        let states: Vec<_> = Thread::fold(records, 0).unwrap().messages.iter().map(|message| message.state).collect();
        assert_eq!(states, [Receipt::Read, Receipt::Sent]);
        assert!(Thread::fold(vec![reply(2)], 0).is_none());
    }
}
