//! Gives each file one name, however a user spells it.

use std::fs;
use std::path::{Component, Path, PathBuf};

use super::Project;
use crate::ledger::{Region, Target, TargetSpec, is_glob};
use crate::text::trim;
use crate::{Error, Result};

/// As many as the kernel follows.
const LINKS_FOLLOWED: u32 = 40;

impl Project {
    /// Turns a path or glob, as typed in the working directory, into a lock's target.
    pub fn target(&self, typed: &str, region: Option<Region>) -> Result<Target> {
        let text = trim(typed);
        if text.is_empty() {
            return Err(Error::invalid(
                "a path is empty",
                "name a file, a directory or a glob; `.` is the whole directory",
            ));
        }
        if is_glob(text)
            && text.find(['*', '?', '{']).is_some_and(|at| text[at..].split(['/', '{', ',']).any(|name| name == ".."))
        {
            return Err(Error::invalid(format!("{text} has `..` after a wildcard"), "give the patterns one by one"));
        }
        self.target_of(text, true, region)
    }

    /// The target for a path that a program gives, which has no stray spaces.
    pub fn target_at(&self, path: &Path, is_glob: bool) -> Result<Target> {
        self.target_of(&path.to_string_lossy(), is_glob, None)
    }

    fn target_of(&self, text: &str, may_be_glob: bool, region: Option<Region>) -> Result<Target> {
        let joined = self.cwd.join(text);
        let real = resolve(&joined, &self.cwd, LINKS_FOLLOWED);
        // A link that leads out of the project is still one of its files, under its own name.
        let relative =
            self.relative(&real).or_else(|| self.relative(&resolve(&joined, &self.cwd, 0))).ok_or_else(|| {
                let message = format!("{text} is outside the project at {}", self.root.display());
                Error::invalid(message, "name a path inside it, or run the command in the other project with -C DIR")
            })?;
        let mut path = relative
            .into_os_string()
            .into_string()
            .map_err(|path| Error::invalid(format!("the path {path:?} is not UTF-8"), "lock a directory above it"))?;
        let metadata = fs::metadata(&real);
        if path.is_empty() {
            path.push('.');
        }
        if metadata.as_ref().map_or(text.ends_with('/'), fs::Metadata::is_dir) {
            path.push('/');
        }
        TargetSpec { glob: may_be_glob && metadata.is_err() && is_glob(text) && is_glob(&path), path, region }
            .try_into()
    }

    /// From the root of whichever of this clone's work trees holds `path`.
    fn relative(&self, path: &Path) -> Option<PathBuf> {
        // Work trees may nest, so the nearest one counts.
        let nearer = path.ancestors().take_while(|dir| *dir != self.root).filter(|dir| dir.join(".git").exists());
        let sibling = nearer.filter_map(|dir| Self::discover(dir).ok()).find(|other| self.shares_store(other));
        path.strip_prefix(sibling.as_ref().map_or(&self.root, |other| &other.root)).ok().map(Path::to_owned)
    }
}

/// Removes `.` and `..` and follows up to `links` symbolic links, also where the path does not exist yet.
/// `real` is known to have none in it.
fn resolve(path: &Path, real: &Path, mut links: u32) -> PathBuf {
    let mut resolved = PathBuf::new();
    let mut rest: Vec<PathBuf> = path.components().rev().map(|part| part.as_os_str().into()).collect();
    while let Some(part) = rest.pop() {
        match part.components().next() {
            Some(Component::ParentDir) => drop(resolved.pop()),
            Some(Component::CurDir) | None => {}
            Some(_) => resolved.push(part),
        }
        if links > 0
            && !real.starts_with(&resolved)
            && let Ok(destination) = fs::read_link(&resolved)
        {
            links -= 1;
            resolved.pop();
            rest.extend(destination.components().rev().map(|part| PathBuf::from(part.as_os_str())));
        }
    }
    resolved
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn project() -> (tempfile::TempDir, Project) {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().join("repo");
        fs::create_dir_all(root.join(".git")).unwrap();
        fs::create_dir_all(root.join("src/auth")).unwrap();
        fs::write(root.join("src/what?.md"), "").unwrap();
        symlink("src/x.rs", root.join("file-link")).unwrap();
        symlink(root.join("src"), root.join("dir-link")).unwrap();
        symlink(dir.path(), root.join("outside-link")).unwrap();
        symlink("loop", root.join("loop")).unwrap();
        let project = Project::discover(&root.join("src")).unwrap();
        (dir, project)
    }

    #[test]
    fn every_spelling_gives_one_name() {
        let (_dir, project) = project();
        let absolute = project.root.join("src/x.rs").display().to_string();
        for typed in [
            "x.rs",
            "./x.rs",
            " x.rs\r",
            "auth/../x.rs",
            "..//src//x.rs",
            "../file-link",
            "../dir-link/x.rs",
            &absolute,
        ] {
            assert_eq!(project.target(typed, None).unwrap().path(), "src/x.rs", "{typed:?}");
        }
    }

    #[test]
    fn directories_globs_and_odd_names_are_told_apart() {
        let (_dir, project) = project();
        let spec = |typed| {
            let TargetSpec { path, glob, .. } = project.target(typed, None).unwrap().into();
            (path, glob)
        };
        assert_eq!(spec("auth"), ("src/auth/".into(), false));
        assert_eq!(spec(".."), ("./".into(), false));
        assert_eq!(spec("**/*.rs"), ("src/**/*.rs".into(), true));
        assert_eq!(spec("what?.md"), ("src/what?.md".into(), false));
        assert_eq!(spec("[id]/page.tsx"), ("src/[id]/page.tsx".into(), false));
        assert_eq!(spec("../outside-link/y"), ("outside-link/y".into(), false));
        assert_eq!(spec("../loop"), ("loop".into(), false));
    }

    #[test]
    fn a_path_outside_is_refused() {
        let (_dir, project) = project();
        for typed in ["../../x", "/etc/passwd", "../../repo2/x"] {
            assert!(project.target(typed, None).unwrap_err().message.contains("outside the project"), "{typed}");
        }
    }
}
