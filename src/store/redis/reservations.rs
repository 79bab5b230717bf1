//! Open reservations in Redis: see `lua/reservations.lua`.

use async_trait::async_trait;

use super::{RedisStore, keys, mode::Mode, script::RESERVATIONS};
use crate::{
    policy::PARTITIONS,
    store::{
        Claim, Claimed, Failure, Item, Opened, ReservationKey, ReservationStore,
        partition_of_reservation,
    },
    time::Micros,
};

impl RedisStore {
    /// The hash that holds a reservation.
    fn hash_of(&self, key: ReservationKey) -> String {
        self.deployment.keys.anchor(partition_of_reservation(key))
    }
}

#[async_trait]
impl ReservationStore for RedisStore {
    fn can_open(&self, key: ReservationKey) -> bool {
        self.router.can_reach(self.slot_of(self.hash_of(key).as_bytes()))
    }

    fn partitions_beside(&self, item: &Item) -> u128 {
        let own = 1 << item.key.partition;
        match self.deployment.mode() {
            Mode::Single => u128::MAX,
            Mode::Cluster => own | self.router.partitions_with(keys::slot_of_item(item)),
            Mode::Proxy => own,
        }
    }

    async fn open(
        &self,
        key: ReservationKey,
        hold: Micros,
        contents: &[u8],
    ) -> Result<Opened, Failure> {
        let capacity = self.deployment.settings.max_reservations.div_ceil(PARTITIONS);
        let arguments = ("open", &key[..], hold, contents, capacity);
        Ok(Opened { evicted: self.run_script(&RESERVATIONS, &self.hash_of(key), arguments).await? })
    }

    async fn claim(&self, key: ReservationKey, claim: Claim) -> Result<Option<Claimed>, Failure> {
        let verb = if claim == Claim::Renew { "renew" } else { "settle" };
        let found: Option<_> =
            self.run_script(&RESERVATIONS, &self.hash_of(key), (verb, &key[..])).await?;
        Ok(found.map(|(age, contents)| Claimed { age, contents }))
    }
}
