//! Times whole hook processes on a three-node bus, in turn with `/bin/true` and hcom's hook, and then MCP calls.
//! It needs `hcom` on the PATH: `cargo bench --bench hooks`.

#[allow(dead_code)]
#[path = "../tests/support/mod.rs"]
mod support;
#[allow(dead_code)]
mod timing;

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::time::Instant;

use serde_json::{Value, json};
use support::{BUS, Site, World};
use timing::hcom::{self, edit, event, pipe};
use timing::{TRUE, median, time, word};

const ROUNDS: usize = 400;

fn hooks(world: &World, site: &Site) {
    let (hcom, outside, mut random) = (hcom::start(world), world.site("seed"), fastrand::Rng::new());
    let shell = |site: &Site, command: &str| event(site, "PreToolUse", "Bash", json!({ "command": command }));
    type Payload<'a> = &'a dyn Fn(&Site, &str) -> Value;
    let rows: [(&str, &Site, i32, Payload); 9] = [
        ("edit, file already held", site, 0, &|site, _| edit(site, "src/a.rs")),
        ("edit, held by another", site, 2, &|site, _| edit(site, "README.md")),
        ("edit, new lock", site, 0, &|site, word| edit(site, &format!("src/{word}.rs"))),
        ("write of 1 MB, already held", site, 0, &|site, word| {
            event(
                site,
                "PreToolUse",
                "Write",
                json!({ "file_path": site.dir.join("src/a.rs"), "content": format!("{word:9}\n").repeat(100_000) }),
            )
        }),
        ("shell, no write", site, 0, &|site, word| shell(site, &format!("cargo test {word} 2>&1 | tail -n 20"))),
        ("shell, file already held", site, 0, &|site, word| {
            shell(site, &format!("cd src && sed -i 's/a/{word}/' a.rs"))
        }),
        ("after a tool, no mail", site, 0, &|site, _| event(site, "PostToolUse", "Read", json!({}))),
        ("edit, outside any bus", &outside, 0, &|site, word| edit(site, &format!("src/{word}.rs"))),
        ("shell, outside any bus", &outside, 0, &|site, word| {
            shell(site, &format!("cargo test {word} 2>&1 | tail -n 20"))
        }),
    ];
    println!("{:30} {:>6} {:>6} {:>6} {:>7} {:>7}", "Medians in ms", "true", "hcom", "bus", "/ true", "/ hcom");
    for (label, site, code, payload) in rows {
        let mut samples = [Vec::new(), Vec::new(), Vec::new()];
        for round in 0..ROUNDS {
            let word = word(&mut random);
            let (ours, theirs) = (payload(site, &word), payload(&hcom, &word));
            let their_hook = if ours["hook_event_name"] == "PreToolUse" { "pre" } else { "post" };
            for which in (0..3).map(|nth| (nth + round) % 3) {
                samples[which].push(match which {
                    0 => pipe(site, &[TRUE], &ours, 0),
                    1 => hcom::pipe_as_session(&hcom, their_hook, &theirs),
                    _ => pipe(site, &[BUS, "hook", "claude"], &ours, code),
                });
            }
        }
        let [floor, hcom, bus] = samples.map(median);
        println!("{label:30} {floor:6.2} {hcom:6.2} {bus:6.2} {:6.1}x {:6.2}x", bus / floor, bus / hcom);
    }
}

fn tools(site: &Site) {
    let mut server = site.program(BUS).arg("mcp").stdin(Stdio::piped()).spawn().unwrap();
    let (mut requests, mut answers) =
        (server.stdin.take().unwrap(), BufReader::new(server.stdout.take().unwrap()).lines());
    let mut ask = |method: &str, params: Value| {
        let (request, started) =
            (json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }), Instant::now());
        requests.write_all(format!("{request}\n").as_bytes()).unwrap();
        let answer = answers.next().unwrap().unwrap();
        assert!(answer.contains("\"result\"") && !answer.contains("\"isError\":true"), "{answer}");
        started.elapsed()
    };
    ask(
        "initialize",
        json!({ "protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": { "name": "bench", "version": "1" } }),
    );
    let calls = [
        ("sync", json!({})),
        ("say", json!({ "to": "all", "text": "hello" })),
        ("lock", json!({ "paths": ["x"] })),
        ("unlock", json!({ "all": true })),
    ];
    let mut samples = calls.each_ref().map(|_| (Vec::new(), Vec::new()));
    for _ in 0..ROUNDS {
        for ((name, arguments), (floors, times)) in calls.iter().zip(&mut samples) {
            floors.push(time(&mut site.program(TRUE), 0).0);
            times.push(ask("tools/call", json!({ "name": name, "arguments": arguments })));
        }
    }
    for ((name, _), (floors, times)) in calls.iter().zip(samples) {
        let (floor, bus) = (median(floors), median(times));
        println!("{:30} {floor:6.2} {:6} {bus:6.2} {:6.1}x", format!("MCP call: {name}"), "", bus / floor);
    }
    drop(requests);
    server.wait().unwrap();
}

fn main() {
    let world = World::new();
    let [alice, bob, _] = world.mesh(["alice", "bob", "carol"]);
    alice.ok(&["lock", "README.md"]);
    bob.sees(&["locks"], "README.md");
    hooks(&world, &bob);
    tools(&bob);
}
