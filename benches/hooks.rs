//! Times whole hook processes on a three-node bus, in turn with `/bin/true` and hcom's hook.
//! It needs `hcom` on the PATH: `cargo bench --bench hooks`.

#[allow(dead_code)]
#[path = "../tests/support/mod.rs"]
mod support;
#[allow(dead_code)]
mod timing;

use serde_json::{Value, json};
use support::{BUS, Site, World};
use timing::hcom::{self, edit, event, pipe};
use timing::{TRUE, median, word};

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

fn main() {
    let world = World::new();
    let [alice, bob, _] = world.mesh(["alice", "bob", "carol"]);
    alice.ok(&["lock", "README.md"]);
    bob.sees(&["locks"], "README.md");
    hooks(&world, &bob);
}
