//! Sends each call about a task to where it belongs: this machine's roster, or through the node to the owner.

use std::collections::BTreeMap;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use super::{Client, Interrupter, garbled};
use crate::api::*;
use crate::delegate::{self, LONGEST_WAIT, Lookup, Workspace};
use crate::{ErrorKind, Result};

/// How often a wait on several machines looks whether it was interrupted.
const CHECK_EVERY: Duration = Duration::from_millis(200);

/// Tasks in the projects of a roster and, where the clone is on a bus, in those that other nodes share.
pub struct Delegator<'a> {
    bus: &'a mut Client,
    lookup: Lookup,
}

macro_rules! question {
    ($(#[$doc:meta])* $method:ident($($argument:ident: $type:ty),*) -> $report:ident($output:ty) = $errand:expr) => {
        $(#[$doc])*
        pub fn $method(&mut self, session: &str, $($argument: $type),*) -> Result<Sourced<$output>> {
            let owner = self.owner(session)?;
            match self.ask(owner.as_ref(), $errand(session.into()))? {
                Sourced { result: Report::$report(result), roster, node } => Ok(Sourced { result, roster, node }),
                _ => Err(garbled(&"it answered another request")),
            }
        }
    };
}

impl<'a> Delegator<'a> {
    pub fn new(bus: &'a mut Client, lookup: Lookup) -> Self {
        Self { bus, lookup }
    }

    /// None only where a bus can stand in for the roster.
    fn workspace(&self) -> Result<Option<Workspace>> {
        let context = if self.bus.is_joined() { self.lookup.context()? } else { Some(self.lookup.required()?) };
        let interrupter = self.bus.interrupter.clone().unwrap_or_default();
        context.map(|context| Ok(Workspace::open(context)?.interrupted_by(interrupter))).transpose()
    }

    fn sourced<T>(&self, workspace: &Workspace, result: T) -> Sourced<T> {
        let roster = self.lookup.name.clone().unwrap_or_else(|| workspace.context().roster.display().to_string());
        Sourced { result, roster: Some(roster), node: None }
    }

    /// None for a session that is reached through the roster.
    fn owner(&mut self, session: &str) -> Result<Option<Owner>> {
        Lookup::refuse_guest()?;
        if self.bus.is_joined() { self.bus.call(FindTask { session: session.into() }) } else { Ok(None) }
    }

    fn ask(&mut self, owner: Option<&Owner>, errand: Errand) -> Result<Sourced<Report>> {
        if let Some(workspace) = owner.map_or_else(|| self.workspace(), |_| Ok(None))? {
            return workspace.run(errand).map(|report| self.sourced(&workspace, report));
        }
        // With no roster, this node is the one to say that it knows of no such session.
        let node = owner.map(|owner| owner.node);
        Ok(Sourced {
            result: self.bus.call(AskOwner { node, errand })?,
            roster: None,
            node: owner.map(|owner| owner.label.clone()),
        })
    }

    /// The roster's projects with their live sessions, then those that are shared with this node.
    pub fn projects(&mut self) -> Result<Sourced<Projects>> {
        let local = self.workspace()?.map(|workspace| self.sourced(&workspace, workspace.snapshot()));
        let mut all = local.unwrap_or(Sourced { result: Projects::default(), roster: None, node: None });
        if self.bus.is_joined() {
            let Projects { projects, problems } = self.bus.call(ListShared {})?;
            for project in projects {
                match all
                    .result
                    .projects
                    .iter_mut()
                    .find(|own| project.shared && own.path == project.path && own.name == project.name)
                {
                    Some(own) => own.shared = true,
                    None => all.result.projects.push(project),
                }
            }
            all.result.problems.extend(problems);
        }
        Ok(all)
    }

    /// A name in the roster means that project, whoever else shares one like it.
    pub fn send(&mut self, task: Task) -> Result<Sourced<Dispatched>> {
        task.check()?;
        let owner = task.session_id.as_deref().map(|session| self.owner(session)).transpose()?.flatten();
        let is_here = |workspace: &Workspace| {
            let is_listed = task.project.as_deref().is_some_and(|name| workspace.roster().project(name).is_ok());
            is_listed || task.session_id.is_some() || !self.bus.is_joined()
        };
        let Some(workspace) = owner.map_or_else(|| self.workspace(), |_| Ok(None))?.filter(is_here) else {
            return self.bus.call(SendTask { task });
        };
        let (title, sent) = (task.heading(), workspace.send(task)?);
        if self.bus.is_joined() {
            let source = (workspace.roster().project(&sent.project)?.clone(), workspace.context().clone());
            // The task runs whatever happens here, and an error would invite sending it twice.
            self.bus.call(WatchTask { sent: Some((sent.clone(), source)), title }).ok();
        }
        Ok(self.sourced(&workspace, sent))
    }

    /// The names that could be meant as a session's project.
    pub(crate) fn project_names(&mut self, session: &str) -> Result<Vec<String>> {
        Ok(match self.owner(session)? {
            Some(owner) => vec![owner.project],
            None => self
                .workspace()?
                .iter()
                .flat_map(|workspace| &workspace.roster().projects)
                .map(|project| project.name.clone())
                .collect(),
        })
    }

    question!(
        /// An unknown session is a state, and no error.
        status() -> Status(TaskStatus) = Errand::Status
    );
    question!(
        /// An error while the session runs or is blocked.
        result() -> Result(TaskResult) = Errand::Result
    );
    question!(
        /// The latest `limit`, oldest first.
        messages(limit: usize) -> Messages(Vec<TaskMessage>) = |session| Errand::Messages { session, limit }
    );

    /// Returns when any is complete, blocked, failed or not found. At the timeout it returns them as they are.
    pub fn wait(&mut self, sessions: &[String], timeout: Duration) -> Result<Sourced<Waited>> {
        delegate::check_sessions(sessions)?;
        let deadline = Instant::now() + timeout.min(LONGEST_WAIT);
        let mut groups: BTreeMap<Option<Owner>, Vec<String>> = BTreeMap::new();
        for session in sessions {
            groups.entry(self.owner(session)?).or_default().push(session.clone());
        }
        let groups: Vec<_> = groups.into_iter().collect();
        if let [(owner, sessions)] = &groups[..] {
            return self.wait_on(owner.as_ref(), sessions, deadline);
        }
        let mut first = self.first_to_settle(&groups, deadline)?;
        let mut all = Sourced { result: Vec::new(), roster: None, node: None };
        for (nth, (owner, sessions)) in groups.iter().enumerate() {
            let settled = first.take_if(|(first, _)| *first == nth).map(|(_, waited)| Ok(waited));
            let Sourced { result, roster, .. } =
                settled.unwrap_or_else(|| self.wait_on(owner.as_ref(), sessions, Instant::now()))?;
            all.result.extend(result.sessions);
            all.roster = all.roster.or(roster);
        }
        all.result.sort_by_key(|status| sessions.iter().position(|session| *session == status.session_id));
        Ok(Sourced { result: Waited::of(all.result), roster: all.roster, node: None })
    }

    /// None if this client is interrupted.
    fn first_to_settle(
        &self,
        groups: &[(Option<Owner>, Vec<String>)],
        deadline: Instant,
    ) -> Result<Option<(usize, Sourced<Waited>)>> {
        let (sender, settled) = channel();
        let interrupt = |(nth, (owner, sessions)): (usize, (Option<Owner>, Vec<String>))| {
            let (interrupter, lookup, sender) = (Interrupter::default(), self.lookup.clone(), sender.clone());
            let mut bus = self.bus.twin().interrupted_by(interrupter.clone());
            std::thread::spawn(move || {
                sender.send((nth, Delegator::new(&mut bus, lookup).wait_on(owner.as_ref(), &sessions, deadline))).ok()
            });
            interrupter
        };
        let waiters: Vec<Interrupter> = groups.iter().cloned().enumerate().map(interrupt).collect();
        let looks = std::iter::repeat_with(|| settled.recv_timeout(CHECK_EVERY).ok());
        let first = looks.take_while(|_| !self.bus.was_interrupted()).flatten().next();
        waiters.iter().for_each(Interrupter::interrupt);
        first.map(|(nth, waited)| Ok((nth, waited?))).transpose()
    }

    fn wait_on(&mut self, owner: Option<&Owner>, sessions: &[String], deadline: Instant) -> Result<Sourced<Waited>> {
        loop {
            let errand =
                Errand::Wait { sessions: sessions.into(), timeout: deadline.saturating_duration_since(Instant::now()) };
            let Sourced { result: Report::Wait(waited), roster, node } = self.ask(owner, errand)? else {
                return Err(garbled(&"it answered another request"));
            };
            if !waited.timed_out || deadline <= Instant::now() || self.bus.was_interrupted() {
                return Ok(Sourced { result: waited, roster, node });
            }
        }
    }

    /// Offers a project of the roster to the nodes in `with`, or with none, to every member. They can then run code here.
    pub fn share(&mut self, project: &str, with: Vec<String>) -> Result<Sharing> {
        let workspace = Workspace::open(self.lookup.required()?)?;
        let project = workspace.roster().project(project)?.clone();
        project.require_directory()?;
        if project.name.contains('@') {
            return Err(crate::Error::new(
                ErrorKind::Invalid,
                "a shared project's name cannot have `@` in it",
                "rename it in the roster",
            ));
        }
        self.bus.call(ShareProject {
            name: project.name.clone(),
            source: Some((project, workspace.context().clone())),
            with,
        })
    }

    /// Its tasks go on, and only this node can reach them.
    pub fn unshare(&mut self, project: &str) -> Result<Sharing> {
        self.bus.call(ShareProject { name: project.into(), ..ShareProject::default() })
    }
}
