//! Times whole `bus` processes beside `/bin/true`, on a three-node bus that is empty and on one
//! with a long history. `cargo bench -- lock say` runs only the rows with those words.
//!
//! The three are run in turn, so that a change in the machine's load moves them together.

#[allow(dead_code)]
#[path = "../tests/support/mod.rs"]
mod support;
#[allow(dead_code)]
mod timing;

use std::collections::BTreeMap;
use std::time::Duration;

use meshbus::{Client, api};
use support::{Site, World};
use timing::{TRUE, median, time, word};

const MESSAGES: usize = 10_000;
const HELD_LOCKS: usize = 10_000;
const WARM_UP: usize = 3;

/// How many rounds, and the commands of one round, which leave the bus as they found it.
///
/// A step is `agent: arguments`. `alice` is on the leader, `bob` on a follower, and `dave` on
/// bob's node. `{n}` is a random word, `{id}` the id that the step before printed, and a step that
/// starts with `-` is not timed.
const ROUNDS: &[(usize, &[&str])] = &[
    (300, &["bob: locks"]),
    (300, &["bob: peers"]),
    (300, &["bob: sync"]),
    (300, &["bob: lock src/{n}.rs", "bob: unlock src/{n}.rs"]),
    (100, &["alice: lock lib/{n}.rs", "-alice: unlock lib/{n}.rs"]),
    (100, &["bob: lock gen/{n}/**/*.rs", "-bob: unlock --all"]),
    (100, &["bob: claim {n} --scope src/{n}/", "bob: claims", "bob: unclaim {n}"]),
    (
        100,
        &[
            "-bob: say dave {n} --blocking --json",
            "dave: wait",
            "dave: reply {id} yes",
            "bob: thread {id}",
            "bob: resolve {id} agreed",
        ],
    ),
    (50, &["bob: say dave {n} --json", "bob: decide {id} settled", "-dave: sync"]),
    (50, &["bob: board add notes {n}", "bob: board", "alice: board reset"]),
    (50, &["bob: done {n} --files src/a.rs", "bob: log", "bob: search {n}", "bob: events", "bob: status"]),
    (300, &["bob: say all {n} is a message of about the usual length, which is eighty bytes or so"]),
    (100, &["bob: chat"]),
    (
        30,
        &[
            "-bob: claim {n}",
            "-bob: handoff dave {n} --next go --json",
            "dave: reject {id}",
            "bob: handoff dave {n} --next go --json",
            "dave: capsule {id}",
            "dave: accept {id}",
            "bob: takeover {n}",
            "-bob: unclaim {n}",
        ],
    ),
    (
        30,
        &[
            "bob: invite",
            "bob: invite revoke",
            "dave: leave",
            "bob: join --name dave",
            "alice: peers rm dave",
            "-bob: join --name dave",
        ],
    ),
    (30, &["-alice: status --json", "alice: peers promote {id}"]),
    (3, &["bob: events --verify", "bob: archive ../archive", "bob: import ../old"]),
    (10, &["bob: net", "bob: guide", "bob: schema", "bob: install-hooks claude", "bob: uninstall-hooks claude"]),
    (3, &["carol: stop", "carol: serve"]),
];

/// Run last, with [`HELD_LOCKS`] held on the larger bus.
const WITH_LOCKS_HELD: &[&str] = &["bob: lock src/{n}.rs --note crowded", "bob: unlock src/{n}.rs --json"];

struct Bus {
    _world: World,
    sites: BTreeMap<&'static str, Site>,
    last_id: String,
}

impl Bus {
    fn new(messages: usize) -> Self {
        let world = World::new();
        let [alice, bob, carol] = world.mesh(["alice", "bob", "carol"]);
        bob.ok(&["join", "--name", "dave"]);
        bob.write(
            "../old/state.json",
            r#"{"peers": {}, "public": [{"from_name": "alice", "body": "hello", "ts": 1}]}"#,
        );
        let mut random = fastrand::Rng::with_seed(1);
        let mut clients = [&alice, &carol].map(|site| Client::open(&site.dir).unwrap());
        for nth in 0..messages {
            let body = (0..12).map(|_| word(&mut random)).collect::<Vec<_>>().join(" ");
            clients[nth % 2].call(api::Say { body, ..Default::default() }).unwrap();
        }
        let sites = [("alice", &alice), ("bob", &bob), ("dave", &bob), ("carol", &carol)];
        let sites = BTreeMap::from(sites.map(|(name, site)| (name, site.with("BUS_AGENT", name))));
        alice.ok(&["say", "all", "ready"]);
        for site in sites.values() {
            site.sees(&["search", "ready"], "ready");
            site.ok(&["sync", "--skip"]);
        }
        Self { _world: world, sites, last_id: String::new() }
    }

    fn hold_locks(&self) {
        let mut carol = Client::open(&self.sites["carol"].dir).unwrap();
        let paths: Vec<String> = (0..HELD_LOCKS).map(|nth| format!("src/module{}/file{nth}.rs", nth % 97)).collect();
        for paths in paths.chunks(1000) {
            carol.call(api::Lock { targets: carol.targets(paths, None).unwrap(), ..Default::default() }).unwrap();
        }
        self.sites.values().for_each(|site| drop(site.ok(&["events"])));
        std::thread::sleep(Duration::from_secs(3));
    }

    fn step(&mut self, step: &str, word: &str) -> Duration {
        let (agent, line) = step.trim_start_matches('-').split_once(": ").unwrap();
        let (site, line) = (&self.sites[agent], line.replace("{n}", word).replace("{id}", &self.last_id));
        let mut command = site.program(&site.program);
        let (took, out) = time(command.args(line.split(' ')), 0);
        if let Ok(json) = serde_json::from_slice::<serde_json::Value>(&out.stdout) {
            self.last_id = json["thread"]
                .as_str()
                .or(json["id"].as_str())
                .or(json["node"]["id"].as_str())
                .unwrap_or_default()
                .into();
        }
        took
    }
}

fn measure(buses: &mut [Bus; 2], rounds: usize, steps: &[&str], random: &mut fastrand::Rng) {
    let mut samples = vec![[Vec::new(), Vec::new(), Vec::new()]; steps.len()];
    for round in 0..rounds + WARM_UP {
        let word = word(random);
        for (step, samples) in steps.iter().zip(&mut samples) {
            // Each bus goes first in turn, since the second runs beside what the first left its nodes to do.
            for which in [round % 2, 1 - round % 2] {
                let floor = time(&mut buses[which].sites["bob"].program(TRUE), 0).0;
                let took = buses[which].step(step, &word);
                if round >= WARM_UP {
                    samples[which].push(took);
                    samples[2].push(floor);
                }
            }
        }
    }
    for (step, samples) in steps.iter().zip(samples).filter(|(step, _)| !step.starts_with('-')) {
        let [empty, long, floor] = samples.map(median);
        let label: String = step.replace(" --json", "").chars().take(36).collect();
        println!("{label:36} {floor:7.2} {empty:8.2} {long:8.2} {:8.1}x {:8.2}x", empty / floor, long / empty);
    }
}

fn main() {
    let words: Vec<String> = timing::arguments();
    let chosen = |steps: &[&str]| {
        words.is_empty() || steps.iter().any(|step| step.split(' ').any(|part| words.iter().any(|word| word == part)))
    };
    let (mut buses, mut random) = ([Bus::new(0), Bus::new(MESSAGES)], fastrand::Rng::new());
    println!("Medians in ms. `long` has {MESSAGES} messages.");
    println!("{:36} {:>7} {:>8} {:>8} {:>9} {:>9}", "", "true", "empty", "long", "/ true", "/ empty");
    for (rounds, steps) in ROUNDS.iter().filter(|(_, steps)| chosen(steps)) {
        measure(&mut buses, *rounds, steps, &mut random);
    }
    if chosen(WITH_LOCKS_HELD) {
        println!("`long` now holds {HELD_LOCKS} locks too.");
        buses[1].hold_locks();
        measure(&mut buses, 300, WITH_LOCKS_HELD, &mut random);
    }
}
