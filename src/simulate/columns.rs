//! Turns a row of a trace into a call.

use std::str::FromStr;

use anyhow::{Result, bail};
use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use indexmap::IndexSet;

use super::{
    Arrival,
    cell::Cell,
    filter::Filter,
    proxy::Proxy,
    timing::{self, TIME_COLUMNS, Timing, Units},
    values::{Cost, read_amount, read_cost},
};
use crate::{
    features::pricing::Amounts,
    limiter::{Descriptor, Request},
    policy::{Entry, PolicySet, Rule},
};

const MAX_CACHED_KEYS: usize = 64;

/// `KEY`, `KEY=COLUMN` or `KEY:=TEXT`, separated by commas.
#[derive(Clone)]
pub struct DescriptorSpec(Vec<EntrySpec>);

#[derive(Clone)]
struct EntrySpec {
    key: Bytes,
    source: ValueSource,
}

#[derive(Clone)]
enum ValueSource {
    Column(String),
    Text(Bytes),
}

impl DescriptorSpec {
    pub fn keys(&self) -> String {
        Vec::from_iter(self.0.iter().map(|entry| String::from_utf8_lossy(&entry.key))).join(",")
    }

    pub fn has_keys_of(&self, Rule { path, .. }: &Rule) -> bool {
        path.len() == self.0.len()
            && path
                .iter()
                .zip(&self.0)
                .all(|(step, entry)| step.key.contains('*') || entry.key == *step.key)
    }

    /// The column that gives this key its value, if one does.
    fn column_of(&self, key: &str) -> Option<&str> {
        self.0.iter().find_map(|entry| match &entry.source {
            ValueSource::Column(name) if entry.key == key => Some(&**name),
            _ => None,
        })
    }
}

impl FromStr for DescriptorSpec {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let entry = |text: &str| {
            let (key, from) = text.split_once('=').unwrap_or((text, text));
            let (key, source) = match key.strip_suffix(':') {
                Some(key) => (key.trim(), ValueSource::Text(from.to_owned().into())),
                None => (key.trim(), ValueSource::Column(from.trim().to_owned())),
            };
            (!key.is_empty()).then(|| EntrySpec { key: key.to_owned().into(), source })
        };
        text.split(',')
            .map(entry)
            .collect::<Option<_>>()
            .map(Self)
            .ok_or("expected KEY, KEY=COLUMN or KEY:=TEXT")
    }
}

#[derive(Clone)]
pub struct Columns {
    units: Units,
    domain: Option<Bytes>,
    specs: Vec<DescriptorSpec>,
    filters: Vec<Filter>,
    /// The `--where` columns that no row has had yet.
    unseen_filters: Vec<String>,
    /// The policy's keys, indexed by their lower-case form, so that a column's name matches in any case.
    keys: HashMap<String, Bytes>,
    /// The names that the policy prices. A column of such a name is that amount.
    amounts: IndexSet<String>,
    /// The key that each column's name stands for, kept so that it is not looked up for every row.
    cached_keys: Vec<(String, Bytes)>,
    /// The `--descriptor` columns that no row has had yet. JSON Lines has no header to check them against.
    unseen: Vec<String>,
    /// The `--descriptor` columns that have been empty in every row so far.
    unfilled: Vec<String>,
    /// Whether `duration` matters to any limit.
    settles: bool,
    has_sent: bool,
}

impl Columns {
    /// With no `domain`, rows must name theirs unless `policy` has just one. A column may also be a key or an
    /// amount of `against`.
    pub fn new(
        (policy, against): (&PolicySet, Option<&PolicySet>),
        domain: Option<String>,
        specs: Vec<DescriptorSpec>,
        mut filters: Vec<Filter>,
        units: Units,
        settles: bool,
    ) -> Result<Self> {
        if let Some(name) = domain.as_ref().filter(|name| policy.domain(name.as_bytes()).is_none())
        {
            bail!("--domain: {}", policy.trail(name.as_bytes(), &[]).miss.unwrap_or_default());
        }
        let only =
            Some(policy.domains()).filter(|all| all.len() == 1).map(|all| all[0].name.to_string());
        let rules = || against.into_iter().chain([policy]).flat_map(|policy| &policy.rules);
        let steps = rules().flat_map(|rule| &rule.path);
        let keys =
            steps.map(|step| (step.key.to_lowercase(), step.key.to_string().into())).collect();
        let limits = rules().flat_map(|rule| &*rule.limits);
        let priced =
            limits.filter_map(|limit| limit.features.prices.as_ref()).flat_map(|list| list.names());
        let entries = specs.iter().flat_map(|spec| &spec.0);
        let unseen: Vec<_> = entries
            .filter_map(|entry| match &entry.source {
                ValueSource::Column(name) => Some(name.clone()),
                ValueSource::Text(_) => None,
            })
            .collect();
        for filter in &mut filters {
            let column = specs.iter().find_map(|spec| spec.column_of(&filter.column));
            filter.column = column.unwrap_or(&filter.column).to_owned();
        }
        Ok(Self {
            unseen_filters: filters.iter().map(|filter| filter.column.clone()).collect(),
            filters,
            units,
            domain: domain.or(only).map(Into::into),
            specs,
            keys,
            amounts: priced.map(str::to_owned).collect(),
            cached_keys: Vec::new(),
            unfilled: unseen.clone(),
            unseen,
            settles,
            has_sent: false,
        })
    }

    /// Adds what a copy has seen in another file.
    pub fn merge(&mut self, other: Self) {
        self.unseen.retain(|name| other.unseen.contains(name));
        self.unfilled.retain(|name| other.unfilled.contains(name));
        self.unseen_filters.retain(|name| other.unseen_filters.contains(name));
        self.has_sent |= other.has_sent;
    }

    /// Fails if the row is from a proxy's log, and no `--descriptor` says which of its many columns count.
    pub fn check_picked(&self, cells: &[Cell]) -> Result<()> {
        match self.specs.is_empty().then(|| Proxy::of(cells)).flatten() {
            Some(Proxy::Caddy) => {
                bail!("Caddy's log needs --descriptor, as in remote_address=request.remote_ip")
            }
            Some(Proxy::Traefik) => {
                bail!("Traefik's log needs --descriptor, as in remote_address=ClientHost")
            }
            None => Ok(()),
        }
    }

    /// Whether `--where` picks the row.
    pub fn picks(&mut self, cells: &[Cell]) -> bool {
        self.unseen_filters.retain(|name| !cells.iter().any(|cell| cell.is(name)));
        self.filters.iter().all(|filter| filter.picks(cells))
    }

    /// Call after the last row. Fails if `--where` has probably misspelt a column.
    pub fn check_filters(&self) -> Result<()> {
        match self.unseen_filters.first() {
            Some(name) => bail!("--where names the column {name:?}, which no row has"),
            None => Ok(()),
        }
    }

    /// Call after the last row. Fails if nothing was sent, and returns a warning if a descriptor never was.
    pub fn finish(&self) -> Result<Option<String>> {
        if let Some(name) = self.unseen.first() {
            bail!("--descriptor names the column {name:?}, which no row has");
        }
        let empty = |name| format!("the column {name:?} is empty, null or - in every row");
        match (self.unfilled.first(), self.has_sent) {
            (Some(name), false) => bail!("nothing was sent: {}", empty(name)),
            (None, false) => {
                bail!("nothing was sent: no row has all the columns of a --descriptor")
            }
            (name, true) => {
                Ok(name.map(|name| format!("a descriptor was never sent: {}", empty(name))))
            }
        }
    }

    /// Returns the columns that are needed from a text log: the time, duration, amounts and those that flags name.
    pub fn wanted(&self) -> Vec<String> {
        let timing = TIME_COLUMNS.into_iter().chain(self.settles.then_some("duration"));
        let named = self.unseen.iter().chain(&self.unseen_filters).chain(&self.amounts);
        timing.map(str::to_owned).chain(named.cloned()).collect()
    }

    /// Returns a check that refuses a header under which no row could be read.
    pub fn header_check(&self) -> impl FnOnce(&[String]) -> Result<()> + use<> {
        let picked =
            [("--descriptor", self.unseen.clone()), ("--where", self.unseen_filters.clone())];
        let needs_domain = self.domain.is_none();
        move |names| {
            let count = |wanted: &str| {
                names.iter().filter(|name| name.eq_ignore_ascii_case(wanted)).count()
            };
            let header = format!("{:.600}", format!("{names:?}"));
            if TIME_COLUMNS.iter().all(|name| count(name) == 0) {
                bail!(
                    "a line at the top must name the columns, `time` among them: the first has {header}"
                );
            }
            let mut seen = HashSet::default();
            let is_repeated =
                |name: &&String| !name.is_empty() && !seen.insert(name.to_ascii_lowercase());
            if let Some(name) = names.iter().find(is_repeated) {
                bail!("the column {name:?} appears twice");
            }
            for (flag, columns) in &picked {
                if let Some(name) = columns.iter().find(|name| count(name) == 0) {
                    bail!("{flag} names the column {name:?}, and the trace has {header}");
                }
            }
            anyhow::ensure!(!needs_domain || count("domain") > 0, NO_DOMAIN);
            Ok(())
        }
    }

    /// Makes a call of one row. As in Envoy, a descriptor that lacks one of its columns is not sent.
    pub fn read(&mut self, cells: &[Cell]) -> Result<Arrival, String> {
        let find = |wanted: &str| cells.iter().position(|cell| cell.is(wanted));
        self.unseen.retain(|name| find(name).is_none());
        let text = |index: Option<usize>| cells[index?].text.as_deref();
        let filled = |index| text(index).filter(|value| *value != b"-");
        self.unfilled.retain(|name| filled(find(name)).is_none());
        let cost = find("cost");
        let domain = find("domain");
        let Timing { start: at, duration, time_column } =
            timing::read(cells, self.units, self.settles)?;
        let Cost { amount, refund } = text(cost)
            .map_or(Ok(Cost { amount: 1, refund: false }), |cost| {
                read_cost(&String::from_utf8_lossy(cost))
            })?;
        let (mut amounts, mut amount_columns) = (Amounts::new(), Vec::new());
        for name in &self.amounts {
            let column = find(name);
            amount_columns.extend(column);
            if let Some(text) = filled(column) {
                amounts.insert(
                    name.clone().into(),
                    read_amount(name, &String::from_utf8_lossy(text))?,
                );
            }
        }
        let descriptor = |entries| Descriptor { refund, ..Descriptor::costing(entries, amount) };

        let descriptors = if self.specs.is_empty() {
            let duration = find("duration").filter(|_| !self.keys.contains_key("duration"));
            let others = cells
                .iter()
                .enumerate()
                .filter(|(index, _)| {
                    ![Some(time_column), cost, domain, duration].contains(&Some(*index))
                })
                .filter(|(index, _)| !amount_columns.contains(index));
            let others = others.filter_map(|(_, cell)| {
                let value = Bytes::copy_from_slice(cell.text.as_ref()?);
                Some(Entry::new(self.key(&cell.column), value))
            });
            vec![descriptor(others.collect())]
        } else {
            let entry = |EntrySpec { key, source }: &EntrySpec| match source {
                ValueSource::Text(value) => Some(Entry::new(key.clone(), value.clone())),
                ValueSource::Column(name) => {
                    let value = filled(find(name))?;
                    Some(Entry::new(key.clone(), Bytes::copy_from_slice(value)))
                }
            };
            self.specs
                .iter()
                .filter_map(|spec| spec.0.iter().map(entry).collect())
                .map(descriptor)
                .collect()
        };
        let domain = text(domain)
            .map(Bytes::copy_from_slice)
            .or_else(|| self.domain.clone())
            .ok_or(NO_DOMAIN)?;
        self.has_sent |= !descriptors.is_empty();
        Ok(Arrival {
            at,
            duration,
            request: Request { amounts, ..Request::new(domain, descriptors) },
        })
    }

    fn key(&mut self, column: &str) -> Bytes {
        if let Some((_, key)) = self.cached_keys.iter().find(|(name, _)| name == column) {
            return key.clone();
        }
        let key = self
            .keys
            .get(&column.to_lowercase())
            .cloned()
            .unwrap_or_else(|| column.to_owned().into());
        self.cached_keys.extend(
            (self.cached_keys.len() < MAX_CACHED_KEYS).then(|| (column.to_owned(), key.clone())),
        );
        key
    }
}

const NO_DOMAIN: &str = "the policy has several domains: give --domain, or a `domain` column";
