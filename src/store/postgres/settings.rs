//! How one PostgreSQL database is reached and used.

use std::{fmt, path::PathBuf, str::FromStr, time::Duration};

use anyhow::{Result, ensure};
use percent_encoding::percent_decode_str;
use url::Url;

use crate::{
    time::{Clock, Micros},
    tls::{ClientTls, read_secret},
};

const MAX_SCHEMA_BYTES: usize = 63;

#[derive(Clone)]
pub struct PostgresSettings {
    pub url: PostgresUrl,
    pub password_file: Option<PathBuf>,
    /// Used if the URL asks for TLS.
    pub tls: ClientTls,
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
        self.url.tls.then(|| self.tls.load()).transpose().map(drop)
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

/// `postgres://USER[:PASSWORD]@HOST[:PORT]/DATABASE[?sslmode=MODE]`
#[derive(Clone)]
pub struct PostgresUrl {
    /// A host that starts with a slash is the directory of a Unix socket.
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) user: String,
    pub(super) password: Option<String>,
    pub(super) database: String,
    pub tls: bool,
    /// Accept any certificate from the CA, whatever its host name (`sslmode=verify-ca`).
    pub(super) any_name: bool,
}

impl PostgresUrl {
    pub fn is_meant_by(text: &str) -> bool {
        let scheme = text.split(':').next().unwrap_or_default();
        ["postgres", "postgresql"].iter().any(|known| scheme.eq_ignore_ascii_case(known))
    }
}

/// No error quotes the text, which may hold a password.
impl FromStr for PostgresUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "expected postgres://USER@HOST:PORT/DATABASE, with one host, and with \
                            any of @ / ? # in a password percent-encoded";
        let url = Url::parse(text).map_err(|_| FORM)?;
        let decoded = |part| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let (user, database) =
            (decoded(url.username()), decoded(url.path().trim_start_matches('/')));
        let host = decoded(url.host_str().unwrap_or_default().trim_matches(['[', ']']));
        let is_split_wrongly = url.fragment().is_some() || url.path().contains('@');
        if user.is_empty() || host.is_empty() || host.contains(',') || is_split_wrongly {
            return Err(FORM);
        }
        let (mut tls, mut any_name) = (false, false);
        for (key, value) in url.query_pairs() {
            (tls, any_name) = match (&*key.to_lowercase(), &*value.to_lowercase()) {
                ("sslmode", "disable") => (false, false),
                ("sslmode", "require" | "verify-full") => (true, false),
                ("sslmode", "verify-ca") => (true, true),
                ("sslmode", _) => {
                    return Err("sslmode is disable, require, verify-ca or verify-full");
                }
                _ => {
                    return Err(
                        "its only parameter is sslmode: the --store-* flags give the files",
                    );
                }
            };
        }
        Ok(Self {
            database: if database.is_empty() { user.clone() } else { database },
            port: url.port().unwrap_or(5432),
            password: url.password().map(decoded),
            host,
            user,
            tls,
            any_name,
        })
    }
}

/// Shows the URL without its password.
impl fmt::Display for PostgresUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { user, host, port, database, .. } = self;
        write!(f, "postgres://{user}@{host}:{port}/{database}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_shown_without_its_password_or_refused_with_a_cause() {
        for (text, shown, password) in [
            (
                "PostgreSQL://u:p%40ss@db/bills?sslmode=Require",
                "postgres://u@db:5432/bills",
                Some("p@ss"),
            ),
            ("postgres://u@%2Frun%2Fpostgresql:6432", "postgres://u@/run/postgresql:6432/u", None),
        ] {
            let url: PostgresUrl = text.parse().unwrap();
            assert_eq!((&*url.to_string(), url.password.as_deref()), (shown, password));
        }
        for (text, cause) in [
            ("postgres://db/bills", "USER@"),
            ("postgres://u@a,b/bills", "one host"),
            ("postgres://u:p@ss/word@db/bills", "percent-encoded"),
            ("postgres://u@db/bills?sslmode=prefer", "sslmode is"),
            ("postgres://u@db/bills?password=p", "only parameter"),
        ] {
            assert!(text.parse::<PostgresUrl>().err().unwrap().contains(cause), "{text}");
        }
    }
}
