//! `requests`: how a proxy's forward-auth request becomes descriptors.

use bytes::Bytes;
use http::HeaderName;

use super::{
    Domain, Origin, Pattern, PolicySet, Problem, Rule,
    keys::{KeyType, Keys},
    matcher::wildcard_matches,
    node::{Field, Record},
};

const MAX_DESCRIPTORS: usize = 64;
const MAX_ENTRIES: usize = 32;
const VARIABLES: &str = "$address, $method, $host, $path and $header.NAME";

/// Where an entry's value comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum ValueSource {
    Text(Bytes),
    Header(HeaderName),
    /// The last of `X-Forwarded-For`.
    Address,
    /// All of that list, for a key whose type picks from it.
    Addresses,
    /// `X-Forwarded-Host`, in one spelling.
    Host,
    /// `X-Forwarded-Uri`, less its query.
    Path,
}

/// One item of `requests`.
#[derive(Debug)]
pub struct RequestDescriptor {
    pub entries: Vec<(Bytes, ValueSource)>,
    origin: Origin,
}

pub(super) fn read(
    documents: &[&Record],
    keys: &Keys,
    warnings: &mut Vec<Problem>,
) -> Result<Vec<RequestDescriptor>, Problem> {
    let mut all = Vec::<RequestDescriptor>::new();
    for record in documents.iter().flat_map(|document| document.records("requests")) {
        if all.len() == MAX_DESCRIPTORS || !(1..=MAX_ENTRIES).contains(&record.fields.len()) {
            return Err(record.origin.problem(format!(
                "`requests` has at most {MAX_DESCRIPTORS} items, each with 1 to {MAX_ENTRIES} entries"
            )));
        }
        let entry =
            |field: &Field| Ok((field.key.to_string().into(), read_source(field, keys, warnings)?));
        let entries: Vec<_> = record.fields.iter().map(entry).collect::<Result<_, Problem>>()?;
        if let Some(twin) = all.iter().find(|other| other.entries == entries) {
            let cause =
                format!("this item is also at {}, so each request would pay twice", twin.origin);
            return Err(record.origin.problem(cause));
        }
        all.push(RequestDescriptor { entries, origin: record.origin.clone() });
    }
    Ok(all)
}

fn read_source(
    field: &Field,
    keys: &Keys,
    warnings: &mut Vec<Problem>,
) -> Result<ValueSource, Problem> {
    let text = field.text();
    let variable = text.trim().to_ascii_lowercase();
    if let Some(name) = variable.strip_prefix("$header.") {
        return name
            .parse()
            .map(ValueSource::Header)
            .map_err(|_| field.invalid("must name an HTTP header"));
    }
    Ok(match &*variable {
        "" => {
            return Err(field
                .origin
                .problem(format!("`{}` needs some text, or one of {VARIABLES}", field.key)));
        }
        "$address" if matches!(keys.type_of(field.key.as_bytes()), Some(KeyType::Address(_))) => {
            ValueSource::Addresses
        }
        "$address" => ValueSource::Address,
        "$method" => ValueSource::Header(HeaderName::from_static("x-forwarded-method")),
        "$host" => ValueSource::Host,
        "$path" => ValueSource::Path,
        _ => {
            warnings.extend(variable.starts_with('$').then(|| {
                field.origin.problem(format!(
                    "{text:?} is taken as plain text: the variables are {VARIABLES}"
                ))
            }));
            ValueSource::Text(text.to_owned().into())
        }
    })
}

pub(super) fn lint(policy: &PolicySet, domain: &Domain) -> Vec<Problem> {
    let warn = |descriptor: &RequestDescriptor| {
        let reaches =
            |rule: &&Rule| rule.domain == domain.name && descriptor.may_reach(rule, &domain.keys);
        let mut rules = policy.rules.iter().filter(reaches).peekable();
        if rules.peek().is_none() {
            return Some(descriptor.origin.problem("this item of `requests` can match no rule"));
        }
        let cause = rules.find_map(why_unfit)?;
        Some(descriptor.origin.problem(cause))
    };
    domain.requests.iter().filter_map(warn).collect()
}

fn why_unfit(rule: &Rule) -> Option<String> {
    let label = &rule.label;
    if rule.limits.iter().any(|limit| limit.prices.is_some()) {
        return Some(format!(
            "a gate gives no amounts, so the price list of `{label}` charges nothing"
        ));
    }
    rule.limits.iter().any(|limit| limit.hold.is_some()).then(|| {
        format!("nothing settles at a gate, so under `{label}` estimates stay and slots last for the whole `hold`")
    })
}

impl RequestDescriptor {
    fn may_reach(&self, rule: &Rule, keys: &Keys) -> bool {
        let mut pairs = rule.path.iter().zip(&self.entries);
        rule.path.len() == self.entries.len()
            && pairs.all(|(step, (key, source))| {
                let is_other_value = match (&step.pattern, source) {
                    (Pattern::Exact(value), ValueSource::Text(text)) => {
                        keys.type_of(key).is_none() && value.as_bytes() != text
                    }
                    _ => false,
                };
                (step.key.as_bytes() == key
                    || step.key.contains('*') && wildcard_matches(&step.key, key))
                    && !is_other_value
            })
    }
}
