//! `demo`, `doctor`, `service`, completions, the man page and progress bars.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::opencode::{OpenCode, write_roster};
use crate::support::{BUS, Site, World, eventually, finish, signal};

/// With `bus`, git and a shell's tools on its PATH, and whatever a test puts beside `bus`.
fn with_own_bin(world: &World, site: &Site) -> Site {
    fs::create_dir(world.root.join("bin")).unwrap();
    std::os::unix::fs::symlink(BUS, world.root.join("bin/bus")).unwrap();
    site.with("PATH", &format!("{}/bin:/usr/bin:/bin", world.root.display()))
}

fn add_program(world: &World, name: &str, script: &str) {
    world.site("bin").write(name, format!("#!/bin/sh\n{script}\n"));
    fs::set_permissions(world.root.join("bin").join(name), PermissionsExt::from_mode(0o755)).unwrap();
}

#[test]
fn the_demo_tells_the_story_and_leaves_nothing_even_if_interrupted() {
    let world = World::new();
    let home = world.site("home").with("BUS_AGENT", "me");
    let mut demo = home.spawn(&["demo", "--ui", "--json"]);
    let told: Value = BufReader::new(demo.stdout.take().unwrap()).lines().next().unwrap().unwrap().parse().unwrap();
    for words in ["is locked by bob", "The leader is killed", "issue_token", "Provisional", "has been merged"] {
        assert!(told["story"].to_string().contains(words), "{words}");
    }
    let (url, token) = told["url"].as_str().unwrap().split_once("/?").unwrap();
    let status: Value = ureq::post(format!("{url}/api/get_status?{token}"))
        .send("")
        .unwrap()
        .into_body()
        .read_to_string()
        .unwrap()
        .parse()
        .unwrap();
    let node = rustix::process::Pid::from_raw(status["node"]["pid"].as_i64().unwrap() as i32).unwrap();
    signal(demo.id() as i32, Signal::INT);
    assert_eq!(finish(demo).code, 0);
    assert!(ureq::get(url).call().is_err_and(|error| matches!(error, ureq::Error::Io(_))));
    eventually("its nodes are gone", || rustix::process::test_kill_process(node).is_err());
    assert_eq!(fs::read_dir(&home.dir).unwrap().count(), 1, "only .gitconfig");
}

/// Each problem as `check: fix`.
fn problems(site: &Site) -> Vec<String> {
    let ran = site.run(&["doctor", "--json"]);
    let findings = ran.out.parse::<Value>().unwrap()["findings"].take();
    let problems = findings.as_array().unwrap().iter().filter(|finding| finding["level"] == "problem");
    let problems: Vec<String> = problems
        .map(|found| format!("{}: {}", found["check"].as_str().unwrap(), found["fix"].as_str().unwrap()))
        .collect();
    assert_eq!(ran.code, i32::from(!problems.is_empty()));
    problems
}

#[test]
fn the_doctor_names_each_fault_with_a_fix_that_works() {
    let world = World::new();
    let [alice, bob] = world.mesh(["alice", "bob"]);
    let (bob, home) = (with_own_bin(&world, &bob), world.site("home"));
    let fix = |check: &str| {
        let [problem] = &problems(&bob)[..] else { panic!("{:?}", problems(&bob)) };
        assert_eq!(
            finish(bob.program("sh").args(["-c", problem.strip_prefix(check).unwrap()]).spawn().unwrap()).code,
            0
        );
        assert!(bob.ok(&["doctor"]).contains("All is well"));
    };
    home.write(".claude/settings.json", "{}");
    fix("claude: ");
    home.write(".claude/settings.json", home.read(".claude/settings.json").replace("/bin/bus hook", "/old/bus hook"));
    fix("claude: ");
    fs::set_permissions(bob.store(), PermissionsExt::from_mode(0o755)).unwrap();
    fix("store: ");
    assert!(problems(&bob.with("PATH", "/usr/bin:/bin")).iter().any(|problem| problem.starts_with("path: ")));

    let server = OpenCode::serving(&bob, &["api"]);
    assert!(problems(&bob).is_empty());
    write_roster(&bob, json!({ "baseUrl": "http://127.0.0.1:1" }), &["api"]);
    drop(server);
    alice.end_node(Signal::KILL);
    let checks: Vec<String> = problems(&bob).iter().map(|problem| problem.split(':').next().unwrap().into()).collect();
    assert_eq!(checks, ["quorum", "reach", "roster"]);
    assert!(problems(&bob.cd("../seed"))[0].contains("bus join"));
}

#[test]
fn a_service_is_installed_for_systemd_and_takes_the_place_of_a_running_node() {
    let world = World::new();
    let site = with_own_bin(&world, &world.clone_repo("a 100% \"odd\" $dir"));
    add_program(&world, "systemctl", "echo \"$@\" >> \"$HOME/asked\"; [ ! -e \"$HOME/broken\" ]");
    let service = |words: &[&'static str]| [&["service"], words, &["--manager", "systemd"]].concat();
    site.fails(1, &service(&["install"]), "not on a bus");
    site.ok(&["join", "--name", "alice"]);
    assert_eq!(site.run(&service(&["status"])).code, 1);
    let installed = site.json(&service(&["install"]));
    let (name, file) = (installed["name"].as_str().unwrap(), installed["file"].as_str().unwrap());
    let line = format!(
        r#"ExecStart=":{0}/bin/bus" "service" "run" "node" "--store" "{0}/a 100%% \"odd\" $dir/.git/bus""#,
        world.root.display()
    );
    assert!(site.read(file).contains(&line), "{}", site.read(file));
    assert!(
        site.read("../home/asked")
            .starts_with(&format!("--user daemon-reload\n--user enable {name}\n--user restart {name}\n"))
    );

    let running = site.spawn(&["service", "run", "node"]);
    eventually("it is the node", || site.running_pid() == Some(running.id() as i32));
    site.ok(&["locks"]);
    fs::remove_dir_all(site.store()).unwrap();
    assert_eq!(finish(running).code, 0);
    site.ok(&["service", "run", "node"]);
    assert!(!site.store().exists());
    assert!(site.cd("..").ok(&service(&["uninstall"])).contains(&format!("--name {name}")));
    assert_eq!(site.cd("..").json(&[service(&["uninstall"]), vec!["--name", name]].concat())["installed"], false);
    assert!(site.read("../home/asked").ends_with(&format!("disable --now {name}\n")));

    site.write("../home/broken", "");
    site.fails(1, &service(&["install", "relay"]), "daemon-reload` failed");
    assert_eq!(fs::read_dir(std::path::Path::new(file).parent().unwrap()).unwrap().count(), 0);
}

#[test]
fn a_relay_and_a_server_are_installed_for_launchd() {
    let world = World::new();
    let site = with_own_bin(&world, &world.site("seed"));
    let launchctl = "case $1 in bootstrap) touch ~/loaded;; bootout) rm ~/loaded;; *) [ -e ~/loaded ] && echo 'state = running';; esac";
    add_program(&world, "launchctl", launchctl);
    write_roster(&site, json!({ "managed": {} }), &[]);
    site.fails(2, &["service", "install", "relay", "--", "--prot", "1"], "--prot");
    for (kind, options, ending) in
        [("relay", &["--", "--host", "<a&b>"][..], "<a&b>"), ("server", &[], "spacebus.json")]
    {
        let installed = site.json(&[&["service", "install", kind, "--manager", "launchd"], options].concat());
        let job: Value = plist::from_file(installed["file"].as_str().unwrap()).unwrap();
        assert!(installed["running"] == true && job["Label"] == installed["name"]);
        assert!(job["ProgramArguments"].as_array().unwrap().last().unwrap().as_str().unwrap().ends_with(ending));
        site.ok(&["service", "uninstall", kind, "--manager", "launchd"]);
        assert!(!world.root.join("home/loaded").exists());
    }
}

#[test]
fn completions_and_the_man_page_know_every_commands_options() {
    let world = World::new();
    let home = world.site("home");
    home.write("completions", home.ok(&["completions", "bash"]));
    let script = ". ./completions; COMP_WORDS=(bus lock --sh); COMP_CWORD=2; _bus bus --sh lock; echo $COMPREPLY";
    assert_eq!(finish(home.program("bash").args(["-c", script]).spawn().unwrap()).out, "--shared\n");
    let page = home.ok(&["man"]);
    assert!(
        [".TH bus", ".SS \"bus roster share\"", r"\-\-blocking", "Exit codes"].iter().all(|words| page.contains(words)),
        "{page}"
    );
}

#[test]
#[cfg(target_os = "linux")]
fn a_first_sync_at_a_terminal_shows_a_bar_and_is_seen_to_its_end() {
    let world = World::new();
    let [alice] = world.mesh(["alice"]);
    let lines: Vec<Value> =
        (0..8000).map(|nth| json!({ "from_name": "alice", "body": format!("message {nth}"), "ts": nth })).collect();
    alice.write("../old/state.json", json!({ "peers": {}, "public": lines }).to_string());
    alice.ok(&["import", "../old"]);
    let bob = world.clone_repo("bob").with("TERM", "xterm");
    let join = format!("{BUS} join {} --name bob", alice.ticket());
    let shown =
        finish(bob.program("script").args(["--quiet", "--return", "--command", &join, "/dev/null"]).spawn().unwrap());
    assert!(shown.code == 0 && shown.out.contains("Fetching the history"), "{shown:?}");
    assert_eq!(bob.column(&["chat", "-n", "9000"], "messages", "from").len(), 8000);
}
