//! The processes of one run, and what they have used.

use std::{fs, time::Duration};

use crate::{
    scenarios::{Scenario, Store},
    service::{Contender, Replica},
    support::{fleet::Cluster, postgres::Postgres, proxy::Proxy, redis::Redis},
};

pub struct Stage {
    pub replicas: Vec<Replica>,
    backend: Backend,
}

/// Running totals, over all replicas and all Redis servers.
pub struct Usage {
    pub server_micros: f64,
    pub redis_micros: f64,
    pub script_micros: f64,
    pub redis_commands: f64,
    /// PostgreSQL's transactions that have written something.
    pub commits: f64,
}

impl Stage {
    pub fn set(contender: &Contender, scenario: &Scenario) -> Self {
        let backend = match contender {
            Contender::Running { .. } => Backend::default(),
            _ => Backend::start(scenario.store),
        };
        Self { replicas: contender.start(scenario, &backend.url, &backend.nodes), backend }
    }

    pub fn redis_url(&self) -> &str {
        &self.backend.url
    }

    pub fn postgres(&self) -> Option<&Postgres> {
        self.backend.postgres.as_ref()
    }

    pub fn usage(&self) -> Usage {
        let of_replica = |replica: &Replica| replica.pid.map_or(f64::NAN, cpu_micros);
        Usage {
            server_micros: self.replicas.iter().map(of_replica).sum(),
            redis_micros: self.backend.nodes.iter().map(|node| cpu_micros(node.process.id())).sum(),
            script_micros: self.backend.nodes.iter().filter_map(script_micros).sum(),
            redis_commands: self.redis_total("total_commands_processed"),
            commits: self.postgres().map_or(0.0, |postgres| {
                postgres.run("SELECT pg_snapshot_xmax(pg_current_snapshot())").parse().unwrap()
            }),
        }
    }

    pub fn redis_total(&self, field: &str) -> f64 {
        self.backend.nodes.iter().map(|node| node.info::<f64>(field)).sum()
    }
}

/// The servers behind the service. The default is none, with an empty URL.
#[derive(Default)]
struct Backend {
    url: String,
    _proxy: Option<Proxy>,
    nodes: Vec<Redis>,
    postgres: Option<Postgres>,
}

impl Backend {
    fn start(store: Store) -> Self {
        match store {
            Store::Memory => Self::default(),
            Store::Redis => {
                let redis = Redis::start();
                Self { url: redis.url(), nodes: vec![redis], ..Self::default() }
            }
            Store::DistantRedis(millis) => {
                let redis = Redis::start();
                let proxy = Proxy::start(redis.port);
                proxy.delay(Duration::from_millis(millis));
                Self { url: proxy.url(), _proxy: Some(proxy), nodes: vec![redis], postgres: None }
            }
            Store::Cluster => {
                let cluster = Cluster::start();
                Self { url: cluster.url(), nodes: cluster.nodes, ..Self::default() }
            }
            Store::Postgres => {
                let postgres = Postgres::start();
                Self { url: postgres.url(), postgres: Some(postgres), ..Self::default() }
            }
        }
    }
}

/// By Redis's own count. None before the first script.
fn script_micros(node: &Redis) -> Option<f64> {
    let figures: String =
        node.run::<redis::InfoDict>("INFO commandstats").get("cmdstat_evalsha")?;
    figures.split(',').find_map(|figure| figure.strip_prefix("usec="))?.parse().ok()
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
