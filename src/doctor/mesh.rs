//! The checks that concern other nodes.

use std::time::{Duration, Instant};

use super::Check;
use crate::api::*;
use crate::text::{count, span};
use crate::{Client, Result};

/// A node that this command has just started needs a moment to find the others.
const SETTLES_WITHIN: Duration = Duration::from_secs(2);
/// In milliseconds. Tickets and the deadlines of threads go by the wall clock.
const SKEW: u64 = 30_000;

pub fn versions(check: &mut Check, Status { node, peers, .. }: &Status) -> String {
    for other in peers.nodes.iter().filter(|other| other.online) {
        let Some(theirs) = other.version.as_ref().filter(|theirs| **theirs != node.version) else { continue };
        let older = if semver::Version::parse(theirs).ok() < semver::Version::parse(&node.version).ok() {
            &other.name
        } else {
            "this machine"
        };
        let fix = format!("on {older}, install the newer `bus` and run `bus status`, which replaces its node");
        check.problem(format!("{} runs bus {theirs}, and this node {}", other.name, node.version), fix);
    }
    format!("every node in reach runs bus {}", node.version)
}

pub fn quorum(check: &mut Check, bus: &mut Client) -> Result<String> {
    let (started, mut peers) = (Instant::now(), bus.call(ListPeers::default())?);
    while !(peers.quorum && peers.nodes.iter().all(|node| node.online)) && started.elapsed() < SETTLES_WITHIN {
        std::thread::sleep(SETTLES_WITHIN / 20);
        peers = bus.call(ListPeers::default())?;
    }
    let (here, away): (Vec<_>, Vec<_>) =
        peers.nodes.iter().filter(|node| node.role != Role::Learner).partition(|node| node.online);
    if !peers.quorum {
        let names: Vec<&str> = away.iter().map(|node| node.name.as_str()).collect();
        let fix = format!(
            "run `bus serve` on {}; for a node that is gone for good, a person runs `bus peers rm NODE --force`",
            if names.is_empty() { "the other nodes".into() } else { names.join(" or ") }
        );
        check.problem("there is no quorum, so new locks and claims are provisional", fix);
    }
    Ok(format!("{} of {} in reach", here.len(), count(here.len() + away.len(), "voter")))
}

pub fn reach(check: &mut Check, bus: &mut Client) -> Result<String> {
    let Network { members, relays, .. } = bus.call(GetNetwork {})?;
    let why = |problems: &[Problem]| {
        problems.first().map(|Problem { tried, cause }| format!(" ({tried}: {cause})")).unwrap_or_default()
    };
    for member in members.iter().filter(|member| !member.online) {
        let fix = "run `bus serve` there; if it is running, `bus net setup` shows the ways to connect; if it is gone";
        check.problem(
            format!("{} is out of reach{}", member.name, why(&member.problems)),
            format!("{fix}, `bus peers rm {}`", member.id.short()),
        );
    }
    for relay in relays.iter().filter(|relay| !relay.online) {
        let fix = format!("run `bus relay` there, or `bus serve --drop-relay {}`", relay.id.short());
        check.problem(format!("the relay {} is out of reach{}", relay.id.short(), why(&relay.problems)), fix);
    }
    Ok(format!("linked to {} and {}", count(members.len(), "other node"), count(relays.len(), "relay")))
}

pub fn clocks(check: &mut Check, bus: &mut Client) -> Result<String> {
    let clocks = bus.call(CompareClocks {})?;
    for Skew { node, ahead_ms } in clocks.iter().filter(|skew| skew.ahead_ms.unsigned_abs() > SKEW) {
        let (way, fix) = (
            if *ahead_ms > 0 { "ahead of" } else { "behind" },
            "on the wrong one, `timedatectl set-ntp true`, or on macOS `sudo sntp -sS time.apple.com`",
        );
        check.problem(
            format!(
                "the clock of {node} is {} {way} this one, which upsets tickets and deadlines",
                span(ahead_ms.unsigned_abs())
            ),
            fix,
        );
    }
    Ok(format!(
        "those in reach are within {} ms of this one",
        clocks.iter().map(|skew| skew.ahead_ms.unsigned_abs()).max().unwrap_or(0)
    ))
}
