//! Outgoing connections over TCP, TLS or Unix sockets, and the gRPC and HTTP clients built on them.

use std::{io, time::Duration};

use anyhow::{Context, Result};
use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::Incoming,
    client::conn::http1::{self, SendRequest},
};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, UnixStream},
    time::timeout,
};
use tonic::transport::{Channel, Endpoint};

use crate::tls::ClientTls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const KEEPALIVE: Duration = Duration::from_secs(300);

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Whether the error says only that the peer is away, and not that it has refused or speaks another protocol.
pub fn is_unreachable(error: &io::Error) -> bool {
    use io::ErrorKind::{InvalidData, InvalidInput, PermissionDenied};
    !matches!(error.kind(), InvalidData | InvalidInput | PermissionDenied)
}

/// Connects to `HOST:PORT` or `unix:PATH`.
pub async fn dial(address: &str, tls: Option<&ClientTls>) -> Result<Box<dyn Stream>> {
    anyhow::ensure!(
        address.starts_with("unix:") || !address.contains("://"),
        "{address}: give HOST:PORT, with no scheme"
    );
    let connecting = async {
        if let Some(path) = address.strip_prefix("unix:") {
            return Ok(Box::new(UnixStream::connect(path).await?) as Box<dyn Stream>);
        }
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let host =
            address.rsplit_once(':').map_or(address, |(host, _)| host.trim_matches(['[', ']']));
        anyhow::Ok(match tls {
            Some(tls) => Box::new(tls.connect(host, stream).await?),
            None => Box::new(stream),
        })
    };
    let connected = timeout(CONNECT_TIMEOUT, connecting).await.ok().context("no answer").flatten();
    connected.with_context(|| format!("cannot connect to {address}"))
}

/// Connects before it returns, so an unreachable server is reported here. The channel does not reconnect.
pub async fn grpc_channel(address: &str, tls: Option<ClientTls>) -> Result<Channel> {
    let tls = tls.map(|tls| ClientTls { http2: true, ..tls });
    let mut stream = Some(dial(address, tls.as_ref()).await?);
    let connector = tower::service_fn(move |_| {
        std::future::ready(stream.take().map(TokioIo::new).ok_or("the connection has closed"))
    });
    let endpoint = Endpoint::from_shared(format!("http://{}", authority(address)))?;
    Ok(endpoint.http2_keep_alive_interval(KEEPALIVE).connect_with_connector(connector).await?)
}

fn authority(address: &str) -> &str {
    if address.starts_with("unix:") { "localhost" } else { address }
}

/// An HTTP/1.1 connection, for one request at a time. Dropping it closes it.
pub struct HttpConnection {
    sender: SendRequest<Full<Bytes>>,
    host: HeaderValue,
}

impl HttpConnection {
    pub async fn open(address: &str, tls: Option<&ClientTls>) -> Result<Self> {
        let stream = TokioIo::new(dial(address, tls).await?);
        let (sender, connection) = http1::handshake(stream).await?;
        tokio::spawn(connection);
        Ok(Self { sender, host: authority(address).parse()? })
    }

    /// The response's body must be read to its end before the next request.
    pub async fn send(&mut self, mut request: Request<Bytes>) -> Result<Response<Incoming>> {
        request.headers_mut().insert("host", self.host.clone());
        self.sender.ready().await?;
        Ok(self.sender.send_request(request.map(Full::new)).await?)
    }
}

/// Sends one HTTP request on a new connection, and reads the whole response.
pub async fn http_exchange(
    address: &str,
    tls: Option<&ClientTls>,
    request: Request<Vec<u8>>,
) -> Result<(StatusCode, Bytes)> {
    let mut connection = HttpConnection::open(address, tls).await?;
    let reply = connection.send(request.map(Bytes::from)).await?;
    Ok((reply.status(), reply.into_body().collect().await?.to_bytes()))
}
