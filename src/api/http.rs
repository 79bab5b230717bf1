//! The HTTP routes for callers, probes and scrapers.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    sync::Arc,
};

use axum::{
    Extension, Router,
    extract::{Request, State},
    routing::{MethodRouter, get, post},
};
use http::{Method, StatusCode};
use hyper::body::Incoming;
use tonic::{Code, Status};

use super::{
    Readiness, direct,
    envoy::EnvoyService,
    gate, listing, origin,
    permission::Permission,
    reply::{self, Reply, read, reply},
    request::CallContext,
    router::{Head, dispatch},
};
use crate::{limiter::Shared, proto::rls::rate_limit_response};

/// Writes the metrics page.
pub type Scrape = Arc<dyn Fn(&mut dyn Write) -> io::Result<()> + Send + Sync>;

/// Writes a read-only page, which may include the metrics page.
pub type Page = Arc<dyn Fn(&mut dyn Write, &Shared, &Scrape) -> io::Result<()> + Send + Sync>;

/// Read-only pages by URL path.
pub type Pages = Arc<BTreeMap<String, Page>>;

/// The only routes that take no right.
const OPEN_TO_ALL: [&str; 3] = ["/metrics", "/healthcheck", "/readyz"];
const METRICS_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub struct HttpApi {
    services: Arc<Services>,
    all_routes: Router,
    probe_routes: Router,
}

/// What the handlers work with.
struct Services {
    envoy: EnvoyService,
    readiness: Readiness,
    scrape: Scrape,
}

/// Whether the listener that took a request is on loopback.
#[derive(Clone, Copy)]
struct OnLoopback(bool);

impl HttpApi {
    pub fn new(envoy: EnvoyService, readiness: Readiness, scrape: Scrape) -> Self {
        let services = Arc::new(Services { envoy, readiness, scrape });
        let probe_routes = Router::new()
            .route("/metrics", get(metrics))
            .route("/healthcheck", get(healthcheck))
            .route("/readyz", get(readyz))
            .fallback(async || reply::no_such_route());
        let all_routes = probe_routes
            .clone()
            .route("/json", post_to_limiter(should_rate_limit))
            .route("/v1/check", post_to_limiter(check))
            .route("/v1/settle", post_to_limiter(settle))
            .route("/v1/renew", post_to_limiter(renew));
        Self {
            all_routes: all_routes.with_state(services.clone()),
            probe_routes: probe_routes.with_state(services.clone()),
            services,
        }
    }

    pub async fn call(&self, mut request: http::Request<Incoming>, on_loopback: bool) -> Reply {
        let limiter = &self.services.envoy.limiter;
        if !OPEN_TO_ALL.contains(&request.uri().path())
            && let Err(status) = Permission::check_any(&limiter.shared, request.extensions())
        {
            return reply::refusal(&status);
        }
        // The gate is answered ahead of the router, which would add 15 allocations to a request that
        // takes about 5 µs of CPU in all.
        if request.uri().path().starts_with(gate::PREFIX) {
            return gate::answer(limiter, request.into_parts().0).await;
        }
        request.extensions_mut().insert(OnLoopback(on_loopback));
        dispatch(&self.all_routes, Head::Served, request).await
    }

    /// Serves only the routes that charge no budget.
    pub async fn serve_probe_or_metrics(&self, request: http::Request<Incoming>) -> Reply {
        dispatch(&self.probe_routes, Head::Served, request).await
    }

    /// A page's path may be any text from the environment, so it is not given to a router, which
    /// would read it as a pattern and panic at an invalid one.
    pub async fn serve_page(&self, pages: &Pages, request: http::Request<Incoming>) -> Reply {
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            return reply::wrong_method("GET, HEAD");
        }
        match pages.get(request.uri().path()) {
            Some(page) => stream(&self.services, page.clone()).await,
            None => reply::no_such_route(),
        }
    }
}

/// Makes a POST route that refuses requests from other sites' pages, and counts invalid calls.
fn post_to_limiter<F>(handler: fn(Arc<Services>, Request) -> F) -> MethodRouter<Arc<Services>>
where
    F: Future<Output = Result<Reply, Status>> + Send + 'static,
{
    post(move |services: State<Arc<Services>>, Extension(listener), request: Request| async move {
        let OnLoopback(on_loopback) = listener;
        let invalid_calls = &services.envoy.limiter.shared.metrics.invalid_calls;
        if let Some(refusal) = origin::refuse_page(request.headers(), on_loopback) {
            invalid_calls.increment(1);
            return refusal;
        }
        handler(services.0.clone(), request).await.unwrap_or_else(|status| {
            if !matches!(status.code(), Code::Unavailable | Code::PermissionDenied) {
                invalid_calls.increment(1);
            }
            reply::refusal(&status)
        })
    })
}

async fn should_rate_limit(services: Arc<Services>, mut request: Request) -> Result<Reply, Status> {
    let limiter = &services.envoy.limiter;
    let context = CallContext::of_http(limiter, &mut request);
    let answer = services.envoy.answer(read(request, limiter).await?, context).await?;
    let headers = answer.response_headers_to_add.iter().map(|header| (&header.key, &header.value));
    reply::verdict(&answer, answer.overall_code() == rate_limit_response::Code::Ok, headers)
}

async fn check(services: Arc<Services>, mut request: Request) -> Result<Reply, Status> {
    let limiter = &services.envoy.limiter;
    let context = CallContext::of_http(limiter, &mut request);
    let given = request.headers().clone();
    let mut message = read(request, limiter).await?;
    direct::add_idempotency_key(&mut message, &given)?;
    let mut headers = Vec::new();
    let answer = direct::check(limiter, message, context, Some(&mut headers)).await?;
    reply::verdict(&answer, answer.allowed, headers)
}

async fn settle(services: Arc<Services>, mut request: Request) -> Result<Reply, Status> {
    let limiter = &services.envoy.limiter;
    let context = CallContext::of_http(limiter, &mut request);
    let message = read(request, limiter).await?;
    let answer = direct::settle(limiter, &context.permission, message).await;
    reply::message(&context.end(answer)?)
}

async fn renew(services: Arc<Services>, mut request: Request) -> Result<Reply, Status> {
    let limiter = &services.envoy.limiter;
    let context = CallContext::of_http(limiter, &mut request);
    let message = read(request, limiter).await?;
    let answer = direct::renew(limiter, &context.permission, message).await;
    reply::message(&context.end(answer)?)
}

async fn metrics(State(services): State<Arc<Services>>) -> Reply {
    stream(&services, Arc::new(|page, _, scrape| scrape(page))).await
}

async fn healthcheck(State(services): State<Arc<Services>>) -> Reply {
    let tells_readiness = services.readiness.rules.extra_service_name.is_some();
    probe_reply(!tells_readiness || services.readiness.is_ready())
}

async fn readyz(State(services): State<Arc<Services>>) -> Reply {
    probe_reply(services.readiness.is_ready())
}

fn probe_reply(passes: bool) -> Reply {
    match passes {
        true => reply(StatusCode::OK, "text/plain", "OK"),
        false => reply(StatusCode::SERVICE_UNAVAILABLE, "text/plain", "not ready"),
    }
}

async fn stream(services: &Services, page: Page) -> Reply {
    let scrape = services.scrape.clone();
    let write = move |out: &mut dyn Write, shared: &Shared| page(out, shared, &scrape);
    let shared = &services.envoy.limiter.shared;
    let reply = listing::write(shared, &listing::SCRAPES, METRICS_TYPE, write).await;
    reply.unwrap_or_else(|status| reply::refusal(&status))
}
