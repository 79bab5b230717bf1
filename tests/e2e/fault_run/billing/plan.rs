//! The policy of the billing run, and what each call sets out to do.

use fastrand::Rng;

/// How many owners share each limit in a round.
pub const OWNERS: usize = 3;
pub const SLOTS: u64 = 1_000;
/// No round spends this much.
pub const AMPLE: u64 = 1_000_000_000;
/// Each round spends this much.
const SCARCE: u64 = 100;

/// What `topped` allows in each second, before it draws on credit.
pub const OWN_LIMIT: u64 = 60;

/// The keys of the limits in PostgreSQL.
pub const BILLED: [&str; 7] = ["spend", "brief", "scarce", "counted", "plain", "topped", "prepaid"];

/// A descriptor is `KEY=ROUND.OWNER,call=ROUND.NUMBER`. Its second entry is no part of the budget, and
/// shows whose charge a row is.
pub fn rules() -> String {
    let window = "algorithm: fixed_window, per: 365d";
    let billed = "store: ledger, on_store_failure: closed";
    let slots = "algorithm: concurrency, hold: 1h, on_store_failure";
    let rule = |(key, limit, terms): (&str, u64, String)| {
        let limit = format!("{{ limit: {limit}, budget: {key}, by: [{key}], {terms} }}");
        format!("- {{ key: {key}, descriptors: [{{ key: call, rate_limit: {limit} }}] }}\n")
    };
    [
        ("spend", AMPLE, format!("{window}, hold: 1h, {billed}")),
        // Its windows end between checks and their settles.
        ("brief", AMPLE, format!("algorithm: fixed_window, per: 1s, hold: 1h, {billed}")),
        ("scarce", SCARCE, format!("{window}, hold: 1h, {billed}")),
        (
            "topped",
            OWN_LIMIT,
            format!("algorithm: fixed_window, per: 1s, hold: 1h, notify: 100%, {billed}"),
        ),
        ("prepaid", 0, format!("{window}, hold: 1h, {billed}")),
        ("counted", AMPLE, format!("{window}, {billed}")),
        ("plain", AMPLE, format!("{window}, {billed}")),
        ("tokens", AMPLE, format!("{window}, hold: 1h, on_store_failure: closed")),
        ("requests", AMPLE, format!("{window}, on_store_failure: closed")),
        ("slots", SLOTS, format!("{slots}: closed")),
        ("open_slots", SLOTS, format!("{slots}: open")),
    ]
    .map(rule)
    .concat()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Habit {
    /// Sends its check to either replica, again and again, until the stores have decided it.
    Retries,
    /// Sends its check once, and takes any refusal as final.
    AsksOnce,
    /// Sends its check once, and soon hangs up for good.
    Leaves,
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub habit: Habit,
    /// Of the limits that it draws on. The first is in PostgreSQL.
    pub keys: &'static [&'static str],
    pub owner: String,
    /// Unique in the run.
    pub name: String,
    pub has_request_id: bool,
    pub estimate: u64,
    /// What it settles at. With none, the estimate stays.
    pub actual: Option<u64>,
}

impl Plan {
    pub fn draw(round: usize, number: u64, rng: &mut Rng) -> Self {
        const KEYS: [&[&str]; 13] = [
            &["spend"],
            &["spend", "brief"],
            &["spend", "tokens", "slots"],
            &["brief", "tokens", "slots"],
            &["spend", "open_slots"],
            &["scarce", "slots"],
            &["topped"],
            &["topped", "tokens"],
            &["prepaid", "topped"],
            &["counted"],
            &["counted", "requests"],
            &["plain"],
            &["plain", "requests"],
        ];
        let keys = KEYS[rng.usize(..KEYS.len())];
        let habit = match rng.u8(..4) {
            // Nothing identifies a plain check, so only its one answer tells whether it counts.
            _ if keys[0] == "plain" => Habit::AsksOnce,
            0 => Habit::AsksOnce,
            1 => Habit::Leaves,
            _ => Habit::Retries,
        };
        let has_request_id = match keys[0] {
            "plain" => false,
            "counted" => true,
            _ => habit == Habit::Retries || rng.bool(),
        };
        Self {
            habit,
            keys,
            owner: format!("{round}.{}", rng.usize(..OWNERS)),
            name: format!("{round}.{number}"),
            has_request_id,
            estimate: rng.u64(1..50),
            actual: (rng.u8(..8) > 0).then(|| rng.u64(..100)),
        }
    }

    pub fn reserves(&self) -> bool {
        !matches!(self.keys[0], "counted" | "plain")
    }

    pub fn may_be_denied(&self) -> bool {
        matches!(self.keys[0], "scarce" | "prepaid")
    }

    pub fn spans_stores(&self) -> bool {
        self.keys.iter().any(|key| !BILLED.contains(key))
    }

    /// What it owes if it is admitted.
    pub fn cost(&self) -> u64 {
        self.actual.filter(|_| self.reserves()).unwrap_or(self.estimate)
    }

    /// In the form that [`crate::support::client::request`] reads.
    pub fn descriptors(&self) -> String {
        let descriptor = |key: &&str| {
            let cost = if key.ends_with("slots") { 1 } else { self.estimate };
            format!("{key}={},call={}*{cost}", self.owner, self.name)
        };
        self.keys.iter().map(descriptor).collect::<Vec<_>>().join(" ")
    }
}
