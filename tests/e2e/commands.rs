//! The command line, and the files that the project ships.

use std::{fs, path::Path};

use serde_json::json;
use tempfile::TempDir;

use crate::support::{
    envoy,
    penstock::{Penstock, command, policy},
    process::{now, output_of},
    project,
};

/// The exit code, and everything printed.
fn run(arguments: &[&str], path: &Path) -> (i32, String) {
    let output = output_of(command().args(arguments).arg(path));
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), text)
}

#[test]
fn the_example_serves_and_denies_a_fourth_login() {
    let files = TempDir::new().unwrap();
    let file = files.path().join("example.yaml");
    fs::write(&file, output_of(command().arg("example")).stdout).unwrap();
    let server = Penstock::serve(&file, &[]);
    let entries =
        json!([{ "key": "route", "value": "/login" }, { "key": "account", "value": "ada" }]);
    let call = json!({ "domain": "api", "descriptors": [{ "entries": entries }] });
    let started = now();
    let replies: Vec<_> = (0..4).map(|_| server.post("/json", &call)).collect();
    assert_eq!(replies.iter().map(|reply| reply.status).collect::<Vec<_>>(), [200, 200, 200, 429]);
    assert_eq!(replies[3].header("content-type"), "application/json");
    assert_eq!(replies[3].json()["overallCode"], "OVER_LIMIT");
    let soonest = 899 - started.elapsed().as_secs();
    assert!((soonest..=900).contains(&replies[3].header("retry-after").parse().unwrap()));
}

#[test]
fn the_shipped_policies_warn_only_that_the_billing_examples_are_left_out() {
    let (code, text) = run(&["validate"], &project("config"));
    assert!(code == 0 && text.starts_with("ok: ") && text.contains(" 3 warnings"), "{text}");
    assert_eq!(text.matches("not loaded without --recursive").count(), 3, "{text}");
}

#[test]
fn the_shipped_envoy_files_validate() {
    let files = fs::read_dir(project("deploy")).unwrap().map(|entry| entry.unwrap());
    let files: Vec<_> =
        files.filter(|file| file.file_name().to_string_lossy().starts_with("envoy")).collect();
    assert!(files.len() >= 2);
    for file in files {
        let output =
            output_of(envoy::command().args(["--mode", "validate", "-c"]).arg(file.path()));
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}

#[test]
fn a_bad_policy_stops_the_start_with_file_line_and_cause() {
    let files = TempDir::new().unwrap();
    fs::write(files.path().join("good.YML"), policy("- key: a")).unwrap();
    fs::write(files.path().join(".hidden.yaml"), "{").unwrap();
    fs::write(files.path().join("notes.txt"), "{").unwrap();
    assert_eq!(run(&["validate"], files.path()).0, 0);

    for (bytes, cause) in [
        (policy("- key: b\n  vaule: c").into_bytes(), "bad.yaml:4: unknown key \"vaule\""),
        (b"domain: test\n# caf\xe9\n".to_vec(), "bad.yaml:2: this line is not UTF-8"),
        (vec![b'#'; (32 << 20) + 1], "bad.yaml: a policy file has at most 32 MiB"),
    ] {
        fs::write(files.path().join("bad.yaml"), bytes).unwrap();
        for arguments in [&["validate"][..], &["serve", "--config"]] {
            let (code, text) = run(arguments, files.path());
            assert!(code == 1 && text.contains(cause), "{text}");
        }
    }
}

#[test]
fn a_redis_password_never_reaches_the_output() {
    let bad = ["serve", "--redis", "redis://:hunter2@host:port", "--config"];
    let (code, text) = run(&bad, &project("config"));
    assert!(code == 1 && text.contains("--redis") && !text.contains("hunter2"), "{text}");

    let redis = crate::support::redis::Redis::start();
    let server =
        Penstock::start("- key: k", &["--redis", &format!("redis://:hunter2@{}", redis.address())]);
    server.logged("Redis is unavailable");
    assert!(!server.process.log().contains("hunter2"));
}

#[test]
fn bash_completes_a_command_and_a_flag() {
    let script =
        String::from_utf8(output_of(command().args(["completions", "Bash"])).stdout).unwrap();
    for (words, expected) in [("penstock vali", "validate"), ("penstock serve --shad", "--shadow")]
    {
        let typed = format!(
            r#"{script}
            COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _penstock penstock "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[@]}}""#
        );
        let offered = output_of(std::process::Command::new("bash").args(["-c", &typed])).stdout;
        assert_eq!(String::from_utf8(offered).unwrap().trim(), expected);
    }
}
