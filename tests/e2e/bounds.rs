//! The process's memory under listings, readers that stall, and floods. `STRICT` runs the full sizes.

use std::{
    collections::BTreeSet,
    fs,
    io::{Read, Write},
    net::TcpStream,
    thread,
};

use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, client::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use serde_json::json;

use crate::{
    outages::THREE,
    support::{
        client::{self, Grpc, request},
        drop_in::Launch,
        penstock::{self, Penstock},
        process::{
            Process, Signal, assert_within, connect, eventually, in_time, is_strict, now, output_of,
        },
        project,
        redis::Redis,
    },
};

const SLOW_READERS: &str = r#"penstock_shed_total{cause="slow_reader"}"#;
const LAST_CHUNK: &[u8] = b"\r\n0\r\n\r\n";

/// `VmRSS` or `VmHWM`, from the kernel: a scrape would itself take memory, and wake the allocator.
fn megabytes(process: &Process, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
}

/// Runs `work`, and holds the process to 100 MB more than it had and to the chart's limit.
fn assert_bounded(process: &Process, work: impl FnOnce() + Send) {
    let before = megabytes(process, "VmRSS");
    let mut peak = before;
    thread::scope(|scope| {
        let working = scope.spawn(work);
        while !working.is_finished() {
            peak = peak.max(megabytes(process, "VmRSS"));
            thread::sleep(std::time::Duration::from_millis(10));
        }
    });
    let ever = megabytes(process, "VmHWM");
    eprintln!(
        "resident: {before:.0} MB before, {peak:.0} MB at most, {ever:.0} MB since the start"
    );
    assert!(peak < before + 100.0);

    let values = fs::read_to_string(project("deploy/helm/penstock/values.yaml")).unwrap();
    let values: serde_yaml::Value = serde_yaml::from_str(&values).unwrap();
    let limit = values["resources"]["limits"]["memory"].as_str().unwrap();
    assert!(ever < limit.strip_suffix("Mi").unwrap().parse::<f64>().unwrap() * 1.048_576);
}

fn rule_count() -> usize {
    if is_strict() { 100_000 } else { 10_000 }
}

fn many_rules() -> String {
    let limit = "rate_limit: { unit: day, requests_per_unit: 9 }";
    let rule = |number| format!("- {{ key: tenant, value: t{number}, {limit} }}\n");
    (0..rule_count()).map(rule).collect::<String>() + THREE
}

/// A rule has series only once it has been matched.
async fn match_every_rule(client: &Grpc) {
    let all: Vec<_> = (0..rule_count()).map(|number| format!("tenant=t{number}")).collect();
    for some in all.chunks(500) {
        assert!(client.ask(&some.join(" ")).await.is_allowed());
    }
}

/// Sets one override, and copies it in Redis under other ids and values.
fn fill_overrides(server: &Penstock, redis: &Redis, count: usize) {
    let first =
        json!({ "domain": "test", "entries": [{ "key": "k", "value": "v000000" }], "limit": 7 });
    let admin = server.address("admin");
    assert_eq!(client::send("POST", admin, "/v1/overrides", &[], &first.to_string()).status, 200);
    let key = redis.run::<Vec<String>>("KEYS *:overrides").remove(0);
    let fields: Vec<(Vec<u8>, Vec<u8>)> = redis.run(&format!("HGETALL {key}"));
    let (_, mut stored) = fields.into_iter().find(|(field, _)| field.len() == 16).unwrap();
    let digits = memchr::memmem::find(&stored, b"v000000").unwrap() + 1;
    let mut connection = redis::Client::open(redis.url()).unwrap().get_connection().unwrap();
    for numbers in (1..count).collect::<Vec<_>>().chunks(5_000) {
        let mut set = redis::cmd("HSET");
        set.arg(&key);
        for number in numbers {
            stored[digits..digits + 6].copy_from_slice(format!("{number:06}").as_bytes());
            set.arg(&fastrand::u128(..).to_le_bytes()[..]).arg(&stored[..]);
        }
        set.exec(&mut connection).unwrap();
    }
    // Further than the ring of changes reaches, so that the replica reads them all.
    redis.run::<()>(&format!("HINCRBY {key} version 100000"));
    server.await_metric("penstock_overrides", count as f64);
}

/// Asks for a page, waits for its first byte, and reads nothing.
fn stall(address: &str, path: &str) -> TcpStream {
    let mut stream = connect(address);
    write!(stream, "GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
    stream.peek(&mut [0]).unwrap();
    stream
}

fn assert_broken_off(mut stream: TcpStream) {
    let mut read = Vec::new();
    stream.read_to_end(&mut read).unwrap();
    assert!(read.starts_with(b"HTTP/1.1 200") && !read.ends_with(LAST_CHUNK));
}

#[tokio::test]
async fn listings_and_stalled_scrapes_take_little_memory() {
    let overrides = if is_strict() { 250_000 } else { 30_000 };
    let redis = Redis::start();
    let server = Penstock::start(&many_rules(), &["--redis", &redis.url()]);
    fill_overrides(&server, &redis, overrides);
    match_every_rule(&server.grpc().await).await;
    let list = |path| client::get(server.address("admin"), path, &[]).json();
    let list_overrides = || {
        let listed = list("/v1/overrides");
        let listed = listed["overrides"].as_array().unwrap();
        let ids: BTreeSet<_> = listed.iter().map(|one| one["id"].as_str().unwrap()).collect();
        assert_eq!((listed.len(), ids.len()), (overrides, overrides));
    };

    assert_bounded(&server.process, || {
        let stalled = [(); 10].map(|()| stall(server.address("http"), "/metrics"));
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(list_overrides);
            }
            assert_eq!(list("/v1/rules")["rules"].as_array().unwrap().len(), rule_count() + 1);
            assert_eq!(server.metric("penstock_decisions_total"), rule_count() as f64);
        });
        server.await_metric(SLOW_READERS, 10.0);
        stalled.into_iter().for_each(assert_broken_off);
    });
}

#[tokio::test]
async fn drop_in_pages_take_little_memory() {
    let redis = Redis::start();
    let server = Launch::new(&redis, "USE_PROMETHEUS=true").serve(&many_rules());
    match_every_rule(&server.grpc().await).await;
    let lines = |port, path, text| server.get(port, path).body.matches(text).count();
    let stall = |port, path| stall(&format!("127.0.0.1:{}", server.launch.port(port)), path);

    assert_bounded(&server.process, || {
        let mut stalled = Vec::from([(); 8].map(|()| stall("PROMETHEUS_ADDR", "/metrics")));
        stalled.extend(["/stats", "/rlconfig"].map(|path| stall("DEBUG_PORT", path)));
        assert_eq!(lines("DEBUG_PORT", "/rlconfig", "test.tenant_t"), rule_count());
        assert_eq!(lines("DEBUG_PORT", "/stats", ".total_hits: 1\n"), rule_count());
        assert_eq!(lines("PROMETHEUS_ADDR", "/metrics", "_total_hits{"), rule_count());
        eventually("the stalled readers are closed", || {
            let page = server.get("PROMETHEUS_ADDR", "/metrics").body;
            page.contains(&format!("{SLOW_READERS} 10\n")).then_some(())
        });
        stalled.into_iter().for_each(assert_broken_off);
    });
}

#[test]
fn a_long_listing_is_sorted_by_the_command_and_broken_off_if_redis_goes() {
    let mut redis = Redis::start();
    let server = Penstock::start(THREE, &["--redis", &redis.url()]);
    let admin = server.address("admin");
    fill_overrides(&server, &redis, 12_000);
    let printed = output_of(penstock::command().args(["override", "list", "--admin-addr", admin]));
    let printed = String::from_utf8(printed.stdout).unwrap();
    let descriptors: Vec<_> = printed.split(' ').filter(|word| word.starts_with("k=v")).collect();
    assert!(descriptors.len() == 12_000 && descriptors.is_sorted());

    let begun = stall(admin, "/v1/overrides");
    redis.process.kill();
    assert_broken_off(begun);
    assert_eq!(client::get(admin, "/v1/overrides", &[]).status, 503);
}

/// A gRPC caller whose flow-control window opens only as it reads.
struct Caller {
    sender: http2::SendRequest<Full<Bytes>>,
    connection: tokio::task::JoinHandle<hyper::Result<()>>,
}

impl Caller {
    async fn connect(server: &Penstock, window: u32) -> Self {
        let stream = tokio::net::TcpStream::connect(server.address("grpc")).await.unwrap();
        let mut builder = http2::Builder::new(TokioExecutor::new());
        let handshake = builder.initial_stream_window_size(window).handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.unwrap();
        Self { sender, connection: tokio::spawn(connection) }
    }

    async fn ask(&mut self) -> Incoming {
        let message = request("k").encode_to_vec();
        let framed = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
        let uri = "http://localhost/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
        let call = http::Request::post(uri).header("content-type", "application/grpc");
        let answer = self.sender.send_request(call.body(Full::from(framed)).unwrap());
        in_time("a call is answered", answer).await.unwrap().into_body()
    }
}

#[tokio::test]
async fn a_grpc_caller_that_keeps_its_window_shut_is_closed() {
    let server = Penstock::start(THREE, &[]);
    let mut reader = Caller::connect(&server, 1).await;
    reader.ask().await.collect().await.unwrap();
    // With no window the answer waits in its task; with a small one, in the connection's buffer.
    let mut stalled = [Caller::connect(&server, 0).await, Caller::connect(&server, 1).await];
    let _unread = join_all(stalled.iter_mut().map(Caller::ask)).await;

    in_time("they are closed", join_all(stalled.map(|caller| caller.connection))).await;
    server.await_metric(SLOW_READERS, 2.0);
    let answer = reader.ask().await.collect().await.unwrap();
    assert_eq!(answer.trailers().unwrap()["grpc-status"], "0");
}

/// Five hundred calls at once, each on a budget of its own.
async fn flood(client: Grpc, padding: usize) {
    let client = &client;
    let call = |_| async move {
        let message = request(&format!("k={}{}", fastrand::u64(..), "x".repeat(padding)));
        // On a slow machine a message can take longer to arrive than the server allows.
        while let Err(status) = client.send(message.clone()).await {
            assert_eq!(status.code(), tonic::Code::DeadlineExceeded, "{status}");
        }
    };
    join_all((0..500).map(call)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn memory_is_handed_back_after_a_flood() {
    let redis = Redis::start();
    let rules = "- { key: k, rate_limit: { algorithm: token_bucket, limit: 1, per: 1s } }";
    let server = Penstock::start(rules, &["--redis", &redis.url()]);
    let clients = join_all((0..if is_strict() { 32 } else { 8 }).map(|_| server.grpc())).await;
    join_all(clients.iter().map(|client| client.ask("k"))).await;
    let resident = || megabytes(&server.process, "VmRSS");
    let before = resident();
    let allowed = 2.0 * before + 30.0;

    // Small calls on new budgets, and then large ones that pile up behind a stopped Redis.
    let start_flood = |padding| -> Vec<_> {
        clients.iter().map(|client| tokio::spawn(flood(client.clone(), padding))).collect()
    };
    join_all(start_flood(0)).await.into_iter().for_each(Result::unwrap);
    redis.process.signal(Signal::STOP);
    let floods = start_flood(58_000);
    eventually("the flood takes memory", || (resident() > allowed + 100.0).then_some(()));
    redis.process.signal(Signal::CONT);
    join_all(floods).await.into_iter().for_each(Result::unwrap);

    let ended = now();
    let after =
        eventually("memory is handed back", || Some(resident()).filter(|&now| now < allowed));
    let peak = megabytes(&server.process, "VmHWM");
    eprintln!("resident: {before:.0} MB before, {peak:.0} MB at most, {after:.0} MB after");
    assert_within("memory is handed back", ended, 30);
    assert_eq!(server.metric("penstock_connections"), clients.len() as f64 + 1.0);
}

/// A flood that ends at one stroke leaves threads that allocate nothing more.
#[test]
fn memory_is_handed_back_by_threads_that_fall_idle() {
    let server = Penstock::start(THREE, &[]);
    let resident = || megabytes(&server.process, "VmRSS");
    let before = resident();
    let allowed = 2.0 * before + 30.0;
    let half = "POST /json HTTP/1.1\r\ncontent-length: 2000000\r\n\r\n".to_owned()
        + &" ".repeat(1_000_000);
    let mut senders = Vec::new();
    eventually("the flood takes memory", || {
        let mut sender = connect(server.address("http"));
        // Refused while large messages have taken all the room that they may.
        senders.extend(sender.write_all(half.as_bytes()).map(|()| sender));
        (resident() > allowed + 30.0).then_some(())
    });
    drop(senders);

    let ended = now();
    eventually("memory is handed back", || (resident() < allowed).then_some(()));
    assert_within("memory is handed back", ended, 30);
}

#[test]
fn the_metrics_and_the_status_give_the_hash_of_the_policy_in_force() {
    let hash_of = |server: &Penstock| {
        let status = client::get(server.address("admin"), "/v1/rules", &[]).json();
        status["policy"]["hash"].as_str().unwrap().to_owned()
    };
    let servers =
        [THREE, &format!("# The same\r\n{THREE}")].map(|rules| Penstock::start(rules, &[]));
    let first = hash_of(&servers[0]);
    assert_eq!(hash_of(&servers[1]), first);

    servers[1].rewrite("- { key: other }");
    let second =
        eventually("it reloads", || Some(hash_of(&servers[1])).filter(|new| *new != first));
    for (server, hash) in servers.iter().zip([first, second]) {
        assert_eq!(server.metric(&format!("penstock_policy_info{{hash=\"{hash}\"}}")), 1.0);
        assert_eq!(server.metric("penstock_policy_info"), 1.0);
    }
}
