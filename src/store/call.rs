//! A call, which is the request that a store decides: a list of items, admitted all or nothing.

pub mod failure;
pub mod place;
pub mod records;
pub mod verdict;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use foldhash::{HashMap, fast::RandomState};
use indexmap::IndexMap;
use smallvec::SmallVec;

use self::{
    place::{ClassicKey, Place, StoreId},
    records::RecordWrite,
};
use crate::{
    algorithm::{Check, Kind, Params},
    features::ItemFeatures,
    policy::{BudgetKey, FailureAnswer},
    time::MINUTE,
};

/// The largest total [`Item::weight`] that a remote store is asked to decide in one step. Items that all use
/// the same budget may exceed it.
pub const MAX_WEIGHT: usize = 512;

/// One budget in one store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BudgetId {
    pub key: BudgetKey,
    pub store: StoreId,
}

/// What one limit asks of one budget.
#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    pub key: BudgetKey,
    pub check: Check,
    pub features: ItemFeatures,
    /// None unless the call has a reservation or a request id.
    pub record: Option<Arc<RecordWrite>>,
    pub place: Place,
    pub handling: Handling,
}

/// How the limiter's chain treats an item on its way to the store.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Handling {
    pub on_failure: FailureAnswer,
    /// The largest number of units that a replica may lease ahead of need.
    pub lease: Option<u64>,
    /// The most units that a replica may admit while its lease is on its way from a distant store.
    pub overdraft: u32,
    /// The cost is an estimate, which any replica may settle at any time.
    pub estimated: bool,
    /// The store's latency is longer than the caller's deadline.
    pub exceeds_deadline: bool,
    /// This replica has not read the store's overrides yet, so the parameters may be wrong.
    pub lacks_overrides: bool,
}

impl Item {
    pub fn new(store: StoreId, key: BudgetKey, params: Params) -> Self {
        Self {
            key,
            check: params.into(),
            features: ItemFeatures::NONE,
            record: None,
            place: Place { store, classic_key: None, label: None },
            handling: Handling {
                on_failure: FailureAnswer::Open,
                lease: None,
                overdraft: 0,
                estimated: false,
                exceeds_deadline: false,
                lacks_overrides: false,
            },
        }
    }

    /// Makes an item that only carries a record, with no charge. It always fits, and changes no budget.
    pub fn placeholder(store: StoreId, record: BudgetKey) -> Self {
        let params = Params::of_past_charge(Kind::SIMPLEST, MINUTE, 1, 0).with_fixed_result(true);
        Self::new(store, record.of_placeholder(), params)
    }

    pub fn is_placeholder(&self) -> bool {
        self.record.as_ref().is_some_and(|write| write.key().of_placeholder() == self.key)
    }

    pub fn params(&self) -> &Params {
        &self.check.params
    }

    pub fn budget(&self) -> BudgetId {
        BudgetId { key: self.key, store: self.place.store }
    }

    /// Returns the keys of everything that a store keeps for this item.
    pub fn keys(&self) -> impl Iterator<Item = BudgetKey> + use<> {
        std::iter::once(self.key).chain(self.features.keys(self.key))
    }

    /// Estimates the store's work for this item, where a window or a bucket is 1. A sliding log's pages and
    /// index grow as the square root of its length, which is estimated from its limit. The estimate is capped
    /// because a limit above a million counts tokens or bytes, of which each entry holds many.
    pub fn weight(&self) -> usize {
        let of_budget = match self.params() {
            params if !params.kind.is_large() => 1,
            params if params.kind.has_permits() => 2,
            params => (params.capacity.isqrt() / 64).clamp(2, 16) as usize,
        };
        of_budget + self.features.weight(of_budget)
    }

    /// The item's weight when the store has already loaded its budget for the same batch. A correction, or a
    /// check that needs more than one unit, may still make a sliding log read another page.
    pub fn repeat_weight(&self) -> usize {
        match self.params() {
            params if params.charge_position.is_some() || params.need > 1 => {
                self.weight().div_ceil(2)
            }
            _ => 1,
        }
    }

    /// Returns an item for the same budget with other parameters, and with no quota or record. See
    /// [`ItemFeatures::for_correction`] for the features that it keeps.
    pub fn with_params(&self, params: Params) -> Self {
        let (features, place) = (self.features.for_correction(), self.place.clone());
        Self { check: params.into(), features, record: None, place, ..*self }
    }

    /// Returns the item that refunds this whole charge.
    pub fn to_refund(&self) -> Self {
        self.with_params(self.params().as_refund(self.params().cost))
    }

    pub fn use_classic_key(&mut self, classic_key: ClassicKey) {
        self.key = classic_key.budget_key();
        self.place.classic_key = Some(classic_key);
    }
}

#[derive(Debug, Default)]
pub struct Call {
    pub items: Vec<Item>,
    /// A limit outside these items denies the call, or still may, so the store must not admit it.
    pub vetoed: bool,
    abandoned: AtomicBool,
}

/// Indexes into [`Call::items`].
type Positions = SmallVec<[usize; 4]>;

impl Call {
    pub fn of(items: impl IntoIterator<Item = Item>) -> Self {
        Self { items: items.into_iter().collect(), ..Self::default() }
    }

    pub fn single(item: Item) -> Arc<Self> {
        Arc::new(Self::of([item]))
    }

    /// Whether the call changes a budget even if it is denied or abandoned.
    pub fn is_unconditional(&self) -> bool {
        self.items.iter().any(|item| item.params().is_unconditional())
    }

    pub fn has_features(&self) -> bool {
        self.items.iter().any(|item| !item.features.is_empty())
    }

    pub fn has_records(&self) -> bool {
        self.items.iter().any(|item| item.record.is_some())
    }

    /// Returns each of the call's records once, with the positions of the items that carry it.
    pub fn records(&self) -> SmallVec<[(&RecordWrite, Positions); 1]> {
        let mut all = SmallVec::<[(&RecordWrite, Positions); 1]>::new();
        for (position, item) in self.items.iter().enumerate() {
            let Some(write) = item.record.as_deref() else { continue };
            match all.iter_mut().rfind(|(known, _)| known.key() == write.key()) {
                Some((_, positions)) => positions.push(position),
                None => all.push((write, smallvec::smallvec![position])),
            }
        }
        all
    }

    /// Splits the items at `positions`, all of one store, into the smallest groups that can be decided
    /// separately. Items on one budget stay together, since each is judged on top of the costs before it. So
    /// do items that share a record.
    pub fn split(&self, positions: impl Iterator<Item = usize> + Clone) -> Vec<Vec<usize>> {
        let items = positions.map(|position| (position, &self.items[position]));
        let record_of = |(_, item): (_, &Item)| Some((item.key, item.record.as_ref()?.key()));
        let records: HashMap<_, _> = items.clone().filter_map(record_of).collect();
        let mut groups = IndexMap::<_, Vec<_>, RandomState>::default();
        for (position, item) in items {
            groups.entry(*records.get(&item.key).unwrap_or(&item.key)).or_default().push(position);
        }
        groups.into_values().collect()
    }

    /// Notes that nobody will act on an admission. A store that has not sent the call yet then drops it,
    /// unless it is unconditional.
    pub fn abandon(&self) {
        self.abandoned.store(true, Relaxed);
    }

    pub fn is_abandoned(&self) -> bool {
        self.abandoned.load(Relaxed)
    }
}
