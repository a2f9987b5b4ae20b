//! Random commands at random times, checked against a model that knows nothing of indexes or
//! patterns: a target is the set of lines that it covers in a small, fixed tree of files.

use std::collections::BTreeSet;

use meshbus_net::codec::{decode, encode};

use super::*;

const AGENTS: [&str; 4] = ["a", "b", "c", "d"];
const CLAIMS: [&str; 3] = ["x", "y", "z"];
/// Each target, with the cells of the tree that it covers. `f` has three stretches of lines.
const TARGETS: [(&str, &[u8]); 11] = [
    ("./", &[0, 1, 2, 3, 4, 5, 6, 7]),
    ("src/", &[0, 1, 2, 3]),
    ("src/a.rs", &[0]),
    ("SRC/B.rs", &[1]),
    ("src/c.md", &[2]),
    ("src/*.rs", &[0, 1]),
    ("**/*.md", &[2, 3, 4]),
    ("doc.md", &[4]),
    ("f.txt", &[5, 6, 7]),
    ("f.txt@1:10", &[5, 6]),
    ("f.txt@10:20", &[6, 7]),
];

fn cells(of: &Target) -> &'static [u8] {
    TARGETS.iter().find(|(text, _)| target(text) == *of).unwrap().1
}

fn clash((a, a_shared): (&Target, bool), (b, b_shared): (&Target, bool)) -> bool {
    !(a_shared && b_shared) && cells(a).iter().any(|cell| cells(b).contains(cell))
}

fn random_act(random: &mut fastrand::Rng, bench: &Bench) -> Act {
    let mut paths = BTreeSet::new();
    (0..random.usize(1..3)).for_each(|_| paths.extend([TARGETS[random.usize(..TARGETS.len())].0]));
    let paths = paths.into_iter().collect::<Vec<_>>().join(" ");
    let (name, fresh) = (CLAIMS[random.usize(..CLAIMS.len())], format!("h{}", bench.index));
    let open =
        random.choice(bench.ledger.offers().collect::<Vec<_>>()).map_or("h0".into(), |offer| offer.handoff.id.clone());
    match random.u8(..24) {
        0..9 => Act::Lock(LockRequest {
            shared: random.u8(..4) == 0,
            wait: random.bool(),
            ttl: random.u64(1..20) * MINUTE,
            ..request(&paths)
        }),
        9..12 => unlock(&paths, random.bool()),
        12 => unlock("", false),
        13..16 => claim(name),
        16 => Act::Unclaim { name: name.into(), status: meshbus_crdt::ClaimStatus::Done },
        17..19 => offer(&fresh, name, random.choice(AGENTS).filter(|_| random.bool())),
        19..21 => Act::Accept { id: open },
        21 => Act::Reject { id: open, reason: String::new() },
        22 => takeover(&fresh, name),
        _ => Act::Leave,
    }
}

fn check_exclusion(bench: &Bench) {
    let locks: Vec<&Lock> = bench.ledger.locks().iter().collect();
    for (a, b) in locks.iter().flat_map(|a| locks.iter().map(move |b| (a, b))) {
        assert!(a.owner == b.owner || !clash((&a.target, a.shared), (&b.target, b.shared)), "{a:?} and {b:?}");
    }
    assert!(locks.iter().all(|lock| bench.ledger.expiry(lock) > bench.now));
    assert_eq!(
        bench.ledger.next_deadline(),
        locks
            .iter()
            .map(|lock| bench.ledger.expiry(lock))
            .chain(bench.ledger.offers().map(|offer| offer.expires))
            .min()
    );
}

fn check_tokens(before: &Bench, after: &Bench) {
    for lock in after.ledger.locks().iter() {
        let kept = before.ledger.held(&lock.owner, &lock.target).is_some_and(|(_, old)| old.token == lock.token);
        assert!(kept || lock.token == after.index, "{lock:?} has a token from the past");
    }
    for claim in after.ledger.open_claims() {
        let kept = before
            .ledger
            .find_open_claim(&claim.name)
            .is_ok_and(|old| (&old.owner, old.token) == (&claim.owner, claim.token));
        assert!(kept || claim.token == after.index, "{claim:?} has a token from the past");
    }
}

/// What the naive model says of a request: refused if any other agent's lock clashes, and granted
/// if nothing at all is in the way. In between, the queue decides.
fn check_lock(before: &Bench, agent: &str, request: &LockRequest, outcome: &Result<Outcome>) {
    let clashes = |other: &Target, shared: bool| {
        request.targets.iter().any(|wanted| clash((wanted, request.shared), (other, shared)))
    };
    let holders: Vec<&Lock> = before.ledger.locks().iter().filter(|lock| clashes(&lock.target, lock.shared)).collect();
    let queued: Vec<&Waiter> = before
        .ledger
        .queue()
        .iter()
        .filter(|waiter| waiter.targets().any(|target| clashes(target, waiter.shared)))
        .collect();
    let granted = *outcome == Ok(Outcome::Granted);
    if holders.iter().any(|lock| lock.owner != agent) {
        assert!(!granted);
    } else if holders.iter().all(|lock| lock.pending.is_none()) && queued.is_empty() {
        assert!(granted, "{outcome:?}");
    }
    let is_newcomer = before.ledger.locks().owned_by(agent).next().is_none()
        && before.ledger.queue().iter().all(|waiter| waiter.owner != agent);
    assert!(!(granted && is_newcomer && !queued.is_empty()), "a newcomer overtook");
}

fn check_handoff(before: &Bench, after: &Bench, agent: &str, id: &str) {
    let Handoff { claim, from, capsule, .. } = &before.ledger.find_offer(id).unwrap().handoff;
    let offered: Vec<&Lock> = before.ledger.locks().iter().filter(|lock| lock.pending.as_deref() == Some(id)).collect();
    assert_eq!(offered.len(), capsule.locks.len());
    assert_eq!(after.ledger.find_claim(claim).unwrap().owner, agent);
    for lock in offered {
        assert!(after.ledger.held(agent, &lock.target).is_some(), "{lock:?} was left behind");
        assert!(after.ledger.held(from, &lock.target).is_none_or(|(_, again)| again.token == after.index));
    }
}

/// With nobody doing anything, leases run out and every waiter must be served.
fn check_nobody_starves(mut bench: Bench) {
    let mut waiting: Vec<Waiter> = bench.ledger.queue().to_vec();
    while let Some(deadline) = bench.ledger.next_deadline() {
        bench.pass(deadline - bench.now);
        let told = |waiter: &Waiter| {
            bench.events.iter().any(|event| matches!(event, Event::LockWaitCancelled { actor, reason: Some(_), .. } if *actor == waiter.owner))
        };
        waiting.retain(|waiter| {
            !told(waiter) && !waiter.targets().all(|target| bench.ledger.held(&waiter.owner, target).is_some())
        });
    }
    assert!(waiting.is_empty() && bench.ledger.queue().is_empty(), "{waiting:?} starved");
}

fn ownership(bench: &Bench) -> Vec<u8> {
    let Ledger { locks, claims, queue, offers, .. } = &bench.ledger;
    encode(&(locks, claims, queue, offers))
}

#[test]
fn random_histories_keep_every_promise() {
    let (mut handoffs, mut from_queue) = (0, 0);
    for seed in 0..60 {
        println!("seed {seed}");
        let (mut random, mut bench) = (fastrand::Rng::with_seed(seed), Bench::new(&AGENTS));
        let mut restored = bench.clone();
        for step in 0..200 {
            let pause = if random.u8(..8) == 0 { random.u64(..12 * MINUTE) } else { random.u64(..1000) };
            [&mut bench, &mut restored].into_iter().for_each(|bench| bench.pass(pause));
            let (before, agent, act) =
                (bench.clone(), AGENTS[random.usize(..AGENTS.len())], random_act(&mut random, &bench));
            let outcome = bench.act(agent, act.clone());
            check_exclusion(&bench);
            check_tokens(&before, &bench);
            match (&act, &outcome) {
                (Act::Lock(request), _) => check_lock(&before, agent, request, &outcome),
                (Act::Accept { id }, Ok(_)) => {
                    check_handoff(&before, &bench, agent, id);
                    handoffs += 1;
                }
                _ => {}
            }
            assert!(outcome.is_ok() || ownership(&before) == ownership(&bench), "a refusal changed something");
            from_queue +=
                bench.events.iter().filter(|event| matches!(event, Event::LockAcquired { via: Some(_), .. })).count();

            assert_eq!(
                (restored.act(agent, act), &restored.events),
                (outcome, &bench.events),
                "a restored copy went its own way"
            );
            if step % 25 == 0 {
                restored.ledger = decode(&encode(&restored.ledger)).unwrap();
                check_nobody_starves(bench.clone());
            }
        }
    }
    assert!(
        handoffs > 50 && from_queue > 50,
        "the commands are too tame: {handoffs} handoffs, {from_queue} grants from the queue"
    );
}
