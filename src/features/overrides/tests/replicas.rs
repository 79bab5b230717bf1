//! Tests of overrides on memory and Redis, and of how replicas follow them.

use crate::{
    features::overrides::store::{Allowance, Edit},
    limiter::tests::one_limit,
    policy::{Owners, testing::entries},
    store::StoreId,
    time::{Clock, HOUR, Micros},
};

#[tokio::test]
async fn an_override_changes_one_number_of_one_descriptor_until_it_expires() {
    let rig = one_limit("algorithm: sliding_log, limit: 2, per: 1d, budget: all, by: []").await;
    let rules = rig.limiters[0].shared.rules();
    let digest = Owners::new("test", &entries("k=vip"), &[]).descriptor_digest();
    let allowance = Allowance { limit: 5, expires: Clock::MANUAL_START + HOUR };
    for limiter in &rig.limiters {
        let key = digest ^ rules.policy.rules[0].limits[0].override_tag;
        limiter.overrides.of(StoreId::DEFAULT).edit(key, Edit::Set(allowance, b"")).await.unwrap();
    }
    assert_eq!(rig.admitted("k=other", 3).await, 2);
    rig.expect(&[("59m", "k=vip", "ok 2"), ("1h", "k=vip", "retry 23h")]).await;
    for limiter in &rig.limiters {
        limiter.overrides.expire(StoreId::DEFAULT).await.unwrap();
        assert!(limiter.overrides.of(StoreId::DEFAULT).page(0).await.unwrap().overrides.is_empty());
    }
    assert_eq!(rig.metric("penstock_overrides"), Some(0.0));
}

#[tokio::test]
async fn a_replica_follows_a_hundred_thousand_overrides_and_their_loss() {
    let rig = one_limit("unit: day, requests_per_unit: 1").await;
    let (setter, follower) =
        (rig.limiters[1].overrides.of(StoreId::DEFAULT), rig.replica("- key: k").await);
    let catch_up = async || {
        let rereads = follower.overrides.of(StoreId::DEFAULT).catch_up().await.unwrap();
        (follower.shared.overrides[0].len(), rereads)
    };
    let set = Allowance { limit: 1, expires: Micros::MAX };
    for start in (0..100_000).step_by(1_000) {
        let edits = (start..start + 1_000).map(|key| setter.edit(key, Edit::Set(set, b"")));
        futures_util::future::try_join_all(edits).await.unwrap();
        if start < 20_000 {
            assert_eq!(catch_up().await, (start as usize + 1_000, usize::from(start == 0)));
        }
    }
    assert_eq!(catch_up().await, (100_000, 1));
    setter.edit(7, Edit::Remove).await.unwrap();
    assert_eq!(catch_up().await, (99_999, 0));
    rig.server.run::<()>("FLUSHALL");
    assert_eq!(catch_up().await.0, 99_999);
    let other = rig.replica("- key: k").await;
    other.overrides.of(StoreId::DEFAULT).catch_up().await.unwrap();
    assert_eq!(other.shared.overrides[0].len(), 99_999, "they are put back");
}
