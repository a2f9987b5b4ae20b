//! Other processes of this machine: whose children they are, and ending a tree of them.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde::{Deserialize, Serialize};
use sysinfo::{ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System};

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

/// Ends the group that `leader` leads, and its descendants in other groups, as the server's shell commands are.
pub fn end_tree(leader: Process) {
    let (all, mut tree, mut next) = (processes(ProcessesToUpdate::All), vec![leader], 0);
    while let Some(parent) = tree.get(next).map(|parent| parent.pid) {
        tree.extend(all.iter().filter(|(_, its)| *its == Some(parent)).map(|(child, _)| *child));
        next += 1;
    }
    for signal in [Signal::TERM, Signal::KILL] {
        leader.id().map(|group| kill_process_group(group, signal));
        tree.iter().filter(|process| process.is_alive()).filter_map(|process| process.id()).for_each(|pid| {
            kill_process(pid, signal).ok();
        });
        let sent = Instant::now();
        while sent.elapsed() < GRACE && tree.iter().any(|process| process.is_alive()) {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
