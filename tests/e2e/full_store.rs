//! A Redis that has reached `maxmemory` under `noeviction`.

use crate::support::{
    mode::{ALGORITHMS, MODES, a_rule_for_each_algorithm},
    penstock::Penstock,
    process::eventually,
    redis::Redis,
};

const OTHER_RULES: &str = "\
- { key: shut, rate_limit: { algorithm: token_bucket, limit: 5, per: 1d, on_store_failure: closed } }
- { key: held, rate_limit: { algorithm: fixed_window, limit: 100, per: 365d, hold: 1h } }";

#[test]
fn what_a_full_redis_holds_is_judged_and_charged() {
    for mode in MODES {
        let (redis, rules) = (Redis::start(), a_rule_for_each_algorithm(5) + OTHER_RULES);
        let url = redis.add_documented_user("~test_*");
        let first = mode.start(&url, &rules);
        for key in ALGORITHMS {
            assert_eq!(first.admitted(&format!("{key}=spent"), 5), 5);
            assert_eq!(first.admitted(&format!("{key}=begun"), 1), 1);
        }
        let reservation = first.reserve("held*10");
        redis.fill();
        redis.run::<()>("SCRIPT FLUSH");

        // It knows nothing but what Redis tells it.
        let second = mode.start(&url, &rules);
        assert_eq!(second.get("/readyz").status, 200);
        assert_eq!(second.metric("penstock_store_full"), 1.0);
        assert_eq!(second.admitted("classic=spent", 100), 0);
        for key in ALGORITHMS {
            let begun = format!("{key}=begun");
            assert_eq!(second.admitted(&format!("{key}=spent"), 3), 0, "{key}");
            assert_eq!([first.admitted(&begun, 2), second.admitted(&begun, 5)], [2, 2], "{key}");
        }
        assert!(second.renew(&reservation) && second.settle(&reservation, Some(40)));
        assert_eq!(first.left("held"), 60);
        for server in [&first, &second] {
            assert_eq!(server.metric("penstock_store_failures_total"), 0.0);
            assert_eq!(server.metric("penstock_store_up"), 1.0);
        }

        first.set_override("classic=banned", 0);
        second.await_metric("penstock_overrides", 1.0);
        assert_eq!(second.admitted("classic=banned", 3), 0);
        second.await_metric("penstock_replicas", 2.0);
        assert_eq!(first.metric("penstock_store_losses_total"), 0.0);
    }
}

#[test]
fn reservations_take_a_full_redis_only_a_little_further_and_are_recorded_when_there_is_room() {
    let redis = Redis::start();
    let server = Penstock::start(OTHER_RULES, &["--redis", &redis.url()]);
    server.reserve("held*10");
    redis.fill();
    redis.run::<()>("CONFIG SET maxmemory 2mb");
    let (keys, answer) = (redis.budget_keys().len(), server.check("held*10"));
    assert!(answer.allowed && answer.degraded && server.settle(&answer.reservation, Some(25)));
    assert_eq!(redis.budget_keys().len(), keys);

    redis.run::<()>("CONFIG SET maxmemory 0");
    eventually("it is recorded and settled", || (server.left("held") == 65).then_some(()));
    assert_eq!(server.metric("penstock_lost_charges_total"), 0.0);
}

#[test]
fn what_a_full_redis_lacks_is_decided_locally_until_there_is_room() {
    for mode in MODES {
        let redis = Redis::start();
        let server = mode.start(&redis.url(), &(a_rule_for_each_algorithm(5) + OTHER_RULES));
        assert_eq!(server.admitted("classic=spent", 6), 5);
        assert_eq!(server.admitted("gcra=begun", 1), 1);
        let keys = redis.budget_keys().len();
        redis.fill();

        for key in ALGORITHMS {
            assert_eq!(server.admitted(&format!("{key}=new"), 10), 5, "{key}");
        }
        assert_eq!(server.admitted("shut", 3), 0);
        assert_eq!(server.admitted("gcra=begun sliding_log=beside", 10), 4);
        assert_eq!(redis.budget_keys().len(), keys + 1, "only the filler is new");
        assert_eq!(server.metric("penstock_store_full"), 1.0);
        assert_eq!(server.logged("Redis is full").len(), 1);
        server.reset("classic=spent");
        assert_eq!(server.admitted("classic=spent", 2), 2);

        redis.run::<()>("DEL filler");
        server.await_metric("penstock_store_full", 0.0);
        assert_eq!([server.left("classic=spent"), server.left("fixed_window=new")], [3, 0]);
        assert_eq!(server.admitted("shut", 6), 5);
    }
}
