//! Test helpers: a limiter on memory and one on Redis, with the same policy and clock.

mod mesh;

use std::sync::Arc;

pub use self::mesh::{Mesh, gap};
use super::{Descriptor, Limiter, RateOverride, Request, Settings, Shared};
use crate::{
    features::reservations::{Actual, SettleError, SettleState},
    policy::{DEFAULT_STORE, testing},
    store::{
        Backend, Catalog, MemoryStore, NamedStore,
        testing::{BOUNDS, Redis, redis_backend},
    },
    telemetry::{Metrics, StoreMetrics},
    time::{Clock, parse_span},
};

pub const SETTINGS: Settings =
    Settings { denial_cache_size: 1_000, memory: BOUNDS, ..Settings::OFFLINE };

/// Makes a replica's limiter. `rules` is the `descriptors` list of the domain `test`, and whatever
/// follows it. `backend` makes each of the stores `names`, given the replica's memory.
pub async fn replica(
    rules: &str,
    settings: Settings,
    clock: &Clock,
    names: &[&str],
    backend: impl Fn(&str, &Arc<MemoryStore>, StoreMetrics) -> Arc<dyn Backend>,
) -> Arc<Limiter> {
    let (metrics, memory) =
        (Metrics::new().unwrap(), MemoryStore::new(settings.memory, clock.clone()));
    let store = |&name: &&str| {
        let metrics = metrics.of_store(name, names.len() > 1);
        NamedStore::new(name, backend(name, &memory, metrics.clone()), metrics)
    };
    let catalog = Catalog::of(names.iter().map(store).collect(), memory);
    let shared = Shared::new(settings, catalog, clock.clone(), metrics);
    shared.replace_policy(testing::rules(rules)).unwrap();
    Limiter::connect(Arc::new(shared)).await
}

pub struct Rig {
    pub clock: Clock,
    pub server: Redis,
    /// The limiter on memory, and then the one on Redis.
    pub limiters: [Arc<Limiter>; 2],
}

async fn on_redis(rules: &str, settings: Settings, clock: &Clock, server: &Redis) -> Arc<Limiter> {
    replica(rules, settings, clock, &[DEFAULT_STORE], |_, _, metrics| {
        redis_backend(server, clock, metrics)
    })
    .await
}

impl Rig {
    pub async fn start(rules: &str) -> Self {
        Self::start_with(rules, SETTINGS).await
    }

    pub async fn start_with(rules: &str, settings: Settings) -> Self {
        let (clock, server) = (Clock::manual(), Redis::start());
        let on_memory =
            replica(rules, settings, &clock, &[DEFAULT_STORE], |_, memory, _| memory.clone());
        let limiters = [on_memory.await, on_redis(rules, settings, &clock, &server).await];
        Self { clock, server, limiters }
    }

    /// Starts another replica on the same Redis.
    pub async fn replica(&self, rules: &str) -> Arc<Limiter> {
        on_redis(rules, SETTINGS, &self.clock, &self.server).await
    }

    /// Kills Redis, and waits until the limiter on it has noticed.
    pub async fn stop_redis(&mut self) {
        self.server.process.kill();
        self.limiters[1].finish().await;
    }

    /// Sets the clock to this long after its start, which is a midnight.
    pub fn at(&self, time: &str) {
        self.clock.set(Clock::MANUAL_START + parse_span(time).unwrap());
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

impl Rig {
    pub fn pass(&self, span: u64) {
        self.clock.set(self.clock.now() + span);
    }

    /// Makes the call `times` times on each store, and returns each store's reservation ids.
    pub async fn reserve_all(&self, call: &Request, times: usize) -> [Vec<String>; 2] {
        let mut all = [Vec::new(), Vec::new()];
        for (limiter, ids) in self.limiters.iter().zip(&mut all) {
            for _ in 0..times {
                ids.extend(
                    limiter.decide(&limiter.shared.rules(), call).await.unwrap().reservation,
                );
            }
        }
        assert_eq!(all[0].len(), all[1].len());
        all
    }

    pub async fn settle_all(&self, all: [Vec<String>; 2], actual: Actual) {
        for (limiter, ids) in self.limiters.iter().zip(all) {
            for id in ids {
                assert_eq!(
                    limiter.settle_state(id.as_bytes(), actual.clone()).await,
                    Ok(SettleState::Settled)
                );
            }
        }
    }
}

impl Limiter {
    pub fn settle_state(
        self: &Arc<Self>,
        id: &[u8],
        actual: Actual,
    ) -> impl Future<Output = Result<SettleState, SettleError>> + use<> {
        let settling = self.settle(id, actual);
        async { Ok(settling.await?.state) }
    }

    /// Retries unconfirmed reservation writes, as maintenance does four times a second.
    pub async fn retry_writes(&self) {
        for store in self.reservations.store_ids() {
            self.reservations.clone().retry(store).await;
        }
    }
}

/// The sum of a metric's series.
pub fn total(limiter: &Limiter, metric: &str) -> u64 {
    let page = metrics_page(limiter);
    let series = page.lines().filter(|line| line.starts_with(metric));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

pub fn metrics_page(limiter: &Limiter) -> String {
    let mut page = Vec::new();
    limiter.shared.write_metrics(&mut page, || ()).unwrap();
    String::from_utf8(page).unwrap()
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
    Request::new("test".into(), descriptors)
}
