//! Addresses as users type them, and the ways to dial one.
//!
//! A node speaks TCP, QUIC and WebSocket on one port, so its TCP address stands for all three.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use libp2p::Multiaddr;
use libp2p::multiaddr::Protocol;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::PublicKey;

/// Who can reach an address, the most promising first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    /// A DNS name.
    Named,
    Tailscale,
    Public,
    Lan,
    Loopback,
    /// Useless without the name of an interface.
    LinkLocal,
}

impl Scope {
    pub fn of_ip(ip: IpAddr) -> Self {
        match ip {
            _ if ip.is_loopback() => Self::Loopback,
            IpAddr::V4(ip) if matches!(ip.octets(), [100, 64..128, ..]) => Self::Tailscale,
            IpAddr::V6(ip) if ip.segments().starts_with(&[0xfd7a, 0x115c, 0xa1e0]) => Self::Tailscale,
            IpAddr::V4(ip) if ip.is_private() || ip.is_link_local() => Self::Lan,
            IpAddr::V6(ip) if ip.is_unique_local() => Self::Lan,
            IpAddr::V6(ip) if ip.is_unicast_link_local() => Self::LinkLocal,
            _ => Self::Public,
        }
    }

    pub fn of(address: &Multiaddr) -> Self {
        ip_of(address).map_or(Self::Named, Self::of_ip)
    }
}

/// What a connection runs over, the best first: a killed process closes its TCP connections at
/// once, which is what makes failover quick.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Carrier {
    Tcp,
    Quic,
    Ws,
    Wss,
}

impl Carrier {
    pub(crate) fn of(address: &Multiaddr) -> Self {
        let named = |part: Protocol| match part {
            Protocol::QuicV1 => Some(Self::Quic),
            Protocol::Ws(_) => Some(Self::Ws),
            Protocol::Wss(_) => Some(Self::Wss),
            _ => None,
        };
        address.iter().find_map(named).unwrap_or(Self::Tcp)
    }

    /// The same host and port over this carrier, if `address` is a TCP one.
    pub(crate) fn applied_to(self, address: &Multiaddr) -> Option<Multiaddr> {
        let [host, Protocol::Tcp(port)] = &address.iter().collect::<Vec<_>>()[..] else { return None };
        match self {
            Self::Tcp => Some(address.clone()),
            Self::Quic => Some([host.clone(), Protocol::Udp(*port), Protocol::QuicV1].into_iter().collect()),
            Self::Ws => Some(address.clone().with(Protocol::Ws("/".into()))),
            Self::Wss => None,
        }
    }
}

impl fmt::Display for Carrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

pub(crate) fn ip_of(address: &Multiaddr) -> Option<IpAddr> {
    match address.iter().next()? {
        Protocol::Ip4(ip) => Some(ip.into()),
        Protocol::Ip6(ip) => Some(ip.into()),
        _ => None,
    }
}

pub(crate) fn is_circuit(address: &Multiaddr) -> bool {
    address.iter().any(|part| part == Protocol::P2pCircuit)
}

pub(crate) fn without_peer(mut address: Multiaddr) -> Multiaddr {
    if matches!(address.iter().last(), Some(Protocol::P2p(_))) {
        address.pop();
    }
    address
}

/// Where others reach a machine from outside: a name, with a port or a URL if it is a tunnel's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    name: Protocol<'static>,
    port: Option<u16>,
    websocket: Option<Protocol<'static>>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a host name, an address, either with `:PORT`, or an http(s):// or ws(s):// URL")]
pub struct HostError(String);

impl Host {
    /// `port` is the one being listened on.
    pub fn address(&self, port: u16) -> Multiaddr {
        [self.name.clone(), Protocol::Tcp(self.port.unwrap_or(port))]
            .into_iter()
            .chain(self.websocket.clone())
            .collect()
    }

    fn from_url(url: &Url) -> Option<Self> {
        let name = match url::Host::parse(url.host_str()?).ok()? {
            url::Host::Domain(name) if name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)) => {
                Protocol::Dns(name.into())
            }
            url::Host::Domain(_) => return None,
            url::Host::Ipv4(ip) => Some(ip).filter(|ip| !ip.is_unspecified())?.into(),
            url::Host::Ipv6(ip) => Some(ip).filter(|ip| !ip.is_unspecified())?.into(),
        };
        let path = url.path().to_owned();
        let websocket = match url.scheme() {
            "tcp" if path.is_empty() => None,
            "ws" | "http" => Some(Protocol::Ws(path.into())),
            "wss" | "https" => Some(Protocol::Wss(path.into())),
            _ => return None,
        };
        // Addresses are shown and committed, so one must not carry a password.
        let plain = url.username().is_empty() && url.password().is_none() && url.query().is_none();
        (plain && url.port() != Some(0)).then(|| Self { name, port: url.port_or_known_default(), websocket })
    }
}

impl FromStr for Host {
    type Err = HostError;

    fn from_str(text: &str) -> Result<Self, HostError> {
        let url = Url::parse(&match text.parse() {
            Ok(IpAddr::V6(ip)) => format!("tcp://[{ip}]"),
            _ if text.contains("://") => text.into(),
            _ => format!("tcp://{text}"),
        });
        // A ticket gives each address one byte of length, and a relay's has its key in it too.
        let host = url.ok().and_then(|url| Self::from_url(&url)).filter(|host| host.address(0).len() <= 200);
        host.ok_or_else(|| HostError(text.into()))
    }
}

/// Where a relay is, and its key: `/dns/NAME/tcp/PORT/p2p/KEY`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(try_from = "String", into = "String")]
pub struct RelayAddress {
    pub key: PublicKey,
    pub address: Multiaddr,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a relay's address, which looks like /dns/NAME/tcp/PORT/p2p/KEY")]
pub struct RelayAddressError(String);

impl RelayAddress {
    pub(crate) fn to_multiaddr(&self) -> Multiaddr {
        self.address.iter().chain(self.key.peer().map(Protocol::P2p)).collect()
    }

    pub(crate) fn from_multiaddr(mut address: Multiaddr) -> Option<Self> {
        let Protocol::P2p(peer) = address.pop()? else { return None };
        let parts: Vec<Protocol> = address.iter().collect();
        let has_host = matches!(parts.first()?, Protocol::Ip4(_) | Protocol::Ip6(_) | Protocol::Dns(_));
        let has_port = matches!(
            parts[1..],
            [Protocol::Tcp(_)]
                | [Protocol::Tcp(_), Protocol::Ws(_) | Protocol::Wss(_)]
                | [Protocol::Udp(_), Protocol::QuicV1]
        );
        let key = PublicKey::of_peer(&peer).filter(|_| has_host && has_port)?;
        Some(Self { key, address })
    }
}

impl FromStr for RelayAddress {
    type Err = RelayAddressError;

    /// Spaces, and the quotes that chat programs add, make no difference.
    fn from_str(text: &str) -> Result<Self, RelayAddressError> {
        let trimmed = text.trim_matches(|c: char| !c.is_ascii_alphanumeric());
        format!("/{trimmed}").parse().ok().and_then(Self::from_multiaddr).ok_or_else(|| RelayAddressError(text.into()))
    }
}

impl TryFrom<String> for RelayAddress {
    type Error = RelayAddressError;

    fn try_from(text: String) -> Result<Self, RelayAddressError> {
        text.parse()
    }
}

impl From<RelayAddress> for String {
    fn from(relay: RelayAddress) -> Self {
        relay.to_string()
    }
}

impl fmt::Display for RelayAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_multiaddr().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NodeKey;

    #[test]
    fn a_host_is_a_name_a_forwarded_port_or_a_tunnels_url() {
        for (typed, address) in [
            ("Example.org", "/dns/example.org/tcp/8977"),
            ("example.org:2222", "/dns/example.org/tcp/2222"),
            ("192.0.2.1:80", "/ip4/192.0.2.1/tcp/80"),
            ("2001:db8::1", "/ip6/2001:db8::1/tcp/8977"),
            ("[2001:db8::1]:9", "/ip6/2001:db8::1/tcp/9"),
            ("https://example.org", "/dns/example.org/tcp/443/wss"),
            ("WSS://example.org:8443/bus", "/dns/example.org/tcp/8443/x-parity-wss/%2Fbus"),
            ("http://example.org/", "/dns/example.org/tcp/80/ws"),
        ] {
            assert_eq!(typed.parse::<Host>().unwrap().address(8977).to_string(), address);
        }
        for bad in
            ["", "0.0.0.0", "::", "a b", "a/b", "a:0", "a:99999", "ftp://a", "https://me:pw@a", "a;b", &"a".repeat(250)]
        {
            assert!(bad.parse::<Host>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_relays_address_needs_its_key_and_survives_being_pasted() {
        let address = "https://example.org/a/b".parse::<Host>().unwrap().address(0);
        let relay = RelayAddress { key: NodeKey([1; 32]).public(), address };
        assert_eq!(format!("\u{feff} `{relay}`.\r\n").parse::<RelayAddress>().unwrap(), relay);
        let text = relay.to_string();
        for bad in
            ["example.org:8978", "/dns/example.org/tcp/1", &text[..text.len() - 1], &text[text.find("/p2p").unwrap()..]]
        {
            assert!(bad.parse::<RelayAddress>().is_err(), "{bad}");
        }
    }

    #[test]
    fn tailscale_addresses_come_before_the_rest() {
        let mut ips = ["127.0.0.1", "192.168.0.2", "100.128.0.1", "100.101.2.3"].map(|ip| ip.parse().unwrap());
        ips.sort_by_key(|ip| Scope::of_ip(*ip));
        assert_eq!(ips.map(Scope::of_ip), [Scope::Tailscale, Scope::Public, Scope::Lan, Scope::Loopback]);
        assert_eq!(Scope::of_ip("fd7a:115c:a1e0::1".parse().unwrap()), Scope::Tailscale);
    }
}
