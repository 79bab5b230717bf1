//! What is measured.

use std::net::Ipv4Addr;

use crate::{
    support::client::{RateLimitRequest, request},
    wire::{Pace, with_prefix},
};

const WINDOW: &str = "algorithm: fixed_window, limit: 1000000000, per: 365d";
const LEASED: &str = "algorithm: fixed_window, limit: 1000000000, per: 365d, lease: 10000";
const RESERVED: &str = "algorithm: fixed_window, limit: 1000000000, per: 365d, hold: 1h";
/// Every call draws on credit.
const TOPPED_UP: &str = "algorithm: fixed_window, limit: 0, per: 365d, notify: [80%, 100%]";
const TOPPED_UP_RESERVED: &str =
    "algorithm: fixed_window, limit: 0, per: 365d, notify: [80%, 100%], hold: 1h";
const BLOCKING: &str = "algorithm: fixed_window, limit: 1000000000, per: 365d, block: 1h";
const BUCKET: &str = "algorithm: token_bucket, limit: 1000000000, per: 1h";
const FAIR: &str = "algorithm: token_bucket, limit: 1000000000, per: 365d, fair: user";
const SLOTS: &str = "algorithm: concurrency, limit: 1000000000, hold: 1h";
const POOL: &str = "algorithm: concurrency, limit: 1000000000, hold: 1h, by: []";
const FAIR_POOL: &str = "algorithm: concurrency, limit: 1000000000, hold: 1h, fair: user";
const ADAPTIVE: &str =
    "algorithm: concurrency, limit: 1000000000, hold: 1h, adaptive: { latency: 1s }";
const ADAPTIVE_POOL: &str =
    "algorithm: concurrency, limit: 1000000000, hold: 1h, by: [], adaptive: { latency: 1s }";
const FULL_POOL: &str = "algorithm: concurrency, limit: 100, hold: 1h, by: []";
const FULL_FAIR_POOL: &str = "algorithm: concurrency, limit: 100, hold: 1h, fair: user";
const THREE_KEYS: &[&str] = &["user", "tenant", "route"];
const MANY: u32 = 100_000;
pub const TOKEN: &str = "9f2c41d07be35a68c1d4e07f3b92a6c5";

#[derive(Clone, Copy, PartialEq)]
pub enum Store {
    Redis,
    /// With so many milliseconds added to each round trip.
    DistantRedis(u64),
    Cluster,
    Memory,
    Postgres,
}

/// Who makes the calls.
#[derive(Clone, Copy, PartialEq)]
pub enum Callers {
    /// So many gRPC connections, dealt out among the replicas.
    Direct(usize),
    /// One Envoy, with one request in flight. The latencies are what its filter adds.
    Envoy,
    /// So many HTTP connections to the gate, with one request in flight on each.
    Gate(usize),
}

#[derive(Clone)]
pub struct Scenario {
    pub name: &'static str,
    /// A descriptor for each. `denied` has a limit of 1, `bucket` a token bucket, `all` one budget for all
    /// callers, and `nothing` no rule.
    pub keys: &'static [&'static str],
    pub values: u32,
    pub spell_value: fn(u32) -> String,
    /// The policy's `keys`, if it has any.
    pub key_types: &'static str,
    pub limit: &'static str,
    /// Each call is settled as soon as it is answered, and counts once.
    pub settles: bool,
    /// More calls are in flight than its limit admits, so any number may be denied.
    pub is_contended: bool,
    pub pace: Pace,
    pub callers: Callers,
    pub replicas: usize,
    pub store: Store,
    pub headers: bool,
    /// Rules for single values, beside the general ones.
    pub exact_rules: u32,
    /// Calls made beforehand, one to a batch, each a log's entry.
    pub prefill: u64,
    /// The cost of one early call. A fair bucket does its sums only once it is half empty.
    pub first_cost: u32,
    /// Each budget is granted ample credit beforehand.
    pub has_credit: bool,
    pub flags: &'static [&'static str],
    /// The server has a callers file, and each call sends [`TOKEN`].
    pub authorises: bool,
    /// Whether another service can run it, on its own policy.
    pub for_peers: bool,
    /// Whether the plain script runs it too.
    pub for_plain_script: bool,
    /// The scenario that it is a variation of.
    pub against: Option<&'static str>,
}

pub fn all(busy_rate: f64) -> Vec<Scenario> {
    let spread = Scenario {
        name: "100k-keys",
        keys: &["user"],
        values: MANY,
        spell_value: |number| format!("v{number}"),
        key_types: "",
        limit: WINDOW,
        settles: false,
        is_contended: false,
        pace: Pace::Closed(256),
        callers: Callers::Direct(4),
        replicas: 1,
        store: Store::Redis,
        headers: false,
        exact_rules: 0,
        prefill: 0,
        first_cost: 0,
        has_credit: false,
        flags: &[],
        authorises: false,
        for_peers: true,
        for_plain_script: false,
        against: None,
    };
    let own = |name| Scenario { name, for_peers: false, ..spread.clone() };
    let hot = |name| Scenario { values: 1, ..own(name) };
    let variation = |name| Scenario { against: Some(spread.name), ..own(name) };
    let billed =
        |name| Scenario { store: Store::Postgres, limit: RESERVED, settles: true, ..own(name) };
    let on_credit = |name, limit, against| Scenario {
        store: Store::Postgres,
        limit,
        has_credit: true,
        against: Some(against),
        ..own(name)
    };
    let slow = Pace::Fixed(2_000.0);
    let mesh = Scenario {
        name: "mesh",
        replicas: 8,
        callers: Callers::Direct(64),
        pace: Pace::Closed(64),
        ..spread.clone()
    };
    let distant = |name, millis| Scenario {
        name,
        store: Store::DistantRedis(millis),
        pace: slow,
        values: 10_000,
        ..spread.clone()
    };
    let addresses = Scenario {
        spell_value: |number| Ipv4Addr::from(0x0a00_0000 + number).to_string(),
        ..own("100k-addresses")
    };
    let address_key = Scenario {
        name: "address-key",
        key_types: "keys: { user: { type: address } }\n",
        against: Some(addresses.name),
        ..addresses.clone()
    };
    // Each call leaves its tenant owing a minute: long enough to be stored, and far too little to be denied.
    let fair = |name| Scenario {
        limit: FAIR,
        first_cost: 840_000_000,
        against: Some("token_bucket"),
        ..own(name)
    };
    let settled = |name, limit, against| Scenario { limit, settles: true, against, ..own(name) };
    let contended = |scenario| Scenario { values: 20, is_contended: true, ..scenario };
    vec![
        mesh.clone(),
        Scenario {
            name: "mesh-no-rule",
            keys: &["nothing"],
            for_peers: false,
            against: Some(mesh.name),
            ..mesh
        },
        distant("distant-2ms", 2),
        distant("distant-5ms", 5),
        Scenario { pace: Pace::Closed(256), ..distant("distant-busy", 2) },
        Scenario { callers: Callers::Envoy, values: 1_000, for_peers: true, ..own("envoy") },
        Scenario {
            limit: BUCKET,
            pace: Pace::Fixed(1_000.0),
            values: 1_000,
            for_plain_script: true,
            ..own("lone-call")
        },
        Scenario { for_peers: true, ..hot("hot-key") },
        spread.clone(),
        Scenario { keys: THREE_KEYS, ..variation("3-descriptors") },
        Scenario { authorises: true, ..variation("callers") },
        Scenario { keys: &["user", "bucket"], ..variation("2-algorithms") },
        Scenario { keys: &["user", "all"], ..variation("shared-budget") },
        Scenario { limit: RESERVED, ..variation("reserve") },
        Scenario { limit: RESERVED, settles: true, ..variation("reserve-settle") },
        Scenario { store: Store::Cluster, ..variation("cluster") },
        Scenario { store: Store::Cluster, keys: THREE_KEYS, ..variation("cluster-3-descriptors") },
        addresses,
        address_key,
        Scenario { limit: BLOCKING, ..variation("block") },
        Scenario { keys: &["denied"], for_peers: true, ..hot("denials") },
        Scenario { name: "2000-a-second", pace: slow, ..spread.clone() },
        Scenario { pace: Pace::Fixed(busy_rate), ..own("busy-rate") },
        Scenario { headers: true, ..hot("hot-key-headers") },
        Scenario { headers: true, ..own("100k-keys-headers") },
        Scenario {
            headers: true,
            callers: Callers::Gate(256),
            against: Some("100k-keys-headers"),
            ..own("gate")
        },
        Scenario {
            headers: true,
            callers: Callers::Direct(256),
            against: Some("gate"),
            ..own("256-connections")
        },
        Scenario { keys: &["nothing"], ..hot("no-rule") },
        Scenario {
            keys: &["nothing"],
            authorises: true,
            against: Some("no-rule"),
            ..hot("callers-no-rule")
        },
        Scenario { flags: &["--top-size", "0"], ..own("100k-keys-no-top") },
        Scenario { limit: BUCKET, for_peers: true, ..own("token_bucket") },
        Scenario { values: 10, ..fair("fair-10") },
        fair("fair-100k"),
        Scenario {
            limit: "algorithm: gcra, limit: 1000000000, per: 1h, burst: 1000000",
            ..own("gcra")
        },
        Scenario {
            limit: "algorithm: leaky_bucket, limit: 1000000000, per: 1h, max_delay: 1s",
            ..own("leaky_bucket")
        },
        Scenario {
            limit: "algorithm: sliding_counter, limit: 1000000000, per: 1d",
            ..own("sliding_counter")
        },
        Scenario {
            limit: "algorithm: sliding_log, limit: 1000000000, per: 1d",
            ..own("sliding_log")
        },
        Scenario { limit: SLOTS, ..own("concurrency") },
        settled("slots", SLOTS, None),
        settled("adaptive-slots", ADAPTIVE, Some("slots")),
        settled("pool", POOL, None),
        settled("fair-pool", FAIR_POOL, Some("pool")),
        settled("adaptive-pool", ADAPTIVE_POOL, Some("pool")),
        contended(settled("full-pool", FULL_POOL, None)),
        contended(settled("full-fair-pool", FULL_FAIR_POOL, Some("full-pool"))),
        Scenario { limit: LEASED, ..hot("lease") },
        Scenario {
            limit: LEASED,
            store: Store::DistantRedis(2),
            pace: slow,
            ..hot("lease-distant")
        },
        Scenario { store: Store::Memory, pace: slow, ..hot("memory") },
        Scenario { store: Store::Postgres, ..hot("postgres-hot") },
        Scenario { store: Store::Postgres, ..own("postgres-100k") },
        Scenario {
            store: Store::Postgres,
            pace: slow,
            replicas: 4,
            ..own("postgres-2000-a-second")
        },
        Scenario { values: 1, ..billed("postgres-settle-hot") },
        billed("postgres-settle-100k"),
        Scenario { values: 1, ..on_credit("postgres-credit-hot", TOPPED_UP, "postgres-hot") },
        on_credit("postgres-credit-100k", TOPPED_UP, "postgres-100k"),
        Scenario {
            settles: true,
            ..on_credit("postgres-credit-settle-100k", TOPPED_UP_RESERVED, "postgres-settle-100k")
        },
        Scenario {
            pace: Pace::Closed(1),
            callers: Callers::Direct(1),
            values: 1_000,
            ..billed("postgres-settle-lone")
        },
        Scenario { exact_rules: 10, ..own("10-rules") },
        Scenario { exact_rules: MANY, ..own("100k-rules") },
        Scenario {
            limit: "algorithm: sliding_log, limit: 1000000000, per: 100ms",
            ..hot("log-of-100")
        },
        Scenario {
            limit: "algorithm: sliding_log, limit: 1000000000, per: 1d",
            prefill: MANY.into(),
            ..hot("log-of-100k")
        },
    ]
}

impl Scenario {
    /// Names the scenario among `all` that this one is a variation of, directly or not, or else this one.
    pub fn family(&self, all: &[Self]) -> &'static str {
        let varied = all.iter().find(|other| self.against == Some(other.name));
        varied.map_or(self.name, |varied| varied.family(all))
    }

    pub fn policy(&self) -> String {
        let headers = if self.headers { "" } else { "headers: []\n" };
        let mut text = format!(
            "domain: bench\n{headers}{}policies: {{ limit: {{ {} }} }}\ndescriptors:\n",
            self.key_types, self.limit
        );
        if matches!(self.callers, Callers::Gate(_)) {
            text.insert_str(0, "requests: [{ user: $header.x-user }]\n");
        }
        text += "- { key: denied, rate_limit: { algorithm: fixed_window, limit: 1, per: 365d } }\n";
        text += &format!("- {{ key: bucket, rate_limit: {{ {BUCKET} }} }}\n");
        text += &format!("- {{ key: all, rate_limit: {{ {WINDOW}, by: [] }} }}\n");
        text.extend(
            THREE_KEYS
                .iter()
                .filter(|key| {
                    !self.limit.contains("fair: user") && !self.limit.contains("by: []")
                        || **key == "user"
                })
                .map(|key| format!("- {{ key: {key}, policy: limit }}\n")),
        );
        text.extend(
            (0..self.exact_rules)
                .map(|value| format!("- {{ key: user, value: v{value}, policy: limit }}\n")),
        );
        text
    }

    /// Twenty teams, and then the caller, whose token is in the file `token`.
    pub fn callers() -> String {
        let team =
            |number| format!("- {{ anyone: true, domains: [team-{number}], may: [check] }}\n");
        (0..20).map(team).collect::<String>()
            + "- { token_file: token, domains: [bench], may: [check] }"
    }

    /// The nearest that envoyproxy/ratelimit's format has, for drop-in mode.
    pub fn classic_policy() -> String {
        let rule = |key, limit| {
            format!(
                "- {{ key: {key}, rate_limit: {{ unit: year, requests_per_unit: {limit} }} }}\n"
            )
        };
        let rules: String = THREE_KEYS.iter().map(|key| rule(*key, 1_000_000_000)).collect();
        format!("domain: bench\ndescriptors:\n{rules}{}", rule("denied", 1))
    }

    /// Each with gRPC's prefix.
    pub fn messages(&self) -> Vec<Vec<u8>> {
        (0..self.values).map(|number| self.message(number, 0)).collect()
    }

    pub fn message(&self, number: u32, hits_addend: u32) -> Vec<u8> {
        let value = (self.spell_value)(number);
        let descriptors: Vec<_> = self.keys.iter().map(|key| format!("{key}={value}")).collect();
        with_prefix(&RateLimitRequest {
            domain: "bench".into(),
            hits_addend,
            ..request(&descriptors.join(" "))
        })
    }
}
