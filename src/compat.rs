//! Drop-in mode: all that exists only to imitate envoyproxy/ratelimit, "the Go service".

mod answers;
mod environment;
mod flags;
mod mapper;
mod pages;
mod quirks;
mod runtime;
mod sinks;
mod stats;

use std::{sync::Arc, time::Duration};

use anyhow::Result;

use self::{
    answers::Answers, mapper::Mapper, quirks::GoQuirks, runtime::RuntimeDirectory, sinks::Sink,
    stats::Stats,
};
pub use self::{environment::Environment, flags::native_flags};
use crate::{
    api::HealthRules,
    server::{self, PolicySource},
    store::RedisSettings,
};

/// Adds to the native settings what no flag can say.
pub fn adapt(env: &Environment, settings: &mut server::Settings) -> Result<()> {
    let stats =
        Arc::new(Stats::new(env.parse("NEAR_LIMIT_RATIO", 0.8)?, env.pairs("EXTRA_TAGS", ':')?));
    settings.compile =
        if env.flag("MERGE_DOMAIN_CONFIG")? { runtime::compile_merging } else { runtime::compile };
    match &mut settings.policy {
        PolicySource::Xds(xds) => {
            let metadata = env.text("CONFIG_GRPC_XDS_NODE_METADATA", "");
            let pairs = metadata.split(',').filter_map(|pair| pair.split_once('='));
            xds.node_metadata =
                pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
            for (name, value) in env.pairs("CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS", ':')? {
                let refusal = "CONFIG_GRPC_XDS_CLIENT_ADDITIONAL_HEADERS holds an invalid header";
                let header = name.parse::<http::HeaderName>().ok().zip(value.trim().parse().ok());
                xds.headers.extend([header.ok_or_else(|| anyhow::anyhow!(refusal))?]);
            }
        }
        PolicySource::Files(files) if !env.has("PENSTOCK_CONFIG") => {
            let directory = RuntimeDirectory::new(env)?;
            files.list = Arc::new(move || directory.list());
        }
        PolicySource::Files(_) => {}
    }
    if !env.has("PENSTOCK_ADMIN_ADDR") {
        settings.admin_addr = None;
    }
    settings.health = HealthRules {
        needs_policy: !env.flag("FORCE_START_WITHOUT_INITIAL_CONFIG")?,
        needs_domain: env.flag("HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED")?,
        needs_store: env.flag("REDIS_HEALTH_CHECK_ACTIVE_CONNECTION")?,
        extra_service_name: Some("ratelimit"),
    };
    adapt_stores(env, settings)?;
    if let Some(otlp) = &mut settings.otlp {
        for (key, variable) in
            [("service.namespace", "NAMESPACE"), ("service.instance.id", "INSTANCE_ID")]
        {
            otlp.resource.extend(
                env.get(&format!("TRACING_SERVICE_{variable}")).map(|text| (key.into(), text)),
            );
        }
    }
    settings.quirks = Some(Arc::new(GoQuirks::new(env, stats.clone(), settings.redis.len())?));
    settings.response_hook = Some(Arc::new(Answers::new(env, stats.clone())?));
    settings.pages.push(pages::debug(env, stats.clone())?);
    if !env.flag("DISABLE_STATS")? {
        if env.flag("USE_PROMETHEUS")? {
            settings.pages.push(pages::prometheus(
                env,
                stats.clone(),
                Mapper::for_prometheus(env)?,
            ));
        }
        let interval = env.duration("STATS_FLUSH_INTERVAL")?.unwrap_or(Duration::from_secs(10));
        if let Some(sink) = Sink::of(env)? {
            let stats = stats.clone();
            settings
                .background_tasks
                .push(Box::new(move |stop| Box::pin(sink.feed(stats, interval, stop))));
        }
    }
    env.note_unused();
    Ok(())
}

fn adapt_stores(env: &Environment, settings: &mut server::Settings) -> Result<()> {
    let Some(main) = settings.redis.first_mut() else { return Ok(()) };
    main.tls = flags::redis_tls(env, main.tls.clone())?;
    if env.flag("REDIS_PERSECOND")? {
        let url = flags::redis_url(env, "REDIS_PERSECOND")?;
        let second = RedisSettings {
            url: url.parse().map_err(anyhow::Error::msg)?,
            password_file: None,
            ..main.clone()
        };
        settings.redis.push(second);
    }
    Ok(())
}
