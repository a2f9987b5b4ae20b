use super::*;

fn node(number: u64) -> NodeId {
    NodeId::from(number)
}

fn nodes(numbers: &[u64]) -> BTreeSet<NodeId> {
    numbers.iter().copied().map(node).collect()
}

/// A healthy mesh as `me` sees it. Node numbers are ranks, and `machines[n]` is where node n runs.
fn mesh(me: u64, leader: u64, machines: &[u64], voters: &[u64]) -> Facts {
    let all: BTreeSet<NodeId> = (0..machines.len() as u64).map(node).collect();
    let peer =
        Peer { report: Some(Report { sees: all.clone(), ..Report::default() }), caught_up: true, ..Peer::default() };
    Facts {
        me: node(me),
        seats: all.iter().zip(machines).map(|(node, machine)| Seat { node: *node, machine: *machine }).collect(),
        peers: all.iter().filter(|other| **other != node(me)).map(|other| (*other, peer.clone())).collect(),
        leader: Some(node(leader)),
        leader_silent: Some(Duration::ZERO),
        voters: vec![nodes(voters)],
        replicas: all,
        log: Some((1, node(0), 10)),
        ..Facts::default()
    }
}

fn report(facts: &mut Facts, of: u64) -> &mut Report {
    facts.peers.get_mut(&node(of)).unwrap().report.as_mut().unwrap()
}

fn action(facts: &Facts) -> Option<Action> {
    Policy::default().step(facts).action
}

#[test]
fn voters_are_the_lowest_one_three_or_five() {
    for (size, voters) in [(3, &[0, 1, 2][..]), (4, &[0, 1, 2]), (5, &[0, 1, 2, 3, 4]), (9, &[0, 1, 2, 3, 4])] {
        assert_eq!(action(&mesh(0, 0, &vec![7; size], &[0])), Some(Action::SetVoters(nodes(voters))), "{size} nodes");
    }
    assert_eq!(action(&mesh(0, 0, &[7, 7], &[0])), None);
}

#[test]
fn a_machine_has_one_vote_once_there_are_several() {
    assert_eq!(action(&mesh(0, 0, &[1, 2, 2, 2], &[0])), None);
    assert_eq!(action(&mesh(0, 0, &[1, 1, 2, 2, 3], &[0])), Some(Action::SetVoters(nodes(&[0, 2, 4]))));
}

#[test]
fn the_next_rank_campaigns_only_when_a_majority_has_lost_the_leader() {
    let mut facts = mesh(1, 0, &[1, 2, 3], &[0, 1, 2]);
    facts.peers.remove(&node(0));
    assert_eq!(action(&facts), None, "one broken link is not a lost leader");
    report(&mut facts, 2).leaderless = Some((facts.log,));
    assert_eq!(action(&facts), Some(Action::Campaign));
    report(&mut facts, 2).leaderless = Some((Some((1, node(0), 11)),));
    assert_eq!(action(&facts), None, "the longer log must stand instead");
}

#[test]
fn a_voter_that_has_not_heard_of_its_vote_still_counts_towards_an_election() {
    let unaware = Facts { leader: None, ..mesh(1, 0, &[1, 2], &[0]) };
    let mut facts = Facts { leader: None, voters: vec![nodes(&[0]), nodes(&[1])], ..mesh(0, 0, &[1, 2], &[0]) };
    *report(&mut facts, 1) = Policy::default().step(&unaware).report;
    assert_eq!(action(&facts), Some(Action::Campaign));
}

#[test]
fn silence_is_judged_by_the_round_trip() {
    let mut facts = mesh(1, 0, &[1, 2, 3], &[0, 1, 2]);
    facts.leader_silent = Some(Duration::from_millis(900));
    assert_eq!(Policy::default().step(&facts).leader, None);
    facts.peers.get_mut(&node(0)).unwrap().rtt = Duration::from_millis(300);
    assert_eq!(Policy::default().step(&facts).leader, Some(node(0)));
}

#[test]
fn an_absent_voter_loses_its_vote_after_the_grace() {
    let (mut policy, mut facts) = (Policy::default(), mesh(0, 0, &[1, 2, 3], &[0, 1, 2]));
    policy.step(&facts);
    facts.peers.remove(&node(2));
    facts.now = VOTER_GRACE / 2;
    assert_eq!(policy.step(&facts).action, None);
    facts.now = VOTER_GRACE;
    assert_eq!(policy.step(&facts).action, Some(Action::SetVoters(nodes(&[0]))));
}

#[test]
fn rank_zero_leads_again_once_caught_up_and_linked_to_all() {
    let mut facts = mesh(1, 1, &[1, 2, 3], &[0, 1, 2]);
    assert_eq!(action(&facts), Some(Action::TransferTo(node(0))));
    report(&mut facts, 0).sees.remove(&node(2));
    assert_eq!(action(&facts), None);
    let mut facts = mesh(1, 1, &[1, 2, 3], &[0, 1, 2]);
    facts.peers.get_mut(&node(0)).unwrap().caught_up = false;
    assert_eq!(action(&facts), None);
}

#[test]
fn a_rank_zero_that_keeps_dropping_out_waits_longer_each_time() {
    let (mut policy, mut facts) = (Policy::default(), mesh(1, 1, &[1, 2, 3], &[0, 1, 2]));
    policy.step(&facts);
    let mut waits = Vec::new();
    for _ in 0..4 {
        let peer = facts.peers.remove(&node(0)).unwrap();
        policy.step(&facts);
        facts.peers.insert(node(0), peer);
        let returned = facts.now;
        while policy.step(&facts).action.is_none() {
            facts.now += Duration::from_millis(100);
        }
        waits.push((facts.now - returned).as_secs());
    }
    assert_eq!(waits, [1, 2, 4, 8]);
}

#[test]
fn a_leaving_sole_voter_hands_on_its_vote_and_then_the_lead() {
    let mut facts = Facts { leaving: true, ..mesh(0, 0, &[1, 2], &[0]) };
    let decision = Policy::default().step(&facts);
    assert_eq!((decision.action, decision.free_to_leave), (Some(Action::SetVoters(nodes(&[1]))), false));
    facts.voters = vec![nodes(&[1])];
    assert_eq!(action(&facts), Some(Action::TransferTo(node(1))));
    facts.leader = Some(node(1));
    assert!(Policy::default().step(&facts).free_to_leave);
}

#[test]
fn a_leader_without_a_majority_knows_it_and_so_do_its_followers() {
    let mut facts = mesh(0, 0, &[1, 2, 3, 4, 5], &[0, 1, 2, 3, 4]);
    facts.peers.retain(|other, _| *other == node(1));
    let decision = Policy::default().step(&facts);
    assert_eq!((decision.leader, decision.electable, decision.action), (None, false, None));
    let mut follower = mesh(1, 0, &[1, 2, 3, 4, 5], &[0, 1, 2, 3, 4]);
    *report(&mut follower, 0) = decision.report;
    assert_eq!(Policy::default().step(&follower).leader, None);
}
