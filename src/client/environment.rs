//! Who is calling, as far as the environment says.

use std::path::{Path, PathBuf};
use std::{env, fs};

use serde::{Deserialize, Serialize};

use super::Client;
use crate::api::wire::Attendance;
use crate::store::write_atomically;
use crate::text::trim;
use crate::{Error, ErrorKind, Result};

/// What says who is calling. After the first three come the sessions' ids; `BUS_SESSION` is for CLIs with no variable.
pub(crate) const IDENTITY_VARIABLES: [&str; 8] = [
    "BUS_AGENT",
    "BUS_PEER_FILE",
    "BUS_GUEST",
    "BUS_SESSION",
    "CLAUDE_CODE_SESSION_ID",
    "CODEX_SESSION_ID",
    "KIMI_CODE_SESSION_ID",
    "PI_SESSION_ID",
];
const ANCESTORS: usize = 12;

/// What `join` writes to `BUS_PEER_FILE`. It holds no secret.
#[derive(Serialize, Deserialize)]
struct PeerFile {
    project: PathBuf,
    name: String,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| trim(&value).to_owned()).filter(|value| !value.is_empty())
}

fn read_peer_file(path: &Path) -> Result<Option<PeerFile>> {
    let Ok(json) = fs::read_to_string(path) else { return Ok(None) };
    if trim(&json).is_empty() {
        return Ok(None);
    }
    serde_json::from_str(trim(&json)).map(Some).map_err(|cause| {
        let message = format!("BUS_PEER_FILE names {}, which `bus join` did not write: {cause}", path.display());
        Error::new(ErrorKind::Identity, message, "delete the file if agent-bus left it, then run `bus join` again")
    })
}

impl Client {
    /// [`open`](Self::open), honouring the calling CLI's session, `BUS_AGENT` and `BUS_PEER_FILE` as the `bus` command does.
    pub fn from_env(dir: impl AsRef<Path>) -> Result<Self> {
        let mut client = Self::open(dir)?;
        let path = variable("BUS_PEER_FILE").map(|path| {
            let mut places = client
                .project
                .cwd()
                .ancestors()
                .take_while(|dir| dir.starts_with(client.project.root()))
                .map(|dir| dir.join(&path));
            places.find(|place| place.exists()).unwrap_or_else(|| client.project.cwd().join(&path))
        });
        let peer = path.as_deref().map(read_peer_file).transpose()?.flatten();
        if let Some(PeerFile { project, .. }) = &peer {
            let named = Self::open(project)?;
            if !named.project.shares_store(&client.project) {
                client = named;
            }
        }
        // One CLI may run inside another, and is then a session of its own.
        let sessions: Vec<String> = IDENTITY_VARIABLES.into_iter().skip(3).filter_map(variable).collect();
        client.caller.session = (!sessions.is_empty()).then(|| sessions.join(" "));
        client.caller.missing_peer_file =
            path.as_ref().filter(|_| peer.is_none()).map(|path| path.display().to_string());
        client.caller.configured = variable("BUS_AGENT").or(peer.map(|peer| peer.name));
        client.peer_file = path;
        Ok(client)
    }

    /// Gemini's shell is not told its session, and putting that into the command would defeat the user's allow-list.
    pub(crate) fn traced_to_its_session(self) -> Self {
        if variable("GEMINI_CLI").is_none() {
            return self;
        }
        let first = std::os::unix::process::parent_id();
        let ancestors =
            std::iter::successors(Some(first), |pid| crate::process::parent_of(*pid)).take(ANCESTORS).collect();
        self.attending(None, Attendance { ancestors, ..Attendance::default() })
    }

    pub(super) fn write_peer_file(&self, name: &str) -> Result<()> {
        let peer = PeerFile { project: self.project.root().into(), name: name.into() };
        self.peer_file.iter().try_for_each(|path| write_atomically(path, &crate::api::wire::line(&peer)))
    }
}
