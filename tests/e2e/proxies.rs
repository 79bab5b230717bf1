//! One address that may have several servers behind it.

use futures_util::{StreamExt, stream};

use crate::support::{
    load::pass_seconds,
    mode::{MODES, Mode},
    penstock::Penstock,
    process::{eventually, free_port},
    proxy::Proxy,
    redis::Redis,
    redis_proxy::{RedisProxy, Tags},
};

const RULES: &str = "\
- { key: classic, rate_limit: { unit: year, requests_per_unit: 3 } }
- { key: log, rate_limit: { algorithm: sliding_log, limit: 3, per: 1h } }
- { key: wide, rate_limit: { unit: year, requests_per_unit: 1000 } }
- { key: held, rate_limit: { algorithm: fixed_window, limit: 100, per: 365d, hold: 1h } }";

const NOT_SINGLE: &str = "does not show itself to be a single server";
const OWNERS: usize = 25;

async fn limits_are_exact_behind(proxy: RedisProxy) {
    let ways = [(Mode::Serve, "redis"), (Mode::Serve, "redis+proxy"), (Mode::DropIn, "redis")];
    for (run, (mode, scheme)) in ways.into_iter().enumerate() {
        let servers = [(); 2].map(|()| mode.start(&proxy.url(scheme), RULES));
        // Even over one server, since it may be given more while the connection lasts.
        assert_eq!(servers[0].process.log().contains(NOT_SINGLE), scheme == "redis");
        everything_works(&servers, run);
        parallel_callers_get_exactly_the_limit(&servers, run).await;
        for server in &servers {
            assert_eq!(server.metric("penstock_store_failures_total"), 0.0);
            assert_eq!(server.metric("penstock_store_losses_total"), 0.0);
            assert_eq!(server.metric("penstock_store_up"), 1.0);
        }
    }
    assert!(proxy.servers.iter().all(|server| !server.budget_keys().is_empty()));
    let keys = proxy.servers.iter().flat_map(Redis::budget_keys);
    let classic: Vec<_> = keys.filter(|key| key.starts_with("test_classic_2-")).collect();
    assert_eq!(classic.len(), OWNERS, "each is on one server");
    assert!(classic.iter().all(|key| proxy.get(key) >= Some(3)), "a plain GET finds them");
}

pub fn everything_works([first, second]: &[Penstock; 2], run: usize) {
    for call in [format!("classic={run}"), format!("log={run}")] {
        assert_eq!(first.admitted(&call, 10), 3, "{call}");
        first.reset(&call);
        assert_eq!(second.admitted(&call, 10), 3, "{call}");
    }
    let held = format!("held={run}");
    let reservation = first.reserve(&format!("{held}*10"));
    assert!(second.renew(&reservation) && second.settle(&reservation, Some(40)));
    assert_eq!(first.left(&held), 60);

    first.set_override(&held, 500);
    eventually("the override spreads", || (second.left(&held) == 460).then_some(()));
    assert_eq!(second.listed_overrides(), Some(vec![format!("{run}:500")]));
    second.remove_override(&held);
    eventually("the override goes", || (first.left(&held) == 60).then_some(()));
}

async fn parallel_callers_get_exactly_the_limit(servers: &[Penstock; 2], run: usize) {
    let clients = [servers[0].grpc().await, servers[1].grpc().await];
    let is_admitted = async |number: usize| {
        let owner = format!("{run}-{}", number % OWNERS);
        let call = match number / OWNERS % 2 {
            0 => format!("classic={owner} wide={run}"),
            _ => format!("log={owner} wide={owner} wide={run}"),
        };
        clients[number / 7 % 2].ask(&call).await.is_allowed()
    };
    let answers = stream::iter(0..12 * OWNERS).map(is_admitted).buffer_unordered(32);
    let admitted = answers.filter(|&allowed| async move { allowed }).count().await;
    assert_eq!(admitted, 2 * 3 * OWNERS);
}

#[tokio::test]
async fn envoy_over_one_server() {
    limits_are_exact_behind(RedisProxy::envoy(1, Tags::Ignored)).await;
}

#[tokio::test]
async fn envoy_over_three_servers() {
    limits_are_exact_behind(RedisProxy::envoy(3, Tags::Ignored)).await;
}

#[tokio::test]
async fn envoy_with_hash_tags() {
    limits_are_exact_behind(RedisProxy::envoy(3, Tags::Honoured)).await;
}

#[tokio::test]
async fn twemproxy_over_three_servers() {
    limits_are_exact_behind(RedisProxy::twemproxy(3, Tags::Ignored)).await;
}

#[tokio::test]
async fn twemproxy_with_hash_tags() {
    limits_are_exact_behind(RedisProxy::twemproxy(3, Tags::Honoured)).await;
}

#[tokio::test]
async fn a_cluster_of_one_shard() {
    limits_are_exact_behind(RedisProxy::one_shard_cluster()).await;
}

#[test]
fn a_dead_server_degrades_only_its_keys_and_its_loss_is_seen() {
    for start in [RedisProxy::envoy, RedisProxy::twemproxy] {
        for mode in MODES {
            let mut proxy = start(3, Tags::Ignored);
            let server = mode.start(&proxy.url("redis"), RULES);
            let calls: Vec<_> = (0..40).map(|owner| format!("classic={owner}")).collect();
            assert!(calls.iter().all(|call| server.admitted(call, 1) == 1));
            let has_beats = |one: &Redis| !one.run::<Vec<String>>("KEYS *:beats").is_empty();
            assert!(proxy.servers.iter().all(has_beats), "a loss would show on any of them");
            let on_dead = proxy.servers[0].budget_keys().len();
            // Only following the overrides sends this command.
            let has_overrides =
                proxy.servers[0].run::<String>("INFO commandstats").contains("cmdstat_hmget");

            proxy.servers[0].process.kill();
            server.await_metric("penstock_store_up", 0.0);
            let late = mode.start(&proxy.url("redis"), RULES);
            let for_late = if has_overrides { calls.len() } else { on_dead };
            for (replica, expected) in [(&server, on_dead), (&late, for_late)] {
                let degraded = calls.iter().filter(|call| replica.check(call).degraded);
                assert_eq!(degraded.count(), expected);
                assert_eq!(replica.metric("penstock_store_up"), 0.0);
                assert_eq!(replica.get("/readyz").status, 200);
            }

            proxy.servers[0].restart();
            server.await_metric("penstock_store_up", 1.0);
            server.await_metric("penstock_store_losses_total", 1.0);
        }
    }
}

#[tokio::test]
async fn only_a_server_that_shows_itself_gets_a_call_of_many_partitions_as_one() {
    let call = (0..20).map(|owner| format!("classic={owner}")).collect::<Vec<_>>().join(" ");
    for mode in MODES {
        for (rule, is_single) in [("", true), ("-info", false)] {
            let redis = Redis::start();
            let server = mode.start(&redis.add_documented_user(&format!("~test_* {rule}")), RULES);
            assert_eq!(server.admitted(&call, 1), 1);
            assert_eq!(server.metric("penstock_store_batch_size_sum") == 1.0, is_single);
            assert_eq!(server.process.log().contains(NOT_SINGLE), !is_single);
            assert_eq!(server.admitted(&call, 9), 2);
        }
    }
}

fn assert_is_taken_for_a_single_server(server: &Penstock, redis: &Redis) {
    eventually("Redis decides", || (!server.check("wide=1").degraded).then_some(()));
    assert!(!server.process.log().contains(NOT_SINGLE));
    assert!(redis.run::<Vec<String>>("KEYS *:beats").len() <= 1);
}

/// Like twemproxy, a load balancer whose server is away hangs up on `INFO`.
#[test]
fn a_server_that_comes_back_behind_a_load_balancer_is_not_taken_for_a_proxy() {
    let redis = Redis::start();
    let balancer = Proxy::start(redis.port);
    for connections in 1..=6 {
        balancer.turn_away(connections);
        let flags = ["--redis", &balancer.url(), "--threads", "1", "--min-threads", "1"];
        assert_is_taken_for_a_single_server(&Penstock::start(RULES, &flags), &redis);
    }
}

#[test]
fn a_server_that_is_busy_when_asked_what_it_is_is_not_taken_for_a_proxy() {
    let redis = Redis::start_on(free_port(), &["lua-time-limit 1"]);
    let relay = Proxy::start(redis.port);
    let server = Penstock::start(RULES, &["--redis", &relay.url()]);
    std::thread::scope(|scope| {
        let script = scope.spawn(|| {
            eventually("the endless script has run", || {
                let error = redis.try_run::<()>("EVAL repeat\nuntil(false) 0").err()?;
                (error.code() != Some("BUSY")).then_some(())
            })
        });
        eventually("Redis is busy", || redis.try_run::<()>("PING").err());
        relay.hold_back_replies();
        relay.cut();
        // The replica reconnects and is refused `INFO`, but learns of it only when Redis is free again.
        pass_seconds(0.5);
        eventually("the script is killed", || {
            redis.try_run::<()>("SCRIPT KILL").ok();
            script.is_finished().then_some(())
        });
    });
    relay.let_through();
    assert_is_taken_for_a_single_server(&server, &redis);
}
