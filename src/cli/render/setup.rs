//! `guide`, `install-hooks` and `uninstall-hooks`.

use super::{Page, Render};
use crate::edit::Action;
use crate::guide::Guide;
use crate::install::Installed;

impl Render for Guide {
    fn render(&self, page: &mut Page) {
        self.guide.lines().for_each(|line| page.line(line));
    }
}

impl Render for Installed {
    fn render(&self, page: &mut Page) {
        for file in &self.files {
            let [done, planned] = match file.action {
                Action::Create => ["Created", "Would create"],
                Action::Update => ["Updated", "Would update"],
                Action::Remove => ["Removed", "Would remove"],
                Action::Keep => ["Up to date:"; 2],
            };
            page.line(format_args!("{} {}", if self.dry_run { planned } else { done }, file.path));
        }
        if self.files.is_empty() {
            page.line("Nothing of `bus` is installed there.");
        }
        self.notes.iter().for_each(|note| page.alert(note));
    }
}
