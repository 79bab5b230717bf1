//! Who may use the admin listener: not a web page, and off loopback only the token's holder.

use std::{net::IpAddr, path::PathBuf};

use anyhow::{Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderValue, Method, StatusCode, header, uri::Authority};

use crate::{
    api::reply::{Reply, problem},
    tls::read_secret,
};

#[derive(Clone)]
pub struct AdminAuth {
    /// Read for each request, so that it rotates without a restart.
    token_file: Option<PathBuf>,
    on_loopback: bool,
}

impl AdminAuth {
    pub fn new(token_file: Option<PathBuf>, on_loopback: bool) -> Result<Self> {
        match &token_file {
            Some(file) => {
                ensure!(!read_secret(file)?.trim().is_empty(), "--admin-token-file is empty")
            }
            None => ensure!(
                on_loopback,
                "--admin-addr is not on loopback, so it needs --admin-token-file"
            ),
        }
        Ok(Self { token_file, on_loopback })
    }

    /// None if the request may go on.
    pub(super) fn refusal(&self, method: &Method, headers: &HeaderMap) -> Option<Reply> {
        let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or("?"));
        let host = text("host").unwrap_or_default();
        // A page can point its own name at loopback, and would then count as the same origin.
        if self.on_loopback && !names_loopback(host) {
            return Some(problem(
                StatusCode::FORBIDDEN,
                "`Host` must be localhost or a loopback address",
            ));
        }
        let foreign_origin = text("origin")
            .is_some_and(|origin| origin.split_once("://").is_none_or(|(_, at)| at != host));
        let foreign_site =
            text("sec-fetch-site").is_some_and(|site| !["same-origin", "none"].contains(&site));
        if foreign_origin || (foreign_site && method != Method::GET) {
            return Some(problem(StatusCode::FORBIDDEN, "requests from other origins are refused"));
        }
        let token =
            read_secret(self.token_file.as_ref()?).ok().filter(|token| !token.trim().is_empty());
        let given = text("authorization").and_then(presented_token);
        // Hashes compare in constant time, whatever the tokens' lengths.
        let digest = |token: String| blake3::hash(token.trim().as_bytes());
        if token.map(digest).is_some_and(|token| given.map(digest) == Some(token)) {
            return None;
        }
        let mut reply = problem(StatusCode::UNAUTHORIZED, "send `Authorization: Bearer TOKEN`");
        reply
            .headers_mut()
            .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"penstock\""));
        Some(reply)
    }
}

fn names_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost")
            || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    })
}

/// A bearer token, or the password of a basic login, which is how a browser sends it.
fn presented_token(authorization: &str) -> Option<String> {
    match authorization.split_once(' ')? {
        (scheme, token) if scheme.eq_ignore_ascii_case("bearer") => Some(token.to_owned()),
        (scheme, login) if scheme.eq_ignore_ascii_case("basic") => {
            let login = String::from_utf8(BASE64_STANDARD.decode(login).ok()?).ok()?;
            Some(login.split_once(':')?.1.to_owned())
        }
        _ => None,
    }
}
