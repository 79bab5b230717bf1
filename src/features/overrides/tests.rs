//! Tests of overrides, grants, callers' limits and billing dates, with Redis as the default store and a
//! ledger in PostgreSQL, on a manual clock.

mod replicas;

use std::sync::Arc;

use jiff::Timestamp;
use prost::Message;

use super::{
    limiter::{Address, Details, Grant, Table},
    store::{Allowance, Edit, Edited, Expected},
};
use crate::{
    limiter::{
        Limiter,
        testing::{SETTINGS, replica, request},
        tests::outcome,
    },
    policy::{DEFAULT_STORE, Naming, Target, testing::entries},
    proto::v1,
    store::{
        StoreId,
        testing::{Postgres, Redis, postgres_backend, redis_backend},
    },
    time::{Clock, DAY, Micros},
};

const RULES: &str = "\
- key: org
  descriptors:
  - key: since
    rate_limit: { name: spend, algorithm: fixed_window, limit: 3000, calendar: month, anchor: { key: since }, store: ledger }
- { key: classic, rate_limit: { unit: day, requests_per_unit: 10, store: ledger } }
- { key: cached, rate_limit: { unit: day, requests_per_unit: 10 } }
- { key: monthly, rate_limit: { algorithm: fixed_window, limit: 10, calendar: month } }";

struct Stage {
    clock: Clock,
    limiter: Arc<Limiter>,
    postgres: Postgres,
    redis: Redis,
}

fn moment(day: &str) -> Micros {
    format!("2072-{day}T00:00Z").parse::<Timestamp>().unwrap().as_microsecond() as Micros
}

fn ledger() -> StoreId {
    StoreId::at(1)
}

fn forever(limit: u64) -> Allowance {
    Allowance { limit, expires: Micros::MAX }
}

impl Stage {
    async fn set() -> Self {
        let (clock, redis, postgres) = (Clock::manual(), Redis::start(), Postgres::start());
        let names = [DEFAULT_STORE, "ledger"];
        let limiter = replica(RULES, SETTINGS, &clock, &names, |name, _, metrics| match name {
            DEFAULT_STORE => redis_backend(&redis, &clock, metrics),
            _ => postgres_backend(&postgres, &clock, metrics),
        });
        let limiter = limiter.await;
        clock.set(moment("03-11"));
        Self { clock, limiter, postgres, redis }
    }

    /// Each row is a day, a call and its outcome.
    async fn expect(&self, timeline: &[(&str, &str, &str)]) {
        for (day, call, expected) in timeline {
            self.clock.set(moment(day));
            assert_eq!(outcome(&self.limiter, &request(call)).await, *expected, "{call} on {day}");
        }
    }

    /// What each window has used, and its limit.
    fn report(&self) -> String {
        let sql = r#"SELECT used, "limit" FROM "a ""test""".usage ORDER BY window_end, used"#;
        self.postgres.run(sql).replace('\n', " ")
    }

    fn with_target<T>(&self, text: &str, name: &str, read: impl FnOnce(&Target) -> T) -> T {
        let rules = self.limiter.shared.rules();
        read(&rules.policy.target("test", entries(text), name, Naming::Either).unwrap())
    }

    fn address(&self, descriptor: &str) -> Address {
        self.with_target(descriptor, "", |target| Address {
            store: self.limiter.shared.rules().store_of(target.limit),
            key: target.override_key(),
            dated: target.override_keys().dated,
        })
    }

    async fn set_override(&self, descriptor: &str, allowance: Allowance) {
        let overrides = &self.limiter.overrides;
        overrides.set(self.address(descriptor), allowance, Details::default(), b"").await.unwrap();
    }

    async fn set_as_0_2_0_did(&self, descriptor: &str, limit: u64) {
        let (Address { key, dated, .. }, name) = (
            self.address(descriptor),
            self.with_target(descriptor, "", |target| target.limit.public_name.to_string()),
        );
        let entries = entries(descriptor).into_iter();
        let entries =
            entries.map(|entry| v1::Entry { key: entry.key, value: entry.value }).collect();
        let description =
            v1::Override { domain: "test".into(), entries, name, ..Default::default() }
                .encode_to_vec();
        let default = self.limiter.overrides.of(StoreId::DEFAULT);
        default.edit(dated.unwrap_or(key), Edit::Set(forever(limit), &description)).await.unwrap();
    }

    async fn grant(&self, owner: &str, grant: Grant) {
        let key = self.with_target(owner, "spend", |target| Grant::key(target.budget(), "order"));
        let address = Address { store: ledger(), key, dated: None };
        let details = Details { granted_at: grant.made_at, ..Details::default() };
        self.limiter.overrides.set(address, grant.allowance(), details, b"").await.unwrap();
    }

    async fn run_maintenance(&self) {
        let overrides = &self.limiter.overrides;
        overrides.refresh(ledger()).await.unwrap();
        overrides.expire(ledger()).await.unwrap();
        overrides.migrate(&self.limiter.shared.rules(), ledger()).await.unwrap();
    }
}

#[tokio::test]
async fn the_short_window_after_a_new_billing_date_has_its_share_of_the_limit() {
    let stage = Stage::set().await;
    stage
        .expect(&[
            ("04-11", "org=a,since=2026-01-10*100", "ok 2900"),
            ("04-21", "org=a,since=2026-01-20*100", "ok 2800"),
            // The short window has 10 of the 30 days from 20 April to 20 May, and so a third of the limit.
            ("05-12", "org=a,since=2026-01-20*1001", "retry 8d"),
            ("05-12", "org=a,since=2026-01-20*1000", "ok 0"),
            ("05-12", "org=a,since=2026-01-20", "retry 8d"),
            ("05-12", "org=a,since=2026-01-20", "retry 8d"),
            ("05-12", "org=new,since=2026-01-20", "ok 2999"),
        ])
        .await;
    let rules = stage.limiter.shared.rules();
    let decision = stage.limiter.decide(&rules, &request("org=a,since=2026-01-20")).await.unwrap();
    assert_eq!(decision.limits[0].limit.rate.limit, 1000);

    stage.grant("org=a", Grant { amount: 600, ends: moment("05-20"), made_at: None }).await;
    stage
        .expect(&[
            ("05-13", "org=a,since=2026-01-20*5", "ok 595"),
            ("05-13", "org=a,since=2026-01-25*5", "ok 590"),
            ("05-25", "org=a,since=2026-01-25*7", "ok 2993"),
        ])
        .await;
    assert_eq!(stage.report(), "200|3000 1|3000 1010|1600 7|3000");
}

#[tokio::test]
async fn reading_an_owner_opens_no_window_and_its_grant_follows_the_callers_date() {
    let (stage, call) = (Stage::set().await, "org=a,since=2026-01-10");
    stage.expect(&[("03-11", call, "ok 2999")]).await;
    stage.clock.set(moment("04-15"));
    let rules = stage.limiter.shared.rules();
    let owner = rules.policy.target("test", entries("org=a"), "spend", Naming::Either).unwrap();
    assert_eq!(stage.limiter.open_window(&rules, &owner).await.unwrap().ends, None);
    assert_eq!(stage.limiter.reset_budget(&rules, &owner).await, Ok(Some(0)));
    let made_at = Some(moment("04-15"));
    stage.grant("org=a", Grant { amount: 500, ends: moment("05-17"), made_at }).await;
    stage
        .expect(&[
            ("04-16", &format!("{call}*3500"), "ok 0"),
            ("05-09", call, "retry 1d"),
            ("05-10", call, "ok 2999"),
        ])
        .await;
    assert_eq!(stage.report(), "1|3000 3500|3500 1|3000");
}

#[tokio::test]
async fn a_callers_limit_leaves_the_charge_in_its_window_and_in_the_report() {
    let stage = Stage::set().await;
    stage
        .expect(&[
            ("03-11", "org=a,since=2026-01-10*4@5/1h", "ok 1"),
            ("03-11", "org=a,since=2026-01-10*4@5/1h", "retry 1h"),
            ("03-11", "org=a,since=2026-01-10*2997@9000/1h", "retry 30d"),
            ("03-11", "org=a,since=2026-01-10*2@50/30d", "ok 44"),
            ("03-11", "classic*2@5/1h", "ok 3"),
            ("03-11", "classic*3@20/1d", "ok 15"),
            ("03-11", "monthly*3@5/1h", "ok 2"),
            ("03-11", "monthly*0", "ok 7"),
        ])
        .await;
    assert_eq!(stage.report(), "5|20 6|50");
}

#[tokio::test]
async fn an_operators_override_wins_over_a_callers_limit() {
    let stage = Stage::set().await;
    for descriptor in ["cached=a", "classic=a", "org=a,since=2026-01-10"] {
        stage.set_override(descriptor, forever(3)).await;
        let [first, second] = ["@100/1d", "@1/1h"].map(|rate| format!("{descriptor}{rate}"));
        stage.expect(&[("03-11", &first, "ok 2"), ("03-11", &second, "ok 1")]).await;
    }
}

#[tokio::test]
async fn an_original_does_not_come_back_when_the_override_that_replaced_it_ends() {
    let stage = Stage::set().await;
    for descriptor in ["classic=a", "org=a,since=2026-01-10"] {
        stage.set_as_0_2_0_did(descriptor, 1).await;
        stage
            .set_override(descriptor, Allowance { limit: 2, expires: moment("03-11") + DAY })
            .await;
    }
    for (day, left) in [("03-11", [2, 2]), ("03-12", [10, 3000]), ("06-01", [10, 3000])] {
        stage.clock.set(moment(day));
        for _ in 0..2 {
            let [classic, anchored] = left.map(|left| format!("ok {left}"));
            let calls =
                [(day, "classic=a*0", &*classic), (day, "org=a,since=2026-01-10*0", &anchored)];
            stage.expect(&calls).await;
            stage.run_maintenance().await;
        }
    }
    assert!(stage.limiter.shared.overrides.iter().map(Table::len).eq([0, 0]));
}

#[tokio::test]
async fn originals_for_two_billing_dates_each_keep_their_number_until_one_removal() {
    let stage = Stage::set().await;
    let calls = ["org=a,since=2026-01-10", "org=a,since=2026-01-20"];
    let reads = calls.map(|call| format!("{call}*0"));
    stage.set_as_0_2_0_did(calls[0], 1).await;
    stage.set_as_0_2_0_did(calls[1], 2).await;
    stage.run_maintenance().await;
    stage.expect(&[("03-11", &reads[0], "ok 1"), ("03-11", &reads[1], "ok 2")]).await;
    assert_eq!(stage.limiter.overrides.copies().count(), 2);

    assert_eq!(stage.limiter.overrides.remove(stage.address(calls[0])).await, Ok(true));
    stage.run_maintenance().await;
    stage.expect(&[("03-11", &reads[0], "ok 3000"), ("03-11", &reads[1], "ok 3000")]).await;
    assert_eq!(stage.limiter.shared.overrides[0].len(), 0);
}

#[tokio::test]
async fn a_copy_stays_when_the_default_store_comes_back_older() {
    let mut stage = Stage::set().await;
    stage.set_override("cached=a", forever(1)).await;
    stage.redis.run::<()>("SAVE");
    stage.set_as_0_2_0_did("classic=a", 77).await;
    stage.run_maintenance().await;
    stage.redis.restart();
    while stage.limiter.overrides.of(StoreId::DEFAULT).catch_up().await.is_err() {
        tokio::task::yield_now().await;
    }
    for descriptor in ["cached=b", "cached=c", "cached=d"] {
        stage.run_maintenance().await;
        stage.set_override(descriptor, forever(1)).await;
    }
    stage.expect(&[("03-11", "classic=a*0", "ok 77")]).await;
}

#[tokio::test]
async fn every_store_sets_an_override_only_over_what_is_expected() {
    let stage = Stage::set().await;
    let stores = stage.limiter.stores().iter().map(|store| store.overrides());
    let memory = crate::store::Store::overrides(&*stage.limiter.shared.catalog.memory);
    for store in stores.chain([memory]) {
        let set_if = |expected| Edit::SetIf(expected, forever(5), b"five");
        for (edit, edited) in [
            (set_if(Expected::Override(forever(5), b"fi")), Edited::Unexpected),
            (set_if(Expected::Nothing), Edited::WasAbsent),
            (set_if(Expected::Nothing), Edited::Unexpected),
            (set_if(Expected::Override(forever(6), b"fi")), Edited::Unexpected),
            (set_if(Expected::Override(forever(5), b"fo")), Edited::Unexpected),
            (set_if(Expected::Override(forever(5), b"fi")), Edited::WasThere),
            (Edit::Remove, Edited::WasThere),
            (set_if(Expected::Override(forever(5), b"")), Edited::Unexpected),
            (set_if(Expected::Nothing), Edited::WasAbsent),
        ] {
            assert_eq!(store.edit(1, edit).await, Ok(edited));
        }
    }
}
