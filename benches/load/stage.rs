//! The processes of one run, and what they have used.

use std::{fs, net::TcpStream, path::PathBuf, process::Command, thread, time::Duration};

use tempfile::TempDir;

use crate::{
    scenarios::{Scenario, Store},
    support::{
        fleet::Cluster,
        penstock::{self, Penstock},
        process::{Process, free_port},
        proxy::Proxy,
        redis::Redis,
    },
};

const DISTANT_ROUND_TRIP: Duration = Duration::from_millis(2);

pub enum Contender {
    /// This build.
    Penstock,
    /// Another build of Penstock.
    Baseline { binary: PathBuf },
    /// A command line, with `{port}`, `{spare_port}` and `{redis}` to fill in.
    Peer { command: String },
    /// A service that is already running, with its process if that is known.
    Running { address: String, pid: Option<u32> },
}

impl Contender {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Penstock => "Penstock",
            Self::Baseline { .. } => "baseline",
            Self::Peer { .. } => "peer",
            Self::Running { .. } => "service",
        }
    }

    pub fn can_run(&self, scenario: &Scenario) -> bool {
        scenario.for_peers || matches!(self, Self::Penstock | Self::Baseline { .. })
    }
}

pub struct Stage {
    pub service: Service,
    backend: Backend,
}

/// Running totals of CPU time and of commands.
pub struct Usage {
    pub server_micros: f64,
    pub redis_micros: f64,
    pub redis_commands: f64,
}

impl Stage {
    pub fn set(contender: &Contender, scenario: &Scenario) -> Self {
        let backend = match contender {
            Contender::Running { .. } => Backend::default(),
            _ => Backend::start(scenario.store),
        };
        let service = match contender {
            Contender::Penstock => Service::penstock(penstock::command(), scenario, &backend.url),
            Contender::Baseline { binary } => {
                Service::penstock(penstock::command_for(binary), scenario, &backend.url)
            }
            Contender::Peer { command } => Service::peer(command, &backend.url),
            Contender::Running { address, pid } => {
                Service { address: address.clone(), pid: *pid, ..Service::default() }
            }
        };
        Self { service, backend }
    }

    pub fn usage(&self) -> Usage {
        Usage {
            server_micros: self.service.pid.map_or(f64::NAN, cpu_micros),
            redis_micros: self.backend.nodes.iter().map(|node| cpu_micros(node.process.id())).sum(),
            redis_commands: self.redis_total("total_commands_processed"),
        }
    }

    pub fn redis_total(&self, field: &str) -> f64 {
        self.backend.nodes.iter().map(|node| node.info::<f64>(field)).sum()
    }
}

/// The Redis servers behind the service. The default is none, with an empty URL.
#[derive(Default)]
struct Backend {
    url: String,
    _proxy: Option<Proxy>,
    nodes: Vec<Redis>,
}

impl Backend {
    fn start(store: Store) -> Self {
        match store {
            Store::Memory => Self::default(),
            Store::Redis => {
                let redis = Redis::start();
                Self { url: redis.url(), _proxy: None, nodes: vec![redis] }
            }
            Store::DistantRedis => {
                let redis = Redis::start();
                let proxy = Proxy::start(redis.port);
                proxy.delay(DISTANT_ROUND_TRIP);
                Self { url: proxy.url(), _proxy: Some(proxy), nodes: vec![redis] }
            }
            Store::Cluster => {
                let cluster = Cluster::start();
                Self { url: cluster.url(), _proxy: None, nodes: cluster.nodes }
            }
        }
    }
}

/// What takes the load.
#[derive(Default)]
pub struct Service {
    pub address: String,
    pid: Option<u32>,
    penstock: Option<Penstock>,
    _peer: Option<Process>,
    _files: Option<TempDir>,
}

impl Service {
    fn penstock(command: Command, scenario: &Scenario, redis_url: &str) -> Self {
        let files = TempDir::new().unwrap();
        let config = files.path().join("policy.yaml");
        fs::write(&config, scenario.policy()).unwrap();
        let threads = thread::available_parallelism().unwrap().to_string();
        let usual = ["--redis", redis_url, "--threads", &threads, "--store-timeout", "250ms"];
        let penstock = Penstock::serve_with(command, &config, &[&usual, scenario.flags].concat());
        Self {
            address: penstock.address("grpc").to_owned(),
            pid: Some(penstock.process.id()),
            penstock: Some(penstock),
            _peer: None,
            _files: Some(files),
        }
    }

    fn peer(command: &str, redis_url: &str) -> Self {
        let files = TempDir::new().unwrap();
        let port = free_port();
        let address = format!("127.0.0.1:{port}");
        let command = command
            .replace("{port}", &port.to_string())
            .replace("{spare_port}", &free_port().to_string())
            .replace("{redis}", redis_url);
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("exec {command}")]);
        let mut peer = Process::spawn(&mut shell, &files.path().join("log"));
        peer.wait_until(|_| TcpStream::connect(&address).ok());
        Self {
            address,
            pid: Some(peer.id()),
            penstock: None,
            _peer: Some(peer),
            _files: Some(files),
        }
    }

    /// Only Penstock reports these.
    pub fn store_failures(&self) -> f64 {
        self.penstock.as_ref().map_or(0.0, |own| own.metric("penstock_store_failures_total"))
    }

    pub fn peak_megabytes(&self) -> Option<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid?)).ok()?;
        let (_, rest) = status.split_once("VmHWM:")?;
        let kibibytes: f64 = rest.split_whitespace().next()?.parse().ok()?;
        Some(kibibytes * 1024.0 / 1e6)
    }
}

/// Over all its threads, which Linux counts in nanoseconds.
fn cpu_micros(process: u32) -> f64 {
    let threads = fs::read_dir(format!("/proc/{process}/task")).unwrap();
    let nanos = threads.filter_map(|thread| {
        fs::read_to_string(thread.ok()?.path().join("schedstat"))
            .ok()?
            .split(' ')
            .next()?
            .parse::<f64>()
            .ok()
    });
    nanos.sum::<f64>() / 1e3
}
