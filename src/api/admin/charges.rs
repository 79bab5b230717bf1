//! `/v1/charges`: lists the charges and adjustments in a ledger, a page at a time.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tonic::Status;

use super::report::{Parameters, ReportPage, shown_time};
use crate::{
    api::reply::{self, Reply},
    limiter::{Limiter, owner},
    store::{ChargeQuery, ListedCharge, ListedState},
    time::Micros,
};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Charge {
    pub at: String,
    pub name: String,
    pub owner: String,
    pub entries: Vec<ChargeEntry>,
    pub request_id: Option<String>,
    pub amounts: BTreeMap<String, u64>,
    pub cost: i64,
    pub state: String,
    /// The `end` of the usage row that this charge counts towards.
    pub window_end: String,
    /// Only an adjustment has one.
    pub reason: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct ChargeEntry {
    pub key: String,
    pub value: String,
}

pub async fn page(limiter: &Limiter, parameters: &str) -> Result<Reply, Status> {
    let asked = Parameters::read(limiter, parameters, &["owner", "state", "from", "to"])?;
    let (rules, domain) = (limiter.shared.rules(), asked.domain.clone());
    let owner = asked.owner(&rules.policy)?;
    let is_secret = move |key: &[u8]| rules.policy.secrets_of(&domain).covers(key);
    let state =
        asked.get("state", "must be reserved, expired, settled or void", ListedState::named)?;
    let [from, to] = asked.range()?;
    let query = |after: Option<(Micros, u128)>, most| ChargeQuery {
        domain: asked.domain.clone(),
        name: asked.name.clone(),
        owner: owner.clone(),
        state,
        times: from.unwrap_or(0)..to.unwrap_or(Micros::MAX),
        after: after.map(|(at, id)| (at, id as i64)),
        most,
        is_newest_first: false,
    };
    let filling = asked.fill(
        &limiter.shared.catalog,
        |backend| backend.ledger(),
        |ledger, after, most| ledger.charges(query(after, most)),
        |row| (row.at, row.id as u128),
    );
    let ReportPage { rows, next, warning } = filling.await?;
    reply::run_blocking(move || {
        let rows = rows.into_iter().map(|row| shown(row, &is_secret)).collect::<Result<_, _>>();
        let rows = rows.map_err(|_| Status::internal("a stored charge cannot be read"))?;
        reply::json(&ReportPage { rows, next, warning })
    })
    .await?
}

/// Converts a stored row for display. It hides keys that became secret after it was stored.
pub(super) fn shown(
    row: ListedCharge,
    is_secret: impl Fn(&[u8]) -> bool,
) -> serde_json::Result<Charge> {
    let mut entries: Vec<ChargeEntry> = serde_json::from_str(&row.entries)?;
    for entry in entries.iter_mut().filter(|entry| is_secret(entry.key.as_bytes())) {
        entry.value = owner::digest_of_stored(entry.value.as_bytes());
    }
    Ok(Charge {
        at: shown_time(row.at),
        name: row.name,
        owner: owner::without_secrets(row.owner, is_secret),
        entries,
        request_id: row.request_id,
        amounts: serde_json::from_str(&row.amounts)?,
        cost: row.cost,
        state: row.state.name().into(),
        window_end: shown_time(row.window_end),
        reason: row.reason,
    })
}
