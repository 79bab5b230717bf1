//! A step is the key and pattern at one level of a rule. This module reads steps and matches entries to them.

use std::{borrow::Cow, fmt, sync::OnceLock};

use ipnet::IpNet;
use regex::bytes::{Regex, RegexBuilder};
use regex_syntax::hir::{Capture, Hir, HirKind};
use smallvec::SmallVec;

use super::{
    pattern_set::{parse_regex, parse_wildcard},
    wildcard_matches,
};
use crate::policy::{
    Entry, Origin, Original, Problem, Secrets, digest,
    keys::{KeyType, Keys},
    yaml::node::{Field, Record},
};

const MAX_REGEX_BYTES: usize = 1 << 20;

/// What a rule asks of an entry's value.
#[derive(Debug)]
pub enum Pattern {
    Any,
    Exact(Box<str>),
    /// `*` stands for any bytes.
    Wildcard(Box<str>),
    Cidr(IpNet, Box<str>),
    Regex(Regex, Box<str>),
}

/// One level of a rule's path.
#[derive(Debug)]
pub struct Step {
    pub key: Box<str>,
    pub pattern: Pattern,
    pub share_threshold: bool,
    pub value_to_metric: bool,
    pub is_secret: bool,
    pub origin: Origin,
    pub key_type: Option<KeyType>,
    /// The `value` as written in the policy, if normalization changed it.
    pub written: Option<Box<str>>,
    /// A case-sensitive build of the `regex`. It is built on first use, since only exemptions need it.
    pub case_sensitive: OnceLock<Option<Regex>>,
}

impl Step {
    pub fn pattern_text(&self) -> &str {
        match &self.pattern {
            Pattern::Any => "",
            Pattern::Exact(text)
            | Pattern::Wildcard(text)
            | Pattern::Cidr(_, text)
            | Pattern::Regex(_, text) => text,
        }
    }

    /// Returns the pattern for display, or its digest if the key is secret.
    pub fn shown_pattern(&self) -> Cow<'_, str> {
        match self.pattern_text() {
            text if self.is_secret && !text.is_empty() => digest(text.as_bytes()).into(),
            text => text.into(),
        }
    }

    /// Like `Display`, but it also hides a pattern that only another policy makes secret.
    pub fn shown(&self, is_secret: bool) -> String {
        match self.pattern_text() {
            text if is_secret && !text.is_empty() => {
                [&self.key, self.sign(), &digest(text.as_bytes())].concat()
            }
            _ => self.to_string(),
        }
    }

    /// Like `Display`, but a secret pattern is not hidden, so the result must never be shown.
    pub fn unredacted(&self) -> String {
        [&self.key, self.sign(), self.pattern_text()].concat()
    }

    fn sign(&self) -> &'static str {
        match self.pattern {
            Pattern::Any => "",
            Pattern::Regex(..) => "~",
            _ => "=",
        }
    }

    pub fn regex(&self) -> Option<&Regex> {
        match &self.pattern {
            Pattern::Regex(regex, _) => Some(regex),
            _ => None,
        }
    }

    /// Under `share_threshold`, the pattern's text. It names the budget in place of the caller's
    /// value, so that all values that match share one.
    pub fn shared_pattern(&self) -> Option<&str> {
        self.share_threshold.then(|| self.pattern_text())
    }

    /// Tests a wildcard or regex step. These cannot be found by hash lookup, so they are tried in file order.
    /// `with_slash` is the result of [`Self::with_final_slash`], which the caller computes once for all
    /// steps.
    pub(super) fn matches_in_order(&self, entry: &Entry, with_slash: Option<&[u8]>) -> bool {
        if let Some(pattern) = self.joined_wildcard() {
            return wildcard_matches(&pattern, &joined(entry));
        }
        let matches = |value: &[u8]| match &self.pattern {
            Pattern::Regex(regex, _) => regex.is_match(value),
            _ => wildcard_matches(self.pattern_text(), value),
        };
        self.key.as_bytes() == entry.key
            && (matches(entry.matched_value()) || with_slash.is_some_and(matches))
    }

    /// Returns the path with a trailing slash added, if the key's type strips those. Patterns are tried on
    /// both forms, so that `/api/*` matches `/api/`.
    pub(super) fn with_final_slash(&self, value: &[u8]) -> Option<SmallVec<[u8; 128]>> {
        let is_folded = self.key_type == Some(KeyType::Path { exact: false });
        (is_folded && value.last().is_some_and(|&last| last != b'/')).then(|| {
            let mut path = SmallVec::from_slice(value);
            path.push(b'/');
            path
        })
    }

    /// Returns the text that the named regex group captures from a matching entry.
    pub fn group<'e>(&self, name: &str, entry: &'e Entry) -> Option<&'e [u8]> {
        let (regex, value) = (self.regex()?, entry.matched_value());
        let range_in = |subject: &[u8]| {
            Some(regex.captures(subject)?.name(name).map_or(0..0, |part| part.range()))
        };
        let range = range_in(value).or_else(|| range_in(&self.with_final_slash(value)?))?;
        Some(&value[range.start.min(value.len())..range.end.min(value.len())])
    }

    /// Whether this step may exempt a matching entry from limits. A path that normalization changed qualifies
    /// only if it needed no repair, and the path as sent matches the pattern as written.
    pub(super) fn may_exempt(&self, entry: &Entry) -> bool {
        let path = match entry.original.as_deref() {
            None | Some(Original::Address(_)) => return true,
            Some(Original::RepairedPath) => return false,
            Some(Original::Path(path)) => path,
        };
        let written = self.written.as_deref().unwrap_or(self.pattern_text());
        if let Some(pattern) = self.joined_wildcard() {
            return wildcard_matches(
                &pattern,
                &joined(&Entry::new(entry.key.clone(), path.clone())),
            );
        }
        match self.pattern {
            Pattern::Any | Pattern::Cidr(..) => true,
            Pattern::Exact(_) => written == path,
            Pattern::Wildcard(_) => wildcard_matches(written, path),
            Pattern::Regex(..) => {
                let regex = self.case_sensitive.get_or_init(|| build_regex(written).ok());
                regex.as_ref().is_some_and(|regex| regex.is_match(path))
            }
        }
    }

    /// Returns the `regex`, with `(?i)` added if the key's type ignores case.
    pub fn regex_source(&self) -> Cow<'_, str> {
        regex_source(self.pattern_text(), self.key_type)
    }

    /// Returns a suffix for the duplicate-rule error, which explains why steps that are written differently
    /// match the same values.
    pub fn why_same_as(&self, other: &Self) -> &'static str {
        match self.key_type {
            _ if self.written == other.written => "",
            Some(KeyType::Path { exact: false }) => {
                ": `type: path` makes their values one, since it folds letter case, a final slash, \
                 `%2F` and `;parameters`. Remove one, or give the key `exact: true` under `keys`"
            }
            _ => ": the type of their key makes their values one",
        }
    }

    /// If the key contains a `*`, returns the key and value joined as `key_value`. envoyproxy/ratelimit
    /// matches wildcards against that form, which is why a key can have one.
    fn joined_wildcard(&self) -> Option<String> {
        let text = self.pattern_text();
        let joint = if text.is_empty() { "" } else { "_" };
        self.key.contains('*').then(|| [&self.key, joint, text].concat())
    }

    /// Returns the pattern that `matches_in_order` tests, parsed for a `PatternSet`.
    pub(super) fn parsed(&self) -> Option<Hir> {
        match (self.joined_wildcard(), &self.pattern) {
            (Some(pattern), _) => Some(parse_wildcard(&pattern)),
            (None, Pattern::Regex(..)) => parse_regex(&self.regex_source()).ok(),
            (None, _) => Some(parse_wildcard(self.pattern_text())),
        }
    }
}

pub(super) fn joined(entry: &Entry) -> Vec<u8> {
    [&entry.key[..], b"_", entry.matched_value()].concat()
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}{}", self.key, self.sign(), self.shown_pattern())
    }
}

pub fn read_step(record: &Record, keys: &Keys, secrets: &Secrets) -> Result<Step, Problem> {
    let key =
        record.text("key").ok_or_else(|| record.origin.problem("`key` is missing or empty"))?;
    let is_secret = secrets.covers(key.as_bytes());
    let key_type = keys.type_of(key.as_bytes()).filter(|_| !key.contains('*'));
    let given = ["value", "cidr", "regex"].map(|key| record.text(key).and(record.get(key)));
    let pattern = match given {
        [None, None, None] => Pattern::Any,
        [Some(value), None, None] if value.text().contains('*') || key.contains('*') => {
            Pattern::Wildcard(value.text().into())
        }
        [Some(value), None, None] => Pattern::Exact(value.text().into()),
        [None, Some(field), None] | [None, None, Some(field)] if key.contains('*') => {
            return Err(field.origin.problem(format!("`{}` needs a key with no `*`", field.key)));
        }
        [None, Some(cidr), None] => read_cidr(cidr, is_secret)?,
        [None, None, Some(regex)] => read_regex(regex, key_type, is_secret)?,
        _ => return Err(record.origin.problem("give only one of `value`, `cidr` and `regex`")),
    };
    let share_threshold = record.flag("share_threshold")?;
    if share_threshold && matches!(pattern, Pattern::Any | Pattern::Exact(_)) && !key.contains('*')
    {
        let cause = "`share_threshold` needs a pattern: a `value` with `*`, a `cidr` or a `regex`";
        return Err(record.origin.problem(cause));
    }
    let mut step = Step {
        key: key.into(),
        pattern,
        share_threshold,
        value_to_metric: record.flag("value_to_metric")?,
        is_secret,
        origin: record.origin.clone(),
        key_type,
        written: None,
        case_sensitive: OnceLock::new(),
    };
    keys.respell(&mut step).map_err(|cause| record.origin.problem(cause))?;
    Ok(step)
}

fn read_cidr(field: &Field, is_secret: bool) -> Result<Pattern, Problem> {
    let text = field.text().trim();
    let network = text.parse().or_else(|_| text.parse::<std::net::IpAddr>().map(IpNet::from));
    let rule = "must be a network such as 10.0.0.0/8";
    let network = network.map_err(|_| match is_secret {
        true => field.origin.problem(format!("`cidr` {rule}")),
        false => field.invalid(rule),
    })?;
    Ok(Pattern::Cidr(network.trunc(), network.trunc().to_string().into()))
}

/// Returns the name and pattern of each named group. Returns none for an invalid regex, which [`read_step`]
/// reports.
pub fn group_patterns(regex: &str) -> Vec<(String, Hir)> {
    fn collect(part: &Hir, groups: &mut Vec<(String, Hir)>) {
        if let HirKind::Capture(Capture { name: Some(name), sub, .. }) = part.kind() {
            groups.push((name.to_string(), (**sub).clone()));
        }
        part.kind().subs().iter().for_each(|part| collect(part, groups));
    }
    let mut groups = Vec::new();
    if let Some(Ok(parsed)) = regex.contains('<').then(|| parse_regex(regex)) {
        collect(&parsed, &mut groups);
    }
    groups
}

fn read_regex(
    field: &Field,
    key_type: Option<KeyType>,
    is_secret: bool,
) -> Result<Pattern, Problem> {
    let refuse = |error: &dyn std::error::Error| {
        let cause = error.to_string();
        // The lines before the last quote the expression.
        let cause = if is_secret { cause.lines().last().unwrap_or_default() } else { &cause };
        field.origin.problem(format!("`regex`: {cause}"))
    };
    // Parse the text before it is wrapped in a group, so that an error quotes the user's own text and `a)|(b`
    // is refused.
    parse_regex(field.text()).map_err(|error| refuse(&error))?;
    let regex =
        build_regex(&regex_source(field.text(), key_type)).map_err(|error| refuse(&error))?;
    Ok(Pattern::Regex(regex, field.text().into()))
}

fn regex_source(text: &str, key_type: Option<KeyType>) -> Cow<'_, str> {
    match key_type {
        Some(KeyType::Caseless | KeyType::Path { exact: false }) => format!("(?i){text}").into(),
        _ => text.into(),
    }
}

/// Builds a regex that must match a whole value, with the same syntax options as [`parse_regex`].
fn build_regex(source: &str) -> Result<Regex, regex::Error> {
    RegexBuilder::new(&format!(r"\A(?:{source})\z"))
        .unicode(false)
        .dot_matches_new_line(true)
        .size_limit(MAX_REGEX_BYTES)
        .build()
}
