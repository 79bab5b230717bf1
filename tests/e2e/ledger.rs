//! The charges in PostgreSQL, and its tables.

use std::process::{Child, Stdio};

use serde_json::{Value as Json, json};

use crate::support::{
    client::{self, check_body},
    penstock::{Penstock, earlier_command},
    postgres::{Postgres, program},
    process::eventually,
};

pub const RULES: &str = "\
- key: org
  descriptors:
  - key: model
    rate_limit: { name: spend, algorithm: fixed_window, limit: 1000, per: 365d, hold: 1h, by: [org], store: ledger }
- { key: token, redact: true, rate_limit: { name: keys, algorithm: fixed_window, limit: 1000, per: 365d, hold: 1h, store: ledger } }
- { key: other, rate_limit: { algorithm: fixed_window, limit: 10, per: 365d } }";

pub fn serve(postgres: &Postgres) -> Penstock {
    Penstock::start(RULES, &["--store", &format!("ledger={}", postgres.url())])
}

/// One column of a report, with spaces between the rows.
pub fn column(server: &Penstock, command: &str, name: &str) -> String {
    let lines = server.manage(&format!("{command} --json")).unwrap();
    let cell = |line| serde_json::from_str::<Json>(line).unwrap()[name].to_string();
    lines.lines().map(cell).collect::<Vec<_>>().join(" ").replace('"', "")
}

#[test]
fn the_route_the_command_and_the_view_list_the_same_charges() {
    let postgres = Postgres::start();
    let server = serve(&postgres);
    let mut body = check_body("test", "org=a,model==x*100");
    body["requestId"] = "-1+\"1\"".into();
    let first = server.post("/v1/check", body).json()["reservation"].as_str().unwrap().to_owned();
    assert!(server.settle(&first, Some(70)));
    let open =
        ["org=a,model=y*800", "org=b,model=y*3", "token=hunter2*4"].map(|own| server.reserve(own));
    postgres.run("UPDATE penstock.charge_rows SET held_until = at + 1 WHERE cost = 3");

    for (filter, costs) in [
        ("", "70 800 3 4"),
        (" --name keys", "4"),
        (" --owner org=a", "70 800"),
        (" --owner org=a --name keys", ""),
        (" --state reserved", "800 4"),
        (" --state expired", "3"),
        (" --state settled --owner org=a", "70"),
        (" --state void", ""),
        (" --to 2020-01-01", ""),
    ] {
        assert_eq!(column(&server, &format!("charges test{filter}"), "cost"), costs, "{filter}");
    }
    let times = column(&server, "charges test", "at");
    let times: Vec<_> = times.split(' ').collect();
    let between = format!("charges test --from {} --to {}", times[1], times[3]);
    assert_eq!(column(&server, &between, "cost"), "800 3");

    let (mut rows, mut cursor) = (Vec::new(), Some(String::new()));
    while let Some(rest) = cursor {
        let path = format!("/v1/charges?domain=test&most=1{rest}");
        let page = client::get(server.address("admin"), &path, &[]).json();
        rows.extend(page["rows"].as_array().unwrap().clone());
        cursor = page["next"].as_str().map(|next| format!("&cursor={next}"));
    }
    let end = column(&server, "usage test --name keys", "end");
    let entries = json!([{ "key": "org", "value": "a" }, { "key": "model", "value": "=x" }]);
    let expected = json!({
        "at": times[0], "name": "spend", "owner": "org=a", "entries": entries, "requestId": "-1+\"1\"",
        "amounts": {}, "cost": 70, "state": "settled", "windowEnd": end, "reason": null,
    });
    assert_eq!((rows.len(), &rows[0]), (4, &expected));

    let csv = server.manage("charges test --csv").unwrap();
    let line = r#""spend","org=a","org=a,model==x","'-1+""1""","",70,"settled""#;
    assert_eq!(csv.lines().nth(1).unwrap(), format!(r#""{}",{line},"{end}","""#, times[0]));
    assert_eq!(
        postgres.run("SELECT name, cost, state FROM penstock.charges ORDER BY at"),
        "spend|70|settled\nspend|800|reserved\nspend|3|expired\nkeys|4|reserved"
    );
    let shown = format!("{rows:?}{csv}{}", postgres.run("SELECT * FROM penstock.charges"));
    for secret in open.iter().map(String::as_str).chain([&*first, "hunter2"]) {
        assert!(!shown.contains(secret), "{secret}");
    }

    assert_eq!(column(&server, "usage test --above 7%", "reserved"), "800");
    assert_eq!(column(&server, "usage test --above 8%", "reserved"), "");
    assert_eq!(
        postgres.run("SELECT used, reserved FROM penstock.usage WHERE owner = 'org=a'"),
        "870|800"
    );
}

#[test]
fn a_bad_filter_or_range_gets_a_clear_error() {
    let postgres = Postgres::start();
    let server = serve(&postgres);
    for (query, cause) in [
        ("charges?domain=tset", "`domain` is not in the policy"),
        ("charges?domain=test&name=other", "only for enforced fixed windows in PostgreSQL"),
        ("charges?domain=test&state=open", "`state` must be reserved, expired, settled or void"),
        ("charges?domain=test&owner=a%00", "`owner` must not hold a zero byte"),
        ("charges?domain=test&cursor=0-1-2", "`cursor` must be"),
        ("charges?domain=test&at=2026-01-01", "`at` is not one of"),
        ("charges?domain=test&from=2026-02-01&to=2026-01-01", "`from` must be before `to`"),
        ("usage?domain=test&from=2026-01-01&to=2026-01-01", "`from` must be before `to`"),
        ("usage?domain=test&to=1969-01-01", "`to` must be a date"),
        ("usage?domain=test&from=2026-01-01&at=2026-01-02", "`at` cannot be given with"),
    ] {
        let reply = client::get(server.address("admin"), &format!("/v1/{query}"), &[]);
        let detail = reply.json()["detail"].to_string();
        assert!(matches!(reply.status, 400 | 409) && detail.contains(cause), "{query}: {reply:?}");
    }
    server.reserve("token=a");
    let page =
        client::get(server.address("admin"), "/v1/usage?domain=test&to=2199-01-01", &[]).json();
    assert_eq!(page["rows"], json!([]));
    assert!(page["warning"].as_str().unwrap().starts_with("`to` is in the future"));
}

#[test]
fn an_owner_is_found_however_it_is_typed() {
    let rules = "\
- key: org
  descriptors: [{ key: token, rate_limit: { algorithm: fixed_window, limit: 9, per: 365d, hold: 1h } }]
keys: { org: { type: caseless } }";
    let postgres = Postgres::start();
    let server = Penstock::start(rules, &["--store", &format!("default={}", postgres.url())]);
    server.reserve("org=acme,token=hunter2*7");
    let stored = column(&server, "charges test", "owner");
    for owner in [&*stored, "token=hunter2,org=ACME"] {
        assert_eq!(column(&server, &format!("charges test --owner {owner}"), "cost"), "7");
    }
    assert!(server.manage("charges test --owner acme").unwrap_err().contains("KEY=VALUE"));
}

#[test]
fn an_owner_of_any_length_is_listed() {
    let (postgres, keys) = (Postgres::start(), || (0..12).map(|number| format!("k{number}")));
    let limit = "rate_limit: { algorithm: fixed_window, limit: 9, per: 365d, hold: 1h }".to_owned();
    let rule =
        keys().rev().fold(limit, |below, key| format!("descriptors: [{{ key: {key}, {below} }}]"));
    let rules = format!("- {}", &rule["descriptors: [".len()..rule.len() - 1]);
    let server = Penstock::start(&rules, &["--store", &format!("default={}", postgres.url())]);
    // Random text does not compress, so it could not be an index's key.
    let value = || std::iter::repeat_with(fastrand::alphanumeric).take(256).collect::<String>();
    let owner = keys().map(|key| format!("{key}={}", value())).collect::<Vec<_>>().join(",");
    server.reserve(&format!("{owner}*7"));
    assert_eq!(column(&server, &format!("charges test --owner {owner}"), "cost"), "7");
}

const TABLES_WITHOUT_A_KEY: &str = "\
    SELECT relname FROM pg_class WHERE relnamespace = 'penstock'::regnamespace AND relkind = 'r'
        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = pg_class.oid AND indisprimary) ORDER BY 1";

const INDEXES: &str = "\
    SELECT pg_get_indexdef(indexrelid), indisvalid FROM pg_index JOIN pg_class ON oid = indexrelid
    WHERE relnamespace = 'penstock'::regnamespace AND relname NOT LIKE 'summaries%' ORDER BY 1";

fn make_tables_of_release_0_2(postgres: &Postgres) {
    let tables = include_str!("../../src/store/postgres/schema-1.sql");
    postgres.run(&format!(
        "CREATE SCHEMA penstock; SET search_path = penstock; {tables} UPDATE schema_version SET version = 1"
    ));
}

#[test]
fn every_table_has_a_primary_key_and_an_upgrade_ends_with_the_same_indexes() {
    let (fresh, upgraded) = (Postgres::start(), Postgres::start());
    make_tables_of_release_0_2(&upgraded);
    assert_eq!(upgraded.run(TABLES_WITHOUT_A_KEY), "override_log\nschema_version");
    let _servers = [&fresh, &upgraded].map(|postgres| {
        let server = Penstock::start(
            "- { key: k, rate_limit: { algorithm: fixed_window, limit: 9, per: 1d } }",
            &["--store", &format!("default={}", postgres.url())],
        );
        eventually("the table of summaries is made", || {
            client::get(server.address("admin"), "/v1/fleet", &[]);
            postgres.try_run("TABLE penstock.summaries").ok()
        });
        assert_eq!(postgres.run(TABLES_WITHOUT_A_KEY), "");
        server
    });
    eventually("the indexes are built", || {
        (upgraded.run(INDEXES) == fresh.run(INDEXES)).then_some(())
    });
}

fn await_pid(postgres: &Postgres, what: &str, from: &str) -> String {
    eventually(what, || {
        Some(postgres.run(&format!("SELECT pid {from}"))).filter(|pid| !pid.is_empty())
    })
}

/// A transaction of another program's, which stays open.
struct LongTransaction {
    psql: Child,
    pid: String,
}

impl LongTransaction {
    fn start(postgres: &Postgres, first_statement: &str) -> Self {
        let script = format!("BEGIN; {first_statement}; SELECT pg_sleep(600)");
        let mut psql = program("psql");
        psql.args(["-Xqc", &script, &postgres.url()]).stdout(Stdio::null()).stderr(Stdio::null());
        let sleeper = "FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
        let psql = psql.spawn().unwrap();
        Self { psql, pid: await_pid(postgres, "the transaction is open", sleeper) }
    }

    fn end(mut self, postgres: &Postgres) {
        postgres.run(&format!("SELECT pg_terminate_backend({})", self.pid));
        self.psql.wait().unwrap();
    }
}

#[test]
fn a_replica_is_unready_while_a_backup_or_a_report_holds_up_its_upgrade_of_the_tables() {
    for statement in ["LOCK penstock.budgets IN ACCESS SHARE MODE", "TABLE penstock.usage"] {
        let postgres = Postgres::start();
        make_tables_of_release_0_2(&postgres);
        let transaction = LongTransaction::start(&postgres, statement);
        let store = format!("ledger={}", postgres.url());
        let server = Penstock::start(RULES, &["--store", &store, "--store-timeout", "1s"]);
        assert_eq!(server.get("/readyz").status, 503, "{statement}");
        let line = &server.logged("PostgreSQL is unavailable")[0];
        assert!(line["error"].to_string().contains("cannot be upgraded"), "{line}");
        assert!(line["remedy"].to_string().contains("backup"), "{line}");

        transaction.end(&postgres);
        eventually("it is ready", || (server.get("/readyz").status == 200).then_some(()));
        server.reserve("org=a,model=x*5");
        assert_eq!(column(&server, "usage test --name spend", "used"), "5");
    }
}

#[test]
#[ignore = "needs release 0.2.0"]
fn calls_are_decided_while_an_index_is_built_and_an_interrupted_build_is_repeated() {
    let postgres = Postgres::start();
    make_tables_of_release_0_2(&postgres);
    // A build waits for every transaction that is older than itself, so this makes it as slow as any.
    let transaction = LongTransaction::start(&postgres, "");

    let server = serve(&postgres);
    let builder = await_pid(
        &postgres,
        "a build waits",
        "FROM pg_stat_progress_create_index WHERE phase LIKE 'waiting%'",
    );
    let rules =
        "- { key: k, rate_limit: { name: keys, algorithm: fixed_window, limit: 9, per: 365d } }";
    let store = format!("default={}", postgres.url());
    let earlier = Penstock::start_with(earlier_command(), rules, &["--store", &store]);
    assert_eq!([earlier.admitted("k*2", 1), earlier.left("k") as usize], [1, 7]);
    server.reserve("org=a,model=x*5");
    assert_eq!(column(&server, "usage test --name spend", "used"), "5");

    postgres.run(&format!("SELECT pg_cancel_backend({builder})"));
    server.logged("cannot build an index for usage reports yet");
    transaction.end(&postgres);
    let valid = "SELECT count(*) FROM pg_index WHERE indisvalid AND indexrelid::regclass::text ~ 's_by_domain'";
    eventually("all three are built", || (postgres.run(valid) == "3").then_some(()));
    assert_eq!(column(&server, "usage test --name keys", "used"), "2");
}

#[test]
fn an_adjustment_is_made_once_listed_and_logged_and_a_bad_one_changes_nothing() {
    let postgres = Postgres::start();
    let server = serve(&postgres);
    assert!(server.settle(&server.reserve("org=a,model=x*1000"), None));
    assert!(!server.check("org=a,model=x").allowed);
    let command = "adjust test org=a --name spend --amount -600 --id t-1 --reason =outage";
    for start in ["adjusted by -600 (id t-1)", "already adjusted by -600"] {
        let answer = server.manage(command).unwrap();
        assert!(answer.starts_with(start) && answer.ends_with("has used 400\n"), "{answer}");
    }
    let lines = server.logged("usage adjusted");
    let logged = ["id", "descriptor", "old", "new", "reason"].map(|field| &lines[0][field]);
    assert_eq!((lines.len(), json!(logged)), (1, json!(["t-1", "org=a", 1000, 400, "=outage"])));

    let entries = |key| json!([{ "key": key, "value": "a" }]);
    for (change, cause) in [
        (json!({ "id": "t-1" }), "this `id` has been used"),
        (json!({ "id": "" }), "`id` is missing"),
        (json!({ "id": "x".repeat(129) }), "`id` has at most 128 bytes"),
        (json!({ "reason": " " }), "`reason` is missing"),
        (json!({ "reason": "x".repeat(513) }), "`reason` has at most 512 bytes"),
        (json!({ "reason": "a\0" }), "`reason` must have no control characters"),
        (json!({ "amount": 0 }), "and not 0"),
        (json!({ "amount": i64::MIN.to_string() }), "`amount` must be from"),
        (json!({ "amount": -401 }), "more than the 400 that the window has used"),
        (json!({ "at": "yesterday" }), "`at` must be a date"),
        (json!({ "at": "9999-01-01" }), "has not begun"),
        (json!({ "at": "1970-01-01" }), "older than --usage-retention"),
        (json!({ "name": "typo" }), "`name` must be one of"),
        (json!({ "name": "other", "entries": entries("other") }), "other cannot be adjusted"),
    ] {
        let mut body = json!({
            "domain": "test", "entries": entries("org"), "name": "spend", "amount": 1, "id": "t-2", "reason": "r",
        });
        body.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        let reply = client::send(
            "POST",
            server.address("admin"),
            "/v1/adjustments",
            &[],
            &body.to_string(),
        );
        let detail = reply.json()["detail"].to_string();
        assert!(matches!(reply.status, 400 | 409) && detail.contains(cause), "{change}: {reply:?}");
    }
    assert_eq!(column(&server, "charges test", "cost"), "1000 -600");
    let csv = server.manage("charges test --csv").unwrap();
    assert!(
        csv.contains(r#","t-1","",-600,"settled","#) && csv.ends_with(",\"'=outage\"\n"),
        "{csv}"
    );
    assert_eq!(server.check("org=a,model=x").remaining, [599]);

    server.manage("adjust test token=hunter2 --amount 5 --id t-3 --reason r").unwrap();
    let shown = server.manage("charges test --name keys").unwrap() + &server.process.log();
    assert!(shown.contains("t-3") && !shown.contains("hunter2"), "{shown}");
}
