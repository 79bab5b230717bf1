//! Remembers which budgets the stores said were spent, so that they still deny when a store cannot be asked.
//!
//! A slow store's verdicts arrive after the calls have been answered. So this also counts the admitted cost
//! that is still in flight, to avoid giving out the last unit twice.

use crate::{
    algorithm::{Action, Meter, Reading, Shortage, Wait},
    features::pauses,
    sharded::{Map, SHARDS, Shard, Sharded},
    store::{BudgetId, Call, Item, Verdict},
    time::{Clock, Micros, SECOND},
};

const BUDGETS: usize = 65_536;
const EVICTION_SAMPLE: usize = 8;

pub struct SpentBudgets {
    budgets: Sharded<BudgetId, Known>,
    clock: Clock,
}

#[derive(Default)]
struct Known {
    /// None until a verdict comes.
    meter: Option<Meter>,
    learned_at: Micros,
    /// After this time the entry cannot deny anything, and is removed.
    expires_at: Micros,
    blocked_until: Micros,
    /// The cost that was admitted without a verdict, and that the store has not answered yet.
    in_flight: u64,
    /// How often the budget has denied. Entries that deny most are evicted last.
    denials: u8,
}

impl SpentBudgets {
    pub fn new(clock: Clock) -> Self {
        Self { budgets: Sharded::default(), clock }
    }

    pub fn now(&self) -> Micros {
        self.clock.now()
    }

    /// `asked_at` is what [`Self::now`] gave before the call was sent.
    pub fn learn(&self, call: &Call, verdict: &Verdict, asked_at: Micros) {
        for (item, outcome) in verdict.with_items(call) {
            let Some(meter) = outcome.meter() else { continue };
            let (budget, reading) = (item.budget(), &outcome.reading);
            self.learn_of_shortages(item, reading);
            let is_spent = !reading.fits || reading.remaining == 0;
            let update = |known: &mut Known| {
                // Another thread may have stored a newer verdict while this one was on its way. If the call was
                // sent after that, this verdict is the newer one, even if the store's clock has been set back.
                let is_older = |last: &Meter| meter.time() < last.time();
                if asked_at <= known.learned_at && known.meter.as_ref().is_some_and(is_older) {
                    return;
                }
                (known.meter, known.learned_at) = (Some(meter.clone()), self.clock.now());
                known.expires_at = match reading.retry {
                    Wait::Never => Micros::MAX,
                    Wait::For(_) => known.learned_at + reading.reset.max(SECOND),
                };
                if item.features.block().is_some() {
                    known.blocked_until = known.learned_at + reading.blocked_for;
                }
                known.expires_at = known.expires_at.max(known.blocked_until);
                known.denials = known.denials.saturating_add((!reading.fits).into());
            };
            let shard = self.shard(budget);
            if is_spent {
                shard.edit(|map| entry_for(map, budget, !reading.fits).map(update));
            } else {
                shard.edit_if_any(|map| map.get_mut(&budget).map(update));
            }
        }
    }

    /// Remembers a pause, or a tenant that is over its share, as if it were a block.
    fn learn_of_shortages(&self, item: &Item, reading: &Reading) {
        for (shortage, id) in shortages_of(item) {
            let wait = match (shortage, reading.retry) {
                (Shortage::Paused, _) => reading.paused_for.into(),
                (_, Wait::For(wait)) if reading.shortage == Some(shortage) => wait,
                _ => 0,
            };
            if wait == 0 {
                self.reset(id);
                continue;
            }
            self.shard(id).edit(|map| {
                let (known, until) = (entry_for(map, id, true)?, self.clock.now() + wait);
                (known.blocked_until, known.expires_at) = (until, until);
                known.denials = known.denials.saturating_add(1);
                Some(())
            });
        }
    }

    /// Returns how long an item must wait, if it is known not to fit. A refund needs no room.
    pub fn denies(&self, item: &Item) -> Option<Wait> {
        if item.params().action == Action::Refund {
            return Some(self.paused_for(item)).filter(|&wait| wait > 0).map(Wait::For);
        }
        let shut_out = shortages_of(item).map(|(_, id)| self.time_shut_out(id)).max();
        self.denies_budget(item).max(shut_out.filter(|&wait| wait > 0).map(Wait::For))
    }

    /// Whether what is known of an item's budget is no older than `span`.
    pub fn has_heard_within(&self, item: &Item, span: Micros) -> bool {
        let budget = item.budget();
        let learned_at = self.shard(budget).edit_if_any(|map| Some(map.get(&budget)?.learned_at));
        learned_at.is_some_and(|at| self.clock.now() <= at + span)
    }

    /// How much longer an item's pause is known to last.
    pub fn paused_for(&self, item: &Item) -> Micros {
        let pause = shortages_of(item).find(|(shortage, _)| *shortage == Shortage::Paused);
        pause.map_or(0, |(_, id)| self.time_shut_out(id))
    }

    fn denies_budget(&self, item: &Item) -> Option<Wait> {
        self.shard(item.budget()).edit_if_any(|map| {
            let known = map.get_mut(&item.budget())?;
            let elapsed = self.clock.now().saturating_sub(known.learned_at);
            let wait =
                known.meter.as_ref()?.predict_wait(item.params(), elapsed, known.in_flight)?;
            known.denials = known.denials.saturating_add(1);
            Some(wait)
        })
    }

    /// How much longer an item's block is known to last.
    pub fn blocked_for(&self, item: &Item) -> Micros {
        item.features.block().map_or(0, |_| self.time_shut_out(item.budget()))
    }

    fn time_shut_out(&self, budget: BudgetId) -> Micros {
        let until = self.shard(budget).edit_if_any(|map| Some(map.get(&budget)?.blocked_until));
        until.map_or(0, |until| until.saturating_sub(self.clock.now()))
    }

    /// Counts a charge as spent until [`Self::landed`] is called for it.
    pub fn in_flight(&self, charge: &Item) {
        self.shard(charge.budget()).edit(|map| {
            let known = entry_for(map, charge.budget(), false)?;
            known.in_flight = known.in_flight.saturating_add(charge.params().cost);
            Some(())
        });
    }

    pub fn landed(&self, charge: &Item) {
        self.shard(charge.budget()).edit_if_any(|map| {
            let known = map.get_mut(&charge.budget())?;
            known.in_flight = known.in_flight.saturating_sub(charge.params().cost);
            Some(())
        });
    }

    pub fn reset(&self, budget: BudgetId) {
        self.shard(budget).edit_if_any(|map| map.swap_remove(&budget));
    }

    pub fn remove_expired(&self) {
        let now = self.clock.now();
        self.budgets.retain(|known| now < known.expires_at || known.in_flight > 0);
    }

    fn shard(&self, budget: BudgetId) -> &Shard<BudgetId, Known> {
        self.budgets.shard(budget.key.shard(SHARDS))
    }
}

/// The shortages that an item can meet, each with the id under which it is remembered.
fn shortages_of(item: &Item) -> impl Iterator<Item = (Shortage, BudgetId)> {
    let all = [
        item.features.tenant().map(|tenant| (Shortage::Share, tenant.key)),
        item.features.pause().map(|_| (Shortage::Paused, pauses::key_of(item.key))),
    ];
    all.into_iter().flatten().map(|(shortage, key)| (shortage, BudgetId { key, ..item.budget() }))
}

/// Finds or adds a budget's entry. In a full shard, a new budget evicts only one that has denied no more
/// often. So a flood of new keys evicts other new keys, and only slowly displaces budgets that used to deny.
fn entry_for(map: &mut Map<BudgetId, Known>, budget: BudgetId, denies: bool) -> Option<&mut Known> {
    if map.len() >= BUDGETS / SHARDS && !map.contains_key(&budget) {
        let sample = (0..EVICTION_SAMPLE).map(|_| fastrand::usize(..map.len()));
        let weakest = sample.min_by_key(|&index| map[index].denials)?;
        if map[weakest].denials > denies.into() {
            map[weakest].denials -= u8::from(denies);
            return None;
        }
        map.swap_remove_index(weakest);
    }
    Some(map.entry(budget).or_default())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        algorithm::{self, AnyState, Kind, Params},
        policy::BudgetKey,
        store::{Basis, StoreId},
        time::HOUR,
    };

    /// Makes `calls` calls on a budget of one per hour, and passes each verdict to `spent`.
    fn spend(spent: &SpentBudgets, owner: u128, calls: usize) -> Item {
        let params = Params { cost: 1, ..Params::of_past_charge(Kind::FixedWindow, HOUR, 1, 10) };
        let item = Item::new(StoreId::DEFAULT, BudgetKey::new(owner.to_le_bytes(), 0), params);
        let blank = AnyState::untouched(params.kind);
        let mut meters = [Meter::open(blank, params.cycle(), spent.clock.now())];
        for _ in 0..calls {
            let checks = [(&item.check, 0)].into_iter();
            let (allowed, readings) = algorithm::decide(checks, &mut meters, false);
            let verdict = Verdict::of(allowed, readings, Basis::Store(Some(meters[0].clone())));
            spent.learn(&Call::of([item.clone()]), &verdict, spent.now());
        }
        item
    }

    #[test]
    fn a_late_verdict_does_not_reopen_a_budget_and_one_after_the_stores_clock_is_set_back_does() {
        let clock = Clock::manual();
        let (spent, start) = (SpentBudgets::new(clock.clone()), 10 * HOUR);
        clock.set(start + 5 * SECOND);
        let item = spend(&spent, 1, 1);
        let unused =
            Meter::open(AnyState::untouched(Kind::FixedWindow), item.params().cycle(), start);
        let reading = Reading { remaining: 1, ..Reading::FITS };
        let verdict = Verdict::of(true, [reading], Basis::Store(Some(unused)));
        spent.learn(&Call::of([item.clone()]), &verdict, start);
        assert!(spent.denies(&item).is_some());
        clock.set(start + 6 * SECOND);
        spent.learn(&Call::of([item.clone()]), &verdict, spent.now());
        assert_eq!(spent.denies(&item), None);
    }

    #[test]
    fn a_flood_of_new_keys_does_not_push_out_a_budget_that_is_being_denied() {
        let spent = SpentBudgets::new(Clock::manual());
        let denied: Vec<_> = (0..200).map(|owner| spend(&spent, owner, 2)).collect();
        // Each of these uses its only unit, and so is spent too.
        let flood: Vec<_> = (200..200_000).map(|owner| spend(&spent, owner, 1)).collect();
        assert!(denied.iter().all(|item| spent.denies(item) == Some(Wait::For(HOUR))));
        let remembered = flood.iter().filter_map(|item| spent.denies(item)).count();
        assert_eq!(remembered + denied.len(), BUDGETS);
    }
}
