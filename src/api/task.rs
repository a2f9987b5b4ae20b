//! Delegated tasks. The JSON names are those of space-bus.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::NodeId;

views! {
    /// Starts a session in `project`, or steers the one called `session_id`.
    #[derive(Default)]
    #[serde(default, rename_all = "camelCase", deny_unknown_fields)]
    pub struct Task {
        /// `NAME`, or on a bus `NAME@NODE`.
        pub project: Option<String>,
        pub session_id: Option<String>,
        /// For a session with a pending question, its answer.
        pub prompt: String,
        pub title: Option<String>,
        /// Starts with `msg`. A prompt with an id that was sent before is not sent again.
        pub message_id: Option<String>,
        /// For each part of the pending question, what is chosen.
        pub answers: Vec<Vec<String>>,
        pub action: Option<Steer>,
        /// The question or permission request that is meant, so that no other is taken for it.
        pub request_id: Option<String>,
    }

    #[derive(Copy, PartialEq, Eq)]
    #[serde(rename_all = "snake_case")]
    pub enum Steer {
        /// Grants the pending permission request, once.
        Allow,
        /// Refuses the pending question or permission request.
        Reject,
        Abort,
    }

    #[derive(Copy, PartialEq, Eq)]
    #[serde(rename_all = "kebab-case")]
    pub enum Mode {
        New,
        FollowUp,
        QuestionReply,
        Allowed,
        Rejected,
        Aborted,
    }

    #[serde(rename_all = "camelCase")]
    pub struct Dispatched {
        pub session_id: String,
        pub project: String,
        pub mode: Mode,
    }

    #[derive(Copy, PartialEq, Eq)]
    #[serde(rename_all = "snake_case")]
    pub enum TaskState {
        Running,
        Blocked,
        Complete,
        Failed,
        NotFound,
    }

    #[derive(Default)]
    #[serde(default)]
    pub struct Choice {
        pub label: String,
        pub description: String,
    }

    #[derive(Default)]
    #[serde(default)]
    pub struct Question {
        pub question: String,
        pub options: Vec<Choice>,
        /// Several options may be chosen.
        pub multiple: bool,
    }

    /// A question, or with no `questions`, a request for permission.
    #[serde(rename_all = "camelCase")]
    pub struct Pending {
        pub request_id: String,
        pub text: String,
        pub questions: Vec<Question>,
    }

    #[derive(Default)]
    #[serde(default)]
    pub struct Todo {
        pub content: String,
        pub status: String,
        pub priority: String,
    }

    #[derive(Default)]
    #[serde(default)]
    pub struct FileDiff {
        pub file: String,
        pub status: String,
        pub additions: u64,
        pub deletions: u64,
        /// In a result, and not in a status.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub patch: Option<String>,
    }

    #[derive(Copy, PartialEq, Eq)]
    #[serde(rename_all = "kebab-case")]
    pub enum DiffSource {
        /// The server's summary of the session.
        Session,
        /// What changed during its turns, by anyone. For each file, the last turn that changed it.
        Turns,
        /// All that is uncommitted in the project, as the session recorded no change.
        WorkingTree,
    }

    pub struct Diff {
        pub source: DiffSource,
        pub files: Vec<FileDiff>,
    }

    #[serde(rename_all = "camelCase")]
    pub struct TaskStatus {
        pub session_id: String,
        pub project: Option<String>,
        pub title: String,
        pub state: TaskState,
        /// Why it failed or was not found, or what holds up one that runs.
        pub detail: Option<String>,
        pub pending: Option<Pending>,
        /// The id of the latest prompt.
        pub message_id: Option<String>,
        /// These are left out of a wait's and a roster's sessions.
        pub todos: Vec<Todo>,
        pub diff: Option<Diff>,
    }

    pub struct TaskResult {
        #[serde(flatten)]
        pub status: TaskStatus,
        /// The last thing that the agent said in its last turn.
        pub text: String,
    }

    #[serde(rename_all = "camelCase")]
    pub struct Waited {
        pub sessions: Vec<TaskStatus>,
        /// All of them still run.
        pub timed_out: bool,
    }

    pub struct TaskMessage {
        pub id: String,
        /// `user` or `assistant`.
        pub role: String,
        pub text: String,
        pub time: u64,
    }

    pub struct ProjectView {
        pub name: String,
        pub description: String,
        /// For a project of this machine's roster.
        pub path: Option<String>,
        /// The name of the node that shares it.
        pub node: Option<String>,
        pub exists: bool,
        /// This node offers it to the mesh.
        pub shared: bool,
        /// Those that run or are blocked.
        pub sessions: Vec<TaskStatus>,
    }

    #[derive(Default)]
    pub struct Projects {
        pub projects: Vec<ProjectView>,
        /// Why a server or a node is missing from this.
        pub problems: Vec<String>,
    }

    /// A result, with the roster or the node that it came from.
    pub struct Sourced<T> {
        #[serde(flatten)]
        pub result: T,
        pub roster: Option<String>,
        pub node: Option<String>,
    }

    /// Where a session runs.
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    pub struct Owner {
        pub node: NodeId,
        pub label: String,
        pub project: String,
    }

    /// A task as the bus last heard of it.
    #[serde(rename_all = "camelCase")]
    pub struct TaskSummary {
        pub session_id: String,
        pub project: String,
        pub node: String,
        pub agent: Option<String>,
        pub state: TaskState,
        pub title: String,
    }

    pub struct Sharing {
        pub project: String,
        pub shared: bool,
        /// Empty for every member.
        pub with: Vec<String>,
    }

    /// What one machine can be asked about its tasks.
    #[derive(Default)]
    #[serde(rename_all = "snake_case")]
    pub enum Errand {
        #[default]
        Projects,
        Send(Task),
        Status(String),
        Result(String),
        Wait { sessions: Vec<String>, timeout: Duration },
        Messages { session: String, limit: usize },
    }

    /// The result of the [`Errand`] of the same name.
    #[serde(rename_all = "snake_case")]
    pub enum Report {
        Projects(Projects),
        Send(Dispatched),
        Status(TaskStatus),
        Result(TaskResult),
        Wait(Waited),
        Messages(Vec<TaskMessage>),
    }
}

impl std::fmt::Display for TaskState {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl TaskStatus {
    pub(crate) fn new(session_id: &str, state: TaskState) -> Self {
        let (project, detail, pending, message_id, diff) = (None, None, None, None, None);
        Self {
            session_id: session_id.into(),
            project,
            title: String::new(),
            state,
            detail,
            pending,
            message_id,
            todos: Vec::new(),
            diff,
        }
    }

    pub(crate) fn not_found(session_id: &str, why: impl Into<String>) -> Self {
        Self { detail: Some(why.into()), ..Self::new(session_id, TaskState::NotFound) }
    }
}

impl ProjectView {
    /// What a task names it by.
    pub fn address(&self) -> String {
        self.node.as_ref().map_or_else(|| self.name.clone(), |node| format!("{}@{node}", self.name))
    }
}

impl Waited {
    pub(crate) fn of(sessions: Vec<TaskStatus>) -> Self {
        Self { timed_out: sessions.iter().all(|session| session.state == TaskState::Running), sessions }
    }
}

impl Errand {
    /// The sessions that it is about.
    pub(crate) fn sessions(&self) -> &[String] {
        match self {
            Self::Projects => &[],
            Self::Send(task) => task.session_id.as_slice(),
            Self::Status(session) | Self::Result(session) | Self::Messages { session, .. } => {
                std::slice::from_ref(session)
            }
            Self::Wait { sessions, .. } => sessions,
        }
    }
}
