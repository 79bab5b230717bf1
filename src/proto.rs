//! The wire messages, and their decoding within the input limits.

mod codec;
mod fields;
mod limits;
mod pool;

use std::sync::LazyLock;

use prost::Name;
use prost_reflect::{DescriptorPool, MessageDescriptor};
use tonic::Status;

pub use codec::{Codec, decode};
pub use fields::count_fields;
pub use generated::envoy::{
    config::core::v3::HeaderValue, extensions::common::ratelimit::v3 as common,
    service::ratelimit::v3 as rls,
};
pub use generated::{
    envoy::service::discovery::v3 as discovery, penstock::v1,
    ratelimit::config::ratelimit::v3::RateLimitConfig,
};
pub use limits::{
    CHECK_FIRST_ABOVE, ListLimit, MAX_DOMAIN_BYTES, OVERRIDES, check_counts, check_domain,
};
pub use pool::{PoolShare, UNPOOLED_BYTES, is_pool_refusal, take_from_pool};

pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// Larger than any message that an HTTP client can make Envoy send. If a client could get the rate-limit call
/// refused, Envoy would let its request through.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;
pub const MESSAGE_TOO_LARGE: &str = "a message has at most 4 MiB";

pub fn descriptor<M: Name>() -> Result<MessageDescriptor, Status> {
    static ALL: LazyLock<DescriptorPool> = LazyLock::new(|| {
        DescriptorPool::decode(DESCRIPTORS).expect("the build script wrote these descriptors")
    });
    let name = &M::full_name();
    ALL.get_message_by_name(name).ok_or_else(|| Status::internal(format!("no message {name}")))
}

#[allow(clippy::all, dead_code)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/server.rs"));
}
