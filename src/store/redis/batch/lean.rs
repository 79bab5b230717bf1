//! Encodes a batch for a lean script, which knows one meter and takes only independent steps.
//!
//! Redis creates every function of a script again on each run, so a short script is much cheaper for a
//! small batch. A lean script also calls fewer functions for each check. That saves 29% of Redis's CPU in the
//! benchmark's `mesh`, and 24% in `100k-keys`.
//!
//! After its header, `ARGV[1]` has groups of similar steps, which `scripts/lean/group.lua` reads. A group
//! starts with three `u16`: checks per step, number of steps, and identical calls per step. Each check's
//! parameters follow.

use bytes::BufMut;
use redis::Cmd;

use super::{Batch, Check, Step, have_same_params};
use crate::{
    store::redis::scripts::{self, Script},
    time::Micros,
};

pub const ARGUMENTS: u8 = 1;

impl Batch {
    /// Returns `None` if the batch needs the general script.
    pub(super) fn lean_script(&self) -> Option<&'static Script> {
        let (kind, first) = (self.params.first()?.kind, self.budgets.first()?.1);
        let is_classic = first.classic_key.is_some();
        let is_lean = self.records.keys.is_empty()
            && self
                .params
                .iter()
                .all(|params| params.kind == kind && params.charge_position.is_none())
            && self.budgets.values().all(|budget| budget.classic_key.is_some() == is_classic)
            && self.steps.iter().all(|step| self.independent_checks(step).is_some());
        let script = if is_classic { Some(&scripts::LEAN_CLASSIC) } else { scripts::lean(kind) };
        script.filter(|_| is_lean)
    }

    pub(super) fn write_lean_arguments(&self, mut packed: Vec<u8>, command: &mut Cmd) {
        let are_alike = |a: &Step, b: &Step| {
            let ((a, a_calls), (b, b_calls)) = (self.shape_of(a), self.shape_of(b));
            let same_window = |(a, b)| self.classic_window_end(a) == self.classic_window_end(b);
            a_calls == b_calls && have_same_params(a, b) && a.iter().zip(b).all(same_window)
        };
        for group in self.steps.chunk_by(are_alike) {
            let (checks, calls) = self.shape_of(&group[0]);
            for number in [checks.len() as u16, group.len() as u16, calls] {
                packed.put_u16_le(number);
            }
            checks.iter().for_each(|check| self.write_lean_params(check, &mut packed));
        }
        command.arg(packed);
    }

    /// Returns a step's checks, and how many identical calls it has.
    fn shape_of<'a>(&'a self, step: &'a Step) -> (&'a [Check], u16) {
        match step {
            Step::Identical { check, calls } => (std::slice::from_ref(check), *calls),
            Step::Call(call) => (&self.checks[call.checks.clone()], 1),
            Step::FairBucket { .. } => (&[], 0),
        }
    }

    fn classic_window_end(&self, check: &Check) -> Option<Micros> {
        Some(self.budgets[check.budget].classic_key.as_ref()?.window_end)
    }

    /// Writes two flags (`u8`) and seven doubles. The meaning of the last two doubles depends on the meter.
    fn write_lean_params(&self, check: &Check, packed: &mut Vec<u8>) {
        let params = &self.params[check.params];
        packed.put_u8(params.action.charges(false, false).into());
        packed.put_u8(params.action.charges(false, true).into());
        let of_meter = match self.classic_window_end(check) {
            Some(end) => [end, 0],
            None if params.kind.drains() => [params.rate, params.slack],
            None => [params.boundaries.first, params.boundaries.second],
        };
        let common = [params.need, params.cost, params.ceiling, params.period, params.capacity];
        common.into_iter().chain(of_meter).for_each(|number| packed.put_f64_le(number as f64));
    }
}
