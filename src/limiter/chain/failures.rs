//! Answers for a partition that gives no verdict in time, and afterwards makes the store agree with
//! the answer: what was admitted is charged, and what was denied is not.
//!
//! A budget known to be spent or blocked denies. For the rest, each limit's `on_store_failure` decides.

use std::sync::Arc;

use tokio::time::timeout_at;

use super::{pending_writes::PendingWrites, stores::Stores};
use crate::{
    algorithm::{Action, Check, Params, Reading, Wait},
    background::Background,
    features::ItemFeatures,
    policy::{BudgetKey, FailureAnswer},
    store::{Basis, Call, Cause, Degraded, Failure, Item, Outcome, StoreId, Verdict},
    time::{self, Instant, Micros},
};

/// Nothing was charged, and the groups of [`Call::split`] must be asked about one at a time.
pub struct MustSplit;

/// How one item is decided without its store.
#[derive(Clone, Copy, PartialEq)]
enum Fallback {
    Admit,
    /// Admit, and have the caller told of the failure.
    Error,
    Deny(Wait),
    Blocked {
        retry: Wait,
        blocked_for: Micros,
    },
    /// On this replica's share of the limit.
    Local,
}

/// Where a call stands when it is answered without a verdict.
#[derive(Clone, Copy, PartialEq)]
enum StoreState {
    Failed,
    /// The store may yet decide it.
    Late,
}

pub struct FailureAnswers {
    next: Arc<PendingWrites>,
    background: Background,
}

impl FailureAnswers {
    pub fn new(next: Arc<PendingWrites>, background: Background) -> Arc<Self> {
        Arc::new(Self { next, background })
    }

    fn stores(&self) -> &Stores {
        &self.next.stores
    }

    /// For a call of one partition.
    pub async fn decide(
        self: &Arc<Self>,
        call: &Arc<Call>,
        deadline: Option<Instant>,
    ) -> Result<Verdict, MustSplit> {
        if call.items.iter().any(|item| item.handling.lacks_overrides) {
            return Ok(self.answer_failed(call, Cause::Unavailable.not_run()));
        }
        if call.items.iter().all(|item| item.handling.is_too_far) {
            return Ok(self.answer_at_once(call));
        }
        let (first, asked_at) = (&call.items[0], time::now());
        let store = self.stores().of(first);
        let mut pending = self.next.decide(call);
        let answer = match store.timeout().map(|timeout| asked_at + timeout) {
            Some(own) => {
                timeout_at(deadline.map_or(own, |at| at.min(own)), &mut pending).await.ok()
            }
            None => Some((&mut pending).await),
        };
        match answer {
            Some(Ok(verdict)) => Ok(verdict),
            Some(Err(failure))
                if matches!(failure.cause, Cause::Scattered | Cause::Full)
                    && call.split(0..call.items.len()).len() > 1 =>
            {
                Err(MustSplit)
            }
            Some(Err(failure)) => Ok(self.answer_failed(call, failure)),
            None => {
                let given = self.answer(
                    call,
                    store.timeout_cause(first, asked_at).in_doubt(),
                    StoreState::Late,
                );
                self.await_late(call.clone(), given.clone(), pending);
                Ok(given)
            }
        }
    }

    /// Also for a call that has not been sent.
    pub fn answer_failed(&self, call: &Call, failure: Failure) -> Verdict {
        let given = self.answer(call, failure, StoreState::Failed);
        self.reconcile(call, &given, &Err(failure));
        given
    }

    /// The store hears only of what is admitted: a charge that would be given back a round trip
    /// later would meanwhile keep a lease from taking that unit.
    fn answer_at_once(self: &Arc<Self>, call: &Arc<Call>) -> Verdict {
        let given = self.answer(call, Cause::TimedOut.in_doubt(), StoreState::Late);
        if store_charges(&given).next().is_some() {
            self.await_late(call.clone(), given.clone(), self.next.decide(call));
        }
        given
    }

    fn await_late(
        self: &Arc<Self>,
        call: Arc<Call>,
        given: Verdict,
        pending: impl Future<Output = Result<Verdict, Failure>> + Send + 'static,
    ) {
        if !given.admits(&call) {
            call.abandon();
        }
        store_charges(&given).for_each(|charge| self.stores().spent().in_flight(charge));
        let own = self.clone();
        self.background.spawn(async move {
            let answer = pending.await;
            store_charges(&given).for_each(|charge| own.stores().spent().landed(charge));
            own.reconcile(&call, &given, &answer);
        });
    }

    fn answer(&self, call: &Call, failure: Failure, store_state: StoreState) -> Verdict {
        let fallbacks: Vec<_> = call.items.iter().map(|item| self.rule(item, failure)).collect();
        // One call in memory decides them all, so that `local` limits too are all or nothing.
        let stand_ins = call.items.iter().zip(&fallbacks);
        let mut local = Call::of(stand_ins.map(|(item, &fallback)| self.stand_in(item, fallback)));
        local.vetoed = call.vetoed || call.is_abandoned();
        let judged = self.stores().catalog.memory.decide_now(&local);

        let outcomes = call.items.iter().zip(fallbacks).zip(judged.with_items(&local));
        let outcomes = outcomes.map(|((item, fallback), (stand_in, in_memory))| {
            let reading = match fallback {
                Fallback::Admit | Fallback::Error => Reading::FITS,
                Fallback::Deny(retry) => Reading { fits: false, retry, ..Reading::FITS },
                Fallback::Blocked { retry, blocked_for } => {
                    Reading { fits: false, retry, blocked_for, ..Reading::FITS }
                }
                // A share's retry time says nothing of the whole budget's.
                Fallback::Local if in_memory.reading.retry != Wait::NONE => {
                    Reading { retry: Wait::UNKNOWN, ..in_memory.reading }
                }
                Fallback::Local => in_memory.reading,
            };
            // After an error nobody knows whether the caller goes ahead.
            let passes = judged.allowed && fallback != Fallback::Error;
            let is_due = item.params().cost > 0
                && reading.blocked_for == 0
                && !is_excused(item, judged.allowed)
                && item.params().action.charges(passes, reading.fits);
            let degraded = Degraded {
                failure,
                is_error: fallback == Fallback::Error,
                local_charge: in_memory.charges(stand_in).next().or_else(|| {
                    // An estimate of 0 too must be settled on this replica's share.
                    let is_free = item.handling.estimated && item.params().cost == 0;
                    (is_free && fallback == Fallback::Local).then(|| stand_in.clone())
                }),
                store_charge: (is_due && will_be_charged(item, failure, store_state))
                    .then(|| self.stores().in_current_window(item)),
            };
            Outcome { reading, basis: Basis::Degraded(degraded.into()) }
        });
        Verdict { allowed: judged.allowed, conflict: None, outcomes: outcomes.collect() }
    }

    fn rule(&self, item: &Item, failure: Failure) -> Fallback {
        let is_refund = item.params().action == Action::Refund;
        let spent = self.stores().spent();
        let wait = if is_refund { None } else { spent.denies(item) };
        match (wait, spent.blocked_for(item)) {
            (None, 0) => {}
            (Some(wait), 0) => return Fallback::Deny(wait),
            (wait, blocked_for) => {
                let retry = wait.unwrap_or(Wait::NONE).max(Wait::For(blocked_for));
                return Fallback::Blocked { retry, blocked_for };
            }
        }
        match item.handling.on_failure {
            FailureAnswer::Local => Fallback::Local,
            // Overload is not failure: a flood must not switch a limit off.
            FailureAnswer::Open if failure.cause == Cause::Overloaded => Fallback::Local,
            // Nor must a Cluster slot that is moving.
            FailureAnswer::Open if failure.cause == Cause::Scattered => Fallback::Local,
            // A budget that a full store lacks is known to be untouched there.
            FailureAnswer::Open | FailureAnswer::Error if failure.cause == Cause::Full => {
                Fallback::Local
            }
            _ if is_refund => Fallback::Admit,
            FailureAnswer::Open => Fallback::Admit,
            FailureAnswer::Closed => Fallback::Deny(Wait::UNKNOWN),
            FailureAnswer::Error => Fallback::Error,
        }
    }

    /// The item in memory that gives a ruling's verdict.
    fn stand_in(&self, item: &Item, fallback: Fallback) -> Item {
        let (key, params) = if fallback == Fallback::Local {
            let replicas = self.stores().catalog.get(item.place.store).replicas();
            let capacity = item.features.last_capacity().unwrap_or(item.params().capacity);
            (item.key, Params { capacity, ..*item.params() }.shared_by(replicas))
        } else {
            // A key that no budget has, since these parameters may be of another kind than the item's.
            let unused = BudgetKey::new(item.key.digest.map(|byte| !byte), 0);
            (
                unused,
                item.params().with_fixed_result(!matches!(
                    fallback,
                    Fallback::Deny(_) | Fallback::Blocked { .. }
                )),
            )
        };
        Item {
            check: Check { params, ..item.check },
            features: match fallback {
                Fallback::Local => item.features.for_local_decision(),
                _ => ItemFeatures::NONE,
            },
            ..Item::new(StoreId::LOCAL, key, params)
        }
    }

    /// Makes the store agree with the answer `given`, now that its own is known.
    fn reconcile(&self, call: &Call, given: &Verdict, actual: &Result<Verdict, Failure>) {
        let admits = given.admits(call);
        for (index, (item, outcome)) in given.with_items(call).enumerate() {
            // Its record sees to that. A denied call has none, but its refunds stand.
            if item.record.is_some() && (given.allowed || item.params().action != Action::Refund) {
                continue;
            }
            let due = outcome.degraded().and_then(|degraded| degraded.store_charge.as_ref());
            let was_denied = !admits || !outcome.reading.fits;
            match actual {
                Ok(verdict) => self.after_verdict(item, due, was_denied, &verdict.outcomes[index]),
                Err(_) if outcome.reading.blocked_for > 0 || is_excused(item, given.allowed) => {}
                Err(failure) => self.after_failure(item, due, *failure),
            }
        }
    }

    fn after_verdict(&self, item: &Item, due: Option<&Item>, was_denied: bool, actual: &Outcome) {
        let is_conditional = actual.reading.fits
            && (item.params().action != Action::ChargeAlways || is_excused(item, !was_denied));
        match due {
            Some(due) if !actual.reading.charged => self.defer(due),
            None if was_denied && is_conditional => {
                self.next.send_in_background(actual.charges(item).map(|made| made.to_refund()));
            }
            _ => {}
        }
    }

    fn after_failure(&self, item: &Item, due: Option<&Item>, failure: Failure) {
        let params = item.params();
        match due {
            Some(due) if failure.can_retry() => self.defer(due),
            None if !params.is_unconditional() => {}
            None if failure.can_retry() && params.action == Action::Refund => {
                self.next.defer(self.stores().in_current_window(item));
            }
            _ => self.stores().count_lost(item.place.store, 1),
        }
    }

    fn defer(&self, due: &Item) {
        self.next.defer(due.with_params(due.params().as_extra_charge(due.params().cost)));
    }
}

/// A call that is denied without its store pays nothing to a limit that may be billed from, even under
/// `charge: always`. Its caller is expected to try again.
fn is_excused(item: &Item, is_allowed: bool) -> bool {
    let may_be_billed = item.record.is_some() || item.place.label.is_some();
    !is_allowed && may_be_billed && item.params().action != Action::Refund
}

/// Whether the store is to hear of what an item is due. A bucket or a log that heard of a whole
/// outage at its end would take it for one burst, so only windows and estimates are owed.
fn will_be_charged(item: &Item, failure: Failure, store_state: StoreState) -> bool {
    match item.params().kind {
        _ if store_state == StoreState::Late => true,
        kind if kind.has_permits() => failure.in_doubt,
        kind => kind.has_windows() || item.handling.estimated,
    }
}

fn store_charges(verdict: &Verdict) -> impl Iterator<Item = &Item> {
    verdict.outcomes.iter().filter_map(|outcome| outcome.degraded()?.store_charge.as_ref())
}
