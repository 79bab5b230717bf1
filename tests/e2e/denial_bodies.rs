//! `denial`, as a client behind a real Envoy sees it.

use std::fs;

use tempfile::NamedTempFile;

use crate::support::{client::Reply, envoy::Envoy, penstock::Penstock, upstream::Upstream};

const POLICY: &str = r#"
domain: api
denial: None
policies:
  <a>: { algorithm: sliding_log, limit: 0, per: 1d }
descriptors:
  - { key: api_key, policy: <a> }
  - key: api_key
    value: html
    policy: <a>
    denial: { body: "{name}: {retry_after}", content_type: text/html }
  - key: api_key
    value: json
    policy: <a>
    denial: { body: '["{name}", {retry_after}]', content_type: application/json }
  - { key: api_key, value: usual, policy: <a>, denial: problem }
"#;

/// `filter` is one more line for the rate-limit filter.
fn replies<const N: usize>(filter: &str, keys: [&str; N]) -> [Reply; N] {
    let (file, upstream) = (NamedTempFile::new().unwrap(), Upstream::start());
    fs::write(&file, POLICY).unwrap();
    let server = Penstock::serve(file.path(), &[]);
    let envoy = Envoy::start_edited("envoy.yaml", server.grpc_port(), &upstream, |config| {
        config.replace("failure_mode_deny: false", filter)
    });
    keys.map(|key| envoy.get("/", &[("x-api-key", key.as_bytes())]))
}

#[test]
fn a_rule_sends_its_own_body_with_the_name_as_text() {
    let [none, html, json, usual] = replies("", ["other", "html", "json", "usual"]);
    assert_eq!((none.status, none.header("content-type"), &*none.body), (429, "", ""));
    assert_eq!((html.header("content-type"), &*html.body), ("text/html", "&lt;a&gt;: never"));
    assert_eq!(json.json(), serde_json::json!(["<a>", null]));
    assert_eq!(usual.json()["status"], 429);
}

#[test]
fn with_none_envoys_dry_run_leaves_the_content_type_alone() {
    let dry_run = "filter_enforced: { default_value: { numerator: 0 } }";
    let types = replies(dry_run, ["other", "usual"]).map(|reply| {
        let all = reply.headers.get_all("content-type").iter().map(|value| value.to_str().unwrap());
        (reply.status, all.collect::<Vec<_>>().join(","))
    });
    assert_eq!(
        types,
        [(200, "text/plain".into()), (200, "text/plain,application/problem+json".into())]
    );
}
