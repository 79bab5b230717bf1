//! Open reservations in Redis: see `lua/reservations.lua`.

use redis::Value;

use super::{RedisStore, read_reply, script};
use crate::{
    policy::PARTITIONS,
    store::{Claim, Failure, ReservationKey, reservations::Claimed},
    time::{Instant, Micros},
};

impl RedisStore {
    pub(in crate::store) async fn reserve(
        &self,
        key: ReservationKey,
        hold: Micros,
        contents: &[u8],
        deadline: Option<Instant>,
    ) -> Result<(), Failure> {
        let capacity = self.deployment(0).settings.max_reservations.div_ceil(PARTITIONS);
        self.run(key, "open", (hold, contents, capacity), deadline).await.map(drop)
    }

    pub(in crate::store) async fn claim(
        &self,
        key: ReservationKey,
        claim: Claim,
    ) -> Result<Claimed, Failure> {
        self.run(key, if claim == Claim::Renew { "renew" } else { "settle" }, None::<u8>, None)
            .await
    }

    async fn run(
        &self,
        key: ReservationKey,
        verb: &str,
        arguments: impl redis::ToRedisArgs,
        deadline: Option<Instant>,
    ) -> Result<Claimed, Failure> {
        let name =
            self.deployment(0).keys.special(usize::from(key[0]) % PARTITIONS, "reservations");
        let send = |with_source| {
            let mut command = script::RESERVATIONS.command(with_source);
            command.arg(1).arg(&name).arg(verb).arg(&key[..]).arg(&arguments);
            #[cfg(test)]
            command.arg(self.now());
            self.send(&name, command, deadline)
        };
        read_reply(match send(false).await? {
            Value::ServerError(error) if error.code() == "NOSCRIPT" => send(true).await?,
            reply => reply,
        })
    }
}
