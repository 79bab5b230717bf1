//! The Lua scripts, and how they are called. Each is the file of the same name under `scripts/`, with its
//! `--include` lines expanded by `build.rs`.

use std::sync::OnceLock;

use crate::algorithm::Kind;

macro_rules! script {
    ($name:literal) => {
        Script {
            source: include_str!(concat!(env!("OUT_DIR"), "/scripts/", $name, ".lua")),
            sha: OnceLock::new(),
        }
    };
}

/// Decides any batch.
pub static GENERAL: Script = script!("general");

static LEAN_FIXED_WINDOW: Script = script!("lean_fixed_window");
static LEAN_SLIDING_COUNTER: Script = script!("lean_sliding_counter");
static LEAN_BUCKET: Script = script!("lean_bucket");
pub static LEAN_CLASSIC: Script = script!("lean_classic");

pub static RESET: Script = script!("reset");
pub static HEARTBEAT: Script = script!("heartbeat");
pub static LOSS_CHECK: Script = script!("loss_check");
pub static OVERRIDES: Script = script!("overrides");

/// Returns the lean script for a kind of meter, if there is one.
pub fn lean(kind: Kind) -> Option<&'static Script> {
    match kind {
        Kind::FixedWindow => Some(&LEAN_FIXED_WINDOW),
        Kind::SlidingCounter => Some(&LEAN_SLIDING_COUNTER),
        Kind::Bucket => Some(&LEAN_BUCKET),
        _ => None,
    }
}

/// Makes a command that deletes a key. With a routing key, a proxy sends it to that key's server.
pub fn unlink(routing_key: Option<String>, key: &[u8]) -> redis::Cmd {
    let Some(routing_key) = routing_key else { return redis::Cmd::unlink(key) };
    let mut command = redis::cmd("EVAL");
    command.arg("return redis.call('UNLINK', KEYS[2])").arg(2).arg(routing_key).arg(key);
    command
}

pub struct Script {
    source: &'static str,
    sha: OnceLock<String>,
}

impl Script {
    /// Starts a command that runs the script. `with_source` uses `EVAL`, which also caches it on that node.
    pub fn command(&self, with_source: bool) -> redis::Cmd {
        let hash = || redis::Script::new(self.source).get_hash().to_owned();
        let mut command = redis::Cmd::with_capacity(64, 2048);
        match with_source {
            true => command.arg("EVAL").arg(self.source),
            false => command.arg("EVALSHA").arg(self.sha.get_or_init(hash)),
        };
        command
    }
}
