//! The HTTP routes.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use tonic::{Code, Status};

use super::{Readiness, denial, envoy, intake::Intake, json};
use crate::{
    limiter::Limiter,
    proto::{self, rls::rate_limit_response},
};

type Reply = Response<Full<Bytes>>;

/// Renders the metrics page.
pub type Scrape = Arc<dyn Fn() -> String + Send + Sync>;

pub struct HttpApi {
    pub limiter: Arc<Limiter>,
    pub readiness: Readiness,
    pub scrape: Scrape,
}

impl HttpApi {
    pub async fn call(&self, request: Request<Incoming>) -> Reply {
        let answer = match request.uri().path() {
            "/json" if request.method() != Method::POST => return wrong_method("POST"),
            "/json" => self.should_rate_limit(request).await,
            _ => return self.observe(request).await,
        };
        answer.unwrap_or_else(|status| {
            if status.code() != Code::Unavailable {
                self.limiter.shared.metrics.invalid_calls.increment(1);
            }
            refusal(&status)
        })
    }

    /// The routes that spend nothing.
    pub async fn observe(&self, request: Request<Incoming>) -> Reply {
        let path = request.uri().path();
        if !["/metrics", "/healthcheck", "/readyz"].contains(&path) {
            return problem(StatusCode::NOT_FOUND, "no such route");
        }
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            return wrong_method("GET, HEAD");
        }
        if path == "/readyz" && !self.readiness.is_ready() {
            return reply(StatusCode::SERVICE_UNAVAILABLE, "text/plain", "not ready");
        }
        if path != "/metrics" {
            return reply(StatusCode::OK, "text/plain", "OK");
        }
        // Off this thread: a large policy takes longer to render than Envoy waits.
        let scrape = self.scrape.clone();
        match tokio::task::spawn_blocking(move || scrape()).await {
            Ok(page) => reply(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", page),
            Err(error) => problem(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
        }
    }

    async fn should_rate_limit(&self, request: Request<Incoming>) -> Result<Reply, Status> {
        let body = read_body(Intake::new(request.into_body(), self.limiter.shared.clone())).await?;
        let message = json::decode("envoy.service.ratelimit.v3.RateLimitRequest", &body)?;
        let answer = envoy::answer(&self.limiter, message, None).await?;
        let body = json::encode("envoy.service.ratelimit.v3.RateLimitResponse", &answer)?;
        let status = match answer.overall_code() {
            rate_limit_response::Code::OverLimit => StatusCode::TOO_MANY_REQUESTS,
            _ => StatusCode::OK,
        };
        let mut reply = reply(status, "application/json", body);
        for header in answer.response_headers_to_add {
            if let (Ok(name), Ok(value)) =
                (HeaderName::try_from(header.key), header.value.try_into())
            {
                // The content type among them is that of `rawBody`, not of this reply.
                reply.headers_mut().entry(name).or_insert(value);
            }
        }
        Ok(reply)
    }
}

async fn read_body(body: Intake) -> Result<Bytes, Status> {
    let too_large = || Status::resource_exhausted(proto::MESSAGE_TOO_LARGE);
    if body.size_hint().lower() > proto::MAX_MESSAGE_BYTES as u64 {
        return Err(too_large());
    }
    match Limited::new(body, proto::MAX_MESSAGE_BYTES).collect().await {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => Err(too_large()),
        Err(error) => Err(Status::from_error(error)),
    }
}

fn refusal(status: &Status) -> Reply {
    let code = match status.code() {
        Code::ResourceExhausted => StatusCode::PAYLOAD_TOO_LARGE,
        Code::DeadlineExceeded => StatusCode::REQUEST_TIMEOUT,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::BAD_REQUEST,
    };
    problem(code, status.message())
}

fn wrong_method(allowed: &'static str) -> Reply {
    let mut reply = problem(StatusCode::METHOD_NOT_ALLOWED, &format!("this route takes {allowed}"));
    reply.headers_mut().insert(header::ALLOW, HeaderValue::from_static(allowed));
    reply
}

fn problem(status: StatusCode, detail: &str) -> Reply {
    let (title, code) = (status.canonical_reason(), status.as_u16());
    let body = serde_json::json!({ "title": title, "status": code, "detail": detail });
    reply(status, denial::CONTENT_TYPE, format!("{body}\n"))
}

fn reply(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(body.into()));
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}
