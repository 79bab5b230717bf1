//! Real processes for the end-to-end tests.

pub mod admin;
pub mod browser;
pub mod certificates;
pub mod client;
pub mod credentials;
pub mod direct;
pub mod drop_in;
pub mod envoy;
pub mod fleet;
pub mod gate_proxy;
pub mod load;
pub mod mode;
pub mod peers;
pub mod penstock;
pub mod postgres;
pub mod process;
pub mod proxy;
pub mod redis;
pub mod redis_proxy;
pub mod upstream;
pub mod webhook;
pub mod windows;

use std::path::{Path, PathBuf};

/// A file of the project.
pub fn project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}
