//! Who gets in without a ticket in hand, and who is kept out.

use std::fs;
use std::io::Read;
use std::net::TcpStream;

use serde_json::Value;

use crate::support::{Site, World, eventually};

fn pull_mesh_file(from: &Site, to: &Site) {
    to.write(".bus/mesh.json", from.read(".bus/mesh.json"));
}

#[test]
fn the_same_user_on_the_same_machine_needs_no_ticket_even_with_no_node_running() {
    let world = World::new();
    let ([alice], [other], bob) = (world.mesh(["alice"]), world.mesh(["other"]), world.clone_repo("bob"));
    alice.ok(&["stop"]);
    pull_mesh_file(&alice, &bob);
    assert!(bob.ok(&["join", "--name", "bob"]).starts_with("Joined as bob"));
    assert_eq!(alice.column(&["peers"], "agents", "name"), ["alice", "bob"]);
    assert_eq!(other.column(&["peers"], "agents", "name"), ["other"]);
}

#[test]
fn a_committed_ticket_works_through_any_member_until_it_is_revoked() {
    let world = World::new();
    let [alice, bob, _] = world.mesh(["alice", "bob", "carol"]);
    let relay = world.site("home").relay(&["--port", "0"]);
    alice.ok(&["serve", "--relay", &relay.address]);
    assert!(!alice.read(".bus/mesh.json").contains("ticket"));
    assert!(alice.ok(&["invite", "--commit"]).contains("private repository"));
    let strangers = ["dave", "erin", "frank"].map(|name| world.stranger(name));
    strangers.iter().for_each(|stranger| pull_mesh_file(&alice, stranger));
    strangers[0].ok(&["join", "--name", "dave"]);
    alice.ok(&["stop"]);
    strangers[1].ok(&["join", "--name", "erin"]);

    assert!(bob.ok(&["invite", "revoke"]).contains("1 ticket"), "he need not have pulled it");
    alice.sees(&["events"], "ticket.revoked");
    strangers[2].fails(1, &["join", "--name", "frank"], "revoked");
    alice.ok(&["invite", "--commit"]);
    pull_mesh_file(&alice, &strangers[2]);
    bob.ok(&["invite", "--commit"]);
    strangers[2].fails(1, &["join", "--name", "frank"], "revoked");
    bob.ok(&["invite", "revoke"]);
    assert!(!bob.read(".bus/mesh.json").contains("ticket"));
}

#[test]
fn a_name_that_is_both_a_nodes_and_an_agents_removes_neither() {
    let world = World::new();
    let ([alice], bob) = (world.mesh(["alice"]), world.clone_repo("bob"));
    let name = bob.json(&["join", &alice.ticket()])["agent"]["name"].take();
    alice.sees(&["peers"], &format!("\n{}", name.as_str().unwrap()));
    alice.fails(1, &["peers", "rm", name.as_str().unwrap()], &bob.node_id()[..8]);
}

#[test]
fn a_removed_nodes_tickets_die_with_it() {
    let world = World::new();
    let ([alice, bob, carol], dave) = (world.mesh(["alice", "bob", "carol"]), world.stranger("dave"));
    let counted = bob.ticket();
    let standing = bob.json(&["invite", "--commit"])["ticket"].as_str().unwrap().to_owned();
    alice.ok(&["peers", "rm", &bob.node_id()]);
    eventually("bob hears", || bob.run(&["peers"]).err.contains("removed"));
    // The standing one, as if it led to a member that is still there.
    let mut redirected: meshbus_net::Ticket = carol.ticket().parse().unwrap();
    (redirected.secret, redirected.standing) = (standing.parse::<meshbus_net::Ticket>().unwrap().secret, true);
    for ticket in [counted, standing, redirected.to_string()] {
        assert_eq!(dave.run(&["join", &ticket]).code, 1);
    }
    assert_eq!(alice.column(&["peers"], "nodes", "id").len(), 2);
    alice.ok(&["invite", "--commit"]);
    assert!(alice.ok(&["peers", "rm", &carol.node_id()]).contains("committed ticket"));
}

#[test]
fn idle_strangers_are_bounded_and_keep_no_member_out() {
    let world = World::new();
    let [alice] = world.mesh(["alice"]);
    let address =
        alice.json(&["status"])["node"]["addresses"][0].as_str().unwrap().replace("/ip4/", "").replace("/tcp/", ":");
    let flood: Vec<TcpStream> = (0..200).map(|_| TcpStream::connect(&address).unwrap()).collect();
    world.clone_repo("bob").ok(&["join", &alice.ticket(), "--name", "bob"]);
    let is_open = |mut stream: &TcpStream| stream.set_nonblocking(true).is_ok() && stream.read(&mut [0]).is_err();
    assert!(flood.iter().filter(|stream| is_open(stream)).count() <= 128);
}

#[test]
fn no_secret_reaches_a_log_however_verbose() {
    let world = World::new();
    let [alice, bob, home] = [world.clone_repo("alice"), world.clone_repo("bob"), world.site("home")]
        .map(|site| site.with("BUS_LOG", "trace"));
    let relay = home.relay(&["--port", "0", "--dir", "state"]);
    alice.ok(&["serve", "--relay", &relay.address]);
    let ticket = alice.ticket();
    bob.ok(&["join", &ticket, "--name", "bob"]);
    let key_in =
        |json: String| serde_json::from_value(serde_json::from_str::<Value>(&json).unwrap()["key"].take()).unwrap();
    let secrets: [Vec<u8>; 3] = [
        ticket.parse::<meshbus_net::Ticket>().unwrap().secret.into(),
        key_in(alice.read(".git/bus/identity.json")),
        key_in(home.read("state/relay/relay.json")),
    ];
    let logs = [
        alice.store().join("node.log"),
        alice.store().join("node.log.1"),
        bob.store().join("node.log"),
        home.dir.join("relay.log"),
    ];
    let logs: String = logs.iter().filter_map(|path| fs::read_to_string(path).ok()).collect();
    assert!(logs.contains("TRACE") && !logs.contains(&ticket[90..]));
    for secret in secrets {
        let hex: String = secret.iter().map(|byte| format!("{byte:02x}")).collect();
        assert!(!logs.contains(&hex) && !logs.contains(format!("{secret:?}").trim_matches(['[', ']'])));
    }
}
