//! Charges each call exactly once.
//!
//! A call with a `hold` or a request id leaves a record in each partition that it charges. The record is
//! written in the same atomic step as the charges. Whatever corrects those charges changes the record in the
//! same step too, so it happens once however often it is sent. A replica can therefore repeat every write
//! until the store confirms it.

mod calls;
mod charge;
mod counting;
mod id;
mod late;
mod legacy;
mod opening;
mod parts;
mod pool;
mod record;
mod retries;
mod rows;
mod settling;
mod update;
mod writer;

use std::{sync::Arc, time::Duration};

pub use self::{
    id::domain_tag_of,
    opening::Attempt,
    retries::Retries,
    settling::{Actual, SettleError, SettleState, Settlement},
};
use crate::{
    background::{Background, Maintenance},
    limiter::{Shared, chain::Chain},
    store::StoreId,
    telemetry::LogCap,
};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// One thread's handle for opening, settling and renewing reservations.
pub struct Reservations {
    shared: Arc<Shared>,
    chain: Arc<Chain>,
    retries: Arc<Retries>,
    background: Background,
    /// The tag of each store, in the catalog's order.
    store_tags: Vec<u32>,
    log_cap: LogCap,
}

impl Reservations {
    pub fn new(shared: Arc<Shared>, chain: Arc<Chain>, background: Background) -> Arc<Self> {
        let store_tags =
            shared.catalog.stores.iter().map(|store| id::store_tag(&store.name)).collect();
        let retries = shared.reservations.clone();
        Arc::new(Self {
            shared,
            chain,
            retries,
            background,
            store_tags,
            log_cap: LogCap::default(),
        })
    }

    pub fn store_ids(&self) -> impl Iterator<Item = StoreId> + use<> {
        (0..self.store_tags.len()).map(StoreId::at)
    }

    fn tag_of(&self, store: StoreId) -> u32 {
        self.store_tags[store.position()]
    }

    fn is_ledger(&self, store: StoreId) -> bool {
        store != StoreId::LOCAL && self.shared.catalog.get(store).has_ledger
    }

    pub fn start_maintenance(self: &Arc<Self>, maintenance: &mut Maintenance) {
        for store in self.store_ids() {
            maintenance.every(RETRY_INTERVAL, self, move |reservations| reservations.retry(store));
        }
    }
}
