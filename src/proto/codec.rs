//! Protobuf for tonic, with statuses that name the fault and no buffers larger than a usual call.

use std::marker::PhantomData;

use bytes::{Buf, Bytes};
use prost::{Message, Name};
use serde::de::IgnoredAny;
use tonic::{
    Status,
    codec::{BufferSettings, DecodeBuf},
};
use tonic_prost::ProstEncoder;

const MAX_DESCRIPTORS: usize = 1024;
const MAX_ENTRIES: usize = 64;

/// Empty descriptors take two bytes on the wire and forty times that in memory, so in a message
/// longer than this they are counted before they are built.
const COUNT_FIRST_ABOVE: usize = 16 << 10;

/// Takes each descriptor's number of entries.
pub fn check_counts(mut entries: impl ExactSizeIterator<Item = usize>) -> Result<(), Status> {
    if entries.len() > MAX_DESCRIPTORS {
        let cause = format!("a call has at most {MAX_DESCRIPTORS} descriptors");
        return Err(Status::invalid_argument(cause));
    }
    if entries.any(|count| count > MAX_ENTRIES) {
        let cause = format!("a descriptor has at most {MAX_ENTRIES} entries");
        return Err(Status::invalid_argument(cause));
    }
    Ok(())
}

/// A request with nothing kept of it but the length of its lists.
#[derive(Message)]
pub struct Outline {
    #[prost(message, repeated, tag = "2")]
    descriptors: Vec<DescriptorOutline>,
}

#[derive(Message)]
struct DescriptorOutline {
    #[prost(message, repeated, tag = "1")]
    entries: Vec<()>,
}

#[derive(Message)]
struct Tally {
    #[prost(message, repeated, tag = "2")]
    descriptors: Vec<()>,
}

#[derive(serde::Deserialize)]
struct JsonOutline<Descriptor> {
    descriptors: Vec<Descriptor>,
}

#[derive(serde::Deserialize)]
struct JsonDescriptorOutline {
    entries: Option<Vec<IgnoredAny>>,
}

impl Outline {
    fn check_protobuf(message: &Bytes) -> Result<(), Status> {
        if message.len() <= COUNT_FIRST_ABOVE {
            return Ok(());
        }
        let tally = Tally::decode(&message[..]).map_err(malformed)?;
        check_counts(tally.descriptors.iter().map(|()| 0))?;
        let Ok(outline) = Self::decode(&message[..]) else { return Ok(()) };
        check_counts(outline.descriptors.iter().map(|descriptor| descriptor.entries.len()))
    }

    pub fn check_json(message: &[u8]) -> Result<(), Status> {
        if message.len() <= COUNT_FIRST_ABOVE {
            return Ok(());
        }
        if let Ok(tally) = serde_json::from_slice::<JsonOutline<IgnoredAny>>(message) {
            check_counts(tally.descriptors.iter().map(|_| 0))?;
        }
        let outline = serde_json::from_slice::<JsonOutline<JsonDescriptorOutline>>(message);
        let descriptors = outline.map(|outline| outline.descriptors).unwrap_or_default();
        check_counts(descriptors.iter().map(|one| one.entries.as_ref().map_or(0, Vec::len)))
    }
}

fn malformed(error: prost::DecodeError) -> Status {
    Status::invalid_argument(error.to_string())
}

fn buffers() -> BufferSettings {
    BufferSettings::new(512, 32 << 10)
}

pub struct Codec<Reply, Request>(PhantomData<(Reply, Request)>);

impl<Reply, Request> Default for Codec<Reply, Request> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Reply, Request> tonic::codec::Codec for Codec<Reply, Request>
where
    Reply: Message + 'static,
    Request: Name + Default + 'static,
{
    type Encode = Reply;
    type Decode = Request;
    type Encoder = ProstEncoder<Reply>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(buffers())
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<Reply, Request: Name + Default> tonic::codec::Decoder for Codec<Reply, Request> {
    type Item = Request;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Request>, Status> {
        let message = buffer.copy_to_bytes(buffer.remaining());
        if ["RateLimitRequest", "CheckRequest"].contains(&Request::NAME) {
            Outline::check_protobuf(&message)?;
        }
        Request::decode(message).map(Some).map_err(malformed)
    }

    fn buffer_settings(&self) -> BufferSettings {
        buffers()
    }
}
