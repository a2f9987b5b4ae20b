//! Agents: joining, presence, seniority and leaving.

use meshbus_crdt::{ClaimStatus, Event, Uid};
use meshbus_net::NodeId;
use serde::{Deserialize, Serialize};

use super::{Arrival, Ledger, Outcome};
use crate::text::{fold, trim};
use crate::{Error, ErrorKind, Result};

/// An agent is online for this long after it last did something.
const ONLINE_FOR: u64 = 10 * 60_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Agent {
    pub name: String,
    /// The order of joining; lower is senior.
    pub rank: u32,
    pub node: NodeId,
    pub cli: String,
    pub person: bool,
    /// A hook joined it for one session.
    #[serde(default)]
    pub automatic: bool,
    pub last_seen: u64,
    pub left: bool,
    /// The causal clock when it joined. What came before is not news to it.
    pub joined: u64,
}

impl Agent {
    /// Eight hex digits that work wherever the name does.
    pub fn id(&self) -> String {
        Uid::derived(&[self.name.as_bytes()]).to_string()[..8].into()
    }

    pub fn is_online(&self, now: u64) -> bool {
        !self.left && now < self.last_seen + ONLINE_FOR
    }
}

impl Ledger {
    pub fn agents(&self) -> impl Iterator<Item = &Agent> {
        self.agents.values()
    }

    pub fn agent(&self, name: &str) -> Option<&Agent> {
        self.agents.get(name)
    }

    /// Finds an agent as a user names it: in any letter case, after an `@`, or by id.
    pub fn find_agent(&self, text: &str) -> Result<&Agent> {
        if let Some(agent) = self.agent(text) {
            return Ok(agent);
        }
        let wanted = fold(trim(text).trim_start_matches('@'));
        let found = self
            .agents()
            .find(|agent| fold(&agent.name) == wanted)
            .or_else(|| self.agents().find(|agent| agent.id() == wanted));
        found.ok_or_else(|| match self.removed_by.iter().find(|(name, _)| fold(name) == wanted) {
            Some((name, by)) => Error::not_found(
                format!("{name} was removed from the bus by {by}, and its locks and claims ended"),
                format!("to come back, run `bus join --name {name}` in its clone"),
            ),
            None => Error::not_found(format!("no agent is called {text:?}"), "`bus peers` lists them"),
        })
    }

    pub fn was_removed(&self, name: &str) -> bool {
        self.removed_by.keys().any(|removed| fold(removed) == fold(name))
    }

    /// The most senior agent that is online.
    pub fn host(&self, now: u64) -> Option<&Agent> {
        self.agents().filter(|agent| agent.is_online(now)).min_by_key(|agent| agent.rank)
    }

    /// Whether `agent`, who is acting and so online, is a person or has no senior online.
    pub fn has_host_powers(&self, agent: &Agent, now: u64) -> bool {
        agent.person || self.host(now).is_none_or(|host| host.rank >= agent.rank)
    }

    pub fn require_host_at(&self, actor: &str, to: &str, now: u64) -> Result<()> {
        match self.host(now).filter(|_| !self.has_host_powers(&self.agents[actor], now)) {
            Some(Agent { name, .. }) => Err(Error::denied(
                format!("only the host ({name}) or a person may {to}"),
                format!("ask with `bus say {name} …`"),
            )),
            None => Ok(()),
        }
    }

    pub(super) fn require_host(&self, actor: &str, to: &str) -> Result<()> {
        self.require_host_at(actor, to, self.now)
    }

    pub(super) fn outranks(&self, actor: &str, other: &Agent) -> bool {
        self.agents[actor].rank < other.rank || self.has_host_powers(&self.agents[actor], self.now)
    }

    pub(super) fn join(
        &mut self,
        node: NodeId,
        (name, cli): (String, String),
        person: bool,
        automatic: bool,
    ) -> Result<Outcome> {
        let host = self.require_member(node)?.profile.name.clone();
        let name = self.name_on(node, &name).to_owned();
        let known = self.agents().find(|agent| fold(&agent.name) == fold(&name)).cloned();
        let arrival = match &known {
            None => Arrival::New,
            Some(agent) if agent.node == node => Arrival::Resumed,
            Some(agent) if !agent.is_online(self.now) => Arrival::Moved,
            Some(agent) => {
                let message = format!("{} is online on node {}", agent.name, agent.node.short());
                return Err(Error::conflict(message, "choose another name with `bus join --name NAME`"));
            }
        };
        let mut agent = known.unwrap_or_else(|| {
            self.agents_joined += 1;
            Agent {
                name,
                rank: self.agents_joined - 1,
                node,
                cli: cli.clone(),
                person,
                automatic,
                last_seen: 0,
                left: true,
                joined: self.clock,
            }
        });
        if cli != "?" {
            agent.cli = cli;
        }
        if agent.left || arrival == Arrival::Moved {
            self.emit(Event::PeerJoined { peer: agent.name.clone(), rank: agent.rank, host, cli: agent.cli.clone() });
        }
        let name = agent.name.clone();
        let person = person || (agent.person && arrival == Arrival::Resumed);
        self.removed_by.retain(|removed, _| fold(removed) != fold(&name));
        self.agents.insert(name.clone(), Agent { node, person, last_seen: self.now, left: false, ..agent });
        self.forget_past_sessions();
        Ok(Outcome::Joined { name, arrival })
    }

    /// The agent of that name, or a stand-in that has left, which a `join` from any node resumes.
    pub(super) fn reserve_agent(&mut self, sponsor: &str, name: String) -> String {
        if let Ok(agent) = self.find_agent(&name) {
            return agent.name.clone();
        }
        let (node, rank, joined) = (self.agents[sponsor].node, self.agents_joined, self.clock);
        self.agents_joined += 1;
        let agent = Agent {
            name: name.clone(),
            rank,
            node,
            cli: "?".into(),
            person: false,
            automatic: false,
            last_seen: self.now,
            left: true,
            joined,
        };
        self.agents.insert(name.clone(), agent);
        name
    }

    /// An agent acts only through the node that it joined on.
    pub fn resident(&self, node: NodeId, name: &str) -> Result<&Agent> {
        let agent =
            self.find_agent(self.name_on(node, name)).map_err(|error| Error { kind: ErrorKind::Identity, ..error })?;
        if agent.node != node {
            let message = format!("{} is an agent of node {}, not of this clone", agent.name, agent.node.short());
            return Err(Error::new(
                ErrorKind::Identity,
                message,
                "join here under another name with `bus join --name NAME`",
            ));
        }
        Ok(agent)
    }

    /// An agent that was renamed at a merge still answers to its old name on its own node.
    pub(super) fn name_on<'a>(&'a self, node: NodeId, name: &'a str) -> &'a str {
        self.renamed.iter().find(|(of, was, _)| *of == node && fold(was) == fold(name)).map_or(name, |(.., now)| now)
    }

    /// Gives an agent that joined offline a free name, if its own is taken on another node.
    pub(super) fn make_room_for(&mut self, node: NodeId, name: &str) {
        if self.resident(node, name).is_err() && self.find_agent(name).is_ok() {
            let mut numbered =
                (2..).map(|nth| format!("{}-{nth}", crate::text::prefix(name, crate::text::NAME_CHARS - 4)));
            let free = numbered.find(|other| self.find_agent(other).is_err()).expect("the names do not run out");
            self.renamed.push((node, name.into(), free.clone()));
            self.emit(Event::PeerRenamed { peer: free, was: name.into() });
        }
    }

    /// Returns the agent's name as the ledger spells it.
    pub(super) fn note_activity(&mut self, node: NodeId, name: &str) -> Result<String> {
        let name = self.resident(node, name)?.name.clone();
        self.agents.entry(name.clone()).and_modify(|agent| (agent.last_seen, agent.left) = (self.now, false));
        Ok(name)
    }

    /// A renewal sent just before `leave` may arrive after it, so it revives nobody.
    pub(super) fn renew(&mut self, node: NodeId, names: &[String]) -> Outcome {
        for name in names {
            if let Some(agent) = self.agents.get_mut(name).filter(|agent| agent.node == node && !agent.left) {
                agent.last_seen = self.now;
            }
        }
        Outcome::Done
    }

    pub(super) fn leave(&mut self, name: &str) -> Outcome {
        self.cancel_offers(name, "its sender left", |handoff| handoff.from == name);
        let (locks, withdrawn) = self.release_all(name);
        self.agents.entry(name.into()).and_modify(|agent| agent.left = true);
        self.emit(Event::PeerLeft { peer: name.into(), released_locks: locks.len(), reason: None, actor: None });
        Outcome::Released { locks, withdrawn }
    }

    pub(super) fn remove_agent(&mut self, actor: &str, name: &str) -> Result<Outcome> {
        self.require_host(actor, "remove an agent")?;
        let name = self.find_agent(name)?.name.clone();
        if name == actor {
            return Err(Error::invalid("an agent cannot remove itself", "use `bus leave`"));
        }
        self.expel(actor, &name);
        Ok(Outcome::Done)
    }

    pub(super) fn expel(&mut self, actor: &str, name: &str) {
        let involved = |handoff: &super::Handoff| handoff.from == name || handoff.to.as_deref() == Some(name);
        self.cancel_offers(actor, &format!("{name} was removed"), involved);
        let (locks, _) = self.release_all(name);
        let claims: Vec<String> =
            self.open_claims().filter(|claim| claim.owner == name).map(|claim| claim.name.clone()).collect();
        claims.iter().for_each(|claim| self.close_claim(actor, claim, ClaimStatus::Abandoned));
        self.agents.remove(name);
        self.removed_by.insert(name.into(), actor.into());
        let (reason, actor) = (Some("removed-by-host".into()), Some(actor.into()));
        self.emit(Event::PeerLeft { peer: name.into(), released_locks: locks.len(), reason, actor });
    }
}
