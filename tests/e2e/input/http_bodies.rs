//! The worst JSON bodies, on every HTTP route.

use std::io::{Read, Write};

use super::capped::{MIB, capped_server, peak_megabytes, sixteen_at_once};
use crate::support::{
    client::{self, Reply},
    penstock::Penstock,
    process::connect,
};

const IMPORT: &str = "POST /v1/overrides/import";

/// `route` is a method and a path.
fn send(server: &Penstock, listener: &str, route: &str, body: &str) -> Reply {
    let (method, path) = route.split_once(' ').unwrap();
    loop {
        // On a slow machine a body can take longer to arrive than the server allows.
        let reply = client::send(method, server.address(listener), path, &[], body);
        if reply.status != 408 {
            return reply;
        }
    }
}

#[track_caller]
fn assert_answer(route: &str, reply: &Reply, status: u16, text: &str) {
    let Reply { status: given, body, .. } = reply;
    assert!(*given == status && body.contains(text), "{route}: {given} {body:.300}");
}

/// As many of `item` as fit in 4 MiB.
fn filled(start: &str, item: &str, end: &str) -> String {
    let count = (4 * MIB - start.len() - end.len()) / item.len();
    [start, &item.repeat(count), end].concat()
}

fn list(item: &str, count: usize) -> String {
    format!("[{}]", vec![item; count].join(","))
}

fn entries(count: usize, value_bytes: usize) -> String {
    list(&format!(r#"{{"key":"k","value":"{}"}}"#, "v".repeat(value_bytes)), count)
}

/// Every descriptor and entry that a call may have, in almost 4 MiB.
fn fullest_call() -> String {
    let descriptor = format!(r#"{{"entries":{}}}"#, entries(64, 40));
    format!(r#"{{"domain":"test","descriptors":{}}}"#, list(&descriptor, 1024))
}

/// A list of `count` different callers of the rule `k`, in almost 4 MiB. `more` gives further fields.
fn limited_callers(count: usize, more: &str) -> String {
    let value = "v".repeat(3990);
    let one = |number| format!(r#"{{{more}"entries":[{{"key":"k","value":"{number}{value}"}}]}}"#);
    format!("[{}]", (0..count).map(one).collect::<Vec<_>>().join(","))
}

/// The same message with a fault that shows only when all the rest has been built.
fn with_late_fault(message: &str) -> String {
    format!(r#"{},"unknown":1}}"#, message.strip_suffix('}').unwrap())
}

fn endless_amounts() -> String {
    let amounts: Vec<_> = (0..380_000).map(|number| format!(r#""{number:x}":1"#)).collect();
    format!(r#"{{"amounts":{{{}}}}}"#, amounts.join(","))
}

/// Sixteen of the legal body at once, and then sixteen illegal ones of the kinds in turn.
fn assert_survives(
    server: &Penstock,
    (listener, route): (&str, &str),
    (legal, status, answer): (&str, u16, &str),
    illegal: &[(&str, &str)],
) {
    for reply in sixteen_at_once(server, |_| send(server, listener, route, legal)) {
        assert_answer(route, &reply, status, answer);
    }
    let (late_fault, truncated) = (with_late_fault(legal), &legal[..legal.len() - 3]);
    let nested = filled(r#"{"domain":"#, "[", "");
    let usual = [(&*late_fault, "unknown"), (truncated, "EOF"), (&nested, "recursion limit")];
    let illegal = [&usual, illegal].concat();
    sixteen_at_once(server, |number| {
        let (body, cause) = illegal[number % illegal.len()];
        assert_answer(route, &send(server, listener, route, body), 400, cause);
    });
    eprintln!("{route}: {:.0} MB at most", peak_megabytes(server));
}

/// For a route that takes descriptors.
fn assert_survives_calls(server: &Penstock, route: (&str, &str), status: u16, answer: &str) {
    let limited = format!(r#"{{"domain":"test","descriptors":{}}}"#, limited_callers(1024, ""));
    for reply in sixteen_at_once(server, |_| send(server, route.0, route.1, &limited)) {
        assert_answer(route.1, &reply, 200, "");
    }
    let descriptors = filled(r#"{"descriptors":["#, "{},", "{}]}");
    let entries = filled(r#"{"descriptors":[{"entries":["#, "{},", "{}]}]}");
    let domain = filled(&format!(r#"{{"descriptors":{},"domain":""#, list("{}", 1024)), "d", "\"}");
    let illegal = [
        (&*descriptors, "1024 descriptors"),
        (&entries, "64 entries"),
        (&domain, "`domain` has at most 1024 bytes"),
        (&endless_amounts(), "64 amounts"),
    ];
    assert_survives(server, route, (&fullest_call(), status, answer), &illegal);
}

#[test]
fn a_truncated_body_and_a_flood_of_empty_overrides_are_refused_within_50_mb() {
    let server = capped_server(&[]);
    assert!(server.check("other").allowed);
    let before = peak_megabytes(&server);
    let call = fullest_call();
    for (listener, route, body, cause) in [
        ("http", "POST /json", filled(r#"{"descriptors":["#, "{},", ""), "1024 descriptors"),
        ("http", "POST /json", call[..call.len() - 1].to_owned(), "EOF"),
        ("admin", IMPORT, filled(r#"{"overrides":["#, "{},", "{}]}"), "1000 overrides"),
    ] {
        assert_answer(route, &send(&server, listener, route, &body), 400, cause);
    }
    let taken = peak_megabytes(&server) - before;
    eprintln!("{taken:.0} MB more");
    assert!(taken < 50.0);
}

#[test]
fn json_survives_the_worst_bodies() {
    assert_survives_calls(&capped_server(&[]), ("http", "POST /json"), 200, "OK");
}

#[test]
fn check_survives_the_worst_bodies() {
    assert_survives_calls(&capped_server(&[]), ("http", "POST /v1/check"), 200, "unmatched");
}

#[test]
fn explain_survives_the_worst_bodies() {
    let (server, route) = (capped_server(&[]), "POST /v1/explain");
    assert_survives_calls(&server, ("admin", route), 200, "too deep");
    let start = r#"{"domain":"test","descriptors":[{"entries":[{"key":""#;
    let long_key = filled(start, "\x7f", r#""}]}]}"#);
    for reply in sixteen_at_once(&server, |_| send(&server, "admin", route, &long_key)) {
        assert_answer(route, &reply, 400, "256 bytes");
    }
}

#[test]
fn reset_survives_the_worst_bodies() {
    assert_survives_calls(&capped_server(&[]), ("admin", "POST /v1/reset"), 400, "no rule");
}

#[test]
fn import_survives_the_worst_bodies() {
    let one = format!(r#"{{"domain":"test","limit":1,"entries":{}}}"#, entries(64, 40));
    let legal = format!(r#"{{"overrides":{}}}"#, list(&one, 1000));
    let overrides = filled(r#"{"overrides":["#, "{},", "{}]}");
    let entries = filled(r#"{"overrides":[{"entries":["#, "{},", "{}]}]}");
    let illegal = [(&*overrides, "1000 overrides"), (&entries, "64 entries")];
    let legal = (&*legal, 400, "overrides[0]");
    let server = capped_server(&[]);
    assert_survives(&server, ("admin", IMPORT), legal, &illegal);

    let overrides = limited_callers(1000, r#""domain":"test","limit":1,"#);
    let body = format!(r#"{{"overrides":{overrides}}}"#);
    for reply in sixteen_at_once(&server, |_| send(&server, "admin", IMPORT, &body)) {
        assert_answer(IMPORT, &reply, 200, r#""imported":1000"#);
    }
}

#[test]
fn settle_and_renew_survive_the_worst_bodies() {
    let server = capped_server(&[]);
    let legal = format!(r#"{{"reservation":"{}"}}"#, "A".repeat(4 * MIB - 100));
    let illegal = [(&*endless_amounts(), "64 amounts")];
    assert_survives(&server, ("http", "POST /v1/settle"), (&legal, 200, "unknown"), &illegal);
    assert_survives(&server, ("http", "POST /v1/renew"), (&legal, 200, "false"), &illegal);
}

#[test]
fn the_routes_that_change_one_budget_survive_the_worst_bodies() {
    let server = capped_server(&[]);
    let illegal = [(&*filled(r#"{"entries":["#, "{},", "{}]}"), "64 entries")];
    let legal = format!(r#"{{"domain":"test","entries":{}}}"#, entries(64, 65_000));
    for route in [
        "POST /v1/overrides",
        "DELETE /v1/overrides",
        "POST /v1/grants",
        "DELETE /v1/grants",
        "POST /v1/adjustments",
    ] {
        assert_survives(&server, ("admin", route), (&legal, 400, "`"), &illegal);
    }
}

/// Sends all of a request that the server will take, and gives the answer's status line.
fn send_raw(address: &str, head: &str, body: &[u8]) -> String {
    let mut stream = connect(address);
    write!(stream, "{head}\r\nhost: localhost\r\n\r\n").unwrap();
    // The server may answer and close before the body ends.
    stream.write_all(body).ok();
    let mut status = [0; 12];
    stream.read_exact(&mut status).unwrap();
    String::from_utf8_lossy(&status).into_owned()
}

#[test]
fn a_chunked_body_has_the_same_limit_and_takes_no_more_for_small_chunks() {
    let server = capped_server(&[]);
    let send = |body: &str| {
        let head = "POST /json HTTP/1.1\r\ntransfer-encoding: chunked";
        send_raw(server.address("http"), head, body.as_bytes())
    };
    let before = peak_megabytes(&server);
    // 400 once all has been read, or 408 where that takes longer than the server allows.
    let status = send(&("1\r\n \r\n".repeat(MIB / 2) + "0\r\n\r\n"));
    assert!(["HTTP/1.1 400", "HTTP/1.1 408"].contains(&&*status), "{status}");
    assert!(peak_megabytes(&server) - before < 16.0);

    let too_long = format!("400001\r\n{}", " ".repeat(4 * MIB + 1));
    assert_eq!(sixteen_at_once(&server, |_| send(&too_long)), ["HTTP/1.1 413"; 16]);
}

#[test]
fn a_route_that_takes_no_body_does_not_wait_for_one() {
    let server = capped_server(&["--metrics-addr", "127.0.0.1:0"]);
    let body = vec![b' '; 4 * MIB];
    for (listener, route, status) in [
        ("http", "POST /v1/gate/test", 404),
        ("http", "GET /healthcheck", 200),
        ("http", "GET /readyz", 200),
        ("http", "POST /metrics", 405),
        ("metrics", "GET /healthcheck", 200),
        ("metrics", "POST /json", 404),
        ("admin", "GET /", 200),
        ("admin", "POST /v1/status", 405),
    ] {
        let head = format!("{route} HTTP/1.1\r\ncontent-length: 1000000000000");
        let answers =
            sixteen_at_once(&server, |_| send_raw(server.address(listener), &head, &body));
        assert_eq!(answers, vec![format!("HTTP/1.1 {status}"); 16], "{route}");
    }
}
