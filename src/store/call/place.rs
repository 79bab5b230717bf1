//! Where a budget lives: in which store, and under which name.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;

use crate::{
    policy::BudgetKey,
    store::ledger::Label,
    time::{Micros, SECOND},
};

/// Identifies a store by its position in the server's list of stores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StoreId(u8);

impl StoreId {
    pub const DEFAULT: Self = Self(0);
    /// This replica's memory, where it decides on its share of a limit when a store cannot answer.
    pub const LOCAL: Self = Self(u8::MAX);

    pub fn at(position: usize) -> Self {
        Self(position as u8)
    }

    pub fn position(self) -> usize {
        self.0.into()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Place {
    pub store: StoreId,
    /// If this is `None`, the budget's key is made from its digest.
    pub classic_key: Option<ClassicKey>,
    pub label: Option<Arc<Label>>,
}

/// One window of a fixed-window budget, under the name that envoyproxy/ratelimit gives it. Redis
/// keeps it as a decimal count, so that both services can spend it.
#[derive(Clone, Debug, PartialEq)]
pub struct ClassicKey {
    pub name: Bytes,
    pub window_end: Micros,
}

impl ClassicKey {
    /// The name is `PREFIXdomain_key_value_key_value_START`, with the window's start in seconds.
    pub fn new<'a>(
        prefix: &str,
        domain: &[u8],
        keys_and_values: impl Iterator<Item = &'a [u8]>,
        window: Range<Micros>,
    ) -> Self {
        let mut name = Vec::with_capacity(96);
        name.extend_from_slice(prefix.as_bytes());
        name.extend_from_slice(domain);
        for part in keys_and_values {
            name.push(b'_');
            name.extend_from_slice(part);
        }
        name.push(b'_');
        name.extend_from_slice(itoa::Buffer::new().format(window.start / SECOND).as_bytes());
        Self { name: name.into(), window_end: window.end }
    }

    /// Hashes the name, so that descriptors with the same name share one budget, as they do in Redis.
    pub(super) fn budget_key(&self) -> BudgetKey {
        let hash = blake3::hash(&self.name);
        BudgetKey::new(std::array::from_fn(|index| hash.as_bytes()[index]), 0)
    }
}
