//! The binary under the name `ratelimit`.

use std::{collections::BTreeMap, fs, net::TcpStream, os::unix::fs::symlink, process::Command};

use tempfile::TempDir;

use super::{
    client::{self, Grpc, Reply},
    penstock::{self, policy},
    process::{NEVER, Process, free_port, span_text},
    redis::Redis,
    windows::keep_clear_of_midnight,
};

pub struct Launch {
    pub files: TempDir,
    variables: BTreeMap<String, String>,
}

impl Launch {
    /// With what every control plane sets, and ports of its own. Others are given as `A=b C=d`.
    pub fn new(redis: &Redis, variables: &str) -> Self {
        keep_clear_of_midnight();
        let mut launch = Self { files: TempDir::new().unwrap(), variables: BTreeMap::new() };
        let ports =
            ["PORT", "GRPC_PORT", "DEBUG_PORT"].map(|name| format!("{name}={}", free_port()));
        launch.set(&format!(
            "{} HOST=127.0.0.1 GRPC_HOST=127.0.0.1 DEBUG_HOST=127.0.0.1 PROMETHEUS_ADDR=127.0.0.1:{} \
             RUNTIME_ROOT={} RUNTIME_SUBDIRECTORY=ratelimit RUNTIME_IGNOREDOTFILES=true USE_STATSD=false \
             REDIS_SOCKET_TYPE=tcp REDIS_URL={} PENSTOCK_STORE_TIMEOUT={} PENSTOCK_DRAIN_DELAY=0 {variables}",
            ports.join(" "),
            free_port(),
            launch.path("data"),
            redis.address(),
            span_text(NEVER),
        ));
        launch
    }

    pub fn set(&mut self, variables: &str) {
        let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        self.variables.extend(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())));
    }

    pub fn path(&self, name: &str) -> String {
        self.files.path().join(name).display().to_string()
    }

    pub fn write(&self, name: &str, text: &str) {
        let path = self.files.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    pub fn command(&self) -> Command {
        symlink(penstock::command().get_program(), self.path("ratelimit")).ok();
        let mut command = Command::new(self.path("ratelimit"));
        command.env_clear().envs(&self.variables);
        command
    }

    pub fn serve(self, rules: &str) -> DropIn {
        self.write("data/ratelimit/config/policy", &policy(rules));
        self.start()
    }

    pub fn start(self) -> DropIn {
        let mut command = self.command();
        command.arg("--stray=1");
        self.start_as(command)
    }

    /// Starts any program on these variables.
    pub fn start_as(self, mut command: Command) -> DropIn {
        command.env_clear().envs(&self.variables);
        let mut process = Process::spawn(&mut command, &self.files.path().join("ratelimit.log"));
        process.wait_until(|_| TcpStream::connect(self.address("PORT")).ok());
        client::get(&self.address("PORT"), "/healthcheck", &[]);
        DropIn { process, launch: self }
    }

    /// `PORT`, `GRPC_PORT`, `DEBUG_PORT` or `PROMETHEUS_ADDR`.
    pub fn port(&self, name: &str) -> u16 {
        self.variables[name].rsplit(':').next().unwrap().parse().unwrap()
    }

    fn address(&self, name: &str) -> String {
        format!("127.0.0.1:{}", self.port(name))
    }
}

pub struct DropIn {
    pub process: Process,
    pub launch: Launch,
}

impl DropIn {
    pub async fn grpc(&self) -> Grpc {
        Grpc::connect(&self.launch.address("GRPC_PORT")).await
    }

    pub fn get(&self, port: &str, path: &str) -> Reply {
        client::get(&self.launch.address(port), path, &[])
    }
}
