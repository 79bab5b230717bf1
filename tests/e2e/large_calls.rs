//! The largest legal call, under every algorithm: 1,024 descriptors with 16 limits each.

use std::time::Duration;

use redis::Value;

use crate::support::{
    client::ask_with_deadline,
    load::{Load, Record},
    penstock::Penstock,
    process::is_strict,
    redis::Redis,
};

const DESCRIPTORS: usize = 1_024;
const LIMITS: usize = 16;
/// Room for the call once, and not twice, if all its descriptors are the same.
const SHARED_LIMIT: u64 = 1_500;
const MOST_KEYS_IN_A_SCRIPT: usize = 512 + 128;
const LONGEST_SCRIPT: Duration = Duration::from_millis(50);
const ENVOY_DEADLINE: Duration = Duration::from_millis(20);

/// The rule `own` has a limit of 1, for a call of distinct descriptors, and `shared` is for the other.
fn rules(terms: &str) -> String {
    let size = if terms.contains("algorithm") { "limit" } else { "requests_per_unit" };
    let rule = |key: &str, limit: u64| {
        let limit = |number| {
            format!(
                "  - {{ name: {key}{number}, budget: {key}{number}, {size}: {limit}, {terms} }}\n"
            )
        };
        format!("- key: {key}\n  rate_limits:\n{}", (0..LIMITS).map(limit).collect::<String>())
    };
    let bystander =
        "- { key: bystander, rate_limit: { algorithm: sliding_log, limit: 3, per: 1d } }";
    rule("own", 1) + &rule("shared", SHARED_LIMIT) + bystander
}

fn distinct(prefix: &str) -> String {
    (0..DESCRIPTORS).map(|number| format!("own={prefix}{number}")).collect::<Vec<_>>().join(" ")
}

fn repeated(owner: &str) -> String {
    vec![format!("shared={owner}"); DESCRIPTORS].join(" ")
}

/// A replica on a Redis that notes its slow scripts, and small calls that go on beside the large.
struct Stage {
    bystanders: Load,
    server: Penstock,
    redis: Redis,
}

impl Stage {
    fn start(terms: &str) -> Self {
        let redis = Redis::start();
        redis.run::<()>("CONFIG SET slowlog-log-slower-than 200");
        redis.run::<()>("CONFIG SET slowlog-max-len 100000");
        // One thread, so that the bystanders share its queue to Redis.
        let mut flags =
            vec!["--threads", "1", "--denial-cache-size", "0", "--denial-log-rate", "0"];
        let url = redis.url();
        flags.extend(["--redis", &url]);
        let server = Penstock::start(&rules(terms), &flags);
        let most_open = if is_strict() { 1_000 } else { 1 };
        let bystanders =
            Load::start_within(most_open, server.address("grpc"), None, |_| "bystander".into());
        bystanders.await_calls(3);
        Self { bystanders, server, redis }
    }

    /// Makes a call, and checks the verdict and what every limit has left.
    #[track_caller]
    fn expect(&self, call: &str, allowed: bool, left: Option<u64>) -> String {
        let answer = self.server.check(call);
        assert_eq!((answer.allowed, answer.degraded), (allowed, false));
        assert_eq!(answer.remaining.len(), DESCRIPTORS * LIMITS);
        let wrong = answer.remaining.iter().find(|&&own| left.is_some_and(|left| own != left));
        assert_eq!(wrong, None, "each must have {left:?} left");
        answer.reservation
    }

    fn finish(self, what: &str) {
        self.bystanders.await_calls(3);
        let records = self.bystanders.finish();
        assert!(records.iter().all(Record::is_exact), "a bystander was not decided by Redis");
        assert_eq!(records.iter().filter(|record| record.is_allowed()).count(), 3);

        let scripts = slow_scripts(&self.redis);
        let longest = scripts.iter().map(|script| script.took).max().unwrap();
        let most_keys = scripts.iter().map(|script| script.keys).max().unwrap();
        eprintln!("{what}: the longest script took {longest:.1?}; the widest had {most_keys} keys");
        assert!(most_keys <= MOST_KEYS_IN_A_SCRIPT);
        assert!(!is_strict() || longest < LONGEST_SCRIPT);
    }
}

struct Script {
    took: Duration,
    keys: usize,
}

/// Its id, time, microseconds, words, client and client's name.
type SlowlogEntry = (Value, Value, u64, Vec<Vec<u8>>, Value, Value);

fn slow_scripts(redis: &Redis) -> Vec<Script> {
    let entries: Vec<SlowlogEntry> = redis.run("SLOWLOG GET -1");
    let script = |(_, _, micros, words, _, _): SlowlogEntry| {
        words[0].starts_with(b"EVAL").then(|| Script {
            took: Duration::from_micros(micros),
            keys: String::from_utf8_lossy(&words[2]).parse().unwrap(),
        })
    };
    entries.into_iter().filter_map(script).collect()
}

/// Each call is admitted, denied, settled at no cost, and so admitted again.
fn reserve_and_settle(terms: &str) {
    let stage = Stage::start(&format!("{terms}, hold: 1h"));
    for (call, left) in [(distinct(""), 0), (repeated(""), SHARED_LIMIT - DESCRIPTORS as u64)] {
        let reservation = stage.expect(&call, true, Some(left));
        stage.expect(&call, false, Some(left));
        assert!(stage.server.settle(&reservation, Some(0)));
        stage.expect(&call, true, Some(left));
    }
    stage.finish(terms);
}

#[test]
fn sliding_logs() {
    reserve_and_settle("algorithm: sliding_log, per: 365d");
}

#[test]
fn fixed_windows() {
    reserve_and_settle("algorithm: fixed_window, per: 365d");
}

#[test]
fn sliding_counters() {
    reserve_and_settle("algorithm: sliding_counter, per: 365d");
}

#[test]
fn token_buckets() {
    reserve_and_settle("algorithm: token_bucket, per: 365d");
}

#[test]
fn permits() {
    reserve_and_settle("algorithm: concurrency");
}

#[test]
fn gcra() {
    let stage = Stage::start(&format!("algorithm: gcra, per: 365d, burst: {DESCRIPTORS}"));
    stage.expect(&distinct(""), true, Some(DESCRIPTORS as u64 - 1));
    stage.expect(&repeated(""), true, Some(0));
    stage.expect(&repeated(""), false, Some(0));
    stage.finish("algorithm: gcra");
}

#[test]
fn leaky_buckets() {
    let stage = Stage::start("algorithm: leaky_bucket, per: 1h, max_delay: 45m");
    for call in [distinct(""), repeated("")] {
        stage.expect(&call, true, None);
        stage.expect(&call, false, None);
    }
    stage.finish("algorithm: leaky_bucket");
}

#[test]
fn classic_limits() {
    let stage = Stage::start("unit: year");
    for (call, left) in [(distinct(""), 0), (repeated(""), SHARED_LIMIT - DESCRIPTORS as u64)] {
        stage.expect(&call, true, Some(left));
        stage.expect(&call, false, Some(0));
    }
    stage.finish("classic");
}

#[tokio::test]
async fn a_large_call_that_runs_out_of_time_leaves_bystanders_alone() {
    let stage = Stage::start("algorithm: sliding_log, per: 365d");
    for round in ["a", "b", "c"] {
        for call in [distinct(round), repeated(round)] {
            let answer = ask_with_deadline(stage.server.address("grpc"), &call, ENVOY_DEADLINE);
            assert!(answer.await.is_allowed());
        }
    }
    assert_eq!(stage.server.metric("penstock_store_up"), 1.0);
    stage.finish("sliding logs with Envoy's deadline");
}
