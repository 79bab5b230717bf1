//! Writes an update to its store, and keeps retrying until the store confirms it.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::timeout;

use super::{
    Reservations, counting,
    retries::{Retry, Work},
    update::{Kind, Seen, Step, Update, UpdateResult},
};
use crate::{
    limiter::chain::log_lost_charge,
    policy::BudgetKey,
    proto::v1::StoredRecord,
    store::{ABSENT, Call, Cause, Failure, Item, RecordWrite, StoreId, Verdict, Version},
    time::{DAY, HOUR, Micros},
};

/// Each conflict means that another writer has made progress on the same record, so few are expected.
const MOST_CONFLICTS: usize = 32;
/// The longest wait, as a multiple of `--store-timeout`. A store can take indefinitely long to find out
/// whether a write took effect.
const TIMEOUTS_TO_WAIT: u32 = 4;
/// Small enough not to delay the calls that queue behind these retries.
const RETRIES_AT_ONCE: usize = 128;

impl Reservations {
    /// How long a replica keeps retrying a write to this store.
    pub(super) fn retry_span(&self, store: StoreId) -> Micros {
        if self.is_ledger(store) { 7 * DAY } else { HOUR }
    }

    pub(super) async fn apply(&self, update: &Update) -> Result<UpdateResult, Failure> {
        let (store, named) =
            (self.chain.stores.get(update.store), self.chain.stores.naming(update.store));
        let unreadable = named(Cause::Unreadable.not_run());
        let (mut seen, mut version, mut has_looked) = (Seen::default(), ABSENT, false);
        for _ in 0..MOST_CONFLICTS {
            let now = store.now();
            let step = update.step(&seen, self.is_ledger(update.store), now).ok_or(unreadable)?;
            if has_looked && step.record.is_none() {
                return Ok(step.result);
            }
            let (call, result) = call_for(update, step, version, &seen, now);
            let Some(conflict) = self.send(call, store.timeout()).await.map_err(named)?.conflict
            else {
                return Ok(result);
            };
            for (key, found) in conflict.found {
                if key == update.key {
                    version = found.as_ref().map_or(ABSENT, |found| found.version);
                    let read = |found| StoredRecord::read(&found).ok_or(unreadable);
                    seen.record = found.map(read).transpose()?;
                } else {
                    seen.resets.remove(&key);
                    seen.resets.extend(found.map(|found| (key, found)));
                }
            }
            has_looked = true;
        }
        Err(named(Cause::Overloaded.not_run()))
    }

    async fn send(&self, call: Call, store_timeout: Option<Duration>) -> Result<Verdict, Failure> {
        let answer = self.chain.pending_writes.decide(&Arc::new(call));
        let Some(store_timeout) = store_timeout else { return answer.await };
        timeout(TIMEOUTS_TO_WAIT * store_timeout, answer)
            .await
            .unwrap_or(Err(Cause::TimedOut.in_doubt()))
    }

    /// Applies an update, and queues it for a retry if that fails.
    pub(super) async fn apply_or_retry(&self, update: Update) -> Result<UpdateResult, Failure> {
        let applied = self.apply(&update).await;
        if let Err(failure) = applied {
            self.shared.catalog.get(update.store).metrics.failed(failure.cause.label());
            self.retry_after(Work::Update(update), failure);
        }
        applied
    }

    pub(super) fn retry_after(&self, work: Work, failure: Failure) {
        match failure.cause {
            Cause::Unreadable => self.give_up(&work),
            _ => self.retry_later(work),
        }
    }

    pub(super) fn retry_later(&self, work: Work) {
        let store = work.place().0;
        let until = self.chain.stores.get(store).now() + self.retry_span(store);
        self.keep(Retry { work, until });
    }

    fn keep(&self, retry: Retry) {
        if let Err(retry) = self.retries.push(retry) {
            self.give_up(&retry.work);
        }
    }

    /// Retries the queued writes for each partition of the store that can be reached.
    pub async fn retry(self: Arc<Self>, store: StoreId) {
        let this = self.clone();
        let retrying = async move {
            for partition in this.retries.partitions(store) {
                this.retry_partition(store, partition).await;
            }
        };
        self.background.uncancellable(retrying).await;
    }

    async fn retry_partition(&self, store: StoreId, partition: u8) {
        let (handle, any_key) = (self.chain.stores.get(store), BudgetKey::new([0; 16], partition));
        for retry in self.retries.take_expired(store, partition, handle.now()) {
            self.give_up(&retry.work);
        }
        let mut left = self.retries.len_of(store, partition);
        while left > 0 && handle.can_reach(&Item::placeholder(store, any_key)) {
            let some = self.retries.take(store, partition, left.min(RETRIES_AT_ONCE));
            let finished = join_all(some.into_iter().map(|retry| self.finish_or_keep(retry))).await;
            // If none succeeded, the rest would fail too, so stop until the next run.
            left = if finished.contains(&true) { left - finished.len() } else { 0 };
        }
    }

    async fn finish_or_keep(&self, mut retry: Retry) -> bool {
        let outcome = match &retry.work {
            Work::Update(update) => self.finish(update).await,
            Work::LegacySettle { key, settle, .. } => self.settle_legacy(*key, settle).await,
        };
        let Err(failure) = outcome else { return true };
        if let Work::Update(Update { kind: Kind::Record(late), .. }) = &mut retry.work {
            late.is_in_doubt |= failure.in_doubt;
        }
        match failure.cause {
            Cause::Unreadable => self.give_up(&retry.work),
            _ => self.keep(retry),
        }
        false
    }

    /// Applies an update for which no caller waits, and then the settles that were waiting for it.
    pub(super) async fn finish(&self, update: &Update) -> Result<(), Failure> {
        match (self.apply(update).await?, &update.kind) {
            (UpdateResult::Joined { due, .. }, _) => {
                for settle in due {
                    let kind = Kind::Settle(settle.into());
                    Box::pin(self.finish(&Update { kind, ..*update })).await?;
                }
            }
            (UpdateResult::Settled(record), Kind::Settle(settle)) => {
                counting::count_settle(&self.shared, &record.charges, settle);
            }
            (UpdateResult::Refused(priced), Kind::Settle(settle)) => {
                counting::count_unpriced_of_settle(&self.shared, settle, &priced, None);
            }
            (UpdateResult::TooLate, _) => self.count_lost(update),
            _ => {}
        }
        Ok(())
    }

    /// At shutdown, retries everything once more, and counts the rest as lost.
    pub async fn close(self: &Arc<Self>) {
        join_all(self.store_ids().map(|store| self.clone().retry(store))).await;
        let rest = self.retries.take_all();
        rest.iter().for_each(|retry| self.give_up(&retry.work));
        if !rest.is_empty() {
            let name = |retry: &Retry| self.shared.catalog.get(retry.work.place().0).metrics.name;
            tracing::warn!(
                store = Vec::from_iter(rest.iter().map(name).collect::<BTreeSet<_>>()).join(","),
                writes = rest.len(),
                "stopping with writes that the store has not taken"
            );
        }
    }

    fn give_up(&self, work: &Work) {
        let Work::Update(update) = work else {
            return self.chain.stores.count_lost(StoreId::DEFAULT, 1);
        };
        match &update.kind {
            // Its estimates can still be sent as plain charges, though no settle will correct them.
            Kind::Record(late) if !late.is_in_doubt => {
                self.chain.stores.count_lost(update.store, 1);
                let items = late.items.iter().map(|(item, _)| item.clone());
                self.chain.pending_writes.send_in_background(items);
            }
            _ => self.count_lost(update),
        }
    }

    /// Counts an update as lost. For a billable late record, logs its owner so that the bill can be fixed.
    fn count_lost(&self, update: &Update) {
        self.chain.stores.count_lost(update.store, 1);
        let Kind::Record(late) = &update.kind else { return };
        for (item, _) in &late.items {
            log_lost_charge(item, &self.log_cap, self.shared.clock.now());
        }
    }
}

fn call_for(
    update: &Update,
    step: Step,
    version: Version,
    seen: &Seen,
    now: Micros,
) -> (Call, UpdateResult) {
    let Step { record, items, resets, result } = step;
    let (mut items, charges): (Vec<_>, Vec<_>) = items.into_iter().unzip();
    let of_reset = |key| (key, seen.resets.get(&key).map_or(ABSENT, |reset| reset.version));
    let write = Arc::new(RecordWrite {
        expected: [(update.key, version)]
            .into_iter()
            .chain(resets.into_iter().map(of_reset))
            .collect(),
        edit: record.map(|record| record.edit(now)).unwrap_or_default(),
        charges,
        ..RecordWrite::default()
    });
    if items.is_empty() {
        items.push(Item::placeholder(update.store, update.key));
    }
    for item in &mut items {
        // A shadow never denies, so the record is written even if the budget is spent.
        (item.check.params.shadow, item.record) = (true, Some(write.clone()));
    }
    (Call::of(items), result)
}
