//! Migrates a reservation that release 0.2 opened into records beside its budgets, when it is first used.
//!
//! That release kept each reservation as one value in the default store, under a digest of its id. The
//! charges are written as records, then another record in the default store lists those, and only then is the
//! old value removed. So any replica can redo a migration that was interrupted.

use std::{collections::BTreeMap, sync::Arc};

use prost::Message;

use super::{
    Reservations,
    id::{Address, Id, RecordPlace, first_of},
    update::{Kind, LateRecord, Update, UpdateResult},
};
use crate::{
    features::reservations::store::LegacyReservation,
    policy::{BudgetKey, PARTITIONS},
    proto::v1::{self, StoredCharge, StoredRecord, StoredSettle},
    store::{Cause, Failure, Remote, StoreId},
    time::{DAY, Micros},
};

const ID_LENGTH: usize = 22;
/// Extra time for which a migrated reservation's records are kept, for a stream that keeps renewing it.
const LIST_LIFE: Micros = DAY;

/// Returns the key of a release 0.2 reservation, if the id has that release's length.
pub fn key_of(text: &[u8]) -> Option<[u8; 16]> {
    (text.len() == ID_LENGTH).then(|| first_of(blake3::hash(text)))
}

impl Reservations {
    pub(super) fn legacy_partition(&self, key: [u8; 16]) -> u8 {
        let store = self.chain.stores.get(StoreId::DEFAULT);
        store.record_partition(BudgetKey::new(key, key[0] % PARTITIONS as u8))
    }

    /// Migrates the reservation if necessary, and returns its new id. None if there is no such reservation.
    pub(super) async fn migrate_legacy(&self, key: [u8; 16]) -> Result<Option<Id>, Failure> {
        let remote = self.chain.stores.get(StoreId::DEFAULT).remote();
        let Some(store) = remote.and_then(Remote::legacy_reservations) else { return Ok(None) };
        let mut id =
            Id { address: Address(key), secret: key, admitted_at: 0, places: Default::default() };
        let update = |store, place, kind| Update {
            store,
            key: Address(key).key(place),
            secret: key,
            late_until: None,
            kept_for: 0,
            kind,
        };
        // The record that lists the others uses the store tag 0, which no store has.
        let list = RecordPlace {
            store: 0,
            partition: self.legacy_partition(key),
            number: 0,
            is_late: false,
        };
        let Some(legacy) = store.find(key).await? else {
            let finding = update(StoreId::DEFAULT, list, Kind::Join);
            return Ok(match self.apply(&finding).await? {
                UpdateResult::Joined { id_rest, .. } => Id::with_rest(id.address, &id_rest),
                _ => None,
            });
        };
        let writing = |record| {
            Kind::Record(LateRecord { record, items: Vec::new(), is_in_doubt: false }.into())
        };
        let (blank, charges) = self.read_legacy(&legacy).ok_or(Cause::Unreadable.not_run())?;
        for ((position, partition), charges) in charges {
            let store = StoreId::at(position);
            let place =
                RecordPlace { store: self.tag_of(store), partition, number: 0, is_late: false };
            self.apply(&update(store, place, writing(StoredRecord { charges, ..blank.clone() })))
                .await?;
            id.places.push(place);
        }
        let listing = writing(StoredRecord { id_rest: id.rest().into(), ..blank });
        self.apply(&update(StoreId::DEFAULT, list, listing)).await?;
        store.remove(key).await?;
        Ok(Some(id))
    }

    /// Returns a template record with no charges, and the charges grouped by store and partition.
    fn read_legacy(&self, legacy: &LegacyReservation) -> Option<(StoredRecord, ChargesByPlace)> {
        let v1::LegacyReservation { charges, priced_charges } =
            Message::decode(&legacy.contents[..]).ok()?;
        let LegacyReservation { renewed_at, hold, .. } = *legacy;
        let mut blank = StoredRecord {
            hold,
            admitted_at: renewed_at,
            charged_at: renewed_at,
            renewed_at,
            kept_until: self.chain.stores.get(StoreId::DEFAULT).now() + 2 * hold + LIST_LIFE,
            ..StoredRecord::default()
        };
        let mut by_place = ChargesByPlace::new();
        for charge in charges.into_iter().chain(priced_charges) {
            let store = match &*charge.store {
                "" => StoreId::DEFAULT,
                name => self.shared.catalog.id_of(name)?,
            };
            let budget = BudgetKey::new(charge.digest[..].try_into().ok()?, charge.partition as u8);
            let place = (store.position(), self.chain.stores.get(store).record_partition(budget));
            blank.priced_names.extend(charge.prices.iter().map(|price| price.name.clone()));
            by_place
                .entry(place)
                .or_default()
                .push(StoredCharge { counts_for_rule: true, ..charge });
        }
        blank.priced_names.sort_unstable();
        blank.priced_names.dedup();
        // A reservation with no charges still needs a record, so that it can be closed.
        if by_place.is_empty() {
            by_place.insert((StoreId::DEFAULT.position(), 0), Vec::new());
        }
        Some((blank, by_place))
    }

    /// Retries a settle. Once the reservation has been migrated, each of its records is retried separately.
    pub(super) async fn settle_legacy(
        &self,
        key: [u8; 16],
        settle: &Arc<StoredSettle>,
    ) -> Result<(), Failure> {
        if let Some(id) = self.migrate_legacy(key).await? {
            self.settle_records(&id, (**settle).clone()).await.ok();
        }
        Ok(())
    }
}

/// Charges, keyed by the position of their store and by partition.
type ChargesByPlace = BTreeMap<(usize, u8), Vec<StoredCharge>>;
