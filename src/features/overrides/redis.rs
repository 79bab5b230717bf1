//! Overrides in Redis, and how a replica follows them.
//!
//! One hash holds them all, each under its 16-byte key. The field `version` counts the changes, the field
//! `version % LOG_SIZE` names the override that each change touched, and `epoch` distinguishes this hash from
//! one that was lost. A replica reads only what has changed, unless it is too far behind. A field
//! `restored:EPOCH` holds the version up to which that lost hash's overrides have been restored.

use async_trait::async_trait;
use bytes::Buf;
use redis::{Cmd, FromRedisValue, ToRedisArgs, cmd};

use super::store::{
    Allowance, Change, ChangeFeed, Edit, Edited, Expected, MAX_OVERRIDES, OverrideStore, Page,
    Position, StoredOverride,
};
use crate::store::{
    Failure,
    redis::{RedisStore, scripts},
};

const LOG_SIZE: u64 = 16_384;
const PAGE: u64 = 500;

impl RedisStore {
    fn overrides_key(&self) -> String {
        self.deployment.overrides_key.clone()
    }

    async fn change<T: FromRedisValue>(
        &self,
        verb: &str,
        rest: impl ToRedisArgs,
    ) -> Result<T, Failure> {
        let new_epoch = fastrand::u64(..);
        let arguments = (verb, MAX_OVERRIDES, LOG_SIZE, new_epoch, rest);
        self.run_script(&scripts::OVERRIDES, &self.overrides_key(), arguments).await
    }
}

#[async_trait]
impl OverrideStore for RedisStore {
    async fn edit(&self, key: u128, edit: Edit<'_>) -> Result<Edited, Failure> {
        // An empty value removes the override. The stored value must start with `expected`.
        let (verb, value, expected) = match edit {
            Edit::Set(allowance, description) => {
                ("edit", write(allowance, description), Vec::new())
            }
            Edit::SetIf(Expected::Nothing, allowance, description) => {
                ("set if", write(allowance, description), Vec::new())
            }
            Edit::SetIf(Expected::Override(old, start), allowance, description) => {
                ("set if", write(allowance, description), write(old, start))
            }
            Edit::Remove => ("edit", Vec::new(), Vec::new()),
            Edit::Expire(allowance) => ("edit", Vec::new(), write(allowance, &[])),
        };
        Ok(match self.change(verb, (&key.to_le_bytes()[..], value, expected)).await? {
            2 => Edited::Unexpected,
            1 => Edited::WasThere,
            0 => Edited::WasAbsent,
            _ => Edited::NoRoom,
        })
    }

    async fn page(&self, cursor: u128) -> Result<Page, Failure> {
        let (name, mut scan) = (self.overrides_key(), cmd("HSCAN"));
        scan.arg(&name).arg(cursor as u64).arg("COUNT").arg(PAGE);
        let (next, fields): (u64, Vec<(Vec<u8>, Vec<u8>)>) = self.command(&name, scan).await?;
        let overrides = fields.iter().filter_map(|(field, value)| read(read_key(field)?, value));
        Ok(Page { overrides: overrides.collect(), next: (next != 0).then_some(next.into()) })
    }

    async fn restore(
        &self,
        lost: Position,
        some: &[StoredOverride],
        is_last: bool,
    ) -> Result<bool, Failure> {
        let pair = |one: &StoredOverride| {
            (one.key.to_le_bytes().to_vec(), write(one.allowance, &one.description))
        };
        let pairs: Vec<_> = some.iter().map(pair).collect();
        let done = format!("restored:{:016x}", lost.epoch.unwrap_or(0));
        self.change("restore", (done, lost.version, is_last, pairs)).await
    }

    async fn changes_since(&self, since: Position) -> Result<ChangeFeed, Failure> {
        let (name, mut state) = (self.overrides_key(), cmd("HMGET"));
        state.arg(&name).arg("epoch").arg("version").arg(since.version % LOG_SIZE);
        let (epoch, version, line): (_, Option<u64>, Option<Vec<u8>>) =
            self.command(&name, state).await?;
        let version = version.unwrap_or(0);
        let mut reached =
            Position { epoch, version, last_key: None, connection: self.deployment.connections() };
        // Half the log is left as a margin for what is written while this reads.
        let is_in_log = version < since.version + LOG_SIZE / 2;
        let has_forked =
            since.last_key.is_some_and(|key| line.and_then(|line| read_key(&line)) != Some(key));
        if since.epoch.is_some()
            && (epoch != since.epoch || version < since.version || (is_in_log && has_forked))
        {
            return Ok(ChangeFeed::Lost(reached));
        }
        if epoch != since.epoch || !is_in_log || reached.connection != since.connection {
            return Ok(ChangeFeed::TooMany(reached));
        }
        if version == since.version {
            return Ok(ChangeFeed::Nothing);
        }
        reached.version = version.min(since.version + PAGE);
        let lines: Vec<_> =
            (since.version + 1..=reached.version).map(|number| number % LOG_SIZE).collect();
        let fields: Vec<Vec<u8>> = self.command(&name, Cmd::hmget(&name, lines)).await?;
        let values: Vec<Option<Vec<u8>>> = self.command(&name, Cmd::hmget(&name, &fields)).await?;
        reached.last_key = fields.last().and_then(|field| read_key(field));
        let change = |(field, value): (&Vec<u8>, Option<Vec<u8>>)| {
            let key = read_key(field)?;
            Some(
                value.and_then(|value| read(key, &value)).map_or(Change::Removed(key), Change::Set),
            )
        };
        let changes = fields.iter().zip(values).filter_map(change).collect();
        Ok(ChangeFeed::Changes(changes, reached))
    }
}

fn write(allowance: Allowance, description: &[u8]) -> Vec<u8> {
    [&allowance.limit.to_le_bytes(), &allowance.expires.to_le_bytes(), description].concat()
}

fn read(key: u128, mut value: &[u8]) -> Option<StoredOverride> {
    let allowance =
        Allowance { limit: value.try_get_u64_le().ok()?, expires: value.try_get_u64_le().ok()? };
    Some(StoredOverride { key, allowance, description: value.into() })
}

/// None for the fields that are not overrides.
fn read_key(field: &[u8]) -> Option<u128> {
    field.try_into().ok().map(u128::from_le_bytes)
}
