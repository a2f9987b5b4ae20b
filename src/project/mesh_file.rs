//! `.bus/mesh.json`: the one file that users commit. It names the bus, and holds no secret unless a member puts a ticket in it.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::{fs, io};

use meshbus_net::{BusId, PublicKey, RelayAddress, Ticket};
use serde::{Deserialize, Serialize};

use super::Project;
use crate::error::Context;
use crate::{Error, ErrorKind, Result, text};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct MeshFile {
    pub format: u32,
    pub bus: BusId,
    /// The founder's public key.
    #[serde(default)]
    pub keys: Vec<PublicKey>,
    #[serde(default)]
    pub relays: Vec<RelayAddress>,
    /// When each relay was last added, moved or dropped, so that an old checkout undoes nothing.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub relay_changes: BTreeMap<PublicKey, u64>,
    /// Admits whoever can read the file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ticket: Option<String>,
}

fn unreadable(cause: impl Display) -> Error {
    Error::invalid(format!("cannot read .bus/mesh.json: {cause}"), "restore it with `git checkout -- .bus/mesh.json`")
}

impl MeshFile {
    pub fn new(founder: PublicKey) -> Self {
        Self {
            format: FORMAT,
            bus: BusId::founded_by(founder),
            keys: vec![founder],
            relays: Vec::new(),
            relay_changes: BTreeMap::new(),
            ticket: None,
        }
    }

    pub fn ticket(&self) -> Result<Option<Ticket>> {
        match self.ticket.as_deref().map(str::parse::<Ticket>).transpose().map_err(unreadable)? {
            Some(ticket) if ticket.bus != self.bus => Err(unreadable("its ticket is for another bus")),
            ticket => Ok(ticket),
        }
    }

    pub fn require_bus(&self, bus: BusId) -> Result<()> {
        if self.bus == bus {
            return Ok(());
        }
        Err(Error::invalid(
            format!("this clone is on bus {bus}, but .bus/mesh.json names bus {}", self.bus),
            "to be with the others, get a ticket from them and run `bus join TICKET`",
        ))
    }

    pub fn exists(project: &Project) -> bool {
        Self::path(project).exists()
    }

    fn path(project: &Project) -> PathBuf {
        project.root().join(".bus/mesh.json")
    }

    pub fn read(project: &Project) -> Result<Option<Self>> {
        let json = match fs::read_to_string(Self::path(project)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            json => json.map_err(unreadable)?,
        };
        let file: Self = serde_json::from_str(text::trim(&json)).map_err(unreadable)?;
        if file.format > FORMAT {
            let message =
                format!(".bus/mesh.json has format {}, and this version of bus reads up to {FORMAT}", file.format);
            return Err(Error::new(ErrorKind::Version, message, "upgrade bus"));
        }
        Ok(Some(file))
    }

    pub fn write(&self, project: &Project) -> Result<()> {
        let path = Self::path(project);
        let json = serde_json::to_string_pretty(self).expect("plain data") + "\n";
        fs::create_dir_all(project.root().join(".bus"))
            .and_then(|()| fs::write(&path, json))
            .context(format_args!("write {}", path.display()))
    }
}
