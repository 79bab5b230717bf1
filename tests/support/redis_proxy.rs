//! One address in front of Redis servers: Envoy's Redis proxy, twemproxy, or a cluster of one shard.

use std::{any::Any, fs, net::TcpStream};

use tempfile::TempDir;

use super::{
    envoy::Envoy,
    process::{NEVER, Process, eventually, free_port, program},
    redis::Redis,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tags {
    Honoured,
    Ignored,
}

pub struct RedisProxy {
    pub servers: Vec<Redis>,
    pub address: String,
    _running: Box<dyn Any>,
}

impl RedisProxy {
    pub fn envoy(servers: usize, tags: Tags) -> Self {
        let (servers, port) = (start_servers(servers), free_port());
        let socket =
            |port| format!("{{ socket_address: {{ address: 127.0.0.1, port_value: {port} }} }}");
        let endpoint =
            |server: &Redis| format!("{{ endpoint: {{ address: {} }} }}", socket(server.port));
        let config = format!(
            r#"
static_resources:
  listeners:
    - address: {listener}
      filter_chains:
        - filters:
            - name: envoy.filters.network.redis_proxy
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.redis_proxy.v3.RedisProxy
                stat_prefix: redis
                settings: {{ op_timeout: {never}s, enable_hashtagging: {hashtagging} }}
                prefix_routes: {{ catch_all_route: {{ cluster: redis }} }}
  clusters:
    - name: redis
      connect_timeout: {never}s
      lb_policy: MAGLEV
      load_assignment: {{ cluster_name: redis, endpoints: [{{ lb_endpoints: [{endpoints}] }}] }}"#,
            listener = socket(port),
            never = NEVER.as_secs(),
            hashtagging = tags == Tags::Honoured,
            endpoints = servers.iter().map(endpoint).collect::<Vec<_>>().join(", "),
        );
        let envoy = Envoy::run(&config, port);
        Self { servers, address: envoy.address.clone(), _running: Box::new(envoy) }
    }

    pub fn twemproxy(servers: usize, tags: Tags) -> Self {
        let (servers, files) = (start_servers(servers), TempDir::new().unwrap());
        let address = format!("127.0.0.1:{}", free_port());
        let mut config = format!("pool:\n  listen: {address}\n  redis: true\n  hash: murmur\n");
        if tags == Tags::Honoured {
            config += "  hash_tag: \"{}\"\n";
        }
        config += "  auto_eject_hosts: false\n  servers:\n";
        for (number, server) in servers.iter().enumerate() {
            config += &format!("    - {}:1 server{number}\n", server.address());
        }
        fs::write(files.path().join("pool.yml"), config).unwrap();
        let mut command = program("NUTCRACKER", "nutcracker");
        command.current_dir(files.path()).args(["--conf-file=pool.yml", "--stats-addr=127.0.0.1"]);
        command.arg(format!("--stats-port={}", free_port()));
        let mut process = Process::spawn(&mut command, &files.path().join("nutcracker.log"));
        process.wait_until(|_| TcpStream::connect(&address).ok());
        Self { servers, address, _running: Box::new((process, files)) }
    }

    /// It answers `CROSSSLOT`, as serverless caches do.
    pub fn one_shard_cluster() -> Self {
        let node = Redis::start_on(free_port(), &["cluster-enabled yes"]);
        let slots: Vec<_> = (0..16384).map(|slot| slot.to_string()).collect();
        node.run::<()>(&format!("CLUSTER ADDSLOTS {}", slots.join(" ")));
        eventually("the cluster is up", || node.run::<String>("CLUSTER INFO").find("state:ok"));
        Self { address: node.address(), servers: vec![node], _running: Box::new(()) }
    }

    pub fn url(&self, scheme: &str) -> String {
        format!("{scheme}://{}", self.address)
    }

    /// Reads a counter as the Go service would find it.
    pub fn get(&self, key: &str) -> Option<u64> {
        use std::io::{BufRead, BufReader, Write};
        // By hand, since a client's greeting has commands on which twemproxy hangs up.
        let mut stream = super::process::connect(&self.address);
        write!(stream, "*2\r\n$3\r\nGET\r\n${}\r\n{key}\r\n", key.len()).unwrap();
        let mut lines = BufReader::new(stream).lines().map(Result::unwrap);
        lines.next().filter(|length| length != "$-1")?;
        lines.next()?.parse().ok()
    }
}

fn start_servers(count: usize) -> Vec<Redis> {
    (0..count).map(|_| Redis::start()).collect()
}
