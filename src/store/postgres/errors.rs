//! What an error says about the database, and what an operator can do about it.

use std::io;

use anyhow::{Result, ensure};
use rustls::CertificateError::{Expired, ExpiredContext, Revoked};
use tokio_postgres::error::{DbError, SqlState};

use crate::{
    net,
    store::{Cause, Failure},
    tls,
};

pub const PRIMARY: &str = "point the URL at the primary, or list all the hosts";
const LOGIN: &str = "check the user, the password, and whether pg_hba.conf asks for TLS";
const CERTIFICATE: &str = "give the server's CA in sslrootcert or --store-ca-file, and if its \
    certificate has another name, that name in --store-server-name. Or set sslmode=no-verify, which \
    encrypts without checking";
const WAIT: &str = "wait for that transaction, which may be a backup, or end it";
const OTHER: &str = "correct what the error names, in the URL or in the database";

/// Classes and codes of errors that pass by themselves: a broken connection, a rollback, too many connections,
/// a lock, a statement that was cancelled, and a server that is starting or stopping.
const TEMPORARY_CODES: [&str; 5] = ["08", "40", "53300", "55P03", "57"];
/// PgBouncer gives every error the code of a protocol violation, so its temporary ones are known by their text.
const TEMPORARY_AT_POOLER: [&str; 9] = [
    "timeout",
    "cannot connect to server",
    "connect failed",
    "conn crashed",
    "no more connections",
    "shutting down",
    "starting up",
    "no working server",
    "try again later",
];

/// An error whose remedy is already known. It has none if a retry may fix it.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Diagnosis {
    pub cause: String,
    pub remedy: Option<&'static str>,
}

pub fn check_writable(is_read_only: bool) -> Result<()> {
    let cause = || "the database is read-only".into();
    ensure!(!is_read_only, Diagnosis { cause: cause(), remedy: Some(PRIMARY) });
    Ok(())
}

#[derive(Debug, thiserror::Error)]
#[error("no answer in time")]
pub struct Silence;

/// This passes by itself, but it has a remedy so that a rollout does not replace the replicas that work.
#[derive(Debug, thiserror::Error)]
#[error("the tables cannot be upgraded, because another transaction is using them")]
pub struct TablesInUse;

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
        Failure { in_doubt: self.in_doubt, ..cause.not_run() }
    }

    /// Whether the transaction lost a race with another one, so that a retry can succeed.
    pub fn is_conflict(&self) -> bool {
        let conflicts = [SqlState::UNIQUE_VIOLATION, SqlState::T_R_DEADLOCK_DETECTED];
        !self.in_doubt
            && of_database(&self.error).is_some_and(|error| conflicts.contains(error.code()))
    }

    /// Whether the database has refused a value in one of the calls, such as text that its encoding lacks.
    pub fn is_bad_value(&self) -> bool {
        let code = of_database(&self.error).map(|error| error.code().code());
        !self.in_doubt && code.is_some_and(|code| code.starts_with("22") || code.starts_with("54"))
    }

    /// Whether the transaction failed because it waited too long for a lock.
    pub fn is_lock_timeout(&self) -> bool {
        let code = of_database(&self.error).map(DbError::code);
        !self.in_doubt && code == Some(&SqlState::LOCK_NOT_AVAILABLE)
    }

    /// Whether the replica or the database gave up waiting, for a lock or for the whole statement.
    pub fn is_timeout(&self) -> bool {
        let code = of_database(&self.error).map(DbError::code);
        self.is_lock_timeout()
            || self.error.is::<Silence>()
            || code == Some(&SqlState::QUERY_CANCELED)
    }
}

fn of_database(error: &anyhow::Error) -> Option<&DbError> {
    error.downcast_ref::<tokio_postgres::Error>()?.as_db_error()
}

fn of_tls(error: &anyhow::Error) -> Option<&rustls::Error> {
    error.chain().find_map(|cause| cause.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref())
}

/// Whether the server offers TLS, but has no algorithm in common with Penstock.
pub fn is_algorithm_mismatch(error: &anyhow::Error) -> bool {
    matches!(
        of_tls(error),
        Some(rustls::Error::AlertReceived(rustls::AlertDescription::HandshakeFailure))
    )
}

/// Describes an error without the database's detail text, which may quote a row.
pub fn describe(error: &anyhow::Error) -> String {
    of_database(error).map_or_else(|| format!("{error:#}"), |error| error.message().to_owned())
}

/// Returns advice for the operator, unless the error is of a kind that passes by itself.
pub fn remedy(error: &anyhow::Error) -> Option<&'static str> {
    match error.downcast_ref::<Diagnosis>() {
        Some(diagnosis) => diagnosis.remedy,
        None if error.is::<TablesInUse>() => Some(WAIT),
        None => (!is_temporary(error)).then(|| advice(error)),
    }
}

fn is_temporary(error: &anyhow::Error) -> bool {
    match of_database(error) {
        Some(error) if *error.code() == SqlState::PROTOCOL_VIOLATION => {
            TEMPORARY_AT_POOLER.iter().any(|words| error.message().contains(words))
        }
        Some(error) => {
            *error.code() == SqlState::UNIQUE_VIOLATION
                || TEMPORARY_CODES.iter().any(|start| error.code().code().starts_with(start))
        }
        None => {
            error.is::<Silence>()
                || error.downcast_ref().is_some_and(tokio_postgres::Error::is_closed)
                || error.chain().filter_map(|cause| cause.downcast_ref()).any(net::is_unreachable)
        }
    }
}

fn advice(error: &anyhow::Error) -> &'static str {
    let text = describe(error);
    let says = |words: &[&str]| words.iter().any(|words| text.contains(words));
    match (of_tls(error), of_database(error).map(|error| &error.code().code()[..2])) {
        _ if says(&[tls::VERSION_1.0]) => tls::VERSION_1.1,
        (Some(rustls::Error::InvalidCertificate(Revoked | Expired | ExpiredContext { .. })), _) => {
            "give the server a new certificate"
        }
        (Some(rustls::Error::InvalidCertificate(_)), _) => CERTIFICATE,
        (Some(_), _) => {
            "check the client certificate. The server needs TLS 1.2 or later, and a key other than P-521"
        }
        (_, Some("28")) => LOGIN,
        (_, Some("3D")) => "create the database",
        _ if says(&["no such database"]) => "create the database, or add it to the pooler",
        (_, Some("42" | "3F"))
            if says(&[
                "permission denied",
                "must be owner",
                "schema has been selected",
                "does not exist",
            ]) =>
        {
            "give the user CREATE on the database, or make it the owner of the schema"
        }
        _ if says(&["does not support TLS"]) => {
            "turn `ssl` on in the server, or drop sslmode from the URL"
        }
        _ if says(&["password", "authentication", "no such", "SSL required"]) => LOGIN,
        _ => OTHER,
    }
}
