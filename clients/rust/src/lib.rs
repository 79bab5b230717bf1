#![doc = include_str!("../README.md")]

mod backoff;
mod builder;
mod call;
mod check;
mod client;
mod decision;
mod error;
mod layer;
mod pending;
mod replicas;
mod reservation;
mod retry_budget;
mod settles;
mod warnings;

#[allow(clippy::all, missing_docs, reason = "generated")]
mod wire {
    tonic::include_proto!("penstock.v1");
}

pub use tonic::transport::{Certificate, ClientTlsConfig, Identity};

pub use self::{
    builder::{Builder, WhenAway},
    call::{Call, Usage},
    client::Client,
    decision::{Decision, LimitStatus},
    error::Error,
    layer::{Limit, LimitLayer},
    reservation::{Reservation, SettleState},
    retry_budget::RetryBudget,
};
