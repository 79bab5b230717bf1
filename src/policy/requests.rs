//! The `requests` setting: how the gate turns a proxy's forward-auth request into descriptors.

use bytes::Bytes;
use http::HeaderName;
use indexmap::IndexMap;

use super::{
    AddressType, Domain, Entry, Origin, PolicySet, Problem, Rule,
    keys::{KeyType, Keys},
    matching::{Branch, Level, wildcard_matches},
    yaml::node::{Field, Record},
};

const MAX_DESCRIPTORS: usize = 64;
const MAX_ENTRIES: usize = 32;
const VARIABLES: &str = "$address, $method, $host, $path, $header.NAME and $query.NAME";

/// Where an entry's value comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum ValueSource {
    Text(Bytes),
    /// If the input is missing, the caller's address is used, normalized by `fallback`.
    OrAddress {
        input: Input,
        fallback: AddressType,
        /// Whether the entry's key has `type: address`, which itself reduces an address to its network.
        is_address: bool,
    },
    /// If the input is missing, the descriptor is left out.
    Optional(Input),
    /// The last address in `X-Forwarded-For`.
    Address,
    /// The whole `X-Forwarded-For` list, for a key with `type: address`, which picks one by `hops`.
    Addresses,
    Method,
    Host,
    Path,
}

/// Something that a client may send or leave out.
#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    Header(HeaderName),
    /// A query parameter, whose name keeps its letter case.
    Query(String),
}

/// One item of `requests`.
#[derive(Debug)]
pub struct RequestDescriptor {
    pub entries: Vec<(Bytes, ValueSource)>,
    origin: Origin,
}

impl RequestDescriptor {
    /// Whether this item is sent for every request that `other` is, with values from the same places.
    pub(super) fn covers(&self, other: &Self) -> bool {
        use ValueSource::{Optional, OrAddress, Text};
        let covers = |((_, own), (_, other)): (&(Bytes, ValueSource), &(Bytes, ValueSource))| match (
            own, other,
        ) {
            (Text(_), Text(_)) => true,
            (OrAddress { input, .. }, OrAddress { input: other, .. } | Optional(other)) => {
                input == other
            }
            _ => own == other,
        };
        self.entries.len() == other.entries.len()
            && self.entries.iter().zip(&other.entries).all(covers)
    }
}

fn fields<'r>(documents: &[&'r Record<'r>]) -> impl Iterator<Item = &'r Field<'r>> {
    let items = documents.iter().flat_map(|document| document.records("requests"));
    items.flat_map(|item| &item.fields)
}

/// Returns a field's value trimmed and in lower case, for comparison with variable names.
fn variable(field: &Field) -> String {
    field.text().trim().to_ascii_lowercase()
}

/// Returns the types that `$path` and `$address` imply for keys that have no type in `declared`.
pub(super) fn implied_types<'r>(
    documents: &[&'r Record<'r>],
    declared: &Keys,
) -> Result<Vec<(&'r Field<'r>, KeyType)>, Problem> {
    let undeclared =
        || fields(documents).filter(|field| declared.type_of(field.key.as_bytes()).is_none());
    let mut implied = IndexMap::new();
    for field in undeclared() {
        let key_type = match &*variable(field) {
            "$address" => KeyType::Address(AddressType::USUAL),
            "$path" => KeyType::Path { exact: false },
            _ => continue,
        };
        implied.entry(&*field.key).or_insert((field, key_type));
    }
    // A type applies to every use of its key, and could merge distinct values that it was not meant for.
    for field in undeclared() {
        let Some(&(first, key_type)) = implied.get(&*field.key) else { continue };
        let (value, typed) = (variable(field), variable(first));
        let is_fixed_path = matches!(key_type, KeyType::Path { .. }) && !value.starts_with('$');
        if value != typed && !is_fixed_path {
            return Err(field.origin.problem(format!(
                "`{typed}` at {} gives {:?} its type, which would apply to this value too: \
                 use another key here, or declare the type under `keys`",
                first.origin, field.key
            )));
        }
    }
    Ok(implied.into_values().collect())
}

/// Returns the address settings of the key that `$address` fills, or else of any address key, or else the
/// defaults.
fn callers_address(documents: &[&Record], keys: &Keys) -> AddressType {
    let of_variable = fields(documents).filter(|field| variable(field) == "$address");
    let mut names = of_variable.map(|field| &*field.key).chain(keys.declared_names());
    names.find_map(|name| keys.address_type_of(name.as_bytes())).unwrap_or(AddressType::USUAL)
}

pub(super) fn read(
    documents: &[&Record],
    keys: &Keys,
    warnings: &mut Vec<Problem>,
) -> Result<Vec<RequestDescriptor>, Problem> {
    let mut all = Vec::<RequestDescriptor>::new();
    let fallback = callers_address(documents, keys);
    for record in documents.iter().flat_map(|document| document.records("requests")) {
        if all.len() == MAX_DESCRIPTORS || !(1..=MAX_ENTRIES).contains(&record.fields.len()) {
            return Err(record.origin.problem(format!(
                "`requests` has at most {MAX_DESCRIPTORS} items, each with 1 to {MAX_ENTRIES} entries"
            )));
        }
        let entry = |field: &Field| {
            Ok((field.key.to_string().into(), read_source(field, keys, fallback, warnings)?))
        };
        let entries: Vec<_> = record.fields.iter().map(entry).collect::<Result<_, Problem>>()?;
        if let Some(duplicate) = all.iter().find(|other| other.entries == entries) {
            let cause = format!(
                "this item is also at {}, so each request would pay twice",
                duplicate.origin
            );
            return Err(record.origin.problem(cause));
        }
        all.push(RequestDescriptor { entries, origin: record.origin.clone() });
    }
    Ok(all)
}

fn read_source(
    field: &Field,
    keys: &Keys,
    fallback: AddressType,
    warnings: &mut Vec<Problem>,
) -> Result<ValueSource, Problem> {
    let (text, variable) = (field.text(), variable(field));
    let is_address = keys.address_type_of(field.key.as_bytes()).is_some();
    if let Some(input) = read_input(field)? {
        return Ok(match variable.ends_with('?') {
            true => ValueSource::Optional(input),
            false => ValueSource::OrAddress { input, fallback, is_address },
        });
    }
    Ok(match &*variable {
        "" => {
            return Err(field
                .origin
                .problem(format!("`{}` needs some text, or one of {VARIABLES}", field.key)));
        }
        "$address" if is_address => ValueSource::Addresses,
        "$address" => ValueSource::Address,
        "$method" => ValueSource::Method,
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

/// Reads `$header.NAME` or `$query.NAME`, which may end in a question mark.
fn read_input(field: &Field) -> Result<Option<Input>, Problem> {
    let text = field.text().trim();
    let (kind, name) = text.strip_suffix('?').unwrap_or(text).split_once('.').unwrap_or_default();
    Ok(Some(match &*kind.to_ascii_lowercase() {
        "$header" => {
            Input::Header(name.parse().map_err(|_| field.invalid("must name an HTTP header"))?)
        }
        "$query" if name.is_empty() || name.contains(['?', '=', '&']) => {
            return Err(field.invalid("must name a query parameter"));
        }
        "$query" => Input::Query(name.to_owned()),
        _ => return Ok(None),
    }))
}

/// Fails if an item of `requests` can reach a limit that the gate can never charge. Warns about items that
/// match no rule, or that reach a limit with `hold`.
pub(super) fn check(policy: &PolicySet, domain: &Domain) -> Result<Vec<Problem>, Problem> {
    let mut warnings = Vec::new();
    for item in &domain.requests {
        let (ids, origin) = (reachable(item, domain), &item.origin);
        let rules = || ids.iter().map(|&id| &policy.rules[id]);
        if let Some(cause) = rules().find_map(why_never_charged) {
            return Err(origin.problem(cause));
        }
        if ids.is_empty() {
            warnings.push(origin.problem("this item of `requests` can match no rule"));
        }
        let held =
            rules().find(|rule| rule.limits.iter().any(|limit| limit.features.hold.is_some()));
        warnings.extend(held.map(|Rule { label, .. }| {
            origin.problem(format!(
                "nothing settles at a gate, so under `{label}` estimates stay and slots last for the whole `hold`"
            ))
        }));
    }
    Ok(warnings)
}

fn why_never_charged(rule: &Rule) -> Option<String> {
    let limit =
        rule.limits.iter().find(|limit| limit.features.prices.is_some() && !limit.is_free())?;
    Some(format!(
        "this item reaches the limit {:?} under `{}`, whose price list would charge nothing at the gate, since a \
         gate gives no amounts: give the limit a plain `cost`, or give this item a rule of its own",
        limit.public_name, rule.label
    ))
}

/// Returns the ids of the rules that some request can reach through this item.
pub(super) fn reachable(item: &RequestDescriptor, domain: &Domain) -> Vec<usize> {
    let mut ids = Vec::new();
    for root in domain.live_root.iter().chain([&domain.root]) {
        add_reachable(root, &item.entries, &domain.keys, &mut ids);
    }
    ids
}

fn add_reachable(
    level: &Level,
    entries: &[(Bytes, ValueSource)],
    keys: &Keys,
    ids: &mut Vec<usize>,
) {
    let Some(((key, source), rest)) = entries.split_first() else { return };
    let branches: Vec<_> = if let ValueSource::Text(text) = source {
        let entry = Entry::new(key.clone(), text.clone());
        level.choose(&keys.normalized(&entry).unwrap_or(entry)).into_iter().collect()
    } else {
        let has_key = |Branch { step, .. }: &&Branch| {
            step.key.as_bytes() == key || step.key.contains('*') && wildcard_matches(&step.key, key)
        };
        level.branches().iter().filter(has_key).collect()
    };
    for branch in branches {
        match &branch.below {
            _ if rest.is_empty() => ids.extend(branch.rule),
            Some(below) => add_reachable(below, rest, keys, ids),
            None => {}
        }
    }
}
