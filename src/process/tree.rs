//! Other processes: whose children they are, and ending a tree of them.

use std::path::Path;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde::{Deserialize, Serialize};
use sysinfo::{ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System, UpdateKind};

use super::this_program;

/// For processes to end by themselves.
const GRACE: Duration = Duration::from_secs(3);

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
