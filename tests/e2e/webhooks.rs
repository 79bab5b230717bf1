//! Budget alerts, from `notify` to a receiver.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
};

use serde_json::json;
use tempfile::TempDir;

use crate::support::{
    load::pass_seconds,
    penstock::{Penstock, command, policy},
    postgres::Postgres,
    process::{eventually, is_strict, output_of},
    webhook::{Answer, Receiver, SECRET, are_verified},
};

const RULES: &str = "\
- key: org
  rate_limit: { name: spend, algorithm: fixed_window, limit: 100, per: 365d, hold: 1h, store: ledger, notify: [80%, 100%] }
- { key: requests, rate_limit: { algorithm: fixed_window, limit: 1000000, per: 365d } }";

fn start(postgres: &Postgres, receiver: &Receiver, more: &[&str]) -> Penstock {
    let ([url, secret], ledger) = (receiver.flags(), format!("--store=ledger={}", postgres.url()));
    Penstock::start(RULES, &[&[&*url, &secret, &ledger], more].concat())
}

/// Stands in for the passing of every wait and claim, unless the times are to be real.
fn hurry(postgres: &Postgres) {
    if !is_strict() {
        postgres.run("UPDATE penstock.events SET next_at = 0");
    }
}

#[test]
fn each_event_arrives_with_one_id_through_an_outage_of_the_receiver_and_a_killed_replica() {
    const ORGS: usize = 30;
    let (postgres, receiver) = (Postgres::start(), Receiver::new());
    let mut replicas = [(); 3].map(|()| start(&postgres, &receiver, &[]));
    for org in 0..ORGS {
        let (first, second) = (&replicas[org % 3], &replicas[(org + 1) % 3]);
        assert!(second.settle(&first.reserve(&format!("org=lower-{org}*100")), Some(79)));
        assert!(second.settle(&first.reserve(&format!("org={org}*10")), Some(100)));
        // This call spans two stores, so its denial comes from a look.
        assert!(replicas.iter().all(|one| !one.check(&format!("org={org} requests=a")).allowed));
    }
    replicas[0].await_metric("penstock_webhook_backlog{", 3.0 * ORGS as f64);
    let failures = || {
        replicas.iter().map(|one| {
            one.metric(r#"penstock_webhook_events_total{store="ledger",result="failed"}"#)
        })
    };
    eventually("deliveries fail", || (failures().sum::<f64>() >= 3.0 * ORGS as f64).then_some(()));
    pass_seconds(if is_strict() { 60.0 } else { 0.0 });

    // Each replica is left in the middle of a delivery, so the one that is killed is too.
    receiver.answer(Answer::Never);
    receiver.listen();
    hurry(&postgres);
    let waiting =
        || receiver.deliveries().iter().map(|one| one.id().to_owned()).collect::<BTreeSet<_>>();
    eventually("every event is under way", || (waiting().len() == 3 * ORGS).then_some(()));
    replicas[0].process.kill();
    receiver.answer(Answer::Status(200));
    hurry(&postgres);
    let backlog = || postgres.run("SELECT count(*) FROM penstock.events");
    eventually("every event is accepted", || (backlog() == "0").then_some(()));

    let (deliveries, mut events) = (receiver.deliveries(), BTreeMap::<_, BTreeSet<_>>::new());
    for one in &deliveries {
        let data = &one.event()["data"];
        let name = (data["owner"].to_string(), data["threshold"].to_string());
        events.entry(name).or_default().insert((one.id(), &one.body));
    }
    let of_org = |org| {
        ["null", r#""80%""#, r#""100%""#].map(|share| (format!(r#""org={org}""#), share.to_owned()))
    };
    assert!(
        events.keys().eq(&(0..ORGS).flat_map(of_org).collect::<BTreeSet<_>>()),
        "{:?}",
        events.keys()
    );
    assert!(events.values().all(|sent| sent.len() == 1), "{events:?}");
    let accepted = deliveries.iter().filter(|one| one.answer == Answer::Status(200));
    assert_eq!(accepted.map(|one| one.id()).collect::<BTreeSet<_>>().len(), 3 * ORGS);
    assert!(are_verified(&deliveries, SECRET));
    assert!(!are_verified(&deliveries, "whsec_YW5vdGhlciBzZWNyZXQsIG9mIDI0IGIu"));
    assert!(replicas.iter().all(|one| !one.process.log().contains("hush")));
}

#[test]
fn an_event_has_the_usage_row_and_a_signature_for_each_secret_and_follows_no_redirect() {
    let (postgres, receiver) = (Postgres::start(), Receiver::new());
    receiver.answer(Answer::Status(307));
    receiver.listen();
    let server = start(&postgres, &receiver, &[]);
    server.manage("grant test org=\"é --amount 7 --expires never").unwrap();
    server.reserve("org=\"é*5");
    server.settle(&server.reserve("org=\"é"), Some(85));
    assert!(
        server.logged("has not accepted")[0]["error"]
            .to_string()
            .contains("redirects are not followed")
    );

    let second = "YW5vdGhlciBzZWNyZXQsIG9mIDI0IGIu";
    receiver.write_secrets(&format!("\u{feff}{SECRET} \r\n\r\n{second}\r\n"));
    let delivery =
        receiver.await_delivery(|one| one.headers["webhook-signature"].to_string().contains(' '));
    let mut row: serde_json::Value =
        serde_json::from_str(&server.manage("usage test --json").unwrap()).unwrap();
    assert_eq!([&row["used"], &row["reserved"], &row["credit"]], [90, 5, 7]);
    (row["domain"], row["threshold"]) = (json!("test"), json!("80%"));
    assert_eq!(
        (&delivery.event()["type"], &delivery.event()["data"]),
        (&json!("budget.threshold"), &row)
    );
    assert!(
        [SECRET, second].iter().all(|secret| are_verified(std::slice::from_ref(&delivery), secret))
    );
    assert!(receiver.deliveries().iter().all(|one| one.path == "/hook?token=hush"));
}

#[test]
fn without_a_webhook_events_wait_up_to_the_bound_and_a_shadow_records_none() {
    let (postgres, receiver) = (Postgres::start(), Receiver::new());
    let shadow = start(&postgres, &receiver, &["--shadow"]);
    shadow.check("org=a*500");
    assert_eq!(postgres.run("SELECT count(*) FROM penstock_shadow.events"), "0");

    let server = Penstock::start(
        RULES,
        &[&format!("--store=ledger={}", postgres.url()), "--max-webhook-backlog=2"],
    );
    assert_eq!(server.logged("there is no --webhook-url")[0]["name"], "spend");
    assert_eq!((0..3).filter(|org| server.check(&format!("org={org}*500")).allowed).count(), 0);
    assert_eq!(server.logged("an event is dropped")[0]["owner"], "org=0");
    server.await_metric("penstock_webhook_backlog{", 2.0);
}

#[test]
fn a_server_that_could_not_alert_does_not_start() {
    let files = TempDir::new().unwrap();
    fs::write(files.path().join("policy.yaml"), policy(RULES)).unwrap();
    for (name, text) in [
        ("good", SECRET),
        ("words", "hush hush, not base64"),
        ("short", "whsec_aHVzaA=="),
        ("empty", "\n"),
    ] {
        fs::write(files.path().join(name), text).unwrap();
    }
    let with_secret =
        |file| format!("--webhook-url=http://127.0.0.1:1/ --webhook-secret-file={file}");
    for (flags, cause) in [
        (
            with_secret("good"),
            r#"policy.yaml:3: the store "ledger" cannot keep spend: `notify` needs PostgreSQL"#,
        ),
        (with_secret("words"), "words:1: a webhook's secret is whsec_"),
        (with_secret("short"), "short:1: a webhook's secret is whsec_"),
        (with_secret("empty"), "empty: must have 1 to 8 secrets"),
        (with_secret("absent"), "absent"),
        ("--webhook-url=http://127.0.0.1:1/".into(), "--webhook-secret-file"),
        (
            "--webhook-url=ftp://hush@127.0.0.1 --webhook-secret-file=good".into(),
            "starts with http://",
        ),
    ] {
        let mut serve = command();
        serve.current_dir(&files).args(["serve", "--config=policy.yaml", "--store=ledger=memory"]);
        let output = output_of(serve.args(flags.split(' ')));
        let complaint = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && complaint.contains(cause), "{flags}: {complaint}");
        assert!(!complaint.contains("hush"), "{complaint}");
    }
}
