//! The binary, as its users run it: beside real Redis and real Envoy.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

#[path = "../support/mod.rs"]
mod support;

mod commands;
mod input;
mod observing;
mod replicas;
mod through_envoy;
