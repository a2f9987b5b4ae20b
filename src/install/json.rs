//! Puts our entries into a JSON settings file, or takes them out, and leaves the rest of its text as it is.

use jsonc_parser::ParseOptions;
use jsonc_parser::cst::{CstArray, CstNode, CstObject, CstRootNode};
use serde_json::Value;

use super::{SERVER, is_our_hook, is_our_server};
use crate::edit::json_input;

/// What the CLI that reads the file accepts.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Strict,
    Comments,
    CommentsAndCommas,
}

/// Runs `change` on the object under `key`. An object that this leaves empty goes, and so does an emptied file.
fn edit(
    text: &str,
    dialect: Dialect,
    key: &str,
    change: impl FnOnce(&CstObject) -> Result<bool, String>,
) -> Result<String, String> {
    let options = ParseOptions {
        allow_comments: dialect != Dialect::Strict,
        allow_trailing_commas: dialect == Dialect::CommentsAndCommas,
        allow_loose_object_property_names: false,
        allow_missing_commas: false,
        allow_single_quoted_strings: false,
        allow_hexadecimal_numbers: false,
        allow_unary_plus_numbers: false,
        allow_bare_decimal_point_numbers: false,
        allow_non_finite_numbers: false,
        allow_extended_string_escapes: false,
    };
    let root = CstRootNode::parse(text, &options).map_err(|cause| format!("it is not valid JSON: {cause}"))?;
    let top = root.object_value_or_create().ok_or("it is not a JSON object")?;
    if top.properties().iter().filter(|property| property.decoded_name().as_deref() == Some(key)).count() > 1 {
        return Err(format!("it has `{key}` twice"));
    }
    let section = top.object_value_or_create(key).ok_or(format!("`{key}` is not an object"))?;
    if !change(&section)? {
        return Ok(text.into());
    }
    let is_bare = |text: String| text.chars().all(|c| c.is_whitespace() || "{}".contains(c));
    top.get(key).filter(|_| is_bare(section.to_string())).into_iter().for_each(|property| property.remove());
    Ok(Some(root.to_string()).filter(|text| !is_bare(text.clone())).unwrap_or_default())
}

fn handlers(group: &CstNode) -> Vec<CstNode> {
    group.as_object().and_then(|group| group.array_value("hooks")).map(|hooks| hooks.elements()).unwrap_or_default()
}

fn is_ours(handler: &CstNode) -> bool {
    handler.to_serde_value().is_some_and(|handler| handler["command"].as_str().is_some_and(is_our_hook))
}

/// Ours keeps its place if it has one, since Codex records trust by position. True if anything changed.
fn set_group(groups: &CstArray, mut wanted: Option<&Value>) -> bool {
    let before = groups.to_string();
    for group in groups.elements() {
        let (ours, foreign): (Vec<_>, Vec<_>) = handlers(&group).into_iter().partition(is_ours);
        if ours.is_empty() || !foreign.is_empty() {
            ours.into_iter().for_each(CstNode::remove);
            continue;
        }
        match wanted.take() {
            Some(wanted) if group.to_serde_value().as_ref() == Some(wanted) => {}
            Some(wanted) => drop(group.as_object().map(|group| group.replace_with(json_input(wanted)))),
            None => group.remove(),
        }
    }
    wanted.into_iter().for_each(|wanted| drop(groups.append(json_input(wanted))));
    groups.to_string() != before
}

/// Afterwards the only hooks of ours are `wanted`: one group for each event.
pub fn set_hooks(text: &str, dialect: Dialect, wanted: &[(&str, Value)]) -> Result<String, String> {
    edit(text, dialect, "hooks", |events| {
        for (event, _) in wanted {
            events.array_value_or_create(event).ok_or(format!("`hooks.{event}` is not a list"))?;
        }
        let mut changed = false;
        for property in events.properties() {
            let group = wanted
                .iter()
                .find(|(event, _)| property.decoded_name().as_deref() == Some(event))
                .map(|(_, group)| group);
            if let Some(groups) = property.array_value().filter(|groups| set_group(groups, group)) {
                changed = true;
                if groups.elements().is_empty() {
                    property.remove();
                }
            }
        }
        Ok(changed)
    })
}

/// Registers our MCP server under `key`, or with none removes it. Settings that the user added to it stay.
pub fn set_server(text: &str, dialect: Dialect, key: &str, wanted: Option<&Value>) -> Result<String, String> {
    edit(text, dialect, key, |servers| {
        let Some(property) = servers.get(SERVER) else {
            return Ok(wanted.map(|wanted| servers.append(SERVER, json_input(wanted))).is_some());
        };
        let present = property.value().and_then(|value| value.to_serde_value()).unwrap_or_default();
        let program = present["command"].as_str().or(present["command"][0].as_str());
        match (wanted, property.object_value().filter(|_| program.is_some_and(is_our_server))) {
            (Some(_), None) => Err(format!("it has another MCP server named `{SERVER}`")),
            (None, ours) => Ok(ours.map(|_| property.remove()).is_some()),
            (Some(wanted), Some(entry)) => {
                let mut command = present["command"].clone();
                *(if command.is_array() { &mut command[0] } else { &mut command }) =
                    wanted["command"].get(0).unwrap_or(&wanted["command"]).clone();
                let outdated = entry.get("command").filter(|_| command != present["command"]);
                Ok(outdated.map(|property| property.set_value(json_input(&command))).is_some())
            }
        }
    })
}
