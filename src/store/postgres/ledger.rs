//! Usage reports and charge listings, which run on a separate connection from decisions.

mod charges;
pub mod groups;
mod usage;

#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use tokio_postgres::Row;

use self::groups::by_index;
pub use self::usage::read as read_usage;
use super::{queries::AdminQueries, statement::Statement};
use crate::{
    store::{ChargeQuery, Failure, Ledger, ListedCharge, UsageQuery, UsageRow},
    time::Micros,
};

pub struct Reports(pub Arc<AdminQueries>);

impl Reports {
    pub fn now(&self) -> Micros {
        self.0.database.now()
    }

    pub async fn list<T: Send + 'static>(
        &self,
        statement: Statement,
        read: fn(&Row) -> Result<T>,
    ) -> Result<Vec<T>, Failure> {
        self.0.run(vec![by_index(), statement], move |rows| rows.iter().map(read).collect()).await
    }
}

#[async_trait]
impl Ledger for Reports {
    fn charge_retention(&self) -> Micros {
        self.0.database.settings.charge_retention
    }

    fn usage_retention(&self) -> Micros {
        self.0.database.settings.usage_retention
    }

    async fn usage(&self, query: UsageQuery) -> Result<Vec<UsageRow>, Failure> {
        self.list(usage::page(query, self.now()), usage::read).await
    }

    async fn first_window_ending_after(
        &self,
        key: [u8; 16],
        time: Micros,
    ) -> Result<Option<UsageRow>, Failure> {
        Ok(self.list(usage::first_ending_after(key, time, self.now()), usage::read).await?.pop())
    }

    async fn charges(&self, query: ChargeQuery) -> Result<Vec<ListedCharge>, Failure> {
        self.list(charges::page(query, self.now()), charges::read).await
    }
}
