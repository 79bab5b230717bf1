//! Real nginx, Caddy and Traefik, running the configurations of deploy/gate on other ports.

use std::{fs, net::TcpStream, process::Command};

use tempfile::TempDir;

use super::{
    client::{self, Reply},
    penstock::Penstock,
    process::{NEVER, Process, eventually, free_port},
    project,
    upstream::Upstream,
};

pub struct GateProxy {
    pub address: String,
    _process: Process,
    _files: TempDir,
}

/// Changes a configuration, before its ports and timeouts are replaced.
pub type Edit<'a> = &'a dyn Fn(String) -> String;

const UNCHANGED: Edit = &|config| config;

impl GateProxy {
    pub fn nginx(server: &Penstock, upstream: &Upstream) -> Self {
        Self::nginx_edited(server, upstream, UNCHANGED)
    }

    pub fn caddy(server: &Penstock, upstream: &Upstream) -> Self {
        Self::caddy_edited(server, upstream, UNCHANGED)
    }

    pub fn traefik(server: &Penstock, upstream: &Upstream) -> Self {
        Self::traefik_edited(server, upstream, UNCHANGED, &[])
    }

    pub fn nginx_edited(server: &Penstock, upstream: &Upstream, edit: Edit) -> Self {
        Self::start("nginx.conf", server, upstream, edit, |file, _| {
            let mut command = Command::new("nginx");
            // In one process, so that killing it leaves no worker behind.
            command.args(["-p", ".", "-e", "stderr", "-g", "master_process off;", "-c", file]);
            command
        })
    }

    pub fn caddy_edited(server: &Penstock, upstream: &Upstream, edit: Edit) -> Self {
        Self::start("Caddyfile", server, upstream, edit, |file, _| {
            let mut command = Command::new("caddy");
            command
                .args(["run", "--config", file])
                .envs([("XDG_CONFIG_HOME", "."), ("XDG_DATA_HOME", ".")]);
            command
        })
    }

    pub fn traefik_edited(
        server: &Penstock,
        upstream: &Upstream,
        edit: Edit,
        flags: &[&str],
    ) -> Self {
        let proxy = Self::start("traefik.yaml", server, upstream, edit, |file, address| {
            let mut command = Command::new("traefik");
            command.arg("--global.checkNewVersion=false").args(flags);
            command.args([
                format!("--entryPoints.web.address={address}"),
                format!("--providers.file.filename={file}"),
            ]);
            command
        });
        // It listens before it has read its routes. The gate refuses this request, so it is not charged.
        eventually("Traefik has its routes", || {
            (proxy.get_with_too_many_headers() == 431).then_some(())
        });
        proxy
    }

    fn start(
        name: &str,
        server: &Penstock,
        upstream: &Upstream,
        edit: Edit,
        command: impl Fn(&str, &str) -> Command,
    ) -> Self {
        let (files, port) = (TempDir::new().unwrap(), free_port());
        let usual = regex::Regex::new(r":(8080|9000|1000\d)\b|(timeout[ =])\ds").unwrap();
        let config = edit(fs::read_to_string(project("deploy/gate").join(name)).unwrap());
        let config = usual.replace_all(&config, |found: &regex::Captures| match &found[0] {
            ":8080" => format!(":{}", server.address("http").rsplit(':').next().unwrap()),
            ":9000" => format!(":{}", upstream.port),
            text if text.starts_with(':') => format!(":{port}"),
            _ => format!("{}{}s", &found[2], NEVER.as_secs()),
        });
        // Traefik would take a file of its own name in its directory for its static configuration.
        let (file, address) = (files.path().join("config").join(name), format!("127.0.0.1:{port}"));
        fs::create_dir(file.parent().unwrap()).unwrap();
        fs::write(&file, &*config).unwrap();
        let mut command = command(file.to_str().unwrap(), &address);
        let mut process = Process::spawn(command.current_dir(&files), &files.path().join("log"));
        process.wait_until(|_| TcpStream::connect(&address).ok());
        Self { address, _process: process, _files: files }
    }

    pub fn get_with_too_many_headers(&self) -> u16 {
        let names: Vec<_> = (0..150).map(|number| format!("x-{number}")).collect();
        let headers: Vec<_> = names.iter().map(|name| (&**name, &[b'x'; 150][..])).collect();
        self.get("/", &headers).status
    }

    pub fn get(&self, path: &str, headers: &[(&str, &[u8])]) -> Reply {
        client::get(&self.address, path, headers)
    }
}
