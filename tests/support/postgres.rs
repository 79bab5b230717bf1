//! A real PostgreSQL, and a real PgBouncer in front of it, on free loopback ports.

use std::{
    env, fs,
    net::TcpStream,
    os::unix::{self, fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use rustix::process::{Pid, geteuid, kill_process};
use tempfile::TempDir;

use super::process::{Process, Signal, eventually, free_port, output_of};

/// Neither program runs as root.
const NOBODY: u32 = 65_534;

const USUAL_LOGINS: &str = "local all all trust\nlocal replication all trust\n\
    host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n";

pub struct Postgres {
    pub port: u16,
    process: Option<Process>,
    files: TempDir,
}

/// From `POSTGRES_BIN`, Debian's newest version, or else `PATH`.
pub fn program(name: &str) -> Command {
    let debian = || {
        fs::read_dir("/usr/lib/postgresql")
            .ok()?
            .flatten()
            .map(|own| own.path().join("bin"))
            .filter(|bin| bin.join("initdb").exists())
            .max()
    };
    let directory = env::var_os("POSTGRES_BIN").map(PathBuf::from).or_else(debian);
    Command::new(directory.unwrap_or_default().join(name))
}

fn unprivileged(mut command: Command, directory: &Path) -> Command {
    if geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command.current_dir(directory);
    command
}

fn give_away(path: &Path) {
    fs::set_permissions(path, fs::Permissions::from_mode(0o700)).unwrap();
    if geteuid().is_root() {
        unix::fs::chown(path, Some(NOBODY), Some(NOBODY)).unwrap();
    }
}

/// Of a server, or of something that stands in front of one.
pub fn url_at(port: u16) -> String {
    format!("postgres://postgres@127.0.0.1:{port}/postgres")
}

impl Postgres {
    /// The user `postgres` needs no password, and others do.
    pub fn start() -> Self {
        let files = TempDir::new().unwrap();
        give_away(files.path());
        let mut initdb = unprivileged(program("initdb"), files.path());
        let output = output_of(initdb.args([
            "--no-sync",
            "--no-locale",
            "-E",
            "UTF8",
            "-U",
            "postgres",
            "data",
        ]));
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        fs::write(files.path().join("data/pg_hba.conf"), USUAL_LOGINS).unwrap();
        let mut postgres = Self { port: free_port(), process: None, files };
        postgres.restart();
        postgres
    }

    /// Starts a standby, for which this server's commits then wait.
    pub fn synchronous_standby(&self) -> Self {
        let files = TempDir::new().unwrap();
        give_away(files.path());
        let mut copy = unprivileged(program("pg_basebackup"), files.path());
        copy.args(["--no-sync", "-R", "-c", "fast", "-D", "data", "-U", "postgres", "-h"]);
        let output = output_of(copy.arg(self.sockets()).args(["-p", &self.port.to_string()]));
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let mut standby = Self { port: free_port(), process: None, files };
        standby.restart();
        self.set("synchronous_standby_names", "*");
        let state = || self.run("SELECT sync_state FROM pg_stat_replication");
        eventually("the standby is synchronous", || (state() == "sync").then_some(()));
        standby
    }

    /// The directory of its Unix socket.
    pub fn sockets(&self) -> &str {
        self.files.path().to_str().unwrap()
    }

    /// Puts these lines first in pg_hba.conf, and restarts.
    pub fn add_logins(&mut self, lines: &str) {
        fs::write(self.files.path().join("data/pg_hba.conf"), format!("{lines}\n{USUAL_LOGINS}"))
            .unwrap();
        self.stop();
        self.restart();
    }

    pub fn url(&self) -> String {
        url_at(self.port)
    }

    /// Ends every one of its processes with no warning.
    pub fn kill(&mut self) {
        let others = self.run("SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()");
        self.process = None;
        for id in others.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)) {
            kill_process(id, Signal::KILL).ok();
        }
    }

    /// A fast shutdown: it ends its sessions, and writes a checkpoint.
    pub fn stop(&mut self) {
        let mut process = self.process.take().unwrap();
        process.signal(Signal::INT);
        assert!(process.wait().success());
    }

    pub fn restart(&mut self) {
        eventually("PostgreSQL starts", || {
            // It gives up if a process of its last run is still ending.
            if self.process.as_mut().is_none_or(Process::has_ended) {
                let mut command = unprivileged(program("postgres"), self.files.path());
                command.args([
                    "-D",
                    "data",
                    "-h",
                    "127.0.0.1",
                    "-k",
                    self.sockets(),
                    "-p",
                    &self.port.to_string(),
                ]);
                command.args(["-c", "dynamic_shared_memory_type=mmap"]);
                self.process = Some(Process::spawn(&mut command, &self.files.path().join("log")));
            }
            self.try_run("SELECT").ok()
        });
    }

    /// Its rows, with `|` between their columns.
    pub fn try_run(&self, sql: &str) -> Result<String, String> {
        let output = output_of(program("psql").args(["-XAtq", "-c", sql, &self.url()]));
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    #[track_caller]
    pub fn run(&self, sql: &str) -> String {
        self.try_run(sql).unwrap()
    }

    pub fn set(&self, name: &str, value: &str) {
        self.run(&format!("ALTER SYSTEM SET {name} = '{value}'"));
        self.run("SELECT pg_reload_conf()");
        eventually(name, || (self.run(&format!("SHOW {name}")) == value).then_some(()));
    }

    pub fn serve_tls(&self, cert: &str, key: &str) {
        self.install(cert, "server.crt");
        self.install(key, "server.key");
        self.set("ssl", "on");
    }

    /// Copies a file into the directory `data`.
    pub fn install(&self, file: &str, name: &str) {
        let copy = self.files.path().join("data").join(name);
        fs::copy(file, &copy).unwrap();
        give_away(&copy);
    }

    /// In transaction mode, with fewer sessions than its clients have connections. Gives its URL too.
    pub fn behind_a_pooler(&self) -> (Process, String) {
        self.behind_a_pooler_with("")
    }

    /// `more` is further lines for the section `[pgbouncer]`.
    pub fn behind_a_pooler_with(&self, more: &str) -> (Process, String) {
        let (port, files) = (free_port(), self.files.path());
        let settings = format!(
            "[databases]\npostgres = host=127.0.0.1 port={} user=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 2\n\
             server_round_robin = 1\n{more}\n",
            self.port
        );
        fs::write(files.join("pgbouncer.ini"), settings).unwrap();
        let mut command = unprivileged(Command::new("pgbouncer"), files);
        let mut process =
            Process::spawn(command.arg("pgbouncer.ini"), &files.join("pgbouncer.log"));
        process.wait_until(|_| TcpStream::connect(("127.0.0.1", port)).ok());
        (process, url_at(port))
    }
}

/// So that it takes its children and its shared memory with it.
impl Drop for Postgres {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process
            && !process.has_ended()
        {
            process.signal(Signal::QUIT);
            process.wait();
        }
    }
}
