//! Serves one connection.

use std::{convert::Infallible, sync::Arc};

use anyhow::Result;
use hyper::{
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};

use crate::api::{GrpcApi, HttpApi};

const MAX_STREAMS: u32 = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Grpc,
    Http,
    /// HTTP, less the routes that spend.
    Metrics,
}

pub struct Apis {
    pub grpc: GrpcApi,
    pub http: HttpApi,
}

pub async fn serve(stream: std::net::TcpStream, protocol: Protocol, apis: Arc<Apis>) -> Result<()> {
    stream.set_nodelay(true)?;
    let io = TokioIo::new(tokio::net::TcpStream::from_std(stream)?);
    if protocol == Protocol::Grpc {
        let service = service_fn(|request| {
            let apis = apis.clone();
            async move { apis.grpc.call(request).await }
        });
        http2::Builder::new(TokioExecutor::new())
            .max_concurrent_streams(MAX_STREAMS)
            // Envoy resets every call that times out, which is no reason to drop the others.
            .max_pending_accept_reset_streams(16 * MAX_STREAMS as usize)
            .auto_date_header(false)
            .serve_connection(io, service)
            .await?;
    } else {
        let service = service_fn(|request| async {
            Ok::<_, Infallible>(match protocol {
                Protocol::Metrics => apis.http.observe(request).await,
                _ => apis.http.call(request).await,
            })
        });
        http1::Builder::new().timer(TokioTimer::new()).serve_connection(io, service).await?;
    }
    Ok(())
}
