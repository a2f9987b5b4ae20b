//! A stand-in for `opencode serve`, whose sessions do only what a test makes them do.

use std::io::Write;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};
use tiny_http::{Request, Response, Server};

use crate::support::{Site, merge};

#[derive(Default)]
pub struct State {
    pub sessions: Vec<Value>,
    pub messages: Vec<Value>,
    pub busy: Vec<String>,
    pub questions: Vec<Value>,
    pub permissions: Vec<Value>,
    /// Each POST's route and body.
    pub posted: Vec<(String, Value)>,
    pub authorizations: Vec<String>,
    pub streams: Vec<Box<dyn Write + Send>>,
    pub has_no_stream: bool,
    /// The answer to everything, as it goes on the wire. An empty one hangs.
    pub only_answer: Option<String>,
    /// While this is some, prompts are accepted and put here, and not stored.
    pub unstored: Option<Vec<Value>>,
    /// How many times a session's messages were read.
    pub looks: usize,
}

pub struct OpenCode {
    pub url: String,
    state: Arc<Mutex<State>>,
}

fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64
}

impl OpenCode {
    pub fn start() -> Self {
        let (server, state) = (Server::http("127.0.0.1:0").unwrap(), Arc::<Mutex<State>>::default());
        let mock = Self { url: format!("http://{}", server.server_addr()), state: state.clone() };
        std::thread::spawn(move || server.incoming_requests().for_each(|request| state.lock().serve(request)));
        mock
    }

    /// Gives `site` a roster of this server, with a directory for each project.
    pub fn serving(site: &Site, projects: &[&str]) -> Self {
        let mock = Self::start();
        write_roster(site, json!({ "baseUrl": mock.url }), projects);
        mock
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Ends a session's turn with a reply whose `info` has `changes`.
    pub fn reply(&self, session: &str, text: &str, changes: Value) {
        let mut state = self.state();
        let prompt =
            state.messages.iter().rfind(|message| message["info"]["sessionID"] == session).unwrap()["info"]["id"]
                .clone();
        let mut info = json!({ "id": "msg_reply", "sessionID": session, "role": "assistant", "parentID": prompt, "finish": "stop", "time": { "completed": 1 } });
        merge(&mut info, changes);
        state.messages.push(json!({ "info": info, "parts": [{ "type": "text", "text": text }] }));
        state.emit("message.updated", json!({ "info": info }));
    }

    pub fn ask_permission(&self, session: &str, command: &str) {
        let (mut state, request) =
            (self.state(), json!({ "id": "per_1", "sessionID": session, "permission": "bash", "patterns": [command] }));
        state.permissions.push(request.clone());
        state.emit("permission.asked", request);
    }

    pub fn ask(&self, session: &str, questions: Value) {
        let (mut state, request) =
            (self.state(), json!({ "id": "que_1", "sessionID": session, "questions": questions }));
        state.questions.push(request.clone());
        state.emit("question.asked", request);
    }

    pub fn posts_to(&self, ending: &str) -> Vec<Value> {
        self.state().posted.iter().filter(|(route, _)| route.ends_with(ending)).map(|(_, body)| body.clone()).collect()
    }
}

pub fn write_roster(site: &Site, server: Value, projects: &[&str]) {
    projects.iter().for_each(|name| std::fs::create_dir_all(site.dir.join(format!("../项目 {name}"))).unwrap());
    let projects: Vec<Value> = projects
        .iter()
        .map(|name| json!({ "name": name, "path": format!("../项目 {name}"), "description": "a project" }))
        .collect();
    site.write("spacebus.json", format!("{:#}", json!({ "server": server, "projects": projects })));
}

/// Starts a task, and returns its session.
#[track_caller]
pub fn task(site: &Site, project: &str) -> String {
    site.json(&["task", project, "do", "it"])["sessionId"].as_str().unwrap().into()
}

impl State {
    pub fn emit(&mut self, kind: &str, properties: Value) {
        let event = format!("data: {}\n\n", json!({ "type": kind, "properties": properties }));
        let chunk = format!("{:x}\r\n{event}\r\n", event.len());
        self.streams.retain_mut(|stream| stream.write_all(chunk.as_bytes()).and_then(|()| stream.flush()).is_ok());
    }

    pub fn break_streams(&mut self) {
        self.streams
            .drain(..)
            .for_each(|mut stream| drop(stream.write_all(b"not a chunk\r\n").and_then(|()| stream.flush())));
    }

    fn serve(&mut self, mut request: Request) {
        let header = |name: &'static str| {
            request.headers().iter().find(|header| header.field.equiv(name)).map(|header| header.value.to_string())
        };
        let directory = percent_encoding::percent_decode_str(&header("x-opencode-directory").unwrap_or_default())
            .decode_utf8()
            .unwrap()
            .into_owned();
        self.authorizations.extend(header("authorization"));
        let stream = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";
        if let Some(raw) =
            self.only_answer.as_deref().or((request.url() == "/event" && !self.has_no_stream).then_some(stream))
        {
            let mut writer = request.into_writer();
            writer.write_all(raw.as_bytes()).and_then(|()| writer.flush()).ok();
            self.streams.push(writer);
            if self.only_answer.is_none() {
                self.emit("server.connected", json!({}));
            }
            return;
        }
        let (url, body) = (request.url().to_owned(), serde_json::from_reader::<_, Value>(request.as_reader()).ok());
        self.posted.extend(body.clone().map(|body| (url.clone(), body)));
        let answer = self.answer(&url, &directory, body);
        let status = if answer.is_some() { 200 } else { 404 };
        request.respond(Response::from_string(answer.unwrap_or_default().to_string()).with_status_code(status)).ok();
    }

    fn answer(&mut self, url: &str, directory: &str, body: Option<Value>) -> Option<Value> {
        let (route, query) = url.split_once('?').unwrap_or((url, ""));
        let session = |id: &str| self.sessions.iter().find(|session| session["id"] == id).cloned();
        let messages = |id: &str| {
            self.messages.iter().filter(|message| message["info"]["sessionID"] == id).cloned().collect::<Vec<_>>()
        };
        Some(match (&route.split('/').skip(1).collect::<Vec<_>>()[..], body) {
            (["session"], None) => json!(self.sessions),
            (["session"], Some(mut new)) => {
                merge(
                    &mut new,
                    json!({ "id": format!("ses_{}", self.sessions.len() + 1), "directory": directory, "time": { "updated": now() } }),
                );
                self.sessions.push(new.clone());
                new
            }
            (["session", "status"], _) => {
                let here = self.busy.iter().filter(|id| session(id).unwrap()["directory"] == directory);
                Value::Object(here.map(|id| (id.clone(), json!({ "type": "busy" }))).collect())
            }
            (["session", id], _) => session(id)?,
            (["session", id, "message"], _) => {
                let (all, limit) = (messages(id), query.strip_prefix("limit=")?.parse().ok()?);
                self.looks += 1;
                json!(all[all.len().saturating_sub(limit)..])
            }
            (["session", id, "message", message], _) => {
                messages(id).into_iter().find(|found| found["info"]["id"] == *message)?
            }
            (["session", id, "prompt_async"], Some(prompt)) => {
                let message = prompt["messageID"].as_str().map_or(format!("msg_{}", self.posted.len()), Into::into);
                let info = json!({ "id": message, "sessionID": id, "role": "user", "time": { "created": now() } });
                self.unstored
                    .as_mut()
                    .unwrap_or(&mut self.messages)
                    .push(json!({ "info": info, "parts": prompt["parts"] }));
                Value::Null
            }
            (["session", _, "todo"], _) => json!([{ "content": "write it", "status": "pending", "priority": "high" }]),
            (["session", _, "abort"], _) => json!(true),
            (["question"], _) => json!(self.questions),
            (["permission"], _) => json!(self.permissions),
            (["question" | "permission", id, _], _) => {
                [&mut self.questions, &mut self.permissions]
                    .into_iter()
                    .for_each(|list| list.retain(|request| request["id"] != *id));
                json!(true)
            }
            (["vcs", _], _) => json!([{ "file": "dirty", "additions": 1, "deletions": 0, "status": "added" }]),
            _ => return None,
        })
    }
}
