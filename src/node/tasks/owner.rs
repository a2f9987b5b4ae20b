//! The owning node's side: what it shares with whom, and the errands that it runs for them.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Node;
use super::watch::Started;
use crate::api::wire::Caller;
use crate::api::*;
use crate::delegate::{Context, ProjectEntry, Workspace, no_session};
use crate::error::Context as _;
use crate::store::put_state;
use crate::{Error, ErrorKind, Result};

pub const STATE: &str = "tasks";
/// The same words whether the session exists or not.
pub const UNKNOWN: &str = "it was not started through the bus in a project that is shared with this node";
/// A longer wait is made of several, so that no thread is kept long for a caller that has gone.
const WAIT_AT_ONCE: Duration = Duration::from_secs(20);
const SENDS_KEPT: usize = 200;

/// The directory is fixed when it is shared, so that no edit of the roster can offer another in its place.
#[derive(Clone, Serialize, Deserialize)]
struct Share {
    project: ProjectEntry,
    context: Context,
    /// Empty for every member.
    with: Vec<NodeId>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Saved {
    shares: Vec<Share>,
    /// Newest first, as are the requests that were sent on, each with its outcome once that is known.
    pub(super) started: VecDeque<Started>,
    sent: VecDeque<(Uid, Option<Dispatched>)>,
}

impl Saved {
    pub(super) fn find(&self, session: &str) -> Option<&Started> {
        self.started.iter().find(|task| task.session == session)
    }
}

/// Runs `work` on a thread that may block, with `project` alone in reach.
pub(super) async fn in_workspace<T: Send + 'static>(
    (project, context): (ProjectEntry, Context),
    work: impl FnOnce(Workspace) -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(|| work(Workspace::open(context)?.for_guest(project)))
        .await
        .context("ask the OpenCode server")?
}

impl Node {
    pub(super) async fn save_tasks(&self, records: Vec<Record>) -> Result<()> {
        let saved = self.tasks.saved.lock().clone();
        self.history.write_and(records, move |db| put_state(db, STATE, &saved)).await
    }

    pub(in crate::node) async fn share(
        &self,
        caller: &Caller,
        ShareProject { name, source, with }: ShareProject,
    ) -> Result<Sharing> {
        if source.is_some() && (caller.session.is_some() || caller.attendance.is_some()) {
            let message = "sharing a project lets others run code on this machine, and this is an agent's session";
            return Err(Error::denied(message, "a person runs that in a terminal of their own"));
        }
        let with: Vec<NodeId> = with.iter().map(|node| self.node_called(node)).collect::<Result<_>>()?;
        let sharing = Sharing {
            project: name.clone(),
            shared: source.is_some(),
            with: with.iter().map(|node| self.label_of(*node)).collect(),
        };
        {
            let shares = &mut self.tasks.saved.lock().shares;
            if source.is_none() && !shares.iter().any(|share| share.project.is_called(&name)) {
                return Err(Error::not_found(
                    format!("this node does not share a project {name:?}"),
                    "`bus roster` marks the shared ones",
                ));
            }
            shares.retain(|share| !share.project.is_called(&name));
            shares.extend(source.map(|(project, context)| Share { project, context, with }));
        }
        self.save_tasks(Vec::new()).await.map(|()| sharing)
    }

    fn shares_for(&self, node: NodeId) -> Vec<Share> {
        let (ledger, saved) = (self.replica.view(), self.tasks.saved.lock());
        let admits = |with: &[NodeId]| {
            node == self.id || with.is_empty() || with.iter().any(|named| ledger.heir_of(*named) == node)
        };
        saved.shares.iter().filter(|share| admits(&share.with)).cloned().collect()
    }

    /// The owner keeps its own reach after it stops sharing, so that it can still abort what runs.
    fn reach(&self, from: NodeId, session: &str, steers: bool) -> Option<(ProjectEntry, Context)> {
        let task = self.tasks.saved.lock().find(session).filter(|task| task.is_from_mesh || !steers).cloned()?;
        let share = self.shares_for(from).into_iter().find(|share| share.project.path == task.project.path);
        share
            .map(|share| share.context)
            .or((from == self.id).then_some(task.context))
            .map(|context| (task.project, context))
    }

    pub(super) async fn serve_errand(
        &self,
        from: NodeId,
        id: Uid,
        agent: Option<String>,
        mut errand: Errand,
    ) -> Result<Report> {
        if let Errand::Send(task) = errand {
            return self.send_once(from, Uid::derived(&[&from.0, &id.0]), agent, task).await.map(Report::Send);
        }
        let Some(first) = errand.sessions().first().cloned() else { return Ok(Report::Projects(self.offer_to(from))) };
        let barred = errand.sessions().iter().find(|session| self.reach(from, session, false).is_none()).cloned();
        let source = self.reach(from, &first, false).filter(|_| barred.is_none());
        let session = barred.unwrap_or(first);
        match (source, &mut errand) {
            (None, Errand::Status(_)) => Ok(Report::Status(TaskStatus::not_found(&session, UNKNOWN))),
            (None, Errand::Wait { .. }) => Ok(Report::Wait(Waited::of(vec![TaskStatus::not_found(&session, UNKNOWN)]))),
            (None, _) => Err(no_session(&session, UNKNOWN)),
            (Some(source), asked) => {
                if let Errand::Wait { timeout, .. } = asked {
                    *timeout = WAIT_AT_ONCE.min(*timeout);
                }
                in_workspace(source, |workspace| workspace.run(errand)).await
            }
        }
    }

    /// It asks no server, and so starts none.
    fn offer_to(&self, node: NodeId) -> Projects {
        let view = |Share { project, .. }| {
            let saved = self.tasks.saved.lock();
            let live = saved.started.iter().filter(|task| task.project.path == project.path && task.is_live());
            let path = (node == self.id).then(|| project.path.display().to_string());
            ProjectView {
                shared: node == self.id,
                path,
                ..project.view(live.map(|task| task.status.clone()).collect())
            }
        };
        Projects { projects: self.shares_for(node).into_iter().map(view).collect(), problems: Vec::new() }
    }

    async fn send_once(&self, from: NodeId, id: Uid, agent: Option<String>, mut task: Task) -> Result<Dispatched> {
        task.check()?;
        // One node's ids must not meet another's, or the owner's own.
        let own = |id: String| format!("{}_{}", crate::text::prefix(&id, 64), Uid::derived(&[&from.0, id.as_bytes()]));
        task.message_id = task.message_id.map(own);
        if task.action == Some(Steer::Allow) && from != self.id {
            let session = task.session_id.unwrap_or_default();
            let hint = format!(
                "ask its owner to run `bus task --session {session} --allow` in that clone; you can --reject or --abort"
            );
            return Err(Error::denied("only the machine that owns the project can allow a permission request", hint));
        }
        let source = match (&task.session_id, task.project.as_deref().unwrap_or_default()) {
            (Some(session), _) => self.reach(from, session, true).ok_or_else(|| no_session(session, UNKNOWN))?,
            (None, name) => {
                let share = self.shares_for(from).into_iter().find(|share| share.project.is_called(name));
                let unshared = || {
                    Error::not_found(
                        format!("no project {name:?} is shared with you"),
                        "its owner offers it with `bus roster share`",
                    )
                };
                share.map(|share| (share.project, share.context)).ok_or_else(unshared)?
            }
        };
        let _one_at_a_time = self.tasks.sending.lock().await;
        {
            let sent = &mut self.tasks.saved.lock().sent;
            if let Some((_, outcome)) = sent.iter().find(|(earlier, _)| *earlier == id) {
                let message = "this node stopped while it was passing the task on, so it may or may not have started";
                return outcome.clone().ok_or_else(|| {
                    Error::new(ErrorKind::Failed, message, "ask the project's owner before you send it again")
                });
            }
            sent.push_front((id, None));
            sent.truncate(SENDS_KEPT);
        }
        let (title, begun) = (task.heading(), self.save_tasks(Vec::new()).await);
        let outcome = match begun {
            Ok(()) => in_workspace(source.clone(), |workspace| workspace.send(task)).await,
            Err(error) => Err(error),
        };
        {
            let sent = &mut self.tasks.saved.lock().sent;
            sent.pop_front();
            outcome.iter().for_each(|dispatched| sent.push_front((id, Some(dispatched.clone()))));
        }
        match &outcome {
            Ok(sent) => self.watch_task(agent, WatchTask { sent: Some((sent.clone(), source)), title }, true).await?,
            Err(_) => self.save_tasks(Vec::new()).await?,
        }
        outcome
    }
}
