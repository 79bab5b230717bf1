//! `penstock simulate`

mod logs;
mod rollouts;

use std::fs;

use regex::Regex;
use serde_json::{Value as Json, json};
use tempfile::TempDir;

use crate::support::{
    envoy::Envoy,
    penstock::{Penstock, command, policy},
    process::{eventually, output_of},
    project,
    upstream::Upstream,
};

struct Bench(TempDir);

impl Bench {
    fn new(limit: &str) -> Self {
        let bench = Self(TempDir::new().unwrap());
        bench.write("p.yaml", policy(&format!("- {{ key: user, rate_limit: {{ {limit} }} }}")));
        bench
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    /// With the trace on standard input. Gives the exit code, the output and the complaints.
    fn run(&self, arguments: &str, trace: impl AsRef<[u8]>) -> (i32, String, String) {
        self.write("trace", trace);
        let mut command = command();
        command
            .current_dir(&self.0)
            .args(["simulate", "--config", "p.yaml"])
            .args(arguments.split_whitespace());
        let output = output_of(command.stdin(fs::File::open(self.0.path().join("trace")).unwrap()));
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
    }

    fn report(&self, arguments: &str, trace: impl AsRef<[u8]>) -> Json {
        let (code, output, complaints) = self.run(&format!("--json {arguments}"), trace);
        assert_eq!((code, &*complaints), (0, ""));
        serde_json::from_str(&output).unwrap()
    }
}

fn each(report: &Json, figure: &str) -> Json {
    report["outcomes"]
        .as_array()
        .unwrap()
        .iter()
        .map(|outcome| outcome["rules"][0][figure].clone())
        .collect()
}

#[test]
fn the_boundary_scenario_and_the_reference_trace_give_the_reference_figures() {
    let bench = Bench::new("algorithm: fixed_window, limit: 100, per: 1m");
    let report = bench.report("--scenario boundary --compare --plot plot.svg", "");
    assert_eq!(each(&report, "admitted"), json!([200, 100, 151, 152, 3, 153]));
    assert_eq!(each(&report, "worstBurst"), json!([200, 100, 151, 152, 3, 100]));
    assert_eq!(each(&report, "delayed"), json!([0, 0, 0, 0, 0, 152]));
    let trace = format!(
        "time,user\n{}",
        ["59.5,a\n", "60.5,a\n", "91,a\n"].map(|row| row.repeat(100)).concat()
    );
    assert_eq!(each(&bench.report("--compare", trace), "admitted"), each(&report, "admitted"));
    let plot = fs::read_to_string(bench.0.path().join("plot.svg")).unwrap();
    assert!(
        plot == fs::read_to_string(project("docs/boundary.svg")).unwrap(),
        "the guide's plot is out of date"
    );

    assert_eq!(each(&bench.report("--scenario steady", ""), "admitted"), json!([500]));
    assert_eq!(each(&bench.report("--scenario burst", ""), "admitted"), json!([350]));
}

#[test]
fn a_trace_means_the_same_however_it_is_saved() {
    let bench = Bench::new("algorithm: sliding_log, limit: 3, per: 10s");
    let clean = "time,user,cost\n1.5,a,2\n2,a,2\n3,b,\n12,a,3\n";
    let expected = bench.report("", clean);
    assert_eq!(
        (each(&expected, "denied"), &expected["outcomes"][0]["hardestHit"][0]["descriptor"]),
        (json!([1]), &json!("user=a"))
    );
    let utf16: Vec<u8> =
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(bench.report("trace", utf16), expected);
    for trace in [
        "\u{feff}\r\nTime; USER; Cost\r\n1,5;a;2\r\n\r\n2;\"a\";2.0\r\n;;\r\n3;b;\r\n12;a;\"3\"",
        "time,user,cost\r1.5,a,2\r01/Jan/1970:01:00:02 +0100,a,2\r3,b,\r12,a,3",
        "Calls in March, by user;;\n\nexported today\ntime;user;cost\n1.5;a;2\n2;a;2\n3;b;\n12;a;3",
        "sep=|\ntime|user|cost\n1.5|a|2\n1970/01/01 00:00:02|a|2\n3|b|\n12|a|3",
        "cost\tuser\ttime\n2\ta\t2\n3\ta\t12\n2\ta\t1.5\n1\tb\t3\n",
        r#"{"time": "1970-01-01T01:00:01.5+01:00", "user": "\u0061", "cost": 2}

{"Time": "1970-01-01 00:00:02", "user": "a", "cost": "2"}
{"time": 3, "user": "b", "cost": null}
{"time": 12, "user": "a", "cost": 3}"#,
    ] {
        assert_eq!(bench.report("", trace), expected, "{trace}");
    }
}

#[test]
fn an_access_log_replays_by_its_own_column_names() {
    let bench = Bench::new("algorithm: gcra, limit: 1, per: 1h");
    let line = |user| {
        format!(
            "{}\n",
            json!({ "start_time": "2026-01-01T00:00:00.000Z", "x_user": user, "status": 200 })
        )
    };
    let log = [json!("a"), json!("a"), json!("-"), Json::Null].map(line).concat();
    let report = bench.report("--descriptor user=x_user --descriptor route:=/,status", log);
    assert_eq!(
        ["admitted", "denied", "unmatched"].map(|figure| report["outcomes"][0][figure].clone()),
        [3, 1, 4]
    );
}

#[test]
fn a_text_log_replays_under_its_format_and_names_the_flag_without_it() {
    let bench = Bench::new("algorithm: gcra, limit: 1, per: 1h");
    for (format, client) in [
        ("envoy", "x_forwarded_for"),
        ("istio", "x_forwarded_for"),
        ("combined", "remote_address"),
        ("alb", "remote_address"),
    ] {
        let log =
            fs::read_to_string(project(&format!("tests/logs/{format}.log"))).unwrap().repeat(3);
        let report = bench.report(&format!("--format {format} --descriptor user={client}"), &log);
        let caller = json!({ "domain": "test", "descriptor": "user=198.51.100.7", "calls": 2 });
        assert_eq!(report["outcomes"][0]["hardestHit"], json!([caller]), "{format}");
        let (code, _, complaints) = bench.run("", format!("starting up\n{log}"));
        assert!(
            code == 1 && complaints.contains(&format!("give --format {format}")),
            "{complaints}"
        );
    }
}

#[test]
fn what_a_real_envoy_logs_by_default_replays() {
    let (server, upstream) = (Penstock::serve(&project("config"), &[]), Upstream::start());
    let own_format = Regex::new(r"(?s) +log_format:.*?denied_by.*?\n").unwrap();
    let envoy = Envoy::start_edited("envoy.yaml", server.grpc_port(), &upstream, |config| {
        own_format.replace(&config, "").into()
    });
    for _ in 0..3 {
        envoy.get("/a", &[("user-agent", br#"a "b"c\"#)]);
    }
    let log = eventually("three lines", || {
        Some(envoy.process.log()).filter(|log| log.matches("\"GET /a ").count() == 3)
    });
    let bench = Bench::new("algorithm: gcra, limit: 1, per: 1h");
    let (_, output, _) = bench.run("--format envoy --descriptor user=user_agent --json", log);
    let report: Json = serde_json::from_str(&output).unwrap();
    assert_eq!(each(&report, "denied"), json!([2]));
    assert_eq!(report["outcomes"][0]["hardestHit"][0]["descriptor"], r#"user=a "b"c\\"#);
}

#[test]
fn start_up_lines_before_a_json_log_are_reported_and_the_log_is_replayed() {
    let log =
        format!("{}{{\"start_time\": 1, \"user\": \"a\"}}", "2026-03-01\tinfo\tFLAG\n".repeat(150));
    let (code, output, complaints) = Bench::new("unit: day, requests_per_unit: 9").run("", log);
    assert!(complaints.starts_with("stdin:1: not a JSON object"), "{complaints}");
    assert!(
        code == 1 && output.starts_with("1 call in 0 s; 150 rows could not be read"),
        "{output}"
    );
}

#[test]
fn a_column_that_a_limit_prices_is_an_amount() {
    let bench = Bench::new("algorithm: sliding_log, limit: 10, per: 1m, cost: { tokens: 0.5 }");
    let report = bench.report("", "time,Tokens,user\n0,15,a\n1,5,a\n2,4,a\n");
    assert_eq!((each(&report, "denied"), each(&report, "worstBurst")), (json!([1]), json!([10])));
}

#[test]
fn a_duration_frees_a_slot_that_much_later() {
    let bench = Bench::new("algorithm: concurrency, limit: 1, hold: 1m");
    let trace = "time,user,duration\n0,a,1500\n1,a,1\n1.5,a,2s\n3,a,1\n4,a,-\n60,a,1\n64,a,1\n";
    let report = bench.report("", trace);
    assert_eq!((each(&report, "admitted"), each(&report, "denied")), (json!([4]), json!([3])));
}

#[test]
fn a_bad_row_is_reported_with_its_line_and_the_rest_is_replayed() {
    let bench = Bench::new("unit: day, requests_per_unit: 9");
    for ending in ["\n", "\r\n", "\r"] {
        let trace = "time,user,cost\n1,a,1\n\n\nsoon,a,1\n2,a\n3,a,x\n1700000000000,a,1\n4,a,1"
            .replace('\n', ending);
        let (code, output, complaints) = bench.run("trace", trace);
        assert!(
            code == 1 && output.starts_with("2 calls in 3 s; 4 rows could not be read"),
            "{output}"
        );
        for cause in [
            "trace:5: `time` must",
            "trace:6: 2 cells",
            "trace:7: `cost`",
            "trace:8: `time` 1700000000000",
        ] {
            assert!(complaints.contains(cause), "{cause} in {complaints}");
        }
    }
    for (arguments, trace, cause) in [
        ("", "", "empty"),
        ("", "time,user\n", "stdin has no rows"),
        (
            "--descriptor user",
            "{\"time\": 1, \"user\": null}",
            "\"user\" is empty, null or - in every row",
        ),
        (
            "--format envoy --descriptor path",
            include_str!("../logs/istio.log"),
            "like --format istio",
        ),
        ("--format envoy", "", "x_forwarded_for"),
        ("--format envoy --descriptor path", "{\"time\": 1}", "stdin:1: this is JSON"),
        ("", "1,a\ntime,user\n2,a", "line 1 is a row"),
        ("", "[{}]", "JSON array"),
        ("--descriptor user=who", "{\"time\": 1}", "which no row has"),
        ("", "1,a\n", "`time` among them"),
        ("--descriptor user=who", "time,user\n", "\"who\""),
        ("", "{\"time\": 1}\n{\"time\": \n", "stdin:2: not a JSON object"),
    ] {
        let (code, _, complaints) = bench.run(arguments, trace);
        assert!(code == 1 && complaints.contains(cause), "{complaints}");
    }
}

#[test]
fn a_descriptor_that_matches_nothing_is_explained() {
    let (_, output, _) =
        Bench::new("unit: day, requests_per_unit: 9").run("", "time,user,status\n1,a,200\n");
    assert!(
        output.contains("1 descriptor matched no rule")
            && output.contains("user=a,status=200: the descriptor is too deep"),
        "{output}"
    );
}

#[test]
fn against_shows_who_gains_and_loses_as_text() {
    let bench = Bench::new("algorithm: sliding_log, limit: 2, per: 1m");
    let new = "- { key: user, rate_limit: { unit: minute, requests_per_unit: 1 } }\n\
               - { key: user, value: vip, rate_limit: { unlimited: true } }";
    bench.write("<new>.yaml", policy(new));
    let trace = format!("time,user\n{}", "1,vip\n1,\u{1b}[2J\n".repeat(5));
    let (_, output, _) = bench.run("--against <new>.yaml --plot plot.svg", trace);
    for part in [
        "3 calls are newly admitted and 1 newly denied",
        "3  test    user=vip",
        r"1  test    user=\u{1b}[2J",
    ] {
        assert!(output.contains(part), "{part} in {output}");
    }
    assert!(
        fs::read_to_string(bench.0.path().join("plot.svg")).unwrap().contains("&lt;new&gt;.yaml")
    );
}
