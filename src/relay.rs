//! `bus relay` as a process: its directory, key, log and end.

use std::fs::File;
use std::path::PathBuf;

use meshbus_net::{BusId, Listen, NodeKey, Relay, RelayAddress, RelayConfig, Scope, Served};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use crate::api::{Settings, wire};
use crate::error::Context;
use crate::node::{machine, process};
use crate::store::{STORE_FORMAT, StoreDir, read_versioned, write_json};
use crate::{Error, Result, text};

pub const DEFAULT_PORT: u16 = 8978;

/// All that a relay keeps.
#[derive(Serialize, Deserialize)]
struct State {
    format: u32,
    key: NodeKey,
    last_port: u16,
    served: Served,
}

pub struct Options {
    /// Its `port`, `host` and `bind`.
    pub settings: Settings,
    pub allow: Vec<String>,
    pub dir: Option<PathBuf>,
}

fn parse_bus(text: &str) -> Result<BusId> {
    serde_json::from_value(text::fold(text::trim(text)).into()).map_err(|_| {
        let hint = "copy `bus` from .bus/mesh.json, or the id from the first line of `bus status`";
        Error::invalid(format!("{text:?} is not the id of a bus, which is 32 hex digits"), hint)
    })
}

/// One directory for each port, so that relays on one machine have their own keys.
fn lock_directory(chosen: Option<PathBuf>, port: u16) -> Result<(StoreDir, File)> {
    let candidates = match (chosen, port) {
        (Some(dir), _) => vec![dir.join("relay")],
        (None, 0) => {
            (1..10).map(|nth| Ok(machine::state_dir()?.join(format!("relay-any-{nth}")))).collect::<Result<_>>()?
        }
        (None, port) => vec![machine::state_dir()?.join(format!("relay-{port}"))],
    };
    for dir in candidates.into_iter().map(StoreDir::new) {
        dir.create()?;
        let lock = dir.node_lock()?;
        if lock.try_lock().is_ok() {
            return Ok((dir, lock));
        }
    }
    Err(Error::conflict("this relay is running already", "for a second one, give another --port or --dir"))
}

/// Runs until it is signalled; `ready` is called once members can connect.
pub fn run(Options { settings, allow, dir }: Options, ready: impl FnOnce(&RelayAddress)) -> Result<()> {
    let allowed = allow.iter().map(|text| parse_bus(text)).collect::<Result<Vec<_>>>()?;
    let (bind, host, port) = (settings.bind_address()?, settings.announced()?, settings.port.unwrap_or(DEFAULT_PORT));
    let (dir, _lock) = lock_directory(dir, port)?;
    let path = dir.path().join("relay.json");
    let fresh = || State { format: STORE_FORMAT, key: NodeKey::generate(), last_port: 0, served: Served::default() };
    let mut state: State = read_versioned(&path)?.unwrap_or_else(fresh);
    let ports = if port == 0 { vec![state.last_port, 0, 0, 0] } else { vec![port] };
    let (key, served, is_announced) = (state.key.clone(), state.served.clone(), host.is_some());
    let config =
        RelayConfig { key, version: wire::version().into(), listen: Listen { bind, ports, host }, allowed, served };
    process::start_log(std::io::stderr());
    process::runtime().context("start the relay's runtime")?.block_on(async {
        let mut signalled = crate::process::end_signal(&[])?;
        let no_port = |error: meshbus_net::MeshError| {
            Error::conflict(error.to_string(), "check --bind, or choose another port with --port N")
        };
        let mut relay = Relay::start(config).await.map_err(no_port)?;
        (state.last_port, state.served) = (relay.port(), relay.served().clone());
        write_json(&path, &state)?;
        // A public address, if it has one, reaches more members than a tailnet's.
        let best = relay
            .addresses()
            .into_iter()
            .min_by_key(|relay| !is_announced && Scope::of(&relay.address) != Scope::Public);
        let address = best.ok_or("it has no address").context("announce the relay")?;
        ready(&address);
        info!("in a member's clone, run `bus serve --relay {address}`");
        if !is_announced && Scope::of(&address.address) != Scope::Public {
            warn!("that address is not public; if members reach this machine by another, give it with --host");
        }
        let mut told = None;
        loop {
            let buses = state.served.buses();
            if told.replace(buses.clone()).as_ref() != Some(&buses) {
                if buses.is_empty() { info!("serving the first bus that comes") } else { info!(?buses, "serving only") }
            }
            tokio::select! {
                () = relay.run() => state.served = relay.served().clone(),
                _ = &mut signalled => return Ok(()),
            }
            write_json(&path, &state).unwrap_or_else(|error| warn!(%error, "the members were not remembered"));
        }
    })
}
