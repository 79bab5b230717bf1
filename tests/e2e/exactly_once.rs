//! The shipped LLM policy bills each call what it is settled at, whatever fails on the way.

mod locks;
mod request_ids;

use std::{io::Write, net::TcpStream};

use serde_json::{Value as Json, json};

use crate::support::{
    client::{Reply, check_body},
    penstock::Penstock,
    postgres::{self, Postgres},
    process::{connect, eventually},
    project,
    proxy::{Exchange, Proxy},
    redis::Redis,
};

const CALLS: usize = 60;
const ESTIMATE: u64 = 63_000;
const ACTUAL: u64 = 7_500;

/// Three replicas, each store behind a proxy.
struct Stage {
    replicas: Vec<Penstock>,
    to_redis: Proxy,
    to_postgres: Proxy,
    redis: Redis,
    postgres: Postgres,
}

/// Ten calls fit in one organisation's tokens for a minute.
fn call(number: usize) -> Json {
    let descriptor = format!("org=o{},since=2026-01-31,team=search,key=k1", number / 10);
    let mut body = check_body("llm", &descriptor);
    body["amounts"] = json!({ "input_tokens": 1000, "output_tokens": 4000 });
    body
}

fn settle(replica: &Penstock, reservation: &str) -> Reply {
    replica.post(
        "/v1/settle",
        json!({ "reservation": reservation, "amounts": { "output_tokens": 300 } }),
    )
}

/// Sends a check and leaves the answer unread.
fn start_check(replica: &Penstock, body: &Json) -> TcpStream {
    let (mut socket, body) = (connect(replica.address("http")), body.to_string());
    let head =
        format!("POST /v1/check HTTP/1.1\r\nhost: x\r\ncontent-length: {}\r\n\r\n", body.len());
    socket.write_all((head + &body).as_bytes()).unwrap();
    socket
}

impl Stage {
    fn start() -> Self {
        let (redis, postgres) = (Redis::start(), Postgres::start());
        let (to_redis, to_postgres) = (Proxy::start(redis.port), Proxy::start(postgres.port));
        let ledger = format!("ledger={}", postgres::url_at(to_postgres.port));
        let flags = ["--redis", &to_redis.url(), "--store", &ledger];
        let serve = |_| Penstock::serve(&project("config/billing/llm.yaml"), &flags);
        Self { replicas: (0..3).map(serve).collect(), to_redis, to_postgres, redis, postgres }
    }

    /// Deals the calls out among the replicas, and gives their reservations.
    fn reserve_all(&self) -> Vec<String> {
        let reserve = |number: usize| {
            let answer = self.replicas[number % 3].post("/v1/check", call(number)).json();
            assert_eq!(answer["allowed"], true, "{answer}");
            answer["reservation"].as_str().unwrap().to_owned()
        };
        (0..CALLS).map(reserve).collect()
    }

    /// Each on another replica than its check, until that confirms it.
    fn settle_all(&self, reservations: &[String]) -> Vec<Json> {
        let settle = |(number, reservation): (usize, &String)| {
            let replica = &self.replicas[(number + 1) % self.replicas.len()];
            eventually("a settle is confirmed", || {
                let reply = settle(replica, reservation);
                assert!([200, 503].contains(&reply.status), "{reply:?}");
                (reply.status == 200).then(|| reply.json()["state"].take())
            })
        };
        reservations.iter().enumerate().map(settle).collect()
    }

    fn take_away(&self, proxy: &Proxy, store: &str) {
        proxy.point_at(None);
        proxy.cut();
        self.await_store(store, 0.0);
    }

    fn await_store(&self, store: &str, is_up: f64) {
        let series = format!(r#"penstock_store_up{{store="{store}"}}"#);
        self.replicas.iter().for_each(|replica| replica.await_metric(&series, is_up));
    }

    /// What each of the three limits in PostgreSQL has billed in all, once nothing waits to be written.
    fn bills(&self) -> Vec<u64> {
        for replica in &self.replicas {
            replica.await_metric("penstock_waiting_writes", 0.0);
            assert_eq!(replica.metric("penstock_lost_charges_total"), 0.0);
        }
        let sum = |name| {
            let sql =
                format!("SELECT coalesce(sum(used), 0) FROM penstock.usage WHERE name = '{name}'");
            self.postgres.run(&sql).parse().unwrap()
        };
        ["org-spend", "team-spend", "key-spend"].map(sum).into()
    }
}

#[test]
fn calls_checked_while_redis_is_away_are_billed_what_they_are_settled_at() {
    let stage = Stage::start();
    stage.take_away(&stage.to_redis, "default");
    let reservations = stage.reserve_all();
    stage.to_redis.point_at(Some(stage.redis.port));
    stage.await_store("default", 1.0);
    assert_eq!(stage.settle_all(&reservations), vec![json!("settled"); CALLS]);
    assert_eq!(stage.bills(), [450_000; 3]);
}

#[test]
fn so_are_calls_whose_redis_is_flushed_before_the_settle() {
    let stage = Stage::start();
    let reservations = stage.reserve_all();
    assert_eq!(stage.bills(), [ESTIMATE * CALLS as u64; 3]);
    stage.redis.run::<()>("FLUSHALL");
    assert_eq!(stage.settle_all(&reservations), vec![json!("settled"); CALLS]);
    assert_eq!(stage.settle_all(&reservations), vec![json!("already_settled"); CALLS]);
    assert_eq!(stage.bills(), [450_000; 3]);
}

#[test]
fn a_settle_that_fails_on_a_replica_which_then_dies_succeeds_on_another() {
    let mut stage = Stage::start();
    let reservations = stage.reserve_all();
    stage.take_away(&stage.to_postgres, "ledger");
    assert!(reservations.iter().all(|own| settle(&stage.replicas[0], own).status == 503));
    stage.replicas.remove(0).process.kill();
    stage.to_postgres.point_at(Some(stage.postgres.port));
    assert_eq!(stage.settle_all(&reservations), vec![json!("settled"); CALLS]);
    assert_eq!(stage.bills(), [450_000; 3]);
}

#[test]
fn a_settle_that_its_caller_does_not_repeat_is_repeated_by_the_replica() {
    let stage = Stage::start();
    let reservations = stage.reserve_all();
    stage.take_away(&stage.to_postgres, "ledger");
    assert!(reservations.iter().all(|own| settle(&stage.replicas[0], own).status == 503));
    stage.to_postgres.point_at(Some(stage.postgres.port));
    eventually("the bills are corrected", || (stage.bills() == [450_000; 3]).then_some(()));
}

#[test]
fn callers_who_hang_up_on_a_slow_database_are_not_billed() {
    let stage = Stage::start();
    stage.postgres.run(
        "CREATE TABLE gate (is_open boolean); INSERT INTO gate VALUES (false);
        CREATE FUNCTION wait_at_gate() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            WHILE NOT (SELECT is_open FROM public.gate) LOOP PERFORM pg_sleep(0.01); END LOOP;
            RETURN NULL;
        END $$;
        CREATE TRIGGER slow AFTER INSERT ON penstock.charge_rows EXECUTE FUNCTION wait_at_gate()",
    );
    for number in 0..25 {
        let replica = &stage.replicas[number % 3];
        let connections = replica.metric("penstock_connections");
        stage.postgres.run("UPDATE gate SET is_open = false");
        let caller = start_check(replica, &call(number));
        let waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
        eventually("the charge is being written", || {
            (stage.postgres.run(waiting) == "1").then_some(())
        });
        drop(caller);
        eventually("the replica sees it go", || {
            (replica.metric("penstock_connections") <= connections).then_some(())
        });
        stage.postgres.run("UPDATE gate SET is_open = true");
        let void = "SELECT count(*) FROM penstock.charge_rows WHERE state = 'void' AND cost = 0";
        let due = (3 * (number + 1)).to_string();
        eventually("it is given back", || (stage.postgres.run(void) == due).then_some(()));
    }
    assert_eq!(stage.bills(), [0; 3]);
}

#[test]
fn a_settle_with_only_unknown_amounts_is_refused_and_can_be_made_again() {
    let stage = Stage::start();
    let answer = stage.replicas[0].post("/v1/check", call(0)).json();
    let reservation = answer["reservation"].as_str().unwrap();
    let mistaken = json!({ "reservation": reservation, "amounts": { "prompt_tokens": 9 } });
    let reply = stage.replicas[1].post("/v1/settle", mistaken);
    assert_eq!(reply.status, 400);
    assert!(
        reply.body.contains("prompt_tokens") && reply.body.contains("input_tokens, output_tokens"),
        "{reply:?}"
    );
    assert_eq!(stage.bills(), [ESTIMATE; 3]);
    assert_eq!(
        settle(&stage.replicas[2], reservation).json(),
        json!({ "settled": true, "state": "settled" })
    );
    assert_eq!(stage.bills(), [ACTUAL; 3]);
}

#[test]
fn no_slot_of_a_pool_leaks_when_replies_are_dropped() {
    for pool in ["fair: user", "adaptive: { min: 30, latency: 5m }"] {
        let limit = format!("algorithm: concurrency, limit: 30, hold: 10m, {pool}");
        let rules = format!("- {{ key: user, rate_limit: {{ {limit} }} }}");
        let redis = Redis::start();
        let proxy = Proxy::start(redis.port);
        let server = Penstock::start(&rules, &["--redis", &proxy.url(), "--threads", "1"]);
        assert!(server.settle(&server.reserve("user=a"), None));
        // These bytes start the list of attempts in a record that is being written.
        let with_a_record = Exchange { request: "\u{1a}\u{12}\n\u{10}", reply: "$" };
        // None if the reply that was dropped was that of a write which the replica was repeating.
        let check_and_lose_the_reply = || {
            server.await_metric("penstock_store_up", 1.0);
            std::thread::scope(|scope| {
                let dropping = scope.spawn(|| {
                    proxy.drop_reply(with_a_record);
                    proxy.cut();
                });
                eventually("a reply is lost", || {
                    let (is_over, answer) = (dropping.is_finished(), server.check("user=a"));
                    server.post("/v1/settle", json!({ "reservation": answer.reservation }));
                    (answer.degraded || is_over).then_some(answer.degraded.then_some(answer))
                })
            })
        };
        for _ in 0..6 {
            assert!(eventually("a check loses its reply", check_and_lose_the_reply).allowed);
        }
        server.await_metric("penstock_store_up", 1.0);
        server.await_metric("penstock_waiting_writes", 0.0);
        eventually("every slot is free", || (server.left("user=a") == 30).then_some(()));
        assert_eq!(server.metric("penstock_lost_charges_total"), 0.0);
    }
}
