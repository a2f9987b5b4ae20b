//! The `bus` command: parse, call, render. It adds no rules of its own.

pub(crate) mod args;
mod help;
mod operate;
mod printer;
mod progress;
pub(crate) mod render;
mod run;
pub(crate) mod tasks;
mod values;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;

use crate::{Error, ErrorKind, hook};
pub(crate) use printer::Printer;
pub(crate) use run::perform;

/// What is wrong with a command line, in one line.
pub(crate) fn usage_message(usage: &clap::Error) -> String {
    let text = usage.to_string();
    let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
    cause.split_whitespace().collect::<Vec<_>>().join(" ")
}

pub fn main() -> ExitCode {
    let words: Vec<OsString> = std::env::args_os().collect();
    if let [_, command, cli] = &words[..]
        && command == "hook"
        && let Some(cli) = cli.to_str().and_then(hook::Cli::named)
    {
        return hook::main(cli, false);
    }
    let cli = match args::Cli::try_parse_from(&words) {
        Ok(cli) => cli,
        // To an agent CLI, the exit code of bad usage means "block".
        Err(usage) if usage.use_stderr() && words.get(1).is_some_and(|command| command == "hook") => {
            usage.print().ok();
            return ExitCode::FAILURE;
        }
        Err(usage)
            if usage.use_stderr() && words.iter().take_while(|word| *word != "--").any(|word| word == "--json") =>
        {
            let error = Error::new(ErrorKind::Usage, usage_message(&usage), "`bus help COMMAND` shows the usage");
            return Printer::new(true).fail(&error);
        }
        Err(usage) => help::grouped().try_get_matches_from(&words).err().unwrap_or(usage).exit(),
    };
    let mut printer = Printer::new(cli.json);
    run::run(cli, &mut printer).unwrap_or_else(|error| printer.fail(&error))
}
