//! What one level of a rule asks of an entry, and how that is read.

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
    /// Its `value` as the policy has it, if `keys` respelt that.
    pub written: Option<Box<str>>,
    /// Its `regex` with regard to letter case. Only an exemption needs it.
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

    /// A digest if the key is secret.
    pub fn shown_pattern(&self) -> Cow<'_, str> {
        match self.pattern_text() {
            text if self.is_secret && !text.is_empty() => digest(text.as_bytes()).into(),
            text => text.into(),
        }
    }

    /// As it is displayed, but with its secret. It must not be shown.
    pub fn spelt_out(&self) -> String {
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

    /// For the steps that no hash lookup finds, which are tried in file order. `with_slash` is the
    /// value [`Self::with_final_slash`], which the caller makes once for all the steps that it tries.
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

    /// A path's other spelling, where a final slash is folded. Patterns are tried on both, so that
    /// `/api/*` takes `/api/`.
    pub(super) fn with_final_slash(&self, value: &[u8]) -> Option<SmallVec<[u8; 128]>> {
        let is_folded = self.key_type == Some(KeyType::Path { exact: false });
        (is_folded && value.last().is_some_and(|&last| last != b'/')).then(|| {
            let mut path = SmallVec::from_slice(value);
            path.push(b'/');
            path
        })
    }

    /// What a group of its regular expression takes of an entry that matches.
    pub fn group<'e>(&self, name: &str, entry: &'e Entry) -> Option<&'e [u8]> {
        let (regex, value) = (self.regex()?, entry.matched_value());
        let range_in = |subject: &[u8]| {
            Some(regex.captures(subject)?.name(name).map_or(0..0, |part| part.range()))
        };
        let range = range_in(value).or_else(|| range_in(&self.with_final_slash(value)?))?;
        Some(&value[range.start.min(value.len())..range.end.min(value.len())])
    }

    /// Whether an entry that matches may go unlimited by it. A path that was respelt may only if it
    /// needed no repair, and also matches as both were written.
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

    /// Its `regex`, with the flag that its key's type adds.
    pub fn regex_source(&self) -> Cow<'_, str> {
        regex_source(self.pattern_text(), self.key_type)
    }

    /// Ends the message about two steps that match the same, if they were not written the same.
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

    /// envoyproxy/ratelimit matches wildcards against `key_value`, so a key may hold one.
    fn joined_wildcard(&self) -> Option<String> {
        let text = self.pattern_text();
        let joint = if text.is_empty() { "" } else { "_" };
        self.key.contains('*').then(|| [&self.key, joint, text].concat())
    }

    /// What `matches_in_order` asks, for a [`PatternSet`].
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

/// The name and pattern of each named group. Empty if it is not valid, which [`read_step`] reports.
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
    // Parsed alone first, so that an error shows the user's own text and `a)|(b` is one.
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

/// With the same syntax as [`parse_regex`].
fn build_regex(source: &str) -> Result<Regex, regex::Error> {
    RegexBuilder::new(&format!(r"\A(?:{source})\z"))
        .unicode(false)
        .dot_matches_new_line(true)
        .size_limit(MAX_REGEX_BYTES)
        .build()
}
