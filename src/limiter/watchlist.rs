//! Remembers the budgets that are blocked or nearly spent, for the status page. No decision depends on it.
//!
//! Redis keeps budgets under digests, so it cannot list them by caller. Each replica therefore keeps the latest
//! call that it has seen on such a budget. It reads the budget again before it reports it, since a reset, an
//! override or another replica may have changed it.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::{Applied, Descriptor, Limiter, Request, Rules, Shared, plan::plan};
use crate::{
    algorithm::Reading,
    policy::{Entry, PolicySet},
    sharded::{Shard, Sharded},
    store::{BudgetId, Item},
    telemetry::{CallerCounts, NearQuota, Standing, TopCaller, TopReport, shown_entries},
    time::{Micros, SECOND},
};

const NEAR_PERCENT: u128 = 80;
/// Each limit has room for `--top-size` budgets, and all limits together for this many times that.
const MAX_FULL_LIMITS: usize = 32;
const MAX_DESCRIPTOR_BYTES: usize = 2_048;
/// A newer reading is not read again.
const FRESH: Micros = SECOND;
/// The status page must answer even when a store hangs.
const READ_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Watchlist {
    budgets: Sharded<BudgetId, Watched>,
    room: Mutex<Room>,
}

struct Watched {
    call: Arc<LatestCall>,
    state: State,
    /// The calls that this replica has denied during the block.
    denied: u64,
}

struct LatestCall {
    /// The domain and the limit's name.
    limit: (Arc<str>, Arc<str>),
    /// Its cost is 0.
    descriptor: Descriptor,
}

#[derive(Clone, Copy)]
struct State {
    read_at: Micros,
    /// 0 if it is not blocked.
    blocked_until: Micros,
    /// When the budget will be full again. 0 if it is not near its quota.
    full_at: Micros,
    used: u64,
    limit: u64,
    /// See [`NearQuota::may_have_other_limit`].
    may_have_other_limit: bool,
}

#[derive(Default)]
struct Room {
    /// Places are given back only by [`Watchlist::remove_expired`].
    taken: HashMap<(Arc<str>, Arc<str>), usize>,
    total: usize,
    /// Until when a budget that found no room may be blocked, and near its quota.
    omits_blocked_until: Micros,
    omits_near_until: Micros,
}

/// A ledger's windows are left to the usage report, which knows them all.
fn is_quota(item: &Item, applied: &Applied) -> bool {
    applied.limit.is_quota() && item.place.label.is_none()
}

/// Whether rules with different limits share this budget, as plans do.
fn has_other_limits(
    policy: &PolicySet,
    domain: &str,
    Applied { limit: own, .. }: &Applied,
) -> bool {
    let rules = policy.rules.iter().filter(|rule| *rule.domain == *domain);
    let mut limits = rules.flat_map(|rule| &*rule.limits);
    own.scope.name.is_some()
        && limits.any(|other| {
            other.scope.name == own.scope.name && other.rate.quota() != own.rate.quota()
        })
}

impl State {
    /// Returns `None` if the budget belongs on no list.
    fn of(shared: &Shared, item: &Item, applied: &Applied, reading: &Reading) -> Option<Self> {
        let (used, limit) = (reading.used, applied.limit.rate.quota());
        let is_near = is_quota(item, applied)
            && used > 0
            && u128::from(used) * 100 >= u128::from(limit) * NEAR_PERCENT;
        let is_blocked = reading.blocked_for > 0 && !shared.settings.shadow;
        let read_at = (is_near || is_blocked).then(|| shared.clock.now())?;
        let blocked_until = if is_blocked { read_at + reading.blocked_for } else { 0 };
        let full_at = if is_near { read_at.saturating_add(reading.reset) } else { 0 };
        Some(Self { read_at, blocked_until, full_at, used, limit, may_have_other_limit: false })
    }
}

/// Takes note of what a call has found in one budget.
pub fn note(
    shared: &Shared,
    domain: &Arc<str>,
    asked: &Descriptor,
    item: &Item,
    applied: &Applied,
) {
    let can_be_listed = applied.limit.features.block.is_some() || is_quota(item, applied);
    if !can_be_listed || !applied.enforced || !applied.is_measured() {
        return;
    }
    let (list, id) = (&shared.watchlist, item.budget());
    let Some(state) = State::of(shared, item, applied, &applied.reading) else {
        list.shard(id).edit_if_any(|budgets| budgets.swap_remove(&id));
        return;
    };
    let limit = || (domain.clone(), applied.limit.public_name.clone());
    let latest = || {
        let entries = asked.entries.iter().map(Entry::detached).collect();
        let descriptor = Descriptor { rate: asked.rate, ..Descriptor::costing(entries, 0) };
        Arc::new(LatestCall { limit: limit(), descriptor })
    };
    let bytes: usize = asked.entries.iter().map(|entry| entry.key.len() + entry.value.len()).sum();
    let (is_short, denied) = (bytes <= MAX_DESCRIPTOR_BYTES, u64::from(state.blocked_until > 0));
    list.shard(id).edit(|budgets| {
        if let Some(watched) = budgets.get_mut(&id) {
            (watched.state, watched.denied) = (state, denied * (watched.denied + 1));
            if is_short && watched.call.descriptor.entries != asked.entries {
                watched.call = latest();
            }
            return;
        }
        let mut room = list.room.lock();
        if is_short && room.take(limit(), shared.settings.top_size) {
            budgets.insert(id, Watched { call: latest(), state, denied });
        } else {
            room.omits_blocked_until = room.omits_blocked_until.max(state.blocked_until);
            room.omits_near_until = room.omits_near_until.max(state.full_at);
        }
    });
}

impl Room {
    fn take(&mut self, limit: (Arc<str>, Arc<str>), size: usize) -> bool {
        if self.total >= MAX_FULL_LIMITS * size {
            return false;
        }
        let taken = self.taken.entry(limit).or_default();
        let has_room = *taken < size;
        *taken += usize::from(has_room);
        self.total += usize::from(has_room);
        has_room
    }
}

impl Watchlist {
    fn shard(&self, id: BudgetId) -> &Shard<BudgetId, Watched> {
        self.budgets.shard(id.key.digest[0].into())
    }

    fn copies(&self) -> Vec<(BudgetId, Watched)> {
        let mut all = Vec::new();
        for shard in self.budgets.shards() {
            let copy = |(&id, own): (&BudgetId, &Watched)| {
                (id, Watched { call: own.call.clone(), ..*own })
            };
            shard.edit(|budgets| all.extend(budgets.iter().map(copy)));
        }
        all
    }

    /// Forgets the budgets whose block and window have ended, and counts the others' places again.
    pub fn remove_expired(&self, now: Micros) {
        let mut taken = HashMap::<_, usize>::default();
        self.budgets.retain(|Watched { call, state, .. }| {
            let is_kept = now < state.blocked_until.max(state.full_at);
            if is_kept {
                *taken.entry(call.limit.clone()).or_default() += 1;
            }
            is_kept
        });
        let mut room = self.room.lock();
        (room.total, room.taken) = (taken.values().sum(), taken);
    }

    pub fn add_to(&self, report: &mut TopReport, policy: &PolicySet, now: Micros) {
        for (id, Watched { call, state, denied }) in self.copies() {
            let (domain, name) = &call.limit;
            let is_secret = |key: &[u8]| policy.is_secret(domain.as_bytes(), key);
            let descriptor = || shown_entries(&call.descriptor.entries, is_secret);
            let State { read_at, blocked_until, full_at, used, limit, may_have_other_limit } =
                state;
            if now < blocked_until {
                let standing = Some(Standing { at: read_at, blocked_until, share: None });
                let counts =
                    CallerCounts { calls: denied.max(1), denied, standing, last_denial: None };
                let (domain, descriptor) = (domain.to_string(), descriptor());
                report.blocked.push(TopCaller { domain, descriptor, counts });
            }
            report.near_quota.extend((now < full_at).then(|| NearQuota {
                domain: domain.to_string(),
                name: name.to_string(),
                budget: format!("{:016x}", u128::from_be_bytes(id.key.digest) >> 64),
                descriptor: descriptor(),
                used,
                limit,
                full_at,
                read_at,
                may_have_other_limit,
            }));
        }
        let room = self.room.lock();
        report.omits_blocked = now < room.omits_blocked_until;
        report.omits_near_quota = now < room.omits_near_until;
    }
}

impl Limiter {
    /// Reads up to `most` of the watched budgets again, starting with those that were read longest ago.
    pub async fn refresh_watchlist(&self, most: usize) {
        let (rules, now) = (self.shared.rules(), self.shared.clock.now());
        let mut due = self.shared.watchlist.copies();
        due.retain(|(_, watched)| watched.state.read_at + FRESH <= now);
        due.sort_unstable_by_key(|(_, watched)| watched.state.read_at);
        let reads = due.iter().take(most).map(|(id, watched)| self.refresh(&rules, *id, watched));
        timeout(READ_TIMEOUT, join_all(reads)).await.ok();
    }

    async fn refresh(&self, rules: &Rules, id: BudgetId, earlier: &Watched) {
        let (shared, LatestCall { limit: (domain, _), descriptor }) =
            (&self.shared, &*earlier.call);
        let request = Request::new(domain.to_string().into(), vec![descriptor.clone()]);
        let (decision, call) = plan(self, rules, &request);
        let mut pairs = call.items.iter().zip(&decision.limits);
        // After a reload, the call may no longer reach this budget.
        let state = match pairs.find(|(item, applied)| item.budget() == id && applied.enforced) {
            Some((item, _)) if item.handling.lacks_overrides => return,
            Some((item, applied)) => match self.chain.read(item).await {
                Ok(reading) => State::of(shared, item, applied, &reading).map(|state| State {
                    may_have_other_limit: earlier.state.may_have_other_limit
                        || state.used > earlier.state.used
                            && has_other_limits(&rules.policy, domain, applied),
                    ..state
                }),
                Err(_) => return,
            },
            None => None,
        };
        shared.watchlist.shard(id).edit(|budgets| {
            // A call that has come meanwhile knows better.
            let watched =
                budgets.get_mut(&id).filter(|own| own.state.read_at == earlier.state.read_at)?;
            match state {
                Some(state) => watched.state = state,
                None => drop(budgets.swap_remove(&id)),
            }
            Some(())
        });
    }
}

#[cfg(test)]
mod tests;
