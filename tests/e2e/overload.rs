//! Floods of calls, keys and connections.

use std::{io::Write, net::TcpStream};

use futures_util::future::join_all;

use crate::{
    outages::THREE,
    support::{
        load::pass_seconds,
        penstock::Penstock,
        process::{Signal, eventually},
        redis::Redis,
    },
};

#[tokio::test]
async fn a_flood_of_denials_hardly_reaches_redis_and_a_refund_elsewhere_shows() {
    let rules = "- { key: k, rate_limit: { algorithm: token_bucket, limit: 5, per: 1d } }";
    let redis = Redis::start();
    let servers = [(); 2].map(|()| Penstock::start(rules, &["--redis", &redis.url()]));
    let [first, second] = [servers[0].grpc().await, servers[1].grpc().await];
    assert_eq!(first.admitted("k", 6).await, 5);
    for _ in 0..200 {
        assert_eq!(first.admitted("k", 10).await, 0);
    }
    assert!(servers[0].metric("penstock_store_batch_size_sum") < 400.0);

    second.ask("k*-2").await;
    pass_seconds(1.0);
    assert_eq!(first.admitted("k", 3).await, 2);
    second.ask("k=fresh*-2").await;
    assert_eq!(first.admitted("k=fresh", 7).await, 5);
}

#[tokio::test]
async fn a_full_queue_answers_at_once_and_switches_no_limit_off() {
    let redis = Redis::start();
    let flags = ["--redis", &redis.url(), "--threads", "1", "--store-timeout", "5m"];
    let server = Penstock::start(THREE, &flags);
    let client = server.grpc().await;
    assert_eq!(client.admitted("k=spent", 4).await, 3);
    pass_seconds(1.0);

    redis.process.signal(Signal::STOP);
    let mut flood = Vec::new();
    for _ in 0..10 {
        let client = server.grpc().await;
        flood.push(tokio::spawn(async move {
            join_all((0..1_000).map(|_| client.ask("k=flood"))).await
        }));
    }
    let overloaded = r#"penstock_store_failures_total{cause="overloaded"}"#;
    while server.metric(overloaded) < 1_000.0 {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    }
    let answer = client.ask("k=spent").await;
    assert!(!answer.is_allowed() && answer.is_degraded());
    assert!(client.ask("k=innocent").await.is_allowed());

    redis.process.signal(Signal::CONT);
    let answers: Vec<_> = join_all(flood).await.into_iter().flat_map(Result::unwrap).collect();
    // The limit in Redis, and this replica's share in memory.
    assert_eq!(answers.iter().filter(|answer| answer.is_allowed()).count(), 3 + 3);
    assert_eq!(client.admitted("k=after", 5).await, 3);
}

#[tokio::test]
async fn idle_and_slow_connections_cannot_starve_the_others() {
    let server = Penstock::start(THREE, &["--max-connections", "20"]);
    let old = server.grpc().await;
    old.ask("k=old").await;
    let mut idlers = Vec::new();
    for (listener, start) in
        [("grpc", "PRI * HT"), ("http", "POST /json HTTP/1.1\r\ncontent-length: 9\r\n\r\n{")]
            .repeat(100)
    {
        let mut idler = TcpStream::connect(server.address(listener)).unwrap();
        idler.write_all(start.as_bytes()).ok();
        idlers.push(idler);
    }
    let evicted = r#"penstock_shed_total{cause="evicted_connection"}"#;
    pass_seconds(1.0);
    eventually("idlers are evicted", || (server.metric(evicted) >= 181.0).then_some(()));
    assert!(server.metric("penstock_connections") <= 20.0);
    assert_eq!(server.grpc().await.admitted("k", 5).await + old.admitted("k=old", 5).await, 3 + 2);
    eventually("slow messages are refused", || {
        (server.metric(r#"penstock_shed_total{cause="slow_message"}"#) > 0.0).then_some(())
    });
}
