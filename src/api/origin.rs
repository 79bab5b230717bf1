//! Keeps web pages from using a visitor's browser to reach a listener.

use std::net::IpAddr;

use http::{HeaderMap, Method, StatusCode, uri::Authority};

use super::reply::{Reply, problem};

/// Stops DNS rebinding: a page that points its own host name at loopback would count as the same origin.
pub fn refuse_other_host(headers: &HeaderMap) -> Option<Reply> {
    (!names_loopback(text(headers, "host").unwrap_or_default()))
        .then(|| problem(StatusCode::FORBIDDEN, "`Host` must be localhost or a loopback address"))
}

pub fn refuse_other_origin(method: &Method, headers: &HeaderMap) -> Option<Reply> {
    let host = text(headers, "host").unwrap_or_default();
    let is_other_origin = text(headers, "origin")
        .is_some_and(|origin| origin.split_once("://").is_none_or(|(_, at)| at != host));
    let is_other_site = text(headers, "sec-fetch-site")
        .is_some_and(|site| !["same-origin", "none"].contains(&site));
    (is_other_origin || (is_other_site && method != Method::GET))
        .then(|| problem(StatusCode::FORBIDDEN, "requests from other origins are refused"))
}

/// Refuses other sites' pages on a POST-only route. `Host` is checked only if there is an `Origin`, which a
/// browser always sends with a POST: other callers may reach loopback under any name, as through a sidecar.
pub fn refuse_page(headers: &HeaderMap, on_loopback: bool) -> Option<Reply> {
    refuse_other_origin(&Method::POST, headers).or_else(|| {
        (on_loopback && headers.contains_key("origin")).then(|| refuse_other_host(headers))?
    })
}

fn text<'h>(headers: &'h HeaderMap, name: &str) -> Option<&'h str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("?"))
}

fn names_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}
