//! The checkout that a command runs in: its root, its store, its paths and its git.

pub mod carry;
pub mod git;
pub mod mesh_file;
mod paths;

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::error::Context;
use crate::store::StoreDir;
use crate::{Error, Result};

/// A work tree, and the store that it shares with its clone's other work trees.
#[derive(Clone, Debug)]
pub struct Project {
    root: PathBuf,
    /// Where relative paths start.
    cwd: PathBuf,
    /// The git common directory, then this work tree's own; none outside git.
    git_dir: Option<(PathBuf, PathBuf)>,
    store: StoreDir,
}

impl Project {
    /// Finds the project around `dir` without running git. Outside git, and with no bus above it, `dir` is the root.
    pub fn discover(dir: &Path) -> Result<Self> {
        let missing =
            |cause| Error::invalid(format!("cannot use the directory {}: {cause}", dir.display()), "check the path");
        let cwd = fs::canonicalize(dir).map_err(missing)?;
        let mut submodule = None;
        for root in cwd.ancestors() {
            let git_dir = git_dirs(root).context(format_args!("read {}", root.join(".git").display()))?;
            let project = Self::at(root, &cwd, git_dir);
            let Some((git_dir, _)) = &project.git_dir else {
                if project.store.is_joined() {
                    return Ok(project);
                }
                continue;
            };
            // A submodule with no bus of its own is part of the project around it.
            let is_submodule =
                git_dir.iter().skip_while(|name| *name != ".git").nth(1).is_some_and(|name| name == "modules");
            if is_submodule && !project.store.is_joined() {
                submodule.get_or_insert(project);
            } else {
                return Ok(submodule.filter(|_| !project.store.is_joined()).unwrap_or(project));
            }
        }
        Ok(submodule.unwrap_or_else(|| Self::at(&cwd, &cwd, None)))
    }

    fn at(root: &Path, cwd: &Path, git_dir: Option<(PathBuf, PathBuf)>) -> Self {
        let store =
            StoreDir::new(git_dir.as_ref().map_or_else(|| root.join(".bus/local"), |(common, _)| common.join("bus")));
        Self { root: root.into(), cwd: cwd.into(), git_dir, store }
    }

    /// A stand-in for the project of another store, good only for calling its node.
    pub fn of_store(store: StoreDir) -> Self {
        Self { root: store.path().into(), cwd: store.path().into(), git_dir: None, store }
    }

    /// The top of the work tree, with no symbolic links in it.
    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn cwd(&self) -> &Path {
        &self.cwd
    }

    pub fn store(&self) -> &StoreDir {
        &self.store
    }

    pub fn git(&self) -> Option<git::Git<'_>> {
        self.git_dir.as_ref().map(|(common, own)| git::Git::new(&self.root, common, own))
    }

    /// Tells this work tree from the clone's others, wherever either is moved.
    pub fn work_tree(&self) -> String {
        let linked = self.git_dir.as_ref().filter(|(common, own)| common != own).and_then(|(_, own)| own.file_name());
        linked.unwrap_or_default().to_string_lossy().into()
    }

    /// What is checked out, as `HEAD` names it: a branch, or a commit. It runs no git.
    pub fn checkout(&self) -> String {
        self.git_dir.as_ref().and_then(|(_, own)| fs::read_to_string(own.join("HEAD")).ok()).unwrap_or_default()
    }

    /// Whether both are work trees of one clone.
    pub fn shares_store(&self, other: &Self) -> bool {
        self.store.path() == other.store.path()
    }

    /// `hostname-directory`, the default name of a node and of its first agent.
    pub fn default_name(&self) -> String {
        let system = rustix::system::uname();
        let host = system.nodename().to_string_lossy();
        let name = format!(
            "{}-{}",
            host.split('.').next().unwrap_or_default(),
            self.root.file_name().unwrap_or_default().to_string_lossy()
        );
        let plain: String = name.chars().map(|c| if crate::text::is_name_char(c) { c } else { '-' }).collect();
        // Room is left for the number that tells a second session apart.
        crate::text::prefix(plain.trim_start_matches(|c: char| !c.is_alphanumeric()), crate::text::NAME_CHARS - 4)
            .into()
    }
}

/// Follows `.git` to the directory that all work trees share, as gitrepository-layout(5) describes.
fn git_dirs(root: &Path) -> io::Result<Option<(PathBuf, PathBuf)>> {
    let dot_git = root.join(".git");
    let Ok(metadata) = fs::metadata(&dot_git) else { return Ok(None) };
    if metadata.is_dir() {
        return Ok(Some((dot_git.clone(), dot_git)));
    }
    let pointer = fs::read_to_string(&dot_git)?;
    let git_dir = root.join(pointer.strip_prefix("gitdir:").ok_or(io::ErrorKind::InvalidData)?.trim());
    let common = fs::read_to_string(git_dir.join("commondir")).unwrap_or_default();
    Ok(Some((fs::canonicalize(git_dir.join(common.trim()))?, fs::canonicalize(git_dir)?)))
}
