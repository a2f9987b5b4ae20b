//! How members are reached: `net status`, `net setup`, `peers --dot` and `relay`.

use serde::Serialize;

use super::{Page, Render, marks};
use crate::api::*;

#[derive(Serialize)]
pub struct Relaying {
    pub address: RelayAddress,
}

/// The mesh in Graphviz's language. Its JSON is that of `peers`, with `links`.
#[derive(Serialize)]
pub struct Drawing(pub Peers);

/// The address alone, like a ticket.
impl Render for Relaying {
    fn render(&self, page: &mut Page) {
        page.line(&self.address);
    }
}

/// `direct tcp`, `relay 1a2b3c4d` or `offline`.
pub(super) fn link(Reach { via, transport, .. }: &Reach) -> String {
    match (via, transport) {
        (Some(via), Some(transport)) => format!("relay {} {transport}", via.short()),
        (None, Some(transport)) => format!("direct {transport}"),
        (_, None) => "offline".into(),
    }
}

pub(super) fn round_trip(reach: &Reach) -> String {
    reach.rtt_ms.map(|rtt| format!("{rtt:.1} ms")).unwrap_or_default()
}

fn problems(page: &mut Page, problems: &[Problem]) {
    problems.iter().for_each(|Problem { tried, cause }| page.line(format_args!("  {tried}: {cause}")));
}

pub(super) fn relay(page: &mut Page, relay: &RelayView) {
    let (id, address) = (relay.id.short(), &relay.address);
    if relay.online {
        let state = marks([(true, &link(&relay.reach)), (relay.reach.rtt_ms.is_some(), &round_trip(&relay.reach))]);
        return page.line(format_args!("Relay {id} ({state}): {address}"));
    }
    page.alert(format_args!("Relay {id} is not linked: {address}"));
    problems(page, &relay.problems);
    page.line(format_args!(
        "  Check that it runs, that its port is open and that its --allow has this bus; or `bus serve --drop-relay {id}`."
    ));
}

fn scope(scope: Scope) -> &'static str {
    match scope {
        Scope::Named => "name",
        Scope::Tailscale => "Tailscale",
        Scope::Public => "public",
        Scope::Lan | Scope::LinkLocal => "LAN",
        Scope::Loopback => "this machine",
    }
}

impl Render for Network {
    fn render(&self, page: &mut Page) {
        page.line(format_args!(
            "Node {}, with mDNS {}, is at:",
            self.node.short(),
            if self.mdns { "on" } else { "off" }
        ));
        self.addresses.iter().for_each(|at| page.line(format_args!("  {} ({})", at.address, scope(at.scope))));
        self.seen_as.iter().for_each(|ip| page.line(format_args!("Relays see it as {ip}.")));
        page.line("");
        self.relays.iter().for_each(|view| relay(page, view));
        for MemberReach { id, name, online, reach, address, problems: tried } in &self.members {
            let (at, rtt) =
                (address.as_ref().map(|at| format!("{} ({})", at.address, scope(at.scope))), round_trip(reach));
            let state = marks([(true, &link(reach)), (!rtt.is_empty(), &rtt), (at.is_some(), &at.unwrap_or_default())]);
            let line = format!("Node {} ({name}): {state}", id.short());
            if *online {
                page.line(line)
            } else {
                page.alert(line)
            }
            if address.is_none() && tried.is_empty() {
                page.line("  no address of its own is known, or none has answered yet");
            }
            problems(page, tried);
            if !online && self.relays.iter().any(|relay| relay.online) {
                page.line("  relays: it is linked to none that this node is");
            }
        }
        if self.members.is_empty() {
            page.line("There is no other member. `bus net setup` shows how to add a machine.");
        } else if self.members.iter().any(|member| !member.online) {
            page.line("");
            page.line("An offline node may only be stopped: any `bus` command in its clone starts it. If it runs, see `bus net setup`.");
        }
    }
}

impl Render for Setup {
    fn render(&self, page: &mut Page) {
        self.findings.iter().for_each(|finding| page.line(finding));
        for SetupWay { when, steps } in &self.ways {
            page.title(format_args!("{when}:"));
            steps.iter().zip(1..).for_each(|(step, nth)| page.line(format_args!("  {nth}. {step}")));
        }
    }
}

/// Text inside a quoted string of Graphviz.
fn escaped(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;")
}

impl Render for Drawing {
    fn render(&self, page: &mut Page) {
        let Self(Peers { nodes, agents, relays, links, .. }) = self;
        page.line("graph bus {");
        page.line("  node [shape=box];");
        for node in nodes {
            let residents =
                agents.iter().filter(|agent| agent.node == node.id && agent.online).map(|agent| escaped(&agent.name));
            let role = format!("{} {}", node.id.short(), super::mesh::role(node.role));
            let label = [escaped(&node.name), role].into_iter().chain(residents).collect::<Vec<_>>().join("\\n");
            let style = if !node.online {
                "dotted"
            } else if node.role == Role::Leader {
                "bold"
            } else {
                "solid"
            };
            page.line(format_args!("  \"{}\" [label=\"{label}\", style={style}];", node.id.short()));
        }
        for relay in relays {
            let (id, style) = (relay.id.short(), if relay.online { "solid" } else { "dotted" });
            page.line(format_args!("  \"{id}\" [label=\"relay {id}\", shape=ellipse, style={style}];"));
        }
        for LinkView { between: [one, other], via } in links {
            let how = via.map(|via| format!(" [style=dashed, label=\"via {}\"]", via.short())).unwrap_or_default();
            page.line(format_args!("  \"{}\" -- \"{}\"{how};", one.short(), other.short()));
        }
        page.line("}");
    }
}
