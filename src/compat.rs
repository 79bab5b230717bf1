//! Drop-in mode: all that exists only to imitate envoyproxy/ratelimit, "the Go service".

mod environment;
mod listeners;
mod mapper;
mod native;
mod pages;
mod policy_source;
mod quirks;
mod responses;
mod runtime;
mod sinks;
mod stats;
mod stores;
mod telemetry;

use std::{sync::Arc, time::Duration};

use anyhow::Result;

pub use self::{
    environment::Environment, native::NativeFlags, stores::default_redis_url,
    telemetry::log_settings,
};
use self::{
    mapper::Mapper, quirks::GoQuirks, responses::GoResponses, sinks::StatsdSink, stats::Stats,
};
use crate::{
    api::HealthRules,
    limiter,
    policy::FailureAnswer,
    server::{BackgroundTask, Lifetime, PageListener, Settings},
};

/// Builds the server's settings from the Go service's variables. A native flag that is set wins over them.
///
/// `base` is what `serve` makes of the native flags. It supplies all that the Go service has no
/// variable for, such as the number of threads.
pub fn settings(env: &Environment, native: &NativeFlags, base: Settings) -> Result<Settings> {
    let near_limit_ratio = env.parse("NEAR_LIMIT_RATIO", 0.8)?;
    let stats = Arc::new(Stats::new(near_limit_ratio, env.pairs("EXTRA_TAGS", ':')?));
    let stores = stores::settings(env, native, base.stores)?;
    let merges_domains = env.flag("MERGE_DOMAIN_CONFIG")?;
    let max_age =
        native.get("max_connection_age").map_or_else(|| listeners::max_connection_age(env), Ok)?;
    let settings = Settings {
        policy: policy_source::settings(env, native, base.policy)?,
        compile: Some(if merges_domains { runtime::compile_merging } else { runtime::compile }),
        grpc_addr: native.get("grpc_addr").unwrap_or(listeners::grpc_addr(env)?),
        http_addr: native.get("http_addr").unwrap_or(listeners::http_addr(env)?),
        admin_addr: base.admin_addr.filter(|_| native.is_set("admin_addr")),
        tls: listeners::tls(env, native)?,
        lifetime: Lifetime { max_age, ..base.lifetime },
        limiter: limiter::Settings {
            on_store_failure: native.get("on_store_failure").or(Some(FailureAnswer::Error)),
            shadow: native.get("shadow").unwrap_or(env.flag("SHADOW_MODE")?),
            denial_log_rate: telemetry::denial_log_rate(env, native, base.limiter.denial_log_rate)?,
            ..base.limiter
        },
        otlp: telemetry::otlp(env, native, base.otlp)?,
        health: health_rules(env)?,
        quirks: Some(Arc::new(GoQuirks::new(env, stats.clone(), &stores)?)),
        stores,
        response_hook: Some(Arc::new(GoResponses::new(env, stats.clone())?)),
        pages: page_listeners(env, &stats)?,
        background_tasks: statsd_task(env, stats)?.into_iter().collect(),
        ..base
    };
    env.warn_of_ignored();
    Ok(settings)
}

fn health_rules(env: &Environment) -> Result<HealthRules> {
    Ok(HealthRules {
        needs_policy: !env.flag("FORCE_START_WITHOUT_INITIAL_CONFIG")?,
        needs_domain: env.flag("HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED")?,
        needs_store: env.flag("REDIS_HEALTH_CHECK_ACTIVE_CONNECTION")?,
        extra_service_name: Some("ratelimit"),
    })
}

fn page_listeners(env: &Environment, stats: &Arc<Stats>) -> Result<Vec<PageListener>> {
    let mut listeners = vec![pages::debug(env, stats.clone())?];
    if !env.flag("DISABLE_STATS")? && env.flag("USE_PROMETHEUS")? {
        listeners.push(pages::prometheus(env, stats.clone(), Mapper::for_prometheus(env)?));
    }
    Ok(listeners)
}

fn statsd_task(env: &Environment, stats: Arc<Stats>) -> Result<Option<BackgroundTask>> {
    if env.flag("DISABLE_STATS")? {
        return Ok(None);
    }
    let interval = env.duration("STATS_FLUSH_INTERVAL")?.unwrap_or(Duration::from_secs(10));
    let Some(sink) = StatsdSink::from_env(env)? else { return Ok(None) };
    Ok(Some(Box::new(move |stop| Box::pin(sink.run(stats, interval, stop)))))
}
