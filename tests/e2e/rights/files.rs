//! The callers file and its token files, as they change and go wrong.

use std::fs;

use penstock_client::{Call, Client, Error, WhenAway};

use super::{BY_TOKEN, Stage};
use crate::support::{
    client::check_body,
    credentials::Credentials,
    penstock::command,
    process::{NEVER, eventually, output_of, replace_file},
};

const LOADED: &str = "penstock_callers_last_reload_successful";

/// Each with what its error must say.
const BAD_FILES: [(&str, &str); 11] = [
    ("", "the file is empty"),
    ("- { anyone: true, domains: [a], may: [chek] }", "did you mean `check`"),
    ("- { anyone: true, domain: a, may: [check] }", "domain"),
    ("- { anyone: true, domains: [], may: [check] }", "`domains`"),
    ("- { anyone: true, domains: ['a, b'], may: [check] }", "no comma"),
    ("- { token_file: policy, domains: [a], may: [check] }", "policy:1: a line holds one token"),
    ("- { anyone: false, domains: [a], may: [check] }", "exactly one of"),
    ("- { anyone: true, token_file: gateway, domains: [a], may: [check] }", "exactly one of"),
    ("- { token_file: missing, domains: [a], may: [check] }", "missing"),
    ("- { san: a.test, domains: [a], may: [check] }", "--tls-client-ca-file"),
    ("- { anyone: true", "callers.yaml"),
];

fn may_check(stage: &Stage, token: &str) -> bool {
    let caller = Credentials { token: Some(token), ..Credentials::default() };
    let body = check_body("orders", "k=1").to_string();
    caller.send(stage.server.address("http"), "POST /v1/check", &body).unwrap().0 == 200
}

#[test]
fn a_bad_file_stops_a_start() {
    let stage = Stage::set(&[], BY_TOKEN);
    for (text, cause) in BAD_FILES {
        let file = stage.files.path().join("new-callers.yaml");
        fs::write(&file, text).unwrap();
        let mut serve = command();
        serve.args(["serve", "--grpc-addr=127.0.0.1:0", "--http-addr=", "--admin-addr="]);
        let output = output_of(
            serve.arg("--config").arg(&stage.server.config).arg("--callers-file").arg(file),
        );
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && error.contains(cause), "{text}: {error}");
    }
}

#[test]
fn a_bad_file_keeps_the_last_good_one_and_a_token_rotates() {
    let stage = Stage::set(&[], BY_TOKEN);
    let path = |name| stage.files.path().join(name);
    replace_file(path("callers.yaml"), BAD_FILES[1].0);
    stage.server.await_metric(LOADED, 0.0);
    assert!(may_check(&stage, "gateway-token") && !may_check(&stage, "next-token"));
    let (_, status) =
        Credentials::default().send(stage.server.address("admin"), "GET /v1/status", "").unwrap();
    assert!(status.contains("callers.yaml: item 1"), "{status}");

    let as_windows_saves_it =
        format!("\u{feff}{}", BY_TOKEN.replace('\n', "\r\n").replace("check", "Check"));
    replace_file(path("callers.yaml"), as_windows_saves_it);
    stage.server.await_metric(LOADED, 1.0);
    replace_file(path("gateway"), "#gateway-token\nnext-token  # from today\n");
    eventually("the new token works", || may_check(&stage, "next-token").then_some(()));
    assert!(!may_check(&stage, "gateway-token") && !may_check(&stage, "#gateway-token"));
    replace_file(path("gateway"), "");
    eventually("an empty file revokes", || (!may_check(&stage, "next-token")).then_some(()));
    assert_eq!(stage.server.metric(LOADED), 1.0);
}

#[tokio::test]
async fn a_right_that_is_taken_away_ends_on_an_open_connection() {
    let stage = Stage::set(&[], BY_TOKEN);
    let builder =
        Client::builder([stage.server.address("grpc")], WhenAway::Open).token("gateway-token");
    assert!(!format!("{builder:?}").contains("gateway-token"));
    let client = builder.timeout(NEVER).build().unwrap();
    let call = Call::new("orders").descriptor([("k", "1")]);
    let decision = client.check(&call).await.unwrap();
    assert!(decision.allowed && !decision.away);

    replace_file(stage.files.path().join("callers.yaml"), "[]");
    stage.server.logged("the callers file is reloaded");
    // An open client must not take this for an outage, and allow the call.
    assert!(matches!(client.check(&call).await, Err(Error::Refused(_))));
}
