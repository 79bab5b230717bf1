//! Reads or resets the budgets that an operator has named.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{
    algorithm::{Boundaries, ChargePosition, Params},
    limiter::{
        Descriptor, Limiter, Request, Rules,
        plan::{self, plan_targets},
    },
    policy::Target,
    store::{Failure, Item},
    time::Micros,
};

const RESET_AT_ONCE: usize = 128;

/// A limit whose budget has been reset.
pub struct ResetBudget {
    pub descriptor: usize,
    pub name: Arc<str>,
    /// The usage just before the reset. None if it could not be read.
    pub used: Option<u64>,
}

pub struct OpenWindow {
    /// None if the window depends on a billing date that no call has given yet.
    pub ends: Option<Micros>,
    /// Includes overrides and grants. None if the limit depends on descriptor entries beyond the owner's.
    pub limit: Option<u64>,
}

impl Limiter {
    /// Returns a zero-cost item for the target's budget, and whether all calls on it have the same limit.
    pub fn item_for(&self, rules: &Rules, target: &Target) -> (Item, bool) {
        let descriptor = Descriptor::costing(target.entries.clone(), 0);
        let request = Request::new(target.rule.domain.to_string().into(), vec![descriptor]);
        let (decision, mut call) =
            plan_targets(self, rules, &request, std::slice::from_ref(target));
        (call.items.swap_remove(0), decision.limits[0].holds_for_all(target))
    }

    /// An item that does not know its plan's limit relies on the one in the usage report. This takes any override
    /// that has just expired out of that.
    pub async fn refresh_reported_limit(&self, item: &Item) -> Result<(), Failure> {
        match item.place.label.as_ref().is_some_and(|label| label.may_be_stale) {
            true => self.overrides.expire(item.place.store).await,
            false => Ok(()),
        }
    }

    /// Reads the open window of a fixed-window budget. This also brings its usage report up to date.
    pub async fn open_window(
        &self,
        rules: &Rules,
        target: &Target<'_>,
    ) -> Result<OpenWindow, Failure> {
        let (item, is_only_limit) = self.item_for(rules, target);
        let whole = item.params().capacity;
        let reading = self.chain.read(&item.with_params(*item.params())).await?;
        let is_known = reading.used > 0 || !target.lacks_anchor();
        Ok(OpenWindow {
            ends: is_known.then(|| ChargePosition::number(reading.charge_position)),
            limit: is_only_limit.then(|| reading.prorated_limit.map_or(whole, u64::from)),
        })
    }

    /// Resets every budget that the request would use.
    pub async fn reset(
        &self,
        rules: &Rules,
        request: &Request,
    ) -> Result<Vec<ResetBudget>, Failure> {
        // Planned as a read, which reaches its budgets even if it has no price.
        let mut read = request.clone();
        read.descriptors.iter_mut().for_each(|descriptor| descriptor.cost = 0);
        let (decision, call) = plan::plan(self, rules, &read);
        let empty = async |index: usize| {
            let before = self.chain.read(&call.items[index]).await;
            self.chain.reset(&call.items[index]).await?;
            Ok(ResetBudget {
                descriptor: decision.descriptor_of(index),
                name: decision.limits[index].limit.public_name.clone(),
                used: before.ok().map(|reading| reading.used),
            })
        };
        stream::iter(0..call.items.len()).map(empty).buffered(RESET_AT_ONCE).try_collect().await
    }

    /// Resets one budget. Returns its usage before the reset, if that could be read.
    pub async fn reset_budget(
        &self,
        rules: &Rules,
        target: &Target<'_>,
    ) -> Result<Option<u64>, Failure> {
        let (mut item, _) = self.item_for(rules, target);
        let before = self.chain.read(&item.with_params(*item.params())).await;
        if target.lacks_anchor() {
            // Only the stored window reflects the billing date, so the reset must keep that window's end.
            let before = before?;
            if before.used == 0 && item.features.is_empty() {
                return Ok(Some(0));
            }
            let boundaries = Boundaries {
                first: ChargePosition::number(before.charge_position),
                ..item.params().boundaries
            };
            item.check.params = Params { boundaries, ..*item.params() };
        }
        self.chain.reset(&item).await?;
        Ok(before.ok().map(|reading| reading.used))
    }
}
