//! A server that `bus` runs for a roster: finding it, starting it and stopping it.
//!
//! A supervisor process holds a lock for as long as the server lives, so a record without the lock is stale.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use super::endpoint::Endpoint;
use super::{Context, Credentials, Managed, Roster};
use crate::api::Uid;
use crate::process::{Process, Tree, start_daemon, users_umask};
use crate::store::{StoreDir, read_json};
use crate::{Error, ErrorKind, Result};

const STOP_PATIENCE: Duration = Duration::from_secs(15);

#[derive(Clone, Debug, Serialize)]
pub struct ServerStatus {
    pub running: bool,
    pub url: Option<String>,
    pub pid: Option<u32>,
    pub roster: PathBuf,
    pub log: PathBuf,
}

/// The discovery file. It has no `url` until the server is ready.
#[derive(Serialize, Deserialize)]
pub(super) struct Discovery {
    pub url: Option<String>,
    pub password: String,
    pub server: Process,
    pub supervisor: u32,
}

impl Discovery {
    pub(super) fn endpoint(&self) -> Option<Result<Endpoint>> {
        let credentials = Credentials { username: "opencode".into(), password: self.password.clone() };
        self.url.as_ref().map(|url| Endpoint::new(url, Some(&credentials)))
    }
}

/// The private directory of one roster's server. It has a store's locks.
pub(super) struct Home(pub StoreDir);

impl Home {
    pub fn of(Context { roster, state_dir, .. }: &Context) -> Result<Self> {
        let roster = roster.canonicalize().unwrap_or_else(|_| roster.clone());
        let dir = StoreDir::new(
            state_dir.join("servers").join(Uid::derived(&[roster.as_os_str().as_encoded_bytes()]).to_string()),
        );
        if !dir.path().exists() {
            dir.create()?;
        }
        Ok(Self(dir))
    }

    pub fn discovery(&self) -> PathBuf {
        self.0.path().join("discovery.json")
    }

    pub fn log(&self) -> PathBuf {
        self.0.path().join("server.log")
    }

    fn is_supervised(&self) -> Result<bool> {
        Ok(self.0.node_lock()?.try_lock_shared().is_err())
    }

    fn running(&self) -> Result<Option<Discovery>> {
        let is_up = |found: &Discovery| found.url.is_some() && found.server.is_alive();
        Ok(if self.is_supervised()? { read_json(&self.discovery())?.filter(is_up) } else { None })
    }

    /// Ends what a supervisor that was killed left behind. The caller holds the supervisor's lock.
    pub fn heal(&self) -> bool {
        let left = read_json::<Discovery>(&self.discovery()).ok().flatten().filter(|left| left.server.is_alive());
        left.iter().for_each(|left| Tree::of(left.server).end());
        fs::remove_file(self.discovery()).ok();
        left.is_some()
    }

    /// Waits for the supervisor's lock, which a caller that only looks also holds for an instant.
    pub fn lock(&self, patience: Duration) -> Result<Option<File>> {
        let (lock, started) = (self.0.node_lock()?, Instant::now());
        while lock.try_lock().is_err() {
            if started.elapsed() > patience {
                return Ok(None);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(Some(lock))
    }
}

pub(super) fn settings(context: &Context) -> Result<Managed> {
    Roster::read(&context.roster, &context.home)?.server.managed.ok_or_else(|| {
        let message = format!("{} attaches to a server that you run yourself", context.roster.display());
        Error::invalid(message, "to have `bus` run it, replace `baseUrl` with \"managed\": {}")
    })
}

fn launch(context: &Context, home: &Home) -> Result<Discovery> {
    if let Some(running) = home.running()? {
        return Ok(running);
    }
    let Some(starter) = &context.starter else {
        let hint = format!(
            "run `bus server start --config {}`, or set SPACE_BUS_MCP_SPAWN=1 for `bus mcp`",
            crate::text::quote(&context.roster.to_string_lossy())
        );
        return Err(Error::new(ErrorKind::Unreachable, "the roster's managed server is not running", hint));
    };
    // Of many racing callers one starts it, and the rest find it running.
    let _setup = home.0.lock_for_setup()?;
    let died = || {
        Error::new(
            ErrorKind::Failed,
            "the managed server stopped as it started",
            format!("its log is {}", home.log().display()),
        )
    };
    if home.running()?.is_none() {
        let (Context { roster, home: user, state_dir, .. }, umask) =
            (context, users_umask().map(|mask| mask.to_string()));
        let arguments = ["supervise".as_ref(), roster.as_os_str(), user.as_os_str(), state_dir.as_os_str()];
        let arguments: Vec<_> = arguments.into_iter().chain(umask.as_ref().map(AsRef::as_ref)).collect();
        let report = start_daemon(starter, &arguments).ok_or_else(died)?;
        // One that was started in the foreground may have won.
        report.or_else(|error| home.running()?.map(drop).ok_or(error))?;
    }
    home.running()?.ok_or_else(died)
}

pub(super) fn attach_or_start(context: &Context) -> Result<Endpoint> {
    launch(context, &Home::of(context)?)?.endpoint().expect("a running server has its address")
}

pub fn status(context: &Context) -> Result<ServerStatus> {
    let home = settings(context).and_then(|_| Home::of(context))?;
    let (url, pid) = home.running()?.map_or((None, None), |running| (running.url, Some(running.server.pid)));
    Ok(ServerStatus { running: url.is_some(), url, pid, roster: context.roster.clone(), log: home.log() })
}

/// Starts it in the background, unless it is running.
pub fn start(context: &Context) -> Result<ServerStatus> {
    settings(context).and_then(|_| attach_or_start(context)).and_then(|_| status(context))
}

/// Ends it and its children. False if it was not running. The roster is not read, so a broken one does not matter.
pub fn stop(context: &Context) -> Result<bool> {
    let home = Home::of(context)?;
    let (_setup, was_supervised) = (home.0.lock_for_setup()?, home.is_supervised()?);
    let supervisor = read_json::<Discovery>(&home.discovery())
        .ok()
        .flatten()
        .filter(|_| was_supervised)
        .map(|found| found.supervisor);
    if let Some(pid) = supervisor.and_then(|pid| Pid::from_raw(pid.try_into().ok()?)) {
        kill_process(pid, Signal::TERM).ok();
    }
    let stuck = || {
        Error::new(
            ErrorKind::Unreachable,
            "the managed server does not stop",
            format!("its log is {}", home.log().display()),
        )
    };
    let _lock = home.lock(STOP_PATIENCE)?.ok_or_else(stuck)?;
    Ok(home.heal() || was_supervised)
}
