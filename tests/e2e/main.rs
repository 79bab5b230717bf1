//! The binary, as its users run it: beside real Redis and real Envoy.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

#[path = "../support/mod.rs"]
mod support;

mod auditing;
mod billing;
mod blocks;
mod bounds;
mod callers;
mod certificates;
mod cluster;
mod commands;
mod control_planes;
mod denial_bodies;
mod deploying;
mod differential;
mod drop_in;
mod exactly_once;
mod fault_run;
mod full_store;
mod gate;
mod gate_defaults;
mod granting;
mod importing;
mod input;
mod inspecting;
mod large_calls;
mod ledger;
mod llm_gateway;
mod losses;
mod metering;
mod migrating;
mod observing;
mod openapi;
mod operating;
mod outages;
mod overload;
mod override_migration;
mod overrides_by_owner;
mod packages;
mod policy_tests;
mod postgres;
mod proxies;
mod refusals;
mod regions;
mod reloads;
mod replicas;
mod rollouts;
mod rust_client;
mod safe_defaults;
mod secrets;
mod security;
mod settling;
mod shadows;
mod sharing;
mod shipped_files;
mod simulating;
mod slow_store;
mod status_page;
mod stores;
mod summaries;
mod through_envoy;
mod traces;
mod upgrades;
mod validating;
