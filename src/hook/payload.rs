//! Reads what an agent CLI sends its hook. Unknown fields are passed over, and large ones are not decoded.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

/// A JSON object whose values are decoded when they are asked for.
#[derive(Default)]
pub struct Fields<'a> {
    values: BTreeMap<Cow<'a, str>, &'a RawValue>,
    /// `tool_input`, if it is an object. It may hold a whole file, so it is taken apart in the same pass.
    input: Option<Box<Self>>,
}

impl<'a> Visitor<'a> for Fields<'a> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some(name) = map.next_key::<Cow<str>>()? {
            if name == "tool_input" {
                self.input = Some(Box::new(Self::of(map.next_value()?)));
            } else {
                self.values.insert(name, map.next_value()?);
            }
        }
        Ok(self)
    }
}

impl<'a> Fields<'a> {
    fn of(values: BTreeMap<Cow<'a, str>, &'a RawValue>) -> Self {
        Self { values, input: None }
    }

    pub fn parse(json: &'a str) -> serde_json::Result<Self> {
        let mut reader = serde_json::Deserializer::from_str(json);
        let with_input = reader.deserialize_map(Self::default()).and_then(|fields| reader.end().map(|()| fields));
        with_input.or_else(|_| {
            let plain = Self::of(serde_json::from_str(json)?);
            Ok(Self { input: plain.get(&["tool_input"]).map(|input| Self::of(input).into()), ..plain })
        })
    }

    /// The first of `names` that has a value of this type.
    pub fn get<T: Deserialize<'a>>(&self, names: &[&str]) -> Option<T> {
        names.iter().find_map(|name| serde_json::from_str(self.values.get(*name)?.get()).ok())
    }

    pub fn text(&self, names: &[&str]) -> Option<String> {
        self.get(names).filter(|text: &String| !text.is_empty())
    }

    pub fn objects(&self, name: &str) -> Option<Vec<Self>> {
        self.get::<Vec<_>>(&[name]).map(|objects| objects.into_iter().map(Self::of).collect())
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
    pub fn read(mut fields: Fields<'a>) -> Option<Self> {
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
            input: fields.input.take().map_or(fields, |input| *input),
        })
    }

    /// Whether the tool is one of `bus mcp`'s, by the names that the CLIs give those.
    pub fn calls_bus(&self) -> bool {
        ["mcp__bus__", "mcp_bus_", "bus_"].iter().any(|prefix| self.tool.starts_with(prefix))
    }
}
