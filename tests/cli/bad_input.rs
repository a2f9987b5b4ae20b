//! Each mistake gets one clear message, and harms nothing.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream, UdpSocket};
use std::os::unix::net::UnixStream;

use crate::support::{World, eventually};

#[test]
fn a_command_before_join_says_how_to_join_and_leaves_nothing() {
    let world = World::new();
    let clone = world.clone_repo("clone");
    for command in [&["locks"][..], &["say", "all", "hi"], &["sync"], &["invite"], &["stop"]] {
        clone.fails(1, command, "`bus join");
    }
    clone.fails(1, &["join", "--name", "team/x"], "cannot be an agent's name");
    clone.fails(1, &["join", "--name", &"x".repeat(65)], "65 characters");
    clone.fails(1, &["-C", "nowhere", "locks"], "nowhere");
    assert!(!clone.store().exists() && !clone.dir.join(".bus").exists());
}

#[test]
fn bad_tickets_are_each_named_and_a_good_one_still_works() {
    let world = World::new();
    let ([alice], bob, carol) = (world.mesh(["alice"]), world.clone_repo("bob"), world.clone_repo("carol"));
    let ticket = alice.ticket();
    let mistyped = format!("{}{}{}", &ticket[..30], if &ticket[30..31] == "a" { "b" } else { "a" }, &ticket[31..]);
    bob.fails(1, &["join", &mistyped], "mistyped or cut short");
    bob.fails(1, &["join", &ticket[..ticket.len() - 9]], "mistyped or cut short");
    bob.fails(1, &["join", "bob"], "--name");
    bob.fails(1, &["join", "--hub", "http://192.0.2.1:8977#0123abcd"], "bus import");
    bob.fails(1, &["join", alice.ok(&["invite", "--ttl", "1ms"]).trim()], "expired");
    let revoked = alice.ticket();
    assert!(alice.ok(&["invite", "revoke", &revoked]).contains("1 ticket"));
    bob.fails(1, &["join", &revoked], "revoked");
    bob.fails(1, &["locks"], "not on a bus");

    bob.ok(&["join", "--hub", &format!(" {}\r\n", ticket.to_uppercase()), "--name", "bob"]);
    carol.fails(1, &["join", &ticket], "has been used");
    assert_eq!(alice.column(&["peers"], "nodes", "id").len(), 2);
}

#[test]
fn an_unreachable_inviter_does_not_use_up_the_ticket() {
    let world = World::new();
    let ([alice], bob) = (world.mesh(["alice"]), world.clone_repo("bob"));
    // An address of its own, so that no other test's node can take the port meanwhile.
    let own = if cfg!(target_os = "linux") { "127.0.0.77" } else { "127.0.0.1" };
    alice.ok(&["serve", "--bind", own, "--port", "0"]);
    let ticket = alice.ticket();
    alice.ok(&["stop"]);
    bob.fails(1, &["join", &ticket], "cannot be reached");
    alice.ok(&["serve"]);
    bob.ok(&["join", &ticket]);
}

#[test]
fn a_clone_with_a_mesh_file_never_founds_a_second_bus() {
    let world = World::new();
    let ([alice], bob) = (world.mesh(["alice"]), world.stranger("bob"));
    bob.write(".bus/mesh.json", alice.read(".bus/mesh.json"));
    bob.fails(1, &["join"], "bus invite");
    bob.write(".bus/mesh.json", "<<<<<<< HEAD");
    bob.fails(1, &["serve"], "mesh.json");
}

#[test]
fn values_past_a_limit_or_out_of_place_change_nothing() {
    let world = World::new();
    let [alice, _] = world.agents(["alice", "bob"]);
    let before = alice.ok(&["events"]);
    alice.fails(1, &["lock", "../outside"], "outside the project");
    alice.fails(1, &["lock", "f", "-r", "50:10"], "reversed");
    alice.fails(1, &["lock", "src", "-r", "1:2"], "no lines");
    alice.fails(2, &["lock", "f", "--ttl", "soon"], "length of time");
    alice.fails(1, &["claim", "x", "--waiting-on", "nope"], "no claim is called");
    alice.fails(2, &["board", "add"], "SECTION");
    alice.fails(1, &["say", "nobody", "hi"], "no agent is called");
    alice.fails(1, &["say", "alice", "hi"], "yourself");
    alice.fails(1, &["say", "all", "hi", "--blocking"], "cannot block");
    alice.fails(1, &["say", "all", " "], "empty");
    assert!(alice.pipe(&["say", "all", "-"], &vec![b'x'; (256 << 10) + 1]).err.contains("256 KiB"));
    assert!(alice.pipe(&["say", "all", "-"], b"\xff\xfe").err.contains("UTF-8"));
    let paths: Vec<String> = (0..1001).map(|nth| format!("f{nth}")).collect();
    let lock = |count: usize| [vec!["lock"], paths[..count].iter().map(String::as_str).collect()].concat();
    alice.fails(1, &lock(1001), "limit of 1000");
    assert_eq!(alice.ok(&["events"]), before);
    alice.ok(&lock(1000));
    assert_eq!(alice.pipe(&["say", "all", "-"], &vec![1; 256 << 10]).code, 0);
}

#[test]
fn garbage_on_the_socket_or_the_network_harms_nothing() {
    let world = World::new();
    let [alice] = world.mesh(["alice"]);
    let status = alice.json(&["status"]);
    let wrong_shape = format!("{{\"version\":\"{}\",\"body\":{{\"request\":7}}}}\n", env!("CARGO_PKG_VERSION"));
    for garbage in [b"\x00\xff\xfe not json\n".to_vec(), b"[]\n".to_vec(), b"{\"cut".to_vec(), wrong_shape.into_bytes()]
    {
        let mut socket = UnixStream::connect(std::fs::read_link(alice.store().join("socket")).unwrap()).unwrap();
        socket.write_all(&garbage).and_then(|()| socket.shutdown(Shutdown::Write)).unwrap();
        let answer = std::io::read_to_string(socket).unwrap();
        assert!(answer.lines().count() == 1 && answer.contains("cannot read the request"), "{answer}");
    }
    let addresses = status["node"]["addresses"].as_array().unwrap();
    let address = format!("127.0.0.1:{}", addresses[0].as_str().unwrap().split('/').nth(4).unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20 {
        let noise: Vec<u8> = (0..1200).map(|_| random.u8(..)).collect();
        UdpSocket::bind("127.0.0.1:0").unwrap().send_to(&noise, &address).unwrap();
        let mut stream = TcpStream::connect(&address).unwrap();
        stream.write_all(&noise).and_then(|()| stream.shutdown(Shutdown::Write)).ok();
        eventually("the node hangs up", || stream.read(&mut [0; 256]).map_or(true, |read| read == 0));
    }
    world.clone_repo("bob").ok(&["join", &alice.ticket(), "--name", "bob"]);
    assert_eq!(alice.json(&["status"])["node"]["pid"], status["node"]["pid"]);
}
