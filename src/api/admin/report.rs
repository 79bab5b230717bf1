//! What the reports from a ledger have in common: their parameters, their times and their pages.

use std::collections::HashMap;

use indexmap::IndexSet;
use jiff::{Timestamp, civil::Date, tz::TimeZone};
use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::{
    api::request::unavailable,
    limiter::{Limiter, Rules},
    policy::Limit,
    store::{Catalog, Failure, Ledger},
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

/// Where a report goes on.
#[derive(Clone, Copy)]
pub struct Cursor {
    /// The position among the stores that have a ledger.
    ledger: usize,
    /// When the first page was read. A report that is begun before a window's end stays in that window.
    began: Micros,
    /// The time and the key of the last row.
    after: Option<(Micros, u128)>,
}

impl Cursor {
    fn read(text: &str) -> Option<Self> {
        let [ledger, began, time, key] = text.split('-').collect::<Vec<_>>()[..] else {
            return None;
        };
        let moment = |text| u64::from_str_radix(text, 16).ok().filter(|&at| at < 1 << 60);
        let after = Some((moment(time)?, u128::from_str_radix(key, 16).ok()?));
        Some(Self { ledger: ledger.parse().ok()?, began: moment(began)?, after })
    }
}

pub struct Parameters {
    pub domain: String,
    pub name: Option<String>,
    most: usize,
    cursor: Cursor,
    others: HashMap<String, String>,
}

impl Parameters {
    /// `own` names those that this report takes, besides the ones that all do.
    pub fn read(limiter: &Limiter, text: &str, own: &[&str]) -> Result<Self, Status> {
        let (mut others, catalog) = (HashMap::new(), &limiter.shared.catalog);
        for (key, value) in url::form_urlencoded::parse(text.as_bytes()) {
            if !["domain", "name", "most", "cursor"].iter().chain(own).any(|known| *known == key) {
                let own = own.join(", ");
                let rule = format!("is not one of domain, name, {own}, most and cursor");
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

    /// `rule` says what is wrong with a value that cannot be read.
    pub fn get<T>(
        &self,
        key: &str,
        rule: &str,
        read: impl FnOnce(&str) -> Option<T>,
    ) -> Result<Option<T>, Status> {
        self.others.get(key).map(|text| read(text).ok_or_else(|| invalid(key, rule))).transpose()
    }

    /// `from` and `to`.
    pub fn range(&self) -> Result<[Option<Micros>; 2], Status> {
        match [self.get("from", TIME_FORM, read_bound)?, self.get("to", TIME_FORM, read_bound)?] {
            [Some(from), Some(to)] if from >= to => Err(invalid("from", "must be before `to`")),
            range => Ok(range),
        }
    }

    /// The same for every page of a report.
    pub fn now(&self) -> Micros {
        self.cursor.began
    }

    /// Fills a page from each ledger in turn. `list` is given the place of the row to go on after, as
    /// `place_of` gave it, and the most rows that are wanted.
    pub async fn fill<'l, Row, Listing: Future<Output = Result<Vec<Row>, Failure>>>(
        &self,
        catalog: &'l Catalog,
        list: impl Fn(&'l dyn Ledger, Option<(Micros, u128)>, usize) -> Listing,
        place_of: fn(&Row) -> (Micros, u128),
    ) -> Result<ReportPage<Row>, Status> {
        let ledgers: Vec<_> =
            catalog.stores.iter().filter_map(|own| own.backend.ledger()).collect();
        let (Cursor { ledger: first, began, mut after }, mut rows) = (self.cursor, Vec::new());
        for (position, ledger) in ledgers.into_iter().enumerate().skip(first) {
            let wanted = self.most - rows.len();
            rows.extend(list(ledger, after.take(), wanted).await.map_err(unavailable)?);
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

/// A date is its noon in UTC, which falls on that date in nearly every zone.
pub fn read_moment(text: &str) -> Option<Micros> {
    read_time(text, 12)
}

/// A date is its start in UTC.
fn read_bound(text: &str) -> Option<Micros> {
    read_time(text, 0)
}

fn read_time(text: &str, hour: i8) -> Option<Micros> {
    let on_date = || TimeZone::UTC.to_timestamp(text.parse::<Date>().ok()?.at(hour, 0, 0, 0)).ok();
    let moment = if text.contains(':') { text.parse().ok() } else { on_date() };
    moment?.as_microsecond().try_into().ok()
}

pub fn shown_time(at: Micros) -> String {
    Timestamp::from_microsecond(at as i64).unwrap_or_default().to_string()
}

/// Those that have something to report.
pub fn domains<'r>(rules: &'r Rules, catalog: &Catalog) -> Vec<&'r str> {
    let is_kept = |limit: &Limit| is_window(limit) && catalog.get(rules.store_of(limit)).has_ledger;
    let keeping = rules.policy.rules.iter().filter(|rule| rule.limits.iter().any(is_kept));
    keeping.map(|rule| &*rule.domain).collect::<IndexSet<_>>().into_iter().collect()
}

fn is_window(limit: &Limit) -> bool {
    limit.rate.algorithm.kind().has_window_totals() && !limit.shadow
}

/// An empty report must mean that nothing was used.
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
