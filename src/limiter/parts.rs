//! Decides a call that no single store operation can: its budgets lie in several slots of a
//! cluster, or the store has failed for some or all of them.
//!
//! It looks at every budget, then charges, and gives back if it loses a race. So it never admits too
//! many, and a call that is denied on sight takes nothing from anyone.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use futures_util::future::join_all;
use indexmap::IndexMap;

use super::{Applied, Limiter};
use crate::{
    algorithm::{self, Action, Meter, Reading, Readings, Terms, Wait},
    policy::FailureAnswer,
    store::{Call, Failure, Verdict},
    time::{Instant, SECOND},
};

/// Nobody knows when the store will be back.
const CLOSED: Reading = Reading { fits: false, retry: Wait::For(SECOND), ..Reading::FITS };

/// Some of the call's checks, by position.
type Part = Vec<usize>;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Applies refunds and `charge: always`, and nothing else.
    Look,
    Charge,
    GiveBack,
}

/// Who judges a check.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Judge {
    Store,
    Local,
    /// Its failure answer is given.
    Nobody,
}

pub struct Parts<'a, 'r> {
    limiter: &'a Limiter,
    call: &'a Arc<Call>,
    limits: Vec<&'a mut Applied<'r>>,
    deadline: Option<Instant>,
    judges: Vec<Judge>,
    readings: Readings,
    meters: Vec<Option<Meter>>,
    failure: Option<Failure>,
    wants_error: bool,
}

impl<'a, 'r> Parts<'a, 'r> {
    pub fn new(
        limiter: &'a Limiter,
        call: &'a Arc<Call>,
        limits: Vec<&'a mut Applied<'r>>,
        deadline: Option<Instant>,
    ) -> Self {
        let count = call.checks.len();
        Self {
            limiter,
            call,
            limits,
            deadline,
            judges: vec![Judge::Store; count],
            readings: Readings::from_elem(Reading::FITS, count),
            meters: vec![None; count],
            failure: None,
            wants_error: false,
        }
    }

    /// `failure` is how the call fared as a whole, if it was tried so.
    pub async fn decide(mut self, failure: Option<Failure>) -> (Verdict, Result<(), Failure>) {
        let all: Part = (0..self.readings.len()).collect();
        let parts = match failure {
            Some(failure) => self.reassign(all, failure),
            None => self.split(|_| true),
        };
        self.run(Phase::Look, parts).await;
        if self.admits() {
            self.charge().await;
        }

        let (allowed, shared) = (self.admits(), &self.limiter.shared);
        for (index, reading) in self.readings.iter_mut().enumerate() {
            self.limits[index].degraded = self.judges[index] != Judge::Store;
            if self.limits[index].degraded && reading.retry != Wait::NONE {
                reading.retry = CLOSED.retry;
            } else if allowed && reading.fits {
                reading.retry = Wait::NONE;
            }
        }
        self.failure.inspect(|failure| shared.metrics.store.failures[failure.cause()].increment(1));
        // A denial stands: an error would let Envoy admit what a `closed` limit refuses.
        let error = self.failure.filter(|_| self.wants_error && allowed && !shared.settings.shadow);
        let meters = self.meters.into_iter().collect::<Option<_>>().filter(|_| !allowed);
        let verdict =
            Verdict { allowed, readings: self.readings, meters: meters.unwrap_or_default() };
        (verdict, error.map_or(Ok(()), Err))
    }

    /// The tightest part goes first and alone: a crowd that saw the same last unit is then thinned
    /// out before it touches the budgets that others share.
    async fn charge(&mut self) {
        self.meters.fill(None);
        let conditional = |index: usize| {
            matches!(
                self.call.checks[index].terms.action,
                Action::ChargeAdmitted | Action::ChargeOverrun
            )
        };
        let mut parts = self.split(|index| conditional(index) && self.readings[index].fits);
        let room = |&index: &usize| match &self.call.checks[index].terms {
            terms if terms.shadow => u64::MAX,
            terms => self.readings[index].remaining / terms.need.max(1),
        };
        parts.sort_by_cached_key(|part| part.iter().map(room).min());
        let rest = parts.split_off(parts.len().min(1));
        for parts in [parts, rest] {
            self.run(Phase::Charge, parts).await;
            if !self.admits() {
                let charged = self.split(|index| {
                    conditional(index) && self.readings[index].charged && self.readings[index].fits
                });
                return self.run(Phase::GiveBack, charged).await;
            }
        }
    }

    fn admits(&self) -> bool {
        algorithm::admits(self.call.checks.iter().zip(&self.readings))
    }

    /// The wanted checks, in parts that can each be decided at once.
    fn split(&self, wanted: impl Fn(usize) -> bool) -> Vec<Part> {
        let judged = (0..self.judges.len()).filter(|&index| self.judges[index] != Judge::Nobody);
        group_by(judged.filter(|&index| wanted(index)), |index| {
            let key = &self.call.keys[index];
            (self.judges[index] == Judge::Store).then(|| self.limiter.store.group_of(key))
        })
    }

    async fn run(&mut self, phase: Phase, mut parts: Vec<Part>) {
        while !parts.is_empty() {
            let answers = join_all(parts.iter().map(|part| self.ask(phase, part))).await;
            for (part, answer) in std::mem::take(&mut parts).into_iter().zip(answers) {
                match answer {
                    Ok(verdict) => self.take(phase, &part, verdict),
                    Err(failure) if phase == Phase::GiveBack && failure != Failure::Scattered => {}
                    Err(failure) => parts.extend(self.reassign(part, failure)),
                }
            }
        }
    }

    async fn ask(&self, phase: Phase, part: &[usize]) -> Result<Verdict, Failure> {
        let (shared, local) = (&self.limiter.shared, self.judges[part[0]] == Judge::Local);
        let check = |&index: &usize| {
            // As shadows, so that each is charged if it fits and the whole is judged here.
            let mut terms = Terms { shadow: true, ..self.call.checks[index].terms };
            if local {
                terms = terms.shared_by(shared.replicas.load(Relaxed));
            }
            if phase == Phase::GiveBack {
                terms = terms.marked(self.readings[index].mark).giving_back(terms.cost);
            }
            (index, terms)
        };
        let call = Call { vetoed: phase == Phase::Look, ..self.call.part(part.iter().map(check)) };
        match local {
            true => Ok(shared.memory.decide(&call)),
            false => self.limiter.store.decide(&Arc::new(call), self.deadline).await,
        }
    }

    fn take(&mut self, phase: Phase, part: &[usize], verdict: Verdict) {
        for (&index, reading) in part.iter().zip(verdict.readings) {
            self.readings[index] = reading;
            if phase == Phase::GiveBack {
                self.limiter.shared.denials.void(&self.call.keys[index]);
            }
        }
        for (&index, meter) in part.iter().zip(verdict.meters) {
            self.meters[index] = Some(meter);
        }
    }

    /// Finds the checks of a failed part another judge, and gives the parts to ask about again.
    fn reassign(&mut self, part: Part, failure: Failure) -> Vec<Part> {
        if failure == Failure::Scattered {
            let by_key = group_by(part.iter().copied(), |index| self.call.keys[index]);
            if by_key.len() > 1 {
                return by_key;
            }
        }
        self.failure = Some(failure);
        let shared = &self.limiter.shared;
        // Overload is not failure: a flood must not switch a limit off.
        let overloaded = failure == Failure::Overloaded;
        let denied_before = overloaded && shared.denials.still_denies(self.call, &shared.clock);
        let mut local = Part::new();
        for index in part {
            let applied = &self.limits[index];
            let answer =
                match applied.limit.on_store_failure.unwrap_or(shared.settings.on_store_failure) {
                    _ if denied_before => FailureAnswer::Closed,
                    FailureAnswer::Open if overloaded => FailureAnswer::Local,
                    FailureAnswer::Local => FailureAnswer::Local,
                    _ if self.call.checks[index].terms.action == Action::Refund => {
                        FailureAnswer::Open
                    }
                    answer => answer,
                };
            self.wants_error |= answer == FailureAnswer::Error && applied.enforced;
            self.readings[index] =
                if answer == FailureAnswer::Closed { CLOSED } else { Reading::FITS };
            self.judges[index] =
                if answer == FailureAnswer::Local { Judge::Local } else { Judge::Nobody };
            local.extend((answer == FailureAnswer::Local).then_some(index));
        }
        Vec::from_iter((!local.is_empty()).then_some(local))
    }
}

fn group_by<K: std::hash::Hash + Eq>(
    indices: impl Iterator<Item = usize>,
    key: impl Fn(usize) -> K,
) -> Vec<Part> {
    let mut groups = IndexMap::<K, Part>::new();
    indices.for_each(|index| groups.entry(key(index)).or_default().push(index));
    groups.into_values().collect()
}
