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
mod session;
mod stage;
mod through_envoy;
mod wire;

use std::{fs, num::NonZeroUsize, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Parser;

use self::{figures::Row, scenarios::Scenario, service::Contender, session::Session};

#[derive(Parser)]
struct Flags {
    /// The scenarios to run [default: all]
    names: Vec<String>,
    /// Also measures this other Penstock binary
    #[arg(long, value_name = "PATH", conflicts_with = "address")]
    baseline: Option<PathBuf>,
    /// Also measures this build with each of these numbers of threads
    #[arg(long, value_name = "N,N", value_delimiter = ',', conflicts_with = "address")]
    threads: Vec<String>,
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
    /// How many turns each contender takes
    #[arg(long, default_value = "15")]
    rounds: NonZeroUsize,
    /// The length of a turn
    #[arg(long, default_value = "0.3")]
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
        contenders
            .extend(self.threads.iter().cloned().map(|count| Contender::FixedThreads { count }));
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
            let service = contender.name();
            let row = Row { scenario: scenario.name, service, rounds: Vec::new() };
            runs.push(Run { scenario, contender, row });
        }
    }

    for (number, scenario) in scenarios.iter().enumerate() {
        let family = scenario.family(&scenarios);
        if scenarios[..number].iter().all(|earlier| earlier.family(&scenarios) != family) {
            eprintln!("measuring {family}");
            let compared = runs.iter_mut().filter(|run| run.scenario.family(&scenarios) == family);
            take_turns(compared.collect(), &flags)?;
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

/// All the runs stay up and take short turns, so that a slow spell of the machine falls on each of them.
fn take_turns(mut runs: Vec<&mut Run>, flags: &Flags) -> Result<()> {
    let name = |row: &Row| format!("{} in {}", row.service, row.scenario);
    let mut sessions = Vec::new();
    for run in &runs {
        sessions.push(Session::start(run.contender, run.scenario).with_context(|| name(&run.row))?);
    }
    for _ in 0..flags.rounds.get() {
        for (run, session) in runs.iter_mut().zip(&mut sessions) {
            let figures = session.take_turn(Duration::from_secs_f64(flags.seconds));
            run.row.rounds.push(figures.with_context(|| name(&run.row))?);
        }
    }
    let mut ended = runs.iter().zip(sessions);
    ended.try_for_each(|(run, session)| session.finish().with_context(|| name(&run.row)))
}
