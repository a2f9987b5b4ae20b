//! Puts carried work into a checkout. Everything is checked first, so a refusal changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use super::{Arrived, ScratchIndex, Version, changes, head_or_nothing, snapshot};
use crate::error::Context;
use crate::project::git::{Git, fields, path_list};
use crate::{Error, Result};

/// A way to apply the work that overwrites nothing of the receiver's.
pub struct Plan<'a> {
    git: Git<'a>,
    head: String,
    /// The sender's HEAD, when it is further along the same branch.
    fast_forward: Option<String>,
    /// The sender's HEAD, when its commits can come only as uncommitted changes.
    unmerged_head: Option<String>,
    target: String,
    files: BTreeMap<PathBuf, Version>,
    /// Files that the sender had not committed, and so are its own bytes rather than git's form of them.
    verbatim: BTreeSet<PathBuf>,
    index: BTreeMap<PathBuf, Version>,
}

impl<'a> Arrived<'a> {
    pub fn plan(self, sender_branch: &str) -> Result<Plan<'a>> {
        let git = self.git.clone();
        if let Some(what) = git.busy_with() {
            return Err(Error::conflict(
                format!("git is in the middle of {what} here"),
                "finish or abort that, then run the command again",
            ));
        }
        let (head, unborn) = (head_or_nothing(&git)?, git.commit("HEAD").is_none());
        let new_commits = self.head.clone().filter(|theirs| !git.is_ancestor(theirs, &head));
        let follows = |theirs: &String| {
            unborn || (git.branch().as_deref() == Some(sender_branch) && git.is_ancestor(&head, theirs))
        };
        let fast_forward = new_commits.clone().filter(follows);
        let onto_head = |commit: &String| {
            if unborn || git.is_ancestor(&head, commit) {
                return Ok(commit.clone());
            }
            git.text(&["merge-tree", "--write-tree", "--no-messages", &head, commit])
        };
        let target = onto_head(&self.work).map_err(|_| {
            let hint = "switch to the sender's branch or commit first, or accept without --apply and merge the saved patch by hand";
            Error::conflict("the carried work conflicts with commits in this checkout", hint)
        })?;
        let staged = onto_head(&self.index).unwrap_or_else(|_| head.clone());

        let (mut files, mut index) = (changes(&git, &head, &target)?, changes(&git, &head, &staged)?);
        let mine = snapshot(&git, |path| files.contains_key(path))?;
        let (my_files, my_index) = (changes(&git, &head, &mine.work)?, changes(&git, &head, &mine.index)?);
        let hidden = hidden_edits(&git, &files)?;
        // What is here already is no clash and needs no writing, as when two agents share a work tree.
        let differs = |path: &&PathBuf| {
            let edited = my_files.contains_key(*path) && my_files.get(*path) != files.get(*path);
            edited || (my_index.contains_key(*path) && my_index.get(*path) != index.get(*path))
        };
        let mine_beneath = |path: &PathBuf| {
            my_files
                .iter()
                .chain(&my_index)
                .any(|(mine, version)| version.is_some() && mine != path && mine.starts_with(path))
        };
        let written = files
            .iter()
            .filter(|(path, version)| version.is_some() && my_files.get(*path) != Some(version))
            .map(|(path, _)| path);
        let blocked = written.filter(|path| mine_beneath(path) || obstructed(&git, &head, path, &files));
        let clashes: BTreeSet<&PathBuf> =
            files.keys().chain(index.keys()).filter(differs).chain(&hidden).chain(blocked).collect();
        let clashes: Vec<String> = clashes.into_iter().map(|path| path.display().to_string()).take(10).collect();
        files.retain(|path, version| my_files.get(path) != Some(version));
        index.retain(|path, _| !my_index.contains_key(path));
        if !clashes.is_empty() {
            let hint = "commit, stash or move them and run it again, or accept without --apply to get a patch";
            return Err(Error::conflict(
                format!("applying would overwrite your own changes at {}", clashes.join(", ")),
                hint,
            ));
        }
        let verbatim = changes(&git, &self.sender_base()?, &self.work)?.into_keys().collect();
        let unmerged_head = new_commits.filter(|_| fast_forward.is_none());
        Ok(Plan { git, head, fast_forward, unmerged_head, target, files, verbatim, index })
    }
}

/// Those of `files` with edits that `git status` was told to overlook, by skip-worktree or assume-unchanged.
fn hidden_edits(git: &Git, files: &BTreeMap<PathBuf, Version>) -> Result<Vec<PathBuf>> {
    let listed = git.pipe(&["ls-files", "-v", "-z"], &[])?;
    let overlooked = fields(&listed)
        .filter(|line| line[0] == b'S' || line[0].is_ascii_lowercase())
        .map(|line| crate::project::git::path(&line[2..]));
    let is_edited = |path: &PathBuf| {
        let name = path.to_string_lossy();
        git.root().join(path).exists()
            && git.text(&["hash-object", "--", &name]).ok() != git.text(&["rev-parse", &format!(":0:{name}")]).ok()
    };
    Ok(overlooked.filter(|path| files.contains_key(path) && is_edited(path)).collect())
}

/// Whether writing `path` would replace, or pass through, something that git does not track here.
fn obstructed(git: &Git, head: &str, path: &Path, files: &BTreeMap<PathBuf, Version>) -> bool {
    let kind = |path: &Path| fs::symlink_metadata(git.root().join(path)).ok().map(|metadata| metadata.file_type());
    let is_deleted = |path: &Path| files.get(path) == Some(&None);
    let mut above: Vec<&Path> = path.ancestors().skip(1).collect();
    above.reverse();
    if let Some(blocker) = above.into_iter().find(|dir| kind(dir).is_some_and(|kind| !kind.is_dir())) {
        return !is_deleted(blocker);
    }
    let list = |options: &[&str]| git.text(&[options, &["--", &path.to_string_lossy()]].concat());
    match kind(path) {
        None => false,
        Some(kind) if kind.is_dir() => list(&["ls-files", "--others"]).map_or(true, |untracked| !untracked.is_empty()),
        Some(_) => list(&["ls-tree", head]).map_or(true, |tracked| tracked.is_empty()),
    }
}

impl Plan<'_> {
    /// Applies the work, and returns how many files changed. Commits that could not join the
    /// branch are kept under `reference`, which is returned too.
    pub fn execute(self, reference: &str) -> Result<(usize, Option<String>)> {
        let Self { git, head, fast_forward, unmerged_head, target, files, verbatim, index } = self;
        // Reading the tree into an index is where git rejects paths such as `.git/x` and `../x`.
        let scratch = ScratchIndex::of(&git, &target)?;
        for (path, _) in files.iter().filter(|(_, version)| version.is_none()) {
            let file = git.root().join(path);
            if !file.is_dir() || file.is_symlink() {
                fs::remove_file(&file).context(format_args!("remove {}", path.display()))?;
            }
            let emptied = path.ancestors().skip(1).take_while(|dir| !dir.as_os_str().is_empty());
            emptied.map_while(|dir| fs::remove_dir(git.root().join(dir)).ok()).for_each(drop);
        }
        let written = files.iter().filter(|(_, version)| version.is_some()).map(|(path, _)| path);
        let (own_bytes, committed): (Vec<_>, Vec<_>) = written.partition(|path| verbatim.contains(*path));
        let checkout = ["checkout-index", "--force", "-z", "--stdin"];
        scratch.git.pipe(&checkout, &path_list(committed))?;
        scratch.verbatim(&checkout, &path_list(own_bytes))?;

        let entries = index.iter().flat_map(|(path, version)| {
            let (mode, blob) = version.clone().unwrap_or_else(|| ("0".into(), "0".repeat(head.len())));
            [format!("{mode} {blob}\t").into_bytes(), path_list([path])].concat()
        });
        git.pipe(&["update-index", "--replace", "-z", "--index-info"], &entries.collect::<Vec<u8>>())?;
        if let Some(commit) = &fast_forward {
            git.text(&["update-ref", "-m", "bus: carried commits", "HEAD", commit])?;
        }
        if let Some(commit) = &unmerged_head {
            git.text(&["update-ref", reference, commit])?;
        }
        git.text(&["update-index", "-q", "--refresh"]).ok();
        Ok((files.len(), unmerged_head.map(|_| reference.into())))
    }
}
