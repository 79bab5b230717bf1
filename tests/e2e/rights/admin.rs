//! Each kind of admin user tries every route of the admin listener.

use std::fs;

use serde_json::{Value as Json, json};
use tempfile::TempDir;

use crate::{
    openapi::{METHODS, description},
    support::{
        client::{self, Reply, check_body},
        penstock::Penstock,
        postgres::Postgres,
        process::{eventually, replace_file},
    },
};

const DOMAINS: [&str; 2] = ["orders", "payroll"];
/// A token has the user's role in it, and the domain that it is bound to.
const TOKENS: [&str; 4] = ["all-write", "all-read", "orders-write", "orders-read"];
const USERS: &str = "\
root write all-write
support read all-read
ann write orders-write domains=orders,other
bob read orders-read domains=ord* # on call
";

struct Stage {
    server: Penstock,
    _postgres: Postgres,
    files: TempDir,
}

impl Stage {
    /// Each domain has a denied caller, an override and a grant.
    fn set() -> Self {
        let (files, postgres) = (TempDir::new().unwrap(), Postgres::start());
        for domain in DOMAINS {
            let limit = "algorithm: fixed_window, limit: 1, per: 365d, store: ledger";
            let policy = format!(
                "domain: {domain}\ndescriptors:\n- {{ key: api_key, rate_limit: {{ name: daily, {limit} }} }}\n\
                 - {{ key: k, rate_limit: {{ hold: 1h, {limit} }} }}"
            );
            fs::write(files.path().join(format!("{domain}.yaml")), policy).unwrap();
        }
        fs::write(files.path().join("users"), USERS).unwrap();
        let users = format!("--admin-users-file={}", files.path().join("users").display());
        let server =
            Penstock::serve(files.path(), &[&users, &format!("--store=ledger={}", postgres.url())]);
        let stage = Self { server, _postgres: postgres, files };
        for domain in DOMAINS {
            let statuses =
                [(); 2].map(|()| stage.server.post("/v1/check", check_body(domain, "k=1")).status);
            assert_eq!(statuses, [200, 429]);
            let entries = json!([{ "key": "k", "value": "2" }]);
            for (path, field) in [("/v1/overrides", "limit"), ("/v1/grants", "amount")] {
                let body = json!({ "domain": domain, "entries": entries, field: 5 });
                assert_eq!(stage.send("all-write", "post", path, &body.to_string()).status, 200);
            }
        }
        stage
    }

    fn send(&self, token: &str, method: &str, target: &str, body: &str) -> Reply {
        let header = format!("Bearer {token}");
        let headers = [("authorization", header.as_bytes())];
        client::send(&method.to_uppercase(), self.server.address("admin"), target, &headers, body)
    }

    /// A route that takes no domain must show each user its own domains, and no other.
    fn assert_listing_is_bounded(&self, path: &str) {
        for token in TOKENS {
            let body = eventually(path, || {
                Some(self.send(token, "get", path, "").body).filter(|body| body.contains("orders"))
            });
            assert_eq!(
                body.contains("payroll"),
                token.starts_with("all"),
                "{token} at {path}: {body}"
            );
        }
    }
}

#[test]
fn a_user_reads_and_changes_only_its_own_domains() {
    let (stage, description) = (Stage::set(), description());
    let paths = description["paths"].as_object().unwrap().iter();
    let mut routes = 0;
    for (path, item) in paths.filter(|(_, item)| !item["servers"].is_null()) {
        for method in METHODS.into_iter().filter(|method| !item[method].is_null()) {
            routes += 1;
            assert_eq!(stage.send("unknown", method, path, "").status, 401, "{method} {path}");
            let example = item[method]["requestBody"]["content"]["application/json"].get("example");
            let example = example.map(Json::to_string).unwrap_or_default();
            let has_parameter = item[method]["parameters"][0]["name"] == "domain";
            if !has_parameter && !example.contains(r#""domain""#) {
                assert_eq!(method, "get", "{path} changes something, and names no domain");
                stage.assert_listing_is_bounded(path);
                continue;
            }
            for (token, domain) in TOKENS.iter().flat_map(|token| DOMAINS.map(|own| (token, own))) {
                let target =
                    if has_parameter { format!("{path}?domain={domain}") } else { path.clone() };
                let quoted = format!("{domain:?}");
                let body = example.replace(r#""api""#, &quoted).replace(r#""billing""#, &quoted);
                let only_reads =
                    method == "get" || ["/v1/customer", "/v1/explain"].contains(&&**path);
                let has_role = token.ends_with("write") || only_reads;
                let has_domain = token.starts_with("all") || token.starts_with(domain);
                let reply = stage.send(token, method, &target, &body);
                let expected = if has_role && has_domain { 200 } else { 403 };
                assert_eq!(reply.status, expected, "{token}: {method} {target} {body}: {reply:?}");
            }
        }
    }
    assert!(routes >= 15);
}

#[test]
fn another_domain_is_out_of_reach_by_id_by_import_and_in_errors() {
    let stage = Stage::set();
    let listed = || stage.send("all-read", "get", "/v1/overrides", "").json()["overrides"].take();
    let before = listed();
    let of =
        |domain| before.as_array().unwrap().iter().find(|one| one["domain"] == domain).unwrap();
    let remove = |domain| {
        stage.send(
            "orders-write",
            "delete",
            "/v1/overrides",
            &json!({ "id": of(domain)["id"] }).to_string(),
        )
    };
    assert_eq!(remove("payroll").status, 403);
    let mut disguised = of("orders").clone();
    (disguised["id"], disguised["limit"]) = (of("payroll")["id"].clone(), 999.into());
    for (method, path, body) in [
        ("post", "/v1/overrides/import", json!({ "overrides": [of("orders"), of("payroll")] })),
        ("delete", "/v1/overrides", disguised.clone()),
        ("get", "/v1/usage?domain=orders&domain=payroll", Json::Null),
    ] {
        assert_eq!(
            stage.send("orders-write", method, path, &body.to_string()).status,
            403,
            "{path}"
        );
    }
    assert_eq!(listed(), before);
    stage.send(
        "orders-write",
        "post",
        "/v1/overrides/import",
        &json!({ "overrides": [disguised] }).to_string(),
    );
    assert!(listed().as_array().unwrap().contains(of("payroll")));
    assert_eq!(remove("orders").json()["removed"], true);

    let unknown =
        stage.send("orders-write", "post", "/v1/reset", &check_body("other", "k=1").to_string());
    assert!(unknown.status == 400 && !unknown.body.contains("payroll"), "{unknown:?}");
    replace_file(stage.files.path().join("payroll.yaml"), "domain: payroll\ndescriptors: [");
    stage.server.await_metric("penstock_config_last_reload_successful", 0.0);
    let error =
        |token| stage.send(token, "get", "/v1/status", "").json()["policy"]["reloadError"].take();
    assert!(error("all-read").as_str().unwrap().contains("payroll.yaml"));
    assert_eq!(error("orders-read"), Json::Null);
}
