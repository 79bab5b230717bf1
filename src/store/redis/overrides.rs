//! Overrides in Redis, and how a replica follows them.
//!
//! One hash holds them all, each under its 16-byte key. Beside them `version` counts the changes,
//! the field `version % LOG_SIZE` names the override that each one touched, and `epoch` tells this
//! hash from one that was lost. A replica reads only what has changed, unless it is too far behind.

use redis::{Cmd, cmd};

use super::RedisStore;
use crate::store::{Allowance, Edited, Failure, MAX_OVERRIDES};

const LOG_SIZE: u64 = 16_384;
const PAGE: u64 = 500;

impl RedisStore {
    fn overrides_key(&self) -> String {
        self.special_key("overrides")
    }

    pub(in crate::store) async fn edit_override(
        &self,
        key: u128,
        value: &[u8],
        expected: &[u8],
    ) -> Result<Edited, Failure> {
        let (name, mut edit) = (self.overrides_key(), cmd("EVAL"));
        edit.arg(include_str!("lua/overrides.lua")).arg(1).arg(&name);
        edit.arg(&key.to_le_bytes()[..]).arg(value).arg(expected);
        edit.arg(MAX_OVERRIDES).arg(LOG_SIZE).arg(fastrand::u64(..));
        Ok(match self.command(&name, edit).await? {
            1 => Edited::WasThere,
            0 => Edited::WasAbsent,
            _ => Edited::NoRoom,
        })
    }

    pub(in crate::store) async fn scan_overrides(
        &self,
        mut show: impl FnMut(u128, &[u8]),
    ) -> Result<(), Failure> {
        let (name, mut cursor) = (self.overrides_key(), 0_u64);
        loop {
            let mut scan = cmd("HSCAN");
            scan.arg(&name).arg(cursor).arg("COUNT").arg(PAGE);
            let page: Vec<(Vec<u8>, Vec<u8>)>;
            (cursor, page) = self.command(&name, scan).await?;
            for (field, value) in page {
                read_key(&field).inspect(|&key| show(key, &value));
            }
            if cursor == 0 {
                return Ok(());
            }
        }
    }
}

fn read_key(field: &[u8]) -> Option<u128> {
    field.try_into().ok().map(u128::from_le_bytes)
}

pub enum News {
    Nothing,
    /// None for one that was removed.
    Changes(Vec<(u128, Option<Allowance>)>),
    All(foldhash::HashMap<u128, Allowance>),
}

pub struct OverrideFeed {
    store: RedisStore,
    epoch: Option<u64>,
    version: u64,
}

impl OverrideFeed {
    pub fn new(store: RedisStore) -> Self {
        Self { store, epoch: None, version: 0 }
    }

    pub async fn next(&mut self) -> Result<News, Failure> {
        let (store, name) = (&self.store, self.store.overrides_key());
        let state = Cmd::hmget(&name, &["epoch", "version"]);
        let (epoch, version): (_, Option<u64>) = store.command(&name, state).await?;
        let version = version.unwrap_or(0);
        // Half the log is left as a margin for what is written while this reads.
        if epoch != self.epoch || !(self.version..self.version + LOG_SIZE / 2).contains(&version) {
            let mut all = foldhash::HashMap::default();
            let note = |key, mut value: &[u8]| {
                all.extend(Allowance::read(&mut value).map(|one| (key, one)))
            };
            store.scan_overrides(note).await?;
            (self.epoch, self.version) = (epoch, version);
            return Ok(News::All(all));
        }
        if version == self.version {
            return Ok(News::Nothing);
        }
        let upto = version.min(self.version + PAGE);
        let places: Vec<_> = (self.version + 1..=upto).map(|number| number % LOG_SIZE).collect();
        let fields: Vec<Vec<u8>> = store.command(&name, Cmd::hmget(&name, places)).await?;
        let values: Vec<Option<Vec<u8>>> = store.command(&name, Cmd::hmget(&name, &fields)).await?;
        self.version = upto;
        let change = |(field, value): (&Vec<u8>, Option<Vec<u8>>)| {
            Some((read_key(field)?, value.and_then(|value| Allowance::read(&mut &value[..]))))
        };
        Ok(News::Changes(fields.iter().zip(values).filter_map(change).collect()))
    }
}
