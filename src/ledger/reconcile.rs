//! Compares what agents believed that they held while apart with what the merge gave them.
//! Whatever is still free is granted, and every overlap is told to both sides.

use std::collections::{BTreeMap, BTreeSet};

use meshbus_crdt::{ClaimStatus, Contest, Event};

use super::{Act, Claim, Holding, Intent, Ledger, Lock, LockTable, Op, Past, Waiter};
use crate::Error;
use crate::text::fold;

/// Items in one summary or digest; a count stands for the rest.
const LISTED: usize = 50;

struct Belief<'a> {
    holding: Holding,
    intent: &'a Intent,
    /// The intent by which it was given up.
    ended_by: Option<&'a Intent>,
    /// It came by an offer or a takeover that the merge refused, so it is not granted even if free.
    void: bool,
}

#[derive(Default)]
struct Summary {
    confirmed: Vec<String>,
    lost: Vec<String>,
    void: Vec<String>,
}

pub(super) struct Beliefs<'a> {
    beliefs: Vec<Belief<'a>>,
    /// Places in `beliefs` of those not given up, by owner and label.
    open: BTreeMap<(String, String), usize>,
    /// What the confirmed ledger had, before the merge, that overlaps anything gained.
    confirmed: BTreeMap<(String, String), (Holding, Option<&'a Intent>)>,
    past: Vec<Past>,
    active: BTreeMap<String, u64>,
    summaries: BTreeMap<String, Summary>,
    contests: BTreeMap<[String; 2], BTreeMap<String, Option<String>>>,
}

fn clash(a: &Holding, b: &Holding) -> bool {
    match (a, b) {
        (Holding::Lock(a), Holding::Lock(b)) => a.excludes(&b.target, b.shared),
        (Holding::Claim(a), Holding::Claim(b)) => fold(&a.name) == fold(&b.name),
        _ => false,
    }
}

fn listed(mut items: Vec<String>) -> Vec<String> {
    let more = items.len().saturating_sub(LISTED);
    items.truncate(LISTED);
    items.extend((more > 0).then(|| format!("and {more} more")));
    items
}

impl Ledger {
    /// Whatever is held that could not be held beside `holding` by another agent.
    fn rivals_of(&self, holding: &Holding) -> Vec<Holding> {
        match holding {
            Holding::Lock(lock) => {
                let overlapping = self.locks.overlapping(&lock.target).map(|(_, other)| other);
                overlapping.filter(|other| !(other.shared && lock.shared)).cloned().map(Holding::Lock).collect()
            }
            Holding::Claim(claim) => {
                self.claims.get(&fold(&claim.name)).cloned().map(Holding::Claim).into_iter().collect()
            }
        }
    }

    /// Makes a belief true if nobody else is in the way, and otherwise says who is, if anyone.
    fn honour(&mut self, holding: &Holding, may_grant: bool) -> Result<(), Option<String>> {
        match holding.clone() {
            Holding::Lock(Lock { target, owner, shared, note, claim, ttl, grant, automatic, .. }) => {
                if self.holds(&owner, &target, shared) {
                    return Ok(());
                }
                let request = Waiter { id: grant, owner, wanted: vec![(target, claim)], shared, note, ttl, automatic };
                if let Some((_, rival)) = self.locks_against(&request).next() {
                    return Err(Some(rival.owner.clone()));
                }
                if !may_grant {
                    return Err(None);
                }
                self.withdraw(None, |waiter| waiter.asks_the_same(&request));
                self.grant(request, None);
            }
            Holding::Claim(Claim { name, owner, opening, grant, status, .. }) => match self.claims.get(&fold(&name)) {
                Some(rival) if rival.owner != owner => return Err(Some(rival.owner.clone())),
                Some(_) => {}
                None if !may_grant => return Err(None),
                None => {
                    let status = if status == ClaimStatus::HandingOff { ClaimStatus::Working } else { status };
                    self.emit(Event::ClaimCreated {
                        claim: name.clone(),
                        actor: owner.clone(),
                        note: String::new(),
                        scope: String::new(),
                    });
                    self.closed_claims.remove(&fold(&name));
                    self.claims
                        .insert(fold(&name), Claim { name, owner, status, opening, token: self.turn.token, grant });
                }
            },
        }
        Ok(())
    }
}

impl<'a> Beliefs<'a> {
    pub fn new(ledger: &Ledger, intents: &[&Intent], past: Vec<Past>, active: BTreeMap<String, u64>) -> Self {
        let rivals = intents.iter().flat_map(|intent| &intent.gained).flat_map(|holding| ledger.rivals_of(holding));
        let confirmed = rivals.map(|rival| (rival.key(), (rival, None))).collect();
        let (beliefs, open, summaries, contests) = Default::default();
        Self { beliefs, open, confirmed, past, active, summaries, contests }
    }

    /// Takes in an intent that has just been replayed, with the reason if it was refused.
    pub fn note(&mut self, ledger: &Ledger, intent: &'a Intent, refusal: Option<Error>) {
        let named = |holding: &Holding| holding.clone().with_owner(ledger.name_on(intent.node(), holding.owner()));
        for lost in intent.lost.iter().map(named) {
            // Another node's guess that a lease ran out does not change what its owner believes.
            let is_own = ledger.agent(lost.owner()).is_some_and(|owner| owner.node == intent.node());
            let is_guess = matches!(intent.command.op, Op::Tick) && !is_own;
            let believed = self.open.get(&lost.key()).map(|place| &self.beliefs[*place]);
            if believed.is_some_and(|belief| intent.follows(belief.intent))
                && let Some(place) = self.open.remove(&lost.key())
            {
                self.beliefs[place].ended_by = Some(intent);
            }
            if let Some((_, ended_by)) =
                self.confirmed.get_mut(&lost.key()).filter(|(held, _)| held.grant() == lost.grant() && !is_guess)
            {
                *ended_by = Some(intent);
            }
        }
        for holding in intent.gained.iter().map(named) {
            if let Some(place) = self.open.insert(holding.key(), self.beliefs.len()) {
                self.beliefs[place].ended_by = Some(intent);
            }
            let moved = matches!(intent.command.op, Op::Act { act: Act::Accept { .. } | Act::Takeover { .. }, .. });
            self.beliefs.push(Belief { holding, intent, ended_by: None, void: moved && refusal.is_some() });
        }
        let Op::Act { agent, act } = &intent.command.op else { return };
        let agent = ledger.name_on(intent.node(), agent).to_owned();
        let last = self.active.entry(agent.clone()).or_default();
        *last = intent.at.max(*last);
        // What it gained is accounted for below, and giving up what was never confirmed is no news.
        let is_release = matches!(
            act,
            Act::Unlock { force: false, .. }
                | Act::Unclaim { .. }
                | Act::Leave
                | Act::Withdraw(_)
                | Act::EndEdits { .. }
        );
        let is_own_release = is_release && intent.lost.iter().all(|lost| named(lost).owner() == agent);
        if let Some(refusal) = refusal.filter(|_| intent.gained.is_empty() && !is_own_release) {
            self.summaries.entry(agent).or_default().void.push(refusal.message);
        }
    }

    pub fn settle(mut self, ledger: &mut Ledger) {
        if !ledger.is_view() {
            self.end_lapsed(ledger);
        }
        for place in self.open.values().copied().collect::<BTreeSet<usize>>() {
            let Belief { holding, intent, void, .. } = &self.beliefs[place];
            let (owner, label) = (holding.owner().to_owned(), holding.label());
            if ledger.agent(&owner).is_none() {
                continue;
            }
            let was_confirmed = matches!(intent.command.op, Op::Act { act: Act::Appear, .. });
            let may_grant = !(*void || was_confirmed && self.was_ended_on_purpose(ledger, holding, intent));
            match ledger.honour(holding, may_grant) {
                Ok(()) if was_confirmed => {}
                Ok(()) => self.summaries.entry(owner).or_default().confirmed.push(label),
                Err(rival) => {
                    self.summaries.entry(owner.clone()).or_default().lost.push(label.clone());
                    rival.iter().for_each(|rival| self.contest([&owner, rival], label.clone(), Some(rival.clone())));
                }
            }
        }
        ledger.settle_queue();
        self.find_overlaps(ledger);
        for (agent, Summary { confirmed, lost, void }) in self.summaries {
            ledger.emit(Event::Merged { agent, confirmed: listed(confirmed), lost: listed(lost), void: listed(void) });
        }
        for (agents, contests) in self.contests {
            let mut contests: Vec<Contest> =
                contests.into_iter().map(|(what, holder)| Contest { what, holder }).collect();
            contests.sort_by_key(|contest| contest.holder.is_none());
            let thread = contests[0].holder.is_some().then(|| {
                ledger.merge_threads += 1;
                format!("m{}", ledger.merge_threads)
            });
            let more = contests.split_off(LISTED.min(contests.len())).len();
            contests.extend((more > 0).then(|| Contest { what: format!("and {more} more"), holder: None }));
            ledger.emit(Event::Contested { agents, contests, thread });
        }
    }

    /// Only what ran out, or was lost with a generation, is given back.
    fn was_ended_on_purpose(&self, ledger: &Ledger, holding: &Holding, intent: &Intent) -> bool {
        match holding {
            Holding::Lock(lock) => self.past.iter().any(|past| {
                past.forced
                    && past.owner == lock.owner
                    && past.clock > intent.base
                    && past.what.as_ref().is_ok_and(|(target, _)| *target == lock.target)
            }),
            Holding::Claim(claim) => ledger.find_claim(&claim.name).is_ok_and(|closed| closed.opening == claim.opening),
        }
    }

    /// A provisional lock whose own lease has run out is void.
    fn end_lapsed(&mut self, ledger: &mut Ledger) {
        self.open.retain(|_, place| {
            let Belief { holding: Holding::Lock(lock), intent, .. } = &self.beliefs[*place] else { return true };
            let alive = self.active.get(&lock.owner).copied().unwrap_or(0).max(intent.at) + lock.ttl > ledger.now;
            let held =
                ledger.held(&lock.owner, &lock.target).map(|(id, held)| (id, held.token, held.pending.is_some()));
            match held {
                Some((_, _, true)) => return true,
                Some((id, token, _)) if !alive && token == ledger.turn.token => ledger.expire(id),
                _ => {}
            }
            alive
        });
        ledger.settle_queue();
    }

    fn contest(&mut self, agents: [&str; 2], what: String, holder: Option<String>) {
        let mut agents = agents.map(String::from);
        agents.sort();
        if agents[0] != agents[1] {
            let known = self.contests.entry(agents).or_default().entry(what).or_default();
            *known = known.take().or(holder);
        }
    }

    /// Finds what two agents both held at any time since they parted.
    fn find_overlaps(&mut self, ledger: &Ledger) {
        // One table of all the locks believed in, so that the search is not of every pair.
        let locks = self.beliefs.iter().enumerate().filter_map(|(place, belief)| match &belief.holding {
            Holding::Lock(lock) => Some(Lock { since: place as u64, ..lock.clone() }),
            Holding::Claim(_) => None,
        });
        let table = LockTable::from(locks.collect::<Vec<_>>());
        let claims: Vec<&Belief> =
            self.beliefs.iter().filter(|belief| matches!(belief.holding, Holding::Claim(_))).collect();
        let near = |target: Option<&super::Target>| -> Vec<&Belief> {
            target.map_or_else(
                || claims.clone(),
                |target| table.overlapping(target).map(|(_, lock)| &self.beliefs[lock.since as usize]).collect(),
            )
        };
        let against = |other: &Holding| {
            let mut found = near(if let Holding::Lock(lock) = other { Some(&lock.target) } else { None });
            found.retain(|belief| clash(&belief.holding, other));
            found
        };
        let in_turn = |first: Option<&Intent>, second: &Belief| first.is_some_and(|ended| second.intent.follows(ended));
        let mut found: Vec<(&Belief, &str)> = Vec::new();
        for other in &self.beliefs {
            let apart = |belief: &&Belief| {
                !in_turn(other.ended_by, belief)
                    && !in_turn(belief.ended_by, other)
                    && belief.holding.label() <= other.holding.label()
            };
            found.extend(
                against(&other.holding).into_iter().filter(apart).map(|belief| (belief, other.holding.owner())),
            );
        }
        for (other, ended_by) in self.confirmed.values() {
            let apart = |belief: &&Belief| !in_turn(*ended_by, belief);
            found.extend(against(other).into_iter().filter(apart).map(|belief| (belief, other.owner())));
        }
        for Past { owner, clock, what, .. } in &self.past {
            let node = ledger.agent(owner).map(|agent| agent.node);
            let clashes = |belief: &Belief| match (&belief.holding, what) {
                (Holding::Lock(lock), Ok((target, shared))) => lock.excludes(target, *shared),
                (Holding::Claim(claim), Err(name)) => fold(&claim.name) == fold(name),
                _ => false,
            };
            let together =
                |intent: &Intent| node.is_some_and(|node| node == intent.node() || intent.near.contains(&node));
            let apart = |belief: &&Belief| clashes(belief) && belief.intent.base < *clock && !together(belief.intent);
            found.extend(
                near(what.as_ref().ok().map(|(target, _)| target))
                    .into_iter()
                    .filter(apart)
                    .map(|belief| (belief, owner.as_str())),
            );
        }
        let found: Vec<[String; 3]> = found
            .into_iter()
            .map(|(belief, other)| [belief.holding.owner().into(), other.into(), belief.holding.label()])
            .collect();
        found.into_iter().for_each(|[owner, other, what]| self.contest([&owner, &other], what, None));
    }
}
