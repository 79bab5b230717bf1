//! The command line.

mod admin_client;
mod check;
mod descriptors;
mod manage;
mod output;
mod serve;
mod validate;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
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
    /// Make a call to a running server; exits 0 if allowed, 1 if denied, 2 on an error
    Check(check::Flags),
    /// Fill a descriptor's budgets again
    Reset(manage::ResetFlags),
    /// Set, list or remove one descriptor's own limit
    Override(manage::OverrideFlags),
}

pub fn run() -> ExitCode {
    let given = Command::command().mut_subcommand("serve", serve::with_variables).get_matches();
    let command = Command::from_arg_matches(&given).unwrap_or_else(|error| error.exit());
    let on_error = if matches!(command, Command::Check(_)) { 2 } else { 1 };
    execute(command).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(on_error)
    })
}

fn execute(command: Command) -> Result<ExitCode> {
    match command {
        Command::Serve(flags) => serve::run(*flags)?,
        Command::Validate { path } => validate::run(&path)?,
        Command::Example => output::print(include_str!("../config/starter.yaml"))?,
        Command::Check(flags) => return check::run(flags),
        Command::Reset(flags) => manage::reset(flags)?,
        Command::Override(flags) => manage::manage_override(flags)?,
    }
    Ok(ExitCode::SUCCESS)
}
