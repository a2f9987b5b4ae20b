//! Intents made apart, and what the merge makes of them.

use std::collections::BTreeMap;

use super::*;
use crate::ErrorKind;

/// Agents `a`, `b` and `c`, each on a node of its own, in that order of rank.
fn three_nodes() -> Bench {
    let mut bench = Bench::new(&["a"]);
    for name in ["b", "c"] {
        let admission = Admission::issue(BusId([0; 16]), &NodeKey([1; 32]), key(name).public());
        bench.node = node("a");
        bench.run(Op::Admit { admission, profile: Profile::default(), replaces: None }).unwrap();
        bench.node = node(name);
        bench.run(Op::Join { name: name.into(), cli: "?".into(), person: false, automatic: false }).unwrap();
    }
    bench
}

fn key(agent: &str) -> NodeKey {
    NodeKey([agent.as_bytes()[0] - b'a' + 1; 32])
}

fn node(agent: &str) -> NodeId {
    key(agent).public().id()
}

/// Nodes that have no quorum and see each other's intents.
struct Island {
    view: Ledger,
    base: u64,
    now: u64,
    nodes: Vec<NodeId>,
    intents: Vec<Intent>,
}

impl Island {
    fn of(bench: &Bench, agents: &[&str]) -> Self {
        let nodes = agents.iter().map(|agent| node(agent)).collect();
        Self { view: bench.ledger.clone(), base: bench.ledger.clock(), now: bench.now, nodes, intents: Vec::new() }
    }

    fn run(&mut self, node: NodeId, op: Op) -> Result<Outcome> {
        let mut saw: BTreeMap<Stream, u64> = self.intents.iter().map(|intent| (intent.stream, intent.seq)).collect();
        let (stream, near) = (Uid::derived(&[&node.0]), self.intents.iter().map(Intent::node).collect());
        let seq = saw.remove(&stream).unwrap_or(0) + 1;
        let command = Command { id: Uid::derived(&[&node.0, &seq.to_le_bytes()]), node, clock: 0, time: 0, op };
        let Rehearsal { outcome, gained, lost, .. } =
            self.view.rehearse(self.now, &command, |node| self.nodes.contains(&node))?;
        self.intents.push(Intent {
            command,
            stream,
            seq,
            saw,
            near,
            base: self.base,
            at: self.now,
            gained,
            lost,
            told: Vec::new(),
        });
        Ok(outcome)
    }

    fn act(&mut self, agent: &str, act: Act) -> Result<Outcome> {
        self.run(node(agent), Op::Act { agent: agent.into(), act })
    }

    fn lock(&mut self, agent: &str, paths: &str) -> Result<Outcome> {
        self.act(agent, Act::Lock(request(paths)))
    }
}

impl Bench {
    fn on(&mut self, agent: &str, act: Act) {
        self.node = node(agent);
        self.act(agent, act).unwrap();
    }

    fn merge(&mut self, islands: &[&Island], more: Merge) {
        let pending = islands.iter().flat_map(|island| &island.intents);
        let intents = in_merge_order(&self.ledger, pending).into_iter().cloned().collect();
        self.run(Op::Merge(Merge { intents, ..more })).unwrap();
    }

    /// Each digest of the last merge, as `agents: what>holder …`, with `!` if it blocks.
    fn digests(&self) -> Vec<String> {
        let describe = |event: &Event| {
            let Event::Contested { agents, contests, thread } = event else { return None };
            let items: Vec<String> =
                contests.iter().map(|item| format!("{}>{}", item.what, item.holder.as_deref().unwrap_or(""))).collect();
            Some(format!("{}: {}{}", agents.join(""), items.join(" "), if thread.is_some() { "!" } else { "" }))
        };
        self.events.iter().filter_map(describe).collect()
    }
}

#[test]
fn an_island_excludes_queues_and_hands_off_and_all_of_it_is_confirmed_once() {
    let mut bench = three_nodes();
    let mut island = Island::of(&bench, &["b", "c"]);
    island.act("c", claim("job")).and(island.lock("c", "f g")).unwrap();
    assert_eq!(island.lock("b", "f").unwrap_err().kind, ErrorKind::Conflict);
    island.act("b", waiting("f")).and(island.act("c", unlock("f", false))).unwrap();
    island.act("c", offer("h1c", "job", Some("b"))).and(island.act("b", Act::Accept { id: "h1c".into() })).unwrap();
    assert!(island.view.locks().iter().all(|lock| lock.token == 0));
    bench.merge(&[&island], Merge::default());
    assert_eq!((bench.holders(), bench.digests()), (vec!["f b".into(), "g b".into()], vec![]));
    assert!(bench.ledger.locks().iter().all(|lock| lock.token == bench.index));
    bench.on("b", unlock("", false));
    bench.run(Op::Merge(Merge { intents: island.intents, ..Merge::default() })).unwrap();
    assert!(bench.events.is_empty() && bench.holders().is_empty(), "the watermark keeps them from being applied twice");
}

#[test]
fn a_confirmed_grant_beats_a_provisional_one_and_then_the_lower_rank_wins() {
    let mut bench = three_nodes();
    let (mut a, mut b) = (Island::of(&bench, &["a"]), Island::of(&bench, &["b"]));
    bench.on("c", Act::Lock(request("src/")));
    b.lock("b", "f").and(b.act("b", claim("job"))).unwrap();
    a.lock("a", "f src/x.rs").and(a.act("a", claim("job"))).and(a.lock("a", "g")).unwrap();
    b.lock("b", "g").unwrap();
    bench.merge(&[&b, &a], Merge::default());
    assert_eq!(bench.holders(), ["f b", "g a", "src/ c"]);
    assert_eq!(bench.digests(), ["ab: claim job>a f>b g>a!", "ac: src/x.rs>c!"]);
}

#[test]
fn what_both_held_but_one_has_given_up_is_told_without_blocking() {
    let mut bench = three_nodes();
    let mut island = Island::of(&bench, &["b"]);
    island.lock("b", "f g").and(island.act("b", unlock("f", false))).unwrap();
    bench.on("a", Act::Lock(request("f g")));
    bench.on("a", unlock("g", false));
    let past = Past::of(bench.ledger.clock(), bench.events[0].clone()).into_iter().collect();
    bench.merge(&[&island], Merge { past, ..Merge::default() });
    assert_eq!((bench.holders(), bench.digests()), (vec!["f a".into(), "g b".into()], vec!["ab: f> g>".into()]));
}

#[test]
fn a_lock_held_elsewhere_refuses_until_its_lease_would_end_and_a_renewed_one_survives_the_merge() {
    let mut bench = three_nodes();
    bench.on("a", Act::Lock(request("f")));
    let mut island = Island::of(&bench, &["b"]);
    island.now += 14 * MINUTE;
    island.run(node("b"), Op::Tick).unwrap();
    assert!(island.lock("b", "f").is_err());
    assert_eq!(island.act("b", unlock("f", true)).unwrap_err().kind, ErrorKind::NoQuorum);
    island.now += MINUTE;
    island.run(node("b"), Op::Tick).and(island.lock("b", "f")).unwrap();
    bench.pass(10 * MINUTE);
    bench.on("a", Act::Appear);
    bench.pass(6 * MINUTE);
    bench.merge(&[&island], Merge::default());
    assert_eq!((bench.holders(), bench.digests()), (vec!["f a".into()], vec!["ab: f>a!".into()]));
}

#[test]
fn a_late_force_never_acts_on_a_holder_that_it_did_not_see() {
    let mut bench = three_nodes();
    bench.on("b", Act::Lock(LockRequest { ttl: MINUTE, ..request("f") }));
    let mut island = Island::of(&bench, &["a", "b"]);
    island.act("a", unlock("f", true)).unwrap();
    bench.pass(MINUTE);
    bench.on("c", Act::Lock(request("f")));
    bench.merge(&[&island], Merge::default());
    assert_eq!(bench.holders(), ["f c"]);
    assert!(
        matches!(&bench.events[..], [Event::Merged { agent, void, .. }] if agent == "a" && void[0].contains("went to c"))
    );
}

#[test]
fn a_merge_reopens_no_claim_that_was_closed_meanwhile() {
    let mut bench = three_nodes();
    bench.on("a", claim("offered"));
    bench.on("a", offer("h1", "offered", Some("b")));
    bench.on("b", claim("own"));
    let mut island = Island::of(&bench, &["b"]);
    island.act("b", Act::Accept { id: "h1".into() }).and(island.act("b", claim("own"))).unwrap();
    ["offered", "own"]
        .into_iter()
        .for_each(|name| bench.on("a", Act::Unclaim { name: name.into(), status: meshbus_crdt::ClaimStatus::Done }));
    bench.merge(&[&island], Merge::default());
    assert_eq!(bench.ledger.open_claims().count(), 0);
    assert!(
        matches!(&bench.events[..], [Event::Merged { lost, void, .. }] if lost == &["claim offered"] && void.len() == 1)
    );
}

#[test]
fn a_place_taken_offline_for_a_lock_that_is_free_by_now_is_granted_with_a_notice() {
    let mut bench = three_nodes();
    bench.on("a", Act::Lock(request("f")));
    let mut island = Island::of(&bench, &["b"]);
    island.act("b", waiting("f")).unwrap();
    bench.on("a", unlock("f", false));
    bench.merge(&[&island], Merge::default());
    assert!(matches!(&bench.events[..], [Event::LockAcquired { via: Some(_), .. }]));
}

#[test]
fn a_provisional_lock_is_void_once_its_own_lease_has_lapsed() {
    let mut bench = three_nodes();
    let (mut a, mut b) = (Island::of(&bench, &["a"]), Island::of(&bench, &["b"]));
    a.lock("a", "f g").and(b.lock("b", "f")).unwrap();
    bench.pass(60 * MINUTE);
    bench.merge(&[&a, &b], Merge { active: BTreeMap::from([("b".into(), 59 * MINUTE)]), ..Merge::default() });
    assert_eq!((bench.holders(), bench.digests()), (vec!["f b".into()], vec!["ab: f>".into()]));
}

#[test]
fn two_agents_that_took_one_name_apart_stay_two_agents() {
    let mut bench = three_nodes();
    let join = || Op::Join { name: "dave".into(), cli: "?".into(), person: false, automatic: false };
    let lock = |path| Op::Act { agent: "dave".into(), act: Act::Lock(request(path)) };
    let mut island = Island::of(&bench, &["b"]);
    island.run(node("b"), join()).and(island.run(node("b"), lock("g"))).unwrap();
    bench.node = node("a");
    bench.run(join()).and(bench.run(lock("f"))).unwrap();
    bench.merge(&[&island], Merge::default());
    assert_eq!(bench.holders(), ["f dave", "g dave-2"]);
    assert_eq!(bench.ledger.resident(node("b"), "dave").unwrap().name, "dave-2");
}

#[test]
fn a_new_generation_carries_on_the_time_and_gives_greater_tokens() {
    let mut old = three_nodes();
    old.pass(99 * MINUTE);
    old.on("a", Act::Lock(request("f")));
    let mut new = Bench { ledger: Ledger::default(), index: 0, now: 5, ..old.clone() };
    new.run(Op::Seed(old.ledger.clone().carried_into(1, old.now).into())).unwrap();
    new.index = 50;
    new.pass(14 * MINUTE);
    new.on("b", Act::Lock(request("g")));
    let tokens: Vec<u64> = new.ledger.locks().iter().map(|lock| lock.token).collect();
    assert!(tokens[0] == old.index && tokens[1] > 1 << INDEX_BITS);
    new.pass(MINUTE);
    assert_eq!(new.holders(), ["g b"]);
}
