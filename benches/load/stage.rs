//! The processes of one run, and what they have used.

use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    process::Command,
    thread,
    time::Duration,
};

use tempfile::TempDir;

use crate::{
    scenarios::{Scenario, Store},
    support::{
        fleet::Cluster,
        penstock::Penstock,
        process::{Process, free_port},
        redis::Redis,
    },
};

pub enum Contender {
    Penstock,
    /// A command line, with `{port}`, `{spare_port}` and `{redis}` to fill in.
    Peer(String),
    /// Already running, with its process if that is known.
    Running(String, Option<u32>),
}

pub struct Stage {
    pub address: String,
    pub server: Option<u32>,
    pub penstock: Option<Penstock>,
    _peer: Option<Process>,
    pub redis: Vec<Redis>,
    _files: TempDir,
}

impl Stage {
    pub fn set(contender: &Contender, scenario: &Scenario) -> Self {
        let (redis, url) = match (contender, scenario.store) {
            (Contender::Running(..), _) | (_, Store::Memory) => (Vec::new(), String::new()),
            (_, Store::Cluster) => {
                let cluster = Cluster::start();
                let url = cluster.url();
                (cluster.nodes, url)
            }
            (_, store) => {
                let redis = Redis::start();
                let port =
                    if store == Store::DistantRedis { delay(redis.port) } else { redis.port };
                (vec![redis], format!("redis://127.0.0.1:{port}"))
            }
        };
        let files = TempDir::new().unwrap();
        let (mut penstock, mut peer) = (None, None);
        let (address, server) = match contender {
            Contender::Running(address, process) => (address.clone(), *process),
            Contender::Penstock => {
                let (config, threads) = (
                    files.path().join("policy.yaml"),
                    thread::available_parallelism().unwrap().to_string(),
                );
                fs::write(&config, scenario.policy()).unwrap();
                let usual = ["--redis", &url, "--threads", &threads, "--store-timeout", "250ms"];
                let own =
                    penstock.insert(Penstock::serve(&config, &[&usual, scenario.flags].concat()));
                (own.address("grpc").to_owned(), Some(own.process.id()))
            }
            Contender::Peer(line) => {
                let port = free_port();
                let line = line
                    .replace("{port}", &port.to_string())
                    .replace("{spare_port}", &free_port().to_string());
                let (line, address) = (line.replace("{redis}", &url), format!("127.0.0.1:{port}"));
                let mut command = Command::new("sh");
                let own = peer.insert(Process::spawn(
                    command.args(["-c", &format!("exec {line}")]),
                    &files.path().join("log"),
                ));
                own.wait_until(|_| TcpStream::connect(&address).ok());
                (address, Some(own.id()))
            }
        };
        Self { address, server, penstock, _peer: peer, redis, _files: files }
    }

    /// Microseconds of CPU in the server and in Redis, and Redis's commands.
    pub fn used(&self) -> [f64; 3] {
        let in_redis = self.redis.iter().map(|node| cpu_micros(node.process.id())).sum();
        [
            self.server.map_or(f64::NAN, cpu_micros),
            in_redis,
            self.redis_total("total_commands_processed"),
        ]
    }

    pub fn redis_total(&self, field: &str) -> f64 {
        self.redis.iter().map(|node| node.info::<f64>(field)).sum()
    }

    pub fn peak_megabytes(&self) -> Option<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.server?)).ok()?;
        let kibibytes: f64 =
            status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()?;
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

/// A relay that holds each direction up for a millisecond.
fn delay(target: u16) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let relay = |mut from: TcpStream, mut to: TcpStream| {
        let mut buffer = vec![0; 1 << 16];
        to.set_nodelay(true).ok();
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            thread::sleep(Duration::from_millis(1));
            to.write_all(&buffer[..length]).ok();
        }
    };
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(("127.0.0.1", target)) else { return };
            for (from, to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                thread::spawn(move || relay(from, to));
            }
        }
    });
    port
}
