//! Runs the real agent CLIs against the mock model, and knows each one's tools.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::symlink;
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::model::{Call, Model, Step};
use crate::support::{BUS, Site, World, eventually, finish};

const PACKAGES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/agents/node_modules");

pub struct Agent {
    pub cli: &'static str,
    pub site: Site,
    model: Model,
    log: std::path::PathBuf,
    running: Option<Child>,
}

/// `bus` and the CLIs. Without their install scripts, two of the packages' launchers are placeholders.
fn path(world: &World) -> String {
    let bin = world.root.join("bin");
    if fs::create_dir(&bin).is_ok() {
        // A login shell starts from the system's PATH.
        world.site("home").write(".profile", format!("PATH={}:$PATH\n", bin.display()));
        symlink(BUS, bin.join("bus")).unwrap();
        symlink(format!("{PACKAGES}/@anthropic-ai/claude-code-linux-x64/claude"), bin.join("claude")).unwrap();
        symlink(format!("{PACKAGES}/opencode-linux-x64/bin/opencode"), bin.join("opencode")).unwrap();
    }
    format!("{}:{PACKAGES}/.bin:/usr/bin:/bin", bin.display())
}

impl Agent {
    /// Sets the CLI up as its user would, with the mock model and `bus install-hooks`.
    pub fn new(world: &World, site: &Site, cli: &'static str) -> Self {
        let (model, home, project) = (Model::start(), world.site("home"), site.dir.to_str().unwrap());
        let (url, v1) = (model.url.as_str(), format!("{}/v1", model.url));
        let variables: &[(&str, &str)] = match cli {
            "claude" => {
                let trusted = json!({ project: { "hasTrustDialogAccepted": true } });
                let key = json!({ "approved": ["dummy"], "rejected": [] });
                home.write(
                    ".claude.json",
                    json!({ "hasCompletedOnboarding": true, "customApiKeyResponses": key, "projects": trusted })
                        .to_string(),
                );
                let allowed = json!({ "defaultMode": "acceptEdits", "allow": ["Bash", "mcp__bus"] });
                home.write(".claude/settings.json", json!({ "permissions": allowed }).to_string());
                &[
                    ("ANTHROPIC_BASE_URL", url),
                    ("ANTHROPIC_API_KEY", "dummy"),
                    ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
                ]
            }
            "codex" => {
                let settings = format!(
                    "model = 'gpt-6.2-sol'\nmodel_provider = 'mock'\nsandbox_mode = 'workspace-write'\napproval_policy = 'never'\n\
                     check_for_update_on_startup = false\nanalytics.enabled = false\nfeatures = {{ daemon_updates = false, plugins = false }}\n\
                     [model_providers.mock]\nname = 'mock'\nbase_url = '{v1}'\nwire_api = 'responses'\nenv_key = 'MOCK_KEY'\n\
                     [projects.'{project}']\ntrust_level = 'trusted'\n"
                );
                home.write(".codex/config.toml", settings);
                &[("MOCK_KEY", "dummy")]
            }
            "opencode" => {
                let mock = json!({ "npm": "@ai-sdk/openai-compatible", "options": { "baseURL": v1, "apiKey": "dummy" }, "models": { "m": {} } });
                let settings = json!({ "model": "mock/m", "small_model": "mock/m", "enabled_providers": ["mock"], "provider": { "mock": mock } });
                home.write(".config/opencode/opencode.json", settings.to_string());
                &[
                    ("OPENCODE_DISABLE_MODELS_FETCH", "1"),
                    ("OPENCODE_DISABLE_AUTOUPDATE", "1"),
                    ("OPENCODE_DISABLE_LSP_DOWNLOAD", "1"),
                    ("OPENCODE_DISABLE_DEFAULT_PLUGINS", "1"),
                    ("npm_config_offline", "true"),
                ]
            }
            "pi" => {
                let mock =
                    json!({ "baseUrl": v1, "api": "openai-completions", "apiKey": "dummy", "models": [{ "id": "m" }] });
                home.write(".pi/agent/models.json", json!({ "providers": { "mock": mock } }).to_string());
                &[("PI_OFFLINE", "1")]
            }
            "kimi" => {
                let settings = format!(
                    "default_model = 'm'\ntelemetry = false\n[providers.mock]\ntype = 'openai'\nbase_url = '{v1}'\napi_key = 'dummy'\n\
                     [models.m]\nprovider = 'mock'\nmodel = 'm'\nmax_context_size = 200000\n"
                );
                home.write(".kimi-code/config.toml", settings);
                &[]
            }
            _ => {
                let settings = json!({ "security": { "auth": { "selectedType": "gemini-api-key" } }, "privacy": { "usageStatisticsEnabled": false } });
                home.write(".gemini/settings.json", settings.to_string());
                &[("GEMINI_API_KEY", "dummy"), ("GOOGLE_GEMINI_BASE_URL", url), ("GEMINI_CLI_TRUST_WORKSPACE", "true")]
            }
        };
        let site =
            site.with("PATH", &path(world)).with("LANG", "C.UTF-8").with("SHELL", "/bin/bash").with("PWD", project);
        let site = variables.iter().fold(site, |site, (name, value)| site.with(name, value));
        site.ok(&["install-hooks", cli]);
        if cli == "codex" {
            approve_in_codex(&site, &home);
        }
        Self { cli, site, model, log: world.root.join(format!("{cli}.log")), running: None }
    }

    /// Gives one prompt, to a new session or to the last one.
    pub fn prompt(&mut self, resumes: bool) {
        let (new, resumed) = match self.cli {
            "claude" | "kimi" => ("-p go", "--continue -p go"),
            "codex" => ("exec go", "exec resume --last go"),
            "opencode" => ("run go", "run --continue go"),
            "pi" => ("--model mock/m -p go", "--model mock/m --continue -p go"),
            _ => (
                "-m gemini-2.5-pro --approval-mode yolo -p go",
                "-m gemini-2.5-pro --approval-mode yolo -r latest -p go",
            ),
        };
        let log = File::options().create(true).append(true).open(&self.log).unwrap();
        let mut command = self.site.program(self.cli);
        command.args(if resumes { resumed } else { new }.split(' ')).stdout(log.try_clone().unwrap()).stderr(log);
        self.running = Some(command.spawn().unwrap());
    }

    pub fn exits(&mut self) {
        let running = self.running.as_mut().unwrap();
        eventually("the CLI exits", || running.try_wait().unwrap().is_some());
        assert!(running.wait().unwrap().success());
    }

    /// Opens the interactive interface with a first prompt. No key is ever sent to it.
    pub fn open_terminal(&self) {
        let arguments = match self.cli {
            "opencode" => "--prompt go",
            "pi" => "--model mock/m go",
            _ => "go",
        };
        self.tmux(&["new-session", "-d", "-x", "160", "-y", "50", &format!("{} {arguments}; sleep 600", self.cli)]);
    }

    fn tmux(&self, arguments: &[&str]) -> String {
        finish(
            self.site.program("tmux").arg("-S").arg(self.log.with_extension("tmux")).args(arguments).spawn().unwrap(),
        )
        .out
    }

    #[track_caller]
    pub fn step(&self) -> Step {
        self.model.step().unwrap_or_else(|| panic!("{} did not call the model", self.cli))
    }

    /// The name of its session's agent, which must be the only one of this CLI.
    pub fn name(&self) -> String {
        let mut names = self.site.column(&["peers", "--all"], "agents", "name");
        names.retain(|name| name.starts_with(self.cli));
        assert_eq!(names.len(), 1, "{names:?}");
        names.remove(0)
    }

    /// Codex's models call their tools from JavaScript.
    fn tool(&self, name: &str, input: Value) -> Call {
        if self.cli == "codex" {
            ("exec".into(), format!("text(await tools.{name}({input}))").into())
        } else {
            (name.into(), input)
        }
    }

    /// For the CLIs that refuse to write a file that they have not read.
    pub fn read(&self, path: &str) -> Option<Call> {
        let path = self.site.dir.join(path);
        match self.cli {
            "claude" => Some(self.tool("Read", json!({ "file_path": path }))),
            "kimi" => Some(self.tool("Read", json!({ "path": path }))),
            _ => None,
        }
    }

    pub fn write(&self, path: &str, content: &str) -> Call {
        match self.cli {
            "claude" => self.tool("Write", json!({ "file_path": self.site.dir.join(path), "content": content })),
            "codex" => self.tool(
                "apply_patch",
                format!("*** Begin Patch\n*** Add File: {path}\n+{content}*** End Patch\n").into(),
            ),
            "opencode" => self.tool("write", json!({ "filePath": path, "content": content })),
            "pi" => self.tool("write", json!({ "path": path, "content": content })),
            "kimi" => self.tool("Write", json!({ "path": path, "content": content })),
            _ => self.tool("write_file", json!({ "file_path": path, "content": content })),
        }
    }

    pub fn shell(&self, command: &str) -> Call {
        match self.cli {
            "claude" | "kimi" => self.tool("Bash", json!({ "command": command })),
            "codex" => self.tool("exec_command", json!({ "cmd": command })),
            "opencode" | "pi" => self.tool("bash", json!({ "command": command, "description": "run" })),
            _ => self.tool("run_shell_command", json!({ "command": command })),
        }
    }

    pub fn bus(&self, tool: &str, input: Value) -> Call {
        let prefix = match self.cli {
            "opencode" => "bus_",
            "gemini" => "mcp_bus_",
            _ => "mcp__bus__",
        };
        self.tool(&format!("{prefix}{tool}"), input)
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let screen = self.tmux(&["capture-pane", "-p"]);
            eprintln!("--- output of {}\n{}{screen}", self.cli, fs::read_to_string(&self.log).unwrap_or_default());
        }
    }
}

/// Does in this world's home what `install-hooks` tells the user to do.
fn approve_in_codex(site: &Site, home: &Site) {
    let mut server =
        site.program("codex").arg("app-server").stdin(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let hello =
        json!({ "id": 1, "method": "initialize", "params": { "clientInfo": { "name": "test", "version": "1" } } });
    let list = json!({ "id": 2, "method": "hooks/list", "params": { "cwds": [site.dir] } });
    writeln!(server.stdin.as_ref().unwrap(), "{hello}\n{}\n{list}", json!({ "method": "initialized" })).unwrap();
    let mut answers =
        BufReader::new(server.stdout.take().unwrap()).lines().map(|line| line.unwrap().parse::<Value>().unwrap());
    let listed = answers.find(|answer| answer["id"] == 2).unwrap()["result"]["data"][0].take();
    server.wait().unwrap();
    assert_eq!([&listed["warnings"], &listed["errors"]], [&json!([]); 2]);
    let mut settings = home
        .read(".codex/config.toml")
        .replace("[mcp_servers.bus]\n", "[mcp_servers.bus]\ndefault_tools_approval_mode = 'approve'\n");
    for hook in listed["hooks"].as_array().unwrap() {
        assert_eq!(hook["trustStatus"], "untrusted");
        settings += &format!("[hooks.state.{}]\ntrusted_hash = {}\n", hook["key"], hook["currentHash"]);
    }
    home.write(".codex/config.toml", settings);
}
