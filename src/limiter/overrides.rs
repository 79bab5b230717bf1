//! This replica's copy of the operators' overrides, so that a decision needs no trip to read one.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::RwLock;

use super::Limiter;
use crate::{
    store::{Allowance, Edit, Edited, Failure, News},
    time::Micros,
};

#[derive(Default)]
pub struct Overrides {
    all: RwLock<HashMap<u128, Allowance>>,
    any: AtomicBool,
}

impl Overrides {
    pub fn is_empty(&self) -> bool {
        !self.any.load(Relaxed)
    }

    pub fn len(&self) -> usize {
        self.all.read().len()
    }

    pub(super) fn get(&self, key: u128, now: impl FnOnce() -> Micros) -> Option<u64> {
        let found = *self.all.read().get(&key)?;
        (now() < found.expires).then_some(found.limit)
    }

    pub fn follow(&self, news: News) {
        let mut all = self.all.write();
        match news {
            News::Nothing => {}
            News::All(new) => *all = new,
            News::Changes(changes) => {
                for (key, change) in changes {
                    match change {
                        Some(allowance) => all.insert(key, allowance),
                        None => all.remove(&key),
                    };
                }
            }
        }
        self.any.store(!all.is_empty(), Relaxed);
    }
}

impl Limiter {
    /// In force here at once, and elsewhere when each replica next looks.
    pub async fn edit_override(&self, key: u128, edit: Edit<'_>) -> Result<Edited, Failure> {
        let (conditional, now_set) = match edit {
            Edit::Set(allowance, _) => (false, Some(allowance)),
            Edit::Remove => (false, None),
            Edit::Expire(_) => (true, None),
        };
        let edited = self.store.edit_override(key, edit).await?;
        if edited == Edited::WasThere || (edited == Edited::WasAbsent && !conditional) {
            self.shared.overrides.follow(News::Changes(vec![(key, now_set)]));
        }
        Ok(edited)
    }

    /// Removes the overrides whose time is up. They already count for nothing.
    pub async fn expire_overrides(&self) -> Result<(), Failure> {
        let now = self.store.now();
        let expired: Vec<_> = {
            let all = self.shared.overrides.all.read();
            all.iter()
                .filter(|(_, one)| one.expires <= now)
                .map(|(key, one)| (*key, *one))
                .collect()
        };
        for (key, allowance) in expired {
            self.edit_override(key, Edit::Expire(allowance)).await?;
        }
        Ok(())
    }
}
