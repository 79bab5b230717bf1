//! The gRPC messages as proto3 JSON.

mod precheck;

use std::fmt::Display;

use prost::{Message, Name};
use prost_reflect::{DynamicMessage, SerializeOptions};
use tonic::Status;

use crate::proto::{self, descriptor};

pub fn decode<M: Name + Default>(json: &[u8]) -> Result<M, Status> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
    if json.len() > proto::CHECK_FIRST_ABOVE {
        precheck::precheck(json)?;
    }
    let mut text = serde_json::Deserializer::from_slice(json);
    let mut track = serde_path_to_error::Track::new();
    let tracked = serde_path_to_error::Deserializer::new(&mut text, &mut track);
    let message = DynamicMessage::deserialize(descriptor::<M>()?, tracked).map_err(|error| {
        match track.path() {
            path if path.iter().len() == 0 => invalid(error),
            path => invalid(format_args!("`{path}`: {error}")),
        }
    })?;
    text.end().map_err(invalid)?;
    let encoded = message.encode_to_vec();
    drop(message);
    proto::decode(encoded.into())
}

fn invalid(cause: impl Display) -> Status {
    Status::invalid_argument(format!("invalid JSON: {:.512}", cause.to_string()))
}

/// Encodes a message. Fields at their default are left out only in Envoy's, as in envoyproxy/ratelimit.
pub fn encode<M: Name>(message: &M) -> Result<Vec<u8>, Status> {
    let mut json = write(
        message,
        SerializeOptions::new().skip_default_fields(M::PACKAGE.starts_with("envoy")),
    )?;
    json.push('\n');
    Ok(json.into())
}

/// Encodes a message with the proto file's field names instead of camel case.
pub fn as_written(message: &impl Name) -> Result<String, Status> {
    write(message, SerializeOptions::new().use_proto_field_name(true))
}

fn write<M: Name>(message: &M, options: SerializeOptions) -> Result<String, Status> {
    let internal = |error: &dyn std::error::Error| Status::internal(error.to_string());
    let mut dynamic = DynamicMessage::new(descriptor::<M>()?);
    dynamic.transcode_from(message).map_err(|error| internal(&error))?;
    let mut json = Vec::new();
    let written =
        dynamic.serialize_with_options(&mut serde_json::Serializer::new(&mut json), &options);
    written.map_err(|error| internal(&error))?;
    String::from_utf8(json).map_err(|error| internal(&error))
}
