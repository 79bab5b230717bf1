//! The gRPC and HTTP APIs. They turn wire messages into the limiter's requests, and decisions into replies.

mod admin;
mod bounded_body;
mod deadline;
mod denial;
mod direct;
pub mod envoy;
mod gate;
mod grpc;
mod headers;
mod http;
pub mod json;
mod listing;
mod origin;
mod permission;
mod readiness;
mod reply;
mod request;
mod router;

#[cfg(test)]
mod tests;

pub use self::{
    admin::{
        AdminApi, AdminAuth, Charge, Credit, LARGEST_PAGE, ReportPage, Usage, UsageOfValue,
        explain, shown_time, sort_overrides,
    },
    direct::read_entries,
    envoy::{DecidedCall, ResponseHook},
    grpc::GrpcApi,
    http::{HttpApi, Page, Pages, Scrape},
    readiness::{HealthRules, Readiness},
    reply::Reply,
};
