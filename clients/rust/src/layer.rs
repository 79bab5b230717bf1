//! A tower layer that puts HTTP requests under Penstock's limits.

use std::{
    any::Any,
    error::Error,
    io, iter,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Request, Response, StatusCode, header, request::Parts};
use http_body::Body;
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use tower::{BoxError, Layer, Service};

use crate::{Call, Client, Reservation, wire::CheckResponse};

/// Answers a denied request with 429 and the server's headers and body, or with 503 if Penstock is away
/// and the client is closed. A reservation lasts until the response's body has ended. A timeout of the
/// inner service counts as overload.
#[derive(Clone)]
pub struct LimitLayer<F> {
    client: Client,
    describe: F,
    is_reserving: bool,
}

impl<F: Fn(&Parts) -> Option<Call>> LimitLayer<F> {
    /// `describe` gives a request's call, or None to leave it unlimited.
    pub fn new(client: Client, describe: F) -> Self {
        Self { client, describe, is_reserving: false }
    }

    /// Gives each check a request id, as [`Client::reserve`] does.
    #[must_use]
    pub fn reserving(self) -> Self {
        Self { is_reserving: true, ..self }
    }
}

impl<S, F: Clone> Layer<S> for LimitLayer<F> {
    type Service = Limit<S, F>;

    fn layer(&self, inner: S) -> Self::Service {
        Limit { inner, layer: self.clone() }
    }
}

/// The service that [`LimitLayer`] makes.
#[derive(Clone)]
pub struct Limit<S, F> {
    inner: S,
    layer: LimitLayer<F>,
}

impl<S, F, In, Out> Service<Request<In>> for Limit<S, F>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send> + Clone + Send + 'static,
    F: Fn(&Parts) -> Option<Call>,
    In: Send + 'static,
    Out: Body<Data = Bytes> + Send + 'static,
{
    type Response = Response<UnsyncBoxBody<Bytes, Out::Error>>;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, S::Error>> + Send>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        // The one that is ready goes with the request.
        let clone = self.inner.clone();
        let (mut inner, client) =
            (std::mem::replace(&mut self.inner, clone), self.layer.client.clone());
        let (parts, body) = request.into_parts();
        let (call, mut request) = ((self.layer.describe)(&parts), Request::from_parts(parts, body));
        let needs_id = self.layer.is_reserving;
        Box::pin(async move {
            let Some(mut call) = call else {
                return Ok(inner.call(request).await?.map(BodyExt::boxed_unsync));
            };
            call.0.for_http = true;
            let stack = request.extensions_mut().get_or_insert_default::<Stack>().clone();
            stack.hold_back(true);
            let (decision, answer) = match client.decide(&call, needs_id, Duration::ZERO).await {
                Ok((decision, answer)) if decision.allowed => (decision, answer),
                Ok((decision, _)) if decision.away => {
                    return Ok(refusal(StatusCode::SERVICE_UNAVAILABLE, Default::default()));
                }
                Ok((_, answer)) => return Ok(refusal(StatusCode::TOO_MANY_REQUESTS, answer)),
                Err(error) => {
                    tracing::error!(%error, "a request cannot be checked");
                    return Ok(refusal(StatusCode::INTERNAL_SERVER_ERROR, Default::default()));
                }
            };
            stack.hold_back(false);
            let mut held = Held { reservation: decision.reservation, call, stack };
            let mut response = match inner.call(request).await {
                Ok(response) => response,
                Err(error) => {
                    held.reservation.usage.overloaded = is_timeout(&error);
                    return Err(error);
                }
            };
            let usage = &mut held.reservation.usage;
            *usage = response.extensions_mut().remove().unwrap_or_default();
            // An inner layer's refusal says nothing of the service.
            if usage.status.is_none() && !held.stack.is_held_back() {
                usage.record_response(response.status(), response.headers());
                // This is how tower-http's timeout answers, and axum's example of a handler for tower's.
                usage.overloaded |= response.status() == StatusCode::REQUEST_TIMEOUT;
            }
            add_headers(response.headers_mut(), &answer);
            let holding = move |error| {
                let _ = &held;
                error
            };
            Ok(response.map(|body| body.map_err(holding).boxed_unsync()))
        })
    }
}

/// What the layers on one request share: whether one has been asked, and has not admitted the request.
#[derive(Clone, Default)]
struct Stack(Arc<AtomicBool>);

impl Stack {
    fn hold_back(&self, is_held_back: bool) {
        self.0.store(is_held_back, Relaxed);
    }

    fn is_held_back(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// A layer's reservation. It is given back if an inner layer has kept the work from beginning.
struct Held {
    reservation: Reservation,
    call: Call,
    stack: Stack,
}

impl Drop for Held {
    fn drop(&mut self) {
        if self.stack.is_held_back() && !self.reservation.usage.has_cost() {
            self.reservation.give_back(&self.call);
        }
    }
}

/// Whether a service's error is a timeout of tower, tokio or I/O, or a boxed error that one has caused.
fn is_timeout(error: &dyn Any) -> bool {
    let is_one = |error: &(dyn Error + 'static)| {
        error.is::<tower::timeout::error::Elapsed>()
            || error.is::<tokio::time::error::Elapsed>()
            || error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::TimedOut)
    };
    match error.downcast_ref::<BoxError>() {
        Some(boxed) => {
            iter::successors(Some(&**boxed as &(dyn Error + 'static)), |&error| error.source())
                .any(is_one)
        }
        None => {
            error.is::<tokio::time::error::Elapsed>()
                || error.downcast_ref::<io::Error>().is_some_and(|error| is_one(error))
        }
    }
}

fn refusal<E>(status: StatusCode, mut answer: CheckResponse) -> Response<UnsyncBoxBody<Bytes, E>> {
    let body = Full::from(std::mem::take(&mut answer.denial_body));
    let mut response = Response::new(body.map_err(|never| match never {}).boxed_unsync());
    *response.status_mut() = status;
    if !answer.denial_content_type.is_empty() {
        answer.headers.insert(header::CONTENT_TYPE.to_string(), answer.denial_content_type.clone());
    }
    add_headers(response.headers_mut(), &answer);
    response
}

fn add_headers(headers: &mut HeaderMap, answer: &CheckResponse) {
    for (name, value) in &answer.headers {
        if let (Ok(name), Ok(value)) = (name.parse::<HeaderName>(), value.parse()) {
            headers.entry(name).or_insert(value);
        }
    }
}
