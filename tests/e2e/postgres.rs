//! PostgreSQL as a store: exact, durable, and clear about what is wrong with it.

mod failovers;

use std::{fs, thread};

use tempfile::NamedTempFile;

use crate::support::{
    certificates::Authority,
    client::admitted_across,
    load::Load,
    penstock::{Penstock, command, policy},
    postgres::Postgres,
    process::{Signal, assert_within, eventually, now, output_of},
};

const RULES: &str = "\
- { key: window, rate_limit: { algorithm: fixed_window, limit: 50, per: 365d, hold: 1h } }
- { key: counter, rate_limit: { algorithm: sliding_counter, limit: 50, per: 365d } }
- { key: bucket, rate_limit: { algorithm: token_bucket, limit: 50, per: 365d } }
- { key: leased, rate_limit: { algorithm: fixed_window, limit: 1000, per: 365d, lease: 20 } }
- { key: closed, rate_limit: { algorithm: fixed_window, limit: 1000000, per: 365d, on_store_failure: closed } }";

fn on(url: &str, flags: &[&str]) -> Penstock {
    Penstock::start(RULES, &[&["--store", &format!("default={url}")], flags].concat())
}

fn await_verdicts(server: &Penstock) {
    eventually("PostgreSQL decides", || (!server.check("closed=probe*0").degraded).then_some(()));
}

async fn two_replicas_are_exact(postgres: &Postgres, url: &str) {
    // Together, so that both find no tables.
    let mut servers = thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| on(url, &[]))).map(|own| own.join().unwrap())
    });
    let replicas = [servers[0].grpc().await, servers[1].grpc().await];
    for call in ["window", "counter", "bucket", "window=b bucket=b counter=b"] {
        assert_eq!(admitted_across(&replicas, call, 200).await, 50, "{call}");
    }
    assert_eq!(admitted_across(&replicas, "leased", 200).await, 200);
    let id = servers[0].reserve("window=c*10");
    assert!(servers[1].settle(&id, Some(3)) && !servers[0].settle(&id, Some(0)));
    servers[0].set_override("window=c", 70);
    eventually("the override spreads", || (servers[1].left("window=c") == 67).then_some(()));
    servers[0].await_metric("penstock_replicas", 2.0);
    for server in &mut servers {
        assert_eq!(server.metric("penstock_store_failures_total"), 0.0);
        server.stop();
    }
    let usage = postgres.run(r#"SELECT owner, used, "limit" FROM penstock.usage ORDER BY owner"#);
    assert_eq!(usage, "leased=|200|1000\nwindow=|50|50\nwindow=b|50|50\nwindow=c|3|70");
}

#[tokio::test]
async fn two_replicas_admit_exactly_the_limit() {
    let postgres = Postgres::start();
    two_replicas_are_exact(&postgres, &postgres.url()).await;
}

#[tokio::test]
async fn two_replicas_admit_exactly_the_limit_through_a_transaction_pooler() {
    let postgres = Postgres::start();
    let (_pooler, url) = postgres.behind_a_pooler();
    two_replicas_are_exact(&postgres, &url).await;
}

#[test]
fn statements_are_prepared_only_on_a_direct_connection() {
    for is_direct in [true, false] {
        let postgres = Postgres::start();
        let (_pooler, pooled) = postgres.behind_a_pooler();
        let server = on(&if is_direct { postgres.url() } else { pooled }, &[]);
        await_verdicts(&server);
        // The trigger runs in the replica's session, which alone can see what it has prepared.
        postgres.run(
            "CREATE TABLE seen (prepared bigint);
             CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 INSERT INTO public.seen SELECT count(*) FROM pg_prepared_statements; RETURN NULL; END $$;
             CREATE TRIGGER note AFTER INSERT ON penstock.budgets EXECUTE FUNCTION note()",
        );
        assert_eq!(server.admitted("window", 60), 50);
        let has_prepared = postgres.run("SELECT max(prepared) > 0 FROM seen");
        assert_eq!(has_prepared, if is_direct { "t" } else { "f" });
    }
}

#[test]
fn a_replica_that_freezes_with_a_row_locked_holds_the_others_up_only_briefly() {
    let postgres = Postgres::start();
    let [frozen, other] = [(); 2].map(|()| on(&postgres.url(), &["--store-timeout", "250ms"]));
    let _load = Load::start_within(16, frozen.address("grpc"), None, |_| "closed".into());
    let holders = "SELECT count(*) FROM pg_stat_activity WHERE state = 'idle in transaction' AND backend_xid IS NOT NULL";
    let since = eventually("it freezes in mid-transaction", || {
        let since = now();
        frozen.process.signal(Signal::STOP);
        let is_caught = postgres.run(holders) == "1";
        if !is_caught {
            frozen.process.signal(Signal::CONT);
        }
        is_caught.then_some(since)
    });
    eventually("the other is answered", || other.check("closed").allowed.then_some(()));
    assert_within("held up by a frozen replica", since, 1);
    frozen.process.signal(Signal::CONT);
    await_verdicts(&frozen);
}

#[test]
fn a_database_that_is_read_only_or_newer_gives_the_failure_answers_and_loses_nothing() {
    let postgres = Postgres::start();
    let server = on(&postgres.url(), &["--on-store-failure", "open"]);
    assert_eq!(server.admitted("window", 10), 10);
    let read_only =
        |is| postgres.set("default_transaction_read_only", if is { "on" } else { "off" });
    let newer = |is| {
        drop(
            postgres
                .run(&format!("UPDATE penstock.schema_version SET version = {}", 1 + u8::from(is))),
        )
    };
    for (set, remedy) in
        [(&read_only as &dyn Fn(bool), "the primary"), (&newer, "upgrade Penstock")]
    {
        set(true);
        server.await_metric("penstock_store_up", 0.0);
        let (open, closed) = (server.check("window"), server.check("closed"));
        assert!(open.allowed && open.degraded && !closed.allowed);
        assert!(server.manage("reset test window=").is_err());
        eventually(remedy, || server.process.log().contains(remedy).then_some(()));
        let newcomer = on(&postgres.url(), &[]);
        assert_eq!([server.get("/readyz").status, newcomer.get("/readyz").status], [200, 503]);
        set(false);
        await_verdicts(&server);
    }
    eventually("what was admitted is charged", || (server.left("window") == 38).then_some(()));

    postgres.run("DROP SCHEMA penstock CASCADE");
    server.logged("the store has lost data");
}

#[test]
fn a_replica_that_stops_during_an_outage_logs_what_the_bill_lacks() {
    let mut postgres = Postgres::start();
    let mut server = on(&postgres.url(), &["--on-store-failure", "open"]);
    postgres.kill();
    server.await_metric("penstock_store_up", 0.0);
    assert_eq!(server.admitted("window=acme*7", 2), 2);
    server.stop();
    let [line] = &server.logged("a usage report may lack this")[..] else { panic!("not one line") };
    assert_eq!((&line["owner"], &line["cost"]), (&"window=acme".into(), &14.into()));
}

#[test]
fn tls_and_a_password_file_serve_a_user_who_owns_only_its_schema() {
    let (postgres, authority) = (Postgres::start(), Authority::new());
    let issued = authority.issue("ledger.test");
    postgres.serve_tls(&issued.cert, &issued.key);
    postgres.set("password_encryption", "scram-sha-256");
    postgres.run(
        "CREATE USER meter PASSWORD 'open sesame'; CREATE SCHEMA penstock AUTHORIZATION meter",
    );
    let password = NamedTempFile::new().unwrap();
    let url = postgres.url().replace("postgres@", "meter@") + "?sslmode=verify-full";
    let start = |name: &str, prefix| {
        let flags = [
            format!("--store-password-file=default={}", password.path().display()),
            format!("--store-ca-file=default={}", authority.cert()),
            format!("--store-server-name=default={name}"),
            format!("--key-prefix={prefix}"),
        ];
        on(&url, &flags.each_ref().map(String::as_str))
    };
    for (secret, name, prefix, remedy) in [
        ("wrong sesame", "ledger.test", "penstock", "the password"),
        ("open sesame", "other.test", "penstock", "--store-server-name"),
        ("open sesame", "ledger.test", "other", "CREATE on the database"),
    ] {
        fs::write(&password, secret).unwrap();
        let server = start(name, prefix);
        let logged = server.logged("PostgreSQL is unavailable");
        assert!(logged[0]["remedy"].to_string().contains(remedy), "{logged:?}");
        assert!(server.get("/readyz").status == 503 && !server.process.log().contains("sesame"));
    }
    fs::write(&password, "\u{feff}open sesame\r\n").unwrap();
    let server = start("ledger.test", "penstock");
    assert_eq!(server.admitted("window", 51), 50);
    let sessions = "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename = 'meter'";
    assert_eq!(postgres.run(sessions), "t");
}

#[test]
fn a_policy_that_puts_anything_else_there_does_not_load() {
    let file = NamedTempFile::new().unwrap();
    for (limit, cause) in [
        ("sliding_log", "holds fixed windows"),
        ("fixed_window, block: 1m", "no `block`"),
        ("token_bucket, fair: k", "neither `fair`"),
    ] {
        let rule = format!(
            "- {{ key: k, rate_limit: {{ algorithm: {limit}, limit: 1, per: 1m, store: ledger }} }}"
        );
        fs::write(&file, policy(&rule)).unwrap();
        let nobody = format!(
            "--store=ledger=postgres://u:sesame@127.0.0.1:{}/d",
            crate::support::process::free_port()
        );
        let output = output_of(command().args(["serve", &nobody, "--config"]).arg(file.path()));
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(
            error.contains(":3: the store \"ledger\" cannot keep k") && error.contains(cause),
            "{error}"
        );
        assert!(!output.status.success() && !error.contains("sesame"));
    }
}

#[test]
fn charges_wait_for_the_disk_even_if_synchronous_commit_is_turned_off_later() {
    let postgres = Postgres::start();
    let (_pooler, pooled) = postgres.behind_a_pooler();
    let servers = [postgres.url(), pooled].map(|url| on(&url, &[]));
    servers.iter().for_each(await_verdicts);
    // A deferred trigger runs as its transaction commits.
    postgres.run(
        "CREATE TABLE public.seen (setting text);
         CREATE FUNCTION public.note() RETURNS trigger LANGUAGE plpgsql AS
         $$ BEGIN INSERT INTO public.seen VALUES (current_setting('synchronous_commit')); RETURN NULL; END $$;
         CREATE CONSTRAINT TRIGGER note AFTER INSERT OR UPDATE ON penstock.budgets
         INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION public.note()",
    );
    for (setting, expected) in [("off", "on"), ("remote_apply", "remote_apply")] {
        postgres.set("synchronous_commit", setting);
        eventually("the setting is in force", || {
            (postgres.run("SHOW synchronous_commit") == setting).then_some(())
        });
        for server in &servers {
            postgres.run("DELETE FROM public.seen");
            assert!(server.check("closed=a").allowed);
            assert_eq!(postgres.run("SELECT DISTINCT setting FROM public.seen"), expected);
        }
    }
}

#[test]
fn a_database_that_publishes_all_its_tables_for_change_capture_still_limits() {
    let postgres = Postgres::start();
    postgres.run("CREATE PUBLICATION everything FOR ALL TABLES");
    let server = on(&postgres.url(), &[]);
    await_verdicts(&server);
    server.manage("override set test counter=a --limit 2").unwrap();
    let answers = [(); 3].map(|()| server.check("counter=a"));
    assert_eq!(
        answers.map(|own| (own.allowed, own.degraded)),
        [(true, false), (true, false), (false, false)]
    );
    // PostgreSQL refuses to update or delete from a published table that has no key.
    let without_a_key = "SELECT count(*) FROM pg_publication_tables WHERE NOT EXISTS (
        SELECT FROM pg_index WHERE indisprimary AND indrelid = format('%I.%I', schemaname, tablename)::regclass)";
    assert_eq!(postgres.run(without_a_key), "0");
}

#[tokio::test]
async fn text_that_the_databases_encoding_lacks_fails_only_its_own_calls() {
    let postgres = Postgres::start();
    postgres.run("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0");
    let server = on(&format!("{}?dbname=latin", postgres.url()), &[]);
    let client = server.grpc().await;
    let calls: Vec<_> =
        (0..200).map(|n| if n % 4 == 0 { "window=日本" } else { "window=é" }).collect();
    let answers = futures_util::future::join_all(calls.iter().map(|call| client.ask(call))).await;
    assert_eq!(answers.iter().filter(|answer| answer.is_allowed()).count(), 50);
    for (call, answer) in calls.iter().zip(&answers) {
        assert_eq!(answer.is_degraded(), call.contains('日'), "{call}");
    }
    assert!(!server.process.log().contains("PostgreSQL is unavailable"));
    assert!(server.logged("has failed a statement")[0]["error"].to_string().contains("LATIN1"));
}

#[test]
fn a_user_who_cannot_read_the_overrides_is_unready_until_it_can() {
    let postgres = Postgres::start();
    on(&postgres.url(), &[]).stop();
    postgres.run(
        "CREATE USER meter PASSWORD 'p'; GRANT USAGE ON SCHEMA penstock TO meter;
         GRANT ALL ON ALL TABLES IN SCHEMA penstock TO meter; REVOKE ALL ON penstock.override_log FROM meter",
    );
    let server = on(&postgres.url().replace("postgres@", "meter:p@"), &[]);
    assert_eq!((server.get("/readyz").status, server.metric("penstock_store_up")), (503, 0.0));
    postgres.run("GRANT ALL ON penstock.override_log TO meter");
    eventually("it is ready", || (server.get("/readyz").status == 200).then_some(()));
    assert_eq!((server.admitted("window", 51), server.metric("penstock_store_up")), (50, 1.0));
}

#[test]
fn a_user_who_lacks_a_privilege_that_only_some_calls_need_is_unready() {
    let postgres = Postgres::start();
    on(&postgres.url(), &[]).stop();
    postgres.run("CREATE USER meter PASSWORD 'p'; GRANT USAGE ON SCHEMA penstock TO meter");
    for (revoked, lacking) in [
        ("INSERT ON penstock.ended_windows FROM meter", "INSERT on the table ended_windows"),
        ("ALL ON penstock.records FROM meter", "on the table records"),
        ("EXECUTE ON ALL FUNCTIONS IN SCHEMA penstock FROM public", "EXECUTE on the function"),
    ] {
        postgres
            .run(&format!("GRANT ALL ON ALL TABLES IN SCHEMA penstock TO meter; REVOKE {revoked}"));
        let server = on(&postgres.url().replace("postgres@", "meter:p@"), &[]);
        assert_eq!(server.get("/readyz").status, 503, "{revoked}");
        assert!(server.logged("is unavailable")[0]["error"].to_string().contains(lacking));
    }
}

#[test]
fn an_error_names_its_store() {
    let mut postgres = Postgres::start();
    let limit = "algorithm: fixed_window, limit: 9, per: 365d, hold: 1h, on_store_failure: error";
    let rules = format!("- {{ key: k, rate_limit: {{ {limit}, store: ledger }} }}");
    let stores = format!("own=memory ledger=host=127.0.0.1 port={} user=postgres", postgres.port);
    let server = Penstock::start(&rules, &["--store", &stores]);
    let settle = serde_json::json!({ "reservation": server.reserve("k") });
    postgres.kill();
    assert_eq!(server.logged("PostgreSQL is unavailable")[0]["store"], "ledger");
    let check = crate::support::client::check_body("test", "k");
    let mut errors =
        vec![server.post("/v1/check", check).body, server.post("/v1/settle", settle).body];
    let commands = [
        "usage test",
        "charges test",
        "reset test k=",
        "override set test k= --limit 1",
        "grant test k= --amount 1",
        "adjust test k= --amount 1 --id a --reason b",
    ];
    errors.extend(commands.map(|command| server.manage(command).unwrap_err()));
    for error in errors {
        assert!(error.contains("(store: ledger)"), "{error}");
    }
}
