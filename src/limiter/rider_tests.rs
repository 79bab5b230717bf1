//! Reservations that Redis opens, and settles, in the script that charges their budgets.

use futures_util::future::join_all;

use super::{
    testing::{Rig, request},
    tests::one_limit,
};

const LIMITS: [&str; 5] = [
    "algorithm: fixed_window, limit: 3, per: 1h, hold: 10m",
    "algorithm: fixed_window, limit: 3, calendar: month, hold: 10m",
    "algorithm: sliding_counter, limit: 3, per: 1h, hold: 10m",
    "algorithm: token_bucket, limit: 3, per: 1h, hold: 10m",
    "algorithm: concurrency, limit: 3, hold: 10m",
];

impl Rig {
    async fn reserve_on_redis(&self, call: &str) -> Option<String> {
        let rules = self.limiters[1].shared.rules();
        self.limiters[1].decide(&rules, &request(call)).await.unwrap().reservation
    }

    /// What `work` gives, and how many scripts it takes.
    async fn count_scripts<T>(&self, work: impl Future<Output = T>) -> (T, u64) {
        self.server.run::<()>("CONFIG RESETSTAT");
        let outcome = work.await;
        let figures: String = self.server.info("cmdstat_evalsha");
        (outcome, figures["calls=".len()..].split(',').next().unwrap().parse().unwrap())
    }

    fn stored_reservations(&self) -> usize {
        let hashes: Vec<String> = self.server.run("KEYS *:reservations");
        hashes.iter().map(|hash| self.server.run::<usize>(&format!("HLEN {hash}"))).sum()
    }
}

#[tokio::test]
async fn one_script_decides_a_crowd_and_reserves_for_those_it_admits() {
    for limit in LIMITS {
        let rig = one_limit(limit).await;
        let calls = ["k=a", "k=b", "k=a", "k=a", "k=a", "k=a"];
        let crowd = join_all(calls.map(|call| rig.reserve_on_redis(call)));
        let (ids, scripts) = rig.count_scripts(crowd).await;
        let reserved: Vec<_> = ids.iter().map(Option::is_some).collect();
        assert_eq!(reserved, [true, true, true, true, false, false], "{limit}");
        assert_eq!((scripts, rig.stored_reservations()), (1, 4), "{limit}");
    }
}

#[tokio::test]
async fn reservations_that_nobody_settles_do_not_pile_up() {
    let rig = one_limit("algorithm: token_bucket, limit: 1000, per: 1s, hold: 1s").await;
    for second in 1..=10 {
        rig.at(&format!("{}s", 2 * second));
        assert!(rig.reserve_on_redis("k").await.is_some());
    }
    // Ten, in a hash or two, if none were dropped. Sampling can miss a few.
    assert!(rig.stored_reservations() <= 6);
}

#[tokio::test]
async fn one_script_settles_and_leaves_what_memory_does() {
    for (limit, cost) in LIMITS.iter().flat_map(|limit| [(limit, 0), (limit, 2), (limit, u64::MAX)])
    {
        let (rig, mut answers) = (one_limit(limit).await, Vec::new());
        for limiter in &rig.limiters {
            let rules = limiter.shared.rules();
            let id = limiter.decide(&rules, &request("k")).await.unwrap().reservation.unwrap();
            let settling = limiter.settle(id.as_bytes(), Some(cost).into());
            match answers.is_empty() {
                true => assert_eq!(settling.await, Ok(true)),
                false => assert_eq!(rig.count_scripts(settling).await, (Ok(true), 1), "{limit}"),
            }
            let after = limiter.decide(&rules, &request("k")).await.unwrap();
            answers.push((after.allowed, after.retry, after.limits[0].reading.used));
        }
        assert_eq!(answers[0], answers[1], "{limit} at {cost}");
    }
}

#[tokio::test]
async fn a_budget_that_the_script_cannot_find_is_settled_by_the_replica() {
    let rig = one_limit(LIMITS[3]).await;
    let id = rig.reserve_on_redis("k").await.unwrap();
    rig.server.run::<()>(&format!("DEL {}", rig.server.budget_keys()[0]));
    let settling = rig.limiters[1].settle(id.as_bytes(), Some(4).into());
    assert_eq!(rig.count_scripts(settling).await, (Ok(true), 2));
    assert_eq!(rig.reserve_on_redis("k").await, None);
}

#[tokio::test]
async fn a_budget_that_a_settle_spends_stays_spent_without_redis() {
    let mut rig = one_limit(LIMITS[0]).await;
    let id = rig.reserve_on_redis("k").await.unwrap();
    assert_eq!(rig.limiters[1].settle(id.as_bytes(), Some(3).into()).await, Ok(true));
    rig.stop_redis().await;
    assert_eq!(rig.reserve_on_redis("k").await, None);
}
