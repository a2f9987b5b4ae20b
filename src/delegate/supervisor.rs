//! The process that runs a managed server, keeps its log, and ends it with all its children.

use std::io::{BufRead, BufReader, PipeReader, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use data_encoding::HEXLOWER;
use tokio::signal::unix::SignalKind;
use tokio::sync::{oneshot, watch};
use tokio::time::sleep;

use super::managed::{self, Discovery, Home, ServerStatus};
use super::{Context, Managed};
use crate::client::IDENTITY_VARIABLES;
use crate::error::Context as _;
use crate::node::process::{capped_log, runtime};
use crate::process::{Process, Tree};
use crate::store::write_json;
use crate::{Error, ErrorKind, Result};

const READY_WITHIN: Duration = Duration::from_secs(30);
/// For a supervisor before this one to finish.
const GRACE: Duration = Duration::from_secs(3);
const CHECK_EVERY: Duration = Duration::from_secs(2);

fn spawn(Managed { command, cwd, port }: Managed, password: &str) -> Result<(u32, PipeReader)> {
    let installed = if crate::install::on_path("harness").next().is_some() { "harness" } else { "opencode" };
    let words = command.unwrap_or_else(|| vec![installed.into(), "serve".into()]);
    let cwd = cwd.unwrap_or_default();
    let program = if words[0].contains('/') { cwd.join(&words[0]) } else { words[0].clone().into() };
    let mut command = Command::new(&program);
    command.args(&words[1..]).args(["--port", &port.to_string()]);
    // Its own settings might open it to the network.
    if program.ends_with("opencode") || program.ends_with("harness") {
        command.args(["--hostname", "127.0.0.1"]);
    }
    // Its sessions are agents of their own, and not whoever happened to start it.
    IDENTITY_VARIABLES.iter().fold(&mut command, |command, name| command.env_remove(name));
    command.env("OPENCODE_SERVER_USERNAME", "opencode").env("OPENCODE_SERVER_PASSWORD", password).env("PWD", &cwd);
    let started = std::io::pipe().and_then(|(output, writer)| {
        command.current_dir(&cwd).process_group(0).stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        Ok((command.spawn()?.id(), output))
    });
    started.map_err(|cause| {
        let message = format!("cannot run `{}` in {}: {cause}", words.join(" "), cwd.display());
        Error::new(ErrorKind::Failed, message, "install OpenCode, or set server.managed.command and cwd in the roster")
    })
}

/// Reaps the adopted orphans too.
fn reap_until(server: u32) -> Option<ExitStatus> {
    let next =
        || rustix::io::retry_on_intr(|| rustix::process::wait(rustix::process::WaitOptions::empty())).ok().flatten();
    std::iter::from_fn(next)
        .find(|(pid, _)| pid.as_raw_nonzero().get().cast_unsigned() == server)
        .map(|(_, status)| ExitStatus::from_raw(status.as_raw()))
}

/// Logs the server's output, and tells its last line until one gives its address.
fn keep_log(output: PipeReader, mut log: impl Write, password: &str, said: watch::Sender<(String, Option<String>)>) {
    for line in BufReader::new(output).split(b'\n').map_while(std::io::Result::ok) {
        let line = String::from_utf8_lossy(&line).replace(password, "[password]");
        writeln!(log, "{line}").ok();
        let url =
            line.split_once("listening on ").and_then(|(_, rest)| rest.split_whitespace().next()).map(String::from);
        if said.borrow().1.is_none() && !line.trim().is_empty() {
            said.send_replace((line, url));
        }
    }
}

/// Runs the server until it ends or this process is told to. `ready` is called once callers can attach.
pub fn supervise(context: &Context, ready: impl FnOnce(ServerStatus)) -> Result<()> {
    let (settings, home) = (managed::settings(context)?, Home::of(context)?);
    let taken = || Error::conflict("this roster's server is running already", "stop it with `bus server stop`");
    let _lock = home.lock(GRACE)?.ok_or_else(taken)?;
    home.heal();
    runtime().context("start the supervisor")?.block_on(async {
        let signalled = crate::process::end_signal(&[SignalKind::hangup()])?;
        let password = HEXLOWER.encode(&meshbus_net::random::<24>());
        crate::process::adopt_orphans();
        let (pid, output) = spawn(settings, &password)?;
        let server = Process::of(pid);
        let mut discovery = Discovery { url: None, password: password.clone(), server, supervisor: std::process::id() };
        let ((tell, mut said), (exit, exited), log) = (watch::channel(Default::default()), oneshot::channel(), capped_log(home.log()));
        std::thread::spawn(move || keep_log(output, log, &password, tell));
        let reaper = std::thread::spawn(move || exit.send(reap_until(pid)));
        let mut tree = Tree::with_adopted(server);
        let last_words = said.clone();
        let failure = |what: String| {
            let line = Some(&last_words.borrow().0).filter(|line| !line.is_empty()).map(|line| format!("; it said: {}", crate::text::shorten(line, 300)));
            Error::new(ErrorKind::Failed, format!("the managed server {what}{}", line.unwrap_or_default()), format!("its log is {}", home.log().display()))
        };
        let serve = async {
            write_json(&home.discovery(), &discovery)?;
            tokio::select! {
                Some(url) = async { said.wait_for(|(_, url)| url.is_some()).await.ok()?.1.clone() } => discovery.url = Some(url),
                () = sleep(READY_WITHIN) => return Err(failure("did not say where it listens".into())),
            }
            discovery.endpoint().transpose()?;
            tree.update();
            write_json(&home.discovery(), &discovery)?;
            ready(managed::status(context)?);
            // Without its record nobody could reach or stop it.
            while crate::store::read_json::<Discovery>(&home.discovery()).is_ok_and(|found| found.is_some()) {
                sleep(CHECK_EVERY).await;
                tree.update();
            }
            Ok(())
        };
        let outcome = tokio::select! {
            outcome = serve => outcome,
            _ = signalled => Ok(()),
            Ok(Some(status)) = exited => {
                // Its last words may still be in the pipe.
                sleep(Duration::from_millis(50)).await;
                Err(failure(format!("ended ({status})")))
            }
        };
        tree.end();
        reaper.join().ok();
        std::fs::remove_file(home.discovery()).ok();
        outcome
    })
}

/// Runs in the background. `umask` is the user's, where the starter's is not.
pub fn supervise_detached(context: &Context, umask: Option<u16>) -> Result<()> {
    let report = crate::process::detach();
    umask.map(|mask| rustix::process::umask(rustix::fs::Mode::from_raw_mode(mask.into())));
    let outcome = supervise(context, |_| report(Ok(())));
    report(outcome.clone());
    outcome
}
