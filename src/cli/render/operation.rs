//! `ui`, `demo`, `doctor` and `service`.

use serde::Serialize;

use super::{ALERT, Page, QUIET, Render, SPEAKER, TITLE};
use crate::demo::Beat;
use crate::doctor::{Diagnosis, Finding, Level};
use crate::service::ServiceStatus;
use crate::text::count;

#[derive(Serialize)]
pub struct Opened {
    pub url: String,
    pub person: String,
}

#[derive(Default, Serialize)]
pub struct Told {
    pub story: Vec<Beat>,
    pub url: Option<String>,
}

impl Render for Opened {
    fn render(&self, page: &mut Page) {
        page.line(&self.url);
        page.styled_line(
            QUIET,
            format_args!("Whoever opens that link acts as {}, a person on this bus. Ctrl-C ends it.", self.person),
        );
    }
}

impl Render for Beat {
    fn render(&self, page: &mut Page) {
        match self {
            Self::Scene(title) => {
                page.line("");
                page.styled_line(TITLE, format_args!("== {title}"));
            }
            Self::Remark(text) => page.styled_line(QUIET, format_args!("# {text}")),
            Self::Command { agent, line, exit_code, output } => {
                page.styled_line(SPEAKER, format_args!("{agent}$ {line}"));
                output.lines().for_each(|line| page.line(format!("  {line}").trim_end()));
                (*exit_code != 0).then(|| page.alert(format_args!("  [exit {exit_code}]")));
            }
            Self::Page { url } => {
                page.line("");
                page.line(format_args!("The page is at {url}"));
                page.styled_line(QUIET, "Ctrl-C ends the demo.");
            }
        }
    }
}

impl Render for Told {
    fn render(&self, page: &mut Page) {
        self.story.iter().for_each(|beat| beat.render(page));
    }
}

impl Render for Diagnosis {
    fn render(&self, page: &mut Page) {
        for Finding { check, level, message, fix } in &self.findings {
            let (style, word) = [(QUIET, "ok"), (TITLE, "note"), (ALERT, "PROBLEM")][*level as usize];
            page.styled(style, format_args!("{word:8}"));
            page.line(format_args!("{check:10}{message}"));
            fix.iter().for_each(|fix| page.line(format_args!("{:18}fix: {fix}", "")));
        }
        match self.findings.iter().filter(|finding| finding.level == Level::Problem).count() {
            0 => page.title("All is well."),
            problems => page.title(format_args!("{}.", count(problems, "problem"))),
        }
    }
}

impl Render for ServiceStatus {
    fn render(&self, page: &mut Page) {
        let Self { name, file, installed, running, notes } = self;
        match (installed, running) {
            (false, _) => page.line(format_args!("{name} is not installed.")),
            (_, true) => page.line(format_args!("{name} is running, from {}.", file.display())),
            _ => page.line(format_args!(
                "{name} is installed in {}, and not running. `bus service install` starts it again.",
                file.display()
            )),
        }
        notes.iter().for_each(|note| page.line(format_args!("Note: {note}.")));
    }
}
