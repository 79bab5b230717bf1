//! Makes a call all or nothing when its budgets lie in several partitions or stores.
//!
//! It looks at every budget, then charges, and gives back if it loses a race. So it never admits too
//! many, and a call that is denied on sight takes nothing from anyone.

use std::{hash::Hash, sync::Arc};

use futures_util::future::join_all;
use indexmap::IndexMap;
use tokio::time::timeout_at;

use super::{
    arrears::Arrears,
    failures::{FailureAnswers, MustSplit},
};
use crate::{
    algorithm::{Action, Terms, Wait},
    store::{Basis, Call, Item, Outcome, StoreId, Verdict},
    time::{self, Instant},
};

/// Items that one store operation can decide, by their positions in the call.
type Part = Vec<usize>;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Applies refunds and `charge: always`, and nothing else.
    Look,
    Charge,
}

pub struct Commit {
    next: Arc<FailureAnswers>,
    arrears: Arc<Arrears>,
}

impl Commit {
    pub fn new(next: Arc<FailureAnswers>, arrears: Arc<Arrears>) -> Self {
        Self { next, arrears }
    }

    pub async fn decide(&self, call: &Arc<Call>, deadline: Option<Instant>) -> Verdict {
        let is_whole = match &call.items[..] {
            [_] | [] => true,
            [first, rest @ ..] => {
                let partition = self.partition_of(first);
                rest.iter().all(|item| self.partition_of(item) == partition)
            }
        };
        if is_whole && let Ok(verdict) = self.next.decide(call, deadline).await {
            return verdict;
        }
        let outcomes = call.items.iter().map(|_| Outcome::PENDING).collect();
        let verdict = Verdict { allowed: false, outcomes };
        Box::pin(Transaction { commit: self, call, deadline, verdict }.run()).await
    }

    fn partition_of(&self, item: &Item) -> (StoreId, u64) {
        (item.place.store, self.arrears.stores.of(item).partition_of(item))
    }
}

struct Transaction<'a> {
    commit: &'a Commit,
    call: &'a Call,
    deadline: Option<Instant>,
    /// The latest outcome of each item.
    verdict: Verdict,
}

impl Transaction<'_> {
    async fn run(mut self) -> Verdict {
        // One part that hangs must leave the others time to be charged.
        let now = time::now();
        let halfway = self.deadline.map(|end| now + (end - now) / 2);
        self.ask(Phase::Look, self.parts(|_| true), halfway).await;
        if self.verdict.admits(self.call) && !self.call.is_abandoned() {
            self.verdict.allowed = self.charge().await;
        }
        for outcome in &mut self.verdict.outcomes {
            if self.verdict.allowed && outcome.reading.fits {
                outcome.reading.retry = Wait::NONE;
            }
        }
        self.verdict
    }

    /// The tightest part goes first and alone: a crowd that saw the same last unit is then thinned
    /// out before it touches the budgets that others share. Those that gave no verdict go last.
    async fn charge(&mut self) -> bool {
        let seen = self.verdict.outcomes.clone();
        let parts = self.parts(|index| self.is_conditional(index) && seen[index].reading.fits);
        let (mut sound, failing): (Vec<_>, Vec<_>) =
            parts.into_iter().partition(|part| seen[part[0]].degraded().is_none());
        let calls_left = |&index: &usize| match self.call.items[index].terms() {
            terms if terms.shadow => u64::MAX,
            terms => seen[index].reading.remaining / terms.need.max(1),
        };
        sound.sort_by_cached_key(|part| part.iter().map(calls_left).min());
        let rest = sound.split_off(sound.len().min(1));
        // Those have had their timeout already.
        let failing_deadline = self.deadline.or(Some(time::now()));
        let stages = [(sound, self.deadline), (rest, self.deadline), (failing, failing_deadline)];
        for (parts, deadline) in stages {
            self.ask(Phase::Charge, parts, deadline).await;
            if !self.verdict.admits(self.call) {
                self.give_back(&seen).await;
                return false;
            }
        }
        true
    }

    /// Undoes the charges, and leaves each such item with the outcome that it had when `seen`.
    async fn give_back(&mut self, seen: &[Outcome]) {
        let mut refunds = Vec::new();
        for (index, item) in self.call.items.iter().enumerate() {
            let is_conditional = self.is_conditional(index);
            let outcome = &mut self.verdict.outcomes[index];
            if is_conditional && outcome.reading.fits {
                let undo = |charge: Item| self.commit.arrears.amend(charge.given_back());
                refunds.extend(outcome.charges(item).map(undo));
                *outcome = seen[index].clone();
            }
            // The budgets are no longer as any one look found them, so the denial is not cached.
            if let Basis::Store(meter) = &mut outcome.basis {
                *meter = None;
            }
        }
        match self.deadline {
            Some(deadline) => drop(timeout_at(deadline, join_all(refunds)).await),
            None => drop(join_all(refunds).await),
        }
    }

    fn is_conditional(&self, index: usize) -> bool {
        let action = self.call.items[index].terms().action;
        matches!(action, Action::ChargeAdmitted | Action::ChargeOverrun)
    }

    fn parts(&self, wanted: impl Fn(usize) -> bool) -> Vec<Part> {
        let wanted = (0..self.call.items.len()).filter(|&index| wanted(index));
        group_by(wanted, |index| self.commit.partition_of(&self.call.items[index]))
    }

    async fn ask(&mut self, phase: Phase, mut parts: Vec<Part>, deadline: Option<Instant>) {
        while !parts.is_empty() {
            let calls: Vec<_> = parts.iter().map(|part| self.call_for(phase, part)).collect();
            let answers =
                join_all(calls.iter().map(|call| self.commit.next.decide(call, deadline)));
            for (part, answer) in std::mem::take(&mut parts).into_iter().zip(answers.await) {
                match answer {
                    Ok(verdict) => {
                        for (index, outcome) in part.into_iter().zip(verdict.outcomes) {
                            self.verdict.outcomes[index] = outcome;
                        }
                    }
                    Err(MustSplit) => {
                        parts.extend(group_by(part.into_iter(), |index| self.call.items[index].key))
                    }
                }
            }
        }
    }

    fn call_for(&self, phase: Phase, part: &[usize]) -> Arc<Call> {
        // As shadows, so that each is charged if it fits and the whole is judged here.
        let shadow = |item: &Item| item.with_terms(Terms { shadow: true, ..*item.terms() });
        let mut call = Call::of(part.iter().map(|&index| shadow(&self.call.items[index])));
        call.vetoed = phase == Phase::Look;
        Arc::new(call)
    }
}

fn group_by<K: Hash + Eq>(
    indices: impl Iterator<Item = usize>,
    key: impl Fn(usize) -> K,
) -> Vec<Part> {
    let mut groups = IndexMap::<K, Part>::new();
    indices.for_each(|index| groups.entry(key(index)).or_default().push(index));
    groups.into_values().collect()
}
