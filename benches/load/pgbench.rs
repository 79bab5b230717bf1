//! The quota that anyone would write in PostgreSQL: one conditional `UPDATE` for each call or, to reserve
//! and settle, two transactions that also keep a charge.

use std::{fs, time::Duration};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::{
    scenarios::Scenario,
    support::{
        postgres::{self, Postgres},
        process::output_of,
    },
    wire::{Pace, Tally},
};

const MOST_CLIENTS: usize = 32;

const TABLES: &str = "\
    CREATE TABLE quotas (id int PRIMARY KEY, used bigint NOT NULL) WITH (fillfactor = 70);
    CREATE TABLE charges (
        id bigserial PRIMARY KEY, at timestamptz NOT NULL, quota int NOT NULL, cost bigint NOT NULL,
        state text NOT NULL
    );
    CREATE INDEX ON charges (quota, at)";

const CHECK: &str =
    "UPDATE quotas SET used = used + 1 WHERE id = :id AND used < 1000000000 RETURNING used;";

const RESERVE_AND_SETTLE: &str = "\
    BEGIN;
    UPDATE quotas SET used = used + 1 WHERE id = :id AND used < 1000000000;
    INSERT INTO charges VALUES (DEFAULT, now(), :id, 1, 'reserved') RETURNING id AS charge \\gset
    COMMIT;
    BEGIN;
    UPDATE charges SET cost = 2, state = 'settled' WHERE id = :charge AND state = 'reserved';
    UPDATE quotas SET used = used + 1 WHERE id = :id;
    COMMIT;";

pub struct Pgbench {
    url: String,
    clients: usize,
    files: TempDir,
}

impl Pgbench {
    pub fn prepare(postgres: &Postgres, scenario: &Scenario) -> Result<Self> {
        let (budgets, files) = (scenario.values, TempDir::new()?);
        postgres.run(&format!(
            "{TABLES}; INSERT INTO quotas SELECT generate_series(1, {budgets}), 0; ANALYZE quotas"
        ));
        let call = if scenario.settles { RESERVE_AND_SETTLE } else { CHECK };
        fs::write(
            files.path().join("call.sql"),
            format!("\\set id random(1, {budgets})\n{call}\n"),
        )?;
        let clients = match scenario.pace {
            Pace::Closed(calls) => calls.min(MOST_CLIENTS),
            Pace::Fixed(_) => MOST_CLIENTS,
        };
        Ok(Self { url: postgres.url(), clients, files })
    }

    /// For whole seconds.
    pub fn run(&self, time: Duration) -> Result<Tally> {
        let (mut command, logs) = (postgres::program("pgbench"), TempDir::new()?);
        command.current_dir(&logs).args([
            "--no-vacuum",
            &format!("--client={}", self.clients),
            "--protocol=prepared",
            "--log",
        ]);
        command
            .arg(format!("--time={}", time.as_secs().max(1)))
            .arg("--file")
            .arg(self.files.path().join("call.sql"));
        let output = output_of(command.arg(&self.url));
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let log = fs::read_dir(&logs)?.next().context("pgbench wrote no log")??;
        let latency =
            |line: &str| Some(Duration::from_micros(line.split(' ').nth(2)?.parse().ok()?));
        let latencies = fs::read_to_string(log.path())?.lines().filter_map(latency).collect();
        Ok(Tally { latencies, ..Tally::default() })
    }
}
