//! `spacebus.json`: the projects that tasks can go to, and the server that runs them.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::endpoint::loopback;
use crate::api::{ProjectView, TaskStatus};
use crate::text::{self, fold, trim};
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProjectEntry {
    pub name: String,
    pub path: PathBuf,
    #[serde(default)]
    pub description: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProjectPatch {
    pub name: Option<String>,
    pub path: Option<String>,
    pub description: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Managed {
    /// Default: `harness serve` if it is installed, else `opencode serve`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<Vec<String>>,
    /// Default: the roster's directory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cwd: Option<PathBuf>,
    /// 0 for any.
    pub port: u16,
}

/// Exactly one is given.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServerEntry {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base_url: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub managed: Option<Managed>,
}

/// Once read, its paths are absolute and have no symbolic links.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Roster {
    pub server: ServerEntry,
    pub projects: Vec<ProjectEntry>,
}

/// `~` is `home`, and a relative path starts at `dir`.
pub(super) fn expand(path: &Path, home: &Path, dir: &Path) -> PathBuf {
    let path = path.to_str().map_or(path, |text| Path::new(trim(text)));
    let path = path.strip_prefix("~").map_or_else(|_| dir.join(path), |rest| home.join(rest));
    path.canonicalize().unwrap_or(path)
}

fn malformed(path: &Path, cause: &dyn std::fmt::Display) -> Error {
    Error::invalid(
        format!("cannot use {}: {cause}", path.display()),
        "mend that file; `bus help roster` shows a roster",
    )
}

pub(super) fn parse<T: DeserializeOwned>(path: &Path, json: &str) -> Result<T> {
    serde_json::from_str(json.trim_start_matches('\u{feff}'))
        .map_err(|cause| malformed(path, &text::shorten(&cause.to_string(), 300)))
}

pub(super) fn read_text(path: &Path) -> Result<String> {
    fs::read_to_string(path).map_err(|cause| malformed(path, &cause))
}

impl ProjectEntry {
    pub(crate) fn view(&self, sessions: Vec<TaskStatus>) -> ProjectView {
        let (name, description) = (self.name.clone(), self.description.clone());
        ProjectView { name, description, path: None, node: None, exists: self.path.is_dir(), shared: false, sessions }
    }

    /// The server would make a session there all the same.
    pub(crate) fn require_directory(&self) -> Result<()> {
        let missing = || {
            Error::not_found(
                format!("the directory of {} is missing: {}", self.name, self.path.display()),
                "create it, or mend its path in the roster",
            )
        };
        self.path.is_dir().then_some(()).ok_or_else(missing)
    }

    pub(crate) fn is_called(&self, name: &str) -> bool {
        fold(trim(&self.name)) == fold(trim(name))
    }
}

impl Roster {
    pub fn read(path: &Path, home: &Path) -> Result<Self> {
        Self::from_text(&read_text(path)?, path, home)
    }

    pub(super) fn from_text(json: &str, path: &Path, home: &Path) -> Result<Self> {
        let (mut roster, mut names): (Self, _) = (parse(path, json)?, BTreeSet::new());
        let (dir, wrong) = (path.parent().unwrap_or(path), |cause: &str| malformed(path, &cause));
        for project in &mut roster.projects {
            project.name = text::label("name of a project", &project.name).map_err(|error| wrong(&error.message))?;
            if !names.insert(fold(&project.name)) {
                return Err(wrong(&format!("two projects are called {:?}", project.name)));
            }
            if project.path.to_str().is_some_and(|path| trim(path).is_empty()) {
                return Err(wrong(&format!("the path of {:?} is empty", project.name)));
            }
            project.path = expand(&project.path, home, dir);
        }
        match &mut roster.server {
            ServerEntry { base_url: Some(_), managed: Some(_) } => {
                return Err(wrong("`server` has both `baseUrl` and `managed`"));
            }
            ServerEntry { base_url: Some(url), .. } => {
                loopback(url).map_err(|error| Error { hint: error.hint, ..wrong(&error.message) })?;
            }
            ServerEntry { managed: Some(managed), .. } if managed.command.as_ref().is_some_and(Vec::is_empty) => {
                return Err(wrong("`server.managed.command` is empty"));
            }
            ServerEntry { managed: Some(managed), .. } => {
                managed.cwd = Some(expand(managed.cwd.as_deref().unwrap_or(Path::new(".")), home, dir))
            }
            _ => return Err(wrong("`server` has neither `baseUrl` nor `managed`")),
        }
        Ok(roster)
    }

    pub fn project(&self, name: &str) -> Result<&ProjectEntry> {
        self.projects.iter().find(|project| project.is_called(name)).ok_or_else(|| {
            Error::not_found(
                format!("the roster has no project {:?}", text::shorten(name, 64)),
                "`bus roster` lists the projects",
            )
        })
    }
}
