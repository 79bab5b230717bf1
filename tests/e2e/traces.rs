//! Spans over OTLP.

mod collector;

use std::{io::Read, net::TcpListener, time::Duration};

use self::collector::{Answer, Export, Protocol, ScriptedCollector};
use crate::{
    outages::THREE,
    support::{
        client::{self, check_body},
        drop_in::Launch,
        peers::Collector,
        penstock::Penstock,
        process::{eventually, free_port},
        redis::Redis,
    },
};

#[test]
fn a_span_joins_a_sampled_trace_and_holds_no_value() {
    let (collector, port, _serving) = Collector::start();
    let endpoint = format!("http://127.0.0.1:{port}");
    let mut server =
        Penstock::start(THREE, &["--otlp-endpoint", &endpoint, "--otlp-protocol", "grpc"]);
    let body = check_body("test", "k=hunter2*9").to_string();
    for flags in ["00", "01", "x"] {
        let parent = format!("00-{}-{}-{flags}", "ab".repeat(16), "cd".repeat(8));
        client::send(
            "POST",
            server.address("http"),
            "/v1/check",
            &[("traceparent", parent.as_bytes())],
            &body,
        );
    }
    server.stop();
    let exports = collector.0.lock();
    let [span] = &exports[0].resource_spans[0].scope_spans[0].spans[..] else {
        panic!("{exports:?}")
    };
    assert_eq!((&span.trace_id[..], &span.parent_span_id[..]), (&[0xab; 16][..], &[0xcd; 8][..]));
    let all = format!("{exports:?}");
    assert!(
        all.contains("penstock.denied_by") && !all.contains("hunter2") && span.status.is_none()
    );
}

#[tokio::test]
async fn drop_in_mode_exports_over_http() {
    let (redis, collector) = (Redis::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    let variables = format!(
        "TRACING_ENABLED=true TRACING_SERVICE_NAMESPACE=edge OTEL_EXPORTER_OTLP_HEADERS=x-key=k%201 OTEL_EXPORTER_OTLP_ENDPOINT=http://{}",
        collector.local_addr().unwrap()
    );
    let server = Launch::new(&redis, &variables).serve(THREE);
    server.grpc().await.ask("k").await;
    collector.set_nonblocking(true).unwrap();
    let (mut stream, _) = eventually("it connects", || collector.accept().ok());
    let mut received = Vec::new();
    stream.set_nonblocking(true).unwrap();
    eventually("the spans arrive", || {
        stream.read_to_end(&mut received).ok();
        let text = String::from_utf8_lossy(&received);
        ["POST /v1/traces", "x-key: k 1", "service.namespace", "/ShouldRateLimit"]
            .iter()
            .all(|part| text.contains(part))
            .then_some(())
    });
}

const PROTOCOLS: [Protocol; 2] = [Protocol::Http, Protocol::Grpc];

/// Longer than a test waits, so that an exporter which used it up would fail the test.
const ENDLESS_DRAIN: &str = "1h";

fn exporting_to(protocol: Protocol, port: u16, drain_timeout: &str) -> Penstock {
    let endpoint = format!("--otlp-endpoint=http://127.0.0.1:{port}");
    let protocol =
        if protocol == Protocol::Http { "--otlp-protocol=http" } else { "--otlp-protocol=grpc" };
    Penstock::start(
        THREE,
        &[&endpoint, protocol, "--drain-timeout", drain_timeout, "--log-level=debug"],
    )
}

fn scripted(protocol: Protocol, script: &[Answer]) -> (ScriptedCollector, Penstock) {
    let port = free_port();
    (ScriptedCollector::start(protocol, port, script), exporting_to(protocol, port, ENDLESS_DRAIN))
}

/// Makes a call in a sampled trace, whose id is this byte repeated.
fn call_in_trace(server: &Penstock, trace: u8) {
    let parent = format!("00-{}-{}-01", format!("{trace:02x}").repeat(16), "cd".repeat(8));
    let headers = [("traceparent", parent.as_bytes())];
    client::send(
        "POST",
        server.address("http"),
        "/v1/check",
        &headers,
        &check_body("test", "k").to_string(),
    );
}

fn traces(exports: &[Export]) -> Vec<&[u8]> {
    exports.iter().map(|export| &export.traces[..]).collect()
}

#[test]
fn one_connection_carries_every_export_and_retry() {
    for protocol in PROTOCOLS {
        let script = [Answer::Unavailable, Answer::Unavailable, Answer::Throttle { seconds: 2 }];
        let (collector, mut server) = scripted(protocol, &script);
        call_in_trace(&server, 1);
        collector.exports(1);
        call_in_trace(&server, 2);
        collector.exports(5);
        server.stop();
        let exports = collector.exports(5);
        assert_eq!(traces(&exports), [[1], [1], [1], [1], [2]]);
        assert!(exports.iter().all(|export| export.connection == 0));
        // Lower bounds only, which a slow machine cannot break.
        for (pair, least_ms) in exports.windows(2).zip([125, 250, 2000]) {
            assert!(pair[1].at - pair[0].at >= Duration::from_millis(least_ms), "{least_ms} ms");
        }
    }
}

#[test]
fn a_rejected_batch_is_dropped_with_a_warning() {
    for protocol in PROTOCOLS {
        let (collector, server) = scripted(protocol, &[Answer::Reject]);
        call_in_trace(&server, 1);
        server.logged("traces are being dropped");
        call_in_trace(&server, 2);
        assert_eq!(traces(&collector.exports(2)), [[1], [2]]);
    }
}

#[test]
fn spans_outlast_a_collector_that_is_away_hangs_up_or_restarts() {
    for protocol in PROTOCOLS {
        let port = free_port();
        let mut server = exporting_to(protocol, port, ENDLESS_DRAIN);
        call_in_trace(&server, 1);
        server.logged("traces will be sent again");
        let collector = ScriptedCollector::start(protocol, port, &[Answer::HangUp]);
        let exports = collector.exports(2);
        assert_eq!(traces(&exports), [[1], [1]]);
        assert_eq!(exports[1].connection, 1);

        // Even the drain's one attempt gets past the connection that the restart has closed.
        drop(collector);
        let collector = ScriptedCollector::start(protocol, port, &[]);
        call_in_trace(&server, 2);
        server.stop();
        assert_eq!(collector.exports(1).last().unwrap().traces, [2]);
    }
}

#[test]
fn the_drain_does_not_wait_for_a_collector_that_takes_nothing() {
    for protocol in PROTOCOLS {
        let (collector, mut server) = scripted(protocol, &[Answer::Throttle { seconds: 3600 }]);
        call_in_trace(&server, 1);
        collector.exports(1);
        call_in_trace(&server, 2);
        server.stop();
        assert_eq!(traces(&collector.exports(1)), [[1]]);
        server.logged("traces are being dropped");

        let mut server = exporting_to(protocol, free_port(), ENDLESS_DRAIN);
        call_in_trace(&server, 1);
        server.stop();
        server.logged("traces are being dropped");

        // Only the drain's timeout ends an attempt that is under way.
        let port = free_port();
        let collector = ScriptedCollector::start(protocol, port, &[Answer::Silence; 16]);
        let mut server = exporting_to(protocol, port, "1s");
        call_in_trace(&server, 1);
        collector.exports(1);
        server.stop();
        server.logged("stopped");
    }
}
