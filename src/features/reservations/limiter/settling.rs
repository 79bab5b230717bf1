//! Settles and renews a reservation, in each store that has a record of it.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};

use super::{
    Reservations, counting,
    id::{Id, RecordPlace},
    legacy,
    record::SHORTEST_LIFE,
    retries::Work,
    update::{Kind, Update, UpdateResult},
};
use crate::{
    features::pricing::Amounts,
    proto::v1::StoredSettle,
    store::{Cause, Failure, StoreId},
    telemetry::shown,
    time::Micros,
};

const RECORDS_AT_ONCE: usize = 128;

/// What a settle replaces the estimates with. Whatever it leaves out keeps its estimate.
#[derive(Clone, Default)]
pub struct Actual {
    pub cost: Option<u64>,
    pub amounts: Amounts,
    /// The upstream service refused the call as overloaded, or timed out.
    pub overloaded: bool,
    /// The upstream's response code, or 0.
    pub status: u32,
    /// How long the call's pausable limits are to deny.
    pub pause: Micros,
}

impl From<Option<u64>> for Actual {
    fn from(cost: Option<u64>) -> Self {
        Self { cost, ..Self::default() }
    }
}

/// The order matters: a reservation's state is the greatest of its records' states.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SettleState {
    Unknown,
    AlreadySettled,
    Settled,
}

impl SettleState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Unknown => "unknown",
            Self::AlreadySettled => "already_settled",
            Self::Settled => "settled",
        }
    }
}

pub struct Settlement {
    pub state: SettleState,
    /// The names of the figures that no limit used: `cost`, or amounts.
    pub unpriced: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum SettleError {
    /// A store failed. This replica keeps retrying the settle, and the caller may retry too.
    #[error(transparent)]
    Store(#[from] Failure),
    #[error(
        "no limit of this call prices {}, so the reservation stays open. Its limits price {}",
        .given.join(" or "),
        .priced.join(", ")
    )]
    UnknownAmounts { given: Vec<String>, priced: Vec<String> },
}

impl Reservations {
    /// Settles the reservation with the id `text`. The future must be run to completion.
    pub async fn settle(&self, text: &[u8], actual: Actual) -> Result<Settlement, SettleError> {
        let Actual { cost, amounts, overloaded, status, pause } = actual;
        let amounts =
            amounts.iter().map(|(name, amount)| (shown(name, false).into(), *amount)).collect();
        let settle =
            StoredSettle { cost, amounts, overloaded, status, pause, ..StoredSettle::default() };
        match (self.find(text).await, legacy::key_of(text)) {
            (Ok(Some(id)), _) => self.settle_records(&id, settle).await,
            (Ok(None), _) => Ok(Settlement { state: SettleState::Unknown, unpriced: Vec::new() }),
            (Err(failure), None) => Err(failure.into()),
            (Err(failure), Some(key)) => {
                let asked_at = self.chain.stores.get(StoreId::DEFAULT).now();
                let settle = StoredSettle { asked_at, ..settle }.into();
                let partition = self.legacy_partition(key);
                self.retry_after(Work::LegacySettle { key, partition, settle }, failure);
                Err(failure.into())
            }
        }
    }

    /// Restarts a reservation's hold. Returns false if it is not open.
    pub async fn renew(&self, text: &[u8]) -> Result<bool, Failure> {
        let Some(id) = self.find(text).await? else { return Ok(false) };
        let renew = async |place| {
            let update = self.update(&id, place, |_| Kind::Renew)?;
            let is_open = |result| match result {
                UpdateResult::Awaited => place == id.places[0],
                result => matches!(result, UpdateResult::Renewed),
            };
            let local = self.apply_locally(&update, place, |_| Kind::Renew).await;
            // A failure is not retried, because a late renewal would hold a permit for longer than was asked.
            let renewed = self.apply(&update).await.map(is_open);
            if local.is_some_and(is_open) { Ok(true) } else { renewed }
        };
        let all = stream::iter(id.places.clone()).map(renew).buffered(RECORDS_AT_ONCE);
        let all: Vec<_> = all.collect().await;
        all.into_iter().try_fold(false, |any, renewed| Ok(any | renewed?))
    }

    async fn find(&self, text: &[u8]) -> Result<Option<Id>, Failure> {
        match legacy::key_of(text) {
            Some(key) => Box::pin(self.migrate_legacy(key)).await,
            None => Ok(Id::parse(text)),
        }
    }

    pub(super) async fn settle_records(
        &self,
        id: &Id,
        settle: StoredSettle,
    ) -> Result<Settlement, SettleError> {
        let settle = StoredSettle { secret: Bytes::copy_from_slice(&id.secret), ..settle };
        let all =
            stream::iter(id.places.clone()).map(|place| self.settle_record(id, place, &settle));
        let results: Vec<_> = all.buffered(RECORDS_AT_ONCE).collect().await;

        // Two concurrent settles may each close some records. The one that closes the first record wins.
        let is_second = matches!(results.first(), Some(Ok(UpdateResult::AlreadySettled)));
        let closes_all =
            results.iter().all(|result| matches!(result, Ok(UpdateResult::Settled(_))));
        let mut unpriced = Vec::new();
        let (mut state, mut failure) = (SettleState::Unknown, None);
        let (mut charges, mut priced, mut is_refused) = (Vec::new(), None, false);
        for (position, result) in results.into_iter().enumerate() {
            match result {
                // Only the first record's late flag is exact. The others may be flagged just as a precaution.
                Ok(UpdateResult::Awaited) if position == 0 => state = SettleState::Settled,
                Ok(UpdateResult::Settled(record)) => {
                    state = SettleState::Settled;
                    charges.extend(record.charges);
                    priced = Some(record.priced_names);
                }
                Ok(UpdateResult::AlreadySettled) => state = state.max(SettleState::AlreadySettled),
                Ok(UpdateResult::Refused(names)) => (priced, is_refused) = (Some(names), true),
                Ok(_) => {}
                Err(error) => failure = Some(error),
            }
        }
        counting::count_settle(&self.shared, &charges, &settle);
        if let Some(priced) = priced {
            let all = closes_all.then_some(&charges[..]);
            unpriced = counting::count_unpriced_of_settle(&self.shared, &settle, &priced, all);
            if is_refused {
                let mut given: Vec<_> = settle.amounts.into_keys().collect();
                given.sort_unstable();
                return Err(SettleError::UnknownAmounts { given, priced });
            }
        }
        let state = if is_second { SettleState::AlreadySettled } else { state };
        failure.map_or(Ok(Settlement { state, unpriced }), |failure| Err(failure.into()))
    }

    async fn settle_record(
        &self,
        id: &Id,
        place: RecordPlace,
        settle: &StoredSettle,
    ) -> Result<UpdateResult, Failure> {
        let asking = |store| {
            let now = self.chain.stores.get(store).now();
            let asked_at = if settle.asked_at == 0 { now } else { settle.asked_at };
            Kind::Settle(Arc::new(StoredSettle { asked_at, ..settle.clone() }))
        };
        let update = self.update(id, place, asking)?;
        match self.apply_locally(&update, place, asking).await {
            Some(refusal @ UpdateResult::Refused(_)) => Ok(refusal),
            // The limits were decided on this replica's local share and have been corrected there, so a
            // failure of the store is not reported.
            Some(UpdateResult::Settled(record)) if record.is_all_local => {
                self.apply_or_retry(update).await.or(Ok(UpdateResult::Awaited))
            }
            _ => self.apply_or_retry(update).await,
        }
    }

    /// Builds the update for one of the id's records. Fails if this replica has no such store.
    fn update(
        &self,
        id: &Id,
        place: RecordPlace,
        kind: impl Fn(StoreId) -> Kind,
    ) -> Result<Update, Failure> {
        let store = self.store_ids().find(|&store| self.tag_of(store) == place.store);
        let store = store.ok_or(Cause::Unavailable.not_run())?;
        // Cap the time, so that an id from the future cannot make a store keep a record for longer.
        let admitted_at = id.admitted_at.min(self.shared.clock.now());
        let late_until = place.is_late.then(|| admitted_at + self.retry_span(store));
        Ok(Update {
            store,
            key: id.address.key(place),
            secret: id.secret,
            late_until,
            // Keep the first record briefly, so that an immediate repeat of the settle is recognized.
            kept_for: if id.places.len() > 1 && place == id.places[0] { SHORTEST_LIFE } else { 0 },
            kind: kind(store),
        })
    }

    /// Applies the update to the record of any charges made to this replica's local share.
    async fn apply_locally(
        &self,
        update: &Update,
        place: RecordPlace,
        kind: impl Fn(StoreId) -> Kind,
    ) -> Option<UpdateResult> {
        let store = place.is_late.then_some(StoreId::LOCAL)?;
        self.apply(&Update { store, late_until: None, kept_for: 0, kind: kind(store), ..*update })
            .await
            .ok()
    }
}
