//! Claims through the command line.

use crate::support::World;

#[test]
fn omitted_fields_persist_and_an_overlap_is_shown_but_not_refused() {
    let world = World::new();
    let [alice, bob] = world.mesh(["alice", "bob"]);
    alice.ok(&["claim", "auth", "--note", "move login", "--scope", "src/auth/"]);
    let claim = alice.json(&["claim", "AUTH", "--status", "Review"]);
    assert_eq!(
        [&claim["name"], &claim["status"], &claim["note"], &claim["scope"]],
        ["auth", "review", "move login", "src/auth/"]
    );
    bob.sees(&["claims"], "move login");
    assert!(bob.ok(&["claim", "lint", "--scope", "**/*.rs"]).contains("overlaps auth of alice"));
    assert!(!bob.ok(&["claim", "docs", "--scope", "docs/"]).contains("overlaps"));
}

#[test]
fn a_closed_name_can_be_used_again_by_anyone() {
    let world = World::new();
    let [alice, bob] = world.agents(["alice", "bob"]);
    alice.ok(&["claim", "x", "--note", "first use"]);
    alice.ok(&["lock", "f"]);
    bob.fails(1, &["unclaim", "x"], "only the host");
    alice.ok(&["unclaim", "x"]);
    assert_eq!(bob.locks(), ["f alice"]);
    assert_eq!(bob.json(&["claim", "x"])["note"], "");
    alice.fails(1, &["claim", "x"], "claimed by bob");
    alice.ok(&["unclaim", "x", "--abandoned"]);
    assert!(bob.ok(&["sync"]).contains("alice closed your claim x as abandoned"));
    assert_eq!(alice.json(&["claim", "x"])["status"], "claimed");
}

#[test]
fn whoever_waits_on_a_claim_is_woken_when_it_closes() {
    let world = World::new();
    let [alice, bob] = world.mesh(["alice", "bob"]);
    alice.ok(&["claim", "schema"]);
    bob.sees(&["claims"], "schema");
    bob.ok(&["claim", "api", "--status", "blocked", "--waiting-on", "schema"]);
    alice.ok(&["claim", "schema", "--status", "done"]);
    assert!(bob.ok(&["wait"]).contains("alice closed schema as done; you were waiting on it"));
}

#[test]
fn a_lock_belongs_to_the_named_the_covering_or_the_only_claim() {
    let world = World::new();
    let [alice] = world.agents(["alice"]);
    alice.ok(&["claim", "first"]);
    alice.ok(&["lock", "a"]);
    alice.ok(&["claim", "second", "--scope", "src/"]);
    alice.ok(&["lock", "b", "src/c"]);
    alice.ok(&["lock", "src/d", "--claim", "first"]);
    alice.fails(1, &["lock", "e", "--claim", "third"], "no claim is called");
    assert_eq!(alice.column(&["locks"], "locks", "claim"), ["first", "null", "second", "first"]);
}
