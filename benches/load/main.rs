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
    pub mod proxy;
    pub mod redis;
    pub mod windows;
}

mod figures;
mod scenarios;
mod stage;
mod wire;

use std::{fs, num::NonZeroUsize, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use self::{
    figures::{Figures, Row},
    scenarios::Scenario,
    stage::{Contender, Stage},
    wire::{Client, Pace},
};

const CONNECTIONS: usize = 4;

#[derive(Parser)]
struct Flags {
    /// The scenarios to run [default: all]
    names: Vec<String>,
    /// Also measures this other Penstock binary, and prints the ratio of the rates
    #[arg(long, value_name = "PATH", conflicts_with = "address")]
    baseline: Option<PathBuf>,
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
    rounds: NonZeroUsize,
    #[arg(long, default_value = "3")]
    seconds: f64,
    /// Calls a second in `busy-rate`
    #[arg(long, default_value = "30000")]
    busy_rate: f64,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

impl Flags {
    fn contenders(&self) -> Result<Vec<Contender>> {
        if let Some(address) = self.address.clone() {
            return Ok(vec![Contender::Running { address, pid: self.pid }]);
        }
        let mut contenders = vec![Contender::Penstock];
        if let Some(path) = &self.baseline {
            // A server runs in a directory of its own, where a relative path would be lost.
            let binary = fs::canonicalize(path)
                .with_context(|| format!("--baseline names {}", path.display()))?;
            ensure!(binary.is_file(), "--baseline names {}, which is not a file", path.display());
            contenders.push(Contender::Baseline { binary });
        }
        contenders.extend(self.peer.clone().map(|command| Contender::Peer { command }));
        Ok(contenders)
    }

    fn scenarios(&self) -> Result<Vec<Scenario>> {
        let mut scenarios = scenarios::all(self.busy_rate);
        let known: Vec<_> = scenarios.iter().map(|scenario| scenario.name).collect();
        let all_known = self.names.iter().all(|name| known.contains(&name.as_str()));
        ensure!(all_known, "the scenarios are {}", known.join(", "));
        if !self.names.is_empty() {
            scenarios.retain(|scenario| self.names.iter().any(|name| name == scenario.name));
        }
        Ok(scenarios)
    }
}

struct Run<'a> {
    scenario: &'a Scenario,
    contender: &'a Contender,
    row: Row,
}

fn main() -> Result<()> {
    let flags = Flags::parse();
    let contenders = flags.contenders()?;
    let scenarios = flags.scenarios()?;
    let mut runs = Vec::new();
    for scenario in &scenarios {
        for contender in contenders.iter().filter(|contender| contender.can_run(scenario)) {
            let row =
                Row { scenario: scenario.name, service: contender.name(), rounds: Vec::new() };
            runs.push(Run { scenario, contender, row });
        }
    }

    // Round by round, so that a slow spell of the machine falls on every contender.
    let time = Duration::from_secs_f64(flags.seconds);
    for round in 1..=flags.rounds.get() {
        eprintln!("round {round} of {}", flags.rounds);
        for Run { scenario, contender, row } in &mut runs {
            let figures = measure(contender, scenario, time)
                .with_context(|| format!("{} in {}", row.service, row.scenario))?;
            row.rounds.push(figures);
        }
    }

    let rows: Vec<_> = runs.into_iter().map(|run| run.row).collect();
    figures::print_medians(&rows);
    if let Some(baseline) = contenders.iter().find(|one| matches!(one, Contender::Baseline { .. }))
    {
        println!();
        figures::print_ratios(&rows, Contender::Penstock.name(), baseline.name());
    }
    Ok(())
}

fn measure(contender: &Contender, scenario: &Scenario, time: Duration) -> Result<Figures> {
    let stage = Stage::set(contender, scenario);
    let address = &stage.service.address;
    let messages = scenario.messages();
    if scenario.prefill > 0 {
        let patience = Duration::from_mins(10);
        Client::connect(address, 2)?.run(&messages, Pace::Closed(2), patience, scenario.prefill)?;
    }
    let mut client = Client::connect(address, CONNECTIONS)?;
    client.run(&messages, scenario.pace, time / 2, u64::MAX)?;

    let before = stage.usage();
    let started = support::process::now();
    let mut tally = client.run(&messages, scenario.pace, time, u64::MAX)?;
    let seconds = started.elapsed().as_secs_f64();
    let after = stage.usage();
    // Before the scrape, whose page is large in a large policy.
    let server_megabytes = stage.service.peak_megabytes().unwrap_or(f64::NAN);

    let calls = tally.latencies.len();
    let failures = stage.service.store_failures();
    ensure!(tally.faulty == 0 && failures == 0.0, "some answers were degraded or missing");
    let expected = if scenario.keys == ["denied"] { calls } else { 0 };
    ensure!(tally.denied as usize == expected, "{} of {calls} calls were denied", tally.denied);
    ensure!(stage.redis_total("expired_keys") == 0.0, "budgets expired during the run");

    tally.latencies.sort_unstable();
    let calls = calls as f64;
    let millis_at = |share: f64| tally.latencies[(share * calls) as usize].as_secs_f64() * 1e3;
    Ok(Figures {
        decisions_a_second: calls / seconds,
        p50_millis: millis_at(0.5),
        p99_millis: millis_at(0.99),
        p999_millis: millis_at(0.999),
        server_micros: (after.server_micros - before.server_micros) / calls,
        redis_micros: (after.redis_micros - before.redis_micros) / calls,
        redis_commands: (after.redis_commands - before.redis_commands) / calls,
        server_megabytes,
    })
}
