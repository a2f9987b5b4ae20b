//! Three clones of one repository, from founding to a restart of everything.

use rustix::process::Signal;

use crate::support::{Site, World, eventually, finish};

fn leader(site: &Site) -> String {
    site.json(&["peers"])["leader"].as_str().unwrap_or_default().into()
}

#[test]
fn three_clones_talk_lock_fail_over_and_restart() {
    let world = World::new();
    let [alice, bob, carol] = world.mesh(["alice", "bob", "carol"]);
    let everyone = [&alice, &bob, &carol];
    let bus = alice.json(&["status"])["bus"]["id"].as_str().unwrap().to_owned();
    assert!(alice.read(".bus/mesh.json").contains(&bus));

    let waiting = carol.spawn(&["wait"]);
    bob.ok(&["say", "all", "good", "morning"]);
    assert!(finish(waiting).out.contains("bob: good morning"));
    carol.ok(&["board", "add", "Conventions", "run the tests"]);
    for site in everyone {
        site.sees(&["chat"], "bob: good morning");
        site.sees(&["board"], "carol: run the tests");
    }
    assert!(alice.ok(&["sync"]).contains("bob: good morning"));

    bob.cd("src").ok(&["claim", "auth"]);
    carol.fails(1, &["claim", "auth"], "claimed by bob");
    bob.cd("src/auth").ok(&["lock", "login.rs"]);
    alice.fails(1, &["lock", "src/auth/login.rs"], "locked by bob");
    carol.ok(&["lock", "README.md"]);
    carol.ok(&["unlock", "README.md"]);

    let ids = everyone.map(Site::node_id);
    let peers = bob.json(&["peers"]);
    assert_eq!(bob.column(&["peers"], "nodes", "id"), ids);
    assert_eq!(bob.column(&["peers"], "nodes", "path"), ["direct", "null", "direct"]);
    assert_eq!(bob.column(&["peers"], "agents", "host"), ["true", "false", "false"]);
    assert!(peers["nodes"][0]["rtt_ms"].as_f64().unwrap() > 0.0 && peers["nodes"][1]["self"] == true);

    eventually("rank 0 leads", || leader(&carol) == ids[0]);
    alice.end_node(Signal::KILL);
    carol.ok(&["lock", "after-failover"]);
    eventually("the next rank leads", || leader(&carol) == ids[1]);
    carol.fails(1, &["lock", "src/auth/"], "locked by bob");
    carol.ok(&["say", "all", "while you were down"]);
    alice.sees(&["chat"], "while you were down");
    eventually("rank 0 leads again", || everyone.iter().all(|site| leader(site) == ids[0]));

    everyone.iter().for_each(|site| drop(site.ok(&["stop"])));
    assert_eq!(everyone.map(Site::running_pid), [None; 3]);
    for site in everyone {
        assert_eq!(site.locks(), ["after-failover carol", "src/auth/login.rs bob"]);
        assert_eq!(site.column(&["chat"], "messages", "body"), ["good morning", "while you were down"]);
        assert_eq!(site.column(&["claims"], "claims", "owner"), ["bob"]);
    }
    eventually("they find each other", || everyone.iter().all(|site| leader(site) == ids[0]));
    bob.ok(&["unclaim", "auth"]);
    alice.ok(&["claim", "auth"]);
}

#[test]
fn of_eight_racers_on_three_nodes_one_wins_and_the_rest_are_told_who() {
    let world = World::new();
    let sites = world.mesh(["a", "b", "c"]);
    let racers: Vec<(String, &Site)> = (0..8).map(|nth| (format!("racer{nth}"), &sites[nth % 3])).collect();
    racers.iter().for_each(|(name, site)| drop(site.ok(&["join", "--name", name])));
    for (command, target) in [("claim", "t1"), ("lock", "a.rs"), ("claim", "t2"), ("lock", "src/")] {
        let running: Vec<_> =
            racers.iter().map(|(name, site)| (name, site.spawn(&["--as", name, command, target]))).collect();
        let (won, lost): (Vec<_>, Vec<_>) =
            running.into_iter().map(|(name, child)| (name, finish(child))).partition(|(_, ran)| ran.code == 0);
        assert_eq!(won.len(), 1, "{won:?}");
        for (_, ran) in lost {
            assert!(ran.code == 1 && ran.err.contains(&format!("by {}", won[0].0)), "{ran:?}");
        }
    }
}

#[test]
fn a_member_that_slept_through_an_admission_still_links_with_the_newcomer() {
    let world = World::new();
    // An address of their own, so that no other test's node takes bob's port while he sleeps.
    let own = if cfg!(target_os = "linux") { "127.0.0.79" } else { "127.0.0.1" };
    let [bob, alice, carol] = ["bob", "alice", "carol"].map(|name| world.clone_repo(name).with("BUS_BIND", own));
    alice.ok(&["serve", "--port", "0"]);
    bob.ok(&["join", &alice.ticket(), "--name", "bob"]);
    bob.ok(&["stop"]);
    carol.ok(&["join", &alice.ticket(), "--name", "carol"]);
    carol.ok(&["say", "all", "hello from a stranger"]);
    alice.end_node(Signal::KILL);
    bob.sees(&["chat"], "hello from a stranger");
}

#[test]
fn a_removed_node_is_told_and_can_come_back_with_a_new_ticket() {
    let world = World::new();
    let [alice, bob] = world.mesh(["alice", "bob"]);
    bob.ok(&["lock", "a.rs"]);
    let node = bob.node_id();
    bob.fails(1, &["peers", "rm", &alice.node_id()], "only the host");
    alice.ok(&["peers", "rm", &node[..8]]);
    assert!(alice.locks().is_empty());
    eventually("bob hears of it", || bob.run(&["chat"]).err.contains("removed from the bus"));
    bob.ok(&["join", &alice.ticket(), "--name", "bob"]);
    assert_ne!(bob.node_id(), node);
}

#[test]
fn a_ticket_for_another_bus_switches_to_it_and_commands_warn_about_the_mesh_file() {
    let world = World::new();
    let ([alice], [bob]) = (world.mesh(["alice"]), world.mesh(["bob"]));
    bob.ok(&["say", "all", "on the old bus"]);
    let joined = bob.json(&["join", &alice.ticket(), "--name", "bob"]);
    assert!(std::path::Path::new(joined["set_aside"].as_str().unwrap()).join("bus.db").exists());
    let chat = bob.run(&["chat"]);
    assert!(chat.code == 0 && !chat.out.contains("old bus") && chat.err.contains("mesh.json names bus"), "{chat:?}");
    bob.write(".bus/mesh.json", format!("\u{feff}{}", alice.read(".bus/mesh.json").replace('\n', "\r\n")));
    assert_eq!(bob.run(&["chat"]).err, "");
}
