//! Joining, nodes and agents.

use serde::Serialize;

use super::{Changed, Page, Render, marks, network, ownership, talk};
use crate::api::*;
use crate::text::{count, span};

#[derive(Serialize)]
pub struct Serving {
    pub bus: BusView,
    pub node: ThisNode,
    pub founded: bool,
    pub relays: Vec<RelayView>,
}

#[derive(Serialize)]
pub struct Stopped {
    #[serde(skip)]
    pub what: &'static str,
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
        self.relays.iter().for_each(|relay| network::relay(page, relay));
        if !self.relays.is_empty() {
            page.line("Members hear of relays from each other. Commit .bus/mesh.json for those out of reach.");
        }
        page.line(HOW_TO_INVITE);
    }
}

impl Render for Stopped {
    fn render(&self, page: &mut Page) {
        let what = self.what;
        page.line(if self.stopped { format!("Stopped the {what}.") } else { format!("The {what} was not running.") });
    }
}

/// The ticket alone, so that `$(bus invite)` works.
impl Render for Invitation {
    fn render(&self, page: &mut Page) {
        if self.uses.is_none() {
            page.line("Wrote a ticket to .bus/mesh.json. Once that is committed, a bare `bus join` admits whoever can read it.");
            let lasts = self.ttl_seconds.map(|ttl| format!("It lasts {}. ", span(ttl * 1000))).unwrap_or_default();
            return page
                .alert(format_args!("Commit it to a private repository only. {lasts}`bus invite revoke` ends it."));
        }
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
        let Self(verb, PeerChanged { name, node, generation, ticket_stands }) = self;
        if let Some(generation) = generation {
            page.alert(format_args!(
                "Started generation {generation} from this node's ledger. Grants that it had not heard of are lost."
            ));
        }
        match node {
            Some(node) => page.line(format_args!("{verb} node {} ({name}).", node.short())),
            None => page.line(format_args!("{verb} {name}, releasing its locks and abandoning its claims.")),
        }
        if *ticket_stands {
            page.alert("A committed ticket would let its owner join again. `bus invite --commit` replaces that one.");
        }
    }
}

pub(super) fn role(role: Role) -> &'static str {
    match role {
        Role::Leader => "leader",
        Role::Voter => "voter",
        Role::Learner => "learner",
    }
}

pub(super) fn join_requests(page: &mut Page, requests: &[JoinRequest]) {
    if !requests.is_empty() {
        page.title("Strangers asking to join (`bus peers approve CODE`, only once a person has confirmed the code with its owner)");
    }
    for JoinRequest { code, name, from } in requests {
        let from = from.map(|ip| format!(", from {ip}")).unwrap_or_default();
        page.line(format_args!("{code}: calls itself {name}{from}"));
    }
}

impl Render for Peers {
    fn render(&self, page: &mut Page) {
        if !self.quorum {
            page.alert("No quorum: this node cannot reach a majority of the voters.");
        }
        let node = |node: &NodeView| {
            let seen = match (node.online, node.last_seen_seconds) {
                (true, _) => "now".into(),
                (false, Some(seconds)) => format!("{} ago", span(seconds * 1000)),
                (false, None) => "never".into(),
            };
            [
                node.id.short(),
                node.name.clone(),
                node.rank.to_string(),
                role(node.role).into(),
                if node.is_self { "this node".into() } else { network::link(&node.reach) },
                network::round_trip(&node.reach),
                seen,
                node.behind.map(|behind| behind.to_string()).unwrap_or_default(),
                node.version.clone().unwrap_or_default(),
            ]
        };
        let header = ["NODE", "NAME", "RANK", "ROLE", "LINK", "RTT", "SEEN", "BEHIND", "VERSION"];
        page.table(header, self.nodes.iter().map(node));
        if self.quorum {
            let voters: Vec<&NodeView> = self.nodes.iter().filter(|node| node.role != Role::Learner).collect();
            let in_reach = voters.iter().filter(|voter| voter.online).count();
            page.line(format_args!("Quorum: {in_reach} of {} in reach.", count(voters.len(), "voter")));
        }
        self.relays.iter().for_each(|relay| network::relay(page, relay));
        join_requests(page, &self.join_requests);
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
        if self.past_sessions > 0 {
            page.line(format_args!("Not shown: {} (`bus peers --all`).", count(self.past_sessions, "past session")));
        }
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
        if !self.tasks.is_empty() {
            page.line("");
            super::tasks::summaries(page, &self.tasks);
        }
    }
}
