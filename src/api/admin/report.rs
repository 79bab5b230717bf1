//! The query parameters, time formats and pagination that `/v1/usage`, `/v1/charges` and `/v1/credits` share.

use std::collections::HashMap;

use indexmap::IndexSet;
use jiff::{Timestamp, civil::Date, tz::TimeZone};
use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::{
    api::request::unavailable,
    limiter::{Limiter, Rules, owner},
    policy::{Limit, PolicySet},
    store::{Backend, Catalog, Failure},
    time::Micros,
};

const USUAL_PAGE: usize = 1_000;
pub const LARGEST_PAGE: usize = 5_000;
pub const TIME_FORM: &str = "must be a date or an RFC 3339 time, from 1970 on";

#[derive(Serialize, Deserialize)]
pub struct ReportPage<Row> {
    pub rows: Vec<Row>,
    /// The `cursor` of the next page, if there may be one.
    pub next: Option<String>,
    /// Says why the report covers less than was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
}

/// The position at which the next page of a report starts.
#[derive(Clone, Copy)]
pub struct Cursor {
    /// An index into the stores that have a ledger.
    ledger: usize,
    /// When the first page was read. Later pages use it as the current time, so all show the same windows.
    began: Micros,
    /// The time and the key of the last row.
    after: Option<(Micros, u128)>,
}

impl Cursor {
    fn read(text: &str) -> Option<Self> {
        let [ledger, began, time, key] = text.split('-').collect::<Vec<_>>()[..] else {
            return None;
        };
        let parse_time = |text| u64::from_str_radix(text, 16).ok().filter(|&at| at < 1 << 60);
        let after = Some((parse_time(time)?, u128::from_str_radix(key, 16).ok()?));
        Some(Self { ledger: ledger.parse().ok()?, began: parse_time(began)?, after })
    }
}

pub struct Parameters {
    pub domain: String,
    pub name: Option<String>,
    pub most: usize,
    cursor: Cursor,
    others: HashMap<String, String>,
}

impl Parameters {
    /// Parses a query string. `extra` names the parameters that this report takes besides the common ones.
    pub fn read(limiter: &Limiter, text: &str, extra: &[&str]) -> Result<Self, Status> {
        let (mut others, catalog) = (HashMap::new(), &limiter.shared.catalog);
        for (key, value) in url::form_urlencoded::parse(text.as_bytes()) {
            if !["domain", "name", "most", "cursor"].iter().chain(extra).any(|known| *known == key)
            {
                let extra = extra.join(", ");
                let rule = format!("is not one of domain, name, {extra}, most and cursor");
                return Err(invalid(&key, &rule));
            }
            if value.contains('\0') {
                return Err(invalid(&key, "must not hold a zero byte"));
            }
            others.insert(key.into_owned(), value.into_owned());
        }
        let first_ledger = catalog.stores.iter().position(|store| store.backend.ledger().is_some());
        let began = limiter.stores()[first_ledger.unwrap_or_default()].now();
        let mut all = Self {
            domain: others.remove("domain").unwrap_or_default(),
            name: others.remove("name"),
            most: USUAL_PAGE,
            cursor: Cursor { ledger: 0, began, after: None },
            others,
        };
        let read_most = |text: &str| text.parse().ok().filter(|n| (1..=LARGEST_PAGE).contains(n));
        let most = all.get("most", &format!("must be from 1 to {LARGEST_PAGE}"), read_most)?;
        let cursor = all.get("cursor", "must be a page's `next`", Cursor::read)?;
        (all.most, all.cursor) = (most.unwrap_or(all.most), cursor.unwrap_or(all.cursor));
        check_reportable(&limiter.shared.rules(), catalog, &all)?;
        Ok(all)
    }

    /// Parses an optional parameter with `read`. `rule` is the error's text if the value is invalid.
    pub fn get<T>(
        &self,
        key: &str,
        rule: &str,
        read: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, Status> {
        self.others.get(key).map(|text| read(text).ok_or_else(|| invalid(key, rule))).transpose()
    }

    /// Returns the parameters `from` and `to`.
    pub fn range(&self) -> Result<[Option<Micros>; 2], Status> {
        match [self.get("from", TIME_FORM, read_bound)?, self.get("to", TIME_FORM, read_bound)?] {
            [Some(from), Some(to)] if from >= to => Err(invalid("from", "must be before `to`")),
            range => Ok(range),
        }
    }

    /// Returns the parameter `owner`, in the form in which a ledger keeps it.
    pub fn owner(&self, policy: &PolicySet) -> Result<Option<String>, Status> {
        let as_stored =
            |text: &str| owner::as_stored(policy, &self.domain, self.name.as_deref(), text);
        self.get("owner", "must be KEY=VALUE,... with the keys of a limit's `by`", as_stored)
    }

    /// Returns the report's current time, which is the same for all its pages.
    pub fn now(&self) -> Micros {
        self.cursor.began
    }

    /// Fills a page from the ledger that `ledger_of` finds in each store. `list` takes a ledger, the position to
    /// continue after (as `place_of` returns it for a row) and the most rows to return.
    pub async fn fill<
        'l,
        Ledger: ?Sized + 'l,
        Row,
        Listing: Future<Output = Result<Vec<Row>, Failure>>,
    >(
        &self,
        catalog: &'l Catalog,
        ledger_of: fn(&'l (dyn Backend + 'static)) -> Option<&'l Ledger>,
        list: impl Fn(&'l Ledger, Option<(Micros, u128)>, usize) -> Listing,
        place_of: fn(&Row) -> (Micros, u128),
    ) -> Result<ReportPage<Row>, Status> {
        let ledgers: Vec<_> = catalog
            .stores
            .iter()
            .filter_map(|store| Some((store.metrics.name, ledger_of(&*store.backend)?)))
            .collect();
        let (Cursor { ledger: first, began, mut after }, mut rows) = (self.cursor, Vec::new());
        for (position, (store, ledger)) in ledgers.into_iter().enumerate().skip(first) {
            let wanted = self.most - rows.len();
            rows.extend(
                list(ledger, after.take(), wanted)
                    .await
                    .map_err(|failure| unavailable(failure.of(store)))?,
            );
            if let Some((time, key)) = rows.get(self.most - 1).map(place_of) {
                let next = Some(format!("{position}-{began:x}-{time:x}-{key:x}"));
                return Ok(ReportPage { rows, next, warning: None });
            }
        }
        Ok(ReportPage { rows, next: None, warning: None })
    }
}

pub fn invalid(key: &str, rule: &str) -> Status {
    Status::invalid_argument(format!("`{key:.64}` {rule}"))
}

/// Parses a time. A bare date means its noon in UTC, which falls on that date in nearly every zone.
pub fn read_timestamp(text: &str) -> Option<Micros> {
    read_time(text, 12)
}

/// Parses one end of a range. A bare date means its start in UTC.
pub fn read_bound(text: &str) -> Option<Micros> {
    read_time(text, 0)
}

fn read_time(text: &str, hour: i8) -> Option<Micros> {
    let on_date = || TimeZone::UTC.to_timestamp(text.parse::<Date>().ok()?.at(hour, 0, 0, 0)).ok();
    let timestamp = if text.contains(':') { text.parse().ok() } else { on_date() };
    timestamp?.as_microsecond().try_into().ok()
}

pub fn shown_time(at: Micros) -> String {
    Timestamp::from_microsecond(at as i64).unwrap_or_default().to_string()
}

/// Returns the domains that have an enforced fixed window in a store with a ledger.
pub fn domains<'r>(rules: &'r Rules, catalog: &Catalog) -> Vec<&'r str> {
    let is_kept = |limit| is_kept(rules, catalog, limit);
    let keeping = rules.policy.rules.iter().filter(|rule| rule.limits.iter().any(is_kept));
    keeping.map(|rule| &*rule.domain).collect::<IndexSet<_>>().into_iter().collect()
}

/// Whether a ledger keeps the limit's usage.
pub fn is_kept(rules: &Rules, catalog: &Catalog, limit: &Limit) -> bool {
    is_window(limit) && catalog.get(rules.store_of(limit)).has_ledger
}

fn is_window(limit: &Limit) -> bool {
    limit.rate.algorithm.kind().has_window_totals() && !limit.shadow
}

/// Refuses a query about limits that no ledger records, so that an empty report always means no usage.
fn check_reportable(rules: &Rules, catalog: &Catalog, query: &Parameters) -> Result<(), Status> {
    if rules.policy.domain(query.domain.as_bytes()).is_none() {
        return Err(Status::invalid_argument("`domain` is not in the policy"));
    }
    let of_domain = rules.policy.rules.iter().filter(|rule| *rule.domain == query.domain);
    let limits = of_domain.flat_map(|rule| &*rule.limits);
    let is_wanted = |name: &str| query.name.as_ref().is_none_or(|wanted| wanted == name);
    let Some(first) = limits.clone().find(|limit| is_wanted(&limit.public_name)) else {
        let names: IndexSet<_> = limits.map(|limit| &*limit.public_name).collect();
        let names: Vec<_> = names.into_iter().take(24).collect();
        return Err(Status::invalid_argument(format!(
            "`name` must be one of {}",
            names.join(", ")
        )));
    };
    let mut windows = limits.filter(|limit| is_wanted(&limit.public_name) && is_window(limit));
    let example = windows.clone().next().unwrap_or(first);
    if windows.any(|limit| catalog.get(rules.store_of(limit)).has_ledger) {
        return Ok(());
    }
    let store = catalog.get(rules.store_of(example));
    Err(Status::failed_precondition(format!(
        "usage is kept only for enforced fixed windows in PostgreSQL: {} is a {} in the store {:?} ({})",
        example.public_name,
        example.rate.algorithm.name(),
        store.name,
        store.backend.kind()
    )))
}
