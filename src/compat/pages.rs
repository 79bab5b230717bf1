//! The Go service's read-only listeners: its debug port, and its Prometheus port.

use std::{
    collections::BTreeMap,
    fmt::Write as _,
    io::{self, Write},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use anyhow::Result;
use metrics_exporter_prometheus::formatting::{sanitize_label_key, sanitize_metric_name};

use super::{
    Environment,
    mapper::{Mapper, Series},
    stats::{Counter, Exposed, Stats, key_of},
};
use crate::{
    api::{Page, envoy},
    limiter::Shared,
    server::PageListener,
    telemetry::label,
};

pub fn debug(env: &Environment, stats: Arc<Stats>) -> Result<PageListener> {
    let index: Page = Arc::new(|page, _, _| {
        page.write_all(b"/rlconfig: the policy in force\n/stats: the statistics\n")
    });
    let policy: Page = Arc::new(|page, shared, _| write_policy(page, shared));
    let statistics: Page = Arc::new(move |page, _, _| {
        for counter in stats.counted().iter() {
            writeln!(page, "{}: {}", counter.name, counter.count.load(Relaxed))?;
        }
        Ok(())
    });
    let pages = [("/", index), ("/rlconfig", policy), ("/stats", statistics)];
    let pages = Arc::new(pages.map(|(path, page)| (path.to_owned(), page)).into());
    let address = env.address("DEBUG_", "0.0.0.0", 6070)?;
    Ok(PageListener { setting: "DEBUG_PORT", address, pages })
}

fn write_policy(page: &mut dyn Write, shared: &Shared) -> io::Result<()> {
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
            writeln!(page, "{key}: unit={unit}{times} requests_per_unit={count}, {modes}")?;
        }
    }
    Ok(())
}

/// The Prometheus listener. Its page has the Go service's metrics, followed by Penstock's own.
pub fn prometheus(env: &Environment, stats: Arc<Stats>, mapper: Mapper) -> PageListener {
    let address = env.text("PROMETHEUS_ADDR", ":9090");
    let metrics_path = env.text("PROMETHEUS_PATH", "/metrics");
    let page: Page = Arc::new(move |page, _, native| {
        write_counters(page, &stats, &mapper)?;
        page.write_all(response_times(&stats, &mapper).as_bytes())?;
        native(page)
    });
    let pages = Arc::new(BTreeMap::from([(metrics_path, page)]));
    PageListener { setting: "PROMETHEUS_ADDR", address, pages }
}

fn labels_of(series: &Series) -> Vec<String> {
    series.labels.iter().map(|(key, value)| label(&sanitize_label_key(key), value)).collect()
}

/// Returns a counter's Prometheus series, or None if the mapping drops it.
fn exposed<'c>(counter: &'c Counter, mapper: &Mapper) -> Option<&'c Exposed> {
    let expose = || {
        let series = mapper.map(&counter.name, false)?;
        let name = sanitize_metric_name(&series.name);
        let labels = labels_of(&series).join(",");
        // Keep the braces even with no labels, so that the series of one metric sort together.
        let text = format!("{name}{{{labels}}}").as_str().into();
        Some(Box::new(Exposed { text, scale: series.scale }))
    };
    counter.series.get_or_init(expose).as_deref()
}

/// Statistics that map to the same series are summed.
fn write_counters(page: &mut dyn Write, stats: &Stats, mapper: &Mapper) -> io::Result<()> {
    let text_of = |counter| exposed(counter, mapper).map_or("", |exposed| &exposed.text);
    let value_of = |counter: &&Counter| {
        let scale = exposed(counter, mapper).map_or(0.0, |exposed| exposed.scale);
        counter.count.load(Relaxed) as f64 * scale
    };
    let counted = stats.counted();
    let mut counters: Vec<_> =
        counted.iter().filter(|counter| exposed(counter, mapper).is_some()).collect();
    counters.sort_unstable_by_key(|counter| text_of(counter));
    let mut metric = None;
    for same in counters.chunk_by(|a, b| text_of(a) == text_of(b)) {
        let text = text_of(same[0]);
        let name = text.split('{').next().unwrap_or_default();
        if metric.replace(name) != Some(name) {
            writeln!(page, "# TYPE {name} counter")?;
        }
        let sum: f64 = same.iter().map(value_of).sum();
        writeln!(page, "{} {sum}", text.strip_suffix("{}").unwrap_or(text))?;
    }
    Ok(())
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
