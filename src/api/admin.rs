//! The operators' routes.

mod adjustments;
mod audit;
mod auth;
mod charges;
mod explain;
mod grants;
mod import;
mod override_list;
mod overrides;
mod page;
mod report;
mod reset;
mod rules;
mod status;
mod target;
mod usage;
mod users;

use std::sync::Arc;

use http::{Method, Request};
use hyper::body::Incoming;
use tonic::{Code, Status};

pub use self::{
    auth::AdminAuth,
    charges::Charge,
    explain::explain,
    override_list::sort_overrides,
    report::{LARGEST_PAGE, ReportPage},
    usage::Usage,
};
use self::{grants::Action, users::Role};
use super::{
    listing::{self, STATUS_LISTINGS},
    reply::{self, Reply, read},
};
use crate::{fleet::Fleet, limiter::Limiter, proto::v1};

const JSON_TYPE: &str = "application/json";
const TOP_CALLERS: usize = 50;
const FLEET_ROWS: usize = 256;
const MAX_EXPLAINED_KEY_BYTES: usize = 256;

#[derive(Clone)]
pub struct AdminApi {
    pub limiter: Arc<Limiter>,
    pub fleet: Arc<Fleet>,
}

impl AdminApi {
    pub async fn call(&self, auth: &AdminAuth, request: Request<Incoming>) -> Reply {
        let only_reads = request.method() == Method::GET || request.uri().path() == "/v1/explain";
        let needs = if only_reads { Role::Read } else { Role::Write };
        let answer = match auth.admit(request.method(), request.headers(), needs) {
            Ok(actor) if only_reads => self.route(&actor, request).await,
            // If it ended when its caller hung up, a change could be made and never logged.
            Ok(actor) => {
                self.limiter.background.uncancellable(self.clone().change(actor, request)).await
            }
            Err(refusal) => return *refusal,
        };
        answer.unwrap_or_else(|status| reply::refusal(&status))
    }

    async fn change(self, actor: String, request: Request<Incoming>) -> Result<Reply, Status> {
        let route = format!("{} {}", request.method(), request.uri().path());
        self.route(&actor, request).await.inspect_err(|status| {
            if status.code() == Code::Unavailable {
                audit::log_failure(&actor, &route, status.message());
            }
        })
    }

    async fn route(&self, actor: &str, request: Request<Incoming>) -> Result<Reply, Status> {
        let limiter = &*self.limiter;
        let shared = &self.limiter.shared;
        match (request.uri().path(), request.method().as_str()) {
            ("/v1/reset", "POST") => {
                reset::reset(limiter, actor, read(request, &self.limiter).await?).await
            }
            ("/v1/explain", "POST") => {
                let message = read(request, &self.limiter).await?;
                check_explained_keys(&message)?;
                reply::json(&explain(limiter, message, true).await?)
            }
            ("/v1/overrides/import", "POST") => {
                import::import(limiter, actor, read(request, &self.limiter).await?).await
            }
            ("/v1/reset" | "/v1/explain" | "/v1/overrides/import", _) => {
                Ok(reply::wrong_method("POST"))
            }
            ("/v1/top", "GET") => {
                listing::write(shared, &STATUS_LISTINGS, JSON_TYPE, |out, shared| {
                    serde_json::to_writer(&mut *out, &shared.top.report().truncated(TOP_CALLERS))?;
                    writeln!(out)
                })
                .await
            }
            ("/v1/fleet", "GET") => {
                let mut report = self.fleet.report().await;
                listing::write(shared, &STATUS_LISTINGS, JSON_TYPE, move |out, _| {
                    let summaries = report.summaries.into_iter();
                    report.summaries = summaries.map(|own| own.truncated(FLEET_ROWS)).collect();
                    serde_json::to_writer(&mut *out, &report)?;
                    writeln!(out)
                })
                .await
            }
            ("/v1/rules", "GET") => {
                let most = request
                    .uri()
                    .query()
                    .and_then(|query| query.strip_prefix("most=")?.parse().ok());
                listing::write(shared, &STATUS_LISTINGS, JSON_TYPE, move |out, shared| {
                    rules::write_rules(out, shared, most.unwrap_or(usize::MAX))
                })
                .await
            }
            ("/v1/status", "GET") => {
                status::status(
                    &self.limiter,
                    &self.fleet,
                    request.uri().query().unwrap_or_default(),
                )
                .await
            }
            ("/v1/usage", "GET") => {
                usage::page(limiter, request.uri().query().unwrap_or_default()).await
            }
            ("/v1/top" | "/v1/fleet" | "/v1/rules" | "/v1/status" | "/v1/usage", _) => {
                Ok(reply::wrong_method("GET"))
            }
            ("/v1/charges", "GET") => {
                charges::page(limiter, request.uri().query().unwrap_or_default()).await
            }
            ("/v1/charges", _) => Ok(reply::wrong_method("GET")),
            ("/v1/adjustments", "POST") => {
                adjustments::adjust(limiter, actor, read(request, &self.limiter).await?).await
            }
            ("/v1/adjustments", _) => Ok(reply::wrong_method("POST")),
            ("/v1/grants", method @ ("POST" | "DELETE")) => {
                let action = if method == "POST" { Action::Give } else { Action::TakeBack };
                grants::grant(limiter, actor, action, read(request, &self.limiter).await?).await
            }
            ("/v1/grants", _) => Ok(reply::wrong_method("POST, DELETE")),
            ("/v1/overrides", "GET") => override_list::list(&self.limiter).await,
            ("/v1/overrides", "POST") => {
                overrides::set(limiter, actor, read(request, &self.limiter).await?).await
            }
            ("/v1/overrides", "DELETE") => {
                overrides::remove(limiter, actor, read(request, &self.limiter).await?).await
            }
            ("/v1/overrides", _) => Ok(reply::wrong_method("GET, POST, DELETE")),
            (path, method) => Ok(page::asset(path)
                .filter(|_| method == "GET")
                .unwrap_or_else(reply::no_such_route)),
        }
    }
}

/// An explanation quotes a key that no rule has, and escapes can make it seven times as long.
fn check_explained_keys(message: &v1::ExplainRequest) -> Result<(), Status> {
    let mut entries = message.descriptors.iter().flat_map(|descriptor| &descriptor.entries);
    if entries.any(|entry| entry.key.len() > MAX_EXPLAINED_KEY_BYTES) {
        let cause = format!("a key to be explained has at most {MAX_EXPLAINED_KEY_BYTES} bytes");
        return Err(Status::invalid_argument(cause));
    }
    Ok(())
}
