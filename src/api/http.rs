//! The HTTP routes for callers, probes and scrapers.

use std::sync::Arc;

use http::{Method, Request, StatusCode};
use hyper::body::Incoming;
use tonic::{Code, Status};

use super::{
    Readiness, direct, envoy,
    reply::{self, Reply, read, reply},
};
use crate::{limiter::Limiter, proto::rls::rate_limit_response};

/// Renders the metrics page.
pub type Scrape = Arc<dyn Fn() -> String + Send + Sync>;

pub struct HttpApi {
    pub limiter: Arc<Limiter>,
    pub readiness: Readiness,
    pub scrape: Scrape,
}

impl HttpApi {
    pub async fn call(&self, request: Request<Incoming>) -> Reply {
        if !["/json", "/v1/check", "/v1/settle", "/v1/renew"].contains(&request.uri().path()) {
            return self.observe(request).await;
        }
        if request.method() != Method::POST {
            return reply::wrong_method("POST");
        }
        self.spend(request).await.unwrap_or_else(|status| {
            if status.code() != Code::Unavailable {
                self.limiter.shared.metrics.invalid_calls.increment(1);
            }
            reply::refusal(&status)
        })
    }

    async fn spend(&self, request: Request<Incoming>) -> Result<Reply, Status> {
        let (limiter, shared) = (&self.limiter, &self.limiter.shared);
        match request.uri().path() {
            "/v1/check" => {
                let (message, mut headers) = (read(request, shared).await?, Vec::new());
                let answer = direct::check(limiter, message, None, Some(&mut headers)).await?;
                reply::verdict(&answer, answer.allowed, headers)
            }
            "/v1/settle" => {
                reply::message(&direct::settle(limiter, read(request, shared).await?).await?)
            }
            "/v1/renew" => {
                reply::message(&direct::renew(limiter, read(request, shared).await?).await?)
            }
            _ => {
                let answer = envoy::answer(limiter, read(request, shared).await?, None).await?;
                let headers =
                    answer.response_headers_to_add.iter().map(|one| (&one.key, &one.value));
                reply::verdict(
                    &answer,
                    answer.overall_code() == rate_limit_response::Code::Ok,
                    headers,
                )
            }
        }
    }

    /// The routes that spend nothing.
    pub async fn observe(&self, request: Request<Incoming>) -> Reply {
        let path = request.uri().path();
        if !["/metrics", "/healthcheck", "/readyz"].contains(&path) {
            return reply::no_such_route();
        }
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            return reply::wrong_method("GET, HEAD");
        }
        if path == "/readyz" && !self.readiness.is_ready() {
            return reply(StatusCode::SERVICE_UNAVAILABLE, "text/plain", "not ready");
        }
        if path != "/metrics" {
            return reply(StatusCode::OK, "text/plain", "OK");
        }
        let scrape = self.scrape.clone();
        match reply::aside(move || scrape()).await {
            Ok(page) => reply(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", page),
            Err(status) => reply::refusal(&status),
        }
    }
}
