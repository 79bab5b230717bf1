//! What a release stored in Redis must open in every later one.

use std::collections::BTreeMap;

use prost::Message;

use super::testing::{Rig, request};
use crate::{
    policy::{Owners, testing::entries},
    proto::v1::StoredReservation,
    store::{Allowance, Edit},
    time::Micros,
};

/// Lines of `KEY FIELD VALUE`, the last two in hex. It is never regenerated: a change that breaks
/// this test needs a new format version, and a migration.
const VERSION_1: &str = include_str!("../../tests/format-1.txt");

/// What a reservation may have ahead of its record, in hex. A release that does not know it skips it.
const SHORTCUT: &str = include_str!("../../tests/format-1-shortcut.txt");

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
    // For the slot's mark.
    fastrand::seed(1);
    rig.at("90s");
    limiter.decide(&rules, &request("k=v*7")).await.unwrap();
    let key = Owners::new("test", &entries("k=v"), &[]).descriptor_digest()
        ^ rules.policy.rules[0].limits[0].override_tag;
    limiter
        .overrides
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
            // A reservation's partition and field come from its random id.
            lines.push(match key.ends_with("reservations") {
                true => {
                    let (header, contents) = value.split_at(14);
                    let shortcut = hex(contents).starts_with(SHORTCUT.trim());
                    assert!(shortcut, "the contents are now {}", hex(contents));
                    let mut record = StoredReservation::decode(contents).unwrap();
                    // A release that does not know this field skips it.
                    for charge in &mut record.charges {
                        assert_eq!(std::mem::take(&mut charge.rule), rules.policy.rules[0].tag);
                    }
                    let record = record.encode_to_vec();
                    format!("reservations - {}{}\n", hex(header), hex(&record))
                }
                false => format!("{key} {} {}\n", hex(field), hex(value)),
            });
        }
    }
    lines.sort();
    assert!(lines.concat() == VERSION_1, "what is written now:\n{}", lines.concat());
}
