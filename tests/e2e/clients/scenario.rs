//! Runs the scenarios of `clients/scenarios`, whose README describes the steps.

mod stage;

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
};

use serde::Deserialize;
use serde_json::{Map, Value as Json, json};

use self::stage::Stage;
pub use self::stage::Stores;
use super::driver::Driver;
use crate::support::{
    client,
    load::pass_seconds,
    process::{NEVER, PATIENCE, Signal, connect, now},
    project,
};

type Step = Map<String, Json>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Scenario {
    name: String,
    #[serde(default)]
    flags: Vec<String>,
    tries: Option<usize>,
    steps: Vec<Step>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Steps {
    All,
    /// For a client that cannot be cancelled and has no middleware.
    Blocking,
}

/// Each scenario gets a new driver. `SCENARIO` picks those whose names hold some text.
pub fn run_all(stores: &Stores, steps: Steps, start: impl Fn() -> Box<dyn Driver>) {
    let read = |file| -> Vec<Scenario> {
        let text = fs::read_to_string(project(&format!("clients/scenarios/{file}.yaml"))).unwrap();
        serde_yaml::from_str(&text).unwrap()
    };
    let wanted = std::env::var("SCENARIO").unwrap_or_default();
    let is_due = |scenario: &Scenario| {
        let is_blocking = |step: &Step| !step.contains_key("start") && !step.contains_key("serve");
        scenario.name.contains(&wanted)
            && (steps == Steps::All || scenario.steps.iter().all(is_blocking))
    };
    let mut failures = Vec::new();
    for scenario in
        ["checks", "reservations", "middleware"].into_iter().flat_map(read).filter(is_due)
    {
        let attempt = || Run::of(&scenario, stores, start());
        let result = (1..scenario.tries.unwrap_or(1))
            .fold(attempt(), |result, _| result.or_else(|_| attempt()));
        failures.extend(result.err().map(|failure| format!("{}: {failure}", scenario.name)));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

struct Run<'a> {
    driver: Box<dyn Driver>,
    stage: Stage<'a>,
    /// The driver's HTTP server, and an open connection to it.
    app: String,
    stream: Option<TcpStream>,
    /// What the client's log must not show.
    secrets: Vec<String>,
    replicas_connected: usize,
}

impl<'a> Run<'a> {
    fn of(
        scenario: &'a Scenario,
        stores: &'a Stores,
        driver: Box<dyn Driver>,
    ) -> Result<(), String> {
        let stage = Stage::new(stores, &scenario.flags);
        let secrets = vec![stage.owner.clone()];
        let mut run = Self {
            driver,
            stage,
            app: String::new(),
            stream: None,
            secrets,
            replicas_connected: 0,
        };
        let mut result = scenario.steps.iter().try_for_each(|step| run.take(step).map(drop));
        let log = run.driver.log();
        if run.secrets.iter().any(|secret| log.contains(secret)) {
            result = result.and(Err("the log shows a secret".into()));
        }
        result.and(run.stage.check_all_lost()).map_err(|failure| format!("{failure}\n{log:.2000}"))
    }

    fn take(&mut self, step: &Step) -> Result<Json, String> {
        let (name, arguments) = step.iter().find(|(name, _)| *name != "expect").unwrap();
        let answer = self.answer(name, arguments)?;
        let expected = step.get("expect").cloned().unwrap_or(json!({}));
        match matches(&answer, &expected) && answer["error"] == expected["error"] {
            true => Ok(answer),
            false => Err(format!("{name} {arguments} answered {answer}, and not {expected}")),
        }
    }

    fn answer(&mut self, name: &str, arguments: &Json) -> Result<Json, String> {
        let text = arguments.as_str().unwrap_or_default();
        match name {
            "repeat" => return self.repeat(arguments),
            "get" => return Ok(self.get(text)),
            "open" => {
                let stream = self.stream.insert(connect(&self.app));
                write!(stream, "GET {text} HTTP/1.1\r\nHost: app\r\n\r\n").unwrap();
                stream.read_exact(&mut [0; 12]).unwrap();
            }
            "hang_up" => self.stream = None,
            "used" | "limit" => {
                self.await_figures(arguments, |run, key| run.stage.figure(key, name))?
            }
            "logged" => self.await_figures(arguments, |run, text| {
                run.driver.log().matches(text).count() as u64
            })?,
            "lose" => self.stage.lose(arguments.as_u64().unwrap())?,
            "kill" => self.stage.kill(text),
            "freeze" => self.stage.signal(text, Signal::STOP),
            "thaw" => self.stage.signal(text, Signal::CONT),
            "pause_redis" => self.stage.pause_redis(arguments.as_f64().unwrap()),
            "wait" => pass_seconds(arguments.as_f64().unwrap()),
            _ => return Ok(self.ask_client(name, arguments)),
        }
        Ok(json!({}))
    }

    fn ask_client(&mut self, name: &str, given: &Json) -> Json {
        let never = NEVER.as_secs();
        let mut arguments = match name {
            "connect" => {
                json!({ "when_away": "closed", "timeout": never, "settle_timeout": never })
            }
            _ => json!({ "domain": "test", "value": self.stage.owner, "patience": 0 }),
        };
        for (key, value) in given.as_object().into_iter().flatten() {
            arguments[key] = match &**key {
                "to" => value
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(|to| self.stage.address(to.as_str().unwrap()))
                    .collect(),
                "tls" => self.stage.stores.client_tls(),
                "call" => value.as_str().unwrap().split(' ').map(descriptor).collect(),
                _ => value.clone(),
            };
        }
        self.replicas_connected = given["to"].as_array().map_or(self.replicas_connected, Vec::len);
        let answer = self.driver.ask(name, arguments);
        self.secrets.extend(answer["id"].as_str().filter(|id| !id.is_empty()).map(String::from));
        answer["address"].as_str().inspect(|&address| self.app = address.into());
        answer
    }

    fn repeat(&mut self, arguments: &Json) -> Result<Json, String> {
        let (started, mut attempts) = (now(), 0);
        for _ in 0..arguments["times"].as_u64().unwrap() {
            for step in arguments["steps"].as_array().unwrap() {
                attempts += self.take(step.as_object().unwrap())?["attempts"].as_i64().unwrap_or(0);
            }
        }
        let seconds = started.elapsed().as_secs_f64();
        // An open breaker lets one attempt through each second, and its rest began a little earlier.
        let let_through = self.replicas_connected as i64 * (seconds + 0.5) as i64;
        Ok(
            json!({ "attempts": attempts, "seconds": seconds, "attempts_less_seconds": attempts - let_through }),
        )
    }

    fn get(&self, path: &str) -> Json {
        let reply = client::get(&self.app, path, &[]);
        let mut answer: Json = reply
            .headers
            .iter()
            .map(|(name, value)| (name.as_str(), value.to_str().unwrap()))
            .collect();
        answer["status"] = reply.status.into();
        answer["body"] = serde_json::from_str(&reply.body).unwrap_or(reply.body.into());
        answer
    }

    fn await_figures(
        &mut self,
        expected: &Json,
        read: impl Fn(&mut Self, &str) -> u64,
    ) -> Result<(), String> {
        let started = now();
        loop {
            let found: Json =
                expected.as_object().unwrap().keys().map(|key| (key, read(self, key))).collect();
            if found == *expected {
                return Ok(());
            } else if started.elapsed() > PATIENCE {
                return Err(format!("found {found}, and not {expected}"));
            }
            pass_seconds(0.02);
        }
    }
}

fn descriptor(text: &str) -> Json {
    let (key, cost) = text.split_once('*').unwrap_or((text, "1"));
    json!({ "key": key, "cost": cost.parse::<u64>().unwrap() })
}

fn matches(found: &Json, expected: &Json) -> bool {
    match expected.as_object() {
        Some(range) if range.contains_key("from") || range.contains_key("to") => {
            let number = found.as_f64().or_else(|| found.as_str()?.parse().ok());
            let [from, to] = [("from", f64::MIN), ("to", f64::MAX)]
                .map(|(end, open)| expected[end].as_f64().unwrap_or(open));
            number.is_some_and(|number| (from..=to).contains(&number))
        }
        Some(fields) => fields.iter().all(|(name, expected)| matches(&found[name], expected)),
        None => found == expected,
    }
}
