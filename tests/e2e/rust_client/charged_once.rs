//! A call is billed once, at what it used, whatever fails. Each test has both stores behind it.

use std::{convert::Infallible, fs, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::FutureExt;
use http_body_util::Empty;
use penstock_client::{
    Builder, Call, Client, Decision, Error, LimitLayer, RetryBudget, SettleState, WhenAway,
};
use tempfile::NamedTempFile;
use tower::{Layer, ServiceExt, service_fn};
use tracing::subscriber::DefaultGuard;

use super::relay::Relay;
use crate::support::{
    penstock::Penstock,
    postgres::Postgres,
    process::{NEVER, Signal, eventually, in_time},
    redis::Redis,
};

const RULES: &str = "\
- key: redis
  rate_limit: &spend
    algorithm: fixed_window
    limit: 1000000
    calendar: month
    cost: { input_tokens: 3, output_tokens: 15 }
    hold: 10m
    on_store_failure: closed
- { key: postgres, rate_limit: { <<: *spend, store: ledger } }
- { key: slots, rate_limit: { algorithm: concurrency, limit: 9, hold: 10m, on_store_failure: closed } }
- { key: plain, rate_limit: { algorithm: sliding_log, limit: 9, per: 1d } }";
const ESTIMATE: u64 = 63_000;
const COST: u64 = 810;
const NO_RETRIES: RetryBudget = RetryBudget { burst: 0.0, per_second: 0.0, per_call: 0.0 };

struct Stores {
    redis: Redis,
    postgres: Postgres,
}

impl Stores {
    fn start() -> Self {
        Self { redis: Redis::start(), postgres: Postgres::start() }
    }

    fn serve(&self, flags: &[&str]) -> Penstock {
        let (redis, ledger) = (self.redis.url(), format!("ledger={}", self.postgres.url()));
        Penstock::start(RULES, &[&["--redis", &redis, "--store", &ledger], flags].concat())
    }
}

fn builder(addresses: &[&str], when_away: WhenAway) -> Builder {
    super::builder(addresses, when_away).settle_timeout(NEVER)
}

fn call() -> Call {
    let add = |call: Call, key| call.descriptor([(key, "v")]);
    let call = ["redis", "postgres", "slots"].into_iter().fold(Call::new("test"), add);
    call.amount("input_tokens", 1_000).amount("output_tokens", 4_000)
}

fn with_usage(mut decision: Decision) -> Decision {
    assert!(decision.allowed, "{decision:?}");
    decision.reservation.usage.amounts =
        [("input_tokens".into(), 20), ("output_tokens".into(), 50)].into();
    decision
}

async fn reserve(client: &Client) -> Decision {
    with_usage(in_time("it is reserved", client.reserve(&call(), NEVER)).await.unwrap())
}

async fn flush(client: &Client) {
    in_time("the settles have ended", client.flush()).await;
}

/// The spend in Redis and in PostgreSQL, and the slots that are held.
fn bill(server: &Penstock) -> [u64; 3] {
    [("redis=v", 1_000_000), ("postgres=v", 1_000_000), ("slots=v", 9)]
        .map(|(descriptor, limit)| limit - server.left(descriptor))
}

/// For a test in which a replica may still be undoing an attempt that timed out.
#[track_caller]
fn await_bill(server: &Penstock, expected: [u64; 3]) {
    eventually(&format!("the bill is {expected:?}"), || (bill(server) == expected).then_some(()));
}

fn capture_log() -> (NamedTempFile, DefaultGuard) {
    let log = NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(Arc::new(log.reopen().unwrap()));
    (log, tracing::subscriber::set_default(subscriber.finish()))
}

#[tokio::test]
async fn a_settle_outlasts_a_pause_of_redis_with_default_timeouts() {
    let stores = Stores::start();
    let (hurried, server) = (stores.serve(&["--store-timeout", "250ms"]), stores.serve(&[]));
    let client = Client::builder([hurried.address("grpc")], WhenAway::Closed).build().unwrap();
    let decision = reserve(&client).await;
    stores.redis.run::<()>("CLIENT PAUSE 1000");
    assert!(decision.reservation.settle().await.unwrap());
    await_bill(&server, [COST, COST, 0]);
}

#[tokio::test]
async fn a_lost_reply_is_charged_once() {
    let stores = Stores::start();
    let server = stores.serve(&[]);
    let relay = Relay::start(server.address("grpc")).await;
    let client = builder(&[&relay.address], WhenAway::Closed).build().unwrap();
    relay.lose(2);
    let mut first = reserve(&client).await;
    assert!(relay.has_lost_all() && first.attempts >= 3, "{first:?}");
    let used: Vec<_> = first.limits.iter().map(|limit| limit.used).collect();
    assert_eq!(used, [ESTIMATE, ESTIMATE, 1]);
    assert!(!format!("{first:?}").contains(first.reservation.id().unwrap()));
    relay.lose(1);
    assert_eq!(first.reservation.try_settle().await.unwrap(), SettleState::AlreadySettled);
    assert_eq!(bill(&server), [COST, COST, 0]);

    let mut second = reserve(&client).await;
    assert_ne!(first.reservation.id(), second.reservation.id());
    assert_eq!(second.reservation.try_settle().await.unwrap(), SettleState::Settled);
    assert_eq!(bill(&server), [2 * COST, 2 * COST, 0]);
}

#[tokio::test]
async fn a_reserving_layer_repeats_a_check_whose_reply_is_lost() {
    let stores = Stores::start();
    let server = stores.serve(&[]);
    let relay = Relay::start(server.address("grpc")).await;
    let client = builder(&[&relay.address], WhenAway::Closed).build().unwrap();
    let layer = LimitLayer::new(client.clone(), |_| Some(call())).reserving();
    let service = layer.layer(service_fn(async |_: http::Request<()>| {
        Ok::<_, Infallible>(http::Response::new(Empty::<Bytes>::new()))
    }));
    relay.lose(1);
    assert_eq!(service.oneshot(http::Request::new(())).await.unwrap().status(), 200);
    flush(&client).await;
    assert!(relay.has_lost_all());
    assert_eq!(bill(&server), [ESTIMATE, ESTIMATE, 0]);
}

#[tokio::test]
async fn a_call_that_gets_no_reply_or_is_cancelled_pays_only_what_it_used() {
    let stores = Stores::start();
    let server = stores.serve(&[]);
    let relay = Relay::start(server.address("grpc")).await;
    for (when_away, cost) in [(WhenAway::Closed, 0), (WhenAway::Open, COST)] {
        let client = builder(&[&relay.address], when_away).build().unwrap();
        relay.lose(4);
        let decision = client.reserve(&call(), Duration::ZERO).await.unwrap();
        assert_eq!((decision.away, decision.allowed), (true, when_away == WhenAway::Open));
        if decision.allowed {
            drop(with_usage(decision));
        }
        flush(&client).await;
        assert!(relay.has_lost_all());
        assert_eq!(bill(&server), [cost, cost, 0], "{when_away:?}");
    }

    let client = builder(&[server.address("grpc")], WhenAway::Closed).build().unwrap();
    assert!(client.reserve(&call(), NEVER).now_or_never().is_none(), "it is dropped unanswered");
    flush(&client).await;
    assert_eq!(bill(&server), [COST, COST, 0]);
}

#[tokio::test]
async fn a_caller_s_own_id_makes_any_check_a_repeat() {
    let stores = Stores::start();
    let server = stores.serve(&[]);
    let relay = Relay::start(server.address("grpc")).await;
    let client =
        builder(&[&relay.address], WhenAway::Closed).retry_budget(NO_RETRIES).build().unwrap();
    let plain = super::call("plain").request_id("order-1");
    for _ in 0..2 {
        assert!(client.check(&plain).await.unwrap().allowed);
    }
    assert_eq!(server.left("plain=v"), 8);
    let too_long = client.check(&call().request_id("x".repeat(257))).await;
    assert!(matches!(too_long, Err(Error::Refused(_))), "{too_long:?}");

    let call = call().request_id("order-2");
    relay.lose(1);
    assert!(client.reserve(&call, Duration::ZERO).await.unwrap().away);
    flush(&client).await;
    let mut decision = with_usage(client.reserve(&call, Duration::ZERO).await.unwrap());
    assert_eq!(decision.reservation.try_settle().await.unwrap(), SettleState::Settled);
    assert_eq!(bill(&server), [COST, COST, 0]);
}

#[tokio::test]
async fn a_check_that_times_out_goes_to_another_replica() {
    let stores = Stores::start();
    let (stopped, server) = (stores.serve(&[]), stores.serve(&[]));
    let client = builder(&[stopped.address("grpc"), server.address("grpc")], WhenAway::Closed);
    let client = client.timeout(Duration::from_secs(1)).build().unwrap();
    stopped.process.signal(Signal::STOP);
    let attempts = reserve(&client).await.attempts + reserve(&client).await.attempts;
    assert!(attempts > 2);
    flush(&client).await;
    await_bill(&server, [2 * COST, 2 * COST, 0]);
}

#[tokio::test]
async fn a_dropped_guard_is_settled_despite_a_dead_replica_open_breakers_and_no_retries() {
    let stores = Stores::start();
    let (mut dying, server) = (stores.serve(&[]), stores.serve(&[]));
    let relay = Relay::start(server.address("grpc")).await;
    let client = builder(&[dying.address("grpc"), &relay.address], WhenAway::Closed);
    let client = client.retry_budget(NO_RETRIES).build().unwrap();
    let one_from_each = [reserve(&client).await, reserve(&client).await];
    dying.process.kill();
    relay.lose(5);
    drop(one_from_each);
    flush(&client).await;
    assert!(relay.has_lost_all());
    assert_eq!(bill(&server), [2 * COST, 2 * COST, 0]);
}

#[tokio::test]
async fn unknown_amounts_can_be_corrected_and_never_keep_a_slot() {
    let stores = Stores::start();
    let server = stores.serve(&[]);
    let client = builder(&[server.address("grpc")], WhenAway::Closed).build().unwrap();
    let mistaken = async || {
        let mut decision = reserve(&client).await;
        decision.reservation.usage.amounts = [("prompt_tokens".into(), 20)].into();
        decision
    };
    let mut decision = mistaken().await;
    let refusal = decision.reservation.try_settle().await;
    assert!(matches!(&refusal, Err(Error::Refused(cause)) if cause.contains("prompt_tokens")));
    assert!(with_usage(decision).reservation.settle().await.unwrap());
    assert_eq!(bill(&server), [COST, COST, 0]);

    assert!(matches!(mistaken().await.reservation.settle().await, Err(Error::Refused(_))));
    assert_eq!(bill(&server), [COST + ESTIMATE, COST + ESTIMATE, 0]);
}

#[test]
fn a_settle_that_is_given_up_is_logged_without_its_id() {
    let (stores, (log, _logging)) = (Stores::start(), capture_log());
    let mut server = stores.serve(&[]);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let ids = runtime.block_on(async {
        let client = builder(&[server.address("grpc")], WhenAway::Closed);
        let client = client.settle_timeout(Duration::from_millis(300)).build().unwrap();
        let (awaited, dropped) = (reserve(&client).await, reserve(&client).await);
        let ids = [&awaited, &dropped].map(|own| own.reservation.id().unwrap().to_owned());
        server.process.kill();
        assert!(matches!(awaited.reservation.settle().await, Err(Error::Unsettled(_))));
        ids
    });
    drop(runtime);
    let log = fs::read_to_string(log).unwrap();
    let given_up: Vec<_> = log.lines().filter(|line| line.contains("given up")).collect();
    assert!(given_up.len() == 2 && given_up[1].contains("the runtime ended"), "{log}");
    assert!(given_up.iter().all(|line| line.contains(r#""output_tokens": 50"#)), "{log}");
    assert!(ids.iter().all(|id| !log.contains(id)), "{log}");
}
