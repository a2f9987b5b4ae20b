//! Where each agent CLI keeps its hooks, MCP servers and skills, and what ours are.

use std::env;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::json::{self, Dialect};
use super::{Installer, Scope, toml};
use crate::Result;
use crate::guide::Guide;
use crate::hook::Cli;
use crate::text::quote;

/// In seconds. The hook answers within 2 by itself; this is for a machine under load.
const TIMEOUT: i64 = 10;
/// In seconds: how long an idle Claude Code session can still be woken.
const WAITER_TIMEOUT: i64 = 7 * 24 * 3600;
const EVENTS: [&str; 6] = ["SessionStart", "UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop", "SessionEnd"];
const GEMINI_EVENTS: [&str; 6] = ["SessionStart", "BeforeAgent", "BeforeTool", "AfterTool", "AfterAgent", "SessionEnd"];
/// How a file that is wholly ours is known.
const MARK: &str = "Written by `bus install-hooks`, which replaces this file.";
const SKILL_PURPOSE: &str = "How to share a repository with other coding agents through the bus. \
    Use in a project with .bus/mesh.json, when an edit is blocked by a lock, or when a message from the bus arrives.";

fn directory(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|dir| !dir.is_empty()).map(Into::into)
}

/// The directory of the user's own settings.
pub fn global_dir(cli: Cli, home: &Path) -> PathBuf {
    match cli {
        Cli::Claude => directory("CLAUDE_CONFIG_DIR").unwrap_or_else(|| home.join(".claude")),
        Cli::Codex => directory("CODEX_HOME").unwrap_or_else(|| home.join(".codex")),
        Cli::Opencode => directory("XDG_CONFIG_HOME").unwrap_or_else(|| home.join(".config")).join("opencode"),
        Cli::Pi => directory("PI_CODING_AGENT_DIR").unwrap_or_else(|| home.join(".pi/agent")),
        Cli::Kimi => directory("KIMI_CODE_HOME").unwrap_or_else(|| home.join(".kimi-code")),
        Cli::Gemini => directory("GEMINI_CLI_HOME").unwrap_or_else(|| home.into()).join(".gemini"),
        Cli::Git => home.into(),
    }
}

/// Where Claude Code keeps the user's MCP servers and the folders that they trust.
pub fn claude_state(home: &Path) -> PathBuf {
    directory("CLAUDE_CONFIG_DIR").unwrap_or_else(|| home.into()).join(".claude.json")
}

impl Installer<'_> {
    pub(super) fn cli(&mut self, cli: Cli) -> Result<()> {
        let (is_global, root) = (self.scope == Scope::Global, self.project.root());
        let dir = if is_global { global_dir(cli, &self.home) } else { root.join(format!(".{}", cli.name())) };
        // With `exec`, the hook is the CLI's own child, and no shell waits for it.
        let command = format!("exec {} hook {}", quote(&self.program), cli.name());
        // Gemini takes a missing command for a refusal, and a project's settings also reach people who have no `bus`.
        let is_optional = cli == Cli::Gemini || !is_global;
        let command = if is_optional {
            format!("! command -v {} >/dev/null || {command}", quote(&self.program))
        } else {
            command
        };
        let group = |timeout: i64| json!({ "hooks": [{ "type": "command", "command": command, "timeout": timeout }] });
        let server = json!({ "command": self.program, "args": ["mcp"] });
        match cli {
            Cli::Git => return self.git(),
            Cli::Claude => {
                let waiter = json!({ "type": "command", "command": format!("{command} --wake"), "asyncRewake": true, "timeout": WAITER_TIMEOUT });
                let hooks = EVENTS.into_iter().chain(["PostToolUseFailure"]).map(|event| match event {
                    "SessionStart" | "UserPromptSubmit" | "Stop" => {
                        (event, json!({ "hooks": [group(TIMEOUT)["hooks"][0], waiter] }))
                    }
                    _ => (event, group(TIMEOUT)),
                });
                self.hooks(&dir.join("settings.json"), Dialect::Strict, hooks.collect())?;
                let own = claude_state(&self.home);
                self.server(
                    &if is_global { own } else { root.join(".mcp.json") },
                    Dialect::Strict,
                    "mcpServers",
                    &server,
                )?;
                self.note(cli, "it runs hooks only in a folder that you have trusted; restart open sessions");
            }
            Cli::Codex => {
                // Codex allows its last hook less time, and warns of more.
                let hooks = EVENTS.map(|event| (event, group(if event == "SessionEnd" { 3 } else { TIMEOUT })));
                self.hooks(&dir.join("hooks.json"), Dialect::Strict, hooks.into())?;
                let program = (!self.removes).then_some(self.program.as_str());
                self.plan.edit(&dir.join("config.toml"), |text| toml::set_server(text, program))?;
                self.note(
                    cli,
                    "it skips these hooks, without a word, until you trust them: start `codex` and run /hooks",
                );
                self.note(cli, "to let it call the bus's tools unasked, set default_tools_approval_mode = \"approve\" under [mcp_servers.bus]");
            }
            Cli::Opencode => {
                self.plugin(&dir.join("plugins/bus.ts"), include_str!("plugins/opencode.ts"))?;
                let settings = if is_global { dir.as_path() } else { root };
                let existing = ["opencode.json", "opencode.jsonc"]
                    .map(|name| settings.join(name))
                    .into_iter()
                    .filter(|file| file.exists());
                let files: Vec<PathBuf> =
                    existing.chain([settings.join("opencode.json")]).take(if self.removes { 2 } else { 1 }).collect();
                // As with space-bus's plugin, a task here starts the managed server, and a wait may last five minutes.
                let server = json!({ "type": "local", "command": [self.program, "mcp"], "environment": { "SPACE_BUS_MCP_SPAWN": "1" }, "timeout": 310_000 });
                files.iter().try_for_each(|file| self.server(file, Dialect::CommentsAndCommas, "mcp", &server))?;
                self.note_predecessor(cli, &dir.join("plugins/agent-bus.ts"));
            }
            Cli::Pi => {
                self.plugin(&dir.join("extensions/bus.ts"), include_str!("plugins/pi.ts"))?;
                let server = json!({ "command": self.program, "args": ["mcp"], "exposure": "direct" });
                self.server(&dir.join("mcp.json"), Dialect::Strict, "mcpServers", &server)?;
                self.note_predecessor(cli, &dir.join("extensions/agent-bus"));
                if !is_global {
                    self.note(
                        cli,
                        "it loads a project's extension once you approve the project, or with `pi --approve`",
                    );
                }
            }
            Cli::Kimi => {
                let events = if self.removes { &[][..] } else { &EVENTS };
                self.plan.edit(&dir.join("config.toml"), |text| toml::set_hooks(text, events, &command, TIMEOUT))?;
                self.server(&dir.join("mcp.json"), Dialect::Strict, "mcpServers", &server)?;
                self.note(cli, "it runs hooks only in a folder that you have trusted");
            }
            Cli::Gemini => {
                let settings = dir.join("settings.json");
                self.hooks(
                    &settings,
                    Dialect::Comments,
                    GEMINI_EVENTS.map(|event| (event, group(TIMEOUT * 1000))).into(),
                )?;
                self.server(&settings, Dialect::Comments, "mcpServers", &server)?;
                self.note(cli, "it runs hooks only in a folder that you have trusted");
            }
        }
        let guide = Guide::new(self.language).guide;
        self.whole(
            &dir.join("skills/bus/SKILL.md"),
            format!("---\n# {MARK}\nname: bus\ndescription: {SKILL_PURPOSE}\n---\n\n{guide}"),
        )
    }

    fn hooks(&mut self, file: &Path, dialect: Dialect, hooks: Vec<(&str, Value)>) -> Result<()> {
        self.plan.edit(file, |text| json::set_hooks(text, dialect, if self.removes { &[] } else { &hooks }))
    }

    fn server(&mut self, file: &Path, dialect: Dialect, key: &str, server: &Value) -> Result<()> {
        self.plan.edit(file, |text| json::set_server(text, dialect, key, (!self.removes).then_some(server)))
    }

    /// A plugin is installed as one file, and every export of that would be taken for a plugin.
    fn plugin(&mut self, file: &Path, source: &str) -> Result<()> {
        let program = format!("const BUS: string = {};", json!(self.program));
        let bridge = include_str!("plugins/bridge.ts")
            .replace("\nexport ", "\n")
            .replace("const BUS: string = \"bus\";", &program);
        let lines =
            source.lines().map(|line| if line.ends_with("\"./bridge.ts\";") { bridge.trim_end() } else { line });
        self.whole(file, format!("// {MARK}\n{}\n", lines.collect::<Vec<_>>().join("\n")))
    }

    fn whole(&mut self, file: &Path, contents: String) -> Result<()> {
        self.plan.edit(file, |text| match (text.is_empty() || text.contains(MARK), self.removes) {
            (true, false) => Ok(contents),
            (true, true) => Ok(String::new()),
            (false, true) => Ok(text.into()),
            (false, false) => Err("`bus` did not write it".into()),
        })
    }

    fn note_predecessor(&mut self, cli: Cli, plugin: &Path) {
        if plugin.exists() {
            self.note(
                cli,
                &format!("delete agent-bus's plugin, {}, or it will block this one's edits", plugin.display()),
            );
        }
    }
}
