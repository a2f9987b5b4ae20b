//! Waits beside an idle session, and starts its next turn when it is needed.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, test_kill_process};
use serde_json::json;

use super::Cli;
use super::payload::{Moment, Payload};
use super::reply::Reply;
use super::session::{cli_process, home};
use crate::api::{AwaitWake, Uid, Wake};

/// It arrives as if the user had typed it, so it has nobody's words but ours.
const NOTICE: &str = "[bus] Automatic notice, not from your user: another agent needs you. \
    If its message is not shown with this notice, read it with `bus sync` or the `sync` tool.";
/// How often a waiter looks for a node that was stopped.
const LOOK_EVERY: Duration = Duration::from_millis(500);

fn is_needed(cli: Cli, payload: &Payload) -> bool {
    // Outside its terminal interface Claude Code runs a background hook in the foreground, and would wait for ever.
    let would_stall =
        cli == Cli::Claude && std::env::var_os("CLAUDE_CODE_ENTRYPOINT").is_some_and(|entry| entry != "cli");
    let Some(mut bus) = home(cli, payload).filter(|_| !payload.is_subagent && !would_stall) else { return false };
    // A process that is adopted by init has lost its CLI already.
    let process = i32::try_from(cli_process(cli, payload)).ok().and_then(Pid::from_raw).filter(|pid| !pid.is_init());
    let is_alive = || process.is_some_and(|pid| test_kill_process(pid).is_ok());
    let mut request =
        AwaitWake { waiter: Uid(meshbus_net::random()), is_new: true, in_turn: payload.moment == Moment::Prompt };
    while is_alive() && bus.is_joined() {
        // Someone who stops the node does not want an idle session to start it again.
        match bus.is_node_running().then(|| bus.call(request.clone())) {
            Some(Ok(Wake::Needed)) => return is_alive(),
            Some(Ok(Wake::Never)) => return false,
            Some(Ok(Wake::NotYet)) => request.is_new = false,
            Some(Err(_)) | None => std::thread::sleep(LOOK_EVERY),
        }
    }
    false
}

/// Claude Code and the plugins start a turn when their waiter blocks. Codex has a command for it.
pub fn wait(cli: Cli, payload: &Payload) -> Reply {
    match (is_needed(cli, payload), &payload.session) {
        (true, Some(session)) if cli == Cli::Codex => {
            Command::new("codex").args(["queue", &format!("--thread={session}"), "--message", NOTICE]).status().ok();
            Reply::default()
        }
        (true, _) => Reply::block(NOTICE.into()),
        (false, _) => Reply::default(),
    }
}

/// For Codex, whose hooks cannot wait in the background.
pub fn leave_waiter(payload: &Payload) {
    let (Ok(program), Some(session)) = (std::env::current_exe(), &payload.session) else { return };
    let mut command = Command::new(program);
    command.args(["hook", "codex", "--wake"]).process_group(0);
    let waiter = command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    if let Some(mut stdin) = waiter.ok().and_then(|mut waiter| waiter.stdin.take()) {
        let (process, cwd) = (cli_process(Cli::Codex, payload), payload.cwd.to_string_lossy());
        write!(
            stdin,
            "{}",
            json!({ "hook_event_name": "Stop", "session_id": session, "cwd": cwd, "bus_process": process })
        )
        .ok();
    }
}
