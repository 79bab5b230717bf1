//! How one PostgreSQL database is reached and used.

mod connection_string;
mod encryption;
mod parameters;
mod password_file;

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};

pub use self::connection_string::{ConnectionString, Host};
use crate::{
    time::{Clock, Micros},
    tls::read_secret,
};

const MAX_SCHEMA_BYTES: usize = 63;

#[derive(Clone)]
pub struct PostgresSettings {
    pub url: ConnectionString,
    /// If set, it wins over every other source of a password.
    pub password_file: Option<PathBuf>,
    pub key_prefix: String,
    /// Under `--shadow`, everything but the overrides is in a schema of its own.
    pub is_shadow: bool,
    pub timeout: Duration,
    /// How long a fixed window is kept after its end.
    pub usage_retention: Micros,
    /// How long a charge is listed, and can be settled.
    pub charge_retention: Micros,
    /// If set, this clock is used in place of the database's.
    pub clock: Option<Clock>,
}

impl PostgresSettings {
    pub(super) fn schema(&self) -> String {
        format!("{}{}", self.key_prefix, if self.is_shadow { "_shadow" } else { "" })
    }

    /// Checks the schema's name and the files. The database may come up later, but a bad file is fatal.
    pub(super) fn check(&self) -> Result<()> {
        ensure!(
            !self.key_prefix.is_empty() && self.schema().len() <= MAX_SCHEMA_BYTES,
            "--key-prefix names PostgreSQL's schema, so it has 1 to {} bytes",
            MAX_SCHEMA_BYTES - (self.schema().len() - self.key_prefix.len())
        );
        self.password_file.as_deref().map(read_secret).transpose()?;
        let encryption = &self.url.encryption;
        (!encryption.is_off()).then(|| encryption.tls.load()).transpose().map(drop)
    }

    /// The database ends a transaction whose replica has been silent for this long, and frees its rows.
    pub(super) fn longest_silence(&self) -> Duration {
        2 * self.timeout
    }

    /// How long to wait for a locked row. After one such timeout, transactions skip locked rows for a while.
    pub(super) fn lock_timeout(&self) -> Duration {
        (self.timeout / 10).min(Duration::from_millis(100))
    }

    /// The timeout of one round trip. It exceeds [`Self::longest_silence`], to outlast a silent replica.
    pub(super) fn step_timeout(&self) -> Duration {
        4 * self.timeout
    }
}
