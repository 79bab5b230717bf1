//! Tests of fair shares, on memory and Redis.

mod permits;

use crate::{
    features::{pricing::Amounts, reservations::Actual},
    limiter::{
        testing::{Mesh, Rig, request},
        tests::{one_limit, outcome},
        *,
    },
    time::{MINUTE, SECOND},
};

pub const POOL: &str = "algorithm: token_bucket, limit: 1000, per: 100s, fair: k";

impl Rig {
    /// Has two tenants ask for more than there is. That costs nothing, but nobody is then alone.
    pub async fn add_company(&self) {
        for tenant in ["k=company", "k=more"] {
            self.ask(&request(&format!("{tenant}*1001"))).await;
        }
    }

    pub async fn shortage(&self, call: &str) -> Option<&'static str> {
        let mut said = Vec::new();
        for limiter in &self.limiters {
            let rules = limiter.shared.rules();
            said.push(limiter.decide(&rules, &request(call)).await.unwrap().limits[0].shortage());
        }
        assert_eq!(said[0], said[1]);
        said[0]
    }
}

#[tokio::test]
async fn one_tenant_gets_a_whole_pool_and_three_get_a_third_each() {
    let rig =
        one_limit("algorithm: token_bucket, limit: 1000000, per: 1m, by: [], fair: [k]").await;
    for tenants in [&["a"][..], &["a", "b", "c"]] {
        let mut admitted = vec![0; tenants.len()];
        // Each tenant asks for twice the pool's rate, and always in the same order.
        for tick in 0..8 * 200 {
            rig.pass(MINUTE / 200);
            for (tenant, sum) in tenants.iter().zip(&mut admitted) {
                let passed = rig.admitted(&format!("k={tenant}*10000"), 1).await;
                *sum += if tick < 3 * 200 { 0 } else { passed * 10_000 / 5 };
            }
        }
        let share = 1_000_000 / tenants.len();
        assert!(admitted.iter().all(|got| got.abs_diff(share) < share * 3 / 100), "{admitted:?}");
    }
}

#[tokio::test]
async fn a_lone_tenant_gets_a_whole_burst_and_all_of_the_refill() {
    for mesh in Mesh::both(&format!("- {{ key: k, rate_limit: {{ {POOL} }} }}")).await {
        assert_eq!(mesh.take_all("k=a").await.len(), 1_000);
        mesh.pass(10 * SECOND);
        assert_eq!(mesh.take_all("k=a").await.len(), 100);
        // Once the bucket is full again, nobody's earlier calls count.
        assert_eq!(mesh.take_all("k=b").await.len(), 0);
        mesh.pass(100 * SECOND);
        assert_eq!(mesh.take_all("k=c*10").await.len(), 100);
    }
}

#[tokio::test]
async fn a_newcomer_to_a_bucket_that_another_tenant_has_emptied_gets_its_part_of_the_refill() {
    for mesh in Mesh::both(&format!("- {{ key: k, rate_limit: {{ {POOL} }} }}")).await {
        assert_eq!(mesh.take_all("k=old*10").await.len(), 100);
        // A quarter of the refill goes to the reserve, for two periods. The incumbent always asks first.
        for (seconds, least) in [(20, 20), (80, 250), (100, 350), (100, 450)] {
            let mut admitted = [0, 0];
            for _ in 0..seconds {
                mesh.pass(SECOND);
                admitted[0] += mesh.take_all("k=old").await.len();
                admitted[1] += mesh.take_all("k=new").await.len();
            }
            assert!(admitted.iter().all(|&own| own >= least), "{admitted:?} in {seconds} s");
        }
    }
}

#[tokio::test]
async fn pools_with_no_name_are_one_only_if_they_have_the_same_tenants() {
    let rig = Rig::start(&format!(
        "- {{ key: k, rate_limit: {{ {POOL} }} }}\n\
         - {{ key: k, value: big, rate_limit: {{ {POOL}, weight: 3 }} }}\n\
         - {{ key: j, rate_limit: {{ algorithm: token_bucket, limit: 50, per: 100s, fair: j }} }}\n\
         - {{ key: all, rate_limit: {{ algorithm: token_bucket, limit: 70, per: 100s, by: [] }} }}"
    ))
    .await;
    rig.expect(&[
        ("0s", "k=a*100", "ok 900"),
        ("0s", "k=big*100", "ok 800"),
        ("0s", "j=a", "ok 49"),
        ("0s", "all=a", "ok 69"),
    ])
    .await;
}

#[tokio::test]
async fn a_denial_says_what_is_short_and_its_retry_time_holds() {
    let rig = one_limit(POOL).await;
    rig.add_company().await;
    rig.expect(&[("0s", "k=a*700", "ok 300"), ("0s", "k=a*20", "ok 280")]).await;
    assert_eq!(rig.shortage("k=a").await, Some("share"));
    assert_eq!(rig.shortage("k=b*281").await, Some("pool"));
    assert_eq!(rig.shortage("k=b*0").await, None);
    // The pool is half full again before the tenant's debt has drained.
    rig.expect(&[
        ("0s", "k=a", "retry 22s"),
        ("21.9s", "k=a", "retry 100ms"),
        ("22s", "k=a", "ok 499"),
    ])
    .await;
    // Another tenant keeps the pool low, so the retry time comes from this tenant's debt.
    rig.expect(&[("22s", "k=b*400", "ok 99"), ("22s", "k=a", "retry 30398.438ms")]).await;
    rig.expect(&[("52398.437ms", "k=a", "retry 0.001ms"), ("52398.438ms", "k=a", "ok 401")]).await;
}

#[tokio::test]
async fn a_settle_gives_the_tenant_its_time_back_or_takes_more() {
    let rig = one_limit(&format!("{POOL}, hold: 1m, cost: {{ tokens: 1 }}")).await;
    let tokens = |count| Amounts::from([("tokens".into(), count)]);
    let call = |text, count| Request { amounts: tokens(count), ..request(text) };
    rig.ask(&call("k=a", 0)).await;
    rig.ask(&call("k=other", 700)).await;
    let estimate = rig.reserve_all(&call("k=a", 100), 1).await;
    assert_eq!(rig.shortage("k=a").await, Some("share"));
    rig.settle_all(estimate, Actual { amounts: tokens(0), ..Actual::default() }).await;
    assert_eq!(rig.ask(&call("k=a", 0)).await, "ok 300");
    let free = rig.reserve_all(&call("k=b", 0), 1).await;
    rig.settle_all(free, Actual { amounts: tokens(100), ..Actual::default() }).await;
    assert_eq!(rig.shortage("k=b").await, Some("share"));
    assert_eq!(rig.ask(&call("k=a", 0)).await, "ok 200");
}

#[tokio::test]
async fn a_tenant_of_permits_leaves_room_and_gets_its_own_back() {
    let rig = one_limit("algorithm: concurrency, limit: 40, hold: 1m, fair: k").await;
    assert_eq!(rig.admitted("k=b", 1).await, 1);
    let held = rig.reserve_all(&request("k=a"), 40).await;
    assert_eq!((held[0].len(), rig.shortage("k=a").await), (37, Some("share")));
    assert_eq!(rig.admitted("k=b", 40).await, 2);
    rig.settle_all(held, Actual::default()).await;
    assert_eq!(rig.admitted("k=a", 40).await, 20);
}

#[tokio::test]
async fn a_flood_of_tenants_stays_within_the_pool_and_leaves_nothing_for_long() {
    let rig = one_limit(POOL).await;
    let mut admitted = 0;
    for tenant in 0..1_500 {
        admitted += rig.admitted(&format!("k={tenant}"), 1).await;
    }
    let names: Vec<String> = rig.server.run("KEYS test:1:*");
    assert_eq!((admitted, names.len()), (1_000, 501));
    let (now, _): (u64, u64) = rig.server.run("TIME");
    for name in names {
        let expires = now + rig.server.run::<u64>(&format!("TTL {name}"));
        assert!((0..=403).contains(&expires.abs_diff(rig.clock.now() / SECOND)), "{name}");
    }
    rig.pass(401 * SECOND);
    let memory = &rig.limiters[0].shared.catalog.memory;
    memory.remove_expired();
    assert_eq!(memory.keys(), 0);
}

#[tokio::test]
async fn a_tenant_that_has_had_its_share_stays_denied_without_redis_until_a_reset() {
    let mut rig = one_limit(POOL).await;
    for _before_and_after_a_reset in 0..2 {
        for limiter in &rig.limiters {
            limiter.reset(&limiter.shared.rules(), &request("k=a")).await.unwrap();
        }
        rig.add_company().await;
        rig.expect(&[
            ("0s", "k=a*700", "ok 300"),
            ("0s", "k=a*20", "ok 280"),
            ("0s", "k=a", "retry 22s"),
        ])
        .await;
    }
    rig.stop_redis().await;
    rig.at("10s");
    assert_eq!(outcome(&rig.limiters[1], &request("k=a")).await, "retry 12s");
    assert_eq!(outcome(&rig.limiters[1], &request("k=b")).await, "ok");
}
