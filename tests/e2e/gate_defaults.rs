//! What the gate does with a request that lacks something, under a policy that declares nothing.

use std::io::{Read, Write};

use crate::support::{
    client,
    penstock::Penstock,
    process::{connect, eventually},
};

const ONCE: &str = "rate_limit: { algorithm: sliding_log, limit: 1, per: 1d }";

fn gate(server: &Penstock, headers: &[(&str, &str)]) -> u16 {
    let headers: Vec<_> = headers.iter().map(|&(name, value)| (name, value.as_bytes())).collect();
    client::get(server.address("http"), "/v1/gate/test", &headers).status
}

/// The status of a request with header lines that an HTTP library would refuse to send.
pub fn raw_status(address: &str, path: &str, lines: &str) -> u16 {
    let mut socket = connect(address);
    let head =
        format!("GET {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n{lines}\r\n\r\n");
    socket.write_all(head.as_bytes()).unwrap();
    let mut start = [0; "HTTP/1.1 200".len()];
    socket.read_exact(&mut start).unwrap();
    str::from_utf8(&start["HTTP/1.1 ".len()..]).unwrap().parse().unwrap()
}

#[test]
fn a_path_and_an_address_have_their_types_without_a_declaration() {
    let rules = format!(
        "- {{ key: route, value: /login, descriptors: [{{ key: ip, {ONCE} }}] }}\n\
         requests: [{{ route: $path, ip: $address }}]"
    );
    let server = Penstock::start(&rules, &[]);
    let visit = |(path, ip)| gate(&server, &[("x-forwarded-uri", path), ("x-forwarded-for", ip)]);
    let visits =
        [("/login", "2001:db8::1"), ("//LOGIN/", "2001:db8::2"), ("/login", "2001:db9::1")];
    assert_eq!(visits.map(visit), [200, 429, 200]);
    assert!(!server.check("route=/Login,ip=2001:db8::3").allowed);
    let without_address = || gate(&server, &[("x-forwarded-uri", "/login")]);
    assert_eq!([without_address(), without_address()], [200, 429]);
}

#[test]
fn the_callers_address_stands_in_for_a_missing_or_unreadable_header() {
    let rules =
        format!("- {{ key: account, {ONCE} }}\nrequests: [{{ account: $header.x-account }}]");
    let server = Penstock::start(&rules, &[]);
    let from = |ip| gate(&server, &[("x-forwarded-for", ip)]);
    let callers = ["198.51.100.7", "6.6.6.6, 198.51.100.7:80", "2001:db8::1", "2001:db8::2"];
    assert_eq!(callers.map(from), [200, 429, 200, 429]);
    assert!(!server.check("account=198.51.100.7").allowed);
    assert_eq!([gate(&server, &[]), gate(&server, &[])], [200, 429]);

    let lines = "x-forwarded-for: 203.0.113.9\r\nx-account: ada\x1f";
    let unreadable = || raw_status(server.address("http"), "/v1/gate/test", lines);
    assert_eq!([unreadable(), unreadable(), from("203.0.113.9")], [200, 429, 429]);
    assert_eq!(gate(&server, &[("x-forwarded-for", "203.0.113.9"), ("x-account", "ada")]), 200);
}

#[test]
fn the_address_that_stands_in_is_read_as_the_domain_reads_addresses() {
    let rules = format!(
        "- {{ key: account, {ONCE} }}\n- {{ key: ip, rate_limit: {{ unlimited: true }} }}\n\
         keys: {{ ip: {{ type: address, hops: 2, v4: 24 }} }}\n\
         requests: [{{ account: $header.x-account }}, {{ ip: $address }}]"
    );
    let server = Penstock::start(&rules, &[]);
    let through_balancer = |ip| gate(&server, &[("x-forwarded-for", &format!("{ip}, 10.0.0.1"))]);
    let callers = ["198.51.100.7", "198.51.100.8", "203.0.113.9"];
    assert_eq!(callers.map(through_balancer), [200, 429, 200]);
}

#[test]
fn a_question_mark_drops_the_descriptor_instead() {
    let rules = format!("- {{ key: account, {ONCE} }}\nrequests:\n- account: $header.x-account?");
    let server = Penstock::start(&rules, &[]);
    let named = [("x-account", "ada")];
    assert_eq!([&[][..], &[], &named, &named].map(|own| gate(&server, own)), [200, 200, 200, 429]);
    assert_eq!(server.metric(r#"penstock_gate_requests_total{result="no_descriptors"}"#), 2.0);
}

#[test]
fn a_request_without_a_forwarded_part_that_the_policy_needs_is_refused_and_logged() {
    let all = ["x-forwarded-uri", "x-forwarded-method", "x-forwarded-host"];
    for (variable, header) in ["$path", "$method", "$host"].into_iter().zip(all) {
        let rules = format!("- {{ key: k, {ONCE} }}\nrequests: [{{ k: {variable} }}]");
        let server = Penstock::start(&rules, &[]);
        let others: Vec<_> =
            all.into_iter().filter(|&name| name != header).map(|name| (name, &b"a"[..])).collect();
        let refusal = client::get(server.address("http"), "/v1/gate/test", &others);
        assert!(refusal.status == 400 && refusal.body.contains(header), "{refusal:?}");
        let line = eventually("the refusal is logged", || {
            server.logged("a request at the gate lacks a header").pop()
        });
        assert_eq!([&line["domain"], &line["header"]], ["test", header]);
        assert_eq!([gate(&server, &[(header, "")]), gate(&server, &[(header, "a")])], [400, 200]);
    }
}
