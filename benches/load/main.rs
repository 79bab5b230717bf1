//! Loads Penstock, and any other `RateLimitService`, and reports what a decision costs.
//! See docs/performance.md.

#![allow(clippy::unwrap_used, reason = "a run that cannot be set up has nothing to report")]

#[allow(dead_code, unused_imports, reason = "shared with the tests, which use the rest")]
#[path = "../../tests/support"]
mod support {
    pub mod client;
    pub mod drop_in;
    pub mod envoy;
    pub mod fleet;
    pub mod penstock;
    pub mod postgres;
    pub mod process;
    pub mod proxy;
    pub mod redis;
    pub mod upstream;
    pub mod windows;

    pub fn project(path: &str) -> std::path::PathBuf {
        std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
    }
}

mod figures;
mod gate;
mod pgbench;
mod plain_script;
mod scenarios;
mod service;
mod stage;
mod through_envoy;
mod wire;

use std::{fs, num::NonZeroUsize, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;

use self::{
    figures::{Figures, Row},
    gate::GateClient,
    pgbench::Pgbench,
    plain_script::ScriptClient,
    scenarios::{Callers, Scenario},
    service::{Contender, Replica},
    stage::Stage,
    through_envoy::EnvoyClient,
    wire::{Client, Tally},
};

#[derive(Parser)]
struct Flags {
    /// The scenarios to run [default: all]
    names: Vec<String>,
    /// Also measures this other Penstock binary
    #[arg(long, value_name = "PATH", conflicts_with = "address")]
    baseline: Option<PathBuf>,
    /// Also measures drop-in mode, in the scenarios that peers run
    #[arg(long, conflicts_with = "address")]
    drop_in: bool,
    /// Starts a peer with this command, in which {port}, {spare_port}, {redis} and {redis_address}
    /// are filled in. Repeatable
    #[arg(long, value_name = "COMMAND")]
    peer: Vec<String>,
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
        let mut contenders =
            vec![Contender::Penstock, Contender::PlainScript, Contender::PlainUpdate];
        contenders.extend(self.drop_in.then_some(Contender::DropIn));
        if let Some(path) = &self.baseline {
            // A server runs in a directory of its own, where a relative path would be lost.
            let binary = fs::canonicalize(path)
                .with_context(|| format!("--baseline names {}", path.display()))?;
            ensure!(binary.is_file(), "--baseline names {}, which is not a file", path.display());
            contenders.push(Contender::Baseline { binary });
        }
        contenders.extend(self.peer.iter().cloned().map(|command| Contender::Peer { command }));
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

impl Run<'_> {
    /// Penstock is compared with every other contender, drop-in mode with the peers, and a variation
    /// with the scenario that it varies.
    fn is_compared_with(&self, other: &Self) -> bool {
        let is_same_scenario = self.scenario.name == other.scenario.name;
        match (self.contender, other.contender) {
            (Contender::Penstock, Contender::Penstock) => {
                self.scenario.against == Some(other.scenario.name)
            }
            (Contender::Penstock, _) | (Contender::DropIn, Contender::Peer { .. }) => {
                is_same_scenario
            }
            _ => false,
        }
    }
}

fn main() -> Result<()> {
    let flags = Flags::parse();
    let contenders = flags.contenders()?;
    let scenarios = flags.scenarios()?;
    let mut runs = Vec::new();
    for scenario in &scenarios {
        for contender in contenders.iter().filter(|contender| contender.can_run(scenario)) {
            let service = contender.name().to_owned();
            let row = Row { scenario: scenario.name, service, rounds: Vec::new() };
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

    figures::print_medians(runs.iter().map(|run| &run.row));
    let pairs = runs.iter().flat_map(|own| {
        runs.iter().filter(|other| own.is_compared_with(other)).map(|other| (&own.row, &other.row))
    });
    println!();
    figures::print_ratios(&pairs.collect::<Vec<_>>());
    Ok(())
}

/// Loads a stage for so long.
type Load<'a> = Box<dyn FnMut(Duration) -> Result<Tally> + 'a>;

/// Every budget exists when this returns, so that what is measured is the steady state.
fn connect<'a>(stage: &Stage, contender: &Contender, scenario: &'a Scenario) -> Result<Load<'a>> {
    if matches!(contender, Contender::PlainScript) {
        let mut client = ScriptClient::connect(stage.redis_url(), scenario.values)?;
        return Ok(Box::new(move |time| client.run(scenario.pace, time)));
    }
    if let (Contender::PlainUpdate, Some(postgres)) = (contender, stage.postgres()) {
        let client = Pgbench::prepare(postgres, scenario)?;
        return Ok(Box::new(move |time| client.run(time)));
    }
    let addresses: Vec<_> = stage.replicas.iter().map(|replica| replica.address.clone()).collect();
    let messages = scenario.messages();
    let first = [scenario.message(0, scenario.first_cost)];
    Client::connect(&addresses, 1)?.fill(&first, 1, (scenario.first_cost > 0).into())?;
    Client::connect(&addresses, 4)?.fill(&messages, 256, messages.len() as u64)?;
    Client::connect(&addresses, 2)?.fill(&messages, 2, scenario.prefill)?;
    Ok(match scenario.callers {
        Callers::Direct(connections) => {
            let mut client = Client::connect(&addresses, connections)?;
            client.set_settling(scenario.settles);
            Box::new(move |time| client.run(&messages, scenario.pace, time))
        }
        Callers::Gate(connections) => {
            let address = stage.replicas[0].http_address().context("only Penstock has a gate")?;
            let mut client = GateClient::connect(
                address,
                connections,
                (0..scenario.values).map(scenario.spell_value),
            )?;
            Box::new(move |time| client.run(time))
        }
        Callers::Envoy => {
            let mut client = EnvoyClient::start(&addresses[0], scenario.values)?;
            Box::new(move |time| client.run(time))
        }
    })
}

/// A bucket's keys expire together at each quarter of its period, which can spoil one try but not two.
fn measure(contender: &Contender, scenario: &Scenario, time: Duration) -> Result<Figures> {
    for _ in 0..2 {
        if let Some(figures) = try_to_measure(contender, scenario, time)? {
            return Ok(figures);
        }
    }
    bail!("budgets expired during the run")
}

/// None if budgets expired meanwhile.
fn try_to_measure(
    contender: &Contender,
    scenario: &Scenario,
    time: Duration,
) -> Result<Option<Figures>> {
    let stage = Stage::set(contender, scenario);
    let mut load = connect(&stage, contender, scenario)?;
    load(time / 2)?;

    let before = stage.usage();
    let started = support::process::now();
    let mut tally = load(time)?;
    let seconds = started.elapsed().as_secs_f64();
    let after = stage.usage();
    // Before the scrape, whose page is large in a large policy.
    let server_megabytes = stage.replicas.first().and_then(Replica::peak_megabytes).unwrap_or(0.0);

    let calls = tally.latencies.len();
    let failures: f64 = stage.replicas.iter().map(Replica::store_failures).sum();
    ensure!(tally.faulty == 0 && failures == 0.0, "some answers were degraded or missing");
    let has_settled = |replica: &Replica| !scenario.settles || replica.has_settled_all();
    ensure!(stage.replicas.iter().all(has_settled), "some settles closed no reservation");
    let expected = if scenario.keys == ["denied"] { calls } else { 0 };
    ensure!(tally.denied as usize == expected, "{} of {calls} calls were denied", tally.denied);
    if stage.redis_total("expired_keys") > 0.0 {
        return Ok(None);
    }

    // Through Envoy they are differences, already in the order of the requests' own latencies.
    if scenario.callers != Callers::Envoy {
        tally.latencies.sort_unstable();
    }
    let calls = calls as f64;
    let millis_at = |share: f64| tally.latencies[(share * calls) as usize].as_secs_f64() * 1e3;
    Ok(Some(Figures {
        decisions_a_second: calls / seconds,
        p50_millis: millis_at(0.5),
        p99_millis: millis_at(0.99),
        p999_millis: millis_at(0.999),
        server_micros: (after.server_micros - before.server_micros) / calls,
        redis_micros: (after.redis_micros - before.redis_micros) / calls,
        script_micros: (after.script_micros - before.script_micros) / calls,
        redis_commands: (after.redis_commands - before.redis_commands) / calls,
        commits: (after.commits - before.commits) / calls,
        server_megabytes,
    }))
}
