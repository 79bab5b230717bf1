//! `penstock serve`

use std::{num::NonZeroUsize, path::PathBuf, thread, time::Duration};

use anyhow::{Result, anyhow};
use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use tracing::level_filters::LevelFilter;

use crate::{
    limiter,
    policy::FailureAnswer,
    server,
    store::RedisSettings,
    telemetry::{LogFormat, init_logging},
    time,
};

#[derive(clap::Args)]
pub struct Flags {
    /// A policy file, or a directory whose *.yaml and *.yml files are read
    #[arg(long, env = "PENSTOCK_CONFIG", value_name = "PATH")]
    config: PathBuf,

    /// Where replicas share their budgets: redis://HOST:PORT or redis+unix:///PATH
    /// [default: this process's memory]
    // Kept as text here, because clap would repeat a bad URL with its password.
    #[arg(long, env = "PENSTOCK_REDIS", value_name = "URL", hide_env_values = true)]
    redis: Option<String>,

    /// Envoy's service, gRPC health and reflection
    #[arg(long, env = "PENSTOCK_GRPC_ADDR", value_name = "ADDR", default_value = "127.0.0.1:8081")]
    grpc_addr: String,

    /// /json, /metrics, /healthcheck and /readyz
    #[arg(long, env = "PENSTOCK_HTTP_ADDR", value_name = "ADDR", default_value = "127.0.0.1:8080")]
    http_addr: String,

    /// A listener with only /metrics, /healthcheck and /readyz
    #[arg(long, env = "PENSTOCK_METRICS_ADDR", value_name = "ADDR")]
    metrics_addr: Option<String>,

    /// Worker threads [default: the CPUs that the cgroup allows]
    #[arg(long, env = "PENSTOCK_THREADS", value_name = "N")]
    threads: Option<NonZeroUsize>,

    /// The longest wait for Redis; a shorter deadline from the caller wins
    #[arg(long, env = "PENSTOCK_STORE_TIMEOUT", value_name = "DURATION", default_value = "250ms")]
    #[arg(value_parser = positive_duration)]
    store_timeout: Duration,

    /// The answer when Redis gives none, for limits that name no other
    #[arg(long, env = "PENSTOCK_ON_STORE_FAILURE", value_name = "ANSWER", default_value = "open")]
    #[arg(value_parser = failure_answer(), ignore_case = true)]
    on_store_failure: FailureAnswer,

    /// Decide and count as usual, but deny nothing
    #[arg(long, env = "PENSTOCK_SHADOW", value_parser = BoolishValueParser::new())]
    shadow: bool,

    /// Starts every key in Redis
    #[arg(long, env = "PENSTOCK_KEY_PREFIX", value_name = "TEXT", default_value = "penstock")]
    #[arg(value_parser = key_prefix)]
    key_prefix: String,

    /// The most budgets kept in memory
    #[arg(long, env = "PENSTOCK_MAX_KEYS", value_name = "N", default_value = "1000000")]
    max_keys: NonZeroUsize,

    /// How log lines are written to standard error
    #[arg(long, env = "PENSTOCK_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    #[arg(ignore_case = true)]
    log_format: LogFormat,

    /// off, error, warn, info or debug; denials are logged at info
    #[arg(long, env = "PENSTOCK_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,

    /// Denials logged in a second for each rule; 0 logs none
    #[arg(long, env = "PENSTOCK_DENIAL_LOG_RATE", value_name = "N", default_value = "10")]
    denial_log_rate: u64,
}

pub fn run(flags: Flags) -> Result<()> {
    let url = flags.redis.filter(|url| !url.is_empty()).map(|url| url.parse()).transpose();
    let redis = url.map_err(|cause| anyhow!("--redis: {cause}"))?.map(|url| RedisSettings {
        url,
        key_prefix: flags.key_prefix,
        timeout: flags.store_timeout,
        #[cfg(test)]
        clock: time::Clock::anchored(),
    });
    let _flush = init_logging(flags.log_format, flags.log_level);
    server::run(server::Settings {
        config: flags.config,
        grpc_addr: flags.grpc_addr,
        http_addr: flags.http_addr,
        metrics_addr: flags.metrics_addr,
        threads: flags.threads.map_or_else(thread::available_parallelism, Ok)?,
        redis,
        max_keys: flags.max_keys,
        limiter: limiter::Settings {
            on_store_failure: flags.on_store_failure,
            shadow: flags.shadow,
            denial_log_rate: flags.denial_log_rate,
        },
    })
}

fn positive_duration(text: &str) -> Result<Duration, String> {
    match time::parse_span(text)? {
        span @ 1..=time::YEAR => Ok(Duration::from_micros(span)),
        _ => Err("must be more than zero and at most 365d".to_owned()),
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
