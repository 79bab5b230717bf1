//! Serves one connection, from its handshake to its `GOAWAY`.

use std::{
    convert::Infallible,
    future::pending,
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures_util::{StreamExt, TryFutureExt, stream::FuturesUnordered};
use http::{HeaderValue, header::CONNECTION};
use http_body::Frame;
use http_body_util::BodyExt;
use hyper::{
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::{
    certificates::Certificates,
    connection_table::{CallGuard, Registration},
    socket::{MovableSocket, Socket},
    unvectored::Unvectored,
    write_deadline::Backlog,
};
use crate::{
    access::{Access, ConnectionAccess},
    api::{AdminApi, AdminAuth, GrpcApi, HttpApi, Pages, Reply},
    limiter::Shared,
    net::Stream,
    telemetry::Shed,
    time,
    tls::PeerNames,
};

/// The most that an HTTP/1.1 request line and its headers may take together.
const MOST_HEAD_BYTES: usize = 64 << 10;
const MAX_STREAMS: u32 = 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait for a connection's first call, and for each HTTP request's headers.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(20);
/// After `GOAWAY`, how long a caller has to notice before an idle connection is closed.
const LINGER: Duration = Duration::from_secs(1);
/// Without this limit, the kernel would buffer megabytes for each HTTP reader that stalls.
const HTTP_SEND_BUFFER_BYTES: usize = 128 << 10;

#[derive(Clone)]
pub enum Protocol {
    Grpc(Access),
    Http {
        on_loopback: bool,
        access: Access,
    },
    /// Only the HTTP routes that charge no budget: metrics and probes.
    Metrics,
    Admin(AdminAuth),
    Pages(Pages),
}

impl Protocol {
    pub fn is_grpc(&self) -> bool {
        matches!(self, Self::Grpc(_))
    }
}

#[derive(Clone, Copy)]
pub struct Lifetime {
    /// A connection is closed at this age, give or take a tenth so that callers do not all reconnect at once.
    pub max_age: Duration,
    /// A silent connection is pinged after this.
    pub keepalive: Duration,
}

impl Lifetime {
    fn random_age(self) -> Duration {
        self.max_age.mul_f64(0.9 + 0.2 * fastrand::f64())
    }
}

/// What one worker answers calls with.
pub struct Apis {
    pub grpc: GrpcApi,
    pub http: HttpApi,
    pub admin: AdminApi,
}

tokio::task_local! {
    /// Those of the worker that has the connection now.
    pub static APIS: Arc<Apis>;
}

pub struct ConnectionHandler {
    /// Set if its listener uses TLS.
    pub tls: Option<Arc<Certificates>>,
    pub lifetime: Lifetime,
    pub closing: CancellationToken,
    pub shared: Arc<Shared>,
    pub registration: Registration,
}

impl ConnectionHandler {
    pub async fn serve(self, socket: Socket, protocol: Protocol) {
        let backlog = Arc::<Backlog>::default();
        let cut_off = async {
            tokio::select! {
                () = self.registration.activity.evicted.notified() => Ok(()),
                () = backlog.stalled() => {
                    self.shared.metrics.shed(Shed::SlowReader);
                    bail!("the caller has stopped reading")
                }
            }
        };
        let served = tokio::select! {
            biased;
            served = self.serve_socket(socket, protocol, &backlog) => served,
            ended = polled_when_woken(cut_off) => ended,
        };
        served.unwrap_or_else(|error| tracing::debug!(%error, "a connection ended badly"));
    }

    async fn serve_socket(
        &self,
        socket: Socket,
        protocol: Protocol,
        backlog: &Arc<Backlog>,
    ) -> Result<()> {
        if let Socket::Tcp(stream) = &socket {
            stream.set_nodelay(true)?;
            if !protocol.is_grpc() {
                socket2::SockRef::from(stream).set_send_buffer_size(HTTP_SEND_BUFFER_BYTES)?;
            }
        }
        let stream = backlog.watch(MovableSocket::new(socket)?);
        let (stream, names) = match &self.tls {
            Some(tls) => {
                let handshake = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream, protocol.is_grpc()));
                Box::pin(self.closing.run_until_cancelled(handshake))
                    .await
                    .context("closing")???
            }
            None => (stream, PeerNames::default()),
        };
        match protocol {
            Protocol::Grpc(access) => {
                self.serve_grpc(stream, ConnectionAccess::new(access, names), backlog).await
            }
            Protocol::Http { ref access, .. } => {
                let access = ConnectionAccess::new(access.clone(), names);
                self.serve_http(stream, access, protocol).await
            }
            _ => {
                self.serve_http(stream, ConnectionAccess::new(Access::Everyone, names), protocol)
                    .await
            }
        }
    }

    async fn serve_grpc(
        &self,
        stream: Box<dyn Stream>,
        access: ConnectionAccess,
        backlog: &Arc<Backlog>,
    ) -> Result<()> {
        let service = service_fn(|mut request| {
            access.add_rights(&mut request);
            let (apis, backlog) = (APIS.get(), backlog.clone());
            let in_flight = self.registration.activity.begin_call();
            apis.grpc.call(request).map_ok(move |mut response| {
                apis.grpc.finish_response(&mut response);
                drop(in_flight);
                let track = move |frame: Frame<Bytes>| frame.map_data(|data| backlog.track(data));
                response.map(|body| body.map_frame(track))
            })
        });
        let connection = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(self.lifetime.keepalive)
            .keep_alive_timeout(KEEPALIVE_TIMEOUT.min(self.lifetime.keepalive))
            .max_concurrent_streams(MAX_STREAMS)
            // Envoy resets every call that times out, so allow many resets before dropping the connection.
            .max_pending_accept_reset_streams(16 * MAX_STREAMS as usize)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(Unvectored(stream)), service);
        let too_old = async {
            let age = self.lifetime.random_age();
            sleep(IDLE_TIMEOUT.min(age)).await;
            if !self.registration.activity.is_unused() {
                sleep(age.saturating_sub(IDLE_TIMEOUT)).await;
            }
        };
        self.run_until_closed(connection, too_old, http2::Connection::graceful_shutdown).await
    }

    /// HTTP/1.1 has no `GOAWAY`, and closing between two requests would drop the second. So a connection
    /// that is in use ends with a reply that says `Connection: close`.
    async fn serve_http(
        &self,
        stream: Box<dyn Stream>,
        access: ConnectionAccess,
        protocol: Protocol,
    ) -> Result<()> {
        let too_old_at = time::now() + self.lifetime.random_age();
        let service = service_fn(|mut request| async {
            access.add_rights(&mut request);
            let (apis, in_flight) = (APIS.get(), self.registration.activity.begin_call());
            let mut reply = match &protocol {
                Protocol::Metrics => apis.http.serve_probe_or_metrics(request).await,
                Protocol::Admin(auth) => apis.admin.call(auth, request).await,
                Protocol::Pages(pages) => apis.http.serve_page(pages, request).await,
                Protocol::Http { on_loopback, .. } => apis.http.call(request, *on_loopback).await,
                Protocol::Grpc(_) => apis.http.call(request, false).await,
            };
            if self.closing.is_cancelled() || too_old_at <= time::now() {
                reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(keep_in_flight(reply, in_flight))
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_TIMEOUT)
            .max_header_size(MOST_HEAD_BYTES)
            .max_buf_size(2 * MOST_HEAD_BYTES)
            // nginx passes control bytes on to the gate. A header that has one is treated as missing.
            .ignore_invalid_headers(matches!(protocol, Protocol::Http { .. }))
            .serve_connection(TokioIo::new(stream), service);
        self.run_until_closed(connection, pending(), |connection| {
            if self.registration.activity.is_idle() {
                connection.graceful_shutdown();
            }
        })
        .await
    }

    /// Runs a connection until it is due to close, and then until its calls are answered. A caller
    /// that ignores the `GOAWAY`, or only watches health, does not keep it open.
    async fn run_until_closed<C: Future<Output = hyper::Result<()>>>(
        &self,
        connection: C,
        due: impl Future<Output = ()>,
        graceful_shutdown: impl FnOnce(Pin<&mut C>),
    ) -> Result<()> {
        let (mut connection, activity) = (pin!(connection), &self.registration.activity);
        tokio::select! {
            biased;
            ended = &mut connection => return Ok(ended?),
            _ = polled_when_woken(self.closing.run_until_cancelled(due)) => graceful_shutdown(connection.as_mut()),
        }
        loop {
            match timeout(LINGER, &mut connection).await {
                Ok(ended) => return Ok(ended?),
                Err(_) if activity.is_idle() => return Ok(()),
                Err(_) => {}
            }
        }
    }
}

/// Moves the guard into the reply's body, so that a drain waits until a streamed reply is written.
fn keep_in_flight(reply: Reply, in_flight: CallGuard) -> http::Response<tonic::body::Body> {
    let hold = move |error| {
        let _ = &in_flight;
        error
    };
    reply.map(|body| tonic::body::Body::new(body.map_err(hold)))
}

/// A connection's task is woken several times for each call. This keeps it from polling `future` each time,
/// which would take a lock or check a timer.
async fn polled_when_woken<F: Future>(future: F) -> F::Output {
    FuturesUnordered::from_iter([future]).select_next_some().await
}
