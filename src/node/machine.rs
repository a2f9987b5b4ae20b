//! What the node needs to know of the computer that it runs on.

use meshbus_net::unix_millis;
use std::net::IpAddr;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::PathBuf;
use std::sync::Arc;
use std::{env, fs};

use if_addrs::IfAddr;
use meshbus_crdt::Uid;
use meshbus_net::consensus::Uptime;
use meshbus_net::{BusId, NodeKey, random};
use rustix::time::{ClockId, clock_gettime};

use crate::Result;
use crate::error::Context;
use crate::ledger::Profile;
use crate::store::{Identity, StoreDir};

/// The node's two sources of time, in milliseconds.
#[derive(Clone)]
pub struct Clock {
    pub uptime: Uptime,
    /// Unix time. It may jump, so only display and the deadlines of threads use it.
    pub wall: Arc<dyn Fn() -> u64 + Send + Sync>,
}

/// The clock that goes on during suspend. `Instant` stops on both systems.
#[cfg(target_os = "linux")]
const SINCE_BOOT: ClockId = ClockId::Boottime;
#[cfg(not(target_os = "linux"))]
const SINCE_BOOT: ClockId = ClockId::Monotonic;

impl Clock {
    pub fn system() -> Self {
        let uptime = || {
            let now = clock_gettime(SINCE_BOOT);
            now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
        };
        Self { uptime: Arc::new(uptime), wall: Arc::new(unix_millis) }
    }
}

pub fn home_dir() -> Result<PathBuf> {
    env::home_dir().ok_or_else(|| crate::Error::invalid("there is no home directory", "set HOME"))
}

pub fn profile(name: String) -> Result<Profile> {
    Ok(Profile { name, machine: id()?, battery: has_battery() })
}

pub fn id() -> Result<u64> {
    Ok(u64::from_be_bytes(machine_key()?.public().id().0))
}

pub fn state_dir() -> Result<PathBuf> {
    let chosen = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let base = chosen.or_else(|| Some(env::home_dir()?.join(".local/state")));
    Ok(base.ok_or("HOME is not set").context("find the state directory")?.join("bus"))
}

fn clones_dir(bus: BusId) -> Result<PathBuf> {
    Ok(state_dir()?.join("clones").join(bus.to_string()))
}

/// Leaves a link to a store, by which the user's later clones of the same bus find it.
pub fn note_clone(bus: BusId, store: &StoreDir) -> Result<()> {
    let (dir, name) = (clones_dir(bus)?, Uid::derived(&[store.path().as_os_str().as_encoded_bytes()]).to_string());
    if dir.join(&name).is_symlink() {
        return Ok(());
    }
    let made = fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&dir)
        .and_then(|()| symlink(store.path(), dir.join(name)));
    made.context(format_args!("write in {}", dir.display()))
}

/// The user's stores on this machine that are on `bus`, those with a running node first.
pub fn clones_on(bus: BusId) -> Vec<StoreDir> {
    let links = clones_dir(bus).into_iter().flat_map(fs::read_dir).flatten().flatten();
    let stores = links.filter_map(|link| fs::read_link(link.path()).ok()).map(StoreDir::new);
    let is_on_bus =
        |store: &StoreDir| Identity::read(store).is_ok_and(|found| found.is_some_and(|found| found.bus == bus));
    let mut stores: Vec<StoreDir> = stores.filter(is_on_bus).collect();
    stores.sort_by_cached_key(|store| !store.socket().is_ok_and(|socket| socket.exists()));
    stores
}

/// One key for all of a user's clones on this machine, made by whichever comes first.
fn machine_key() -> Result<NodeKey> {
    let dir = state_dir()?;
    let path = dir.join("machine.key");
    if !path.exists() {
        let made = fs::create_dir_all(&dir).and_then(|()| tempfile::NamedTempFile::new_in(&dir)).and_then(|file| {
            fs::write(&file, random::<32>())?;
            file.as_file().sync_all()?;
            Ok(file.persist_noclobber(&path).is_ok())
        });
        made.context(format_args!("write {}", path.display()))?;
    }
    let bytes = fs::read(&path).context(format_args!("read {}", path.display()))?;
    bytes.try_into().map(NodeKey).map_err(|_| "it is not 32 bytes long").context(format_args!("use {}", path.display()))
}

/// Whether `ip` is in the subnet of one of this machine's interfaces. A tunnel's callers, on loopback, are not.
pub fn is_on_lan(ip: IpAddr) -> bool {
    if_addrs::get_if_addrs().into_iter().flatten().any(|interface| match (interface.addr, ip) {
        (IfAddr::V4(own), IpAddr::V4(ip)) => !ip.is_loopback() && own.ip & own.netmask == ip & own.netmask,
        _ => false,
    })
}

/// A mouse's battery has the scope `Device`, and says nothing about whether the machine sleeps.
#[cfg(target_os = "linux")]
fn has_battery() -> bool {
    fs::read_dir("/sys/class/power_supply").into_iter().flatten().flatten().any(|supply| {
        let is = |file: &str, value: &str| {
            fs::read_to_string(supply.path().join(file)).is_ok_and(|text| text.trim() == value)
        };
        is("type", "Battery") && !is("scope", "Device")
    })
}

#[cfg(not(target_os = "linux"))]
fn has_battery() -> bool {
    let report = std::process::Command::new("pmset").args(["-g", "batt"]).output();
    report.is_ok_and(|report| String::from_utf8_lossy(&report.stdout).contains("InternalBattery"))
}
