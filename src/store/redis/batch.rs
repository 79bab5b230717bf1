//! Packs calls for the script, and works out their answers from its reply.
//!
//! The script only gives verdicts and updates state. It returns the states as it found them, and
//! the same calls are decided again here to get remainders and retry times: that work is spread
//! over every replica's cores instead of landing on Redis's one thread.
//!
//! Numbers are little-endian, and count from 1.
//! - `ARGV[1]`: the distinct terms, as `layout.rs` has them.
//! - `ARGV[2]`: steps of four `u16`.
//!   - `(SWEEP, key, width, n)`: `n` calls of `width` checks, on keys in a row that are used nowhere
//!     else. The terms of each check follow.
//!   - `(RUN, key, terms, n)`: `n` identical one-check calls.
//!   - `(SHARED, key, terms, n)`: `n` one-check calls on a fair bucket. `(tenant's key, weight)` follow.
//!   - `(CALL, 1 if vetoed, pools, n)`: one call, whose `n` checks follow as `(key, terms, quota)`, and
//!     then its pools, as `pools.rs` has them.
//!   - `(PLAIN, 0, 0, n)`: the same, for checks that could each be run and have a key each.
//!   - `(GUARDED, 1 if vetoed, pools, n)`: a call, and then its guards, as `blocks.rs` has them.
//! - `ARGV[3]`: for each classic key, its number (`u16`) and its window's end.
//! - `ARGV[4]`: the reservations to open, as `riders.rs` has them.
//! - Then the keys that are not declared, if any, and last what `lua/clock.lua` reads.
//! - The reply: the moment, each key's stored bytes, then a `u16` of calls admitted for each step
//!   (for each call of a sweep), followed by a report on each of its large states. Last comes
//!   what `riders.rs` reads.

use std::ops::Range;

use bytes::{Buf, BufMut, TryGetError};
use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use redis::Cmd;
use smallvec::SmallVec;

use super::{
    blocks::Blocks,
    deployment::Deployment,
    keys::KeyFormat,
    layout::{self, Form},
    pools::Pools,
    riders::{Riders, Seat},
    variant::{Keys, Variant},
};
use crate::{
    algorithm::{self, Action, AnyState, Cycle, Kind, Meter, Report, Terms},
    policy::BudgetKey,
    store::{
        Basis, Call, Cause, ClassicKey, Failure, Item, Outcome, Rider, Verdict,
        pools::{self, PoolChecks},
    },
    time::Micros,
};

const UNREADABLE: u16 = u16::MAX;

#[derive(Debug, thiserror::Error)]
pub enum ReplyError {
    #[error("the script's reply is cut short")]
    Short(#[from] TryGetError),
    #[error("the script's verdict does not follow from the state it read")]
    Disagrees,
}

#[derive(Default)]
pub struct Batch {
    /// See `Mode::anchor_of`.
    anchor: Option<String>,
    /// Its keys lie in several slots of one Cluster node.
    pub spans_slots: bool,
    keys: IndexMap<BudgetKey, KeyUse, RandomState>,
    terms: IndexSet<Terms, RandomState>,
    steps: Vec<Step>,
    /// The checks of every step of the form `Call`.
    parts: Vec<Part>,
    /// For each call, its step.
    step_of: Vec<usize>,
    /// For each check of each call, its key's position in `keys`.
    key_of: Vec<usize>,
    blocks: Blocks,
    pools: Pools,
    riders: Riders,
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

/// One check, by the positions of its key and its terms.
#[derive(Clone, Copy, PartialEq)]
struct Part {
    key: usize,
    terms: usize,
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
    },
}

/// What the reply says of one step.
struct StepReply {
    admitted: u16,
    /// Where among the meters its reports start.
    first_report: usize,
    /// The same, among the adaptive limits.
    first_limit: usize,
}

impl Batch {
    pub fn new(anchor: Option<String>) -> Self {
        Self { anchor, ..Self::default() }
    }

    /// Gives the weight that the call adds.
    pub fn push(&mut self, call: &Call) -> usize {
        let (known, with_tenants) = (self.keys.len(), pools::with_tenants(call));
        let call = with_tenants.as_ref().unwrap_or(call);
        match &*call.items {
            [item] if !call.vetoed && can_run(item) => self.push_to_run(item),
            [pool, tenant] if !call.vetoed && can_share(pool) => self.push_shared(pool, tenant),
            _ => self.push_alone(call),
        }
        let keys = &self.key_of[self.key_of.len() - call.items.len()..];
        let weight = |(item, &key): (&Item, _)| {
            if key < known { item.repeat_weight() } else { item.weight() }
        };
        call.items.iter().zip(keys).map(weight).sum()
    }

    /// For the call that was pushed last.
    pub fn push_rider(&mut self, rider: &Rider, keys: &KeyFormat) {
        let call = self.step_of.len() - 1;
        let step = self.step_of[call];
        let ahead = match self.steps[step] {
            Step::Run { calls, .. } => calls - 1,
            Step::Shared { .. } | Step::Call { .. } => 0,
        };
        self.riders.push(rider, Seat { call, step, ahead }, keys);
    }

    fn push_to_run(&mut self, item: &Item) {
        let own = self.enter(item);
        if let Some(step) = self.keys[own.key].open_run
            && let Step::Run { part, calls } = &mut self.steps[step]
            && part.terms == own.terms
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
        self.add_step(Step::Call { vetoed: call.vetoed, is_plain, parts, guarded, pooled });
    }

    fn add_step(&mut self, step: Step) {
        self.step_of.push(self.steps.len());
        self.steps.push(step);
    }

    fn enter(&mut self, item: &Item) -> Part {
        let terms = item.terms();
        let entry = self.keys.entry(item.key);
        let key = entry.index();
        let unused = || KeyUse {
            kind: terms.kind,
            cycle: terms.cycle(),
            classic_key: item.place.classic_key.clone(),
            open_run: None,
            last_part: None,
            checks: 0,
        };
        entry.or_insert_with(unused).checks += 1;
        self.key_of.push(key);
        let quota = item.check.quota.map_or(0, u16::from);
        Part { key, terms: self.terms.insert_full(*terms).0, quota }
    }

    /// Only the whole batch shows which keys are used once, so sweeps are formed here.
    fn write_steps(&self, packed: &mut Vec<u8>) {
        let put = |packed: &mut Vec<u8>, words: &[u16]| {
            words.iter().for_each(|&word| packed.put_u16_le(word));
        };
        let number = |position: usize| position as u16 + 1;
        let sweep_together = |a: &_, b: &_| match (self.swept(a), self.swept(b)) {
            (Some(a), Some(b)) => {
                a.iter().map(|part| part.terms).eq(b.iter().map(|part| part.terms))
            }
            _ => {
                matches!((a, b), (Step::Shared { part, .. }, Step::Shared { part: next, .. }) if part == next)
            }
        };
        for steps in self.steps.chunk_by(sweep_together) {
            if let Some(parts) = self.swept(&steps[0]) {
                put(
                    packed,
                    &[
                        Form::Sweep as u16,
                        number(parts[0].key),
                        parts.len() as u16,
                        steps.len() as u16,
                    ],
                );
                parts.iter().for_each(|part| put(packed, &[number(part.terms)]));
                continue;
            }
            match &steps[0] {
                Step::Run { part, calls } => {
                    put(packed, &[Form::Run as u16, number(part.key), number(part.terms), *calls]);
                }
                Step::Shared { part, .. } => {
                    put(
                        packed,
                        &[
                            Form::Shared as u16,
                            number(part.key),
                            number(part.terms),
                            steps.len() as u16,
                        ],
                    );
                    for step in steps {
                        if let Step::Shared { tenant, weight, .. } = step {
                            put(packed, &[number(*tenant), *weight]);
                        }
                    }
                }
                Step::Call { vetoed, is_plain, parts, guarded, pooled } => {
                    let form = match guarded {
                        Some(_) => Form::Guarded,
                        None if *is_plain => Form::Plain,
                        None => Form::Call,
                    };
                    let pools = pooled.map_or(0, |call| self.pools.checks_of(call));
                    put(packed, &[form as u16, u16::from(*vetoed), pools, parts.len() as u16]);
                    for part in &self.parts[parts.clone()] {
                        put(packed, &[number(part.key), number(part.terms), part.quota]);
                    }
                    let keys_before_levels = self.keys.len() + self.blocks.keys.len();
                    pooled.inspect(|&call| self.pools.write(call, keys_before_levels, packed));
                    guarded.inspect(|&call| self.blocks.write(call, self.keys.len(), packed));
                }
            }
        }
    }

    /// A step's checks, if it can be part of a sweep.
    fn swept<'a>(&'a self, step: &'a Step) -> Option<&'a [Part]> {
        let parts = match step {
            Step::Run { part, .. } => std::slice::from_ref(part),
            Step::Call { is_plain: true, parts, .. } => &self.parts[parts.clone()],
            Step::Shared { .. } | Step::Call { .. } => return None,
        };
        parts.iter().all(|part| self.keys[part.key].checks == 1).then_some(parts)
    }

    fn variant(&self, may_be_full: bool) -> Variant {
        let first_kind = self.terms.first().map(|terms| terms.kind);
        Variant {
            only_kind: first_kind.filter(|&kind| self.terms.iter().all(|terms| terms.kind == kind)),
            keys: match self.anchor {
                Some(_) => Keys::Anchored,
                None if self.spans_slots => Keys::Spanning,
                None => Keys::Declared,
            },
            only_sweeps: self.steps.iter().all(|step| self.swept(step).is_some()),
            has_one_limit: self.terms.len() == 1,
            has_classic_keys: self.keys.values().any(|key| key.classic_key.is_some()),
            has_blocks: !self.blocks.keys.is_empty(),
            has_shares: self.steps.iter().any(|step| matches!(step, Step::Shared { .. })),
            has_pools: !self.pools.is_empty(),
            may_be_full,
            // After a budget's write, Redis would let the script go past `maxmemory`.
            has_riders: !self.riders.is_empty() && !may_be_full,
        }
    }

    fn reports_of(&self, step: &Step) -> usize {
        let Step::Call { parts, .. } = step else { return 0 };
        self.parts[parts.clone()].iter().filter(|part| self.keys[part.key].kind.is_large()).count()
    }

    pub fn command(&self, deployment: &Deployment, with_source: bool, may_be_full: bool) -> Cmd {
        let mut command = self.variant(may_be_full).script().command(with_source);
        let all = self.keys.len() + self.blocks.keys.len() + self.pools.keys.len();
        let declared = if self.spans_slots { 1 } else { all };
        command.arg(declared + usize::from(self.anchor.is_some())).arg(&self.anchor);
        self.write_keys(0..declared, deployment, &mut command);

        let mut packed = Vec::new();
        self.terms.iter().for_each(|terms| layout::write_terms(terms, &mut packed));
        command.arg(&packed);
        packed.clear();
        self.write_steps(&mut packed);
        command.arg(&packed);
        packed.clear();
        for (number, usage) in (1..).zip(self.keys.values()) {
            if let Some(classic) = &usage.classic_key {
                packed.put_u16_le(number);
                packed.put_f64_le(classic.window_end as f64);
            }
        }
        command.arg(&packed);
        packed.clear();
        if !self.riders.is_empty() {
            self.riders.write(deployment, &mut packed);
        }
        command.arg(&packed);

        self.write_keys(declared..all, deployment, &mut command);
        deployment.write_clock(&mut command);
        command
    }

    fn write_keys(&self, positions: Range<usize>, deployment: &Deployment, command: &mut Cmd) {
        let mut name = String::new();
        let budgets = self.keys.iter().map(|(key, usage)| (key, usage.classic_key.as_ref()));
        let all =
            budgets.chain(self.blocks.keys.iter().chain(&self.pools.keys).map(|key| (key, None)));
        for (key, classic_key) in all.take(positions.end).skip(positions.start) {
            if let Some(classic) = classic_key {
                command.arg(&classic.name[..]);
            } else {
                deployment.keys.write(key, &mut name);
                command.arg(&name);
            }
        }
    }

    /// The answers to `calls`, which are the calls pushed, in that order.
    pub fn answers<'a>(
        &self,
        calls: impl Iterator<Item = &'a Call>,
        mut reply: &[u8],
    ) -> Result<Vec<Result<Verdict, Failure>>, ReplyError> {
        let now = reply.try_get_f64_le()? as Micros;
        let mut meters = Vec::with_capacity(self.keys.len());
        for key in self.keys.values() {
            meters.push(Meter::open(AnyState::read(key.kind, &mut reply)?, key.cycle, now));
        }
        let mut blocks = self.blocks.read(&mut reply)?;

        let (mut steps, mut limits) = (Vec::with_capacity(self.steps.len()), Vec::new());
        for step in &self.steps {
            let admitted = reply.try_get_u16_le()?;
            steps.push(StepReply {
                admitted,
                first_report: meters.len(),
                first_limit: limits.len(),
            });
            let (Step::Call { pooled, .. }, false) = (step, admitted == UNREADABLE) else {
                continue;
            };
            for _ in 0..self.reports_of(step) {
                let report = AnyState::Reported(read_report(&mut reply)?);
                meters.push(Meter::open(report, Cycle::default(), now));
            }
            for _ in 0..pooled.map_or(0, |call| self.pools.levels_of(call)) {
                limits.push(reply.try_get_f64_le()? as u64);
            }
        }

        let mut keys = self.key_of.iter().copied();
        let mut answers = Vec::with_capacity(self.step_of.len());
        for (call, &step) in calls.zip(&self.step_of) {
            let with_tenants = pools::with_tenants(call);
            let call = with_tenants.as_ref().unwrap_or(call);
            let mut budgets: SmallVec<[usize; 4]> = keys.by_ref().take(call.items.len()).collect();
            let (form, step) = (&self.steps[step], &mut steps[step]);
            if step.admitted == UNREADABLE {
                answers.push(Err(Cause::Unreadable.not_run()));
                continue;
            }
            let reported = budgets.iter_mut().filter(|key| self.keys[**key].kind.is_large());
            reported.zip(step.first_report..).for_each(|(budget, report)| *budget = report);

            let mut limits = limits[step.first_limit..].iter().copied();
            let adapt = |item: &Item, _: &Meter| item.adaptive().and_then(|_| limits.next());
            let pools =
                with_tenants.as_ref().map(|_| PoolChecks::new(call, &budgets, &meters, adapt));
            let checks = call.items.iter().enumerate().map(|(index, item)| {
                (pools.as_ref().map_or(&item.check, |pools| &pools.checks[index]), budgets[index])
            });
            let (allowed, mut readings) = match *form {
                Step::Call { guarded: Some(guarded), vetoed, .. } => {
                    let guards = self.blocks.guards(guarded);
                    algorithm::decide_guarded(checks, &guards, &mut meters, &mut blocks, vetoed)
                }
                _ => algorithm::decide(checks, &mut meters, call.vetoed),
            };
            if allowed != (step.admitted > 0) {
                return Err(ReplyError::Disagrees);
            }
            step.admitted = step.admitted.saturating_sub(1);
            if let Some(pools) = &pools {
                (readings, budgets) = pools.merge(&readings, &meters);
            }
            let outcomes = readings.iter().zip(&budgets).map(|(&reading, &budget)| Outcome {
                reading,
                basis: Basis::Store(Some(meters[budget].clone())),
            });
            let is_reserved = allowed && self.riders.is_open(answers.len(), reply);
            answers.push(Ok(Verdict { allowed, is_reserved, outcomes: outcomes.collect() }));
        }
        Ok(answers)
    }
}

fn can_run(item: &Item) -> bool {
    let terms = item.terms();
    terms.action != Action::Refund
        && !terms.shadow
        && !terms.kind.is_large()
        && item.guard.is_none()
        && item.pool.is_none()
}

fn can_share(item: &Item) -> bool {
    let terms = item.terms();
    item.tenant().is_some()
        && terms.action == Action::ChargeAdmitted
        && !terms.shadow
        && !terms.kind.is_large()
        && item.check.quota.is_none()
        && item.guard.is_none()
}

fn read_report(reply: &mut &[u8]) -> Result<Report, TryGetError> {
    Ok(Report {
        fits: reply.try_get_u8()? == 1,
        used: reply.try_get_f64_le()? as u64,
        fits_at: reply.try_get_f64_le()? as Micros,
        full_at: reply.try_get_f64_le()? as Micros,
    })
}
