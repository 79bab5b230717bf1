//! What a call's headers say of its trace, in W3C's format or Zipkin's B3.
//!
//! B3 is parsed here because `opentelemetry-zipkin` ignores a sampling decision without ids, as in `b3: 0`.

use http::HeaderMap;
use opentelemetry::{
    Context,
    propagation::{Extractor, TextMapPropagator},
    trace::{SpanContext, TraceContextExt, TraceFlags, TraceState},
};
use opentelemetry_sdk::propagation::TraceContextPropagator;

#[derive(Debug, Default, PartialEq)]
pub struct TraceContext {
    pub parent: Option<Parent>,
    /// The caller's sampling decision, if it made one.
    pub sampled: Option<bool>,
}

/// The caller's span.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Parent {
    pub trace_id: u128,
    pub span_id: u64,
}

impl TraceContext {
    pub fn read(headers: &HeaderMap) -> Self {
        let text = |name| headers.get(name)?.to_str().ok();
        let from_b3_fields = || Self {
            parent: Parent::parse(text("x-b3-traceid"), text("x-b3-spanid")),
            sampled: text("x-b3-flags")
                .filter(|flags| *flags == "1")
                .or(text("x-b3-sampled"))
                .and_then(b3_choice),
        };
        let w3c = text("traceparent").and_then(Self::from_traceparent);
        w3c.or_else(|| text("b3").map(Self::from_b3)).unwrap_or_else(from_b3_fields)
    }

    fn from_traceparent(text: &str) -> Option<Self> {
        let context =
            TraceContextPropagator::new().extract_with_context(&Context::new(), &Traceparent(text));
        let span = context.span();
        let caller = Some(span.span_context()).filter(|caller| caller.is_valid())?;
        let parent = Parent {
            trace_id: u128::from_be_bytes(caller.trace_id().to_bytes()),
            span_id: u64::from_be_bytes(caller.span_id().to_bytes()),
        };
        Some(Self { parent: Some(parent), sampled: Some(caller.is_sampled()) })
    }

    /// Parses `TRACE-SPAN[-SAMPLED[-PARENT]]`, or the sampling decision alone.
    fn from_b3(text: &str) -> Self {
        let mut fields = text.split('-');
        let parent = Parent::parse(fields.next(), fields.next());
        Self { parent, sampled: b3_choice(fields.next().unwrap_or(text)) }
    }
}

/// Shows the propagator this header alone, so that a caller's `tracestate` is not copied into spans.
struct Traceparent<'h>(&'h str);

impl Extractor for Traceparent<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        (name == "traceparent").then_some(self.0)
    }

    fn keys(&self) -> Vec<&str> {
        vec!["traceparent"]
    }
}

impl Parent {
    pub fn into_context(self) -> Context {
        let (trace_id, span_id) = (self.trace_id.into(), self.span_id.into());
        let span = SpanContext::new(trace_id, span_id, TraceFlags::SAMPLED, true, TraceState::NONE);
        Context::new().with_remote_span_context(span)
    }

    /// B3 allows a trace id of half the length.
    fn parse(trace: Option<&str>, span: Option<&str>) -> Option<Self> {
        let trace_id = hexadecimal(trace, 32).or_else(|| hexadecimal(trace, 16))?;
        let span_id = hexadecimal(span, 16)? as u64;
        (trace_id != 0 && span_id != 0).then_some(Self { trace_id, span_id })
    }
}

fn hexadecimal(text: Option<&str>, digits: usize) -> Option<u128> {
    u128::from_str_radix(text.filter(|text| text.len() == digits)?, 16).ok()
}

fn b3_choice(text: &str) -> Option<bool> {
    match text {
        "1" | "d" | "true" => Some(true),
        "0" | "false" => Some(false),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_gives_the_parent_and_the_choice() {
        for (lines, has_parent, sampled) in [
            ("traceparent:00-TRACE-SPAN-01", true, Some(true)),
            ("traceparent:00-TRACE-SPAN-00 b3:1", true, Some(false)),
            ("traceparent:ff-TRACE-SPAN-01", false, None),
            ("b3:TRACE-SPAN-1-SPAN", true, Some(true)),
            ("b3:SHORT-SPAN-d", true, Some(true)),
            ("b3:TRACE-SPAN", true, None),
            ("b3:0", false, Some(false)),
            ("b3:junk", false, None),
            ("x-b3-traceid:TRACE x-b3-spanid:SPAN x-b3-sampled:1", true, Some(true)),
            ("x-b3-traceid:SHORT x-b3-spanid:SPAN x-b3-sampled:0", true, Some(false)),
            ("x-b3-traceid:TRACE x-b3-spanid:SPAN x-b3-flags:1", true, Some(true)),
            ("x-b3-traceid:TRACE", false, None),
        ] {
            let filled = lines
                .replace("TRACE", &format!("{:032x}", 7))
                .replace("SHORT", &format!("{:016x}", 7))
                .replace("SPAN", &format!("{:016x}", 9));
            let header = |line: &str| {
                let (name, value) = line.split_once(':').unwrap();
                (name.parse().unwrap(), value.parse().unwrap())
            };
            let parent = has_parent.then_some(Parent { trace_id: 7, span_id: 9 });
            let read = TraceContext::read(&filled.split(' ').map(header).collect());
            assert_eq!(read, TraceContext { parent, sampled }, "{lines}");
        }
    }
}
