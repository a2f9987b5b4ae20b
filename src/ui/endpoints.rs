//! The operations as JSON over HTTP, and the stream that pushes what changes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::Site;
use super::schema::OFFERED;
use crate::api::{FollowEvents, GetEvents, GetStatus, wire};
use crate::error::Context;
use crate::{Client, Error, ErrorKind, Interrupter, Result};

/// Links and leases change with no event, so the status is also looked at this often.
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// Under a flood, events go out in batches at least this far apart.
const PACE: Duration = Duration::from_millis(50);
const LOCKS_PUSHED: usize = 1000;

/// Ends the calls of a request that the browser has given up.
struct HangUp(Interrupter);

impl Drop for HangUp {
    fn drop(&mut self) {
        self.0.interrupt();
    }
}

fn answer(status: StatusCode, body: &impl Serialize) -> Response {
    (status, [(CONTENT_TYPE, "application/json")], wire::line(body)).into_response()
}

pub fn failure(error: &Error) -> Response {
    let status = match error.kind {
        ErrorKind::Usage | ErrorKind::Invalid => StatusCode::BAD_REQUEST,
        ErrorKind::Denied | ErrorKind::Identity => StatusCode::FORBIDDEN,
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::Conflict | ErrorKind::Deadlock | ErrorKind::Timeout => StatusCode::CONFLICT,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    answer(status, &json!({ "error": error }))
}

fn unreadable(cause: serde_json::Error) -> Error {
    Error::invalid(
        format!("cannot read the request: {}", crate::text::shorten(&cause.to_string(), 300)),
        "`bus schema` describes each one",
    )
}

fn perform(mut bus: Client, operation: &str, body: &[u8]) -> Result<Value> {
    if !OFFERED.contains(&operation) {
        return Err(Error::not_found(format!("there is no operation {operation:?}"), "`bus schema` lists them"));
    }
    let arguments = if body.is_empty() { json!({}) } else { serde_json::from_slice(body).map_err(unreadable)? };
    let request = serde_json::from_value(json!({ operation: arguments })).map_err(unreadable)?;
    require_node(&bus)?;
    Ok(json!(bus.request(request)?)[operation].take())
}

pub async fn call(State(site): State<Arc<Site>>, Path(operation): Path<String>, body: Bytes) -> Response {
    let hang_up = HangUp(Interrupter::default());
    let bus = site.bus.twin().interrupted_by(hang_up.0.clone());
    match tokio::task::spawn_blocking(move || perform(bus, &operation, &body)).await.context("call the node").flatten()
    {
        Ok(result) => answer(StatusCode::OK, &result),
        Err(error) => failure(&error),
    }
}

pub async fn markdown(body: Bytes) -> Response {
    match serde_json::from_slice::<Vec<String>>(&body) {
        Ok(texts) => {
            answer(StatusCode::OK, &texts.iter().map(|text| super::markdown::to_html(text)).collect::<Vec<_>>())
        }
        Err(cause) => failure(&unreadable(cause)),
    }
}

fn event(name: &str, data: &impl Serialize) -> Event {
    Event::default().event(name).data(json!(data).to_string())
}

/// An open page does not start a node that somebody has stopped.
fn require_node(bus: &Client) -> Result<()> {
    let stopped = || Error::new(ErrorKind::Unreachable, "this clone's node is not running", "`bus serve` starts it");
    bus.is_node_running().then_some(()).ok_or_else(stopped)
}

fn push_events(mut bus: Client, out: &mpsc::Sender<Event>, stirred: &std::sync::mpsc::SyncSender<()>) -> Result<()> {
    let mut page = require_node(&bus).and_then(|()| bus.call(GetEvents { limit: Some(0), ..GetEvents::default() }))?;
    while out.blocking_send(event("events", &page)).is_ok() {
        stirred.try_send(()).ok();
        std::thread::sleep(PACE);
        page =
            require_node(&bus).and_then(|()| bus.call(FollowEvents { prefix: String::new(), cursor: page.cursor }))?;
    }
    Ok(())
}

fn push_status(mut bus: Client, out: &mpsc::Sender<Event>, stirred: &std::sync::mpsc::Receiver<()>) -> Result<()> {
    let mut last = Vec::new();
    loop {
        let status =
            require_node(&bus).and_then(|()| bus.call(GetStatus { links: true, locks: Some(LOCKS_PUSHED) }))?;
        let is_new = std::mem::replace(&mut last, wire::line(&status)) != last;
        let is_gone = is_new && out.blocking_send(event("status", &status)).is_err();
        if is_gone || stirred.recv_timeout(LOOK_EVERY) == Err(std::sync::mpsc::RecvTimeoutError::Disconnected) {
            return Ok(());
        }
    }
}

/// It ends after a `problem`, and the browser then connects again.
pub async fn stream(State(site): State<Arc<Site>>) -> impl IntoResponse {
    let ((out, pushed), (stirred, stirrings)) = (mpsc::channel(4), std::sync::mpsc::sync_channel(1));
    let hang_up = HangUp(Interrupter::default());
    let (follower, watcher, second) = (site.bus.twin().interrupted_by(hang_up.0.clone()), site.bus.twin(), out.clone());
    let tell =
        |out: &mpsc::Sender<Event>, error: Error| out.blocking_send(event("problem", &error).retry(LOOK_EVERY)).is_ok();
    std::thread::spawn(move || push_events(follower, &out, &stirred).map_err(|error| tell(&out, error)));
    let interrupter = hang_up.0.clone();
    std::thread::spawn(move || {
        push_status(watcher, &second, &stirrings).map_err(|error| (tell(&second, error), interrupter.interrupt()))
    });
    Sse::new(futures::stream::unfold((pushed, hang_up), async |(mut pushed, hang_up)| {
        Some((Ok::<_, Infallible>(pushed.recv().await?), (pushed, hang_up)))
    }))
}
