//! Compiles parsed YAML into a [`PolicySet`].

mod limits;
mod parents;

use std::sync::Arc;

use foldhash::HashMap;
use indexmap::IndexMap;
use serde_json::{Map, Value as Json};

pub use self::limits::MAX_LIMITS_PER_RULE;
use self::parents::Node;
use super::{
    DenialBody, DenialHeaders, Dialect, Domain, HeaderFamilies, Limit, Origin, PolicySet, Problem,
    Replaced, Rule, Secrets, Source, Step,
    budget::scope::groups,
    checks::{lint::lint, named_budgets::NamedBudgets, sharing},
    keys::Keys,
    limit::spec::LimitSpec,
    matching::{Branch, Level, step::read_step},
    requests,
    yaml::{
        self,
        node::{Field, Record, Value},
        schema::POLICY,
    },
};
use crate::{
    features::{pricing::Tables, reservations, shadows},
    proto::MAX_DOMAIN_BYTES,
};

const MAX_DEPTH: usize = 32;

/// No more errors than this are looked for.
pub const MAX_ERRORS: usize = 100;

/// An error, and the domain that it keeps from compiling.
pub struct DomainError {
    pub problem: Problem,
    pub domain: String,
}

pub fn compile(sources: &[Source], dialect: Dialect) -> Result<PolicySet, Problem> {
    let (mut documents, mut warnings) = (Vec::new(), Vec::new());
    for source in sources {
        documents.extend(parse(source, dialect, &mut warnings)?);
    }
    let compiled = compile_documents(documents.iter(), warnings, dialect, |_| false);
    compiled.map_err(|mut errors| errors.swap_remove(0).problem)
}

/// Returns a file's documents, each of which names a domain.
pub fn parse<'s>(
    source: &'s Source,
    dialect: Dialect,
    warnings: &mut Vec<Problem>,
) -> Result<Vec<Record<'s>>, Problem> {
    let mut documents = yaml::read_records(source, &POLICY, warnings).map_err(|problem| {
        super::foreign::advice(&source.text)
            .map_or(problem.clone(), |advice| problem.origin.problem(advice))
    })?;
    if documents.is_empty() {
        let start = Origin { file: source.name.clone(), line: 1 };
        return Err(start.problem("the file is empty: a policy starts with `domain: NAME`"));
    }
    for document in &mut documents {
        dialect.drop_ignored(document, warnings);
        let name = document.text("domain");
        let name = name.ok_or_else(|| document.origin.problem("`domain` is missing or empty"))?;
        if name.len() > MAX_DOMAIN_BYTES {
            let cause =
                format!("`domain` has at most {MAX_DOMAIN_BYTES} bytes, as it has in a call");
            return Err(document.origin.problem(cause));
        }
    }
    Ok(documents)
}

pub fn domain_of<'r>(document: &'r Record) -> &'r str {
    document.text("domain").unwrap_or_default()
}

/// Fails with the first error of each broken file. If a domain `lacks_a_file` that could not be parsed, the
/// named policies and price tables that it misses are not reported, so the list may be empty.
pub fn compile_documents<'r>(
    documents: impl Iterator<Item = &'r Record<'r>>,
    warnings: Vec<Problem>,
    dialect: Dialect,
    lacks_a_file: impl Fn(&str) -> bool,
) -> Result<PolicySet, Vec<DomainError>> {
    let mut set = PolicySet { warnings, ..PolicySet::default() };
    let mut domains = IndexMap::<&str, Vec<&Record>>::new();
    documents.for_each(|document| domains.entry(domain_of(document)).or_default().push(document));
    let (mut errors, mut failures) = (Vec::new(), 0);
    for (name, mut documents) in domains {
        let mut is_partial = lacks_a_file(name);
        // After an error, the domain's other files are tried without the broken one.
        while failures < MAX_ERRORS
            && let Err(problem) = add_domain(&mut set, name, &documents, dialect)
        {
            failures += 1;
            documents.retain(|document| document.origin.file != problem.origin.file);
            if !(is_partial && problem.cause.starts_with(limits::NOT_IN_DOMAIN)) {
                errors.push(DomainError { problem, domain: name.to_owned() });
            }
            is_partial = true;
        }
    }
    if failures > 0 {
        return Err(errors);
    }
    set.warnings.extend(lint(&set));
    set.warnings.sort_by_key(|warning| (warning.origin.file.clone(), warning.origin.line));
    set.warnings.dedup();
    set.hash = super::hash::hash(&set);
    Ok(set)
}

/// After an error, `set` is good only for finding more errors.
fn add_domain(
    set: &mut PolicySet,
    name: &str,
    documents: &[&Record],
    dialect: Dialect,
) -> Result<(), Problem> {
    let first_rule = set.rules.len();
    let mut domain = compile_domain(set, name.into(), documents, dialect)?;
    domain.live_root = shadows::live_root(&domain.root, &set.rules);
    domain.keys.note_limited_paths(&set.rules[first_rule..]);
    set.warnings.extend(sharing::check(set, &domain, &set.rules[first_rule..])?);
    set.warnings.extend(requests::check(set, &domain)?);
    set.domains.insert(name.as_bytes().into(), domain.id);
    set.tagged_domains
        .entry(reservations::domain_tag(name.as_bytes()))
        .or_default()
        .push(domain.id);
    set.has_keys |= !domain.keys.is_empty();
    set.all_secrets.extend(&domain.secrets);
    set.all_domains.push(domain);
    Ok(())
}

fn compile_domain(
    set: &mut PolicySet,
    name: Arc<str>,
    documents: &[&Record],
    dialect: Dialect,
) -> Result<Domain, Problem> {
    let headers = domain_wide(documents, "headers", read_headers)?.unwrap_or(dialect.headers());
    let denial = domain_wide(documents, "denial", DenialBody::read)?
        .flatten()
        .unwrap_or(DenialBody::Problem);
    let denial_headers =
        domain_wide(documents, "denial", DenialHeaders::read)?.flatten().unwrap_or_default();
    let refunds = domain_wide(documents, "refunds", |field| field.flag())?.unwrap_or(true);
    let mut policies = HashMap::<&str, LimitSpec>::default();
    for document in documents {
        for field in document.records("policies").flat_map(|record| &record.fields) {
            let empty = || field.origin.problem(format!("policy {:?} is empty", field.key));
            let record = field.records().next().ok_or_else(empty)?;
            let spec = LimitSpec::read(record, Some(&field.key), &mut set.warnings)?;
            if let Some(earlier) = policies.insert(&field.key, spec) {
                let at = &earlier.record.origin;
                return Err(field
                    .origin
                    .problem(format!("policy {:?} is also at {at}", field.key)));
            }
        }
    }

    let keys = Keys::read(documents)?;
    let mut compiler = Compiler {
        set,
        domain: name.clone(),
        price_tables: Tables::read(documents, &keys)?,
        keys,
        secrets: Secrets::read(documents)?.into(),
        policies,
        path: Vec::new(),
        joins_parents: matches!(dialect, Dialect::Native),
        shared_limits: HashMap::default(),
        named_budgets: NamedBudgets::default(),
    };
    let mut root = Level::default();
    let inherited = Inherited {
        headers,
        asks_for_headers: false,
        denial: denial.clone(),
        denial_headers: denial_headers.clone(),
    };
    for node in parents::children_of(documents, compiler.joins_parents) {
        compiler.add_branch(&mut root, node, &inherited)?;
    }
    root.index_patterns();
    let Compiler { keys, secrets, .. } = compiler;
    let requests = requests::read(documents, &keys, &mut set.warnings)?;
    let origins = documents.iter().map(|document| document.origin.clone()).collect();
    Ok(Domain {
        id: set.all_domains.len(),
        name,
        headers,
        denial,
        denial_headers,
        refunds,
        keys,
        secrets,
        requests,
        origins,
        root,
        live_root: None,
    })
}

/// Reads a domain-wide setting. All the documents that set it must agree.
fn domain_wide<T: PartialEq>(
    documents: &[&Record],
    key: &str,
    read: fn(&Field) -> Result<T, Problem>,
) -> Result<Option<T>, Problem> {
    let mut fields = documents.iter().filter_map(|document| document.get(key));
    let Some(first) = fields.next() else { return Ok(None) };
    let setting = read(first)?;
    for field in fields {
        if read(field)? != setting {
            let verb = if key.ends_with('s') { "are" } else { "is" };
            let cause = format!("this domain's `{key}` {verb} set differently at {}", first.origin);
            return Err(field.origin.problem(cause));
        }
    }
    Ok(Some(setting))
}

/// What a rule passes on to the rules nested in it.
struct Inherited {
    headers: HeaderFamilies,
    asks_for_headers: bool,
    denial: DenialBody,
    denial_headers: DenialHeaders,
}

/// Everything that a rule's limits depend on, if they all come from named `policies`.
#[derive(PartialEq, Eq, Hash)]
struct LimitsKey<'r> {
    keys: Vec<Box<str>>,
    groups: Vec<Box<str>>,
    policies: Vec<&'r str>,
    shadow: bool,
}

struct Compiler<'s, 'r> {
    set: &'s mut PolicySet,
    domain: Arc<str>,
    keys: Keys,
    secrets: Arc<Secrets>,
    policies: HashMap<&'r str, LimitSpec<'r>>,
    price_tables: Tables,
    path: Vec<Arc<Step>>,
    /// Whether several files may add children under one rule. envoyproxy/ratelimit refuses that.
    joins_parents: bool,
    /// Rules with the same keys and named policies share one copy of their limits, which stays in the CPU's
    /// cache.
    shared_limits: HashMap<LimitsKey<'r>, Arc<[Limit]>>,
    named_budgets: NamedBudgets<'r>,
}

impl<'r> Compiler<'_, 'r> {
    fn add_branch(
        &mut self,
        level: &mut Level,
        Node { record, parts }: Node<'r>,
        above: &Inherited,
    ) -> Result<(), Problem> {
        if self.path.len() == MAX_DEPTH {
            return Err(record
                .origin
                .problem(format!("rules nest at most {MAX_DEPTH} levels deep")));
        }
        let inherited = &Inherited {
            headers: record.get("headers").map_or(Ok(above.headers), read_headers)?,
            asks_for_headers: above.asks_for_headers || record.get("headers").is_some(),
            denial: (record.get("denial").map_or(Ok(None), DenialBody::read)?)
                .unwrap_or_else(|| above.denial.clone()),
            denial_headers: (record.get("denial").map_or(Ok(None), DenialHeaders::read)?)
                .unwrap_or_else(|| above.denial_headers.clone()),
        };
        let step = Arc::new(read_step(record, &self.keys, &self.secrets)?);
        self.path.push(step.clone());
        let rule = self.add_rule(record, inherited)?;
        let mut below = None::<Box<Level>>;
        for nested in parents::children_of(&parts, self.joins_parents) {
            self.add_branch(below.get_or_insert_default(), nested, inherited)?;
        }
        level.insert(Branch { step: step.clone(), rule, below }).map_err(|earlier| {
            let (label, at, why) = (self.label(), &earlier.origin, step.why_same_as(earlier));
            record.origin.problem(format!("the rule {label:?} is also at {at}{why}"))
        })?;
        self.path.pop();
        Ok(())
    }

    fn add_rule(
        &mut self,
        record: &'r Record<'r>,
        inherited: &Inherited,
    ) -> Result<Option<usize>, Problem> {
        let (shadow, quota_mode) = (record.flag("shadow_mode")?, record.flag("quota_mode")?);
        let detailed_metric = record.flag("detailed_metric")?;
        let metadata = record.get("metadata").map(read_metadata).transpose()?;
        let specs = self.specs(record)?;
        if specs.is_empty() {
            return Ok(None);
        }
        let mut limits = self.limits(record, &specs, shadow)?;
        let named: Vec<_> = record.get("policy").into_iter().flat_map(Field::texts).collect();
        if named.len() == specs.len() {
            let keys = self.path.iter().map(|step| step.key.clone()).collect();
            let groups = groups(&self.path).map(|(_, name)| name.into()).collect();
            let key = LimitsKey { keys, groups, policies: named, shadow };
            limits = self.shared_limits.entry(key).or_insert(limits).clone();
        }
        if limits.is_empty() && (shadow || specs[0].shadow) {
            let cause = "`shadow_mode` has no effect on `unlimited`, so this rule is live";
            self.set.warnings.push(record.origin.problem(cause));
        }
        let replaces = specs.iter().enumerate().flat_map(|(position, spec)| {
            let only_if_shadow = limits.get(position).is_some_and(Limit::is_added_shadow);
            spec.replaces.iter().map(move |&name| Replaced { name: name.into(), only_if_shadow })
        });
        let (id, replaces) = (self.set.rules.len(), replaces.collect());
        let tag = reservations::rule_tag(&self.domain, &self.path, &limits);
        self.set.tagged_rules.extend(tag.map(|tag| (tag, id)));
        let rule = Rule {
            id,
            domain: self.domain.clone(),
            label: self.label().into(),
            tag: tag.unwrap_or(0),
            path: self.path.as_slice().into(),
            limits,
            replaces,
            quota_mode,
            detailed_metric,
            labels_values: detailed_metric || self.path.iter().any(|step| step.value_to_metric),
            shares_threshold: self.path.iter().any(|step| step.share_threshold),
            has_groups: groups(&self.path).next().is_some(),
            secrets: self.secrets.clone(),
            headers: inherited.headers,
            asks_for_headers: inherited.asks_for_headers,
            denial: inherited.denial.clone(),
            denial_headers: inherited.denial_headers.clone(),
            metadata: metadata.filter(|metadata| !metadata.is_empty()),
        };
        self.set.rules.push(rule);
        Ok(Some(id))
    }

    fn label(&self) -> String {
        self.path.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
    }
}

fn read_headers(field: &Field) -> Result<HeaderFamilies, Problem> {
    let mut all = HeaderFamilies::default();
    type TurnOn = fn(&mut HeaderFamilies);
    let families: [(&str, TurnOn); 5] = [
        ("draft_06", |all| all.draft_06 = true),
        ("x_ratelimit", |all| all.x_ratelimit = true),
        ("x_ratelimit_epoch", |all| all.x_ratelimit_epoch = true),
        ("draft_10", |all| all.draft_10 = true),
        ("draft_12", |all| all.draft_12 = true),
    ];
    for word in field.texts() {
        field.choose(word, &families)?(&mut all);
    }
    if all.x_ratelimit && all.x_ratelimit_epoch {
        let cause = "x_ratelimit and x_ratelimit_epoch both write X-RateLimit-Reset: choose one";
        return Err(field.origin.problem(cause));
    }
    Ok(all)
}

fn read_metadata(field: &Field) -> Result<Map<String, Json>, Problem> {
    match to_json(&field.value) {
        Json::Object(object) => Ok(object),
        _ => Err(field.origin.problem("`metadata` must hold `key: value` pairs")),
    }
}

fn to_json(value: &Value) -> Json {
    match value {
        Value::Null => Json::Null,
        Value::Text(text) => (**text).into(),
        Value::Free(json) => (**json).clone(),
        Value::List(items) => items.iter().map(to_json).collect(),
        Value::Record(record) => {
            record.fields.iter().map(|field| (&*field.key, to_json(&field.value))).collect()
        }
    }
}
