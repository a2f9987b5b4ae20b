//! The Rust client, as another program uses it.

use meshbus::{Client, ErrorKind, api};

use crate::support::World;

#[test]
fn two_clients_contend_and_one_reads_the_others_mail() {
    let world = World::new();
    let [site, _] = world.agents(["alice", "bob"]);
    let [mut alice, mut bob] = ["alice", "bob"].map(|name| Client::open(site.dir.join("src")).unwrap().acting_as(name));
    let lock = api::Lock { targets: alice.targets(&["a.rs"], None).unwrap(), ..Default::default() };
    assert_eq!(alice.lock(lock.clone()).unwrap().locks[0].lock.path, "src/a.rs");
    assert_eq!(bob.lock(lock).unwrap_err().kind, ErrorKind::Conflict);
    bob.call(api::Say { to: Some("alice".into()), body: "soon?".into(), ..Default::default() }).unwrap();
    let digest = alice.sync(api::Sync::default()).unwrap();
    assert_eq!(digest.mail[0].body, "soon?");
    alice.mark_read(digest.shown).unwrap();
    assert!(alice.call(api::Sync::default()).unwrap().mail.is_empty());
}
