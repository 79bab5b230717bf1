//! Child processes that end with their test, ports for them, and waits that cannot hang.

use std::{
    fs::{self, File},
    net::{TcpStream, UdpSocket},
    ops::Range,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Output, Stdio},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};

/// Generous, since it only bounds how long a broken test hangs.
pub const PATIENCE: Duration = Duration::from_secs(120);
/// For a timeout that must play no part in a test: [`PATIENCE`] runs out long before.
pub const NEVER: Duration = Duration::from_secs(600);

pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    /// Its output goes to the file `log`.
    pub fn spawn(command: &mut Command, log: &Path) -> Self {
        let output = File::create(log).unwrap();
        command.stdin(Stdio::null()).stdout(output.try_clone().unwrap()).stderr(output);
        Self::launch(command, log)
    }

    fn launch(command: &mut Command, log: &Path) -> Self {
        let child = command.spawn().unwrap_or_else(|error| {
            panic!("cannot start {:?}: {error}. tests/run installs it", command.get_program())
        });
        Self { child, log: log.to_owned() }
    }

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

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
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

/// [`Command::output`], with a deadline.
pub fn output_of(command: &mut Command) -> Output {
    let files = tempfile::TempDir::new().unwrap();
    let [stdout, stderr] = ["stdout", "stderr"].map(|name| files.path().join(name));
    command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
    let status = Process::launch(command, &stderr).wait();
    Output { status, stdout: fs::read(stdout).unwrap(), stderr: fs::read(stderr).unwrap() }
}

/// Changes a file in one step, so that a server which watches it never finds it half written.
pub fn replace_file(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
    let draft = path.as_ref().with_file_name(".draft");
    fs::write(&draft, contents).unwrap();
    fs::rename(draft, path).unwrap();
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

/// Awaits a future, with a deadline.
pub async fn in_time<T>(what: &str, future: impl Future<Output = T>) -> T {
    let outcome = tokio::time::timeout(PATIENCE, future).await;
    outcome.unwrap_or_else(|_| panic!("gave up waiting until {what}"))
}

/// For a test whose steps must fit inside one of the server's own timers. It sets the timer to each
/// span in turn, and leaves the loop once they have fitted. Running out of spans fails the test.
pub fn longer_and_longer(first: Duration) -> impl Iterator<Item = Duration> {
    std::iter::successors(Some(first), |&span| Some(2 * span))
        .inspect(|&span| assert!(span < PATIENCE, "no span was long enough"))
}

/// A span as flags and policies take it.
pub fn span_text(span: Duration) -> String {
    format!("{}ms", span.as_millis())
}

/// A connection whose reads and writes have a deadline.
pub fn connect(address: &str) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    stream
}

/// Below the range that outgoing connections draw on, so that a free one stays free.
const PORTS: Range<u16> = 12_000..22_000;
const PORTS_IN_BLOCK: u16 = 100;
/// A Cluster node also takes the port this far above its own.
const CLUSTER_BUS_OFFSET: u16 = 10_000;

/// A port that no other test is given, in this process or in another that runs beside it.
pub fn free_port() -> u16 {
    static UNUSED: Mutex<Range<u16>> = Mutex::new(0..0);
    // Not by binding: a child that another test is just forking would hold the socket open.
    let is_free = |port| TcpStream::connect(("127.0.0.1", port)).is_err();
    let mut unused = UNUSED.lock();
    eventually("a port is free", || {
        if unused.is_empty() {
            *unused = claim_ports()?;
        }
        unused.find(|&port| is_free(port) && is_free(port + CLUSTER_BUS_OFFSET))
    })
}

/// A block of TCP ports belongs to the process that holds its first number as a UDP port.
fn claim_ports() -> Option<Range<u16>> {
    let first = fastrand::choice(PORTS.step_by(PORTS_IN_BLOCK.into()))?;
    let claim = UdpSocket::bind(("127.0.0.1", first)).ok()?;
    // Held until the process ends.
    std::mem::forget(claim);
    Some(first..first + PORTS_IN_BLOCK)
}

/// The program that a variable names, or the usual one from `PATH`.
pub fn program(variable: &str, usual: &str) -> Command {
    Command::new(std::env::var_os(variable).unwrap_or_else(|| usual.into()))
}

/// Whether to hold the binary to the documented times and rates, which takes a release build on a
/// quiet machine. Otherwise no verdict depends on how long anything takes.
pub fn is_strict() -> bool {
    std::env::var_os("STRICT").is_some()
}

/// Prints the time taken, and judges it only if [`is_strict`].
#[track_caller]
pub fn assert_within(what: &str, since: Instant, seconds: u64) {
    let took = since.elapsed();
    eprintln!("{what}: {took:.2?}");
    assert!(!is_strict() || took < Duration::from_secs(seconds), "{what}");
}
