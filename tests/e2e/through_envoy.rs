//! Real Envoys, with the configurations of deploy/.

use std::{fs, thread, time::Duration};

use tempfile::NamedTempFile;

use crate::support::{
    client::Reply,
    envoy::Envoy,
    penstock::Penstock,
    process::{eventually, now},
    project,
    redis::Redis,
    upstream::Upstream,
};

/// Sends all the requests at once, dealt out among the Envoys.
pub fn at_once(
    envoys: &[Envoy],
    count: usize,
    send: impl Fn(&Envoy) -> Reply + Sync,
) -> Vec<Reply> {
    thread::scope(|scope| {
        let requests = envoys.iter().cycle().take(count).map(|envoy| scope.spawn(|| send(envoy)));
        requests.collect::<Vec<_>>().into_iter().map(|request| request.join().unwrap()).collect()
    })
}

pub fn count(replies: &[Reply], status: u16) -> usize {
    replies.iter().filter(|reply| reply.status == status).count()
}

#[test]
fn two_envoys_and_two_replicas_admit_exactly_the_limit_and_say_when_to_retry() {
    let policy = NamedTempFile::new().unwrap();
    let limit = "{ name: key, algorithm: sliding_log, limit: 20, per: 5s }";
    fs::write(
        &policy,
        format!("domain: api\ndescriptors: [{{ key: api_key, rate_limit: {limit} }}]"),
    )
    .unwrap();
    let (redis, upstream) = (Redis::start(), Upstream::start());
    let servers = [(); 2].map(|()| Penstock::serve(policy.path(), &["--redis", &redis.url()]));
    let envoys =
        servers.each_ref().map(|own| Envoy::start("envoy.yaml", own.grpc_port(), &upstream));
    let send = |envoy: &Envoy| envoy.get("/", &[("x-api-key", b"caf\xe9")]);

    let replies = at_once(&envoys, 50, send);
    assert_eq!((count(&replies, 200), count(&replies, 429), upstream.served()), (20, 30, 20));
    let allowed = replies.iter().find(|reply| reply.status == 200).unwrap();
    assert_eq!(allowed.header("content-type"), "text/plain");
    assert_eq!(allowed.header("ratelimit-policy"), r#""key";q=20;w=5"#);

    let denied = send(&envoys[0]);
    assert_eq!((denied.status, denied.header("ratelimit-remaining")), (429, "0"));
    assert_eq!(denied.header("content-type"), "application/problem+json");
    assert_eq!(denied.json()["violated-policies"][0], "key");
    // Redis keeps real time, and waiting as told is the thing under test.
    thread::sleep(Duration::from_secs(denied.header("retry-after").parse().unwrap()));
    assert_eq!(send(&envoys[1]).status, 200);
    eventually("Envoy logs the limit", || envoys[0].process.log().find(r#""denied_by":"key""#));
}

#[test]
fn the_shipped_policy_and_envoy_file_fit_together() {
    let (server, upstream) = (Penstock::serve(&project("config"), &[]), Upstream::start());
    let envoy = Envoy::start("envoy.yaml", server.grpc_port(), &upstream);
    for account in [&b"ada"[..], &[b'x'; 50_000]] {
        let statuses = [(); 4].map(|()| envoy.get("/login", &[("x-account", account)]).status);
        assert_eq!(statuses, [200, 200, 200, 429]);
    }
    let policies = envoy.get("/", &[("x-api-key", b"k")]).header("ratelimit-policy").to_owned();
    assert_eq!(
        policies,
        r#""per-address";q=100;w=10, "burst";q=120;w=60, "daily";q=50000;w=86400"#
    );
}

#[test]
fn a_leaky_bucket_releases_a_burst_at_its_rate() {
    let (server, upstream) = (Penstock::serve(&project("config"), &[]), Upstream::start());
    let envoys = [Envoy::start("envoy-queue.yaml", server.grpc_port(), &upstream)];
    let started = now();
    let replies = at_once(&envoys, 51, |envoy| envoy.get("/", &[("x-job", b"nightly")]));
    assert_eq!(count(&replies, 200), 51);
    assert!(started.elapsed() >= Duration::from_secs(1), "51 calls at 50 a second take a second");
}

#[tokio::test]
async fn a_leaky_bucket_denies_a_wait_past_its_bound_and_logs_which() {
    let limit = "algorithm: leaky_bucket, limit: 1, per: 1m, max_delay: 90s";
    let server = Penstock::start(&format!("- {{ key: k, rate_limit: {{ {limit} }} }}"), &[]);
    let mut client = server.grpc().await;
    client.timeout = Some(Duration::from_secs(20));
    for (first, reason) in [("k=a", "deadline"), ("k=b*2", "max_delay")] {
        assert!(client.ask(first).await.is_allowed() && !client.ask(first).await.is_allowed());
        eventually(reason, || {
            server.logged("denied").into_iter().find(|line| line["reason"] == reason)
        });
    }
}
