//! The operations that are served over HTTP, and their JSON Schema.

use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::Error;
use crate::api::*;

macro_rules! offer {
    ($($name:literal $operation:ident)*) => {
        /// Those that admit nodes, run code or stand in for a hook are left to a terminal.
        pub const OFFERED: &[&str] = &[$($name),*];

        fn operations(requests: &mut schemars::SchemaGenerator, results: &mut schemars::SchemaGenerator) -> Map<String, Value> {
            Map::from_iter([$((
                $name.into(),
                record(json!({
                    "request": requests.subschema_for::<$operation>(),
                    "result": results.subschema_for::<<$operation as Operation>::Output>(),
                })),
            )),*])
        }
    };
}

offer! {
    "get_status" GetStatus "list_peers" ListPeers "get_network" GetNetwork "sync" Sync "mark_read" MarkRead
    "claim" Claim "unclaim" Unclaim "list_claims" ListClaims "lock" Lock "unlock" Unlock "list_locks" ListLocks
    "say" Say "reply" Reply "finish_thread" FinishThread "get_thread" GetThread "list_threads" ListThreads "get_chat" GetChat
    "get_board" GetBoard "add_to_board" AddToBoard "reset_board" ResetBoard "get_log" GetLog "get_events" GetEvents "search" Search
    "get_handoff" GetHandoff "reject" Reject "takeover" Takeover "list_shared" ListShared
}

fn record(fields: Value) -> Value {
    let names: Vec<&String> = fields.as_object().into_iter().flat_map(Map::keys).collect();
    json!({ "type": "object", "required": names, "properties": fields, "additionalProperties": false })
}

pub fn schema() -> Value {
    // A field that may be left out of a request is always there in a result, so the two have their own definitions.
    let mut requests =
        SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true).into_generator();
    let mut results = SchemaSettings::draft2020_12().for_serialize().into_generator();
    let stream = json!({ "status": results.subschema_for::<Status>(), "events": results.subschema_for::<Events>(), "problem": results.subschema_for::<Error>() });
    let failure = record(json!({ "error": results.subschema_for::<Error>() }));
    let operations = operations(&mut requests, &mut results).into();
    let mut schema = record(json!({ "operations": record(operations), "stream": record(stream), "failure": failure }));
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema".into();
    schema["title"] = "Bus".into();
    schema["description"] = "POST /api/NAME takes an operation's request, and answers with its result or a failure. GET /api/stream sends the events of `stream`.".into();
    schema["$defs"] = results.take_definitions(true).into();
    schema
}
