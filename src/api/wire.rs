//! The node's socket: one line of JSON for each request, and one for each answer.
//!
//! `version` and `stop` in a request, and `version` in an answer, keep their meaning in every
//! release. That is how a client notices a node of another version, and can still stop it.

use serde::{Deserialize, Serialize};

use super::{BusId, Uid};

/// Room for the largest message or lock, however much of it JSON has to escape.
pub const LINE_BYTES: u64 = 32 << 20;

/// This build's version. It is one piece of data, so that a test can make an older binary from this one.
pub fn version() -> &'static str {
    const MARK: &str = "bus version ";
    static MARKED: &str = concat!("bus version ", env!("CARGO_PKG_VERSION"));
    &std::hint::black_box(MARKED)[MARK.len()..]
}

/// What a client knows about who is calling, in order of precedence.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Caller {
    /// From `--as`.
    pub named: Option<String>,
    /// The agent CLI's session.
    pub session: Option<String>,
    /// From `BUS_AGENT`, else from `BUS_PEER_FILE`.
    pub configured: Option<String>,
    /// `BUS_PEER_FILE`, if no `join` has written it.
    pub missing_peer_file: Option<String>,
    pub work_tree: String,
    /// The name to join under if nothing else gives one.
    pub default_name: Option<String>,
    pub attendance: Option<Attendance>,
}

/// What a hook or an MCP server knows of its session, beyond the id.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Attendance {
    pub cli: String,
    pub is_hook: bool,
    pub is_subagent: bool,
    /// A session that has no agent gets one.
    pub joins: bool,
    /// The session has just started or resumed; with `cleared`, in the place of another.
    pub starts: bool,
    pub cleared: bool,
    /// The CLI's process, and its id for the MCP call in hand.
    pub process: Option<u32>,
    pub call: Option<String>,
    /// The processes above a command whose shell was not told its session.
    pub ancestors: Vec<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct Envelope<B> {
    pub version: String,
    #[serde(default)]
    pub stop: bool,
    pub body: Option<B>,
}

#[derive(Serialize, Deserialize)]
pub struct Call<R> {
    /// The same in every attempt, so that the request takes effect once.
    pub id: Uid,
    /// An earlier attempt may have taken effect.
    pub again: bool,
    pub caller: Caller,
    pub request: R,
}

#[derive(Serialize, Deserialize)]
pub struct Answer<B> {
    pub version: String,
    pub bus: BusId,
    /// None when the versions differ, or for `stop`.
    pub body: Option<B>,
}

pub fn line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("plain data");
    line.push(b'\n');
    line
}
