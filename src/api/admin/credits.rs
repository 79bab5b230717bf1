//! `/v1/credits`: lists the grants of credit and what has become of each, a page at a time.

use serde::{Deserialize, Serialize};
use tonic::Status;

use super::report::{Parameters, ReportPage, shown_time};
use crate::{
    api::reply::{self, Reply},
    features::credit::{CreditQuery, ListedCredit, NEVER},
    limiter::{Limiter, owner},
    time::Micros,
};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Credit {
    pub at: String,
    pub name: String,
    pub owner: String,
    pub id: String,
    pub amount: u64,
    pub spent: u64,
    pub expired: u64,
    pub left: u64,
    /// None if it never does.
    pub expires: Option<String>,
    pub taken_back: bool,
}

pub async fn page(limiter: &Limiter, parameters: &str) -> Result<Reply, Status> {
    let asked = Parameters::read(limiter, parameters, &["owner"])?;
    let (rules, domain) = (limiter.shared.rules(), asked.domain.clone());
    let owner = asked.owner(&rules.policy)?;
    let query = |after: Option<(Micros, u128)>, most| CreditQuery {
        domain: asked.domain.clone(),
        name: asked.name.clone(),
        owner: owner.clone(),
        after: after.map(|(at, key)| (at, key.to_be_bytes())),
        most,
    };
    let filling = asked.fill(
        &limiter.shared.catalog,
        |backend| backend.credit(),
        |store, after, most| store.list(query(after, most)),
        |row| (row.at, u128::from_be_bytes(row.key)),
    );
    let ReportPage { rows, next, warning } = filling.await?;
    reply::run_blocking(move || {
        let is_secret = |key: &[u8]| rules.policy.secrets_of(&domain).covers(key);
        let rows = rows.into_iter().map(|row| shown(row, is_secret)).collect();
        reply::json(&ReportPage { rows, next, warning })
    })
    .await?
}

pub(super) fn shown(row: ListedCredit, is_secret: impl Fn(&[u8]) -> bool) -> Credit {
    Credit {
        at: shown_time(row.at),
        name: row.name,
        owner: owner::without_secrets(row.owner, is_secret),
        id: row.id,
        amount: row.amount,
        spent: row.spent,
        expired: row.expired,
        left: row.left,
        expires: (row.expires != NEVER).then(|| shown_time(row.expires)),
        taken_back: row.is_taken_back,
    }
}
