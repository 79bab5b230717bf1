//! Works out a batch's answers from the script's reply.
//!
//! The script only returns verdicts and updates state. It also returns the states as it found them, and the
//! same calls are decided again here to get remaining units and retry times. That takes work off Redis's
//! single thread, and checks every verdict a second time.
//!
//! The reply has the time, each budget's stored bytes, and then for each step the number of calls admitted
//! (`u16`). Each such number is followed by a report on each of the call's large states, and by what its
//! features return. After a record conflict it is followed instead by the data that `records.rs` reads.

use bytes::{Buf, TryGetError};
use smallvec::SmallVec;

use super::{Batch, CallStep, Step};
use crate::{
    algorithm::{self, AnyState, Cycle, Meter, Report},
    features,
    store::{Basis, Call, Cause, Failure, Outcome, Verdict},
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

/// Decides a batch's calls again, one at a time.
struct Replay<'a> {
    /// The part of the reply that has not been read.
    reply: &'a [u8],
    now: Micros,
    /// One meter for each budget, and then one for each report read so far.
    meters: Vec<Meter>,
    /// For each step read so far, how many of its admitted calls have yet to be replayed.
    admitted: Vec<u16>,
}

impl Batch {
    /// Returns the answers to `calls`, which must be the calls that were pushed, in the same order.
    pub fn answers<'a>(
        &self,
        calls: impl Iterator<Item = &'a Call>,
        mut reply: &[u8],
    ) -> Result<Vec<Result<Verdict, Failure>>, ReplyError> {
        let now = reply.try_get_f64_le()? as Micros;
        let mut meters = Vec::with_capacity(self.budgets.len());
        for budget in self.budgets.values() {
            meters.push(Meter::open(AnyState::read(budget.kind, &mut reply)?, budget.cycle, now));
        }
        let mut replay =
            Replay { reply, now, meters, admitted: Vec::with_capacity(self.steps.len()) };

        let mut all_budgets = self.budget_of.iter().copied();
        let mut answers = Vec::with_capacity(self.step_of.len());
        for (asked, &step) in calls.zip(&self.step_of) {
            let expanded = features::expand(asked);
            let call = expanded.as_deref().unwrap_or(asked);
            let budgets = all_budgets.by_ref().take(call.items.len()).collect();
            if step == replay.admitted.len() {
                replay.admitted.push(replay.reply.try_get_u16_le()?);
            }
            answers.push(match (replay.admitted[step], &self.steps[step]) {
                (CONFLICT, Step::Call(CallStep { recorded: Some(recorded), .. })) => {
                    let conflict = self.records.read_conflict(recorded.call, &mut replay.reply)?;
                    conflict
                        .map(|conflict| Verdict::of_conflict(asked, conflict))
                        .ok_or(Cause::Unreadable.not_run())
                }
                (UNREADABLE, _) => Err(Cause::Unreadable.not_run()),
                _ => Ok(replay.decide(call, budgets, step)?),
            });
        }
        Ok(answers)
    }
}

impl Replay<'_> {
    /// Replays a call, given after [`features::expand`]. `budgets` has each item's position in `meters`.
    fn decide(
        &mut self,
        call: &Call,
        mut budgets: SmallVec<[usize; 4]>,
        step: usize,
    ) -> Result<Verdict, ReplyError> {
        for (item, budget) in call.items.iter().zip(&mut budgets) {
            if item.params().kind.is_large() {
                let report = AnyState::Reported(read_report(&mut self.reply)?);
                *budget = self.meters.len();
                self.meters.push(Meter::open(report, Cycle::default(), self.now));
            }
        }
        let (allowed, readings) = if call.has_features() {
            let mut state = features::read_state(call, &mut self.reply)?;
            features::decide(call, &budgets, &mut self.meters, &mut state)
        } else {
            let checks = call.items.iter().map(|item| &item.check).zip(budgets.iter().copied());
            algorithm::decide(checks, &mut self.meters, call.vetoed)
        };
        if allowed != (self.admitted[step] > 0) {
            return Err(ReplyError::Disagrees);
        }
        self.admitted[step] -= u16::from(allowed);
        let mut outcomes = Vec::with_capacity(call.items.len());
        outcomes.extend(features::original_items(call).map(|at| Outcome {
            reading: readings[at],
            basis: Basis::Store(Some(self.meters[budgets[at]].clone())),
        }));
        Ok(Verdict { allowed, conflict: None, outcomes })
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
