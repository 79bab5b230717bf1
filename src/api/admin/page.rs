//! The status page's files.

use http::{HeaderValue, StatusCode, header};

use crate::api::reply::{Reply, reply};

/// Forbids resources from other origins, inline scripts and styles, and framing.
const CONTENT_POLICY: &str =
    "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! scripts {
    ($($name:literal),*) => { &[$((concat!("/", $name, ".js"), include_str!(concat!("page/", $name, ".js")))),*] };
}

const SCRIPTS: &[(&str, &str)] = scripts![
    "allowances",
    "api",
    "budget",
    "callers",
    "card",
    "customer",
    "denial",
    "descriptors",
    "dom",
    "explain",
    "form",
    "format",
    "freshness",
    "health",
    "plot",
    "replicas",
    "rules",
    "status",
    "usage"
];

pub fn asset(path: &str) -> Option<Reply> {
    let (content_type, text) = match path {
        "/" => ("text/html; charset=utf-8", include_str!("page/status.html")),
        "/status.css" => ("text/css; charset=utf-8", include_str!("page/status.css")),
        _ => {
            ("text/javascript; charset=utf-8", SCRIPTS.iter().find(|(route, _)| *route == path)?.1)
        }
    };
    let mut reply = reply(StatusCode::OK, content_type, text);
    let headers = reply.headers_mut();
    headers.insert(header::CONTENT_SECURITY_POLICY, HeaderValue::from_static(CONTENT_POLICY));
    // After an upgrade, a browser must not mix cached scripts with new ones.
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    Some(reply)
}
