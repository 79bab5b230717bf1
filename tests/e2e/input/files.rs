//! Files that are too large, endless or oddly saved, for every command that reads one.

use std::{
    fs::{self, File},
    process::Command,
};

use tempfile::TempDir;

use super::capped::{MIB, capped};
use crate::support::{
    certificates::Authority,
    penstock::{Penstock, policy},
    process::output_of,
};

const RULE: &str = "- { key: k, rate_limit: { unit: day, requests_per_unit: 2 } }";
const LOOPBACK: &str =
    "--grpc-addr 127.0.0.1:0 --http-addr 127.0.0.1:0 --admin-addr 127.0.0.1:0 --threads 1";

/// A working directory with the policy `p.yaml`.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.write("p.yaml", policy(RULE));
        folder
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    /// Under a memory cap, with endless standard input. Gives the exit code and all that it printed.
    fn run(&self, megabytes: usize, arguments: &str) -> (Option<i32>, String) {
        let mut command = capped(megabytes);
        command.current_dir(&self.0).args(arguments.split(' '));
        let output = output_of(command.stdin(File::open("/dev/zero").unwrap()));
        (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    #[track_caller]
    fn assert_refused(&self, megabytes: usize, arguments: &str, cause: &str) {
        let (code, text) = self.run(megabytes, arguments);
        let is_refused = matches!(code, Some(1 | 2)) && text.contains(cause) && text.len() < 2000;
        assert!(is_refused, "{arguments}: {code:?} {text:.2000}");
    }

    #[track_caller]
    fn output(&self, megabytes: usize, arguments: &str) -> String {
        let (code, text) = self.run(megabytes, arguments);
        assert_eq!(code, Some(0), "{arguments}: {text:.2000}");
        text
    }
}

fn tenants(count: usize) -> String {
    let limit = "rate_limit: { unit: day, requests_per_unit: 9 }";
    let rule = |number| format!("- {{ key: tenant, value: t{number}, {limit} }}\n");
    policy(&(0..count).map(rule).collect::<String>())
}

#[test]
fn endless_input_is_refused_by_its_limit() {
    let folder = Folder::new();
    let authority = Authority::new();
    let issued = authority.issue("localhost");
    let serve = |flags: &str| format!("serve --config p.yaml {LOOPBACK} {flags}");
    let tls = |cert: &str, key: &str| format!("--tls-cert-file {cert} --tls-key-file {key}");
    let good_pair = tls(&issued.cert, &issued.key);
    let server = Penstock::start(RULE, &[]);
    let admin = |command: &str| format!("{command} --admin-addr {}", server.address("admin"));
    for (arguments, cause) in [
        ("validate /dev/zero".into(), "/dev/zero: a policy file has at most 32 MiB"),
        ("validate -".into(), "stdin: a policy file has at most 32 MiB"),
        ("test --config p.yaml /dev/zero".into(), "32 MiB"),
        ("explain --config /dev/zero test k=v".into(), "32 MiB"),
        ("simulate --config p.yaml /dev/zero".into(), "a line has at most 4 MiB"),
        ("simulate --config p.yaml --format alb --descriptor path".into(), "4 MiB"),
        (admin("override import /dev/zero"), "/dev/zero: line 1: a line has at most 32 KiB"),
        (admin("override import -"), "32 KiB"),
        (admin("override list --admin-token-file /dev/zero"), "256 KiB"),
        (format!("serve --config /dev/zero {LOOPBACK}"), "32 MiB"),
        (serve("--redis redis://127.0.0.1:0 --redis-password-file /dev/zero"), "256 KiB"),
        (serve("--admin-token-file /dev/zero"), "must be a regular file"),
        (serve("--admin-users-file /dev/zero"), "must be a regular file"),
        (serve(&tls("/dev/zero", &issued.key)), "a PEM file has at most 4 MiB"),
        (serve(&tls(&issued.cert, "/dev/zero")), "a PEM file has at most 4 MiB"),
        (serve(&format!("{good_pair} --tls-client-ca-file /dev/zero")), "4 MiB"),
    ] {
        folder.assert_refused(200, &arguments, cause);
    }
}

#[test]
fn a_policy_of_100_000_rules_loads_within_the_charts_memory() {
    let folder = Folder::new();
    folder.write("large.yaml", tenants(100_000));
    assert!(folder.output(512, "validate large.yaml").contains("100000 rules"));
}

#[test]
fn a_policy_of_31_mb_is_refused_before_it_is_built() {
    let folder = Folder::new();
    let dense = format!("- {{ key: k, metadata: {{ a: [{}] }} }}", "1,".repeat(15_500_000));
    let manifest = format!("apiVersion: v1\nitems: [{}]", "{},".repeat(10_300_000));
    for text in [tenants(375_000), policy(&dense), manifest] {
        assert!(text.len() > 30_900_000);
        folder.write("large.yaml", text);
        folder.assert_refused(200, "validate large.yaml", "2,000,000 keys and list items");
    }
}

#[test]
fn a_directory_is_held_to_the_limits_as_a_whole() {
    let folder = Folder::new();
    let with_metadata = |text: &str| policy(&format!("- {{ key: k, metadata: {{ {text} }} }}"));
    let items = with_metadata(&format!("a: [{}]", "1,".repeat(700_000)));
    let aliases = format!("a: &a {}, b: [{}]", "x".repeat(40_000), "*a,".repeat(1000));
    for (text, cause) in [
        (items, "2.yaml:3: the YAML has over 2,000,000"),
        (with_metadata(&aliases), "2.yaml:1: the aliases expand to more than 96 MiB"),
        ("#".repeat(22 * MIB), "2.yaml: a directory of YAML files has at most 64 MiB"),
    ] {
        (0..3).for_each(|number| folder.write(&format!("all/{number}.yaml"), &text));
        folder.assert_refused(256, "validate all", cause);
    }

    folder.write("piped/p.yaml", policy(RULE));
    let made = output_of(Command::new("mkfifo").arg(folder.0.path().join("piped/pipe.yaml")));
    assert!(made.status.success());
    folder.assert_refused(100, "validate piped", "pipe.yaml: not a regular file");
}

#[test]
fn a_manifest_takes_memory_in_proportion_to_its_size() {
    let folder = Folder::new();
    let start = "apiVersion: v1\nkind: ConfigMap\n";
    let aliases: String = (0..10_000).map(|number| format!("  k{number}: *a\n")).collect();
    folder.write("bomb.yaml", format!("{start}data:\n  a: &a {}\n{aliases}", "x".repeat(100_000)));
    folder.assert_refused(100, "validate bomb.yaml", "aliases expand");

    let one = |number| format!("  p{number}.yaml: |\n    domain: d{number}\n");
    let policies: String = (0..5_000).map(one).collect();
    let comments = format!("#{}\n", " ".repeat(9)).repeat(100_000);
    folder.write("many.yaml", format!("{start}{comments}data:\n{policies}"));
    assert!(folder.output(200, "validate many.yaml").contains("5000 domains"));
}

#[test]
fn a_file_that_is_no_policy_is_not_quoted_whole() {
    let folder = Folder::new();
    folder.write("words.txt", "word ".repeat(100_000));
    folder.assert_refused(100, "validate words.txt", "expected `key: value` pairs");
}

#[test]
fn a_trace_is_refused_for_too_many_columns_or_a_row_without_end() {
    let folder = Folder::new();
    let header = |count| (1..count).fold("time".to_owned(), |all, n| all + &format!(",c{n}"));
    let members: String = (0..20_000).map(|number| format!(r#","c{number}":1"#)).collect();
    for (trace, cause) in [
        (header(500_000) + "\n", "a trace has at most 16384 columns"),
        (format!(r#"{{"time":1{members}}}"#), "a trace has at most 16384 columns"),
        (format!("time,k\n1,a\n2,\"{}", "b\n".repeat(3 * MIB)), "line 3: a line has at most 4 MiB"),
    ] {
        folder.write("trace", trace);
        folder.assert_refused(100, "simulate --config p.yaml trace", cause);
    }
    folder.write("trace", format!("{}\n1{}\n", header(16_384), ",a".repeat(16_383)));
    let report = folder.output(100, "simulate --config p.yaml --descriptor k=c16383 trace");
    assert!(report.starts_with("1 call"), "{report}");
}

#[test]
fn wide_rows_do_not_pile_up_in_memory() {
    let folder = Folder::new();
    // All at one time, so that each is kept in case an earlier one follows.
    let header = (0..1000).fold("time".to_owned(), |all, number| all + &format!(",c{number}"));
    folder.write("trace", header + &format!("\n1{}", ",a".repeat(1000)).repeat(2500));
    assert!(folder.output(200, "simulate --config p.yaml trace").starts_with("2500 calls"));
}

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn a_trace_from_a_spreadsheet_gives_the_same_report() {
    let folder = Folder::new();
    let report = |trace: &[u8]| {
        folder.write("trace", trace);
        folder.output(100, "simulate --config p.yaml --json trace")
    };
    let clean = report(b"time,k\n1,a\n2,a\n3,a\n");
    let saved = ",,\r\n\r\ntime,k,\r\n1,a,\r\n,,\r\n2,a,\r\n3,a,\r\n\r\n";
    assert_eq!(report(format!("\u{feff}{saved}").as_bytes()), clean);
    assert_eq!(report(&utf16(saved)), clean);
}

#[test]
fn credentials_that_were_saved_on_windows_work() {
    let (folder, authority) = (Folder::new(), Authority::new());
    let issued = authority.issue("localhost");
    let as_saved = |path| fs::read_to_string(path).unwrap().replace('\n', "\r\n");
    folder.write("cert", format!("\u{feff}{}", as_saved(&issued.cert)));
    folder.write("key", utf16(&as_saved(&issued.key)));
    folder.write("token", utf16("hunter2\r\n\r\n"));
    folder.write("clean", "hunter2");
    let path = |name| folder.0.path().join(name).display().to_string();
    let [cert, key, token] = ["cert", "key", "token"].map(path);
    let flags = ["--tls-cert-file", &cert, "--tls-key-file", &key, "--admin-token-file", &token];
    let server = Penstock::start(RULE, &flags);
    server.manage(&format!("override list --admin-token-file {}", path("clean"))).unwrap();
}
