//! A real Envoy, running a configuration from deploy/ on other ports.

use std::{fs, process::Command};

use tempfile::TempDir;

use super::{
    client::{self, Reply},
    process::{Process, free_port, program},
    project,
    upstream::Upstream,
};

pub fn command() -> Command {
    program("ENVOY", "envoy")
}

pub struct Envoy {
    pub process: Process,
    pub address: String,
    _files: TempDir,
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
        let (files, port) = (TempDir::new().unwrap(), free_port());
        let mut config = edit(fs::read_to_string(project("deploy").join(file)).unwrap());
        for (usual, own) in [(10000, port), (8081, penstock), (9000, upstream.port)] {
            config =
                config.replace(&format!("port_value: {usual} "), &format!("port_value: {own} "));
        }
        // On a busy machine a timeout would let a request through uncounted.
        config = config.replace("timeout: 0.02s", "timeout: 20s");
        fs::write(files.path().join("envoy.yaml"), config).unwrap();
        let mut command = command();
        command.current_dir(files.path()).args(["-c", "envoy.yaml", "--disable-hot-restart"]);
        command.args(["--concurrency", "1", "--file-flush-interval-msec", "10"]);
        let mut process = Process::spawn(&mut command, &files.path().join("envoy.log"));
        let address = format!("127.0.0.1:{port}");
        process.wait_until(|_| std::net::TcpStream::connect(&address).ok());
        Self { process, address, _files: files }
    }

    pub fn get(&self, path: &str, headers: &[(&str, &[u8])]) -> Reply {
        client::get(&self.address, path, headers)
    }
}
