//! A span for each sampled call, in the caller's trace.

use bytes::Bytes;
use http::HeaderMap;
use tokio::sync::mpsc;

use super::trace_context::TraceContext;
use crate::{
    proto::otlp::{Attribute, Span, attribute::Value, span::Status},
    time::Clock,
};

/// Past this many unsent spans new ones are dropped.
const MAX_QUEUED_SPANS: usize = 4096;
const SERVER_KIND: i32 = 2;
const ERROR_CODE: i32 = 2;

pub struct Tracer {
    spans: mpsc::Sender<Span>,
    /// For calls whose headers make no choice.
    sample_ratio: f64,
    clock: Clock,
}

/// Sent when it is dropped, so that a call whose caller gave up shows too.
pub struct OpenSpan<'t> {
    tracer: &'t Tracer,
    span: Box<Span>,
}

impl Tracer {
    pub fn new(sample_ratio: f64) -> (Self, mpsc::Receiver<Span>) {
        let (spans, finished) = mpsc::channel(MAX_QUEUED_SPANS);
        (Self { spans, sample_ratio, clock: Clock::anchored() }, finished)
    }

    pub fn start(&self, name: &str, headers: &HeaderMap) -> Option<OpenSpan<'_>> {
        let TraceContext { parent, sampled } = TraceContext::read(headers);
        if !sampled.unwrap_or_else(|| fastrand::f64() < self.sample_ratio) {
            return None;
        }
        let trace_id = parent.map_or_else(|| fastrand::u128(1..), |parent| parent.trace_id);
        let span = Span {
            trace_id: Bytes::copy_from_slice(&trace_id.to_be_bytes()),
            span_id: Bytes::copy_from_slice(&fastrand::u64(1..).to_be_bytes()),
            parent_span_id: parent.iter().flat_map(|parent| parent.span_id.to_be_bytes()).collect(),
            name: name.to_owned(),
            kind: SERVER_KIND,
            start_time_unix_nano: 1000 * self.clock.now(),
            status: Some(Status { code: ERROR_CODE, message: "the caller gave up".into() }),
            ..Span::default()
        };
        Some(OpenSpan { tracer: self, span: Box::new(span) })
    }
}

impl OpenSpan<'_> {
    pub fn set(&mut self, key: &str, value: impl Into<String>) {
        self.span.attributes.push(attribute(key, value));
    }

    pub fn end(mut self, error: Option<String>) {
        self.span.status = error.map(|message| Status { code: ERROR_CODE, message });
    }
}

impl Drop for OpenSpan<'_> {
    fn drop(&mut self) {
        self.span.end_time_unix_nano = 1000 * self.tracer.clock.now();
        self.tracer.spans.try_send(std::mem::take(&mut self.span)).ok();
    }
}

pub(super) fn attribute(key: &str, value: impl Into<String>) -> Attribute {
    Attribute { key: key.to_owned(), value: Some(Value { string_value: Some(value.into()) }) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_past_the_queue_are_dropped() {
        let (tracer, finished) = Tracer::new(1.0);
        for _ in 0..2 * MAX_QUEUED_SPANS {
            tracer.start("call", &HeaderMap::new()).unwrap().end(None);
        }
        assert_eq!(finished.len(), MAX_QUEUED_SPANS);
    }
}
