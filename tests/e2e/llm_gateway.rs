//! What deploy/envoy-llm.yaml bills under config/billing/llm.yaml.

mod replies;
mod stage;

use std::fs;

use serde_json::{Value as Json, json};

use self::{
    replies::*,
    stage::{EVENTS, Gateway, JSON},
};
use crate::support::{penstock::Penstock, postgres::Postgres, project, redis::Redis};

/// 1,000 input tokens at 3, and 4,000 output tokens at 15.
const ESTIMATE: u64 = 63_000;
/// 120 input tokens and 30 output tokens.
const ACTUAL: u64 = 810;
/// A chunk size that leaves a reply in one piece.
const WHOLE: usize = usize::MAX;

#[test]
fn a_stream_reserves_and_settles_money_and_both_kinds_of_token_across_two_stores() {
    let (redis, postgres) = (Redis::start(), Postgres::start());
    // Token buckets would refill while the test looks at them.
    let shipped = fs::read_to_string(project("config/billing/llm.yaml")).unwrap();
    let policy = tempfile::NamedTempFile::new().unwrap();
    let steady = shipped.replace("token_bucket", "sliding_log").replace("per: 1m", "per: 365d");
    fs::write(&policy, steady).unwrap();
    let ledger = format!("ledger={}", postgres.url());
    let penstock = Penstock::serve(policy.path(), &["--redis", &redis.url(), "--store", &ledger]);
    let gateway = Gateway::launch(penstock, |config| config);

    let mut call = gateway.call();
    assert_eq!(gateway.used("org1"), [ESTIMATE, ESTIMATE, ESTIMATE, 1_000, 4_000]);
    call.answer(200, EVENTS);
    call.send(stream(&chat_events()));
    assert_eq!(call.finish(), ACTUAL);
    assert_eq!(gateway.used("org1"), [ACTUAL, ACTUAL, ACTUAL, 120, 30]);
    assert_eq!(
        postgres.run("SELECT name, owner, used FROM penstock.usage ORDER BY length(owner)"),
        "org-spend|org=org1|810\nteam-spend|org=org1,team=t|810\nkey-spend|key=k,org=org1,team=t|810"
    );
}

#[test]
fn a_json_reply_is_billed_its_usage_however_it_is_cut() {
    let gateway = Gateway::start();
    for body in [chat_body(), responses_body(), anthropic_body()] {
        assert_eq!(gateway.call().answer_at_once(&body.to_string()), ACTUAL, "{body}");
        for text in [format!("{body}"), format!("\n{body:#}\n")] {
            for size in [1, 2, 7, WHOLE] {
                assert_eq!(gateway.bill_for(JSON, &text, size), ACTUAL, "by {size}: {text}");
            }
        }
    }
}

#[test]
fn a_stream_is_billed_its_usage_however_it_is_cut_and_its_lines_end() {
    let gateway = Gateway::start();
    for events in [chat_events(), responses_events(), anthropic_events()] {
        for line_end in ["\n", "\r\n", "\r"] {
            let text = stream(&events).replace('\n', line_end);
            for size in [1, 2, 7, WHOLE] {
                assert_eq!(gateway.bill_for(EVENTS, &text, size), ACTUAL, "by {size}: {text:?}");
            }
        }
    }
}

#[test]
fn other_ways_to_write_a_stream_are_billed_the_same() {
    let gateway = Gateway::start();
    let last = &chat_events()[2];
    let on_many_lines = format!("{last:#}").replace('\n', "\r\n: comment\r\ndata:");
    let running = json!({ "prompt_tokens": 120, "completion_tokens": 1 });
    for text in [
        format!("data:{last}"),
        format!("\u{feff}data: {last}\n\n"),
        format!("data: {on_many_lines}\r\n\r\n"),
        format!("\n\n: keep-alive\n\nid: 1\nretry: 5\ndata\n\ndata: {last}\n\n"),
        format!("data: {{\"cut\": [\"off\n\ndata: ]}}\0\n\ndata: {last}\n\n"),
        format!("data: {last}\n\n: {0}\n\nmetadata: {0}\n\n", forged_object()),
        stream(&[chat_chunk(None, running), chat_chunk(Some("stop"), chat_usage())]),
        stream(&[chat_chunk(None, chat_usage()), json!("[DONE]")]),
        stream(&responses_events()).replace("response.completed", "response.incomplete"),
        stream(&responses_events()).replace("response.completed", "response.failed"),
    ] {
        for size in [1, WHOLE] {
            assert_eq!(gateway.bill_for(EVENTS, &text, size), ACTUAL, "by {size}: {text:?}");
        }
    }
}

#[test]
fn a_reply_without_usage_keeps_its_estimate_whatever_the_model_wrote() {
    let gateway = Gateway::start();
    for mut body in [chat_body(), responses_body(), anthropic_body()] {
        body["usage"] = Json::Null;
        assert_eq!(gateway.bill_for(JSON, &body.to_string(), WHOLE), ESTIMATE, "{body}");
    }
    let (mut chat, mut responses) = (chat_events(), responses_events());
    chat.remove(2);
    responses[2]["response"]["usage"] = Json::Null;
    let forged = forged_object();
    for (head, body) in [
        (EVENTS, stream(&chat)),
        (EVENTS, stream(&responses)),
        (EVENTS, stream(&anthropic_events()[1..4])),
        (JSON, json!([forged]).to_string()),
        (JSON, json!(forged.to_string()).to_string()),
        (JSON, json!({ "usage\n": forged["usage"], "usage": [forged["usage"]] }).to_string()),
        (JSON, String::new()),
        ("content-type: text/plain", forged.to_string()),
        ("content-type: text/plain", stream(&chat_events())),
        ("x-content-type: none", forged.to_string()),
    ] {
        assert_eq!(gateway.bill_for(head, &body, WHOLE), ESTIMATE, "{head}: {body}");
    }
    assert_eq!(gateway.call().answer_at_once(""), ESTIMATE);
}

#[test]
fn a_count_that_is_missing_or_unusable_keeps_its_own_estimate() {
    let gateway = Gateway::start();
    let with_input_only = 120 * 3 + 4_000 * 15;
    for count in ["null", "-30", "1.5", "\"30\"", "{}", "true", "1e999", "nan", "1000000001"] {
        let body =
            format!(r#"{{"usage": {{"prompt_tokens": 120, "completion_tokens": {count}}}}}"#);
        assert_eq!(gateway.bill_for(JSON, &body, WHOLE), with_input_only, "{count}");
    }
    let mut events = anthropic_events();
    events.retain(|event| event["type"] != "message_delta");
    assert_eq!(gateway.bill_for(EVENTS, &stream(&events), WHOLE), with_input_only);
}

#[test]
fn a_reply_that_is_cut_off_keeps_its_estimate() {
    let gateway = Gateway::start();
    let without_end = |text: String| text.trim_end().strip_suffix('}').unwrap().to_owned();
    let running = || json!({ "prompt_tokens": 120, "completion_tokens": 1 });
    for (head, start) in [
        (EVENTS, stream(&anthropic_events()[..1])),
        (EVENTS, stream(&anthropic_events()[..5])),
        (EVENTS, stream(&chat_events()[..2])),
        (EVENTS, without_end(stream(&chat_events()[..3]))),
        // The first of two choices has finished.
        (EVENTS, stream(&[chat_chunk(Some("stop"), running()), chat_chunk(None, running())])),
        (EVENTS, without_end(stream(&responses_events()))),
        (JSON, without_end(chat_body().to_string())),
    ] {
        let begin = || {
            let mut call = gateway.call();
            call.answer(200, head);
            call.send(&start);
            call
        };
        let bills = [begin().client_hangs_up(), begin().provider_hangs_up(), begin().finish()];
        assert_eq!(bills, [ESTIMATE; 3], "{start}");
    }
    assert_eq!(gateway.call().client_hangs_up(), ESTIMATE);
}

#[test]
fn a_client_that_leaves_after_the_final_usage_is_billed_that_usage() {
    let gateway = Gateway::start();
    for events in [&chat_events()[..3], &responses_events(), &anthropic_events()[..6]] {
        let mut call = gateway.call();
        call.answer(200, EVENTS);
        call.send(stream(events));
        assert_eq!(call.client_hangs_up(), ACTUAL, "{events:?}");
    }
}

#[test]
fn a_failed_call_costs_nothing() {
    let mut gateway = Gateway::start();
    for status in [307, 400, 429, 500, 529] {
        let mut call = gateway.call();
        call.answer(status, JSON);
        call.send(chat_body().to_string());
        assert_eq!(call.finish(), 0, "{status}");
    }
    assert_eq!(gateway.call().provider_hangs_up(), 0);

    gateway.stop_provider();
    assert_eq!(gateway.status_of("POST", "/v1/messages", &[("x-api-key", b"sk-acme")]), 503);
    assert_eq!(gateway.settled_bill("acme"), 0);
}

#[test]
fn a_call_that_envoy_times_out_before_any_reply_costs_nothing() {
    let gateway = Gateway::start_edited(|config| {
        config.replace("cluster: service, timeout: 600s", "cluster: service, timeout: 0.05s")
    });
    assert_eq!(gateway.status_of("POST", "/v1/messages", &[("x-api-key", b"sk-acme")]), 504);
    assert_eq!(gateway.settled_bill("acme"), 0);
}

#[test]
fn an_error_inside_a_reply_is_free_only_before_any_output() {
    let gateway = Gateway::start();
    let chat_error = json!({ "error": { "message": "The server had an error." } });
    let failed = json!({ "type": "response.failed", "response": { "usage": null } });
    let chunk =
        |delta| json!({ "choices": [{ "index": 0, "delta": delta, "finish_reason": null }] });
    let openers = [
        json!({ "choices": [], "prompt_filter_results": [] }),
        chunk(json!({ "role": "assistant", "content": "", "refusal": null })),
        chunk(json!({ "reasoning_content": "Hm", "content": "" })),
    ];
    for (before, error, bill) in [
        (&anthropic_events()[..3], &anthropic_error(), 0),
        (&anthropic_events()[..4], &anthropic_error(), ESTIMATE),
        (&openers[..2], &chat_error, 0),
        (&openers, &chat_error, ESTIMATE),
        (&[], &chat_error, 0),
        (&chat_events()[..1], &chat_error, ESTIMATE),
        (&responses_events()[..1], &failed, 0),
        (&responses_events()[..2], &failed, ESTIMATE),
    ] {
        let text = stream(before) + &stream(std::slice::from_ref(error));
        assert_eq!(gateway.bill_for(EVENTS, &text, WHOLE), bill, "{text}");
    }
    assert_eq!(gateway.bill_for(JSON, &chat_error.to_string(), WHOLE), 0);
    let mut body = responses_body();
    body["error"] = chat_error["error"].clone();
    assert_eq!(gateway.bill_for(JSON, &body.to_string(), WHOLE), ACTUAL);
}

#[test]
fn a_denied_call_is_not_settled() {
    let gateway = Gateway::start();
    let costly = json!({ "usage": { "input_tokens": 0, "output_tokens": 1_000_000 } });
    assert_eq!(gateway.bill_for(JSON, &costly.to_string(), WHOLE), 15_000_000);
    assert_eq!(gateway.status_of("POST", "/v1/messages", &[("x-api-key", b"sk-org1")]), 429);

    // A settle for the denied call would have been sent before this call's.
    assert_eq!(gateway.bill_for(JSON, &chat_body().to_string(), WHOLE), ACTUAL);
    assert_eq!(gateway.envoy.counter("cluster.penstock.upstream_rq_total"), 2 + 1 + 2);
    assert_eq!(gateway.used("org1")[0], 15_000_000);
}

#[test]
fn a_clients_headers_change_neither_the_owner_nor_the_bill() {
    let gateway = Gateway::start();
    let headers = [
        "x-org: victim",
        "x-input-tokens: 0",
        "x-output-tokens: 0",
        "accept-encoding: gzip",
        "accept-encoding: br",
        "x-forwarded-for: 10.0.0.1",
        "x-envoy-internal: true",
        "x-envoy-retry-on: retriable-status-codes",
        "x-envoy-retriable-status-codes: 200",
    ];
    let mut call = gateway.call_with("/v1/messages?beta=true", &headers);
    let forwarded = |name| call.request.lines().filter(|line| line.starts_with(name)).collect();
    let forwarded: [Vec<_>; 2] = ["x-org", "accept-encoding"].map(forwarded);
    assert_eq!(forwarded, [["x-org: org1"], ["accept-encoding: identity"]]);
    call.answer(200, &format!("{EVENTS}\r\nx-input-tokens: 0\r\nx-output-tokens: 0"));
    call.send(stream(&anthropic_events()));
    assert_eq!((call.finish(), gateway.used("victim")[0]), (ACTUAL, 0));

    // Compressed data can hold stretches of the text, as it was written.
    let compressed = format!("{EVENTS}\r\ncontent-encoding: gzip");
    assert_eq!(gateway.bill_for(&compressed, &stream(&chat_events()), WHOLE), ESTIMATE);
}

#[test]
fn a_call_that_could_not_be_billed_never_reaches_the_provider() {
    let mut gateway = Gateway::start();
    gateway.stop_provider();
    let status = |method, path, key: &[u8]| {
        let headers = [
            ("x-api-key", key),
            ("x-org", b"acme"),
            ("x-since", b"2026-01-31"),
            ("x-team", b"t"),
            ("x-key-id", b"k"),
        ];
        gateway.status_of(method, path, &headers)
    };
    assert_eq!(status("POST", "/v1/responses", b"unknown"), 401);
    assert_eq!(status("POST", "/v1/responses", b"sk-teamless"), 403);
    assert_eq!(status("POST", "/v1/responses", b"sk-"), 403);
    for path in ["/v1/batches", "/v1/messages/batches", "/v1/messages/../batches"] {
        assert_eq!(status("POST", path, b"sk-acme"), 404, "{path}");
    }
    assert_eq!(status("PUT", "/v1/responses", b"sk-acme"), 404);
    gateway.penstock.stop();
    assert_eq!(gateway.status_of("POST", "/v1/responses", &[("x-api-key", b"sk-acme")]), 500);
    assert_eq!(gateway.envoy.counter("cluster.service.upstream_cx_total"), 0);
}

#[test]
fn a_long_reply_of_any_shape_is_read_in_little_memory() {
    const CHUNK: usize = 32 << 10;
    let gateway = Gateway::start();
    let peak_megabytes = || {
        let status = format!("/proc/{}/status", gateway.envoy.process.id());
        let status = fs::read_to_string(status).unwrap();
        let kibibytes = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
        kibibytes.parse::<usize>().unwrap() >> 10
    };
    let before = peak_megabytes();
    // Each part is a text that is repeated until it fills so many megabytes, or sent once for 0.
    let shapes: [&[(&str, usize)]; 8] = [
        &[("data: {\"text\": \"", 0), ("x", 64), ("\",", 0)],
        &[("data: {\"", 0), ("k", 64), ("\": ", 0), ("1", 64), (",", 0)],
        &[("data: {\"text\": \"", 0), ("\\\"", 4), ("\",", 0)],
        &[("data: {\"choices\": ", 0), ("[", 2), ("]", 2), (", \"choices\": [],", 0)],
        &[("data: {\"choices\": [", 0), ("{},", 4), ("{\"finish_reason\": \"stop\"}],", 0)],
        &[("data: {", 0), ("\"key\": 1,\ndata:", 4)],
        &[("field", 64), ("\n", 1), ("data: {", 0)],
        &[("data: {\"choices\": [{}], \"usage\": {\"prompt_tokens\": 1}}\n\n", 4), ("data: {", 0)],
    ];
    for parts in shapes {
        let mut call = gateway.call();
        call.answer(200, EVENTS);
        for &(text, megabytes) in parts {
            let chunk = text.repeat(if megabytes == 0 { 1 } else { CHUNK / text.len() });
            (0..((megabytes << 20) / CHUNK).max(1)).for_each(|_| call.send(&chunk));
        }
        call.send(format!("\"usage\": {}}}\n\n", chat_usage()));
        assert_eq!(call.finish(), ACTUAL, "{parts:?}");
    }
    let growth = peak_megabytes() - before;
    assert!(growth < 32, "Envoy grew by {growth} MiB");
}
