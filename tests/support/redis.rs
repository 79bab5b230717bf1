//! A real Redis on a free loopback port.

use std::{net::TcpStream, process::Command};

use redis::{FromRedisValue, RedisResult};
use tempfile::TempDir;

use super::process::{NEVER, PATIENCE, Process, eventually, free_port, program};

pub const PASSWORD: &str = "open-sesame";

pub struct Redis {
    pub process: Process,
    pub port: u16,
    password: Option<String>,
    command: Command,
    files: TempDir,
}

impl Redis {
    pub fn start() -> Self {
        Self::start_on(free_port(), &[])
    }

    /// `settings` are lines of its configuration file.
    pub fn start_on(port: u16, settings: &[&str]) -> Self {
        let files = TempDir::new().unwrap();
        // Past `lua-time-limit`, as on a starved machine, Redis would answer others with an error.
        let usual = format!("bind 127.0.0.1\nsave ''\nlua-time-limit {}", NEVER.as_millis());
        let config = format!("port {port}\n{usual}\n{}\n", settings.join("\n"));
        std::fs::write(files.path().join("redis.conf"), config).unwrap();
        let mut command = program("REDIS_SERVER", "redis-server");
        command.current_dir(files.path()).arg(files.path().join("redis.conf"));
        if settings.iter().any(|line| line.starts_with("sentinel ")) {
            command.arg("--sentinel");
        }
        let mut process = Process::spawn(&mut command, &files.path().join("redis.log"));
        process.wait_until(|_| TcpStream::connect(("127.0.0.1", port)).ok());
        let password = settings.iter().find_map(|line| line.strip_prefix("requirepass "));
        Self { process, port, password: password.map(str::to_owned), command, files }
    }

    /// Kills it if it runs, and starts it on the same port from the snapshot that it last saved.
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = Process::spawn(&mut self.command, &self.files.path().join("redis.log"));
        eventually("Redis has loaded", || self.try_run::<u64>("DBSIZE").ok());
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
    }

    /// Runs a command whose words are separated by spaces.
    pub fn try_run<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        let mut connection =
            redis::Client::open(self.url())?.get_connection_with_timeout(PATIENCE)?;
        connection.set_read_timeout(Some(PATIENCE))?;
        connection.set_write_timeout(Some(PATIENCE))?;
        if let Some(password) = &self.password {
            redis::cmd("AUTH").arg(password).exec(&mut connection)?;
        }
        redis::Cmd::new().arg(command.split(' ').collect::<Vec<_>>()).query(&mut connection)
    }

    #[track_caller]
    pub fn run<T: FromRedisValue>(&self, command: &str) -> T {
        self.try_run(command).unwrap()
    }

    /// The keys that hold budgets. Penstock's other keys have a word in place of the digest.
    pub fn budget_keys(&self) -> Vec<String> {
        let words = [":beats", ":overrides", ":replicas", ":reservations", ":summaries"];
        let mut keys: Vec<String> = self.run("KEYS *");
        keys.retain(|key| {
            !words.iter().any(|word| key.ends_with(word)) && !key.contains(":summary:")
        });
        keys
    }

    /// The scripts that named a budget, of those in the slow log.
    pub fn decision_scripts(&self) -> usize {
        type Entry = (u64, u64, u64, Vec<Vec<u8>>, String, String);
        let log: Vec<Entry> = self.run("SLOWLOG GET 100000");
        let is_decision = |words: &[Vec<u8>]| {
            let is_key = |word: &Vec<u8>| {
                word.rsplit(|&byte| byte == b':').next().is_some_and(|digest| digest.len() == 22)
            };
            words[0].starts_with(b"EVAL") && words.iter().any(is_key)
        };
        log.iter().filter(|entry| is_decision(&entry.3)).count()
    }

    /// Gives it the user `penstock` of docs/redis.md, with `more` rules, and that user's URL.
    pub fn add_documented_user(&self, more: &str) -> String {
        let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/redis.md");
        let manual = std::fs::read_to_string(manual).unwrap();
        let user = manual.lines().find_map(|line| line.strip_prefix("user penstock ")).unwrap();
        let rules = user.replace("PASSWORD", PASSWORD);
        self.run::<()>(format!("ACL SETUSER penstock reset {rules} {more}").trim());
        format!("redis://penstock:{PASSWORD}@{}", self.address())
    }

    /// Takes it well past `maxmemory`, so that a freed buffer makes no room.
    pub fn fill(&self) {
        self.run::<()>("SETRANGE filler 30000000 x");
        self.run::<()>("CONFIG SET maxmemory 20mb");
    }

    /// One field of `INFO`.
    pub fn info<T: FromRedisValue>(&self, field: &str) -> T {
        self.run::<redis::InfoDict>("INFO ALL").get(field).unwrap()
    }
}
