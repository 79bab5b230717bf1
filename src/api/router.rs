//! Runs a request through an axum router, and formats its errors as the rest of the API does.

use axum::{
    Router,
    response::{IntoResponse, Response},
};
use http::{Method, Request, StatusCode, header};
use http_body_util::Either;
use hyper::body::Incoming;
use tonic::Status;
use tower::ServiceExt;

use super::reply::{self, Reply};

/// What a route's handler returns.
pub type Answer = Result<Reply, Refusal>;

/// A handler's error. The reply carries its `Status` as an extension.
pub struct Refusal(Status);

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let mut reply = reply::refusal(&self.0);
        reply.extensions_mut().insert(self.0);
        reply.into_response()
    }
}

/// Whether the routes that take GET also take HEAD.
#[derive(Clone, Copy, PartialEq)]
pub enum Head {
    Served,
    Refused,
}

pub async fn dispatch(router: &Router, head: Head, mut request: Request<Incoming>) -> Reply {
    // axum always routes HEAD to the GET handler. To refuse it, change it to a method that no route takes.
    if head == Head::Refused && request.method() == Method::HEAD {
        *request.method_mut() = Method::TRACE;
    }
    let Ok(response) = router.clone().oneshot(request).await;
    if response.status() != StatusCode::METHOD_NOT_ALLOWED {
        return response.map(Either::Right);
    }
    // axum's own 405 has no body, but its `Allow` header lists the route's methods.
    let listed = response.headers().get(header::ALLOW).and_then(|value| value.to_str().ok());
    let methods = listed.unwrap_or_default().split(',');
    let allowed: Vec<_> = methods.filter(|&name| head == Head::Served || name != "HEAD").collect();
    reply::wrong_method(&allowed.join(", "))
}
