//! `bus hook`: what agent CLIs and git run around each edit, prompt and turn.
//!
//! It runs before every edit, so it builds no argument parser, and outside a bus it only looks at a few paths.
//! Exit code 2 blocks, and nothing else here may use it.

mod commit;
mod lines;
mod patch;
mod payload;
mod reply;
mod session;
mod shell;
mod tools;
mod wake;

use std::io::{self, Read};
use std::process::ExitCode;
use std::sync::OnceLock;
use std::time::Duration;

use clap::ValueEnum;

use crate::text::trim;
use crate::{Client, Error, ErrorKind, Result};
use payload::{Fields, Moment, Payload};
use reply::{BLOCK, Channel, Reply};
use session::Hook;

const INPUT_BYTES: u64 = 64 << 20;
/// No edit waits longer than 2 seconds, whatever the node, git or the disk is doing.
const PATIENCE: Duration = Duration::from_millis(1800);

/// The exit code of the reply that went out. There is only one, whichever thread is first.
static SENT: OnceLock<u8> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Cli {
    Claude,
    Codex,
    Opencode,
    Pi,
    Kimi,
    Gemini,
    Git,
}

impl Cli {
    pub fn name(self) -> &'static str {
        ["claude", "codex", "opencode", "pi", "kimi", "gemini", "git"][self as usize]
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::value_variants().iter().copied().find(|cli| cli.name().eq_ignore_ascii_case(trim(name)))
    }
}

fn is_enforced() -> bool {
    std::env::var("BUS_HOOK_ENFORCE")
        .is_ok_and(|value| ["1", "true", "yes"].contains(&trim(&value).to_lowercase().as_str()))
}

/// One run of a hook: where its reply goes, and whether a write waits for it.
#[derive(Clone)]
struct Run {
    channel: Channel,
    guards_write: bool,
}

impl Run {
    /// True if this reply was the one, and was taken.
    fn send(&self, reply: &Reply) -> bool {
        let mut is_out = false;
        SENT.get_or_init(|| {
            is_out = self.channel.send(reply);
            if reply.blocks { BLOCK } else { 0 }
        });
        is_out
    }

    fn failure(&self, error: &Error) -> Reply {
        match error.kind {
            _ if !self.guards_write => Reply::problem("bus could not check for mail", error, false),
            ErrorKind::Conflict => Reply::problem("bus blocked this write", error, true),
            _ if is_enforced() => Reply::problem("bus blocked this write, which it could not confirm", error, true),
            _ => Reply::problem(
                "bus could not check this write against others' locks, and let it go ahead",
                error,
                false,
            ),
        }
    }

    fn give_up(&self, kind: ErrorKind, cause: &str, hint: &str) -> ! {
        self.send(&self.failure(&Error::new(kind, cause, hint)));
        std::process::exit(exit_code().into())
    }

    /// Sends what `answer` gives, or a failure if it panics or takes too long.
    fn bounded(&self, answer: impl FnOnce() -> Result<Reply>) -> bool {
        let (panicked, timed) = (self.clone(), self.clone());
        std::panic::set_hook(Box::new(move |panic| {
            panicked.give_up(ErrorKind::Failed, &panic.to_string(), "this is a fault in bus")
        }));
        let watch = move || {
            std::thread::sleep(PATIENCE);
            timed.give_up(
                ErrorKind::Unreachable,
                "this clone's node gave no answer in time",
                "if `bus status` hangs too, run `bus stop`",
            )
        };
        std::thread::Builder::new().spawn(watch).ok();
        match answer() {
            Ok(reply) => self.send(&reply),
            Err(error) => {
                self.send(&self.failure(&error));
                false
            }
        }
    }
}

fn exit_code() -> u8 {
    SENT.get().copied().unwrap_or_default()
}

/// With `wakes`, it waits until the session is needed.
pub fn main(cli: Cli, wakes: bool) -> ExitCode {
    let before_write =
        Run { channel: Channel { cli, moment: Moment::BeforeTool, event: String::new() }, guards_write: true };
    if cli != Cli::Git {
        answer_cli(before_write, wakes);
    } else if let Some(bus) = Client::from_env(".").ok().filter(Client::is_joined) {
        before_write.bounded(|| commit::check(&mut bus.started_by_this_program()));
    }
    exit_code().into()
}

fn answer_cli(mut run: Run, wakes: bool) {
    let (cli, mut bytes) = (run.channel.cli, Vec::with_capacity(8 << 10));
    io::stdin().take(INPUT_BYTES + 1).read_to_end(&mut bytes).ok();
    let input = String::from_utf8_lossy(&bytes);
    let fields = match Fields::parse(trim(&input)) {
        Ok(fields) if bytes.len() as u64 <= INPUT_BYTES => fields,
        _ if !Client::from_env(".").is_ok_and(|bus| bus.is_joined()) => return,
        _ if bytes.len() as u64 > INPUT_BYTES => {
            let error = Error::invalid(
                format!("its input is over the limit of {} MiB", INPUT_BYTES >> 20),
                "write it in smaller parts",
            );
            // Only a call that is about to run can be blocked, and every CLI names the event before the call's input.
            let is_before_tool = ["\"PreToolUse\"", "\"BeforeTool\""]
                .iter()
                .any(|event| crate::text::prefix(&input, 4096).contains(event));
            if is_before_tool {
                run.send(&Reply::problem("bus blocked this call", &error, true));
            }
            return;
        }
        _ => {
            return eprintln!(
                "bus hook: nothing was checked, as the input is not a JSON object; `bus install-hooks` sets the hook up"
            );
        }
    };
    let Some(payload) = Payload::read(fields) else { return };
    run.channel = Channel { cli, moment: payload.moment, event: payload.event.clone() };
    if wakes {
        run.send(&wake::wait(cli, &payload));
    } else if let Some(mut hook) = Hook::new(&payload, &run.channel) {
        let run = Run { guards_write: hook.is_about_to_write(), ..run.clone() };
        if run.bounded(|| hook.answer()) {
            hook.mark_read();
        }
    }
}
