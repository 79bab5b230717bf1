//! Logs as proxies and container runtimes write them.

use std::{fs, io::Write};

use flate2::{Compression, write::GzEncoder};
use serde_json::{Value as Json, json};
use tempfile::TempDir;

use super::{Bench, each};
use crate::support::{
    gate_proxy::GateProxy, penstock::Penstock, process::eventually, project, upstream::Upstream,
};

/// When each request starts and how long it takes, in milliseconds. One slot admits the first, third and fifth.
const REQUESTS: [(u64, u64); 5] = [(0, 1500), (1000, 100), (1600, 2500), (4000, 50), (4200, 10)];
const EPOCH: u64 = 1_772_366_400_000;
const ONE_SLOT: &str = "algorithm: concurrency, limit: 1, hold: 1m";

fn date(milliseconds: u64) -> String {
    jiff::Timestamp::from_millisecond((EPOCH + milliseconds) as i64).unwrap().to_string()
}

/// A line for each request, in the order in which they end.
fn log(line: impl Fn(u64, u64) -> String) -> Vec<String> {
    let mut requests = REQUESTS;
    requests.sort_by_key(|(start, took)| start + took);
    requests.map(|(start, took)| line(start, took) + "\n").into()
}

fn caddy(end: Json, duration: Json) -> String {
    let request =
        json!({ "remote_ip": "198.51.100.7", "headers": { "X-Api-Key": ["k", "other"] } });
    json!({ "ts": end, "logger": "http.log.access.log0", "request": request, "duration": duration })
        .to_string()
}

fn caddy_log() -> Vec<String> {
    log(|start, took| caddy(json!((EPOCH + start + took) as f64 / 1e3), json!(took as f64 / 1e3)))
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[track_caller]
fn assert_replayed(bench: &Bench, arguments: &str, trace: impl AsRef<[u8]>) {
    let report = bench.report(arguments, trace);
    let figures = (each(&report, "admitted"), each(&report, "denied"), &report["seconds"]);
    assert_eq!(figures, (json!([3]), json!([2]), &json!(4.2)), "{arguments}");
}

#[test]
fn each_proxys_times_and_durations_are_read_in_its_own_units() {
    let bench = Bench::new(ONE_SLOT);
    let traefik = log(|start, took| {
        let end = date((start + took) / 1000 * 1000);
        json!({ "ClientHost": "a", "Duration": took * 1_000_000, "StartUTC": date(start), "time": end }).to_string()
    });
    let envoy = log(|start, took| {
        json!({ "start_time": date(start), "duration": took, "http": { "x.user": { "id": 7 } } })
            .to_string()
    });
    let alb = log(|start, took| {
        let seconds = took as f64 / 1e3;
        format!(
            r#"https {} app/1 198.51.100.7:51000 10.0.0.2:80 0 {seconds} 0 200 200 0 12 "GET https://a:443/ HTTP/1.1" "demo" - - arn "Root=1" "a""#,
            date(start + took)
        )
    });
    let in_words =
        log(|start, took| caddy(json!(date(start + took)), json!(format!("{took}000µs"))));
    let in_other_units =
        log(|start, took| caddy(json!(EPOCH + start + took), json!(took * 1_000_000)));
    for (arguments, lines) in [
        ("--descriptor user=request.remote_ip", caddy_log()),
        ("--descriptor user=request.headers.x-api-key", in_words),
        (
            "--descriptor user=request.remote_ip --time-unit ms --duration-unit ns",
            in_other_units.clone(),
        ),
        ("--descriptor user=ClientHost", traefik),
        ("--descriptor user=http.x.user.id", envoy),
        ("--format alb --descriptor user=remote_address", alb),
    ] {
        assert_replayed(&bench, arguments, lines.concat());
    }
    for (arguments, trace, advice) in [
        ("--descriptor user=request.remote_ip", in_other_units.concat(), "--time-unit"),
        (
            "--descriptor user=request.remote_ip --time-unit ms",
            in_other_units.concat(),
            "--duration-unit",
        ),
        ("", r#"{"ts": 1, "user": "a", "duration": 0.5}"#.into(), "--duration-unit"),
        ("", caddy_log().concat(), "needs --descriptor"),
    ] {
        let (code, _, complaints) = bench.run(arguments, trace);
        assert!(code == 1 && complaints.contains(advice), "{complaints}");
    }
}

#[test]
fn a_log_means_the_same_through_any_container_runtime() {
    let (bench, at) = (Bench::new(ONE_SLOT), "2026-03-01T13:00:09.123456789+01:00");
    let docker = |text: &str| {
        format!("{{\"log\":{},\"stream\":\"stdout\",\"time\":\"{at}\"}}\n", json!(text))
    };
    let wrappers: [&dyn Fn(&str) -> String; 6] = [
        &|line| format!("{at} stderr F {line}"),
        &|line| {
            format!(
                "{at} stdout P {}\n{at} stderr F up\n{at} stdout F {}",
                &line[..20],
                &line[20..]
            )
        },
        &|line| format!("[pod/web-1/caddy] {at} {line}"),
        &|line| format!("{at} {line}"),
        &|line| format!("caddy-1  | {line}"),
        &|line| docker(&line[..20]) + &docker(&line[20..]),
    ];
    for wrap in wrappers {
        let trace: String = caddy_log().iter().map(|line| wrap(line)).collect();
        assert_replayed(&bench, "--descriptor user=request.remote_ip", trace);
    }
    let text = format!("{at} stdout F {}", include_str!("../../logs/envoy.log"));
    assert_eq!(bench.report("--format envoy --descriptor user=path", text)["calls"], 1);
}

#[test]
fn several_files_are_merged_by_time_whether_or_not_they_are_gzipped() {
    let (bench, lines) = (Bench::new(ONE_SLOT), caddy_log());
    bench.write("a.log.gz", [gzip(&lines[1]), gzip(&lines[3])].concat());
    bench.write("b.log", lines[0].clone() + &lines[4]);
    bench.write("empty.log", "");
    assert_replayed(
        &bench,
        "--descriptor user=request.remote_ip b.log empty.log - a.log.gz",
        gzip(&lines[2]),
    );

    // These overlap for far longer than rows are held for sorting, and one has a stray time.
    let bench = Bench::new("algorithm: sliding_log, limit: 1, per: 15s");
    let rows =
        |first: u64| (0..1000).map(|n| format!("{},a\n", first + 20 * n)).collect::<String>();
    bench.write("even.csv", format!("time,user\n999999,b\n{}", rows(0)));
    bench.write("odd.csv", format!("time,user\n{}", rows(10)));
    assert_eq!(each(&bench.report("odd.csv even.csv", ""), "denied"), json!([1000]));

    bench.write("cut.gz", &gzip(&format!("time,user\n{}", rows(0)))[..200]);
    for (arguments, cause) in [("odd.csv cut.gz", "cut.gz"), ("odd.csv ./odd.csv", "given twice")] {
        let (code, output, complaints) = bench.run(arguments, "");
        assert!(code == 1 && output.is_empty() && complaints.contains(cause), "{complaints}");
    }
}

#[test]
fn caddys_own_messages_and_error_log_are_not_requests() {
    let bench = Bench::new(ONE_SLOT);
    let report = bench.report("--descriptor user:=all", include_str!("../../logs/caddy.log"));
    assert_eq!((&report["calls"], &report["skippedMessages"]), (&json!(1), &json!(2)));
    bench.write("errors.log", include_str!("../../logs/caddy.log").lines().nth(1).unwrap());
    let report = bench.report("--descriptor user:=all errors.log -", &caddy_log()[0]);
    assert_eq!((&report["calls"], &report["skippedMessages"]), (&json!(1), &json!(1)));

    let traefik = r#"{"level":"warn","entryPointName":"web","time":"2026-03-01T12:00:00Z","msg":"up"}
        {"ClientHost":"a","time":"2026-03-01T12:00:00Z","msg":""}"#;
    assert_eq!(bench.report("--descriptor user:=all", traefik)["calls"], 1);
}

#[test]
fn behind_a_balancer_a_replay_finds_the_client_that_the_gate_does() {
    let bench = Bench::new("algorithm: gcra, limit: 1, per: 1h");
    let policy = fs::read_to_string(bench.0.path().join("p.yaml")).unwrap();
    bench.write("p.yaml", policy + "keys: { user: { type: address, hops: 2 } }");
    let lines: [fn(String) -> Json; 2] = [
        |list| json!({ "StartUTC": date(0), "ClientHost": list, "ClientAddr": "10.0.0.1:4000" }),
        |list| {
            let request =
                json!({ "remote_ip": "10.0.0.1", "headers": { "X-Forwarded-For": [list] } });
            json!({ "ts": 1, "logger": "http.log.access", "request": request })
        },
    ];
    for line in lines {
        let lists = ["6.6.6.1, 192.0.2.1", "6.6.6.2, 192.0.2.1", "192.0.2.2"];
        let log = lists.map(|list| format!("{}\n", line(list.into()))).concat();
        assert_eq!(
            each(&bench.report("--descriptor user=x_forwarded_for", log), "denied"),
            json!([1])
        );
    }
}

/// `start` gets the file to log to.
fn assert_real_log_replays(column: &str, start: impl Fn(&Penstock, &Upstream, &str) -> GateProxy) {
    let (server, upstream) = (Penstock::serve(&project("config"), &[]), Upstream::start());
    let files = TempDir::new().unwrap();
    let path = files.path().join("access.log");
    let proxy = start(&server, &upstream, path.to_str().unwrap());
    for _ in 0..3 {
        proxy.get("/replayed", &[]);
    }
    let log = eventually("three lines", || {
        fs::read_to_string(&path)
            .ok()
            .filter(|log| log.matches("/replayed").count() == 3 && log.ends_with('\n'))
    });
    let report = Bench::new("algorithm: gcra, limit: 1, per: 1h")
        .report(&format!("--descriptor user={column}"), log);
    let callers = report["outcomes"][0]["hardestHit"].as_array().unwrap();
    assert!(
        callers.contains(&json!({ "domain": "test", "descriptor": "user=/replayed", "calls": 2 }))
    );
}

#[test]
fn what_a_real_caddy_logs_replays() {
    assert_real_log_replays("request.uri", |server, upstream, file| {
        let logging = format!("log {{\n output file {file}\n }}\n reverse_proxy 127");
        GateProxy::caddy_edited(server, upstream, &|config| {
            config.replace("reverse_proxy 127", &logging)
        })
    });
}

#[test]
#[ignore = "needs Traefik, which .ci/run installs"]
fn what_a_real_traefik_logs_replays() {
    assert_real_log_replays("RequestPath", |server, upstream, file| {
        let flags = ["--accesslog.format=json", &format!("--accesslog.filepath={file}")];
        GateProxy::traefik_edited(server, upstream, &|config| config, &flags)
    });
}
