//! Packs calls for the script, and works out their answers from its reply.
//!
//! The script only gives verdicts and updates state. It returns the states as it found them, and
//! the same calls are decided again here to get remainders and retry times: that work is spread
//! over every replica's cores instead of landing on Redis's one thread.
//!
//! Numbers are little-endian, and count from 1.
//! - `ARGV[1]`: the distinct terms.
//! - `ARGV[2]`: steps of four `u16`.
//!   - `(SWEEP, key, terms, n)`: a one-check call for each of `n` keys in a row, used nowhere else.
//!   - `(RUN, key, terms, n)`: `n` identical one-check calls.
//!   - `(CALL, 1 if vetoed, 0, n)`: one call, whose `n` checks follow as `(key, terms, quota)`.
//! - `ARGV[3]`: for each key that is an alias, its number (`u16`) and its window's end.
//! - The reply: the moment, each key's stored bytes, then a `u16` of calls admitted for each step
//!   (for each key of a sweep), followed by a report on each of its large states.

use std::ops::Range;

use bytes::{Buf, BufMut, TryGetError};
use foldhash::{HashMap, fast::RandomState};
use indexmap::{IndexMap, IndexSet};
use redis::Cmd;
use smallvec::SmallVec;

use super::keys::KeyFormat;
use crate::{
    algorithm::{
        self, Action, Bucket, Check, Cycle, FixedWindow, Kind, Meter, Report, SlidingCounter,
        State, Terms,
    },
    policy::BudgetKey,
    store::{Alias, Call, Failure, Verdict},
    time::Micros,
};

const SWEEP: u16 = 0;
const RUN: u16 = 1;
const CALL: u16 = 2;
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
    keys: IndexMap<BudgetKey, KeyUse, RandomState>,
    terms: IndexSet<Terms, RandomState>,
    /// The checks of the `CALL` steps.
    words: Vec<u16>,
    steps: Vec<Step>,
    aliases: HashMap<BudgetKey, Alias>,
    /// For each call, its step.
    step_of: Vec<usize>,
    /// For each check of each call, its key's place in `keys`.
    slots: Vec<usize>,
}

struct KeyUse {
    kind: Kind,
    cycle: Cycle,
    /// The key's latest step, if that is a run, which an identical call may join.
    open_run: Option<usize>,
    checks: usize,
}

struct Step {
    head: [u16; 4],
    words: Range<usize>,
    reports: usize,
}

impl Batch {
    pub fn push(&mut self, call: &Call) {
        let aliases = call.keys.iter().zip(&call.aliases);
        self.aliases.extend(aliases.filter_map(|(key, alias)| Some((*key, alias.clone()?))));
        match (&*call.checks, &*call.keys) {
            ([check], [key]) if !call.vetoed && can_run(check) => {
                self.push_to_run(key, &check.terms)
            }
            _ => self.push_alone(call),
        }
    }

    fn push_to_run(&mut self, key: &BudgetKey, terms: &Terms) {
        let (slot, [key, terms]) = self.number(key, terms);
        match self.keys[slot].open_run.filter(|&step| self.steps[step].head[2] == terms) {
            Some(step) => {
                self.steps[step].head[3] += 1;
                self.step_of.push(step);
            }
            None => {
                self.keys[slot].open_run = Some(self.steps.len());
                self.add_step(Step { head: [RUN, key, terms, 1], words: 0..0, reports: 0 });
            }
        }
    }

    fn push_alone(&mut self, call: &Call) {
        let start = self.words.len();
        for (key, check) in call.keys.iter().zip(&call.checks) {
            let (slot, [key, terms]) = self.number(key, &check.terms);
            self.keys[slot].open_run = None;
            self.words.extend([key, terms, check.quota.map_or(0, u16::from)]);
        }
        self.add_step(Step {
            head: [CALL, call.vetoed.into(), 0, call.checks.len() as u16],
            words: start..self.words.len(),
            reports: call.checks.iter().filter(|check| check.terms.kind.is_large()).count(),
        });
    }

    fn add_step(&mut self, step: Step) {
        self.step_of.push(self.steps.len());
        self.steps.push(step);
    }

    /// Only the whole batch shows which keys are used once, so sweeps are formed here.
    fn step_words(&self) -> Vec<u16> {
        let (mut words, mut sweep) = (Vec::with_capacity(4 + self.words.len()), None::<usize>);
        for step in &self.steps {
            let [form, key, terms, _] = step.head;
            if form != RUN || self.keys[usize::from(key) - 1].checks > 1 {
                words.extend(step.head.iter().chain(&self.words[step.words.clone()]));
                sweep = None;
            } else if let Some(at) = sweep.filter(|&at| words[at + 2] == terms) {
                words[at + 3] += 1;
            } else {
                sweep = Some(words.len());
                words.extend([SWEEP, key, terms, 1]);
            }
        }
        words
    }

    /// The key's slot, and the script's numbers for the key and the terms.
    fn number(&mut self, key: &BudgetKey, terms: &Terms) -> (usize, [u16; 2]) {
        let entry = self.keys.entry(*key);
        let slot = entry.index();
        let unused = KeyUse { kind: terms.kind, cycle: terms.cycle(), open_run: None, checks: 0 };
        entry.or_insert(unused).checks += 1;
        self.slots.push(slot);
        (slot, [slot as u16 + 1, self.terms.insert_full(*terms).0 as u16 + 1])
    }

    /// Appends the key count, the keys and the arguments to an `EVAL` or `EVALSHA`.
    pub fn write(&self, format: &KeyFormat, command: &mut Cmd) {
        command.arg(self.keys.len());
        let (mut name, mut aliases) = (String::new(), Vec::new());
        for (number, key) in (1..).zip(self.keys.keys()) {
            if let Some(alias) = self.aliases.get(key) {
                command.arg(&alias.name[..]);
                aliases.put_u16_le(number);
                aliases.put_f64_le(alias.end as f64);
            } else {
                format.write(key, &mut name);
                command.arg(&name);
            }
        }
        let mut packed = Vec::new();
        for terms in &self.terms {
            packed.extend([terms.kind as u8, terms.action as u8, terms.shadow.into()]);
            let Terms { period, rate, capacity, slack, need, cost, ceiling, mark, edges, .. } =
                *terms;
            for number in
                [period, rate, capacity, slack, need, cost, ceiling, mark].into_iter().chain(edges)
            {
                packed.put_f64_le(number as f64);
            }
        }
        command.arg(&packed);
        packed.clear();
        packed.extend(self.step_words().into_iter().flat_map(u16::to_le_bytes));
        command.arg(&packed).arg(&aliases);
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
            meters.push(Meter::open(read_state(key.kind, &mut reply)?, key.cycle, now));
        }

        // For each step: the calls admitted, and where in `meters` its reports are.
        let mut outcomes = Vec::with_capacity(self.steps.len());
        for step in &self.steps {
            let admitted = reply.try_get_u16_le()?;
            outcomes.push((admitted, meters.len()));
            for _ in 0..if admitted == UNREADABLE { 0 } else { step.reports } {
                meters.push(Meter::open(
                    State::Reported(read_report(&mut reply)?),
                    Cycle::default(),
                    now,
                ));
            }
        }

        let mut all_slots = self.slots.iter().copied();
        let mut answers = Vec::with_capacity(self.step_of.len());
        for (call, &step) in calls.zip(&self.step_of) {
            let mut slots: SmallVec<[usize; 4]> =
                all_slots.by_ref().take(call.keys.len()).collect();
            let (admitted, first_report) = &mut outcomes[step];
            if *admitted == UNREADABLE {
                answers.push(Err(Failure::Unreadable));
                continue;
            }
            let reports = slots.iter_mut().filter(|slot| self.keys[**slot].kind.is_large());
            reports.zip(*first_report..).for_each(|(slot, report)| *slot = report);

            let (allowed, readings) =
                algorithm::decide(&call.checks, &slots, &mut meters, call.vetoed);
            if allowed != (*admitted > 0) {
                return Err(ReplyError::Disagrees);
            }
            *admitted = admitted.saturating_sub(1);
            let left = slots.iter().filter(|_| !allowed).map(|&slot| meters[slot].clone());
            answers.push(Ok(Verdict { allowed, readings, meters: left.collect() }));
        }
        Ok(answers)
    }
}

fn can_run(check: &Check) -> bool {
    let terms = &check.terms;
    terms.action != Action::Refund && !terms.shadow && !terms.kind.is_large()
}

/// Reads the stored form that the Lua file of the same name writes.
fn read_state(kind: Kind, reply: &mut &[u8]) -> Result<State, TryGetError> {
    let mut next = |width| reply.try_get_uint_le(width);
    Ok(match kind {
        Kind::FixedWindow => State::FixedWindow(FixedWindow { end: next(7)?, used: next(7)? }),
        Kind::SlidingCounter => State::SlidingCounter(SlidingCounter {
            end: next(7)?,
            previous: next(7)?,
            current: next(7)?,
        }),
        Kind::Bucket => State::Bucket(Bucket {
            spent: next(7)?,
            credit: next(6)?,
            at: next(7)?,
            rate: next(5)?,
        }),
        Kind::SlidingLog | Kind::Concurrency => State::untouched(kind),
    })
}

fn read_report(reply: &mut &[u8]) -> Result<Report, TryGetError> {
    Ok(Report {
        fits: reply.try_get_u8()? == 1,
        used: reply.try_get_f64_le()? as u64,
        fits_at: reply.try_get_f64_le()? as Micros,
        full_at: reply.try_get_f64_le()? as Micros,
    })
}
