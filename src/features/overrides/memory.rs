//! Overrides in this process's memory.

use std::collections::BTreeMap;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::store::{
    ChangeFeed, Edit, Edited, Expected, MAX_OVERRIDES, OverrideStore, Page, Position,
    StoredOverride,
};
use crate::store::Failure;

const PAGE: usize = 500;

#[derive(Default)]
pub struct MemoryOverrides(Mutex<BTreeMap<u128, StoredOverride>>);

#[async_trait]
impl OverrideStore for MemoryOverrides {
    async fn edit(&self, key: u128, edit: Edit<'_>) -> Result<Edited, Failure> {
        let mut all = self.0.lock();
        let present = all.get(&key).map(|stored| stored.allowance);
        let before = match edit {
            Edit::SetIf(expected, ..) if !is_expected(expected, all.get(&key)) => {
                return Ok(Edited::Unexpected);
            }
            Edit::Set(..) | Edit::SetIf(..) if present.is_none() && all.len() >= MAX_OVERRIDES => {
                return Ok(Edited::NoRoom);
            }
            Edit::Set(allowance, description) | Edit::SetIf(_, allowance, description) => {
                all.insert(key, StoredOverride { key, allowance, description: description.into() })
            }
            Edit::Expire(expired) if present != Some(expired) => None,
            Edit::Expire(_) | Edit::Remove => all.remove(&key),
        };
        Ok(before.map_or(Edited::WasAbsent, |_| Edited::WasThere))
    }

    async fn page(&self, cursor: u128) -> Result<Page, Failure> {
        let all = self.0.lock();
        let mut rest = all.range(cursor..).map(|(_, stored)| stored);
        let overrides = rest.by_ref().take(PAGE).cloned().collect();
        Ok(Page { overrides, next: rest.next().map(|stored| stored.key) })
    }

    /// There is nothing to restore, since this store is lost only with its replica.
    async fn restore(&self, _: Position, _: &[StoredOverride], _: bool) -> Result<bool, Failure> {
        Ok(false)
    }

    /// No other replica shares this store.
    async fn changes_since(&self, _: Position) -> Result<ChangeFeed, Failure> {
        Ok(ChangeFeed::Nothing)
    }
}

fn is_expected(expected: Expected, stored: Option<&StoredOverride>) -> bool {
    match expected {
        Expected::Nothing => stored.is_none(),
        Expected::Override(allowance, start) => stored.is_some_and(|stored| {
            stored.allowance == allowance && stored.description.starts_with(start)
        }),
    }
}
