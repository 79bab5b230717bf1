//! A budget's identity. It names keys in Redis, so changing it makes a new format version.
//!
//! The identity has two halves, each digested with its parts length-prefixed: the owner (domain
//! and entries) and the meter (budget name, kind, period, shadow). The key is their exclusive or,
//! so a descriptor's values are digested once however many limits it has.

use std::{
    hash::{Hash, Hasher},
    sync::Arc,
};

use smallvec::SmallVec;

use super::{
    Calendar, Entry, Limit, Problem, Step,
    node::{Field, Record},
    problem::suggest,
};
use crate::{
    algorithm::{Kind, Rate},
    time::Micros,
};

/// Budgets fall into this many groups, by owner. On Redis Cluster each group lives in one slot.
pub const PARTITIONS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BudgetKey {
    pub digest: [u8; 16],
    pub partition: u8,
}

impl BudgetKey {
    pub fn new(digest: [u8; 16], partition: u8) -> Self {
        Self { digest, partition: partition % PARTITIONS as u8 }
    }

    /// The key of this budget's block, which lies in the same partition.
    pub fn of_block(&self) -> Self {
        self.tagged(b"a budget's block")
    }

    /// The same for where its adaptive limit stands.
    pub fn of_level(&self) -> Self {
        self.tagged(b"a budget's level")
    }

    fn tagged(&self, tag: &[u8; 16]) -> Self {
        let digest = u128::from_le_bytes(self.digest) ^ u128::from_le_bytes(*tag);
        Self { digest: digest.to_le_bytes(), ..*self }
    }

    /// Spreads budgets evenly over up to 65,536 shards.
    pub fn shard(&self, shards: usize) -> usize {
        usize::from(u16::from_le_bytes([self.digest[0], self.digest[1]])) % shards
    }
}

impl Hash for BudgetKey {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u128(u128::from_le_bytes(self.digest));
    }
}

/// The part of a budget's identity that the policy fixes.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct BudgetScope {
    pub name: Option<Arc<str>>,
    /// What tells owners apart, by position among the entries and then their [`groups`]. None for all
    /// the entries, in their own order.
    pub by: Option<Arc<[u8]>>,
    meter: u128,
}

impl BudgetScope {
    pub fn bare(rate: &Rate) -> Self {
        Self { name: None, by: None, meter: meter_digest(None, rate, None, false) }
    }

    pub fn read(
        record: &Record,
        path: &[Arc<Step>],
        rate: &Rate,
        calendar: Option<&Calendar>,
        shadow: bool,
    ) -> Result<Self, Problem> {
        let name = record.text("budget");
        let anchor = anchor_entry(record, path)?;
        let mut by: Vec<u8> = (0..path.len() as u8).filter(|&own| Some(own) != anchor).collect();
        let keys = keys_of(path);
        let key_at = |position: &u8| keys[usize::from(*position)];
        if let Some(field) = record.get("by") {
            by = positions_of(field, &keys)?;
        } else if let Some(fair) = record.get("fair") {
            by.retain(|position| fair.texts().all(|tenant| tenant != key_at(position)));
        }
        if name.is_some() {
            // Rules that share a budget may nest its keys in different orders.
            by.sort_by_key(key_at);
        }
        let is_all = by.iter().copied().eq(0..path.len() as u8);
        Ok(Self {
            name: name.map(Arc::from),
            by: (!is_all).then(|| by.into()),
            meter: meter_digest(name, rate, calendar, shadow),
        })
    }
}

/// A rule's keys, and then its [`groups`].
pub(super) fn keys_of(path: &[Arc<Step>]) -> Vec<&str> {
    let keys = path.iter().map(|step| &*step.key).chain(groups(path).map(|(_, name)| name));
    keys.take(u8::MAX.into()).collect()
}

/// Where among [`keys_of`] a rule the ones stand that a field lists.
pub(super) fn positions_of(field: &Field, keys: &[&str]) -> Result<Vec<u8>, Problem> {
    if let Some(stray) = field.texts().find(|wanted| !keys.contains(wanted)) {
        let (name, hint) = (&field.key, suggest(stray, keys.iter().copied()));
        return Err(field.origin.problem(format!(
            "`{name}` names {stray:?}, which is not a key of this rule, or a group of its regex: {hint}"
        )));
    }
    let is_wanted =
        |&position: &u8| field.texts().any(|wanted| wanted == keys[usize::from(position)]);
    Ok((0..keys.len() as u8).filter(is_wanted).collect())
}

/// The position of the key that a limit's `anchor` names, if it names one.
pub(super) fn anchor_entry(record: &Record, path: &[Arc<Step>]) -> Result<Option<u8>, Problem> {
    let Some(anchor) = record.records("anchor").next() else { return Ok(None) };
    let key = anchor.text("key").ok_or_else(|| anchor.origin.problem("`anchor` needs a `key`"))?;
    let position = path.iter().position(|step| *step.key == *key).ok_or_else(|| {
        let hint = suggest(key, path.iter().map(|step| &*step.key));
        anchor
            .origin
            .problem(format!("`anchor` names {key:?}, which is not a key of this rule: {hint}"))
    })?;
    Ok(Some(position as u8))
}

/// The named groups of a rule's regular expressions, each with its entry's position. A key of the same
/// name hides one.
pub(super) fn groups(path: &[Arc<Step>]) -> impl Iterator<Item = (usize, &str)> {
    let all = path.iter().enumerate().flat_map(|(position, step)| {
        let names = step.regex().into_iter().flat_map(|regex| regex.capture_names().flatten());
        names.map(move |name| (position, name))
    });
    all.filter(|(_, name)| path.iter().all(|step| *step.key != **name))
}

impl Limit {
    pub fn budget_name(&self) -> Option<&str> {
        self.scope.name.as_deref()
    }

    /// Whether its budget is neither named nor shared `by` some entries.
    pub fn has_plain_budget(&self) -> bool {
        self.scope.name.is_none() && self.scope.by.is_none()
    }

    /// This limit with a caller's numbers. A calendar stays if the period is its usual one.
    pub fn with_rate(&self, limit: u64, period: Micros) -> Self {
        let has_no_period = self.rate.algorithm.kind() == Kind::Concurrency;
        if has_no_period || period == self.rate.period {
            return Self { rate: Rate { limit, ..self.rate }, ..self.clone() };
        }
        let rate = Rate { limit, period, ..self.rate };
        let meter = meter_digest(self.scope.name.as_deref(), &rate, None, self.shadow);
        Self {
            rate,
            calendar: None,
            scope: BudgetScope { meter, ..self.scope.clone() },
            ..self.clone()
        }
    }
}

/// A limit is known to an override by its name or, with none, by its place in the rule.
pub(super) fn override_tag(name: Option<&str>, place: usize) -> u128 {
    let mut identity = Identity::new(b'v');
    identity.text(name.unwrap_or_default().as_bytes());
    identity.0.extend(name.is_none().then_some(place as u8));
    u128::from_le_bytes(identity.digest().0)
}

pub(super) fn rule_tag(domain: &str, label: &str) -> u64 {
    let mut identity = Identity::new(b'r');
    identity.text(domain.as_bytes());
    identity.text(label.as_bytes());
    u128::from_le_bytes(identity.digest().0) as u64
}

/// Gives the budgets of one descriptor.
pub struct Owners<'a> {
    domain: &'a str,
    entries: &'a [Entry],
    /// The matched rule's path; empty if the rule's patterns do not count.
    path: &'a [Arc<Step>],
    latest: Option<(Option<Arc<[u8]>>, BudgetKey)>,
}

impl<'a> Owners<'a> {
    pub fn new(domain: &'a str, entries: &'a [Entry], path: &'a [Arc<Step>]) -> Self {
        Self { domain, entries, path, latest: None }
    }

    pub fn key(&mut self, limit: &Limit) -> BudgetKey {
        let scope = &limit.scope;
        let owner = match &self.latest {
            Some((by, owner)) if *by == scope.by => *owner,
            _ => self.latest.insert((scope.by.clone(), self.owner(scope.by.as_deref()))).1,
        };
        BudgetKey {
            digest: (u128::from_le_bytes(owner.digest) ^ scope.meter).to_le_bytes(),
            ..owner
        }
    }

    /// The key of a tenant's own meter in a pool. `positions` are those of the limit's `fair`.
    pub(super) fn tenant_key(&self, pool: BudgetKey, positions: &[u8]) -> BudgetKey {
        let mut identity = Identity::new(b't');
        identity.text(&pool.digest);
        self.for_each_part(Some(positions), |key, value, _| {
            identity.text(key);
            identity.text(value);
        });
        BudgetKey { digest: identity.digest().0, ..pool }
    }

    /// Names the descriptor itself, whichever budgets it shares.
    pub fn descriptor_digest(&mut self) -> u128 {
        let owner = Self::new(self.domain, self.entries, &[]).owner(None);
        if self.path.iter().all(|step| !step.share_threshold) {
            self.latest = Some((None, owner));
        }
        u128::from_le_bytes(owner.digest)
    }

    /// A group's name, and what it took of its entry's value.
    fn group(&self, number: usize) -> Option<(&[u8], &[u8])> {
        let (position, name) = groups(self.path).nth(number)?;
        let found =
            self.path[position].regex()?.captures(self.entries[position].matched_value())?;
        Some((name.as_bytes(), found.name(name).map_or(&[], |part| part.as_bytes())))
    }

    /// Gives `add` each key and value that tells this limit's owner from others.
    pub fn describe(&self, limit: &Limit, mut add: impl FnMut(&[u8], &[u8])) {
        self.for_each_part(limit.scope.by.as_deref(), |key, value, _| add(key, value));
    }

    fn owner(&self, by: Option<&[u8]>) -> BudgetKey {
        let mut identity = Identity::new(b'o');
        identity.text(self.domain.as_bytes());
        self.for_each_part(by, |key, value, is_pattern| {
            identity.text(key);
            // The mark keeps a pattern apart from a value that spells the same.
            identity.0.push(is_pattern.into());
            identity.text(value);
        });
        let (digest, spare) = identity.digest();
        BudgetKey::new(digest, spare)
    }

    pub(super) fn for_each_part(
        &self,
        by: Option<&[u8]>,
        mut visit: impl FnMut(&[u8], &[u8], bool),
    ) {
        let mut add = |position: usize| {
            let (key, value) = match self.entries.get(position) {
                Some(entry) => (&entry.key[..], &entry.value[..]),
                None => self.group(position - self.entries.len()).unwrap_or_default(),
            };
            let shared = self.path.get(position).and_then(|step| step.shared_pattern());
            visit(key, shared.map_or(value, str::as_bytes), shared.is_some());
        };
        match by {
            Some(positions) => positions.iter().for_each(|&position| add(position.into())),
            None => (0..self.entries.len()).for_each(add),
        }
    }
}

fn meter_digest(
    name: Option<&str>,
    rate: &Rate,
    calendar: Option<&Calendar>,
    shadow: bool,
) -> u128 {
    let mut identity = Identity::new(b'm');
    identity.text(name.unwrap_or_default().as_bytes());
    identity.0.extend([rate.algorithm.kind() as u8, shadow.into()]);
    match calendar {
        _ if rate.algorithm.kind() == Kind::Concurrency => {}
        Some(calendar) => identity.text(calendar.to_string().as_bytes()),
        None => identity.0.extend(rate.period.to_le_bytes()),
    }
    u128::from_le_bytes(identity.digest().0)
}

struct Identity(SmallVec<[u8; 128]>);

impl Identity {
    fn new(half: u8) -> Self {
        Self(smallvec::smallvec![half])
    }

    fn text(&mut self, text: &[u8]) {
        self.0.extend_from_slice(&(text.len() as u32).to_le_bytes());
        self.0.extend_from_slice(text);
    }

    /// The first 16 bytes of its BLAKE3 hash, and the next.
    fn digest(&self) -> ([u8; 16], u8) {
        let hash: [u8; 32] = blake3::hash(&self.0).into();
        (std::array::from_fn(|index| hash[index]), hash[16])
    }
}
