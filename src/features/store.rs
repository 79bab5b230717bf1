//! What the features ask of a store, and how a call that has them is decided. Every store that supports
//! them uses this code, and only loads and saves their state in its own way.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{
    adaptive::{self, AdaptiveCheck},
    blocks::{self, Block, BlockCheck},
    fair::{self, Tenant},
    pauses::{self, PauseCheck},
};
use crate::{
    algorithm::{self, Check, Meter, Readings},
    policy::BudgetKey,
    store::{Call, Outcome},
    time::Micros,
};

/// The features of one item. Most items have none, and then this is a null pointer.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ItemFeatures(Option<Arc<FeatureChecks>>);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct FeatureChecks {
    pub block: Option<BlockCheck>,
    pub tenant: Option<Tenant>,
    pub adaptive: Option<AdaptiveCheck>,
    pub pause: Option<PauseCheck>,
    /// The item is a caller's check under `notify`.
    pub alerts_on_denial: bool,
}

impl From<FeatureChecks> for ItemFeatures {
    fn from(checks: FeatureChecks) -> Self {
        Self((checks != FeatureChecks::default()).then(|| checks.into()))
    }
}

impl ItemFeatures {
    pub const NONE: Self = Self(None);

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn block(&self) -> Option<&BlockCheck> {
        self.0.as_ref()?.block.as_ref()
    }

    pub fn tenant(&self) -> Option<Tenant> {
        self.0.as_ref()?.tenant
    }

    pub fn adaptive(&self) -> Option<&AdaptiveCheck> {
        self.0.as_ref()?.adaptive.as_ref()
    }

    pub fn pause(&self) -> Option<PauseCheck> {
        self.0.as_ref()?.pause
    }

    pub fn alerts_on_denial(&self) -> bool {
        self.0.as_ref().is_some_and(|checks| checks.alerts_on_denial)
    }

    pub fn is_only_fair(&self) -> bool {
        let only = FeatureChecks { tenant: self.tenant(), ..FeatureChecks::default() };
        self.0.as_deref() == Some(&only)
    }

    /// Returns a copy with `edit` applied.
    pub fn edited(&self, edit: impl FnOnce(&mut FeatureChecks)) -> Self {
        let mut checks = self.0.as_deref().cloned().unwrap_or_default();
        edit(&mut checks);
        checks.into()
    }

    /// The features for work that is not a caller's check, such as a refund. Nothing bars it.
    pub fn for_correction(&self) -> Self {
        match self.block().is_some() || self.pause().is_some() || self.alerts_on_denial() {
            true => self.edited(|checks| {
                (checks.block, checks.pause, checks.alerts_on_denial) = (None, None, false)
            }),
            false => self.clone(),
        }
    }

    /// The features for a check that only reads the budget, and so cannot begin a block, a claim or an alert.
    pub fn for_reading(&self) -> Self {
        self.edited(|checks| {
            checks.block.iter_mut().for_each(|block| block.can_offend = false);
            checks.tenant.iter_mut().for_each(|tenant| tenant.only_reads = true);
            checks.alerts_on_denial = false;
        })
    }

    /// The features for a decision on this replica's share of the limit. One replica sees too few calls to
    /// begin a block or to adapt a limit.
    pub fn for_local_decision(&self) -> Self {
        FeatureChecks { tenant: self.tenant(), pause: self.pause(), ..FeatureChecks::default() }
            .into()
    }

    /// The capacity that the store last gave the budget, where that is not the policy's.
    pub fn last_capacity(&self) -> Option<u64> {
        self.adaptive()?.last_limit
    }

    /// Whether even a zero-cost check may begin a block.
    pub fn writes_when_free(&self) -> bool {
        self.block().is_some()
    }

    /// Whether the item's outcome has all that the denial cache needs: see [`FeatureState::of_outcomes`].
    pub fn is_cacheable(&self) -> bool {
        self.tenant().is_none() && self.adaptive().is_none() && self.pause().is_none()
    }

    /// The keys that a store keeps for these features, besides the budget's own.
    pub fn keys(&self, budget: BudgetKey) -> impl Iterator<Item = BudgetKey> + use<> {
        let single = [
            self.block().map(|_| blocks::key_of(budget)),
            self.pause().map(|_| pauses::key_of(budget)),
        ];
        let pairs = [
            self.adaptive().map(|_| adaptive::keys_of(budget)),
            self.tenant().map(|tenant| [tenant.key, fair::key_of(budget)]),
        ];
        single.into_iter().flatten().chain(pairs.into_iter().flatten().flatten())
    }

    /// The work that the features add for a store, given the weight of the budget itself.
    pub fn weight(&self, of_budget: usize) -> usize {
        let is_pool = self.tenant().is_some() || self.adaptive().is_some();
        let is_barrable = self.block().is_some() || self.pause().is_some();
        usize::from(is_barrable) + if is_pool { of_budget } else { 0 }
    }
}

/// What a store has loaded for the features of a call. Each list has an entry for each item.
#[derive(Clone, Default)]
pub struct FeatureState {
    pub blocks: SmallVec<[Block; 2]>,
    pub adaptive_limits: SmallVec<[Option<u64>; 2]>,
    pub pause_ends: SmallVec<[Micros; 2]>,
    pub fair_reserves: SmallVec<[f64; 2]>,
}

impl FeatureState {
    /// Reconstructs the state from a verdict, for deciding the same call again without the store.
    pub fn of_outcomes(outcomes: &[Outcome]) -> Self {
        Self {
            blocks: outcomes.iter().map(blocks::shown_by).collect(),
            adaptive_limits: smallvec::smallvec![None; outcomes.len()],
            pause_ends: smallvec::smallvec![0; outcomes.len()],
            fair_reserves: smallvec::smallvec![0.0; outcomes.len()],
        }
    }
}

/// Returns the call with the extra items that its features need, or None if they need none. A store decides
/// that call, and returns outcomes only for its [`original_items`].
#[inline]
pub fn expand(call: &Call) -> Option<Box<Call>> {
    fair::with_tenant_items(call)
}

/// The positions of the original call's items in a call that [`expand`] returned.
pub fn original_items(expanded: &Call) -> impl Iterator<Item = usize> {
    (0..expanded.items.len()).filter(|&position| !fair::is_tenant_item(expanded, position))
}

/// Like [`algorithm::decide`], for an expanded call. `budgets` has each item's position in `meters`.
pub fn decide(
    call: &Call,
    budgets: &[usize],
    meters: &mut [Meter],
    state: &mut FeatureState,
) -> (bool, Readings) {
    let mut checks: SmallVec<[Check; 2]> = call.items.iter().map(|item| item.check).collect();
    adaptive::apply_limits(&state.adaptive_limits, &mut checks);
    let times: SmallVec<[_; 2]> = budgets.iter().map(|&at| meters[at].time()).collect();
    let is_barred = |at: usize| {
        state.blocks[at].is_in_force(times[at])
            || pauses::is_barred(&call.items[at], state.pause_ends[at], times[at])
    };
    let fair_checks =
        fair::prepare(call, budgets, meters, &state.fair_reserves, is_barred, &mut checks);

    let checks = checks.iter().zip(budgets.iter().copied());
    let (allowed, mut readings) = algorithm::decide_with(checks, meters, call.vetoed, is_barred);

    blocks::conclude(call, allowed, &mut state.blocks, &mut readings, &times);
    adaptive::show_limits(&state.adaptive_limits, &mut readings);
    fair::conclude(&fair_checks, budgets, meters, &mut readings);
    pauses::conclude(call, &state.pause_ends, &mut readings, &times);
    (allowed, readings)
}
