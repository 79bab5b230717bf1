//! The flags of `serve` that say where budgets are kept.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, anyhow, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::positive_duration;
use crate::{
    policy::{DEFAULT_STORE, FailureAnswer},
    store::{Location, RedisSettings, RedisUrl, StoreSettings},
    tls::{ClientTls, Identity},
};

#[derive(clap::Args)]
pub struct StoreFlags {
    /// Where replicas share their budgets: redis://HOST:PORT, redis+unix:///PATH,
    /// redis+cluster://H:P,H:P or redis+sentinel://H:P,H:P/NAME; rediss for TLS
    /// [default: this process's memory]
    // Kept as text here, because clap would repeat a bad URL with its password.
    #[arg(long, value_name = "URL", hide_env_values = true)]
    redis: Option<String>,

    /// Holds Redis's password; read for each new connection
    #[arg(long, value_name = "FILE")]
    redis_password_file: Option<PathBuf>,

    /// The CA of Redis's certificate [default: the system's]
    #[arg(long, value_name = "FILE")]
    redis_ca_file: Option<PathBuf>,

    /// The certificate shown to Redis, for mutual TLS
    #[arg(long, value_name = "FILE", requires = "redis_key_file")]
    redis_cert_file: Option<PathBuf>,

    /// That certificate's key
    #[arg(long, value_name = "FILE", requires = "redis_cert_file")]
    redis_key_file: Option<PathBuf>,

    /// The name that Redis's certificate must carry [default: the host dialled]
    #[arg(long, value_name = "NAME")]
    redis_server_name: Option<String>,

    /// The longest wait for Redis; a shorter deadline from the caller wins
    #[arg(long, value_name = "DURATION", default_value = "250ms", value_parser = positive_duration)]
    store_timeout: Duration,

    /// The answer when Redis gives none, for limits that name no other
    #[arg(long, value_name = "ANSWER", default_value = "open")]
    #[arg(value_parser = failure_answer(), ignore_case = true)]
    pub on_store_failure: FailureAnswer,

    /// Starts every key in Redis
    #[arg(long, value_name = "TEXT", default_value = "penstock", value_parser = key_prefix)]
    key_prefix: String,
}

impl StoreFlags {
    /// The default comes first. `default_url` stands in for a `--redis` that is not given.
    pub fn into_settings(
        self,
        default_url: Option<RedisUrl>,
        max_reservations: usize,
    ) -> Result<Vec<StoreSettings>> {
        let tls = ClientTls {
            ca_file: self.redis_ca_file,
            identity: Identity::from_files(self.redis_cert_file, self.redis_key_file),
            server_name: self.redis_server_name,
            ..ClientTls::default()
        };
        let url = match self.redis.as_deref() {
            None => default_url,
            Some("") => None,
            Some(url) => Some(url.parse().map_err(|cause| anyhow!("--redis: {cause}"))?),
        };
        let Some(url) = url else {
            ensure!(
                !tls.is_given() && self.redis_password_file.is_none(),
                "the --redis-* flags need --redis"
            );
            return Ok(vec![StoreSettings {
                name: DEFAULT_STORE.into(),
                location: Location::Memory,
            }]);
        };
        ensure!(
            url.tls || !tls.is_given(),
            "--redis: TLS flags are given, so the URL must start with rediss"
        );
        let redis = RedisSettings {
            url,
            password_file: self.redis_password_file,
            tls,
            key_prefix: self.key_prefix,
            timeout: self.store_timeout,
            max_reservations,
            clock: None,
        };
        Ok(vec![StoreSettings {
            name: DEFAULT_STORE.into(),
            location: Location::Redis(redis.into()),
        }])
    }
}

fn failure_answer() -> impl TypedValueParser<Value = FailureAnswer> {
    PossibleValuesParser::new(FailureAnswer::NAMES.map(|(name, _)| name)).try_map(|word| {
        let named =
            FailureAnswer::NAMES.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(&word));
        named.map(|(_, answer)| answer).ok_or("no such answer")
    })
}

fn key_prefix(text: &str) -> Result<String, &'static str> {
    match text.contains(['{', '}']) {
        true => Err("braces would change which Redis Cluster slot a key falls in"),
        false => Ok(text.to_owned()),
    }
}
