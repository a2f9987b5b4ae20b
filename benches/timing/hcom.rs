//! hcom, with three agents, and the payloads that its hook and ours are given.

use std::fs::File;
use std::time::Duration;

use serde_json::{Value, json};

use super::time;
use crate::support::{Site, World};

pub fn event(site: &Site, name: &str, tool: &str, input: Value) -> Value {
    let transcript = site.dir.join("transcript.jsonl");
    json!({ "hook_event_name": name, "session_id": "one", "transcript_path": transcript, "cwd": site.dir, "source": "startup", "tool_name": tool, "tool_input": input })
}

pub fn edit(site: &Site, path: &str) -> Value {
    event(
        site,
        "PreToolUse",
        "Edit",
        json!({ "file_path": site.dir.join(path), "old_string": "one", "new_string": "two" }),
    )
}

pub fn pipe(site: &Site, words: &[&str], payload: &Value, code: i32) -> Duration {
    site.write("../payload.json", payload.to_string());
    time(site.program(words[0]).args(&words[1..]).stdin(File::open(site.dir.join("../payload.json")).unwrap()), code).0
}

/// Runs a hook as carol's session.
pub fn pipe_as_session(site: &Site, hook: &str, payload: &Value) -> Duration {
    pipe(&site.with("HCOM_PROCESS_ID", "p1"), &["hcom", hook], payload, 0)
}

pub fn start(world: &World) -> Site {
    let site = world.clone_repo("hcom");
    let site = site.with("HCOM_DIR", site.dir.join(".hcom").to_str().unwrap());
    // Without this it looks for an update.
    site.write(".hcom/.tmp/flags/update_check", "");
    for (name, site) in [("alice", &site), ("bob", &site), ("carol", &site.with("HCOM_PROCESS_ID", "p1"))] {
        time(site.program("hcom").args(["start", "--as", name]), 0);
    }
    pipe_as_session(&site, "sessionstart", &event(&site, "SessionStart", "", Value::Null));
    pipe_as_session(&site, "pre", &edit(&site, "recorded"));
    let events = time(site.program("hcom").args(["events", "--last", "5"]), 0).1.stdout;
    assert!(String::from_utf8_lossy(&events).contains("recorded"), "hcom's hook does nothing");
    site
}
