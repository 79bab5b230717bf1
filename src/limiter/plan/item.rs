//! Builds the item for one limit.

use std::num::NonZeroU16;

use super::{Found, Planner, Shown};
use crate::{
    algorithm::{Action, ChargePosition, Check, Demand, MAX_LIMIT, Params, Reading},
    features::{self, ItemFeatures, calendars, overrides::limiter::Numbers, pricing},
    limiter::{Applied, Descriptor, decision::in_force::InForce, queueing::Ticket},
    policy::{Limit, Owners, Rule},
    store::{BudgetId, Handling, Item, Place},
    time::{self, MILLISECOND, Micros},
};

impl<'r> Planner<'r, '_> {
    /// `origin` is the rule and its owners, unless the limit is one that the caller has added.
    pub(super) fn add(
        &mut self,
        Found { key, mut limit, overridden }: Found<'r>,
        Shown { headers, with_prices }: Shown,
        descriptor: &Descriptor,
        quota: Option<NonZeroU16>,
        origin: Option<(&Rule, &Owners)>,
    ) {
        let store = self.rules.store_of(&limit);
        let anchored = calendars::anchored(&limit, descriptor);
        let granted = self.limiter.overrides.granted(store, key, anchored.as_deref());
        if granted > 0 && !overridden.is_some_and(Numbers::suspends) {
            limit.set_number(limit.rate.limit.saturating_add(granted).min(MAX_LIMIT));
        }
        let now = || self.limiter.chain.stores.get(store).now();
        if let Some(priced) = pricing::choose_prices(&limit, descriptor, now) {
            limit = InForce::changed(priced);
        }
        // A read needs no price.
        let has_no_price = limit.features.price_table.is_some() && descriptor.cost > 0;
        let cost = if has_no_price { 0 } else { self.cost_for(&limit, descriptor) };
        // A free limit is sent as a zero refund, which reads the budget and passes even if it is spent.
        let action =
            if descriptor.refund || limit.is_free() { Action::Refund } else { limit.charge };
        let mut ahead = 0;
        if self.repeats_possible && !descriptor.refund {
            let asked = self.asked.entry(BudgetId { key, store }).or_default();
            ahead = std::mem::replace(asked, asked.saturating_add(cost));
        }
        let demand = Demand {
            action,
            cost,
            ahead,
            max_wait: self.max_wait_for(&limit),
            shadow: limit.shadow,
        };
        let mut params = Params::new(&limit.rate, demand);
        let calendar = anchored.as_deref().or(limit.features.calendar.as_ref());
        if let Some(calendar) = calendar {
            params.boundaries = calendar.boundaries(self.limiter.chain.stores.get(store).now());
        }
        if params.kind.has_permits() && action != Action::Refund {
            params.charge_position = Some(ChargePosition::new_permit());
        }
        let mut item = Item {
            key,
            check: Check { params, quota },
            features: ItemFeatures::NONE,
            record: None,
            place: Place { store, classic_key: None, label: None },
            handling: Handling {
                on_failure: self.limiter.shared.failure_answer(&limit, store),
                lease: limit.lease,
                overdraft: limit.overdraft,
                estimated: limit.features.hold.is_some(),
                exceeds_deadline: false,
                lacks_overrides: false,
            },
        };
        item.features = features::plan(
            &self.limiter.shared,
            &item,
            &limit,
            origin,
            descriptor,
            demand.max_wait,
        );
        self.items.push(if has_no_price { pricing::deny_for_no_price(&item) } else { item });
        self.limits.push(Applied {
            headers,
            is_private: limit.features.prices.is_some() && !with_prices,
            cost,
            refund: descriptor.refund,
            // Even a zero estimate reserves if all the cost, or a pause, may come with the settle.
            reserves: !descriptor.refund
                && !has_no_price
                && (cost > 0
                    || (limit.features.prices.is_some() || limit.features.is_pausable)
                        && descriptor.cost > 0),
            has_no_price,
            pays: false,
            reading: Reading::FITS,
            read_at: headers.x_ratelimit_epoch.then(|| self.limiter.chain.stores.get(store).now()),
            enforced: !limit.shadow,
            degraded: false,
            anchored,
            overridden,
            granted,
            limit,
        });
    }

    fn cost_for(&mut self, limit: &Limit, descriptor: &Descriptor) -> u64 {
        match &limit.features.prices {
            _ if descriptor.cost == 0 || descriptor.refund && !self.refunds => 0,
            Some(prices) => {
                prices.cost_of(self.amounts.get_or_insert_with(|| self.request.all_amounts()))
            }
            None => limit.cost.unwrap_or(descriptor.cost),
        }
    }

    fn max_wait_for(&mut self, limit: &Limit) -> Micros {
        let queues = limit.rate.algorithm.max_delay().is_some() && !limit.shadow;
        if !queues || self.request.no_wait {
            return Micros::MAX;
        }
        if matches!(self.ticket, Ticket::Unneeded) {
            self.ticket = self.limiter.shared.queueing.ticket();
        }
        match (&self.ticket, self.request.deadline) {
            (Ticket::Refused, _) => 0,
            // Whole milliseconds, so that calls with equal timeouts have equal parameters and batch well.
            (_, Some(deadline)) => time::micros(deadline - time::now()) / MILLISECOND * MILLISECOND,
            (_, None) => Micros::MAX,
        }
    }
}
