//! The policy changes under a running server.

use std::{fs, io::Write, os::unix::fs::symlink};

use tempfile::TempDir;

use crate::support::{
    penstock::{Penstock, policy},
    process::{Signal, assert_within, now, replace_file},
    redis::Redis,
};

const SUCCESSES: &str = r#"penstock_config_reloads_total{result="success"}"#;
const FAILURES: &str = r#"penstock_config_reloads_total{result="failure"}"#;

fn hourly(limit: u32) -> String {
    format!("- {{ key: k, rate_limit: {{ algorithm: token_bucket, limit: {limit}, per: 1h }} }}")
}

#[tokio::test]
async fn a_reload_keeps_what_was_spent() {
    let redis = Redis::start();
    for flags in [&[][..], &["--redis", &redis.url()]] {
        let server = Penstock::start(&hourly(10), flags);
        let client = server.grpc().await;
        assert_eq!(client.admitted("k", 50).await, 10);
        server.rewrite(&hourly(20));
        server.await_metric("penstock_rule_limit", 20.0);
        assert_eq!(client.admitted("k", 15).await, 10);
        assert_eq!(server.metric("penstock_decisions_total"), 65.0);
    }
}

#[test]
fn every_way_of_replacing_a_file_is_noticed() {
    let files = TempDir::new().unwrap();
    let path = |name: &str| files.path().join(name);
    // As Kubernetes mounts a ConfigMap.
    let publish = |limit| {
        fs::create_dir(path(&format!("..v{limit}"))).unwrap();
        fs::write(path(&format!("..v{limit}/p.yaml")), policy(&hourly(limit))).unwrap();
        symlink(format!("..v{limit}"), path("..data_tmp")).unwrap();
        fs::rename(path("..data_tmp"), path("..data")).unwrap();
    };
    publish(1);
    symlink("..data/p.yaml", path("p.yaml")).unwrap();
    let server = Penstock::serve(files.path(), &[]);
    let changes: [(&str, f64, &dyn Fn()); 5] = [
        ("a symlink swap", 2.0, &|| publish(2)),
        ("an edit in place", 3.0, &|| {
            // Not emptied first, or the server might find it so.
            let mut file = fs::File::options().write(true).open(path("p.yaml")).unwrap();
            file.write_all(policy(&hourly(3)).as_bytes()).unwrap();
        }),
        ("a rename", 4.0, &|| {
            fs::write(path("p.yaml.new"), policy(&hourly(4))).unwrap();
            fs::rename(path("p.yaml.new"), path("p.yaml")).unwrap();
        }),
        ("a new file", 9.0, &|| {
            replace_file(path("q.yml"), policy(&hourly(5).replace("k,", "j,")))
        }),
        ("a removal", 5.0, &|| fs::remove_file(path("p.yaml")).unwrap()),
    ];
    for (what, limits, change) in changes {
        change();
        let changed = now();
        server.await_metric("penstock_rule_limit", limits);
        assert_within(what, changed, 2);
    }
    server.await_metric(SUCCESSES, 5.0);
    server.process.signal(Signal::HUP);
    server.await_metric(SUCCESSES, 6.0);
    assert_eq!(server.metric(FAILURES), 0.0);
}

#[tokio::test]
async fn a_bad_or_half_written_policy_leaves_the_last_good_one_serving() {
    let server = Penstock::start(&hourly(2), &[]);
    let (client, whole) = (server.grpc().await, policy(&hourly(9)));
    for (failures, text) in (1..).zip([&whole[..whole.len() - 9], "", &whole.replace("per", "pre")])
    {
        replace_file(&server.config, text);
        server.await_metric(FAILURES, failures.into());
        assert_eq!(client.admitted(&format!("k={failures}"), 5).await, 2);
    }
    assert_eq!(server.metric("penstock_config_last_reload_successful"), 0.0);
    crate::support::process::eventually("the cause is logged", || {
        server.process.log().find("policy.yaml:3: unknown key")
    });
    replace_file(&server.config, whole);
    server.await_metric("penstock_config_last_reload_successful", 1.0);
    assert_eq!(client.admitted("k", 10).await, 9);
}
