//! Open reservations in Redis: see `lua/reservations.lua`.

use async_trait::async_trait;
use redis::Value;

use super::{RedisStore, keys, mode::Mode, script::RESERVATIONS, shortcut, variant::SETTLE};
use crate::{
    policy::PARTITIONS,
    store::{
        Cause, Claim, Claimed, Failure, Item, Opened, ReservationKey, ReservationStore,
        partition_of_reservation,
    },
    time::Micros,
};

/// Exact in Lua, and more than any estimate and any ceiling together.
const LARGEST_COST: u64 = 1 << 52;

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
        let hash = self.hash_of(key);
        let reply: Vec<Value> = match claim {
            Claim::Renew => self.run_script(&RESERVATIONS, &hash, ("renew", &key[..])).await?,
            Claim::Settle { cost } => {
                let cost = cost.map(|cost| cost.min(LARGEST_COST).to_string()).unwrap_or_default();
                self.run_script(&SETTLE, &hash, (&key[..], cost)).await?
            }
        };
        let unreadable = Cause::Unreadable.in_doubt();
        let (age, contents, amended) = match &reply[..] {
            [] => return Ok(None),
            [Value::Int(age), Value::BulkString(contents)] => (age, contents, None),
            [Value::Int(age), Value::BulkString(contents), Value::BulkString(states)] => {
                (age, contents, Some(shortcut::read_amended(states).ok_or(unreadable)?))
            }
            _ => return Err(unreadable),
        };
        Ok(Some(Claimed { age: *age as Micros, contents: contents.clone(), amended }))
    }
}
