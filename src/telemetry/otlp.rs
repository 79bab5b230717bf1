//! Sends spans to an OpenTelemetry collector.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;
use prost::Message;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tonic::metadata::MetadataMap;
use url::Url;

use super::tracer::attribute;
use crate::{
    net,
    proto::otlp::{
        ExportTraceServiceRequest, ResourceSpans, Span,
        resource_spans::{Resource, ScopeSpans},
        trace_service_client::TraceServiceClient,
    },
    tls::ClientTls,
};

const INTERVAL: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(10);
const BATCH: usize = 2048;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum OtlpProtocol {
    Http,
    Grpc,
}

#[derive(Clone)]
pub struct OtlpSettings {
    pub endpoint: Url,
    pub protocol: OtlpProtocol,
    pub headers: HeaderMap,
    pub tls: ClientTls,
    /// Describes the service, as in `service.name`.
    pub resource: Vec<(String, String)>,
    pub sample_ratio: f64,
}

impl OtlpSettings {
    /// Reads `NAME=VALUE,...` with percent-encoded values. The error does not quote them: they may be secrets.
    pub fn parse_headers(list: &str) -> Result<HeaderMap, &'static str> {
        let header = |pair: &str| {
            let (name, value) = pair.split_once('=')?;
            let value: Vec<u8> = percent_decode_str(value.trim()).collect();
            Some((name.trim().parse::<HeaderName>().ok()?, HeaderValue::from_bytes(&value).ok()?))
        };
        list.split(',').map(header).collect::<Option<_>>().ok_or("must be a list of NAME=VALUE")
    }

    /// Runs until `stop`, and then sends what is left. A batch that fails is dropped.
    pub async fn export(self, mut finished: mpsc::Receiver<Span>, stop: CancellationToken) {
        let mut failing = false;
        while !(stop.is_cancelled() && finished.is_empty()) {
            if finished.len() < BATCH {
                stop.run_until_cancelled(sleep(INTERVAL)).await;
            }
            let spans: Vec<_> =
                std::iter::from_fn(|| finished.try_recv().ok()).take(BATCH).collect();
            if spans.is_empty() {
                continue;
            }
            let sent =
                timeout(PATIENCE, self.send(spans)).await.ok().context("no answer").flatten();
            if let (Err(error), false) = (&sent, failing) {
                tracing::warn!(error = format!("{error:#}"), "traces are being dropped");
            }
            failing = sent.is_err();
        }
    }

    async fn send(&self, spans: Vec<Span>) -> Result<()> {
        let attributes = self.resource.iter().map(|(key, value)| attribute(key, value)).collect();
        let resource = Some(Resource { attributes });
        let resource_spans =
            vec![ResourceSpans { resource, scope_spans: vec![ScopeSpans { spans }] }];
        let message = ExportTraceServiceRequest { resource_spans };
        let port = self.endpoint.port_or_known_default().unwrap_or_default();
        let address = format!("{}:{port}", self.endpoint.host_str().unwrap_or_default());
        let tls = (self.endpoint.scheme() == "https").then(|| self.tls.clone());
        if self.protocol == OtlpProtocol::Grpc {
            let mut call = tonic::Request::new(message);
            *call.metadata_mut() = MetadataMap::from_headers(self.headers.clone());
            TraceServiceClient::new(net::grpc_channel(&address, tls).await?).export(call).await?;
            return Ok(());
        }
        let path = if self.endpoint.path() == "/" { "/v1/traces" } else { self.endpoint.path() };
        let request = http::Request::post(path).header("content-type", "application/x-protobuf");
        let mut request = request.body(message.encode_to_vec())?;
        request.headers_mut().extend(self.headers.clone());
        let (status, _) = net::http_exchange(&address, tls.as_ref(), request).await?;
        ensure!(status.is_success(), "{address} answered {status}");
        Ok(())
    }
}
