//! Words an event as mail for one agent.

use crate::api::{Contest, Event, Mail, Record, TaskNote};
use crate::text::{count, quote, shorten};

/// Of what an agent wrote, this much is quoted inside a notice.
const QUOTED_CHARS: usize = 300;

fn because(reason: &str) -> String {
    if reason.is_empty() { String::new() } else { format!(": {:?}", shorten(reason, QUOTED_CHARS)) }
}

/// An agent's words come under its name; everything else is from `bus`.
pub fn mail(reader: &str, record: Record, blocking: bool) -> Mail {
    let about = record.event.subject().map(Into::into);
    let (from, body) = match record.event {
        Event::Public { from, body, .. }
        | Event::ThreadCreated { from, body, .. }
        | Event::ThreadReplied { actor: from, body, .. } => (from, body),
        event => ("bus".into(), notice(reader, event)),
    };
    Mail { from, body, time: record.time, about, blocking }
}

fn notice(reader: &str, event: Event) -> String {
    match event {
        Event::Notice { event, .. } => format!("{} (provisional)", notice(reader, *event)),
        Event::Contested { agents, contests, thread } => {
            let next = thread
                .map(|id| format!("\nAgree how to combine your work: `bus reply {id} …`, then `bus resolve {id} …`"));
            Contest::describe(&agents, &contests) + &next.unwrap_or_default()
        }
        Event::Merged { confirmed, lost, void, .. } => {
            let parts = [
                ("confirmed", confirmed.join(", ")),
                ("not yours after all", lost.join(", ")),
                ("had no effect", void.join("; ")),
            ];
            let lines =
                parts.iter().filter(|(_, items)| !items.is_empty()).map(|(label, items)| format!("\n{label}: {items}"));
            format!("what you did without a quorum has been merged{}", lines.collect::<String>())
        }
        Event::PeerRenamed { peer, was } => {
            format!("another agent took the name {was} while you were apart, so others now know you as {peer}")
        }
        Event::ThreadEscalated { thread, topic, .. } => {
            format!("{topic:?} is out of rounds or time, and you are the senior party: `bus decide {thread} …`")
        }
        Event::ThreadResolved(finish) => {
            format!("resolved by {} alone{}. No answer is needed.", finish.by, because(&finish.summary))
        }
        Event::ThreadDecided(finish) => {
            format!("decided by {}{}. No answer is needed.", finish.by, because(&finish.summary))
        }
        Event::LockAcquired { lock, .. } => format!("your turn came: you were granted {lock}"),
        Event::LockExpired { lock, .. } => format!("your lock on {lock} expired; lock it again before you edit"),
        Event::LockForced { lock, actor, .. } => format!("{actor} forced your lock on {lock} open; stop editing it"),
        Event::LockWaiting { lock, actor, .. } => format!("{actor} has queued for {lock}; unlock it when you can"),
        Event::LockWaitCancelled { lock, reason, .. } => {
            format!("you lost your place in the queue for {lock}: {}", reason.unwrap_or_default())
        }
        Event::ClaimClosed { claim, actor, status, owner } if owner.as_deref() == Some(reader) => {
            format!("{actor} closed your claim {} as {status}", quote(&claim))
        }
        Event::ClaimClosed { claim, actor, status, .. } => {
            format!("{actor} closed {} as {status}; you were waiting on it", quote(&claim))
        }
        Event::HandoffOffered { id, claim, from, .. } => {
            format!(
                "{from} offered you {}: `bus capsule {id}`, then `bus accept {id}` or `bus reject {id}`",
                quote(&claim)
            )
        }
        Event::HandoffAccepted { claim, by, locks, .. } => {
            format!("{by} accepted {} with {}", quote(&claim), count(locks, "lock"))
        }
        Event::HandoffRejected { claim, actor, reason, .. } => {
            format!("{actor} rejected {}, which is still yours{}", quote(&claim), because(&reason))
        }
        Event::HandoffDeclined { claim, actor, reason, .. } => {
            format!("{actor} declined {}, which stays on offer{}", quote(&claim), because(&reason))
        }
        Event::HandoffCancelled { claim, actor, reason, .. } => {
            format!("{actor} cancelled the offer of {}{}", quote(&claim), because(&reason))
        }
        Event::HandoffExpired { claim, .. } => {
            format!("nobody accepted {} in time, so it is still yours", quote(&claim))
        }
        Event::TakenOver { claim, to, reason, capsule, .. } => {
            format!(
                "{to} took over {} with {}; stop working on it{}",
                quote(&claim),
                count(capsule.locks.len(), "lock"),
                because(&reason)
            )
        }
        Event::TaskBlocked(TaskNote { session, project, text, .. }) => {
            format!(
                "your task in {} is blocked, and asks{}. `bus status {session}` shows how to answer",
                quote(&project),
                because(&text)
            )
        }
        Event::TaskCompleted(TaskNote { session, project, text, .. }) => {
            format!(
                "your task in {} is complete{}. Read it with `bus result {session}`",
                quote(&project),
                because(&text)
            )
        }
        Event::TaskFailed(TaskNote { project, text, .. }) => {
            format!("your task in {} failed{}", quote(&project), because(&text))
        }
        other => {
            shorten(&crate::api::EventLine::from(Record::new(Default::default(), 0, 0, other)).details(), QUOTED_CHARS)
        }
    }
}
