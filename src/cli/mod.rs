//! The `bus` command: parse, call, render. It adds no rules of its own.

mod args;
mod render;
mod run;
mod values;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use serde::Serialize;

use crate::{Error, ErrorKind, Result};
use render::{Page, Render};

/// The exit code of a grant that no quorum has confirmed.
const PROVISIONAL: u8 = 3;

/// Prints results as text or as JSON.
struct Printer {
    json: bool,
    exit_code: u8,
}

impl Printer {
    /// False if the reader has gone, so that nothing is marked read and nothing more is tried.
    fn show<T: Serialize + Render>(&mut self, result: &T) -> Result<bool> {
        if result.is_provisional() {
            self.exit_code = PROVISIONAL;
        }
        if self.json {
            return write_out(&mut io::stdout().lock(), &crate::api::wire::line(result));
        }
        let mut page = Page::new(anstream::AutoStream::choice(&io::stdout()));
        result.render(&mut page);
        if result.is_provisional() {
            page.provisional();
        }
        write_out(&mut io::stdout().lock(), page.finish().as_bytes())
    }

    fn fail(&self, error: &Error) -> ExitCode {
        if self.json {
            write_out(&mut io::stdout().lock(), &crate::api::wire::line(&serde_json::json!({ "error": error }))).ok();
        } else {
            complain("error", error);
        }
        error.exit_code().into()
    }
}

fn write_out(out: &mut impl Write, bytes: &[u8]) -> Result<bool> {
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

fn complain(level: &str, error: &Error) {
    let mut page = Page::new(anstream::AutoStream::choice(&io::stderr()));
    page.problem(level, error);
    write_out(&mut io::stderr().lock(), page.finish().as_bytes()).ok();
}

pub fn main() -> ExitCode {
    let cli = match args::Cli::try_parse() {
        Ok(cli) => cli,
        Err(usage)
            if usage.use_stderr() && std::env::args_os().take_while(|arg| arg != "--").any(|arg| arg == "--json") =>
        {
            let text = usage.to_string();
            let message =
                text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ").split_whitespace();
            let error = Error::new(
                ErrorKind::Usage,
                message.collect::<Vec<_>>().join(" "),
                "`bus help COMMAND` shows the usage",
            );
            return Printer { json: true, exit_code: 0 }.fail(&error);
        }
        Err(usage) => usage.exit(),
    };
    let mut printer = Printer { json: cli.json, exit_code: 0 };
    match run::run(cli, &mut printer) {
        Ok(()) => printer.exit_code.into(),
        Err(error) => printer.fail(&error),
    }
}
