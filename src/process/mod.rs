//! Processes: detaching this one, finding whose children others are, and ending a tree of them.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, RawMode};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde::{Deserialize, Serialize};
use sysinfo::{ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System, UpdateKind};

use crate::client::IDENTITY_VARIABLES;
use crate::{Error, ErrorKind};

/// For processes to end by themselves.
const GRACE: Duration = Duration::from_secs(3);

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

/// With its start time, so that a reused id is not taken for it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    started: u64,
}

/// Those that live, each with its parent.
fn processes(which: ProcessesToUpdate) -> Vec<(Process, Option<u32>)> {
    let mut system = System::new();
    system.refresh_processes_specifics(which, true, ProcessRefreshKind::nothing().without_tasks());
    let living = system.processes().values().filter(|process| process.status() != ProcessStatus::Zombie);
    living
        .map(|process| {
            (
                Process { pid: process.pid().as_u32(), started: process.start_time() },
                process.parent().map(|pid| pid.as_u32()),
            )
        })
        .collect()
}

pub fn parent_of(pid: u32) -> Option<u32> {
    processes(ProcessesToUpdate::Some(&[sysinfo::Pid::from_u32(pid)])).pop()?.1
}

impl Process {
    /// One that has ended already is never alive.
    pub fn of(pid: u32) -> Self {
        Self::find(pid).unwrap_or(Self { pid, started: 0 })
    }

    fn find(pid: u32) -> Option<Self> {
        processes(ProcessesToUpdate::Some(&[sysinfo::Pid::from_u32(pid)])).pop().map(|(process, _)| process)
    }

    pub fn is_alive(self) -> bool {
        // The start time is counted from the boot time, which moves a little as the clock is set.
        Self::find(self.pid).is_some_and(|now| now.started.abs_diff(self.started) <= 2)
    }

    fn id(self) -> Option<Pid> {
        Pid::from_raw(self.pid.try_into().ok()?)
    }
}

/// A process that leads a group, and its descendants, which may be in other groups, as a server's shell commands are.
pub struct Tree {
    leader: Process,
    members: Vec<Process>,
    adopter: Option<u32>,
}

/// A node or a supervisor that happened to be started from inside a tree has a life of its own.
fn is_our_daemon(pid: u32) -> bool {
    let (mut system, pid) = (System::new(), sysinfo::Pid::from_u32(pid));
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[pid]),
        true,
        ProcessRefreshKind::nothing().with_cmd(UpdateKind::Always),
    );
    let is_ours = |program| Path::new(program).file_name() == this_program().file_name();
    matches!(system.process(pid).map(|process| process.cmd()), Some([program, job, ..]) if is_ours(program) && (job == "node" || job == "supervise"))
}

/// On Linux, makes this process the parent of its descendants' orphans, so that a [`Tree`] still finds them.
pub fn adopt_orphans() {
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(rustix::process::getpid())).ok();
}

impl Tree {
    /// For a process all of whose children are the leader and the orphans that it adopted.
    pub fn with_adopted(leader: Process) -> Self {
        Self { adopter: Some(std::process::id()), ..Self::of(leader) }
    }

    pub fn of(leader: Process) -> Self {
        Self { leader, members: vec![leader], adopter: None }
    }

    /// Notes the present descendants, which cannot be told from strangers once their parent has died.
    pub fn update(&mut self) {
        let (all, mut next) = (processes(ProcessesToUpdate::All), 0);
        self.members.retain(|member| member.is_alive());
        while let Some(parent) =
            { self.adopter.into_iter().chain(self.members.iter().map(|member| member.pid)).nth(next) }
        {
            let is_new = |child: &Process| {
                self.members.iter().all(|member| member.pid != child.pid) && !is_our_daemon(child.pid)
            };
            let children: Vec<Process> = all
                .iter()
                .filter(|(child, its)| *its == Some(parent) && is_new(child))
                .map(|(child, _)| *child)
                .collect();
            self.members.extend(children);
            next += 1;
        }
    }

    pub fn end(mut self) {
        for signal in [Signal::TERM, Signal::KILL] {
            self.update();
            self.leader.id().map(|group| kill_process_group(group, signal));
            for pid in self.members.iter().filter_map(|member| member.id()) {
                kill_process(pid, signal).ok();
            }
            let sent = Instant::now();
            while sent.elapsed() < GRACE && self.members.iter().any(|member| member.is_alive()) {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
    }
}
