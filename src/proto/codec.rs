//! A protobuf codec for tonic. Its errors say what is wrong with a message, and its buffers start at the size
//! of a typical call.

use std::marker::PhantomData;

use bytes::{Buf, Bytes};
use prost::{Message, Name};
use tonic::{
    Status,
    codec::{BufferSettings, DecodeBuf},
};
use tonic_prost::ProstEncoder;

use super::{
    limits::{CHECK_FIRST_ABOVE, check_protobuf},
    pool::pooled,
};

/// Decodes a message within the input limits.
pub fn decode<M: Name + Default>(mut message: Bytes) -> Result<M, Status> {
    if message.len() > CHECK_FIRST_ABOVE {
        let entries = check_protobuf(M::NAME, &message)?;
        // Policy updates bypass the memory pool, so that callers cannot block them by exhausting it.
        if M::NAME != "DiscoveryResponse" {
            message = pooled(message, entries)?;
        }
    }
    M::decode(message).map_err(|error| Status::invalid_argument(error.to_string()))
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
        decode(buffer.copy_to_bytes(buffer.remaining())).map(Some)
    }

    fn buffer_settings(&self) -> BufferSettings {
        buffers()
    }
}
