//! How the user wants the node run.

use std::env;
use std::net::{IpAddr, Ipv4Addr};

use meshbus_net::{Host, RelayList};
use serde::{Deserialize, Serialize};

use super::{StoreDir, read_json, write_json};
use crate::{Error, Result, text};

/// What `bus serve` was told. Anything unset takes its default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// Default: the last port used, else 8977, else a free one.
    pub port: Option<u16>,
    /// A name or address to announce, with a port or as a URL if it is a tunnel's. Empty clears it.
    pub host: Option<String>,
    /// Default: `BUS_BIND`, else every interface.
    pub bind: Option<IpAddr>,
    /// Default: on, unless `BUS_MDNS=0`.
    pub mdns: Option<bool>,
    /// Relays to give the whole bus, as `bus relay` printed them.
    #[serde(skip)]
    pub relays: Vec<String>,
    /// Relays to take from the whole bus, by address or id.
    #[serde(skip)]
    pub drop_relays: Vec<String>,
}

/// The settings as they are remembered.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Remembered {
    #[serde(flatten)]
    pub settings: Settings,
    /// The relays that were given or dropped in this clone.
    pub relays: RelayList,
}

impl Remembered {
    pub fn read(store: &StoreDir) -> Result<Self> {
        Ok(read_json(&store.settings())?.unwrap_or_default())
    }

    pub fn write(&self, store: &StoreDir) -> Result<()> {
        write_json(&store.settings(), self)
    }
}

impl Settings {
    /// These settings, with the gaps filled from `older`.
    pub(crate) fn over(&self, older: &Self) -> Self {
        let host = self.host.as_ref().or(older.host.as_ref()).map(|host| text::trim(host).to_owned());
        Self {
            port: self.port.or(older.port),
            host: host.filter(|host| !host.is_empty()),
            bind: self.bind.or(older.bind),
            mdns: self.mdns.or(older.mdns),
            ..Self::default()
        }
    }

    pub(crate) fn announced(&self) -> Result<Option<Host>> {
        let hint = "give, for example, example.org, example.org:2222 or https://example.org";
        let parse = |host: &str| host.parse::<Host>().map_err(|error| Error::invalid(error.to_string(), hint));
        self.host.as_deref().map(text::trim).map(parse).transpose()
    }

    pub(crate) fn bind_address(&self) -> Result<IpAddr> {
        let from_variable = |value: String| {
            let hint = "set it to an address such as 127.0.0.1, or unset it";
            text::trim(&value)
                .parse::<IpAddr>()
                .map_err(|_| Error::invalid(format!("BUS_BIND is {value:?}, which is no IP address"), hint))
        };
        let variable = env::var("BUS_BIND").ok().filter(|value| !value.is_empty()).map(from_variable).transpose()?;
        Ok(self.bind.or(variable).unwrap_or(Ipv4Addr::UNSPECIFIED.into()))
    }

    /// A node that listens on loopback only has nothing to announce.
    pub(crate) fn uses_mdns(&self) -> Result<bool> {
        let by_default = || env::var("BUS_MDNS").map_or(true, |value| value.trim() != "0");
        Ok(!self.bind_address()?.is_loopback() && self.mdns.unwrap_or_else(by_default))
    }
}
