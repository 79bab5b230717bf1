//! Replicas stop and start, and connections are renewed, with no call the worse for it.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    thread,
    time::Duration,
};

use tonic::Streaming;
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus,
    health_client::HealthClient,
};

use crate::support::{
    client::request,
    envoy::Envoy,
    load::{Load, Record},
    penstock::Penstock,
    process::{
        NEVER, Signal, assert_within, connect, eventually, free_port, in_time, is_strict,
        longer_and_longer, now, span_text,
    },
    project,
    redis::Redis,
    upstream::Upstream,
};

const RULES: &str = "\
- { key: slow, rate_limit: { algorithm: leaky_bucket, limit: 1, per: 10m, max_delay: 1h } }
- { key: k, rate_limit: { unit: year, requests_per_unit: 1 } }";

/// On a port that no other test's server takes once this one has let go of it.
fn start(flags: &[&str]) -> Penstock {
    let address = format!("127.0.0.1:{}", free_port());
    Penstock::start(RULES, &[flags, &["--grpc-addr", &address]].concat())
}

async fn watch_health(server: &Penstock) -> Streaming<HealthCheckResponse> {
    let mut client = HealthClient::new(server.grpc().await.channel);
    client.watch(HealthCheckRequest::default()).await.unwrap().into_inner()
}

async fn next_status(watch: &mut Streaming<HealthCheckResponse>) -> ServingStatus {
    in_time("the health is told", watch.message()).await.unwrap().unwrap().status()
}

#[tokio::test]
async fn sigterm_drops_readiness_and_serves_on_through_the_delay() {
    let redis = Redis::start();
    let mut server = start(&["--redis", &redis.url(), "--drain-delay", &span_text(NEVER)]);
    let mut watch = watch_health(&server).await;
    assert_eq!(next_status(&mut watch).await, ServingStatus::Serving);
    let load = Load::start(server.address("grpc"), None, |_| "k".into());
    load.await_calls(20);

    server.process.signal(Signal::TERM);
    assert_eq!(next_status(&mut watch).await, ServingStatus::NotServing);
    assert_eq!((server.get("/readyz").status, server.get("/healthcheck").status), (503, 200));
    load.await_calls(100);
    assert!(load.finish().iter().all(Record::is_exact));
    assert!(!server.grpc().await.ask("k").await.is_allowed(), "a new connection is served too");
    // A second signal ends the delay.
    server.stop();
}

#[tokio::test]
async fn a_drain_answers_and_charges_every_call_that_it_took() {
    let redis = Redis::start();
    let mut server = start(&["--redis", &redis.url(), "--drain-timeout", &span_text(NEVER)]);
    let load = Load::start(server.address("grpc"), None, |_| "k".into());
    load.await_calls(100);
    server.stop();

    // Calls made once it had gone found nobody.
    let records = load.finish();
    assert!(records.iter().all(|record| record.is_exact() || record.answer.is_err()));
    let answered = records.iter().filter(|record| record.is_exact()).count();
    let reader =
        Penstock::start(&RULES.replace("unit: 1 ", "unit: 1000000 "), &["--redis", &redis.url()]);
    let left = reader.grpc().await.ask("k*0").await.statuses[0].limit_remaining;
    assert!(answered >= 100);
    assert_eq!(1_000_000 - left as usize, answered);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_drain_lets_a_held_call_go_and_waits_for_no_idle_connection() {
    const DELAY: Duration = Duration::from_secs(1);
    // A held call is let go at half the timeout, and its answer has another quarter to get out.
    for timeout in longer_and_longer(Duration::from_secs(3)) {
        let redis = Redis::start();
        let times = ["--drain-delay", &span_text(DELAY), "--drain-timeout", &span_text(timeout)];
        let mut server = start(&[&["--redis", &redis.url()], &times[..]].concat());
        let _idle = connect(server.address("grpc"));
        let _watch = watch_health(&server).await;
        let client = server.grpc().await;
        client.ask("slow").await;
        let held = tokio::spawn(async move { client.send(request("slow")).await });
        server.await_metric("penstock_held_calls", 1.0);

        let signalled = now();
        server.process.signal(Signal::TERM);
        eventually("it stops listening", || TcpStream::connect(server.address("grpc")).err());
        assert!(signalled.elapsed() >= DELAY);
        assert!(server.process.wait().success());
        assert_within("draining with a held call", signalled, (DELAY + timeout).as_secs());
        if let Ok(answer) = held.await.unwrap() {
            assert!(answer.is_allowed());
            break;
        }
        assert!(!is_strict(), "the held call was lost");
    }
}

#[test]
fn a_rolling_restart_behind_envoy_gives_no_5xx() {
    let (redis, upstream, ports) = (Redis::start(), Upstream::start(), [free_port(), free_port()]);
    // Only a quiet machine is sure to notice a drain in two seconds. On another, the test ends the
    // delay itself once Envoy has noticed.
    let delay = span_text(if is_strict() { Duration::from_secs(2) } else { NEVER });
    let start = |port: u16| {
        let address = format!("127.0.0.1:{port}");
        let flags = ["--redis", &redis.url(), "--grpc-addr", &address, "--drain-delay", &delay];
        Penstock::serve(&project("config"), &flags)
    };
    let mut servers = ports.map(start);
    let envoy = Envoy::start_edited("envoy.yaml", ports[0], &upstream, |config| {
        let first = config.lines().find(|line| line.contains("port_value: 8081")).unwrap();
        let both = format!("{first}\n{}", first.replace("8081", &ports[1].to_string()));
        config.replace(first, &both).replace("failure_mode_deny: false", "failure_mode_deny: true")
    });
    eventually("both are healthy", || {
        ports.iter().all(|&port| envoy.finds_healthy(port)).then_some(())
    });

    let done = AtomicBool::new(false);
    let counts = [(); 4].map(|()| AtomicU64::new(0));
    let call_until_done = |count: &AtomicU64| {
        let mut statuses = Vec::new();
        while !done.load(SeqCst) {
            statuses.push(envoy.get("/", &[]).status);
            count.fetch_add(1, SeqCst);
        }
        statuses
    };
    let await_requests = || {
        for count in &counts {
            let enough = count.load(SeqCst) + 20;
            eventually("requests go on", || (count.load(SeqCst) >= enough).then_some(()));
        }
    };
    let statuses: Vec<u16> = thread::scope(|scope| {
        let callers = counts.each_ref().map(|count| scope.spawn(|| call_until_done(count)));
        let _stop = Stop(&done);
        for (server, port) in servers.iter_mut().zip(ports) {
            await_requests();
            if !is_strict() {
                server.process.signal(Signal::TERM);
                eventually("Envoy sends it no more calls", || {
                    let before = server.metric("penstock_decisions_total");
                    await_requests();
                    (server.metric("penstock_decisions_total") == before).then_some(())
                });
            }
            server.stop();
            await_requests();
            *server = start(port);
            eventually("it gets calls", || {
                (server.metric("penstock_decisions_total") > 0.0).then_some(())
            });
        }
        done.store(true, SeqCst);
        callers.into_iter().flat_map(|caller| caller.join().unwrap()).collect()
    });
    eprintln!("{} requests during the rollout", statuses.len());
    assert_eq!(statuses.iter().find(|status| ![200, 429].contains(status)), None);
}

/// Ends the callers even if the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

#[test]
fn an_old_connection_is_renewed_without_losing_a_call() {
    let (upstream, flags) = (Upstream::start(), ["--max-connection-age", "200ms"]);
    let server = Penstock::serve(&project("config"), &flags);
    let envoy = Envoy::start_edited("envoy.yaml", server.grpc_port(), &upstream, |config| {
        config.replace("failure_mode_deny: false", "failure_mode_deny: true")
    });
    eventually("the connection has been renewed ten times", || {
        for _ in 0..50 {
            assert!([200, 429].contains(&envoy.get("/", &[]).status));
        }
        (envoy.counter("cluster.penstock.upstream_cx_total") > 10).then_some(())
    });
}

#[test]
fn an_old_http_connection_ends_with_a_reply_that_says_so() {
    let server = Penstock::start(RULES, &["--max-connection-age", "200ms"]);
    let mut stream = connect(server.address("http"));
    eventually("a reply closes the connection", || {
        stream.write_all(b"GET /healthcheck HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
        let mut reply = [0; 1024];
        let length = stream.read(&mut reply).unwrap();
        let reply = String::from_utf8_lossy(&reply[..length]);
        assert!(reply.starts_with("HTTP/1.1 200"), "{reply:?}");
        reply.contains("connection: close").then_some(())
    });
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
}

#[test]
fn old_and_silent_connections_get_goaway_and_are_closed() {
    const GOAWAY: u8 = 7;
    const PING: u8 = 6;
    for (flag, notice) in [("--max-connection-age", GOAWAY), ("--keepalive", PING)] {
        let server = Penstock::start(RULES, &[flag, "200ms"]);
        let mut stream = connect(server.address("grpc"));
        stream.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").unwrap();
        let mut received = Vec::new();
        stream.read_to_end(&mut received).unwrap();
        let frames = std::iter::successors(Some(&received[..]), |rest| {
            rest.get(9 + usize::from(rest[2])..).filter(|next| !next.is_empty())
        });
        assert!(frames.map(|frame| frame[3]).any(|kind| kind == notice), "{flag}");
    }
}
