//! Tasks across the mesh: finds the node that owns a project or a session, and asks it.

mod owner;
mod watch;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use meshbus_net::{Channel, random};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout};

use super::Node;
use crate::api::{wire, *};
use crate::store::index::Kind;
use crate::store::query;
use crate::text::{fold, trim};
use crate::{Error, ErrorKind, Result};
pub use owner::{STATE, Saved};

/// A frame is lost with its link, so a question is repeated until it is answered.
const ASK_AGAIN: Duration = Duration::from_secs(1);
/// How long an owner may be out of reach in the middle of a question.
const OUTAGE: Duration = Duration::from_secs(5);
/// Beyond any wait: time for the owner to start its server and load the project.
const PATIENCE: Duration = Duration::from_secs(90);
const ROSTER_PATIENCE: Duration = Duration::from_secs(3);
const OWNERS_KEPT: usize = 256;

type Reply = oneshot::Sender<Box<Result<Report>>>;

/// In JSON, as the results are.
#[derive(Serialize, Deserialize)]
pub enum Frame {
    Ask { id: Uid, agent: Option<String>, errand: Errand },
    Answer { id: Uid, report: Box<Result<Report>> },
}

#[derive(Default)]
pub struct Tasks {
    saved: Mutex<Saved>,
    to_watch: Notify,
    asked: Mutex<BTreeMap<Uid, (NodeId, Reply)>>,
    answering: Mutex<BTreeSet<(NodeId, Uid)>>,
    /// Held by a task that is being sent, so that its retry finds how it went.
    sending: tokio::sync::Mutex<()>,
    /// The owners of the latest tasks from here, whose records may still be on their way.
    owners: Mutex<VecDeque<(String, Owner)>>,
}

impl Tasks {
    pub fn new(saved: Saved) -> Self {
        Self { saved: Mutex::new(saved), ..Self::default() }
    }
}

impl Node {
    /// Its name, unless another node has the same.
    pub(super) fn label_of(&self, node: NodeId) -> String {
        let ledger = self.replica.view();
        let name =
            ledger.member(node).map(|member| &member.profile.name).filter(|name| ledger.find_member(name).is_ok());
        name.cloned().unwrap_or_else(|| node.short())
    }

    /// By its name or id, or by the name of one of its agents.
    fn node_called(&self, text: &str) -> Result<NodeId> {
        let ledger = self.replica.view();
        ledger
            .find_member(text)
            .map(|member| member.id)
            .or_else(|error| ledger.find_agent(text).map(|agent| agent.node).map_err(|_| error))
    }

    pub(super) fn handle_task_frame(
        self: &Arc<Self>,
        from: NodeId,
        bytes: &[u8],
    ) -> io::Result<Option<impl Future<Output = ()> + use<>>> {
        match serde_json::from_slice(bytes)? {
            Frame::Answer { id, report } => {
                let mut asked = self.tasks.asked.lock();
                if asked.get(&id).is_some_and(|(node, _)| *node == from) {
                    asked.remove(&id).map(|(_, answer)| answer.send(report));
                }
                Ok(None)
            }
            Frame::Ask { id, agent, errand } => {
                let (node, is_new) = (self.clone(), self.tasks.answering.lock().insert((from, id)));
                Ok(is_new.then_some(async move {
                    let report = Box::new(node.serve_errand(from, id, agent, errand).await);
                    node.tasks.answering.lock().remove(&(from, id));
                    node.transport.send(from, Channel::Tasks, wire::line(&Frame::Answer { id, report }));
                }))
            }
        }
    }

    async fn ask(&self, node: NodeId, (id, agent): (Uid, Option<String>), errand: Errand) -> Result<Report> {
        if node == self.id {
            return self.serve_errand(node, id, agent, errand).await;
        }
        let (label, writes) = (self.label_of(node), matches!(errand, Errand::Send(_)));
        let patience = if matches!(errand, Errand::Projects) { ROSTER_PATIENCE } else { PATIENCE };
        let (frame, (answer, mut answered)) = (wire::line(&Frame::Ask { id, agent, errand }), oneshot::channel());
        if !self.transport.send(node, Channel::Tasks, frame.clone()) {
            return Err(Error::new(
                ErrorKind::Unreachable,
                format!("the node {label} is offline"),
                "`bus net status` says why; try again when it is back",
            ));
        }
        self.tasks.asked.lock().insert(id, (node, answer));
        let (started, mut linked) = (Instant::now(), Instant::now());
        while started.elapsed() < patience && linked.elapsed() < OUTAGE {
            match timeout(ASK_AGAIN, &mut answered).await {
                Ok(Ok(report)) => {
                    return report.map_err(|error| Error { message: format!("on {label}: {error}"), ..error });
                }
                // A retry of the same request has taken this one's place.
                Ok(Err(_)) => return Err(no_answer(&label, writes)),
                Err(_) if self.transport.send(node, Channel::Tasks, frame.clone()) => linked = Instant::now(),
                Err(_) => {}
            }
        }
        self.tasks.asked.lock().remove(&id);
        Err(no_answer(&label, writes))
    }

    pub(super) async fn ask_owner(&self, AskOwner { node, errand }: AskOwner) -> Result<Report> {
        if matches!(errand, Errand::Send(_)) {
            return Err(Error::invalid("a task cannot be sent as a question", "use `SendTask`"));
        }
        self.ask(node.unwrap_or(self.id), (Uid(random()), None), errand).await
    }

    /// With each one's node.
    pub(super) async fn shared_projects(&self) -> (Projects, Vec<NodeId>) {
        let nodes: Vec<NodeId> = self.replica.view().ranked_members().iter().map(|member| member.id).collect();
        let answers = join_all(nodes.iter().map(|node| self.ask(*node, (Uid(random()), None), Errand::Projects))).await;
        let (mut all, mut owners) = (Projects::default(), Vec::new());
        for (node, answer) in nodes.into_iter().zip(answers) {
            match answer {
                Ok(Report::Projects(Projects { projects, .. })) => {
                    owners.extend(projects.iter().map(|_| node));
                    all.projects.extend(
                        projects.into_iter().map(|project| ProjectView { node: Some(self.label_of(node)), ..project }),
                    );
                }
                other => all.problems.extend(other.err().map(|error| error.message)),
            }
        }
        (all, owners)
    }

    async fn owner_of_project(&self, typed: &str) -> Result<NodeId> {
        if let Some((_, node)) = typed.rsplit_once('@') {
            return self.node_called(node);
        }
        let (Projects { projects, problems }, owners) = self.shared_projects().await;
        let fitting: Vec<_> =
            projects.iter().zip(owners).filter(|(project, _)| fold(&project.name) == fold(trim(typed))).collect();
        match fitting[..] {
            [(_, node)] => Ok(node),
            [] => {
                let offline: String = problems.iter().map(|problem| format!("; {problem}")).collect();
                let message = format!(
                    "no project {:?} is in the roster or shared with this node{offline}",
                    crate::text::shorten(typed, 64)
                );
                Err(Error::not_found(
                    message,
                    "`bus roster` lists the projects; the owner offers one with `bus roster share`",
                ))
            }
            _ => {
                let names: Vec<String> = fitting.iter().map(|(project, _)| project.address()).collect();
                Err(Error::invalid(
                    format!("several nodes share a project called {typed:?}"),
                    format!("name one: {}", names.join(", ")),
                ))
            }
        }
    }

    /// None for a session that the bus has not heard of, or that a command of this clone started through its roster.
    pub(super) fn owner_of_session(&self, session: &str) -> Result<Option<Owner>> {
        let owner = |node, project| Owner { node, label: self.label_of(node), project };
        if let Some(task) = self.tasks.saved.lock().find(session) {
            return Ok(task.is_from_mesh.then(|| owner(self.id, task.project.name.clone())));
        }
        if let Some((_, owner)) = self.tasks.owners.lock().iter().find(|(id, _)| id == session) {
            return Ok(Some(owner.clone()));
        }
        let started =
            self.database.read(|db| query::about(db, session))?.into_iter().find_map(|record| match record.event {
                Event::TaskStarted(note) => Some(owner(self.node_called(&note.node).ok()?, note.project)),
                _ => None,
            });
        Ok(started.filter(|owner| owner.node != self.id))
    }

    pub(super) async fn send_task(
        &self,
        id: Uid,
        agent: Option<String>,
        mut task: Task,
    ) -> Result<Sourced<Dispatched>> {
        task.check()?;
        let node = match (&task.session_id, &task.project) {
            (Some(session), _) => {
                self.owner_of_session(session)?
                    .ok_or_else(|| crate::delegate::no_session(session, owner::UNKNOWN))?
                    .node
            }
            (None, project) => self.owner_of_project(project.as_deref().unwrap_or_default()).await?,
        };
        task.project = task.project.map(|typed| typed.rsplit_once('@').map_or(typed.clone(), |(name, _)| name.into()));
        let Report::Send(sent) = self.ask(node, (id, agent), Errand::Send(task)).await? else {
            return Err(no_answer(&self.label_of(node), true));
        };
        let (label, mut owners) = (self.label_of(node), self.tasks.owners.lock());
        owners
            .push_front((sent.session_id.clone(), Owner { node, label: label.clone(), project: sent.project.clone() }));
        owners.truncate(OWNERS_KEPT);
        Ok(Sourced { result: sent, roster: None, node: Some(label) })
    }

    pub(super) fn latest_tasks(&self, limit: usize) -> Result<Vec<TaskSummary>> {
        let summary = |db: &rusqlite::Connection, note: TaskNote| {
            let state = match query::about(db, &note.session)?.pop().map(|record| record.event) {
                Some(Event::TaskBlocked(_)) => TaskState::Blocked,
                Some(Event::TaskCompleted(_)) => TaskState::Complete,
                Some(Event::TaskFailed(_)) => TaskState::Failed,
                _ => TaskState::Running,
            };
            let TaskNote { session, project, node, agent, text } = note;
            Ok(TaskSummary { session_id: session, project, node, agent, state, title: text })
        };
        let mut tasks: Vec<TaskSummary> = self.database.read(|db| {
            let notes = query::latest(db, Kind::Task, None, limit)?
                .into_iter()
                .filter_map(|record| record.event.task().cloned());
            notes.map(|note| summary(db, note)).collect()
        })?;
        tasks.iter_mut().for_each(|task| {
            task.node = self.node_called(&task.node).map_or(task.node.clone(), |node| self.label_of(node))
        });
        Ok(tasks)
    }
}

fn no_answer(label: &str, writes: bool) -> Error {
    let message = format!("the node {label} went offline or gave no answer");
    if writes {
        return Error::new(
            ErrorKind::Unknown,
            format!("{message}, so it may or may not have the task"),
            "run the same command again; it will not take effect twice",
        );
    }
    Error::new(ErrorKind::Unreachable, message, "`bus net status` shows how it is reached")
}
