//! A span for each sampled call, in the caller's trace.

use http::HeaderMap;
use opentelemetry::{
    Context, KeyValue,
    trace::{Span as _, SpanBuilder, SpanKind, Status},
};
use opentelemetry_sdk::trace::{SdkTracer, Span};

use super::{
    span_queue::SpanQueue,
    trace_context::{Parent, TraceContext},
};

pub struct Tracer {
    sdk: SdkTracer,
    /// The share of calls to sample among those whose headers have no sampling decision.
    sample_ratio: f64,
}

/// A span in progress. It is sent even if it is dropped, so a call whose caller gave up is traced too. It is
/// boxed so that calls without a span do not carry room for one.
pub struct OpenSpan(Box<Span>);

impl Tracer {
    pub fn new(sample_ratio: f64) -> (Self, SpanQueue) {
        let (sdk, finished) = SpanQueue::new();
        (Self { sdk, sample_ratio }, finished)
    }

    pub fn start(&self, name: &str, headers: &HeaderMap) -> Option<OpenSpan> {
        let TraceContext { parent, sampled } = TraceContext::read(headers);
        // The SDK's samplers cannot see a B3 parent without a decision, or the reverse, so sample here.
        if !sampled.unwrap_or_else(|| fastrand::f64() < self.sample_ratio) {
            return None;
        }
        let context = parent.map_or_else(Context::new, Parent::into_context);
        let span = SpanBuilder::from_name(name.to_owned()).with_kind(SpanKind::Server);
        Some(OpenSpan(Box::new(span.start_with_context(&self.sdk, &context))))
    }
}

impl OpenSpan {
    pub fn set(&mut self, key: &'static str, value: impl Into<String>) {
        self.0.set_attribute(KeyValue::new(key, value.into()));
    }

    pub fn end(mut self, error: Option<String>) {
        self.0.set_status(error.map_or(Status::Unset, Status::error));
        self.0.end();
    }
}

impl Drop for OpenSpan {
    fn drop(&mut self) {
        // This does nothing to a span that has ended.
        self.0.set_status(Status::error("the caller gave up"));
    }
}

#[cfg(test)]
mod tests {
    use tokio_util::sync::CancellationToken;

    use super::*;
    use crate::telemetry::span_queue::MAX_QUEUED_SPANS;

    #[tokio::test]
    async fn spans_past_the_queue_are_dropped() {
        let ((tracer, mut queue), stop) = (Tracer::new(1.0), CancellationToken::new());
        let call = || tracer.start("call", &HeaderMap::new()).unwrap().end(None);
        call();
        let in_flight = queue.next(&stop).await;
        (0..2 * MAX_QUEUED_SPANS).for_each(|_| call());
        drop(in_flight);
        stop.cancel();
        let mut finished = Vec::new();
        while let Some(batch) = queue.next(&stop).await {
            finished.extend(batch.spans);
        }
        assert_eq!(finished.len(), MAX_QUEUED_SPANS);
    }

    #[tokio::test]
    async fn a_span_tells_whether_its_call_failed_or_was_given_up() {
        let ((tracer, mut queue), stop) = (Tracer::new(1.0), CancellationToken::new());
        let start = || tracer.start("call", &HeaderMap::new()).unwrap();
        start().end(None);
        start().end(Some("refused".into()));
        drop(start());
        stop.cancel();
        let mut statuses = Vec::new();
        while let Some(batch) = queue.next(&stop).await {
            statuses.extend(batch.spans.into_iter().map(|span| span.status));
        }
        let errors = ["refused", "the caller gave up"].map(Status::error);
        assert_eq!(statuses, [&[Status::Unset], &errors[..]].concat());
    }
}
