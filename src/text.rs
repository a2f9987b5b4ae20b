//! Rules for users' text: how names compare, and how long things may be.

use caseless::Caseless;
use unicode_normalization::UnicodeNormalization;

use crate::{Error, Result};

pub const NAME_CHARS: usize = 64;
pub const MESSAGE_BYTES: usize = 256 << 10;
/// Notes and reasons ride in the ledger and in one-line listings, so they are kept short.
pub const NOTE_BYTES: usize = 4 << 10;

/// The form in which names are compared: what a Mac would take for one file folds to one string.
pub fn fold(text: &str) -> String {
    if text.is_ascii() { text.to_ascii_lowercase() } else { text.nfd().default_case_fold().nfc().collect() }
}

/// Drops the spaces and byte order mark that come with pasted text.
pub fn trim(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

pub fn is_name_char(c: char) -> bool {
    c.is_alphanumeric() || matches!(c, '-' | '_' | '.') || unicode_normalization::char::is_combining_mark(c)
}

/// Checks the name of a claim, a board section or the like, which is one line of any characters.
pub fn label(what: &str, text: &str) -> Result<String> {
    let label: String = trim(text).nfc().collect();
    let length = label.chars().count();
    if length == 0 || length > NAME_CHARS {
        let hint = format!("use 1 to {NAME_CHARS} characters");
        return Err(Error::invalid(format!("the {what} has {length} characters"), hint));
    }
    if label.chars().any(char::is_control) {
        return Err(Error::invalid(
            format!("the {what} {label:?} has a control character"),
            "use one line of plain text",
        ));
    }
    Ok(label)
}

/// Checks an agent's name, which must also work after `@` and as a command's argument.
pub fn agent_name(text: &str) -> Result<String> {
    let name = label("name", text)?;
    if !name.chars().all(is_name_char) || !name.starts_with(char::is_alphanumeric) {
        let hint = "start with a letter or digit, then use letters, digits, `-`, `_` or `.`";
        return Err(Error::invalid(format!("{name:?} cannot be an agent's name"), hint));
    }
    if ["all", "anyone", "bus"].contains(&fold(&name).as_str()) {
        return Err(Error::invalid(format!("the name `{name}` is reserved"), "choose another with --name"));
    }
    Ok(name)
}

pub fn within(what: &str, text: impl AsRef<[u8]>, limit: usize) -> Result<()> {
    if text.as_ref().len() > limit {
        let hint = "shorten it, or commit the text as a file and give its path";
        return Err(Error::invalid(format!("the {what} is over the limit of {} KiB", limit >> 10), hint));
    }
    Ok(())
}

/// Checks text that must say something. It is kept as it was given.
pub fn body(what: &str, text: &str) -> Result<()> {
    if trim(text).is_empty() {
        return Err(Error::invalid(format!("the {what} is empty"), "give the words, or `-` to read them from stdin"));
    }
    within(what, text, MESSAGE_BYTES)
}

/// The first `chars` characters.
pub fn prefix(text: &str, chars: usize) -> &str {
    text.char_indices().nth(chars).map_or(text, |(at, _)| &text[..at])
}

/// At most `chars` characters, with a mark if some were cut.
pub fn shorten(text: &str, chars: usize) -> String {
    let kept = prefix(text, chars);
    if kept.len() == text.len() { text.into() } else { format!("{kept}…") }
}

/// Text that cannot move a terminal's cursor, start a line of its own, or reorder what is around it.
pub fn printable(text: &str) -> String {
    let is_steering =
        |c: char| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{2028}' | '\u{2029}');
    let safe = |c: char| {
        if (c.is_control() && c != '\n' && c != '\t') || is_steering(c) { char::REPLACEMENT_CHARACTER } else { c }
    };
    text.replace("\r\n", "\n").chars().map(safe).collect()
}

/// Unix milliseconds in the local time zone, in a `strftime` format.
pub fn local_time(time: u64, format: &str) -> String {
    chrono::DateTime::from_timestamp_millis(time as i64)
        .unwrap_or_default()
        .with_timezone(&chrono::Local)
        .format(format)
        .to_string()
}

/// An argument as it must be typed in a shell, for the commands in hints.
pub fn quote(argument: &str) -> String {
    let plain = |c: char| c.is_alphanumeric() || "-_./:@,+".contains(c);
    if !argument.is_empty() && argument.chars().all(plain) {
        argument.into()
    } else {
        format!("'{}'", argument.replace('\'', r"'\''"))
    }
}

/// A length of time in its one or two largest units, such as `14m59s`.
pub fn span(milliseconds: u64) -> String {
    let seconds = milliseconds.div_ceil(1000);
    let (large, unit, small, small_unit) = match seconds {
        0..60 => (seconds, 's', 0, 's'),
        60..3600 => (seconds / 60, 'm', seconds % 60, 's'),
        3600..86400 => (seconds / 3600, 'h', seconds / 60 % 60, 'm'),
        _ => (seconds / 86400, 'd', seconds / 3600 % 24, 'h'),
    };
    if small == 0 { format!("{large}{unit}") } else { format!("{large}{unit}{small}{small_unit}") }
}

/// `1 lock`, `2 locks`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_and_unicode_form_fold_together() {
        assert_eq!(fold("Caf\u{e9}.MD"), fold("cafe\u{301}.md"));
        assert_eq!(fold("ΟΔΟΣ"), fold("οδος"));
        assert_ne!(fold("cafe"), fold("café"));
    }

    #[test]
    fn names_take_any_script_but_nothing_that_breaks_a_command() {
        assert_eq!(agent_name("\u{feff} 小明\r\n").unwrap(), "小明");
        assert!(agent_name(&"名".repeat(64)).is_ok());
        for bad in ["", "team/x", "a b", "-x", "ALL", "bus", "a\u{1b}[0m", &"x".repeat(65)] {
            assert!(agent_name(bad).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn hints_quote_what_a_shell_would_change() {
        assert_eq!(quote("src/a.rs"), "src/a.rs");
        assert_eq!(quote("it's $(x) *"), r"'it'\''s $(x) *'");
    }
}
