//! Sends spans to an OpenTelemetry collector.
//!
//! `opentelemetry-otlp` is not used, as it cannot do what docs/metrics.md promises. It caps a collector's
//! requested wait at 30 s, drops a batch when a broken gRPC connection shows as `UNKNOWN`, and cannot be told
//! of a drain. Its errors are only text, so these retries cannot be wrapped around it either.

mod client;
mod failure;

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};
use opentelemetry::KeyValue;
use opentelemetry_proto::{
    tonic::{collector::trace::v1::ExportTraceServiceRequest, trace::v1::Status},
    transform::trace::tonic::group_spans_by_resource_and_scope,
};
use opentelemetry_sdk::{Resource, trace::SpanData};
use percent_encoding::percent_decode_str;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use url::Url;

use self::{
    client::Client,
    failure::{Failure, Retry},
};
use super::span_queue::SpanQueue;
use crate::{time, tls::ClientTls};

const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// A batch is dropped after this long, so that newer spans get their turn.
const MAX_RETRY_TIME: Duration = Duration::from_mins(1);
/// The longest wait that a collector can ask for, so that a wrong one does not end tracing for good.
const MAX_THROTTLE: Duration = Duration::from_mins(5);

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
    /// Over HTTP, spans go to `/v1/traces` under a base URL. A URL that already ends with that is kept.
    pub fn traces_url(mut base: Url, protocol: OtlpProtocol) -> Url {
        if matches!(protocol, OtlpProtocol::Http) {
            let path = base.path().trim_end_matches('/').trim_end_matches("/v1/traces");
            base.set_path(&format!("{path}/v1/traces"));
        }
        base
    }

    /// Reads `NAME=VALUE,...` with percent-encoded values. The error does not quote them: they may be secrets.
    pub fn parse_headers(list: &str) -> Result<HeaderMap, &'static str> {
        let header = |pair: &str| {
            let (name, value) = pair.split_once('=')?;
            let value: Vec<u8> = percent_decode_str(value.trim()).collect();
            Some((name.trim().parse::<HeaderName>().ok()?, HeaderValue::from_bytes(&value).ok()?))
        };
        list.split(',').map(header).collect::<Option<_>>().ok_or("must be a list of NAME=VALUE")
    }

    /// Runs until `stop`, and then sends what is left if the collector takes it at once.
    ///
    /// It holds one batch at a time. While that is retried, new spans wait in `finished`.
    pub async fn export(self, mut finished: SpanQueue, stop: CancellationToken) {
        let mut client = Client::new(&self);
        let mut is_dropping = false;
        while let Some(mut batch) = finished.next(&stop).await {
            let request = self.request(std::mem::take(&mut batch.spans));
            let Err(failure) = send_with_retries(&mut client, &request, &stop).await else {
                is_dropping = false;
                continue;
            };
            if !std::mem::replace(&mut is_dropping, true) {
                tracing::warn!(error = format!("{:#}", failure.cause), "traces are being dropped");
            }
            // When stopping, give up: a collector that is down or overloaded would refuse the rest too.
            if stop.is_cancelled() && failure.retry != Retry::Never {
                return;
            }
        }
    }

    fn request(&self, spans: Vec<SpanData>) -> ExportTraceServiceRequest {
        let attributes =
            self.resource.iter().cloned().map(|(key, value)| KeyValue::new(key, value));
        let resource = Resource::builder_empty().with_attributes(attributes).build();
        let mut resource_spans = group_spans_by_resource_and_scope(spans, &(&resource).into());
        // An empty status means the same as none, so it is left out.
        for scope in resource_spans.iter_mut().flat_map(|resource| &mut resource.scope_spans) {
            for span in &mut scope.spans {
                span.status.take_if(|status| *status == Status::default());
            }
        }
        ExportTraceServiceRequest { resource_spans }
    }
}

/// Returns the last failure if the batch is given up. `stop` cuts a backoff short for one last
/// attempt, but no attempt is made during a wait that the collector asked for.
async fn send_with_retries(
    client: &mut Client,
    batch: &ExportTraceServiceRequest,
    stop: &CancellationToken,
) -> Result<(), Failure> {
    let started = time::now();
    let mut backoff = FIRST_BACKOFF;
    loop {
        let is_last_attempt = stop.is_cancelled();
        let Err(failure) = client.send(batch).await else { return Ok(()) };
        // The jitter keeps replicas from coming back to a collector all at once.
        let jittered = backoff.mul_f64(0.5 + fastrand::f64() / 2.0);
        let wait = match failure.retry {
            _ if is_last_attempt => return Err(failure),
            Retry::Never => return Err(failure),
            Retry::WithBackoff => jittered,
            Retry::After(asked) => asked.clamp(jittered, MAX_THROTTLE),
        };
        tracing::debug!(error = format!("{:#}", failure.cause), ?wait, "traces will be sent again");
        let was_cut_short = stop.run_until_cancelled(sleep(wait)).await.is_none();
        let is_throttled = was_cut_short && failure.retry != Retry::WithBackoff;
        if is_throttled || time::now() - started > MAX_RETRY_TIME {
            return Err(failure);
        }
        backoff = MAX_BACKOFF.min(2 * backoff);
    }
}
