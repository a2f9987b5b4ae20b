//! What the node needs to know of the computer that it runs on.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};
use std::{env, fs};

use meshbus_net::consensus::Uptime;
use meshbus_net::{NodeKey, random};
use rustix::time::{ClockId, clock_gettime};

use crate::Result;
use crate::error::Context;
use crate::ledger::Profile;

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
        let wall = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
        Self { uptime: Arc::new(uptime), wall: Arc::new(wall) }
    }
}

pub fn profile(name: String) -> Result<Profile> {
    Ok(Profile { name, machine: id()?, battery: has_battery() })
}

pub fn id() -> Result<u64> {
    Ok(u64::from_be_bytes(machine_key()?.public().id().0))
}

fn state_dir() -> Option<PathBuf> {
    let chosen = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    Some(chosen.or_else(|| Some(env::home_dir()?.join(".local/state")))?.join("bus"))
}

/// One key for all of a user's clones on this machine, made by whichever comes first.
fn machine_key() -> Result<NodeKey> {
    let dir = state_dir().ok_or("HOME is not set").context("find the state directory")?;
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
