//! `bus service`: has systemd or launchd keep a node, a relay or a managed server running for this user.

mod launchd;
mod systemd;

use std::path::PathBuf;
use std::process::{Command, Output};

use clap::ValueEnum;
use serde::Serialize;

use crate::api::Uid;
use crate::edit::Plan;
use crate::{Error, ErrorKind, Result};

const KINDS: [&str; 3] = ["node", "relay", "server"];
/// What a service takes from the shell that installs it. None holds a secret.
const VARIABLES: [&str; 6] = ["PATH", "XDG_STATE_HOME", "XDG_CONFIG_HOME", "BUS_BIND", "BUS_MDNS", "BUS_LOG"];

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum Kind {
    #[default]
    Node,
    Relay,
    Server,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Manager {
    Systemd,
    Launchd,
}

pub struct Service {
    name: String,
    about: String,
    command: Vec<String>,
    environment: Vec<(&'static str, String)>,
    manager: Manager,
    file: PathBuf,
}

#[derive(Serialize)]
pub struct ServiceStatus {
    pub name: String,
    pub file: PathBuf,
    pub installed: bool,
    pub running: bool,
    pub notes: Vec<String>,
}

impl Default for Manager {
    fn default() -> Self {
        if cfg!(target_os = "macos") { Self::Launchd } else { Self::Systemd }
    }
}

fn run(words: &[&str]) -> Result<Output> {
    let missing = |cause| {
        Error::new(
            ErrorKind::Failed,
            format!("cannot run {}: {cause}", words[0]),
            "with another service manager, have it run `bus serve --foreground`",
        )
    };
    Command::new(words[0]).args(&words[1..]).output().map_err(missing)
}

fn require(words: &[&str]) -> Result<()> {
    let output = run(words)?;
    let message = format!("`{}` failed: {}", words.join(" "), String::from_utf8_lossy(&output.stderr).trim());
    output
        .status
        .success()
        .then_some(())
        .ok_or_else(|| Error::new(ErrorKind::Failed, message, "run this as your own user, in a login session"))
}

impl Service {
    /// `subject` is the clone, the roster or the port, which tells one service of a kind from another.
    pub fn new(manager: Manager, kind: Kind, subject: &str, arguments: Vec<String>) -> Result<Self> {
        let kind = KINDS[kind as usize];
        let name = format!("bus-{kind}-{}", &Uid::derived(&[subject.as_bytes()]).to_string()[..8]);
        let home = crate::node::machine::home_dir()?;
        let file = if manager == Manager::Systemd { systemd::file(&home, &name) } else { launchd::file(&home, &name) };
        let environment = VARIABLES.into_iter().filter_map(|name| Some((name, std::env::var(name).ok()?))).collect();
        let command = [crate::install::this_program()?].into_iter().chain(arguments).collect();
        Ok(Self { name, about: format!("bus {kind} of {subject}"), command, environment, manager, file })
    }

    /// One that is installed, whatever it is for.
    pub fn named(manager: Manager, name: &str) -> Result<Self> {
        let any = Self::new(manager, Kind::Node, "", Vec::new())?;
        let missing =
            || Error::not_found(format!("no service of bus is called {name:?}"), "`bus service status` lists them");
        let (name, file) = any.installed().into_iter().find(|(installed, _)| installed == name).ok_or_else(missing)?;
        Ok(Self { name, file, ..any })
    }

    fn installed(&self) -> Vec<(String, PathBuf)> {
        let files =
            std::fs::read_dir(self.file.with_file_name("")).into_iter().flatten().flatten().map(|entry| entry.path());
        let is_ours = |name: &&str| KINDS.iter().any(|kind| name.starts_with(&format!("bus-{kind}-")));
        let named = |file: PathBuf| Some((file.file_stem()?.to_str().filter(is_ours)?.to_owned(), file));
        files.filter(|file| file.extension() == self.file.extension()).filter_map(named).collect()
    }

    fn write(&self, contents: String) -> Result<()> {
        let mut plan = Plan::default();
        plan.edit(&self.file, |_| Ok(contents))?;
        plan.carry_out()
    }

    /// Also starts it, or starts it afresh.
    pub fn install(&self) -> Result<ServiceStatus> {
        let (before, is_systemd) =
            (std::fs::read_to_string(&self.file).unwrap_or_default(), self.manager == Manager::Systemd);
        self.write(if is_systemd { systemd::unit(self) } else { launchd::agent(self) })?;
        let started = if is_systemd { systemd::start(self) } else { launchd::start(self) };
        started.inspect_err(|_| drop(self.write(before)))?;
        let note = if is_systemd {
            "it runs while you are logged in; `loginctl enable-linger` keeps it running from boot"
        } else {
            "it runs while you are logged in"
        };
        Ok(ServiceStatus { notes: vec![note.into()], ..self.status()? })
    }

    pub fn uninstall(&self) -> Result<ServiceStatus> {
        if self.file.exists() {
            if self.manager == Manager::Systemd { systemd::stop(self) } else { launchd::stop(self) }?;
            self.write(String::new())?;
        }
        self.status()
    }

    pub fn status(&self) -> Result<ServiceStatus> {
        let installed = self.file.exists();
        let running = installed
            && if self.manager == Manager::Systemd { systemd::is_running(self) } else { launchd::is_running(self) }?;
        let other = |(name, file): (String, PathBuf)| {
            format!("there is also {}; `bus service uninstall --name {name}` removes it", file.display())
        };
        let notes = self.installed().into_iter().filter(|(name, _)| *name != self.name).map(other).collect();
        Ok(ServiceStatus { name: self.name.clone(), file: self.file.clone(), installed, running, notes })
    }
}
