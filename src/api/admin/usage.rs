//! `/v1/usage`

use indexmap::IndexSet;
use jiff::{Timestamp, civil::Date, tz::TimeZone};
use serde::{Deserialize, Serialize};
use tonic::Status;

use crate::{
    algorithm::Kind,
    api::{
        reply::{self, Reply},
        request::unavailable,
    },
    limiter::{Limiter, Rules},
    policy::Limit,
    store::{Catalog, Ledger, UsageQuery, UsageRow},
    time::Micros,
};

const USUAL_PAGE: usize = 1_000;
pub const LARGEST_PAGE: usize = 5_000;

#[derive(Serialize, Deserialize)]
pub struct UsagePage {
    pub rows: Vec<Usage>,
    /// The `cursor` of the next page, if there may be one.
    pub next: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Usage {
    pub name: String,
    pub owner: String,
    pub start: String,
    pub end: String,
    pub used: u64,
    pub limit: u64,
}

pub async fn page(limiter: &Limiter, parameters: &str) -> Result<Reply, Status> {
    let (rules, catalog) = (limiter.shared.rules(), &*limiter.shared.catalog);
    let (mut query, mut store) = read_query(parameters, limiter.stores()[0].now())?;
    check_reportable(&rules, catalog, &query)?;
    let ledgers: Vec<&dyn Ledger> =
        catalog.stores.iter().filter_map(|own| own.backend.ledger()).collect();
    let (mut rows, most) = (Vec::new(), query.most);
    while let Some(ledger) = ledgers.get(store) {
        rows.extend(ledger.usage(query.clone()).await.map_err(unavailable)?);
        if rows.len() == most {
            break;
        }
        (store, query.after, query.most) = (store + 1, None, most - rows.len());
    }
    // It holds the moment, so that a report which is begun before a window's end stays in that window.
    let cursor =
        |last: &UsageRow| format!("{store}-{:x}-{:x}", query.at, u128::from_be_bytes(last.key));
    let next = rows.last().filter(|_| rows.len() == most).map(cursor);
    reply::run_blocking(move || {
        reply::json(&UsagePage { rows: rows.into_iter().map(shown).collect(), next })
    })
    .await?
}

fn shown(UsageRow { name, owner, starts, ends, used, limit, .. }: UsageRow) -> Usage {
    let text = |at: Micros| Timestamp::from_microsecond(at as i64).unwrap_or_default().to_string();
    Usage { name, owner, start: text(starts), end: text(ends), used, limit }
}

/// With the position of the ledger to go on in.
fn read_query(parameters: &str, now: Micros) -> Result<(UsageQuery, usize), Status> {
    let mut query = UsageQuery {
        domain: String::new(),
        name: None,
        at: now,
        above: 0.0,
        after: None,
        most: USUAL_PAGE,
    };
    let mut cursor = None;
    for (key, value) in url::form_urlencoded::parse(parameters.as_bytes()) {
        let invalid = |rule: &str| Status::invalid_argument(format!("`{key:.64}` {rule}"));
        match &*key {
            "domain" => query.domain = value.into(),
            "name" => query.name = Some(value.into()),
            "at" => {
                query.at = read_moment(&value)
                    .ok_or_else(|| invalid("must be a date or an RFC 3339 time"))?
            }
            "above" => {
                query.above = read_percent(&value).ok_or_else(|| invalid("must be as in 80%"))?
            }
            "most" => {
                let most = value.parse().ok().filter(|most| (1..=LARGEST_PAGE).contains(most));
                query.most =
                    most.ok_or_else(|| invalid(&format!("must be from 1 to {LARGEST_PAGE}")))?;
            }
            "cursor" => {
                cursor =
                    Some(read_cursor(&value).ok_or_else(|| invalid("must be a page's `next`"))?)
            }
            _ => return Err(invalid("is not one of domain, name, at, above, most and cursor")),
        }
    }
    let Some((store, at, key)) = cursor else { return Ok((query, 0)) };
    Ok((UsageQuery { at, after: Some(key.to_be_bytes()), ..query }, store))
}

/// A date is its noon in UTC, which falls on that date in nearly every zone.
fn read_moment(text: &str) -> Option<Micros> {
    let noon = || TimeZone::UTC.to_timestamp(text.parse::<Date>().ok()?.at(12, 0, 0, 0)).ok();
    let moment = if text.contains(':') { text.parse().ok() } else { noon() };
    moment?.as_microsecond().try_into().ok()
}

/// Without its sign, 0.8 might mean 80%.
fn read_percent(text: &str) -> Option<f64> {
    let percent: f64 = text.trim_end_matches('%').parse().ok()?;
    let is_clear = text.ends_with('%') || percent.fract() == 0.0;
    (is_clear && (0.0..1e9).contains(&percent)).then_some(percent)
}

fn read_cursor(text: &str) -> Option<(usize, Micros, u128)> {
    let [store, at, key] = text.split('-').collect::<Vec<_>>()[..] else { return None };
    Some((
        store.parse().ok()?,
        u64::from_str_radix(at, 16).ok()?,
        u128::from_str_radix(key, 16).ok()?,
    ))
}

/// Those that have something to report.
pub fn domains<'r>(rules: &'r Rules, catalog: &Catalog) -> Vec<&'r str> {
    let is_kept =
        |limit: &Limit| is_window(limit) && catalog.get(rules.store_of(limit)).wants_labels;
    let keeping = rules.policy.rules.iter().filter(|rule| rule.limits.iter().any(is_kept));
    keeping.map(|rule| &*rule.domain).collect::<IndexSet<_>>().into_iter().collect()
}

fn is_window(limit: &Limit) -> bool {
    limit.rate.algorithm.kind() == Kind::FixedWindow && !limit.shadow
}

/// An empty report must mean that nothing was used.
fn check_reportable(rules: &Rules, catalog: &Catalog, query: &UsageQuery) -> Result<(), Status> {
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
    if windows.any(|limit| catalog.get(rules.store_of(limit)).wants_labels) {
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
