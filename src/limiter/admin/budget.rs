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

/// One limit whose budget a reset has made full again.
pub struct Emptied {
    pub descriptor: usize,
    pub name: Arc<str>,
    /// Just before. None if that could not be read.
    pub used: Option<u64>,
}

pub struct OpenWindow {
    /// None if it follows a billing date that no call has given yet.
    pub ends: Option<Micros>,
    /// With overrides and grants. None if it depends on more of the descriptor than its owner.
    pub limit: Option<u64>,
}

impl Limiter {
    /// What a call of no cost would ask of the target's budget, and whether every call has that limit.
    pub fn item_for(&self, rules: &Rules, target: &Target) -> (Item, bool) {
        let descriptor = Descriptor::costing(target.entries.clone(), 0);
        let request = Request::new(target.rule.domain.to_string().into(), vec![descriptor]);
        let (decision, mut call) =
            plan_targets(self, rules, &request, std::slice::from_ref(target));
        (call.items.swap_remove(0), decision.limits[0].holds_for_all(target))
    }

    /// For a fixed window. Reading it also brings its usage report up to date.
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

    /// Makes the budgets of a call full again.
    pub async fn reset(&self, rules: &Rules, request: &Request) -> Result<Vec<Emptied>, Failure> {
        let (decision, call) = plan::plan(self, rules, request);
        let empty = async |index: usize| {
            let before = self.chain.read(&call.items[index]).await;
            self.chain.reset(&call.items[index]).await?;
            Ok(Emptied {
                descriptor: decision.descriptor_of(index),
                name: decision.limits[index].limit.public_name.clone(),
                used: before.ok().map(|reading| reading.used),
            })
        };
        stream::iter(0..call.items.len()).map(empty).buffered(RESET_AT_ONCE).try_collect().await
    }

    /// Makes the budget full again. Gives what it had used, if that could be read.
    pub async fn reset_budget(
        &self,
        rules: &Rules,
        target: &Target<'_>,
    ) -> Result<Option<u64>, Failure> {
        let (mut item, _) = self.item_for(rules, target);
        let before = self.chain.read(&item.with_params(*item.params())).await;
        if target.lacks_anchor() {
            // Only the stored window knows the billing date, so it must keep its end.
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
