//! `penstock serve`: its flags, and the server settings that they make.

mod peers;
mod stores;

use std::{num::NonZeroUsize, path::PathBuf, thread, time::Duration};

use anyhow::Result;
use clap::builder::BoolishValueParser;
use tracing::level_filters::LevelFilter;

use self::{
    peers::{TraceFlags, WebhookFlags, XdsFlags},
    stores::StoreFlags,
};
use crate::{
    api::HealthRules,
    compat::Environment,
    limiter,
    server::{self, Lifetime, PolicyFiles, PolicySource, TlsListeners},
    store::{MemoryBounds, RedisUrl},
    telemetry::{LogFormat, LogSettings},
    time,
    tls::{Identity, ServerTls},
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

    /// Read the directory's subdirectories too. Each domain then belongs to one of them
    #[arg(long, value_parser = BoolishValueParser::new())]
    recursive: bool,

    /// Decide and count as usual, but deny nothing. Budgets are kept apart from those of live replicas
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

    #[command(flatten, next_help_heading = "Budget alerts")]
    webhook: WebhookFlags,

    #[command(flatten, next_help_heading = "Traces")]
    traces: TraceFlags,

    #[command(flatten, next_help_heading = "Policy over xDS")]
    xds: XdsFlags,
}

#[derive(clap::Args)]
struct ListenerFlags {
    /// Where to serve gRPC, which Envoy calls: HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8081")]
    grpc_addr: String,

    /// Where to serve the JSON routes, the gate, /metrics, /healthcheck and /readyz. An empty address turns
    /// them off
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    http_addr: String,

    /// A listener with only /metrics, /healthcheck and /readyz
    #[arg(long, value_name = "ADDR")]
    metrics_addr: Option<String>,

    /// Where to serve the status page and the admin routes. Unless it is on loopback, it needs
    /// --admin-token-file or --admin-users-file
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:6070")]
    admin_addr: String,

    /// A file with the token that the admin listener asks for
    #[arg(long, value_name = "FILE", value_parser = regular_file)]
    admin_token_file: Option<PathBuf>,

    /// A file of admin users, one on each line: NAME read|write TOKEN [domains=A,B]
    #[arg(long, value_name = "FILE", value_parser = regular_file)]
    admin_users_file: Option<PathBuf>,

    /// A file that says who may check, settle, refund and set limits, and in which domains. It is reloaded when
    /// it changes
    #[arg(long, value_name = "FILE")]
    callers_file: Option<PathBuf>,

    /// Serve gRPC over TLS with this certificate. It is reloaded when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key_file")]
    tls_cert_file: Option<PathBuf>,

    /// The private key of the certificate above
    #[arg(long, value_name = "FILE", requires = "tls_cert_file")]
    tls_key_file: Option<PathBuf>,

    /// Clients of a listener that uses TLS must show a certificate from this CA
    #[arg(long, value_name = "FILE", requires = "tls_cert_file")]
    tls_client_ca_file: Option<PathBuf>,

    /// A client's certificate must also have one of these DNS names, addresses or URIs, in which * is any text
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', requires = "tls_client_ca_file")]
    tls_client_san: Vec<String>,

    /// Serve --http-addr over TLS too, with the --tls-* files
    #[arg(long, value_parser = BoolishValueParser::new())]
    http_tls: bool,

    /// Serve --metrics-addr over TLS too
    #[arg(long, value_parser = BoolishValueParser::new())]
    metrics_tls: bool,

    /// Serve --admin-addr over TLS too
    #[arg(long, value_parser = BoolishValueParser::new())]
    admin_tls: bool,

    /// A silent gRPC connection is pinged after this, and closed if it does not answer
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = positive_duration)]
    keepalive: Duration,

    /// Callers are asked to reconnect after this, give or take a tenth
    #[arg(long, value_name = "DURATION", default_value = "30m", value_parser = positive_duration)]
    max_connection_age: Duration,

    /// How long to go on serving after SIGTERM, while load balancers notice that the replica is not ready
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = duration)]
    drain_delay: Duration,

    /// The longest time to finish the calls and exit, after --drain-delay
    #[arg(long, value_name = "DURATION", default_value = "8s", value_parser = duration)]
    drain_timeout: Duration,
}

#[derive(clap::Args)]
struct BoundFlags {
    /// The most worker threads, which are used as the load needs them [default: the CPUs that the cgroup
    /// allows]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,

    /// The fewest worker threads in use, however light the load is
    #[arg(long, value_name = "N", default_value = "1")]
    min_threads: NonZeroUsize,

    /// The most budgets kept in memory
    #[arg(long, value_name = "N", default_value = "1000000")]
    max_keys: NonZeroUsize,

    /// The most reservations kept in memory, and the most that wait for a store that is away
    #[arg(long, value_name = "N", default_value = "1000000")]
    max_reservations: NonZeroUsize,

    /// The most open connections. Past this number, the idlest is closed
    #[arg(long, value_name = "N", default_value = "10000")]
    max_connections: NonZeroUsize,

    /// The most calls that wait in leaky buckets. Past this number, a call that would have to wait is denied
    #[arg(long, value_name = "N", default_value = "10000")]
    max_held: usize,

    /// The most denied calls to remember, so that they are denied again without asking Redis. 0 turns this off
    #[arg(long, value_name = "N", default_value = "16384")]
    denial_cache_size: usize,

    /// How many callers each list of the status page and `top` can track. 0 turns the lists off
    #[arg(long, value_name = "N", default_value = "256")]
    top_size: u16,

    /// Keep this replica's rates and top callers out of the store, and so off the others' status pages
    #[arg(long)]
    no_summaries: bool,
}

#[derive(clap::Args)]
struct LogFlags {
    /// How log lines are written to standard error
    #[arg(long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    log_format: LogFormat,

    /// One of off, error, warn, info and debug. Denials are logged at info
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,

    /// The most denials to log in a second for each rule. 0 logs none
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
    let _flush = flags.log_settings().init();
    let telltales = Environment::of_process().telltales();
    if !telltales.is_empty() {
        tracing::warn!(
            variables = telltales.join(","),
            "`serve` ignores the variables of envoyproxy/ratelimit: to honour them, run `penstock ratelimit`"
        );
    }
    server::run(flags.into_settings(None)?)
}

impl Flags {
    pub fn log_settings(&self) -> LogSettings {
        LogSettings { format: self.log.log_format, level: self.log.log_level }
    }

    /// `default_redis` is used if `--redis` is not given.
    pub fn into_settings(self, default_redis: Option<RedisUrl>) -> Result<server::Settings> {
        let Self { listeners, bounds, store, .. } = self;
        let identity = Identity::from_files(listeners.tls_cert_file, listeners.tls_key_file);
        Ok(server::Settings {
            policy: match self.xds.into_settings()? {
                Some(xds) => PolicySource::Xds(xds.into()),
                None => PolicySource::Files(PolicyFiles::at(
                    self.config.unwrap_or_default(),
                    self.recursive,
                )),
            },
            compile: None,
            grpc_addr: listeners.grpc_addr,
            http_addr: listeners.http_addr,
            metrics_addr: listeners.metrics_addr,
            admin_addr: Some(listeners.admin_addr).filter(|address| !address.is_empty()),
            admin_token_file: listeners.admin_token_file,
            admin_users_file: listeners.admin_users_file,
            callers_file: listeners.callers_file,
            tls_listeners: TlsListeners {
                http: listeners.http_tls,
                metrics: listeners.metrics_tls,
                admin: listeners.admin_tls,
            },
            tls: identity.map(|identity| ServerTls {
                identity,
                client_ca_file: listeners.tls_client_ca_file,
                client_names: listeners.tls_client_san,
            }),
            threads: {
                let most = bounds.threads.map_or_else(thread::available_parallelism, Ok)?.get();
                bounds.min_threads.get().min(most)..=most
            },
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
                memory: MemoryBounds {
                    budgets: bounds.max_keys.get(),
                    reservations: bounds.max_reservations.get(),
                },
                max_held: bounds.max_held,
                denial_cache_size: bounds.denial_cache_size,
                top_size: bounds.top_size.into(),
            },
            stores: store.into_settings(default_redis, self.shadow)?,
            otlp: self.traces.into_settings()?,
            notify: Some(self.webhook.into_settings()?).filter(|_| !self.shadow),
            health: HealthRules::default(),
            publishes_summaries: !bounds.no_summaries,
            quirks: None,
            response_hook: None,
            pages: Vec::new(),
            background_tasks: Vec::new(),
        })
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

/// Checks a file that is read for each request. Reading a pipe would block the thread and all its calls.
fn regular_file(path: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(path);
    match path.is_file() || !path.exists() {
        true => Ok(path),
        false => Err("it is read again for each use, so it must be a regular file"),
    }
}
