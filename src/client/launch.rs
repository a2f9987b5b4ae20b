//! Connects to a store's node, and starts and stops it.

use std::fs::{File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{Access, access};
use rustix::io::Errno;

use crate::api::wire::{self, Envelope};
use crate::error::Context;
use crate::store::StoreDir;
use crate::{Error, ErrorKind, Result, process};

/// A node that stops first hands on its vote and finishes its requests.
const STOP_PATIENCE: Duration = Duration::from_secs(15);

const STARTS: usize = 3;

pub fn not_joined() -> Error {
    let hint =
        "run `bus join --name NAME` to found a bus here, or `bus join TICKET --name NAME` with a member's ticket";
    Error::new(ErrorKind::NotJoined, "this project is not on a bus", hint)
}

fn shut_out(doing: &str, cause: &dyn std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Denied,
        format!(
            "not allowed to {doing} this clone's node ({cause}); a sandbox or another user's node is the likely cause"
        ),
        "use the MCP tools of `bus mcp`, which run outside the sandbox; or the user can allow sockets in it (for Codex, sandbox_workspace_write.network_access = true)",
    )
}

/// None if no node is listening.
fn connect(store: &StoreDir) -> Result<Option<UnixStream>> {
    match store.socket().and_then(UnixStream::connect) {
        Ok(stream) => Ok(Some(stream)),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(shut_out("connect to", &error)),
        Err(_) => Ok(None),
    }
}

pub fn connect_or_start(store: &StoreDir, program: Option<&Path>) -> Result<UnixStream> {
    if let Some(stream) = connect(store)? {
        return Ok(stream);
    }
    if !store.is_joined() {
        return Err(not_joined());
    }
    if let Err(error @ (Errno::ACCESS | Errno::PERM | Errno::ROFS)) = access(store.path(), Access::WRITE_OK) {
        return Err(shut_out("start", &error));
    }
    // Of many racing commands one starts the node, and the rest find it running.
    let _setup = store.lock_for_setup()?;
    // A node that has just started may close its socket again for a moment, to recover.
    for _ in 0..STARTS {
        if let Some(stream) = connect(store)? {
            return Ok(stream);
        }
        start(store, program)?;
    }
    connect(store)?.ok_or_else(|| died(store))
}

fn died(store: &StoreDir) -> Error {
    Error::new(
        ErrorKind::Failed,
        "this clone's node stopped as it started",
        format!("its log is {}", store.log().display()),
    )
}

fn start(store: &StoreDir, program: Option<&Path>) -> Result<()> {
    let program = program.map_or_else(process::this_program, Path::to_owned);
    process::start_daemon(&program, &["node".as_ref(), store.path().as_ref()]).unwrap_or_else(|| Err(died(store)))
}

fn is_free(lock: &File) -> Result<bool> {
    match lock.try_lock_shared() {
        Ok(()) => lock.unlock().map(|()| true).context("unlock the store"),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error).context("lock the store"),
    }
}

/// Stops the node, of whatever version, and waits until it is gone. False if none was running.
pub fn stop(store: &StoreDir) -> Result<bool> {
    let mut lock = store.node_lock()?;
    let deadline = Instant::now() + STOP_PATIENCE;
    let mut asked = None;
    let mut was_running = false;
    while !is_free(&lock)? {
        was_running = true;
        match &asked {
            None => {
                let request = wire::line(&Envelope::<()> { version: wire::version().into(), stop: true, body: None });
                asked =
                    connect(store)?.filter(|mut stream| stream.write_all(&request).is_ok()).zip(store.socket().ok());
            }
            // Another command has started the next node already.
            Some((_, socket)) if store.socket().is_ok_and(|now| now != *socket) => break,
            Some(_) => {}
        }
        if Instant::now() > deadline {
            let mut pid = String::new();
            lock.read_to_string(&mut pid).ok();
            let hint = format!("end it with `kill -9 {}`; nothing that it acknowledged is lost", pid.trim());
            return Err(Error::new(ErrorKind::Unreachable, "this clone's node does not stop", hint));
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(was_running)
}

/// An older node makes way for this version. A newer one stays, or two versions would take turns for ever.
pub fn replace_older(store: &StoreDir, theirs: &str) -> Result<()> {
    let ours = wire::version();
    if semver::Version::parse(theirs).ok() > semver::Version::parse(ours).ok() {
        let message = format!("this clone's node is bus {theirs}, which is newer than this command ({ours})");
        return Err(Error::new(
            ErrorKind::Version,
            message,
            "use the newer `bus`, or run `bus stop` to go on with this one",
        ));
    }
    stop(store).map(drop)
}
