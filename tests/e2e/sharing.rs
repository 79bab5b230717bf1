//! Fair and adaptive limits: simulated, on each Redis set-up, and before a slow service behind Envoy.

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::{Value as Json, json};
use tempfile::TempDir;

use crate::support::{
    client::check_body,
    envoy::Envoy,
    fleet::Cluster,
    load::pass_seconds,
    penstock::{Penstock, command},
    process::{eventually, is_strict, now, output_of},
    project,
    redis::Redis,
    upstream::{Upstream, WORK},
};

/// Runs a scenario on config/sharing.yaml, whose plot must be the one in the docs.
fn simulate(scenario: &str, more: &[&str]) -> Json {
    let (files, mut command) = (TempDir::new().unwrap(), command());
    command.current_dir(project("")).args([
        "simulate",
        "--config",
        "config/sharing.yaml",
        "--json",
    ]);
    command
        .args(["--scenario", scenario])
        .args(more)
        .arg("--plot")
        .arg(files.path().join("plot.svg"));
    let report = serde_json::from_slice(&output_of(&mut command).stdout).unwrap();
    let [drawn, shown] =
        [files.path().join("plot.svg"), project(&format!("docs/{scenario}.svg"))].map(fs::read);
    assert!(
        drawn.unwrap() == shown.unwrap(),
        "draw docs/{scenario}.svg again, as docs/sharing.md says"
    );
    report
}

#[test]
fn a_simulation_gives_each_tenant_s_rates() {
    let report = simulate("tenants", &["--rule", "tenant"]);
    let tenants = report["outcomes"][0]["tenants"].as_array().unwrap();
    let names: Vec<_> = tenants.iter().map(|own| own["tenant"].as_str().unwrap()).collect();
    assert_eq!(names, ["tenant=greedy", "tenant=late", "tenant=modest"]);
    assert_eq!(tenants[2]["admittedPerSecond"], tenants[2]["offeredPerSecond"]);
    let admitted: f64 = tenants.iter().map(|own| own["admittedPerSecond"].as_f64().unwrap()).sum();
    assert!((1.0..1.1).contains(&(admitted * 60.0 / 1e6)), "{admitted}");
}

#[test]
fn an_adaptive_limit_keeps_a_modelled_service_useful_and_a_fixed_one_does_not() {
    let report = simulate("upstream", &[]);
    let number = |value: &Json| value.as_f64().unwrap();
    let of_capacity =
        |phase: &Json| number(&phase["goodputPerSecond"]) / number(&phase["capacityPerSecond"]);
    for phase in report["runs"][0]["phases"].as_array().unwrap() {
        assert!(
            of_capacity(phase) >= 0.9 && number(&phase["medianLatencySeconds"]) <= 1.5 * 0.25,
            "{phase}"
        );
        let [first, batch] = [0, 1].map(|at| {
            number(&phase["rules"][at]["admitted"]) / number(&phase["rules"][at]["offered"])
        });
        assert!(first > 0.99 && batch < 0.3, "{phase}");
    }
    assert!(of_capacity(&report["runs"][1]["phases"][1]) < 0.1, "{report}");
}

#[test]
fn two_replicas_share_pools_on_every_kind_of_redis() {
    let rules = "- { key: t, rate_limit: { algorithm: token_bucket, limit: 1000, per: 365d, fair: t } }\n\
        - { key: s, rate_limit: { algorithm: concurrency, limit: 9, hold: 1h, fair: s, adaptive: { latency: 50m }, pausable: true } }";
    let (redis, cluster) = (Redis::start(), Cluster::start());
    for (prefix, url) in [redis.url(), redis.url().replace("redis:", "redis+proxy:"), cluster.url()]
        .iter()
        .enumerate()
    {
        let flags = ["--redis", url, "--key-prefix", &prefix.to_string()];
        let [one, other] = [(); 2].map(|()| Penstock::start(rules, &flags));
        assert!(one.check("t=c*50").allowed && other.check("t=c*50").allowed);
        assert!(one.check("t=a*600").allowed && other.check("t=a*20").allowed);
        let denial = one.post("/v1/check", check_body("test", "s=a t=a")).json();
        assert_eq!(
            [&denial["limits"][0]["shortage"], &denial["limits"][1]["shortage"]],
            ["", "share"],
            "{url}"
        );
        for _ in 0..4 {
            let all: Vec<_> = (0..8).map(|_| other.reserve("s=a")).collect();
            for reservation in all {
                let settle = json!({ "reservation": reservation, "status": 503 });
                assert_eq!(one.post("/v1/settle", settle).json()["settled"], true);
            }
        }
        assert!(one.manage("explain test s=a").unwrap().contains("adapted to 8, of at most 9"));
        let settle = json!({ "reservation": other.reserve("t=b s=a"), "pause": "600s" });
        assert_eq!(one.post("/v1/settle", settle).json()["settled"], true);
        let denial = other.post("/v1/check", check_body("test", "s=b")).json();
        assert_eq!(
            (&denial["limits"][0]["shortage"], other.left("t=b")),
            (&json!("paused"), 279),
            "{url}"
        );
        assert!(other.manage("explain test s=b").unwrap().contains("paused"));
    }
}

#[test]
fn a_full_redis_still_holds_new_tenants_to_the_pool() {
    let redis = Redis::start();
    let rules =
        "- { key: t, rate_limit: { algorithm: token_bucket, limit: 20, per: 365d, fair: t } }";
    let server = Penstock::start(rules, &["--redis", &redis.url()]);
    assert!(server.check("t=first*12").allowed);
    redis.run::<()>("CONFIG SET maxmemory 1");
    let answers: Vec<_> = (0..20).map(|tenant| server.check(&format!("t={tenant}"))).collect();
    assert!(answers.iter().all(|answer| !answer.degraded), "{answers:?}");
    assert_eq!(answers.iter().filter(|answer| answer.allowed).count(), 8);
}

#[test]
fn behind_envoy_a_provider_s_retry_after_pauses_every_replica() {
    let (redis, upstream, config) =
        (Redis::start(), Upstream::start(), project("config/sharing.yaml"));
    let replicas = [(); 3].map(|()| Penstock::serve(&config, &["--redis", &redis.url()]));
    let envoy = Envoy::start("envoy-provider.yaml", replicas[0].grpc_port(), &upstream);
    let far_date = "Fri, 01 Jan 2100 00:00:00 GMT";
    let cases = [
        ("200", None),
        ("202", Some("500")),
        ("429", None),
        ("429", Some("500")),
        ("503", Some(far_date)),
    ];
    for (settled, (status, retry_after)) in (1..).zip(cases) {
        let mut headers = vec![("x-status", status.as_bytes())];
        headers.extend(retry_after.map(|text| ("x-retry-after", text.as_bytes())));
        assert_eq!(envoy.get("/", &headers).status.to_string(), status);
        replicas[0].await_metric(r#"penstock_settles_total{result="settled"}"#, settled.into());
        let pauses = settled > 3;
        for replica in &replicas {
            let answer = replica.post("/v1/check", check_body("sharing", "provider=llm*0")).json();
            assert_eq!(
                answer["limits"][0]["shortage"] == "paused",
                pauses,
                "{headers:?}: {answer}"
            );
        }
        if pauses {
            let denial = envoy.get("/", &[]);
            let wait: u64 = denial.header("retry-after").parse().unwrap();
            let longest = if status == "429" { 500 } else { 600 };
            assert!(denial.status == 429 && (longest - 120..=longest).contains(&wait), "{wait}");
            assert_eq!(upstream.served(), settled as usize);
            replicas[1].manage("reset sharing provider=llm").unwrap();
        }
    }
    assert_eq!(replicas[0].metric("penstock_unmatched_total"), 0.0);
}

const WORKERS: usize = 4;
/// Four times `WORK`, so that the right limit is four times the workers.
const TARGET: Duration = Duration::from_millis(400);

struct Answer {
    is_batch: bool,
    status: u16,
    ended: Instant,
    latency: Duration,
}

/// Ends the callers even if the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn behind_envoy_the_limit_follows_a_slow_service_and_outlives_a_replica() {
    let (files, redis, upstream) = (TempDir::new().unwrap(), Redis::start(), Upstream::start());
    let (config, policy) = (
        files.path().join("policy.yaml"),
        fs::read_to_string(project("config/sharing.yaml")).unwrap(),
    );
    // The killed replica loses the settles that it has not yet sent, whose slots must come back soon.
    fs::write(&config, policy.replace("250ms", "400ms").replace("hold: 1m", "hold: 5s")).unwrap();
    let [kept, mut killed] = [(); 2].map(|()| Penstock::serve(&config, &["--redis", &redis.url()]));
    let envoy = Envoy::from_file_with_endpoints(
        "envoy-adaptive.yaml",
        &[kept.grpc_port(), killed.grpc_port()],
        &upstream,
    );
    let limit = || {
        let answer = kept.post("/v1/check", check_body("sharing", "service=search*0")).json();
        answer["limits"][0]["limit"].as_str().unwrap().parse::<usize>().unwrap()
    };
    let others: Vec<_> = (0..150)
        .map(|_| kept.post("/v1/check", check_body("sharing", "service=search")).json())
        .collect();
    eventually("503s from a busy service lower the limit", || {
        envoy.get("/", &[("x-status", b"503")]);
        (limit() < 200).then_some(())
    });
    for answer in others {
        kept.post("/v1/settle", json!({ "reservation": answer["reservation"] }));
    }
    kept.manage("reset sharing service=search").unwrap();

    upstream.add_workers(WORKERS);
    let (answers, stopped) = (Mutex::new(Vec::new()), AtomicBool::new(false));
    thread::scope(|scope| {
        let _stop = Stop(&stopped);
        for is_batch in [false].into_iter().chain([true; 36]) {
            let (envoy, answers, stopped) = (&envoy, &answers, &stopped);
            scope.spawn(move || {
                while !stopped.load(Relaxed) {
                    let began = now();
                    let status =
                        envoy.get(if is_batch { "/batch/work" } else { "/work" }, &[]).status;
                    answers.lock().push(Answer {
                        is_batch,
                        status,
                        ended: now(),
                        latency: now() - began,
                    });
                    pass_seconds(if status == 200 { 0.0 } else { 0.25 });
                }
            });
        }
        // The batch calls fill the service, and have three fifths of the limit.
        let phase = |workers: usize| {
            let (changed, right) = (now(), workers * 4 * 5 / 3);
            eventually("the limit fits the service", || {
                (right * 6 / 10..=right * 13 / 10).contains(&limit()).then_some(())
            });
            pass_seconds(if is_strict() {
                10.0 - changed.elapsed().as_secs_f64().min(10.0)
            } else {
                0.0
            });
            let since = now();
            pass_seconds(if is_strict() { 10.0 } else { 2.0 });
            check_phase(&answers.lock(), since, workers, since - changed);
        };
        phase(WORKERS);
        upstream.remove_workers(WORKERS as u32 / 2);
        killed.process.kill();
        envoy.set_endpoints(&[kept.grpc_port()]);
        phase(WORKERS / 2);
        upstream.add_workers(WORKERS / 2);
        phase(WORKERS);
    });
    assert!(
        kept.metric("penstock_adaptive_limit") > 0.0
            && kept.metric("penstock_unmatched_total") == 0.0
    );
}

fn check_phase(answers: &[Answer], since: Instant, workers: usize, took: Duration) {
    let recent = || answers.iter().filter(|own| own.ended > since);
    let denied =
        |is_batch| recent().filter(|own| own.is_batch == is_batch && own.status == 429).count();
    let mut latencies: Vec<_> =
        recent().filter(|own| own.status == 200).map(|own| own.latency).collect();
    latencies.sort();
    let capacity = workers as f64 * since.elapsed().div_duration_f64(WORK);
    let (goodput, median) = (latencies.len() as f64 / capacity, latencies.get(latencies.len() / 2));
    let (overload, shed) = (recent().count() as f64 / capacity, [denied(false), denied(true)]);
    eprintln!(
        "{workers} workers, from {took:.1?} on: {overload:.1} times overload, goodput {goodput:.2}, median {median:.0?}, shed {shed:?}"
    );
    assert!(shed[0] < shed[1]);
    if is_strict() {
        assert!(
            took.as_secs() <= 10
                && goodput >= 0.9
                && median <= Some(&(TARGET * 3 / 2))
                && shed[0] == 0
        );
    }
}
