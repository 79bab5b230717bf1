//! Loads Penstock, and any other `RateLimitService`, and reports what a decision costs.
//! See docs/performance.md.

#![allow(clippy::unwrap_used, reason = "a run that cannot be set up has nothing to report")]

#[allow(dead_code, unused_imports, reason = "shared with the tests, which use the rest")]
#[path = "../../tests/support"]
mod support {
    pub mod client;
    pub mod fleet;
    pub mod penstock;
    pub mod process;
    pub mod redis;
    pub mod windows;
}

mod scenarios;
mod stage;
mod wire;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use self::{
    scenarios::Scenario,
    stage::{Contender, Stage},
    wire::{Client, Pace},
};

const CONNECTIONS: usize = 4;
const COLUMNS: [&str; 8] = [
    "Decisions/s",
    "p50 ms",
    "p99 ms",
    "p99.9 ms",
    "Server µs",
    "Redis µs",
    "Redis commands",
    "Server MB",
];

#[derive(Parser)]
struct Flags {
    /// The scenarios to run [default: all]
    names: Vec<String>,
    /// Starts a peer with this command, in which {port}, {spare_port} and {redis} are filled in
    #[arg(long, value_name = "COMMAND")]
    peer: Option<String>,
    /// Loads this running service alone
    #[arg(long, value_name = "HOST:PORT")]
    address: Option<String>,
    /// Its process, for CPU and memory
    #[arg(long, requires = "address")]
    pid: Option<u32>,
    #[arg(long, default_value = "3")]
    rounds: usize,
    #[arg(long, default_value = "3")]
    seconds: f64,
    /// Calls a second in `busy-rate`
    #[arg(long, default_value = "30000")]
    busy_rate: f64,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let flags = Flags::parse();
    let contenders = match (&flags.address, &flags.peer) {
        (Some(address), _) => vec![("service", Contender::Running(address.clone(), flags.pid))],
        (_, Some(line)) => {
            vec![("Penstock", Contender::Penstock), ("peer", Contender::Peer(line.clone()))]
        }
        _ => vec![("Penstock", Contender::Penstock)],
    };
    let mut scenarios = scenarios::all(flags.busy_rate);
    let known: Vec<_> = scenarios.iter().map(|scenario| scenario.name).collect();
    ensure!(
        flags.names.iter().all(|name| known.contains(&&**name)),
        "the scenarios are {}",
        known.join(", ")
    );
    scenarios.retain(|scenario| {
        flags.names.is_empty() || flags.names.iter().any(|name| name == scenario.name)
    });
    let pairs = scenarios
        .iter()
        .flat_map(|scenario| contenders.iter().map(move |(name, one)| (scenario, name, one)));
    let runs: Vec<_> = pairs
        .filter(|(scenario, _, one)| scenario.for_peers || matches!(one, Contender::Penstock))
        .collect();

    // Round by round, so that a slow spell of the machine falls on every contender.
    let mut figures = vec![Vec::new(); runs.len()];
    for round in 1..=flags.rounds {
        eprintln!("round {round} of {}", flags.rounds);
        for ((scenario, name, contender), own) in runs.iter().zip(&mut figures) {
            let time = Duration::from_secs_f64(flags.seconds);
            own.push(
                measure(contender, scenario, time)
                    .with_context(|| format!("{name} in {}", scenario.name))?,
            );
        }
    }
    println!(
        "| Scenario | Service | {} |\n|---|---|{}",
        COLUMNS.join(" | "),
        "--:|".repeat(COLUMNS.len())
    );
    for ((scenario, name, _), rounds) in runs.iter().zip(figures) {
        let cells = [0, 2, 2, 2, 1, 2, 4, 0].into_iter().enumerate().map(|(column, decimals)| {
            let mut values: Vec<f64> = rounds.iter().map(|round| round[column]).collect();
            values.sort_by(f64::total_cmp);
            format!("{:.decimals$}", values[values.len() / 2] + 0.0)
        });
        println!("| `{}` | {name} | {} |", scenario.name, cells.collect::<Vec<_>>().join(" | "));
    }
    Ok(())
}

/// One figure for each of [`COLUMNS`].
fn measure(contender: &Contender, scenario: &Scenario, time: Duration) -> Result<[f64; 8]> {
    let (stage, messages) = (Stage::set(contender, scenario), scenario.messages());
    if scenario.prefill > 0 {
        Client::connect(&stage.address, 2)?.run(
            &messages,
            Pace::Closed(2),
            Duration::from_mins(10),
            scenario.prefill,
        )?;
    }
    let mut client = Client::connect(&stage.address, CONNECTIONS)?;
    client.run(&messages, scenario.pace, time / 2, u64::MAX)?;

    let (before, started) = (stage.used(), support::process::now());
    let mut tally = client.run(&messages, scenario.pace, time, u64::MAX)?;
    let (seconds, after, calls) =
        (started.elapsed().as_secs_f64(), stage.used(), tally.latencies.len());

    // Before the scrape, whose page is large in a large policy.
    let megabytes = stage.peak_megabytes().unwrap_or(f64::NAN);
    let failures =
        stage.penstock.as_ref().map_or(0.0, |own| own.metric("penstock_store_failures_total"));
    ensure!(tally.faulty == 0 && failures == 0.0, "some answers were degraded or missing");
    let expected = if scenario.keys == ["denied"] { calls } else { 0 };
    ensure!(tally.denied as usize == expected, "{} of {calls} calls were denied", tally.denied);
    ensure!(stage.redis_total("expired_keys") == 0.0, "budgets expired during the run");

    tally.latencies.sort_unstable();
    let [p50, p99, p999] = [0.5, 0.99, 0.999]
        .map(|share| tally.latencies[(share * calls as f64) as usize].as_secs_f64() * 1e3);
    let [server, redis, commands] =
        [0, 1, 2].map(|index| (after[index] - before[index]) / calls as f64);
    Ok([calls as f64 / seconds, p50, p99, p999, server, redis, commands, megabytes])
}
