//! Makes a task with a message id take effect once, however often and by however many it is sent.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Context;
use crate::api::{Mode, Task, Uid, wire};
use crate::error::Context as _;
use crate::store::{StoreDir, age, remove_older};
use crate::{Error, Result};

const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 3600);
const SWEEP_EVERY: Duration = Duration::from_secs(24 * 3600);

#[derive(Default, Serialize, Deserialize)]
pub struct Sent {
    /// The session or project that it was for.
    to: String,
    /// These are filled in as it goes.
    pub session: Option<String>,
    pub mode: Option<Mode>,
}

/// The sole right to send a task, with how far earlier attempts came. A task with no id has no record.
#[derive(Default)]
pub struct Attempt {
    file: Option<File>,
    pub sent: Sent,
}

/// Removes the records that are past keeping. It looks through them once a day, and not for each task.
fn sweep(dir: &Path) {
    let mark = dir.join("swept");
    if age(&mark).is_none_or(|age| age > SWEEP_EVERY) && fs::write(&mark, "\n").is_ok() {
        remove_older(dir, KEPT_FOR);
    }
}

impl Attempt {
    pub fn begin(context: &Context, task: &Task) -> Result<Self> {
        let Some(id) = &task.message_id else { return Ok(Self::default()) };
        if !context.state_dir.is_absolute() {
            return Err(Error::invalid(
                "a message id must be recorded somewhere",
                "give the context an absolute `state_dir`",
            ));
        }
        let dir = StoreDir::new(context.state_dir.join("sent"));
        dir.create()?;
        sweep(dir.path());
        let path = dir.path().join(Uid::derived(&[id.as_bytes()]).to_string());
        let opened = File::options().create(true).truncate(false).read(true).write(true).open(&path);
        let file =
            opened.and_then(|file| file.lock().map(|()| file)).context(format_args!("lock {}", path.display()))?;
        let project = || {
            format!(
                "{} of {}",
                crate::text::fold(crate::text::trim(task.project.as_deref().unwrap_or_default())),
                context.roster.display()
            )
        };
        let to = task.session_id.clone().unwrap_or_else(project);
        let sent: Sent = serde_json::from_reader(&file).unwrap_or_else(|_| Sent { to: to.clone(), ..Sent::default() });
        // The server knows a message by its id alone, and would add this prompt to the other session's.
        if sent.to != to {
            return Err(Error::conflict(
                format!("{id} was the id of a prompt for another project or session"),
                "give each prompt its own",
            ));
        }
        Ok(Self { file: Some(file), sent })
    }

    pub fn note(&mut self, session: &str, mode: Option<Mode>) -> Result<()> {
        (self.sent.session, self.sent.mode) = (Some(session.into()), mode);
        let json = wire::line(&self.sent);
        let write = |file: &File| {
            file.write_all_at(&json, 0).and_then(|()| file.set_len(json.len() as u64)).and_then(|()| file.sync_all())
        };
        self.file.iter().try_for_each(write).context("record the task's id")
    }
}
