//! The built binary, serving on free loopback ports.

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value as Json;
use tempfile::TempDir;

use super::{
    client::{self, Grpc, Reply},
    process::{NEVER, Process, Signal, eventually, program, replace_file, span_text},
    windows::keep_clear_of_midnight,
};

/// `PENSTOCK` names another build, such as the release one.
pub fn command() -> Command {
    command_for(program("PENSTOCK", env!("CARGO_BIN_EXE_penstock")).get_program())
}

/// Release 0.2.0, which `EARLIER_PENSTOCK` names. A test that needs it is marked `ignore`, and
/// `.ci/run` asks for it by name.
pub fn earlier_command() -> Command {
    let path = std::env::var_os("EARLIER_PENSTOCK")
        .expect("EARLIER_PENSTOCK must name release 0.2.0, which .ci/build-earlier builds");
    // A server runs in a directory of its own, where a relative path would be lost.
    let found = fs::canonicalize(&path);
    command_for(found.unwrap_or_else(|error| panic!("EARLIER_PENSTOCK names {path:?}: {error}")))
}

pub fn command_for(binary: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(binary);
    command.env_clear();
    command
}

/// The domain `test`, with these rules.
pub fn policy(rules: &str) -> String {
    format!("domain: test\ndescriptors:\n{rules}\n")
}

pub struct Penstock {
    pub process: Process,
    pub config: PathBuf,
    /// The log line that gives its addresses.
    serving: Json,
    _files: TempDir,
}

impl Penstock {
    pub fn start(rules: &str, flags: &[&str]) -> Self {
        Self::start_with(command(), rules, flags)
    }

    /// `command` chooses the binary, and may set variables.
    pub fn start_with(command: Command, rules: &str, flags: &[&str]) -> Self {
        let files = TempDir::new().unwrap();
        let config = files.path().join("policy.yaml");
        fs::write(&config, policy(rules)).unwrap();
        Self::launch(command, files, config, flags)
    }

    pub fn serve(config: &Path, flags: &[&str]) -> Self {
        Self::serve_with(command(), config, flags)
    }

    pub fn serve_with(command: Command, config: &Path, flags: &[&str]) -> Self {
        Self::launch(command, TempDir::new().unwrap(), config.to_owned(), flags)
    }

    pub fn unconfigured(flags: &[&str]) -> Self {
        Self::serve(Path::new(""), flags)
    }

    /// `command` has its subcommand already. Its variables win over the usual ones.
    pub fn start_as(command: Command, rules: &str) -> Self {
        let files = TempDir::new().unwrap();
        let config = files.path().join("policy.yaml");
        fs::write(&config, policy(rules)).unwrap();
        Self::run(command, files, config)
    }

    fn launch(mut command: Command, files: TempDir, config: PathBuf, flags: &[&str]) -> Self {
        command.arg("serve").args(flags);
        Self::run(command, files, config)
    }

    fn run(mut command: Command, files: TempDir, config: PathBuf) -> Self {
        keep_clear_of_midnight();
        command.current_dir(files.path());
        command.envs(Some(("PENSTOCK_CONFIG", &config)).filter(|_| config.exists()));
        // Variables, so that a test's flags win.
        let usual = [
            ("PENSTOCK_ADMIN_ADDR", "127.0.0.1:0"),
            ("PENSTOCK_DRAIN_DELAY", "0"),
            ("PENSTOCK_GRPC_ADDR", "127.0.0.1:0"),
            ("PENSTOCK_HTTP_ADDR", "127.0.0.1:0"),
            ("PENSTOCK_KEEPALIVE", &span_text(NEVER)),
            ("PENSTOCK_LOG_FORMAT", "json"),
            ("PENSTOCK_MIN_THREADS", "2"),
            ("PENSTOCK_STORE_TIMEOUT", &span_text(NEVER)),
            ("PENSTOCK_THREADS", "2"),
        ];
        for (name, value) in usual {
            if command.get_envs().all(|(own, _)| own != name) {
                command.env(name, value);
            }
        }
        let log = files.path().join("penstock.log");
        let mut process = spawn_until_serving(&mut command, &log);
        // Its first connection to Redis has a fixed second, which a starved machine can miss.
        for _ in 0..3 {
            let outages = lines(&process, "Redis is unavailable");
            if outages.iter().any(|line| line["error"].to_string().contains("no answer")) {
                process.kill();
                process = spawn_until_serving(&mut command, &log);
            }
        }
        let serving = lines(&process, "serving").pop().unwrap();
        Self { process, config, serving, _files: files }
    }

    pub fn rewrite(&self, rules: &str) {
        replace_file(&self.config, policy(rules));
    }

    /// Drains it, which must go well.
    pub fn stop(&mut self) {
        self.process.signal(Signal::TERM);
        assert!(self.process.wait().success());
    }

    pub fn resident_megabytes(&self) -> f64 {
        self.metric("process_resident_memory_bytes") / 1e6
    }

    #[track_caller]
    pub fn await_metric(&self, start: &str, value: f64) {
        eventually(&format!("{start} is {value}"), || (self.metric(start) == value).then_some(()));
    }

    /// `grpc`, `http`, `admin` or `metrics`.
    pub fn address(&self, listener: &str) -> &str {
        self.serving[listener].as_str().unwrap()
    }

    pub fn grpc_port(&self) -> u16 {
        self.address("grpc").rsplit(':').next().unwrap().parse().unwrap()
    }

    pub async fn grpc(&self) -> Grpc {
        Grpc::connect(self.address("grpc")).await
    }

    pub fn get(&self, path: &str) -> Reply {
        client::get(self.address("http"), path, &[])
    }

    pub fn post(&self, path: &str, body: impl ToString) -> Reply {
        client::send("POST", self.address("http"), path, &[], &body.to_string())
    }

    /// The sum of the series that start so.
    pub fn metric(&self, start: &str) -> f64 {
        let page = self.get("/metrics").body;
        let series = page.lines().filter(|line| line.starts_with(start));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    /// The log's lines whose message holds this text, once there is one.
    #[track_caller]
    pub fn logged(&self, message: &str) -> Vec<Json> {
        eventually(message, || Some(lines(&self.process, message)).filter(|all| !all.is_empty()))
    }
}

fn spawn_until_serving(command: &mut Command, log: &Path) -> Process {
    let mut process = Process::spawn(command, log);
    process.wait_until(|process| lines(process, "serving").pop());
    process
}

fn lines(process: &Process, message: &str) -> Vec<Json> {
    let log = process.log();
    let parsed = log.lines().filter_map(|line| serde_json::from_str::<Json>(line).ok());
    parsed
        .filter(|line| line["message"].as_str().is_some_and(|own| own.contains(message)))
        .collect()
}
