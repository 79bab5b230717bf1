//! Scripts, and how they are called. The decision script is in `variant.rs`.

use std::{borrow::Cow, sync::OnceLock};

pub static RESET: Script =
    Script::new(concat!(include_str!("lua/clock.lua"), include_str!("lua/reset.lua")));
pub static HEARTBEAT: Script =
    Script::new(concat!(include_str!("lua/clock.lua"), include_str!("lua/heartbeat.lua")));
pub static BEAT: Script =
    Script::new(concat!(include_str!("lua/clock.lua"), include_str!("lua/beat.lua")));
pub static OVERRIDES: Script = Script::new(include_str!("lua/overrides.lua"));

/// Removes a key, on the server that a proxy would send `routing_key` to.
pub fn unlink(routing_key: Option<String>, key: &[u8]) -> redis::Cmd {
    let Some(routing_key) = routing_key else { return redis::Cmd::unlink(key) };
    let mut command = redis::cmd("EVAL");
    command.arg("return redis.call('UNLINK', KEYS[2])").arg(2).arg(routing_key).arg(key);
    command
}

pub struct Script {
    source: Cow<'static, str>,
    sha: OnceLock<String>,
}

impl Script {
    const fn new(source: &'static str) -> Self {
        Self { source: Cow::Borrowed(source), sha: OnceLock::new() }
    }

    pub fn joined(source: String) -> Self {
        Self { source: source.into(), sha: OnceLock::new() }
    }

    /// The start of a call. `EVAL` also loads the script, on just the node that lacks it.
    pub fn command(&self, with_source: bool) -> redis::Cmd {
        let hash = || redis::Script::new(&self.source).get_hash().to_owned();
        let mut command = redis::Cmd::with_capacity(64, 2048);
        match with_source {
            true => command.arg("EVAL").arg(&*self.source),
            false => command.arg("EVALSHA").arg(self.sha.get_or_init(hash)),
        };
        command
    }
}
