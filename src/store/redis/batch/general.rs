//! Encodes any batch for `scripts/general.lua`. Keys and parameters are numbered from 1.
//!
//! - After its header, `ARGV[1]` has 1 if Redis may be full (`u8`), the number of budgets (`u16`) and the
//!   number of keys before the records' keys (`u16`). The steps follow, each a [`StepKind`] and three more
//!   `u16`.
//! - `ARGV[2]` has each distinct set of parameters, as [`encoding`] packs them.
//! - `ARGV[3]` has, for each classic key, its number (`u16`) and the end of its window (a double).
//! - `ARGV[4]` has the records, as `records.rs` packs them.

use bytes::BufMut;
use redis::Cmd;

use super::{
    Batch, CallStep, Check, Step,
    encoding::{self, StepKind},
    have_same_params,
};
use crate::features::fair;

pub const ARGUMENTS: u8 = 4;

impl Batch {
    pub(super) fn write_general_arguments(
        &self,
        mut packed: Vec<u8>,
        may_be_full: bool,
        command: &mut Cmd,
    ) {
        let budgets = self.budgets.len();
        packed.put_u8(may_be_full.into());
        put(&mut packed, &[budgets as u16, (budgets + self.feature_keys.0.len()) as u16]);
        self.write_steps(&mut packed, may_be_full);
        command.arg(&packed);

        packed.clear();
        self.params.iter().for_each(|params| encoding::write_params(params, &mut packed));
        command.arg(&packed);

        packed.clear();
        for (number, budget) in (1..).zip(self.budgets.values()) {
            if let Some(classic) = &budget.classic_key {
                packed.put_u16_le(number);
                packed.put_f64_le(classic.window_end as f64);
            }
        }
        command.arg(&packed).arg(&self.records.packed);
    }

    /// Writes consecutive similar steps as one. That is done here because only the complete batch shows which
    /// steps are independent.
    fn write_steps(&self, packed: &mut Vec<u8>, may_be_full: bool) {
        let opening = |step| self.as_opening(step, may_be_full);
        let are_alike = |a: &Step, b: &Step| match (a, b) {
            (Step::FairBucket { check: a, .. }, Step::FairBucket { check: b, .. }) => a == b,
            _ => (self.as_opening(a, may_be_full).zip(self.as_opening(b, may_be_full)))
                .is_some_and(|(a, b)| have_same_params(a, b)),
        };
        for group in self.steps.chunk_by(are_alike) {
            let count = group.len() as u16;
            match (opening(&group[0]), &group[0]) {
                (Some(checks), _) => {
                    let first = number(checks[0].budget);
                    put(packed, &[StepKind::Opening as u16, first, checks.len() as u16, count]);
                    checks.iter().for_each(|check| put(packed, &[number(check.params)]));
                }
                (None, Step::Identical { check, calls }) => {
                    put(
                        packed,
                        &[
                            StepKind::Identical as u16,
                            number(check.budget),
                            number(check.params),
                            *calls,
                        ],
                    );
                }
                (None, Step::FairBucket { check, .. }) => {
                    put(
                        packed,
                        &[
                            StepKind::FairBucket as u16,
                            number(check.budget),
                            number(check.params),
                            count,
                        ],
                    );
                    for step in group {
                        if let Step::FairBucket { own, tenant, key, .. } = *step {
                            put(packed, &[number(own)]);
                            fair::write_arguments(tenant, key, packed);
                        }
                    }
                }
                (None, Step::Call(call)) => self.write_call(call, packed),
            }
        }
    }

    fn write_call(&self, call: &CallStep, packed: &mut Vec<u8>) {
        if let Some(recorded) = call.recorded {
            put(packed, &[StepKind::Recorded as u16, recorded.placeholder.map_or(0, number), 0, 0]);
        }
        let start = packed.len();
        let kind = if call.is_plain { StepKind::Plain } else { StepKind::Call };
        put(
            packed,
            &[kind as u16, call.vetoed.into(), call.feature_count, call.checks.len() as u16],
        );
        for check in &self.checks[call.checks.clone()] {
            put(packed, &[number(check.budget), number(check.params), check.quota]);
        }
        packed.put_slice(&self.feature_entries[call.feature_entries.clone()]);
        if call.recorded.is_some() {
            let length = (packed.len() - start) as u32;
            packed[start - 4..start].copy_from_slice(&length.to_le_bytes());
        }
    }

    /// Returns the step's checks if it is an independent call that only writes one new record.
    fn as_opening<'a>(&'a self, step: &'a Step, may_be_full: bool) -> Option<&'a [Check]> {
        let Step::Call(CallStep { recorded: Some(recorded), .. }) = step else { return None };
        let is_opening =
            recorded.only_opens && !may_be_full && self.records.is_named_by_one(recorded.call);
        self.independent_checks(step).filter(|_| is_opening)
    }
}

fn put(packed: &mut Vec<u8>, words: &[u16]) {
    words.iter().for_each(|&word| packed.put_u16_le(word));
}

fn number(position: usize) -> u16 {
    position as u16 + 1
}
