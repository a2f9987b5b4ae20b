//! Carries unfinished work between clones as git objects, which hold any file byte for byte.
//!
//! The sender makes two commits that no branch points to, as `git stash` does: its index on top of
//! HEAD, and its work tree on top of that. They travel in a pack with its unpushed commits.

mod apply;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use meshbus_crdt::Carried;

use super::git::{self, Git};
use crate::error::Context;
use crate::{Error, Result};

pub const CARRIED_BYTES: u64 = 64 << 20;
/// With no remote there is no telling what the receiver has, so this much history goes along.
const COMMITS_WITHOUT_REMOTE: &str = "HEAD~20";

/// A checkout's index and work tree, as tree objects.
struct Snapshot {
    index: String,
    work: String,
    /// Untracked repositories inside it, which git cannot hold as files.
    nested: Vec<String>,
}

/// A file's mode and blob; none if it is absent.
type Version = Option<(String, String)>;

/// An index file that leaves the user's own alone.
struct ScratchIndex<'a> {
    git: Git<'a>,
    _dir: tempfile::TempDir,
}

impl<'a> ScratchIndex<'a> {
    fn of(git: &Git<'a>, tree: &str) -> Result<Self> {
        let dir = tempfile::tempdir().context("make a temporary directory")?;
        let git = git.with("GIT_INDEX_FILE", dir.path().join("index"));
        git.text(&["read-tree", tree])?;
        Ok(Self { git, _dir: dir })
    }

    /// Runs a command on `paths` with line-ending conversion and filters off.
    fn verbatim(&self, command: &[&str], paths: &[u8]) -> Result<()> {
        let settings = ["-c", "core.autocrlf=false", "-c", "core.attributesFile=/dev/null"];
        self.git.with("GIT_ATTR_SOURCE", empty_tree(&self.git)?).pipe(&[&settings, command].concat(), paths).map(drop)
    }
}

fn empty_tree(git: &Git) -> Result<String> {
    git.text(&["mktree"])
}

fn head_or_nothing(git: &Git) -> Result<String> {
    git.commit("HEAD").map_or_else(|| empty_tree(git), Ok)
}

/// `wanted` picks the uncommitted files to read; the rest stand as the index has them.
fn snapshot(git: &Git, wanted: impl Fn(&PathBuf) -> bool) -> Result<Snapshot> {
    // An index in the middle of a merge has no tree; its files are carried as unstaged.
    let index = git
        .text(&["write-tree"])
        .or_else(|_| git.text(&["rev-parse", &format!("{}^{{tree}}", head_or_nothing(git)?)]))?;
    let uncommitted = git.uncommitted()?;
    // A file that was only unstaged may be ignored now. One listed with a slash is a repository of its own.
    let is_nested = |entry: &&git::Uncommitted| entry.path.as_os_str().as_encoded_bytes().ends_with(b"/");
    let carried = |entry: &&git::Uncommitted| &entry.code != b"D " && !is_nested(entry);
    let nested = uncommitted.iter().filter(is_nested).map(|entry| entry.path.display().to_string()).take(20).collect();
    let paths: Vec<&PathBuf> =
        uncommitted.iter().filter(carried).map(|entry| &entry.path).filter(|path| wanted(path)).collect();
    within_limit(
        paths.iter().filter_map(|path| fs::symlink_metadata(git.root().join(path)).ok()).map(|file| file.len()).sum(),
    )?;
    let scratch = ScratchIndex::of(git, &index)?;
    scratch.verbatim(&["update-index", "--add", "--remove", "--replace", "-z", "--stdin"], &git::path_list(paths))?;
    Ok(Snapshot { work: scratch.git.text(&["write-tree"])?, index, nested })
}

fn within_limit(bytes: u64) -> Result<()> {
    if bytes > CARRIED_BYTES {
        let message =
            format!("the work is {} MiB, over the limit of {} MiB", bytes.div_ceil(1 << 20), CARRIED_BYTES >> 20);
        return Err(Error::invalid(message, "push your commits, and ignore or push the large files"));
    }
    Ok(())
}

/// Each file that differs between two trees, as it is in the second.
fn changes(git: &Git, from: &str, to: &str) -> Result<BTreeMap<PathBuf, Version>> {
    let output = git.pipe(&["diff-tree", "-r", "-z", "--no-renames", from, to], &[])?;
    let fields: Vec<&[u8]> = git::fields(&output).collect();
    let entry = |pair: &[&[u8]]| {
        let line = String::from_utf8_lossy(pair[0]);
        let [_, mode, _, blob, status] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
        Some((git::path(pair[1]), (status != "D").then(|| (mode.into(), blob.into()))))
    };
    Ok(fields.chunks_exact(2).filter_map(entry).collect())
}

/// Packs everything that no remote has. The caller stores the bytes and fills in `blob`.
pub fn pack(git: &Git) -> Result<(Carried, Vec<u8>)> {
    let Snapshot { index, work, nested } = snapshot(git, |_| true)?;
    let author = ["GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL"];
    let committer = author.into_iter().fold(git.clone(), |git, variable| git.with(variable, "bus"));
    let commit = |tree: &str, parent: Option<&str>, message: &str| {
        let parent: Vec<&str> = parent.into_iter().flat_map(|parent| ["-p", parent]).collect();
        committer.text(&[&["commit-tree", "--no-gpg-sign", "-m", message, tree], &parent[..]].concat())
    };
    let index = commit(&index, git.commit("HEAD").as_deref(), "Staged work, carried by bus")?;
    let work = commit(&work, Some(&index), "Unfinished work, carried by bus")?;
    let remotes = git.published()?;
    let known = if remotes.is_empty() { git.commit(COMMITS_WITHOUT_REMOTE).unwrap_or_default() } else { remotes };
    let revisions: String = known.lines().map(|commit| format!("^{commit}\n")).chain([format!("{work}\n")]).collect();
    let pack = git.pipe(&["pack-objects", "--revs", "--stdout", "--quiet"], revisions.as_bytes())?;
    // Object headers and the commits come on top of the files, which were measured already.
    within_limit((pack.len() as u64).saturating_sub(CARRIED_BYTES / 64))?;
    let files = changes(git, &head_or_nothing(git)?, &work)?.len();
    Ok((Carried { blob: String::new(), bytes: pack.len() as u64, files, work, left_behind: nested }, pack))
}

/// Work that has arrived in this clone's object store. Nothing in the work tree has changed.
pub struct Arrived<'a> {
    git: Git<'a>,
    work: String,
    index: String,
    /// The sender's HEAD; none if it had no commit yet.
    head: Option<String>,
}

impl<'a> Arrived<'a> {
    pub fn unpack(git: Git<'a>, carried: &Carried, pack: &[u8]) -> Result<Self> {
        git.pipe(&["index-pack", "--stdin"], pack)?;
        let whole = |work: &String| git.text(&["rev-list", "--objects", "--quiet", work, "--not", "--all"]).is_ok();
        let work = git.commit(&carried.work).filter(whole);
        let Some((index, work)) = work.and_then(|work| Some((git.commit(&format!("{work}^"))?, work))) else {
            let message = "the carried work builds on commits that this clone lacks";
            return Err(Error::not_found(
                message,
                "run `git fetch`, from the sender's remote if it is another than yours, then the same command again",
            ));
        };
        Ok(Self { head: git.commit(&format!("{index}^")), git, work, index })
    }

    /// Everything that this checkout's HEAD lacks, for `git apply`.
    pub fn patch(&self) -> Result<Vec<u8>> {
        let base = self.git.text(&["merge-base", "HEAD", &self.work]).or_else(|_| self.sender_base())?;
        self.git.pipe(&["diff-tree", "-p", "--binary", "--full-index", "--no-renames", &base, &self.work], &[])
    }

    fn sender_base(&self) -> Result<String> {
        self.head.clone().map_or_else(|| empty_tree(&self.git), Ok)
    }
}
