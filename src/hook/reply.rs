//! Says a hook's answer in the form that its CLI passes on to the model.

use std::io::{self, Write};

use anstream::ColorChoice;
use serde_json::json;

use super::Cli;
use super::payload::Moment;
use crate::Error;
use crate::cli::render::Page;

/// The one exit code that every CLI takes for "block".
pub const BLOCK: u8 = 2;

#[derive(Debug, Default)]
pub struct Reply {
    /// For the model: the reason if it blocks, else context.
    pub text: String,
    pub blocks: bool,
}

pub fn page() -> Page {
    Page::new(ColorChoice::Never)
}

impl Reply {
    pub fn context(text: String) -> Self {
        Self { text, ..Self::default() }
    }

    pub fn block(text: String) -> Self {
        Self { text, blocks: true }
    }

    /// `error` under a heading, with the other agents' words in it made safe.
    pub fn problem(heading: &str, error: &Error, blocks: bool) -> Self {
        let mut page = page();
        page.problem(heading, error);
        Self { text: page.finish(), blocks }
    }
}

/// Where a reply goes.
#[derive(Clone)]
pub struct Channel {
    pub cli: Cli,
    pub moment: Moment,
    pub event: String,
}

impl Channel {
    /// Whether text that does not block reaches the model from here.
    pub fn carries_context(&self) -> bool {
        match self.moment {
            Moment::Start { .. } | Moment::Prompt => true,
            Moment::BeforeTool => !matches!(self.cli, Cli::Kimi | Cli::Gemini | Cli::Git),
            Moment::AfterTool => self.cli != Cli::Kimi,
            Moment::Stop { .. } | Moment::End { .. } => false,
        }
    }

    /// False if nobody was there to read it.
    pub fn send(&self, Reply { text, blocks }: &Reply) -> bool {
        let out = |output: &dyn std::fmt::Display| writeln!(io::stdout(), "{output}").is_ok();
        let text = text.trim_end();
        if text.is_empty() {
            true
        } else if *blocks || !self.carries_context() {
            writeln!(io::stderr(), "{text}").is_ok()
        } else if matches!(self.cli, Cli::Opencode | Cli::Pi) {
            out(&text)
        } else {
            out(&json!({ "hookSpecificOutput": { "hookEventName": self.event, "additionalContext": text } }))
        }
    }
}
