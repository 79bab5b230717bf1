//! Credit, through the commands and the direct API.

use serde_json::json;

use crate::support::{client::check_body, penstock::Penstock, postgres::Postgres};

const RULES: &str = "\
- { key: org, rate_limit: { name: spend, algorithm: fixed_window, limit: 100, per: 365d, store: ledger } }
- { key: prepaid, rate_limit: { algorithm: fixed_window, limit: 0, per: 365d, store: ledger } }
- { key: elsewhere, rate_limit: { algorithm: fixed_window, limit: 9, per: 1d } }
- { key: always, rate_limit: { algorithm: fixed_window, limit: 9, per: 1d, store: ledger, charge: always } }
- { key: leased, rate_limit: { algorithm: fixed_window, limit: 900, per: 1d, store: ledger, lease: 9 } }
- { key: bucket, rate_limit: { algorithm: token_bucket, limit: 9, per: 1d, store: ledger } }";

fn start(postgres: &Postgres) -> Penstock {
    Penstock::start(RULES, &[&format!("--store=ledger={}", postgres.url())])
}

#[test]
fn checks_explain_and_the_reports_show_the_credit() {
    let postgres = Postgres::start();
    let server = start(&postgres);
    let grant = "grant test org=a --amount 500 --expires Never --id =order";
    let answer =
        "granted 500 of credit that never expires (id =order): the budget has 500 of credit\n";
    assert_eq!(server.manage(grant).unwrap(), answer);
    assert_eq!(start(&postgres).manage(grant).unwrap(), format!("already {answer}"));
    assert_eq!(server.logged("credit granted")[0]["new"], 500);

    let limit =
        server.post("/v1/check", check_body("test", "org=a*130")).json()["limits"][0].take();
    assert_eq!([&limit["used"], &limit["remaining"], &limit["credit"]], ["130", "470", "470"]);
    let explained = server.manage("explain test org=a").unwrap();
    assert!(
        explained.contains("    0 of 100 left") && explained.contains("    470 of credit left\n"),
        "{explained}"
    );
    assert!(server.manage("usage test --csv").unwrap().ends_with(",130,100,0,30,470\n"));
    assert_eq!(postgres.run("SELECT credit_used, credit FROM penstock.usage"), "30|470");
    let listed = server.manage("credits test --owner org=a --csv").unwrap();
    assert!(
        listed.ends_with("\"spend\",\"org=a\",\"'=order\",500,30,0,470,\"never\"\n"),
        "{listed}"
    );

    let taken = server.manage("grant test org=a --id =order --take-back").unwrap();
    assert_eq!(taken, "took back 470 (id =order): the budget has 0 of credit\n");
    assert!(
        server
            .manage("grant test org=a --id =order --take-back")
            .unwrap()
            .starts_with("already taken")
    );
    assert!(!server.check("org=a").allowed);
}

#[test]
fn a_prepaid_owner_is_near_its_limit_only_when_its_credit_runs_low() {
    let postgres = Postgres::start();
    let server = start(&postgres);
    for (owner, cost) in [("low", 80), ("flush", 79)] {
        assert!(!server.check(&format!("prepaid={owner}")).allowed);
        server
            .manage(&format!("grant test prepaid={owner} --amount 100 --expires 2200-01-01"))
            .unwrap();
        assert!(server.check(&format!("prepaid={owner}*{cost}")).allowed);
    }
    let near: serde_json::Value =
        serde_json::from_str(&server.manage("usage test --above 80% --json").unwrap()).unwrap();
    assert_eq!(near["owner"], json!("prepaid=low"));
}

#[test]
fn credit_that_could_be_lost_or_counted_twice_is_refused() {
    let postgres = Postgres::start();
    let server = start(&postgres);
    server.manage("grant test org=a --amount 5 --id window").unwrap();
    server.manage("grant test org=a --amount 5 --id credit --expires never").unwrap();
    for (arguments, cause) in [
        ("elsewhere=a --expires never", "credit needs PostgreSQL"),
        ("always=a --expires never", "charges denied calls too"),
        ("leased=a --expires never", "has `lease`"),
        ("bucket=a --expires never", "is not a fixed window"),
        ("org=a --expires 2020-01-01", "`expires` has passed"),
        ("org=a --expires 30d", "`expires` must be never, a date"),
        ("org=a --expires 2200-02-30", "`expires` must be never, a date"),
        ("org=a --expires=", "`expires` must be never, a date"),
        ("org=a --id window --expires never", "granted without `expires`"),
        ("org=a --id credit", "granted with `expires`"),
        ("org=a --id credit --expires 2200-01-01", "another amount or expiry"),
        ("org=a --id a\tb --expires never", "no control characters"),
    ] {
        let complaint = server.manage(&format!("grant test {arguments} --amount 5")).unwrap_err();
        assert!(complaint.contains(cause), "{arguments}: {complaint}");
    }
    assert_eq!(server.left("org=a"), 110);
}
