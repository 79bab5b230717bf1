//! Price tables: importing one, changing one, and the bill by model.

use std::{fs, path::Path};

use serde_json::{Value as Json, json};
use tempfile::TempDir;

use crate::support::{
    client::check_body,
    penstock::{Penstock, command, policy},
    postgres::Postgres,
    process::{assert_within, now, output_of},
};

const RULES: &str = "\
- key: org
  descriptors:
  - key: model
    rate_limit:
      { name: spend, algorithm: fixed_window, limit: 900000000, per: 365d, hold: 1h, prices: models, by: [org], store: ledger }";

/// Runs a command in a folder, and gives whether it succeeded, its output and its warnings.
fn run(folder: impl AsRef<Path>, arguments: &str) -> (bool, String, String) {
    let output = output_of(command().current_dir(folder).args(arguments.split(' ')));
    let [out, err] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    (output.status.success(), out, err)
}

/// Writes a policy into `files`, with the table imported from `models`. Gives the import's warnings.
fn import(files: &TempDir, models: &Json) -> String {
    fs::write(
        files.path().join("models.json"),
        format!("\u{feff}{models:#}").replace('\n', "\r\n"),
    )
    .unwrap();
    fs::write(files.path().join("rules.yaml"), policy(RULES)).unwrap();
    let (succeeded, table, warnings) = run(files, "prices import models.json --domain test");
    assert!(succeeded, "{warnings}");
    fs::write(files.path().join("prices.yaml"), table).unwrap();
    warnings
}

fn models() -> Json {
    json!({
        "sample_spec": { "input_cost_per_token": 0.0, "mode": "one of: chat" },
        "big": {
            "input_cost_per_token": 3e-06, "output_cost_per_token": 1.5e-05, "cache_read_input_token_cost": 3e-07,
            "input_cost_per_token_above_200k_tokens": 6e-06, "output_cost_per_token_above_200k_tokens": 2.25e-05,
            "input_cost_per_token_batches": 1.5e-06, "max_tokens": 64000,
        },
        "=small: \"1\"": { "input_cost_per_token": 1.0000000000000002e-07, "output_cost_per_token": 4e-07 },
        "local": { "input_cost_per_token": 0.0, "output_cost_per_token": 0.0 },
        "by-the-second": { "input_cost_per_token": 0.0, "input_cost_per_second": 0.0001 },
        "pictures": { "input_cost_per_token": 5e-06, "output_cost_per_image_token": 4e-05 },
        "was-free": {
            "input_cost_per_token": 0.0, "output_cost_per_token": 0.0, "fedramp_uplift_multiplier": 1.1,
            "scheduled_pricing": [
                { "effective_at": "2199-01-01T00:00:00Z", "input_cost_per_token": 1.0 },
                { "effective_at": "2026-02-01T08:00:00Z", "output_cost_per_token": 5e-07 },
                { "effective_at": "2026-01-01T00:00:00Z", "input_cost_per_token": 1.5e-07 },
            ],
        },
        "in-ranges": { "tiered_pricing": [{ "range": [0, 1000], "input_cost_per_token": 1e-06 }] },
    })
}

fn check(server: &Penstock, model: &str, amounts: &Json) -> Json {
    let mut body = check_body("test", "org=acme,model=m");
    (body["descriptors"][0]["entries"][1]["value"], body["amounts"]) =
        (model.into(), amounts.clone());
    (body["forHttp"], body["requestId"]) = (true.into(), fastrand::u64(..).to_string().into());
    server.post("/v1/check", body).json()
}

#[test]
fn an_imported_table_bills_each_model_and_the_report_splits_by_it() {
    let (files, postgres) = (TempDir::new().unwrap(), Postgres::start());
    let warnings = import(&files, &models());
    for expected in [
        "by the token: 1 model, such as by-the-second",
        "in-ranges",
        "text tokens: 1 model, such as pictures",
        "`fedramp_uplift_multiplier` is not charged",
        "`input_cost_per_token_batches` is not charged",
    ] {
        assert!(warnings.contains(expected), "{warnings}");
    }
    let server = Penstock::serve(files.path(), &[&format!("--store=ledger={}", postgres.url())]);
    let estimate = json!({ "input_tokens": 1000, "output_tokens": 4000 });
    for (model, amounts) in [
        // 200 x 3 + 800 x 0.3 + 100 x 15 = 2,340
        ("big", json!({ "input_tokens": 1000, "cached_tokens": 800, "output_tokens": 100 })),
        // 200,000 x 6 + 100,000 x 0.3 + 10 x 22.5 = 1,230,225
        ("big", json!({ "input_tokens": 300_000, "cached_tokens": 100_000, "output_tokens": 10 })),
        // Its cached tokens have the usual price: 1,000 x 0.1 + 100 x 0.4 = 140
        (
            "=small: \"1\"",
            json!({ "input_tokens": 1000, "cached_tokens": 800, "output_tokens": 100 }),
        ),
        ("local", estimate.clone()),
    ] {
        let reservation = check(&server, model, &estimate)["reservation"].take();
        let answer =
            server.post("/v1/settle", json!({ "reservation": reservation, "amounts": amounts }));
        assert_eq!(answer.json(), json!({ "settled": true, "state": "settled" }));
    }
    assert_eq!(check(&server, "big", &estimate)["allowed"], true, "63,000 stays reserved");
    for model in ["by-the-second", "sample_spec", "BIG"] {
        let answer = check(&server, model, &estimate);
        assert_eq!(
            (&answer["allowed"], &answer["limits"][0]["shortage"]),
            (&json!(false), &json!("no_price"))
        );
        assert!(
            answer["denialBody"].as_str().unwrap().contains("spend has no price for this model"),
            "{answer}"
        );
    }
    assert_eq!(server.logged("denied")[0]["reason"], "no_price");
    assert!(server.manage("explain test org=acme,model=BIG").unwrap().contains("no price"));
    let explained = server.manage("explain test org=acme,model=big").unwrap();
    assert!(
        explained.contains("or above 200000 input_tokens, -5.7 x cached_tokens + 6 x input_tokens"),
        "{explained}"
    );

    server
        .manage("adjust test org=acme --name spend --amount -40 --id 1 --reason goodwill")
        .unwrap();
    let scheduled = server.manage("explain test org=acme,model=was-free").unwrap();
    assert!(scheduled.contains("costs 0.15 x input_tokens + 0.5 x output_tokens"), "{scheduled}");
    let of_owner = server.manage("explain test org=acme --name spend").unwrap();
    assert!(of_owner.contains("allowed") && of_owner.contains("898704335"), "{of_owner}");
    let csv = server.manage("usage test --by model --csv").unwrap();
    let rows: Vec<_> =
        csv.lines().skip(1).map(|line| line.splitn(5, ',').last().unwrap()).collect();
    assert_eq!(
        rows,
        [r#""big",1295565,63000"#, r#""'=small: ""1""",140,0"#, r#""",-40,0"#],
        "{csv}"
    );
    assert!(server.manage("usage test").unwrap().contains(" 1295665 "));
    assert!(server.manage("usage test --by modle").unwrap_err().contains("model"));

    // A refund can take `used` below what is reserved.
    let mut refund = check_body("test", "org=acme,model=big");
    refund["descriptors"][0]["refund"] = true.into();
    refund["amounts"] = json!({ "output_tokens": 84_000 });
    assert_eq!(server.post("/v1/check", refund).status, 200);
    let csv = server.manage("usage test --by model --csv").unwrap();
    assert!(csv.contains("\"big\",35565,35565\n") && csv.ends_with("\"\",-40,0\n"), "{csv}");

    let (_, report, _) = run(&files, "simulate --config . --scenario steady --json");
    assert!(report.contains("\"denied\":0"), "{report}");
}

#[test]
fn five_thousand_models_import_and_load() {
    let files = TempDir::new().unwrap();
    let models: Json = (0..5_000)
        .map(|number| (format!("provider/model-{number}"), models()["big"].take()))
        .collect();
    fs::write(files.path().join("rules.yaml"), policy(RULES)).unwrap();
    fs::write(files.path().join("models.json"), models.to_string()).unwrap();
    let started = now();
    fs::write(
        files.path().join("prices.yaml"),
        run(&files, "prices import models.json --domain test").1,
    )
    .unwrap();
    let (_, explained, errors) =
        run(&files, "explain test org=a,model=provider/model-4999 --config .");
    assert_within("5,000 models are imported and loaded", started, 1);
    assert!(explained.contains("3 x input_tokens + 15 x output_tokens"), "{explained}{errors}");
}

#[test]
fn validate_lists_changed_prices_and_a_bad_price_file_is_refused() {
    let (old, new, mut changed) = (TempDir::new().unwrap(), TempDir::new().unwrap(), models());
    import(&old, &models());
    changed["local"]["input_cost_per_token"] = json!(1e-08);
    changed["bigger"] = changed["big"].take();
    import(&new, &changed);
    let (succeeded, text, _) =
        run(&new, &format!("validate . --strict --against {}", old.path().display()));
    let lines: Vec<_> = text.lines().collect();
    assert!(succeeded && lines.len() == 4, "{text}");
    assert!(lines[0].starts_with("removed price: test: models: model=big: "), "{text}");
    assert!(lines[1].starts_with("new price: test: models: model=bigger: "), "{text}");
    assert_eq!(
        lines[2],
        "changed price: test: models: model=local: 0.01 x input_tokens; it was nothing"
    );

    for (text, cause) in
        [("{\n\"a\": {,", "line 2"), ("[]", "a key for each model"), ("{}", "no model")]
    {
        fs::write(new.path().join("bad.json"), text).unwrap();
        let (succeeded, table, error) = run(&new, "prices import bad.json");
        assert!(
            !succeeded && table.is_empty() && error.contains("bad.json") && error.contains(cause),
            "{error}"
        );
    }
}
