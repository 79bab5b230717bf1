//! The `keys` setting: normalizes entries before matching, so that every spelling of a value is one caller.

mod address;
pub(super) mod caseless;
mod embedded;
mod path;
#[cfg(test)]
mod tests;

use std::fmt;

use bytes::Bytes;

pub use self::address::AddressType;
pub(super) use self::{address::read_network, embedded::holds_ipv4_callers};
use super::{
    Entry, Original, Pattern, Problem, Rule, Step,
    matching::{Branch, Level},
    requests::implied_types,
    yaml::node::{Field, Record},
};

/// The list of keys is kept short because it is searched for each entry of a call.
const MAX_KEYS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyType {
    Address(AddressType),
    Caseless,
    Path { exact: bool },
}

/// A domain's typed keys.
#[derive(Default)]
pub struct Keys {
    /// Sorted by name.
    types: Vec<(Box<str>, KeyType)>,
    /// The keys that have their type from `requests`.
    implied: Vec<Box<str>>,
    /// The path patterns that lead to a live limit. Each branch holds a rank instead of a rule id, and the
    /// lowest rank is the closest match.
    limited_paths: Level,
}

/// The policy's hash uses this output, so it omits the fields that are derived from the rest of the policy.
impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Keys").field(&self.types).finish()
    }
}

impl Keys {
    pub(super) fn read(documents: &[&Record]) -> Result<Self, Problem> {
        let mut keys = Self::default();
        let declarations = documents.iter().flat_map(|document| document.records("keys"));
        for field in declarations.flat_map(|record| &record.fields) {
            if let Some(key_type) = KeyType::read(field)? {
                keys.add(field, key_type)?;
            }
        }
        for (field, key_type) in implied_types(documents, &keys)? {
            keys.add(field, key_type)?;
            keys.implied.push((*field.key).into());
        }
        keys.types.sort_by(|(a, _), (b, _)| a.cmp(b));
        Ok(keys)
    }

    fn add(&mut self, field: &Field, key_type: KeyType) -> Result<(), Problem> {
        let cause = match self.type_of(field.key.as_bytes()) {
            Some(earlier) if earlier == key_type => return Ok(()),
            Some(_) => {
                format!("another document of this domain declares {:?} differently", field.key)
            }
            None if self.types.len() == MAX_KEYS => {
                format!("a domain declares at most {MAX_KEYS} keys")
            }
            None => {
                self.types.push(((*field.key).into(), key_type));
                return Ok(());
            }
        };
        Err(field.origin.problem(cause))
    }

    /// Fills `limited_paths` from the domain's rules, for [`Self::choose_reading`].
    pub(super) fn note_limited_paths(&mut self, rules: &[Rule]) {
        let is_live = |rule: &&Rule| rule.limits.iter().any(|limit| !limit.shadow);
        let steps = rules.iter().filter(is_live).flat_map(|rule| &rule.path);
        let steps = steps.filter(|step| step.key_type == Some(KeyType::Path { exact: false }));
        for (position, step) in steps.enumerate() {
            let rank = match step.pattern {
                Pattern::Any => continue,
                Pattern::Exact(_) => 0,
                _ => position + 1,
            };
            // Several rules may have the same pattern, and the first is enough.
            let branch = Branch { step: step.clone(), rule: Some(rank), below: None };
            self.limited_paths.insert(branch).ok();
        }
        self.limited_paths.index_patterns();
    }

    pub fn is_empty(&self) -> bool {
        self.types.is_empty()
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.types.iter().map(|(name, _)| &**name)
    }

    pub(super) fn declared_names(&self) -> impl Iterator<Item = &str> {
        self.names().filter(|name| !self.is_implied(name))
    }

    fn is_implied(&self, key: &str) -> bool {
        self.implied.iter().any(|name| **name == *key)
    }

    pub fn type_of(&self, key: &[u8]) -> Option<KeyType> {
        self.types.iter().find(|(name, _)| name.as_bytes() == key).map(|(_, key_type)| *key_type)
    }

    pub(super) fn address_type_of(&self, key: &[u8]) -> Option<AddressType> {
        match self.type_of(key)? {
            KeyType::Address(address) => Some(address),
            _ => None,
        }
    }

    /// Returns the normalized entry, or `None` if it needs no change, which is the common case.
    pub fn normalized(&self, entry: &Entry) -> Option<Entry> {
        let given = entry.matched_value();
        let (value, original) = match self.type_of(&entry.key)? {
            KeyType::Address(address) => {
                let (owner, whole) = address.normalize(given)?;
                (owner.into(), whole.map(|whole| Original::Address(whole.into())))
            }
            KeyType::Caseless => (caseless::normalize(given)?.into(), None),
            KeyType::Path { exact } => self.normalized_path(entry, exact)?,
        };
        Some(Entry { key: entry.key.clone(), value, original: original.map(Box::new) })
    }

    fn normalized_path(&self, entry: &Entry, exact: bool) -> Option<(Bytes, Option<Original>)> {
        let written = path::without_query(&entry.value);
        if path::is_plain(written) {
            let has_query = written.len() < entry.value.len();
            return has_query.then(|| (entry.value.slice_ref(written), None));
        }
        let normalized = match exact {
            true => path::exact(written),
            false => self.choose_reading(&entry.key, path::folded(written)),
        };
        let original = match path::is_repaired(written, &normalized)
            || !exact && path::is_ambiguous(&normalized)
        {
            true => Some(Original::RepairedPath),
            false => {
                (normalized != written).then(|| Original::Path(entry.value.slice_ref(written)))
            }
        };
        (original.is_some() || normalized != entry.value).then(|| (normalized.into(), original))
    }

    /// Servers can read one path in different ways. Returns the reading that most closely matches a rule with
    /// a limit, so that a caller cannot evade the limit on `/login` with a path that only some servers read
    /// as `/login`.
    fn choose_reading(&self, key: &Bytes, mut readings: Vec<Vec<u8>>) -> Vec<u8> {
        let rank = |reading: &Vec<u8>| {
            let entry = Entry::new(key.clone(), reading.clone().into());
            self.limited_paths.find(&[entry]).unwrap_or(usize::MAX)
        };
        if readings.len() > 1 {
            readings.sort_by_cached_key(rank);
        }
        readings.into_iter().next().unwrap_or_default()
    }

    pub fn normalize(&self, entries: &mut [Entry]) {
        for entry in entries {
            if let Some(normalized) = self.normalized(entry) {
                *entry = normalized;
            }
        }
    }

    /// Returns the value as each typed key would normalize it, leaving out results that are unchanged, empty
    /// or `unknown`.
    pub fn spellings(&self, value: &str) -> impl Iterator<Item = Bytes> {
        let entry = |name: &str| Entry::new(name.to_owned().into(), value.to_owned().into());
        let all = self.names().filter_map(move |name| self.normalized(&entry(name)));
        all.map(|entry| entry.value).filter(|value| !value.is_empty() && value != address::UNKNOWN)
    }

    /// Whether a normalized entry is a network that contains several callers. `is_cidr` means that its rule
    /// matches by network, so its values are addresses even if `keys` does not say so.
    pub(super) fn is_wider_than_a_caller(&self, entry: &Entry, is_cidr: bool) -> bool {
        let Some(network) = read_network(&entry.value) else { return false };
        match self.type_of(&entry.key) {
            // Envoy sends networks under this key.
            _ if entry.key == "masked_remote_address" => false,
            Some(KeyType::Address(address)) => network.prefix_len() < address.prefix_for(network),
            _ => entry.value.contains(&b'/') && (is_cidr || entry.key == "remote_address"),
        }
    }

    /// Suggests `type: address` if the key has no type and its value is an address that the type would
    /// change.
    pub fn advice(&self, entry: &Entry) -> Option<String> {
        let (owner, _) = AddressType::USUAL.normalize(&entry.value)?;
        let is_address = owner != address::UNKNOWN.as_bytes() && !entry.value.contains(&b'/');
        (is_address && self.type_of(&entry.key).is_none()).then(|| {
            let [key, owner] = [&entry.key[..], &owner].map(String::from_utf8_lossy);
            format!(
                "each spelling of this address has its own budget: \
                 `keys: {{ {key}: {{ type: address }} }}` makes them all {owner}"
            )
        })
    }

    /// Normalizes a rule's `value` in the same way as callers' values. Otherwise it could never match.
    pub(super) fn respell(&self, step: &mut Step) -> Result<(), String> {
        let key = &*step.key;
        let text = match (self.type_of(key.as_bytes()), &step.pattern) {
            (Some(KeyType::Address(_)), Pattern::Exact(text))
                if read_network(text.as_bytes()).is_none() =>
            {
                let cause = if self.is_implied(key) { "`$address`" } else { "`keys`" };
                let text = step.shown_pattern();
                return Err(format!("{cause} makes {key:?} an address, which {text:?} is not"));
            }
            (Some(_), Pattern::Exact(text)) => text,
            (Some(KeyType::Caseless | KeyType::Path { .. }), Pattern::Wildcard(text)) => text,
            _ => return Ok(()),
        };
        let entry = Entry::new(key.to_owned().into(), text.to_string().into());
        let Some(entry) = self.normalized(&entry) else { return Ok(()) };
        let normalized: Box<str> = String::from_utf8_lossy(entry.matched_value()).into();
        // Normalization removes a `*` that is in a query or a path parameter.
        let is_wildcard = matches!(step.pattern, Pattern::Wildcard(_))
            && (normalized.contains('*') || key.contains('*'));
        step.written = (normalized != *text).then(|| text.clone());
        step.pattern =
            if is_wildcard { Pattern::Wildcard(normalized) } else { Pattern::Exact(normalized) };
        Ok(())
    }
}

impl KeyType {
    /// Returns `None` if the declaration only says whether the key is secret.
    fn read(declaration: &Field) -> Result<Option<Self>, Problem> {
        let missing =
            || declaration.origin.problem(format!("the key {:?} needs a `type`", declaration.key));
        let record = declaration.records().next().ok_or_else(missing)?;
        if matches!(&record.fields[..], [only] if only.key == "secret") {
            return Ok(None);
        }
        let types = [
            ("address", Self::Address(AddressType::read(record)?)),
            ("caseless", Self::Caseless),
            ("path", Self::Path { exact: record.flag("exact")? }),
        ];
        let key_type = record.get("type").ok_or_else(missing)?.choice(&types)?;
        for field in &record.fields {
            let only_for = match (&*field.key, key_type) {
                ("type" | "secret", _) | ("exact", Self::Path { .. }) => continue,
                ("exact", _) => "path",
                (_, Self::Address(_)) => continue,
                _ => "address",
            };
            let cause = format!("`{}` is only for `type: {only_for}`", field.key);
            return Err(field.origin.problem(cause));
        }
        Ok(Some(key_type))
    }
}
