//! Real processes on LANs, behind NATs and behind proxies. These need root, iproute2, nftables,
//! nginx and openssl: `cargo test --test network -- --ignored`.

#![cfg(target_os = "linux")]

mod internet;
#[allow(dead_code)]
#[path = "../support/opencode.rs"]
mod opencode;
#[allow(dead_code)]
#[path = "../support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use internet::{Nat, home, https_proxy, move_inside, readdress, server};
use support::namespaces::{in_namespaces, machine, plug_in, shell};
use support::{Relay, Site, World, eventually, finish};

/// Reports how long something took, for `--nocapture`. No test depends on it.
fn timed(what: &str, action: impl FnOnce()) {
    let started = Instant::now();
    action();
    eprintln!("{what}: {:.2?}", started.elapsed());
}

/// Waits until a new message has crossed, which takes a link that works.
fn talk(from: &Site, to: &Site) {
    let word = format!("word{}", fastrand::u64(..));
    from.ok(&["say", "all", &word]);
    to.sees(&["chat"], &word);
}

fn until_path(from: &Site, to: &Site, path: &str) {
    let node = to.node_id();
    eventually(&format!("the path is {path}"), || from.view_of(&node)["path"] == path);
}

/// Alice and bob in two homes, joined through a relay.
fn two_homes(world: &World, nat: fn() -> Nat) -> (Relay, Site, Site) {
    let relay = server(world, "relay", 1).relay(&[]);
    let (alice, bob) = (home(world, "alice", 11, nat()), home(world, "bob", 12, nat()));
    alice.ok(&["join", "--name", "alice"]);
    alice.ok(&["serve", "--relay", &relay.address]);
    timed("join through a relay", || drop(bob.ok(&["join", &alice.ticket(), "--name", "bob"])));
    (relay, alice, bob)
}

#[test]
#[ignore = "needs root"]
fn mdns_alone_finds_the_bus_and_finds_it_again_when_every_address_has_changed() {
    in_namespaces(|| {
        let world = World::new();
        let names = ["alice", "bob", "carol", "other"];
        let [alice, bob, carol, other] = std::array::from_fn(|nth| {
            let site = machine(&world, names[nth]).with("BUS_MDNS", "1");
            plug_in(names[nth], &format!("10.77.0.{}", nth + 1));
            site
        });
        other.ok(&["join", "--name", "other"]);
        alice.ok(&["join", "--name", "alice"]);
        [&bob, &carol].iter().for_each(|site| site.write(".bus/mesh.json", alice.read(".bus/mesh.json")));

        let mut refusal = String::new();
        timed("a bare join is answered", || refusal = bob.fails(4, &["join", "--name", "bob"], "bus peers approve"));
        let code = alice.column(&["peers"], "join_requests", "code").remove(0);
        assert!(refusal.contains(&code) && alice.ok(&["sync"]).contains(&code));
        bob.fails(4, &["join", "--name", "bob"], &code);
        bob.fails(1, &["chat"], "not on a bus");
        alice.ok(&["stop"]);
        alice.ok(&["peers", "approve", &code.to_uppercase().replace('-', " ")]);
        bob.ok(&["join", "--name", "bob"]);

        let waiting = carol.spawn(&["join", "--name", "carol", "--timeout", "60"]);
        let requests = |site: &Site| site.column(&["peers"], "join_requests", "code");
        eventually("both members see the request", || requests(&alice).len() + requests(&bob).len() == 2);
        bob.ok(&["peers", "approve", &requests(&bob)[0]]);
        assert_eq!(finish(waiting).code, 0);
        assert!(requests(&other).is_empty() && other.column(&["peers"], "agents", "name") == ["other"]);

        let change_all =
            |network: u8| (0..3).for_each(|nth| readdress(names[nth], &format!("10.{network}.0.{}", nth + 1)));
        change_all(78);
        timed("every address changed while running", || talk(&alice, &carol));
        [&alice, &bob, &carol].iter().for_each(|site| drop(site.ok(&["stop"])));
        change_all(79);
        timed("every address changed while stopped", || talk(&bob, &alice));
    });
}

#[test]
#[ignore = "needs root"]
fn nats_that_defeat_hole_punching_leave_a_relayed_link_that_carries_anything_and_lasts() {
    in_namespaces(|| {
        let world = World::new();
        let (_relay, alice, bob) = two_homes(&world, || Nat::Random);
        bob.ok(&["lock", "README.md"]);
        alice.fails(1, &["lock", "README.md"], "bob");
        alice.sees(&["net", "status"], "Relays see it as 203.0.113.11");
        eventually("hole punching gives up", || {
            [&alice, &bob].iter().any(|site| site.ok(&["net"]).contains("hole punching"))
        });
        let link_changes = || [&alice, &bob].map(|site| site.read(".git/bus/node.log").matches(" link ").count());
        let (before, started) = (link_changes(), Instant::now());

        let mut random = fastrand::Rng::with_seed(1);
        let work: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(20_000_000).collect();
        alice.ok(&["claim", "big"]);
        alice.write("big.bin", &work);
        timed("20 MB handed off", || {
            alice.ok(&["handoff", "bob", "big", "--next", "go", "--patch"]);
            bob.ok(&["accept", "h1", "--apply"]);
        });
        assert!(std::fs::read(bob.dir.join("big.bin")).unwrap() == work);
        // A stock relay ends a circuit after two minutes.
        std::thread::sleep(Duration::from_secs(130).saturating_sub(started.elapsed()));
        bob.ok(&["lock", "later"]);
        until_path(&bob, &alice, "relay");
        assert_eq!(link_changes(), before);
    });
}

#[test]
#[ignore = "needs root"]
fn plain_nats_upgrade_to_a_direct_link_that_outlives_the_relay() {
    in_namespaces(|| {
        let world = World::new();
        let (relay, alice, bob) = two_homes(&world, || Nat::Plain);
        timed("upgrade to direct", || until_path(&alice, &bob, "direct"));
        until_path(&bob, &alice, "direct");
        drop(relay);
        talk(&alice, &bob);
        bob.ok(&["lock", "README.md"]);
    });
}

#[test]
#[ignore = "needs root"]
fn when_a_relay_is_lost_another_takes_over() {
    in_namespaces(|| {
        let world = World::new();
        let (_first, alice, bob) = two_homes(&world, || Nat::Random);
        let second = server(&world, "spare", 2).relay(&[]);
        bob.ok(&["serve", "--relay", &second.address]);
        eventually("both use both", || {
            [&alice, &bob].iter().all(|site| site.column(&["net"], "relays", "online") == ["true"; 2])
        });
        talk(&alice, &bob);
        let via = alice.view_of(&bob.node_id())["via"].take();
        let is_spare = |relay: &serde_json::Value| relay["id"] == via && relay["address"] == second.address;
        let in_use =
            if alice.json(&["net"])["relays"].as_array().unwrap().iter().any(is_spare) { "spare" } else { "relay" };
        shell(&format!("ip link set v{in_use} down"));
        timed("a relay went silent", || talk(&alice, &bob));
        eventually("bob grants again", || bob.run(&["lock", "README.md"]).code == 0);
        assert_ne!(alice.view_of(&bob.node_id())["via"], via);
    });
}

#[test]
#[ignore = "needs root"]
fn the_only_relay_can_be_swapped_and_one_that_moves_is_learnt_from_the_mesh_file() {
    in_namespaces(|| {
        let world = World::new();
        let (old, alice, bob) = two_homes(&world, || Nat::Random);
        let spare = server(&world, "spare", 2);
        let new = spare.relay(&[]);
        alice.ok(&["serve", "--relay", &new.address, "--drop-relay", old.address.rsplit('/').next().unwrap()]);
        eventually("bob hears", || bob.column(&["net"], "relays", "address") == [new.address.as_str()]);
        drop((old, new));

        readdress("spare", "203.0.113.3");
        let moved = spare.relay(&[]);
        alice.ok(&["serve", "--relay", &moved.address]);
        bob.write(".bus/mesh.json", alice.read(".bus/mesh.json"));
        bob.ok(&["serve"]);
        talk(&alice, &bob);
        assert_eq!(bob.read(".bus/mesh.json"), alice.read(".bus/mesh.json"));
    });
}

#[test]
#[ignore = "needs root"]
fn a_changed_address_heals_by_itself() {
    in_namespaces(|| {
        let world = World::new();
        let (_relay, alice, bob) = two_homes(&world, || Nat::Random);
        move_inside("bob", 12);
        timed("the machine's address changed", || talk(&alice, &bob));
        readdress("ralice", "203.0.113.99");
        timed("the router's address changed", || talk(&bob, &alice));
        eventually("bob grants again", || bob.run(&["lock", "README.md"]).code == 0);
    });
}

#[test]
#[ignore = "needs root"]
fn a_reachable_member_relays_joins_gossip_and_consensus() {
    in_namespaces(|| {
        let world = World::new();
        let (alice, bob) = (home(&world, "alice", 11, Nat::Random), home(&world, "bob", 12, Nat::Random));
        let hub = server(&world, "server", 1);
        hub.ok(&["join", "--name", "server"]);
        alice.ok(&["join", &hub.ticket(), "--name", "alice"]);
        bob.ok(&["join", &alice.ticket(), "--name", "bob"]);
        hub.ok(&["peers", "promote", &alice.node_id()]);
        eventually("alice leads for bob", || bob.json(&["peers"])["leader"] == alice.node_id());
        bob.ok(&["lock", "README.md"]);
        talk(&bob, &alice);
        assert_eq!(bob.view_of(&alice.node_id())["via"], hub.node_id());
        hub.sees(&["peers", "--dot"], "style=dashed");
    });
}

#[test]
#[ignore = "needs root"]
fn websocket_alone_reaches_a_node_or_a_relay_behind_an_https_proxy() {
    in_namespaces(|| {
        let world = World::new();
        let [node, relay] = [("node", 1), ("relay", 2)]
            .map(|(name, number)| server(&world, name, number).with("BUS_BIND", "127.0.0.1"));
        let certificates = [https_proxy(&world, "node", 1, 8977), https_proxy(&world, "relay", 2, 8978)];
        let trusted = world.root.join("trusted").display().to_string();
        shell(&format!("cat {} > {trusted}", certificates.join(" ")));
        let [alice, bob, carol] = [("alice", 11), ("bob", 12), ("carol", 13)].map(|(name, number)| {
            let site = home(&world, name, number, Nat::Plain).with("SSL_CERT_FILE", &trusted);
            shell(&format!(
                "ip netns exec r{name} nft 'add chain ip router through {{ type filter hook forward priority 0; policy drop; }}
                   add rule ip router through ct state established accept; add rule ip router through tcp dport 443 accept'"
            ));
            site
        });

        node.ok(&["serve", "--host", "https://203.0.113.1/bus"]);
        carol.with("SSL_CERT_FILE", "/dev/null").fails(1, &["join", &node.ticket()], "certificate");
        carol.ok(&["join", &node.ticket(), "--name", "carol"]);
        carol.ok(&["lock", "README.md"]);
        assert_eq!(node.view_of(&carol.node_id())["transport"], "wss");

        let relay = relay.relay(&["--host", "wss://203.0.113.2/bus"]);
        alice.ok(&["serve", "--relay", &relay.address]);
        bob.ok(&["join", &alice.ticket(), "--name", "bob"]);
        bob.ok(&["lock", "README.md"]);
        let view = alice.view_of(&bob.node_id());
        assert!(view["path"] == "relay" && view["transport"] == "wss", "{view}");
    });
}

#[test]
#[ignore = "needs root"]
fn tailscale_addresses_are_noticed_and_used() {
    in_namespaces(|| {
        let world = World::new();
        let (alice, bob) = (home(&world, "alice", 11, Nat::Random), home(&world, "bob", 12, Nat::Random));
        alice.ok(&["join", "--name", "alice"]);
        shell(
            "ip -n alice link add tailscale0 type veth peer name tailscale0 netns bob
             ip -n alice addr add 100.101.0.1/10 dev tailscale0; ip -n alice link set tailscale0 up
             ip -n bob addr add 100.101.0.2/10 dev tailscale0; ip -n bob link set tailscale0 up",
        );
        alice.sees(&["net", "status"], "100.101.0.1/tcp/8977 (Tailscale)");
        assert!(bob.ok(&["net", "setup"]).contains("on Tailscale, as 100.101.0.2"));
        bob.ok(&["join", &alice.ticket(), "--name", "bob"]);
        assert_eq!(bob.json(&["net"])["members"][0]["address"]["scope"], "tailscale");
    });
}

#[test]
#[ignore = "needs root"]
fn a_stranger_and_a_removed_node_get_no_gossip_sync_vote_or_circuit() {
    in_namespaces(|| {
        let world = World::new();
        let (relay, alice, bob) = two_homes(&world, || Nat::Random);
        let (carol, eve) = (server(&world, "carol", 3), server(&world, "eve", 4));
        carol.ok(&["join", &alice.ticket(), "--name", "carol"]);
        eventually("all vote", || !alice.column(&["peers"], "nodes", "role").contains(&"learner".into()));

        // Eve has every public fact that a member has, and admits a key of her own making.
        eve.ok(&["join", "--name", "eve"]);
        eve.ok(&["stop"]);
        let identity =
            |site: &Site| serde_json::from_str::<serde_json::Value>(&site.read(".git/bus/identity.json")).unwrap();
        let (mut forged, real) = (identity(&eve), identity(&carol));
        (forged["bus"], forged["book"]) = (real["bus"].clone(), real["book"].clone());
        forged["roster"]["admitted"]
            .as_object_mut()
            .unwrap()
            .extend(real["roster"]["admitted"].as_object().unwrap().clone());
        eve.write(".git/bus/identity.json", forged.to_string());
        eve.write(".bus/mesh.json", alice.read(".bus/mesh.json"));
        eve.ok(&["say", "all", "from eve"]);
        assert!(eve.ok(&["serve", "--relay", &relay.address]).contains("does not take this node for a member"));

        // Bob is away when he is removed, and can reach only the relay when he comes back.
        let (bobs_ticket, removed) = (bob.ticket(), bob.node_id());
        shell("ip link set vrbob down; ip netns exec rbob ip route add blackhole 203.0.113.3");
        alice.ok(&["peers", "rm", &removed]);
        bob.ok(&["say", "all", "from bob"]);
        talk(&alice, &carol);
        shell("ip link set vrbob up");
        eventually("bob is told", || bob.run(&["peers"]).err.contains("was removed"));
        server(&world, "dave", 5).fails(1, &["join", &bobs_ticket], "cannot be reached");

        alice.ok(&["say", "all", "for members only"]);
        carol.sees(&["chat"], "for members only");
        carol.ok(&["lock", "README.md"]);
        for member in [&alice, &carol] {
            assert!(!member.ok(&["chat"]).contains("from "));
            assert_eq!(member.column(&["peers"], "nodes", "id").len(), 2);
        }
        assert!(!eve.ok(&["chat"]).contains("members") && eve.locks().is_empty());
        bob.ok(&["stop"]);
        shell(&format!("! grep -rqa 'for members only' {}", bob.store().display()));
    });
}

#[test]
#[ignore = "needs root"]
fn a_task_and_its_result_cross_a_relay() {
    in_namespaces(|| {
        let world = World::new();
        let (_relay, alice, bob) = two_homes(&world, || Nat::Random);
        // The server must be on the loopback of alice's machine.
        let server = std::thread::scope(|scope| {
            let start = scope.spawn(|| {
                let machine = std::fs::File::open("/run/netns/alice").unwrap();
                rustix::thread::move_into_link_name_space(std::os::fd::AsFd::as_fd(&machine), None).unwrap();
                opencode::OpenCode::serving(&alice, &["api"])
            });
            start.join().unwrap()
        });
        alice.ok(&["roster", "share", "api"]);
        let session = opencode::task(&bob, "api");
        let waiting = bob.spawn(&["wait", &session]);
        server.reply(&session, &"long ".repeat(1 << 20), serde_json::json!({}));
        assert!(finish(waiting).out.contains("complete"));
        assert_eq!(bob.json(&["result", &session])["text"].as_str().unwrap().len(), 5 << 20);
        assert_eq!(bob.view_of(&alice.node_id())["path"], "relay");
    });
}
