//! Grants: extra allowance for one budget, until its window ends.
//!
//! Each is stored as an override, under a key made from its budget and its id. So every store can keep one,
//! replicas follow them as they do overrides, and the same id can never count twice.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::details::Details;
use crate::{
    features::{calendars::Calendar, overrides::store::Allowance},
    policy::BudgetKey,
    time::{DAY, Micros},
};

/// How long a grant is kept after its window, so that its id is still known.
const REMEMBERED_FOR: Micros = 35 * DAY;
/// A grant's key is this 16-bit tag, 72 bits of its budget's digest, and 40 bits of its id's digest.
const TAG: u128 = 0x6772;
const TAG_SHIFT: u32 = 112;
const ID_BITS: u32 = 40;

#[derive(Clone, Copy)]
pub struct Grant {
    pub amount: u64,
    /// When the grant ends. If `made_at` is set, this is only an upper bound.
    pub ends: Micros,
    /// Set if no billing date was known when the grant was made. It then lasts for the window that contains
    /// this time, according to the billing date that callers give.
    pub made_at: Option<Micros>,
}

impl Grant {
    pub fn key(budget: BudgetKey, id: &str) -> u128 {
        let hash = blake3::hash(id.as_bytes());
        let of_id = u128::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]));
        prefix_of(budget) << ID_BITS | of_id >> (u128::BITS - ID_BITS)
    }

    /// Whether the key may be a grant's. This is also true of one override key in 65,536.
    pub fn may_have(key: u128) -> bool {
        key >> TAG_SHIFT == TAG
    }

    pub fn stored_as(Allowance { limit, expires }: Allowance, details: &Details) -> Self {
        let ends = expires.saturating_sub(REMEMBERED_FOR);
        Self { amount: limit, ends, made_at: details.granted_at }
    }

    /// When the grant ends. `calendar` is set if the caller gave a billing date.
    pub(super) fn end_under(&self, calendar: Option<&Calendar>) -> Micros {
        self.made_at.zip(calendar).map_or(self.ends, |(at, calendar)| calendar.window(at).end)
    }

    pub fn allowance(&self) -> Allowance {
        Allowance { limit: self.amount, expires: self.ends + REMEMBERED_FOR }
    }
}

fn prefix_of(budget: BudgetKey) -> u128 {
    (TAG << TAG_SHIFT | u128::from_le_bytes(budget.digest) >> (u128::BITS - TAG_SHIFT)) >> ID_BITS
}

/// The keys of grants, by budget. An override whose key looks like a grant's matches no real budget.
#[derive(Default)]
pub(super) struct Index(HashMap<u128, SmallVec<[u128; 1]>>);

impl Index {
    pub fn add(&mut self, key: u128) {
        if Grant::may_have(key) {
            self.0.entry(key >> ID_BITS).or_default().push(key);
        }
    }

    pub fn remove(&mut self, key: u128) {
        if let Some(keys) = self.0.get_mut(&(key >> ID_BITS)) {
            keys.retain(|other| *other != key);
            if keys.is_empty() {
                self.0.remove(&(key >> ID_BITS));
            }
        }
    }

    pub fn keys_of(&self, budget: BudgetKey) -> &[u128] {
        self.0.get(&prefix_of(budget)).map_or(&[], |keys| keys)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
