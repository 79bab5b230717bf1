//! Real Envoys, with the configurations of deploy/.

use std::{fs, thread, time::Duration};

use regex::Regex;
use tempfile::NamedTempFile;

use crate::support::{
    client::Reply,
    envoy::Envoy,
    penstock::Penstock,
    process::{NEVER, eventually, longer_and_longer, now},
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
    longer_and_longer(Duration::from_secs(2)).find(|&period| spend_and_retry(period));
}

/// False if the requests did not all fall in one period, so that their answers prove nothing.
fn spend_and_retry(period: Duration) -> bool {
    let policy = NamedTempFile::new().unwrap();
    let seconds = period.as_secs();
    let limit = format!("{{ name: key, algorithm: sliding_log, limit: 20, per: {seconds}s }}");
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

    let started = now();
    let replies = at_once(&envoys, 50, send);
    let denied = send(&envoys[0]);
    if started.elapsed() >= period {
        return false;
    }
    assert_eq!((count(&replies, 200), count(&replies, 429), upstream.served()), (20, 30, 20));
    let allowed = replies.iter().find(|reply| reply.status == 200).unwrap();
    assert_eq!(allowed.header("content-type"), "text/plain");
    assert_eq!(allowed.header("ratelimit-policy"), format!(r#""key";q=20;w={seconds}"#));

    assert_eq!((denied.status, denied.header("ratelimit-remaining")), (429, "0"));
    assert_eq!(denied.header("content-type"), "application/problem+json");
    assert_eq!(denied.json()["violated-policies"][0], "key");
    // Redis keeps real time, and waiting as told is the thing under test.
    thread::sleep(Duration::from_secs(denied.header("retry-after").parse().unwrap()));
    assert_eq!(send(&envoys[1]).status, 200);
    eventually("Envoy logs the limit", || envoys[0].process.log().find(r#""denied_by":"key""#));
    true
}

#[test]
fn the_shipped_policy_and_envoy_file_fit_together() {
    let (server, upstream) = (Penstock::serve(&project("config"), &[]), Upstream::start());
    let envoy = Envoy::start("envoy.yaml", server.grpc_port(), &upstream);
    for account in [&b"ada"[..], &[b'x'; 50_000]] {
        let statuses = [(); 4].map(|()| envoy.get("/login", &[("x-account", account)]).status);
        assert_eq!(statuses, [200, 200, 200, 429]);
    }
    let spellings = ["/login", "/login", "/a/../login", "//login", "/%6cogin"];
    let statuses = spellings.map(|path| envoy.get(path, &[("x-account", b"eve")]).status);
    assert_eq!(statuses, [200, 200, 200, 429, 429]);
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

    // The Envoy above runs without the file's timeout, which must leave room for the longest wait.
    let seconds = |file: &str, key: &str| -> f64 {
        let text = fs::read_to_string(project(file)).unwrap();
        let pattern = Regex::new(&format!(r"{key}: ([\d.]+)s")).unwrap();
        pattern.captures(&text).unwrap()[1].parse().unwrap()
    };
    assert!(
        seconds("deploy/envoy-queue.yaml", "timeout") > seconds("config/queue.yaml", "max_delay")
    );
}

#[tokio::test]
async fn a_leaky_bucket_denies_a_wait_past_its_bound_and_logs_which() {
    let limit = "algorithm: leaky_bucket, limit: 1, per: 40m, max_delay: 1h";
    let server = Penstock::start(&format!("- {{ key: k, rate_limit: {{ {limit} }} }}"), &[]);
    let mut client = server.grpc().await;
    client.timeout = Some(NEVER);
    for (first, reason) in [("k=a", "deadline"), ("k=b*2", "max_delay")] {
        assert!(client.ask(first).await.is_allowed() && !client.ask(first).await.is_allowed());
        eventually(reason, || {
            server.logged("denied").into_iter().find(|line| line["reason"] == reason)
        });
    }
}
