//! The commands that delegate: their arguments, and the calls that they make.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::printer::Printer;
use crate::api::{Errand, Steer, Task};
use crate::delegate::{
    self, Lookup, ProjectEntry, ProjectPatch, Registry, RegistryAction, RegistryRequest, ServerEntry, managed,
};
use crate::text::fold;
use crate::{Client, Delegator, Result};

/// The exit code of a wait that timed out.
const TIMED_OUT: u8 = 4;

pub const ROSTER_EXAMPLE: &str = r#"A roster is a spacebus.json:

  {
    "server": { "managed": {} },
    "projects": [{ "name": "api", "path": "~/code/api", "description": "The backend" }]
  }

For a server that you run yourself, give "server": { "baseUrl": "http://127.0.0.1:4096" }."#;

#[derive(Args, Clone)]
pub struct Which {
    /// A registered roster [default: SPACE_BUS_CONFIG, else spacebus.json here, else the registry's default]
    #[arg(long, global = true, value_name = "NAME")]
    roster: Option<String>,
    /// A roster's file
    #[arg(long, global = true, value_name = "PATH", conflicts_with = "roster")]
    config: Option<PathBuf>,
}

impl Which {
    pub fn lookup(self, bus: &Client) -> Lookup {
        Lookup {
            dir: bus.project().cwd().into(),
            config: self.config,
            name: self.roster,
            starter: Some(crate::process::this_program()),
        }
    }
}

#[derive(Subcommand)]
pub enum RosterAction {
    /// Let other nodes run tasks, and so code, in a project of this machine
    Share {
        project: String,
        /// Only these, by a node's name or id or one of its agents [default: every member]
        #[arg(long, value_name = "NODE", num_args = 1..)]
        with: Vec<String>,
    },
    /// Stop sharing a project
    Unshare { project: String },
}

#[derive(Subcommand)]
pub enum ServerAction {
    /// Start it, unless it is running
    #[command(alias = "serve")]
    Start {
        /// Stay attached, as under a service manager
        #[arg(long)]
        foreground: bool,
    },
    /// Say whether it runs, and where
    Status,
    /// End it and its children
    Stop,
}

#[derive(Args)]
pub struct TaskArguments {
    /// NAME or NAME@NODE, which --session makes optional, then the prompt; a prompt of `-` is read from stdin
    #[arg(value_name = "PROJECT PROMPT", required_unless_present = "session")]
    words: Vec<String>,
    /// Answer this session's question, or else send it a follow-up
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// The new session's title [default: the prompt's first line]
    #[arg(long)]
    title: Option<String>,
    /// An id that starts with `msg`; a prompt with one that was sent before is not sent again
    #[arg(long, value_name = "ID")]
    message_id: Option<String>,
    /// The answer to one part of the question; give it once for each part
    #[arg(long, requires = "session", group = "steering", value_name = "TEXT")]
    answer: Vec<String>,
    /// Grant the permission that it asks for, once
    #[arg(long, requires = "session", group = "steering")]
    allow: bool,
    /// Refuse its question or request
    #[arg(long, requires = "session", group = "steering")]
    reject: bool,
    /// End its turn
    #[arg(long, requires = "session", group = "steering")]
    abort: bool,
    /// Only if this is the question or request that is pending
    #[arg(long, requires = "session", value_name = "ID")]
    request: Option<String>,
}

#[derive(Args)]
pub struct RegistryArguments {
    #[arg(default_value = "list", ignore_case = true)]
    action: RegistryAction,
    /// The roster's name
    name: Option<String>,
    /// For create and register, the roster's file; for the others, the project's name
    #[arg(value_name = "FILE|PROJECT")]
    subject: Option<String>,
    /// The project's directory
    #[arg(long, value_name = "DIR")]
    path: Option<String>,
    /// What the project is
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    /// The project's new name
    #[arg(long, value_name = "NAME")]
    rename: Option<String>,
    /// For create: attach to this server [default: a managed one]
    #[arg(long, value_name = "URL")]
    base_url: Option<String>,
}

pub fn errand(bus: &mut Client, lookup: Lookup, errand: Errand, out: &mut Printer) -> Result<bool> {
    let mut tasks = Delegator::new(bus, lookup);
    match errand {
        Errand::Projects => out.show(&tasks.projects()?),
        Errand::Send(task) => out.show(&tasks.send(task)?),
        Errand::Status(session) => out.show(&tasks.status(&session)?),
        Errand::Result(session) => out.show(&tasks.result(&session)?),
        Errand::Messages { .. } => unreachable!("only the library reads messages"),
        Errand::Wait { sessions, timeout } => {
            let waited = tasks.wait(&sessions, timeout)?;
            out.exit_code = if waited.result.timed_out { TIMED_OUT } else { 0 };
            out.show(&waited)
        }
    }
}

pub fn ask(bus: &mut Client, which: Which, question: Errand, out: &mut Printer) -> Result<bool> {
    errand(bus, which.lookup(bus), question, out)
}

pub fn roster(bus: &mut Client, which: Which, action: Option<RosterAction>, out: &mut Printer) -> Result<bool> {
    let lookup = which.lookup(bus);
    match action {
        None => errand(bus, lookup, Errand::Projects, out),
        Some(RosterAction::Share { project, with }) => out.show(&Delegator::new(bus, lookup).share(&project, with)?),
        Some(RosterAction::Unshare { project }) => out.show(&Delegator::new(bus, lookup).unshare(&project)?),
    }
}

pub fn task(bus: &mut Client, which: Which, arguments: TaskArguments, out: &mut Printer) -> Result<bool> {
    let TaskArguments { mut words, session, title, message_id, answer, allow, reject, abort, request } = arguments;
    let (lookup, chosen) = (which.lookup(bus), [(allow, Steer::Allow), (reject, Steer::Reject), (abort, Steer::Abort)]);
    let action = chosen.into_iter().find_map(|(is_chosen, action)| is_chosen.then_some(action));
    // With a session, the first word is its project only if it is the name of one.
    let names_project = match (&session, &words[..]) {
        (None, _) => true,
        (Some(_), []) => false,
        (Some(_), [_]) => action.is_some() || !answer.is_empty(),
        (Some(session), [first, ..]) => {
            let known = Delegator::new(bus, lookup.clone()).project_names(session)?;
            known.iter().any(|name| {
                [first.as_str(), first.rsplit_once('@').map_or(first.as_str(), |(name, _)| name)]
                    .iter()
                    .any(|typed| fold(typed) == fold(name))
            })
        }
    };
    let project = names_project.then(|| words.remove(0));
    let answers = answer.into_iter().map(|answer| vec![answer]).collect();
    let task = Task {
        project,
        session_id: session,
        prompt: out.body(&words)?,
        title,
        message_id,
        answers,
        action,
        request_id: request,
    };
    errand(bus, lookup, Errand::Send(task), out)
}

pub fn registry(bus: &Client, arguments: RegistryArguments, out: &mut Printer) -> Result<bool> {
    let RegistryArguments { action, name, subject, path, description, rename, base_url } = arguments;
    if action == RegistryAction::Use {
        return Err(crate::Error::invalid(
            "`use` lasts for one MCP session",
            "give --roster NAME, or run `bus registry set-default NAME`",
        ));
    }
    // A path that is typed in a shell is meant from there.
    let from_here = |path: &String| {
        if path.starts_with('~') {
            path.into()
        } else {
            bus.project().cwd().join(path).components().collect::<PathBuf>()
        }
    };
    let (file, directory) = (subject.as_ref().map(from_here), path.as_ref().map(from_here));
    let entry = |(name, path)| ProjectEntry { name, path, description: description.clone().unwrap_or_default() };
    let request = RegistryRequest {
        action,
        name,
        path: file,
        server: base_url.map(|url| ServerEntry { base_url: Some(url), managed: None }),
        project: subject.clone().zip(directory.clone()).map(entry),
        project_name: subject,
        patch: Some(ProjectPatch { name: rename, path: directory.map(|path| path.display().to_string()), description }),
    };
    out.show(&Registry::from_env()?.apply(request)?)
}

pub fn server(bus: &Client, which: Which, action: ServerAction, out: &mut Printer) -> Result<bool> {
    let context = which.lookup(bus).required()?;
    match action {
        ServerAction::Start { foreground: false } => out.show(&managed::start(&context)?),
        ServerAction::Start { foreground: true } => {
            delegate::supervise(&context, |status| drop(out.show(&status))).map(|()| true)
        }
        ServerAction::Status => out.show(&managed::status(&context)?),
        ServerAction::Stop => {
            out.show(&super::render::Stopped { what: "managed server", stopped: managed::stop(&context)? })
        }
    }
}
