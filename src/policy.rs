//! Policies: from YAML text to an immutable tree that maps descriptors to limits. No I/O.

pub mod budget;
mod checks;
mod compile;
mod denial;
mod hash;
mod keys;
mod limit;
pub mod matching;
pub mod problem;
mod requests;
mod secrets;
pub mod yaml;

#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;

use self::limit::rate::MAX_DELAY;
pub use self::{
    budget::{
        BudgetKey, PARTITIONS,
        owners::Owners,
        target::{Naming, Target},
    },
    checks::changes::fresh_budgets,
    compile::MAX_LIMITS_PER_RULE,
    denial::{DenialBody, Template},
    keys::AddressType,
    limit::{
        FailureAnswer, Limit,
        stores::{DEFAULT_STORE, StoreName, read_store_name},
    },
    matching::step::{Pattern, Step},
    problem::{Origin, Problem, suggest},
    requests::{RequestDescriptor, ValueSource},
    secrets::{Secrets, digest, is_digest},
    yaml::{
        dialect::Dialect,
        node::{Field, Record},
        read_plain_yaml, read_records, read_yaml_documents,
        schema::{Schema, SchemaField, Shape},
    },
};
use crate::algorithm::{Action, Algorithm};

pub const MAX_FILE_BYTES: u64 = 32 << 20;

/// One key and value of a descriptor. Bytes, because Envoy forwards headers as they came.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub key: Bytes,
    /// Who the caller is, to budgets, overrides and reports.
    pub value: Bytes,
    /// Boxed, as it is rare.
    original: Option<Box<Original>>,
}

/// What rules need to know of a value from before `keys` respelt it.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Original {
    /// The whole address, where the value is its network.
    Address(Bytes),
    /// A path as it was written, which differs only in letter case or a final slash.
    Path(Bytes),
    /// A path that differed in more than that.
    RepairedPath,
}

impl Entry {
    pub fn new(key: Bytes, value: Bytes) -> Self {
        Self { key, value, original: None }
    }

    fn matched_value(&self) -> &[u8] {
        match self.original.as_deref() {
            Some(Original::Address(whole)) => whole,
            _ => &self.value,
        }
    }

    fn is_respelt_path(&self) -> bool {
        matches!(self.original.as_deref(), Some(Original::Path(_) | Original::RepairedPath))
    }
}

/// The text of one policy file.
pub struct Source {
    pub name: Arc<str>,
    pub text: String,
}

#[derive(Debug, Default)]
pub struct PolicySet {
    domains: HashMap<Box<[u8]>, usize>,
    all_domains: Vec<Domain>,
    /// Whether any domain has a key with a type.
    has_keys: bool,
    /// Whether any limit takes its `anchor` from an entry.
    pub has_anchor_keys: bool,
    /// Whether any limit has a price list.
    pub has_prices: bool,
    /// The rules that carry limits, or `unlimited`.
    pub rules: Vec<Rule>,
    /// The ids of those that have a [`Rule::tag`].
    tagged_rules: HashMap<u64, usize>,
    /// The stores that limits name, the default aside.
    pub stores: Vec<StoreName>,
    pub warnings: Vec<Problem>,
    /// The same for policies that do the same, however they were written. Empty if none was compiled.
    pub hash: String,
    /// The keys that any domain declares secret.
    all_secrets: Secrets,
}

impl PolicySet {
    pub fn compile(sources: &[Source]) -> Result<Self, Problem> {
        Self::compile_with(sources, Dialect::Native)
    }

    pub fn compile_with(sources: &[Source], dialect: Dialect) -> Result<Self, Problem> {
        compile::compile(sources, dialect)
    }

    pub fn domain(&self, name: &[u8]) -> Option<&Domain> {
        self.domains.get(name).map(|&id| &self.all_domains[id])
    }

    pub fn domains(&self) -> &[Domain] {
        &self.all_domains
    }

    /// For a descriptor with no rule. It may have been meant for another domain, whose secrets count too.
    pub fn is_secret(&self, domain: &[u8], key: &[u8]) -> bool {
        let own = self.domain(domain).and_then(|domain| domain.secrets.declaration(key));
        own.unwrap_or_else(|| self.all_secrets.covers(key))
    }

    /// For what a rule has stored. A domain that is no longer in the policy gets those of all the others.
    pub fn secrets_of(&self, domain: &str) -> &Secrets {
        self.domain(domain.as_bytes()).map_or(&self.all_secrets, |domain| &domain.secrets)
    }

    /// The same policy with this algorithm for every limit but those on concurrency. A leaky bucket
    /// gets its period as its `max_delay`.
    pub fn with_algorithm(mut self, algorithm: Algorithm) -> Self {
        for limit in self.rules.iter_mut().flat_map(|rule| Arc::make_mut(&mut rule.limits)) {
            let own = limit.rate.algorithm;
            if !own.has_permits() && own.name() != algorithm.name() {
                let queueing = algorithm.with_max_delay(limit.rate.period.min(MAX_DELAY));
                limit.rate.algorithm = queueing.unwrap_or(algorithm);
                limit.charge = Action::ChargeAdmitted;
                limit.features.drop_algorithm_specific();
            }
        }
        self
    }

    pub fn rule_tagged(&self, tag: u64) -> Option<&Rule> {
        self.tagged_rules.get(&tag).map(|&id| &self.rules[id])
    }

    /// None at once in a policy that declares none.
    pub fn keys_of(&self, domain: &[u8]) -> Option<&keys::Keys> {
        self.has_keys.then(|| self.domain(domain))?.map(|domain| &domain.keys)
    }

    /// The rule on whose level the descriptor ends. A live one comes before a shadow.
    pub fn find(&self, domain: &Domain, entries: &[Entry]) -> Option<&Rule> {
        self.find_with_shadow(domain, entries).0
    }
}

#[derive(Debug)]
pub struct Domain {
    /// Its index in [`PolicySet::domains`].
    pub id: usize,
    pub name: Arc<str>,
    pub headers: HeaderFamilies,
    pub denial: DenialBody,
    /// Whether a caller may give cost back, other than by settling.
    pub refunds: bool,
    pub keys: keys::Keys,
    pub secrets: Arc<Secrets>,
    /// Empty unless it has a gate.
    pub requests: Vec<RequestDescriptor>,
    /// The documents that it is made of.
    pub origins: Vec<Origin>,
    pub root: matching::Level,
    /// `root` without the rules that hold only added shadows, if it has any.
    pub live_root: Option<matching::Level>,
}

#[derive(Debug)]
pub struct Rule {
    /// Its index in [`PolicySet::rules`].
    pub id: usize,
    pub domain: Arc<str>,
    /// The path, as in `route=/login,account`, with a digest for each secret.
    pub label: Arc<str>,
    /// Names it in a reservation, which may outlive this policy. 0 if no limit has `hold`.
    pub tag: u64,
    pub path: Box<[Arc<Step>]>,
    /// Empty if the rule is `unlimited`.
    pub limits: Arc<[Limit]>,
    /// The limits that this rule switches off in any call that it matches.
    pub replaces: Box<[Replaced]>,
    pub quota_mode: bool,
    pub detailed_metric: bool,
    /// Whether metric labels hold callers' values. Like the next field it sums up `path`, which in a
    /// large policy is out of the CPU's cache.
    pub labels_values: bool,
    /// Whether any step of `path` has `share_threshold`.
    pub shares_threshold: bool,
    /// Whether any has a regular expression with named groups.
    pub has_groups: bool,
    /// Its domain's.
    pub secrets: Arc<Secrets>,
    pub headers: HeaderFamilies,
    /// Whether it, or a rule above it, names them. Only then do they show a limit with a price list.
    pub asks_for_headers: bool,
    pub denial: DenialBody,
    pub metadata: Option<serde_json::Map<String, serde_json::Value>>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Replaced {
    pub name: Box<str>,
    /// An added shadow switches off no live limit.
    pub only_if_shadow: bool,
}

/// Which rate-limit headers an answer carries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HeaderFamilies {
    pub draft_06: bool,
    pub x_ratelimit: bool,
    pub x_ratelimit_epoch: bool,
    pub draft_10: bool,
    pub draft_12: bool,
}

impl HeaderFamilies {
    pub const NATIVE_DEFAULT: Self = Self {
        draft_06: true,
        x_ratelimit: false,
        x_ratelimit_epoch: false,
        draft_10: true,
        draft_12: false,
    };
}
