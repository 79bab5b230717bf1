//! The variables of envoyproxy/ratelimit, and its counters in Redis.

use std::{
    io::Read,
    net::{TcpListener, UdpSocket},
};

use crate::support::{
    certificates::Authority,
    client::{RateLimitResponse, request},
    drop_in::Launch,
    fleet::{self, Cluster},
    process::{Signal, eventually, free_port},
    redis::Redis,
};

const RULES: &str = "\
- { key: a, rate_limit: { unit: year, requests_per_unit: 10 } }
- { key: b, detailed_metric: true, rate_limit: { unit: year, requests_per_unit: 2 } }
- { key: path, value: /img/*, share_threshold: true, rate_limit: { unit: month, requests_per_unit: 5 } }
- { key: trial, shadow_mode: true, rate_limit: { unit: year, requests_per_unit: 1 } }
- { key: fast, rate_limit: { unit: second, requests_per_unit: 100 } }";

fn year_start(redis: &Redis) -> u64 {
    let (now, _): (u64, u64) = redis.run("TIME");
    now - now % (365 * 86_400)
}

fn headers(answer: &RateLimitResponse) -> Vec<String> {
    answer.response_headers_to_add.iter().map(|one| format!("{}: {}", one.key, one.value)).collect()
}

#[tokio::test]
async fn a_count_under_the_go_services_key_is_continued_and_can_be_taken_back() {
    let redis = Redis::start();
    let key = format!("old:test_a_x_{}", year_start(&redis));
    redis.run::<()>(&format!("INCRBY {key} 7"));
    let mut server = Launch::new(&redis, "CACHE_KEY_PREFIX=old:").serve(RULES);
    let client = server.grpc().await;
    assert_eq!(client.admitted("a=x", 2).await, 2);
    assert_eq!(redis.run::<u64>(&format!("INCRBY {key} 1")), 10);
    for _ in 0..20 {
        assert_eq!(client.admitted("a=x", 1).await, 0);
    }
    client.ask("path=/img/1 path=/img/2").await;
    server.process.signal(Signal::TERM);
    server.process.wait();
    assert_eq!(redis.run::<u64>(&format!("GET {key}")), 30);
    assert!(redis.run::<i64>(&format!("TTL {key}")) > 0);
    let shared: Vec<String> = redis.run("KEYS old:test_path_/img/\\*_*");
    assert_eq!(redis.run::<u64>(&format!("GET {}", shared[0])), 2);

    let server =
        Launch::new(&redis, "CACHE_KEY_PREFIX=old: PENSTOCK_CLASSIC_KEYS=false").serve(RULES);
    assert_eq!(server.grpc().await.admitted("a=x", 11).await, 10);
}

#[tokio::test]
async fn the_redis_forms_are_honoured() {
    let (cluster, primary, authority, port) =
        (Cluster::start(), fleet::primary(), Authority::new(), free_port());
    let (sentinel, issued) =
        (fleet::sentinel(&primary, &["requirepass s"]), authority.issue("another.name"));
    let tls = format!(
        "tls-port {port}\ntls-cert-file {}\ntls-key-file {}\ntls-auth-clients no",
        issued.cert, issued.key
    );
    let _secured = Redis::start_on(free_port(), &[&tls, "user ada on >p@:/ ~* +@all"]);
    let over_tls =
        format!("REDIS_URL=127.0.0.1:{port} REDIS_TLS=true REDIS_AUTH=ada:p@:/ REDIS_TLS_CACERT");
    for (variables, works) in [
        (format!("REDIS_TYPE=CLUSTER REDIS_URL={}", fleet::addresses(&cluster.nodes)), true),
        (
            format!(
                "REDIS_TYPE=sentinel REDIS_URL=main,{} REDIS_SENTINEL_AUTH=s",
                sentinel.address()
            ),
            true,
        ),
        (format!("{over_tls}={} REDIS_TLS_SKIP_HOSTNAME_VERIFICATION=1", authority.cert()), true),
        (format!("{over_tls}={}", authority.cert()), false),
        (
            format!(
                "{over_tls}={} REDIS_TLS_SKIP_HOSTNAME_VERIFICATION=1",
                authority.issue("x").cert
            ),
            false,
        ),
    ] {
        let server = Launch::new(
            &primary,
            &format!("{variables} REDIS_HEALTH_CHECK_ACTIVE_CONNECTION=true"),
        )
        .serve(RULES);
        let client = server.grpc().await;
        assert_eq!(client.send(request("a*0")).await.is_ok(), works, "{variables}");
        assert_eq!(server.get("PORT", "/healthcheck").status == 200, works);
        if works {
            assert_eq!(client.admitted("a={1} b=2", 5).await, 2);
        }
    }
}

#[tokio::test]
async fn per_second_limits_go_to_their_own_redis() {
    let (main, second) = (Redis::start(), Redis::start());
    let server = Launch::new(
        &main,
        &format!("REDIS_PERSECOND=true REDIS_PERSECOND_URL={}", second.address()),
    )
    .serve(RULES);
    assert_eq!(server.grpc().await.admitted("fast b", 3).await, 2);
    let keys = |redis: &Redis| redis.run::<Vec<String>>("KEYS test_*").pop().unwrap();
    assert!(keys(&main).starts_with("test_b__") && keys(&second).starts_with("test_fast__"));
}

#[tokio::test]
async fn the_switches_change_decisions_as_they_do_there() {
    let redis = Redis::start();
    let start = |variables| {
        Launch::new(&redis, &format!("{variables} CACHE_KEY_PREFIX={}", free_port())).serve(RULES)
    };
    for (variables, admitted, left) in [
        ("", 2, 5),
        ("STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT=true", 2, 8),
        ("SHADOW_MODE=true", 5, 5),
        ("QUOTA_MODE=true", 5, 5),
    ] {
        let server = start(variables);
        let client = server.grpc().await;
        assert_eq!(client.admitted("a b", 5).await, admitted, "{variables}");
        let read = client.ask("a*0 b*0").await;
        assert_eq!(
            (read.statuses[0].limit_remaining, read.statuses[1].code),
            (left, 2),
            "{variables}"
        );
        assert!(
            read.response_headers_to_add.is_empty()
                && read.raw_body.is_empty()
                && read.dynamic_metadata.is_none()
        );
        if variables.starts_with("QUOTA") {
            assert_eq!(
                [client.admitted("b", 1).await, client.admitted("b unmatched", 1).await],
                [0, 1]
            );
        }
    }
    let server = start("USE_CALENDAR_MONTH_RATE_LIMIT=true");
    let reset =
        server.grpc().await.ask("path=/img/1").await.statuses[0].duration_until_reset.unwrap();
    let (now, _): (i64, u64) = redis.run("TIME");
    let ends = jiff::Timestamp::from_second(now + reset.seconds + 30).unwrap();
    assert!(ends.to_string().contains("-01T00:00:"), "{ends}");
}

#[tokio::test]
async fn headers_and_metadata_come_when_asked_for() {
    let (redis, variables) = (
        Redis::start(),
        "LIMIT_RESPONSE_HEADERS_ENABLED=true LIMIT_LIMIT_HEADER=X-Max RESPONSE_DYNAMIC_METADATA=true",
    );
    let native =
        "- { key: own, headers: draft_10, rate_limit: { algorithm: gcra, limit: 0, per: 1m } }";
    let server = Launch::new(&redis, variables).serve(&format!("{RULES}\n{native}"));
    let client = server.grpc().await;
    assert_eq!(headers(&client.ask("a trial").await)[..2], ["X-Max: 1", "RateLimit-Remaining: 0"]);
    let denied = client.ask("b=v*3 a*11").await;
    assert_eq!((headers(&denied).len(), &*headers(&denied)[0]), (3, "X-Max: 10"));
    let metadata = format!("{:?}", denied.dynamic_metadata.unwrap());
    assert!(
        ["domain", "b=v", "hitsAddend"].iter().all(|word| metadata.contains(word)),
        "{metadata}"
    );
    let own = client.ask("own").await;
    assert!(headers(&own)[0].starts_with("RateLimit-Policy") && !own.raw_body.is_empty());
}

#[tokio::test]
async fn statistics_keep_their_names_and_arithmetic() {
    let (redis, statsd) = (Redis::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = statsd.local_addr().unwrap().port();
    let variables = format!(
        "USE_PROMETHEUS=true USE_STATSD=true STATSD_HOST=127.0.0.1 STATSD_PORT={port} STATS_FLUSH_INTERVAL=1h"
    );
    let server = Launch::new(&redis, &variables).serve(RULES);
    let client = server.grpc().await;
    for call in ["a*7", "a*2", "a*4", "a", "trial*3", "b=10.0.0.1:80\nforged"] {
        client.ask(call).await;
    }
    let page = server.get("PROMETHEUS_ADDR", "/metrics").body;
    for (stat, key, count) in [
        ("total_hits", "a", 14),
        ("within_limit", "a", 9),
        ("near_limit", "a", 2),
        ("over_limit", "a", 4),
        ("shadow_mode", "trial", 2),
        ("total_hits", "b_10_0_0_1_80_forged", 1),
    ] {
        let series = format!(
            "ratelimit_service_rate_limit_{stat}{{domain=\"test\",key1=\"{key}\"}} {count}\n"
        );
        assert!(page.contains(&series), "{series} is not in\n{page}");
    }
    assert!(page.contains(
        r#"ratelimit_service_response_time_seconds_count{grpc_method="ShouldRateLimit"} 6"#
    ));
    let line = "ratelimit.service.rate_limit.test.a.over_limit:";
    assert!(server.get("DEBUG_PORT", "/stats").body.contains(&format!("{line} 4\n")));

    server.process.signal(Signal::TERM);
    let mut sent = String::new();
    statsd.accept().unwrap().0.read_to_string(&mut sent).unwrap();
    assert!(sent.contains(&format!("{line}4|c\n")) && sent.contains(".response_time:"), "{sent}");
}

#[tokio::test]
async fn dogstatsd_gets_tags() {
    let (redis, socket) = (Redis::start(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let variables = format!(
        "USE_DOG_STATSD=true STATSD_HOST=127.0.0.1 STATSD_PORT={} STATS_FLUSH_INTERVAL=50ms EXTRA_TAGS=env:prod \
         USE_DOG_STATSD_MOGRIFIERS=HITS DOG_STATSD_MOGRIFIER_HITS_PATTERN=_limit\\.(.*)\\.a\\.total_hits$ \
         DOG_STATSD_MOGRIFIER_HITS_NAME=hits DOG_STATSD_MOGRIFIER_HITS_TAGS=domain:$1",
        socket.local_addr().unwrap().port()
    );
    let server = Launch::new(&redis, &variables).serve(RULES);
    server.grpc().await.ask("a*3").await;
    socket.set_nonblocking(true).unwrap();
    eventually("the line arrives", || {
        let mut datagram = [0; 2048];
        let length = socket.recv(&mut datagram).ok()?;
        String::from_utf8_lossy(&datagram[..length]).find("hits:3|c|#env:prod,domain:test\n")
    });
}

#[test]
fn a_variable_that_cannot_be_honoured_stops_the_start_by_name() {
    let redis = Redis::start();
    for variable in [
        "BACKEND_TYPE=memcache",
        "CONFIG_TYPE=HTTP",
        "GRPC_SERVER_USE_TLS=true",
        "REDIS_TYPE=ring",
        "REDIS_URL=:hunter2@:",
        "RUNTIME_ROOT=/nowhere",
        "SHADOW_MODE=perhaps",
    ] {
        let output = Launch::new(&redis, variable).command().output().unwrap();
        let (text, name) =
            (String::from_utf8_lossy(&output.stderr), variable.split('=').next().unwrap());
        assert!(
            !output.status.success() && text.contains(name) && !text.contains("hunter2"),
            "{text}"
        );
    }
    let launch =
        Launch::new(&redis, "REDIS_POOL_SIZE=20 HEALTHY_WITH_AT_LEAST_ONE_CONFIG_LOADED=true");
    launch.write("data/ratelimit/config/.keep", "");
    let server = launch.start();
    eventually("it is noted", || server.process.log().find("REDIS_POOL_SIZE"));
    assert_eq!(server.get("PORT", "/healthcheck").status, 503);
    server.launch.write("data/ratelimit/config/new.yaml", "domain: test");
    eventually("it is healthy", || {
        (server.get("PORT", "/healthcheck").status == 200).then_some(())
    });
}
