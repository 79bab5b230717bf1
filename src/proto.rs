//! The wire messages, and their decoding within the input limits.

mod codec;

pub use codec::{Codec, Outline, check_counts};
pub use generated::envoy::{
    config::core::v3::HeaderValue, extensions::common::ratelimit::v3 as common,
    service::ratelimit::v3 as rls,
};
pub use generated::{
    envoy::service::discovery::v3 as discovery, opentelemetry::proto::collector::trace::v1 as otlp,
    penstock::v1, ratelimit::config::ratelimit::v3::RateLimitConfig,
};

pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// Above anything that an HTTP client can make Envoy send: a refused call is an allowed request.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;
pub const MESSAGE_TOO_LARGE: &str = "a message has at most 4 MiB";

#[allow(clippy::all, dead_code)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/server.rs"));
}
