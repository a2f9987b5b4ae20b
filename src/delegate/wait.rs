//! Waits for sessions. Events say when to look, and never what the state is, so losing the stream only makes it slower.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};

use serde_json::Value;

use super::endpoint::Endpoint;
use super::{Context, Workspace, wire};
use crate::api::{TaskState, TaskStatus, Waited};
use crate::{Error, ErrorKind, Result};

pub const LONGEST_WAIT: Duration = Duration::from_secs(24 * 3600);
const SESSIONS: usize = 100;
/// A stream can go silent without breaking, and a prompt that never starts has no event.
const LOOK_EVERY: Duration = Duration::from_secs(1);
const RECONNECT_AFTER: Duration = Duration::from_millis(200);
/// How long a server that has answered may be out of reach.
const OUTAGE: Duration = Duration::from_secs(10);

/// Whether it may change the state of one of `sessions`. A subagent's requests bear its own id.
fn matters(event: &Value, sessions: &[String]) -> bool {
    let (kind, about) = (event["type"].as_str().unwrap_or_default(), &event["properties"]);
    let is_ours = sessions.iter().any(|id| about["sessionID"] == **id || about["info"]["sessionID"] == **id);
    match kind {
        "message.updated" => is_ours && !about["info"]["time"]["completed"].is_null(),
        "session.status" => is_ours && about["status"]["type"] != "busy",
        "session.idle" | "session.error" | "session.deleted" => is_ours,
        _ => kind == "server.connected" || kind.starts_with("question.") || kind.starts_with("permission."),
    }
}

/// Passes events on until nobody listens. A null says that the stream broke, and that some may have been missed.
fn follow(endpoint: Endpoint, directory: PathBuf, deadline: Instant, events: Sender<Value>) {
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        if endpoint.events(&directory, left).chain([Value::Null]).any(|event| events.send(event).is_err()) {
            return;
        }
        std::thread::sleep(RECONNECT_AFTER);
    }
}

pub(crate) fn check_sessions(sessions: &[String]) -> Result<()> {
    let wrong =
        || Error::invalid(format!("{} sessions were named", sessions.len()), format!("wait for 1 to {SESSIONS}"));
    (1..=SESSIONS).contains(&sessions.len()).then_some(()).ok_or_else(wrong)
}

impl Workspace {
    /// Returns when any is complete, blocked, failed or not found. At the timeout it returns them as they are.
    pub fn wait(&self, sessions: &[String], timeout: Duration) -> Result<Waited> {
        self.wait_until(sessions, timeout, |status| status.state != TaskState::Running).map(Waited::of)
    }

    /// The same workspace, if its managed server has been replaced since it attached.
    fn after_restart(&self) -> Option<Self> {
        let (context, roster, interrupter) =
            (Context { starter: None, ..self.context.clone() }, self.roster.clone(), self.interrupter.clone());
        let fresh =
            Self { context, roster, interrupter, endpoint: Default::default(), is_for_guest: self.is_for_guest };
        (fresh.endpoint().ok()?.authorization != self.endpoint().ok()?.authorization).then_some(fresh)
    }

    pub(crate) fn wait_until(
        &self,
        sessions: &[String],
        timeout: Duration,
        is_wanted: impl Fn(&TaskStatus) -> bool,
    ) -> Result<Vec<TaskStatus>> {
        check_sessions(sessions)?;
        let deadline = Instant::now() + timeout.min(LONGEST_WAIT);
        let located = sessions.iter().map(|id| self.locate(id)).collect::<Result<Vec<_>>>()?;
        let look = |nth: usize| match &located[nth] {
            Ok(located) => self.judge(located).or_else(|error| match error.kind {
                ErrorKind::NotFound => Ok(TaskStatus::not_found(&sessions[nth], "it was deleted")),
                _ => Err(error),
            }),
            Err(why) => Ok(TaskStatus::not_found(&sessions[nth], why)),
        };
        let mut statuses = (0..sessions.len()).map(look).collect::<Result<Vec<_>>>()?;
        let (sender, events) = channel();
        let mut unfollowed: BTreeSet<&PathBuf> =
            located.iter().flatten().map(|located| &located.session.directory).collect();
        let (mut errors, mut answered, mut looked) = (BTreeMap::new(), Instant::now(), Instant::now());
        while !statuses.iter().any(&is_wanted) && Instant::now() < deadline && !self.interrupter.has_interrupted() {
            for directory in std::mem::take(&mut unfollowed) {
                let (endpoint, directory, sender) = (self.endpoint()?.clone(), directory.clone(), sender.clone());
                std::thread::spawn(move || follow(endpoint, directory, deadline, sender));
            }
            let due = deadline.min(looked + LOOK_EVERY);
            let first = events.recv_timeout(due.saturating_duration_since(Instant::now()));
            let news: Vec<Value> = first.into_iter().chain(events.try_iter()).collect();
            let is_due = due <= Instant::now() || news.contains(&Value::Null);
            if is_due {
                looked = Instant::now();
            }
            for about in news.iter().filter(|event| event["type"] == "session.error").map(|event| &event["properties"])
            {
                about["sessionID"].as_str().zip(wire::cause(&about["error"])).into_iter().for_each(|(id, cause)| {
                    errors.entry(id.to_owned()).or_insert(cause);
                });
            }
            for nth in (0..sessions.len())
                .filter(|nth| is_due || news.iter().any(|event| matters(event, &sessions[*nth..=*nth])))
            {
                match look(nth) {
                    Ok(status) => (statuses[nth], answered) = (status, Instant::now()),
                    Err(error) => match self.after_restart() {
                        Some(fresh) => {
                            return fresh.wait_until(
                                sessions,
                                deadline.saturating_duration_since(Instant::now()),
                                is_wanted,
                            );
                        }
                        None if error.kind == ErrorKind::Unreachable
                            && answered.elapsed() < OUTAGE
                            && Instant::now() < deadline =>
                        {
                            break;
                        }
                        None => return Err(error),
                    },
                }
                let status = &mut statuses[nth];
                // A prompt that fails before its reply begins leaves nothing but the event.
                if let Some(cause) = errors
                    .get(&status.session_id)
                    .filter(|_| status.detail.as_deref() == Some(super::judge::NOT_STARTED))
                {
                    (status.state, status.detail) = (TaskState::Failed, Some(cause.clone()));
                }
            }
        }
        Ok(statuses)
    }
}
