//! Follows the tasks that run on this machine, and records what becomes of them, which is also their agents' mail.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use meshbus_net::random;
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::Node;
use super::owner::in_workspace;
use crate::api::*;
use crate::delegate::{Context, ProjectEntry};
use crate::{Result, text};

/// Finished tasks beyond these can no longer be reached from other nodes.
const TASKS_KEPT: usize = 500;
const WAIT_AT_ONCE: Duration = Duration::from_secs(20);
/// A task whose server is out of reach for this long has failed.
const OUTAGE: Duration = Duration::from_secs(30);
const TRY_AGAIN: Duration = Duration::from_secs(1);
const NOTED_CHARS: usize = 1000;

#[derive(Clone, Serialize, Deserialize)]
pub struct Started {
    pub session: String,
    pub project: ProjectEntry,
    pub context: Context,
    pub is_from_mesh: bool,
    /// Who gave the latest prompt, and is told.
    agent: Option<String>,
    /// As last recorded.
    pub status: TaskStatus,
    /// Counts the times that it was steered, each of which makes what was seen before stale.
    round: u64,
}

fn is_same(one: &TaskStatus, other: &TaskStatus) -> bool {
    let request = |status: &TaskStatus| status.pending.as_ref().map(|pending| pending.request_id.clone());
    one.state == other.state && request(one) == request(other)
}

impl Started {
    pub fn is_live(&self) -> bool {
        matches!(self.status.state, TaskState::Running | TaskState::Blocked)
    }

    fn note(&self, node: NodeId, text: &str) -> TaskNote {
        let (session, project, agent) = (self.session.clone(), self.project.name.clone(), self.agent.clone());
        TaskNote { session, project, node: node.to_string(), agent, text: text::shorten(text, NOTED_CHARS) }
    }
}

impl Node {
    pub(in crate::node) async fn watch_task(
        &self,
        agent: Option<String>,
        WatchTask { sent, title }: WatchTask,
        is_from_mesh: bool,
    ) -> Result<()> {
        let Some((Dispatched { session_id: session, mode, .. }, (project, context))) = sent else { return Ok(()) };
        let event = {
            let started = &mut self.tasks.saved.lock().started;
            let before = started.iter().position(|task| task.session == session).and_then(|at| started.remove(at));
            // Whoever only allows or aborts does not take the task from the agent that gave it.
            let asker = before.as_ref().and_then(|before| before.agent.clone());
            let agent = if matches!(mode, Mode::New | Mode::FollowUp) { agent.or(asker) } else { asker.or(agent) };
            let status = TaskStatus {
                project: Some(project.name.clone()),
                title: before.as_ref().map_or(title.clone(), |before| before.status.title.clone()),
                ..TaskStatus::new(&session, TaskState::Running)
            };
            let round = before.as_ref().map_or(0, |before| before.round + 1);
            // Watching never starts a server.
            let task = Started {
                session,
                project,
                context: Context { starter: None, ..context },
                is_from_mesh,
                agent,
                status,
                round,
            };
            let event = match mode {
                _ if before.is_none() => Some(Event::TaskStarted(task.note(self.id, &title))),
                Mode::New | Mode::Aborted | Mode::Rejected => None,
                _ => Some(Event::TaskResumed(task.note(self.id, &title))),
            };
            if let Some(before) = before.filter(|_| mode == Mode::New) {
                started.push_front(before);
            } else {
                started.push_front(task);
            }
            if started.len() > TASKS_KEPT {
                started.iter().rposition(|task| !task.is_live()).map(|oldest| started.remove(oldest));
            }
            event
        };
        let saved = self.save_tasks(event.into_iter().map(|event| self.record(Uid(random()), event)).collect()).await;
        self.tasks.to_watch.notify_one();
        saved
    }

    pub(in crate::node) async fn watch_tasks(self: Arc<Self>) {
        let (mut watchers, mut rounds) = (JoinSet::new(), BTreeMap::new());
        loop {
            while watchers.try_join_next().is_some() {}
            let live: BTreeMap<String, u64> = self
                .tasks
                .saved
                .lock()
                .started
                .iter()
                .filter(|task| task.is_live())
                .map(|task| (task.session.clone(), task.round))
                .collect();
            for (session, round) in live.iter().filter(|(session, round)| rounds.get(*session) != Some(*round)) {
                watchers.spawn(self.clone().follow_task(session.clone(), *round));
            }
            rounds = live;
            self.tasks.to_watch.notified().await;
        }
    }

    async fn follow_task(self: Arc<Self>, session: String, round: u64) {
        let current =
            || self.tasks.saved.lock().find(&session).filter(|task| task.round == round && task.is_live()).cloned();
        let mut answered = Instant::now();
        while let Some(Started { project, context, status: told, .. }) = current() {
            let (sessions, known) = ([session.clone()], told.clone());
            let looked = in_workspace((project, context), move |workspace| {
                workspace.wait_until(&sessions, WAIT_AT_ONCE, |now| !is_same(now, &known))
            })
            .await;
            let status = match looked {
                Ok(mut statuses) => statuses.remove(0),
                Err(_) if answered.elapsed() < OUTAGE => {
                    sleep(TRY_AGAIN).await;
                    continue;
                }
                Err(error) => {
                    TaskStatus { state: TaskState::Failed, detail: Some(error.message), pending: None, ..told.clone() }
                }
            };
            answered = Instant::now();
            if let Some(task) = current().filter(|_| !is_same(&status, &told)) {
                self.tell_of_task(task, status)
                    .await
                    .unwrap_or_else(|error| warn!(%error, session, "a task's state was not recorded"));
            }
        }
    }

    async fn tell_of_task(&self, task: Started, status: TaskStatus) -> Result<()> {
        let note = |text: &str| task.note(self.id, text);
        let event = match (status.state, &status.pending) {
            (TaskState::Running, _) => Event::TaskResumed(note("")),
            (TaskState::Complete, _) => Event::TaskCompleted(note(&task.status.title)),
            (_, Some(pending)) if pending.questions.is_empty() => {
                Event::TaskBlocked(note(&format!("permission for {}", pending.text)))
            }
            (_, Some(pending)) => Event::TaskBlocked(note(&pending.text)),
            (_, None) => Event::TaskFailed(note(status.detail.as_deref().unwrap_or_default())),
        };
        self.tasks
            .saved
            .lock()
            .started
            .iter_mut()
            .filter(|other| other.session == task.session)
            .for_each(|task| task.status = status.clone());
        self.save_tasks(vec![self.record(Uid(random()), event)]).await
    }
}
