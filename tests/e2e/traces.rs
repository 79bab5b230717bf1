//! Spans over OTLP.

use std::{io::Read, net::TcpListener};

use crate::{
    outages::THREE,
    support::{
        client::{self, check_body},
        drop_in::Launch,
        peers::Collector,
        penstock::Penstock,
        process::eventually,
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
