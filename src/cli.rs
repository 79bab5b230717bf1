//! The command line.

mod serve;
mod validate;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use clap::{CommandFactory, FromArgMatches, Parser};

/// A global rate-limit service for Envoy and gRPC callers.
#[derive(Parser)]
#[command(name = "penstock", version)]
enum Command {
    /// Answer rate-limit calls under a policy
    Serve(Box<serve::Flags>),
    /// Check a policy, and say what is wrong and where
    Validate {
        /// A policy file, or a directory of them
        path: PathBuf,
    },
    /// Print a commented starter policy
    Example,
}

pub fn run() -> ExitCode {
    let given = Command::command().mut_subcommand("serve", serve::with_variables).get_matches();
    let result = match Command::from_arg_matches(&given).unwrap_or_else(|error| error.exit()) {
        Command::Serve(flags) => serve::run(*flags),
        Command::Validate { path } => validate::run(&path),
        Command::Example => print(include_str!("../config/starter.yaml")),
    };
    result.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Unlike `print!`, does not panic when the reader has gone.
fn print(text: &str) -> anyhow::Result<()> {
    Ok(io::stdout().write_all(text.as_bytes())?)
}
