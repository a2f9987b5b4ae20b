//! `net setup`: the ways to reach other machines that fit this one. It changes nothing.

use std::net::IpAddr;

use meshbus_net::Scope;

use super::Client;
use crate::api::{GetNetwork, Setup, SetupWay};
use crate::error::Context;
use crate::store::Identity;
use crate::{Result, node, relay};

/// What decides the advice.
struct Situation {
    ips: Vec<IpAddr>,
    port: u16,
    is_joined: bool,
    mdns: bool,
    has_relay: bool,
}

impl Client {
    /// It works in a project with no bus too.
    pub fn network_setup(&mut self) -> Result<Setup> {
        let ips =
            if_addrs::get_if_addrs().context("list this machine's addresses")?.iter().map(|one| one.ip()).collect();
        let network = self.project.store().is_joined().then(|| self.call(GetNetwork {})).transpose()?;
        let port = Identity::read(self.project.store())?.and_then(|identity| identity.last_port);
        Ok(advise(&Situation {
            ips,
            port: port.unwrap_or(node::process::DEFAULT_PORT),
            is_joined: network.is_some(),
            mdns: network.as_ref().is_none_or(|network| network.mdns),
            has_relay: network.is_some_and(|network| network.relays.iter().any(|relay| relay.online)),
        }))
    }
}

fn advise(Situation { ips, port, is_joined, mdns, has_relay }: &Situation) -> Setup {
    let find = |scope| ips.iter().filter(|ip| Scope::of_ip(**ip) == scope).min();
    let (tailscale, public, lan) = (find(Scope::Tailscale), find(Scope::Public), find(Scope::Lan));
    let found = [
        (!is_joined).then(|| "This project is on no bus yet: run `bus join --name NAME` first.".into()),
        tailscale.map(|ip| format!("This machine is on Tailscale, as {ip}.")),
        public.map(|ip| format!("This machine has the public address {ip}.")),
        lan.map(|ip| format!("This machine is on a LAN, as {ip}.")),
        tailscale.or(public).or(lan).is_none().then(|| "This machine has no network.".into()),
        has_relay.then(|| "The bus has a relay, and this node is linked to it.".into()),
    ];
    let invite = "Run `bus invite` here, and `bus join TICKET` there.";
    let way = |when: &str, steps: &[&str]| SetupWay {
        when: when.into(),
        steps: steps.iter().map(ToString::to_string).collect(),
    };
    let on_lan = || {
        let first =
            if *mdns { "Commit .bus/mesh.json." } else { "Run `bus serve --mdns` here, and commit .bus/mesh.json." };
        way("For a machine on this LAN", &[first, "Run `bus join` there, and `bus peers approve CODE` here."])
    };
    let open_port = format!("Let TCP and UDP port {port} through this machine's firewall.");
    let run_relay = format!(
        "On a machine that both can reach, open TCP and UDP port {}, and run `bus relay --host ITS_NAME`.",
        relay::DEFAULT_PORT
    );
    let use_relay = "Run `bus serve --relay ADDRESS` here with the line that it prints, and commit .bus/mesh.json.";
    let ssh = format!(
        "Keep `ssh -N -R '*:{port}:localhost:{port}' SERVER` running; its sshd needs `GatewayPorts clientspecified`."
    );
    let https = format!("Point an HTTPS tunnel or reverse proxy that passes WebSocket at http://localhost:{port}.");
    let ways = [
        lan.map(|_| on_lan()),
        tailscale.map(|_| way("For a machine on the same tailnet", &[invite])),
        has_relay.then(|| way("For a machine anywhere", &[invite])),
        public
            .filter(|_| !has_relay)
            .map(|_| way("For a machine that can reach this one's public address", &[&open_port, invite])),
        (!has_relay).then(|| way("Where both are behind NAT", &[&run_relay, use_relay, invite])),
        (!has_relay).then(|| {
            way("Where you have only SSH to a server", &[&ssh, "Run `bus serve --host SERVER` here.", invite])
        }),
        Some(way("Where only HTTPS gets through", &[&https, "Run `bus serve --host https://ITS_NAME` here.", invite])),
    ];
    Setup { findings: found.into_iter().flatten().collect(), ways: ways.into_iter().flatten().collect() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_advice_fits_the_machine() {
        let ways = |ips: &[&str], has_relay| {
            let ips = ips.iter().map(|ip| ip.parse().unwrap()).collect();
            let setup = advise(&Situation { ips, port: 9000, is_joined: true, mdns: true, has_relay });
            setup.ways.iter().map(|way| format!("{}: {}\n", way.when, way.steps.join(" "))).collect::<String>()
        };
        let laptop = ways(&["127.0.0.1", "192.168.1.5"], false);
        assert!(laptop.contains("this LAN") && laptop.contains("bus relay") && !laptop.contains("tailnet"));
        assert!(ways(&["100.101.2.3"], false).starts_with("For a machine on the same tailnet"));
        assert!(ways(&["203.0.113.5"], false).contains("port 9000"));
        assert!(!ways(&["192.168.1.5"], true).contains("bus relay"));
    }
}
