//! Finds the roster that a call means. This is the one place where delegation reads the environment.

use std::env;
use std::path::{Path, PathBuf};

use super::{Context, Credentials, Registry};
use crate::node::machine;
use crate::project::Project;
use crate::{Error, Result};

const ROSTER_FILE: &str = "spacebus.json";

#[derive(Clone, Debug, Default)]
pub struct Lookup {
    /// The workspace directory.
    pub dir: PathBuf,
    /// A roster's path, and a registered one's name. Each outranks all that comes after it.
    pub config: Option<PathBuf>,
    pub name: Option<String>,
    /// The `bus` executable that starts a managed server. With none, calls only attach.
    pub starter: Option<PathBuf>,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !crate::text::trim(value).is_empty())
}

impl Registry {
    /// The user's own.
    pub fn from_env() -> Result<Self> {
        let home = machine::home_dir()?;
        let config = variable("XDG_CONFIG_HOME").map_or_else(|| home.join(".config"), PathBuf::from);
        Ok(Self { file: config.join("space-bus/rosters.json"), home, active: None })
    }
}

impl Lookup {
    /// Our plugin marks the shell of a task from another machine. A shell can get round this; a well-meaning model will not.
    pub(crate) fn refuse_guest() -> Result<()> {
        let refusal = Error::denied(
            "this session is a task from another machine, and may not delegate or decide on tasks",
            "tell whoever gave you the task",
        );
        variable("BUS_GUEST").map_or(Ok(()), |_| Err(refusal))
    }

    /// After `config` and `name`: `SPACE_BUS_CONFIG`, `spacebus.json` in the directory or above it in its project, and
    /// the registry's default.
    pub fn context(&self) -> Result<Option<Context>> {
        Self::refuse_guest()?;
        let (registry, project) = (Registry::from_env()?, Project::discover(&self.dir)?);
        let roster = match (&self.config, &self.name, variable("SPACE_BUS_CONFIG")) {
            (Some(path), ..) => Some(super::roster::expand(path, &registry.home, project.cwd())),
            (_, Some(name), _) => registry.path_of(Some(name))?,
            (.., Some(path)) => {
                let named = |error: Error| Error { message: format!("SPACE_BUS_CONFIG is refused: {error}"), ..error };
                Some(registry.absolute(Path::new(&path)).map_err(named)?)
            }
            _ => {
                let dirs = project.cwd().ancestors().take_while(|dir| dir.starts_with(project.root()));
                let near = dirs.map(|dir| dir.join(ROSTER_FILE)).find(|path| path.exists());
                near.map_or_else(|| registry.path_of(None), |path| Ok(Some(path)))?
            }
        };
        let username = variable("OPENCODE_SERVER_USERNAME").unwrap_or_else(|| "opencode".into());
        let credentials = variable("OPENCODE_SERVER_PASSWORD").map(|password| Credentials { username, password });
        let state_dir = machine::state_dir()?;
        Ok(roster.map(|roster| Context {
            roster,
            home: registry.home,
            state_dir,
            credentials,
            starter: self.starter.clone(),
        }))
    }

    pub fn required(&self) -> Result<Context> {
        self.context()?.ok_or_else(no_roster)
    }
}

fn no_roster() -> Error {
    let hint =
        "write a spacebus.json here (`bus help roster` shows one), set SPACE_BUS_CONFIG, or name a registered roster";
    Error::not_found("there is no roster of projects", hint)
}
