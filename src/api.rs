//! Turns wire messages into the limiter's types, and its decisions back.

mod deadline;
mod denial;
mod envoy;
mod grpc;
mod headers;
mod http;
mod intake;
mod json;
mod readiness;

#[cfg(test)]
mod tests;

pub use self::{
    grpc::GrpcApi,
    http::{HttpApi, Scrape},
    readiness::Readiness,
};
