//! The server that `bus` runs for a roster.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::mcp::Mcp;
use crate::opencode::{OpenCode, write_roster};
use crate::support::{Site, World, eventually, finish, signal};

/// A wrapper with a child in a process group of its own.
const WRAPPER: &str = r#"#!/bin/bash
echo "$0 $* agent=$BUS_AGENT umask=$(umask) $OPENCODE_SERVER_PASSWORD" >> "$HOME/starts"
set -m
sleep 600 & echo $! >> "$HOME/pids"
echo $$ >> "$HOME/pids"
[ -z "$ORPHAN" ] || (sleep 600 & echo $! >> "$HOME/pids")
echo "my password is $OPENCODE_SERVER_PASSWORD"
echo "opencode server listening on $URL"
wait
"#;

fn managed(world: &World, mock: &OpenCode, names: &[&str]) -> Site {
    let home = world.site("home");
    for name in names {
        home.write(&format!("bin/{name}"), WRAPPER.replace("$URL", &mock.url));
        fs::set_permissions(home.dir.join("bin").join(name), PermissionsExt::from_mode(0o755)).unwrap();
    }
    let site = world.site("seed").with("PATH", &format!("{}/bin:/usr/bin:/bin", home.dir.display()));
    write_roster(&site, json!({ "managed": {} }), &["api"]);
    site
}

fn starts(world: &World) -> Vec<String> {
    world.site("home").read("starts").lines().map(Into::into).collect()
}

fn survivors(world: &World) -> usize {
    let is_alive = |pid: &&str| {
        let mut system = sysinfo::System::new();
        system.refresh_processes(sysinfo::ProcessesToUpdate::Some(&[pid.parse().unwrap()]), true);
        system.processes().values().any(|process| process.status() != sysinfo::ProcessStatus::Zombie)
    };
    world.site("home").read("pids").lines().filter(is_alive).count()
}

#[test]
fn racing_callers_start_one_private_server_and_stopping_leaves_no_child() {
    let (world, mock) = (World::new(), OpenCode::start());
    let site = managed(&world, &mock, &["opencode"]).with("BUS_AGENT", "boss");
    Mcp::start(&site).refused("bus_task", json!({ "project": "api", "prompt": "go" }), "managed server is not running");
    assert_eq!(site.json(&["server", "status"])["running"], false);
    let racers: Vec<_> = (0..8).map(|_| site.spawn(&["task", "api", "go"])).collect();
    racers.into_iter().for_each(|racer| assert_eq!(finish(racer).code, 0));
    let [start] = &starts(&world)[..] else { panic!("{:?}", starts(&world)) };
    assert!(start.contains("opencode serve --port 0 --hostname 127.0.0.1 agent= "), "{start}");

    let (status, password) = (site.json(&["server", "start"]), start.rsplit(' ').next().unwrap());
    let log = std::path::Path::new(status["log"].as_str().unwrap());
    assert!(!fs::read_to_string(log).unwrap().contains(password) && !status.to_string().contains(password));
    assert_eq!(fs::metadata(log.with_file_name("discovery.json")).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(
        mock.state().authorizations[0],
        format!("Basic {}", data_encoding::BASE64.encode(format!("opencode:{password}").as_bytes()))
    );
    assert_eq!(survivors(&world), 2);
    assert_eq!(site.json(&["server", "stop"])["stopped"], true);
    assert_eq!(survivors(&world), 0);

    let site = site.with("ORPHAN", if cfg!(target_os = "linux") { "1" } else { "" });
    Mcp::start(&site.with("SPACE_BUS_MCP_SPAWN", "1")).call("bus_roster", json!({}));
    assert_ne!(starts(&world)[1], *start, "each start has its own password");
    site.ok(&["server", "stop"]);
    assert_eq!(survivors(&world), 0);
}

#[test]
fn a_killed_supervisor_or_server_is_healed_by_the_next_call() {
    let (world, mock) = (World::new(), OpenCode::start());
    let site = managed(&world, &mock, &["opencode", "harness"]);
    let foreground = site.spawn(&["server", "start", "--foreground"]);
    site.sees(&["server", "status"], "runs at");
    signal(foreground.id() as i32, Signal::KILL);
    finish(foreground);
    let status = site.json(&["server", "start"]);
    assert!(starts(&world).iter().all(|start| start.contains("harness serve")));
    assert_eq!((starts(&world).len(), survivors(&world)), (2, 2));

    let record = std::path::Path::new(status["log"].as_str().unwrap()).with_file_name("discovery.json");
    let mut forged: Value = serde_json::from_reader(File::open(&record).unwrap()).unwrap();
    forged["url"] = "http://192.0.2.1:1".into();
    fs::write(&record, forged.to_string()).unwrap();
    site.fails(1, &["task", "api", "go"], "not loopback");

    signal(status["pid"].as_i64().unwrap() as i32, Signal::KILL);
    site.sees(&["server", "status"], "not running");
    site.ok(&["task", "api", "go"]);
    assert_eq!(starts(&world).len(), 3);
    site.ok(&["server", "stop"]);
    eventually("nothing is left", || survivors(&world) == 0);
}

#[test]
fn a_server_that_cannot_start_says_why() {
    let world = World::new();
    let site = world.site("seed");
    let commands = [
        (json!(["no-such-program"]), "cannot run `no-such-program`"),
        (json!(["sh", "-c", "echo port in use; exit 3"]), "it said: port in use"),
        (json!(["sh", "-c", "echo listening on http://0.0.0.0:1; sleep 600"]), "not loopback"),
    ];
    for (command, cause) in commands {
        write_roster(&site, json!({ "managed": { "command": command } }), &[]);
        site.fails(1, &["server", "start"], cause);
    }
}

#[test]
fn a_server_that_a_node_starts_has_the_users_umask() {
    let (world, mock) = (World::new(), OpenCode::start());
    let site = managed(&world, &mock, &["opencode"]);
    site.ok(&["join", "--name", "owner"]);
    site.ok(&["roster", "share", "api"]);
    site.ok(&["task", "api@owner", "go"]);
    let own = finish(site.program("bash").args(["-c", "umask"]).spawn().unwrap()).out;
    assert!(starts(&world)[0].contains(&format!("umask={}", own.trim())));
    site.ok(&["server", "stop"]);
}
