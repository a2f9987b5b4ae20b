//! `bus install-hooks` and `uninstall-hooks`: our entries in other programs' settings.

mod clis;
mod git;
mod json;
mod toml;

use std::env;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use serde::Serialize;

use crate::edit::{Action, Plan};
use crate::error::Context;
use crate::guide::Language;
use crate::hook::Cli;
use crate::project::Project;
use crate::{Error, Result};
pub use clis::{claude_state, global_dir};

/// Our MCP server's name, from which the CLIs make its tools' names.
const SERVER: &str = "bus";

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Scope {
    Global,
    Project,
}

pub struct Options {
    /// None for all that are present.
    pub cli: Option<Cli>,
    pub scope: Option<Scope>,
    pub language: Language,
    pub removes: bool,
    pub dry_run: bool,
}

#[derive(Serialize)]
pub struct FileChange {
    pub path: String,
    pub action: Action,
}

#[derive(Serialize)]
pub struct Installed {
    pub files: Vec<FileChange>,
    /// What the user has yet to do.
    pub notes: Vec<String>,
    pub dry_run: bool,
}

struct Installer<'a> {
    project: &'a Project,
    home: PathBuf,
    /// How the settings name `bus`.
    program: String,
    scope: Scope,
    language: Language,
    removes: bool,
    plan: Plan,
    notes: Vec<String>,
}

impl Installer<'_> {
    fn note(&mut self, cli: Cli, note: &str) {
        self.notes.extend((!self.removes).then(|| format!("{}: {note}", cli.name())));
    }
}

pub fn on_path(name: &str) -> impl Iterator<Item = PathBuf> {
    let dirs: Vec<PathBuf> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    dirs.into_iter().map(move |dir| dir.join(name)).filter(|program| program.is_absolute() && program.is_file())
}

/// By its name on `PATH` if it has one, since a package manager keeps that link over upgrades.
pub fn this_program() -> Result<String> {
    let real = env::current_exe().and_then(std::fs::canonicalize).context("find this program")?;
    let linked = on_path("bus").find(|program| program.canonicalize().is_ok_and(|program| program == real));
    Ok(linked.unwrap_or(real).to_string_lossy().into())
}

fn is_our_server(program: &str) -> bool {
    let name = Path::new(program).file_name();
    name.is_some_and(|name| name == "bus" || env::current_exe().is_ok_and(|this| this.file_name() == Some(name)))
}

/// Only a command that does nothing else is ours to replace.
pub fn is_our_hook(command: &str) -> bool {
    let words = shlex::split(command).unwrap_or_default();
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    let words = match &words[..] {
        ["!", "command", "-v", _, ">/dev/null", "||", "exec", rest @ ..] | ["exec", rest @ ..] | rest => rest,
    };
    matches!(words[..], [program, "hook", _] | [program, "hook", _, "--wake"] if is_our_server(program))
}

/// The CLIs that this user has, and git where the clone is on a bus.
pub fn present(project: &Project, home: &Path) -> Vec<Cli> {
    let is_present = |cli: &Cli| match cli {
        Cli::Git => project.git().is_some() && project.store().is_joined(),
        _ => global_dir(*cli, home).is_dir() || on_path(cli.name()).next().is_some(),
    };
    Cli::value_variants().iter().copied().filter(is_present).collect()
}

pub fn run(project: &Project, Options { cli, scope, language, removes, dry_run }: Options) -> Result<Installed> {
    let home = crate::node::machine::home_dir()?;
    match (cli, scope) {
        (Some(Cli::Kimi), Some(Scope::Project)) => {
            return Err(Error::invalid(
                "Kimi Code reads no hooks from a project",
                "leave out --scope; hooks do nothing outside a bus",
            ));
        }
        (Some(Cli::Git), Some(Scope::Global)) => {
            return Err(Error::invalid(
                "git's hook belongs to one clone",
                "leave out --scope, and run the command in each clone",
            ));
        }
        _ => {}
    }
    let scope = scope.unwrap_or(Scope::Global);
    // A project's settings are committed, and another machine has its `bus` elsewhere.
    let program = if scope == Scope::Global { this_program()? } else { "bus".into() };
    let mut installer =
        Installer { project, home, program, scope, language, removes, plan: Plan::default(), notes: Vec::new() };
    let all = || {
        if removes {
            Cli::value_variants().iter().copied().filter(|cli| *cli != Cli::Git || project.git().is_some()).collect()
        } else {
            present(project, &installer.home)
        }
    };
    let clis: Vec<Cli> = cli.map_or_else(all, |cli| vec![cli]);
    if clis.is_empty() {
        return Err(Error::not_found(
            "no agent CLI was found on PATH or in your home directory",
            "name one, as in `bus install-hooks claude`",
        ));
    }
    for cli in clis {
        match (cli, scope) {
            (Cli::Kimi, Scope::Project) => {
                installer.note(cli, "left out, as it reads no hooks from a project; run `bus install-hooks kimi`")
            }
            _ => installer.cli(cli)?,
        }
    }
    let Installer { plan, mut notes, .. } = installer;
    if !removes && on_path("bus").next().is_none() {
        notes.push(
            "agents, and a project's settings, run `bus` by name, and it is not on your PATH; put it there".into(),
        );
    }
    let actions = plan.actions().into_iter().filter(|(_, action)| !removes || *action != Action::Keep);
    let files = actions.map(|(path, action)| FileChange { path: path.display().to_string(), action }).collect();
    if !dry_run {
        plan.carry_out()?;
    }
    Ok(Installed { files, notes, dry_run })
}
