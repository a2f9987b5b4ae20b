//! Relays and the views of the network, as far as loopback can show them. `tests/network` has the rest.

use std::os::unix::fs::PermissionsExt;

use crate::support::{World, eventually};

#[test]
fn a_relay_is_given_once_keeps_its_identity_and_can_be_dropped() {
    let world = World::new();
    let ([alice, bob], home) = (world.mesh(["alice", "bob"]), world.site("home"));
    // An address of its own, so that no other test's node can take the port meanwhile.
    let options =
        ["--port", "0", "--dir", "state", "--bind", if cfg!(target_os = "linux") { "127.0.0.78" } else { "127.0.0.1" }];
    let relay = home.relay(&options);
    let address = relay.address.clone();
    home.fails(1, &[&["relay"], &options[..]].concat(), "running already");
    assert!(alice.ok(&["serve", "--relay", &format!(" {address}\r\n")]).contains("direct tcp"));
    assert!(alice.read(".bus/mesh.json").contains(&address));
    eventually("bob uses it", || bob.column(&["net"], "relays", "online") == ["true"]);
    assert_eq!(bob.ticket().parse::<meshbus_net::Ticket>().unwrap().relays[0].to_string(), address);
    alice.ok(&["say", "all", "for members only"]);

    drop(relay);
    bob.sees(&["net", "status"], "nothing listens there");
    let relay = home.relay(&options);
    assert_eq!(relay.address, address);
    eventually("bob uses it again", || bob.column(&["net"], "relays", "online") == ["true"]);
    let state = home.dir.join("state/relay/relay.json");
    assert_eq!(state.metadata().unwrap().permissions().mode() & 0o077, 0);
    assert!(["alice", "members only"].iter().all(|word| !home.read("state/relay/relay.json").contains(word)));

    bob.ok(&["serve", "--drop-relay", &bob.column(&["net"], "relays", "id")[0][..8]]);
    eventually("alice drops it too", || alice.column(&["net"], "relays", "id").is_empty());
    alice.ok(&["serve"]);
    assert!(!alice.read(".bus/mesh.json").contains(&address), "her own file must not bring it back");
}

#[test]
fn a_relay_serves_the_first_bus_or_those_allowed() {
    let world = World::new();
    let ([alice], [other], home) = (world.mesh(["alice"]), world.mesh(["other"]), world.site("home"));
    let first_come = home.relay(&["--port", "0"]);
    let listed =
        home.relay(&["--port", "0", "--allow", &other.json(&["status"])["bus"]["id"].as_str().unwrap().to_uppercase()]);
    let is_served = |site: &crate::support::Site, address: &str| {
        let relays = site.json(&["serve", "--relay", address])["relays"].take();
        let relay = relays.as_array().unwrap().iter().find(|relay| relay["address"] == address).unwrap();
        assert_eq!(relay["online"] == false, relay["problems"][0]["cause"] == "it does not serve this bus", "{relay}");
        relay["online"] == true
    };
    assert!(is_served(&alice, &first_come.address) && !is_served(&other, &first_come.address));
    assert!(!is_served(&alice, &listed.address) && is_served(&other, &listed.address));
}

#[test]
fn bad_addresses_are_refused_and_change_nothing() {
    let world = World::new();
    let clone = world.clone_repo("clone");
    clone.fails(1, &["serve", "--relay", "example.org:8978"], "not a relay's address");
    clone.fails(1, &["serve", "--host", "ftp://example.org"], "not a host name");
    clone.fails(1, &["relay", "--allow", "nope"], "not the id of a bus");
    assert!(clone.ok(&["net", "setup"]).contains("no bus yet") && !clone.store().exists());
    clone.ok(&["serve"]);
    clone.fails(1, &["serve", "--drop-relay", "abcd1234"], "no relay");
    clone.fails(1, &["peers", "approve", "0000-0000-0000"], "no single request");
}

#[test]
fn peers_shows_the_whole_mesh_and_who_is_behind() {
    let world = World::new();
    let [alice, bob, carol] = world.mesh(["alice", "bob", "carol"]);
    eventually("all links are drawn", || carol.ok(&["peers", "--dot"]).matches(" -- ").count() == 3);
    let gone = carol.node_id();
    eventually("carol is level", || bob.view_of(&gone)["behind"] == 0);
    carol.ok(&["stop"]);
    for nth in 0..5 {
        alice.ok(&["lock", &format!("f{nth}")]);
    }
    eventually("bob sees her behind", || bob.view_of(&gone)["behind"].as_u64() >= Some(5));
    let view = bob.view_of(&gone);
    assert!(
        view["online"] == false && view["last_seen_seconds"].is_u64() && view["version"] == env!("CARGO_PKG_VERSION")
    );
    eventually("her links are gone", || bob.ok(&["peers", "--dot"]).matches(" -- ").count() == 1);
    eventually("bob knows why", || !bob.json(&["net"])["members"][1]["problems"][0].is_null());
}
