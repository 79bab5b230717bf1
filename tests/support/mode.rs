//! Starts a replica in either mode, so that one test serves both.

use super::penstock::{Penstock, command};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Serve,
    /// Classic limits are kept under the Go service's keys.
    DropIn,
}

pub const MODES: [Mode; 2] = [Mode::Serve, Mode::DropIn];

impl Mode {
    pub fn start(self, url: &str, rules: &str) -> Penstock {
        self.start_with(url, rules, &[])
    }

    /// In both modes a limit fails open unless it says otherwise, so that a failure admits too many.
    pub fn start_with(self, url: &str, rules: &str, variables: &[(&str, &str)]) -> Penstock {
        eprintln!("{self:?} on {url}");
        let mut command = command();
        command.env("PENSTOCK_ON_STORE_FAILURE", "open");
        match (self, url.split_once("://").unwrap()) {
            (Self::DropIn, ("redis", rest)) => {
                command.envs([("REDIS_TYPE", "single"), ("REDIS_URL", rest)])
            }
            (Self::DropIn, ("redis+cluster", rest)) => {
                command.envs([("REDIS_TYPE", "cluster"), ("REDIS_URL", rest)])
            }
            _ => command.env("PENSTOCK_REDIS", url),
        };
        match self {
            Self::Serve => command.arg("serve"),
            Self::DropIn => command.arg("ratelimit").envs([
                ("DEBUG_HOST", "127.0.0.1"),
                ("DEBUG_PORT", "0"),
                ("LOG_LEVEL", "info"),
                ("USE_STATSD", "false"),
            ]),
        };
        command.envs(variables.iter().copied());
        Penstock::start_as(command, rules)
    }
}

/// The keys of [`a_rule_for_each_algorithm`].
pub const ALGORITHMS: [&str; 8] = [
    "classic",
    "fixed_window",
    "sliding_counter",
    "sliding_log",
    "token_bucket",
    "gcra",
    "leaky_bucket",
    "concurrency",
];

/// Each admits `limit` calls, and no more for as long as a test lasts.
pub fn a_rule_for_each_algorithm(limit: u64) -> String {
    let rule = |key: &str| {
        let rate = match key {
            "classic" => format!("unit: year, requests_per_unit: {limit}"),
            "concurrency" => format!("algorithm: {key}, limit: {limit}, hold: 1h"),
            "gcra" => format!("algorithm: {key}, limit: {limit}, burst: {limit}, per: 365d"),
            "leaky_bucket" => {
                format!("algorithm: {key}, limit: 1, per: 10m, max_delay: {}m", 10 * (limit - 1))
            }
            _ => format!("algorithm: {key}, limit: {limit}, per: 365d"),
        };
        format!("- {{ key: {key}, rate_limit: {{ {rate} }} }}\n")
    };
    ALGORITHMS.map(rule).concat()
}
