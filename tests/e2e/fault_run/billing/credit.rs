//! The credit of the billing run: an operator who grants it while the faults strike, and its audit.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use fastrand::Rng;
use jiff::Timestamp;
use serde_json::Value as Json;

use super::plan::{AMPLE, OWN_LIMIT, OWNERS};
use crate::support::{
    load::pass_seconds,
    penstock::{Penstock, command},
    postgres::Postgres,
    process::{eventually, output_of},
};

/// A window of `topped` has drawn exactly what it has used past its limit, and has one event if it reached it.
const WRONG_WINDOWS: &str = "\
    SELECT owner, window_end, used, credit_used, events FROM penstock.usage AS own, LATERAL (
        SELECT count(*) AS events FROM penstock.events
        WHERE events.owner = own.owner AND to_timestamp(ends / 1e6) = window_end
    ) AS recorded
    WHERE owner LIKE 'topped=%' AND (credit_used <> greatest(used - LIMIT, 0) OR events <> (used >= LIMIT)::int)";

const DRAWN: &str = "SELECT owner, sum(used), sum(credit_used) FROM penstock.usage GROUP BY owner";

/// The amounts that the operator was told it had granted, by owner.
pub type Granted = BTreeMap<String, u64>;

pub struct Operator {
    is_stopped: Arc<AtomicBool>,
    thread: JoinHandle<Granted>,
}

impl Operator {
    /// Returns once `topped` has credit enough never to deny.
    pub fn start(round: usize, mut rng: Rng, admins: [String; 2]) -> Self {
        let mut granted = Granted::new();
        for owner in (0..OWNERS).map(|owner| format!("topped={round}.{owner}")) {
            grant(&admins, &owner, AMPLE, "never", &mut rng);
            granted.insert(owner, AMPLE);
        }
        let is_stopped = Arc::new(AtomicBool::new(false));
        let own_is_stopped = is_stopped.clone();
        let thread = thread::spawn(move || {
            while !own_is_stopped.load(SeqCst) {
                let key = if rng.bool() { "topped" } else { "prepaid" };
                let (owner, amount) =
                    (format!("{key}={round}.{}", rng.usize(..OWNERS)), rng.u64(1..600));
                let soon = Timestamp::now() + Duration::from_millis(rng.u64(100..1_500));
                let expires = if rng.u8(..4) == 0 { "never".into() } else { soon.to_string() };
                if grant(&admins, &owner, amount, &expires, &mut rng) {
                    *granted.entry(owner).or_default() += amount;
                }
                pass_seconds(0.1);
            }
            granted
        });
        Self { is_stopped, thread }
    }

    pub fn finish(self) -> Granted {
        self.is_stopped.store(true, SeqCst);
        self.thread.join().unwrap()
    }
}

/// Asks either replica until it has an answer. Returns false if the credit would have expired by then.
fn grant(admins: &[String; 2], owner: &str, amount: u64, expires: &str, rng: &mut Rng) -> bool {
    let arguments = format!(
        "grant test {owner},call=x --amount {amount} --expires {expires} --id {}",
        rng.u64(..)
    );
    eventually("a grant is answered", || {
        let output = output_of(
            command().args(arguments.split(' ')).args(["--admin-addr", &admins[rng.usize(..2)]]),
        );
        let has_expired = String::from_utf8_lossy(&output.stderr).contains("`expires` has passed");
        (output.status.success() || has_expired).then_some(!has_expired)
    })
}

/// Checks that what was granted is what the windows have drawn, plus what has expired, plus what is left.
/// Returns the totals of those three.
pub fn audit(granted: &Granted, replica: &Penstock, postgres: &Postgres) -> [u64; 3] {
    let wrong_windows = postgres.run(&WRONG_WINDOWS.replace("LIMIT", &OWN_LIMIT.to_string()));
    assert_eq!(wrong_windows, "", "owner|end|used|credit used|events");

    let mut listed = BTreeMap::<String, [u64; 3]>::new();
    for line in replica.manage("credits test --json").unwrap().lines() {
        let row: Json = serde_json::from_str(line).unwrap();
        let sums = listed.entry(row["owner"].as_str().unwrap().into()).or_default();
        for (sum, field) in sums.iter_mut().zip(["spent", "expired", "left"]) {
            *sum += row[field].as_u64().unwrap();
        }
    }
    assert!(listed.keys().eq(granted.keys()), "{listed:?} and {granted:?}");
    let windows = postgres.run(DRAWN);
    let mut totals = [0; 3];
    for (owner, &[spent, expired, left]) in &listed {
        let row =
            windows.lines().find_map(|row| row.strip_prefix(&format!("{owner}|"))).unwrap_or("0|0");
        let (used, drawn) =
            row.split_once('|').map(|(a, b)| (a.parse::<u64>(), b.parse::<u64>())).unwrap();
        let (used, drawn) = (used.unwrap(), drawn.unwrap());
        assert_eq!((granted[owner], spent), (drawn + expired + left, drawn), "{owner}");
        // A prepaid window stays overrun only if there is nothing to pay with.
        let is_paid = drawn == used || drawn < used && left == 0;
        assert!(
            owner.starts_with("topped") || is_paid,
            "{owner}: {used} used, {drawn} drawn, {left} left"
        );
        totals = [totals[0] + spent, totals[1] + expired, totals[2] + left];
    }
    totals
}
