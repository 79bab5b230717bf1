//! The contenders, and one replica of each.

use std::{
    fs,
    net::TcpStream,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use serde_json::json;
use tempfile::TempDir;

use crate::{
    scenarios::{Scenario, Store, TOKEN},
    support::{
        drop_in::{DropIn, Launch},
        penstock::{self, Penstock},
        process::{Process, Signal, free_port},
        redis::Redis,
    },
};

pub enum Contender {
    /// This build.
    Penstock,
    /// This build, with a number of threads that are always active.
    FixedThreads { count: String },
    /// This build, in the place of envoyproxy/ratelimit.
    DropIn,
    /// Another build of Penstock.
    Baseline { binary: PathBuf },
    /// A command line, with the words in braces to fill in.
    Peer { command: String },
    /// A service that is already running, with its process if that is known.
    Running { address: String, pid: Option<u32> },
    /// No service: see `plain_script.rs`.
    PlainScript,
    /// No service: see `pgbench.rs`.
    PlainUpdate,
}

impl Contender {
    pub fn name(&self) -> String {
        let name = match self {
            Self::FixedThreads { count } => return format!("--threads {count}"),
            Self::Penstock => "Penstock",
            Self::DropIn => "drop-in",
            Self::Baseline { .. } => "baseline",
            Self::Peer { command } => {
                let program = command.split(' ').find(|word| *word != "env" && !word.contains('='));
                program.and_then(|path| Path::new(path).file_name()?.to_str()).unwrap_or("peer")
            }
            Self::Running { .. } => "service",
            Self::PlainScript => "plain script",
            Self::PlainUpdate => "pgbench",
        };
        name.to_owned()
    }

    pub fn can_run(&self, scenario: &Scenario) -> bool {
        match self {
            Self::Penstock | Self::FixedThreads { .. } | Self::Baseline { .. } => true,
            Self::PlainUpdate => {
                scenario.store == Store::Postgres && scenario.replicas == 1 && !scenario.has_credit
            }
            Self::DropIn | Self::Peer { .. } | Self::Running { .. } => scenario.for_peers,
            Self::PlainScript => scenario.for_plain_script,
        }
    }

    pub fn start(&self, scenario: &Scenario, url: &str, nodes: &[Redis]) -> Vec<Replica> {
        let all = |start: &dyn Fn() -> Replica| (0..scenario.replicas).map(|_| start()).collect();
        match self {
            Self::Penstock => all(&|| Replica::penstock(penstock::command(), scenario, url, &[])),
            Self::FixedThreads { count } => all(&|| {
                Replica::penstock(
                    penstock::command(),
                    scenario,
                    url,
                    &["--threads", count, "--min-threads", count],
                )
            }),
            Self::DropIn => all(&|| Replica::drop_in(&nodes[0], url)),
            Self::Baseline { binary } => {
                all(&|| Replica::penstock(penstock::command_for(binary), scenario, url, &[]))
            }
            Self::Peer { command } => all(&|| Replica::peer(command, url)),
            Self::Running { address, pid } => {
                vec![Replica { address: address.clone(), pid: *pid, ..Replica::default() }]
            }
            Self::PlainScript | Self::PlainUpdate => Vec::new(),
        }
    }
}

#[derive(Default)]
pub struct Replica {
    pub address: String,
    pub pid: Option<u32>,
    penstock: Option<Penstock>,
    drop_in: Option<DropIn>,
    _peer: Option<Process>,
    _files: Option<TempDir>,
}

impl Replica {
    fn penstock(mut command: Command, scenario: &Scenario, url: &str, flags: &[&str]) -> Self {
        let files = TempDir::new().unwrap();
        let config = files.path().join("policy.yaml");
        fs::write(&config, scenario.policy()).unwrap();
        if scenario.authorises {
            fs::write(files.path().join("token"), TOKEN).unwrap();
            fs::write(files.path().join("callers"), Scenario::callers()).unwrap();
            command.env("PENSTOCK_CALLERS_FILE", files.path().join("callers"));
        }
        // The server's defaults, in place of the tests'.
        let cores = thread::available_parallelism().unwrap().to_string();
        command.envs([("PENSTOCK_THREADS", &*cores), ("PENSTOCK_MIN_THREADS", "1")]);
        let store = match scenario.store {
            Store::Postgres => format!("--store=default={url}"),
            _ => format!("--redis={url}"),
        };
        let usual = [&store, "--store-timeout", "250ms"];
        let penstock =
            Penstock::serve_with(command, &config, &[&usual, scenario.flags, flags].concat());
        Self {
            address: penstock.address("grpc").to_owned(),
            pid: Some(penstock.process.id()),
            penstock: Some(penstock),
            _files: Some(files),
            ..Self::default()
        }
    }

    fn drop_in(redis: &Redis, url: &str) -> Self {
        let launch = Launch::new(redis, &format!("REDIS_URL={}", address_in(url)));
        launch.write("data/ratelimit/config/policy.yaml", &Scenario::classic_policy());
        let drop_in = launch.start();
        Self {
            address: format!("127.0.0.1:{}", drop_in.launch.port("GRPC_PORT")),
            pid: Some(drop_in.process.id()),
            drop_in: Some(drop_in),
            ..Self::default()
        }
    }

    fn peer(command: &str, url: &str) -> Self {
        let (files, port) = (TempDir::new().unwrap(), free_port());
        let address = format!("127.0.0.1:{port}");
        let mut command = command
            .replace("{port}", &port.to_string())
            .replace("{redis}", url)
            .replace("{redis_address}", address_in(url));
        while command.contains("{spare_port}") {
            command = command.replacen("{spare_port}", &free_port().to_string(), 1);
        }
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("exec {command}")]);
        let mut peer = Process::spawn(&mut shell, &files.path().join("log"));
        peer.wait_until(|_| TcpStream::connect(&address).ok());
        let pid = Some(peer.id());
        Self { address, pid, _peer: Some(peer), _files: Some(files), ..Self::default() }
    }

    /// Lets Penstock exit by itself, which is when an instrumented build writes its profile.
    pub fn stop(&mut self) {
        if let Some(penstock) = &mut self.penstock {
            penstock.stop();
        }
        if let Some(DropIn { process, .. }) = &mut self.drop_in {
            process.signal(Signal::TERM);
            process.wait();
        }
    }

    pub fn http_address(&self) -> Option<&str> {
        self.penstock.as_ref().map(|own| own.address("http"))
    }

    pub fn grant_credit(&self, users: impl Iterator<Item = String>) {
        let url = format!("http://{}/v1/grants", self.penstock.as_ref().unwrap().address("admin"));
        let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
        for user in users {
            let entries = [json!({ "key": "user", "value": user })];
            let body = json!({ "domain": "bench", "entries": entries, "amount": 1_000_000_000, "expires": "never" });
            agent.post(&url).send(body.to_string()).unwrap().body_mut().read_to_vec().unwrap();
        }
    }

    /// Only Penstock reports these.
    pub fn store_failures(&self) -> f64 {
        self.penstock.as_ref().map_or(0.0, |own| own.metric("penstock_store_failures_total"))
    }

    pub fn has_settled_all(&self) -> bool {
        self.penstock.as_ref().is_some_and(|own| {
            let settled = own.metric(r#"penstock_settles_total{result="settled"}"#);
            settled > 0.0 && settled == own.metric("penstock_settles_total")
        })
    }

    pub fn peak_megabytes(&self) -> Option<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid?)).ok()?;
        let (_, rest) = status.split_once("VmHWM:")?;
        let kibibytes: f64 = rest.split_whitespace().next()?.parse().ok()?;
        Some(kibibytes * 1024.0 / 1e6)
    }
}

fn address_in(redis_url: &str) -> &str {
    redis_url.trim_start_matches("redis://")
}
