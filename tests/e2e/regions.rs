//! Two replicas stand for two regions. Each has its own `default` Redis, and both name the store
//! `world`, which is 40 ms away from one of them.

mod overdraft;

use std::{fs, time::Duration};

use futures_util::future::join_all;
use tempfile::NamedTempFile;

use crate::support::{
    client::{RateLimitResponse, ask_with_deadline},
    envoy::Envoy,
    penstock::{Penstock, policy},
    process::{eventually, in_time, is_strict, now},
    proxy::Proxy,
    redis::Redis,
    upstream::Upstream,
};

const ROUND_TRIP: Duration = Duration::from_millis(40);
const ENVOYS_DEADLINE: Duration = Duration::from_millis(20);
/// A lease that goes unused for this long is refunded. A starved test can take that long between two calls,
/// and then starts again.
const LEASE_IDLE: Duration = Duration::from_secs(1);

const LIMIT: usize = 200;
const LEASE: usize = 20;

fn rules(limit: usize, lease: usize) -> String {
    format!(
        "- {{ key: regional, rate_limit: {{ algorithm: sliding_log, limit: 1000, per: 1d }} }}
- key: api_key
  rate_limit:
    {{ algorithm: fixed_window, limit: {limit}, per: 365d, store: world, lease: {lease}, on_store_failure: closed }}"
    )
}

struct Region {
    replica: Penstock,
    default: Redis,
    _policy: NamedTempFile,
}

impl Region {
    fn start(policy: &str, world_url: &str) -> Self {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, policy).unwrap();
        let default = Redis::start();
        let flags = ["--redis", &default.url(), "--store", &format!("world={world_url}")];
        Self { replica: Penstock::serve(file.path(), &flags), default, _policy: file }
    }

    async fn ask_as_envoy(&self, descriptors: &str) -> RateLimitResponse {
        ask_with_deadline(self.replica.address("grpc"), descriptors, ENVOYS_DEADLINE).await
    }

    fn has_lease(&self) -> bool {
        self.replica.metric("penstock_leased_units") > 0.0
    }

    /// Calls as Envoy would until the replica holds a lease. Gives the number admitted meanwhile.
    async fn warm(&self, descriptors: &str) -> usize {
        let mut admitted = 0;
        in_time("a lease begins", async {
            while !self.has_lease() {
                admitted += usize::from(self.ask_as_envoy(descriptors).await.is_allowed());
            }
        })
        .await;
        admitted
    }
}

struct Regions {
    near: Region,
    far: Region,
    /// Between `far` and `world`.
    link: Proxy,
    world: Redis,
}

impl Regions {
    fn start() -> Self {
        Self::serve(&policy(&rules(LIMIT, LEASE)))
    }

    fn serve(policy: &str) -> Self {
        let world = Redis::start();
        let link = Proxy::start(world.port);
        link.delay(ROUND_TRIP);
        let near = Region::start(policy, &world.url());
        let far = Region::start(policy, &link.url());
        Self { near, far, link, world }
    }
}

fn count_allowed(answers: &[RateLimitResponse]) -> usize {
    answers.iter().filter(|answer| answer.is_allowed()).count()
}

/// Repeats an attempt until it has been quick enough to prove something.
async fn until_proven(attempt: impl AsyncFn() -> bool) {
    in_time("a lease lasts through the test", async { while !attempt().await {} }).await;
}

#[tokio::test]
async fn both_regions_together_admit_exactly_the_worldwide_limit() {
    let regions = Regions::start();
    let Regions { near, far, world, .. } = &regions;
    let clients = [near.replica.grpc().await, far.replica.grpc().await];
    let ask_both = async || {
        let calls = clients.iter().cycle().take(20).map(|client| client.ask("api_key"));
        count_allowed(&join_all(calls).await)
    };
    assert!(far.replica.check("api_key").allowed);
    let mut admitted = 1;
    // One may be denied early, while the other still holds a lease.
    in_time("the budget is spent", async {
        while admitted < LIMIT {
            admitted += ask_both().await;
        }
    })
    .await;
    assert_eq!(admitted + ask_both().await, LIMIT);

    assert_eq!(near.replica.check("regional*7").remaining, [993]);
    assert_eq!(far.replica.check("regional").remaining, [999]);
    let keys = [world, &near.default, &far.default].map(|redis| redis.budget_keys().len());
    assert_eq!(keys, [1; 3]);
}

#[tokio::test]
async fn under_envoys_deadline_both_regions_admit_no_more_than_the_limit() {
    let regions = Regions::start();
    let Regions { near, far, .. } = &regions;
    let mut admitted = far.warm("api_key").await;
    for _ in 0..LIMIT / 5 {
        let calls = [far, near].repeat(5).into_iter().map(|region| region.ask_as_envoy("api_key"));
        admitted += count_allowed(&join_all(calls).await);
    }
    // A call that ran out of time may have been charged, so some of the budget can go unused.
    in_time("the budget is spent", async {
        while near.has_lease() || far.has_lease() || near.replica.left("api_key") > 0 {
            admitted += usize::from(near.replica.check("api_key").allowed);
            admitted += usize::from(far.ask_as_envoy("api_key").await.is_allowed());
        }
    })
    .await;
    eprintln!("{admitted} of a limit of {LIMIT} were admitted");
    assert!((1..=LIMIT).contains(&admitted));
}

#[tokio::test]
async fn a_warm_lease_answers_without_hearing_from_the_distant_store() {
    until_proven(async || {
        let regions = Regions::start();
        let Regions { far, link, .. } = &regions;
        let started = now();
        link.hold_back();
        let cold = far.ask_as_envoy("api_key").await;
        assert!(!cold.is_allowed() && cold.is_degraded());
        link.let_through();
        far.warm("api_key").await;

        link.hold_back();
        let answers = join_all((0..LEASE / 2).map(|_| far.ask_as_envoy("api_key"))).await;
        let all_exact = answers.iter().all(|answer| answer.is_allowed() && !answer.is_degraded());
        assert!(all_exact || started.elapsed() >= LEASE_IDLE, "{answers:?}");
        all_exact
    })
    .await;
}

#[tokio::test]
async fn a_cut_spends_the_lease_and_then_gives_the_failure_answer() {
    until_proven(async || {
        let regions = Regions::start();
        let Regions { near, far, link, world } = &regions;
        let client = far.replica.grpc().await;
        let started = now();
        assert!(client.ask("api_key").await.is_allowed());
        let is_too_late = || started.elapsed() >= LEASE_IDLE;
        eventually("a lease begins", || (far.has_lease() || is_too_late()).then_some(()));

        link.point_at(None);
        link.cut();
        let mut answers = Vec::new();
        for _ in 0..2 * LEASE {
            answers.push(client.ask("api_key").await);
        }
        let (leased, refused) = answers.split_at(LEASE);
        if count_allowed(leased) < LEASE && is_too_late() {
            return false;
        }
        assert!(leased.iter().all(|answer| answer.is_allowed() && !answer.is_degraded()));
        assert!(refused.iter().all(|answer| !answer.is_allowed() && answer.is_degraded()));
        let regional = far.replica.check("regional");
        assert!(regional.allowed && !regional.degraded);

        // The other region gets all the rest, and no more.
        let mut admitted = 1 + LEASE;
        let nearby = near.replica.grpc().await;
        in_time("the budget is spent", async {
            while admitted < LIMIT {
                admitted += nearby.admitted("api_key", 20).await;
            }
        })
        .await;
        assert_eq!(admitted + nearby.admitted("api_key", 20).await, LIMIT);

        link.point_at(Some(world.port));
        assert!(!client.enforcing("api_key").await.is_allowed());
        true
    })
    .await;
}

/// Only under `STRICT` does Envoy keep its timeout of 20 ms.
#[test]
fn envoy_in_the_distant_region_is_answered_in_time() {
    let policy = policy(&rules(1_000_000, 1_000)).replace("domain: test", "domain: api");
    let regions = Regions::serve(&policy);
    let upstream = Upstream::start();
    let envoy = Envoy::start_timed("envoy.yaml", regions.far.replica.grpc_port(), &upstream);
    let send = || envoy.get("/", &[("x-api-key", b"k")]).status;
    let mut cold_requests = 0;
    eventually("a lease begins", || {
        cold_requests += 1;
        send();
        regions.far.has_lease().then_some(())
    });

    // Under `STRICT`, enough for several top-ups.
    let requests = if is_strict() { 5_000 } else { 50 };
    let allowed = || envoy.counter("cluster.service.ratelimit.ok");
    assert_eq!(send(), 200);
    let before = allowed();
    let timed = |_| {
        let started = now();
        assert_eq!(send(), 200, "a degraded answer would be a denial");
        started.elapsed()
    };
    let mut times: Vec<_> = (0..requests).map(timed).collect();
    // Envoy also lets a request through when it gives up on the answer, but does not count it here.
    let in_time = (allowed() - before) as usize;
    times.sort_unstable();
    eprintln!(
        "warm after {cold_requests} requests; then {in_time} of {requests} were answered in time. \
         Whole requests took: p50 {:.2?}, p99 {:.2?}, longest {:.2?}",
        times[requests / 2],
        times[requests * 99 / 100],
        times[requests - 1],
    );
    assert_eq!(in_time, requests);
}
