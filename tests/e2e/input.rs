//! Odd, malformed and oversized calls and files.

mod capped;
mod files;
mod grpc_messages;
mod http_bodies;

use std::io::{Read, Write};

use tonic::Code;

use crate::support::{
    client::{self, RateLimitRequest, request},
    penstock::Penstock,
    process::connect,
    redis::Redis,
};

const ONE: &str = "- { key: k, rate_limit: { algorithm: sliding_log, limit: 1, per: 1h } }";

#[tokio::test]
async fn odd_values_are_limited_like_any_other() {
    let redis = Redis::start();
    for flags in [&[][..], &["--redis", &redis.url()]] {
        let server = Penstock::start(ONE, flags);
        let client = server.grpc().await;
        for value in [vec![], vec![0xff], vec![0xfe], vec![b'x'; 50_000], b"{a}\r\n\0".to_vec()] {
            let mut call = request("k");
            call.descriptors[0].entries[0].value = value;
            assert!(client.send(call.clone()).await.unwrap().is_allowed());
            assert!(!client.send(call).await.unwrap().is_allowed());
        }
    }
    let keys: Vec<String> = redis.run("KEYS *");
    let budgets = redis.budget_keys().len();
    assert!(budgets == 5 && keys.iter().all(|key| key.len() <= 40), "{keys:?}");
}

#[tokio::test]
async fn a_call_past_the_limits_is_refused_by_name_and_charges_nothing() {
    let server = Penstock::start(ONE, &[]);
    let client = server.grpc().await;
    let descriptors = |count: usize| request(&format!("k{}", " x".repeat(count - 1)));
    let entries = |count: usize| request(&format!("k x{}", ",x".repeat(count - 1)));
    for (call, code, cause) in [
        (RateLimitRequest { domain: vec![], ..request("k") }, Code::InvalidArgument, "`domain`"),
        (
            RateLimitRequest { descriptors: vec![], ..request("k") },
            Code::InvalidArgument,
            "`descriptors`",
        ),
        (descriptors(1025), Code::InvalidArgument, "1024 descriptors"),
        (descriptors(100_000), Code::InvalidArgument, "1024 descriptors"),
        (entries(65), Code::InvalidArgument, "64 entries"),
        (request(&format!("k x={}", "x".repeat(4 << 20))), Code::ResourceExhausted, "4 MiB"),
    ] {
        let status = client.send(call).await.unwrap_err();
        assert!(status.code() == code && status.message().contains(cause), "{status}");
    }
    assert_eq!(server.metric("penstock_invalid_calls_total"), 6.0);
    assert!(client.send(descriptors(1024)).await.unwrap().is_allowed());
    assert!(!client.send(entries(64)).await.unwrap().is_allowed());
}

#[test]
fn bad_json_is_refused_with_its_cause() {
    let server = Penstock::start(ONE, &[]);
    for (body, cause) in [
        ("", "invalid JSON"),
        (r#"{"domain": "test""#, "invalid JSON"),
        (r#"{"domain": "test", "descriptor": []}"#, "descriptor"),
        (r#"{"domain": "test", "descriptors": [{"entries": [{"key": 1}]}]}"#, "entries[0].key"),
        (r#"{"descriptors": [{}]}"#, "`domain`"),
    ] {
        let reply = server.post("/json", body);
        assert!(reply.status == 400 && reply.body.contains(cause), "{reply:?}");
    }
    assert_eq!((server.get("/json").status, server.get("/nothing").status), (405, 404));

    let mut stream = connect(server.address("http"));
    write!(stream, "POST /json HTTP/1.1\r\nhost: x\r\ncontent-length: 5000000\r\n\r\n").unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 413") && answer.contains("4 MiB"), "{answer}");
}

#[test]
fn a_wrong_method_is_told_the_right_ones_and_only_probes_take_head() {
    let server = Penstock::start(ONE, &[]);
    for (listener, method, path, status, allow) in [
        ("http", "GET", "/v1/check", 405, Some("POST")),
        ("http", "POST", "/readyz", 405, Some("GET, HEAD")),
        ("http", "HEAD", "/metrics", 200, None),
        ("admin", "HEAD", "/v1/top", 405, Some("GET")),
        ("admin", "PUT", "/v1/overrides", 405, Some("GET, POST, DELETE")),
        ("admin", "POST", "/status.js", 404, None),
    ] {
        let reply = client::send(method, server.address(listener), path, &[], "");
        let allowed = reply.headers.get("allow").map(|value| value.to_str().unwrap());
        assert_eq!((reply.status, allowed), (status, allow), "{method} {path}");
        if let Some(allow) = allow.filter(|_| method != "HEAD") {
            assert_eq!(reply.json()["detail"], format!("this route takes {allow}"));
        }
    }
}

#[tokio::test]
async fn a_gzipped_call_is_limited_and_held_to_the_size_limit_once_unpacked() {
    let server = Penstock::start(crate::outages::THREE, &[]);
    let client = server.grpc().await;
    assert!(client.send_gzipped(request("k*3")).await.unwrap().is_allowed());
    assert!(!client.send_gzipped(request("k")).await.unwrap().is_allowed());
    let refusal = client.send_gzipped(request(&format!("k={}", "x".repeat(5 << 20)))).await;
    assert_eq!(refusal.unwrap_err().code(), tonic::Code::ResourceExhausted);
}
