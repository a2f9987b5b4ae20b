//! Reads what an agent CLI sends its hook. Unknown fields are passed over, and large ones are not decoded.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::value::RawValue;

/// A JSON object whose values are decoded when they are asked for.
#[derive(Default)]
pub struct Fields<'a>(BTreeMap<Cow<'a, str>, &'a RawValue>);

impl<'a> Fields<'a> {
    pub fn parse(json: &'a str) -> serde_json::Result<Self> {
        serde_json::from_str(json).map(Self)
    }

    /// The first of `names` that has a value of this type.
    pub fn get<T: Deserialize<'a>>(&self, names: &[&str]) -> Option<T> {
        names.iter().find_map(|name| serde_json::from_str(self.0.get(*name)?.get()).ok())
    }

    pub fn text(&self, names: &[&str]) -> Option<String> {
        self.get(names).filter(|text: &String| !text.is_empty())
    }

    pub fn object(&self, name: &str) -> Option<Self> {
        self.get(&[name]).map(Self)
    }

    pub fn objects(&self, name: &str) -> Option<Vec<Self>> {
        self.get::<Vec<_>>(&[name]).map(|objects| objects.into_iter().map(Self).collect())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    /// `cleared` means that it takes the place of another session, `forgot` that its context was cut.
    Start {
        cleared: bool,
        forgot: bool,
    },
    Prompt,
    BeforeTool,
    AfterTool,
    Stop {
        was_held: bool,
    },
    End {
        cleared: bool,
    },
}

pub struct Payload<'a> {
    pub moment: Moment,
    /// The CLI's own name for the moment, which a reply repeats.
    pub event: String,
    pub session: Option<String>,
    pub is_subagent: bool,
    pub cwd: PathBuf,
    pub tool: String,
    pub call: Option<String>,
    pub input: Fields<'a>,
    /// The CLI's process, when the hook is not its child.
    pub process: Option<u32>,
}

impl<'a> Payload<'a> {
    /// None for an event that is of no concern.
    pub fn read(fields: Fields<'a>) -> Option<Self> {
        let event = fields.text(&["hook_event_name", "event"]).unwrap_or_default();
        let tool = fields.text(&["tool_name", "tool"]).unwrap_or_default();
        let cause = || fields.text(&["source", "reason"]).unwrap_or_default();
        let moment = match event.to_ascii_lowercase().replace(['_', '.', '-', ' '], "").as_str() {
            "sessionstart" => {
                let cause = cause();
                Moment::Start { cleared: cause == "clear", forgot: cause == "clear" || cause == "compact" }
            }
            "userpromptsubmit" | "beforeagent" => Moment::Prompt,
            "pretooluse" | "beforetool" | "toolexecutebefore" | "toolcall" | "" if !tool.is_empty() => {
                Moment::BeforeTool
            }
            "posttooluse" | "posttoolusefailure" | "aftertool" => Moment::AfterTool,
            "stop" | "afteragent" => Moment::Stop { was_held: fields.get(&["stop_hook_active"]).unwrap_or(false) },
            "sessionend" => Moment::End { cleared: cause() == "clear" },
            _ => return None,
        };
        Some(Self {
            moment,
            event,
            session: fields.text(&["session_id"]),
            is_subagent: fields.text(&["agent_id"]).is_some_and(|id| id != "main"),
            cwd: fields.text(&["cwd"]).unwrap_or_else(|| ".".into()).into(),
            tool,
            call: fields.text(&["tool_use_id", "tool_call_id"]),
            process: fields.get(&["bus_process"]),
            // The plugins of agent-bus put the tool's arguments beside the event.
            input: fields.object("tool_input").unwrap_or(fields),
        })
    }

    /// Whether the tool is one of `bus mcp`'s, by the names that the CLIs give those.
    pub fn calls_bus(&self) -> bool {
        ["mcp__bus__", "mcp_bus_", "bus_"].iter().any(|prefix| self.tool.starts_with(prefix))
    }
}
