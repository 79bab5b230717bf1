//! Gathers calls for one run of the script, with each key and each set of parameters once.

mod answers;
mod command;

use std::ops::Range;

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};

use super::{
    blocks::Blocks,
    pools::Pools,
    records::{self, Records},
};
use crate::{
    algorithm::{Action, Cycle, Kind, Params},
    policy::BudgetKey,
    store::{Call, ClassicKey, Item, pools},
};

#[derive(Default)]
pub struct Batch {
    /// See `Mode::routing_key_of`.
    routing_key: Option<String>,
    /// Its keys lie in several slots of one Cluster node.
    pub is_multi_slot: bool,
    keys: IndexMap<BudgetKey, KeyUse, RandomState>,
    params: IndexSet<Params, RandomState>,
    steps: Vec<Step>,
    /// The checks of every step of the form `Call`.
    parts: Vec<Part>,
    /// For each call, its step.
    step_of: Vec<usize>,
    /// For each check of each call, its key's position in `keys`.
    key_of: Vec<usize>,
    blocks: Blocks,
    pools: Pools,
    records: Records,
}

struct KeyUse {
    kind: Kind,
    cycle: Cycle,
    classic_key: Option<ClassicKey>,
    /// The key's latest step, if that is a run, which an identical call may join.
    open_run: Option<usize>,
    /// Its latest place in `Batch::parts`.
    last_part: Option<usize>,
    checks: usize,
}

/// One check, by the positions of its key and its parameters.
#[derive(Clone, Copy, PartialEq)]
struct Part {
    key: usize,
    params: usize,
    quota: u16,
}

enum Step {
    Run {
        part: Part,
        calls: u16,
    },
    /// One call. `tenant` is a position in `Batch::keys`.
    Shared {
        part: Part,
        tenant: usize,
        weight: u16,
    },
    /// `guarded` is its position in `Batch::blocks`, and `pooled` that in `Batch::pools`.
    Call {
        vetoed: bool,
        is_plain: bool,
        parts: Range<usize>,
        guarded: Option<usize>,
        pooled: Option<usize>,
        recorded: Option<Recorded>,
    },
}

#[derive(Clone, Copy)]
struct Recorded {
    /// The call's position in `Batch::records`.
    call: usize,
    /// The position in `Batch::keys` of its [`Item::placeholder`].
    placeholder: Option<usize>,
    only_opens: bool,
}

impl Batch {
    pub fn new(routing_key: Option<String>) -> Self {
        Self { routing_key, ..Self::default() }
    }

    /// Gives the weight that the call adds.
    pub fn push(&mut self, call: &Call) -> usize {
        let (known, with_tenants) = (self.keys.len(), pools::with_tenants(call));
        let (call, records) = (with_tenants.as_deref().unwrap_or(call), self.records.keys.len());
        match &*call.items {
            _ if call.has_records() => self.push_alone(call),
            [item] if !call.vetoed && can_run(item) => self.push_to_run(item),
            [pool, tenant] if !call.vetoed && can_share(pool) => self.push_shared(pool, tenant),
            _ => self.push_alone(call),
        }
        let keys = &self.key_of[self.key_of.len() - call.items.len()..];
        let weight = |(item, &key): (&Item, _)| {
            if key < known { item.repeat_weight() } else { item.weight() }
        };
        call.items.iter().zip(keys).map(weight).sum::<usize>() + self.records.keys.len() - records
    }

    fn push_to_run(&mut self, item: &Item) {
        let own = self.enter(item);
        if let Some(step) = self.keys[own.key].open_run
            && let Step::Run { part, calls } = &mut self.steps[step]
            && part.params == own.params
        {
            *calls += 1;
            return self.step_of.push(step);
        }
        self.keys[own.key].open_run = Some(self.steps.len());
        self.add_step(Step::Run { part: own, calls: 1 });
    }

    fn push_shared(&mut self, pool: &Item, tenant: &Item) {
        let (part, tenant) = (self.enter(pool), self.enter(tenant).key);
        self.keys[part.key].open_run = None;
        self.add_step(Step::Shared {
            part,
            tenant,
            weight: pool.tenant().map_or(1, |own| own.weight),
        });
    }

    fn push_alone(&mut self, call: &Call) {
        let (start, mut is_plain) = (self.parts.len(), !call.vetoed);
        for item in &call.items {
            let part = self.enter(item);
            let is_repeat = self.keys[part.key].last_part.replace(self.parts.len()) >= Some(start);
            is_plain &= can_run(item) && item.check.quota.is_none() && !is_repeat;
            self.keys[part.key].open_run = None;
            self.parts.push(part);
        }
        let (parts, guarded) =
            (start..self.parts.len(), call.is_guarded().then(|| self.blocks.push(call)));
        let pooled = call.is_pooled().then(|| self.pools.push(call));
        let recorded = call.has_records().then(|| {
            let placeholder = call.items.iter().find(|item| item.is_placeholder());
            let placeholder = placeholder.and_then(|item| self.keys.get_index_of(&item.key));
            Recorded {
                call: self.records.push(call),
                placeholder,
                only_opens: records::only_opens(call),
            }
        });
        self.add_step(Step::Call {
            vetoed: call.vetoed,
            is_plain,
            parts,
            guarded,
            pooled,
            recorded,
        });
    }

    fn add_step(&mut self, step: Step) {
        self.step_of.push(self.steps.len());
        self.steps.push(step);
    }

    fn enter(&mut self, item: &Item) -> Part {
        let params = item.params();
        let entry = self.keys.entry(item.key);
        let key = entry.index();
        let unused = || KeyUse {
            kind: params.kind,
            cycle: params.cycle(),
            classic_key: item.place.classic_key.clone(),
            open_run: None,
            last_part: None,
            checks: 0,
        };
        entry.or_insert_with(unused).checks += 1;
        self.key_of.push(key);
        let quota = item.check.quota.map_or(0, u16::from);
        Part { key, params: self.params.insert_full(*params).0, quota }
    }
}

fn can_run(item: &Item) -> bool {
    let params = item.params();
    params.action != Action::Refund
        && !params.shadow
        && !params.kind.is_large()
        && item.guard.is_none()
        && item.pool.is_none()
}

fn can_share(item: &Item) -> bool {
    let params = item.params();
    item.tenant().is_some()
        && params.action == Action::ChargeAdmitted
        && !params.shadow
        && !params.kind.is_large()
        && item.check.quota.is_none()
        && item.guard.is_none()
}
