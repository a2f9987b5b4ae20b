//! The nodes of the bus and their ranks.

use meshbus_crdt::Event;
use meshbus_net::{Admission, NodeId, Roster};
use serde::{Deserialize, Serialize};

use super::{Ledger, Outcome, Profile};
use crate::text::fold;
use crate::{Error, Result};

const MAX_NODES: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub id: NodeId,
    /// How many nodes were admitted before it; never reused.
    pub number: u32,
    /// The number that it is ranked by, which for a replacement is its predecessor's.
    order: u32,
    pub profile: Profile,
    /// The token of its latest promotion, or 0.
    promoted: u64,
}

impl Ledger {
    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    pub fn member(&self, node: NodeId) -> Option<&Member> {
        self.members.get(&node)
    }

    /// The node itself, or the one that replaced it.
    pub fn heir_of(&self, node: NodeId) -> NodeId {
        self.heirs.get(&node).copied().unwrap_or(node)
    }

    /// In order of rank: the latest promoted, then machines without a battery, then by admission.
    pub fn ranked_members(&self) -> Vec<&Member> {
        let mut members: Vec<&Member> = self.members.values().collect();
        members.sort_by_key(|member| (std::cmp::Reverse(member.promoted), member.profile.battery, member.order));
        members
    }

    /// Finds a node by its name, or by at least four digits of its id.
    pub fn find_member(&self, text: &str) -> Result<&Member> {
        let wanted = fold(crate::text::trim(text));
        let matches = |member: &&Member| {
            fold(&member.profile.name) == wanted || (wanted.len() >= 4 && member.id.to_string().starts_with(&wanted))
        };
        match self.members.values().filter(matches).collect::<Vec<_>>()[..] {
            [member] => Ok(member),
            [] => Err(Error::not_found(format!("no agent or node is called {text:?}"), "`bus peers` lists them")),
            _ => Err(Error::invalid(format!("{text:?} fits several nodes"), "give the id that `bus peers` shows")),
        }
    }

    pub(super) fn require_member(&self, node: NodeId) -> Result<&Member> {
        let hint = "ask a member for a ticket (`bus invite`), then run `bus join TICKET`";
        self.member(node)
            .ok_or_else(|| Error::denied(format!("node {} is not a member of this bus", node.short()), hint))
    }

    pub(super) fn admit(
        &mut self,
        by: NodeId,
        admission: Admission,
        profile: Profile,
        replaces: Option<NodeId>,
    ) -> Result<Outcome> {
        let id = admission.key.id();
        let founds = self.roster.admitted.is_empty() && admission.issuer == admission.key;
        if !founds {
            self.require_member(by)?;
        }
        if self.roster.is_member(&admission.key) {
            return Ok(Outcome::Done);
        }
        if self.roster.admitted.contains_key(&id) {
            return Err(Error::denied("this node's key was removed from the bus", "join again with a new ticket"));
        }
        if self.members.len() >= MAX_NODES && replaces.is_none_or(|old| self.member(old).is_none()) {
            let hint = "remove one that is gone with `bus peers rm NODE`";
            return Err(Error::invalid(format!("the bus has its limit of {MAX_NODES} nodes"), hint));
        }
        self.seat(by, admission, profile, replaces);
        Ok(Outcome::Done)
    }

    /// A replacement keeps the rank and the agents of the node before it.
    pub fn seat(&mut self, by: NodeId, admission: Admission, profile: Profile, replaces: Option<NodeId>) {
        let (id, number) = (admission.key.id(), self.roster.admitted.len() as u32);
        self.emit(Event::NodeAdmitted { node: id.to_string(), name: profile.name.clone(), by: by.to_string() });
        let old = replaces.and_then(|old| self.unseat("bus", old));
        let (order, promoted) = old.map_or((number, 0), |old| (old.order, old.promoted));
        self.agents.values_mut().filter(|agent| Some(agent.node) == replaces).for_each(|agent| agent.node = id);
        self.renamed.iter_mut().filter(|(node, ..)| Some(*node) == replaces).for_each(|(node, ..)| *node = id);
        self.heirs.values_mut().filter(|heir| Some(**heir) == replaces).for_each(|heir| *heir = id);
        self.heirs.extend(replaces.map(|old| (old, id)));
        self.members.insert(id, Member { id, number, order, profile, promoted });
        self.roster.admit(admission);
    }

    fn unseat(&mut self, actor: &str, node: NodeId) -> Option<Member> {
        let member = self.members.remove(&node)?;
        self.roster.removed.insert(node);
        self.emit(Event::NodeRemoved {
            node: node.to_string(),
            name: member.profile.name.clone(),
            actor: actor.into(),
        });
        Some(member)
    }

    pub(super) fn remove_node(&mut self, actor: &str, node: NodeId) -> Result<Outcome> {
        self.require_host(actor, "remove a node")?;
        self.require_member(node)?;
        if self.agents[actor].node == node {
            return Err(Error::invalid("a node cannot remove itself", "run this on another node"));
        }
        self.banish(actor, node);
        Ok(Outcome::Done)
    }

    /// Removes a node with its agents, whoever asks.
    pub fn banish(&mut self, actor: &str, node: NodeId) {
        let residents: Vec<String> =
            self.agents().filter(|agent| agent.node == node).map(|agent| agent.name.clone()).collect();
        residents.iter().for_each(|resident| self.expel(actor, resident));
        self.unseat(actor, node);
    }

    pub(super) fn promote(&mut self, actor: &str, node: NodeId) -> Result<Outcome> {
        self.require_host(actor, "promote a node")?;
        let name = self.require_member(node)?.profile.name.clone();
        self.members.entry(node).and_modify(|member| member.promoted = self.turn.token);
        self.emit(Event::NodePromoted { node: node.to_string(), name, actor: actor.into() });
        Ok(Outcome::Done)
    }
}
