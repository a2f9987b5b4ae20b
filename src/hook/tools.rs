//! Says what a tool call is about to write. Tools are known by the shape of their names, so that a new one is covered.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::lines::Edit;
use super::payload::{Fields, Payload};
use super::{Cli, patch, shell};
use crate::api::{Care, Region};
use crate::client::Intended;

const SHELLS: [&str; 6] = ["bash", "shell", "exec", "terminal", "command", "monitor"];
const WRITERS: [&str; 9] =
    ["edit", "write", "notebook", "patch", "replace", "create_file", "delete_file", "move_file", "rename_file"];
const PATHS: [&str; 4] = ["file_path", "filePath", "notebook_path", "path"];

#[derive(Default)]
pub struct Writes {
    pub intended: Vec<Intended>,
    /// For the files of a patch.
    pub edits: BTreeMap<PathBuf, Edit>,
    /// Part of a command was too deep or too long to follow.
    pub is_partial: bool,
}

impl Writes {
    pub fn add_patch(&mut self, cwd: &Path, patch: &str) {
        for (path, edit) in patch::edits(patch) {
            let path = cwd.join(path);
            self.edits.entry(path.clone()).and_modify(|earlier| *earlier = Edit::Unknown).or_insert(edit);
            self.intended.push(Intended { path, is_glob: false, care: Care::Lock });
        }
    }
}

fn is_named(payload: &Payload, words: &[&str]) -> bool {
    // What comes before is the name of an MCP server.
    let name = payload.tool.rsplit("__").next().unwrap_or_default().to_ascii_lowercase();
    !payload.calls_bus() && words.iter().any(|word| name.contains(word))
}

/// The command, if this is a shell tool.
pub fn script(payload: &Payload) -> Option<String> {
    let (input, names) = (Some(&payload.input).filter(|_| is_named(payload, &SHELLS))?, ["command", "cmd"]);
    input.text(&names).or_else(|| shlex::try_join(input.get::<Vec<String>>(&names)?.iter().map(String::as_str)).ok())
}

fn resolve(cli: Cli, cwd: &Path, path: &str) -> PathBuf {
    let path = path.strip_prefix('@').filter(|_| cli == Cli::Pi).unwrap_or(path);
    let in_home = path.strip_prefix("~/").and_then(|rest| Some(env::home_dir()?.join(rest)));
    in_home.unwrap_or_else(|| cwd.join(path))
}

pub fn writes(cli: Cli, payload: &Payload) -> Writes {
    let (Payload { cwd, input, .. }, mut writes) = (payload, Writes::default());
    if let Some(script) = script(payload) {
        let dir = input.text(&["workdir", "dir_path", "cwd"]).map(|dir| resolve(cli, cwd, &dir));
        return shell::writes(&script, dir.as_ref().unwrap_or(cwd));
    }
    // A tool that names a repository writes to it on a server.
    let is_remote = input.text(&["repo", "repository"]).is_some();
    if !is_named(payload, &WRITERS) || is_named(payload, &["notebookread", "read_"]) || is_remote {
        return writes;
    }
    if let Some(patch) =
        input.text(&["command", "patchText", "patch", "input"]).filter(|_| is_named(payload, &["patch"]))
    {
        writes.add_patch(cwd, &patch);
    }
    let ends = ["source", "destination"].iter().filter(|_| is_named(payload, &["move_file", "rename_file"]));
    let paths = PATHS.iter().chain(ends).filter_map(|name| input.text(&[name])).map(|path| resolve(cli, cwd, &path));
    writes.intended.extend(paths.map(|path| Intended { path, is_glob: false, care: Care::Lock }));
    writes
}

fn edit_of(input: &Fields) -> Edit {
    let pair = |fields: &Fields| {
        let old = fields.text(&["old_string", "oldString", "oldText"])?;
        Some((old, fields.get(&["new_string", "newString", "newText"])?))
    };
    let pairs =
        || input.objects("edits").map_or_else(|| Some(vec![pair(input)?]), |edits| edits.iter().map(pair).collect());
    input.get(&["content"]).map(Edit::Rewrite).or_else(|| pairs().map(Edit::Replace)).unwrap_or(Edit::Unknown)
}

/// The lines of `path` that the call touches; empty for all.
pub fn lines(payload: &Payload, writes: &Writes, path: &Path) -> Vec<Region> {
    let edit = writes.edits.get(path).cloned().unwrap_or_else(|| edit_of(&payload.input));
    let contents = (edit != Edit::Unknown && path.is_file()).then(|| fs::read(path).ok()).flatten();
    contents.map(|contents| edit.lines_in(&String::from_utf8_lossy(&contents))).unwrap_or_default()
}
