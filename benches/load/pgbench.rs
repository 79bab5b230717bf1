//! The quota that anyone would write in PostgreSQL: one conditional `UPDATE` for each call.

use std::{fs, time::Duration};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::{
    support::{
        postgres::{self, Postgres},
        process::output_of,
    },
    wire::Tally,
};

pub struct Pgbench {
    url: String,
    files: TempDir,
}

impl Pgbench {
    pub fn prepare(postgres: &Postgres, budgets: u32) -> Result<Self> {
        postgres.run(&format!(
            "CREATE TABLE quotas (id int PRIMARY KEY, used bigint NOT NULL) WITH (fillfactor = 70);
            INSERT INTO quotas SELECT generate_series(1, {budgets}), 0; ANALYZE quotas"
        ));
        let files = TempDir::new()?;
        let update =
            "UPDATE quotas SET used = used + 1 WHERE id = :id AND used < 1000000000 RETURNING used";
        fs::write(
            files.path().join("call.sql"),
            format!("\\set id random(1, {budgets})\n{update};\n"),
        )?;
        Ok(Self { url: postgres.url(), files })
    }

    /// For whole seconds, with 32 clients.
    pub fn run(&self, time: Duration) -> Result<Tally> {
        let (mut command, logs) = (postgres::program("pgbench"), TempDir::new()?);
        command.current_dir(&logs).args([
            "--no-vacuum",
            "--client=32",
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
