//! The binary under a memory cap that the kernel enforces.

use std::{
    fs,
    process::Command,
    thread::{self, ScopedJoinHandle},
    time::Duration,
};

use crate::support::penstock::{self, Penstock};

pub const MIB: usize = 1 << 20;

/// A limit with `hold`, so that a call also leaves a reservation.
const RULES: &str = "\
- { key: k, rate_limit: { algorithm: fixed_window, limit: 1000000000, per: 1d, hold: 1m } }
- { key: other, rate_limit: { algorithm: fixed_window, limit: 1000000000, per: 1d } }";

/// `ulimit -d` needs no privileges. It counts all the private memory that a process could write to,
/// which is more than a container counts. An allocation past it fails, and the process aborts.
pub fn capped(megabytes: usize) -> Command {
    let script = format!("ulimit -d {} && exec \"$0\" \"$@\"", megabytes * 1_000_000 / 1024);
    let mut shell = penstock::command_for("/bin/sh");
    shell.args(["-c", &script]).arg(penstock::command().get_program());
    shell
}

pub fn capped_server(flags: &[&str]) -> Penstock {
    Penstock::start_with(capped(512), RULES, flags)
}

/// The most that has ever been resident.
pub fn peak_megabytes(server: &Penstock) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
    let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
}

/// Runs `send` sixteen times at once. Meanwhile and afterwards, another caller's checks must pass.
pub fn sixteen_at_once<T: Send>(server: &Penstock, send: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let send = &send;
        let senders: Vec<_> = (0..16).map(|number| scope.spawn(move || send(number))).collect();
        loop {
            let is_over = senders.iter().all(ScopedJoinHandle::is_finished);
            assert!(server.check("other").allowed);
            if is_over {
                return senders.into_iter().map(|sender| sender.join().unwrap()).collect();
            }
            thread::sleep(Duration::from_millis(50));
        }
    })
}
