//! The parts of the OpenCode server's answers that are read.

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::Value;

use crate::api::{FileDiff, Question};

macro_rules! lenient {
    ($($item:item)*) => { $(#[derive(Default, Deserialize)] #[serde(default)] $item)* };
}

lenient! {
    pub struct Time {
        pub created: u64,
        pub updated: u64,
        pub completed: Option<u64>,
    }

    pub struct Summary {
        pub diffs: Vec<FileDiff>,
    }

    pub struct Session {
        pub id: String,
        pub directory: PathBuf,
        pub title: String,
        #[serde(rename = "parentID")]
        pub parent_id: Option<String>,
        pub time: Time,
        pub summary: Option<Summary>,
    }

    pub struct Activity {
        #[serde(rename = "type")]
        pub kind: String,
        pub message: Option<String>,
    }

    pub struct Info {
        pub id: String,
        pub role: String,
        #[serde(rename = "parentID")]
        pub parent_id: Option<String>,
        pub time: Time,
        pub finish: Option<String>,
        pub error: Option<Value>,
        /// On a prompt, its turn's diffs. On a reply, whether it is a compaction.
        pub summary: Value,
        pub model: Value,
    }

    pub struct ToolState {
        pub error: Option<String>,
    }

    pub struct Part {
        #[serde(rename = "type")]
        pub kind: String,
        pub text: String,
        pub synthetic: bool,
        pub state: ToolState,
    }

    pub struct Message {
        pub info: Info,
        pub parts: Vec<Part>,
    }

    /// A question, or a request for permission.
    pub struct Request {
        pub id: String,
        #[serde(rename = "sessionID")]
        pub session_id: String,
        pub questions: Vec<Question>,
        pub permission: String,
        pub patterns: Vec<String>,
        pub metadata: Value,
        pub tool: Value,
    }
}

impl Message {
    pub fn is_prompt(&self) -> bool {
        self.info.role == "user"
    }

    pub fn has(&self, kind: &str) -> bool {
        self.parts.iter().any(|part| part.kind == kind)
    }

    pub fn text(&self) -> String {
        let said = self.parts.iter().filter(|part| part.kind == "text" && !part.synthetic);
        said.map(|part| part.text.as_str()).collect::<Vec<_>>().join("\n")
    }
}

/// The server words its errors in two shapes.
pub fn cause(error: &Value) -> Option<String> {
    let message =
        error["data"]["message"].as_str().or(error["message"].as_str()).and_then(|message| message.lines().next());
    let parts: Vec<&str> = error["name"].as_str().or(error["_tag"].as_str()).into_iter().chain(message).collect();
    (!parts.is_empty()).then(|| crate::text::shorten(&parts.join(": "), 500))
}

/// Ids go into routes unescaped.
pub fn is_id(id: &str) -> bool {
    (1..=128).contains(&id.len()) && id.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
}
