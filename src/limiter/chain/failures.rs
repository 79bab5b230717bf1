//! Answers for a partition that gives no verdict in time, and afterwards makes the store agree with the
//! answer: what was admitted is charged, and what was denied is not.
//!
//! A budget that is known to be spent or blocked denies the call. Otherwise `on_store_failure` decides.

use std::sync::Arc;

use tokio::time::timeout_at;

use super::{pending_writes::PendingWrites, stores::Stores};
use crate::{
    algorithm::{Action, Check, Params, Reading, Shortage, Wait},
    background::Background,
    features::ItemFeatures,
    policy::{BudgetKey, FailureAnswer},
    store::{Basis, Call, Cause, Degraded, Failure, Item, Outcome, StoreId, Verdict},
    time::{self, Instant, Micros},
};

/// Tells the caller that nothing was charged, and to send each group of [`Call::split`] separately.
pub struct MustSplit;

/// How one item is decided without its store.
#[derive(Clone, Copy, PartialEq)]
enum Fallback {
    Admit,
    /// Return the store's failure to the caller, unless another limit denies the call.
    Error,
    Deny(Wait),
    Blocked {
        retry: Wait,
        blocked_for: Micros,
    },
    /// Decide in memory, against this replica's share of the limit.
    Local,
}

/// What has become of a call in the store, at the time when it is answered without a verdict.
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

    /// Decides a call whose items are all in one partition.
    pub async fn decide(
        self: &Arc<Self>,
        call: &Arc<Call>,
        deadline: Option<Instant>,
    ) -> Result<Verdict, MustSplit> {
        if call.items.iter().any(|item| item.handling.lacks_overrides) {
            return Ok(self.answer_failed(call, Cause::Unavailable.not_run()));
        }
        if call.items.iter().all(|item| item.handling.exceeds_deadline) {
            return Ok(self.answer_at_once(call));
        }
        let (first, asked_at) = (&call.items[0], time::now());
        let store = self.stores().of(first);
        let mut pending = self.next.decide(call);
        let answer = match store.timeout().map(|timeout| asked_at + timeout) {
            Some(end) => {
                timeout_at(deadline.map_or(end, |at| at.min(end)), &mut pending).await.ok()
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

    /// Answers a call that has failed in the store, or that was never sent.
    pub fn answer_failed(&self, call: &Call, failure: Failure) -> Verdict {
        let given = self.answer(call, failure, StoreState::Failed);
        self.reconcile(call, &given, &Err(failure));
        given
    }

    /// Answers without waiting for a store that is too slow for the caller. The call is sent only if it has
    /// something to charge: a charge that is refunded a round trip later could keep a lease from those units.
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
        let this = self.clone();
        self.background.spawn(async move {
            let answer = pending.await;
            store_charges(&given).for_each(|charge| this.stores().spent().landed(charge));
            this.reconcile(&call, &given, &answer);
        });
    }

    fn answer(&self, call: &Call, failure: Failure, store_state: StoreState) -> Verdict {
        let fallbacks: Vec<_> =
            call.items.iter().map(|item| self.fallback_for(item, failure)).collect();
        // One call in memory decides them all, so that `local` limits too are all or nothing.
        let pairs = call.items.iter().zip(&fallbacks);
        let mut local =
            Call::of(pairs.map(|(item, &fallback)| self.item_in_memory(item, fallback)));
        local.vetoed = call.vetoed || call.is_abandoned();
        let judged = self.stores().catalog.memory.decide_now(&local);

        let outcomes = call.items.iter().zip(fallbacks).zip(judged.with_items(&local));
        let outcomes = outcomes.map(|((item, fallback), (local_item, in_memory))| {
            let reading = match fallback {
                Fallback::Admit | Fallback::Error => Reading::FITS,
                Fallback::Deny(retry) => {
                    let is_paused = self.stores().spent().paused_for(item) > 0;
                    let shortage = is_paused.then_some(Shortage::Paused);
                    Reading { fits: false, retry, shortage, ..Reading::FITS }
                }
                Fallback::Blocked { retry, blocked_for } => {
                    Reading { fits: false, retry, blocked_for, ..Reading::FITS }
                }
                Fallback::Local if in_memory.reading.shortage == Some(Shortage::Paused) => {
                    in_memory.reading
                }
                // The retry time of this replica's share says nothing about the whole budget's.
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
                failure: self.stores().naming(item.place.store)(failure),
                is_error: fallback == Fallback::Error,
                local_charge: in_memory.charges(local_item).next().or_else(|| {
                    // A zero estimate is noted too, so that its settle is charged to this replica's share.
                    let is_free = item.handling.estimated && item.params().cost == 0;
                    (is_free && fallback == Fallback::Local).then(|| local_item.clone())
                }),
                store_charge: (is_due && will_be_charged(item, failure, store_state))
                    .then(|| self.stores().in_current_window(item)),
            };
            Outcome { reading, basis: Basis::Degraded(degraded.into()) }
        });
        Verdict { allowed: judged.allowed, conflict: None, outcomes: outcomes.collect() }
    }

    fn fallback_for(&self, item: &Item, failure: Failure) -> Fallback {
        let is_refund = item.params().action == Action::Refund;
        let spent = self.stores().spent();
        match (spent.denies(item), spent.blocked_for(item)) {
            (None, 0) => {}
            (Some(wait), 0) => return Fallback::Deny(wait),
            (wait, blocked_for) => {
                let retry = wait.unwrap_or(Wait::NONE).max(Wait::For(blocked_for));
                return Fallback::Blocked { retry, blocked_for };
            }
        }
        match item.handling.on_failure {
            FailureAnswer::Local => Fallback::Local,
            // A flood of calls must not be able to switch a limit off.
            FailureAnswer::Open if failure.cause == Cause::Overloaded => Fallback::Local,
            // A Cluster slot that is migrating must not switch a limit off either.
            FailureAnswer::Open if failure.cause == Cause::Scattered => Fallback::Local,
            // A full store refuses only new budgets, so this one is known to be unused there.
            FailureAnswer::Open | FailureAnswer::Error if failure.cause == Cause::Full => {
                Fallback::Local
            }
            _ if is_refund => Fallback::Admit,
            FailureAnswer::Open => Fallback::Admit,
            FailureAnswer::Closed => Fallback::Deny(Wait::UNKNOWN),
            FailureAnswer::Error => Fallback::Error,
        }
    }

    /// The item that is decided in memory instead of `item`, to get the fallback's result.
    fn item_in_memory(&self, item: &Item, fallback: Fallback) -> Item {
        let (key, params) = if fallback == Fallback::Local {
            let replicas = self.stores().catalog.get(item.place.store).replicas();
            let capacity = item.features.last_capacity().unwrap_or(item.params().capacity);
            (item.key, Params { capacity, ..*item.params() }.shared_by(replicas))
        } else {
            // Use a key that no budget has, since these parameters may be for another algorithm.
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

    /// Makes the store agree with the answer that was `given`, once the `actual` result is known.
    fn reconcile(&self, call: &Call, given: &Verdict, actual: &Result<Verdict, Failure>) {
        let admits = given.admits(call);
        for (index, (item, outcome)) in given.with_items(call).enumerate() {
            // An item with a record is reconciled through it. A denied call leaves no record, but its refunds
            // must still be made.
            if item.record.is_some() && (given.allowed || item.params().action != Action::Refund) {
                continue;
            }
            let due = outcome.degraded().and_then(|degraded| degraded.store_charge.as_ref());
            let was_denied = !admits || !outcome.reading.fits;
            match actual {
                Ok(verdict) => self.after_verdict(item, due, was_denied, &verdict.outcomes[index]),
                Err(_) if outcome.reading.blocked_for > 0 || is_excused(item, given.allowed) => {}
                Err(failure) => self.after_failure(item, due, was_denied && !call.vetoed, *failure),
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

    fn after_failure(&self, item: &Item, due: Option<&Item>, was_denied: bool, failure: Failure) {
        let params = item.params();
        // The store may have charged a call that was denied. Nobody knows, so it cannot be refunded.
        let may_be_overcharged = was_denied && failure.in_doubt && params.cost > 0;
        match due {
            Some(due) if failure.can_retry() => self.defer(due),
            None if !params.is_unconditional() && !may_be_overcharged => {}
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

/// Whether the item's charge is waived. A call that is denied without its store is not charged to a limit
/// that may be billed, even under `charge: always`, because the caller is expected to retry.
fn is_excused(item: &Item, is_allowed: bool) -> bool {
    let may_be_billed = item.record.is_some() || item.place.label.is_some();
    !is_allowed && may_be_billed && item.params().action != Action::Refund
}

/// Whether the item's cost will reach the store. After a failure, only windows and estimates are charged
/// later, because a bucket or a log would take the cost of the whole outage as one burst.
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
