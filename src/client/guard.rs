//! Asks whether a write may go ahead. Files are read, and git is run, only when the answer depends on it.

use std::path::{Path, PathBuf};

use super::Client;
use crate::api::wire::Attendance;
use crate::api::{Care, Change, Guard, Guarded, Region, Write};
use crate::project::Project;
use crate::{ErrorKind, Result};

/// Something that is about to be written.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Intended {
    pub path: PathBuf,
    /// Wildcards in the path are a shell's.
    pub is_glob: bool,
    pub care: Care,
}

impl Client {
    pub(crate) fn project(&self) -> &Project {
        &self.project
    }

    pub(crate) fn has_session(&self) -> bool {
        self.caller.session.is_some()
    }

    /// Calls on behalf of an agent CLI's session.
    pub(crate) fn attending(mut self, session: Option<String>, attendance: Attendance) -> Self {
        (self.caller.session, self.caller.attendance) = (session.or(self.caller.session.take()), Some(attendance));
        self
    }

    /// Paths outside the project pass. `lines_of` gives the lines that are touched in a file, or none for all.
    /// Returns the stale copies too.
    pub(crate) fn guard(
        &mut self,
        intended: &[Intended],
        confirmed_only: bool,
        lines_of: impl Fn(&Path) -> Vec<Region>,
    ) -> Result<(Guarded, Vec<Change>)> {
        let as_write = |Intended { path, is_glob, care }: &Intended| {
            let target = self.project.target_at(path, *is_glob).ok()?;
            let is_private = [".git", ".bus"].contains(&target.path().split('/').next()?);
            // Nobody is kept out of a whole directory by a command that only touches some of it.
            let care = if *care == Care::Lock && !target.is_one_file() { Care::Check } else { *care };
            let lines = (!target.is_one_file()).then(Vec::new);
            (!is_private).then(|| (path.clone(), Write { target, care, lines }))
        };
        let (paths, writes): (Vec<PathBuf>, Vec<Write>) = intended.iter().filter_map(as_write).unzip();
        let mut request = Guard { writes, confirmed_only, checkout: self.project.checkout() };
        let mut has_asked_git = false;
        loop {
            match self.call(request.clone()) {
                Ok(Guarded { needs_lines: true, .. }) => {
                    for (write, path) in request.writes.iter_mut().zip(&paths) {
                        write.lines.get_or_insert_with(|| lines_of(path));
                    }
                }
                Err(error) if error.kind == ErrorKind::Conflict && !std::mem::replace(&mut has_asked_git, true) => {
                    if !self.spare_ignored(&mut request.writes) {
                        return Err(error);
                    }
                }
                outcome => {
                    let guarded = outcome?;
                    let stale = self.warn_once(guarded.to_check.clone());
                    return Ok((guarded, stale));
                }
            }
        }
    }

    /// Whether git ignores any of them. Two clones' build outputs are not one file.
    fn spare_ignored(&self, writes: &mut [Write]) -> bool {
        let paths: Vec<&str> = writes.iter().map(|write| write.target.path()).collect();
        let ignored = self.project.git().map(|git| git.ignored(&paths)).unwrap_or_default();
        let is_spared = |write: &&mut Write| {
            matches!(write.care, Care::Lock | Care::Check) && ignored.iter().any(|path| path == write.target.path())
        };
        writes.iter_mut().filter(is_spared).map(|write| write.care = Care::Explicit).count() > 0
    }
}
