//! `.bus/mesh.json`: the one file that users commit. It names the bus and holds no secret.

use std::path::PathBuf;
use std::{fs, io};

use meshbus_net::{BusId, Multiaddr, PublicKey};
use serde::{Deserialize, Serialize};

use super::Project;
use crate::error::Context;
use crate::{Error, Result, text};

const FORMAT: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub struct MeshFile {
    pub format: u32,
    pub bus: BusId,
    /// The founder's public key.
    #[serde(default)]
    pub keys: Vec<PublicKey>,
    #[serde(default)]
    pub relays: Vec<Multiaddr>,
}

impl MeshFile {
    pub fn new(bus: BusId, founder: PublicKey) -> Self {
        Self { format: FORMAT, bus, keys: vec![founder], relays: Vec::new() }
    }

    fn path(project: &Project) -> PathBuf {
        project.root().join(".bus/mesh.json")
    }

    pub fn read(project: &Project) -> Result<Option<Self>> {
        let path = Self::path(project);
        let unreadable = |cause: &dyn std::fmt::Display| {
            Error::invalid(
                format!("cannot read {}: {cause}", path.display()),
                "restore it with `git checkout -- .bus/mesh.json`",
            )
        };
        match fs::read_to_string(&path) {
            Ok(json) => serde_json::from_str(text::trim(&json)).map(Some).map_err(|cause| unreadable(&cause)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(unreadable(&error)),
        }
    }

    pub fn write(&self, project: &Project) -> Result<()> {
        let path = Self::path(project);
        let json = serde_json::to_string_pretty(self).expect("plain data") + "\n";
        fs::create_dir_all(project.root().join(".bus"))
            .and_then(|()| fs::write(&path, json))
            .context(format_args!("write {}", path.display()))
    }
}
