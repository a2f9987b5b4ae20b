//! Times each feature through the command line, a running MCP server, the page's HTTP API and the library, in turn
//! with `/bin/true`, on a follower of three nodes: `cargo bench --bench interfaces`.

#[allow(dead_code)]
#[path = "../tests/support/opencode.rs"]
mod opencode;
#[allow(dead_code)]
#[path = "../tests/support/mod.rs"]
mod support;
#[allow(dead_code)]
mod timing;

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::time::{Duration, Instant};

use meshbus::api::{Errand, Request};
use meshbus::delegate::Lookup;
use meshbus::{Client, Delegator};
use serde_json::{Value, json};
use support::{BUS, Site, World};
use timing::{TRUE, median, sentence, time, word};

const ROUNDS: usize = 25;

/// One feature, as each interface is asked for it.
struct Step {
    label: &'static str,
    words: Vec<String>,
    tool: (&'static str, Value),
    /// An operation or an errand.
    request: Value,
}

/// A round leaves the bus as it found it, but for its history. `{id}` is the id that an earlier step gave.
fn steps(random: &mut fastrand::Rng) -> Vec<Step> {
    let step = |label, words: &[&str], tool, arguments, request| {
        let words = words.iter().map(|word| word.to_string()).collect();
        Step { label, words, tool: (tool, arguments), request }
    };
    let (name, text) = (word(random), sentence(random));
    let long: String = std::iter::repeat_with(|| word(random) + " ")
        .flat_map(|word| word.into_bytes())
        .take(100_000)
        .map(char::from)
        .collect();
    let many: Vec<String> = (0..500).map(|nth| format!("src/{}/{nth}.rs", word(random))).collect();
    let (many, path) = (many.iter().map(String::as_str).collect::<Vec<_>>(), format!("src/{name}.rs"));
    let read = |tool, operation: &str| step(tool, &[tool], tool, json!({}), json!({ operation: {} }));
    let on_paths = |label, tool, paths: &[&str]| {
        let targets: Vec<Value> = paths.iter().map(|path| json!({ "path": path })).collect();
        step(
            label,
            &[&[tool], paths].concat(),
            tool,
            json!({ "paths": paths }),
            json!({ tool: { "targets": targets } }),
        )
    };
    let say = |label, to, text: &str| {
        let request = json!({ "say": { "to": Some(to).filter(|to| *to != "all"), "body": text } });
        step(label, &["say", to, text], "say", json!({ "to": to, "text": text }), request)
    };
    let on_claim = |tool| step(tool, &[tool, &name], tool, json!({ "name": name }), json!({ tool: { "name": name } }));
    let on_id = |tool, operation: &str| {
        step(tool, &[tool, "{id}"], tool, json!({ "id": "{id}" }), json!({ operation: { "id": "{id}" } }))
    };
    let in_thread =
        |tool, request| step(tool, &[tool, "{id}", &text], tool, json!({ "thread": "{id}", "text": text }), request);
    vec![
        read("peers", "list_peers"),
        read("status", "get_status"),
        on_paths("lock", "lock", &[&path]),
        read("locks", "list_locks"),
        on_paths("unlock", "unlock", &[&path]),
        on_claim("claim"),
        read("claims", "list_claims"),
        step(
            "handoff",
            &["handoff", "alice", &name, "--next", &text],
            "handoff",
            json!({ "to": "alice", "claim": name, "next": text }),
            json!({ "offer": { "to": "alice", "claim": name, "capsule": { "next_action": text } } }),
        ),
        on_id("capsule", "get_handoff"),
        on_id("reject", "reject"),
        on_claim("unclaim"),
        say("say to all", "all", &text),
        read("chat", "get_chat"),
        say("say to one", "alice", &text),
        in_thread("reply", json!({ "reply": { "thread": "{id}", "body": text } })),
        on_id("thread", "get_thread"),
        in_thread("resolve", json!({ "finish_thread": { "thread": "{id}", "summary": text } })),
        step(
            "board add",
            &["board", "add", "notes", &text],
            "board_add",
            json!({ "section": "notes", "text": text }),
            json!({ "add_to_board": { "section": "notes", "text": text } }),
        ),
        read("board", "get_board"),
        step(
            "done",
            &["done", &text, "--files", "src/a.rs"],
            "done",
            json!({ "summary": text, "files": ["src/a.rs"] }),
            json!({ "done": { "summary": text, "files": ["src/a.rs"] } }),
        ),
        read("log", "get_log"),
        read("events", "get_events"),
        step("search", &["search", &name], "search", json!({ "text": name }), json!({ "search": { "words": name } })),
        step("sync", &["sync", "--peek"], "sync", json!({ "peek": true }), json!({ "sync": {} })),
        step(
            "task",
            &["task", "api", &text],
            "bus_task",
            json!({ "project": "api", "prompt": text }),
            json!({ "send": { "project": "api", "prompt": text } }),
        ),
        step(
            "task's status",
            &["status", "{id}"],
            "bus_status",
            json!({ "sessionId": "{id}" }),
            json!({ "status": "{id}" }),
        ),
        say("say 100 kB", "alice", &long),
        on_paths("lock 500", "lock", &many),
        on_paths("unlock 500", "unlock", &many),
    ]
}

/// A running `bus mcp` or `bus ui`.
struct Server(Child, Lines<BufReader<ChildStdout>>);

impl Server {
    fn start(site: &Site, words: &[&str]) -> Self {
        let mut child = site.program(BUS).args(words).stdin(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Self(child, lines)
    }

    fn ask(&mut self, method: &str, params: Value) -> Value {
        let request = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        self.0.stdin.as_ref().unwrap().write_all(format!("{request}\n").as_bytes()).unwrap();
        let mut answer: Value = self.1.next().unwrap().unwrap().parse().unwrap();
        assert!(answer["result"].is_object() && answer["result"]["isError"] != true, "{request}: {answer}");
        answer["result"]["structuredContent"].take()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

fn through_library(client: &mut Client, site: &Site, request: Value) -> Value {
    let lookup = || Lookup { dir: site.dir.clone(), config: Some(site.dir.join("spacebus.json")), ..Lookup::default() };
    match serde_json::from_value(request.clone()) {
        Ok(Request::Lock(lock)) => json!(client.lock(lock).unwrap()),
        Ok(Request::Done(done)) => json!(client.done(done).unwrap()),
        Ok(Request::Offer(offer)) => json!(client.handoff(offer, false).unwrap()),
        Ok(other) => json!(client.request(other).unwrap())[operation(&request)].take(),
        Err(_) => match serde_json::from_value(request).unwrap() {
            Errand::Send(task) => json!(Delegator::new(client, lookup()).send(task).unwrap()),
            Errand::Status(session) => json!(Delegator::new(client, lookup()).status(&session).unwrap()),
            other => panic!("{other:?} has no step"),
        },
    }
}

fn operation(request: &Value) -> &str {
    request.as_object().unwrap().keys().next().unwrap()
}

fn main() {
    let (world, mut random) = (World::new(), fastrand::Rng::new());
    let [alice, bob, _] = world.mesh(["alice", "bob", "carol"]);
    let mock = opencode::OpenCode::serving(&bob, &["api"]);
    bob.commit("roster");
    bob.git(&["push", "origin", "main"]);
    let mut page = Server::start(&bob, &["ui", "--json", "--name", "pat"]);
    let link: Value = page.1.next().unwrap().unwrap().parse().unwrap();
    let (browser, served) =
        (ureq::Agent::new_with_defaults(), bob.json(&["schema"])["properties"]["operations"]["properties"].take());
    // The page cannot offer work, so the library does it for the same person.
    let (bob, mut client) = (bob.with("BUS_AGENT", "pat"), Client::open(&bob.dir).unwrap().acting_as("pat"));
    let mut mcp = Server::start(&world.site("bob"), &["--as", "bob", "mcp"]);
    let hello = json!({ "protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": { "name": "bench", "version": "1" } });
    mcp.ask("initialize", hello);

    let labels: Vec<&str> = steps(&mut random).iter().map(|step| step.label).collect();
    let (mut samples, mut floors) = (vec![[const { Vec::<Duration>::new() }; 4]; labels.len()], Vec::new());
    for interface in (0..4).cycle().take(4 * ROUNDS) {
        let mut id = String::new();
        for (Step { words, tool, request, .. }, samples) in steps(&mut random).into_iter().zip(&mut samples) {
            let with_id = |value: Value| value.to_string().replace("{id}", &id).parse::<Value>().unwrap();
            let (arguments, request) = (with_id(tool.1), with_id(request));
            let (name, words) = (operation(&request).to_owned(), words.iter().map(|word| word.replace("{id}", &id)));
            floors.push(time(&mut bob.program(TRUE), 0).0);
            let (is_offered, started) = (interface != 2 || served[&name].is_object(), Instant::now());
            let result: Value = match interface {
                0 => serde_json::from_slice(&time(bob.program(BUS).arg("--json").args(words), 0).1.stdout).unwrap(),
                1 => mcp.ask("tools/call", json!({ "name": tool.0, "arguments": arguments })),
                2 if is_offered => {
                    let url = link["url"].as_str().unwrap().replace("/?", &format!("/api/{name}?"));
                    let answer = browser.post(url).send(request[&name].to_string()).unwrap();
                    serde_json::from_slice(&answer.into_body().read_to_vec().unwrap()).unwrap()
                }
                _ => through_library(&mut client, &bob, request),
            };
            samples[interface].extend(is_offered.then(|| started.elapsed()));
            id = ["thread", "id", "sessionId"].iter().find_map(|key| result[key].as_str()).map_or(id, String::from);
        }
        // The node follows a task until it ends.
        let last = mock.state().sessions.last().unwrap()["id"].as_str().unwrap().to_owned();
        mock.reply(&last, "done", json!({}));
        alice.ok(&["board", "reset"]);
        // What the large steps left the nodes to do would fall on the next round's first ones.
        std::thread::sleep(Duration::from_millis(800));
    }
    println!(
        "Medians in ms; /bin/true took {:.2}.\n{:14} {:>7} {:>7} {:>7} {:>7}",
        median(floors),
        "",
        "command",
        "MCP",
        "page",
        "library"
    );
    for (label, samples) in labels.into_iter().zip(samples) {
        let cells =
            samples.map(|times| if times.is_empty() { format!("{:7}", "") } else { format!("{:7.2}", median(times)) });
        println!("{label:14} {}", cells.join(" "));
    }
}
