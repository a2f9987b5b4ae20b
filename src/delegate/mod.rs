//! Hands tasks to OpenCode sessions in other projects.
//!
//! A [`Workspace`] is one roster and its server. It needs no bus and reads no environment variable.
//! [`Delegator`](crate::Delegator) adds the projects that other nodes share.
//!
//! ```no_run
//! use meshbus::api::Task;
//! use meshbus::delegate::{Context, Workspace};
//! use std::time::Duration;
//!
//! # fn main() -> meshbus::Result<()> {
//! let workspace = Workspace::open(Context { roster: "/srv/spacebus.json".into(), ..Context::default() })?;
//! let task = workspace.send(Task { project: Some("api".into()), prompt: "Fix the build".into(), ..Task::default() })?;
//! workspace.wait(&[task.session_id.clone()], Duration::from_secs(300))?;
//! println!("{}", workspace.result(&task.session_id)?.text);
//! # Ok(())
//! # }
//! ```

mod endpoint;
mod judge;
mod lookup;
pub mod managed;
mod once;
mod outcome;
mod registry;
mod roster;
mod send;
mod supervisor;
mod wait;
mod wire;

use std::path::PathBuf;
use std::sync::OnceLock;

use serde::{Deserialize, Serialize};

use crate::api::*;
use crate::{Error, Interrupter, Result};
use endpoint::Endpoint;
pub use lookup::Lookup;
pub use registry::{Registry, RegistryAction, RegistryRequest, RosterEntry, Rosters};
pub use roster::{Managed, ProjectEntry, ProjectPatch, Roster, ServerEntry};
pub(crate) use supervisor::{supervise, supervise_detached};
pub(crate) use wait::{LONGEST_WAIT, check_sessions};

/// How many projects are asked about at once, and how many live sessions of each are shown.
const FAN_OUT: usize = 4;
const LIVE_SHOWN: usize = 20;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

/// All that a workspace needs from its surroundings. [`Lookup`] makes one as the `bus` command does.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Context {
    /// The path of a `spacebus.json`.
    pub roster: PathBuf,
    /// What `~` stands for.
    pub home: PathBuf,
    /// Where managed servers are recorded.
    pub state_dir: PathBuf,
    /// For a server that the user runs.
    pub credentials: Option<Credentials>,
    /// The `bus` executable that starts a managed server. With none, it only attaches.
    pub starter: Option<PathBuf>,
}

/// A roster as it was when this was opened, and its server. Open one for each call.
pub struct Workspace {
    context: Context,
    roster: Roster,
    endpoint: OnceLock<Endpoint>,
    interrupter: Interrupter,
    /// Its sessions are started for another machine, and may not delegate in their turn.
    is_for_guest: bool,
}

/// A session, and the project whose directory it runs in.
struct Located {
    session: wire::Session,
    project: String,
}

impl Workspace {
    pub fn open(context: Context) -> Result<Self> {
        let roster = Roster::read(&context.roster, &context.home)?;
        Ok(Self {
            context,
            roster,
            endpoint: OnceLock::new(),
            interrupter: Interrupter::default(),
            is_for_guest: false,
        })
    }

    /// Lets another thread end a wait.
    pub fn interrupted_by(self, interrupter: Interrupter) -> Self {
        Self { interrupter, ..self }
    }

    /// With `project` alone, whatever the roster has come to say of that name.
    pub(crate) fn for_guest(mut self, project: ProjectEntry) -> Self {
        (self.roster.projects, self.is_for_guest) = (vec![project], true);
        self
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    fn endpoint(&self) -> Result<&Endpoint> {
        if let Some(endpoint) = self.endpoint.get() {
            return Ok(endpoint);
        }
        let endpoint = match &self.roster.server.base_url {
            Some(url) => Endpoint::new(url, self.context.credentials.as_ref())?,
            None => managed::attach_or_start(&self.context)?,
        };
        Ok(self.endpoint.get_or_init(|| endpoint))
    }

    /// The inner error says why there is no such session. Any directory's routes find it, so only its own is believed.
    fn locate(&self, id: &str) -> Result<Result<Located, String>> {
        if !wire::is_id(id) {
            return Ok(Err("that is not the form of a session's id".into()));
        }
        let any =
            self.roster.projects.iter().find(|project| project.path.is_dir()).map(|project| project.path.as_path());
        let Some(session) = self.endpoint()?.find::<wire::Session>(any, &format!("/session/{id}"))? else {
            return Ok(Err("the server has no such session".into()));
        };
        let directory = session.directory.canonicalize().unwrap_or_else(|_| session.directory.clone());
        let project = self.roster.projects.iter().find(|project| project.path == directory);
        Ok(project
            .map(|project| Located { session, project: project.name.clone() })
            .ok_or_else(|| "it is in no project of this roster".into()))
    }

    fn require(&self, id: &str) -> Result<Located> {
        self.locate(id)?.map_err(|why| no_session(id, &why))
    }

    /// The roster with each project's live sessions and what they wait for. A server that is out of reach is a problem
    /// in the result, and no error.
    pub fn snapshot(&self) -> Projects {
        let (mut snapshot, endpoint) = (Projects::default(), self.endpoint());
        snapshot.problems.extend(endpoint.as_ref().err().map(Error::to_sentence));
        for projects in self.roster.projects.chunks(FAN_OUT) {
            let live = std::thread::scope(|scope| {
                let is_reachable = snapshot.problems.is_empty();
                let ask = |project| {
                    scope.spawn(move || if is_reachable { self.live_sessions(project) } else { Ok(Vec::new()) })
                };
                projects
                    .iter()
                    .map(ask)
                    .collect::<Vec<_>>()
                    .into_iter()
                    .map(|asked| asked.join().expect("no panic"))
                    .collect::<Vec<_>>()
            });
            for (project, sessions) in projects.iter().zip(live) {
                snapshot.problems.extend(sessions.as_ref().err().map(Error::to_sentence));
                snapshot.projects.push(ProjectView {
                    path: Some(project.path.display().to_string()),
                    ..project.view(sessions.unwrap_or_default())
                });
            }
        }
        snapshot.problems.dedup();
        snapshot
    }

    pub(crate) fn check_server(&self) -> Result<()> {
        self.endpoint()?.find::<serde_json::Value>(None, "/global/health").map(drop)
    }

    fn live_sessions(&self, project: &ProjectEntry) -> Result<Vec<TaskStatus>> {
        if !project.path.is_dir() {
            return Ok(Vec::new());
        }
        let mut live = Vec::new();
        for id in self.activity(&project.path)?.keys().take(LIVE_SHOWN) {
            let located = self.locate(id)?.ok().filter(|located| located.session.parent_id.is_none());
            live.extend(located.map(|located| self.judge(&located)).transpose()?);
        }
        Ok(live)
    }

    pub fn run(&self, errand: Errand) -> Result<Report> {
        match errand {
            Errand::Projects => Ok(Report::Projects(self.snapshot())),
            Errand::Send(task) => self.send(task).map(Report::Send),
            Errand::Status(session) => self.status(&session).map(Report::Status),
            Errand::Result(session) => self.result(&session).map(Report::Result),
            Errand::Wait { sessions, timeout } => self.wait(&sessions, timeout).map(Report::Wait),
            Errand::Messages { session, limit } => self.messages(&session, limit).map(Report::Messages),
        }
    }
}

pub(crate) fn no_session(id: &str, why: &str) -> Error {
    let message = format!("cannot find the session {:?}: {why}", crate::text::shorten(id, 64));
    Error::not_found(message, "`bus roster` lists the live sessions, and `bus task` prints a new one's id")
}
