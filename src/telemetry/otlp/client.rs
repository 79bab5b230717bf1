//! One attempt to send a batch, over a connection that is kept for the next.

use std::time::Duration;

use anyhow::{Result, anyhow};
use http::{HeaderMap, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Limited};
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTraceServiceRequest, trace_service_client::TraceServiceClient,
};
use prost::Message;
use tokio::time::timeout;
use tonic::{metadata::MetadataMap, transport::Channel};

use super::{OtlpProtocol, OtlpSettings, failure::Failure};
use crate::{
    net::{self, HttpConnection},
    tls::ClientTls,
};

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HTTP_RESPONSE_BYTES: usize = 64 << 10;

pub struct Client {
    protocol: OtlpProtocol,
    address: String,
    http_path: String,
    headers: HeaderMap,
    tls: Option<ClientTls>,
    /// The connection that carried the last answer.
    idle: Option<Connection>,
}

enum Connection {
    Http(HttpConnection),
    Grpc(TraceServiceClient<Channel>),
}

/// The collector's response to a batch.
type Answer = Result<(), Failure>;

impl Client {
    pub fn new(settings: &OtlpSettings) -> Self {
        let url = &settings.endpoint;
        let port = url.port_or_known_default().unwrap_or_default();
        Self {
            protocol: settings.protocol,
            address: format!("{}:{port}", url.host_str().unwrap_or_default()),
            http_path: if url.path() == "/" { "/v1/traces" } else { url.path() }.to_owned(),
            headers: settings.headers.clone(),
            tls: (url.scheme() == "https").then(|| settings.tls.clone()),
            idle: None,
        }
    }

    pub async fn send(&mut self, batch: &ExportTraceServiceRequest) -> Result<(), Failure> {
        let attempt = async {
            // The collector may have closed an idle connection, which is no reason to back off.
            if let Some(connection) = self.idle.take()
                && let Ok(answer) = self.exchange(connection, batch).await
            {
                return Ok(answer);
            }
            let connection = self.connect().await?;
            self.exchange(connection, batch).await
        };
        let answered = timeout(ATTEMPT_TIMEOUT, attempt).await;
        let answered = answered.unwrap_or_else(|_| Err(anyhow!("no answer from {}", self.address)));
        answered.unwrap_or_else(|cause| Err(Failure::unanswered(cause)))
    }

    async fn connect(&self) -> Result<Connection> {
        Ok(match self.protocol {
            OtlpProtocol::Http => {
                Connection::Http(HttpConnection::open(&self.address, self.tls.as_ref()).await?)
            }
            OtlpProtocol::Grpc => {
                let channel = net::grpc_channel(&self.address, self.tls.clone()).await?;
                Connection::Grpc(TraceServiceClient::new(channel))
            }
        })
    }

    /// Returns an error if the connection broke. Otherwise it keeps the connection, whatever the answer.
    async fn exchange(
        &mut self,
        mut connection: Connection,
        batch: &ExportTraceServiceRequest,
    ) -> Result<Answer> {
        let answer = match &mut connection {
            Connection::Http(connection) => self.post(connection, batch).await?,
            Connection::Grpc(client) => self.call(client, batch).await?,
        };
        self.idle = Some(connection);
        Ok(answer)
    }

    async fn post(
        &self,
        connection: &mut HttpConnection,
        batch: &ExportTraceServiceRequest,
    ) -> Result<Answer> {
        let request =
            http::Request::post(&self.http_path).header(CONTENT_TYPE, "application/x-protobuf");
        let mut request = request.body(batch.encode_to_vec().into())?;
        request.headers_mut().extend(self.headers.clone());
        let (head, body) = connection.send(request).await?.into_parts();
        // The body is read only to free the connection. If that fails, the next batch opens another.
        Limited::new(body, MAX_HTTP_RESPONSE_BYTES).collect().await.ok();
        if head.status.is_success() {
            return Ok(Ok(()));
        }
        Ok(Err(Failure::from_http(head.status, &head.headers)))
    }

    async fn call(
        &self,
        client: &mut TraceServiceClient<Channel>,
        batch: &ExportTraceServiceRequest,
    ) -> Result<Answer> {
        let mut request = tonic::Request::new(batch.clone());
        *request.metadata_mut() = MetadataMap::from_headers(self.headers.clone());
        match client.export(request).await {
            Ok(_) => Ok(Ok(())),
            // tonic reports a broken connection as a status too, often `UNKNOWN`, but with a source.
            Err(status) if std::error::Error::source(&status).is_some() => Err(status.into()),
            Err(status) => Ok(Err(Failure::from_grpc(&status))),
        }
    }
}
