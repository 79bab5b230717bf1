//! Compiles YAML policies into an immutable tree that maps descriptors to limits. It does no I/O.

pub mod budget;
mod checks;
mod compile;
mod denial;
pub mod foreign;
mod hash;
mod keys;
mod limit;
pub mod matching;
pub mod problem;
pub mod reloading;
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
    checks::changes::{Change, changes, restarts},
    compile::MAX_LIMITS_PER_RULE,
    denial::{DenialBody, DenialHeaders, Template},
    keys::{AddressType, Keys},
    limit::{
        FailureAnswer, Limit,
        stores::{DEFAULT_STORE, StoreName, read_store_name},
    },
    matching::step::{Pattern, Step},
    problem::{Origin, Problem, Problems, suggest},
    requests::{Input, RequestDescriptor, ValueSource},
    secrets::{Secrets, digest, is_digest},
    yaml::{
        dialect::Dialect,
        node::{Field, Record},
        read_plain_yaml, read_records, read_yaml_documents,
        schema::{Schema, SchemaField, Shape},
    },
};
use crate::algorithm::{Action, Algorithm};

/// A descriptor whose only key is one of these is an instruction to Penstock, and matches no rule.
pub const INSTRUCTION_KEYS: [&str; 4] =
    ["penstock.settle", "penstock.amount", "penstock.status", "penstock.pause"];

pub const MAX_FILE_BYTES: u64 = 32 << 20;

/// One key and value of a descriptor. They are bytes because Envoy forwards headers that may not be UTF-8.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub key: Bytes,
    /// The value that budgets, overrides and reports use, once `keys` has normalized it.
    pub value: Bytes,
    /// Boxed because few entries have one.
    original: Option<Box<Original>>,
}

/// What rule matching needs to know about a value as it was before `keys` normalized it.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Original {
    /// The full address, when the normalized value is its network.
    Address(Bytes),
    /// The path as it was sent, when normalization changed only letter case or a trailing slash.
    Path(Bytes),
    /// A path that needed more than that, such as resolving `..`, or that servers may read in different ways.
    RepairedPath,
}

impl Entry {
    pub fn new(key: Bytes, value: Bytes) -> Self {
        Self { key, value, original: None }
    }

    /// Returns a copy that does not keep the whole message that it came in alive.
    pub fn detached(&self) -> Self {
        let copy = |bytes: &Bytes| Bytes::copy_from_slice(bytes);
        let original = self.original.as_deref().map(|original| match original {
            Original::Address(whole) => Original::Address(copy(whole)),
            Original::Path(sent) => Original::Path(copy(sent)),
            Original::RepairedPath => Original::RepairedPath,
        });
        Self { key: copy(&self.key), value: copy(&self.value), original: original.map(Box::new) }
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
    /// Maps each [`Rule::tag`] to its rule's id.
    tagged_rules: HashMap<u64, usize>,
    /// Maps each domain's tag, which its reservations' ids carry, to the domains that have it.
    tagged_domains: HashMap<[u8; 4], Vec<usize>>,
    /// The stores that limits name, other than the default store.
    pub stores: Vec<StoreName>,
    pub warnings: Vec<Problem>,
    /// A hash that is equal for policies that behave the same, however they were written. Empty if no policy
    /// was compiled.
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

    /// Whether a key is secret in a descriptor that matched no rule. The descriptor may have been meant for
    /// another domain, so the secrets of other domains count too.
    pub fn is_secret(&self, domain: &[u8], key: &[u8]) -> bool {
        let declared = self.domain(domain).and_then(|domain| domain.secrets.declaration(key));
        declared.unwrap_or_else(|| self.all_secrets.covers(key))
    }

    /// Returns the secrets to hide in a domain's stored data. If the domain is not in the policy, returns the
    /// secrets of all domains.
    pub fn secrets_of(&self, domain: &str) -> &Secrets {
        self.domain(domain.as_bytes()).map_or(&self.all_secrets, |domain| &domain.secrets)
    }

    /// Switches every limit except concurrency limits to this algorithm. A leaky bucket gets its period as
    /// its `max_delay`, up to the maximum.
    pub fn with_algorithm(mut self, algorithm: Algorithm) -> Self {
        for limit in self.rules.iter_mut().flat_map(|rule| Arc::make_mut(&mut rule.limits)) {
            let current = limit.rate.algorithm;
            if !current.has_permits() && current.name() != algorithm.name() {
                let queueing = algorithm.with_max_delay(limit.rate.period.min(MAX_DELAY));
                limit.rate.algorithm = queueing.unwrap_or(algorithm);
                limit.charge = Action::ChargeAdmitted;
                limit.features.drop_algorithm_specific();
            }
        }
        self
    }

    pub fn domains_tagged(&self, tag: [u8; 4]) -> impl Iterator<Item = &Domain> {
        self.tagged_domains.get(&tag).into_iter().flatten().map(|&id| &self.all_domains[id])
    }

    pub fn rule_tagged(&self, tag: u64) -> Option<&Rule> {
        self.tagged_rules.get(&tag).map(|&id| &self.rules[id])
    }

    /// Returns a domain's typed keys. Returns `None` without a lookup if no domain has any.
    pub fn keys_of(&self, domain: &[u8]) -> Option<&keys::Keys> {
        self.has_keys.then(|| self.domain(domain))?.map(|domain| &domain.keys)
    }

    /// Returns the rule that matches the whole descriptor. A live rule is preferred to a shadow.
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
    pub denial_headers: DenialHeaders,
    /// Whether callers may ask for refunds. Settling a reservation can refund either way.
    pub refunds: bool,
    pub keys: keys::Keys,
    pub secrets: Arc<Secrets>,
    /// How the gate turns an HTTP request into descriptors. Empty if the domain has no `requests`.
    pub requests: Vec<RequestDescriptor>,
    /// Where the YAML documents that define the domain start.
    pub origins: Vec<Origin>,
    pub root: matching::Level,
    /// `root` without the rules whose limits are all added shadows (see [`Limit::is_added_shadow`]). `None`
    /// if there are no such rules.
    pub live_root: Option<matching::Level>,
}

#[derive(Debug)]
pub struct Rule {
    /// Its index in [`PolicySet::rules`].
    pub id: usize,
    pub domain: Arc<str>,
    /// The path, as in `route=/login,account`, with a digest for each secret.
    pub label: Arc<str>,
    /// Identifies the rule in reservations, which may outlive this policy. 0 if no limit has `hold`.
    pub tag: u64,
    pub path: Box<[Arc<Step>]>,
    /// Empty if the rule is `unlimited`.
    pub limits: Arc<[Limit]>,
    /// The limits that this rule switches off in any call that it matches.
    pub replaces: Box<[Replaced]>,
    pub quota_mode: bool,
    pub detailed_metric: bool,
    /// Whether metric labels include callers' values. This field and the next two are computed ahead from
    /// `path`, which in a large policy is unlikely to be in the CPU's cache.
    pub labels_values: bool,
    /// Whether any step of `path` has `share_threshold`.
    pub shares_threshold: bool,
    /// Whether any step of `path` has a regular expression with named groups.
    pub has_groups: bool,
    /// The secrets of the rule's domain.
    pub secrets: Arc<Secrets>,
    pub headers: HeaderFamilies,
    /// Whether this rule or one above it sets `headers`. Only then do headers show limits with a price list.
    pub asks_for_headers: bool,
    pub denial: DenialBody,
    pub denial_headers: DenialHeaders,
    pub metadata: Option<serde_json::Map<String, serde_json::Value>>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Replaced {
    pub name: Box<str>,
    /// Set if the replacing limit is an added shadow, which must not switch off a live limit.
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
