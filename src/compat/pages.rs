//! The Go service's read-only listeners: its debug port, and its Prometheus port.

use std::{
    collections::BTreeMap,
    fmt::Write,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use anyhow::Result;
use metrics_exporter_prometheus::formatting::{sanitize_label_key, sanitize_metric_name};

use super::{
    Environment,
    mapper::{Mapper, Series},
    stats::{Stats, key_of},
};
use crate::{api::envoy, limiter::Shared, server::PageListener, telemetry::label};

pub fn debug(env: &Environment, stats: Arc<Stats>) -> Result<PageListener> {
    let render = move |path: &str, shared: &Shared, _: &dyn Fn() -> String| match path {
        "/" => Some("/rlconfig: the policy in force\n/stats: the statistics\n".to_owned()),
        "/rlconfig" => Some(describe_policy(shared)),
        "/stats" => {
            let mut page = String::new();
            stats.each(|counter, count| page += &format!("{}: {count}\n", counter.name));
            Some(page)
        }
        _ => None,
    };
    let address = env.address("DEBUG_", "0.0.0.0", 6070)?;
    Ok(PageListener { setting: "DEBUG_PORT", address, pages: Arc::new(render) })
}

fn describe_policy(shared: &Shared) -> String {
    let mut page = String::new();
    for rule in &shared.rules().policy.rules {
        let limits = rule.limits.iter().map(|limit| (envoy::current_limit(limit), limit.shadow));
        for (limit, shadow) in limits.chain(rule.limits.is_empty().then(Default::default)) {
            let key = key_of(rule, None);
            let unit = limit.unit().as_str_name();
            let count = limit.requests_per_unit;
            let times = limit
                .unit_multiplier
                .map(|times| format!(" unit_multiplier={times}"))
                .unwrap_or_default();
            let modes = format!("shadow_mode: {shadow}, quota_mode: {}", rule.quota_mode);
            page += &format!("{key}: unit={unit}{times} requests_per_unit={count}, {modes}\n");
        }
    }
    page
}

/// Penstock's own metrics follow the Go service's.
pub fn prometheus(env: &Environment, stats: Arc<Stats>, mapper: Mapper) -> PageListener {
    let address = env.text("PROMETHEUS_ADDR", ":9090");
    let metrics_path = env.text("PROMETHEUS_PATH", "/metrics");
    let render = move |path: &str, _: &Shared, native: &dyn Fn() -> String| {
        (path == metrics_path)
            .then(|| counters(&stats, &mapper) + &response_times(&stats, &mapper) + &native())
    };
    PageListener { setting: "PROMETHEUS_ADDR", address, pages: Arc::new(render) }
}

fn labels_of(series: &Series) -> Vec<String> {
    series.labels.iter().map(|(key, value)| label(&sanitize_label_key(key), value)).collect()
}

/// Statistics that map to the same series are summed.
fn counters(stats: &Stats, mapper: &Mapper) -> String {
    let mut families = BTreeMap::<String, BTreeMap<String, f64>>::new();
    stats.each(|counter, count| {
        if let Some(series) = counter.series.get_or_init(|| mapper.map(&counter.name, false)) {
            let family = families.entry(sanitize_metric_name(&series.name)).or_default();
            *family.entry(labels_of(series).join(",")).or_default() += count as f64 * series.scale;
        }
    });
    let mut page = String::new();
    for (name, family) in families {
        writeln!(page, "# TYPE {name} counter").ok();
        for (labels, sum) in family {
            let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
            writeln!(page, "{name}{labels} {sum}").ok();
        }
    }
    page
}

fn response_times(stats: &Stats, mapper: &Mapper) -> String {
    let Some(series) = mapper.map(&stats.response_time_name(), true) else { return String::new() };
    let times = (0_u32..)
        .zip(&stats.response_times)
        .map(|(ms, calls)| (f64::from(ms) * series.scale, calls.load(Relaxed)));
    let times: Vec<_> = times.filter(|(_, calls)| *calls > 0).collect();
    let up_to = |bound: f64| {
        times.iter().filter(|(time, _)| *time <= bound).map(|(_, calls)| calls).sum::<u64>()
    };
    let name = sanitize_metric_name(&series.name);
    let labels = labels_of(&series);
    let mut page = format!(
        "# TYPE {name} {}\n",
        if series.buckets.is_some() { "histogram" } else { "summary" }
    );
    for bound in series.buckets.iter().flat_map(|all| all.iter().copied().chain([f64::INFINITY])) {
        let le = format!("le=\"{}\"", bound.to_string().replace("inf", "+Inf"));
        writeln!(
            page,
            "{name}_bucket{{{}}} {}",
            [&labels[..], &[le]].concat().join(","),
            up_to(bound)
        )
        .ok();
    }
    let labels = labels.join(",");
    let sum = times.iter().fold(0.0, |sum, (time, calls)| sum + time * *calls as f64);
    page + &format!(
        "{name}_sum{{{labels}}} {sum}\n{name}_count{{{labels}}} {}\n",
        up_to(f64::INFINITY)
    )
}
