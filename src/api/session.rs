//! What hooks send and get.

use serde::{Deserialize, Serialize};

use super::{Digest, LockRef, Region, Target};

views! {
    /// Whose locks stand in the way of a write, and whether it takes one.
    #[derive(Copy, PartialEq, Eq)]
    #[serde(rename_all = "snake_case")]
    pub enum Care {
        /// Anyone's; and it takes an automatic lock.
        Lock,
        /// Anyone's.
        Check,
        /// Explicit ones. For a file that git ignores, of which each clone has its own.
        Explicit,
        /// Those of agents in this work tree, whose uncommitted work it would discard.
        SameTree,
        /// Those of agents in other work trees, as for a commit.
        OtherTrees,
    }

    pub struct Write {
        pub target: Target,
        pub care: Care,
        /// None if they were not worked out, and empty for the whole file.
        pub lines: Option<Vec<Region>>,
    }

    #[derive(Default)]
    pub struct Guarded {
        /// Nothing was decided: a file has locks on some of its lines, so ask again with `lines`.
        pub needs_lines: bool,
        /// The write is refused for an automatic lock, which does not hold for a file that git ignores.
        pub unless_ignored: Option<crate::Error>,
        /// Files that were locked just now, and have changes that this checkout may lack.
        pub to_check: Vec<LockRef>,
        /// [`GetNews`](super::GetNews) has something.
        pub has_news: bool,
    }

    #[derive(Default)]
    pub struct News {
        /// From `bus` itself.
        pub notices: Vec<String>,
        /// Only what is new, unless `is_whole`.
        pub digest: Option<Digest>,
        /// The session is new or has lost its context, so the digest has everything.
        pub is_whole: bool,
    }

    pub struct TurnEnd {
        /// What the agent must see to first, each with its command. None has another agent's words.
        pub owed: Vec<String>,
    }

    #[derive(Copy, PartialEq, Eq)]
    #[serde(rename_all = "snake_case")]
    pub enum Wake {
        Needed,
        /// Ask again.
        NotYet,
        /// The session has ended, or has a newer waiter.
        Never,
    }
}
