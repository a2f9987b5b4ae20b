//! The real agent CLIs, with a mock model, in namespaces that no packet can leave. These need root, tmux and the
//! packages that `tests/agents/run` installs; that script runs them.

#![cfg(target_os = "linux")]

mod clis;
mod delegation;
mod model;
#[allow(dead_code)]
#[path = "../support/mod.rs"]
mod support;

use std::time::Instant;

use clis::Agent;
use serde_json::json;
use support::namespaces::in_namespaces;
use support::{World, eventually};

fn keeps_to_the_bus(cli: &'static str) {
    let world = World::new();
    let [bob, site] = world.mesh(["bob", "owner"]);
    bob.ok(&["lock", "src/a.rs", "--note", "moving the parser"]);
    let mut agent = Agent::new(&world, &site, cli);
    agent.prompt(false);
    let mut step = agent.step().has_heard("This project is on a bus");
    let skill = if cli == "codex" { "bus/SKILL.md" } else { "How to share a repository with other coding agents" };
    assert!(step.everything().contains(skill), "the skill is not offered");
    let name = agent.name();
    if let Some(read) = agent.read("src/a.rs") {
        step.call(read);
        step = agent.step().has_heard("three");
    }

    step.call(agent.write("src/a.rs", "mine\n"));
    agent
        .step()
        .has_heard("locked by bob")
        .has_heard("moving the parser")
        .call(agent.shell("cd src && echo mine > a.rs"));
    agent.step().has_heard("locked by bob").call(agent.write("free.txt", "mine\n"));
    let step = agent.step();
    assert_eq!([site.read("src/a.rs"), site.read("free.txt")], ["one\ntwo\nthree\n", "mine\n"]);
    eventually("the file is locked", || bob.locks().contains(&format!("free.txt {name}")));

    bob.ok(&["say", &name, "mind the schema"]);
    bob.sees(&["thread", "t1"], "delivered");
    step.call(agent.shell("bus say all from-the-shell"));
    let step = match cli {
        "codex" => agent.step().has_heard("mind the schema").has_heard("use the MCP tools"),
        // Nothing that a hook says after a tool reaches Kimi's model.
        "kimi" => agent.step(),
        _ => agent.step().has_heard("mind the schema"),
    };
    step.call(agent.bus("say", json!({ "to": "all", "text": "from-a-tool" })));
    let step = agent.step();
    assert!(!step.news().contains("mind the schema"));
    assert_eq!(
        site.column(&["chat"], "messages", "from"),
        vec![name.clone(); if cli == "codex" { 1 } else { 2 }],
        "{}",
        step.news()
    );
    step.finish();
    agent.exits();
    // Without its terminal interface, Kimi says nothing when a turn ends.
    if cli != "kimi" {
        eventually("the lock ends with the turn", || bob.locks() == ["src/a.rs bob"]);
    }

    bob.ok(&["say", &name, "while you were away"]);
    bob.sees(&["thread", "t2"], "delivered");
    agent.prompt(true);
    agent.step().has_heard("while you were away").finish();
    agent.exits();
    assert_eq!(agent.name(), name);
}

fn is_woken_and_held(cli: &'static str) {
    let world = World::new();
    let [bob, site] = world.mesh(["bob", "owner"]);
    let agent = Agent::new(&world, &site, cli);
    agent.open_terminal();
    let mut step = agent.step();
    for thread in ["t1", "t2"] {
        step.call(agent.write(thread, "mine\n"));
        agent.step().finish();
        eventually("the turn ends", || site.locks().is_empty());
        // Long enough for the session to be at rest, so that the figure below is that of a wake.
        std::thread::sleep(std::time::Duration::from_secs(2));
        let sent = Instant::now();
        bob.ok(&["say", &agent.name(), "which schema?", "--blocking"]);
        let woken = agent.step().has_heard("Automatic notice");
        eprintln!("{cli} called the model {:?} after the message was sent", sent.elapsed());
        assert!(woken.news().contains("which schema?") || cli == "pi", "{}", woken.news());
        woken.finish();
        let held = agent.step().has_heard("bob is blocked on your answer");
        held.call(agent.bus("reply", json!({ "thread": thread, "text": "the second" })));
        bob.sees(&["thread", thread], "the second");
        step = agent.step();
    }
}

macro_rules! for_each_cli {
    ($test:ident: $($cli:ident)*) => {
        mod $test {
            $(
                #[test]
                #[ignore = "needs root and the agent CLIs"]
                fn $cli() {
                    super::in_namespaces(|| super::$test(stringify!($cli)));
                }
            )*
        }
    };
}

for_each_cli!(keeps_to_the_bus: claude codex opencode pi kimi gemini);
for_each_cli!(is_woken_and_held: claude codex opencode pi);

#[test]
#[ignore = "needs root and the agent CLIs"]
fn claude_and_codex_on_two_nodes_negotiate_and_hand_off() {
    in_namespaces(|| {
        let world = World::new();
        let [here, there] = world.mesh(["here", "there"]);
        let (claude, codex) = (Agent::new(&world, &here, "claude"), Agent::new(&world, &there, "codex"));
        claude.open_terminal();
        claude.step().call(claude.shell("bus claim parser && bus lock parser.rs"));
        claude.step().call(claude.write("parser.rs", "half\n"));
        claude.step().finish();

        codex.open_terminal();
        codex.step().call(codex.write("parser.rs", "mine\n"));
        let ask = json!({ "to": claude.name(), "text": "may I take the parser?", "blocking": true });
        codex.step().has_heard(&format!("locked by {}", claude.name())).call(codex.bus("say", ask));
        codex.step().finish();

        let offer =
            format!("bus resolve t1b 'it is yours' && bus handoff {} parser --next 'finish it' --patch", codex.name());
        claude.step().has_heard("may I take the parser?").call(claude.shell(&offer));
        claude.step().has_heard("h1").finish();

        codex.step().has_heard("it is yours").call(codex.bus("accept", json!({ "id": "h1", "apply": true })));
        let step = codex.step();
        assert_eq!(there.read("parser.rs"), "half\n");
        step.call(codex.write("parser.rs", "whole\n"));
        codex.step().finish();
        assert_eq!(there.read("parser.rs"), "whole\n");
        eventually("the lock has moved", || here.locks() == [format!("parser.rs {}", codex.name())]);
        assert!(here.ok(&["board"]).contains("it is yours"));
    });
}
