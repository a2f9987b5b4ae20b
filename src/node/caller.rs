//! Decides which agent a request comes from.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::Node;
use crate::api::Join;
use crate::api::wire::Caller;
use crate::ledger::{Agent, Ledger, Lock, Target};
use crate::store::put_state;
use crate::{Error, ErrorKind, Result};

pub const STATE: &str = "residents";
/// Sessions come and go by the hundred; the oldest bindings are forgotten.
const SESSIONS_KEPT: usize = 1000;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Session {
    pub id: String,
    pub agent: String,
    /// These are known once one of its hooks has run.
    pub cli: Option<String>,
    pub process: Option<u32>,
}

/// Where this node's agents joined from.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Residents {
    work_trees: BTreeMap<String, String>,
    /// By agent and path: the locks that were taken from another work tree than the agent's own.
    #[serde(default)]
    away: BTreeMap<(String, String), String>,
    /// Newest first.
    sessions: VecDeque<Session>,
}

impl Residents {
    pub fn settle(&mut self, agent: &str, work_tree: &str) {
        self.work_trees.insert(agent.into(), work_tree.into());
    }

    /// Returns the agent that the session had before.
    pub fn bind(&mut self, session: Session, work_tree: &str) -> Option<String> {
        self.settle(&session.agent, work_tree);
        let before =
            self.sessions.iter().position(|other| other.id == session.id).and_then(|at| self.sessions.remove(at));
        self.sessions.push_front(session);
        self.sessions.truncate(SESSIONS_KEPT);
        before.map(|before| before.agent)
    }

    pub fn sessions(&self) -> impl Iterator<Item = &Session> {
        self.sessions.iter()
    }

    pub fn work_tree(&self, agent: &str) -> Option<&String> {
        self.work_trees.get(agent)
    }

    pub fn work_tree_of(&self, lock: &Lock) -> Option<&String> {
        self.away.get(&(lock.owner.clone(), lock.target.path().into())).or_else(|| self.work_tree(&lock.owner))
    }

    /// The shell of a CLI that runs inside another has both their ids, and the inner one began later.
    pub fn bound(&self, caller: &Caller) -> Option<&Session> {
        let ids = caller.session.as_ref()?;
        self.sessions()
            .find(|session| session.id == *ids || (session.cli.is_some() && ids.split(' ').any(|id| id == session.id)))
    }

    /// The name that the caller gives, by the first rule that applies.
    pub fn stated<'a>(&'a self, caller: &'a Caller) -> Option<&'a String> {
        caller.named.as_ref().or_else(|| Some(&self.bound(caller)?.agent)).or(caller.configured.as_ref())
    }

    pub fn has_session(&self, agent: &str) -> bool {
        self.sessions().any(|session| session.agent == agent)
    }
}

fn not_a_person(what: String) -> Error {
    Error::denied(format!("{what}, and this is an agent's session"), "a person runs that in a terminal of their own")
}

pub fn check_person(join: &Join, caller: &Caller) -> Result<()> {
    if join.person && caller.session.is_some() { Err(not_a_person("--person is for people".into())) } else { Ok(()) }
}

pub fn check_may_act_as(agent: &Agent, caller: &Caller) -> Result<()> {
    if agent.person && caller.session.is_some() {
        Err(not_a_person(format!("{} is a person", agent.name)))
    } else {
        Ok(())
    }
}

impl Node {
    pub(super) async fn save_residents(&self) -> Result<()> {
        let residents = {
            let (ledger, mut residents) = (self.replica.view(), self.residents.lock());
            // Sessions come and go by the hundred, and the ledger forgets their agents.
            if residents.work_trees.len() > SESSIONS_KEPT {
                residents
                    .work_trees
                    .retain(|name, _| ledger.resident(self.id, name).is_ok() || ledger.was_removed(name));
            }
            residents.clone()
        };
        self.history.transact(move |db| put_state(db, STATE, &residents)).await
    }

    /// Notes which work tree these locks are taken from, since a session and its subagents move between them.
    pub(super) async fn place_locks(&self, agent: &str, targets: &[Target], work_tree: &String) -> Result<()> {
        {
            let (ledger, mut residents) = (self.replica.view(), self.residents.lock());
            let is_away = residents.work_tree(agent).is_some_and(|own| own != work_tree);
            if !is_away && residents.away.is_empty() {
                return Ok(());
            }
            let held = |owner: &String, path: &String| {
                ledger.locks().owned_by(owner).any(|(_, lock)| lock.target.path() == path)
            };
            residents.away.retain(|(owner, path), _| {
                held(owner, path) && !(owner == agent && targets.iter().any(|target| target.path() == path))
            });
            let placed = targets
                .iter()
                .filter(|_| is_away)
                .map(|target| ((agent.into(), target.path().into()), work_tree.clone()));
            residents.away.extend(placed);
        }
        self.save_residents().await
    }

    pub(super) fn identify(&self, caller: &Caller) -> Result<Agent> {
        let (ledger, residents) = (self.replica.view(), self.residents.lock());
        let agent = match residents.stated(caller) {
            Some(name) => ledger.resident(self.id, name)?,
            None => self.only_agent(&ledger, &residents, caller)?,
        };
        check_may_act_as(agent, caller)?;
        Ok(agent.clone())
    }

    fn only_agent<'a>(&self, ledger: &'a Ledger, residents: &Residents, caller: &Caller) -> Result<&'a Agent> {
        if let Some(path) = &caller.missing_peer_file {
            return Err(Error::new(
                ErrorKind::Identity,
                format!("BUS_PEER_FILE names {path}, which no `bus join` has written"),
                "run `bus join --name NAME`",
            ));
        }
        let joined_here: Vec<&String> =
            residents.work_trees.iter().filter(|(_, tree)| **tree == caller.work_tree).map(|(name, _)| name).collect();
        // A session's own agent is nobody's default, or a terminal would change identity as sessions start.
        let is_resident =
            |agent: &&Agent| agent.node == self.id && !agent.automatic && (caller.session.is_none() || !agent.person);
        let here: Vec<&Agent> =
            joined_here.iter().filter_map(|name| ledger.resident(self.id, name).ok()).filter(is_resident).collect();
        // A store that was refilled from the members no longer knows where its agents joined from.
        let here = if residents.work_trees.is_empty() { ledger.agents().filter(is_resident).collect() } else { here };
        let present: Vec<&Agent> = here.iter().copied().filter(|agent| !agent.left).collect();
        let names =
            |agents: &[&Agent]| agents.iter().take(20).map(|agent| agent.name.as_str()).collect::<Vec<_>>().join(", ");
        let (message, hint) = match (&here[..], &present[..], &joined_here[..]) {
            ([agent], ..) | (_, [agent], _) => return Ok(agent),
            // It was removed, or has moved to another node, and should be told which.
            ([], _, [gone]) if ledger.resident(self.id, gone).is_err() => return ledger.resident(self.id, gone),
            ([], ..) if residents.work_trees.is_empty() && !self.store.set_aside().is_empty() => (
                format!(
                    "this clone's database was damaged and set aside in {}, so its agents are not known here",
                    self.store.set_aside().join(", ")
                ),
                "they come back when another member's node is in reach; if there is none, run `bus join --name NAME`",
            ),
            ([], ..) => {
                let elsewhere: Vec<&Agent> = ledger.agents().filter(is_resident).collect();
                let others = if elsewhere.is_empty() {
                    String::new()
                } else {
                    format!("; this clone has {}", names(&elsewhere))
                };
                (
                    format!("no agent has joined from this work tree{others}"),
                    "run `bus join --name NAME`, or name an agent with --as",
                )
            }
            _ => (
                format!("several agents joined from this work tree: {}", names(&here)),
                "say which with --as NAME, or set BUS_AGENT",
            ),
        };
        Err(Error::new(ErrorKind::Identity, message, hint))
    }
}
