//! What libpq's `ssl*` parameters and the `--store-*` flags together say about TLS.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use rustls::version::{TLS12, TLS13};
use tokio_postgres::config::SslMode;

use super::parameters::{Environment, Parameters};
use crate::tls::{Checks, ClientTls, Identity};

#[derive(Clone)]
pub struct Encryption {
    /// How to log in. The second way, if there is one, is tried when the server refuses the first.
    pub attempts: &'static [SslMode],
    pub tls: ClientTls,
    pub sends_name: bool,
}

impl Encryption {
    /// `flags` win over the parameters.
    pub fn read(
        given: &mut Parameters,
        flags: ClientTls,
        environment: Environment,
    ) -> Result<Self> {
        let root = given.take("sslrootcert");
        let trusts_system = root.as_deref() == Some("system");
        let is_required = given.take("requiressl").as_deref() == Some("1");
        let mode = given.take("sslmode").map(|mode| mode.to_ascii_lowercase());
        let mode = match mode.as_deref() {
            Some(mode) => mode,
            None if trusts_system || is_required || flags.is_given() => "require",
            None => "prefer",
        };
        ensure!(
            mode != "disable" || !flags.is_given(),
            "TLS flags are given, so sslmode cannot be disable"
        );

        // libpq looks in ~/.postgresql for a file that is not named, and does without one that is missing.
        let home = environment("HOME").map(|home| PathBuf::from(home).join(".postgresql"));
        let existing = |named: Option<String>, usual: &str| {
            let file = named.map(PathBuf::from).or_else(|| Some(home.as_ref()?.join(usual)));
            file.filter(|file| file.exists())
        };
        let is_optional = matches!(mode, "allow" | "prefer");
        let own_root = match root {
            _ if trusts_system => None,
            Some(file) if !is_optional => Some(file.into()),
            root => existing(root, "root.crt"),
        };
        let key_file = given.take("sslkey");
        let identity = existing(given.take("sslcert"), "postgresql.crt").map(|cert_file| {
            let key_file = existing(key_file, "postgresql.key");
            Identity::from_files(Some(cert_file), key_file)
                .context("sslcert needs its key: check sslkey")
        });

        let has_root = flags.ca_file.is_some() || own_root.is_some();
        let optional_checks = if has_root { Checks::Issuer } else { Checks::Nothing };
        let (attempts, checks): (&[_], _) = match mode {
            "disable" => (&[SslMode::Disable], Checks::Nothing),
            "allow" => (&[SslMode::Disable, SslMode::Require], optional_checks),
            "prefer" => (&[SslMode::Prefer, SslMode::Disable], optional_checks),
            "no-verify" => (&[SslMode::Require], Checks::Nothing),
            "require" if own_root.is_some() && !flags.is_given() => {
                (&[SslMode::Require], Checks::Issuer)
            }
            "verify-ca" => (&[SslMode::Require], Checks::Issuer),
            "require" | "verify-full" => (&[SslMode::Require], Checks::NameOrCommonName),
            _ => bail!(
                "sslmode is disable, allow, prefer, require, verify-ca, verify-full or no-verify"
            ),
        };
        let mut version = |key| given.take(key).map(|name| name.to_ascii_lowercase());
        let only_version =
            match (version("ssl_min_protocol_version"), version("ssl_max_protocol_version")) {
                (Some(least), _) if least == "tlsv1.3" => Some(&TLS13),
                (_, Some(most)) if most != "tlsv1.3" => Some(&TLS12),
                _ => None,
            };
        let tls = ClientTls {
            ca_file: flags.ca_file.or(own_root),
            revocation_file: existing(given.take("sslcrl"), "root.crl"),
            identity: flags.identity.map(Ok).or(identity).transpose()?,
            checks,
            only_version,
            ..flags
        };
        Ok(Self { attempts, tls, sends_name: given.take("sslsni").as_deref() != Some("0") })
    }

    pub fn is_off(&self) -> bool {
        self.attempts == [SslMode::Disable]
    }
}
