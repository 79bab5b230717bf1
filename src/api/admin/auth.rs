//! Access control for the admin listener. It refuses other sites' pages, and needs a token off loopback.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};

use super::users::{Role, User, digest, read_users};
use crate::{
    access::Domains,
    api::{
        origin,
        reply::{Reply, problem},
    },
    tls::read_secret,
};

#[derive(Clone)]
pub struct AdminAuth {
    // Both are read for each request, so that tokens rotate without a restart.
    token_file: Option<PathBuf>,
    users_file: Option<PathBuf>,
    on_loopback: bool,
}

impl AdminAuth {
    pub fn new(
        token_file: Option<PathBuf>,
        users_file: Option<PathBuf>,
        on_loopback: bool,
    ) -> Result<Self> {
        if let Some(file) = &token_file {
            ensure!(!read_secret(file)?.trim().is_empty(), "--admin-token-file is empty");
        }
        if let Some(file) = &users_file {
            ensure!(!read_users(file)?.is_empty(), "--admin-users-file is empty");
        }
        ensure!(
            on_loopback || token_file.is_some() || users_file.is_some(),
            "--admin-addr is not on loopback, so it needs --admin-token-file or --admin-users-file"
        );
        Ok(Self { token_file, users_file, on_loopback })
    }

    /// Returns the caller's user name and its domains, or the reply that refuses the request.
    pub(super) fn admit(
        &self,
        method: &Method,
        headers: &HeaderMap,
        needs: Role,
    ) -> Result<(String, Domains), Box<Reply>> {
        let other_host = self.on_loopback.then(|| origin::refuse_other_host(headers)).flatten();
        if let Some(refusal) = other_host.or_else(|| origin::refuse_other_origin(method, headers)) {
            return Err(refusal.into());
        }
        if self.token_file.is_none() && self.users_file.is_none() {
            return Ok(("anonymous".to_owned(), Domains::all()));
        }
        let given = headers
            .get(header::AUTHORIZATION)
            .and_then(|value| presented_token(value.to_str().ok()?));
        let given = given.map(|token| digest(&token));
        match self.users().find(|user| Some(user.token) == given) {
            Some(user) if user.role == Role::Write || needs == Role::Read => {
                Ok((user.name, user.domains))
            }
            Some(_) => Err(problem(StatusCode::FORBIDDEN, "this token may only read").into()),
            None => {
                let mut reply =
                    problem(StatusCode::UNAUTHORIZED, "send `Authorization: Bearer TOKEN`");
                // A `Basic` challenge makes a browser hold a script's request until its login prompt is
                // answered. The status page could then not tell a refused token from a server that hangs.
                let challenge =
                    HeaderValue::from_static(match headers.contains_key("x-requested-with") {
                        true => "Bearer realm=\"penstock\"",
                        false => "Basic realm=\"penstock\"",
                    });
                reply.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
                Err(reply.into())
            }
        }
    }

    fn users(&self) -> impl Iterator<Item = User> {
        let token = self.token_file.as_deref().and_then(|file| read_secret(file).ok());
        let admin = token.filter(|token| !token.trim().is_empty()).map(|token| User {
            name: "admin".to_owned(),
            role: Role::Write,
            domains: Domains::all(),
            token: digest(&token),
        });
        let warn = |error: &anyhow::Error| {
            tracing::warn!(error = format!("{error:#}"), "--admin-users-file admits nobody");
        };
        let named =
            self.users_file.as_deref().and_then(|file| read_users(file).inspect_err(warn).ok());
        admin.into_iter().chain(named.unwrap_or_default())
    }
}

/// Returns the bearer token, or the password of a basic login, which is how a browser sends the token.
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
