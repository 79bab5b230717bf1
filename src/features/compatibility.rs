//! Which features, algorithms and stores go together. Loading a policy checks it against these tables, and a
//! test checks that `docs/policy.md` matches them.

#[cfg(test)]
mod tests;

use crate::{
    algorithm::Algorithm,
    policy::{Field, Problem, Record},
};

/// The kinds of store that support a limit, with one bit for each entry of [`STORES`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StoreKinds {
    for_algorithm: u8,
    /// The limit's features, with one bit for each entry of [`FEATURES`].
    features: u16,
}

const MEMORY: u8 = 1 << 0;
const REDIS: u8 = 1 << 1;
const POSTGRES: u8 = 1 << 2;
const EVERY_STORE: u8 = MEMORY | REDIS | POSTGRES;

/// Each kind of store: its backend's name, its bit, and the error for an algorithm that it does not support.
const STORES: [(&str, u8, &str); 3] = [
    ("memory", MEMORY, "memory does not hold this algorithm"),
    ("redis", REDIS, "Redis does not hold this algorithm"),
    ("postgres", POSTGRES, "PostgreSQL holds fixed windows, sliding counters and buckets"),
];

/// The name that these tables use for a limit with no `algorithm`.
const CLASSIC: &str = "classic";

/// Each algorithm, and the stores that support it.
const ALGORITHMS: [(&str, u8); 8] = [
    (CLASSIC, EVERY_STORE),
    ("fixed_window", EVERY_STORE),
    ("sliding_log", MEMORY | REDIS),
    ("sliding_counter", EVERY_STORE),
    ("token_bucket", EVERY_STORE),
    ("gcra", EVERY_STORE),
    ("leaky_bucket", EVERY_STORE),
    ("concurrency", MEMORY | REDIS),
];

const EVERY_ALGORITHM: [&str; ALGORITHMS.len()] = {
    let (mut names, mut index) = ([""; ALGORITHMS.len()], 0);
    while index < names.len() {
        names[index] = ALGORITHMS[index].0;
        index += 1;
    }
    names
};

struct Feature {
    /// The name used in the docs and in `conflicts`.
    name: &'static str,
    /// Finds the field that turns it on.
    find: for<'r> fn(&'r Record<'r>) -> Option<&'r Field<'r>>,
    algorithms: &'static [&'static str],
    /// The error for any other algorithm, whose name replaces `{}`.
    wrong_algorithm: &'static str,
    /// The features that it cannot be used with, each with the error.
    conflicts: &'static [(&'static str, &'static str)],
    /// The stores that do not support it, each with the error.
    not_in: &'static [(u8, &'static str)],
}

const FEATURES: [Feature; 10] = [
    Feature {
        name: "`calendar`",
        find: |limit| limit.get("calendar"),
        algorithms: &["fixed_window"],
        wrong_algorithm: "`calendar` cannot be used with {}: use fixed_window",
        conflicts: &[],
        not_in: &[],
    },
    Feature {
        name: "A price list",
        find: |limit| {
            limit.get("cost").filter(|cost| cost.records().next().is_some()).or(limit.get("prices"))
        },
        algorithms: &[
            "fixed_window",
            "sliding_log",
            "sliding_counter",
            "token_bucket",
            "gcra",
            "leaky_bucket",
        ],
        wrong_algorithm: "a price list needs `algorithm`, and one that limits a rate",
        conflicts: &[],
        not_in: &[],
    },
    Feature {
        name: "`hold`",
        find: |limit| limit.get("hold"),
        algorithms: &[
            CLASSIC,
            "fixed_window",
            "sliding_log",
            "sliding_counter",
            "token_bucket",
            "gcra",
            "concurrency",
        ],
        wrong_algorithm: "`hold` cannot be used with {}: use token_bucket",
        conflicts: &[],
        not_in: &[],
    },
    Feature {
        name: "`charge: always`",
        find: |limit| {
            limit.get("charge").filter(|field| field.text().eq_ignore_ascii_case("always"))
        },
        algorithms: &[
            CLASSIC,
            "fixed_window",
            "sliding_log",
            "sliding_counter",
            "token_bucket",
            "gcra",
        ],
        wrong_algorithm: "`charge: always` cannot be used with {}, where a denied call takes no turn: use token_bucket",
        conflicts: &[],
        not_in: &[],
    },
    Feature {
        name: "`lease`",
        find: |limit| limit.get("lease"),
        algorithms: &["fixed_window", "token_bucket", "gcra"],
        wrong_algorithm: "`lease` needs `algorithm`: fixed_window, token_bucket or gcra",
        conflicts: &[
            ("`hold`", "`lease` cannot be used with `hold` or `charge: always`"),
            ("`charge: always`", "`lease` cannot be used with `hold` or `charge: always`"),
        ],
        not_in: &[],
    },
    Feature {
        name: "`block`",
        find: |limit| limit.get("block"),
        algorithms: &[
            CLASSIC,
            "fixed_window",
            "sliding_log",
            "sliding_counter",
            "token_bucket",
            "gcra",
            "leaky_bucket",
        ],
        wrong_algorithm: "`block` needs a limit on a rate, so it cannot be used with {}",
        conflicts: &[(
            "`lease`",
            "`block` cannot be used with `lease`, under which a replica admits without asking",
        )],
        not_in: &[(POSTGRES, "PostgreSQL holds no `block`")],
    },
    Feature {
        name: "`fair`",
        find: |limit| limit.get("fair"),
        algorithms: &["token_bucket", "concurrency"],
        wrong_algorithm: "`fair` needs `algorithm`: token_bucket or concurrency",
        conflicts: &[
            (
                "`lease`",
                "`fair` cannot be used with `lease`, under which a replica admits without asking",
            ),
            (
                "`block`",
                "`fair` cannot be used with `block`, which would shut every tenant out of the pool",
            ),
            (
                "`charge: always`",
                "`fair` cannot be used with `charge: always`, under which a denied tenant drains the pool",
            ),
        ],
        not_in: &[(POSTGRES, "PostgreSQL holds neither `fair` nor `adaptive`")],
    },
    Feature {
        name: "`adaptive`",
        find: |limit| limit.get("adaptive"),
        algorithms: &["concurrency"],
        wrong_algorithm: "`adaptive` needs `algorithm: concurrency`",
        conflicts: &[],
        not_in: &[(POSTGRES, "PostgreSQL holds neither `fair` nor `adaptive`")],
    },
    Feature {
        name: "`pausable`",
        find: |limit| limit.get("pausable").filter(|field| field.flag().unwrap_or(true)),
        algorithms: &EVERY_ALGORITHM,
        wrong_algorithm: "`pausable` cannot be used with {}",
        conflicts: &[
            (
                "`lease`",
                "`pausable` cannot be used with `lease`, under which a replica admits without asking",
            ),
            (
                "`block`",
                "`pausable` cannot be used with `block`, which would punish a call in a pause",
            ),
        ],
        not_in: &[(POSTGRES, "PostgreSQL holds no pauses: put `pausable` on a limit in Redis")],
    },
    Feature {
        name: "`notify`",
        find: |limit| limit.get("notify").filter(|field| field.texts().next().is_some()),
        algorithms: &[CLASSIC, "fixed_window"],
        wrong_algorithm: "`notify` cannot be used with {}: use fixed_window",
        conflicts: &[(
            "`lease`",
            "`notify` cannot be used with `lease`, under which units count before they are used",
        )],
        not_in: &[(MEMORY, "`notify` needs PostgreSQL"), (REDIS, "`notify` needs PostgreSQL")],
    },
];

/// Refuses a limit whose features do not fit its algorithm or each other. Returns the stores that support it.
pub fn check<'r>(limit: &'r Record<'r>, algorithm: Algorithm) -> Result<StoreKinds, Problem> {
    let (name, shown) = match algorithm.is_classic() {
        true => (CLASSIC, "a limit with no `algorithm`"),
        false => (algorithm.name(), algorithm.name()),
    };
    let used = || FEATURES.iter().filter_map(|feature| Some((feature, (feature.find)(limit)?)));
    let of_algorithm = ALGORITHMS.iter().find(|(listed, _)| *listed == name);
    for (feature, field) in used() {
        if !feature.algorithms.contains(&name) {
            return Err(field.origin.problem(feature.wrong_algorithm.replace("{}", shown)));
        }
        let is_used = |name| used().any(|(other, _)| other.name == name);
        if let Some((_, cause)) = feature.conflicts.iter().find(|(other, _)| is_used(*other)) {
            return Err(field.origin.problem(*cause));
        }
    }
    let bit_if_used =
        |(at, feature): (usize, &Feature)| u16::from((feature.find)(limit).is_some()) << at;
    Ok(StoreKinds {
        for_algorithm: of_algorithm.map_or(0, |(_, stores)| *stores),
        features: FEATURES.iter().enumerate().map(bit_if_used).sum(),
    })
}

impl StoreKinds {
    pub const ALL: Self = Self { for_algorithm: EVERY_STORE, features: 0 };

    /// Why a store of this kind does not support the limit. None if it does.
    pub fn why_unsupported(self, kind: &str) -> Option<&'static str> {
        let Some(&(_, store, cause)) = STORES.iter().find(|(name, ..)| *name == kind) else {
            return Some("its kind is not in the table of compatibility");
        };
        if self.for_algorithm & store == 0 {
            return Some(cause);
        }
        let used = FEATURES.iter().enumerate().filter(|(at, _)| self.features >> at & 1 == 1);
        used.flat_map(|(_, feature)| feature.not_in)
            .find(|(bit, _)| *bit == store)
            .map(|(_, cause)| *cause)
    }
}
