//! Rosters, tasks and the managed server.

use super::{Page, Render, marks};
use crate::api::*;
use crate::delegate::Rosters;
use crate::delegate::managed::ServerStatus;
use crate::text::{count, quote};

impl<T: Render> Render for Sourced<T> {
    fn render(&self, page: &mut Page) {
        self.roster.iter().for_each(|roster| page.styled_line(super::QUIET, format_args!("Roster: {roster}")));
        self.node.iter().for_each(|node| page.styled_line(super::QUIET, format_args!("Node: {node}")));
        self.result.render(page);
    }
}

impl Render for Projects {
    fn render(&self, page: &mut Page) {
        let row = |project: &ProjectView| {
            let state = marks([(!project.exists, "missing"), (project.shared, "shared")]);
            [project.address(), project.path.clone().unwrap_or_default(), state, project.description.clone()]
        };
        page.table(["PROJECT", "PATH", "STATE", "DESCRIPTION"], self.projects.iter().map(row));
        if self.projects.is_empty() {
            page.line("No projects. `bus help roster` shows how to list or share one.");
        }
        for project in self.projects.iter().filter(|project| !project.sessions.is_empty()) {
            page.title(format_args!("Live in {}", project.address()));
            project.sessions.iter().for_each(|session| session.render(page));
        }
        self.problems.iter().for_each(|problem| page.alert(format_args!("Not shown, since {problem}.")));
    }
}

impl Render for Dispatched {
    fn render(&self, page: &mut Page) {
        let Self { session_id: id, project, mode } = self;
        let did = match mode {
            Mode::New => "Started",
            Mode::FollowUp => "Sent a follow-up to",
            Mode::QuestionReply => "Answered the question of",
            Mode::Allowed => "Allowed the request of",
            Mode::Rejected => "Rejected the request of",
            Mode::Aborted => "Aborted",
        };
        page.line(format_args!("{did} {id} in {project}. `bus wait {id}` returns when it ends or needs you."));
    }
}

fn pending(page: &mut Page, session: &str, Pending { request_id, text, questions }: &Pending) {
    let command = format!("bus task --session {session} --request {request_id}");
    if questions.is_empty() {
        page.said("asks permission for", text);
        return page.alert(format_args!(
            "Decide with `{command} --allow` on the project's own machine, or with `--reject` or `--abort`."
        ));
    }
    for Question { question, options, multiple } in questions {
        page.said(if *multiple { "asks (choose any)" } else { "asks" }, question);
        options.iter().for_each(|Choice { label, description }| {
            page.line(format!("  - {} {description}", quote(label)).trim_end())
        });
    }
    page.alert(format_args!("Answer with `{command}{}`, or `--reject`.", " --answer …".repeat(questions.len())));
}

fn diff(page: &mut Page, Diff { source, files }: &Diff) {
    let source = match source {
        _ if files.is_empty() => return page.line("No changes."),
        DiffSource::Session => "from the session's summary",
        DiffSource::Turns => "from its turns, with any edits that others made meanwhile",
        DiffSource::WorkingTree => "from the working tree, so perhaps not the session's own",
    };
    page.title(format_args!("{} changed, {source}", count(files.len(), "file")));
    for FileDiff { file, status, additions, deletions, patch } in files {
        let heading = format!("{file} ({status}, +{additions} -{deletions})");
        match patch {
            Some(patch) => page.said(heading, &format!("\n{patch}")),
            None => page.line(heading),
        }
    }
}

fn heading(page: &mut Page, TaskStatus { session_id, project, title, state, detail, .. }: &TaskStatus) {
    let place = project.as_ref().map(|project| format!(" in {project}")).unwrap_or_default();
    page.line(format!("{session_id}{place}: {state}  {title}").trim_end());
    detail.iter().for_each(|detail| page.said(if *state == TaskState::Running { "note" } else { "cause" }, detail));
}

impl Render for TaskStatus {
    fn render(&self, page: &mut Page) {
        heading(page, self);
        self.pending.iter().for_each(|request| pending(page, &self.session_id, request));
        page.table(["TODO", "STATUS"], self.todos.iter().map(|todo| [todo.content.clone(), todo.status.clone()]));
        self.diff.iter().for_each(|changes| diff(page, changes));
    }
}

impl Render for TaskResult {
    fn render(&self, page: &mut Page) {
        heading(page, &self.status);
        if !self.text.is_empty() {
            page.said("said", &self.text);
        }
        self.status.diff.iter().for_each(|changes| diff(page, changes));
    }
}

impl Render for Waited {
    fn render(&self, page: &mut Page) {
        self.sessions.iter().for_each(|session| session.render(page));
        if self.timed_out {
            page.line("The wait timed out; wait again.");
        }
    }
}

impl Render for Sharing {
    fn render(&self, page: &mut Page) {
        let Self { project, shared, with } = self;
        let whom = if with.is_empty() { "Every member, present and future,".into() } else { with.join(", ") };
        match shared {
            true => page.line(format_args!(
                "{whom} can now run tasks, and so code, in {project}. `bus roster unshare {}` ends that.",
                quote(project)
            )),
            false => page.line(format_args!("{project} is no longer shared.")),
        }
    }
}

impl Render for Rosters {
    fn render(&self, page: &mut Page) {
        if self.rosters.is_empty() {
            page.line("No rosters are registered.");
        }
        let rows = self.rosters.iter().map(|entry| {
            [
                entry.name.clone(),
                entry.path.display().to_string(),
                marks([(entry.default, "default"), (entry.active, "active")]),
            ]
        });
        page.table(["ROSTER", "PATH", "STATE"], rows);
    }
}

impl Render for ServerStatus {
    fn render(&self, page: &mut Page) {
        match self.url.as_ref().zip(self.pid) {
            Some((url, pid)) => {
                page.line(format_args!("The server of {} runs at {url} (process {pid}).", self.roster.display()))
            }
            None => page.line(format_args!("The server of {} is not running.", self.roster.display())),
        }
    }
}

pub fn summaries(page: &mut Page, tasks: &[TaskSummary]) {
    let row = |TaskSummary { session_id, project, node, agent, state, title }| {
        [session_id, format!("{project}@{node}"), agent.unwrap_or_default(), state.to_string(), title]
    };
    page.table(["TASK", "PROJECT", "FOR", "STATE", "TITLE"], tasks.iter().cloned().map(row));
}
