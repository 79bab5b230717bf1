//! Child processes that end with their test, and ports for them.

use std::{
    fs::{self, File},
    net::TcpStream,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

/// Generous, since it only bounds how long a broken test hangs.
const PATIENCE: Duration = Duration::from_secs(60);

pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Its output goes to the file `log`.
    pub fn spawn(command: &mut Command, log: &Path) -> Self {
        let output = File::create(log).unwrap();
        command.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output);
        let child = command.spawn().unwrap_or_else(|error| {
            panic!("cannot start {:?}: {error}. tests/run installs it", command.get_program())
        });
        Self { child, log: log.to_owned() }
    }

    #[allow(dead_code, reason = "for the benchmark")]
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into_owned()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for `ready`, and fails with the log if the process ends first.
    pub fn wait_until<T>(&mut self, mut ready: impl FnMut(&Self) -> Option<T>) -> T {
        eventually("a process starts", || {
            let ended = self.child.try_wait().unwrap();
            assert_eq!(ended, None, "the process ended:\n{}", self.log());
            ready(self)
        })
    }

    pub fn wait(&mut self) -> ExitStatus {
        eventually("a process ends", || self.child.try_wait().unwrap())
    }

    pub fn kill(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            let log = fs::read_to_string(&self.log).unwrap_or_default();
            let tail: Vec<_> = log.lines().rev().take(30).collect();
            eprintln!("--- {}", self.log.display());
            tail.iter().rev().for_each(|line| eprintln!("{line:.400}"));
        }
    }
}

/// Other processes keep real time.
#[expect(clippy::disallowed_methods)]
pub fn now() -> Instant {
    Instant::now()
}

#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let started = now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

/// Below the range that outgoing connections draw on, so it stays free. So does the port 10,000
/// above it, which a Cluster node takes too.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| fastrand::u32(..10_000).into());
    // Not by binding: a child that another test is just forking would hold the socket open.
    let is_free = |port| TcpStream::connect(("127.0.0.1", port)).is_err();
    std::iter::repeat_with(|| 12_000 + (NEXT.fetch_add(1, Ordering::Relaxed) % 10_000) as u16)
        .find(|&port| is_free(port) && is_free(port + 10_000))
        .unwrap()
}

/// The program that a variable names, or the usual one from `PATH`.
pub fn program(variable: &str, usual: &str) -> Command {
    Command::new(std::env::var_os(variable).unwrap_or_else(|| usual.into()))
}

/// Whether to hold the binary to the documented times and rates, which takes a release build on a
/// quiet machine. Otherwise they are only a guard against a hang.
pub fn is_strict() -> bool {
    std::env::var_os("STRICT").is_some()
}

#[track_caller]
pub fn assert_within(what: &str, since: Instant, seconds: u64) {
    let took = since.elapsed();
    eprintln!("{what}: {took:.2?}");
    assert!(took < Duration::from_secs(if is_strict() { seconds } else { 10 * seconds }), "{what}");
}
