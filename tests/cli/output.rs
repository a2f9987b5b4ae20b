//! Snapshots of help and output. `INSTA_UPDATE=always cargo test` rewrites them for review.

use std::fmt::Write;

use crate::support::{Site, World};

/// The help of a command, followed by that of each command that it lists.
fn reference(site: &Site, path: &[&str], page: &mut String) {
    let help = site.ok(&[path, &["--help"]].concat());
    let own = if path.is_empty() { &help } else { help.split("\nGlobal options:").next().unwrap() };
    writeln!(page, "\n## {}\n\n```text\n{}\n```", [&["bus"], path].concat().join(" "), own.trim_end()).unwrap();
    let sections = help.split("\n\n").filter(|section| match path {
        [] => {
            section.contains(":\n  ")
                && !["Options", "Global", "Examples"].iter().any(|other| section.starts_with(other))
        }
        _ => section.starts_with("Commands:"),
    });
    let listed = sections.flat_map(|section| section.lines().skip(1)).filter_map(|line| line.split_whitespace().next());
    listed.filter(|name| *name != "help").for_each(|name| reference(site, &[path, &[name]].concat(), page));
}

#[test]
fn the_command_reference_is_the_help() {
    let mut page = String::from(
        "# Command reference\n\nThis is the output of `bus help`. [Interface](interface.md) has the rules that all commands share.\n",
    );
    reference(&World::new().site("home"), &[], &mut page);
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/commands.md");
    if std::env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
        std::fs::write(path, &page).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == page,
        "docs/commands.md is out of date; run the tests with INSTA_UPDATE=always"
    );
}

const DAY: &str = "
    alice claim auth --note 迁移登录 --scope src/auth/
    小明 claim auth
    小明 claim 文档 --scope src/ --status blocked --waiting-on auth
    alice lock src/auth/ --note refactoring
    小明 lock 文档/说明.md -r 1:20 --shared
    小明 lock src/auth/login.rs
    小明 lock src/auth/login.rs --wait --timeout 0
    alice claims
    alice locks
    小明 say alice JWT还是session? --blocking
    小明 say all good-morning-@alice
    小明 board add Rules test-first
    小明 done tidied --files README.md --detail nothing-much
    alice sync
    alice reply t1 JWT
    小明 thread t1
    小明 resolve t1 JWT
    alice board
    alice chat
    alice log
    alice log c1
    alice search jwt
    alice handoff 小明 auth --next write-tests --state half --blockers ci,review
    小明 capsule h1
    小明 accept h1
    小明 wait
    alice takeover auth --reason urgent
    alice unlock --all
    alice unclaim auth
    小明 leave
    alice status
    alice events --all
    alice --json claims
    alice --json unlock nothing
    alice --json lock
";

#[test]
fn a_working_day_reads_well() {
    let world = World::new();
    let [site, _] = world.agents(["alice", "小明"]);
    let mut transcript = String::new();
    for line in DAY.trim().lines().map(str::trim) {
        let ran = site.run(&[&["--as"], &line.split(' ').collect::<Vec<_>>()[..]].concat());
        let code = if ran.code == 0 { String::new() } else { format!("[exit {}]\n", ran.code) };
        writeln!(transcript, "$ {line}\n{}{}{code}", ran.out, ran.err).unwrap();
    }
    let filters = vec![
        (r"\d\d-\d\d \d\d:\d\d(:\d\d)?", "[time]"),
        (r"\b[0-9a-f]{8,32}\b", "[id]"),
        (r"\b(15m|14m\d\ds|30m|29m\d\ds) *", "[lease] "),
        (r"LEFT +", "LEFT "),
        (r"process \d+", "process [pid]"),
        (r"(name|host)=\S+-shared", "$1=[node]"),
        (r"\S+-shared +", "[node] "),
        (r"NAME +RANK", "NAME RANK"),
        (r#"token(=|":)\d+"#, "token$1[n]"),
        (r"\((sent|delivered)\)", "([not read])"),
        (r"seen \d+s ago", "seen [n]s ago"),
    ];
    insta::with_settings!({ filters => filters, omit_expression => true }, { insta::assert_snapshot!(transcript) });
}

#[test]
fn colour_is_for_terminals_only() {
    let world = World::new();
    let [alice] = world.agents(["alice"]);
    assert!(!alice.ok(&["peers"]).contains('\u{1b}'));
    assert!(alice.with("CLICOLOR_FORCE", "1").ok(&["peers"]).contains('\u{1b}'));
}
