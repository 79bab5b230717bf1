//! A trace collector that answers each export as a script says, over HTTP or gRPC.

use std::{
    collections::VecDeque,
    convert::Infallible,
    future::{pending, ready},
    sync::Arc,
    time::Instant,
};

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use parking_lot::Mutex;
use prost::Message;
use tokio::{
    net::{TcpListener, TcpStream},
    runtime::Runtime,
};
use tokio_util::sync::CancellationToken;
use tonic::{Code, Status, body::Body};

use crate::support::process::{eventually, now};

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Http,
    Grpc,
}

#[derive(Clone, Copy)]
pub enum Answer {
    Accept,
    /// 503, or `UNAVAILABLE`.
    Unavailable,
    /// 429 with `Retry-After`, or `RESOURCE_EXHAUSTED` with `RetryInfo`.
    Throttle {
        seconds: i64,
    },
    /// 400, or `INVALID_ARGUMENT`.
    Reject,
    HangUp,
    Silence,
}

#[derive(Clone)]
pub struct Export {
    /// Connections are numbered from 0, as they are accepted.
    pub connection: usize,
    pub at: Instant,
    /// The first byte of each span's trace id.
    pub traces: Vec<u8>,
}

struct State {
    protocol: Protocol,
    script: Mutex<VecDeque<Answer>>,
    exports: Mutex<Vec<Export>>,
}

pub struct ScriptedCollector {
    state: Arc<State>,
    _runtime: Runtime,
}

impl ScriptedCollector {
    /// Once the script has run out, it accepts everything.
    pub fn start(protocol: Protocol, port: u16, script: &[Answer]) -> Self {
        let script = Mutex::new(script.iter().copied().collect());
        let state = Arc::new(State { protocol, script, exports: Mutex::default() });
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let listener = runtime.block_on(TcpListener::bind(("127.0.0.1", port))).unwrap();
        let serving = state.clone();
        runtime.spawn(async move {
            for connection in 0.. {
                let (stream, _) = listener.accept().await.unwrap();
                tokio::spawn(serving.clone().serve(stream, connection));
            }
        });
        Self { state, _runtime: runtime }
    }

    /// All that have arrived, once there are `count` or more.
    #[track_caller]
    pub fn exports(&self, count: usize) -> Vec<Export> {
        eventually("the exports arrive", || {
            Some(self.state.exports.lock().clone()).filter(|all| all.len() >= count)
        })
    }
}

impl State {
    async fn serve(self: Arc<Self>, stream: TcpStream, connection: usize) {
        let hang_up = CancellationToken::new();
        let service =
            service_fn(|request| self.clone().answer(request, connection, hang_up.clone()));
        let stream = TokioIo::new(stream);
        match self.protocol {
            Protocol::Http => {
                hang_up
                    .run_until_cancelled(http1::Builder::new().serve_connection(stream, service))
                    .await
            }
            Protocol::Grpc => {
                let builder = http2::Builder::new(TokioExecutor::new());
                hang_up.run_until_cancelled(builder.serve_connection(stream, service)).await
            }
        };
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
        connection: usize,
        hang_up: CancellationToken,
    ) -> Result<Response<Body>, Infallible> {
        let body = request.into_body().collect().await.unwrap().to_bytes();
        let message =
            if self.protocol == Protocol::Grpc { &body[GRPC_PREFIX.len()..] } else { &body };
        let message = ExportTraceServiceRequest::decode(message).unwrap();
        let spans = &message.resource_spans[0].scope_spans[0].spans;
        let traces = spans.iter().map(|span| span.trace_id[0]).collect();
        self.exports.lock().push(Export { connection, at: now(), traces });

        let answer = self.script.lock().pop_front().unwrap_or(Answer::Accept);
        if matches!(answer, Answer::HangUp) {
            hang_up.cancel();
        }
        let response = match self.protocol {
            Protocol::Http => http_response(answer),
            Protocol::Grpc => grpc_response(answer),
        };
        match response {
            Some(response) => Ok(response),
            None => pending().await,
        }
    }
}

fn http_response(answer: Answer) -> Option<Response<Body>> {
    let head = Response::builder();
    let head = match answer {
        Answer::Accept => head,
        Answer::Unavailable => head.status(503),
        Answer::Throttle { seconds } => head.status(429).header("retry-after", seconds),
        Answer::Reject => head.status(400),
        Answer::HangUp | Answer::Silence => return None,
    };
    // An empty field, so that there is a body which the exporter must read.
    Some(head.body(Body::new(Full::new(Bytes::from_static(&[0x0a, 0])))).unwrap())
}

/// What comes before an empty message: not compressed, and a length of 0.
const GRPC_PREFIX: [u8; 5] = [0; 5];

fn grpc_response(answer: Answer) -> Option<Response<Body>> {
    Some(match answer {
        Answer::Accept => {
            let mut trailers = HeaderMap::new();
            Status::ok("").add_header(&mut trailers).unwrap();
            let body = Full::new(Bytes::from_static(&GRPC_PREFIX))
                .with_trailers(ready(Some(Ok(trailers))));
            Response::builder()
                .header("content-type", "application/grpc")
                .body(Body::new(body))
                .unwrap()
        }
        Answer::Unavailable => Status::unavailable("").into_http(),
        Answer::Throttle { seconds } => {
            Status::with_details(Code::ResourceExhausted, "", retry_info(seconds)).into_http()
        }
        Answer::Reject => Status::invalid_argument("").into_http(),
        Answer::HangUp | Answer::Silence => return None,
    })
}

/// A `google.rpc.Status` whose details (field 3) are a `RetryInfo` with a delay (field 1).
fn retry_info(seconds: i64) -> Bytes {
    let mut value = Vec::new();
    prost::encoding::message::encode(1, &prost_types::Duration { seconds, nanos: 0 }, &mut value);
    let detail =
        prost_types::Any { type_url: "type.googleapis.com/google.rpc.RetryInfo".into(), value };
    let mut status = Vec::new();
    prost::encoding::message::encode(3, &detail, &mut status);
    status.into()
}
