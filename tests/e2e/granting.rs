//! `penstock grant`

use crate::support::{penstock::Penstock, process::eventually, redis::Redis};

const RULES: &str = "\
- key: org
  rate_limits:
  - &daily { name: daily, algorithm: fixed_window, limit: 10, per: 1d, budget: daily, by: [org] }
  - { name: burst, algorithm: token_bucket, limit: 1000, per: 1s }
  descriptors: [{ key: plan, rate_limit: { <<: *daily, limit: 20 } }]";

#[test]
fn a_grant_counts_once_on_every_replica_and_under_every_rule_of_its_budget() {
    let redis = Redis::start();
    let [first, second] = [(); 2].map(|()| Penstock::start(RULES, &["--redis", &redis.url()]));
    assert_eq!(first.admitted("org=a", 11), 10);
    let grant = "grant test org=a --name daily --amount 5 --id order-1";
    assert!(first.manage(grant).unwrap().ends_with("(id order-1): the limit is 15\n"));
    assert!(second.manage(grant).unwrap().starts_with("already granted 5 until "));
    let other_amount = second.manage(&grant.replace("--amount 5", "--amount 6")).unwrap_err();
    assert!(other_amount.contains("with the amount 5"), "{other_amount}");
    second.manage("grant test org=a,plan=pro --amount 100").unwrap();
    eventually("the first has both", || (first.left("org=a") == 105).then_some(()));
    assert_eq!([second.left("org=a,plan=pro"), second.left("org=b")], [115, 10]);
    assert!(first.manage("explain test org=a").unwrap().contains("105 of the limit is granted"));
    assert_eq!(first.listed_overrides(), Some(Vec::new()));

    let logged = &first.logged("grant made")[0];
    assert_eq!((&logged["old"], &logged["new"]), (&10.into(), &15.into()));
    first.manage("grant test org=a --id order-1 --take-back").unwrap();
    assert_eq!(first.left("org=a"), 100);
    for (arguments, cause) in [
        ("--name burst --amount 1", "burst is not a fixed window"),
        ("--amount 5 --id order-1", "has been taken back"),
        ("--amount 0", "`amount` must be from 1"),
        ("--id order-1 --take-back", "no such grant"),
    ] {
        assert!(
            first.manage(&format!("grant test org=a {arguments}")).unwrap_err().contains(cause)
        );
    }
}
