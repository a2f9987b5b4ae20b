//! Decides which agent a request comes from.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::Node;
use crate::api::Join;
use crate::api::wire::Caller;
use crate::ledger::{Agent, Ledger};
use crate::{Error, ErrorKind, Result};

pub const STATE: &str = "residents";
/// Sessions come and go by the hundred; the oldest bindings are forgotten.
const SESSIONS_KEPT: usize = 1000;

/// Where this node's agents joined from.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Residents {
    work_trees: BTreeMap<String, String>,
    /// Session and agent, newest first.
    sessions: VecDeque<(String, String)>,
}

impl Residents {
    pub fn bind(&mut self, agent: &str, caller: &Caller) {
        self.work_trees.insert(agent.into(), caller.work_tree.clone());
        if let Some(session) = &caller.session {
            self.sessions.retain(|(other, _)| other != session);
            self.sessions.push_front((session.clone(), agent.into()));
            self.sessions.truncate(SESSIONS_KEPT);
        }
    }

    /// The name that the caller gives, by the first rule that applies.
    pub fn stated<'a>(&'a self, caller: &'a Caller) -> Option<&'a String> {
        let bound = || {
            self.sessions.iter().find(|(session, _)| Some(session) == caller.session.as_ref()).map(|(_, agent)| agent)
        };
        caller.named.as_ref().or_else(bound).or(caller.configured.as_ref())
    }

    pub fn has_session(&self, agent: &str) -> bool {
        self.sessions.iter().any(|(_, bound)| bound == agent)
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
        let is_resident = |agent: &&Agent| agent.node == self.id && (caller.session.is_none() || !agent.person);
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
            ([], _, [gone]) => return ledger.resident(self.id, gone),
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
