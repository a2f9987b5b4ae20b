//! Named stories: a mesh that changes size, work apart and its merge, and timers too long to sit through.

use std::time::Duration;

use tokio::time::sleep;

use super::cluster::{Cluster, agent, lock};
use super::network::Place;
use super::simulate;
use crate::ErrorKind;
use crate::api::{self, Capsule, ThreadStatus};

/// Each machine number is a node; a negative one is on a laptop.
fn story(machines: &[i8], tell: impl AsyncFnOnce(&Cluster)) {
    simulate(1, async {
        let cluster = Cluster::new(1, machines).await;
        tell(&cluster).await;
        cluster.shut_down();
    });
}

async fn pass(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

impl Cluster {
    async fn confirms(&self, place: Place, path: &str) -> bool {
        !self.call(place, lock(path)).await.unwrap().provisional
    }

    async fn say(&self, place: Place, body: &str) {
        self.call(place, api::Say { body: body.into(), ..Default::default() }).await.unwrap();
    }

    async fn chat(&self, place: Place) -> Vec<String> {
        self.call(place, api::GetChat::default())
            .await
            .unwrap()
            .messages
            .into_iter()
            .map(|message| message.body)
            .collect()
    }

    async fn claim(&self, place: Place, name: &str) -> api::Claimed {
        self.call(place, api::Claim { name: name.into(), ..Default::default() }).await.unwrap()
    }
}

#[test]
fn one_node_confirms_alone_and_after_a_crash() {
    story(&[-1], async |mesh| {
        assert!(mesh.confirms(0, "a").await);
        mesh.crash(0);
        mesh.start(0).await;
        assert!(mesh.confirms(0, "b").await);
        assert_eq!(mesh.locks(0).await, ["a agent0", "b agent0"]);
    });
}

#[test]
fn of_two_machines_the_lower_rank_goes_on_when_the_other_vanishes() {
    story(&[1, 2], async |mesh| {
        mesh.crash(1);
        assert!(mesh.confirms(0, "a").await);
    });
}

#[test]
fn of_two_machines_the_higher_rank_is_provisional_and_is_heard_before_the_voter_grants_again() {
    story(&[1, 2], async |mesh| {
        mesh.crash(0);
        pass(1).await;
        let asked = mesh.elapsed();
        assert!(!mesh.confirms(1, "a").await && mesh.elapsed() - asked < Duration::from_millis(20));
        mesh.start(0).await;
        assert_eq!(mesh.call(0, lock("a")).await.unwrap_err().kind, ErrorKind::Conflict);
        assert_eq!(mesh.locks(0).await, ["a agent1"]);
    });
}

#[test]
fn of_two_machines_either_can_stop_cleanly() {
    for (leaving, staying) in [(0, 1), (1, 0)] {
        story(&[1, 2], async |mesh| {
            mesh.stop(leaving).await;
            assert!(mesh.confirms(staying, "a").await);
            mesh.start(leaving).await;
            pass(3).await;
            assert_eq!(mesh.roles(1).await, (Some(0), vec![0]));
        });
    }
}

#[test]
fn a_laptop_that_founded_the_bus_sleeps_while_its_server_works_on() {
    story(&[-1, 2], async |mesh| {
        assert_eq!(mesh.roles(0).await, (Some(1), vec![1]));
        mesh.split(&[0]);
        pass(60).await;
        assert!(mesh.confirms(1, "a").await);
        mesh.heal();
        pass(3).await;
        assert_eq!(mesh.locks(0).await, ["a agent1"]);
    });
}

#[test]
fn three_clones_on_one_laptop_cannot_outvote_the_server() {
    story(&[-1, -1, -1, 2], async |mesh| {
        assert_eq!(mesh.roles(0).await, (Some(3), vec![3]));
        mesh.split(&[3]);
        pass(10).await;
        assert!(mesh.confirms(3, "a").await && !mesh.confirms(0, "b").await);
        pass(1).await;
        assert_eq!(mesh.call(2, lock("b")).await.unwrap_err().kind, ErrorKind::Conflict);
    });
}

#[test]
fn three_go_down_to_one_and_come_back() {
    story(&[1, -2, -3], async |mesh| {
        for place in [2, 1] {
            mesh.crash(place);
            pass(6).await;
            assert!(mesh.confirms(0, &format!("without{place}")).await);
        }
        assert_eq!(mesh.roles(0).await, (Some(0), vec![0]));
        mesh.start(1).await;
        mesh.start(2).await;
        pass(4).await;
        assert_eq!((mesh.roles(2).await, mesh.locks(2).await.len()), ((Some(0), vec![0, 1, 2]), 2));
    });
}

#[test]
fn five_split_two_and_three_and_each_contest_ends_with_one_holder_and_one_digest() {
    story(&[1, 2, 3, 4, 5], async |mesh| {
        mesh.split(&[0, 1]);
        pass(10).await;
        assert_eq!(mesh.roles(3).await, (Some(2), vec![2, 3, 4]));
        assert!(
            mesh.confirms(3, "both").await && !mesh.confirms(0, "both").await && !mesh.confirms(1, "minority").await
        );
        assert!(!mesh.claim(3, "job").await.claim.provisional && mesh.claim(0, "job").await.claim.provisional);
        mesh.say(0, "from two").await;
        mesh.say(4, "from three").await;
        pass(1).await;
        assert_eq!(mesh.locks(1).await, ["both agent0?", "minority agent1?"]);
        mesh.heal();
        pass(10).await;
        for place in mesh.places() {
            assert_eq!(
                (mesh.locks(place).await, mesh.chat(place).await.len()),
                (vec!["both agent3".into(), "minority agent1".into()], 2)
            );
        }
        assert_eq!(mesh.roles(4).await, (Some(0), vec![0, 1, 2, 3, 4]));
        for place in [0, 3] {
            let digests: Vec<api::Mail> = mesh.mail(place).await.into_iter().filter(|mail| mail.blocking).collect();
            assert!(
                digests.len() == 1
                    && digests[0].body.contains("both: agent3 keeps it")
                    && digests[0].body.contains("claim job: agent3"),
                "{digests:?}"
            );
        }
        assert!(mesh.mail(1).await[0].body.contains("confirmed: minority"));
        mesh.call(0, api::FinishThread { thread: "m1".into(), summary: "yours".into(), decide: false }).await.unwrap();
    });
}

#[test]
fn voters_that_all_crashed_elect_as_soon_as_a_majority_is_back() {
    story(&[1, 2, 3], async |mesh| {
        mesh.shut_down();
        tokio::join!(mesh.start(0), mesh.start(1));
        assert!(mesh.confirms(0, "a").await);
    });
}

#[test]
fn a_lock_that_was_forced_while_its_holder_was_cut_off_is_not_given_back() {
    story(&[1, 2], async |mesh| {
        mesh.confirms(1, "f").await;
        mesh.split(&[1]);
        pass(4).await;
        mesh.say(1, "still at it").await;
        mesh.call(0, api::Unlock { targets: lock("f").targets, force: true, ..Default::default() }).await.unwrap();
        mesh.heal();
        pass(3).await;
        assert!(mesh.locks(1).await.is_empty());
    });
}

#[test]
fn what_a_live_quorum_granted_before_it_met_a_forced_generation_is_kept_or_contested() {
    story(&[1, 2, 3], async |mesh| {
        mesh.split(&[2]);
        pass(10).await;
        mesh.call_as(2, "pat", api::Join { person: true, ..Default::default() }).await.unwrap();
        mesh.call_as(2, "pat", api::RemovePeer { name: "node0".into(), force: true }).await.unwrap();
        pass(4).await;
        assert!(mesh.confirms(1, "kept").await && mesh.confirms(1, "both").await && mesh.confirms(2, "both").await);
        mesh.heal();
        pass(10).await;
        assert_eq!(mesh.locks(1).await, ["both agent2", "kept agent1"]);
        assert!(mesh.mail(1).await[0].body.contains("both: agent2 keeps it"));
    });
}

#[test]
fn promote_moves_the_lead() {
    story(&[1, 2, 3], async |mesh| {
        mesh.call(0, api::Promote { node: "node2".into() }).await.unwrap();
        pass(2).await;
        assert_eq!(mesh.roles(1).await.0, Some(2));
    });
}

#[test]
fn a_forced_recovery_starts_a_generation_that_survivors_follow_and_the_old_voter_cannot_enter() {
    story(&[1, 2, 3], async |mesh| {
        let old_token = mesh.call(2, lock("kept")).await.unwrap().locks[0].token;
        mesh.confirms(0, "dropped").await;
        pass(1).await;
        mesh.split(&[0]);
        mesh.crash(1);
        mesh.say(0, "written in the old generation").await;
        pass(10).await;
        let remove = api::RemovePeer { name: "node0".into(), force: true };
        assert_eq!(
            mesh.call(2, api::RemovePeer { force: false, ..remove.clone() }).await.unwrap_err().kind,
            ErrorKind::NoQuorum
        );
        assert_eq!(mesh.call(2, remove.clone()).await.unwrap_err().kind, ErrorKind::Denied);
        mesh.call_as(2, "pat", api::Join { person: true, ..Default::default() }).await.unwrap();
        assert_eq!(mesh.call_as(2, "pat", remove).await.unwrap().generation, Some(1));
        pass(5).await;
        assert!(mesh.call(2, lock("new")).await.unwrap().locks[0].token > old_token);
        mesh.heal();
        mesh.start(1).await;
        pass(8).await;
        assert!(mesh.confirms(1, "survivor").await);
        assert_eq!(mesh.locks(1).await, ["kept agent2", "new agent2", "survivor agent1"]);
        assert_eq!(mesh.call(0, lock("kept")).await.unwrap_err().kind, ErrorKind::NotJoined);
    });
}

#[test]
fn a_node_that_was_away_while_the_log_was_compacted_catches_up() {
    story(&[1, 2], async |mesh| {
        mesh.stop(1).await;
        for _ in 0..5200 {
            mesh.confirms(0, "a").await;
        }
        mesh.start(1).await;
        pass(5).await;
        assert!(mesh.confirms(1, "b").await);
        assert_eq!(mesh.locks(1).await, ["a agent0", "b agent1"]);
        let events =
            mesh.node(1).unwrap().database.read(|db| crate::store::query::events(db, "lock.", None, 9999)).unwrap();
        assert!(events.len() >= 5200);
    });
}

#[test]
fn a_slow_link_keeps_its_leader_and_one_broken_link_unsettles_nobody_else() {
    story(&[1, 2, 3], async |mesh| {
        let term = |place| mesh.node(place).unwrap().consensus.standing().borrow().term;
        let before = term(1);
        mesh.network.change(|wires| wires.delay = Duration::from_millis(150));
        for cut in [None, Some((2, 0))] {
            mesh.network.change(|wires| wires.cuts.extend(cut));
            for nth in 0..20 {
                assert!(mesh.confirms(1, &format!("f{nth}")).await);
                pass(1).await;
            }
        }
        assert_eq!((term(0), term(1)), (before, before));
    });
}

#[test]
fn a_rank_zero_that_keeps_coming_and_going_stops_being_given_the_lead() {
    story(&[1, 2, 3], async |mesh| {
        let mut led = 0;
        for nth in 0..15 {
            mesh.crash(0);
            assert!(mesh.confirms(2, &format!("f{nth}")).await);
            mesh.start(0).await;
            pass(3).await;
            led += usize::from(mesh.roles(2).await.0 == Some(0));
        }
        assert!(led <= 2, "it led {led} times");
        pass(65).await;
        assert_eq!(mesh.roles(2).await.0, Some(0));
    });
}

#[test]
fn agents_on_a_cut_off_machine_join_queue_and_hand_off_and_their_intents_survive_a_crash() {
    story(&[1, 2], async |mesh| {
        mesh.split(&[1]);
        pass(4).await;
        mesh.call_as(1, "dave", api::Join::default()).await.unwrap();
        mesh.claim(1, "job").await;
        mesh.confirms(1, "f").await;
        let waiting = mesh.call_as(1, "dave", api::Lock { wait: Some(Duration::ZERO), ..lock("f") }).await;
        assert_eq!(waiting.unwrap_err().kind, ErrorKind::Timeout);
        mesh.call(1, api::Unlock { all: true, ..Default::default() }).await.unwrap();
        let capsule = Capsule { next_action: "go".into(), ..Capsule::default() };
        let id = mesh
            .call(1, api::Offer { to: Some("dave".into()), claim: "job".into(), capsule })
            .await
            .unwrap()
            .handoff
            .id;
        mesh.crash(1);
        mesh.start(1).await;
        let digest = mesh.call_as(1, "dave", api::Sync { wait: Some(Duration::ZERO), skip: false }).await.unwrap();
        assert_eq!((digest.mail.len(), digest.offers.len()), (2, 1));
        mesh.call_as(1, "dave", api::MarkRead { shown: digest.shown }).await.unwrap();
        assert!(mesh.call_as(1, "dave", api::Accept { id }).await.unwrap().provisional);
        mesh.heal();
        pass(3).await;
        assert_eq!(mesh.locks(0).await, ["f dave"]);
        let mail = mesh.call_as(1, "dave", api::Sync::default()).await.unwrap().mail;
        assert!(mail.len() == 1 && mail[0].body.contains("confirmed: f, claim job"), "{mail:?}");
    });
}

#[test]
fn a_suspend_past_the_lease_keeps_the_name_and_the_inbox_but_not_the_lock() {
    story(&[1, 2], async |mesh| {
        mesh.call(1, api::Lock { ttl: Some(Duration::from_secs(60)), ..lock("f") }).await.unwrap();
        mesh.split(&[1]);
        pass(70).await;
        assert!(mesh.confirms(0, "f").await);
        mesh.call(0, api::Say { to: Some(agent(1)), body: "I took f".into(), ..Default::default() }).await.unwrap();
        mesh.heal();
        pass(3).await;
        assert!(mesh.call(1, lock("f")).await.unwrap_err().message.contains("locked by agent0"));
        let mail: String = mesh.mail(1).await.into_iter().map(|mail| mail.body).collect();
        assert!(mail.contains("your lock on f expired") && mail.contains("I took f"), "{mail}");
    });
}

#[test]
fn an_agent_that_works_on_while_cut_off_gets_its_locks_back_or_is_told_who_has_them() {
    story(&[1, 2], async |mesh| {
        for path in ["free", "taken"] {
            mesh.call(1, api::Lock { ttl: Some(Duration::from_secs(60)), ..lock(path) }).await.unwrap();
        }
        mesh.split(&[1]);
        for _ in 0..4 {
            pass(30).await;
            mesh.say(1, "still at it").await;
        }
        assert!(mesh.confirms(0, "taken").await && mesh.locks(1).await.len() == 2);
        mesh.heal();
        pass(3).await;
        assert_eq!(mesh.locks(1).await, ["free agent1", "taken agent0"]);
        assert!(mesh.mail(0).await[0].body.contains("taken: agent0 keeps it"));
    });
}

#[test]
fn a_wall_clock_that_jumps_hours_shortens_no_lease_and_reorders_no_talk() {
    story(&[1, 2], async |mesh| {
        mesh.confirms(1, "f").await;
        for (hours, place, body) in [(9, 0, "question"), (-9, 1, "answer"), (-9, 0, "thanks")] {
            mesh.set_wall_skew(place, hours * 3_600_000);
            mesh.say(place, body).await;
            pass(1).await;
            assert!(mesh.call(0, lock("f")).await.is_err());
        }
        assert_eq!(mesh.chat(1).await, ["question", "answer", "thanks"]);
    });
}

#[test]
fn what_is_written_offline_to_a_month_that_others_have_closed_arrives() {
    story(&[1, 2], async |mesh| {
        mesh.say(0, "old").await;
        mesh.split(&[1]);
        mesh.say(1, "written apart").await;
        mesh.set_wall_skew(0, 70 * 24 * 3_600_000);
        mesh.say(0, "new").await;
        pass(90).await;
        mesh.stop(0).await;
        mesh.start(0).await;
        mesh.heal();
        pass(3).await;
        assert_eq!(mesh.chat(0).await, ["old", "written apart", "new"]);
        assert!(
            mesh.call(0, api::Sync::default())
                .await
                .unwrap()
                .chat
                .iter()
                .any(|message| message.body == "written apart")
        );
    });
}

#[test]
fn a_node_that_was_away_for_months_gets_every_volume_and_finds_the_newest_first() {
    story(&[1, 2, 3], async |mesh| {
        mesh.say(2, "before").await;
        pass(1).await;
        mesh.stop(2).await;
        for month in 1..=4 {
            mesh.places().for_each(|place| mesh.set_wall_skew(place, month * 31 * 24 * 3_600_000));
            mesh.say(month as usize % 2, &format!("month {month}")).await;
            pass(90).await;
        }
        mesh.start(2).await;
        pass(3).await;
        assert_eq!(mesh.chat(2).await, ["before", "month 1", "month 2", "month 3", "month 4"]);
        let found = mesh.call(2, api::Search { words: "month".into(), limit: Some(1) }).await.unwrap();
        assert_eq!(found.hits[0].text, "month 4");
    });
}

#[test]
fn a_member_that_falls_silent_holds_up_no_other_document() {
    story(&[1, 2, 3], async |mesh| {
        // Too large for gossip, so each must be pulled.
        let large = "x".repeat(100_000);
        mesh.network.change(|wires| wires.delay = Duration::from_millis(100));
        mesh.say(1, &large).await;
        // Its heads have arrived, and the request for the change has not.
        sleep(Duration::from_millis(150)).await;
        mesh.split(&[1]);
        mesh.call(0, api::AddToBoard { section: "notes".into(), text: large }).await.unwrap();
        pass(2).await;
        assert!(mesh.chat(2).await.is_empty());
        assert_eq!(mesh.call(2, api::GetBoard {}).await.unwrap().entries.len(), 1);
    });
}

#[test]
fn a_dead_agents_lock_goes_to_the_waiter_at_expiry_and_its_claim_can_be_taken_over() {
    story(&[1, 2], async |mesh| {
        mesh.claim(0, "t1").await;
        mesh.call(0, api::Lock { ttl: Some(Duration::from_secs(60)), ..lock("a.rs") }).await.unwrap();
        let asked = mesh.elapsed();
        mesh.call(1, api::Lock { wait: Some(Duration::from_secs(90)), ..lock("a.rs") }).await.unwrap();
        assert_eq!((mesh.elapsed() - asked + Duration::from_millis(100)).as_secs(), 60);
        let takeover = api::Takeover { claim: "t1".into(), reason: "gone".into() };
        assert_eq!(mesh.call(1, takeover.clone()).await.unwrap_err().kind, ErrorKind::Denied);
        pass(545).await;
        assert!(!mesh.call(1, api::ListPeers::default()).await.unwrap().agents[0].online);
        mesh.call(1, takeover).await.unwrap();
    });
}

#[test]
fn talk_and_waiting_renew_leases_and_a_deadline_calls_for_one_decision() {
    story(&[1, 2], async |mesh| {
        mesh.call(1, api::Lock { ttl: Some(Duration::from_secs(60)), ..lock("f") }).await.unwrap();
        pass(50).await;
        let ask = api::Say {
            to: Some(agent(0)),
            body: "which?".into(),
            blocking: true,
            deadline: Some(Duration::from_secs(120)),
            ..Default::default()
        };
        let id = mesh.call(1, ask).await.unwrap().thread.unwrap();
        pass(50).await;
        mesh.call(1, api::Sync { wait: Some(Duration::from_secs(100)), skip: false }).await.unwrap_err();
        assert_eq!(mesh.locks(0).await, ["f agent1"]);
        assert_eq!(mesh.call(1, api::GetThread { id }).await.unwrap().thread.status, ThreadStatus::NeedsDecision);
        assert_eq!(mesh.mail(0).await.iter().filter(|mail| mail.body.contains("bus decide")).count(), 1);
    });
}
