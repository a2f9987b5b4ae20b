//! `bus doctor`: checks a clone's set-up, and says how to mend each fault.

mod hooks;
mod mesh;

use std::os::unix::fs::PermissionsExt;

use serde::Serialize;

use crate::api::{GetStatus, Status, Verify};
use crate::delegate::{Context, Lookup, Workspace, managed};
use crate::text::{count, quote};
use crate::{Client, Error, Result};

const FREE_BYTES: u64 = 100 << 20;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    /// Worth knowing, and normal for some.
    Note,
    Problem,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: String,
    pub level: Level,
    pub message: String,
    pub fix: Option<String>,
}

#[derive(Default, Serialize)]
pub struct Diagnosis {
    /// There is no problem.
    pub ok: bool,
    pub findings: Vec<Finding>,
}

/// Adds the findings of one check.
struct Check<'a> {
    name: &'a str,
    findings: &'a mut Vec<Finding>,
}

impl Check<'_> {
    fn add(&mut self, level: Level, message: impl Into<String>, fix: impl Into<String>) {
        let fix = Some(fix.into()).filter(|fix| !fix.is_empty());
        self.findings.push(Finding { check: self.name.into(), level, message: message.into(), fix });
    }

    fn problem(&mut self, message: impl Into<String>, fix: impl Into<String>) {
        self.add(Level::Problem, message, fix);
    }

    fn note(&mut self, message: impl Into<String>, fix: impl Into<String>) {
        self.add(Level::Note, message, fix);
    }
}

impl Diagnosis {
    /// `run` returns what to say if it found nothing.
    fn check(&mut self, name: &str, run: impl FnOnce(&mut Check) -> Result<String>) {
        let (before, mut check) = (self.findings.len(), Check { name, findings: &mut self.findings });
        match run(&mut check) {
            Ok(message) if check.findings.len() == before => check.add(Level::Ok, message, ""),
            Ok(_) => {}
            Err(Error { message, hint, .. }) => check.problem(message, hint),
        }
    }
}

fn store(check: &mut Check, bus: &mut Client, status: &Status) -> Result<String> {
    let path = bus.store().path().to_owned();
    if path.metadata().is_ok_and(|dir| dir.permissions().mode() & 0o077 != 0) {
        check.problem(
            "other users can enter the store, which holds the node's key",
            format!("chmod 700 {}", quote(&path.to_string_lossy())),
        );
    }
    if rustix::fs::statvfs(&path).is_ok_and(|disk| disk.f_bavail.saturating_mul(disk.f_frsize) < FREE_BYTES) {
        check.problem(
            "its disk has under 100 MiB free, and a full one refuses writes",
            format!("free some space; `df -h {}` shows it", quote(&path.to_string_lossy())),
        );
    }
    for aside in &status.node.set_aside {
        check.note("a damaged database was set aside and refilled from the members", format!("rm -r {}", quote(aside)));
    }
    let verified = bus.call(Verify {})?;
    if let Some(first) = verified.problems.first() {
        let fix = format!(
            "with another member in reach, run `bus stop` and move bus.db* out of {}; it is refilled",
            path.display()
        );
        check.problem(format!("the history does not match its signatures: {first}"), fix);
    }
    Ok(format!("{} verified", count(verified.verified as usize, "record")))
}

fn roster(check: &mut Check, context: Result<Option<Context>>) -> Result<String> {
    let Some(context) = context? else { return Ok("there is none, and only delegating tasks needs one".into()) };
    let workspace = Workspace::open(context.clone())?;
    for missing in workspace.roster().projects.iter().filter_map(|project| project.require_directory().err()) {
        check.problem(missing.message, missing.hint);
    }
    let is_started_on_demand = workspace.roster().server.managed.is_some() && !managed::status(&context)?.running;
    if !is_started_on_demand {
        workspace.check_server()?;
    }
    let server = if is_started_on_demand { "starts with the first task" } else { "answers" };
    Ok(format!(
        "{} has {}, and its server {server}",
        context.roster.display(),
        count(workspace.roster().projects.len(), "project")
    ))
}

pub fn examine(bus: &mut Client) -> Diagnosis {
    let context = Lookup { dir: bus.project().cwd().into(), ..Lookup::default() }.context();
    let (mut diagnosis, mut status) = (Diagnosis::default(), None);
    diagnosis.check("node", |check| {
        if !bus.is_joined() && context.as_ref().is_ok_and(Option::is_some) {
            return Ok("this project is on no bus, and delegating on one machine needs none".into());
        }
        let Status { node, bus: id, .. } = status.insert(bus.call(GetStatus::default())?);
        bus.mesh_file_warning().into_iter().for_each(|warning| check.problem(warning.message, warning.hint));
        Ok(format!("{} runs as process {}, on bus {}", node.id.short(), node.pid, id.id))
    });
    if let Some(status) = &status {
        diagnosis.check("store", |check| store(check, bus, status));
        diagnosis.check("versions", |check| Ok(mesh::versions(check, status)));
        diagnosis.check("quorum", |check| mesh::quorum(check, bus));
        diagnosis.check("reach", |check| mesh::reach(check, bus));
        diagnosis.check("clocks", |check| mesh::clocks(check, bus));
    }
    hooks::examine(&mut diagnosis, bus.project());
    diagnosis.check("roster", |check| roster(check, context));
    Diagnosis { ok: diagnosis.findings.iter().all(|finding| finding.level != Level::Problem), ..diagnosis }
}
