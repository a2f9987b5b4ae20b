//! What travels with a claim when it changes hands.

use serde::{Deserialize, Serialize};

/// Everything the next owner of a claim needs to carry on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default)]
pub struct Capsule {
    pub goal: String,
    pub current_state: String,
    pub blockers: Vec<String>,
    pub next_action: String,
    /// `path`, or `path(A:B)` for a region.
    pub locks: Vec<String>,
    /// The sender's undecided blocking threads.
    pub threads: Vec<String>,
    /// The sender's last five change records.
    pub changes: Vec<String>,
    pub git: Option<GitState>,
    pub wip_patch: Option<Carried>,
    /// Rebuilt from history by a takeover, not written by the owner.
    pub partial: bool,
}

/// Where the sender's checkout stood.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(default)]
pub struct GitState {
    pub branch: String,
    pub head: String,
    pub dirty: bool,
    /// Commits that no remote had.
    pub unpushed: usize,
}

/// Unfinished work, held as a git pack in a content-addressed blob.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
pub struct Carried {
    /// The blob's SHA-256, in hex.
    pub blob: String,
    pub bytes: u64,
    pub files: usize,
    /// A commit of the work tree. Its parent is a commit of the index, and that one's is the sender's HEAD.
    pub work: String,
    /// Repositories nested in the work tree, which cannot be carried.
    #[serde(default)]
    pub left_behind: Vec<String>,
}
