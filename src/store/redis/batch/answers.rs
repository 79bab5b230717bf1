//! Works out a batch's answers from the script's reply.
//!
//! The script only gives verdicts and updates state. It returns the states as it found them, and
//! the same calls are decided again here to get remainders and retry times: that work is spread
//! over every replica's cores instead of landing on Redis's one thread.
//!
//! The reply has the moment, each key's stored bytes, then a `u16` of calls admitted for each step
//! (for each call of a sweep), followed by a report on each of its large states. A call
//! whose records were not as it expected is followed by what `records.rs` reads instead.

use bytes::{Buf, TryGetError};
use smallvec::SmallVec;

use super::{Batch, Step};
use crate::{
    algorithm::{self, AnyState, Cycle, Meter, Report},
    store::{
        Basis, Call, Cause, Conflict, Failure, Item, Outcome, Verdict,
        pools::{self, PoolChecks},
    },
    time::Micros,
};

const UNREADABLE: u16 = u16::MAX;
const CONFLICT: u16 = u16::MAX - 1;

#[derive(Debug, thiserror::Error)]
pub enum ReplyError {
    #[error("the script's reply is cut short")]
    Short(#[from] TryGetError),
    #[error("the script's verdict does not follow from the state it read")]
    Disagrees,
}

/// What the reply says of one step.
struct StepReply {
    admitted: u16,
    /// Where among the meters its reports start.
    first_report: usize,
    /// The same, among the adaptive limits.
    first_limit: usize,
    conflict: Option<Box<Conflict>>,
}

impl Batch {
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
            let (mut admitted, mut conflict) = (reply.try_get_u16_le()?, None);
            if let (Step::Call { recorded: Some(recorded), .. }, CONFLICT) = (step, admitted) {
                conflict = self.records.read_conflict(recorded.call, &mut reply)?.map(Box::new);
                admitted = if conflict.is_some() { CONFLICT } else { UNREADABLE };
            }
            steps.push(StepReply {
                admitted,
                first_report: meters.len(),
                first_limit: limits.len(),
                conflict,
            });
            let (Step::Call { pooled, .. }, false) = (step, admitted >= CONFLICT) else {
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
        for (asked, &step) in calls.zip(&self.step_of) {
            let with_tenants = pools::with_tenants(asked);
            let call = with_tenants.as_deref().unwrap_or(asked);
            let mut budgets: SmallVec<[usize; 4]> = keys.by_ref().take(call.items.len()).collect();
            let (form, step) = (&self.steps[step], &mut steps[step]);
            if step.admitted == UNREADABLE {
                answers.push(Err(Cause::Unreadable.not_run()));
                continue;
            }
            if let Some(conflict) = step.conflict.take() {
                answers.push(Ok(Verdict::of_conflict(asked, *conflict)));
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
            answers.push(Ok(Verdict { allowed, conflict: None, outcomes: outcomes.collect() }));
        }
        Ok(answers)
    }

    fn reports_of(&self, step: &Step) -> usize {
        let Step::Call { parts, .. } = step else { return 0 };
        self.parts[parts.clone()].iter().filter(|part| self.keys[part.key].kind.is_large()).count()
    }
}

fn read_report(reply: &mut &[u8]) -> Result<Report, TryGetError> {
    Ok(Report {
        fits: reply.try_get_u8()? == 1,
        used: reply.try_get_f64_le()? as u64,
        fits_at: reply.try_get_f64_le()? as Micros,
        full_at: reply.try_get_f64_le()? as Micros,
    })
}
