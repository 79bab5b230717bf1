//! The HTTP routes for callers, probes and scrapers.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    sync::Arc,
};

use http::{Method, Request, StatusCode};
use hyper::body::Incoming;
use tonic::{Code, Status};

use super::{
    Readiness, direct,
    envoy::EnvoyService,
    gate, listing, origin,
    reply::{self, Reply, read, reply},
    request::CallContext,
};
use crate::{limiter::Shared, proto::rls::rate_limit_response};

/// Writes the metrics page.
pub type Scrape = Arc<dyn Fn(&mut dyn Write) -> io::Result<()> + Send + Sync>;

/// Writes a read-only page, which may take in the metrics page.
pub type Page = Arc<dyn Fn(&mut dyn Write, &Shared, &Scrape) -> io::Result<()> + Send + Sync>;

/// By path.
pub type Pages = Arc<BTreeMap<String, Page>>;

const METRICS_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub struct HttpApi {
    pub envoy: EnvoyService,
    pub readiness: Readiness,
    pub scrape: Scrape,
}

impl HttpApi {
    pub async fn call(&self, request: Request<Incoming>, on_loopback: bool) -> Reply {
        if request.uri().path().starts_with(gate::PREFIX) {
            return gate::answer(&self.envoy.limiter, &request.into_parts().0).await;
        }
        if !["/json", "/v1/check", "/v1/settle", "/v1/renew"].contains(&request.uri().path()) {
            return self.serve_probe_or_metrics(request).await;
        }
        if request.method() != Method::POST {
            return reply::wrong_method("POST");
        }
        if let Some(refusal) = origin::refuse_page(request.headers(), on_loopback) {
            self.envoy.limiter.shared.metrics.invalid_calls.increment(1);
            return refusal;
        }
        self.serve_limiter(request).await.unwrap_or_else(|status| {
            if status.code() != Code::Unavailable {
                self.envoy.limiter.shared.metrics.invalid_calls.increment(1);
            }
            reply::refusal(&status)
        })
    }

    async fn serve_limiter(&self, request: Request<Incoming>) -> Result<Reply, Status> {
        let limiter = &self.envoy.limiter;
        let path = request.uri().path().to_owned();
        let context = CallContext::new(limiter, &path, request.headers());
        match &*path {
            "/v1/check" => {
                let given = request.headers().clone();
                let mut message = read(request, limiter).await?;
                direct::add_idempotency_key(&mut message, &given)?;
                let mut headers = Vec::new();
                let answer = direct::check(limiter, message, context, Some(&mut headers)).await?;
                reply::verdict(&answer, answer.allowed, headers)
            }
            "/v1/settle" => reply::message(
                &context.end(direct::settle(limiter, read(request, limiter).await?).await)?,
            ),
            "/v1/renew" => reply::message(
                &context.end(direct::renew(limiter, read(request, limiter).await?).await)?,
            ),
            _ => {
                let answer = self.envoy.answer(read(request, limiter).await?, context).await?;
                let headers = answer
                    .response_headers_to_add
                    .iter()
                    .map(|header| (&header.key, &header.value));
                reply::verdict(
                    &answer,
                    answer.overall_code() == rate_limit_response::Code::Ok,
                    headers,
                )
            }
        }
    }

    pub async fn serve_page(&self, pages: &Pages, request: Request<Incoming>) -> Reply {
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            return reply::wrong_method("GET, HEAD");
        }
        match pages.get(request.uri().path()) {
            Some(page) => self.stream(page.clone()).await,
            None => reply::no_such_route(),
        }
    }

    async fn stream(&self, page: Page) -> Reply {
        let scrape = self.scrape.clone();
        let write = move |out: &mut dyn Write, shared: &Shared| page(out, shared, &scrape);
        let shared = &self.envoy.limiter.shared;
        let reply = listing::write(shared, &listing::SCRAPES, METRICS_TYPE, write).await;
        reply.unwrap_or_else(|status| reply::refusal(&status))
    }

    /// The routes that charge no budget.
    pub async fn serve_probe_or_metrics(&self, request: Request<Incoming>) -> Reply {
        let path = request.uri().path();
        if !["/metrics", "/healthcheck", "/readyz"].contains(&path) {
            return reply::no_such_route();
        }
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            return reply::wrong_method("GET, HEAD");
        }
        let tells_readiness = path == "/readyz"
            || (path == "/healthcheck" && self.readiness.rules.extra_service_name.is_some());
        if tells_readiness && !self.readiness.is_ready() {
            return reply(StatusCode::SERVICE_UNAVAILABLE, "text/plain", "not ready");
        }
        if path != "/metrics" {
            return reply(StatusCode::OK, "text/plain", "OK");
        }
        self.stream(Arc::new(|page, _, scrape| scrape(page))).await
    }
}
