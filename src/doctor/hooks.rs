//! Whether each agent CLI has our hooks, runs them, and runs this `bus`.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use super::{Check, Diagnosis};
use crate::Result;
use crate::edit::Action;
use crate::guide::Language;
use crate::hook::Cli;
use crate::install::{self, Options, Scope};
use crate::process::{Process, Tree};
use crate::project::Project;

const CODEX_PATIENCE: Duration = Duration::from_secs(10);

pub fn examine(diagnosis: &mut Diagnosis, project: &Project) {
    let Some(home) = std::env::home_dir() else { return };
    let clis = install::present(project, &home);
    for cli in &clis {
        diagnosis.check(cli.name(), |check| hooks(check, *cli, project, &home));
    }
    if clis.iter().any(|cli| *cli != Cli::Git) {
        diagnosis.check("path", |check| {
            let (this, first) = (crate::process::this_program(), install::on_path("bus").next());
            if first.as_ref().and_then(|first| first.canonicalize().ok()) != this.canonicalize().ok() {
                let found = first.map_or("`bus` is not on PATH, where agents look for it".into(), |first| {
                    format!("agents run another `bus`, {}", first.display())
                });
                check.problem(found, format!("put {} first on PATH", this.parent().unwrap_or(&this).display()));
            }
            Ok("agents run this `bus`".into())
        });
    }
}

fn hooks(check: &mut Check, cli: Cli, project: &Project, home: &Path) -> Result<String> {
    let plan = |scope, language, removes| {
        install::run(project, Options { cli: Some(cli), scope, language, removes, dry_run: true })
    };
    let scopes = if matches!(cli, Cli::Git | Cli::Kimi) { &[None][..] } else { &[None, Some(Scope::Project)] };
    let mut is_installed = false;
    for scope in scopes.iter().copied() {
        if plan(scope, Language::En, true)?.files.is_empty() {
            continue;
        }
        is_installed = true;
        let outdated =
            |language| Ok(plan(scope, language, false)?.files.into_iter().find(|file| file.action != Action::Keep));
        if let [Some(file), Some(_)] =
            [Language::En, Language::Zh].map(outdated).into_iter().collect::<Result<Vec<_>>>()?.as_slice()
        {
            let fix =
                format!("bus install-hooks {}{}", cli.name(), if scope.is_some() { " --scope project" } else { "" });
            check.problem(format!("{} lacks an entry, is out of date, or runs another `bus`", file.path), fix);
        }
    }
    let settings = |path: &Path| {
        std::fs::read_to_string(path).ok().and_then(|text| crate::text::trim(&text).parse().ok()).unwrap_or(Value::Null)
    };
    let (dir, folders) =
        (install::global_dir(cli, home), || project.root().ancestors().map(|dir| dir.to_str().unwrap_or_default()));
    let is_trusted = match cli {
        _ if !is_installed => {
            let level = if cli == Cli::Git { super::Level::Note } else { super::Level::Problem };
            check.add(
                level,
                "its hooks are not installed, so nothing keeps it off others' locks",
                format!("bus install-hooks {}", cli.name()),
            );
            true
        }
        Cli::Claude => {
            let files = [
                dir.join("settings.json"),
                project.root().join(".claude/settings.json"),
                project.root().join(".claude/settings.local.json"),
            ];
            for file in files.iter().filter(|file| settings(file)["disableAllHooks"] == true) {
                check.problem(
                    "all its hooks are switched off",
                    format!("remove disableAllHooks from {}", file.display()),
                );
            }
            let own = settings(&install::claude_state(home));
            folders().any(|folder| own["projects"][folder]["hasTrustDialogAccepted"] == true)
        }
        Cli::Gemini => {
            let rules = settings(&dir.join("trustedFolders.json"));
            let trusts_parent = |(folder, rule): (&String, &Value)| {
                rule == "TRUST_PARENT"
                    && Path::new(folder).parent().is_some_and(|parent| project.root().starts_with(parent))
            };
            folders().any(|folder| rules[folder] == "TRUST_FOLDER")
                || rules.as_object().is_some_and(|rules| rules.iter().any(trusts_parent))
        }
        Cli::Codex => {
            match codex_hooks(project.root()) {
                Some(hooks)
                    if !hooks.is_empty()
                        && hooks.iter().all(|hook| hook["trustStatus"] == "trusted" && hook["enabled"] != false) => {}
                Some(_) => {
                    check.problem("it skips the hooks, which you have not trusted", "start `codex` here and run /hooks")
                }
                None => check.note(
                    "`codex app-server` did not say whether the hooks are trusted",
                    "start `codex` here and run /hooks",
                ),
            }
            true
        }
        Cli::Kimi => {
            return Ok("its hooks are installed and run this `bus`; it asks for trust in a folder itself".into());
        }
        _ => true,
    };
    if !is_trusted {
        check.note(
            "it runs no hook until this folder is trusted",
            format!("start `{}` here, and answer its question", cli.name()),
        );
    }
    Ok("its hooks are installed and run this `bus`".into())
}

/// Our hooks as Codex sees them. Only Codex can say whether its record of trust still fits each.
fn codex_hooks(root: &Path) -> Option<Vec<Value>> {
    let mut command = Command::new("codex");
    command
        .arg("app-server")
        .current_dir(root)
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let mut server = command.spawn().ok()?;
    let (output, (sender, answer)) = (server.stdout.take()?, std::sync::mpsc::channel());
    let hello = json!({ "id": 1, "method": "initialize", "params": { "clientInfo": { "name": "bus", "version": crate::api::wire::version() } } });
    let list = json!({ "id": 2, "method": "hooks/list", "params": { "cwds": [root.to_string_lossy()] } });
    writeln!(server.stdin.as_ref()?, "{hello}\n{}\n{list}", json!({ "method": "initialized" })).ok();
    let mut answers =
        BufReader::new(output).lines().map_while(std::io::Result::ok).filter_map(|line| line.parse::<Value>().ok());
    std::thread::spawn(move || sender.send(answers.find(|answer| answer["id"] == 2)));
    let listed = answer.recv_timeout(CODEX_PATIENCE).ok().flatten();
    Tree::of(Process::of(server.id())).end();
    server.wait().ok();
    let is_ours = |hook: &&Value| hook["command"].as_str().is_some_and(install::is_our_hook);
    Some(listed?["result"]["data"][0]["hooks"].as_array()?.iter().filter(is_ours).cloned().collect())
}
