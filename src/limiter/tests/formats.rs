//! Pins the formats in Redis, so that every release can read what earlier ones stored.

use std::collections::BTreeMap;

use crate::{
    features::{
        adaptive::tests::ADAPTIVE,
        fair::tests::POOL,
        overrides::{Allowance, Edit},
        pricing::tests::{reserve, used},
        reservations::{Actual, SettleState::Settled},
    },
    limiter::{
        testing::{Rig, request},
        tests::outcome,
    },
    policy::{Owners, PARTITIONS, testing::entries},
    store::{StoreId, testing::hash_of_partition},
    time::{Micros, SECOND},
};

/// Lines of `KEY FIELD VALUE`, the last two in hex. It is never regenerated: a change that breaks
/// this test needs a new format version, and a migration.
const VERSION_1: &str = include_str!("../../../tests/format-1.txt");

/// An open reservation's id, and its record's key and value.
const RECORD: &str = include_str!("../../../tests/format-1-record.txt");

/// A field that release 0.2 may have written ahead of a reservation's contents, in hex.
const LEGACY_RESERVATION: &str = include_str!("../../../tests/format-1-legacy-reservation.txt");

const RULES: &str = "\
- key: k
  rate_limits:
  - { name: window, algorithm: fixed_window, limit: 100, per: 1h, hold: 1h }
  - { algorithm: fixed_window, limit: 100, calendar: month, timezone: Europe/Paris, hold: 1h }
  - { algorithm: sliding_counter, limit: 100, per: 1h, budget: named, by: [] }
  - { algorithm: token_bucket, limit: 100, per: 1h, shadow_mode: true }
  - { algorithm: sliding_log, limit: 100, per: 1h }
  - { algorithm: concurrency, limit: 100, hold: 1h }";

#[tokio::test]
async fn format_version_1_is_what_is_written() {
    let rig = Rig::start(RULES).await;
    let (limiter, server) = (&rig.limiters[1], &rig.server);
    let rules = limiter.shared.rules();
    limiter.overrides.of(StoreId::DEFAULT).catch_up().await.unwrap();
    // Makes the permit's random id repeatable.
    fastrand::seed(1);
    rig.at("90s");
    limiter.decide(&rules, &request("k=v*7")).await.unwrap();
    let key = Owners::new("test", &entries("k=v"), &[]).descriptor_digest()
        ^ rules.policy.rules[0].limits[0].override_tag;
    limiter
        .overrides
        .of(StoreId::DEFAULT)
        .edit(key, Edit::Set(Allowance { limit: 9, expires: Micros::MAX }, b"about"))
        .await
        .unwrap();

    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    let mut lines = Vec::new();
    for key in server.run::<Vec<String>>("KEYS *") {
        let fields: BTreeMap<Vec<u8>, Vec<u8>> =
            match &*server.run::<String>(&format!("TYPE {key}")) {
                "string" => [(b"-".to_vec(), server.run(&format!("GET {key}")))].into(),
                "hash" => server.run(&format!("HGETALL {key}")),
                _ => server.run(&format!("ZRANGE {key} 0 -1 WITHSCORES")),
            };
        for (field, value) in fields.iter().filter(|(field, _)| *field != b"epoch") {
            lines.push(format!("{key} {} {}\n", hex(field), hex(value)));
        }
    }
    // Skip the record: its key comes from a random id, and another test covers its contents.
    let record = lines.iter().position(|line| !VERSION_1.contains(line.split(' ').next().unwrap()));
    lines.remove(record.unwrap());
    lines.sort();
    let budgets: String = VERSION_1.split_inclusive('\n').skip(1).collect();
    assert!(lines.concat() == budgets, "what is written now:\n{}", lines.concat());
}

fn unhex(text: &str) -> Vec<u8> {
    let byte = |at| u8::from_str_radix(&text[at..at + 2], 16).unwrap();
    (0..text.len()).step_by(2).map(byte).collect()
}

/// Sets up the budgets of [`VERSION_1`], writes their reservation with `command`, and renews and settles it.
async fn settle_stored(id: &str, command: &redis::Cmd) {
    let rig = Rig::start(RULES).await;
    let limiter = &rig.limiters[1];
    limiter.overrides.of(StoreId::DEFAULT).catch_up().await.unwrap();
    // Makes the permit's random id repeatable.
    fastrand::seed(1);
    rig.at("90s");
    reserve(limiter, "k=v*7").await;
    for key in
        rig.server.run::<Vec<String>>("KEYS *").iter().filter(|key| !VERSION_1.contains(*key))
    {
        rig.server.run::<()>(&format!("DEL {key}"));
    }
    command.exec(&mut redis::Client::open(rig.server.url()).unwrap()).unwrap();

    rig.at("10m");
    assert_eq!(limiter.renew(id.as_bytes()).await, Ok(true));
    for is_first in [true, false] {
        let state = limiter.settle_state(id.as_bytes(), Some(3).into()).await.unwrap();
        assert_eq!(
            (state == Settled, used(limiter, "k=v").await),
            (is_first, vec![3, 3, 7, 0, 7, 0])
        );
    }
}

#[tokio::test]
async fn a_reservation_of_release_0_2_is_renewed_and_settled_once() {
    let id = "0123456789abcdefghijkl";
    let (header, contents) =
        VERSION_1.lines().next().unwrap().rsplit(' ').next().unwrap().split_at(28);
    for prefix in ["", LEGACY_RESERVATION.trim()] {
        let field = &blake3::hash(id.as_bytes()).as_bytes()[..16].to_vec();
        let hash = hash_of_partition(usize::from(field[0]) % PARTITIONS);
        let value = unhex(&[header, prefix, contents].concat());
        settle_stored(id, &redis::Cmd::hset(hash, field, value)).await;
    }
}

#[tokio::test]
async fn a_record_is_renewed_and_settled_once() {
    let [id, key, value] = RECORD.split_whitespace().collect::<Vec<_>>()[..] else { panic!() };
    settle_stored(id, &redis::Cmd::set(key, unhex(value))).await;
}

/// Lines of `KEY VALUE`, the last in hex, as release 0.2 wrote a fair bucket, its tenant and an adaptive limit.
const POOLS: &str = include_str!("../../../tests/format-1-pools.txt");

/// The same for the keys that are kept beside those: a pool's tenants, a count of errors and a pause.
const POOL_ADDITIONS: &str = include_str!("../../../tests/format-1-pool-additions.txt");

async fn with_pools() -> Rig {
    Rig::start(&format!(
        "- {{ key: k, rate_limit: {{ {POOL} }} }}\n- {{ key: j, rate_limit: {{ {ADAPTIVE} }} }}\n\
         - {{ key: s, rate_limit: {{ algorithm: concurrency, limit: 1, hold: 1m, fair: s, pausable: true }} }}"
    ))
    .await
}

#[tokio::test]
async fn a_tenant_s_debt_and_an_adaptive_limit_of_release_0_2_still_hold() {
    let rig = with_pools().await;
    rig.add_company().await;
    for (key, value) in POOLS.lines().filter_map(|line| line.split_once(' ')) {
        let mut redis = redis::Client::open(rig.server.url()).unwrap();
        redis::Cmd::set(key, unhex(value)).exec(&mut redis).unwrap();
    }
    for (call, expected) in [("k=a", "retry 22s"), ("k=b", "ok 279"), ("j", "ok 38")] {
        assert_eq!(outcome(&rig.limiters[1], &request(call)).await, expected);
    }
}

#[tokio::test]
async fn the_keys_of_pools_keep_their_names_and_forms() {
    let rig = with_pools().await;
    rig.add_company().await;
    rig.expect(&[("0s", "k=a*700", "ok 300"), ("0s", "k=a*20", "ok 280")]).await;
    let all = rig.reserve_all(&request("j"), 40).await;
    rig.settle_all(all, Actual { overloaded: true, ..Actual::default() }).await;
    let one = rig.reserve_all(&request("s=a"), 2).await;
    rig.settle_all(one, Actual { pause: SECOND, ..Actual::default() }).await;
    let mut names: Vec<String> = rig.server.run("KEYS test:1:*");
    names.sort();
    let line = |name: &String| {
        let stored: Vec<u8> = rig.server.run(&format!("GET {name}"));
        format!("{name} {}\n", stored.iter().map(|byte| format!("{byte:02x}")).collect::<String>())
    };
    let (bucket, adaptive) = POOLS.trim_end().rsplit_once('\n').unwrap();
    let written: Vec<_> = names.iter().map(line).collect();
    let (old, new): (Vec<_>, Vec<_>) =
        written.iter().map(|line| line.trim_end()).partition(|line| bucket.contains(line));
    assert_eq!(old.join("\n"), bucket);
    // Release 0.2 reads an adaptive limit only if it has this name and this length.
    let name = adaptive.split(' ').next().unwrap();
    assert!(new.iter().any(|line| line.starts_with(name) && line.len() == adaptive.len()));
    assert!(new.join("\n") == POOL_ADDITIONS.trim_end(), "written now:\n{}", new.join("\n"));
}
