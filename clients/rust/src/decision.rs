//! What Penstock answers.

use std::time::Duration;

use crate::{Reservation, WhenAway, wire};

/// Dropping it settles its reservation, so keep it until the work is done.
#[derive(Debug)]
#[must_use = "the call may have been denied"]
#[non_exhaustive]
pub struct Decision {
    /// Whether to go ahead.
    pub allowed: bool,
    /// On a denial, until the same call would pass. None if it never would, or Penstock is away.
    pub retry_after: Option<Duration>,
    /// Penstock gave no answer, so this is the one chosen by [`WhenAway`].
    pub away: bool,
    /// Penstock answered without its store.
    pub degraded: bool,
    /// Every limit that applied, shadows aside.
    pub limits: Vec<LimitStatus>,
    /// How many times the check was tried.
    pub attempts: u32,
    /// It does nothing unless the call was allowed and a limit has `hold`.
    pub reservation: Reservation,
}

/// One limit, as the call left it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LimitStatus {
    /// As the policy has it.
    pub name: String,
    /// Whether this limit alone would allow the call.
    pub allowed: bool,
    /// What a full budget admits at once.
    pub limit: u64,
    /// Zero if the decision is degraded.
    pub remaining: u64,
    /// What is spent after the call. A settle can take it past `limit`.
    pub used: u64,
    /// The credit that the budget has left, which `remaining` includes.
    pub credit: u64,
    /// Until the budget is full again.
    pub reset_after: Duration,
    /// If a fair limit denies: "share" or "pool". If the limit is paused: "paused".
    pub shortage: Option<String>,
}

pub(crate) fn duration(wire: Option<prost_types::Duration>) -> Option<Duration> {
    wire?.try_into().ok()
}

impl Decision {
    pub(crate) fn without_answer(
        when_away: WhenAway,
        attempts: u32,
        reservation: Reservation,
    ) -> Self {
        let answer =
            wire::CheckResponse { allowed: when_away == WhenAway::Open, ..Default::default() };
        Self { away: true, ..Self::of(&answer, attempts, reservation) }
    }

    pub(crate) fn of(
        answer: &wire::CheckResponse,
        attempts: u32,
        reservation: Reservation,
    ) -> Self {
        let status = |own: &wire::LimitStatus| LimitStatus {
            name: own.name.clone(),
            allowed: own.allowed,
            limit: own.limit,
            remaining: own.remaining,
            used: own.used,
            credit: own.credit,
            reset_after: duration(own.reset_after).unwrap_or_default(),
            shortage: Some(own.shortage.clone()).filter(|text| !text.is_empty()),
        };
        Self {
            allowed: answer.allowed,
            retry_after: duration(answer.retry_after).filter(|_| !answer.allowed),
            away: false,
            degraded: answer.degraded,
            limits: answer.limits.iter().map(status).collect(),
            attempts,
            reservation,
        }
    }
}
