//! The one error type: a kind, what is in the way, and what to do next.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The command line is wrong.
    Usage,
    /// A value is malformed or past a limit.
    Invalid,
    /// This clone is on no bus.
    NotJoined,
    /// It is not clear which agent is calling.
    Identity,
    NotFound,
    /// Another agent holds it.
    Conflict,
    /// Waiting would close a cycle.
    Deadlock,
    /// The caller's rank or role does not allow it.
    Denied,
    Ticket,
    /// This clone has asked to join, and no member has approved it yet.
    Unapproved,
    Unreachable,
    NoQuorum,
    Version,
    /// A wait ended with nothing to show.
    Timeout,
    /// It may or may not have happened; the same request is safe to repeat.
    Unknown,
    /// The store is damaged. The node sets it aside and refills it from the members.
    Damaged,
    /// The disk, git or the operating system failed.
    #[serde(other)]
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error, schemars::JsonSchema)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// The next step, usually a command.
    pub hint: String,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { kind, message: message.into(), hint: hint.into() }
    }

    pub(crate) fn invalid(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message, hint)
    }

    pub(crate) fn not_found(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotFound, message, hint)
    }

    pub(crate) fn conflict(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(ErrorKind::Conflict, message, hint)
    }

    pub(crate) fn denied(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(ErrorKind::Denied, message, hint)
    }

    pub(crate) fn damaged(cause: impl Display) -> Self {
        let hint = "the node sets it aside and refills it from the other members; run the command again";
        Self::new(ErrorKind::Damaged, format!("this clone's store is damaged: {cause}"), hint)
    }

    pub(crate) fn to_sentence(&self) -> String {
        format!("{}; {}", self.message, self.hint)
    }

    /// The exit code of the `bus` command.
    pub fn exit_code(&self) -> u8 {
        match self.kind {
            ErrorKind::Usage => 2,
            ErrorKind::Timeout | ErrorKind::Unapproved => 4,
            ErrorKind::Unknown => 5,
            _ => 1,
        }
    }
}

/// Turns a failure of the disk or the system into an [`Error`] that says what was being done.
pub(crate) trait Context<T> {
    fn context(self, doing: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context(self, doing: impl Display) -> Result<T> {
        let hint = "check free space and permissions there, then run the command again";
        self.map_err(|cause| Error::new(ErrorKind::Failed, format!("cannot {doing}: {cause}"), hint))
    }
}

impl From<rusqlite::Error> for Error {
    fn from(cause: rusqlite::Error) -> Self {
        use rusqlite::ErrorCode::{DatabaseCorrupt, NotADatabase};
        if matches!(cause.sqlite_error_code(), Some(DatabaseCorrupt | NotADatabase))
            || matches!(cause, rusqlite::Error::FromSqlConversionFailure(..))
        {
            return Self::damaged(cause);
        }
        let hint = "check free space on the disk of this clone, then run the command again";
        Self::new(ErrorKind::Failed, format!("the store failed: {cause}"), hint)
    }
}
