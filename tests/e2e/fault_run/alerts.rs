//! Has promtool evaluate the shipped alerts' conditions on what the replicas' metrics showed.

use std::{collections::HashMap, fs, process::Command};

use serde_json::{Value as Json, json};

use crate::support::{process::output_of, project};

/// Longer than any alert looks back.
const QUIET_MINUTES: usize = 20;

/// One replica's metrics pages, as a round began and as it ended.
#[derive(Clone)]
pub struct Scrapes {
    pub replica: String,
    pub first: String,
    pub last: String,
}

/// A claim that, for these replicas, the condition of at least one of these alerts held.
pub struct Claim<'a> {
    pub replicas: &'a [Scrapes],
    pub alerts: &'a [&'a str],
}

fn series(page: &str) -> HashMap<&str, &str> {
    page.lines()
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| line.rsplit_once(' '))
        .collect()
}

impl Scrapes {
    pub fn increase(&self, name: &str) -> u64 {
        let value = |page| series(page).get(name).map_or(0, |text| text.parse().unwrap());
        value(&self.last) - value(&self.first)
    }

    /// The round comes after a quiet stretch, so that no earlier round can raise an alert for it.
    fn input_series(&self, condition: &str) -> Vec<Json> {
        let first = series(&self.first);
        let input = |(series, last): (&str, &str)| {
            let (name, labels) = series.split_once('{').unwrap_or((series, "}"));
            let quiet = match first.get(series) {
                Some(value) => format!("{value}x{}", QUIET_MINUTES - 1),
                None => format!("_x{QUIET_MINUTES}"),
            };
            let series = format!("{name}{{instance={:?},{labels}", self.replica);
            let input = json!({ "series": series, "values": format!("{quiet} {last}") });
            condition.contains(name).then_some(input)
        };
        series(&self.last).into_iter().filter_map(input).collect()
    }
}

pub fn assert_held(claims: &[Claim]) {
    if claims.is_empty() {
        return;
    }
    let shipped = fs::read_to_string(project("deploy/prometheus/alerts.yaml")).unwrap();
    let shipped: Json = serde_yaml::from_str(&shipped).unwrap();
    let condition_of = |alert: &&str| {
        let mut rules = shipped["groups"][0]["rules"].as_array().unwrap().iter();
        format!(
            "({})",
            rules.find(|rule| rule["alert"] == *alert).unwrap()["expr"].as_str().unwrap()
        )
    };
    let test = |claim: &Claim| {
        let condition = claim.alerts.iter().map(condition_of).collect::<Vec<_>>().join(" or ");
        let input = claim.replicas.iter().flat_map(|replica| replica.input_series(&condition));
        json!({
            "interval": "1m",
            "input_series": input.collect::<Json>(),
            "promql_expr_test": [{
                "expr": format!("group({condition})"),
                "eval_time": format!("{QUIET_MINUTES}m"),
                "exp_samples": [{ "labels": "{}", "value": 1 }],
            }],
        })
    };
    let tests = json!({ "tests": claims.iter().map(test).collect::<Json>() });
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, tests.to_string()).unwrap();
    let output = output_of(Command::new("promtool").args(["test", "rules"]).arg(file.path()));
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success(),
        "a limit was not enforced, and no alert saw it:\n{said}\n{tests}"
    );
}
