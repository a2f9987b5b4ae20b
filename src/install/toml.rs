//! Puts our entries into a TOML settings file, or takes them out, and leaves the rest of its text as it is.

use toml_edit::{Array, ArrayOfTables, DocumentMut, Item, Table, value};

use super::{SERVER, is_our_hook, is_our_server};

fn parse(text: &str) -> Result<DocumentMut, String> {
    text.parse().map_err(|cause: toml_edit::TomlError| {
        let line = cause.span().map_or(1, |span| text[..span.start].matches('\n').count() + 1);
        format!("it is not valid TOML: {} on line {line}", cause.message())
    })
}

/// The comments above a table belong to it in the document, but were there before it.
fn comments_above(table: &Table) -> String {
    table
        .decor()
        .prefix()
        .and_then(|prefix| prefix.as_str())
        .filter(|prefix| prefix.contains('#'))
        .unwrap_or_default()
        .into()
}

fn with_comments(mut document: DocumentMut, comments: &str) -> String {
    document.set_trailing(format!("{comments}{}", document.trailing().as_str().unwrap_or_default()));
    document.to_string()
}

/// Afterwards the only `[[hooks]]` of ours run `command` on `events`.
pub fn set_hooks(text: &str, events: &[&str], command: &str, timeout: i64) -> Result<String, String> {
    let mut document = parse(text)?;
    let listed = document.remove("hooks").filter(|hooks| hooks.as_array().is_none_or(|list| !list.is_empty()));
    let listed = listed.map(Item::into_array_of_tables).transpose().map_err(|_| "`hooks` is not a list of tables")?;
    let field = |hook: &Table, name: &str| hook.get(name).and_then(Item::as_str).unwrap_or_default().to_owned();
    let (ours, mut hooks): (Vec<Table>, Vec<Table>) =
        listed.unwrap_or_default().into_iter().partition(|hook| is_our_hook(&field(hook, "command")));
    let present = ours.iter().map(|hook| (field(hook, "event"), field(hook, "command")));
    if present.eq(events.iter().map(|event| (event.to_string(), command.to_owned()))) {
        return Ok(text.into());
    }
    let hook = |event: &&str| {
        Table::from_iter([("event", value(*event)), ("command", value(command)), ("timeout", value(timeout))])
    };
    hooks.extend(events.iter().map(hook));
    if !hooks.is_empty() {
        document.insert("hooks", ArrayOfTables::from_iter(hooks).into());
    }
    Ok(with_comments(document, &ours.iter().map(comments_above).collect::<String>()))
}

/// Registers our MCP server as `program`, or with none removes it. Settings that the user added to it stay.
pub fn set_server(text: &str, program: Option<&str>) -> Result<String, String> {
    let mut document = parse(text)?;
    let mut implicit = Table::new();
    implicit.set_implicit(true);
    let servers = document.entry("mcp_servers").or_insert(implicit.into());
    let servers = servers.as_table_like_mut().ok_or("`mcp_servers` is not a table")?;
    let present =
        servers.get(SERVER).map(|server| server.get("command").and_then(Item::as_str).unwrap_or_default().to_owned());
    let mut comments = String::new();
    match (program, present) {
        (Some(program), None) => {
            let server = Table::from_iter([("command", value(program)), ("args", value(Array::from_iter(["mcp"])))]);
            servers.insert(SERVER, server.into());
        }
        (Some(_), Some(present)) if !is_our_server(&present) => {
            return Err(format!("it has another MCP server named `{SERVER}`"));
        }
        (Some(program), Some(present)) if present != program => {
            servers.get_mut(SERVER).into_iter().for_each(|server| server["command"] = value(program));
        }
        (None, Some(present)) if is_our_server(&present) => {
            comments.extend(servers.remove(SERVER).as_ref().and_then(Item::as_table).map(comments_above));
        }
        _ => return Ok(text.into()),
    }
    Ok(with_comments(document, &comments))
}
