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
    /// Be `ratelimit` if the variables of envoyproxy/ratelimit are set, and `serve` otherwise
    Auto(Box<serve::Flags>),
    /// Check a policy, and say what is wrong and where
    Validate(validate::Flags),
    /// Run timelines of calls against a policy, on a virtual clock; exits 1 if one goes otherwise
    Test(test::Flags),
    /// Print a commented starter policy
    Example,
    /// Make a call to a running server; exits 0 if allowed, 1 if denied, 2 on an error
    Check(check::Flags),
    /// Say which rule and limits a call meets, or why it meets none; charges nothing
    Explain(explain::Flags),
    /// Replay traffic under a policy, on a virtual clock
    Simulate(simulate::Flags),
    /// Show the most denied and the busiest callers, and those that match no rule
    Top(top::Flags),
    /// Fill a descriptor's budgets again
    Reset(manage::ResetFlags),
    /// Set, list, remove, export or import descriptors' own limits
    Override(manage::OverrideFlags),
    /// Report what each owner has used of the fixed windows in PostgreSQL
    Usage(usage::Flags),
    /// List the charges and adjustments that make up that usage
    Charges(charges::Flags),
    /// Correct what one of those windows has used
    Adjust(adjust::Flags),
    /// Add to one budget's limit until its window ends, or give it credit that lasts longer
    Grant(grant::Flags),
    /// List the grants of credit, and what is spent, expired and left of each
    Credits(credits::Flags),
    /// Make a price table
    #[command(subcommand)]
    Prices(prices::Command),
    /// Print the script that completes commands and flags in a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Run in the place of envoyproxy/ratelimit, on its variables; so does the name `ratelimit`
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
