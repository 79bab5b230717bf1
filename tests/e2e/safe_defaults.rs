//! What someone gets who has set nothing: no cost is lost in silence, and no price is given away.

use std::fs;

use serde_json::{Value as Json, json};

use crate::support::{
    client::{self, check_body},
    penstock::{Penstock, command, policy},
    postgres::Postgres,
    process::output_of,
    redis::Redis,
};

fn with_amounts(descriptors: &str, tokens: u64) -> Json {
    let mut body = check_body("test", descriptors);
    body["amounts"] = json!({ "tokens": tokens });
    body
}

#[test]
fn a_policy_whose_limits_would_share_a_counter_by_accident_does_not_load() {
    let route = |name: &str, limit: u64, more: &str| {
        let limit =
            format!("name: {name}, algorithm: fixed_window, limit: {limit}, per: 365d, by: [user]");
        format!(
            "- {{ key: route, value: {name}, descriptors: [{{ key: user, rate_limit: {{ {limit}{more} }} }}] }}\n"
        )
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, policy(&(route("search", 100, "") + &route("export", 5, "")))).unwrap();
    let output = output_of(command().arg("validate").arg(file.path()));
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(
        !output.status.success() && error.contains("\"search\"") && error.contains("\"export\""),
        "{error}"
    );

    let server =
        Penstock::start(&(route("search", 100, "") + &route("export", 5, ", budget: export")), &[]);
    assert_eq!(server.admitted("route=search,user=ada", 5), 5);
    assert_eq!(server.admitted("route=export,user=ada", 6), 5);
}

#[test]
fn a_free_call_passes_a_spent_budget_on_every_store() {
    let (redis, postgres) = (Redis::start(), Postgres::start());
    let model = |name: &str, cost: &str| {
        let limit = format!(
            "algorithm: fixed_window, limit: 100, per: 365d, hold: 1h, budget: spend, by: [], cost: {cost}"
        );
        format!("- {{ key: model, value: {name}, rate_limit: {{ {limit} }} }}\n")
    };
    let rules =
        model("paid", "{ tokens: 1 }") + &model("free", "{ tokens: 0 }") + &model("gift", "0");
    for store in ["memory".to_owned(), redis.url(), postgres.url()] {
        let server = Penstock::start(&rules, &["--store", &format!("default={store}")]);
        let check = |model: &str| server.post("/v1/check", with_amounts(model, 10)).json();
        let settle = |answer: Json| {
            let body =
                json!({ "reservation": answer["reservation"], "amounts": { "tokens": 150 } });
            assert_eq!(
                server.post("/v1/settle", body).json(),
                json!({ "settled": true, "state": "settled" })
            );
        };
        settle(check("model=free"));
        settle(check("model=paid"));
        let allowed =
            ["paid", "free", "gift"].map(|name| check(&format!("model={name}"))["allowed"].take());
        assert_eq!(allowed, [false, true, true], "{store}");
        settle(check("model=free"));
        assert_eq!(check("model=free")["limits"][0]["used"], "150");
    }
    assert_eq!(postgres.run("SELECT count(*), sum(cost) FROM penstock.charges"), "5|150");
}

const PRICED: &str = "\
- key: priced
  rate_limits:
  - { name: spend, algorithm: fixed_window, limit: 100, per: 365d, cost: { tokens: 2, images: 9 } }
  - { name: calls, algorithm: fixed_window, limit: 500, per: 300d, cost: 1 }
- key: open
  headers: [draft_06]
  rate_limit: { algorithm: fixed_window, limit: 100, per: 365d, cost: { tokens: 2 } }
- key: slots
  rate_limits:
  - { algorithm: concurrency, limit: 1, hold: 1h }
  - { algorithm: fixed_window, limit: 9000, per: 365d }";

#[tokio::test]
async fn a_cost_that_only_price_lists_would_see_is_refused_or_for_envoy_counted() {
    let server = Penstock::start(PRICED, &[]);
    let reply = server.post("/v1/check", check_body("test", "priced*500"));
    assert!(reply.status == 400 && reply.body.contains("images, tokens"), "{reply:?}");
    assert_eq!(server.check("priced").remaining, [100, 499]);
    assert_eq!(server.post("/v1/check", with_amounts("priced*500", 1)).status, 200);

    assert!(server.grpc().await.ask("priced*500").await.is_allowed());
    assert_eq!(server.logged("no limit of the call prices this amount")[0]["amount"], 500);
    assert_eq!(server.metric("penstock_unpriced_amounts_total"), 1.0);
}

#[test]
fn a_settle_whose_cost_no_limit_takes_frees_its_slot_and_says_so() {
    let server = Penstock::start(PRICED, &[]);
    let body = json!({ "reservation": server.reserve("slots"), "cost": 4500 });
    let answer = server.post("/v1/settle", body).json();
    assert_eq!(answer["settled"], true);
    assert!(answer["warning"].as_str().unwrap().starts_with("no limit took this settle's cost"));
    assert_eq!(server.logged("no limit of the call prices this amount")[0]["amount"], 4500);
    assert!(server.settle(&server.reserve("slots"), None));
    assert_eq!(server.metric("penstock_unpriced_amounts_total"), 1.0);
}

#[tokio::test]
async fn headers_show_a_priced_limit_only_if_its_rule_asks() {
    let server = Penstock::start(PRICED, &[]);
    let admitted = server.post("/v1/check", with_amounts("priced", 50));
    assert_eq!(admitted.header("ratelimit-limit"), "500");
    let denied = server.post("/v1/check", with_amounts("priced", 50));
    assert_eq!((denied.status, denied.header("ratelimit-limit")), (429, ""));
    assert!(
        !denied.header("retry-after").is_empty() && !denied.header("ratelimit").contains("spend")
    );
    // Envoy can make headers of its own from a status.
    assert_eq!(server.grpc().await.ask("priced").await.statuses[0].current_limit, None);
    assert_eq!(
        server.post("/v1/check", with_amounts("open", 10)).header("ratelimit-remaining"),
        "80"
    );
}

#[test]
fn a_web_page_cannot_spend_a_budget() {
    let server = Penstock::start(PRICED, &[]);
    let (address, body) = (server.address("http"), check_body("test", "slots").to_string());
    for headers in [
        &[("origin", &b"https://evil.example"[..])][..],
        &[("origin", b"null")],
        &[("sec-fetch-site", b"cross-site")],
        &[("origin", b"http://evil.example"), ("host", b"evil.example")],
    ] {
        for route in ["/json", "/v1/check", "/v1/settle", "/v1/renew"] {
            assert_eq!(client::send("POST", address, route, headers, &body).status, 403, "{route}");
        }
    }
    let through_a_sidecar = [("host", &b"penstock.mesh"[..])];
    assert_eq!(client::send("POST", address, "/v1/check", &through_a_sidecar, &body).status, 200);
}
