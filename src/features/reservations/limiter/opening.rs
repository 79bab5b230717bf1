//! Decides a call that has records, and makes sure that they end up agreeing with its answer.
//!
//! Each sending of a check is an *attempt*. The first to reach a store makes the charges there, and later
//! ones with the same request id *join* its record. An attempt *leaves* if it is denied or its caller
//! disconnects. The charges are refunded once every attempt has left.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::timeout_at;

use super::{
    Reservations,
    id::Id,
    parts::{Part, Parts},
    retries::Work,
    update::{Kind, Update, UpdateResult},
};
use crate::{
    algorithm::{Action, Params, Reading, Wait},
    limiter::chain::Waiting,
    policy::FailureAnswer,
    proto::v1::{StoredCharge, StoredRecord},
    store::{ABSENT, Call, Cause, Conflict, Failure, Item, Outcome, StoreId, Verdict},
    time::{Instant, Micros},
};

/// The most times that a call is sent. It is resent only after a conflict with another attempt.
const MOST_PASSES: usize = 8;

/// One sending of a check. Dropping it refunds its charges, unless it has been [kept](Self::keep).
pub struct Attempt {
    pub(super) reservations: Arc<Reservations>,
    pub(super) id: Id,
    pub(super) parts: Vec<Part>,
    /// The records of the parts that were admitted without their stores.
    pub(super) late: Vec<Update>,
    /// The positions in `parts` of those that were charged to this replica's local share.
    pub(super) local: Vec<usize>,
    /// If this is a repeat, the id that the first admitted attempt returned.
    first_id: Option<Id>,
    /// Some charges cannot be refunded, so the records must stay, or a repeat would make those charges again.
    never_leaves: bool,
    /// What is left of the wait for the turns that earlier attempts have taken in leaky buckets.
    earlier_delay: Micros,
}

impl Reservations {
    /// Decides a call by `deadline`. The work runs to completion even if the future is dropped.
    pub async fn decide(
        self: &Arc<Self>,
        Parts { id, all: parts, has_request_id }: Parts,
        call: &Arc<Call>,
        deadline: Option<Instant>,
    ) -> Result<(Verdict, Attempt), Failure> {
        let (late, local, first_id) = Default::default();
        let mut attempt = Attempt {
            reservations: self.clone(),
            id,
            parts,
            late,
            local,
            first_id,
            never_leaves: false,
            earlier_delay: 0,
        };
        let task_call = call.clone();
        let deciding = self.background.uncancellable(async move {
            let verdict = attempt.decide(&task_call, has_request_id, deadline).await?;
            if verdict.allowed {
                let is_final =
                    |item: &Item| item.params().is_unconditional() || item.record.is_none();
                attempt.never_leaves = has_request_id && task_call.items.iter().any(is_final);
                attempt.note_late_parts(&task_call, &verdict).await;
            } else {
                let is_denied_by_failure =
                    |outcome: &Outcome| !outcome.reading.fits && outcome.degraded().is_some();
                until(deadline, attempt.leave(verdict.outcomes.iter().any(is_denied_by_failure)))
                    .await;
            }
            Ok((verdict, attempt))
        });
        Waiting::for_call(call, deciding).await
    }
}

impl Attempt {
    /// The reservation id for the caller. None if no limit has `hold`.
    pub fn reservation(&self) -> Option<String> {
        let id = self.first_id.as_ref().unwrap_or(&self.id);
        (!id.places.is_empty()).then(|| id.text())
    }

    pub fn earlier_delay(&self) -> Micros {
        self.earlier_delay
    }

    /// Keeps the call's wait in a queue out of the latency that its adaptive limits measure. If a store fails
    /// here, that only makes one sample too slow.
    pub fn note_delay(&self, delay: Micros) {
        let is_adaptive =
            |charge: &StoredCharge| charge.pool.as_ref().is_some_and(|pool| pool.limit > 0);
        let is_due =
            |part: &&Part| part.is_charged() && part.record.charges.iter().any(is_adaptive);
        for part in self.parts.iter().filter(|_| delay > 0 && !self.is_repeat()).filter(is_due) {
            let (reservations, update) =
                (self.reservations.clone(), self.update(part, Kind::Delay(delay)));
            self.reservations
                .background
                .spawn(async move { drop(reservations.apply(&update).await) });
        }
    }

    /// Keeps the charges, because the caller is getting its answer, and queues any late records.
    pub fn keep(&mut self) {
        self.late.drain(..).for_each(|update| self.reservations.retry_later(Work::Update(update)));
        self.parts.clear();
        self.local.clear();
    }

    pub(super) fn is_repeat(&self) -> bool {
        self.first_id.is_some()
    }

    async fn decide(
        &mut self,
        planned: &Arc<Call>,
        has_request_id: bool,
        deadline: Option<Instant>,
    ) -> Result<Verdict, Failure> {
        let (mut call, mut looks) = (planned.clone(), Vec::new());
        // Check for a repeat first, or an item with no record would be charged again before any conflict.
        if has_request_id && planned.items.iter().any(|item| item.record.is_none()) {
            self.join(vec![0], deadline).await;
            if self.is_repeat() {
                let has_turn = |&at: &usize| {
                    self.parts[at].record.charges.iter().any(|charge| charge.delays_call)
                };
                self.join((1..self.parts.len()).filter(has_turn).collect(), deadline).await;
            }
            (call, looks) = self.rest_of(planned);
        }
        for _ in 0..MOST_PASSES {
            let mut verdict = self.reservations.chain.decide(&call, deadline).await;
            let Some(conflict) = verdict.conflict.take() else {
                for position in looks {
                    let reading = &mut verdict.outcomes[position].reading;
                    *reading = Reading {
                        fits: true,
                        charged: false,
                        retry: Wait::NONE,
                        charge_position: None,
                        ..*reading
                    };
                }
                return Ok(verdict);
            };
            if planned.is_abandoned() {
                break;
            }
            let admitted = self.learn(&conflict)?;
            self.join(admitted, deadline).await;
            (call, looks) = self.rest_of(planned);
        }
        Err(Cause::Overloaded.not_run())
    }

    /// Updates the parts from a conflict. Returns the positions of those that another attempt has charged.
    fn learn(&mut self, conflict: &Conflict) -> Result<Vec<usize>, Failure> {
        let mut admitted = Vec::new();
        for (position, part) in
            self.parts.iter_mut().enumerate().filter(|(_, part)| !part.is_charged())
        {
            let mut version = part.write.expected[0].1;
            if let Some((_, found)) = conflict.found.iter().find(|(key, _)| *key == part.key()) {
                let read = |found| StoredRecord::read(found).ok_or(Cause::Unreadable.not_run());
                match found.as_ref().map(read).transpose()? {
                    Some(record) if record.is_admitted() => admitted.push(position),
                    record => {
                        version = found.as_ref().map_or(ABSENT, |found| found.version);
                        part.record.early_settles = record.unwrap_or_default().early_settles;
                    }
                }
            }
            part.expect(version, self.reservations.chain.stores.get(part.store).now());
        }
        Ok(admitted)
    }

    async fn join(&mut self, positions: Vec<usize>, deadline: Option<Instant>) {
        let join = async |&position: &usize| {
            let update = self.update(&self.parts[position], Kind::Join);
            until(deadline, self.reservations.apply(&update)).await
        };
        let results = join_all(positions.iter().map(join)).await;
        for (position, result) in positions.into_iter().zip(results) {
            match result {
                Some(Ok(UpdateResult::Joined { id_rest, is_open, turn_at, .. })) => {
                    self.parts[position].is_joined = true;
                    let now = self.reservations.chain.stores.get(self.parts[position].store).now();
                    self.earlier_delay = self.earlier_delay.max(turn_at.saturating_sub(now));
                    if position == 0 {
                        let first_id = Id::with_rest(self.id.address, &id_rest);
                        self.first_id = Some(first_id.unwrap_or_else(|| self.id.clone()));
                        if !is_open {
                            self.parts.iter_mut().for_each(|part| part.is_joined = true);
                        }
                    }
                }
                Some(Ok(_)) => {}
                Some(Err(failure)) => self.parts[position].is_in_doubt |= failure.in_doubt,
                None => self.parts[position].is_in_doubt = true,
            }
        }
    }

    /// Rebuilds the call so that items already charged only read their budgets. Also returns their positions.
    fn rest_of(&self, planned: &Call) -> (Arc<Call>, Vec<usize>) {
        let mut items = planned.items.clone();
        let mut looks: Vec<_> = (0..items.len()).filter(|_| self.is_repeat()).collect();
        for part in self.parts.iter().filter(|_| !self.is_repeat()) {
            part.positions.iter().for_each(|&at| items[at].record = Some(part.write.clone()));
            looks.extend(part.positions.iter().filter(|_| part.is_charged()));
        }
        for &position in &looks {
            let item = &mut items[position];
            let params =
                Params { action: Action::ChargeAdmitted, cost: 0, shadow: true, ..*item.params() };
            (item.check.params, item.record) = (params, None);
            item.features = item.features.for_correction();
            item.handling.on_failure = FailureAnswer::Open;
        }
        (Arc::new(Call::of(items)), looks)
    }

    pub(super) fn update(&self, part: &Part, kind: Kind) -> Update {
        Update {
            store: part.store,
            key: part.key(),
            secret: self.id.secret,
            late_until: None,
            kept_for: 0,
            kind,
        }
    }

    /// Withdraws this attempt from its records. The future ends when the stores that are known to have its
    /// charges have been told, and the work continues if it is dropped.
    fn leave(&mut self, is_excused: bool) -> impl Future<Output = ()> + use<> {
        let (reservations, mut updates) = (self.reservations.clone(), Vec::new());
        for &position in &self.local {
            updates.push(Update {
                store: StoreId::LOCAL,
                ..self.update(&self.parts[position], Kind::Leave { is_excused })
            });
        }
        for part in &self.parts {
            let update = self.update(part, Kind::Leave { is_excused });
            if part.is_charged() {
                updates.push(update);
            } else if part.may_be_charged() {
                let now = reservations.chain.stores.get(part.store).now();
                let late_until = Some(now + reservations.retry_span(part.store));
                reservations.retry_later(Work::Update(Update { late_until, ..update }));
            }
        }
        (self.parts, self.late, self.local) = Default::default();
        self.reservations.background.uncancellable(async move {
            join_all(updates.into_iter().map(|update| reservations.apply_or_retry(update))).await;
        })
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if self.never_leaves {
            self.keep();
        } else if !self.parts.is_empty() {
            drop(self.leave(false));
        }
    }
}

async fn until<T>(deadline: Option<Instant>, work: impl Future<Output = T>) -> Option<T> {
    match deadline {
        Some(deadline) => timeout_at(deadline, work).await.ok(),
        None => Some(work.await),
    }
}
