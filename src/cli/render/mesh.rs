//! Joining, nodes and agents.

use serde::Serialize;

use super::{Changed, Page, Render, marks, ownership, talk};
use crate::api::*;
use crate::text::{count, span};

#[derive(Serialize)]
pub struct Serving {
    pub bus: BusView,
    pub node: ThisNode,
    pub founded: bool,
}

#[derive(Serialize)]
pub struct Stopped {
    pub stopped: bool,
}

const HOW_TO_INVITE: &str = "To add another clone, run `bus invite` here and `bus join TICKET --name NAME` there.";

fn founded(page: &mut Page, bus: BusId) {
    page.line(format_args!("Founded bus {bus}. Commit .bus/mesh.json, which names it and holds no secret."));
}

impl Render for Joined {
    fn render(&self, page: &mut Page) {
        let AgentView { name, rank, host, person, .. } = &self.agent;
        if self.founded {
            founded(page, self.bus);
        }
        if let Some(path) = &self.set_aside {
            page.line(format_args!("Switched to bus {}. The old store is kept at {path}.", self.bus));
        }
        let standing = marks([(true, &format!("rank {rank}")), (*host, "host"), (*person, "person")]);
        page.line(format_args!("{} as {name} ({standing}).", if self.resumed { "Resumed" } else { "Joined" }));
        if self.founded {
            page.line(HOW_TO_INVITE);
        }
    }
}

impl Render for Serving {
    fn render(&self, page: &mut Page) {
        if self.founded {
            founded(page, self.bus.id);
        }
        page.line(format_args!("Node {} is running as process {}, at:", self.node.id.short(), self.node.pid));
        self.node.addresses.iter().for_each(|address| page.line(format_args!("  {address}")));
        page.line(HOW_TO_INVITE);
    }
}

impl Render for Stopped {
    fn render(&self, page: &mut Page) {
        page.line(if self.stopped { "Stopped this clone's node." } else { "This clone's node was not running." });
    }
}

/// The ticket alone, so that `$(bus invite)` works.
impl Render for Invitation {
    fn render(&self, page: &mut Page) {
        page.line(&self.ticket);
    }
}

impl Render for Revoked {
    fn render(&self, page: &mut Page) {
        page.line(format_args!("Revoked {}.", count(self.revoked, "ticket")));
    }
}

impl Render for Changed<PeerChanged> {
    fn render(&self, page: &mut Page) {
        let Self(verb, PeerChanged { name, node, generation }) = self;
        if let Some(generation) = generation {
            page.alert(format_args!(
                "Started generation {generation} from this node's ledger. Grants that it had not heard of are lost."
            ));
        }
        match node {
            Some(node) => page.line(format_args!("{verb} node {} ({name}).", node.short())),
            None => page.line(format_args!("{verb} {name}, releasing its locks and abandoning its claims.")),
        }
    }
}

impl Render for Peers {
    fn render(&self, page: &mut Page) {
        if !self.quorum {
            page.alert("No quorum: this node cannot reach a majority of the voters.");
        }
        let node = |node: &NodeView| {
            let link = match (node.is_self, node.path) {
                (true, _) => "this node".into(),
                (_, None) => "offline".into(),
                (_, Some(path)) => {
                    format!("{} {}", format!("{path:?}").to_lowercase(), node.transport.as_deref().unwrap_or_default())
                }
            };
            let (role, rtt) =
                (format!("{:?}", node.role).to_lowercase(), node.rtt_ms.map(|rtt| format!("{rtt:.1} ms")));
            let version = node.version.clone().filter(|version| version != wire::version());
            [
                node.id.short(),
                node.name.clone(),
                node.rank.to_string(),
                role,
                link,
                rtt.unwrap_or_default(),
                version.unwrap_or_default(),
            ]
        };
        page.table(["NODE", "NAME", "RANK", "ROLE", "LINK", "RTT", "VERSION"], self.nodes.iter().map(node));
        let agent = |agent: &AgentView| {
            let presence = if agent.online {
                "online".into()
            } else {
                format!("offline, seen {} ago", span(agent.quiet_seconds * 1000))
            };
            let state = marks([(true, &presence), (agent.host, "host"), (agent.person, "person")]);
            [
                agent.name.clone(),
                agent.rank.to_string(),
                agent.node.short(),
                marks([(agent.cli != "?", &agent.cli)]),
                state,
            ]
        };
        if !self.agents.is_empty() {
            page.line("");
        }
        page.table(["AGENT", "RANK", "NODE", "CLI", "STATE"], self.agents.iter().map(agent));
    }
}

impl Render for Status {
    fn render(&self, page: &mut Page) {
        let you = self.agent.as_ref().map(|agent| format!("; you are {agent}")).unwrap_or_default();
        page.line(format_args!("Bus {}, node {} (process {}){you}", self.bus.id, self.node.id.short(), self.node.pid));
        self.node.set_aside.iter().for_each(|path| {
            page.alert(format_args!(
                "A damaged database was set aside in {path}; delete it when you no longer need it."
            ))
        });
        page.line("");
        self.peers.render(page);
        if !self.claims.is_empty() {
            page.line("");
            ownership::claims(page, &self.claims);
        }
        if !self.locks.locks.is_empty() {
            page.line("");
            self.locks.render(page);
        }
        if !self.handoffs.is_empty() {
            page.line("");
            let row = |HandoffSummary { id, claim, from, to, status, .. }| {
                [id, claim, from, to.unwrap_or("anyone".into()), status.to_string()]
            };
            page.table(["HANDOFF", "CLAIM", "FROM", "TO", "STATUS"], self.handoffs.iter().cloned().map(row));
        }
        if !self.threads.is_empty() {
            page.line("");
            talk::threads(page, &self.threads);
        }
    }
}
