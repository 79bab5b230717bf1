//! The bill stays exact when the database is killed, or replaced by its standby.

use std::collections::HashMap;

use super::on;
use crate::support::{
    load::{Load, Record},
    penstock::Penstock,
    postgres::Postgres,
    process::{assert_within, eventually, now},
    proxy::Proxy,
};

/// Calls at two replicas. Each has an owner of its own, and one that they all share.
struct Callers([Load<Record>; 2]);

impl Callers {
    fn start(servers: &[Penstock; 2]) -> Self {
        let owners: [fn(u64) -> String; 2] =
            [|own| format!("closed=a{own} closed=all"), |own| format!("closed=b{own} closed=all")];
        Self([0, 1].map(|at| Load::start_within(16, servers[at].address("grpc"), None, owners[at])))
    }

    fn await_all(&self, what: &str, count: usize, is: fn(&Record) -> bool) {
        for load in &self.0 {
            load.await_answers(what, |all| all.iter().filter(|own| is(own)).count() >= count);
        }
    }

    /// `others` is what the report must hold beside these callers' owners.
    fn assert_billed(self, server: &Penstock, others: &[(&str, u64)]) {
        let mut expected = HashMap::new();
        for (side, records) in ["a", "b"].iter().zip(&self.0.map(Load::finish)) {
            let admitted = records.iter().filter(|own| own.is_allowed());
            expected.extend(admitted.map(|record| (format!("closed={side}{}", record.number), 1)));
        }
        eprintln!("{} calls were admitted", expected.len());
        expected.insert("closed=all".to_owned(), expected.len() as u64);
        expected.extend(others.iter().map(|&(owner, used)| (owner.to_owned(), used)));
        let read_row = |line: &str| {
            let row: serde_json::Value = serde_json::from_str(line).unwrap();
            (row["owner"].as_str().unwrap().to_owned(), row["used"].as_u64().unwrap())
        };
        // A call that was refused while its commit was in doubt is taken back after its answer.
        eventually("the report has the admitted calls and no others", || {
            let report = server.manage("usage test --json").ok()?;
            (report.lines().map(read_row).collect::<HashMap<_, _>>() == expected).then_some(())
        });
        assert_eq!(server.metric("penstock_store_losses_total"), 0.0);
    }
}

#[test]
fn every_admitted_call_is_reported_once_after_the_database_is_killed() {
    let mut postgres = Postgres::start();
    // Penstock must not trust such a default.
    postgres.set("synchronous_commit", "off");
    let servers = [(); 2].map(|()| on(&postgres.url(), &[]));
    let callers = Callers::start(&servers);
    for _ in 0..3 {
        callers.await_all("calls are admitted", 50, Record::is_allowed);
        postgres.kill();
        callers.await_all("calls are refused", 5, |own| !own.is_allowed());
        postgres.restart();
    }
    callers.await_all("calls are admitted", 50, Record::is_allowed);
    callers.assert_billed(&servers[0], &[]);
}

#[test]
fn a_promoted_standby_is_followed_and_the_bill_is_exact() {
    for fate in ["is killed", "is cut off", "was cut off earlier", "runs on"] {
        let mut primary = Postgres::start();
        let (standby, link) = (primary.synchronous_standby(), Proxy::start(primary.port));
        let url = format!(
            "postgres://postgres@127.0.0.1:{},127.0.0.1:{}?connect_timeout=600",
            link.port, standby.port
        );
        let servers = [(); 2].map(|()| on(&url, &["--store-timeout", "250ms"]));
        let reserve = || servers[0].check("window=held*10").reservation;
        let id = eventually("a call is admitted", || Some(reserve()).filter(|id| !id.is_empty()));
        let callers = Callers::start(&servers);
        callers.await_all("calls are admitted", 200, Record::is_allowed);
        match fate {
            "is killed" => primary.kill(),
            "is cut off" => link.hold_back(),
            "was cut off earlier" => {
                link.hold_back();
                servers.iter().for_each(|server| server.await_metric("penstock_store_up", 0.0));
            }
            _ => {}
        }
        let promoted_at = now();
        assert_eq!(standby.run("SELECT pg_promote(wait_seconds => 120)"), "t");
        for server in &servers {
            eventually("it decides again", || server.check("bucket*0").allowed.then_some(()));
        }
        callers.await_all("calls are admitted again", 20, Record::is_allowed);
        assert_within(&format!("decisions resume when the primary {fate}"), promoted_at, 5);
        let settle = serde_json::json!({ "reservation": id, "cost": 3 });
        eventually("it is settled", || {
            (servers[1].post("/v1/settle", &settle).status == 200).then_some(())
        });
        callers.assert_billed(&servers[0], &[("window=held", 3)]);
    }
}
