//! Runs the user's own git. Nothing on a hot path comes here.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use meshbus_crdt::GitState;

use crate::error::Context;
use crate::{Error, ErrorKind, Result};

/// A git command line's fixed part: where it runs, and with what environment.
#[derive(Clone)]
pub struct Git<'a> {
    root: &'a Path,
    common_dir: &'a Path,
    own_dir: &'a Path,
    environment: Vec<(&'static str, OsString)>,
}

/// One line of `git status`.
pub struct Uncommitted {
    /// The state in the index, then in the work tree.
    pub code: [u8; 2],
    pub path: PathBuf,
}

impl<'a> Git<'a> {
    pub(super) fn new(root: &'a Path, common_dir: &'a Path, own_dir: &'a Path) -> Self {
        Self { root, common_dir, own_dir, environment: Vec::new() }
    }

    pub fn root(&self) -> &'a Path {
        self.root
    }

    pub fn common_dir(&self) -> &'a Path {
        self.common_dir
    }

    /// What git is in the middle of here, if anything.
    pub fn busy_with(&self) -> Option<&'static str> {
        let signs = [
            ("index.lock", "another command (index.lock exists)"),
            ("MERGE_HEAD", "a merge"),
            ("CHERRY_PICK_HEAD", "a cherry-pick"),
            ("rebase-merge", "a rebase"),
            ("rebase-apply", "a rebase"),
        ];
        signs.into_iter().find(|(file, _)| self.own_dir.join(file).exists()).map(|(_, what)| what)
    }

    pub fn is_merging(&self) -> bool {
        self.own_dir.join("MERGE_HEAD").exists()
    }

    pub fn with(&self, name: &'static str, value: impl AsRef<OsStr>) -> Self {
        let mut git = self.clone();
        git.environment.push((name, value.as_ref().into()));
        git
    }

    /// Those of `paths` that git ignores.
    pub fn ignored(&self, paths: &[&str]) -> Vec<String> {
        // It takes no literal pathspecs, and fails when none is ignored.
        let arguments = ["--no-literal-pathspecs", "check-ignore", "-z", "--stdin"];
        let listed = self.pipe(&arguments, (paths.join("\0") + "\0").as_bytes()).unwrap_or_default();
        String::from_utf8_lossy(&listed).split_terminator('\0').map(Into::into).collect()
    }

    /// Feeds `input` to git and returns what it printed.
    pub fn pipe(&self, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
        let mut command = Command::new("git");
        // Inside a git hook these point at whatever that hook is working on.
        command.env_remove("GIT_DIR").env_remove("GIT_WORK_TREE").env_remove("GIT_INDEX_FILE");
        command.current_dir(self.root).args(["--no-optional-locks", "--literal-pathspecs"]).args(arguments);
        command
            .envs(self.environment.iter().cloned())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let missing =
            |cause| Error::new(ErrorKind::Failed, format!("cannot run git: {cause}"), "install git, or put it on PATH");
        let mut child = command.spawn().map_err(missing)?;
        let stdin = child.stdin.take().filter(|_| !input.is_empty());
        let output = std::thread::scope(|scope| {
            stdin.map(|mut stdin| scope.spawn(move || stdin.write_all(input)));
            child.wait_with_output()
        });
        let output = output.context("run git")?;
        if !output.status.success() {
            let cause = String::from_utf8_lossy(&output.stderr);
            let message = format!("`git {}` failed: {}", arguments.join(" "), cause.trim());
            return Err(Error::new(ErrorKind::Failed, message, "check `git status`, then run the command again"));
        }
        Ok(output.stdout)
    }

    /// What git printed, without the final newline.
    pub fn text(&self, arguments: &[&str]) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.pipe(arguments, &[])?).trim_end().into())
    }

    /// The full id of a commit; none if there is no such commit here.
    pub fn commit(&self, name: &str) -> Option<String> {
        self.resolve(name, "--verify")
    }

    /// The same, in 12 digits or as many more as make it unique.
    pub fn short_commit(&self, name: &str) -> Option<String> {
        self.resolve(name, "--short=12")
    }

    fn resolve(&self, name: &str, form: &str) -> Option<String> {
        self.text(&["rev-parse", form, "--quiet", "--end-of-options", &format!("{name}^{{commit}}")]).ok()
    }

    /// None on a detached HEAD.
    pub fn branch(&self) -> Option<String> {
        self.text(&["symbolic-ref", "--quiet", "--short", "HEAD"]).ok()
    }

    pub fn is_ancestor(&self, ancestor: &str, of: &str) -> bool {
        self.text(&["merge-base", "--is-ancestor", "--end-of-options", ancestor, of]).is_ok()
    }

    /// For each of `commits`, whether HEAD has it.
    pub fn has_each(&self, commits: &[&str]) -> Result<Vec<bool>> {
        let asked: String = commits.iter().map(|commit| format!("{commit}^{{commit}}\n")).collect();
        let found =
            String::from_utf8_lossy(&self.pipe(&["cat-file", "--batch-check=%(objectname)"], asked.as_bytes())?)
                .into_owned();
        let known = |line: &&str| !line.contains(' ');
        let Some(head) = self.commit("HEAD") else { return Ok(vec![false; commits.len()]) };
        let range: String =
            found.lines().filter(known).map(|id| format!("{id}\n")).chain([format!("^{head}\n")]).collect();
        let lacking = String::from_utf8_lossy(&self.pipe(&["rev-list", "--stdin"], range.as_bytes())?).into_owned();
        let lacking: BTreeSet<&str> = lacking.lines().collect();
        Ok(found.lines().map(|line| known(&line) && !lacking.contains(line)).collect())
    }

    /// The commits that other clones can be expected to fetch: those of `origin`, or with none, of every remote.
    pub fn published(&self) -> Result<String> {
        let origin = self.text(&["rev-parse", "--remotes=origin"])?;
        if origin.is_empty() { self.text(&["rev-parse", "--remotes"]) } else { Ok(origin) }
    }

    /// Staged, unstaged and untracked files, without ignored ones, the bus's own, or those that hold agent-bus's token.
    pub fn uncommitted(&self) -> Result<Vec<Uncommitted>> {
        let arguments =
            ["status", "--porcelain", "-z", "--untracked-files=all", "--no-renames", "--ignore-submodules=dirty"];
        let output = self.pipe(&arguments, &[])?;
        let entries = fields(&output).filter_map(|line| match line {
            [index, tree, b' ', name @ ..] => Some(Uncommitted { code: [*index, *tree], path: path(name) }),
            _ => None,
        });
        Ok(entries
            .filter(|entry| {
                !entry.path.starts_with(".bus")
                    && !entry.path.file_name().is_some_and(|name| name.as_bytes().starts_with(b".bus-peer"))
            })
            .collect())
    }

    pub fn state(&self) -> Result<GitState> {
        let (uncommitted, (unpushed, (branch, head))) =
            together(|| self.uncommitted(), || together(|| self.unpushed(), || (self.branch(), self.commit("HEAD"))));
        Ok(GitState {
            branch: branch.unwrap_or_default(),
            head: head.unwrap_or_default(),
            dirty: !uncommitted?.is_empty(),
            unpushed: unpushed?,
        })
    }

    fn unpushed(&self) -> Result<usize> {
        let published: String = self.published()?.lines().map(|commit| format!("^{commit}\n")).collect();
        let count = || {
            String::from_utf8(self.pipe(&["rev-list", "--count", "HEAD", "--stdin"], published.as_bytes()).ok()?)
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        Ok((!published.is_empty()).then(count).flatten().unwrap_or(0))
    }

    /// The files that a commit changed, against its first parent.
    pub fn files_of(&self, commit: &str) -> Result<BTreeSet<PathBuf>> {
        let arguments =
            ["diff-tree", "-r", "-z", "--root", "--no-commit-id", "--name-only", "--diff-merges=first-parent", commit];
        Ok(fields(&self.pipe(&arguments, &[])?).map(path).collect())
    }
}

/// Does both at once. Most of a git command's time is its start.
pub fn together<A: Send, B>(one: impl FnOnce() -> A + Send, other: impl FnOnce() -> B) -> (A, B) {
    std::thread::scope(|scope| {
        let (one, other) = (scope.spawn(one), other());
        (one.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), other)
    })
}

/// Splits the output of a `-z` command.
pub fn fields(output: &[u8]) -> impl Iterator<Item = &[u8]> {
    output.split(|byte| *byte == 0).filter(|field| !field.is_empty())
}

pub fn path(bytes: &[u8]) -> PathBuf {
    OsString::from_vec(bytes.to_vec()).into()
}

/// The input of a `-z --stdin` command.
pub fn path_list<'p>(paths: impl IntoIterator<Item = &'p PathBuf>) -> Vec<u8> {
    paths.into_iter().flat_map(|path| path.as_os_str().as_bytes().iter().copied().chain([0])).collect()
}
