//! The six tools of space-bus, with its names and arguments.

use std::time::Duration;

use clap::ValueEnum;
use rmcp::model::{JsonObject, Tool};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::api::Errand;
use crate::delegate::{RegistryAction, RegistryRequest};
use crate::{Error, ErrorKind, Result};

const PREFIX: &str = "bus_";
/// In milliseconds.
const DEFAULT_WAIT: f64 = 60_000.0;
const LONGEST_WAIT: f64 = 300_000.0;

pub enum Call {
    /// With the name of the roster, if one was given.
    Errand(Errand, Option<String>),
    Registry(RegistryRequest),
}

pub fn list() -> Vec<Tool> {
    let (text, about) = (json!({ "type": "string" }), |about: &str| json!({ "type": "string", "description": about }));
    let (texts, object) =
        (json!({ "type": "array", "items": text }), |fields| json!({ "type": "object", "properties": fields }));
    let tool = |name: &str, about: &'static str, mut fields: Value, required: &[&str]| {
        fields["roster"] = json!({ "type": "string", "description": "A registered roster's name" });
        let schema = [("type", json!("object")), ("properties", fields), ("required", json!(required))];
        Tool::new(
            format!("{PREFIX}{name}"),
            about,
            JsonObject::from_iter(schema.map(|(key, value)| (key.into(), value))),
        )
    };
    let task = json!({
        "prompt": about("The task, a follow-up, or the answer to a pending question"),
        "project": about("NAME or NAME@NODE, for a new session"),
        "sessionId": about("To steer a session"),
        "title": text,
        "messageId": about("Starts with msg; makes a retry safe"),
        "answers": { "type": "array", "items": texts, "description": "For each part of a question, what is chosen" },
        "action": { "type": "string", "enum": ["allow", "reject", "abort"], "description": "Instead of a prompt. Allow a permission only if your user would" },
        "requestId": about("The pending request that is meant"),
    });
    let actions = RegistryAction::value_variants();
    let project = object(json!({ "name": text, "path": text, "description": text }));
    let managed = object(json!({ "command": texts, "cwd": text, "port": { "type": "integer" } }));
    let registry = json!({
        "action": { "type": "string", "enum": actions },
        "name": about("The roster to create, register, unregister or make the default"),
        "path": about("The absolute path of its spacebus.json"),
        "server": object(json!({ "baseUrl": text, "managed": managed })),
        "project": project,
        "projectName": about("The project to remove or update"),
        "patch": project,
    });
    let wait = json!({ "sessionIds": texts, "timeoutMs": { "type": "number", "description": "Default 60000, at most 300000" } });
    vec![
        tool("roster", "List the projects that tasks can be delegated to, with their live sessions", json!({}), &[]),
        tool("task", "Give a task to an agent in another project, or steer its session. Returns at once", task, &[]),
        tool(
            "status",
            "Show a task's state, todos, changed files and any pending question or permission",
            json!({ "sessionId": text }),
            &["sessionId"],
        ),
        tool("result", "Show a finished task's last message and diff", json!({ "sessionId": text }), &["sessionId"]),
        tool(
            "wait",
            "Wait until any of these tasks is complete, blocked, failed or not found. A timeout is no error",
            wait,
            &["sessionIds"],
        ),
        tool("registry", "Manage the named rosters and their projects", registry, &["action"]),
    ]
}

/// OpenCode puts the server's name before each tool's, so there the prefix is left off, and `status` and `wait`
/// each do two jobs, as the commands do.
pub fn merge_for_opencode(tools: &mut Vec<Tool>) {
    for mut tool in list() {
        tool.name = tool.name[PREFIX.len()..].to_owned().into();
        let Some(twin) = tools.iter_mut().find(|twin| twin.name == tool.name) else {
            tools.push(tool);
            continue;
        };
        let fields = [&*twin, &tool]
            .into_iter()
            .flat_map(|tool| tool.input_schema["properties"].as_object().cloned().unwrap_or_default());
        let schema = JsonObject::from_iter([
            ("type".into(), "object".into()),
            ("properties".into(), JsonObject::from_iter(fields).into()),
        ]);
        let [without, with] = [&twin.description, &tool.description].map(|about| about.clone().unwrap_or_default());
        *twin = Tool::new(tool.name, format!("{with}. With no session: {without}"), schema);
    }
}

fn read<T: DeserializeOwned>(tool: &str, arguments: JsonObject) -> Result<T> {
    let wrong = |cause: serde_json::Error| {
        Error::new(
            ErrorKind::Usage,
            crate::text::shorten(&cause.to_string(), 300),
            format!("see the schema of `{PREFIX}{tool}`"),
        )
    };
    serde_json::from_value(arguments.into()).map_err(wrong)
}

/// None if it is not one of the six.
pub fn call(tool: &str, arguments: &JsonObject) -> Option<Result<Call>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase", deny_unknown_fields)]
    struct One {
        session_id: String,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase", deny_unknown_fields)]
    struct Several {
        session_ids: Vec<String>,
        timeout_ms: Option<f64>,
    }
    // Models fill in what they do not mean to give.
    let is_given = |(_, value): &(&String, &Value)| ![Value::Null, json!(""), json!([])].contains(value);
    let mut given: JsonObject =
        arguments.iter().filter(is_given).map(|(name, value)| (name.clone(), value.clone())).collect();
    let is_about_task = tool.starts_with(PREFIX) || given.contains_key("sessionId") || given.contains_key("sessionIds");
    let (tool, roster) = (tool.strip_prefix(PREFIX).unwrap_or(tool), given.remove("roster"));
    let roster = roster.map(|name| name.as_str().map_or_else(|| name.to_string(), Into::into));
    let errand = match tool {
        "registry" => {
            return Some(read(tool, given).map(|request: RegistryRequest| {
                Call::Registry(RegistryRequest { name: request.name.or(roster), ..request })
            }));
        }
        "roster" => Ok(Errand::Projects),
        "task" => read(tool, given).map(Errand::Send),
        "result" => read(tool, given).map(|One { session_id }| Errand::Result(session_id)),
        "status" if is_about_task => read(tool, given).map(|One { session_id }| Errand::Status(session_id)),
        "wait" if is_about_task => read(tool, given).map(|Several { session_ids, timeout_ms }| {
            let timeout = Duration::from_millis(timeout_ms.unwrap_or(DEFAULT_WAIT).min(LONGEST_WAIT) as u64);
            Errand::Wait { sessions: session_ids, timeout }
        }),
        _ => return None,
    };
    Some(errand.map(|errand| Call::Errand(errand, roster)))
}
