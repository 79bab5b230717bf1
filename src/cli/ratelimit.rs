//! Starts drop-in mode, for `penstock ratelimit` or the binary under the name `ratelimit`.

#[cfg(test)]
mod tests;

use std::ffi::OsString;

use anyhow::{Result, anyhow};
use clap::{Args, FromArgMatches, builder::Resettable};

use super::serve;
use crate::{
    compat::{self, Environment, NativeFlags},
    server,
};

/// The Go service's variables may supply what these flags require, so `compat` checks that instead of clap.
const COMPLETED_BY_GO_VARIABLES: [&str; 7] = [
    "config",
    "tls_cert_file",
    "tls_key_file",
    "tls_client_ca_file",
    "tls_client_san",
    "xds_cert_file",
    "xds_key_file",
];

pub fn run(ignored: &[OsString]) -> Result<()> {
    let env = Environment::of_process();
    // With no arguments, the flags come from their `PENSTOCK_*` variables alone.
    let (flags, native) = parse(serve::with_variables(command()), &[])?;
    let _flush = compat::log_settings(&env, &native)?.init();
    if !ignored.is_empty() {
        tracing::warn!(count = ignored.len(), "command-line arguments are ignored in drop-in mode");
    }
    server::run(settings(&env, flags, &native)?)
}

fn command() -> clap::Command {
    let command = serve::Flags::augment_args(clap::Command::new("ratelimit")).no_binary_name(true);
    COMPLETED_BY_GO_VARIABLES.into_iter().fold(command, |command, id| {
        command.mut_arg(id, |flag| {
            flag.requires(Resettable::Reset).required_unless_present(Resettable::Reset)
        })
    })
}

fn parse(command: clap::Command, arguments: &[&str]) -> Result<(serve::Flags, NativeFlags)> {
    let matches = command.try_get_matches_from(arguments).map_err(|error| {
        // Keep only the first paragraph. The rest is about the command line, which this mode does not take.
        let text = error.to_string();
        let cause = text.split("\n\n").next().unwrap_or_default();
        anyhow!("{}", cause.trim_start_matches("error: "))
    })?;
    Ok((serve::Flags::from_arg_matches(&matches)?, NativeFlags::new(matches)))
}

fn settings(
    env: &Environment,
    flags: serve::Flags,
    native: &NativeFlags,
) -> Result<server::Settings> {
    let base = flags.into_settings(compat::default_redis_url(env, native)?)?;
    compat::settings(env, native, base)
}
