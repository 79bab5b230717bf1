//! Makes a call all or nothing when its budgets lie in several partitions or stores, or are too many for a
//! store to decide at once.
//!
//! It first looks at every budget without charging it, then charges, and refunds if another call took the
//! room in between. So it never admits too many, and a call denied at the first look uses up no room.

use std::{hash::Hash, sync::Arc};

use futures_util::future::join_all;
use indexmap::IndexMap;
use tokio::time::timeout_at;

use super::{
    failures::{FailureAnswers, MustSplit},
    pending_writes::PendingWrites,
};
use crate::{
    algorithm::{Action, Wait},
    store::{Basis, Call, Cause, Item, MAX_WEIGHT, Outcome, Progress, StoreId, Verdict},
    time::{self, Instant},
};

/// The most weight of a large call that is sent at once, so that other calls get their turns in between.
const WAVE_WEIGHT: usize = 128;

/// A budget with room for this many calls can be charged early, since a charge that is later refunded is
/// unlikely to deny anyone else.
const ROOMY: u64 = 4096;

/// Items that one store operation can decide, by their positions in the call.
type Part = Vec<usize>;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Checks that the items fit. It also applies blocks and, for items without a record, refunds and
    /// `charge: always`.
    Look,
    Charge,
    /// In a denied call, applies the refunds and `charge: always` of the items that have a record.
    Deny,
}

pub struct Commit {
    next: Arc<FailureAnswers>,
    pending_writes: Arc<PendingWrites>,
}

impl Commit {
    pub fn new(next: Arc<FailureAnswers>, pending_writes: Arc<PendingWrites>) -> Self {
        Self { next, pending_writes }
    }

    pub async fn decide(&self, call: &Arc<Call>, deadline: Option<Instant>) -> Verdict {
        let is_whole = match &call.items[..] {
            [_] | [] => true,
            [first, rest @ ..] => {
                let partition = self.partition_of(first);
                rest.iter().all(|item| self.partition_of(item) == partition)
                    && call.items.iter().map(|item| self.weight(item)).sum::<usize>() <= MAX_WEIGHT
            }
        };
        if is_whole && let Ok(verdict) = self.next.decide(call, deadline).await {
            return verdict;
        }
        let outcomes = call.items.iter().map(|_| Outcome::PENDING).collect();
        let verdict = Verdict { allowed: false, conflict: None, outcomes };
        let is_unsent = call.items.iter().map(|item| item.record.is_some()).collect();
        Box::pin(Transaction { commit: self, call, deadline, verdict, is_unsent }.run()).await
    }

    fn weight(&self, item: &Item) -> usize {
        self.pending_writes.stores.of(item).timeout().map_or(0, |_| item.weight())
    }

    fn partition_of(&self, item: &Item) -> (StoreId, u64) {
        (item.place.store, self.pending_writes.stores.of(item).partition_of(item))
    }
}

struct Transaction<'a> {
    commit: &'a Commit,
    call: &'a Call,
    deadline: Option<Instant>,
    /// The latest outcome of each item.
    verdict: Verdict,
    /// For each item, whether it has a record and its cost has not been sent to the store yet.
    is_unsent: Vec<bool>,
}

impl Transaction<'_> {
    async fn run(mut self) -> Verdict {
        self.ask(Phase::Look, self.parts(|_| true), self.halfway()).await;
        if self.admits() && !self.call.is_abandoned() {
            self.verdict.allowed = self.charge().await;
        }
        if !self.verdict.allowed && self.verdict.conflict.is_none() {
            let is_due = self.by_record(|index| {
                self.is_unsent[index] && self.call.items[index].params().is_unconditional()
            });
            self.ask(Phase::Deny, self.parts(|index| is_due[index]), self.deadline).await;
        }
        for outcome in &mut self.verdict.outcomes {
            if self.verdict.allowed && outcome.reading.fits {
                outcome.reading.retry = Wait::NONE;
            }
        }
        self.verdict
    }

    /// A deadline halfway to the caller's, so that a part that hangs leaves time to charge the others.
    fn halfway(&self) -> Option<Instant> {
        self.deadline.map(|end| end - (end - time::now()) / 2)
    }

    /// For each item, whether `test` holds for it or for another item that shares its record.
    fn by_record(&self, test: impl Fn(usize) -> bool) -> Vec<bool> {
        let mut results: Vec<_> = (0..self.call.items.len()).map(test).collect();
        for (_, positions) in self.call.records() {
            let any = positions.iter().any(|&index| results[index]);
            positions.into_iter().for_each(|index| results[index] = any);
        }
        results
    }

    fn admits(&self) -> bool {
        self.verdict.conflict.is_none() && self.verdict.admits(self.call)
    }

    /// Charges the parts in stages, and returns whether the call is admitted.
    ///
    /// The part with the least room goes first, along with the roomy ones, so that calls racing for its last
    /// unit lose before they touch other nearly spent budgets. Then come the other parts that answered, the
    /// parts whose stores failed, and last the record that shows that the call was admitted.
    async fn charge(&mut self) -> bool {
        let seen = self.verdict.outcomes.clone();
        let failure = |index: usize| seen[index].degraded().map(|degraded| degraded.failure);
        let record = |index: usize| self.call.items[index].record.as_ref();
        let last_of = |index: usize| record(index).filter(|record| record.goes_last);
        // A budget's items are charged together.
        let last_budgets: Vec<_> = (0..seen.len())
            .filter(|&index| last_of(index).is_some())
            .map(|index| self.call.items[index].budget())
            .collect();
        let is_wanted = |index: usize| {
            record(index).is_some() || self.is_conditional(index) && seen[index].reading.fits
        };
        let goes_last = |index: usize| last_budgets.contains(&self.call.items[index].budget());
        let is_due = |index: usize| is_wanted(index) && !goes_last(index);
        let last = self.parts(|index| is_wanted(index) && goes_last(index));
        let has_failed = self.by_record(|index| failure(index).is_some());
        let mut healthy = self.parts(|index| is_due(index) && !has_failed[index]);
        let failing = self.parts(|index| is_due(index) && has_failed[index]);
        let calls_left = |&index: &usize| match self.call.items[index].params() {
            params if params.shadow => u64::MAX,
            params => seen[index].reading.remaining / params.need.max(1),
        };
        let room = |part: &Part| part.iter().map(calls_left).min();
        healthy.sort_by_cached_key(room);
        let rest =
            healthy.extract_if(healthy.len().min(1).., |part| room(part) < Some(ROOMY)).collect();
        // Do not wait a second time for a store that has already left a request unanswered.
        let was_silent = |parts: &[Part]| {
            parts
                .iter()
                .flatten()
                .filter_map(|&index| failure(index))
                .any(|failure| failure.in_doubt)
        };
        let stages = [healthy, rest, failing, last].map(|parts| (was_silent(&parts), parts));
        let is_last_apart = !stages[3].1.is_empty();
        for (number, (was_silent, parts)) in stages.into_iter().enumerate() {
            let is_before_last = is_last_apart && number < 3;
            let deadline = match self.deadline {
                None if was_silent => Some(time::now()),
                _ if was_silent && is_before_last => Some(time::now()),
                _ if is_before_last => self.halfway(),
                deadline => deadline,
            };
            self.ask(Phase::Charge, parts, deadline).await;
            if !self.admits() {
                self.refund_charges(&seen).await;
                return false;
            }
        }
        true
    }

    /// Refunds the charges made so far, and restores those items' outcomes from `seen`. Charges that a store
    /// has written to a record are refunded through that record instead.
    async fn refund_charges(&mut self, seen: &[Outcome]) {
        let mut refunds = Vec::new();
        for (index, item) in self.call.items.iter().enumerate() {
            let is_conditional = self.is_conditional(index);
            let outcome = &mut self.verdict.outcomes[index];
            if is_conditional && outcome.reading.fits {
                let needs_direct_refund =
                    |charge: &Item| item.record.is_none() || charge.place.store == StoreId::LOCAL;
                refunds.extend(
                    outcome
                        .charges(item)
                        .filter(needs_direct_refund)
                        .map(|charge| charge.to_refund()),
                );
                *outcome = seen[index].clone();
            }
            // The meters are not a consistent snapshot, so drop them to keep the denial out of the cache.
            if let Basis::Store(meter) = &mut outcome.basis {
                *meter = None;
            }
        }
        let refunding = self.commit.pending_writes.send_all(refunds);
        match self.deadline {
            Some(deadline) => drop(timeout_at(deadline, refunding).await),
            None => drop(refunding.await),
        }
    }

    fn is_conditional(&self, index: usize) -> bool {
        let action = self.call.items[index].params().action;
        matches!(action, Action::ChargeAdmitted | Action::ChargeOverrun)
    }

    fn parts(&self, wanted: impl Fn(usize) -> bool) -> Vec<Part> {
        let wanted = (0..self.call.items.len()).filter(|&index| wanted(index));
        let partitions =
            group_by(wanted, |index| self.commit.partition_of(&self.call.items[index]));
        let cut_to_size = |partition: Part| {
            if self.weight(&partition) <= WAVE_WEIGHT {
                return vec![partition];
            }
            self.waves(self.call.split(partition.into_iter()))
                .iter()
                .map(|wave| wave.concat())
                .collect()
        };
        partitions.into_iter().flat_map(cut_to_size).collect()
    }

    fn weight(&self, part: &[usize]) -> usize {
        part.iter().map(|&index| self.commit.weight(&self.call.items[index])).sum()
    }

    fn waves(&self, parts: Vec<Part>) -> Vec<Vec<Part>> {
        let (mut waves, mut room) = (Vec::<Vec<Part>>::new(), 0);
        for part in parts {
            let weight = self.weight(&part);
            match waves.last_mut().filter(|_| weight <= room) {
                Some(wave) => wave.push(part),
                None => {
                    waves.push(vec![part]);
                    room = WAVE_WEIGHT;
                }
            }
            room = room.saturating_sub(weight);
        }
        waves
    }

    async fn ask(&mut self, phase: Phase, parts: Vec<Part>, deadline: Option<Instant>) {
        for (number, wave) in self.waves(parts).into_iter().enumerate() {
            if number == 0 || deadline.is_none_or(|deadline| time::now() < deadline) {
                self.ask_together(phase, wave, deadline).await;
                continue;
            }
            // The deadline has passed. Sending the remaining waves now would only delay other calls.
            for part in wave {
                let call = self.call_for(phase, &part);
                let verdict = self.commit.next.answer_failed(&call, Cause::Overloaded.not_run());
                self.note(phase, part, verdict);
            }
            tokio::task::yield_now().await;
        }
    }

    async fn ask_together(
        &mut self,
        phase: Phase,
        mut parts: Vec<Part>,
        deadline: Option<Instant>,
    ) {
        while !parts.is_empty() {
            let calls: Vec<_> = parts.iter().map(|part| self.call_for(phase, part)).collect();
            let answers =
                join_all(calls.iter().map(|call| self.commit.next.decide(call, deadline)));
            let asked = std::mem::take(&mut parts).into_iter().zip(&calls);
            for ((part, call), answer) in asked.zip(answers.await) {
                match answer {
                    Ok(verdict) => self.note(phase, part, verdict),
                    Err(MustSplit) => {
                        let groups = call.split(0..part.len()).into_iter();
                        parts
                            .extend(groups.map(|group| group.iter().map(|&at| part[at]).collect()));
                    }
                }
            }
        }
    }

    fn note(&mut self, phase: Phase, part: Part, verdict: Verdict) {
        let was_free = phase == Phase::Look && self.is_plain(&part);
        if let Some(conflict) = verdict.conflict {
            return self.verdict.conflict.get_or_insert_default().found.extend(conflict.found);
        }
        for (index, mut outcome) in part.into_iter().zip(verdict.outcomes) {
            let record = self.call.items[index].record.as_ref();
            if let Some(record) = record.filter(|_| phase == Phase::Charge) {
                // If a part was admitted without its store, its record is written only if the whole call is
                // admitted.
                self.is_unsent[index] =
                    verdict.allowed && record.progress.get() == Progress::NotWritten;
            }
            if was_free || phase == Phase::Look && record.is_some() {
                (outcome.reading.charged, outcome.reading.charge_position) = (false, None);
            }
            self.verdict.outcomes[index] = outcome;
        }
    }

    /// Whether the part can be looked at with a zero-cost call, which is the cheapest for a store to decide.
    fn is_plain(&self, part: &[usize]) -> bool {
        let is_plain = |item: &Item| {
            item.params().action == Action::ChargeAdmitted && !item.features.writes_when_free()
        };
        part.iter().all(|&index| is_plain(&self.call.items[index]))
    }

    fn call_for(&self, phase: Phase, part: &[usize]) -> Arc<Call> {
        let is_free = phase == Phase::Look && self.is_plain(part);
        let asked = |&index: &usize| {
            let item = &self.call.items[index];
            let mut params = *item.params();
            // Only the whole call shows whether a quota denies it, so a quota item must not deny its part.
            params.shadow |= item.check.quota.is_some();
            let mut record = item.record.clone();
            if is_free || phase == Phase::Look && record.is_some() {
                params.cost = 0;
                record =
                    record.filter(|record| record.may_exist).map(|record| record.as_read_only());
            }
            Item { features: item.features.clone(), record, ..item.with_params(params) }
        };
        let mut call = Call::of(part.iter().map(asked));
        call.vetoed = phase != Phase::Charge && !is_free;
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
