//! Named stores: `--store NAME=URL`, and `store: NAME` on a limit.

use std::{fs, process::Command};

use serde_json::Value as Json;
use tempfile::TempDir;

use crate::support::{
    certificates::Authority,
    client::admitted_across,
    penstock::{Penstock, command, policy},
    process::{eventually, free_port, output_of},
    redis::Redis,
};

const RULES: &str = "\
- { key: burst, rate_limit: { algorithm: token_bucket, limit: 3, per: 365d } }
- { key: quota, rate_limit: { algorithm: sliding_log, limit: 10, per: 1d, store: durable } }";

/// The two stores that [`RULES`] needs.
struct Stores {
    default: Redis,
    durable: Redis,
}

impl Stores {
    fn start() -> Self {
        Self { default: Redis::start(), durable: Redis::start() }
    }

    fn serve(&self, rules: &str) -> Penstock {
        let durable = format!("durable={}", self.durable.url());
        Penstock::start(rules, &["--redis", &self.default.url(), "--store", &durable])
    }
}

#[test]
fn each_limits_keys_lie_in_its_own_store() {
    let rules = format!(
        "{RULES}
- key: both
  rate_limits:
  - {{ algorithm: sliding_log, limit: 5, per: 1d, store: default }}
  - {{ algorithm: fixed_window, limit: 5, per: 365d, store: DURABLE }}
- {{ key: own, rate_limit: {{ algorithm: sliding_log, limit: 5, per: 1d, store: scratch }} }}"
    );
    let Stores { default, durable } = &Stores::start();
    let server = Penstock::start(
        &rules,
        &[
            &format!("--redis={}", default.url()),
            &format!("--store=Durable={}", durable.url()),
            "--store=scratch=memory",
        ],
    );
    for (descriptor, in_default, in_durable) in
        [("burst", 1, 0), ("quota", 1, 1), ("both", 2, 2), ("own", 2, 2)]
    {
        let answer = server.check(descriptor);
        assert!(answer.allowed && !answer.degraded, "{descriptor}: {answer:?}");
        let keys = [default, durable].map(|redis| redis.budget_keys().len());
        assert_eq!(keys, [in_default, in_durable], "after {descriptor}");
    }
    assert_eq!(["burst", "quota", "own"].map(|descriptor| server.left(descriptor)), [2, 9, 4]);
}

#[test]
fn every_way_of_giving_the_stores_finds_the_same_budgets() {
    let stores = Stores::start();
    let default = format!("default={}", stores.default.url());
    let durable = format!("durable={}", stores.durable.url());
    let mut with_variable = command();
    with_variable.env("PENSTOCK_STORE", format!("{default} {durable}"));
    let servers = [
        stores.serve(RULES),
        Penstock::start(RULES, &["--store", &durable, "--store", &default]),
        Penstock::start_with(with_variable, RULES, &[]),
    ];
    let remaining = servers.each_ref().map(|server| server.check("burst quota").remaining);
    assert_eq!(remaining, [[2, 9], [1, 8], [0, 7]]);

    // Without `--redis`, the default store is this replica's memory.
    let alone = Penstock::start(RULES, &["--store", &durable]);
    assert_eq!(alone.check("burst quota").remaining, [2, 6]);
}

#[tokio::test]
async fn a_call_across_two_stores_is_all_or_nothing() {
    let stores = Stores::start();
    let servers = [(); 2].map(|()| stores.serve(RULES));
    let replicas = [servers[0].grpc().await, servers[1].grpc().await];
    // A call that loses a race refunds what it took, perhaps after it is answered.
    let await_left = |descriptor: &str, left| {
        let what = format!("{descriptor} has {left} left");
        eventually(&what, || (servers[0].left(descriptor) == left).then_some(()));
    };
    for round in 0..5 {
        let [burst, quota] = ["burst", "quota"].map(|key| format!("{key}={round}"));
        assert_eq!(admitted_across(&replicas, &format!("{burst} {quota}"), 100).await, 3);
        await_left(&quota, 7);

        // Now the other store is the one that denies.
        let burst = format!("{burst}-again");
        assert_eq!(admitted_across(&replicas, &format!("{burst} {quota}*5"), 100).await, 1);
        await_left(&burst, 2);
        await_left(&quota, 2);
    }
}

#[test]
fn a_store_that_is_down_degrades_only_its_limits() {
    let rules = format!(
        "{RULES}
- key: strict
  rate_limit: {{ algorithm: gcra, limit: 9, per: 1d, store: durable, on_store_failure: closed }}
- {{ key: brief, rate_limit: {{ unit: second, requests_per_unit: 9, store: durable }} }}"
    );
    let mut stores = Stores::start();
    let server = stores.serve(&rules);
    stores.durable.process.kill();
    server.await_metric(r#"penstock_store_up{store="durable"}"#, 0.0);

    for (descriptors, allowed, degraded, burst_left) in [
        ("burst", true, false, 2),
        ("quota", true, true, 2),
        ("burst strict", false, true, 2),
        ("burst*2 quota", true, true, 0),
    ] {
        let answer = server.check(descriptors);
        assert_eq!((answer.allowed, answer.degraded), (allowed, degraded), "{descriptors}");
        assert_eq!(server.left("burst"), burst_left, "after {descriptors}");
    }
    assert!(!server.check("burst quota").allowed, "the store that is up still denies");
    // Its cost becomes a pending write whatever the answer, and is dropped once its second has passed.
    assert!(server.check("brief").degraded);
    assert_eq!(server.metric(r#"penstock_store_up{store="default"}"#), 1.0);
    for name in ["penstock_store_failures_total", "penstock_lost_charges_total"] {
        eventually(name, || (sum_for(&server, name, "durable") > 0.0).then_some(()));
        assert_eq!(sum_for(&server, name, "default"), 0.0, "{name}");
    }

    stores.durable = Redis::start_on(stores.durable.port, &[]);
    eventually("it decides again", || (!server.check("quota").degraded).then_some(()));
    server.await_metric(r#"penstock_store_up{store="durable"}"#, 1.0);
}

/// A metric's lines on the page.
fn series(server: &Penstock, name: &str) -> Vec<String> {
    let page = server.get("/metrics").body;
    page.lines().filter(|line| line.starts_with(name)).map(str::to_owned).collect()
}

fn sum_for(server: &Penstock, name: &str, store: &str) -> f64 {
    let label = format!(r#"store="{store}""#);
    let own = series(server, name).into_iter().filter(|line| line.contains(&label));
    own.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

#[test]
fn store_metrics_have_a_store_label_only_when_there_are_several() {
    let stores = Stores::start();
    let several = stores.serve(RULES);
    let only = format!("default={}", stores.default.url());
    let single = Penstock::start(&RULES.replace("durable", "default"), &["--store", &only]);
    assert!(several.check("burst quota").allowed && single.check("burst quota").allowed);
    for name in [
        "penstock_store_up",
        "penstock_store_failures_total",
        "penstock_lost_charges_total",
        "penstock_replicas",
        "penstock_store_duration_seconds",
        "penstock_store_batch_size",
    ] {
        let lines = series(&several, name);
        let of = |label| lines.iter().filter(|line| line.contains(label)).count();
        let counts = [r#"store="default""#, r#"store="durable""#].map(of);
        assert!(!lines.is_empty() && counts == [lines.len() / 2; 2], "{name}: {lines:#?}");

        let lines = series(&single, name);
        let is_labelled = lines.iter().any(|line| line.contains("store="));
        assert!(!lines.is_empty() && !is_labelled, "{name}: {lines:#?}");
    }
    several.await_metric(r#"penstock_replicas{store="default"}"#, 2.0);
    assert_eq!(several.metric(r#"penstock_replicas{store="durable"}"#), 1.0);
}

#[test]
fn a_reservation_across_two_stores_settles_in_both() {
    let rules = "\
- key: job
  rate_limits:
  - { algorithm: token_bucket, limit: 1000, per: 365d, hold: 1h }
  - { algorithm: sliding_log, limit: 2000, per: 1d, hold: 1h, store: durable }
  - { algorithm: concurrency, limit: 5, hold: 1h, store: durable }
- { key: quota, rate_limit: { algorithm: sliding_log, limit: 10, per: 1d, hold: 1h, store: durable } }";
    let stores = Stores::start();
    let opener = stores.serve(rules);
    // Replicas must agree on a store by its name, in whatever order they were given.
    let settler = Penstock::start(
        rules,
        &[
            "--store=another=memory",
            &format!("--store=durable={}", stores.durable.url()),
            &format!("--store=default={}", stores.default.url()),
        ],
    );
    let mut spent = 0;
    for cost in [40, 300] {
        let reservation = opener.reserve("job*100");
        assert_eq!(settler.check("job*0").remaining, [900 - spent, 1900 - spent, 4]);
        assert!(settler.renew(&reservation) && settler.settle(&reservation, Some(cost)));
        assert!(!opener.settle(&reservation, Some(1)));
        spent += cost;
        assert_eq!(opener.check("job*0").remaining, [1000 - spent, 2000 - spent, 5]);
    }

    // One that has nothing in the default store.
    assert!(settler.settle(&opener.reserve("quota*8"), Some(3)));
    assert_eq!(opener.left("quota"), 7);
}

#[test]
fn each_store_has_its_own_password_file() {
    let files = TempDir::new().unwrap();
    let protected = |password: &str| {
        let file = files.path().join(password.replace("secret", "password"));
        fs::write(&file, password).unwrap();
        let redis = Redis::start_on(free_port(), &[&format!("requirepass {password}")]);
        (redis, file.display().to_string())
    };
    let (default, default_file) = protected("first-secret");
    let (durable, durable_file) = protected("second-secret");
    let urls = [format!("--redis={}", default.url()), format!("--store=durable={}", durable.url())];
    let for_default = format!("--redis-password-file={default_file}");
    let for_default_by_name = format!("--store-password-file=default={default_file}");
    let for_durable = format!("--store-password-file=durable={durable_file}");
    let the_wrong_one = format!("--store-password-file=durable={default_file}");
    for (passwords, degraded) in [
        (&[&*for_default, &for_durable][..], [false, false]),
        (&[&for_default_by_name, &for_durable], [false, false]),
        (&[&for_default, &the_wrong_one], [false, true]),
        // A store is never sent another's password, even one that would fit.
        (&[&format!("--redis-password-file={durable_file}")], [true, true]),
    ] {
        let flags = [&[&*urls[0], &urls[1], "--log-level=debug"], passwords].concat();
        let server = Penstock::start(RULES, &flags);
        let answers = ["burst*0", "quota*0"].map(|read| server.check(read).degraded);
        assert_eq!(answers, degraded, "{passwords:?}");
        assert!(!server.process.log().contains("-secret"));
    }
}

#[test]
fn each_store_has_its_own_tls_files() {
    let authority = Authority::new();
    let theirs = authority.issue("redis.test");
    let ours = authority.issue("penstock");
    let ca = authority.cert();
    let port = free_port();
    let settings = format!(
        "tls-port {port}\ntls-cert-file {}\ntls-key-file {}\ntls-ca-cert-file {ca}",
        theirs.cert, theirs.key
    );
    let stores =
        Stores { default: Redis::start(), durable: Redis::start_on(free_port(), &[&settings]) };
    let server = Penstock::start(
        RULES,
        &[
            &format!("--redis={}", stores.default.url()),
            &format!("--store=durable=rediss://127.0.0.1:{port}"),
            &format!("--store-ca-file=durable={ca}"),
            &format!("--store-cert-file=durable={}", ours.cert),
            &format!("--store-key-file=durable={}", ours.key),
            "--store-server-name=durable=redis.test",
        ],
    );
    assert_eq!(server.check("burst quota").remaining, [2, 9]);
    assert_eq!(stores.durable.budget_keys().len(), 1);
}

struct Ended {
    succeeded: bool,
    /// Everything that it printed.
    text: String,
}

/// Runs a command in a directory where `policy.yaml` holds [`RULES`]. Spaces separate the arguments.
fn run(mut command: Command, arguments: &str) -> Ended {
    let files = TempDir::new().unwrap();
    fs::write(files.path().join("policy.yaml"), policy(RULES)).unwrap();
    fs::write(files.path().join("trace.csv"), format!("time,quota\n{}", "1,a\n".repeat(12)))
        .unwrap();
    let output = output_of(command.current_dir(&files).args(arguments.split_whitespace()));
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    Ended { succeeded: output.status.success(), text }
}

#[test]
fn a_bad_store_stops_the_start_by_name_and_shows_no_password() {
    const SERVE: &str = "serve --config policy.yaml \
        --grpc-addr 127.0.0.1:0 --http-addr 127.0.0.1:0 --admin-addr 127.0.0.1:0";
    let redis = Redis::start();
    let url = format!("redis://:hunter2@{}", redis.address());
    for (flags, causes) in [
        ("", &["durable", "--store"][..]),
        ("--redis URL --store other=URL", &["durable", "--store"]),
        ("--store durable=URL --store durable=memory", &["durable", "--store"]),
        ("--store durable=URL --store DURABLE=URL", &["durable", "--store"]),
        ("--store durable=URL --redis URL --store default=URL", &["default", "--redis"]),
        ("--store durable=redis://:hunter2@127.0.0.1:port", &["durable", "--store"]),
        ("--store durable=rediz://:hunter2@127.0.0.1", &["durable", "--store"]),
        ("--store durable=URL --store-password-file other=policy.yaml", &["other", "--store"]),
        // The name is left out, so that what comes before any `=` holds the password.
        ("--store URL", &["--store"]),
        ("--store URL/?db=1", &["--store"]),
        ("--store =URL", &["--store"]),
    ] {
        let Ended { succeeded, text } =
            run(command(), &format!("{SERVE} {}", flags.replace("URL", &url)));
        let names_all = causes.iter().all(|cause| text.to_lowercase().contains(cause));
        assert!(!succeeded && names_all && !text.contains("hunter2"), "{flags}: {text}");
    }

    let mut with_variable = command();
    with_variable.env("PENSTOCK_STORE", format!("durable={url}"));
    let help = run(with_variable, "serve --help").text;
    assert!(help.contains("PENSTOCK_STORE") && !help.contains("hunter2"), "{help}");
}

#[test]
fn an_unknown_store_fails_a_reload_by_name() {
    let stores = Stores::start();
    let server = stores.serve(RULES);
    assert_eq!(server.check("quota").remaining, [9]);
    server.rewrite(&RULES.replace("durable", "elsewhere"));
    server.await_metric(r#"penstock_config_reloads_total{result="failure"}"#, 1.0);
    let names_both = |line: &str| line.contains("elsewhere") && line.contains("--store");
    eventually("the cause is logged", || {
        server.process.log().lines().any(names_both).then_some(())
    });
    assert_eq!(server.check("quota").remaining, [8]);

    // A limit that moves to another store starts afresh there.
    server.rewrite(&RULES.replace("durable", "default"));
    server.await_metric("penstock_config_last_reload_successful", 1.0);
    eventually("the limit has moved", || (server.left("quota") == 10).then_some(()));
}

#[test]
fn the_offline_tools_need_no_flag() {
    let offline = |arguments| {
        let Ended { succeeded, text } = run(command(), arguments);
        assert!(succeeded, "{arguments}: {text}");
        text
    };
    let validated = offline("validate policy.yaml");
    assert!(validated.starts_with("ok: ") && validated.contains("0 warnings"), "{validated}");
    let explained = offline("explain --config policy.yaml test quota=a");
    assert!(explained.contains("quota=a matches `quota`"), "{explained}");
    let report = offline("simulate --config policy.yaml --json trace.csv");
    let outcome = &serde_json::from_str::<Json>(&report).unwrap()["outcomes"][0];
    assert!(outcome["admitted"] == 10 && outcome["denied"] == 2, "{report}");
}
