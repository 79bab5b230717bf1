//! `penstock ratelimit`, and the binary under the name `ratelimit`.

use std::ffi::OsString;

use anyhow::Result;
use clap::{Args, FromArgMatches};

use super::serve;
use crate::{
    compat::{self, Environment},
    server,
};

pub fn run(stray: &[OsString]) -> Result<()> {
    let env = Environment::of_process();
    let command =
        serve::with_variables(serve::Flags::augment_args(clap::Command::new("ratelimit")));
    let given = command.no_binary_name(true).try_get_matches_from(compat::native_flags(&env)?);
    let given = given.map_err(|error| {
        let text = error.to_string();
        anyhow::anyhow!(
            "{}",
            text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ")
        )
    })?;
    let flags = serve::Flags::from_arg_matches(&given)?;
    let _flush = flags.start_logging();
    if !stray.is_empty() {
        tracing::warn!(count = stray.len(), "command-line arguments are ignored in drop-in mode");
    }
    let mut settings = flags.into_settings()?;
    compat::adapt(&env, &mut settings)?;
    server::run(settings)
}
