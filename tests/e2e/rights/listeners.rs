//! TLS on each listener, and what the commands say of it.

use std::fs;

use tempfile::NamedTempFile;

use super::{
    BY_TOKEN, ORDERS, REFUSED_CERTIFICATES, STRANGER, Stage, http_routes, tls_flags, uses_of,
};
use crate::{
    outages::THREE,
    support::{
        certificates::{Authority, Issued},
        credentials::Credentials,
        penstock::{Penstock, command},
        process::output_of,
    },
};

fn start(authority: &Authority, flags: &[&str]) -> Penstock {
    let tls = tls_flags(&authority.issue("127.0.0.1"), &authority.cert());
    Penstock::start(THREE, &[&tls.each_ref().map(String::as_str), flags].concat())
}

/// Gives everything that a command prints, as an error if it fails.
fn run(arguments: &str) -> Result<String, String> {
    let output = output_of(command().args(arguments.split_whitespace()));
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    if output.status.success() { Ok(text) } else { Err(text) }
}

#[test]
fn beside_mutual_tls_plain_http_serves_only_health_and_metrics() {
    let server = start(&Authority::new(), &[]);
    for route in http_routes() {
        let target = route.replace("{domain}", "test");
        let (status, _) = Credentials::default().send(server.address("http"), &target, "").unwrap();
        assert_eq!(status, if uses_of(&route) == [""] { 200 } else { 403 }, "{route}");
    }
}

#[test]
fn every_listener_can_ask_for_a_certificate_with_a_matching_name() {
    let (authority, other) = (Authority::new(), Authority::new());
    let flags = [
        "--http-tls",
        "--admin-tls",
        "--metrics-tls",
        "--metrics-addr=127.0.0.1:0",
        "--tls-client-san=spiffe://mesh/ns/orders/*",
    ];
    let (server, ca) = (start(&authority, &flags), authority.cert());
    let certificates = [authority.issue(ORDERS), authority.issue(STRANGER), other.issue(ORDERS)];
    let showing = |certificate| Credentials { ca: Some(&ca), certificate, token: None };
    let orders = showing(Some(&certificates[0]));
    for (listener, route) in
        [("http", "GET /readyz"), ("metrics", "GET /readyz"), ("admin", "GET /v1/rules")]
    {
        let address = server.address(listener);
        assert_eq!(orders.send(address, route, "").unwrap().0, 200, "{listener}");
        for refused in [
            showing(Some(&certificates[1])),
            showing(Some(&certificates[2])),
            showing(None),
            Credentials::default(),
        ] {
            assert!(refused.send(address, route, "").is_err(), "{listener}");
        }
    }
    let (_, page) = orders.send(server.address("metrics"), "GET /metrics", "").unwrap();
    assert!(page.contains(&format!("{REFUSED_CERTIFICATES} 9\n")), "{page}");
}

#[test]
fn the_commands_say_why_a_certificate_is_rejected() {
    let (authority, other) = (Authority::new(), Authority::new());
    let server = start(&authority, &["--admin-tls", "--http-addr=", "--tls-client-san", ORDERS]);
    let showing = |Issued { cert, key }| format!("--cert-file {cert} --key-file {key}");
    for command in [
        format!("check test k=1 --grpc-addr {}", server.address("grpc")),
        format!("override list --admin-addr {}", server.address("admin")),
    ] {
        let with = |flags: &str| run(&format!("{command} --ca-file {} {flags}", authority.cert()));
        with(&showing(authority.issue(ORDERS))).unwrap();
        for (flags, cause) in [
            (
                showing(authority.issue(STRANGER)),
                "rejected the client certificate: none of its names",
            ),
            (showing(other.issue(ORDERS)), "rejected the client certificate: it does not trust"),
            (String::new(), "wants a client certificate"),
        ] {
            let error = with(&flags).unwrap_err();
            assert!(error.contains(cause), "{command} {flags}: {error}");
        }
        let error = run(&command).unwrap_err();
        assert!(error.contains("--ca-file"), "{command}: {error}");
    }
}

#[test]
fn check_sends_a_token_and_says_which_right_it_lacks() {
    let (stage, token) = (Stage::set(&[], BY_TOKEN), NamedTempFile::new().unwrap());
    fs::write(&token, "pricing-token\n").unwrap();
    let flags = format!(
        "--grpc-addr {} --token-file {}",
        stage.server.address("grpc"),
        token.path().display()
    );
    assert!(run(&format!("check payroll k=1 {flags}")).unwrap().starts_with("allowed"));
    let error = run(&format!("check orders k=1 {flags}")).unwrap_err();
    assert!(error.contains(r#"may not check in the domain "orders""#), "{error}");
}
