//! Where operators' overrides are kept.

use bytes::Buf;
use foldhash::HashMap;
use parking_lot::Mutex;

use super::{Failure, Store};
use crate::time::Micros;

pub const MAX_OVERRIDES: usize = 250_000;

/// What a decision needs of an override.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Allowance {
    pub limit: u64,
    /// `Micros::MAX` for never.
    pub expires: Micros,
}

impl Allowance {
    fn to_bytes(self) -> Vec<u8> {
        [self.limit.to_le_bytes(), self.expires.to_le_bytes()].concat()
    }

    /// Reads the start of a stored override, and leaves its description.
    pub(super) fn read(stored: &mut &[u8]) -> Option<Self> {
        Some(Self { limit: stored.try_get_u64_le().ok()?, expires: stored.try_get_u64_le().ok()? })
    }
}

pub enum Edit<'a> {
    /// With a description, which only listings read.
    Set(Allowance, &'a [u8]),
    Remove,
    /// Removes it unless it has been set anew.
    Expire(Allowance),
}

#[derive(Debug, PartialEq)]
pub enum Edited {
    WasThere,
    WasAbsent,
    NoRoom,
}

#[derive(Default)]
pub(super) struct MemoryOverrides(Mutex<HashMap<u128, Vec<u8>>>);

impl Store {
    pub async fn edit_override(&self, key: u128, edit: Edit<'_>) -> Result<Edited, Failure> {
        // An empty value removes. The stored one must start with `expected`.
        let (value, expected) = match edit {
            Edit::Set(allowance, about) => ([&allowance.to_bytes(), about].concat(), Vec::new()),
            Edit::Remove => (Vec::new(), Vec::new()),
            Edit::Expire(allowance) => (Vec::new(), allowance.to_bytes()),
        };
        let mut all = match self {
            Self::Memory(store) => store.overrides.0.lock(),
            Self::Redis(store) => return store.edit_override(key, &value, &expected).await,
        };
        let before = match (all.get(&key), value.is_empty()) {
            (Some(stored), _) if !stored.starts_with(&expected) => None,
            (None, false) if all.len() >= MAX_OVERRIDES => return Ok(Edited::NoRoom),
            (_, false) => all.insert(key, value),
            (_, true) => all.remove(&key),
        };
        Ok(before.map_or(Edited::WasAbsent, |_| Edited::WasThere))
    }

    /// Shows each override, with its description, at least once.
    pub async fn each_override(
        &self,
        mut show: impl FnMut(u128, Allowance, &[u8]),
    ) -> Result<(), Failure> {
        let mut read = |key, mut stored: &[u8]| {
            if let Some(allowance) = Allowance::read(&mut stored) {
                show(key, allowance, stored);
            }
        };
        match self {
            Self::Memory(store) => {
                store.overrides.0.lock().iter().for_each(|(key, one)| read(*key, one))
            }
            Self::Redis(store) => store.scan_overrides(read).await?,
        }
        Ok(())
    }
}
