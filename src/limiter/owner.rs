//! Formats a budget's owner and a charge's entries as the text that a ledger stores.

use crate::{
    policy::{Entry, Limit, Owners, PolicySet, Secrets, Target, digest, is_digest},
    telemetry::{escape_hidden, parse_entries, why_inexact, write_bytes, write_part},
};

const MAX_PART_BYTES: usize = 256;
const KEY_SEPARATORS: &[u8] = b",\\=";
const VALUE_SEPARATORS: &[u8] = b",\\";

/// Names an owner as `k=v,k=v`, the form that the command line takes. Different owners get different names.
pub fn name(owners: &Owners, limit: &Limit, secrets: &Secrets) -> String {
    let mut text = String::new();
    owners.describe(limit, |key, value| {
        text.extend((!text.is_empty()).then_some(','));
        add_cut(&mut text, key, KEY_SEPARATORS);
        text.push('=');
        match secrets.covers(key) {
            true => text.push_str(&digest(value)),
            false => add_cut(&mut text, value, VALUE_SEPARATORS),
        }
    });
    text
}

/// Converts an owner typed by an operator, with entries in any order and spelling, to its stored name. Keys
/// that no limit has are kept, since the policy may have changed. None if the text cannot be parsed.
pub fn as_stored(
    policy: &PolicySet,
    domain: &str,
    limit: Option<&str>,
    text: &str,
) -> Option<String> {
    let mut entries = if text.is_empty() { Vec::new() } else { parse_entries(text).ok()? };
    if let Some(keys) = policy.keys_of(domain.as_bytes()) {
        for entry in entries.iter_mut().filter(|entry| why_inexact(entry, true).is_none()) {
            keys.normalize(std::slice::from_mut(entry));
        }
    }
    let targets = Target::all_with_keys(policy, domain, &entries, limit.unwrap_or_default(), true);
    let orders: Vec<_> = targets.map(|target| target.entries).collect();
    let in_order = orders.first().filter(|_| !orders.contains(&entries)).unwrap_or(&entries);
    Some(rewritten(in_order, |key| policy.secrets_of(domain).covers(key)))
}

/// Replaces secret values with digests, in a name that may have been stored before a key became secret.
pub fn without_secrets(name: String, is_secret: impl Fn(&[u8]) -> bool) -> String {
    parse_entries(&name).map_or(name, |entries| rewritten(&entries, is_secret))
}

/// Formats entries whose values may already be digests, or truncated.
fn rewritten(entries: &[Entry], is_secret: impl Fn(&[u8]) -> bool) -> String {
    let part = |entry @ Entry { key, value, .. }: &Entry| {
        let mut text = String::new();
        add(&mut text, key, KEY_SEPARATORS);
        text.push('=');
        match is_secret(key) {
            true => text.push_str(&digest_of_stored(value)),
            false if why_inexact(entry, false).is_some() => add(&mut text, value, VALUE_SEPARATORS),
            false => add_cut(&mut text, value, VALUE_SEPARATORS),
        }
        text
    };
    entries.iter().map(part).collect::<Vec<_>>().join(",")
}

/// Returns the digest of a stored value, which may already be a digest, or be truncated and end in one.
pub fn digest_of_stored(value: &[u8]) -> String {
    let text = String::from_utf8_lossy(value);
    match text.rsplit('…').next() {
        Some(end) if is_digest(end.as_bytes()) => end.to_owned(),
        _ => digest(value),
    }
}

/// Formats entries as the JSON that is stored with a charge.
pub fn entries_as_json(entries: &[Entry], secrets: &Secrets) -> String {
    let text = |part: &[u8]| {
        let mut text = String::new();
        add_cut(&mut text, part, b"");
        text
    };
    let object = |Entry { key, value, .. }: &Entry| {
        let value = if secrets.covers(key) { digest(value) } else { text(value) };
        serde_json::json!({ "key": text(key), "value": value })
    };
    entries.iter().map(object).collect::<serde_json::Value>().to_string()
}

/// Appends a key or value. One that is too long is truncated, and its digest is added.
fn add_cut(text: &mut String, part: &[u8], separators: &[u8]) {
    add(text, &part[..part.len().min(MAX_PART_BYTES)], separators);
    if part.len() > MAX_PART_BYTES {
        text.extend(["…", &digest(part)]);
    }
}

/// Appends a key or value, escaped so that any database can store it as text.
fn add(text: &mut String, part: &[u8], separators: &[u8]) {
    for chunk in part.utf8_chunks() {
        let mut valid = String::new();
        write_part(&mut valid, chunk.valid(), separators);
        text.push_str(&escape_hidden(&valid));
        write_bytes(text, chunk.invalid());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_name_loses_only_its_secrets() {
        let without = |name: &str| without_secrets(name.to_owned(), |key| key == b"s");
        let hidden = format!(r"a\==x\,\xff,s={}", digest(b"1,2"));
        assert_eq!(without(r"a\==x\,\xff,s=1\,2"), hidden);
        assert_eq!(without(&hidden), hidden);
        let (long, mut cut) = ([b'x'; 300], "s=".to_owned());
        add_cut(&mut cut, &long, VALUE_SEPARATORS);
        assert_eq!(without(&cut), format!("s={}", digest(&long)));
        assert_eq!(without(""), "");
    }
}
