//! Twenty teams, each with a directory of policy files.

use std::{fs, os::unix::fs::symlink, path::PathBuf};

use tempfile::TempDir;

use crate::support::{
    client::{self, check_body},
    penstock::{Penstock, command},
    process::{assert_within, eventually, now, output_of, replace_file},
};

const TEAMS: usize = 20;
const LOADED: &str = "penstock_config_last_reload_successful";
const BROKEN: &str = "penstock_config_broken_file";

fn policy(team: usize, limit: &str) -> String {
    format!(
        "domain: team-{team}\ndescriptors:\n- key: k\n  rate_limit: {{ algorithm: sliding_log, limit: {limit}, per: 1d }}\n"
    )
}

struct Teams(TempDir);

impl Teams {
    /// Each has a limit of 3, and files beside it that are no policy.
    fn new() -> Self {
        let teams = Self(TempDir::new().unwrap());
        for team in 0..TEAMS {
            teams.write(&format!("team-{team}/limits.yaml"), &policy(team, "3"));
            teams.write(
                &format!("team-{team}/tests/limits.yaml"),
                "tests:\n- name: a\n  steps: []\n",
            );
        }
        teams.write(".github/workflows/ci.yaml", "on: push\n");
        teams
    }

    fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        replace_file(&path, text);
        path
    }

    fn serve(&self) -> Penstock {
        Penstock::serve(self.0.path(), &["--recursive"])
    }

    /// Whether a command succeeds on the directory, and all that it prints.
    fn run(&self, arguments: &str) -> (bool, String) {
        let output = output_of(command().args(arguments.split(' ')).arg(self.0.path()));
        (
            output.status.success(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    }
}

/// A team's limit and what is left of it, after a call of this cost.
fn spend(server: &Penstock, team: usize, cost: u64) -> [u64; 2] {
    let answer = server
        .post("/v1/check", check_body(&format!("team-{team}"), &format!("k=1*{cost}")))
        .json();
    ["limit", "remaining"]
        .map(|field| answer["limits"][0][field].as_str().unwrap().parse().unwrap())
}

fn await_limit(server: &Penstock, team: usize, limit: u64) {
    eventually("the change applies", || (spend(server, team, 0)[0] == limit).then_some(()));
}

#[test]
fn one_teams_typo_does_not_hold_back_anothers_change() {
    let teams = Teams::new();
    let server = teams.serve();
    assert!((0..TEAMS).all(|team| spend(&server, team, 1) == [3, 2]));

    let broken = teams.write("team-3/limits.yaml", &policy(3, "[1O"));
    teams.write("team-7/limits.yaml", &policy(7, "100"));
    let changed = now();
    await_limit(&server, 7, 100);
    assert_within("a change beside a broken file applies", changed, 2);
    for team in 0..TEAMS {
        assert_eq!(spend(&server, team, 1), if team == 7 { [100, 98] } else { [3, 1] });
    }
    server.await_metric(LOADED, 0.0);
    assert_eq!(server.metric(&format!("{BROKEN}{{file={broken:?}}}")), 1.0);
    assert_eq!(server.metric(BROKEN), 1.0);
    let status = client::get(server.address("admin"), "/v1/status", &[]).json();
    assert!(status["policy"]["reloadError"].as_str().unwrap().contains("team-3/limits.yaml:"));

    // The last good limits outlast further reloads.
    teams.write("team-8/limits.yaml", &policy(8, "50"));
    await_limit(&server, 8, 50);
    assert_eq!(spend(&server, 3, 0), [3, 1]);

    teams.write("team-3/limits.yaml", &policy(3, "10"));
    await_limit(&server, 3, 10);
    server.await_metric(LOADED, 1.0);
    assert_eq!(server.metric(BROKEN), 0.0);
}

#[test]
fn a_team_cannot_change_or_freeze_anothers_domain() {
    let teams = Teams::new();
    let server = teams.serve();
    teams.write(
        "a \"new\\\" team/limits.yaml",
        &policy(5, "1000").replace("key: k", "key: k\n  value: 1"),
    );
    server.await_metric(LOADED, 0.0);
    assert_eq!(spend(&server, 5, 0)[0], 3);
    let page = server.get("/metrics").body;
    let line = page.lines().find(|line| line.starts_with(BROKEN)).unwrap();
    assert!(line.ends_with(r#"/a \"new\\\" team/limits.yaml"} 1"#), "{line}");
    teams.write("team-5/limits.yaml", &policy(5, "4"));
    await_limit(&server, 5, 4);
}

#[test]
fn a_team_whose_directory_goes_is_not_unlimited_in_silence() {
    let teams = Teams::new();
    let server = teams.serve();
    let linked = teams.0.path().join("team-1");
    fs::rename(&linked, teams.0.path().join(".away")).unwrap();
    symlink("gone", &linked).unwrap();
    server.await_metric(&format!("{BROKEN}{{file={linked:?}}}"), 1.0);
    assert_eq!(spend(&server, 1, 0)[0], 3);
    fs::remove_dir_all(teams.0.path().join("team-2")).unwrap();
    assert_eq!(server.logged("no longer have any limit")[0]["domains"], "team-2");
}

#[test]
fn a_teams_user_sees_the_errors_in_its_own_directory() {
    let teams = Teams::new();
    let users = teams.write("users", "one read t1 domains=team-1\ntwo read t2 domains=team-2");
    let server = Penstock::serve(
        teams.0.path(),
        &["--recursive", "--admin-users-file", users.to_str().unwrap()],
    );
    teams.write("team-1/new.yaml", "domian: team-1");
    server.await_metric(LOADED, 0.0);
    let sees = |header: &[u8]| {
        client::get(server.address("admin"), "/v1/status", &[("authorization", header)])
            .body
            .contains("new.yaml")
    };
    assert!(sees(b"Bearer t1") && !sees(b"Bearer t2"));
}

#[test]
fn every_broken_file_is_reported_and_stops_a_start() {
    let teams = Teams::new();
    let (is_valid, summary) = teams.run("validate --recursive --strict");
    assert!(is_valid && summary.contains("20 rules"), "{summary}");
    teams.write("team-1/limits.yaml", &policy(1, "[3"));
    teams.write("team-2/limits.yaml", &policy(2, "three"));
    teams.write("team-4/more.yaml", &policy(5, "3"));
    for arguments in [
        "validate --recursive",
        "serve --grpc-addr=127.0.0.1:0 --http-addr= --admin-addr= --recursive --config",
    ] {
        let (succeeded, text) = teams.run(arguments);
        assert!(!succeeded);
        for file in ["team-1/limits.yaml:", "team-2/limits.yaml:4", "team-4/more.yaml:1"] {
            assert!(text.contains(file), "{arguments}: {text}");
        }
    }
}

#[test]
fn without_the_flag_a_policy_in_a_subdirectory_gets_a_warning() {
    let teams = Teams::new();
    let (is_valid, text) = teams.run("validate");
    assert!(!is_valid && text.contains("--recursive"), "{text}");
    teams.write("top.yaml", &policy(TEAMS, "3"));
    let (is_valid, text) = teams.run("validate");
    assert!(is_valid);
    assert_eq!(text.matches("not loaded without --recursive").count(), TEAMS, "{text}");
    let server = Penstock::serve(teams.0.path(), &[]);
    assert_eq!(server.logged("not loaded without --recursive").len(), TEAMS);
}

#[test]
fn a_teams_directory_may_be_a_mounted_config_map() {
    let teams = Teams::new();
    let mount = teams.0.path().join("mounted");
    let deliver = |version: &str, limit| {
        teams.write(&format!("mounted/{version}/limits.yaml"), &policy(TEAMS, limit));
        symlink(version, mount.join("..data_tmp")).unwrap();
        fs::rename(mount.join("..data_tmp"), mount.join("..data")).unwrap();
    };
    deliver("..first", "3");
    symlink("..data/limits.yaml", mount.join("limits.yaml")).unwrap();
    let server = teams.serve();
    assert_eq!(spend(&server, TEAMS, 1), [3, 2]);
    deliver("..second", "9");
    await_limit(&server, TEAMS, 9);
    assert_eq!(server.metric(LOADED), 1.0);
}
