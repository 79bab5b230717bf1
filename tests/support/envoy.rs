//! A real Envoy, running a configuration from deploy/ on other ports.

use std::{fs, process::Command};

use regex::Regex;
use serde_json::json;
use tempfile::TempDir;

use super::{
    client::{self, Reply},
    process::{NEVER, Process, eventually, free_port, is_strict, program, replace_file},
    project,
    upstream::Upstream,
};

pub fn command() -> Command {
    program("ENVOY", "envoy")
}

pub struct Envoy {
    pub process: Process,
    pub address: String,
    admin: String,
    files: TempDir,
}

impl Envoy {
    pub fn start(file: &str, penstock: u16, upstream: &Upstream) -> Self {
        Self::start_edited(file, penstock, upstream, |config| config)
    }

    pub fn start_edited(
        file: &str,
        penstock: u16,
        upstream: &Upstream,
        edit: impl FnOnce(String) -> String,
    ) -> Self {
        Self::launch(file, penstock, upstream, |config| without_timeouts(&edit(config)))
    }

    /// If [`is_strict`], it keeps the file's 20 ms for Penstock's answer.
    pub fn start_timed(file: &str, penstock: u16, upstream: &Upstream) -> Self {
        let edit = |config: String| if is_strict() { config } else { without_timeouts(&config) };
        Self::launch(file, penstock, upstream, edit)
    }

    /// It keeps the file's 20 ms for Penstock's answer, and gives 500 when they pass. So a request
    /// is served only if Penstock has admitted it, however slow the machine.
    pub fn start_hurried(penstock: u16, upstream: &Upstream) -> Self {
        Self::launch("envoy.yaml", penstock, upstream, |config| {
            without_timeouts(&config.replace("timeout: 0.02s", "HURRIED"))
                .replace("HURRIED", "timeout: 0.02s")
                .replace("failure_mode_deny: false", "failure_mode_deny: true")
                .replace("domain: api", "domain: test")
        })
    }

    /// Its replicas are the ports last given, as a control plane would tell it. A call that fails is a 500.
    pub fn with_endpoints(ports: &[u16], upstream: &Upstream) -> Self {
        Self::from_file_with_endpoints("envoy.yaml", ports, upstream)
    }

    pub fn from_file_with_endpoints(file: &str, ports: &[u16], upstream: &Upstream) -> Self {
        let envoy = Self::launch(file, 0, upstream, |config| {
            let cluster = Regex::new(
                r"(?s)type: STRICT_DNS.*?( +typed_extension.*?) +load_assignment.*?8081.*?\n",
            )
            .unwrap();
            let from_a_file = "type: EDS
      connect_timeout: 1s
      eds_cluster_config: { eds_config: { path_config_source: { path: ./endpoints.json } } }
$1";
            let config =
                cluster.replace(&config, from_a_file) + "\nnode: { id: test, cluster: test }";
            without_timeouts(&config.replace("failure_mode_deny: false", "failure_mode_deny: true"))
        });
        envoy.set_endpoints(ports);
        envoy
    }

    pub fn set_endpoints(&self, ports: &[u16]) {
        replace_file(self.files.path().join("endpoints.json"), endpoints(ports));
        eventually("Envoy has the endpoints", || {
            let page = client::get(&self.admin, "/clusters", &[]).body;
            let hosts = page
                .lines()
                .filter(|line| line.starts_with("penstock::") && line.contains("::weight::"));
            let has = |port| page.contains(&format!("penstock::127.0.0.1:{port}::"));
            (hosts.count() == ports.len() && ports.iter().all(has)).then_some(())
        });
    }

    fn launch(
        file: &str,
        penstock: u16,
        upstream: &Upstream,
        edit: impl FnOnce(String) -> String,
    ) -> Self {
        let port = free_port();
        let mut config = edit(fs::read_to_string(project("deploy").join(file)).unwrap());
        for (usual, own) in [(10000, port), (8081, penstock), (9000, upstream.port)] {
            config =
                config.replace(&format!("port_value: {usual} "), &format!("port_value: {own} "));
        }
        Self::run(&config, port)
    }

    /// `config` has a listener on `port`.
    pub fn run(config: &str, port: u16) -> Self {
        let (files, admin_port) = (TempDir::new().unwrap(), free_port());
        let admin =
            format!("{{ socket_address: {{ address: 127.0.0.1, port_value: {admin_port} }} }}");
        let config = format!("{config}\nadmin: {{ address: {admin} }}\n");
        fs::write(files.path().join("envoy.yaml"), config).unwrap();
        fs::write(files.path().join("endpoints.json"), endpoints(&[])).unwrap();
        let mut command = command();
        command.current_dir(files.path()).args(["-c", "envoy.yaml", "--disable-hot-restart"]);
        command.args(["--concurrency", "1", "--file-flush-interval-msec", "10"]);
        let mut process = Process::spawn(&mut command, &files.path().join("envoy.log"));
        let admin = format!("127.0.0.1:{admin_port}");
        process.wait_until(|_| std::net::TcpStream::connect(&admin).ok());
        process.wait_until(|_| (client::get(&admin, "/ready", &[]).status == 200).then_some(()));
        Self { process, address: format!("127.0.0.1:{port}"), admin, files }
    }

    /// Whether the replica on this port passes Envoy's health checks.
    pub fn finds_healthy(&self, port: u16) -> bool {
        let line = format!("penstock::127.0.0.1:{port}::health_flags::healthy");
        client::get(&self.admin, "/clusters", &[]).body.contains(&line)
    }

    /// One of Envoy's own counters.
    pub fn counter(&self, name: &str) -> u64 {
        let page = client::get(&self.admin, &format!("/stats?filter={name}$"), &[]).body;
        page.trim().rsplit(' ').next().unwrap().parse().unwrap()
    }

    pub fn get(&self, path: &str, headers: &[(&str, &[u8])]) -> Reply {
        client::get(&self.address, path, headers)
    }
}

fn endpoints(ports: &[u16]) -> String {
    let endpoint = |port| json!({ "endpoint": { "address": { "socket_address": { "address": "127.0.0.1", "port_value": port } } } });
    let assignment = json!({
        "@type": "type.googleapis.com/envoy.config.endpoint.v3.ClusterLoadAssignment",
        "cluster_name": "penstock",
        "endpoints": [{ "lb_endpoints": ports.iter().map(endpoint).collect::<Vec<_>>() }],
    });
    json!({ "resources": [assignment] }).to_string()
}

/// On a busy machine a timeout would let a request through uncounted, or fail a health check.
pub fn without_timeouts(config: &str) -> String {
    let never = format!("timeout: {}s", NEVER.as_secs());
    if is_strict() {
        return config.replace("timeout: 0.02s", &never);
    }
    Regex::new(r"timeout: [\d.]+s")
        .unwrap()
        .replace_all(config, &never)
        .replace("route: { cluster: service }", &format!("route: {{ cluster: service, {never} }}"))
        .replace("type: STRICT_DNS", &format!("type: STRICT_DNS\n      connect_{never}"))
}
