//! The operators' routes.

mod auth;
mod overrides;
mod status;

use std::sync::Arc;

use http::Request;
use hyper::body::Incoming;
use tonic::Status;

pub use self::{auth::AdminAuth, overrides::sort_overrides};
use super::{
    direct,
    listing::{self, STATUS_LISTINGS},
    reply::{self, Reply, read},
    request::{self, unavailable},
};
use crate::{
    limiter::Limiter,
    policy::{Entry, PolicySet, Rule},
    proto::v1,
    telemetry::shown_entries,
};

const JSON_TYPE: &str = "application/json";

pub struct AdminApi {
    pub limiter: Arc<Limiter>,
}

impl AdminApi {
    pub async fn call(&self, auth: &AdminAuth, request: Request<Incoming>) -> Reply {
        if let Some(refusal) = auth.refusal(request.method(), request.headers()) {
            return refusal;
        }
        self.route(request).await.unwrap_or_else(|status| reply::refusal(&status))
    }

    async fn route(&self, request: Request<Incoming>) -> Result<Reply, Status> {
        let limiter = &*self.limiter;
        let shared = &self.limiter.shared;
        match (request.uri().path(), request.method().as_str()) {
            ("/v1/reset", "POST") => {
                reply::message(&self.reset(read(request, &self.limiter).await?).await?)
            }
            ("/v1/explain", "POST") => {
                let asked = direct::read_request(read(request, &self.limiter).await?, None);
                request::check(&asked)?;
                reply::json(&limiter.explain(&shared.rules(), &asked, true).await)
            }
            ("/v1/reset" | "/v1/explain", _) => Ok(reply::wrong_method("POST")),
            ("/v1/top", "GET") => {
                listing::write(shared, &STATUS_LISTINGS, JSON_TYPE, |out, shared| {
                    serde_json::to_writer(&mut *out, &shared.top.report())?;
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
                    status::write_rules(out, shared, most.unwrap_or(usize::MAX))
                })
                .await
            }
            ("/v1/top" | "/v1/rules", _) => Ok(reply::wrong_method("GET")),
            ("/v1/overrides", "GET") => overrides::list(&self.limiter).await,
            ("/v1/overrides", "POST") => {
                overrides::set(limiter, read(request, &self.limiter).await?).await
            }
            ("/v1/overrides", "DELETE") => {
                overrides::remove(limiter, read(request, &self.limiter).await?).await
            }
            ("/v1/overrides", _) => Ok(reply::wrong_method("GET, POST, DELETE")),
            (path, method) => Ok(status::asset(path)
                .filter(|_| method == "GET")
                .unwrap_or_else(reply::no_such_route)),
        }
    }

    async fn reset(&self, message: v1::CheckRequest) -> Result<v1::ResetResponse, Status> {
        let request = direct::read_request(message, None);
        let rules = self.limiter.shared.rules();
        request::check(&request)?;
        let request = request.normalized(&rules.policy);
        let find = |entries| rule_for(&rules.policy, &request.domain, entries, "descriptors");
        let matched =
            request.descriptors.iter().map(|asked| Ok((find(&asked.entries)?, &asked.entries)));
        let matched = matched.collect::<Result<Vec<_>, Status>>()?;
        let reset = self.limiter.reset(&rules, &request).await.map_err(unavailable)?;
        for (rule, entries) in matched {
            tracing::info!(
                domain = &*rule.domain,
                descriptor = shown_entries(entries, rule.redact),
                "budgets reset"
            );
        }
        Ok(v1::ResetResponse { reset })
    }
}

/// The rule that limits a descriptor, or an error that names the `field` that holds it.
fn rule_for<'p>(
    policy: &'p PolicySet,
    domain: &[u8],
    entries: &[Entry],
    field: &str,
) -> Result<&'p Rule, Status> {
    let domain = policy.domain(domain);
    let domain = domain.ok_or_else(|| Status::invalid_argument("`domain` is not in the policy"))?;
    let rule = policy.find(domain, entries).filter(|rule| !rule.limits.is_empty());
    rule.ok_or_else(|| Status::invalid_argument(format!("`{field}`: no rule with a limit matches")))
}
