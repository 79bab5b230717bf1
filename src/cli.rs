//! The command line.

mod adjust;
mod admin_client;
mod charges;
mod check;
mod credentials;
mod credits;
mod descriptors;
mod explain;
mod grant;
mod manage;
mod output;
mod prices;
mod ratelimit;
mod report;
mod serve;
mod simulate;
mod test;
mod top;
mod usage;
mod validate;

use std::{ffi::OsString, path::Path, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};

use crate::compat::Environment;

/// A global rate-limit service for Envoy and gRPC callers.
#[derive(Parser)]
#[command(name = "penstock", version)]
enum Command {
    /// Answer rate-limit calls under a policy
    Serve(Box<serve::Flags>),
    /// Run `ratelimit` if envoyproxy/ratelimit's variables are set, and `serve` otherwise
    Auto(Box<serve::Flags>),
    /// Check a policy, and say what is wrong and where
    Validate(validate::Flags),
    /// Run a policy's tests, without a server. Exits with 1 if one fails
    Test(test::Flags),
    /// Print a commented starter policy
    Example,
    /// Make a real call. Exits with 0 if it is allowed, 1 if it is denied, and 2 on an error
    Check(check::Flags),
    /// Say whether a call would be allowed, and why. This charges nothing
    Explain(explain::Flags),
    /// Replay a log under a policy, and report what it would deny
    Simulate(simulate::Flags),
    /// Show the replicas, the busiest rules, and the limits and callers with most denials
    Top(top::Flags),
    /// Forget what a caller has spent, and lift any block
    Reset(manage::ResetFlags),
    /// Give one caller another limit, or list, remove, export or import such overrides
    Override(manage::OverrideFlags),
    /// Report what each owner has used of the fixed windows in PostgreSQL
    Usage(usage::Flags),
    /// List the charges and adjustments behind a usage report
    Charges(charges::Flags),
    /// Correct what an owner has used of a fixed window in PostgreSQL
    Adjust(adjust::Flags),
    /// Add to one budget's limit until its window ends, or give it credit that lasts longer
    Grant(grant::Flags),
    /// List the grants of credit, and what is spent, expired and left of each
    Credits(credits::Flags),
    /// Make a price table from another product's prices
    #[command(subcommand)]
    Prices(prices::Command),
    /// Print the script that completes commands and flags in a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Run in place of envoyproxy/ratelimit, with its variables. A binary named `ratelimit` does this too
    Ratelimit {
        #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
        ignored: Vec<OsString>,
    },
}

fn read_command() -> Command {
    let mut arguments = std::env::args_os();
    if arguments.next().is_some_and(|name| Path::new(&name).ends_with("ratelimit")) {
        return Command::Ratelimit { ignored: arguments.collect() };
    }
    // Check this before parsing flags: with `PENSTOCK_XDS_ADDR` set, the image's `--config` is an error.
    let is_auto = std::env::args_os().nth(1).is_some_and(|word| word == "auto");
    if is_auto && !Environment::of_process().telltales().is_empty() {
        return Command::Ratelimit { ignored: Vec::new() };
    }
    let command = Command::command().mut_subcommand("serve", serve::with_variables);
    let given = command.mut_subcommand("auto", serve::with_variables).get_matches();
    Command::from_arg_matches(&given).unwrap_or_else(|error| error.exit())
}

pub fn run() -> ExitCode {
    let command = read_command();
    let on_error = if matches!(command, Command::Check(_)) { 2 } else { 1 };
    execute(command).unwrap_or_else(|error| {
        match error.downcast_ref() {
            Some(crate::policy::Problems(all)) => {
                all.iter().for_each(|problem| eprintln!("error: {problem}"))
            }
            None => eprintln!("error: {error:#}"),
        }
        ExitCode::from(on_error)
    })
}

fn execute(command: Command) -> Result<ExitCode> {
    match command {
        Command::Serve(flags) | Command::Auto(flags) => serve::run(*flags)?,
        Command::Validate(flags) => validate::run(flags)?,
        Command::Test(flags) => return test::run(flags),
        Command::Example => output::print(include_str!("../config/starter.yaml"))?,
        Command::Completions { shell } => print_completions(shell)?,
        Command::Check(flags) => return check::run(flags),
        Command::Ratelimit { ignored } => ratelimit::run(&ignored)?,
        Command::Explain(flags) => explain::run(flags)?,
        Command::Simulate(flags) => return simulate::run(flags),
        Command::Top(flags) => top::run(flags)?,
        Command::Usage(flags) => usage::run(flags)?,
        Command::Charges(flags) => charges::run(flags)?,
        Command::Adjust(flags) => adjust::run(flags)?,
        Command::Grant(flags) => grant::run(flags)?,
        Command::Credits(flags) => credits::run(flags)?,
        Command::Prices(command) => prices::run(command)?,
        Command::Reset(flags) => manage::reset(flags)?,
        Command::Override(flags) => manage::manage_override(flags)?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Writes to a buffer first, since `generate` panics on a closed pipe.
fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "penstock", &mut script);
    output::print(&String::from_utf8(script)?)
}
