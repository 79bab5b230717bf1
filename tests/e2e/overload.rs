//! Floods of calls, keys and connections.

use std::{
    io::{ErrorKind, Read, Write},
    net::TcpStream,
    time::Duration,
};

use futures_util::future::join_all;

use crate::{
    outages::THREE,
    support::{
        load::pass_seconds,
        penstock::Penstock,
        process::{Signal, connect, eventually, now},
        redis::Redis,
    },
};

const HALF_A_POST: &str = "POST /json HTTP/1.1\r\ncontent-length: 9\r\n\r\n{";

#[tokio::test]
async fn a_flood_of_denials_hardly_reaches_redis_and_a_refund_elsewhere_shows() {
    let rules = "- { key: k, rate_limit: { algorithm: token_bucket, limit: 5, per: 1d } }";
    let redis = Redis::start();
    let servers = [(); 2].map(|()| Penstock::start(rules, &["--redis", &redis.url()]));
    let [first, second] = [servers[0].grpc().await, servers[1].grpc().await];
    assert_eq!(first.admitted("k", 6).await, 5);
    let started = now();
    for _ in 0..200 {
        assert_eq!(first.admitted("k", 10).await, 0);
    }
    // A denial is good for a second, after which one crowd of ten may reach Redis.
    let crowds = started.elapsed().as_secs_f64().ceil() + 1.0;
    assert!(servers[0].metric("penstock_store_batch_size_sum") <= 6.0 + 10.0 * crowds);

    second.ask("k*-2").await;
    pass_seconds(1.0);
    assert_eq!(first.admitted("k", 3).await, 2);
    second.ask("k=fresh*-2").await;
    assert_eq!(first.admitted("k=fresh", 7).await, 5);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_full_queue_answers_at_once_and_switches_no_limit_off() {
    let redis = Redis::start();
    let flags = ["--redis", &redis.url(), "--threads", "1"];
    let server = Penstock::start(THREE, &flags);
    let client = server.grpc().await;
    let started = now();
    assert_eq!(client.admitted("k=spent", 4).await, 3);
    // So that the denial is too old to be given without asking Redis.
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
    eventually("the queue overflows", || (server.metric(overloaded) >= 1_000.0).then_some(()));
    let answer = client.ask("k=spent").await;
    let may_be_forgotten = started.elapsed() >= Duration::from_mins(1);
    assert!(answer.is_degraded() && (!answer.is_allowed() || may_be_forgotten));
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
    for (listener, start) in [("grpc", "PRI * HT"), ("http", HALF_A_POST)].repeat(100) {
        let mut idler = connect(server.address(listener));
        idler.write_all(start.as_bytes()).ok();
        idler.set_nonblocking(true).unwrap();
        idlers.push(idler);
    }
    // Seen from this side, since until all have been accepted they could push out a scrape too.
    eventually("idlers are closed", || {
        idlers.retain(is_open);
        (idlers.len() < 20).then_some(())
    });
    assert!(server.metric(r#"penstock_shed_total{cause="evicted_connection"}"#) >= 181.0);
    assert!(server.metric("penstock_connections") <= 20.0);
    assert_eq!(server.grpc().await.admitted("k", 5).await + old.admitted("k=old", 5).await, 3 + 2);

    let mut slow = connect(server.address("http"));
    slow.write_all(HALF_A_POST.as_bytes()).unwrap();
    slow.read_to_end(&mut Vec::new()).unwrap();
    assert!(server.metric(r#"penstock_shed_total{cause="slow_message"}"#) > 0.0);
}

fn is_open(mut stream: &TcpStream) -> bool {
    stream.read_to_end(&mut Vec::new()).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}
