//! Packs a batch for the script.
//!
//! Numbers are little-endian, and count from 1.
//! - `ARGV[1]`: the distinct parameters, as `layout.rs` has them.
//! - `ARGV[2]`: steps of four `u16`.
//!   - `(SWEEP, key, width, n)`: `n` calls of `width` checks, on keys in a row that are used nowhere
//!     else. The parameters of each check follow.
//!   - `(OPENING, key, width, n)`: a sweep in which each call writes one new record.
//!   - `(RUN, key, params, n)`: `n` identical one-check calls.
//!   - `(SHARED, key, params, n)`: `n` one-check calls on a fair bucket. `(tenant's key, weight)` follow.
//!   - `(CALL, 1 if vetoed, pools, n)`: one call, whose `n` checks follow as `(key, params, quota)`, and
//!     then its pools, as `pools.rs` has them.
//!   - `(PLAIN, 0, 0, n)`: the same, for checks that could each be run and have a key each.
//!   - `(GUARDED, 1 if vetoed, pools, n)`: a call, and then its guards, as `blocks.rs` has them.
//!   - `(RECORDED, placeholder's key or 0, low, high)`: the call that follows has records. The last two
//!     are the halves of its length in bytes.
//! - `ARGV[3]`: for each classic key, its number (`u16`) and its window's end.
//! - `ARGV[4]`: how many keys come before the blocks', the levels' and the records' (`u16` each), and
//!   then the records, as `records.rs` has them.
//! - Then the keys that are not declared, if any, and last what `lua/clock.lua` reads.

use std::ops::Range;

use bytes::BufMut;
use redis::Cmd;

use super::{Batch, Part, Recorded, Step};
use crate::store::redis::{
    deployment::Deployment,
    layout::{self, Form},
    variant::{Keys, Variant},
};

impl Batch {
    /// Only the whole batch shows which keys are used once, so sweeps are formed here.
    fn write_steps(&self, packed: &mut Vec<u8>, may_be_full: bool) {
        let put = |packed: &mut Vec<u8>, words: &[u16]| {
            words.iter().for_each(|&word| packed.put_u16_le(word));
        };
        let number = |position: usize| position as u16 + 1;
        let swept = |step| self.swept(step, may_be_full);
        let sweep_together = |a: &_, b: &_| match (
            self.swept(a, may_be_full),
            self.swept(b, may_be_full),
        ) {
            (Some((form, a)), Some((next_form, b))) => {
                form == next_form
                    && a.iter().map(|part| part.params).eq(b.iter().map(|part| part.params))
            }
            _ => {
                matches!((a, b), (Step::Shared { part, .. }, Step::Shared { part: next, .. }) if part == next)
            }
        };
        for steps in self.steps.chunk_by(sweep_together) {
            if let Some((form, parts)) = swept(&steps[0]) {
                put(
                    packed,
                    &[form as u16, number(parts[0].key), parts.len() as u16, steps.len() as u16],
                );
                parts.iter().for_each(|part| put(packed, &[number(part.params)]));
                continue;
            }
            match &steps[0] {
                Step::Run { part, calls } => {
                    put(packed, &[Form::Run as u16, number(part.key), number(part.params), *calls]);
                }
                Step::Shared { part, .. } => {
                    put(
                        packed,
                        &[
                            Form::Shared as u16,
                            number(part.key),
                            number(part.params),
                            steps.len() as u16,
                        ],
                    );
                    for step in steps {
                        if let Step::Shared { tenant, weight, .. } = step {
                            put(packed, &[number(*tenant), *weight]);
                        }
                    }
                }
                Step::Call { vetoed, is_plain, parts, guarded, pooled, recorded } => {
                    if let Some(Recorded { placeholder, .. }) = recorded {
                        put(packed, &[Form::Recorded as u16, placeholder.map_or(0, number), 0, 0]);
                    }
                    let start = packed.len();
                    let form = match guarded {
                        Some(_) => Form::Guarded,
                        None if *is_plain => Form::Plain,
                        None => Form::Call,
                    };
                    let pools = pooled.map_or(0, |call| self.pools.checks_of(call));
                    put(packed, &[form as u16, u16::from(*vetoed), pools, parts.len() as u16]);
                    for part in &self.parts[parts.clone()] {
                        put(packed, &[number(part.key), number(part.params), part.quota]);
                    }
                    let keys_before_levels = self.keys.len() + self.blocks.keys.len();
                    pooled.inspect(|&call| self.pools.write(call, keys_before_levels, packed));
                    guarded.inspect(|&call| self.blocks.write(call, self.keys.len(), packed));
                    if recorded.is_some() {
                        let length = (packed.len() - start) as u32;
                        packed[start - 4..start].copy_from_slice(&length.to_le_bytes());
                    }
                }
            }
        }
    }

    /// The kind of sweep that a step can be part of, and its checks.
    fn swept<'a>(&'a self, step: &'a Step, may_be_full: bool) -> Option<(Form, &'a [Part])> {
        let (form, parts) = match step {
            Step::Run { part, .. } => (Form::Sweep, std::slice::from_ref(part)),
            Step::Call { is_plain: true, recorded: None, parts, .. } => {
                (Form::Sweep, &self.parts[parts.clone()])
            }
            Step::Call { is_plain: true, recorded: Some(recorded), parts, .. }
                if recorded.only_opens
                    && !may_be_full
                    && self.records.is_named_by_one(recorded.call) =>
            {
                (Form::Opening, &self.parts[parts.clone()])
            }
            Step::Shared { .. } | Step::Call { .. } => return None,
        };
        parts.iter().all(|part| self.keys[part.key].checks == 1).then_some((form, parts))
    }

    fn variant(&self, may_be_full: bool) -> Variant {
        let first_kind = self.params.first().map(|params| params.kind);
        let mut sweeps = self.steps.iter().map(|step| Some(self.swept(step, may_be_full)?.0));
        let has_records = !self.records.keys.is_empty();
        Variant {
            only_kind: first_kind
                .filter(|&kind| self.params.iter().all(|params| params.kind == kind)),
            keys: match self.routing_key {
                Some(_) => Keys::Anchored,
                None if self.is_multi_slot => Keys::Spanning,
                None => Keys::Declared,
            },
            only_sweeps: sweeps.clone().all(|form| form.is_some()),
            has_one_limit: self.params.len() == 1,
            has_classic_keys: self.keys.values().any(|key| key.classic_key.is_some()),
            has_blocks: !self.blocks.keys.is_empty(),
            has_shares: self.steps.iter().any(|step| matches!(step, Step::Shared { .. })),
            has_pools: !self.pools.is_empty(),
            may_be_full,
            has_records,
            has_openings: has_records && sweeps.any(|form| form == Some(Form::Opening)),
        }
    }

    pub fn command(&self, deployment: &Deployment, with_source: bool, may_be_full: bool) -> Cmd {
        let mut command = self.variant(may_be_full).script().command(with_source);
        let before_records = self.keys.len() + self.blocks.keys.len() + self.pools.keys.len();
        let all = before_records + self.records.keys.len();
        let declared = if self.is_multi_slot { 1 } else { all };
        command.arg(declared + usize::from(self.routing_key.is_some())).arg(&self.routing_key);
        self.write_keys(0..declared, deployment, &mut command);

        let mut packed = Vec::new();
        self.params.iter().for_each(|params| layout::write_params(params, &mut packed));
        command.arg(&packed);
        packed.clear();
        self.write_steps(&mut packed, may_be_full);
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
        if !self.records.keys.is_empty() {
            for before in [self.keys.len(), before_records - self.pools.keys.len(), before_records]
            {
                packed.put_u16_le(before as u16);
            }
            packed.put_slice(&self.records.packed);
        }
        command.arg(&packed);

        self.write_keys(declared..all, deployment, &mut command);
        deployment.write_clock(&mut command);
        command
    }

    fn write_keys(&self, positions: Range<usize>, deployment: &Deployment, command: &mut Cmd) {
        let mut name = String::new();
        let budgets = self.keys.iter().map(|(key, usage)| (key, usage.classic_key.as_ref()));
        let others =
            self.blocks.keys.iter().chain(&self.pools.keys).chain(self.records.keys.keys());
        let all = budgets.chain(others.map(|key| (key, None)));
        for (key, classic_key) in all.take(positions.end).skip(positions.start) {
            if let Some(classic) = classic_key {
                command.arg(&classic.name[..]);
            } else {
                deployment.keys.write(key, &mut name);
                command.arg(&name);
            }
        }
    }
}
