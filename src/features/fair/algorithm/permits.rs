//! Shares a concurrency limit. `permits.lua` does the same floating-point operations in the same order.
//!
//! Penstock cannot queue a call for a permit, so a denial leaves a claim in its place. A tenant may take a
//! permit unless all the free ones are needed to bring the claimants up to its own level, which is what it
//! holds divided by its weight. That gives weighted max-min shares, whoever asks first.

use crate::{
    algorithm::{Action, MAX_USED, Meter, Params},
    time::{Micros, SECOND},
};

/// How long a tenant is remembered after a call, and a claim after a denial.
const MEMORY: Micros = 3 * SECOND;
/// A pool remembers this many tenants. Of more, they are a sample that all the others have to pass.
const MOST_TENANTS: usize = 16;
/// So many of the places go to the lowest levels, so that nobody starves. The rest go to the latest denials,
/// which show the level at which the greedy tenants stand.
const NEEDIEST: usize = 4;
/// Tenants with no claim only show that some room is wanted, so two of them are enough.
const MOST_WITHOUT_CLAIM: usize = 2;
/// After waiting this long, a tenant goes ahead of its equals. Before that, whoever asks first wins a tie.
const LONG_WAIT: Micros = SECOND;
const SPARE_ONE_IN: u64 = 200;
/// The share of turnovers in which weight does not decide who gets a first permit.
const EQUAL_TURNS: f64 = 1.0 / 16.0;
const GOLDEN_RATIO: f64 = 0.618_033_988_749_895;
/// Keeps a rounding error from breaking a tie.
const EPSILON: f64 = 1e-6;

/// The tenants that have recently asked one pool for a permit.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Claims {
    /// How often the pool has been given out while there were claims.
    turnovers: f64,
    tenants: Vec<Known>,
}

/// A tenant, as one of its calls finds it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Asker {
    pub id: u32,
    pub weight: u16,
    /// Its rule's `limit`. A claim does not hold against a call with a higher one.
    pub priority: u64,
    pub held: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Known {
    tenant: Asker,
    remembered_until: Micros,
    /// How many permits it would hold if its denied calls had been admitted.
    wanted: u64,
    wanted_until: Micros,
    /// It took all that it had claimed and was denied again, so it may want any number.
    is_greedy: bool,
    /// When it was first denied since its last admitted call. 0 if it has not been.
    waiting_since: Micros,
}

impl Asker {
    fn level(&self, rounding: f64) -> f64 {
        (self.held as f64 + rounding) / f64::from(self.weight)
    }
}

/// The parameters of the tenant's check. If the pool's own check fails, the tenant is not blamed.
pub fn tenant_params(pool: &Params, used: u64, reserve: u64) -> Params {
    let is_reserved =
        pool.capacity.checked_sub(used + pool.need).is_some_and(|left| left < reserve);
    Params { capacity: if is_reserved { 0 } else { MAX_USED }, need: 1, ..*pool }
}

impl Claims {
    pub fn expires_at(&self) -> Micros {
        self.tenants.iter().map(|known| known.remembered_until).max().unwrap_or(0)
    }

    /// Returns the reserve for a tenant's check. If the check `is_call`, notes how it fares.
    pub fn reserve_for(
        &mut self,
        asker: Asker,
        pool: &Params,
        meter: &Meter,
        is_call: bool,
    ) -> u64 {
        let now = meter.time();
        self.advance(now);
        if pool.action == Action::Refund {
            self.set_held(asker.id, asker.held.saturating_sub(pool.cost.min(1)));
            return 0;
        }
        let reserve =
            self.kept_from(&asker, pool.capacity).max(self.must_yield(&asker, now).into());
        if is_call && pool.action == Action::ChargeAdmitted && pool.need <= pool.capacity {
            match meter.used() + pool.need + reserve <= pool.capacity {
                true => self.admit(asker, pool.capacity, now),
                false => self.deny(asker, now),
            }
        }
        // A renewal keeps a permit that the tenant already has.
        if pool.is_unconditional() { 0 } else { reserve }
    }

    fn advance(&mut self, now: Micros) {
        self.tenants.retain(|known| now < known.remembered_until);
        for known in self.tenants.iter_mut().filter(|known| now >= known.wanted_until) {
            (known.wanted, known.is_greedy, known.waiting_since) = (0, false, 0);
        }
        if self.tenants.is_empty() {
            self.turnovers = 0.0;
        }
    }

    /// Shares are rounded at a different point in each turnover, so that fractions of a permit even out.
    /// Now and then the point is 0, where all who hold nothing are equal, so that the lightest gets a turn.
    fn rounding(&self) -> f64 {
        let point = (0.5 + self.turnovers.floor() * GOLDEN_RATIO).fract();
        if point < EQUAL_TURNS { 0.0 } else { point }
    }

    /// How many permits the asker must leave free for others.
    fn kept_from(&self, asker: &Asker, capacity: u64) -> u64 {
        let rounding = self.rounding();
        let level = asker.level(rounding);
        let (mut behind, mut claimed, mut competes) = (0, 0, false);
        for Known { tenant, wanted, is_greedy, .. } in &self.tenants {
            if tenant.id != asker.id && tenant.priority >= asker.priority {
                let to_be_level = level * f64::from(tenant.weight) - rounding - EPSILON;
                let due = to_be_level.ceil() as u64;
                let claim = if *is_greedy { due } else { due.min(*wanted) };
                behind += due.saturating_sub(tenant.held);
                claimed += claim.saturating_sub(tenant.held);
                competes |= *wanted > 0 && to_be_level >= 0.75 * tenant.held as f64;
            }
        }
        // A few more are kept for tenants that are behind, so that their calls need not be denied first.
        let headroom = ((capacity as f64).sqrt() / 3.0).max(1.0) as u64;
        // In a large pool, a tenant that is near a claimant's level also leaves some for those that call too
        // seldom to be known.
        let spare = if competes { (capacity / SPARE_ONE_IN).min(headroom) } else { 0 };
        behind.min(claimed + headroom) + spare
    }

    /// Whether the last free permit is for a tenant that is no higher and has waited longer. Without this, a
    /// pool with fewer permits than tenants would always serve those that ask most often.
    fn must_yield(&self, asker: &Asker, now: Micros) -> bool {
        let rounding = self.rounding();
        let waiting = || self.tenants.iter().filter(|known| known.waiting_since > 0);
        let own = waiting().filter(|known| known.tenant.id == asker.id);
        let own_since = own.map(|known| known.waiting_since).min().unwrap_or(now);
        waiting().any(|Known { tenant, waiting_since, .. }| {
            *waiting_since < own_since
                && waiting_since + LONG_WAIT <= now
                && tenant.priority >= asker.priority
                && tenant.level(rounding) <= asker.level(rounding)
        })
    }

    fn admit(&mut self, asker: Asker, capacity: u64, now: Micros) {
        if self.tenants.iter().any(|known| known.wanted > 0) {
            self.turnovers += 1.0 / capacity as f64;
        }
        if let Some(known) = self.entry(Asker { held: asker.held + 1, ..asker }, false, now) {
            (known.is_greedy, known.waiting_since) = (false, 0);
        }
    }

    fn deny(&mut self, asker: Asker, now: Micros) {
        if let Some(known) = self.entry(asker, true, now) {
            known.is_greedy |= (1..=asker.held).contains(&known.wanted);
            known.wanted = (known.wanted.max(asker.held) + 1).min(asker.priority);
            known.wanted_until = now + MEMORY;
            if known.waiting_since == 0 {
                known.waiting_since = now;
            }
        }
    }

    fn set_held(&mut self, id: u32, held: u64) {
        for known in self.tenants.iter_mut().filter(|known| known.tenant.id == id) {
            known.tenant.held = held;
        }
    }

    /// Renews or adds the asker's entry. None if there is no room for it.
    fn entry(&mut self, asker: Asker, claims: bool, now: Micros) -> Option<&mut Known> {
        self.set_held(asker.id, asker.held);
        let is_own =
            |known: &Known| (known.tenant.id, known.tenant.priority) == (asker.id, asker.priority);
        let new = Known {
            tenant: asker,
            remembered_until: now + MEMORY,
            wanted: 0,
            wanted_until: 0,
            is_greedy: false,
            waiting_since: 0,
        };
        if let Some(at) = self.tenants.iter().position(is_own) {
            let known = &mut self.tenants[at];
            (known.tenant, known.remembered_until) = (asker, new.remembered_until);
            return Some(known);
        }
        let at = self.place_for(&asker, claims)?;
        match self.tenants.get_mut(at) {
            Some(displaced) => *displaced = new,
            None => self.tenants.push(new),
        }
        self.tenants.get_mut(at)
    }

    /// Returns the place for a new entry, which may be another tenant's. None if there is no room for it.
    fn place_for(&self, asker: &Asker, claims: bool) -> Option<usize> {
        let count = self.tenants.len();
        let without_claim = self.tenants.iter().filter(|known| known.wanted == 0).count();
        if count < MOST_TENANTS && (claims || without_claim < MOST_WITHOUT_CLAIM) {
            return Some(count);
        }
        let (mut least_needy, mut least_need) = (None, (!claims, asker.level(0.5)));
        let (mut stalest, mut earliest) = (None, Micros::MAX);
        for (at, known) in self.tenants.iter().enumerate() {
            let need = (known.wanted == 0, known.tenant.level(0.5));
            if need > least_need && (at < NEEDIEST || known.wanted == 0) {
                (least_needy, least_need) = (Some(at), need);
            }
            if claims && at >= NEEDIEST && known.wanted_until < earliest {
                (stalest, earliest) = (Some(at), known.wanted_until);
            }
        }
        least_needy.or(stalest)
    }
}
