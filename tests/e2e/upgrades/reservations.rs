//! Reservations that release 0.2.0 opened, in the hands of new replicas.

use std::thread;

use serde_json::{Value as Json, json};

use super::{METERS, meter_rules, start_earlier};
use crate::support::{
    client::check_body, fleet::Cluster, penstock::Penstock, postgres::Postgres,
    process::eventually, redis::Redis,
};

const LIMIT: u64 = 1_000;

struct Fleet {
    earlier: Penstock,
    current: [Penstock; 2],
}

impl Fleet {
    /// The new replicas start only after `prepare` has had the earlier one to itself.
    fn upgrade<T>(rules: &str, flags: &[&str], prepare: impl Fn(&Penstock) -> T) -> (Self, T) {
        let earlier = start_earlier(rules, flags);
        let prepared = prepare(&earlier);
        (Self { earlier, current: [(); 2].map(|()| Penstock::start(rules, flags)) }, prepared)
    }

    fn all(&self) -> [&Penstock; 3] {
        [&self.earlier, &self.current[0], &self.current[1]]
    }

    #[track_caller]
    fn assert_left(&self, descriptor: &str, left: u64) {
        assert_eq!(self.all().map(|replica| replica.left(descriptor)), [left; 3], "{descriptor}");
    }

    /// Nothing that any replica is asked about it changes a budget.
    #[track_caller]
    fn assert_closed(&self, reservation: &str) {
        for replica in self.all() {
            assert!(!replica.settle(reservation, Some(1)) && !replica.renew(reservation));
        }
    }
}

/// `rules` has a limit with `hold` for each of `keys`, and `priced` is put beside them with `store`.
fn each_is_settled_once(rules: &str, keys: &[&str], store: &str, flags: &[&str]) {
    let priced = "algorithm: fixed_window, per: 365d, hold: 1h, cost: { input: 2, output: 5 }";
    let rules = format!(
        "{rules}\n- {{ key: priced, rate_limit: {{ limit: {LIMIT}, {priced}, {store} }} }}"
    );
    let estimate = keys.iter().map(|key| format!("{key}=a*100")).collect::<Vec<_>>().join(" ");
    let (fleet, (before, of_amounts)) = Fleet::upgrade(&rules, flags, |earlier| {
        let mut body = check_body("test", "priced=a");
        body["amounts"] = json!({ "input": 10, "output": 100 });
        let of_amounts = earlier.post("/v1/check", body).json()["reservation"].take();
        ([(); 4].map(|()| earlier.reserve(&estimate)), of_amounts)
    });
    let [one, other] = &fleet.current;
    let mut left = LIMIT - 400;
    let assert_left =
        |left| keys.iter().for_each(|key| fleet.assert_left(&format!("{key}=a"), left));
    assert_left(left);

    // A refund, a further charge, and the estimate kept. A renewal comes first, or does not.
    let settles = [(Some(40), true), (Some(300), false), (None, true)];
    for (reservation, (cost, is_renewed)) in before.iter().zip(settles) {
        assert!(!is_renewed || one.renew(reservation) && other.renew(reservation));
        assert!(other.settle(reservation, cost));
        fleet.assert_closed(reservation);
        left = left + 100 - cost.unwrap_or(100);
        assert_left(left);
    }

    // Both new replicas at once. Each may close some of its parts, and then says that it has settled.
    let said = thread::scope(|scope| {
        let settling = [one, other].map(|own| scope.spawn(|| own.settle(&before[3], Some(10))));
        settling.map(|own| own.join().unwrap())
    });
    assert!(said.contains(&true));
    fleet.assert_closed(&before[3]);
    left += 90;
    assert_left(left);

    // The earlier replica goes on opening them, and whoever settles first has the last word.
    for settler in [one, &fleet.earlier] {
        let reservation = fleet.earlier.reserve(&estimate);
        assert!(settler.settle(&reservation, Some(25)));
        fleet.assert_closed(&reservation);
        left -= 25;
        assert_left(left);
    }

    // The amount that is left out keeps its estimate.
    fleet.assert_left("priced=a", LIMIT - 2 * 10 - 5 * 100);
    let settle = |replica: &Penstock, output: u64| -> Json {
        let body = json!({ "reservation": of_amounts, "amounts": { "output": output } });
        replica.post("/v1/settle", body).json()["state"].take()
    };
    assert_eq!([settle(one, 30), settle(other, 1)], ["settled", "already_settled"]);
    fleet.assert_left("priced=a", LIMIT - 2 * 10 - 5 * 30);
}

fn on_redis(url: &str) {
    let keys = METERS.map(|(key, _)| key);
    each_is_settled_once(&meter_rules(LIMIT, "hold: 1h"), &keys, "", &["--redis", url]);
}

#[test]
#[ignore = "needs release 0.2.0"]
fn those_on_a_single_server_are_settled_once() {
    on_redis(&Redis::start().url());
}

#[test]
#[ignore = "needs release 0.2.0"]
fn those_on_a_cluster_are_settled_once() {
    on_redis(&Cluster::start().url());
}

/// A window and a bucket, each with `store`.
fn two_rules(prefix: &str, store: &str) -> String {
    let rule = |algorithm| {
        let limit = format!("algorithm: {algorithm}, limit: {LIMIT}, per: 365d, hold: 1h, {store}");
        format!("- {{ key: {prefix}{algorithm}, rate_limit: {{ {limit} }} }}\n")
    };
    ["fixed_window", "token_bucket"].map(rule).concat()
}

#[test]
#[ignore = "needs release 0.2.0"]
fn those_in_redis_for_budgets_in_both_stores_are_settled_once() {
    let (redis, postgres) = (Redis::start(), Postgres::start());
    let rules = two_rules("", "") + &two_rules("billed_", "store: ledger");
    let keys = ["fixed_window", "token_bucket", "billed_fixed_window", "billed_token_bucket"];
    let flags = ["--redis", &redis.url(), &format!("--store=ledger={}", postgres.url())];
    each_is_settled_once(&rules, &keys, "store: ledger", &flags);
}

#[test]
#[ignore = "needs release 0.2.0"]
fn those_in_postgresql_are_settled_once() {
    let postgres = Postgres::start();
    let store = format!("--store=default={}", postgres.url());
    each_is_settled_once(&two_rules("", ""), &["fixed_window", "token_bucket"], "", &[&store]);
}

/// The time at which the last concurrency slot in Redis frees itself.
fn last_slot_ends(nodes: &[Redis]) -> f64 {
    let ends = nodes.iter().flat_map(|node| {
        let last_of = |key| {
            // Other keys are not sorted sets, and answer with an error.
            let command = format!("ZRANGE {key} -1 -1 WITHSCORES");
            let (_slot, ends) = node.try_run::<Vec<(Vec<u8>, f64)>>(&command).ok()?.pop()?;
            Some(ends)
        };
        node.budget_keys().into_iter().filter_map(last_of)
    });
    ends.reduce(f64::max).unwrap()
}

fn slots_are_renewed_and_freed(url: &str, nodes: &[Redis]) {
    let rules = "- { key: streams, rate_limit: { algorithm: concurrency, limit: 2, hold: 1h } }";
    let (fleet, [renewed, plain]) = Fleet::upgrade(rules, &["--redis", url], |earlier| {
        [(); 2].map(|()| earlier.reserve("streams"))
    });
    let [one, other] = &fleet.current;
    assert!(!one.check("streams").allowed);

    let ends = last_slot_ends(nodes);
    eventually("a renewal keeps the slot for longer", || {
        assert!(one.renew(&renewed));
        (last_slot_ends(nodes) > ends).then_some(())
    });
    assert!(one.settle(&plain, None));
    fleet.assert_closed(&plain);
    fleet.assert_left("streams", 1);

    // The earlier replica counts a slot that a new one has taken.
    let new = one.reserve("streams");
    assert!(!fleet.earlier.check("streams").allowed);
    assert!(other.settle(&renewed, None) && other.settle(&new, None));
    fleet.assert_left("streams", 2);
}

#[test]
#[ignore = "needs release 0.2.0"]
fn their_slots_are_renewed_and_freed() {
    let redis = Redis::start();
    slots_are_renewed_and_freed(&redis.url(), &[redis]);
    let cluster = Cluster::start();
    slots_are_renewed_and_freed(&cluster.url(), &cluster.nodes);
}
