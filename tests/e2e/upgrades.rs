//! Release 0.2.0 and this build share their stores, as they do during a rolling upgrade.
//!
//! `EARLIER_PENSTOCK` names that release's binary, which `.ci/build-earlier` builds.

mod postgres;
mod reservations;

use serde_json::{Value as Json, json};

use crate::support::{
    client::{self, admitted_across, check_body},
    fleet::Cluster,
    penstock::{Penstock, earlier_command},
    postgres::Postgres,
    process::eventually,
    redis::Redis,
};

/// Limits that do not refill while a test runs, each lacking only its `limit`.
const METERS: [(&str, &str); 6] = [
    ("fixed_window", "algorithm: fixed_window, per: 365d"),
    ("calendar", "algorithm: fixed_window, calendar: month"),
    ("sliding_log", "algorithm: sliding_log, per: 1d"),
    ("sliding_counter", "algorithm: sliding_counter, per: 365d"),
    ("token_bucket", "algorithm: token_bucket, per: 365d"),
    ("gcra", "algorithm: gcra, per: 365d, burst: LIMIT"),
];

/// A rule for each of [`METERS`], whose key is the meter's name.
fn meter_rules(limit: u64, more: &str) -> String {
    let rule = |(key, terms)| {
        format!("- {{ key: {key}, rate_limit: {{ {terms}, limit: LIMIT, {more} }} }}\n")
    };
    METERS.map(rule).concat().replace("LIMIT", &limit.to_string())
}

/// Fails if the binary is a later one, which would pass most tests and prove nothing.
fn start_earlier(rules: &str, flags: &[&str]) -> Penstock {
    let replica = Penstock::start_with(earlier_command(), rules, flags);
    let answer = replica.post("/v1/settle", json!({ "reservation": "unknown" })).json();
    assert_eq!(answer, json!({ "settled": false }), "EARLIER_PENSTOCK is not release 0.2.0");
    replica
}

/// Two replicas of different releases. A test runs with each release in each place.
struct Pair<'a> {
    first: &'a Penstock,
    second: &'a Penstock,
    url: &'a str,
    /// A descriptor value that no other run on this Redis uses.
    owner: &'a str,
}

/// Runs a test both ways round, on one server and then on a Cluster.
fn side_by_side(rules: &str, test: impl Fn(&Pair)) {
    let run_on = |url: &str| {
        let earlier = &start_earlier(rules, &["--redis", url]);
        let current = &Penstock::start(rules, &["--redis", url]);
        for (owner, first, second) in
            [("earlier-first", earlier, current), ("current-first", current, earlier)]
        {
            eprintln!("{owner}, on {url}");
            test(&Pair { first, second, url, owner });
        }
    };
    let redis = Redis::start();
    run_on(&redis.url());
    let cluster = Cluster::start();
    run_on(&cluster.url());
}

impl Pair<'_> {
    fn both(&self) -> [&Penstock; 2] {
        [self.first, self.second]
    }

    /// Takes turns, so that each release reads what the other wrote last.
    #[track_caller]
    fn assert_admits_in_turn(&self, descriptors: &str, limit: usize) {
        for (number, replica) in self.both().into_iter().cycle().take(limit + 2).enumerate() {
            let answer = replica.check(descriptors);
            assert!(!answer.degraded, "call {number} of {descriptors}: {answer:?}");
            assert_eq!(answer.allowed, number < limit, "call {number} of {descriptors}");
        }
    }

    #[track_caller]
    fn assert_left(&self, descriptor: &str, left: u64) {
        assert_eq!(self.both().map(|replica| replica.left(descriptor)), [left; 2], "{descriptor}");
    }
}

#[test]
#[ignore = "needs release 0.2.0"]
fn both_spend_one_budget_under_every_algorithm() {
    let others = "\
- { key: classic, rate_limit: { unit: year, requests_per_unit: 10 } }
- { key: leaky_bucket, rate_limit: { algorithm: leaky_bucket, limit: 1, per: 6m, max_delay: 55m } }
- { key: concurrency, rate_limit: { algorithm: concurrency, limit: 10, hold: 1h } }
- { key: long_log, rate_limit: { algorithm: sliding_log, limit: 140, per: 1d } }
- key: plan
  descriptors:
  - key: user
    rate_limit: { algorithm: sliding_log, limit: 10, per: 1d, budget: plans, by: [user] }";
    side_by_side(&(meter_rules(10, "") + others), |pair| {
        let owner = pair.owner;
        let keys = METERS.map(|(key, _)| key);
        for key in keys.iter().chain(&["classic", "leaky_bucket", "concurrency"]) {
            pair.assert_admits_in_turn(&format!("{key}={owner}"), 10);
        }
        // More entries than one page of a log holds.
        pair.assert_admits_in_turn(&format!("long_log={owner}"), 140);
        // On a Cluster this call spans partitions.
        pair.assert_admits_in_turn(&keys.map(|key| format!("{key}={owner}-all")).join(" "), 10);

        assert!(pair.first.check(&format!("plan=free,user={owner}*4")).allowed);
        pair.assert_left(&format!("plan=paid,user={owner}"), 6);
    });
}

#[test]
#[ignore = "needs release 0.2.0"]
fn a_policy_keeps_its_budgets_under_the_new_defaults() {
    let limit = "algorithm: fixed_window, limit: 4, per: 365d";
    let rules = format!(
        "\
- {{ key: api_key, rate_limit: {{ {limit}, hold: 1h }} }}
- {{ key: partner, value: hunter2, redact: true, descriptors: [{{ key: user, rate_limit: {{ {limit} }} }}] }}
- {{ key: plan, descriptors: [{{ key: org, rate_limit: {{ {limit}, by: [org] }} }}] }}
- {{ key: org, value: 'bot-*', shadow_mode: true, rate_limit: {{ {limit} }} }}
- {{ key: session, policy: both, descriptors: [{{ key: lane, policy: both }}] }}
- {{ key: route, descriptors: [{{ key: account, descriptors: [{{ key: ip, rate_limit: {{ {limit} }} }}] }}] }}
policies: {{ both: {{ {limit}, by: [session] }} }}
keys: {{ route: {{ type: path }}, account: {{ type: caseless }}, ip: {{ type: address }} }}"
    );
    side_by_side(&rules, |pair| {
        for descriptor in [
            "api_key=OWNER",
            "partner=hunter2,user=OWNER",
            "plan=free,org=OWNER",
            "session=OWNER,lane=batch",
            "route=//a/../b,account=STRAßE-OWNER,ip=::ffff:198.51.100.7",
            "route=/b,account=OWNER,ip=2001:db8::1",
        ] {
            pair.assert_admits_in_turn(&descriptor.replace("OWNER", pair.owner), 4);
        }
    });
}

#[test]
#[ignore = "needs release 0.2.0"]
fn parallel_calls_to_both_admit_exactly_the_limit() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    side_by_side(&meter_rules(10, ""), |pair| {
        runtime.block_on(async {
            let replicas = [pair.first.grpc().await, pair.second.grpc().await];
            for (key, _) in METERS {
                let descriptor = format!("{key}={}", pair.owner);
                assert_eq!(admitted_across(&replicas, &descriptor, 50).await, 10, "{key}");
            }
        });
    });
}

#[test]
#[ignore = "needs release 0.2.0"]
fn both_take_leases_from_one_budget() {
    let rules = "\
- { key: window, rate_limit: { algorithm: fixed_window, limit: 40, per: 365d, lease: 5 } }
- { key: bucket, rate_limit: { algorithm: token_bucket, limit: 40, per: 365d, lease: 5 } }";
    side_by_side(rules, |pair| {
        for key in ["window", "bucket"] {
            let descriptor = format!("{key}={}", pair.owner);
            let ask_both = || pair.both().map(|replica| replica.check(&descriptor).allowed);
            let mut admitted = 0;
            // One may be denied early, while the other still holds a lease.
            eventually("the budget is spent", || {
                admitted += ask_both().into_iter().filter(|&allowed| allowed).count();
                (admitted >= 40).then_some(())
            });
            assert_eq!((admitted, ask_both()), (40, [false; 2]), "{key}");
        }
    });
}

#[test]
#[ignore = "needs release 0.2.0"]
fn each_follows_the_others_overrides() {
    let rules = "\
- key: tenant
  rate_limits:
  - { algorithm: sliding_log, limit: 2, per: 1h }
  - { name: monthly, algorithm: fixed_window, limit: 100, calendar: month }
- { key: token, redact: true, rate_limit: { unit: year, requests_per_unit: 3 } }";
    side_by_side(rules, |pair| {
        let [tenant, token] = ["tenant", "token"].map(|key| format!("{key}={}", pair.owner));
        let read = format!("{tenant}*0 {token}*0");
        let await_limits = |replica: &Penstock, limits: [u64; 3]| {
            let what = format!("the limits are {limits:?}");
            eventually(&what, || (replica.check(&read).remaining == limits).then_some(()));
        };
        let entries = |text| check_body("test", text)["descriptors"][0]["entries"].take();
        let all = [
            json!({ "domain": "test", "entries": entries(&tenant), "limit": 5 }),
            json!({ "domain": "test", "entries": entries(&tenant), "limit": 700,
                "name": "monthly", "ttl": "30d" }),
            json!({ "domain": "test", "entries": entries(&token), "limit": 9 }),
        ];
        all.iter().for_each(|one| drop(overrides(pair.first, "POST", one)));
        await_limits(pair.second, [5, 700, 9]);
        let listed = overrides(pair.second, "GET", "");
        assert_eq!(listed["overrides"].as_array().unwrap().len(), 3);
        assert_eq!(listed, overrides(pair.first, "GET", ""));

        // A replica that starts later reads them all at once, rather than change by change.
        let flags = ["--redis", pair.url];
        await_limits(&Penstock::start(rules, &flags), [5, 700, 9]);
        await_limits(&start_earlier(rules, &flags), [5, 700, 9]);

        let by_entries = json!({ "domain": "test", "entries": entries(&tenant) });
        assert_eq!(overrides(pair.second, "DELETE", by_entries)["removed"], true);
        await_limits(pair.first, [2, 700, 9]);
        for one in overrides(pair.first, "GET", "")["overrides"].as_array().unwrap() {
            let by_id = json!({ "id": one["id"] });
            assert_eq!(overrides(pair.second, "DELETE", by_id)["removed"], true);
        }
        await_limits(pair.first, [2, 100, 3]);
    });
}

/// On a store that is its budget's and also the default one. `override_migration` has the other case.
fn overrides_and_grants_carry_over(flags: &[&str]) {
    let rules = "- { key: org, rate_limit: { algorithm: fixed_window, limit: 10, per: 365d } }";
    let mut earlier = start_earlier(rules, flags);
    let grant = "grant test org=granted --amount 5 --id order-1";
    earlier.set_override("org=raised", 70);
    earlier.manage(grant).unwrap();
    assert!(earlier.check("org=raised*3 org=granted*3").allowed);
    earlier.stop();

    let current = Penstock::start(rules, flags);
    let left = || ["org=raised", "org=granted"].map(|org| current.left(org));
    assert_eq!(left(), [67, 12]);
    // It knows the grant by its id, and does not give it twice.
    current.manage(grant).unwrap();
    assert_eq!(left(), [67, 12]);
}

#[test]
#[ignore = "needs release 0.2.0"]
fn overrides_and_grants_carry_over_on_both_stores() {
    let (redis, postgres) = (Redis::start(), Postgres::start());
    overrides_and_grants_carry_over(&["--redis", &redis.url()]);
    overrides_and_grants_carry_over(&["--store", &format!("default={}", postgres.url())]);
}

#[track_caller]
fn overrides(replica: &Penstock, method: &str, body: impl ToString) -> Json {
    let address = replica.address("admin");
    let reply = client::send(method, address, "/v1/overrides", &[], &body.to_string());
    assert_eq!(reply.status, 200, "{reply:?}");
    reply.json()
}
