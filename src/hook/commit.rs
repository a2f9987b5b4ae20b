//! Git's pre-commit hook: refuses staged changes to what an agent in another work tree holds.

use std::path::Path;

use super::reply::Reply;
use crate::api::{Care, Region};
use crate::client::Intended;
use crate::project::git::{Git, fields, path};
use crate::{Client, ErrorKind, Result};

const STAGED: [&str; 6] = ["diff", "--cached", "--no-renames", "--no-ext-diff", "--no-textconv", "--no-color"];

/// The lines of the committed file that the staged changes touch, from headers like `@@ -7,2 +7 @@`.
fn staged_lines(git: &Git, file: &Path) -> Vec<Region> {
    let diff = git.text(&[&STAGED[..], &["-U0", "--inter-hunk-context=0", "--", &file.to_string_lossy()]].concat());
    let region = |line: &str| {
        let old = line.strip_prefix("@@ -")?.split(' ').next()?;
        let (first, count) = old.split_once(',').unwrap_or((old, "1"));
        let (first, count) = (first.parse::<u32>().ok()?.max(1), count.parse::<u32>().ok()?.max(1));
        Some(Region::between(first, first + count - 1))
    };
    diff.unwrap_or_default().lines().filter_map(region).collect()
}

pub fn check(bus: &mut Client) -> Result<Reply> {
    let project = bus.project().clone();
    // What a merge stages is other people's finished work.
    let Some(mut git) = project.git().filter(|git| !git.is_merging()) else { return Ok(Reply::default()) };
    // `git commit -a` and `git commit PATH` stage into an index of their own.
    if let Some(index) = std::env::var_os("GIT_INDEX_FILE") {
        git = git.with("GIT_INDEX_FILE", index);
    }
    let staged = git.pipe(&[&STAGED[..], &["--name-only", "-z"]].concat(), &[])?;
    let intend = |name| Intended { path: project.root().join(path(name)), is_glob: false, care: Care::OtherTrees };
    match bus.guard(&fields(&staged).map(intend).collect::<Vec<_>>(), false, |file| staged_lines(&git, file)) {
        Err(mut error) if error.kind == ErrorKind::Conflict => {
            error.hint += "; or leave the file out with `git restore --staged`";
            Ok(Reply::problem("bus refused this commit", &error, true))
        }
        outcome => outcome.map(|_| Reply::default()),
    }
}
