use crate::limiter::{
    Settings,
    testing::{Rig, SETTINGS, request},
};

const RULES: &str = "\
- { key: login, rate_limit: { algorithm: fixed_window, limit: 1, per: 1m, block: 1h } }
- { key: ip, rate_limit: { algorithm: fixed_window, limit: 1, per: 1d } }
- key: plan
  descriptors:
  - { key: org, rate_limit: &plan { name: plan, algorithm: fixed_window, limit: 10, per: 1d, budget: b, by: [org] } }
- { key: plan, value: pro, descriptors: [{ key: org, rate_limit: { <<: *plan, limit: 100 } }] }";

async fn start() -> Rig {
    Rig::start_with(RULES, Settings { top_size: 2, ..SETTINGS }).await
}

/// Lets the minutes pass, and returns the blocked and the near callers, which both stores must agree on.
async fn listed_at(rig: &Rig, time: &str) -> String {
    rig.at(time);
    let mut lists = Vec::new();
    for limiter in &rig.limiters {
        (0..10).for_each(|_| limiter.shared.rotate_top());
        limiter.refresh_watchlist(usize::MAX).await;
        let report = limiter.shared.top_report();
        let blocked = report.blocked.iter().map(|caller| caller.descriptor.clone());
        let near = report.near_quota.iter().map(|own| format!("{}:{}", own.descriptor, own.used));
        let mut rows: Vec<_> = blocked.chain(near).collect();
        rows.sort();
        rows.extend(report.omits_near_quota.then(|| "and more".to_owned()));
        lists.push(rows.join(" "));
    }
    assert_eq!(lists[0], lists[1]);
    lists.remove(0)
}

#[tokio::test]
async fn a_quiet_caller_is_listed_until_its_block_or_its_window_ends() {
    let rig = start().await;
    rig.expect(&[
        ("0s", "login=a", "ok 0"),
        ("0s", "login=a", "retry 1h"),
        ("0s", "plan=free,org=a*8", "ok 2"),
        ("0s", "plan=free,org=b*7", "ok 3"),
    ])
    .await;
    assert_eq!(listed_at(&rig, "59m").await, "login=a plan=free,org=a:8");
    assert_eq!(listed_at(&rig, "1h").await, "plan=free,org=a:8");
    assert_eq!(listed_at(&rig, "1d").await, "");
}

#[tokio::test]
async fn a_call_on_a_larger_plan_takes_its_budget_off_the_list() {
    let rig = start().await;
    rig.expect(&[("0s", "plan=free,org=a*9", "ok 1"), ("1s", "plan=pro,org=a", "ok 90")]).await;
    assert_eq!(listed_at(&rig, "1m").await, "");
}

#[tokio::test]
async fn a_crowd_on_one_limit_is_cut_short_and_keeps_no_other_limit_off_the_list() {
    let rig = start().await;
    rig.expect(&["ip=1", "ip=2", "ip=3"].map(|call| ("0s", call, "ok 0"))).await;
    rig.expect(&[("0s", "plan=free,org=a*9", "ok 1")]).await;
    assert_eq!(listed_at(&rig, "1m").await, "ip=1:1 ip=2:1 plan=free,org=a:9 and more");
    assert_eq!(listed_at(&rig, "1d").await, "");
    rig.expect(&[("1d", "ip=3", "ok 0")]).await;
    assert_eq!(listed_at(&rig, "1d").await, "ip=3:1");
}

#[tokio::test]
async fn a_plan_s_limit_is_in_doubt_once_another_replica_has_charged_the_budget() {
    let rig = start().await;
    let (lister, other) = (&rig.limiters[1], rig.replica(RULES).await);
    rig.expect(&[("0s", "plan=free,org=a*9", "ok 1"), ("0s", "plan=free,org=b*8", "ok 2")]).await;
    assert!(
        other.decide(&other.shared.rules(), &request("plan=pro,org=a*50")).await.unwrap().allowed
    );
    for time in ["1m", "2m"] {
        rig.at(time);
        lister.refresh_watchlist(usize::MAX).await;
        let rows = lister.shared.top_report().near_quota;
        let rows = Vec::from_iter(rows.iter().map(|own| (own.used, own.may_have_other_limit)));
        assert_eq!(rows, [(8, false), (59, true)]);
    }
}
