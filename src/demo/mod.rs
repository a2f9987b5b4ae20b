//! `bus demo`: the story of a bus, told by running real commands on three real nodes.

mod stage;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde::Serialize;
use tokio::signal::unix::SignalKind;

use crate::Result;
use crate::api::{Peers, Role};
use crate::error::Context;
use stage::{CAST, Stage, went_wrong};

const SIGNAL_ARRIVES: Duration = Duration::from_millis(100);

/// One thing that the audience is shown.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Beat {
    Scene(String),
    Remark(String),
    Command { agent: String, line: String, exit_code: i32, output: String },
    Page { url: String },
}

struct Story<'a> {
    stage: &'a Stage,
    tell: &'a mut dyn FnMut(Beat),
    /// After each command, for a reader.
    pause: Duration,
}

impl Story<'_> {
    fn scene(&mut self, title: &str) {
        (self.tell)(Beat::Scene(title.into()));
    }

    fn remark(&mut self, text: impl Into<String>) {
        (self.tell)(Beat::Remark(text.into()));
    }

    /// Runs a command that must exit with `code`, and returns what it printed.
    fn quietly(&self, agent: &str, line: &str, code: i32) -> Result<String> {
        let ran = self.stage.run(agent, line)?;
        let output = String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).trim_end().to_owned();
        if ran.status.code() == Some(code) {
            Ok(output)
        } else {
            Err(went_wrong(format!("`{line}` ended with {}: {output}", ran.status)))
        }
    }

    fn show(&mut self, agent: &str, line: &str, exit_code: i32) -> Result<()> {
        let output = self.quietly(agent, line, exit_code)?;
        (self.tell)(Beat::Command { agent: agent.into(), line: line.into(), exit_code, output });
        std::thread::sleep(self.pause);
        Ok(())
    }

    fn until_shown(&self, agent: &str, line: &str, words: &str) -> Result<()> {
        self.stage.until_true(&format!("`{line}` shows {words}"), || Ok(self.quietly(agent, line, 0)?.contains(words)))
    }

    fn until_whole(&self) -> Result<()> {
        let is_whole = |peers: &Peers| {
            peers.nodes.iter().filter(|node| node.online && node.role != Role::Learner).count() == 3
                && peers.nodes[0].role == Role::Leader
        };
        CAST.iter().try_for_each(|clone| self.stage.until(clone, "the three nodes vote", is_whole))
    }

    fn gather(&mut self) -> Result<()> {
        self.scene("Three clones, three nodes, no hub");
        self.stage
            .write(".gitconfig", "[user]\nname = demo\nemail = demo@example.org\n[init]\ndefaultBranch = main\n")?;
        self.stage.write("origin/src/login.rs", "fn login() {}\n")?;
        ["git init", "git add .", "git commit -m start"]
            .iter()
            .try_for_each(|line| self.quietly("origin", line, 0).map(drop))?;
        CAST.iter().try_for_each(|clone| self.quietly("", &format!("git clone origin {clone}"), 0).map(drop))?;
        // Any free port, so that a bus of the user's own keeps its usual one.
        self.quietly("alice", "bus serve --port 0", 0)?;
        self.show("alice", "bus join --name alice", 0)?;
        let ticket = self.quietly("alice", "bus invite --uses 2", 0)?;
        CAST[1..]
            .iter()
            .try_for_each(|agent| self.quietly(agent, &format!("bus join {ticket} --name {agent}"), 0).map(drop))?;
        self.remark("bob and carol join with a ticket from `bus invite`.");
        self.until_whole()?;
        self.show("carol", "bus peers", 0)
    }

    fn collide(&mut self) -> Result<()> {
        self.scene("Two agents want one file");
        self.show("bob", "bus claim login --note 'Move login to tokens'", 0)?;
        self.show("bob", "bus lock src/login.rs --note 'rewriting it'", 0)?;
        self.show("carol", "bus lock src/login.rs", 1)?;
        self.scene("They negotiate");
        self.show("carol", "bus say bob 'May I take the login work over?' --blocking", 0)?;
        self.until_shown("bob", "bus sync --peek", "May I take")?;
        self.show("bob", "bus wait", 0)?;
        self.show("bob", "bus resolve t1 'Yes: carol finishes `login()`'", 0)
    }

    fn crash(&mut self) -> Result<()> {
        self.scene("The leader is killed");
        let killed = Instant::now();
        self.stage.signal("alice", Signal::KILL);
        self.stage.until("carol", "another node leads", |peers| peers.quorum && peers.nodes[0].role != Role::Leader)?;
        self.remark(format!(
            "kill -9 on alice's node. Another leads {} ms later, and bob's lock stands.",
            killed.elapsed().as_millis()
        ));
        self.show("carol", "bus lock docs/", 0)?;
        self.show("carol", "bus locks", 0)?;
        self.quietly("alice", "bus status", 0)?;
        self.remark("alice's next command starts her node again.");
        self.until_whole()
    }

    fn hand_off(&mut self) -> Result<()> {
        self.scene("A handoff carries the claim, its locks and the uncommitted work");
        self.stage.write("bob/src/login.rs", "fn login() { issue_token() }\n")?;
        self.show("bob", "bus handoff carol login --next 'Write the tests' --patch", 0)?;
        self.until_shown("carol", "bus sync", "Write the tests")?;
        self.show("carol", "bus accept h1 --apply", 0)?;
        self.show("carol", "cat src/login.rs", 0)
    }

    fn go_offline(&mut self) -> Result<()> {
        self.scene("carol works offline, and it merges");
        self.remark("The other two nodes are frozen, as if she had boarded a train.");
        CAST[..2].iter().for_each(|clone| self.stage.signal(clone, Signal::STOP));
        self.stage.until("carol", "the quorum is lost", |peers| !peers.quorum)?;
        self.show("carol", "bus lock tests/login.rs", 3)?;
        self.show("carol", "bus say all 'Wrote the tests on the train'", 0)?;
        CAST[..2].iter().for_each(|clone| self.stage.signal(clone, Signal::CONT));
        self.remark("She is back. Nobody types a command to merge.");
        self.until_shown("alice", "bus chat", "on the train")?;
        self.until_shown("carol", "bus sync --peek", "has been merged")?;
        self.show("carol", "bus sync", 0)?;
        self.show("alice", "bus chat", 0)
    }

    /// Leaves some things for the person at the page to settle.
    fn open_page(&mut self) -> Result<()> {
        self.until_whole()?;
        self.quietly("alice", "bus claim release --note 'Cut version 2.0' --status blocked --waiting-on login", 0)?;
        self.quietly("alice", "bus board add Conventions 'Run `cargo test` before **every** handoff'", 0)?;
        self.quietly("bob", "bus claim manual --note 'Document the tokens' --scope docs/ --status working", 0)?;
        self.quietly("bob", "bus lock docs/tokens.md --wait --timeout 0", 4)?;
        self.quietly(
            "alice",
            "bus say carol 'Should tokens last an hour or a day?' --blocking --topic 'How long tokens last'",
            0,
        )?;
        let ready = self.stage.leave_running("alice", "bus ui --json")?;
        let url = ready.parse::<serde_json::Value>().ok().and_then(|ready| ready["url"].as_str().map(String::from));
        (self.tell)(Beat::Page { url: url.ok_or_else(|| went_wrong(ready))? });
        Ok(())
    }
}

/// With `keeps_page`, it goes on until it is interrupted.
pub fn play(keeps_page: bool, pause: Duration, tell: &mut dyn FnMut(Beat)) -> Result<()> {
    let runtime = crate::node::process::runtime().context("start the demo")?;
    let signalled = runtime.block_on(async { crate::process::end_signal(&[SignalKind::hangup()]) })?;
    let stage = Arc::new(Stage::new()?);
    let interrupted = stage.clone();
    let clearer = std::thread::spawn(move || {
        runtime.block_on(signalled);
        interrupted.clear();
    });
    let mut story = Story { stage: &stage, tell, pause };
    let scenes = [Story::gather, Story::collide, Story::crash, Story::hand_off, Story::go_offline];
    let mut told = scenes.into_iter().try_for_each(|scene| scene(&mut story));
    if keeps_page {
        told = told.and_then(|()| story.open_page()).map(|()| drop(clearer.join()));
    }
    // Ctrl-C also ends the command in hand, which is no fault of the demo's.
    if told.is_err() {
        std::thread::sleep(SIGNAL_ARRIVES);
        if stage.is_cleared() {
            return Ok(());
        }
    }
    stage.clear();
    told.map(|()| {
        story.remark(
            "That is all, and nothing is left behind. Start with `bus join --name NAME` in a clone of your own.",
        )
    })
}
