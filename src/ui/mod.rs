//! `bus ui`: a live page, and the typed API over HTTP, for a person on this machine.

mod access;
mod endpoints;
mod markdown;
mod schema;

use std::net::Ipv4Addr;
use std::sync::Arc;

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::{get, post};
use data_encoding::HEXLOWER;

use crate::api::{GetStatus, Join};
use crate::error::Context;
use crate::{Client, Error, Result, text};
pub use schema::schema;

macro_rules! assets {
    ($($name:literal)*) => { [$((concat!("/", $name), include_str!(concat!("page/", $name)))),*] };
}

const ASSETS: [(&str, &str); 9] =
    assets!("page.css" "main.js" "api.js" "dom.js" "mesh.js" "work.js" "locks.js" "talk.js" "timeline.js");

pub struct Options {
    /// 0 for any.
    pub port: u16,
    pub name: Option<String>,
    /// Origins of other pages that may call the API.
    pub origins: Vec<String>,
}

struct Site {
    /// Acts as the person.
    bus: Client,
    token: String,
    origins: Vec<String>,
}

/// The person of this node, else a new one. An agent's name is never taken, or it would gain a person's powers.
fn become_person(bus: &mut Client, name: Option<String>) -> Result<String> {
    let status = bus.call(GetStatus::default())?;
    let agents = bus.call(crate::api::ListPeers { links: false, all: true })?.agents;
    let holder = |name: &str| agents.iter().find(|agent| text::fold(&agent.name) == text::fold(text::trim(name)));
    let is_own_person = |agent: &&crate::api::AgentView| agent.person && agent.node == status.node.id;
    let user =
        std::env::var("USER").ok().and_then(|user| text::agent_name(&user).ok()).unwrap_or_else(|| "person".into());
    let free = || {
        [user.clone()].into_iter().chain((2..).map(|nth| format!("{user}-{nth}"))).find(|name| holder(name).is_none())
    };
    let name = name
        .or_else(|| agents.iter().find(is_own_person).map(|agent| agent.name.clone()))
        .or_else(free)
        .unwrap_or_default();
    match holder(&name) {
        Some(agent) if !is_own_person(&agent) => Err(Error::conflict(
            format!("{} is an agent, or a person on another node", agent.name),
            "choose another name with --name",
        )),
        Some(agent) => {
            bus.twin().acting_as(&agent.name).call(crate::api::MarkRead::default()).map(|()| agent.name.clone())
        }
        None => Ok(bus
            .twin()
            .in_no_work_tree()
            .call(Join { name: Some(name), cli: Some("page".into()), person: true })?
            .agent
            .name),
    }
}

/// Serves until the process is ended. `ready` gets the link, and the name of the person.
pub fn serve(
    bus: &mut Client,
    Options { port, name, origins }: Options,
    ready: impl FnOnce(String, String),
) -> Result<()> {
    let origins = origins.iter().map(|origin| access::origin(origin)).collect::<Result<_>>()?;
    let (name, token) = (become_person(bus, name)?, HEXLOWER.encode(&meshbus_net::random::<16>()));
    let site = Arc::new(Site { bus: bus.twin().acting_as(&name), token, origins });
    let guarded = Router::new()
        .route("/", get(([(CONTENT_TYPE, "text/html; charset=utf-8")], include_str!("page/index.html"))))
        .route("/api/stream", get(endpoints::stream))
        .route("/api/{operation}", post(endpoints::call))
        .route("/markdown", post(endpoints::markdown))
        .layer(axum::extract::DefaultBodyLimit::max(crate::api::wire::LINE_BYTES as usize))
        .layer(axum::middleware::from_fn_with_state(site.clone(), access::check_token));
    // The scripts and the style sheet are the same for everyone, and a browser asks for them with no token.
    let routes = ASSETS.into_iter().fold(guarded, |routes, (path, contents)| {
        let kind = if path.ends_with(".css") { "text/css; charset=utf-8" } else { "text/javascript; charset=utf-8" };
        routes.route(path, get(([(CONTENT_TYPE, kind)], contents)))
    });
    let routes =
        routes.layer(axum::middleware::from_fn_with_state(site.clone(), access::check_source)).with_state(site.clone());
    crate::node::process::runtime().context("start the page's server")?.block_on(async {
        let taken = |cause| {
            Error::conflict(
                format!("cannot listen on port {port}: {cause}"),
                "choose another with --port, or leave that out",
            )
        };
        let listener = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.map_err(taken)?;
        ready(format!("http://{}/?token={}", listener.local_addr().context("listen")?, site.token), name);
        let listener =
            axum::serve::ListenerExt::tap_io(listener, |stream| stream.set_nodelay(true).unwrap_or_default());
        axum::serve(listener, routes).await.context("serve the page")
    })
}
