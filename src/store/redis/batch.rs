//! Gathers calls for one run of a script, and stores each key and each set of parameters only once.
//!
//! A batch is a list of steps, which the script runs in order. [`lean`] encodes a simple batch for a script
//! that knows one meter, and [`general`] encodes any batch. [`answers`] reads the reply of either.

mod answers;
mod command;
pub mod encoding;
mod general;
mod lean;
mod records;

use std::ops::Range;

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};

use self::records::Records;
use crate::{
    algorithm::{Action, Cycle, Kind, Params},
    features::{self, FeatureKeys, fair},
    policy::BudgetKey,
    store::{Call, ClassicKey, Item},
};

#[derive(Default)]
pub struct Batch {
    /// See `Mode::routing_key_of`.
    routing_key: Option<String>,
    /// The batch's keys are in several slots of one Cluster node.
    pub is_multi_slot: bool,
    budgets: IndexMap<BudgetKey, Budget, RandomState>,
    params: IndexSet<Params, RandomState>,
    steps: Vec<Step>,
    /// The checks of every [`CallStep`].
    checks: Vec<Check>,
    /// For each call, the position of its step.
    step_of: Vec<usize>,
    /// For each item of each call, the position of its budget.
    budget_of: Vec<usize>,
    feature_keys: FeatureKeys,
    /// Encoded by [`features::write_entries`].
    feature_entries: Vec<u8>,
    records: Records,
}

struct Budget {
    kind: Kind,
    cycle: Cycle,
    classic_key: Option<ClassicKey>,
    /// The last step that uses this budget, if an identical call may be added to that step.
    joinable_step: Option<usize>,
    /// The position in `Batch::checks` of the last check on this budget.
    last_check: Option<usize>,
    /// How many checks use this budget. All the calls of one [`Step::Identical`] count as one.
    uses: usize,
}

/// One item, given as positions in `Batch::budgets` and `Batch::params`.
#[derive(Clone, Copy, PartialEq)]
struct Check {
    budget: usize,
    params: usize,
    quota: u16,
}

enum Step {
    /// A number of identical calls, each with one plain check: see [`is_plain`].
    Identical {
        check: Check,
        calls: u16,
    },
    /// One call on a fair bucket. `own` is the position of the tenant's budget, and `key` the number of
    /// the pool's key for its tenants.
    FairBucket {
        check: Check,
        own: usize,
        tenant: fair::Tenant,
        key: u16,
    },
    Call(CallStep),
}

/// One call of any shape.
struct CallStep {
    /// The call's range in `Batch::checks`.
    checks: Range<usize>,
    vetoed: bool,
    /// The call is not vetoed, and each check is plain, is in no quota and uses a different budget.
    is_plain: bool,
    feature_count: u16,
    /// The call's range in `Batch::feature_entries`.
    feature_entries: Range<usize>,
    recorded: Option<Recorded>,
}

#[derive(Clone, Copy)]
struct Recorded {
    /// The call's position in `Batch::records`.
    call: usize,
    /// The position of the budget of the call's [`Item::placeholder`], if it has one.
    placeholder: Option<usize>,
    only_opens: bool,
}

impl Batch {
    pub fn new(routing_key: Option<String>) -> Self {
        Self { routing_key, ..Self::default() }
    }

    /// Adds a call, and returns the weight that it adds to the batch.
    pub fn push(&mut self, call: &Call) -> usize {
        let (known_budgets, known_records) = (self.budgets.len(), self.records.keys.len());
        let expanded = features::expand(call);
        let call = expanded.as_deref().unwrap_or(call);
        match (&*call.items, fair::as_bucket_call(call)) {
            _ if call.has_records() => self.push_call(call),
            ([item], _) if !call.vetoed && is_plain(item) => self.push_identical(item),
            (_, Some((pool, own, tenant))) => {
                let (check, own) = (self.enter(pool), self.enter(own).budget);
                let key = self.feature_keys.number_of(fair::key_of(pool.key));
                self.budgets[check.budget].joinable_step = None;
                self.add_step(Step::FairBucket { check, own, tenant, key });
            }
            _ => self.push_call(call),
        }
        let budgets = &self.budget_of[self.budget_of.len() - call.items.len()..];
        let weight = |(item, &budget): (&Item, _)| {
            if budget < known_budgets { item.repeat_weight() } else { item.weight() }
        };
        call.items.iter().zip(budgets).map(weight).sum::<usize>() + self.records.keys.len()
            - known_records
    }

    fn push_identical(&mut self, item: &Item) {
        let added = self.enter(item);
        let budget = &mut self.budgets[added.budget];
        if let Some(step) = budget.joinable_step
            && let Step::Identical { check, calls } = &mut self.steps[step]
            && check.params == added.params
        {
            *calls += 1;
            budget.uses -= 1;
            return self.step_of.push(step);
        }
        budget.joinable_step = Some(self.steps.len());
        self.add_step(Step::Identical { check: added, calls: 1 });
    }

    fn push_call(&mut self, call: &Call) {
        let (first_check, mut all_are_plain) = (self.checks.len(), !call.vetoed);
        for item in &call.items {
            let check = self.enter(item);
            let budget = &mut self.budgets[check.budget];
            let is_repeat = budget.last_check.replace(self.checks.len()) >= Some(first_check);
            all_are_plain &= is_plain(item) && item.check.quota.is_none() && !is_repeat;
            budget.joinable_step = None;
            self.checks.push(check);
        }
        let first_entry = self.feature_entries.len();
        let feature_count =
            features::write_entries(call, &mut self.feature_keys, &mut self.feature_entries);
        let recorded = call.has_records().then(|| {
            let placeholder = call.items.iter().find(|item| item.is_placeholder());
            Recorded {
                call: self.records.push(call),
                placeholder: placeholder.and_then(|item| self.budgets.get_index_of(&item.key)),
                only_opens: records::only_opens(call),
            }
        });
        self.add_step(Step::Call(CallStep {
            checks: first_check..self.checks.len(),
            vetoed: call.vetoed,
            is_plain: all_are_plain,
            feature_count,
            feature_entries: first_entry..self.feature_entries.len(),
            recorded,
        }));
    }

    fn add_step(&mut self, step: Step) {
        self.step_of.push(self.steps.len());
        self.steps.push(step);
    }

    fn enter(&mut self, item: &Item) -> Check {
        let (params, entry) = (item.params(), self.budgets.entry(item.key));
        let budget = entry.index();
        let unused = || Budget {
            kind: params.kind,
            cycle: params.cycle(),
            classic_key: item.place.classic_key.clone(),
            joinable_step: None,
            last_check: None,
            uses: 0,
        };
        entry.or_insert_with(unused).uses += 1;
        self.budget_of.push(budget);
        let quota = item.check.quota.map_or(0, u16::from);
        Check { budget, params: self.params.insert_full(*params).0, quota }
    }

    /// Returns a step's checks if the step is independent: they are all plain, and no other step uses their
    /// budgets. Those budgets then have consecutive positions in the batch.
    fn independent_checks<'a>(&'a self, step: &'a Step) -> Option<&'a [Check]> {
        let checks = match step {
            Step::Identical { check, .. } => std::slice::from_ref(check),
            Step::Call(call) if call.is_plain => &self.checks[call.checks.clone()],
            Step::Call(_) | Step::FairBucket { .. } => return None,
        };
        checks.iter().all(|check| self.budgets[check.budget].uses == 1).then_some(checks)
    }
}

/// A plain check is not a refund or a shadow, has a small state and uses no feature.
fn is_plain(item: &Item) -> bool {
    let params = item.params();
    params.action != Action::Refund
        && !params.shadow
        && !params.kind.is_large()
        && item.features.is_empty()
}

fn have_same_params(a: &[Check], b: &[Check]) -> bool {
    a.iter().map(|check| check.params).eq(b.iter().map(|check| check.params))
}
