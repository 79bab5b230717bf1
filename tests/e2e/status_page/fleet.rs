//! Three replicas on a Cluster, behind a real Envoy.

use std::fs;

use tempfile::TempDir;

use super::*;
use crate::support::{
    client::{self, check_body},
    envoy::Envoy,
    fleet::Cluster,
    load::Load,
    postgres::Postgres,
    upstream::Upstream,
};

const LONG_DOMAIN: &str = "httproute/payments-production/checkout/rule/0/x";
const POLICY: &str = "\
domain: api
descriptors:
- { key: remote_address, rate_limit: { name: per-address, algorithm: sliding_counter, limit: 5000000, per: 1d } }
- { key: api_key, redact: true, rate_limit: { name: daily, algorithm: sliding_log, limit: 20, per: 1d } }
- key: route
  value: /login
  descriptors:
  - { key: account, rate_limit: { name: login, algorithm: sliding_log, limit: 3, per: 1d, block: 2d } }
---
domain: httproute/payments-production/checkout/rule/0/x
descriptors:
- { key: org, rate_limit: { name: monthly, algorithm: fixed_window, limit: 1000000, per: 365d, store: ledger } }
- { key: tenant, rate_limit: { name: provider, algorithm: token_bucket, limit: 1000, per: 365d, fair: [tenant] } }
- { key: service, rate_limit: { name: capacity, algorithm: concurrency, limit: 40, hold: 1h, adaptive: { latency: 1s } } }
";

#[test]
fn any_replicas_page_shows_them_all_on_a_desk_and_on_a_phone() {
    let (files, cluster, postgres, upstream) =
        (TempDir::new().unwrap(), Cluster::start(), Postgres::start(), Upstream::start());
    fs::write(files.path().join("policy.yaml"), POLICY).unwrap();
    let flags = ["--redis", &cluster.url(), "--store", &format!("ledger={}", postgres.url())];
    let mut replicas = [(); 3].map(|()| Penstock::serve(files.path(), &flags));
    let envoy = Envoy::with_endpoints(&replicas.each_ref().map(Penstock::grpc_port), &upstream);
    let logins = [(); 30].map(|()| envoy.get("/login", &[("x-account", b"ada")]).status);
    assert_eq!(logins.iter().filter(|&&status| status == 429).count(), 27);
    assert!(replicas.iter().all(|own| own.metric("penstock_decisions_total") > 0.0));
    for call in [
        "org=acme*1100000",
        "org=acme*900000",
        "org=small*5",
        "tenant=small",
        "tenant=small",
        "tenant=big*700",
        "tenant=big",
        "service=search",
    ] {
        replicas[1].post("/v1/check", check_body(LONG_DOMAIN, call));
    }
    replicas[2].manage(&format!("grant {LONG_DOMAIN} org=acme --amount 50000")).unwrap();
    let address = envoy.address.clone();
    let _load = Load::of(move |number| {
        let status = (number % 10 == 0)
            .then(|| client::get(&address, "/", &[("x-api-key", b"hunter2")]).status);
        std::future::ready(status)
    });

    let browser = open(&replicas[0]);
    browser.shows("#badges", r"Redis \(default\) is up PostgreSQL \(ledger\) is up .* 3 replicas$");
    browser.shows(
        "#replicas tbody",
        &format!(r"^(.*healthy [0-9a-f]+ {} [\d.]+){{3}}$", env!("CARGO_PKG_VERSION")),
    );
    browser.shows("#denied", "route=/login,account=ada api 30 27");
    browser.shows("#denied", "api_key=#");
    browser.shows("#blocked", "route=/login,account=ada api 27 2 d");
    browser.shows("#rules tr[data-key*=api_key]", r"peak .* 0 [\d.]*[1-9][\d.]* 0 0$");
    browser.shows(
        "#usage tbody",
        "^api_key=#.* 20 of 20 .* 3 of 3 [^=]* org=acme .* monthly 900,000 of 1,050,000 [^=]*$",
    );
    browser.click("usage", "org=acme");
    browser.shows("#explanation", "150,000 of 1,050,000 left");
    browser.shows("#grants", r"org=acme .* \+50,000 policy: 1,000,000");
    browser.shows("#tenants", r"tenant=big .* 2 0 \d+");
    browser.shows("#adaptive", r"service=search .* 1 \d+ of 40");
    browser.click("blocked", "account=ada");
    browser.shows("#explanation", "^Denied by login: retry in 2 d .*blocked for 2 d");

    browser.assert_fits_a_desk_and_a_phone("fleet");

    envoy.set_endpoints(&[replicas[0].grpc_port()]);
    replicas[1].stop();
    replicas[2].process.kill();
    browser.shows("#replicas", "no news for");
    browser.shows("#badges", "2 replicas, 1 silent");
    browser.shows("#alarms", "The rates leave out 1 replica.* has died");
}
