//! Starts a session, and steers one: a follow-up, an answer, a decision or an abort.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::judge::latest_prompt;
use super::once::Attempt;
use super::{Located, Workspace, wire};
use crate::api::*;
use crate::text::{self, shorten, trim};
use crate::{Error, ErrorKind, Result};

const STORED_WITHIN: Duration = Duration::from_secs(20);
/// With these, a task from another machine could reach projects that were not shared, or allow its own requests.
const DENIED_TO_GUESTS: [&str; 6] = ["bus_roster", "bus_task", "bus_status", "bus_result", "bus_wait", "bus_registry"];

fn usage(message: &str) -> Error {
    Error::new(ErrorKind::Usage, message, "`bus help task` shows the ways")
}

impl Task {
    pub(crate) fn check(&self) -> Result<()> {
        let is_steering = self.action.is_some() || !self.answers.is_empty();
        text::within("title", self.title.as_deref().unwrap_or_default(), text::NOTE_BYTES)?;
        text::within("answer", self.answers.concat().concat(), text::MESSAGE_BYTES)?;
        match self {
            Self { session_id: None, .. } if is_steering || self.request_id.is_some() => {
                Err(usage("an answer or a decision needs a session"))
            }
            Self { session_id: None, project: None, .. } => Err(usage("a task needs a project or a session")),
            Self { message_id: Some(id), .. } if !(id.starts_with("msg") && wire::is_id(id)) => {
                Err(usage("a message's id is `msg`, then letters, digits, `_` or `-`"))
            }
            _ if self.action.is_some() && !(self.answers.is_empty() && trim(&self.prompt).is_empty()) => {
                Err(usage("allow, reject and abort take no prompt; send it afterwards"))
            }
            _ if is_steering => Ok(()),
            _ => text::body("prompt", &self.prompt),
        }
    }

    pub(crate) fn heading(&self) -> String {
        self.title.clone().unwrap_or_else(|| shorten(trim(&self.prompt).lines().next().unwrap_or_default(), 60))
    }
}

/// What is chosen for each part. A prompt answers a question of one part, or one part with each line.
fn answers(Task { answers, prompt, .. }: &Task, parts: &[Question]) -> Result<Vec<Vec<String>>> {
    let lines = || trim(prompt).lines().map(|line| vec![trim(line).into()]).collect();
    let given: Vec<Vec<String>> = match parts {
        _ if !answers.is_empty() => answers.clone(),
        [_] => vec![vec![trim(prompt).into()]],
        _ => lines(),
    };
    if given.len() != parts.len() {
        let message = format!(
            "the question has {}, and {} given",
            text::count(parts.len(), "part"),
            text::count(given.len(), "answer")
        );
        return Err(Error::invalid(message, "give one --answer for each part, or one line of the prompt for each"));
    }
    let choose = |(given, part): (Vec<String>, &Question)| {
        let label = |text: &str| {
            part.options
                .iter()
                .find(|option| text::fold(&option.label) == text::fold(trim(text)))
                .map(|option| option.label.clone())
        };
        let labels = |text: &String| {
            label(text)
                .map(|one| vec![one])
                .or_else(|| text.split(',').map(label).collect::<Option<_>>().filter(|_| part.multiple))
        };
        given.iter().flat_map(|text| labels(text).unwrap_or_else(|| vec![text.clone()])).collect()
    };
    Ok(given.into_iter().zip(parts).map(choose).collect())
}

impl Workspace {
    /// Returns as soon as the server has it.
    pub fn send(&self, task: Task) -> Result<Dispatched> {
        task.check()?;
        let mut attempt = Attempt::begin(&self.context, &task)?;
        let located = match task.session_id.as_ref().or(attempt.sent.session.as_ref()) {
            Some(id) => self.require(id)?,
            None => self.create(&task)?,
        };
        let mode = match attempt.sent.mode {
            Some(mode) => mode,
            None => {
                attempt.note(&located.session.id, None)?;
                let mode = match task.session_id {
                    Some(_) => self.steer(&located, &task)?,
                    None if self.has_message(&located, &task)? => Mode::New,
                    None => self.prompt(&located, &task, false).map(|()| Mode::New)?,
                };
                attempt.note(&located.session.id, Some(mode)).map(|()| mode)?
            }
        };
        Ok(Dispatched { session_id: located.session.id, project: located.project, mode })
    }

    fn create(&self, task: &Task) -> Result<Located> {
        let project = self.roster.project(task.project.as_deref().unwrap_or_default())?;
        project.require_directory()?;
        // Our plugin knows a delegated session by this.
        let metadata = json!({ "busTask": if self.is_for_guest { "guest" } else { "local" } });
        let (endpoint, mut new) = (self.endpoint()?, json!({ "title": task.heading(), "metadata": metadata }));
        if self.is_for_guest {
            new["permission"] =
                DENIED_TO_GUESTS.map(|tool| json!({ "permission": tool, "pattern": "*", "action": "deny" })).into();
        }
        let id = endpoint.post(&project.path, "/session", new)?["id"].as_str().map(String::from);
        let nameless = || {
            Error::new(
                ErrorKind::Failed,
                format!("the server at {} gave the session no id", endpoint.url),
                "check that it is `opencode serve`",
            )
        };
        let session =
            wire::Session { id: id.ok_or_else(nameless)?, directory: project.path.clone(), ..Default::default() };
        Ok(Located { session, project: project.name.clone() })
    }

    fn has_message(&self, Located { session, .. }: &Located, task: &Task) -> Result<bool> {
        let Some(id) = &task.message_id else { return Ok(false) };
        Ok(self
            .endpoint()?
            .find::<Value>(Some(&session.directory), &format!("/session/{}/message/{id}", session.id))?
            .is_some())
    }

    /// The server accepts a prompt before it stores it, and until then the turn before would pass for this one.
    fn prompt(&self, located: &Located, task: &Task, until_stored: bool) -> Result<()> {
        let (wire::Session { id, directory, .. }, started) = (&located.session, Instant::now());
        let latest = || self.latest_messages(located).map(|messages| latest_prompt(&messages).cloned());
        let before = until_stored.then(latest).transpose()?;
        let mut body = json!({ "parts": [{ "type": "text", "text": task.prompt }] });
        task.message_id.iter().for_each(|id| body["messageID"] = id.as_str().into());
        let unsure = |error: Error| Error {
            hint: format!("{}; `bus status {id}` shows whether it has the prompt", error.hint),
            ..error
        };
        self.endpoint()?.post(directory, &format!("/session/{id}/prompt_async"), body).map_err(unsure)?;
        while before.is_some() && before == Some(latest().map_err(unsure)?) {
            if started.elapsed() > STORED_WITHIN {
                return Err(unsure(Error::new(
                    ErrorKind::Unreachable,
                    "the server accepted the prompt, and has not stored it",
                    "see its log",
                )));
            }
            std::thread::sleep((started.elapsed() / 4).max(Duration::from_millis(5)));
        }
        Ok(())
    }

    fn steer(&self, located: &Located, task: &Task) -> Result<Mode> {
        let (wire::Session { id, directory, .. }, project) = (&located.session, &located.project);
        if let Some(other) = task.project.as_ref().filter(|named| text::fold(trim(named)) != text::fold(project)) {
            return Err(Error::invalid(
                format!("{id} belongs to {project}, and not to {other}"),
                "leave the project out",
            ));
        }
        if self.has_message(located, task)? {
            return Ok(Mode::FollowUp);
        }
        let state = self.judge(located)?.state;
        let requests = if state == TaskState::Blocked { self.requests(located)? } else { Vec::new() };
        let request = requests.iter().find(|request| task.request_id.as_ref().is_none_or(|meant| *meant == request.id));
        let post = |route: String, body, mode| self.endpoint()?.post(directory, &route, body).map(|_| mode);
        let decide = |request: &wire::Request, reply, mode| {
            post(format!("/permission/{}/reply", request.id), json!({ "reply": reply }), mode)
        };
        let reject = |request: &wire::Request| match request.questions[..] {
            [] => decide(request, "reject", Mode::Rejected),
            _ => post(format!("/question/{}/reject", request.id), json!({}), Mode::Rejected),
        };
        let see = format!("`bus status {id}` shows what it waits for");
        match (task.action, request) {
            (Some(Steer::Abort), _) if matches!(state, TaskState::Complete | TaskState::Failed) => {
                Err(Error::conflict(format!("{id} has ended already"), format!("`bus result {id}` shows how")))
            }
            (Some(Steer::Abort), _) => {
                let aborted = post(format!("/session/{id}/abort"), json!({}), Mode::Aborted)?;
                // The server would go on listing them.
                requests.iter().for_each(|request| drop(reject(request)));
                Ok(aborted)
            }
            (Some(Steer::Reject), Some(request)) => reject(request),
            (Some(Steer::Allow), Some(request)) if request.questions.is_empty() => {
                decide(request, "once", Mode::Allowed)
            }
            (Some(Steer::Allow), Some(_)) => {
                Err(Error::conflict(format!("{id} asks a question, and not for permission"), see))
            }
            (None, Some(request)) if request.questions.is_empty() => {
                let hint = format!("decide with `bus task --session {id} --allow`, `--reject` or `--abort`; {see}");
                Err(Error::conflict(format!("{id} waits for permission, which words do not give"), hint))
            }
            (None, Some(request)) => post(
                format!("/question/{}/reply", request.id),
                json!({ "answers": answers(task, &request.questions)? }),
                Mode::QuestionReply,
            ),
            (None, None) if task.answers.is_empty() && task.request_id.is_none() => {
                self.prompt(located, task, true).map(|()| Mode::FollowUp)
            }
            (_, None) => Err(Error::conflict(format!("{id} has no such question or request pending"), see)),
        }
    }
}
