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

impl Intended {
    /// A lock's glob has no `[a-z]`, so that is widened to `*`.
    fn without_classes(&self) -> PathBuf {
        let text = self.path.to_string_lossy();
        if !self.is_glob || !text.contains('[') || self.path.exists() {
            return self.path.clone();
        }
        let widen = |name: &str| {
            name.find('[').filter(|_| name.contains(']')).map_or(name.into(), |at| format!("{}*", &name[..at]))
        };
        text.split('/').map(widen).collect::<Vec<String>>().join("/").into()
    }

    /// The files that the pattern matches, or as in a shell, the one of that very name.
    fn matches(&self) -> Vec<Self> {
        // The directory that it starts in may have brackets in its name.
        let start = self.path.ancestors().find(|dir| dir.is_dir()).unwrap_or(&self.path);
        let pattern = Path::new(&glob::Pattern::escape(&start.to_string_lossy()))
            .join(self.path.strip_prefix(start).unwrap_or(&self.path));
        let Ok(found) = glob::glob(&pattern.to_string_lossy()) else { return vec![self.clone()] };
        let literal = Some(self.path.clone()).filter(|path| !path.to_string_lossy().contains(['*', '?']));
        let care = if self.care == Care::Lock { Care::Check } else { self.care };
        found.flatten().chain(literal).map(|path| Self { path, is_glob: false, care }).collect()
    }
}

impl Client {
    pub(crate) fn project(&self) -> &Project {
        &self.project
    }

    pub(crate) fn named_agent(&self) -> Option<String> {
        self.caller.named.clone()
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
        let is_pattern = |Intended { path, is_glob, .. }: &Intended| *is_glob && path.symlink_metadata().is_err();
        match self.guard_as_given(intended, confirmed_only, &lines_of) {
            // A pattern is cheap to check, and overlaps more than the files that it matches.
            Err(error) if error.kind == ErrorKind::Conflict && intended.iter().any(is_pattern) => {
                let files = intended
                    .iter()
                    .flat_map(|write| if is_pattern(write) { write.matches() } else { vec![write.clone()] });
                self.guard_as_given(&files.collect::<Vec<_>>(), confirmed_only, &lines_of)
            }
            outcome => outcome,
        }
    }

    fn guard_as_given(
        &mut self,
        intended: &[Intended],
        confirmed_only: bool,
        lines_of: &impl Fn(&Path) -> Vec<Region>,
    ) -> Result<(Guarded, Vec<Change>)> {
        let as_write = |write @ Intended { path, is_glob, care }: &Intended| {
            let target = self.project.target_at(&write.without_classes(), *is_glob).ok()?;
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
                Ok(Guarded { unless_ignored: Some(refusal), .. }) => {
                    if std::mem::replace(&mut has_asked_git, true) || !self.spare_ignored(&mut request.writes) {
                        return Err(refusal);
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
