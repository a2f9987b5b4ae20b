//! HTTP to an OpenCode server on this machine. It uses no proxy and follows no redirect, so credentials stay here.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::time::Duration;

use data_encoding::BASE64;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;
use ureq::http::{Request, Response};
use ureq::{Agent, Body};
use url::{Host, Url};

use super::{Credentials, wire};
use crate::text::{shorten, trim};
use crate::{Error, ErrorKind, Result};

/// The first request about a project makes the server load it.
const PATIENCE: Duration = Duration::from_secs(12);
const ANSWER_BYTES: u64 = 128 << 20;

#[derive(Clone)]
pub struct Endpoint {
    /// With no slash at the end.
    pub url: String,
    pub authorization: Option<String>,
    agent: Agent,
}

pub fn escape(bytes: &[u8]) -> String {
    percent_encode(bytes, NON_ALPHANUMERIC).to_string()
}

/// Refuses an address that is not this machine's.
pub fn loopback(address: &str) -> Result<Url> {
    let refuse = |why: &str| {
        Error::invalid(
            format!("the server's address is refused: {why}"),
            "use http://127.0.0.1:PORT; to reach another machine, share its project over the bus",
        )
    };
    let url = Url::parse(trim(address)).map_err(|cause| refuse(&format!("it is not a URL ({cause})")))?;
    let is_loopback = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        Some(Host::Domain("localhost")) => {
            url.socket_addrs(|| None).is_ok_and(|all| all.iter().all(|one| one.ip().is_loopback()))
        }
        _ => false,
    };
    match url.host_str() {
        Some(host) if !is_loopback => Err(refuse(&format!("{host} is not loopback"))),
        _ if url.scheme() != "http" => Err(refuse("it does not start with http://")),
        _ if url.password().is_some() || !url.username().is_empty() => {
            Err(refuse("a password belongs in OPENCODE_SERVER_PASSWORD"))
        }
        _ => Ok(url),
    }
}

impl Endpoint {
    pub fn new(address: &str, credentials: Option<&Credentials>) -> Result<Self> {
        let url = loopback(address)?;
        let basic = |Credentials { username, password }: &Credentials| {
            format!("Basic {}", BASE64.encode(format!("{username}:{password}").as_bytes()))
        };
        let agent =
            Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false).build().new_agent();
        Ok(Self {
            url: url[..url::Position::AfterPath].trim_end_matches('/').into(),
            authorization: credentials.map(basic),
            agent,
        })
    }

    fn problem(&self, kind: ErrorKind, what: &str, hint: &str) -> Error {
        Error::new(kind, format!("the OpenCode server at {} {what}", self.url), hint)
    }

    fn unreachable(&self, cause: ureq::Error) -> Error {
        let hint =
            "start or restart it: `opencode serve`, or for a managed one `bus server stop`, then `bus server start`";
        let what = match cause {
            ureq::Error::Timeout(_) => "hangs: it gave no answer in time".into(),
            ureq::Error::Io(cause) if cause.kind() == std::io::ErrorKind::ConnectionRefused => {
                "is not running: the connection was refused".into()
            }
            cause => format!("cannot be reached: {cause}"),
        };
        self.problem(ErrorKind::Unreachable, &what, hint)
    }

    /// A POST if there is a body.
    fn send(
        &self,
        directory: Option<&Path>,
        route: &str,
        body: Option<&Value>,
        patience: Duration,
    ) -> Result<Response<Body>> {
        let request =
            Request::builder().method(if body.is_some() { "POST" } else { "GET" }).uri(format!("{}{route}", self.url));
        let headers = [
            ("x-opencode-directory", directory.map(|dir| escape(dir.as_os_str().as_encoded_bytes()))),
            ("authorization", self.authorization.clone()),
            ("content-type", body.map(|_| "application/json".into())),
        ];
        let request = headers.into_iter().fold(request, |request, (name, value)| {
            value.into_iter().fold(request, |request, value| request.header(name, value))
        });
        let sent = match body {
            Some(body) => request.body(body.to_string()).map(|request| self.run(request, patience)),
            None => request.body(()).map(|request| self.run(request, patience)),
        };
        sent.unwrap_or_else(|cause| Err(cause.into())).map_err(|cause| self.unreachable(cause))
    }

    fn run(&self, request: Request<impl ureq::AsSendBody>, patience: Duration) -> Result<Response<Body>, ureq::Error> {
        self.agent.run(self.agent.configure_request(request).timeout_global(Some(patience)).build())
    }

    /// None for 404. With the cursor of the page before, if there is one.
    fn exchange<T: DeserializeOwned>(
        &self,
        directory: Option<&Path>,
        route: &str,
        body: Option<&Value>,
    ) -> Result<Option<(T, Option<String>)>> {
        let (head, mut body) = self.send(directory, route, body, PATIENCE)?.into_parts();
        let bytes = body.with_config().limit(ANSWER_BYTES).read_to_vec().map_err(|cause| self.unreachable(cause))?;
        let (text, status) = (String::from_utf8_lossy(&bytes), head.status.as_u16());
        let wrong = |what: String| {
            self.problem(ErrorKind::Failed, &what, "check that the roster's server.baseUrl is that of `opencode serve`")
        };
        match status {
            401 | 403 => {
                let what = if self.authorization.is_some() { "refused the password" } else { "wants a password" };
                Err(self.problem(
                    ErrorKind::Denied,
                    what,
                    "set OPENCODE_SERVER_PASSWORD, and OPENCODE_SERVER_USERNAME if it is not `opencode`",
                ))
            }
            300..=399 => Err(wrong("answered with a redirect, which is not followed".into())),
            _ if trim(&text).starts_with('<') => {
                Err(wrong(format!("answered {route} with HTML (status {status}), and not JSON")))
            }
            404 => Ok(None),
            200..300 => {
                let cursor =
                    head.headers.get("x-next-cursor").and_then(|cursor| cursor.to_str().ok()).map(String::from);
                let parsed = serde_json::from_str(if text.is_empty() { "null" } else { &text });
                parsed
                    .map(|value| Some((value, cursor)))
                    .map_err(|cause| wrong(format!("answered {route} with what cannot be read: {cause}")))
            }
            _ => {
                let cause = text
                    .parse()
                    .ok()
                    .and_then(|error| wire::cause(&error))
                    .unwrap_or_else(|| shorten(trim(&text), 200));
                Err(self.problem(
                    ErrorKind::Failed,
                    &format!("refused {route} with status {status}: {cause}"),
                    "see that server's log",
                ))
            }
        }
    }

    fn missing(&self, route: &str) -> Error {
        self.problem(
            ErrorKind::NotFound,
            &format!("has no {route}"),
            "it may be gone; `bus status SESSION` shows how things stand",
        )
    }

    pub fn find<T: DeserializeOwned>(&self, directory: Option<&Path>, route: &str) -> Result<Option<T>> {
        Ok(self.exchange(directory, route, None)?.map(|(value, _)| value))
    }

    pub fn page<T: DeserializeOwned>(&self, directory: &Path, route: &str) -> Result<(T, Option<String>)> {
        self.exchange(Some(directory), route, None)?.ok_or_else(|| self.missing(route))
    }

    pub fn get<T: DeserializeOwned>(&self, directory: &Path, route: &str) -> Result<T> {
        Ok(self.page(directory, route)?.0)
    }

    pub fn post(&self, directory: &Path, route: &str, body: Value) -> Result<Value> {
        Ok(self.exchange(Some(directory), route, Some(&body))?.ok_or_else(|| self.missing(route))?.0)
    }

    /// A project's events, until the stream breaks or `patience` is over.
    pub fn events(&self, directory: &Path, patience: Duration) -> impl Iterator<Item = Value> + use<> {
        let stream = self.send(Some(directory), "/event", None, patience).ok().filter(|answer| answer.status() == 200);
        let lines = stream
            .into_iter()
            .flat_map(|answer| BufReader::new(answer.into_body().into_reader()).lines().map_while(Result::ok));
        lines.filter_map(|line| line.strip_prefix("data:")?.parse().ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_machine_is_reached() {
        for address in ["http://127.0.0.1:4096", " HTTP://LocalHost:1/ ", "http://[::1]:4096/base"] {
            assert!(loopback(address).is_ok(), "{address}");
        }
        let elsewhere = "http://10.0.0.1 http://0.0.0.0:1 http://127.0.0.1.example.org http://localhost.example.org http://127.0.0.1@example.org \
            http://example.org#@127.0.0.1 http://[::ffff:10.0.0.1] https://127.0.0.1 http://a:secret@127.0.0.1 127.0.0.1:4096 localhost:4096 file:///x";
        for address in elsewhere.split(' ') {
            assert!(!loopback(address).unwrap_err().message.contains("secret"), "{address}");
        }
    }
}
