//! `/v1/usage`: reports what each owner has used of the fixed windows in a ledger, a page at a time.

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};
use tonic::Status;

use super::report::{Parameters, ReportPage, TIME_FORM, invalid, read_timestamp, shown_time};
use crate::{
    api::reply::{self, Reply},
    limiter::{Limiter, owner},
    policy::{PolicySet, suggest},
    store::{UsagePart, UsageQuery, UsageRow, Windows},
    time::Micros,
};

/// Each window of such a page has all its charges read.
const WINDOWS_IN_PARTS: usize = 100;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    pub name: String,
    pub owner: String,
    pub start: String,
    pub end: String,
    pub used: u64,
    pub limit: u64,
    pub reserved: u64,
    pub credit_used: u64,
    pub credit: u64,
}

/// What one value of the key `by` has used of a window.
#[derive(Serialize, Deserialize)]
pub struct UsageOfValue {
    pub name: String,
    pub owner: String,
    pub start: String,
    pub end: String,
    /// None for the rest of the window.
    pub value: Option<String>,
    pub used: i64,
    pub reserved: i64,
}

pub async fn page(limiter: &Limiter, parameters: &str) -> Result<Reply, Status> {
    let mut asked = Parameters::read(limiter, parameters, &["at", "from", "to", "above", "by"])?;
    let by = read_by(&asked, &limiter.shared.rules().policy)?;
    if by.is_some() {
        asked.most = asked.most.min(WINDOWS_IN_PARTS);
    }
    let above = asked.get("above", "must be as in 80%", read_percent)?.unwrap_or_default();
    let (windows, warning) = read_windows(&asked)?;
    let query = |after: Option<(Micros, u128)>, most| UsageQuery {
        domain: asked.domain.clone(),
        name: asked.name.clone(),
        windows,
        above,
        after: after.map(|(ends, key)| (ends, key.to_be_bytes())),
        most,
        by: by.clone(),
    };
    let filling = asked.fill(
        &limiter.shared.catalog,
        |backend| backend.ledger(),
        |ledger, after, most| ledger.usage(query(after, most)),
        |row| (row.ends, u128::from_be_bytes(row.key)),
    );
    let ReportPage { rows, next, .. } = filling.await?;
    let (rules, domain) = (limiter.shared.rules(), asked.domain.clone());
    reply::run_blocking(move || {
        let is_secret = |key: &[u8]| rules.policy.secrets_of(&domain).covers(key);
        let hide =
            |row: UsageRow| UsageRow { owner: owner::without_secrets(row.owner, is_secret), ..row };
        let rows = rows.into_iter().map(hide);
        let Some(by) = by else {
            return reply::json(&ReportPage {
                rows: rows.map(Usage::from).collect(),
                next,
                warning,
            });
        };
        let rows = rows.flat_map(|row| in_parts(row, is_secret(by.as_bytes()))).collect();
        reply::json(&ReportPage { rows, next, warning })
    })
    .await?
}

/// A key that no rule has would put everything in the row for the rest.
fn read_by(asked: &Parameters, policy: &PolicySet) -> Result<Option<String>, Status> {
    let rules = policy.rules.iter().filter(|rule| *rule.domain == asked.domain);
    let keys: IndexSet<_> = rules.flat_map(|rule| &*rule.path).map(|step| &*step.key).collect();
    match asked.get("by", "", |key| Some(key.to_owned()))? {
        Some(key) if !keys.contains(&*key) => Err(invalid(
            "by",
            &format!("must be a key of this domain: {}", suggest(&key, keys.iter().copied())),
        )),
        by => Ok(by),
    }
}

/// Returns rows that add up to the window.
fn in_parts(mut row: UsageRow, is_secret: bool) -> Vec<UsageOfValue> {
    let (parts, window) = (std::mem::take(&mut row.parts), Usage::from(row));
    let part_of = |value, used, reserved| {
        let Usage { name, owner, start, end, .. } = window.clone();
        UsageOfValue { name, owner, start, end, value, used, reserved }
    };
    let (mut rows, mut rest) =
        (Vec::new(), part_of(None, window.used as i64, window.reserved as i64));
    for UsagePart { value, used, reserved } in parts {
        (rest.used, rest.reserved) = (rest.used - used, rest.reserved - reserved);
        let value = if is_secret { owner::digest_of_stored(value.as_bytes()) } else { value };
        rows.push(part_of(Some(value), used, reserved));
    }
    rows.extend((rest.used != 0).then_some(rest));
    // As in a whole window, a refund may have taken back some of what is reserved.
    rows.iter_mut().for_each(|row| row.reserved = row.reserved.min(row.used).max(0));
    rows
}

impl From<UsageRow> for Usage {
    fn from(row: UsageRow) -> Self {
        let UsageRow { name, owner, used, limit, reserved, credit_used, credit, .. } = row;
        let (start, end) = (shown_time(row.starts), shown_time(row.ends));
        Self { name, owner, start, end, used, limit, reserved, credit_used, credit }
    }
}

/// Returns the windows asked for, with a warning if `to` is in the future: the next export would miss some.
fn read_windows(asked: &Parameters) -> Result<(Windows, Option<String>), Status> {
    let now = asked.now();
    match (asked.get("at", TIME_FORM, read_timestamp)?, asked.range()?) {
        (at, [None, None]) => Ok((Windows::OpenAt(at.unwrap_or(now)), None)),
        (Some(_), _) => Err(invalid("at", "cannot be given with `from` or `to`")),
        (None, [from, to]) => {
            let warning = (to > Some(now)).then(|| {
                let now = shown_time(now);
                format!("`to` is in the future, so windows that end after {now} are not listed")
            });
            let (after, by) = (from.unwrap_or(0), to.unwrap_or(now).min(now));
            Ok((Windows::Ended { after, by }, warning))
        }
    }
}

/// Parses a percentage. A fraction needs its `%` sign, since a bare 0.8 might be meant as 80%.
fn read_percent(text: &str) -> Option<f64> {
    let percent: f64 = text.trim_end_matches('%').parse().ok()?;
    let is_clear = text.ends_with('%') || percent.fract() == 0.0;
    (is_clear && (0.0..1e9).contains(&percent)).then_some(percent)
}
