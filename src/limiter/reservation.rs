//! Opens, renews and settles reservations.
//!
//! A reservation is a record of an admitted call's charges. Whoever takes the record from the store
//! amends those charges, which is what makes settling happen once.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use futures_util::future::join_all;
use prost::Message;

use super::{Applied, Decision, Limiter};
use crate::{
    algorithm::{Action, Check, Kind, Mark, Terms},
    policy::{BudgetKey, Calendar},
    proto::v1::{StoredCharge, StoredReservation},
    store::{Call, Claim, Failure, ReservationKey, Store},
    time::{Instant, Micros},
};

fn key_of(id: &[u8]) -> ReservationKey {
    let hash = blake3::hash(id);
    std::array::from_fn(|index| hash.as_bytes()[index])
}

fn takes_a_slot(terms: &Terms) -> bool {
    terms.kind == Kind::Concurrency && terms.action == Action::ChargeAdmitted && terms.cost > 0
}

/// Frees the slots that a call may have taken, unless its caller gets the answer. Nobody else would
/// know the reservation.
pub struct SlotGuard<'a> {
    limiter: &'a Limiter,
    call: Option<Arc<Call>>,
}

impl<'a> SlotGuard<'a> {
    pub fn new(limiter: &'a Limiter, call: &Arc<Call>) -> Self {
        let needed = call.checks.iter().any(|check| takes_a_slot(&check.terms));
        Self { limiter, call: needed.then(|| call.clone()) }
    }

    pub fn disarm(&mut self) {
        self.call = None;
    }
}

impl Drop for SlotGuard<'_> {
    fn drop(&mut self) {
        let Some(call) = &self.call else { return };
        for (key, Check { terms, .. }) in call.keys.iter().zip(&call.checks) {
            for store in self.limiter.stores().filter(|_| takes_a_slot(terms)) {
                drop(store.decide(&Call::single(*key, terms.giving_back(1)), None));
            }
        }
    }
}

impl Limiter {
    /// The store, and then the memory that stands in for it when it fails.
    pub(super) fn stores(&self) -> impl Iterator<Item = Store> {
        let stand_in = matches!(self.store, Store::Redis(_))
            .then(|| Store::Memory(self.shared.memory.clone()));
        [self.store.clone()].into_iter().chain(stand_in)
    }

    /// Opens the reservation of an admitted call, and gives its id.
    pub(super) async fn reserve(
        &self,
        decision: &Decision<'_>,
        call: &Call,
        deadline: Option<Instant>,
    ) -> Option<String> {
        let hold = decision.limits.iter().filter_map(Applied::hold).max()?;
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).ok()?;
        let id = BASE64_URL_SAFE_NO_PAD.encode(secret);

        // Each store gets the charges that were made in it. A slot may be in either, and freeing it
        // twice does no harm.
        for (store, local) in self.stores().zip([false, true]) {
            let parts = decision.limits.iter().zip(call.keys.iter().zip(&call.checks));
            let charges = parts.filter_map(|(applied, (key, check))| {
                let is_own = applied.reading.charged && applied.degraded == local;
                let adjustable = is_own && applied.limit.cost.is_none();
                let hold = applied.hold().filter(|_| adjustable || takes_a_slot(&check.terms))?;
                Some(describe(applied, key, &check.terms, hold))
            });
            let contents = StoredReservation { charges: charges.collect() }.encode_to_vec();
            match store.reserve(key_of(id.as_bytes()), hold, contents, deadline).await {
                Ok(()) if !decision.is_degraded() => break,
                Ok(()) => {}
                Err(failure) => self.shared.metrics.store.failures[failure.cause()].increment(1),
            }
        }
        Some(id)
    }

    /// False if the reservation is not open. It is carried through even if the future is dropped.
    pub fn settle(
        self: &Arc<Self>,
        id: &[u8],
        cost: Option<u64>,
    ) -> impl Future<Output = Result<bool, Failure>> + use<> {
        let (limiter, key) = (self.clone(), key_of(id));
        let task = self.background.spawn(async move {
            let settled = limiter.amend(key, Claim::Settle, cost).await;
            limiter.shared.metrics.settled(settled.ok());
            settled
        });
        async { task.await.unwrap_or(Err(Failure::Unavailable)) }
    }

    pub async fn renew(&self, id: &[u8]) -> Result<bool, Failure> {
        self.amend(key_of(id), Claim::Renew, None).await
    }

    async fn amend(
        &self,
        key: ReservationKey,
        claim: Claim,
        cost: Option<u64>,
    ) -> Result<bool, Failure> {
        let mut outcome = Ok(false);
        for (store, local) in self.stores().zip([false, true]) {
            let claimed = store.claim(key, claim).await;
            let Ok(Some((age, contents))) = claimed else {
                outcome =
                    outcome.and_then(|found| if found { Ok(true) } else { claimed.map(|_| false) });
                continue;
            };
            let record =
                StoredReservation::decode(&contents[..]).map_err(|_| Failure::Unreadable)?;
            let held = record.charges.iter().filter(|charge| age < charge.hold);
            let calls: Vec<_> =
                held.filter_map(|charge| amendment(charge, claim, cost, store.now())).collect();
            let slots =
                calls.iter().filter(|call| local && call.checks[0].terms.kind == Kind::Concurrency);
            slots.for_each(|call| drop(self.store.decide(call, None)));
            join_all(calls.iter().map(|call| store.decide(call, None))).await;
            calls.iter().for_each(|call| self.shared.denials.void(&call.keys[0]));
            outcome = Ok(true);
        }
        outcome
    }
}

fn describe(applied: &Applied, key: &BudgetKey, terms: &Terms, hold: Micros) -> StoredCharge {
    StoredCharge {
        digest: key.digest.to_vec().into(),
        partition: key.partition.into(),
        kind: terms.kind as u32,
        period: terms.period,
        rate: terms.rate,
        ceiling: terms.ceiling,
        estimate: terms.cost,
        mark: Mark::number(terms.mark.or(applied.reading.mark)),
        hold,
        calendar: applied.limit.calendar.as_ref().map(Calendar::to_string).unwrap_or_default(),
    }
}

fn amendment(
    charge: &StoredCharge,
    claim: Claim,
    cost: Option<u64>,
    now: Micros,
) -> Option<Arc<Call>> {
    let StoredCharge { period, rate, ceiling, estimate, mark, .. } = *charge;
    let kind = Kind::numbered(charge.kind)?;
    let edges = Calendar::parse(&charge.calendar)
        .map_or(Default::default(), |calendar| calendar.edges(now));
    let made = Terms {
        edges,
        mark: kind.mark(mark),
        ..Terms::of_past_charge(kind, period, rate, ceiling)
    };
    let terms = match (kind, claim, cost) {
        (Kind::Concurrency, Claim::Settle, _) => made.giving_back(1),
        (Kind::Concurrency, Claim::Renew, _) => made.topping_up(1),
        (_, _, Some(cost)) if cost < estimate => made.giving_back(estimate - cost),
        (Kind::SlidingLog, _, Some(cost)) if cost > estimate => made.topping_up(cost - estimate),
        // To the current window: its own may have ended, and the cost must not escape.
        (_, _, Some(cost)) if cost > estimate => made.marked(None).topping_up(cost - estimate),
        _ => return None,
    };
    Some(Call::single(
        BudgetKey::new(charge.digest[..].try_into().ok()?, charge.partition as u8),
        terms,
    ))
}
