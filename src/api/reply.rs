//! Reading an HTTP request's message, and making a reply.

use std::sync::Arc;

use axum::body::Body;
use bytes::Bytes;
use http::{HeaderName, HeaderValue, Request, Response, StatusCode, header};
use http_body::Body as _;
use http_body_util::{BodyExt, Either, Full};
use prost::Name;
use tokio::sync::Semaphore;
use tonic::{Code, Status};

use super::{bounded_body::BoundedBody, denial, json};
use crate::{limiter::Limiter, proto, telemetry::Shed};

pub type Reply = Response<Either<Full<Bytes>, Body>>;

/// Limits how many large bodies are decoded at once. Each briefly takes up to fifteen times its size.
static DECODING_TURNS: Semaphore = Semaphore::const_new(2);

pub async fn read<M: Name + Default + 'static>(
    request: Request<Body>,
    limiter: &Arc<Limiter>,
) -> Result<M, Status> {
    if request.body().size_hint().lower() > proto::MAX_MESSAGE_BYTES as u64 {
        return Err(Status::resource_exhausted(proto::MESSAGE_TOO_LARGE));
    }
    let message = receive(BoundedBody::json(request.into_body(), limiter.clone())).await;
    if message.as_ref().is_err_and(proto::is_pool_refusal) {
        limiter.shared.metrics.shed(Shed::LargeMessage);
    }
    message
}

async fn receive<M: Name + Default + 'static>(mut body: BoundedBody<Body>) -> Result<M, Status> {
    // Copy each frame instead of keeping it, since a frame may hold as little as one byte.
    let mut text = Vec::new();
    while let Some(frame) = body.frame().await {
        text.extend_from_slice(frame?.data_ref().map_or(&[], |data| data));
        if text.len() > proto::UNPOOLED_BYTES {
            text.reserve_exact(body.size_hint().lower() as usize);
        }
    }
    if text.len() <= proto::UNPOOLED_BYTES {
        return json::decode(&text);
    }
    let turn = DECODING_TURNS.acquire().await;
    // Decoding goes on if the caller hangs up, so the closure holds the permit and the body's pool share.
    run_blocking(move || {
        let _held = (turn, body);
        json::decode(&text)
    })
    .await?
}

pub fn message(message: &impl Name) -> Result<Reply, Status> {
    Ok(reply(StatusCode::OK, "application/json", json::encode(message)?))
}

pub fn json(value: &impl serde::Serialize) -> Result<Reply, Status> {
    let text = serde_json::to_string(value).map_err(|error| Status::internal(error.to_string()))?;
    Ok(reply(StatusCode::OK, "application/json", text + "\n"))
}

/// Replies with 200 or 429, and the rate-limit headers.
pub fn verdict(
    answer: &impl Name,
    allowed: bool,
    headers: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
) -> Result<Reply, Status> {
    let mut reply = message(answer)?;
    if !allowed {
        *reply.status_mut() = StatusCode::TOO_MANY_REQUESTS;
    }
    for (name, value) in headers {
        if let (Ok(name), Ok(value)) = (name.as_ref().parse::<HeaderName>(), value.as_ref().parse())
        {
            // Keep this reply's own `Content-Type`: one among `headers` describes `rawBody`.
            reply.headers_mut().entry(name).or_insert(value);
        }
    }
    Ok(reply)
}

pub fn refusal(status: &Status) -> Reply {
    let code = match status.code() {
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::FailedPrecondition => StatusCode::CONFLICT,
        Code::ResourceExhausted => StatusCode::PAYLOAD_TOO_LARGE,
        Code::DeadlineExceeded => StatusCode::REQUEST_TIMEOUT,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        _ => StatusCode::BAD_REQUEST,
    };
    problem(code, status.message())
}

pub fn no_such_route() -> Reply {
    problem(StatusCode::NOT_FOUND, "no such route")
}

pub fn wrong_method(allowed: &str) -> Reply {
    let mut reply = problem(StatusCode::METHOD_NOT_ALLOWED, &format!("this route takes {allowed}"));
    reply.headers_mut().extend(allowed.parse().ok().map(|value| (header::ALLOW, value)));
    reply
}

pub fn problem(status: StatusCode, detail: &str) -> Reply {
    let title = status.canonical_reason();
    let code = status.as_u16();
    let body = serde_json::json!({ "title": title, "status": code, "detail": detail });
    reply(status, denial::CONTENT_TYPE, format!("{body}\n"))
}

pub fn reply(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Either::Left(Full::new(body.into())));
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}

/// Runs slow work on a blocking thread, so that it does not delay the calls on this one.
pub async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Status> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Status::internal(error.to_string()))
}
