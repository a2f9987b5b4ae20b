//! Reads the values of arguments.

use std::io::{self, Read};
use std::time::Duration;

use crate::api::ClaimStatus;
use crate::hook::Cli;
use crate::text::{MESSAGE_BYTES, fold, trim};
use crate::{Error, Result};

fn duration(text: &str, bare_unit: f64) -> Result<Duration, String> {
    let text = fold(trim(text));
    let parsed = match text.parse::<f64>() {
        Ok(number) => Duration::try_from_secs_f64(number * bare_unit).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    parsed.ok_or_else(|| "give a length of time, such as 90s, 15m or 2h".into())
}

/// A duration whose bare number is minutes.
pub fn minutes(text: &str) -> Result<Duration, String> {
    duration(text, 60.0)
}

/// A duration whose bare number is seconds.
pub fn seconds(text: &str) -> Result<Duration, String> {
    duration(text, 1.0)
}

pub fn status(text: &str) -> Result<ClaimStatus, String> {
    let status =
        serde_json::from_value(fold(trim(text)).into()).ok().filter(|status| *status != ClaimStatus::HandingOff);
    status.ok_or_else(|| "use claimed, working, blocked, review, done or abandoned".into())
}

/// Standard input, unchanged.
pub fn stdin() -> Result<String> {
    let mut bytes = Vec::new();
    let unreadable = |cause: &dyn std::fmt::Display| {
        Error::invalid(format!("cannot read text from stdin: {cause}"), "pipe in UTF-8 text")
    };
    io::stdin().take(MESSAGE_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(|cause| unreadable(&cause))?;
    crate::text::within("text on stdin", &bytes, MESSAGE_BYTES)?;
    String::from_utf8(bytes).map_err(|cause| unreadable(&cause))
}

/// An agent CLI, or none for `all`.
#[derive(Clone)]
pub struct Clis(pub Option<Cli>);

pub fn clis(text: &str) -> Result<Clis, String> {
    let cli = Cli::named(text);
    let is_known = cli.is_some() || fold(trim(text)) == "all";
    is_known.then_some(Clis(cli)).ok_or_else(|| "use claude, codex, opencode, pi, kimi, gemini, git or all".into())
}

/// `a,b`, with either width of comma.
pub fn list(items: &[String]) -> Vec<String> {
    items
        .iter()
        .flat_map(|item| item.split([',', '，']))
        .map(trim)
        .filter(|item| !item.is_empty())
        .map(Into::into)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_number_takes_the_flags_unit() {
        assert_eq!(minutes("1.5"), Ok(Duration::from_secs(90)));
        assert_eq!(seconds(" 90\r"), Ok(Duration::from_secs(90)));
        assert_eq!(seconds("15M"), Ok(Duration::from_secs(900)));
        for bad in ["", "-1", "soon", "nan", "1e400"] {
            assert!(minutes(bad).is_err(), "{bad}");
        }
    }
}
