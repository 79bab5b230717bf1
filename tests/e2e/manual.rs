//! Runs the examples of the README and the manual, and follows their links.
//!
//! A page's `sh` blocks run in order, in one shell. A block with no language that follows one is what it must
//! print, where a line of `...` stands for any lines. A block after "Save this as `NAME`:" is written to that file.

mod links;
mod shell;

use std::fs;

use regex::Regex;

use self::shell::Shell;
use crate::support::{process::eventually, project};

/// A block that has one of these needs Docker, a cluster or another product's build, so it is not run.
const NOT_RUN: [&str; 6] =
    ["docker ", "helm install ", "kubectl ", "agentgateway -f ", "GO_RATELIMIT=", "protoc "];

/// Their commands are the benchmarks and the tests themselves.
const FOR_DEVELOPERS: [&str; 2] = ["docs/architecture.md", "docs/performance.md"];

macro_rules! pages {
    ($($test:ident => $path:literal,)*) => {
        const PAGES: &[&str] = &[$($path),*];
        $(#[test] fn $test() { run_page($path); })*
    };
}

pages! {
    readme => "README.md",
    ai_gateways => "docs/ai-gateways.md",
    algorithms => "docs/algorithms.md",
    billing => "docs/billing.md",
    envoy => "docs/envoy.md",
    failures => "docs/failures.md",
    gate => "docs/gate.md",
    getting_started => "docs/getting-started.md",
    metering => "docs/metering.md",
    metrics => "docs/metrics.md",
    migrating => "docs/migrating.md",
    overrides => "docs/overrides.md",
    policy => "docs/policy.md",
    postgres => "docs/postgres.md",
    prices => "docs/prices.md",
    quotas => "docs/quotas.md",
    redis => "docs/redis.md",
    security => "docs/security.md",
    sharing => "docs/sharing.md",
    shipping => "docs/shipping.md",
    simulating => "docs/simulating.md",
    status => "docs/status.md",
    stores => "docs/stores.md",
    teams => "docs/teams.md",
}

enum Example {
    File { name: String, text: String },
    Commands { line: usize, script: String, output: Option<String> },
}

fn examples_in(page: &str) -> Vec<Example> {
    let saved = Regex::new(r"Save\s+this\s+as\s+`([^`]+)`:\s*$").unwrap();
    let (parts, mut examples, mut line) = (Vec::from_iter(page.split("```")), Vec::new(), 1);
    for at in (1..parts.len()).step_by(2) {
        let (language, text) = parts[at].split_once('\n').unwrap();
        line += parts[at - 1].matches('\n').count();
        if let Some(found) = saved.captures(parts[at - 1]) {
            examples.push(Example::File { name: found[1].into(), text: text.into() });
        } else if language == "sh" && !NOT_RUN.iter().any(|command| text.contains(command)) {
            let next = parts.get(at + 2).filter(|_| parts[at + 1].trim().is_empty());
            let output = next.and_then(|block| block.strip_prefix('\n')).map(String::from);
            examples.push(Example::Commands { line, script: text.into(), output });
        }
        line += parts[at].matches('\n').count();
    }
    examples
}

/// Whether the output is what the page shows, apart from times, digests and the width of columns.
fn is_shown_as(printed: &str, shown: &str) -> bool {
    let varying = r"(?i)20[2-8]\d-[\d-]+T[\d:.]+Z|\b\d+(\.\d+)? ?s\b|retry-after: \d+|\b[0-9a-f]{16,}|_\d{10}\b";
    let (varying, spaces) = (Regex::new(varying).unwrap(), Regex::new(r"\s+").unwrap());
    let plain =
        |text: &str| spaces.replace_all(&varying.replace_all(text, "?"), " ").trim().to_owned();
    let parts = Vec::from_iter(shown.split("...\n").map(|part| regex::escape(&plain(part))));
    Regex::new(&format!("^{}$", parts.join(".*"))).unwrap().is_match(&plain(printed))
}

fn run_page(path: &str) {
    let page = fs::read_to_string(project(path)).unwrap();
    let (mut shell, mut faults) = (Shell::start(page.contains("$DATABASE_URL")), String::new());
    for example in examples_in(&page) {
        let (line, script, output) = match example {
            Example::File { name, text } => {
                shell.save(&name, &text);
                continue;
            }
            Example::Commands { line, script, output } => (line, script, output),
        };
        // A reader is told to sleep. Here the commands after that are repeated for as long as it takes.
        if let Some((_, rest)) = script.strip_prefix("sleep ").and_then(|rest| rest.split_once(';'))
        {
            let shown = output.expect("a block that sleeps has an output");
            eventually(&format!("{path}:{line} prints {shown}"), || {
                is_shown_as(&shell.run(rest).printed, &shown).then_some(())
            });
            continue;
        }
        let ran = shell.run(&script);
        if !output.map_or(ran.has_succeeded, |shown| is_shown_as(&ran.printed, &shown)) {
            faults += &format!("--- {path}:{line} printed\n{}===\n", ran.printed);
        }
    }
    assert!(faults.is_empty(), "\n{faults}");
}

fn all_pages() -> Vec<String> {
    let names = fs::read_dir(project("docs")).unwrap().map(|file| file.unwrap().file_name());
    let paths = names.map(|name| format!("docs/{}", name.display()));
    paths.filter(|path| path.ends_with(".md")).chain(["README.md".into()]).collect()
}

#[test]
fn every_page_that_has_an_example_is_run() {
    for path in all_pages().into_iter().filter(|path| !FOR_DEVELOPERS.contains(&&**path)) {
        let examples = examples_in(&fs::read_to_string(project(&path)).unwrap());
        assert_eq!(PAGES.contains(&&*path), !examples.is_empty(), "{path}");
    }
}

#[test]
fn only_times_and_digests_may_differ() {
    assert!(is_shown_as(
        "a  2027-01-01T00:00:00Z\nb\nretry in 9.5s\n",
        "a 2030-02-02T01:00:00Z\n...\nretry in 8s\n"
    ));
    for printed in ["used 7", "used 5 more", "", "Used 5"] {
        assert!(!is_shown_as(printed, "used 5\n"), "{printed}");
    }
}
