//! `keys`: gives every spelling of one caller the same value, before anything else sees it.

mod address;
mod path;
#[cfg(test)]
mod tests;

use bytes::Bytes;
use caseless::Caseless;
use unicode_normalization::UnicodeNormalization;

use self::address::AddressType;
pub(super) use self::address::read_network;
use super::{
    Entry, Pattern, Problem, Step,
    node::{Field, Record},
};

/// Each entry of a call is looked for among them.
const MAX_KEYS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum KeyType {
    Address(AddressType),
    Caseless,
    Path,
}

/// A domain's typed keys, in order of name.
#[derive(Debug, Default)]
pub struct Keys(Vec<(Box<str>, KeyType)>);

impl Keys {
    pub(super) fn read(documents: &[&Record]) -> Result<Self, Problem> {
        let mut keys = Self::default();
        let declarations = documents.iter().flat_map(|document| document.records("keys"));
        for field in declarations.flat_map(|record| &record.fields) {
            let Some(key_type) = KeyType::read(field)? else { continue };
            match keys.type_of(field.key.as_bytes()) {
                Some(earlier) if earlier == key_type => {}
                Some(_) => {
                    let cause = format!(
                        "another document of this domain declares {:?} otherwise",
                        field.key
                    );
                    return Err(field.origin.problem(cause));
                }
                None if keys.0.len() == MAX_KEYS => {
                    return Err(field
                        .origin
                        .problem(format!("a domain declares at most {MAX_KEYS} keys")));
                }
                None => keys.0.push(((*field.key).into(), key_type)),
            }
        }
        keys.0.sort_by(|(a, _), (b, _)| a.cmp(b));
        Ok(keys)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| &**name)
    }

    pub(super) fn type_of(&self, key: &[u8]) -> Option<KeyType> {
        self.0.iter().find(|(name, _)| name.as_bytes() == key).map(|(_, key_type)| *key_type)
    }

    /// None if the entry is already as it should be, which most are.
    pub fn normalized(&self, entry: &Entry) -> Option<Entry> {
        let given = entry.matched_value();
        let (value, whole) = match self.type_of(&entry.key)? {
            KeyType::Address(address) => address.normalize(given)?,
            KeyType::Caseless => (fold(given)?, None),
            KeyType::Path => (path::normalize(given)?, None),
        };
        let (value, whole) = (Bytes::from(value), whole.map(|whole| Box::new(whole.into())));
        Some(Entry { key: entry.key.clone(), value, whole })
    }

    pub fn normalize(&self, entries: &mut [Entry]) {
        for entry in entries {
            if let Some(normalized) = self.normalized(entry) {
                *entry = normalized;
            }
        }
    }

    /// What each key would make of this value, if that is something else and still names a caller.
    pub fn spellings(&self, value: &str) -> impl Iterator<Item = Bytes> {
        let entry = |name: &str| Entry::new(name.to_owned().into(), value.to_owned().into());
        let all = self.names().filter_map(move |name| self.normalized(&entry(name)));
        all.map(|entry| entry.value).filter(|own| !own.is_empty() && own != address::UNKNOWN)
    }

    /// Whether a respelt entry is a network that holds several callers. `is_cidr` says that its rule
    /// matches by network, so that its values are addresses even if `keys` does not say so.
    pub(super) fn is_wider_than_a_caller(&self, entry: &Entry, is_cidr: bool) -> bool {
        let Some(network) = read_network(&entry.value) else { return false };
        match self.type_of(&entry.key) {
            // Envoy sends networks under this key.
            _ if entry.key == "masked_remote_address" => false,
            Some(KeyType::Address(address)) => network.prefix_len() < address.prefix_for(network),
            _ => entry.value.contains(&b'/') && (is_cidr || entry.key == "remote_address"),
        }
    }

    /// For an undeclared key whose value is an address that its caller could respell.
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

    /// A rule's `value` is spelt as callers' values will be, or it could never match.
    pub(super) fn respell(&self, step: &mut Step) -> Result<(), String> {
        let key = &*step.key;
        let text = match (self.type_of(key.as_bytes()), &mut step.pattern) {
            (Some(KeyType::Address(_)), Pattern::Exact(text))
                if read_network(text.as_bytes()).is_none() =>
            {
                let text = step.shown_pattern();
                return Err(format!("`keys` makes {key:?} an address, which {text:?} is not"));
            }
            (Some(_), Pattern::Exact(text)) => text,
            (Some(KeyType::Caseless | KeyType::Path), Pattern::Wildcard(text)) => text,
            _ => return Ok(()),
        };
        let entry = Entry::new(key.to_owned().into(), text.to_string().into());
        if let Some(entry) = self.normalized(&entry) {
            *text = String::from_utf8_lossy(entry.matched_value()).into();
        }
        Ok(())
    }
}

impl KeyType {
    /// None if the declaration only says whether the key is secret.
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
            ("path", Self::Path),
        ];
        let key_type = record.get("type").ok_or_else(missing)?.choice(&types)?;
        match record.fields.iter().find(|field| !["type", "secret"].contains(&&*field.key)) {
            Some(field) if !matches!(key_type, Self::Address(_)) => {
                Err(field.origin.problem(format!("`{}` is only for `type: address`", field.key)))
            }
            _ => Ok(Some(key_type)),
        }
    }
}

/// Unicode's compatibility caseless match (definition D146), composed again for people to read.
fn fold(value: &[u8]) -> Option<Vec<u8>> {
    if value.iter().all(|byte| byte.is_ascii_graphic() && !byte.is_ascii_uppercase()) {
        return None;
    }
    let text = String::from_utf8_lossy(value);
    let folded: String = text.nfd().default_case_fold().nfkd().default_case_fold().nfkc().collect();
    Some(folded.trim().into())
}
