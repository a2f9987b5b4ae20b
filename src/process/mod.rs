//! This process: its program, its start as a daemon, its signals and its memory.

mod tree;

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use futures::future::{FutureExt, select_all};
use rustix::fs::{Mode, RawMode};
use tokio::signal::unix::{SignalKind, signal};

pub use tree::{Process, Tree, adopt_orphans, parent_of};

use crate::client::IDENTITY_VARIABLES;
use crate::error::Context;
use crate::{Error, ErrorKind};

/// The user's own, where this process has set another.
static UMASK: OnceLock<Mode> = OnceLock::new();

/// A long-lived process's own file may have been replaced by an upgrade.
pub fn this_program() -> PathBuf {
    std::env::current_exe().ok().filter(|this| this.exists()).unwrap_or_else(|| "bus".into())
}

pub fn keep_files_private() {
    UMASK.get_or_init(|| rustix::process::umask(Mode::from_raw_mode(0o077)));
}

/// For a child that writes the user's files.
pub fn users_umask() -> Option<RawMode> {
    UMASK.get().map(|mask| mask.as_raw_mode())
}

/// Starts `program`, which must [`detach`], and returns its word on how that went: none if it died first.
///
/// A shell starts it and exits, so that it is nobody's child. OpenCode ends all that descends from an MCP server.
pub fn start_daemon(program: &Path, arguments: &[&OsStr]) -> Option<crate::Result<()>> {
    let mut command = Command::new("/bin/sh");
    command.args(["-c", r#"command -v "$1" > /dev/null || exit; "$@" &"#, "sh"]).arg(program).args(arguments);
    // It serves every agent, and its own children are agents of their own.
    IDENTITY_VARIABLES.iter().fold(&mut command, |command, name| command.env_remove(name));
    let shell = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
    let started = shell.and_then(|mut shell| Ok((shell.stdout.take(), shell.wait()?.success())));
    let Ok((Some(report), true)) = started else {
        let message = format!("cannot start {}", program.display());
        return Some(Err(Error::new(ErrorKind::Failed, message, "install `bus` and put it on PATH")));
    };
    serde_json::from_str(&BufReader::new(report).lines().next()?.ok()?).ok()
}

/// Lets go of the starter's terminal, directory and descriptors. It must come before this process opens anything.
/// The result tells the starter, on stdout, how the start went, and then closes that too.
pub fn detach() -> impl Fn(crate::Result<()>) + Copy {
    // SAFETY: nothing in this process has opened a descriptor yet, so all those above stderr are
    // the starter's. Holding one would keep its pipes, or its locks, open for as long as this runs.
    #[allow(unsafe_code)]
    unsafe {
        close_fds::close_open_fds(3, &[]);
    }
    rustix::process::setsid().ok();
    std::env::set_current_dir("/").ok();
    |outcome| {
        std::io::stdout().write_all(&crate::api::wire::line(&outcome)).ok();
        std::fs::File::options().write(true).open("/dev/null").map(rustix::stdio::dup2_stdout).ok();
    }
}

/// Listens for SIGTERM, SIGINT and those `also` given, from now on. The future names the first that comes.
pub fn end_signal(also: &[SignalKind]) -> crate::Result<impl Future<Output = SignalKind> + Unpin + use<>> {
    let listen = |kind: &SignalKind| {
        let (kind, mut signal) = (*kind, signal(*kind).context("listen for signals")?);
        Ok(Box::pin(async move { signal.recv().map(|_| kind).await }))
    };
    let always = [SignalKind::terminate(), SignalKind::interrupt()];
    let listening = always.iter().chain(also).map(listen);
    Ok(select_all(listening.collect::<crate::Result<Vec<_>>>()?).map(|(kind, ..)| kind))
}

/// Keeps glibc from raising its thresholds after each large buffer, until it holds on to 64 MB for every thread.
pub fn keep_memory_lean() {
    // SAFETY: it takes no pointer, and only sets two of the allocator's numbers.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code)]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
    }
}

/// Gives the system back the memory that has been freed. glibc would keep it.
pub fn release_free_memory() {
    // SAFETY: it takes no pointer, and may be called at any time from any thread.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code)]
    unsafe {
        libc::malloc_trim(0);
    }
}
