//! The admin API, which operators use to inspect and change a running server.

mod adjustments;
mod audit;
mod auth;
mod bounds;
mod charges;
mod credits;
mod customer;
mod explain;
mod grants;
mod handlers;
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

use axum::{
    Router,
    routing::{get, post},
};
use http::{Method, Request};
use hyper::body::Incoming;
use tonic::{Code, Status};

pub use self::{
    auth::AdminAuth,
    charges::Charge,
    credits::Credit,
    explain::explain,
    override_list::sort_overrides,
    report::{LARGEST_PAGE, ReportPage, shown_time},
    usage::{Usage, UsageOfValue},
};
use self::{handlers::Context, users::Role};
use super::{
    reply::Reply,
    router::{Head, dispatch},
};
use crate::{fleet::Fleet, limiter::Limiter};

const JSON_TYPE: &str = "application/json";
/// These routes change nothing. They take POST because a descriptor may hold a secret, which a URL must not.
const READING_POSTS: [&str; 2] = ["/v1/customer", "/v1/explain"];

pub struct AdminApi {
    limiter: Arc<Limiter>,
    fleet: Arc<Fleet>,
    routes: Router,
}

impl AdminApi {
    pub fn new(limiter: Arc<Limiter>, fleet: Arc<Fleet>) -> Self {
        let overrides = get(handlers::list_overrides)
            .post(handlers::set_override)
            .delete(handlers::remove_override);
        let routes = Router::new()
            .route("/v1/adjustments", post(handlers::adjust))
            .route("/v1/charges", get(handlers::charges))
            .route("/v1/credits", get(handlers::credits))
            .route("/v1/customer", post(handlers::customer))
            .route("/v1/explain", post(handlers::explain))
            .route("/v1/fleet", get(handlers::fleet))
            .route("/v1/grants", post(handlers::give_grant).delete(handlers::take_back_grant))
            .route("/v1/overrides", overrides)
            .route("/v1/overrides/import", post(handlers::import_overrides))
            .route("/v1/reset", post(handlers::reset))
            .route("/v1/rules", get(handlers::rules))
            .route("/v1/status", get(handlers::status))
            .route("/v1/top", get(handlers::top))
            .route("/v1/usage", get(handlers::usage))
            .fallback(handlers::page_asset);
        Self { limiter, fleet, routes }
    }

    /// Checks the token before routing, so a caller without one cannot find out which paths exist.
    pub async fn call(&self, auth: &AdminAuth, mut request: Request<Incoming>) -> Reply {
        let only_reads =
            request.method() == Method::GET || READING_POSTS.contains(&request.uri().path());
        let needs = if only_reads { Role::Read } else { Role::Write };
        let (actor, domains) = match auth.admit(request.method(), request.headers(), needs) {
            Ok(user) => user,
            Err(refusal) => return *refusal,
        };
        let (limiter, fleet) = (self.limiter.clone(), self.fleet.clone());
        request.extensions_mut().insert(Context { limiter, fleet, actor: actor.clone(), domains });
        if only_reads {
            return dispatch(&self.routes, Head::Refused, request).await;
        }
        // The change runs on if its caller hangs up. Otherwise it could be made but never logged.
        self.limiter.background.uncancellable(change(self.routes.clone(), actor, request)).await
    }
}

/// Runs a request that changes something, and logs it if it fails because a store is unavailable.
async fn change(routes: Router, actor: String, request: Request<Incoming>) -> Reply {
    let route = format!("{} {}", request.method(), request.uri().path());
    let reply = dispatch(&routes, Head::Refused, request).await;
    if let Some(status) = reply.extensions().get::<Status>()
        && status.code() == Code::Unavailable
    {
        audit::log_failure(&actor, &route, status.message());
    }
    reply
}
