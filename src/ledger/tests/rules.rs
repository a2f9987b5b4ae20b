use meshbus_crdt::ClaimStatus;

use super::*;
use crate::ErrorKind;

#[test]
fn a_lease_runs_from_the_last_activity() {
    let mut bench = Bench::new(&["a", "b"]);
    bench.lock("a", "f").unwrap();
    bench.pass(14 * MINUTE);
    bench.run(Op::Renew(vec!["a".into()])).unwrap();
    assert_eq!(bench.ledger.next_deadline(), Some(29 * MINUTE));
    bench.pass(15 * MINUTE - 1);
    assert_eq!(bench.lock("b", "f").unwrap_err().kind, ErrorKind::Conflict);
    bench.now += 1;
    bench.lock("a", "g").unwrap();
    assert!(
        matches!(&bench.events[0], Event::LockExpired { owner, .. } if owner == "a"),
        "activity does not revive a lease"
    );
    bench.lock("b", "f").unwrap();
}

#[test]
fn a_name_that_has_become_a_directory_is_checked_again() {
    let mut bench = Bench::new(&["a", "b"]);
    bench.lock("a", "feat").and(bench.lock("b", "**/*.rs")).unwrap();
    assert!(bench.lock("a", "feat/").unwrap_err().message.contains("by b"));
}

#[test]
fn a_repeated_command_gets_its_first_outcome_and_does_nothing() {
    let mut bench = Bench::new(&["a"]);
    let lock = Op::Act { agent: "a".into(), act: Act::Lock(request("f")) };
    bench.run_as(Uid([9; 16]), lock.clone()).unwrap();
    bench.act("a", unlock("f", false)).unwrap();
    assert_eq!(bench.run_as(Uid([9; 16]), lock), Ok(Outcome::Granted));
    assert!(bench.events.is_empty() && bench.holders().is_empty());
}

#[test]
fn no_newcomer_overtakes_but_the_holder_can_finish_its_work() {
    let mut bench = Bench::new(&["a", "b", "c"]);
    bench.lock("a", "src/x.rs").unwrap();
    bench.act("b", waiting("src/")).unwrap();
    assert!(bench.lock("c", "src/y.rs").unwrap_err().message.contains("b is ahead of you"));
    bench.act("c", waiting("src/y.rs")).unwrap();
    bench.lock("a", "src/z.rs").unwrap();
    bench.act("a", unlock("", false)).unwrap();
    assert_eq!(bench.holders(), ["src/ b"]);
}

#[test]
fn a_waiter_keeps_its_place_and_its_ttl_however_long_it_is_quiet() {
    let mut bench = Bench::new(&["a", "b"]);
    bench.act("a", Act::Lock(LockRequest { ttl: 60 * MINUTE, ..request("f") })).unwrap();
    for _ in 0..2 {
        bench.act("b", Act::Lock(LockRequest { ttl: 120 * MINUTE, wait: true, ..request("f") })).unwrap();
    }
    bench.pass(30 * MINUTE);
    assert_eq!((bench.ledger.queue().len(), bench.ledger.agent("b").unwrap().is_online(bench.now)), (1, false));
    bench.pass(30 * MINUTE);
    assert_eq!((bench.holders(), bench.ledger.next_deadline()), (vec!["f b".into()], Some(180 * MINUTE)));
}

#[test]
fn a_cycle_through_three_agents_is_refused_and_one_closed_by_a_handoff_is_broken() {
    let mut bench = Bench::new(&["a", "b", "c"]);
    [("a", "p"), ("b", "q"), ("c", "r")].iter().for_each(|(agent, path)| drop(bench.lock(agent, path)));
    bench.act("a", waiting("q")).unwrap();
    bench.act("b", waiting("r")).unwrap();
    let refusal = bench.act("c", waiting("p")).unwrap_err();
    assert_eq!(refusal.message, "waiting would deadlock: c waits on a for p, a waits on b for q, b waits on c for r");
    bench.act("c", claim("job")).unwrap();
    bench.act("c", offer("h1", "job", Some("a"))).unwrap();
    bench.act("a", Act::Accept { id: "h1".into() }).unwrap();
    assert!(
        matches!(bench.events.last(), Some(Event::LockWaitCancelled { actor, reason: Some(_), .. }) if actor == "b")
    );
}

#[test]
fn force_needs_seniority_or_an_offline_owner() {
    let mut bench = Bench::new(&["a", "b"]);
    bench.lock("a", "f").unwrap();
    bench.pass(10 * MINUTE - 1);
    assert_eq!(bench.act("b", unlock("f", true)).unwrap_err().kind, ErrorKind::Denied);
    bench.pass(1);
    bench.act("b", unlock("f", true)).unwrap();
    assert!(matches!(&bench.events[..], [Event::LockForced { .. }]));
}

#[test]
fn a_junior_takes_over_as_host_or_after_twenty_minutes() {
    let mut bench = Bench::new(&["a", "b", "c"]);
    bench.act("a", claim("job")).unwrap();
    bench.pass(15 * MINUTE);
    bench.act("b", Act::Appear).unwrap();
    assert!(bench.act("c", takeover("h1", "job")).unwrap_err().message.contains("quiet for only 15m"));
    bench.clone().act("b", takeover("h1", "job")).expect("b is the host now");
    bench.pass(5 * MINUTE + 1);
    bench.act("c", takeover("h1", "job")).unwrap();
}

#[test]
fn an_offer_protects_its_locks_until_it_expires() {
    let mut bench = Bench::new(&["a", "b", "c"]);
    bench.act("b", claim("job")).unwrap();
    bench.lock("b", "src/").unwrap();
    bench.act("b", offer("h1", "job", Some("c"))).unwrap();
    assert!(bench.act("b", offer("h2", "job", None)).is_err() && bench.act("a", unlock("src/", true)).is_err());
    assert!(bench.lock("b", "src/x.rs").unwrap_err().message.contains("your handoff h1"));
    bench.pass(30 * MINUTE - 1);
    let mut accepted = bench.clone();
    accepted.act("c", Act::Accept { id: "h1".into() }).unwrap();
    assert_eq!(accepted.holders(), ["src/ c"]);
    bench.pass(1);
    assert_eq!((bench.holders().len(), bench.ledger.find_claim("job").unwrap().status), (0, ClaimStatus::Working));
    assert_eq!(bench.act("c", Act::Accept { id: "h1".into() }).unwrap_err().message, "h1 has expired");
}

#[test]
fn overlapping_locks_of_two_claims_never_end_up_with_two_holders() {
    let mut bench = Bench::new(&["a", "b"]);
    for (name, path) in [("wide", "src/"), ("narrow", "src/x.rs")] {
        bench.act("b", claim(name)).unwrap();
        bench.act("b", Act::Lock(LockRequest { claim: Some(name.into()), ..request(path) })).unwrap();
    }
    assert!(bench.act("b", offer("h1", "wide", None)).unwrap_err().message.contains("overlaps src/"));
    bench.act("a", takeover("h1", "wide")).unwrap();
    assert_eq!(bench.holders(), ["src/ a"]);
}

#[test]
fn a_quiet_agent_resumes_with_everything_it_had() {
    let mut bench = Bench::new(&["a", "b"]);
    bench.act("a", claim("job")).unwrap();
    bench.lock("a", "f").unwrap();
    bench.pass(11 * MINUTE);
    let joined = bench.run(Op::Join { name: "A".into(), cli: "?".into(), person: false, automatic: false });
    assert_eq!(joined, Ok(Outcome::Joined { name: "a".into(), arrival: Arrival::Resumed }));
    assert_eq!((bench.ledger.host(bench.now).unwrap().rank, bench.holders()), (0, vec!["f a".into()]));
    bench.act("a", claim("job")).unwrap();
}

#[test]
fn nodes_rank_by_promotion_then_battery_then_admission_up_to_the_limit() {
    let mut bench = Bench::new(&["a"]);
    let admit = |bench: &mut Bench, seed: u8, battery: bool| {
        let admission = Admission::issue(BusId([0; 16]), &NodeKey([1; 32]), NodeKey([seed; 32]).public());
        bench.run(Op::Admit { admission, replaces: None, profile: Profile { battery, ..Profile::default() } })
    };
    let order = |bench: &Bench| bench.ledger.ranked_members().iter().map(|member| member.number).collect::<Vec<_>>();
    admit(&mut bench, 2, true).and(admit(&mut bench, 3, false)).unwrap();
    assert_eq!(order(&bench), [0, 2, 1]);
    bench.act("a", Act::Promote(NodeKey([2; 32]).public().id())).unwrap();
    assert_eq!(order(&bench), [1, 0, 2]);
    assert_eq!((4..=70).filter(|seed| admit(&mut bench, *seed, false).is_ok()).count(), 61);
}

#[test]
fn force_that_names_an_owner_touches_nobody_else() {
    let mut bench = Bench::new(&["a", "b", "c"]);
    ["b", "c"]
        .into_iter()
        .for_each(|agent| drop(bench.act(agent, Act::Lock(LockRequest { shared: true, ..request("f") }))));
    let force = || Act::Unlock { targets: vec![target("f")], force: true, owner: Some("b".into()) };
    bench.act("a", force()).unwrap();
    assert!(bench.act("a", force()).unwrap_err().message.contains("b does not hold"));
    assert_eq!(bench.holders(), ["f c"]);
}

#[test]
fn the_standing_ticket_ends_by_the_wall_clock() {
    use meshbus_net::{Pass, Refusal};
    let (mut bench, pass) = (Bench::new(&[]), Pass([1; 16]));
    bench.run(Op::IssueTicket { pass, expires: Some(MINUTE) }).unwrap();
    assert_eq!(bench.ledger.honours(pass, MINUTE - 1), Ok(()));
    assert_eq!(bench.ledger.honours(pass, MINUTE), Err(Refusal::Expired));
    assert_eq!(bench.ledger.honours(Pass([2; 16]), 0), Err(Refusal::Unknown));
}
