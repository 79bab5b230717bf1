//! Credit in PostgreSQL. The table `credits` has a row for each grant, which is kept for good. What is left of
//! them is in the column `credit` of their budget's row, and what a window has drawn is in its `draws`.

mod balances;
mod grants;
mod listing;

use async_trait::async_trait;

pub use self::{balances::Credits, grants::Grants};
use super::store::{
    CreditChange, CreditQuery, CreditRefusal, CreditResult, CreditStore, ListedCredit,
};
use crate::store::{
    Failure,
    postgres::{PostgresStore, Work},
};

#[async_trait]
impl CreditStore for PostgresStore {
    async fn change(
        &self,
        change: CreditChange,
    ) -> Result<Result<CreditResult, CreditRefusal>, Failure> {
        self.ask(|reply| Work::Credit(change.into(), reply)).await
    }

    async fn list(&self, query: CreditQuery) -> Result<Vec<ListedCredit>, Failure> {
        self.reports.list(listing::page(query, self.reports.now()), listing::read).await
    }
}
