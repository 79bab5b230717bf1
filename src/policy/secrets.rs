//! Decides which keys of a domain are secret. Their values may be shown only as digests.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Origin, Problem,
    matching::{step::group_patterns, wildcard_matches},
    yaml::node::Record,
};

const DIGEST_DIGITS: usize = 16;
/// A word is secret if it is `key` or has one of these endings, since names such as `csrftoken` run words together.
const SECRET_ENDINGS: [&str; 11] = [
    "apikey",
    "accesskey",
    "secretkey",
    "token",
    "secret",
    "password",
    "authorization",
    "cookie",
    "session",
    "sessionid",
    "sessid",
];

/// Returns the digest that is shown in place of a secret.
pub fn digest(value: &[u8]) -> String {
    format!("#{}", &blake3::hash(value).to_hex()[..DIGEST_DIGITS])
}

pub fn is_digest(value: &[u8]) -> bool {
    value.strip_prefix(b"#").is_some_and(|digits| {
        digits.len() == DIGEST_DIGITS && digits.iter().all(u8::is_ascii_hexdigit)
    })
}

#[derive(Debug, Default)]
pub struct Secrets {
    /// Whether the policy makes each key secret. The names are normalized by [`comparable`].
    declared: BTreeMap<Vec<u8>, bool>,
    /// The secret keys that hold a `*`.
    wildcards: BTreeSet<Box<str>>,
}

impl Secrets {
    /// Whether a key is secret: as the policy declares, or else judging by the key's name.
    pub fn covers(&self, key: &[u8]) -> bool {
        self.declaration(key).unwrap_or_else(|| has_secret_word(key))
    }

    /// Returns whether the policy makes this key secret, or `None` if it does not say.
    pub fn declaration(&self, key: &[u8]) -> Option<bool> {
        if self.declared.is_empty() {
            return None;
        }
        let is_matched = || self.wildcards.iter().any(|pattern| wildcard_matches(pattern, key));
        self.declared.get(&comparable(key)).copied().or_else(|| is_matched().then_some(true))
    }

    pub(super) fn declarations(&self) -> impl Iterator<Item = (&[u8], bool)> {
        self.declared.iter().map(|(key, is_secret)| (&key[..], *is_secret))
    }

    /// Adds the keys that another domain declares secret.
    pub(super) fn extend(&mut self, other: &Self) {
        let secret = other.declared.iter().filter(|(_, is_secret)| **is_secret);
        self.declared.extend(secret.map(|(key, _)| (key.clone(), true)));
        self.wildcards.extend(other.wildcards.iter().cloned());
    }

    pub(super) fn read(documents: &[&Record]) -> Result<Self, Problem> {
        let mut reader = Reader::default();
        let declarations = documents.iter().flat_map(|document| document.records("keys"));
        for key in declarations.flat_map(|record| &record.fields) {
            if let Some(field) = key.records().find_map(|record| record.get("secret")) {
                reader.declare(&key.key, field.flag()?, &field.origin)?;
            }
        }
        for rule in documents.iter().flat_map(|document| document.records("descriptors")) {
            reader.visit(rule, false)?;
        }
        Ok(reader.finish())
    }

    /// Makes a key secret, unless the policy declares that it is not.
    fn add(&mut self, key: &str) {
        if *self.declared.entry(comparable(key.as_bytes())).or_insert(true) && key.contains('*') {
            self.wildcards.insert(key.into());
        }
    }
}

#[derive(Default)]
struct Reader<'r> {
    secrets: Secrets,
    /// Where each key was first declared, for reporting conflicts.
    origins: BTreeMap<Vec<u8>, &'r Origin>,
    /// Pairs of a key and a named group in one of its regular expressions.
    groups: BTreeSet<(&'r str, String)>,
}

impl<'r> Reader<'r> {
    fn declare(&mut self, key: &str, is_secret: bool, at: &'r Origin) -> Result<(), Problem> {
        let name = comparable(key.as_bytes());
        let first = *self.origins.entry(name.clone()).or_insert(at);
        if *self.secrets.declared.entry(name).or_insert(is_secret) != is_secret {
            return Err(
                at.problem(format!("whether {key:?} is secret is set differently at {first}"))
            );
        }
        if is_secret {
            self.secrets.add(key);
        }
        Ok(())
    }

    /// Marks as secret the keys of each rule with `redact` and of the rules above and below it. Returns true
    /// if this rule or one below it has `redact`.
    fn visit(&mut self, rule: &'r Record<'r>, is_below_redact: bool) -> Result<bool, Problem> {
        let Some(key) = rule.text("key") else { return Ok(false) };
        let redacts = rule.flag("redact")?;
        if redacts {
            self.declare(key, true, &rule.origin)?;
        }
        let groups = rule.text("regex").into_iter().flat_map(group_patterns);
        self.groups.extend(groups.map(|(name, _)| (key, name)));
        let mut is_above_redact = false;
        for nested in rule.records("descriptors") {
            is_above_redact |= self.visit(nested, is_below_redact || redacts)?;
        }
        if is_below_redact || is_above_redact {
            self.secrets.add(key);
        }
        Ok(redacts || is_above_redact)
    }

    /// A group is part of its key's value, so each is secret if the other is.
    fn finish(mut self) -> Secrets {
        for (key, group) in &self.groups {
            if self.secrets.covers(group.as_bytes()) {
                self.secrets.add(key);
            }
        }
        for (key, group) in &self.groups {
            if self.secrets.covers(key.as_bytes()) {
                self.secrets.add(group);
            }
        }
        self.secrets
    }
}

/// Converts a key to lower case and removes separators, so that `API-Key` and `api_key` are the same.
fn comparable(key: &[u8]) -> Vec<u8> {
    key.iter().filter(|byte| !b"-_. ".contains(byte)).map(u8::to_ascii_lowercase).collect()
}

fn has_secret_word(key: &[u8]) -> bool {
    // These are not secret: Envoy's key for a constant, and `key1`, `key2` and so on from
    // envoyproxy/ratelimit's examples.
    let is_numbered = matches!(key.strip_prefix(b"key"), Some([b'0'..=b'9']));
    if key == b"generic_key" || is_numbered {
        return false;
    }
    let is_secret = |word: &[u8]| {
        let ends_with = |ending: &&str| {
            word[word.len().saturating_sub(ending.len())..].eq_ignore_ascii_case(ending.as_bytes())
        };
        word.eq_ignore_ascii_case(b"key") || SECRET_ENDINGS.iter().any(ends_with)
    };
    let is_word_start = |run: &[u8], at: usize| {
        let is_before_lower_case = run.get(at + 1).is_some_and(u8::is_ascii_lowercase);
        run[at].is_ascii_uppercase() && (run[at - 1].is_ascii_lowercase() || is_before_lower_case)
    };
    key.split(|byte| !byte.is_ascii_alphabetic()).any(|run| {
        let mut start = 0;
        let mut ends = (1..run.len()).filter(|&at| is_word_start(run, at)).chain([run.len()]);
        is_secret(run) || ends.any(|end| is_secret(&run[std::mem::replace(&mut start, end)..end]))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{
        PolicySet,
        testing::{compile, document, rules},
    };

    const LIMIT: &str = "rate_limit: { unit: day, requests_per_unit: 1 }";

    fn secret_of<'k>(policy: &PolicySet, domain: &str, keys: &'k str) -> Vec<&'k str> {
        keys.split(' ').filter(|key| policy.is_secret(domain.as_bytes(), key.as_bytes())).collect()
    }

    #[test]
    fn a_name_with_a_secret_word_is_secret_however_it_is_written() {
        let secret = "key api_key X-API-Key apiKey APIKey apikey api_key2 accessToken JWTToken \
                      client.secret PASSWORD Authorization set-cookie session_id PassWord \
                      JSESSIONID PHPSESSID sessionid csrftoken xapikey clientsecret accesskey";
        for key in secret.split(' ') {
            assert!(has_secret_word(key.as_bytes()), "{key}");
        }
        for key in "generic_key key1 monkey keyboard max_tokens user secretary  é".split(' ') {
            assert!(!has_secret_word(key.as_bytes()), "{key}");
        }
    }

    #[test]
    fn the_policy_has_the_last_word_on_a_key() {
        let policy = rules(&format!(
            "- {{ key: plan, descriptors: [{{ key: user, redact: true, descriptors: [{{ key: device, {LIMIT} }}] }}, {{ key: path }}] }}\n\
             - {{ key: route, descriptors: [{{ key: 'h.*', redact: true }}] }}\n\
             keys: {{ e_mail: {{ secret: true }}, cache_key: {{ secret: false }}, route: {{ secret: false }} }}"
        ));
        let keys = "plan user User device path route h.a E-Mail cache_key api_key";
        let secret = ["plan", "user", "User", "device", "h.a", "E-Mail"];
        assert_eq!(secret_of(&policy, "test", keys), [&secret[..], &["api_key"]].concat());
        // A caller who misspells the domain sends the same secrets.
        let elsewhere = [&secret[..], &["cache_key", "api_key"]].concat();
        assert_eq!(secret_of(&policy, "tset", keys), elsewhere);
    }

    #[test]
    fn a_group_and_its_key_are_secret_together() {
        let policy = rules(
            "- { key: authorization, regex: 'Bearer (?P<who>.*)' }\n\
             - { key: path, regex: '/reset/(?P<token>.*)' }\n\
             - { key: host, regex: '(?P<tenant>.*)[.]com' }",
        );
        assert_eq!(secret_of(&policy, "test", "who path host tenant"), ["who", "path"]);
    }

    #[test]
    fn a_value_in_the_policy_is_a_digest_in_its_label_and_in_errors() {
        let rule = format!("- {{ key: k, value: hunter2, redact: true, {LIMIT} }}\n");
        assert_eq!(*rules(&rule).rules[0].label, format!("k={}", digest(b"hunter2")));
        for (text, cause) in [
            (rule.repeat(2), "is also at"),
            (format!("{rule}keys: {{ k: {{ type: address }} }}"), "an address"),
            (format!("{rule}keys: {{ k: {{ secret: false }} }}"), "set differently"),
            ("- { key: token, regex: 'hunter2(' }".to_owned(), "`regex`"),
            ("- { key: token, cidr: hunter2 }".to_owned(), "must be a network"),
        ] {
            let error = compile(&document(&text)).unwrap_err().cause;
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }
}
