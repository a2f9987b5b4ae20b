//! Runs the real binary in a sealed world: a scratch home, no inherited variables, loopback only.

#[cfg(target_os = "linux")]
#[allow(dead_code, reason = "only the suites that need root use it")]
pub mod namespaces;

use std::cell::RefCell;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

pub const BUS: &str = env!("CARGO_BIN_EXE_bus");

/// Only a bound on how long a broken test hangs; nothing is timed against it.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct World {
    _dir: tempfile::TempDir,
    pub root: PathBuf,
    sites: RefCell<Vec<Site>>,
}

/// A place to run commands, with its own environment.
#[derive(Clone)]
pub struct Site {
    pub dir: PathBuf,
    pub program: PathBuf,
    environment: Vec<(String, String)>,
}

/// A running `bus relay`, which is killed when this is dropped.
pub struct Relay {
    process: Child,
    pub address: String,
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code().unwrap_or(-1), out: text(&output.stdout), err: text(&output.stderr) }
    }
}

impl World {
    /// With a bare repository `origin` that has one commit.
    pub fn new() -> Self {
        // Not the system's temporary directory, which on macOS is too long to hold a socket's path.
        let dir = tempfile::tempdir_in("/tmp").unwrap();
        let world = Self { root: dir.path().canonicalize().unwrap(), _dir: dir, sites: RefCell::default() };
        for name in ["home", "run", "origin"] {
            fs::create_dir(world.root.join(name)).unwrap();
        }
        let config = "[user]\nname = dev\nemail = dev@example.com\n[init]\ndefaultBranch = main\n";
        fs::write(world.root.join("home/.gitconfig"), config).unwrap();
        world.site("origin").git(&["init", "--bare"]);
        let seed = world.clone_repo("seed");
        for (path, contents) in [
            ("README.md", "hello\n"),
            ("src/a.rs", "one\ntwo\nthree\n"),
            ("src/auth/login.rs", "login\n"),
            (".gitignore", "*.secret\n"),
        ] {
            seed.write(path, contents);
        }
        seed.commit("first");
        seed.git(&["push", "origin", "main"]);
        world
    }

    /// A directory of this world. Its node, if it gets one, ends with the world.
    pub fn site(&self, name: &str) -> Site {
        let path = |name: &str| self.root.join(name).display().to_string();
        let environment = [
            ("PATH", std::env::var("PATH").unwrap()),
            ("HOME", path("home")),
            ("XDG_RUNTIME_DIR", path("run")),
            ("GIT_CONFIG_NOSYSTEM", "1".into()),
            ("TZ", "UTC".into()),
            ("BUS_BIND", "127.0.0.1".into()),
            ("BUS_MDNS", "0".into()),
        ];
        let site = Site {
            dir: self.root.join(name),
            program: BUS.into(),
            environment: environment.map(|(name, value)| (name.into(), value)).into(),
        };
        self.sites.borrow_mut().push(site.clone());
        site
    }

    pub fn clone_repo(&self, name: &str) -> Site {
        self.site("").git(&["clone", "--quiet", "origin", name]);
        self.site(name)
    }

    /// A clone of another user's.
    pub fn stranger(&self, name: &str) -> Site {
        self.clone_repo(name).with("XDG_STATE_HOME", &self.root.join(format!("state-{name}")).display().to_string())
    }

    /// One clone and one node for each name, on one bus, with its voters settled.
    pub fn mesh<const N: usize>(&self, names: [&str; N]) -> [Site; N] {
        Self::join_up(names.map(|name| self.clone_repo(name)), names)
    }

    pub fn join_up<const N: usize>(sites: [Site; N], names: [&str; N]) -> [Site; N] {
        for site in &sites {
            // Not the default port, which another test's node would take while this one is down.
            fs::DirBuilder::new().mode(0o700).create(site.store()).unwrap();
            fs::write(site.store().join("settings.json"), r#"{"port": 0}"#).unwrap();
        }
        sites[0].ok(&["join", "--name", names[0]]);
        for (site, name) in sites.iter().zip(names).skip(1) {
            site.ok(&["join", &sites[0].ticket(), "--name", name]);
        }
        let voters = [5, 3, 1].into_iter().find(|voters| *voters <= N).unwrap();
        for site in &sites {
            eventually("the mesh settles", || {
                let peers = site.json(&["peers"]);
                let nodes = peers["nodes"].as_array().unwrap();
                let settled = nodes.iter().filter(|node| node["role"] != "learner").count() == voters
                    && nodes[0]["role"] == "leader";
                settled
                    && nodes.iter().all(|node| node["online"] == true)
                    && peers["agents"].as_array().unwrap().len() == N
            });
        }
        sites
    }

    /// Agents that share one clone and so one node, where every read is up to date at once.
    pub fn agents<const N: usize>(&self, names: [&str; N]) -> [Site; N] {
        let clone = self.clone_repo("shared");
        names.map(|name| {
            clone.ok(&["join", "--name", name]);
            clone.with("BUS_AGENT", name)
        })
    }
}

impl Drop for World {
    fn drop(&mut self) {
        // A node also exits by itself once its store is gone, which covers any that this misses.
        for site in self.sites.borrow().iter() {
            if std::thread::panicking()
                && let Ok(log) = fs::read_to_string(site.store().join("node.log"))
            {
                eprintln!("--- log of {}\n{log}", site.dir.display());
            }
            site.running_pid().into_iter().for_each(|pid| signal(pid, Signal::KILL));
        }
    }
}

pub fn signal(pid: i32, signal: Signal) {
    kill_process(Pid::from_raw(pid).unwrap(), signal).ok();
}

impl Site {
    pub fn with(&self, name: &str, value: &str) -> Self {
        let mut site = self.clone();
        site.environment.push((name.into(), value.into()));
        site
    }

    pub fn cd(&self, dir: &str) -> Self {
        Self { dir: self.dir.join(dir), ..self.clone() }
    }

    pub fn store(&self) -> PathBuf {
        self.dir.join(".git/bus")
    }

    pub fn program(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(&self.dir).env_clear().envs(self.environment.iter().cloned());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn spawn(&self, arguments: &[&str]) -> Child {
        self.program(&self.program).args(arguments).spawn().unwrap()
    }

    pub fn run(&self, arguments: &[&str]) -> Ran {
        finish(self.spawn(arguments))
    }

    pub fn pipe(&self, arguments: &[&str], input: &[u8]) -> Ran {
        let mut child = self.program(&self.program).args(arguments).stdin(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).ok();
        finish(child)
    }

    /// Runs a command that must succeed, and returns what it printed.
    #[track_caller]
    pub fn ok(&self, arguments: &[&str]) -> String {
        let ran = self.run(arguments);
        assert_eq!(ran.code, 0, "bus {arguments:?}: {ran:?}");
        ran.out
    }

    /// Runs a command that must exit with `code`, and whose message must have `words` in it.
    #[track_caller]
    pub fn fails(&self, code: i32, arguments: &[&str], words: &str) -> String {
        let ran = self.run(arguments);
        assert!(
            ran.code == code && ran.err.contains(words),
            "bus {arguments:?} should exit {code} with {words:?}: {ran:?}"
        );
        ran.err
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.ok(&[&["--json"], arguments].concat())).unwrap()
    }

    /// One field of each item of a list in a command's JSON.
    #[track_caller]
    pub fn column(&self, arguments: &[&str], list: &str, field: &str) -> Vec<String> {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
        self.json(arguments)[list].as_array().unwrap().iter().map(|item| text(&item[field])).collect()
    }

    /// Each lock as `path owner`.
    pub fn locks(&self) -> Vec<String> {
        let describe = |lock: &Value| format!("{} {}", lock["path"].as_str().unwrap(), lock["owner"].as_str().unwrap());
        self.json(&["locks"])["locks"].as_array().unwrap().iter().map(describe).collect()
    }

    /// Waits until a command's output has `words` in it, and returns that output.
    #[track_caller]
    pub fn sees(&self, arguments: &[&str], words: &str) -> String {
        let mut out = String::new();
        eventually(&format!("bus {arguments:?} shows {words:?}"), || {
            out = self.run(arguments).out;
            out.contains(words)
        });
        out
    }

    pub fn ticket(&self) -> String {
        self.ok(&["invite"]).trim().into()
    }

    /// Runs `bus relay` with `options`, and waits until it is ready.
    #[track_caller]
    pub fn relay(&self, options: &[&str]) -> Relay {
        let log = fs::File::options().create(true).append(true).open(self.dir.join("relay.log")).unwrap();
        let mut process =
            self.program(&self.program).args(["--json", "relay"]).args(options).stderr(log).spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let address = serde_json::from_str::<Value>(&line).unwrap()["address"].as_str().expect(&line).into();
        Relay { process, address }
    }

    /// This node's view of another in `peers`.
    pub fn view_of(&self, node: &str) -> Value {
        self.json(&["peers"])["nodes"]
            .as_array()
            .unwrap()
            .iter()
            .find(|view| view["id"] == node)
            .cloned()
            .unwrap_or_default()
    }

    pub fn node_id(&self) -> String {
        self.json(&["status"])["node"]["id"].as_str().unwrap().into()
    }

    /// Read from the store's lock, so that asking starts no node.
    pub fn running_pid(&self) -> Option<i32> {
        let lock = fs::File::open(self.store().join("node.lock")).ok()?;
        lock.try_lock_shared().err()?;
        std::io::read_to_string(lock).ok()?.trim().parse().ok()
    }

    /// Sends the node a signal that ends it, and waits until it has gone.
    pub fn end_node(&self, with: Signal) {
        let pid = self.running_pid().expect("a running node");
        signal(pid, with);
        eventually("the node exits", || self.running_pid() != Some(pid));
    }

    #[track_caller]
    pub fn git(&self, arguments: &[&str]) -> String {
        let ran = finish(self.program("git").args(arguments).spawn().unwrap());
        assert_eq!(ran.code, 0, "git {arguments:?}: {ran:?}");
        ran.out
    }

    pub fn commit(&self, message: &str) {
        self.git(&["add", "--all", "--", ".", ":!.bus"]);
        self.git(&["commit", "--quiet", "-m", message]);
    }

    pub fn write(&self, path: &str, contents: impl AsRef<[u8]>) {
        let path = self.dir.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.dir.join(path)).unwrap()
    }
}

pub fn finish(child: Child) -> Ran {
    child.wait_with_output().unwrap().into()
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < PATIENCE, "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn merge(into: &mut Value, changes: Value) {
    match changes {
        Value::Object(changes) => changes.into_iter().for_each(|(name, change)| merge(&mut into[name], change)),
        change => *into = change,
    }
}
