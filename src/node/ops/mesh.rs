//! The view of the mesh: who is in it, and how each is reached.

use std::time::Duration;

use meshbus_net::{Link, Survey};

use super::Node;
use crate::api::*;
use crate::ledger::{Member, entries_between};

const ANSWERED_WITHIN: Duration = Duration::from_millis(100);

fn milliseconds(rtt: Option<Duration>) -> Option<f64> {
    rtt.map(|rtt| rtt.as_micros() as f64 / 1000.0)
}

fn reach(link: Option<&Link>) -> Reach {
    let route = link.map(|link| &link.route);
    Reach {
        path: route.map(|route| if route.via.is_some() { LinkPath::Relay } else { LinkPath::Direct }),
        via: route.and_then(|route| route.via),
        transport: route.map(|route| route.carrier),
        rtt_ms: milliseconds(link.and_then(|link| link.rtt)),
    }
}

fn problems(survey: &Survey, node: NodeId) -> Vec<Problem> {
    let troubles = survey.troubles.get(&node).into_iter().flatten();
    troubles.map(|(tried, cause)| Problem { tried: tried.clone(), cause: cause.clone() }).collect()
}

fn relays(survey: &Survey) -> Vec<RelayView> {
    let view = |address: RelayAddress| {
        let (id, link) = (address.key.id(), survey.relays.get(&address.key.id()));
        RelayView { id, address, online: link.is_some(), reach: reach(link), problems: problems(survey, id) }
    };
    survey.book.relays.iter().map(view).collect()
}

impl Node {
    pub(super) fn peers(&self, ListPeers { links: with_links, all }: ListPeers) -> Peers {
        let (standing, links) = (self.consensus.standing().borrow().clone(), self.transport.links());
        let (survey, sightings, join_requests) =
            (self.transport.survey(), self.sightings(&links), self.join_requests());
        let own = self.replica.confirmed().progress();
        let furthest = links.keys().filter_map(|node| sightings[node].progress).fold(own, u64::max);
        let ledger = self.replica.view();
        let nodes = ledger.ranked_members().into_iter().enumerate().map(|(rank, member)| {
            let (link, seen, is_self) = (links.get(&member.id), sightings.get(&member.id), member.id == self.id);
            let progress = if is_self { Some(own) } else { seen.and_then(|seen| seen.progress) };
            NodeView {
                id: member.id,
                name: member.profile.name.clone(),
                rank,
                role: match standing.leader {
                    Some(leader) if leader == member.id => Role::Leader,
                    _ if standing.voters.contains(&member.id) => Role::Voter,
                    _ => Role::Learner,
                },
                online: is_self || link.is_some(),
                is_self,
                reach: reach(link),
                version: if is_self { Some(wire::version().into()) } else { seen.map(|seen| seen.version.clone()) },
                last_seen_seconds: if is_self {
                    Some(0)
                } else {
                    seen.map(|seen| self.wall().saturating_sub(seen.time) / 1000)
                },
                behind: progress.and_then(|progress| entries_between(progress, furthest)),
            }
        });
        let listed = ledger.agents().filter(|agent| all || !ledger.is_past_session(agent, self.now()));
        let mut agents: Vec<AgentView> = listed.map(|agent| self.agent_view(&ledger, agent)).collect();
        agents.sort_by_key(|agent| agent.rank);
        let own_links = links.iter().map(|(node, link)| (self.id, *node, link.route.via));
        let told = survey.neighbours.iter().flat_map(|(from, links)| links.iter().map(|(to, via)| (*from, *to, *via)));
        let told = told.filter(|(from, to, _)| *to != self.id || !links.contains_key(from));
        let mut edges: Vec<LinkView> = own_links
            .chain(told)
            .take_while(|_| with_links)
            .map(|(one, other, via)| LinkView { between: [one.min(other), one.max(other)], via })
            .collect();
        edges.sort_by_key(|edge| edge.between);
        edges.dedup_by_key(|edge| edge.between);
        Peers {
            leader: standing.leader,
            quorum: standing.leader.is_some(),
            nodes: nodes.collect(),
            past_sessions: ledger.agents().count() - agents.len(),
            agents,
            relays: relays(&survey),
            join_requests,
            links: edges,
        }
    }

    pub(super) fn progress(&self) -> crate::Result<Progress> {
        let total = self.presence.heard().values().map(|heard| heard.records).max().unwrap_or(0);
        Ok(Progress {
            history: Share { done: self.database.read(crate::store::query::last_seq)?, total },
            work: self.blobs.in_transit(),
        })
    }

    pub(super) async fn compare_clocks(&self) -> Vec<Skew> {
        let links = self.transport.links();
        self.tell_presence(links.keys().copied(), true);
        tokio::time::sleep(
            links.values().map(|link| link.rtt.unwrap_or_default() * 2 + ANSWERED_WITHIN).max().unwrap_or_default(),
        )
        .await;
        self.presence
            .heard()
            .into_iter()
            .map(|(node, heard)| Skew { node: self.label_of(node), ahead_ms: heard.clock_ahead })
            .collect()
    }

    pub(super) fn network(&self) -> Network {
        let (survey, links) = (self.transport.survey(), self.transport.links());
        let describe = |member: &Member| {
            let link = links.get(&member.id);
            let is_direct = link.is_some_and(|link| link.route.via.is_none());
            MemberReach {
                id: member.id,
                name: member.profile.name.clone(),
                online: link.is_some(),
                reach: reach(link),
                address: link.filter(|_| is_direct).map(|link| link.route.address.clone().into()),
                problems: if is_direct { Vec::new() } else { problems(&survey, member.id) },
            }
        };
        let ledger = self.replica.view();
        let members = ledger.ranked_members().into_iter().filter(|member| member.id != self.id).map(describe).collect();
        let mut seen_as: Vec<_> = survey.relays.keys().filter_map(|relay| survey.seen_as.get(relay)).copied().collect();
        seen_as.sort();
        seen_as.dedup();
        Network {
            node: self.id,
            addresses: survey.addresses.iter().cloned().map(Into::into).collect(),
            seen_as,
            mdns: survey.mdns,
            relays: relays(&survey),
            members,
        }
    }
}
