//! The user's named rosters, in space-bus's `rosters.json`, and edits to those rosters.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use jsonc_parser::cst::{CstArray, CstRootNode};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::roster::{self, ProjectEntry, ProjectPatch, Roster, ServerEntry};
use crate::edit::{Plan, json_input};
use crate::error::Context;
use crate::text::{fold, trim};
use crate::{Error, Result};

const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum RegistryAction {
    #[default]
    List,
    Use,
    Create,
    Register,
    Unregister,
    SetDefault,
    AddProject,
    RemoveProject,
    UpdateProject,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct RegistryRequest {
    pub action: RegistryAction,
    /// The roster's name.
    pub name: Option<String>,
    /// Of the `spacebus.json` to create or register.
    pub path: Option<PathBuf>,
    /// For a new roster. Default: a managed one.
    pub server: Option<ServerEntry>,
    pub project: Option<ProjectEntry>,
    pub project_name: Option<String>,
    pub patch: Option<ProjectPatch>,
}

#[derive(Clone, Debug, Serialize)]
pub struct RosterEntry {
    pub name: String,
    pub path: PathBuf,
    pub default: bool,
    /// Chosen with `use`.
    pub active: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Rosters {
    pub rosters: Vec<RosterEntry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    name: String,
    path: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    rosters: Vec<Entry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    default: Option<String>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Stored {
    fn find(&self, name: &str) -> Result<&Entry> {
        let missing = || Error::not_found(format!("no roster is registered as {name:?}"), "`bus registry` lists them");
        self.rosters.iter().find(|entry| fold(&entry.name) == fold(trim(name))).ok_or_else(missing)
    }
}

#[derive(Clone, Debug)]
pub struct Registry {
    /// `space-bus/rosters.json` in the user's configuration directory.
    pub file: PathBuf,
    pub home: PathBuf,
    /// The name that `use` chose. It is not stored.
    pub active: Option<String>,
}

fn needs<T>(value: Option<T>, name: &str) -> Result<T> {
    value.ok_or_else(|| {
        Error::new(
            crate::ErrorKind::Usage,
            format!("this action needs `{name}`"),
            "`bus help registry` shows each one's arguments",
        )
    })
}

impl Registry {
    fn read(&self) -> Result<Stored> {
        if !self.file.exists() {
            return Ok(Stored { version: VERSION, rosters: Vec::new(), default: None, rest: Map::new() });
        }
        let stored: Stored = roster::parse(&self.file, &roster::read_text(&self.file)?)?;
        let newer =
            || Error::invalid(format!("{} is of version {}", self.file.display(), stored.version), "upgrade `bus`");
        if stored.version == VERSION { Ok(stored) } else { Err(newer()) }
    }

    /// The roster called `name`, or with none, the default if there is one.
    pub fn path_of(&self, name: Option<&str>) -> Result<Option<PathBuf>> {
        let stored = self.read()?;
        name.or(stored.default.as_deref()).map(|name| Ok(stored.find(name)?.path.clone())).transpose()
    }

    /// Returns the rosters as they then are.
    pub fn apply(&mut self, request: RegistryRequest) -> Result<Rosters> {
        match request.action {
            RegistryAction::List => {}
            RegistryAction::Use => self.active = Some(self.read()?.find(&needs(request.name, "roster")?)?.name.clone()),
            _ => self.change(request)?,
        }
        let stored = self.read()?;
        self.active.take_if(|active| stored.find(active).is_err());
        let is = |chosen: &Option<String>, name: &str| chosen.as_deref().map(fold) == Some(fold(name));
        let entry = |Entry { name, path }| RosterEntry {
            default: is(&stored.default, &name),
            active: is(&self.active, &name),
            name,
            path,
        };
        Ok(Rosters { rosters: stored.rosters.into_iter().map(entry).collect() })
    }

    fn change(
        &self,
        RegistryRequest { action, name, path, server, project, project_name, patch }: RegistryRequest,
    ) -> Result<()> {
        let (name, dir) = (needs(name, "name")?, self.file.parent().unwrap_or(&self.file));
        let lock = fs::create_dir_all(dir).and_then(|()| File::open(dir)).and_then(|dir| dir.lock().map(|()| dir));
        let _one_at_a_time = lock.context(format_args!("lock {}", dir.display()))?;
        let (mut stored, mut plan) = (self.read()?, Plan::default());
        match action {
            RegistryAction::Create | RegistryAction::Register => {
                let (name, path) = (new_name(&stored, &name)?, self.absolute(&needs(path, "path")?)?);
                if action == RegistryAction::Register {
                    Roster::read(&path, &self.home)?;
                } else if path.exists() {
                    return Err(Error::conflict(format!("{} exists", path.display()), "register it instead"));
                } else {
                    let server = server.map_or_else(|| json!({ "managed": {} }), |server| json!(server));
                    let text = format!("{:#}\n", json!({ "server": server, "projects": [] }));
                    Roster::from_text(&text, &path, &self.home)?;
                    plan.edit(&path, |_| Ok(text))?;
                }
                stored.rosters.push(Entry { name, path });
            }
            RegistryAction::Unregister => {
                let name = stored.find(&name)?.name.clone();
                stored.rosters.retain(|entry| entry.name != name);
                stored.default.take_if(|default| fold(default) == fold(&name));
            }
            RegistryAction::SetDefault => stored.default = Some(stored.find(&name)?.name.clone()),
            RegistryAction::AddProject => {
                let project = json_input(&json!(needs(project, "project")?));
                return self
                    .edit_projects(&stored.find(&name)?.path, None, |projects, _| drop(projects.append(project)));
            }
            RegistryAction::RemoveProject => {
                let (path, project) = (&stored.find(&name)?.path, needs(project_name, "projectName")?);
                return self.edit_projects(path, Some(&project), |projects, nth| {
                    projects.elements().swap_remove(nth).remove()
                });
            }
            _ => {
                let (path, project, patch) =
                    (&stored.find(&name)?.path, needs(project_name, "projectName")?, needs(patch, "patch")?);
                let fields = [("name", patch.name), ("path", patch.path), ("description", patch.description)];
                return self.edit_projects(path, Some(&project), |projects, nth| {
                    let Some(project) = projects.elements()[nth].as_object() else { return };
                    for (key, value) in fields.into_iter().filter_map(|(key, value)| Some((key, value?))) {
                        project.get(key).unwrap_or_else(|| project.append(key, "".into())).set_value(value.into());
                    }
                });
            }
        }
        plan.edit(&self.file, |_| Ok(format!("{:#}\n", json!(stored))))?;
        plan.carry_out()
    }

    /// A URL or a relative path is refused, since the server's own directory is anyone's guess.
    pub(super) fn absolute(&self, path: &Path) -> Result<PathBuf> {
        let text = path.to_string_lossy();
        if !trim(&text).starts_with(['/', '~']) {
            return Err(Error::invalid(
                format!("the roster's path {text:?} is not absolute"),
                "give a path that starts with / or ~",
            ));
        }
        Ok(roster::expand(path, &self.home, Path::new("/")))
    }

    /// `change` gets the place of the project called `name`. The rest of the file's text stays as it is.
    fn edit_projects(&self, path: &Path, name: Option<&str>, change: impl FnOnce(&CstArray, usize)) -> Result<()> {
        let (roster, mut plan) = (Roster::read(path, &self.home)?, Plan::default());
        let project = name.map(|name| roster.project(name)).transpose()?;
        let nth = roster.projects.iter().position(|other| Some(other) == project).unwrap_or_default();
        let mut outcome = Ok(());
        plan.edit(path, |text| {
            let root = CstRootNode::parse(text, &Default::default()).map_err(|cause| cause.to_string())?;
            change(&root.object_value_or_set().array_value_or_set("projects"), nth);
            outcome = Roster::from_text(&root.to_string(), path, &self.home).map(drop);
            Ok(root.to_string())
        })?;
        outcome.map_err(|error| Error { hint: "give other values; nothing was changed".into(), ..error })?;
        plan.carry_out()
    }
}

fn new_name(stored: &Stored, name: &str) -> Result<String> {
    let name = fold(trim(name));
    if !(1..=64).contains(&name.len()) || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
        return Err(Error::invalid(
            format!("{name:?} cannot be a roster's name"),
            "use 1 to 64 letters, digits or hyphens",
        ));
    }
    match stored.find(&name) {
        Ok(entry) => Err(Error::conflict(
            format!("{name} is registered already, as {}", entry.path.display()),
            "choose another name",
        )),
        Err(_) => Ok(name),
    }
}
