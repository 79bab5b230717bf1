//! What an error says about the database, and what an operator can do about it.

use std::io;

use tokio_postgres::error::{DbError, SqlState};

use crate::store::{Cause, Failure};

/// An error that a retry cannot fix, with advice for the operator.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String, pub &'static str);

#[derive(Debug, thiserror::Error)]
#[error("no answer in time")]
pub struct Silence;

/// A transaction that has failed.
pub struct Fault {
    pub error: anyhow::Error,
    /// Its `COMMIT` was sent, and nothing shows that it failed.
    pub in_doubt: bool,
}

impl From<anyhow::Error> for Fault {
    fn from(error: anyhow::Error) -> Self {
        Self { error, in_doubt: false }
    }
}

impl Fault {
    pub fn failure(&self) -> Failure {
        let cause = if self.error.is::<Silence>() { Cause::TimedOut } else { Cause::Unavailable };
        Failure { cause, in_doubt: self.in_doubt }
    }

    /// Whether the transaction lost a race with another one, so that a retry can succeed.
    pub fn is_conflict(&self) -> bool {
        let conflicts = [SqlState::UNIQUE_VIOLATION, SqlState::T_R_DEADLOCK_DETECTED];
        !self.in_doubt
            && of_database(&self.error).is_some_and(|error| conflicts.contains(error.code()))
    }

    /// Whether the transaction failed because it waited too long for a lock.
    pub fn is_lock_timeout(&self) -> bool {
        let code = of_database(&self.error).map(DbError::code);
        !self.in_doubt && code == Some(&SqlState::LOCK_NOT_AVAILABLE)
    }
}

fn of_database(error: &anyhow::Error) -> Option<&DbError> {
    error.downcast_ref::<tokio_postgres::Error>()?.as_db_error()
}

/// Describes an error without the database's detail text, which may quote a row.
pub fn describe(error: &anyhow::Error) -> String {
    of_database(error).map_or_else(|| format!("{error:#}"), |error| error.message().to_owned())
}

/// Returns advice for the operator, or `None` if the error may be temporary.
pub fn remedy(error: &anyhow::Error) -> Option<&'static str> {
    const LOGIN: &str = "check the user, the password, and whether pg_hba.conf asks for TLS";
    if let Some(Refusal(_, remedy)) = error.downcast_ref() {
        return Some(remedy);
    }
    let is_of_tls =
        |error: &io::Error| error.get_ref().is_some_and(|error| error.is::<rustls::Error>());
    if error.chain().filter_map(|cause| cause.downcast_ref()).any(is_of_tls) {
        return Some("check --store-ca-file, --store-server-name and the client certificate");
    }
    let Some(db_error) = of_database(error) else {
        return format!("{error:#}").contains("password missing").then_some(LOGIN);
    };
    // PgBouncer reports every error as a protocol violation (class 08), so the message is checked too.
    let says = |words| db_error.message().contains(words);
    match &db_error.code().code()[..2] {
        "28" => Some(LOGIN),
        "08" if says("authentication") || says("no such") => Some(LOGIN),
        "3D" => Some("create the database"),
        "42" | "3F" => {
            Some("give the user CREATE on the database, or make it the owner of the schema")
        }
        _ => None,
    }
}
