//! `penstock test`

use std::{fs, path::Path};

use tempfile::TempDir;

use crate::support::{
    penstock::{command, policy},
    process::output_of,
    project,
};

const RULES: &str = "\
- { key: account, rate_limit: { algorithm: sliding_log, limit: 5, per: 1m, block: [1m, 10m], hold: 1m } }
- { key: other, rate_limit: { unlimited: true } }";

/// The exit code, and everything printed.
fn run_in(directory: &Path, config: &str, tests: &str) -> (i32, String) {
    let output =
        output_of(command().current_dir(directory).args(["test", "--config", config, tests]));
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), text)
}

fn run(tests: &str) -> (i32, String) {
    let files = TempDir::new().unwrap();
    fs::write(files.path().join("p.yaml"), policy(RULES)).unwrap();
    fs::write(files.path().join("t.yaml"), tests).unwrap();
    run_in(files.path(), "p.yaml", "t.yaml")
}

/// The first step is on line 4.
fn test_of(steps: &[&str]) -> String {
    let steps: String = steps.iter().map(|step| format!("  - {{ {step} }}\n")).collect();
    format!("tests:\n- name: t\n  steps:\n{steps}")
}

#[test]
fn the_shipped_tests_pass_and_reach_every_rule() {
    for config in ["config", "config/billing", "config/llm"] {
        let (code, text) = run_in(&project(""), config, &format!("{config}/tests"));
        assert!(code == 0 && text.starts_with("ok: "), "{text}");
    }
}

#[test]
fn a_test_that_passes_lists_the_rules_that_it_left_out_however_it_is_saved() {
    let tests = test_of(&[
        "call: test account=ada, times: 6, allowed: 5, denied_by: account, retry_after: 1m",
        "wait: 1m",
        "call: [test, account=ada lovelace, account=ada], allowed: 1, id: late",
        "wait: 2m",
        "settle: late, settled: false",
    ]);
    let expected = "no test reached 1 rule:\n  p.yaml:4: test other\nok: 1 test\n";
    assert_eq!(run(&tests), (0, expected.into()));
    assert_eq!(run(&format!("\u{feff}\n{tests}").replace('\n', "\r\n")), (0, expected.into()));
}

#[test]
fn a_step_that_goes_otherwise_gives_file_line_expected_and_got() {
    for (step, cause) in [
        (
            "call: test account=a, times: 6",
            "expected allowed: 6, got 5; call 6 was denied by `account`, for 1m",
        ),
        (
            "call: test account=a, cost: 6",
            "got 0; the call was denied by `account`, and no wait would admit it",
        ),
        (
            "call: test account=a, denied_by: account",
            "expected denied_by: account, got an allowed call",
        ),
        ("call: test account=a, times: 6, retry_after: 2m", "expected retry_after: 2m, got 1m"),
        ("call: test account=a, cost: 6, retry_after: 1m", "expected retry_after: 1m, got never"),
        ("call: test account=a, remaining: 5", "expected remaining: 5, got 4"),
        ("call: test acount=a", "got none: no rule here has the key \"acount\": did you mean"),
        ("call: test other=a, unmatched: true", "expected no rule to match, got `other`"),
        ("call: test account=a, amounts: { typo: 1 }", "no limit of the call prices \"typo\""),
        ("settle: free", "\"free\" has no reservation"),
    ] {
        let (code, text) = run(&test_of(&["call: test other=a, id: free", step]));
        let line = text.lines().next().unwrap();
        assert!(line.starts_with("t.yaml:5: \"t\": ") && line.contains(cause), "{text}");
        assert!(code == 1 && text.ends_with("failed: 1 of 1 test\n"), "{text}");
    }
}

#[test]
fn a_bad_step_gets_its_line_and_cause() {
    for (step, cause) in [
        ("call: test account=a, alowed: 1", "did you mean `allowed`?"),
        ("call: test account=a,b=c", "quote a value that has a comma"),
        ("call: test account=a, allowed: 2", "from 0 to 1"),
        ("call: test account=a, allowed: ", "has no value"),
        ("call: test account=a, allowed: 0, allowed: 1", "given again"),
        ("call: account=a", "a domain and then descriptors"),
        ("call: test account", "not KEY=VALUE"),
        ("call: test account=a, wait: 1s", "one of `call`"),
        ("wait: 1m, allowed: 1", "cannot be used with a `wait` step"),
        ("wait: 60", "not a duration"),
        ("settle: nobody", "an earlier call"),
    ] {
        let (code, text) = run(&test_of(&[step]));
        assert!(
            code == 1 && text.starts_with("error: t.yaml:4: ") && text.contains(cause),
            "{text}"
        );
    }
    for (file, cause) in [("", "no `tests`"), (&*test_of(&["wait: 1s"]), "a `call` among them")] {
        let (code, text) = run(file);
        assert!(code == 1 && text.contains(cause), "{text}");
    }
}

#[test]
fn a_denial_under_quota_mode_does_not_give_one_limit_another_s_wait() {
    let files = TempDir::new().unwrap();
    let rule = |key, per| {
        format!(
            "- {{ key: {key}, quota_mode: true, rate_limit: {{ name: {key}, unit: {per}, requests_per_unit: 1 }} }}\n"
        )
    };
    fs::write(files.path().join("p.yaml"), policy(&(rule("a", "day") + &rule("b", "minute"))))
        .unwrap();
    fs::write(files.path().join("t.yaml"), test_of(&["call: test a=1 b=1, times: 2"])).unwrap();
    let (_, text) = run_in(files.path(), "p.yaml", "t.yaml");
    assert!(text.contains("denied by `a`, and another of its quotas admits it after 1m"), "{text}");
}
