//! The worst protobuf messages, on every gRPC method and from a control plane.

use std::{fs, process::Command, thread};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tempfile::NamedTempFile;
use tonic::{Code, Status};

use super::capped::{MIB, capped, capped_server, peak_megabytes, sixteen_at_once};
use crate::support::{
    client::{
        request,
        wire::ratelimit::config::ratelimit::v3::{RateLimitConfig, rate_limit_config::Rule},
    },
    peers::ControlPlane,
    penstock::Penstock,
    process::{Signal, eventually, free_port, in_time, output_of},
    redis::Redis,
};

const ENVOY: &str = "envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
const CHECK: &str = "penstock.v1.Limiter/Check";

/// A field that holds text or a message.
fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    let mut field = vec![number << 3 | 2];
    prost::encode_length_delimiter(bytes.len(), &mut field).unwrap();
    [&field, bytes].concat()
}

fn framed(is_compressed: bool, message: &[u8]) -> Bytes {
    [&[is_compressed.into()][..], &(message.len() as u32).to_be_bytes(), message].concat().into()
}

fn plain(message: &[u8]) -> Bytes {
    framed(false, message)
}

fn gzipped(message: &[u8]) -> Bytes {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, message).unwrap();
    framed(true, &output_of(Command::new("gzip").arg("-c").arg(file.path())).stdout)
}

/// On a connection of its own. Gives the status and the size of the answer.
#[tokio::main(flavor = "current_thread")]
async fn call(server: &Penstock, method: &str, body: &Bytes) -> (Status, usize) {
    let stream = tokio::net::TcpStream::connect(server.address("grpc")).await.unwrap();
    let handshake = http2::handshake(TokioExecutor::new(), TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    let call = http::Request::post(format!("http://localhost/{method}"))
        .header("content-type", "application/grpc")
        .header("grpc-encoding", if body[0] == 1 { "gzip" } else { "identity" });
    let answer = sender.send_request(call.body(Full::new(body.clone())).unwrap());
    let (head, body) = in_time("a call is answered", answer).await.unwrap().into_parts();
    if let Some(status) = Status::from_header_map(&head.headers) {
        return (status, 0);
    }
    let body = in_time("an answer ends", body.collect()).await.unwrap();
    (Status::from_header_map(body.trailers().unwrap()).unwrap(), body.to_bytes().len())
}

#[track_caller]
fn assert_survives(server: &Penstock, method: &str, body: &Bytes, code: Code, cause: &str) {
    let send = |_| loop {
        // On a slow machine a message can take longer to arrive than the server allows.
        let (status, _) = call(server, method, body);
        if status.code() != Code::DeadlineExceeded {
            return status;
        }
    };
    for status in sixteen_at_once(server, send) {
        assert!(status.code() == code && status.message().contains(cause), "{method}: {status}");
    }
}

/// 4 MiB of a field that is empty.
fn flood(number: u8) -> Vec<u8> {
    field(number, b"").repeat(2 * MIB - 8)
}

#[test]
fn calls_with_every_limit_that_a_call_can_have_are_decided_a_few_at_a_time() {
    let limit =
        |days| format!("{{ algorithm: fixed_window, limit: 1000, per: {days}d, hold: 1m }}");
    let limits: Vec<_> = (1..=16).map(limit).collect();
    let rules = format!(
        "- {{ key: k, rate_limits: [{}] }}\n- {{ key: other, rate_limit: {{ unlimited: true }} }}",
        limits.join(", ")
    );
    let redis = Redis::start();
    let server = Penstock::start_with(capped(512), &rules, &["--redis", &redis.url()]);
    let descriptors: Vec<_> = (0..1024).map(|number| format!("k={number}")).collect();
    let body = plain(&request(&descriptors.join(" ")).encode_to_vec());
    let statuses = sixteen_at_once(&server, |_| call(&server, CHECK, &body).0);
    let (decided, refused): (Vec<_>, Vec<_>) =
        statuses.iter().partition(|own| own.code() == Code::Ok);
    assert!(!decided.is_empty());
    assert!(refused.iter().all(|own| own.message().contains("thousands of limits")), "{refused:?}");
    assert_eq!(
        server.metric(r#"penstock_shed_total{cause="large_message"}"#),
        refused.len() as f64
    );
}

#[test]
fn the_methods_that_decide_survive_the_worst_messages() {
    let server = capped_server(&[]);
    let descriptor = vec![format!("k={}", "v".repeat(56)); 64].join(",");
    let fullest = request(&vec![descriptor; 1024].join(" ")).encode_to_vec();
    let descriptor = |number| format!("k={number}{}", "v".repeat(4000));
    let all_limited = request(&(0..1024).map(descriptor).collect::<Vec<_>>().join(" "));
    let long_domain = [field(1, &vec![b'd'; 4 * MIB - 3000]), field(2, b"").repeat(1024)].concat();
    let small = plain(&request("k").encode_to_vec());
    for (body, code, cause) in [
        (plain(&fullest), Code::Ok, ""),
        (gzipped(&all_limited.encode_to_vec()), Code::Ok, ""),
        (gzipped(&flood(2)), Code::InvalidArgument, "1024 descriptors"),
        (gzipped(&field(2, &flood(1))), Code::InvalidArgument, "64 entries"),
        (gzipped(&long_domain), Code::InvalidArgument, "`domain` has at most 1024 bytes"),
        (gzipped(&vec![0; 64 * MIB]), Code::ResourceExhausted, "limit"),
        (small.repeat(1000).into(), Code::InvalidArgument, "one message"),
    ] {
        assert_survives(&server, ENVOY, &body, code, cause);
        assert_survives(&server, CHECK, &body, code, cause);
    }
    assert_survives(&server, CHECK, &gzipped(&flood(4)), Code::InvalidArgument, "64 amounts");
    let disguised = plain(&[4 << 3, 0].repeat(1000));
    assert_survives(&server, CHECK, &disguised, Code::InvalidArgument, "wire type");
    eprintln!("{:.0} MB at most", peak_megabytes(&server));
}

#[test]
fn the_other_methods_survive_the_worst_messages() {
    let server = capped_server(&[]);
    let long_name = plain(&field(1, &vec![b'A'; 4 * MIB - 5]));
    let (settle, renew) = ("penstock.v1.Limiter/Settle", "penstock.v1.Limiter/Renew");
    assert_survives(&server, settle, &gzipped(&flood(3)), Code::InvalidArgument, "64 amounts");
    assert_survives(&server, settle, &long_name, Code::Ok, "");
    assert_survives(&server, renew, &long_name, Code::Ok, "");
    assert_survives(&server, "grpc.health.v1.Health/Check", &long_name, Code::NotFound, "");

    // Reflection answers a list of its services with a copy of the request.
    let reflection = "grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
    for (bytes, is_answered) in [(16_000, true), (17_000, false)] {
        let list = plain(&field(7, &vec![b'A'; bytes]));
        for (_, answered) in sixteen_at_once(&server, |_| call(&server, reflection, &list)) {
            assert_eq!(answered > bytes, is_answered);
        }
    }
}

#[test]
fn gzipped_calls_that_wait_for_the_store_count_for_what_they_unpack_to() {
    let redis = Redis::start();
    let server = capped_server(&["--redis", &redis.url()]);
    let body = gzipped(&request(&format!("other={}", "v".repeat(4_000_000))).encode_to_vec());
    redis.process.signal(Signal::STOP);
    let statuses: Vec<_> = thread::scope(|scope| {
        let calls = [(); 40].map(|()| scope.spawn(|| call(&server, ENVOY, &body).0));
        let refused = || server.metric(r#"penstock_shed_total{cause="large_message"}"#);
        // 128 MiB has room for 33 of them.
        eventually("the calls past the pool are refused", || (refused() == 7.0).then_some(()));
        redis.process.signal(Signal::CONT);
        calls.map(|call| call.join().unwrap().code()).into()
    });
    let count = |code| statuses.iter().filter(|own| **own == code).count();
    assert_eq!((count(Code::Ok), count(Code::Unavailable)), (33, 7));
    assert_eq!(call(&server, ENVOY, &body).0.code(), Code::Ok);
}

#[test]
fn a_control_plane_that_sends_too_many_rules_is_told_so() {
    let port = free_port();
    let flags = ["--xds-addr", &format!("127.0.0.1:{port}")];
    let server = Penstock::serve_with(capped(200), "".as_ref(), &flags);
    let (plane, _serving) = ControlPlane::start(port, None);
    let config = |rules| RateLimitConfig {
        domain: "test".into(),
        descriptors: vec![Rule::default(); rules],
        ..RateLimitConfig::default()
    };
    let refusal = plane.push("1", &config(2_000_000)).error_detail.unwrap().message;
    assert!(refusal.contains("over 2000000 fields"), "{refusal}");
    assert_eq!(plane.push("2", &config(0)).error_detail, None);
    eventually("it is ready", || (server.get("/readyz").status == 200).then_some(()));
}
