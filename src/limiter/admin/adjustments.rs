//! Lets an operator adjust the usage of one window in a ledger, at most once for each adjustment id.
//!
//! An adjustment is a call with one item. A record whose key is derived from the id is written in the same
//! transaction, so a repeat gets a conflict and changes nothing.

#[cfg(test)]
mod tests;

use std::sync::Arc;

use tokio::time::timeout;

use crate::{
    algorithm::{ChargePosition, MAX_USED, Params},
    limiter::{Limiter, Rules, owner},
    policy::{BudgetKey, Target},
    store::{
        ABSENT, Call, Cause, Charge, ChargeState, Failure, Item, Ledger, Origin, RecordEdit,
        RecordWrite, Verdict, new_version,
    },
    time::Micros,
};

/// The longest wait, as a multiple of `--store-timeout`. A store can take indefinitely long to find out
/// whether a write took effect.
const TIMEOUTS_TO_WAIT: u32 = 4;

#[derive(Clone, Copy)]
pub struct Adjustment<'a> {
    pub id: &'a str,
    /// Added to the window's usage. A negative amount reduces it.
    pub amount: i64,
    /// Any time in the window to adjust. None means the open window.
    pub at: Option<Micros>,
    pub reason: &'a str,
}

#[derive(Debug, PartialEq)]
pub struct Adjusted {
    /// False if this repeats an earlier adjustment with the same id.
    pub is_new: bool,
    pub window_end: Micros,
    pub used: u64,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum AdjustError {
    #[error("{0} cannot be adjusted: only an enforced fixed window in PostgreSQL can")]
    NotInLedger(Arc<str>),
    #[error(
        "this `id` has been used for an adjustment with another budget, amount, `at` or reason"
    )]
    IdIsUsed,
    #[error("`at` is in a window that has not begun")]
    Future,
    #[error("`at` is in a window that is older than --usage-retention")]
    TooOld,
    #[error("no call has given that window's billing date: give a whole descriptor, not an owner")]
    NoBillingDate,
    #[error(
        "this may spend credit or set off an alert, and the window's own limit is not known: \
         give a whole descriptor that no override suspends"
    )]
    NoLimit,
    #[error("`amount` takes off more than the {0} that the window has used")]
    MoreThanUsed(u64),
    #[error("`amount` would take the window past {MAX_USED}")]
    TooMuch,
    #[error(transparent)]
    Store(#[from] Failure),
}

impl Limiter {
    pub async fn adjust(
        &self,
        rules: &Rules,
        target: &Target<'_>,
        adjustment: Adjustment<'_>,
    ) -> Result<Adjusted, AdjustError> {
        let (item, _) = self.item_for(rules, target);
        let ledger = self.shared.catalog.get(rules.store_of(target.limit)).backend.ledger();
        let Some(ledger) = ledger.filter(|_| item.place.label.is_some()) else {
            return Err(AdjustError::NotInLedger(target.limit.public_name.clone()));
        };
        self.refresh_reported_limit(&item).await?;
        let store = self.chain.stores.of(&item);
        let named = self.chain.stores.naming(item.place.store);
        let key = adjustment.key(&target.rule.domain, store.record_partition(item.key));
        let digest = adjustment.digest(item.key);
        let look = || RecordWrite { expected: [(key, ABSENT)].into(), ..RecordWrite::default() };

        // Check for a repeat first, since its window may have ended or changed after the original.
        let mut verdict = self.send(Item::placeholder(item.place.store, key), look()).await?;
        if verdict.conflict.is_none() {
            let now = store.now();
            let (window_end, stored_limit) =
                match find_window(ledger, &item, target, adjustment, now).await {
                    Err(AdjustError::Store(failure)) => return Err(named(failure).into()),
                    found => found?,
                };
            if adjustment.amount > 0 && self.lacks_limit(&item, stored_limit).await? {
                return Err(AdjustError::NoLimit);
            }
            let edit = RecordEdit::Put {
                version: new_version(),
                contents: [&digest[..], &window_end.to_le_bytes()].concat(),
                life: window_end.saturating_sub(now) + ledger.usage_retention(),
                with_receipts: false,
            };
            let write = RecordWrite { edit, charges: vec![Some(adjustment.row(target))], ..look() };
            verdict = self.send(adjustment.item(&item, window_end), write).await?;
            match verdict.outcomes[0].reading.used {
                used if verdict.allowed => return Ok(Adjusted { is_new: true, window_end, used }),
                _ if verdict.conflict.is_some() => {}
                used if adjustment.amount < 0 => return Err(AdjustError::MoreThanUsed(used)),
                _ => return Err(AdjustError::TooMuch),
            }
        }
        let earlier = verdict.conflict.and_then(|mut conflict| conflict.found.pop()?.1);
        let rest = earlier.as_ref().and_then(|record| record.contents.strip_prefix(&digest));
        let window_end = rest.and_then(|rest| rest.try_into().ok()).ok_or(AdjustError::IdIsUsed)?;
        let window_end = Micros::from_le_bytes(window_end);
        let window = ledger
            .first_window_ending_after(item.key.digest, window_end - 1)
            .await
            .map_err(named)?;
        let used = window.filter(|row| row.ends == window_end).map_or(0, |row| row.used);
        Ok(Adjusted { is_new: false, window_end, used })
    }

    /// Whether credit or an alert depends on a limit that neither the item nor its window's row gives.
    async fn lacks_limit(&self, item: &Item, stored_limit: u64) -> Result<bool, Failure> {
        let Some(label) = &item.place.label else { return Ok(false) };
        let is_unknown = label.may_be_stale && stored_limit == 0;
        Ok(is_unknown && label.notify.is_some()
            || (is_unknown || label.is_suspended) && self.chain.read(item).await?.credit > 0)
    }

    async fn send(&self, item: Item, write: RecordWrite) -> Result<Verdict, Failure> {
        let longest_wait =
            TIMEOUTS_TO_WAIT * self.chain.stores.of(&item).timeout().unwrap_or_default();
        let timed_out = self.chain.stores.naming(item.place.store)(Cause::TimedOut.in_doubt());
        let call = Call::single(Item { record: Some(Arc::new(write)), ..item });
        let answer = timeout(longest_wait, self.chain.pending_writes.decide(&call)).await;
        answer.unwrap_or(Err(timed_out))
    }
}

/// Returns the end of the window to adjust, and its limit if it has been used. A stored window takes precedence over the policy's calendar,
/// since the billing date may have changed.
async fn find_window(
    ledger: &dyn Ledger,
    item: &Item,
    target: &Target<'_>,
    adjustment: Adjustment<'_>,
    now: Micros,
) -> Result<(Micros, u64), AdjustError> {
    let at = adjustment.at.unwrap_or(now);
    // A future time is accepted if it falls in the open window.
    let time = at.min(now);
    let stored = ledger.first_window_ending_after(item.key.digest, time).await?;
    let is_stored = stored.as_ref().is_some_and(|row| row.starts <= time);
    let calendar = item.place.label.as_ref().and_then(|label| label.calendar.as_ref());
    let by_policy = match calendar {
        Some(calendar) => calendar.window(time).end,
        None => item.params().cycle().window_end(time),
    };
    let limit = stored.as_ref().filter(|row| is_stored && row.used > 0).map_or(0, |row| row.limit);
    let end = match stored {
        Some(row) if is_stored => row.ends,
        Some(next) => by_policy.min(next.starts),
        None => by_policy,
    };
    match end {
        end if at >= end => Err(AdjustError::Future),
        end if end + ledger.usage_retention() < now => Err(AdjustError::TooOld),
        end if is_stored => Ok((end, limit)),
        _ if adjustment.amount < 0 => Err(AdjustError::MoreThanUsed(0)),
        _ if target.lacks_anchor() => Err(AdjustError::NoBillingDate),
        end => Ok((end, limit)),
    }
}

impl Adjustment<'_> {
    /// The key of the adjustment's record. It is stored, so its derivation must not change.
    fn key(&self, domain: &str, partition: u8) -> BudgetKey {
        let mut hasher = blake3::Hasher::new_derive_key("penstock adjustment id");
        hasher.update(&(domain.len() as u64).to_le_bytes()).update(domain.as_bytes());
        let hash = hasher.update(self.id.as_bytes()).finalize();
        BudgetKey::new(std::array::from_fn(|index| hash.as_bytes()[index]), partition)
    }

    /// A digest of all that a repeat must match. It is stored, so its derivation must not change.
    fn digest(&self, budget: BudgetKey) -> [u8; 32] {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&budget.digest).update(&self.amount.to_le_bytes());
        hasher.update(&self.at.unwrap_or(Micros::MAX).to_le_bytes());
        hasher.update(self.reason.as_bytes()).finalize().into()
    }

    /// The item that applies the adjustment. It is a shadow, so that a spent budget cannot deny it.
    fn item(&self, budget: &Item, window_end: Micros) -> Item {
        let params = Params {
            shadow: true,
            ..budget.params().at_position(Some(ChargePosition::Window(window_end)))
        };
        budget.with_params(match self.amount.unsigned_abs() {
            cost if self.amount < 0 => params.as_refund(cost),
            cost => params.as_extra_charge(cost),
        })
    }

    fn row(&self, target: &Target) -> Charge {
        Charge {
            id: Charge::new_id(),
            at: None,
            state: ChargeState::Settled,
            cost: self.amount,
            hold: 0,
            amounts: "{}".into(),
            origin: Origin::New {
                entries: owner::entries_as_json(&target.entries, &target.rule.secrets),
                request_id: Some(self.id.into()),
                reason: Some(self.reason.into()),
            },
        }
    }
}
