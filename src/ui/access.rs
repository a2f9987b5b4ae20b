//! Who may use the page: a holder of its token, from this machine, and from no other site.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::*;
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;
use url::Url;

use super::Site;
use super::endpoints::failure;
use crate::{Error, Result};

const HEADERS: [(HeaderName, &str); 4] = [
    (
        CONTENT_SECURITY_POLICY,
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
    (REFERRER_POLICY, "no-referrer"),
    (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (CACHE_CONTROL, "no-store"),
];

/// As a browser writes it.
pub fn origin(typed: &str) -> Result<String> {
    let origin = Url::parse(crate::text::trim(typed)).ok().map(|url| url.origin()).filter(url::Origin::is_tuple);
    origin
        .map(|origin| origin.ascii_serialization())
        .ok_or_else(|| Error::invalid(format!("{typed:?} is not an origin"), "give one such as http://localhost:5173"))
}

fn header(request: &Request, name: HeaderName) -> Option<&str> {
    request.headers().get(name).map(|value| value.to_str().unwrap_or_default())
}

/// A site that has its own name resolved to this machine still sends that name as the host. Any port is taken, for tunnels.
pub async fn check_source(State(site): State<Arc<Site>>, request: Request, next: Next) -> Response {
    let host = header(&request, HOST).unwrap_or_default();
    let name = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(name, _)| name);
    let foreign =
        header(&request, ORIGIN).filter(|origin| origin.strip_prefix("http://") != Some(host)).map(String::from);
    if !["127.0.0.1", "localhost", "[::1]"].iter().any(|own| own.eq_ignore_ascii_case(name)) {
        return failure(&Error::denied(
            "the Host header does not name this machine",
            "open the link that `bus ui` printed",
        ));
    }
    if foreign.as_ref().is_some_and(|origin| !site.origins.contains(origin)) {
        return failure(&Error::denied(
            "a page of another origin may not call this",
            "name it with `bus ui --allow-origin`",
        ));
    }
    let mut response = if request.method() == Method::OPTIONS {
        StatusCode::NO_CONTENT.into_response()
    } else {
        next.run(request).await
    };
    let headers = response.headers_mut();
    headers.extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    if let Some(origin) = foreign.and_then(|origin| origin.parse().ok()) {
        headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(ACCESS_CONTROL_ALLOW_HEADERS, HeaderValue::from_static("authorization, content-type"));
    }
    response
}

/// A cookie would also go to every other server on this machine, so the token comes with each request.
pub async fn check_token(State(site): State<Arc<Site>>, request: Request, next: Next) -> Response {
    let in_link = || request.uri().query()?.split('&').find_map(|pair| pair.strip_prefix("token="));
    let given = header(&request, AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer ")).or_else(in_link);
    if given.unwrap_or_default().as_bytes().ct_eq(site.token.as_bytes()).into() {
        return next.run(request).await;
    }
    let refusal = Error::denied(
        "the token is missing or wrong",
        "open the whole link that `bus ui` printed; each run has a new one",
    );
    (StatusCode::UNAUTHORIZED, failure(&refusal)).into_response()
}
