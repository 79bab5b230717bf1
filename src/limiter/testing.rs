//! A limiter on each store, under one policy and one clock.

use std::sync::Arc;

use super::{Descriptor, Limiter, RateOverride, Request, Settings, Shared};
use crate::{
    policy::testing,
    store::testing::Twins,
    telemetry::Metrics,
    time::{Clock, parse_span},
};

pub const SETTINGS: Settings = Settings { denial_cache_size: 1_000, ..Settings::OFFLINE };

pub struct Rig {
    pub twins: Twins,
    /// On memory, then on Redis.
    pub limiters: [Arc<Limiter>; 2],
}

impl Rig {
    /// `rules` is the `descriptors` list of the domain `test`, and whatever follows it.
    pub async fn start(rules: &str) -> Self {
        Self::start_with(rules, SETTINGS).await
    }

    pub async fn start_with(rules: &str, settings: Settings) -> Self {
        let twins = Twins::start().await;
        let limiters = twins.stores().map(|store| {
            let shared = Shared::new(settings, twins.clock.clone(), Metrics::new().unwrap());
            shared.replace_policy(testing::rules(rules));
            Limiter::new(Arc::new(shared), store)
        });
        Self { twins, limiters }
    }

    /// Moves the clock to this long after a midnight.
    pub fn at(&self, time: &str) {
        self.twins.clock.set(Clock::MANUAL_START + parse_span(time).unwrap());
    }

    /// The value of one series, which must be the same on both stores.
    #[track_caller]
    pub fn metric(&self, series: &str) -> Option<f64> {
        let [memory, redis] = self.limiters.each_ref().map(|limiter| {
            let page = metrics_page(limiter);
            page.lines().find_map(|line| line.strip_prefix(series)?.trim().parse().ok())
        });
        assert_eq!(memory, redis, "{series}");
        memory
    }
}

pub fn metrics_page(limiter: &Limiter) -> String {
    limiter.shared.render_metrics(|| ())
}

/// Descriptors are separated by spaces. Each is `k=v,k=v`, then perhaps `*COST` (negative to
/// refund), then perhaps an override `@LIMIT/PERIOD`.
pub fn request(text: &str) -> Request {
    let descriptor = |text: &str| {
        let (text, rate) =
            text.split_once('@').map_or((text, None), |(a, b)| (a, b.split_once('/')));
        let (entries, cost) = text.split_once('*').unwrap_or((text, "1"));
        Descriptor {
            entries: testing::entries(entries),
            cost: cost.trim_start_matches('-').parse().unwrap(),
            has_own_cost: entries != text,
            refund: cost.starts_with('-'),
            rate: rate.map(|(limit, period)| RateOverride {
                limit: limit.parse().unwrap(),
                period: parse_span(period).unwrap(),
            }),
        }
    };
    let descriptors = text.split(' ').map(descriptor).collect();
    Request { domain: "test".into(), descriptors, deadline: None, no_wait: true }
}
