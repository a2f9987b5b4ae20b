//! Decides a session's state. The server's own word is not enough: a session is "idle" before it starts and after it
//! fails, and "busy" while it waits for an answer.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use meshbus_net::unix_millis;
use serde_json::Value;

use super::wire::{self, Activity, Message, Request};
use super::{Located, Workspace};
use crate::Result;
use crate::api::{Pending, TaskState, TaskStatus};
use crate::text::shorten;

/// In milliseconds: how long a prompt may lie with the server idle.
const STARTS_WITHIN: u64 = 20_000;
/// The server can be idle a moment before its last message is stored.
const STORED_WITHIN: Duration = Duration::from_millis(300);
/// Enough to hold a reply and the prompts that were queued behind it.
const LATEST: usize = 4;
const SUBAGENT_DEPTH: usize = 8;
pub(super) const NOT_STARTED: &str = "accepted, and not started yet";

#[derive(Debug, PartialEq)]
enum Verdict {
    Running,
    Complete,
    Failed(String),
    /// Idle, with a prompt that has no reply.
    NotStarted,
    /// Idle in the middle of a reply.
    Cut,
}

/// The id of the newest prompt among `messages` or answered by them.
pub(super) fn latest_prompt(messages: &[Message]) -> Option<&String> {
    let shown = messages.iter().rfind(|message| message.is_prompt()).map(|prompt| &prompt.info.id);
    shown.or_else(|| messages.last()?.info.parent_id.as_ref())
}

fn verdict(messages: &[Message], is_busy: bool) -> Verdict {
    let answers_latest = |reply: &&Message| {
        !reply.is_prompt() && reply.info.parent_id.as_ref().is_none_or(|prompt| Some(prompt) == latest_prompt(messages))
    };
    let Some(reply @ Message { info, parts }) = messages.last().filter(answers_latest) else {
        // An abort or an error also drops the prompts that were queued behind the reply.
        let asked = messages.iter().rfind(|message| message.is_prompt()).map(|prompt| prompt.info.time.created);
        let ended_since = messages.iter().filter(|reply| reply.info.time.completed > asked);
        let dropped = ended_since.filter_map(|reply| wire::cause(reply.info.error.as_ref()?)).next_back();
        return if is_busy { Verdict::Running } else { dropped.map_or(Verdict::NotStarted, Verdict::Failed) };
    };
    let (is_over, finish) = (info.time.completed.is_some(), info.finish.as_deref());
    // A turn has a reply for each step, and goes on after tool calls and after a compaction.
    let may_go_on =
        !is_over || reply.has("tool") || info.summary == true || matches!(finish, Some("tool-calls" | "unknown"));
    match &info.error {
        Some(error) if is_over || !is_busy => Verdict::Failed(wire::cause(error).unwrap_or_else(|| error.to_string())),
        _ if is_busy && may_go_on => Verdict::Running,
        _ if !is_over => Verdict::Cut,
        _ if finish == Some("tool-calls") => {
            let cause = parts.iter().find_map(|part| part.state.error.as_deref()).unwrap_or("no reply followed");
            Verdict::Failed(format!("the turn ended at a tool call: {}", shorten(cause, 500)))
        }
        _ => Verdict::Complete,
    }
}

fn pending(Request { id, questions, permission, patterns, metadata, .. }: Request) -> Pending {
    let asked: Vec<&str> = questions.iter().map(|part| part.question.as_str()).collect();
    let subject =
        metadata["command"].as_str().or(metadata["filepath"].as_str()).map_or_else(|| patterns.join(", "), Into::into);
    let text = if asked.is_empty() { format!("{permission}: {subject}") } else { asked.join("\n") };
    Pending { request_id: id, text, questions }
}

impl Workspace {
    /// The sessions of a project that are not idle.
    pub(super) fn activity(&self, directory: &Path) -> Result<BTreeMap<String, Activity>> {
        let mut all: BTreeMap<String, Activity> = self.endpoint()?.get(directory, "/session/status")?;
        all.retain(|_, activity| activity.kind != "idle");
        Ok(all)
    }

    pub(super) fn latest_messages(&self, Located { session, .. }: &Located) -> Result<Vec<Message>> {
        self.endpoint()?.get(&session.directory, &format!("/session/{}/message?limit={LATEST}", session.id))
    }

    pub(super) fn judge(&self, located: &Located) -> Result<TaskStatus> {
        let Located { session, project } = located;
        let look = || -> Result<_> {
            let before = self.activity(&session.directory)?.remove(&session.id);
            let messages = self.latest_messages(located)?;
            // It may have started between the two questions.
            let is_doubtful = before.is_none() && verdict(&messages, false) != Verdict::Complete;
            let activity = if is_doubtful { self.activity(&session.directory)?.remove(&session.id) } else { before };
            Ok((verdict(&messages, activity.is_some()), messages, activity))
        };
        let (mut verdict, mut messages, mut activity) = look()?;
        let is_over = matches!(verdict, Verdict::Complete | Verdict::Failed(_));
        let pending = if is_over { None } else { self.requests(located)?.into_iter().next().map(pending) };
        if verdict == Verdict::Cut && pending.is_none() {
            std::thread::sleep(STORED_WITHIN);
            (verdict, messages, activity) = look()?;
        }
        let (state, detail) = match verdict {
            _ if pending.is_some() => (TaskState::Blocked, None),
            Verdict::Running => (
                TaskState::Running,
                activity.and_then(|activity| Some(format!("retrying after: {}", activity.message?))),
            ),
            Verdict::Complete => (TaskState::Complete, None),
            Verdict::Failed(cause) => (TaskState::Failed, Some(cause)),
            Verdict::Cut => {
                (TaskState::Failed, Some("the server stopped in the middle of the reply; send a follow-up".into()))
            }
            Verdict::NotStarted => self.why_not_started(located, &messages),
        };
        let (project, title, message_id) =
            (Some(project.clone()), session.title.clone(), latest_prompt(&messages).cloned());
        Ok(TaskStatus { project, title, detail, pending, message_id, ..TaskStatus::new(&session.id, state) })
    }

    /// An unknown model is told only in an event, which may have passed unseen.
    fn why_not_started(&self, Located { session, .. }: &Located, messages: &[Message]) -> (TaskState, Option<String>) {
        let unknown_model = || {
            let model = &messages.last()?.info.model;
            let (provider, name) = (model["providerID"].as_str()?, model["modelID"].as_str()?);
            let known: Value = self.endpoint().ok()?.get(&session.directory, "/config/providers").ok()?;
            let has_it = known["providers"]
                .as_array()?
                .iter()
                .any(|known| known["id"] == provider && !known["models"][name].is_null());
            (!has_it).then(|| format!("Model not found: {provider}/{name}"))
        };
        let since =
            messages.last().map_or(session.time.updated.max(session.time.created), |last| last.info.time.created);
        let overdue = || {
            format!(
                "the server accepted the prompt, and had not started on it after {} seconds; see its log",
                STARTS_WITHIN / 1000
            )
        };
        match unknown_model().or_else(|| (unix_millis() > since + STARTS_WITHIN).then(overdue)) {
            Some(cause) => (TaskState::Failed, Some(cause)),
            None => (TaskState::Running, Some(NOT_STARTED.into())),
        }
    }

    /// The open questions and permission requests of a session and its subagents.
    pub(super) fn requests(&self, located: &Located) -> Result<Vec<Request>> {
        let (endpoint, directory, mut own) = (self.endpoint()?, &located.session.directory, Vec::new());
        for route in ["/question", "/permission"] {
            for request in endpoint.find::<Vec<Request>>(Some(directory), route)?.unwrap_or_default() {
                if self.descends_from(&request.session_id, located)? && !self.was_abandoned(&request, directory) {
                    own.push(request);
                }
            }
        }
        Ok(own)
    }

    fn descends_from(&self, id: &str, Located { session, .. }: &Located) -> Result<bool> {
        let mut id = id.to_owned();
        for _ in 0..SUBAGENT_DEPTH {
            if id == session.id {
                return Ok(true);
            }
            let child = self.endpoint()?.find::<wire::Session>(Some(&session.directory), &format!("/session/{id}"))?;
            let Some(parent) = child.and_then(|child| child.parent_id) else { break };
            id = parent;
        }
        Ok(false)
    }

    /// The server goes on listing the question of a turn that was aborted.
    fn was_abandoned(&self, request: &Request, directory: &Path) -> bool {
        let asker = || {
            let route = format!("/session/{}/message/{}", request.session_id, request.tool["messageID"].as_str()?);
            self.endpoint().ok()?.get::<Message>(directory, &route).ok()
        };
        asker().is_some_and(|message| message.info.error.is_some())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Verdict::*;
    use super::*;

    /// The verdicts when the server says idle, and when it says busy.
    fn verdicts(messages: &[&Value]) -> [Verdict; 2] {
        let messages: Vec<Message> = serde_json::from_value(json!(messages)).unwrap();
        [false, true].map(|is_busy| verdict(&messages, is_busy))
    }

    fn reply(finish: &str, parts: Value) -> Value {
        json!({ "info": { "role": "assistant", "parentID": "1", "finish": finish, "time": { "completed": 1 } }, "parts": parts })
    }

    #[test]
    fn only_a_finished_reply_to_the_latest_prompt_is_complete() {
        let [first, second] = ["1", "2"].map(|id| json!({ "info": { "role": "user", "id": id } }));
        let done = reply("stop", json!([]));
        assert_eq!(verdicts(&[]), [NotStarted, Running]);
        assert_eq!(verdicts(&[&first]), [NotStarted, Running]);
        assert_eq!(verdicts(&[&first, &done]), [Complete, Complete]);
        assert_eq!(verdicts(&[&done]), [Complete, Complete]);
        assert_eq!(verdicts(&[&first, &done, &second]), [NotStarted, Running]);
        assert_eq!(verdicts(&[&first, &second, &done]), [NotStarted, Running]);
        assert_eq!(verdicts(&[&json!({ "info": { "role": "assistant" } })]), [Cut, Running]);
    }

    #[test]
    fn a_step_is_not_the_turn_and_an_error_is_a_failure() {
        let refused = reply("tool-calls", json!([{ "type": "tool", "state": { "error": "rejected" } }]));
        assert_eq!(verdicts(&[&refused]), [Failed("the turn ended at a tool call: rejected".into()), Running]);
        assert_eq!(verdicts(&[&reply("stop", json!([{ "type": "tool" }]))]), [Complete, Running]);
        let mut broken = reply("stop", json!([]));
        broken["info"]["error"] = json!({ "name": "APIError", "data": { "message": "no credit\n at stack" } });
        let queued = |at| json!({ "info": { "role": "user", "id": "2", "time": { "created": at } } });
        assert_eq!(verdicts(&[&broken, &queued(0)]), [Failed("APIError: no credit".into()), Running]);
        assert_eq!(verdicts(&[&broken, &queued(2)]), [NotStarted, Running]);
        assert_eq!(verdicts(&[&broken]), [(); 2].map(|()| Failed("APIError: no credit".into())));
    }
}
