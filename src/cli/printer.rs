//! Where a command's results go: to the terminal as text or JSON, or to the MCP server as both.

use std::io::{self, Write};
use std::process::ExitCode;

use anstream::ColorChoice;
use serde::Serialize;
use serde_json::{Value, json};

use super::render::{Page, Render};
use super::values;
use crate::api::wire;
use crate::{Error, ErrorKind, Result};

/// The exit code of a grant that no quorum has confirmed.
const PROVISIONAL: u8 = 3;

#[derive(Default)]
pub struct Printer {
    pub json: bool,
    pub exit_code: u8,
    captured: Option<(String, Value)>,
}

impl Printer {
    pub fn new(json: bool) -> Self {
        Self { json, ..Self::default() }
    }

    /// It leaves stdin and stdout alone.
    pub fn capturing() -> Self {
        Self { captured: Some(Default::default()), ..Self::default() }
    }

    pub fn captured(self) -> (String, Value) {
        self.captured.unwrap_or_default()
    }

    /// The words of a body, or at a terminal, for a lone `-`, standard input.
    pub fn body(&self, words: &[String]) -> Result<String> {
        if words == ["-"] && self.captured.is_none() { values::stdin() } else { Ok(words.join(" ")) }
    }

    /// False if the reader has gone, so that nothing is marked read and nothing more is tried.
    pub fn show<T: Serialize + Render>(&mut self, result: &T) -> Result<bool> {
        if result.is_provisional() {
            self.exit_code = PROVISIONAL;
        }
        if self.json {
            return write_out(&mut io::stdout().lock(), &wire::line(result));
        }
        let mut page = Page::new(if self.captured.is_some() {
            ColorChoice::Never
        } else {
            anstream::AutoStream::choice(&io::stdout())
        });
        result.render(&mut page);
        if result.is_provisional() {
            page.provisional();
        }
        let Some(captured) = &mut self.captured else {
            return write_out(&mut io::stdout().lock(), page.finish().as_bytes());
        };
        *captured = (page.finish(), json!(result));
        Ok(true)
    }

    pub fn fail(&mut self, error: &Error) -> ExitCode {
        let json = json!({ "error": error });
        if let Some(captured) = &mut self.captured {
            let mut page = Page::new(ColorChoice::Never);
            page.problem("error", error);
            *captured = (page.finish(), json);
        } else if self.json {
            write_out(&mut io::stdout().lock(), &wire::line(&json)).ok();
        } else {
            complain("error", error);
        }
        error.exit_code().into()
    }
}

pub fn write_out(out: &mut impl Write, bytes: &[u8]) -> Result<bool> {
    match out.write_all(bytes).and_then(|()| out.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(Error::new(
            ErrorKind::Failed,
            format!("cannot print the result: {error}"),
            "the command itself was carried out",
        )),
    }
}

pub fn complain(level: &str, error: &Error) {
    let mut page = Page::new(anstream::AutoStream::choice(&io::stderr()));
    page.problem(level, error);
    write_out(&mut io::stderr().lock(), page.finish().as_bytes()).ok();
}
