//! One contender, set up for one scenario, and the measuring of its turns.

use std::{thread, time::Duration};

use anyhow::{Context, Result, bail, ensure};

use crate::{
    figures::Figures,
    gate::GateClient,
    pgbench::Pgbench,
    plain_script::ScriptClient,
    scenarios::{Callers, Scenario, TOKEN},
    service::{Contender, Replica},
    stage::Stage,
    support,
    through_envoy::EnvoyClient,
    wire::{Client, Tally},
};

pub struct Session<'a> {
    contender: &'a Contender,
    scenario: &'a Scenario,
    load: Load<'a>,
    stage: Stage,
}

impl<'a> Session<'a> {
    pub fn start(contender: &'a Contender, scenario: &'a Scenario) -> Result<Self> {
        let stage = Stage::set(contender, scenario);
        let mut load = connect(&stage, contender, scenario)?;
        // A server closes a connection that stays unused while the other sessions start.
        load(Duration::from_millis(50))?;
        Ok(Self { contender, scenario, load, stage })
    }

    /// A bucket's keys expire together at each quarter of its period, which can spoil one try but not two.
    pub fn take_turn(&mut self, time: Duration) -> Result<Figures> {
        if let Some(figures) = self.measure(time)? {
            return Ok(figures);
        }
        *self = Self::start(self.contender, self.scenario)?;
        let Some(figures) = self.measure(time)? else { bail!("budgets expired during the run") };
        Ok(figures)
    }

    /// Checks what only the metrics show. That is left to the end, since a scrape can take much memory.
    pub fn finish(mut self) -> Result<()> {
        let replicas = &self.stage.replicas;
        let failures: f64 = replicas.iter().map(Replica::store_failures).sum();
        ensure!(failures == 0.0, "some answers were degraded");
        let has_settled = |replica: &Replica| !self.scenario.settles || replica.has_settled_all();
        ensure!(replicas.iter().all(has_settled), "some settles closed no reservation");
        drop(self.load);
        self.stage.replicas.iter_mut().for_each(Replica::stop);
        Ok(())
    }

    /// Returns None if budgets have expired.
    fn measure(&mut self, time: Duration) -> Result<Option<Figures>> {
        let Self { scenario, load, stage, .. } = self;
        load(time / 2)?;

        let before = stage.usage();
        let started = support::process::now();
        let mut tally = load(time)?;
        let seconds = started.elapsed().as_secs_f64();
        let after = stage.usage();
        let server_megabytes =
            stage.replicas.first().and_then(Replica::peak_megabytes).unwrap_or(0.0);

        let calls = tally.latencies.len();
        ensure!(tally.faulty == 0, "some answers were degraded or missing");
        let expected = if scenario.keys == ["denied"] { calls } else { 0 };
        ensure!(
            scenario.is_contended || tally.denied as usize == expected,
            "{} of {calls} calls were denied",
            tally.denied
        );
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
            redis_megabytes: stage.redis_total("used_memory") / 1e6,
        }))
    }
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
    let (messages, token) = (scenario.messages(), scenario.authorises.then_some(TOKEN));
    if scenario.has_credit {
        grant_credit(&stage.replicas[0], scenario);
    }
    if scenario.first_cost > 0 {
        // Another tenant calls first, since a fair bucket does no sums for one that is alone.
        let first = [scenario.message(1, 0), scenario.message(0, scenario.first_cost)];
        Client::connect(&addresses, 1, token)?.fill(&first, 1, 2)?;
    }
    Client::connect(&addresses, 4, token)?.fill(&messages, 256, messages.len() as u64)?;
    Client::connect(&addresses, 2, token)?.fill(&messages, 2, scenario.prefill)?;
    Ok(match scenario.callers {
        Callers::Direct(connections) => {
            let mut client = Client::connect(&addresses, connections, token)?;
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

fn grant_credit(replica: &Replica, scenario: &Scenario) {
    const AT_ONCE: u32 = 48;
    thread::scope(|scope| {
        for first in 0..AT_ONCE {
            let users =
                (first..scenario.values).step_by(AT_ONCE as usize).map(scenario.spell_value);
            scope.spawn(move || replica.grant_credit(users));
        }
    });
}
