//! The first page of help, grouped by task, and what is made from the command line's definition: completions and a man page.

use std::fmt::Write;

use anstyle::Style;
use clap::CommandFactory;
use clap_mangen::Man;

use super::args::Cli;

const GROUPS: [(&str, &str); 9] = [
    ("Start here", "demo join invite install-hooks guide"),
    ("See what goes on", "sync wait status peers ui"),
    ("Take work", "claim claims unclaim lock unlock locks done leave"),
    ("Talk", "say reply resolve decide thread chat board"),
    ("Hand work over", "handoff capsule accept reject takeover"),
    ("Delegate to other projects", "roster task result registry server"),
    ("Look back", "log search events archive import"),
    ("Run and connect", "doctor serve stop relay net service"),
    ("For programs", "mcp hook uninstall-hooks schema completions man"),
];

const EXAMPLES: &str = "  bus join --name alice                      found a bus here, or join the repository's
  bus join TICKET --name bob                 join with a ticket from `bus invite`
  bus claim auth --scope src/auth/           take a piece of work
  bus lock src/auth/login.rs --wait          hold a file, queueing if need be
  bus say alice 'Which schema?' --blocking   ask, then `bus wait` for the answer
  bus handoff bob auth --next 'test it' --patch

`bus help COMMAND` shows a command's options.";

/// Clap has one list of commands, so the groups are written into the template. Only help pays for this.
pub fn grouped() -> clap::Command {
    let (command, heading) = (Cli::command(), Style::new().bold().underline());
    let mut template = String::from("{about}\n\n{usage-heading} {usage}\n");
    for (title, names) in GROUPS {
        writeln!(template, "\n{heading}{title}:{heading:#}").ok();
        for listed in names.split(' ').filter_map(|name| command.find_subcommand(name)) {
            writeln!(template, "  {:17}{}", listed.get_name(), listed.get_about().cloned().unwrap_or_default()).ok();
        }
    }
    write!(
        template,
        "\n{heading}Options:{heading:#}\n{{options}}\n\n{heading}Examples:{heading:#}\n{EXAMPLES}{{after-help}}"
    )
    .ok();
    command.help_template(template)
}

pub fn completions(shell: clap_complete::Shell) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "bus", &mut script);
    script
}

fn describe(command: &clap::Command, page: &mut Vec<u8>) -> std::io::Result<()> {
    for inner in command.get_subcommands().filter(|inner| !inner.is_hide_set() && inner.get_name() != "help") {
        let own = inner.clone().mut_args(|arg| {
            if arg.is_global_set() && command.get_arguments().any(|outer| outer.get_id() == arg.get_id())
                || arg.get_id() == "help"
            {
                arg.hide(true)
            } else {
                arg
            }
        });
        let (man, mut text) = (Man::new(own), Vec::new());
        man.render_synopsis_section(&mut text)?;
        man.render_description_section(&mut text)?;
        man.render_options_section(&mut text)?;
        let text = String::from_utf8_lossy(&text)
            .replace(".SH SYNOPSIS", &format!(".SS \"{}\"", inner.get_bin_name().unwrap_or_default()));
        page.extend(text.replace(".SH DESCRIPTION", ".PP").replace(".SH OPTIONS\n", "").bytes());
        describe(inner, page)?;
    }
    Ok(())
}

/// One page for all the commands.
pub fn man_page() -> Vec<u8> {
    let (mut command, mut page) = (Cli::command(), Vec::new());
    command.build();
    let man = Man::new(command.clone());
    let sections =
        [Man::render_title, Man::render_name_section, Man::render_synopsis_section, Man::render_options_section];
    let written = sections.into_iter().try_for_each(|section| section(&man, &mut page)).and_then(|()| {
        page.extend(b".SH COMMANDS\n");
        describe(&command, &mut page).and_then(|()| man.render_extra_section(&mut page))
    });
    written.map(|()| page).expect("writing to memory does not fail")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_is_in_one_group() {
        let command = Cli::command();
        let mut shown: Vec<&str> =
            command.get_subcommands().filter(|inner| !inner.is_hide_set()).map(clap::Command::get_name).collect();
        let mut grouped: Vec<&str> = GROUPS.iter().flat_map(|(_, names)| names.split(' ')).collect();
        [&mut shown, &mut grouped].into_iter().for_each(|names| names.sort_unstable());
        assert_eq!(shown, grouped);
    }
}
