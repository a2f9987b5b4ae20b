//! A model API on loopback, in which the test itself plays the model, one step at a time.

use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use serde_json::{Value, json};
use tiny_http::{Header, Request, Response, Server};

pub struct Model {
    pub url: String,
    steps: Receiver<Step>,
}

/// A request that waits for the model's next move.
pub struct Step {
    request: Request,
    body: Value,
    number: usize,
}

/// A tool's name and its arguments.
pub type Call = (String, Value);

impl Model {
    pub fn start() -> Self {
        let (server, (sender, steps)) = (Server::http("127.0.0.1:0").unwrap(), channel());
        let url = format!("http://{}", server.server_addr());
        std::thread::spawn(move || {
            for (number, mut request) in server.incoming_requests().enumerate() {
                let body = serde_json::from_reader(request.as_reader()).unwrap_or_default();
                let step = Step { request, body, number };
                if step.is_part_of_a_turn() { drop(sender.send(step)) } else { step.finish() }
            }
        });
        Self { url, steps }
    }

    pub fn step(&self) -> Option<Step> {
        self.steps.recv_timeout(Duration::from_secs(90)).ok()
    }
}

impl Step {
    fn messages(&self) -> &[Value] {
        ["messages", "input", "contents"].iter().find_map(|key| self.body[key].as_array()).map_or(&[], Vec::as_slice)
    }

    /// Not a request for a title or a count of tokens.
    fn is_part_of_a_turn(&self) -> bool {
        let has_tools = self.body["tools"].as_array().is_some_and(|tools| !tools.is_empty())
            || self.messages().iter().any(|message| message["type"] == "additional_tools");
        let is_for_a_title =
            self.messages().last().is_some_and(|last| last.to_string().contains("Do not answer the request"));
        has_tools && !is_for_a_title && !self.request.url().to_lowercase().contains("count")
    }

    pub fn everything(&self) -> String {
        self.body.to_string()
    }

    /// What the model has been sent since its last move.
    pub fn news(&self) -> String {
        let is_models = |message: &&Value| {
            ["assistant", "model"].iter().any(|role| message["role"] == *role)
                || ["function_call", "custom_tool_call"].iter().any(|kind| message["type"] == *kind)
        };
        self.messages().iter().rev().take_while(|message| !is_models(message)).map(Value::to_string).collect()
    }

    #[track_caller]
    pub fn has_heard(self, words: &str) -> Self {
        assert!(self.news().contains(words), "the model should have been sent {words:?}: {:.3000}", self.news());
        self
    }

    pub fn finish(self) {
        self.answer(None);
    }

    pub fn fail(self, message: &str) {
        let error = json!({ "error": { "type": "invalid_request_error", "message": message } });
        self.request.respond(Response::from_string(error.to_string()).with_status_code(400)).ok();
    }

    pub fn call(self, call: Call) {
        self.answer(Some(call));
    }

    fn answer(self, call: Option<Call>) {
        let (id, route) = (format!("call_{}", self.number), self.request.url().split('?').next().unwrap().to_owned());
        let events = match route.rsplit(['/', ':']).next().unwrap() {
            "messages" => anthropic(&id, call),
            "responses" => responses(&id, call),
            "completions" => chat(&id, call),
            "streamGenerateContent" => vec![gemini(call)],
            "generateContent" => return drop(self.request.respond(Response::from_string(gemini(call).to_string()))),
            _ => return drop(self.request.respond(Response::from_string("{}").with_status_code(404))),
        };
        let frame = |event: &Value| match (event.as_str(), event["type"].as_str()) {
            (Some(word), _) => format!("data: {word}\n\n"),
            (_, Some(kind)) => format!("event: {kind}\ndata: {event}\n\n"),
            _ => format!("data: {event}\n\n"),
        };
        let kind: Header = "Content-Type: text/event-stream".parse().unwrap();
        self.request
            .respond(Response::from_string(events.iter().map(frame).collect::<String>()).with_header(kind))
            .ok();
    }
}

fn anthropic(id: &str, call: Option<Call>) -> Vec<Value> {
    let usage = json!({ "input_tokens": 1, "output_tokens": 1 });
    let (block, delta, reason) = match call {
        Some((name, input)) => (
            json!({ "type": "tool_use", "id": id, "name": name, "input": {} }),
            json!({ "type": "input_json_delta", "partial_json": input.to_string() }),
            "tool_use",
        ),
        None => {
            (json!({ "type": "text", "text": "" }), json!({ "type": "text_delta", "text": "Finished." }), "end_turn")
        }
    };
    let message = json!({ "id": format!("msg_{id}"), "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage });
    vec![
        json!({ "type": "message_start", "message": message }),
        json!({ "type": "content_block_start", "index": 0, "content_block": block }),
        json!({ "type": "content_block_delta", "index": 0, "delta": delta }),
        json!({ "type": "content_block_stop", "index": 0 }),
        json!({ "type": "message_delta", "delta": { "stop_reason": reason }, "usage": usage }),
        json!({ "type": "message_stop" }),
    ]
}

/// A tool whose input is one string is a custom tool, and `a/b` is `b` in the namespace `a`.
fn responses(id: &str, call: Option<Call>) -> Vec<Value> {
    let mut item = match call {
        Some((name, Value::String(input))) => {
            json!({ "type": "custom_tool_call", "call_id": id, "name": name, "input": input })
        }
        Some((name, input)) => {
            let (namespace, name) =
                name.split_once('/').map_or((None, name.as_str()), |(space, name)| (Some(space), name));
            json!({ "type": "function_call", "call_id": id, "namespace": namespace, "name": name, "arguments": input.to_string() })
        }
        None => {
            json!({ "type": "message", "role": "assistant", "content": [{ "type": "output_text", "text": "Finished." }] })
        }
    };
    item["id"] = format!("item_{id}").into();
    let response = json!({ "id": id, "usage": { "input_tokens": 1, "output_tokens": 1, "total_tokens": 2 } });
    vec![
        json!({ "type": "response.created", "response": response }),
        json!({ "type": "response.output_item.done", "output_index": 0, "item": item }),
        json!({ "type": "response.completed", "response": response }),
    ]
}

fn chat(id: &str, call: Option<Call>) -> Vec<Value> {
    let (delta, reason) = match call {
        Some((name, input)) => {
            let function = json!({ "name": name, "arguments": input.to_string() });
            (
                json!({ "role": "assistant", "tool_calls": [{ "index": 0, "id": id, "type": "function", "function": function }] }),
                "tool_calls",
            )
        }
        None => (json!({ "role": "assistant", "content": "Finished." }), "stop"),
    };
    let usage = json!({ "prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2 });
    let chunk = |choice| json!({ "id": id, "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice], "usage": usage });
    vec![
        chunk(json!({ "index": 0, "delta": delta })),
        chunk(json!({ "index": 0, "delta": {}, "finish_reason": reason })),
        "[DONE]".into(),
    ]
}

fn gemini(call: Option<Call>) -> Value {
    let part = call.map_or(
        json!({ "text": "Finished." }),
        |(name, args)| json!({ "functionCall": { "name": name, "args": args } }),
    );
    json!({ "candidates": [{ "content": { "role": "model", "parts": [part] }, "finishReason": "STOP" }] })
}
