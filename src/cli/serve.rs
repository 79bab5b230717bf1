//! `penstock serve`

mod peers;

use std::{num::NonZeroUsize, path::PathBuf, thread, time::Duration};

use anyhow::{Result, anyhow, ensure};
use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use tracing::level_filters::LevelFilter;

use self::peers::{TraceFlags, XdsFlags};
use crate::{
    api::HealthRules,
    limiter,
    policy::FailureAnswer,
    server::{self, Lifetime, PolicyFiles, PolicySource},
    store::{RedisSettings, RedisUrl},
    telemetry::{LogFormat, init_logging},
    time,
    tls::{ClientTls, Identity, ServerTls},
};

#[derive(clap::Args)]
pub struct Flags {
    /// A policy file, or a directory whose *.yaml and *.yml files are read
    #[arg(
        long,
        value_name = "PATH",
        required_unless_present = "xds_addr",
        conflicts_with = "xds_addr"
    )]
    config: Option<PathBuf>,

    /// Decide and count as usual, but deny nothing
    #[arg(long, value_parser = BoolishValueParser::new())]
    shadow: bool,

    #[command(flatten, next_help_heading = "Store")]
    store: StoreFlags,

    #[command(flatten, next_help_heading = "Listeners")]
    listeners: ListenerFlags,

    #[command(flatten, next_help_heading = "Bounds")]
    bounds: BoundFlags,

    #[command(flatten, next_help_heading = "Log")]
    log: LogFlags,

    #[command(flatten, next_help_heading = "Traces")]
    traces: TraceFlags,

    #[command(flatten, next_help_heading = "Policy over xDS")]
    xds: XdsFlags,
}

#[derive(clap::Args)]
struct StoreFlags {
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
    on_store_failure: FailureAnswer,

    /// Starts every key in Redis
    #[arg(long, value_name = "TEXT", default_value = "penstock", value_parser = key_prefix)]
    key_prefix: String,
}

#[derive(clap::Args)]
struct ListenerFlags {
    /// The gRPC services, health and reflection: HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8081")]
    grpc_addr: String,

    /// The JSON routes, /metrics, /healthcheck and /readyz
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    http_addr: String,

    /// A listener with only /metrics, /healthcheck and /readyz
    #[arg(long, value_name = "ADDR")]
    metrics_addr: Option<String>,

    /// The operators' routes; off loopback it needs --admin-token-file
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:6070")]
    admin_addr: String,

    /// Holds the token that the admin listener asks for
    #[arg(long, value_name = "FILE")]
    admin_token_file: Option<PathBuf>,

    /// Serves gRPC over TLS with this certificate; reloaded when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key_file")]
    tls_cert_file: Option<PathBuf>,

    /// That certificate's key
    #[arg(long, value_name = "FILE", requires = "tls_cert_file")]
    tls_key_file: Option<PathBuf>,

    /// gRPC callers must show a certificate from this CA
    #[arg(long, value_name = "FILE", requires = "tls_cert_file")]
    tls_client_ca_file: Option<PathBuf>,

    /// And it must carry one of these DNS names, addresses or URIs
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', requires = "tls_client_ca_file")]
    tls_client_san: Vec<String>,

    /// A silent gRPC connection is pinged after this, and closed if it does not answer
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = positive_duration)]
    keepalive: Duration,

    /// Callers are asked to reconnect after this, give or take a tenth
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = positive_duration)]
    max_connection_age: Duration,

    /// After SIGTERM, how long it serves on as unready so that load balancers notice
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = duration)]
    drain_delay: Duration,

    /// And then the longest that it takes to exit
    #[arg(long, value_name = "DURATION", default_value = "8s", value_parser = duration)]
    drain_timeout: Duration,
}

#[derive(clap::Args)]
struct BoundFlags {
    /// Worker threads [default: the CPUs that the cgroup allows]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,

    /// The most budgets kept in memory
    #[arg(long, value_name = "N", default_value = "1000000")]
    max_keys: NonZeroUsize,

    /// The most open reservations; past it one that is about to end is forgotten
    #[arg(long, value_name = "N", default_value = "1000000")]
    max_reservations: NonZeroUsize,

    /// The most open connections; past it the idlest gives way
    #[arg(long, value_name = "N", default_value = "10000")]
    max_connections: NonZeroUsize,

    /// The most calls waiting in leaky buckets; past it one that would wait is denied
    #[arg(long, value_name = "N", default_value = "10000")]
    max_held: usize,

    /// The most denied calls remembered, to deny them again without Redis; 0 for none
    #[arg(long, value_name = "N", default_value = "16384")]
    denial_cache_size: usize,

    /// Room for callers in each of the lists of `top`, for each thread and minute; 0 for none
    #[arg(long, value_name = "N", default_value = "256")]
    top_size: u16,
}

#[derive(clap::Args)]
struct LogFlags {
    /// How log lines are written to standard error
    #[arg(long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    log_format: LogFormat,

    /// off, error, warn, info or debug; denials are logged at info
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,

    /// Denials logged in a second for each rule; 0 logs none
    #[arg(long, value_name = "N", default_value = "10")]
    denial_log_rate: u64,
}

/// Lets every flag be given as `PENSTOCK_<FLAG>` too.
pub fn with_variables(command: clap::Command) -> clap::Command {
    command.mut_args(|flag| {
        let variable = format!("PENSTOCK_{}", flag.get_id().as_str().to_uppercase());
        flag.env(variable)
    })
}

pub fn run(flags: Flags) -> Result<()> {
    let _flush = flags.start_logging();
    server::run(flags.into_settings()?)
}

impl Flags {
    /// Dropping what this gives flushes the log.
    pub fn start_logging(&self) -> impl Sized + use<> {
        init_logging(self.log.log_format, self.log.log_level)
    }

    pub fn into_settings(self) -> Result<server::Settings> {
        let Self { listeners, bounds, store, .. } = self;
        let identity = Identity::from_files(listeners.tls_cert_file, listeners.tls_key_file);
        Ok(server::Settings {
            policy: match self.xds.into_settings()? {
                Some(xds) => PolicySource::Xds(xds.into()),
                None => PolicySource::Files(PolicyFiles::at(self.config.unwrap_or_default())),
            },
            compile: server::compile,
            grpc_addr: listeners.grpc_addr,
            http_addr: listeners.http_addr,
            metrics_addr: listeners.metrics_addr,
            admin_addr: Some(listeners.admin_addr).filter(|address| !address.is_empty()),
            admin_token_file: listeners.admin_token_file,
            tls: identity.map(|identity| ServerTls {
                identity,
                client_ca_file: listeners.tls_client_ca_file,
                client_names: listeners.tls_client_san,
            }),
            threads: bounds.threads.map_or_else(thread::available_parallelism, Ok)?,
            max_connections: bounds.max_connections.get(),
            lifetime: Lifetime {
                max_age: listeners.max_connection_age,
                keepalive: listeners.keepalive,
            },
            drain_delay: listeners.drain_delay,
            drain_timeout: listeners.drain_timeout,
            limiter: limiter::Settings {
                on_store_failure: store.on_store_failure,
                shadow: self.shadow,
                denial_log_rate: self.log.denial_log_rate,
                max_keys: bounds.max_keys.get(),
                max_reservations: bounds.max_reservations.get(),
                max_held: bounds.max_held,
                denial_cache_size: bounds.denial_cache_size,
                top_size: bounds.top_size.into(),
            },
            redis: store.into_settings(bounds.max_reservations.get())?.into_iter().collect(),
            otlp: self.traces.into_settings()?,
            health: HealthRules::default(),
            quirks: None,
            response_hook: None,
            pages: Vec::new(),
            background_tasks: Vec::new(),
        })
    }
}

impl StoreFlags {
    fn into_settings(self, max_reservations: usize) -> Result<Option<RedisSettings>> {
        let tls = ClientTls {
            ca_file: self.redis_ca_file,
            identity: Identity::from_files(self.redis_cert_file, self.redis_key_file),
            server_name: self.redis_server_name,
            ..ClientTls::default()
        };
        let wants_tls = tls.is_given();
        let Some(url) = self.redis.filter(|url| !url.is_empty()) else {
            ensure!(
                !wants_tls && self.redis_password_file.is_none(),
                "the --redis-* flags need --redis"
            );
            return Ok(None);
        };
        let url: RedisUrl = url.parse().map_err(|cause| anyhow!("--redis: {cause}"))?;
        ensure!(
            url.tls || !wants_tls,
            "--redis: TLS flags are given, so the URL must start with rediss"
        );
        Ok(Some(RedisSettings {
            url,
            password_file: self.redis_password_file,
            tls,
            key_prefix: self.key_prefix,
            timeout: self.store_timeout,
            max_reservations,
            #[cfg(test)]
            clock: time::Clock::anchored(),
        }))
    }
}

fn duration(text: &str) -> Result<Duration, String> {
    match if text == "0" { 0 } else { time::parse_span(text)? } {
        span @ ..=time::YEAR => Ok(Duration::from_micros(span)),
        _ => Err("must be at most 365d".to_owned()),
    }
}

fn positive_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|span| !span.is_zero()).ok_or("must be more than zero".to_owned())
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
