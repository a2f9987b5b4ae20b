//! The MCP tools are the commands: their schemas come from the command line's definition, and a call is parsed by it.

use std::any::TypeId;
use std::sync::LazyLock;

use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Subcommand};
use parking_lot::Mutex;
use rmcp::model::{JsonObject, Tool};
use serde_json::{Value, json};

use crate::cli::args::{Cli, Command};
use crate::{Error, ErrorKind, Result};

/// Each command with the arguments that are offered. Who may join the bus, and this machine's files and settings, are
/// left to people at a terminal.
const OFFERED: [(&str, &str); 32] = [
    ("sync", "peek skip"),
    ("wait", "timeout"),
    ("status", ""),
    ("peers", ""),
    ("join", "name"),
    ("leave", ""),
    ("claim", "name note scope status waiting_on"),
    ("claims", "all"),
    ("unclaim", "name abandoned"),
    ("lock", "paths region shared note ttl claim wait timeout"),
    ("unlock", "paths region all force"),
    ("locks", "paths"),
    ("say", "to words blocking rounds deadline topic"),
    ("reply", "thread words"),
    ("resolve", "thread words"),
    ("decide", "thread words"),
    ("thread", "id"),
    ("chat", "n"),
    ("board", ""),
    ("board add", "section words"),
    ("board reset", ""),
    ("handoff", "to claim next goal state blockers patch"),
    ("capsule", "id apply"),
    ("accept", "id apply"),
    ("reject", "id words"),
    ("takeover", "claim reason"),
    ("done", "summary files commit detail"),
    ("log", "id n"),
    ("events", "n prefix"),
    ("search", "words n"),
    ("peers rm", "name"),
    ("guide", "lang"),
];
/// A command line gives these as many words, and a tool as one text.
const PROSE: [&str; 2] = ["words", "summary"];
/// Some clients give up on a call after a minute.
const PATIENCE: &str = "50s";

struct Offer {
    path: &'static str,
    name: String,
    about: String,
    arguments: Vec<Arg>,
}

/// The same for every call, and slower to build than most calls are to answer.
static PARSER: LazyLock<Mutex<clap::Command>> = LazyLock::new(|| Mutex::new(Cli::command()));
static OFFERS: LazyLock<Vec<Offer>> = LazyLock::new(|| {
    let root = Command::augment_subcommands(clap::Command::new("bus"));
    OFFERED.into_iter().map(|offered| offer(&root, offered)).collect()
});

fn offer(root: &clap::Command, (path, offered): (&'static str, &str)) -> Offer {
    let descend = |command: Option<clap::Command>, name| {
        let parent = command.as_ref().unwrap_or(root);
        let mut command = parent.find_subcommand(name).expect("an offered command exists").clone();
        command.build();
        Some(command)
    };
    let command = path.split(' ').fold(None, descend).expect("a path has a word");
    let arguments =
        command.get_arguments().filter(|arg| offered.split(' ').any(|id| arg.get_id() == id)).cloned().collect();
    let about = command.get_about().map(ToString::to_string).unwrap_or_default();
    Offer { path, name: path.replace(' ', "_"), about, arguments }
}

fn key(arg: &Arg) -> &str {
    match arg.get_id().as_str() {
        "words" => "text",
        "prefix" => "type",
        id => id,
    }
}

fn is_list(arg: &Arg) -> bool {
    matches!(arg.get_action(), ArgAction::Append) && !PROSE.contains(&arg.get_id().as_str())
}

/// Its help, without what only holds for a shell.
fn purpose(arg: &Arg) -> Option<String> {
    let help = arg
        .get_help()?
        .to_string()
        .replace(", with commas between", if is_list(arg) { "" } else { ", comma-separated" });
    let help = help.split("; `-`").next()?.split(" [default").next()?.replace("a bare number is", "in");
    let form = if arg.get_id() == "region" { ", as FIRST:LAST" } else { "" };
    (key(arg) != "text").then(|| help + form)
}

fn schema(arg: &Arg) -> Value {
    let is_count =
        [TypeId::of::<u32>(), TypeId::of::<usize>()].into_iter().any(|count| arg.get_value_parser().type_id() == count);
    let mut schema = match arg.get_action() {
        ArgAction::SetTrue => json!({ "type": "boolean" }),
        _ if is_list(arg) => json!({ "type": "array", "items": { "type": "string" } }),
        _ => json!({ "type": if is_count { "integer" } else { "string" } }),
    };
    purpose(arg).into_iter().for_each(|purpose| schema["description"] = purpose.into());
    schema
}

pub fn list() -> Vec<Tool> {
    let tool = |Offer { name, about, arguments, .. }: &Offer| {
        let properties: JsonObject = arguments.iter().map(|arg| (key(arg).into(), schema(arg))).collect();
        let required: Vec<&str> = arguments.iter().filter(|arg| arg.is_required_set()).map(key).collect();
        let mut schema =
            JsonObject::from_iter([("type".into(), "object".into()), ("properties".into(), properties.into())]);
        schema.extend((!required.is_empty()).then(|| ("required".into(), required.into())));
        // The tool only names the agent, and takes no ticket.
        let about = if name == "join" { "Take a name of your choice, or resume one" } else { about };
        Tool::new(name.clone(), about.to_owned(), schema)
    };
    OFFERS.iter().map(tool).collect()
}

/// None if there is no such tool.
pub fn command(tool: &str, given: JsonObject) -> Option<Result<Command>> {
    OFFERS.iter().find(|offer| offer.name == tool).map(|offer| parse(offer, given))
}

fn parse(&Offer { path, ref name, ref arguments, .. }: &Offer, mut given: JsonObject) -> Result<Command> {
    let keys = arguments.iter().map(key).collect::<Vec<_>>().join(", ");
    let wrong = |cause: String| {
        Error::new(
            ErrorKind::Usage,
            cause,
            format!("`{name}` takes: {}", if keys.is_empty() { "nothing" } else { &keys }),
        )
    };
    // Models fill in what they do not mean to give.
    given.retain(|_, value| !value.is_null() && *value != json!([]));
    if path == "wait" || given.get("wait") == Some(&true.into()) {
        given.entry("timeout").or_insert(PATIENCE.into());
    } else if path == "lock" {
        given.remove("timeout");
    }
    let (mut options, mut operands) = (Vec::new(), Vec::new());
    for arg in arguments {
        let text = |value: Value| match value {
            Value::String(text) => Ok(text),
            Value::Number(number) => Ok(number.to_string()),
            _ => Err(wrong(format!("`{}` must be of type {}", key(arg), schema(arg)["type"]))),
        };
        let flag = arg.get_long().map(|long| format!("--{long}")).or(arg.get_short().map(|short| format!("-{short}")));
        let is_switch = matches!(arg.get_action(), ArgAction::SetTrue);
        let values = match given.remove(key(arg)) {
            None if arg.is_required_set() => return Err(wrong(format!("`{}` is missing", key(arg)))),
            None => continue,
            Some(Value::Bool(on)) if is_switch => {
                options.extend(flag.filter(|_| on));
                continue;
            }
            Some(_) if is_switch => return Err(wrong(format!("`{}` must be true or false", key(arg)))),
            Some(Value::Array(items)) if is_list(arg) => items.into_iter().map(text).collect::<Result<_>>()?,
            Some(value) => vec![text(value)?],
        };
        match flag {
            Some(flag) => options.extend(values.iter().map(|value| format!("{flag}={value}"))),
            None => operands.extend(values),
        }
    }
    if let Some(unknown) = given.keys().next() {
        return Err(wrong(format!("there is no argument {:?}", crate::text::shorten(unknown, 64))));
    }
    let line = ["bus"]
        .into_iter()
        .chain(path.split(' '))
        .map(String::from)
        .chain(options)
        .chain(["--".into()])
        .chain(operands);
    let parsed = PARSER.lock().try_get_matches_from_mut(line).and_then(|matches| Cli::from_arg_matches(&matches));
    parsed.map(|cli| cli.command).map_err(|usage| wrong(crate::cli::usage_message(&usage)))
}
