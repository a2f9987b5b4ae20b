//! Where the demo runs: three clones in a temporary directory, with nothing of the user's in reach.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};

use crate::api::{ListPeers, Peers};
use crate::error::Context;
use crate::{Client, Error, ErrorKind, Result};

pub const CAST: [&str; 3] = ["alice", "bob", "carol"];
const PATIENCE: Duration = Duration::from_secs(20);

pub struct Stage {
    pub root: PathBuf,
    /// Held while a command runs. None once all has been cleared away.
    props: Mutex<Option<(tempfile::TempDir, Vec<Child>)>>,
}

pub fn went_wrong(what: String) -> Error {
    Error::new(
        ErrorKind::Failed,
        format!("the demo went wrong: {what}"),
        "run it again; it needs git, and loopback sockets",
    )
}

impl Stage {
    pub fn new() -> Result<Self> {
        // On macOS the usual temporary directory is too long to hold a socket's path.
        let dir =
            tempfile::Builder::new().prefix("bus-demo-").tempdir_in("/tmp").context("make a temporary directory")?;
        Ok(Self { root: dir.path().into(), props: Mutex::new(Some((dir, Vec::new()))) })
    }

    fn command(&self, clone: &str, words: &[String]) -> Command {
        let mut command =
            Command::new(if words[0] == "bus" { crate::process::this_program() } else { (&words[0]).into() });
        command.args(&words[1..]).current_dir(self.root.join(clone)).stdin(Stdio::null()).env_clear();
        command
            .envs(std::env::var_os("PATH").map(|path| ("PATH", path)))
            .env("HOME", &self.root)
            .env("XDG_RUNTIME_DIR", &self.root);
        command.envs([("BUS_BIND", "127.0.0.1"), ("BUS_MDNS", "0"), ("GIT_CONFIG_NOSYSTEM", "1"), ("USER", "visitor")]);
        command
    }

    pub fn run(&self, clone: &str, line: &str) -> Result<Output> {
        let (props, words) = (self.props.lock(), shlex::split(line).expect("the script is well quoted"));
        props.as_ref().ok_or_else(|| went_wrong("it was interrupted".into()))?;
        self.command(clone, &words).output().map_err(|cause| went_wrong(format!("cannot run {}: {cause}", words[0])))
    }

    /// Starts a command that runs until the stage is cleared, and returns its first line.
    pub fn leave_running(&self, clone: &str, line: &str) -> Result<String> {
        let (mut props, words) = (self.props.lock(), shlex::split(line).expect("the script is well quoted"));
        let (_, children) = props.as_mut().ok_or_else(|| went_wrong("it was interrupted".into()))?;
        let mut child =
            self.command(clone, &words).stdout(Stdio::piped()).spawn().context(format_args!("run {line}"))?;
        let first = child.stdout.take().and_then(|out| BufReader::new(out).lines().next()?.ok());
        children.push(child);
        first.ok_or_else(|| went_wrong(format!("`{line}` printed nothing")))
    }

    pub fn write(&self, path: &str, contents: &str) -> Result<()> {
        let (props, path) = (self.props.lock(), self.root.join(path));
        props.as_ref().ok_or_else(|| went_wrong("it was interrupted".into()))?;
        std::fs::create_dir_all(path.with_file_name(""))
            .and_then(|()| std::fs::write(&path, contents))
            .context("write a file")
    }

    fn node_of(&self, clone: &str) -> Option<Pid> {
        let lock = std::fs::File::open(self.root.join(clone).join(".git/bus/node.lock")).ok()?;
        lock.try_lock_shared().err()?;
        Pid::from_raw(std::io::read_to_string(lock).ok()?.trim().parse().ok()?)
    }

    pub fn signal(&self, clone: &str, signal: Signal) {
        self.node_of(clone).map(|node| kill_process(node, signal));
    }

    /// Waits until what a clone's node sees of the mesh is as wanted.
    pub fn until(&self, clone: &str, what: &str, holds: impl Fn(&Peers) -> bool) -> Result<()> {
        self.until_true(what, || {
            let _props = self.props.lock();
            Ok(holds(&Client::open(self.root.join(clone))?.node_program("/dev/null").call(ListPeers::default())?))
        })
    }

    pub fn until_true(&self, what: &str, holds: impl Fn() -> Result<bool>) -> Result<()> {
        let started = Instant::now();
        while !holds()? {
            if started.elapsed() > PATIENCE {
                return Err(went_wrong(format!("it never happened that {what}")));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    pub fn is_cleared(&self) -> bool {
        self.props.lock().is_none()
    }

    /// Ends every process, and removes the directory.
    pub fn clear(&self) {
        let mut props = self.props.lock();
        let Some((dir, children)) = props.take() else { return };
        children.into_iter().for_each(|mut child| drop(child.kill().and_then(|()| child.wait())));
        CAST.iter().for_each(|clone| self.signal(clone, Signal::KILL));
        self.until_true("the nodes end", || Ok(CAST.iter().all(|clone| self.node_of(clone).is_none()))).ok();
        drop(dir);
    }
}
