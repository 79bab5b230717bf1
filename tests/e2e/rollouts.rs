//! Replicas stop and start, and connections are renewed, with no call the worse for it.

use std::{
    net::TcpStream,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    thread,
};

use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::support::{
    envoy::Envoy,
    load::{Load, pass_seconds},
    penstock::Penstock,
    process::{Signal, assert_within, eventually, free_port, now},
    project,
    redis::Redis,
    upstream::Upstream,
};

const RULES: &str = "\
- { key: slow, rate_limit: { algorithm: leaky_bucket, limit: 1, per: 10m, max_delay: 1h } }
- { key: k, rate_limit: { unit: year, requests_per_unit: 1 } }";

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn sigterm_drops_readiness_finishes_calls_and_exits_in_time() {
    let redis = Redis::start();
    let flags = ["--redis", &redis.url(), "--drain-delay", "2s", "--drain-timeout", "6s"];
    let mut server = Penstock::start(RULES, &flags);
    let (client, _idle) =
        (server.grpc().await, TcpStream::connect(server.address("grpc")).unwrap());
    let watch =
        HealthClient::new(client.channel.clone()).watch(HealthCheckRequest::default()).await;
    let mut watch = watch.unwrap().into_inner();
    assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::Serving);
    client.ask("slow").await;
    let held = tokio::spawn(async move { client.ask("slow").await });
    server.await_metric("penstock_held_calls", 1.0);
    let load = Load::start(server.address("grpc"), None, |_| "k".into());
    pass_seconds(0.5);

    server.process.signal(Signal::TERM);
    let signalled = now();
    assert_eq!(watch.message().await.unwrap().unwrap().status(), ServingStatus::NotServing);
    assert_eq!((server.get("/readyz").status, server.get("/healthcheck").status), (503, 200));
    eventually("it stops listening", || TcpStream::connect(server.address("grpc")).err());
    let records = load.finish();
    assert!(server.process.wait().success());
    assert_within("draining with a held call", signalled, 8);
    assert!(held.await.unwrap().is_allowed());

    // Calls made once it had gone found nobody, but every call that it took was answered and charged.
    let answered = records.iter().filter(|record| record.is_exact()).count();
    let late =
        |record: &&crate::support::load::Record| (record.sent - signalled).as_secs_f64() > 1.9;
    assert!(records.iter().filter(|record| !late(record)).all(|record| record.is_exact()));
    let reader =
        Penstock::start(&RULES.replace("unit: 1 ", "unit: 1000000 "), &["--redis", &redis.url()]);
    let left = reader.grpc().await.ask("k*0").await.statuses[0].limit_remaining;
    assert_eq!(1_000_000 - left as usize, answered);
}

#[test]
fn a_rolling_restart_behind_envoy_gives_no_5xx() {
    let (redis, upstream, ports) = (Redis::start(), Upstream::start(), [free_port(), free_port()]);
    let start = |port: u16| {
        let address = format!("127.0.0.1:{port}");
        let flags = ["--redis", &redis.url(), "--grpc-addr", &address, "--drain-delay", "2s"];
        Penstock::serve(&project("config"), &flags)
    };
    let mut servers = ports.map(start);
    let envoy = Envoy::start_edited("envoy.yaml", ports[0], &upstream, |config| {
        let first = config.lines().find(|line| line.contains("port_value: 8081")).unwrap();
        let both = format!("{first}\n{}", first.replace("8081", &ports[1].to_string()));
        config.replace(first, &both).replace("failure_mode_deny: false", "failure_mode_deny: true")
    });
    eventually("Envoy is ready", || (envoy.get("/", &[]).status == 200).then_some(()));

    let done = AtomicBool::new(false);
    let statuses: Vec<u16> = thread::scope(|scope| {
        let request = || (!done.load(SeqCst)).then(|| envoy.get("/", &[]).status);
        let callers =
            [(); 4].map(|()| scope.spawn(move || std::iter::from_fn(request).collect::<Vec<_>>()));
        let _stop = Stop(&done);
        for (server, port) in servers.iter_mut().zip(ports) {
            server.stop();
            *server = start(port);
            eventually("it gets calls", || {
                (server.metric("penstock_decisions_total") > 0.0).then_some(())
            });
        }
        done.store(true, SeqCst);
        callers.into_iter().flat_map(|caller| caller.join().unwrap()).collect()
    });
    eprintln!("{} requests during the rollout", statuses.len());
    assert!(statuses.len() > 200);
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
    eventually("Envoy is ready", || (envoy.get("/", &[]).status == 200).then_some(()));
    let started = now();
    while started.elapsed().as_secs() < 3 {
        assert!([200, 429].contains(&envoy.get("/", &[]).status));
    }
}

#[test]
fn old_and_silent_connections_get_goaway_and_are_closed() {
    use std::io::{Read, Write};
    const GOAWAY: u8 = 7;
    const PING: u8 = 6;
    for (flag, notice) in [("--max-connection-age", GOAWAY), ("--keepalive", PING)] {
        let server = Penstock::start(RULES, &[flag, "200ms"]);
        let mut stream = TcpStream::connect(server.address("grpc")).unwrap();
        stream.set_read_timeout(Some(std::time::Duration::from_secs(20))).unwrap();
        stream.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").unwrap();
        let mut received = Vec::new();
        stream.read_to_end(&mut received).unwrap();
        let frames = std::iter::successors(Some(&received[..]), |rest| {
            rest.get(9 + usize::from(rest[2])..).filter(|next| !next.is_empty())
        });
        assert!(frames.map(|frame| frame[3]).any(|kind| kind == notice), "{flag}");
    }
}
