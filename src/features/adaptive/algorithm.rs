//! Adjusts a concurrency limit to what its service can take. `redis.lua` does the same in Redis.
//!
//! Three things move the limit:
//!
//! - **Latency.** In a saturated service, latency grows with the calls in flight (Little's law). So if a
//!   window of calls took twice the target, the limit should be half of the one that admitted them.
//! - **Errors**, which [`errors`] weighs.
//! - **Time.** A limit that is not the bottleneck learns nothing, so it returns to its ceiling.
//!
//! Each sample carries the limit that admitted its call, so that calls from an old limit do not move the new
//! one again.

mod errors;

use self::errors::ErrorState;
use crate::time::{DAY, HOUR, Micros, SECOND};

/// How long expired permits are kept, so that those which expire during a pause in the calls are counted.
pub const PERMIT_RETENTION: Micros = HOUR;
const SMALLEST_WINDOW: f64 = 8.0;
const LARGEST_WINDOW: f64 = 128.0;
/// Caps a sample's latency at this multiple of the target, so that one very slow call cannot dominate.
const SLOWEST: f64 = 8.0;
/// A reply is instant if it takes at most this share of the target, as a health check or a cache hit does.
const INSTANT: f64 = 1.0 / 8.0;
/// So many instant replies for each other one are left out of the mean. Any more show a quick service.
const IGNORED_INSTANTS: f64 = 8.0;
/// What an instant reply counts for in filling a window. They come first, ahead of their slow companions.
const INSTANT_WEIGHT: f64 = 1.0 / 32.0;
/// How many seconds the limit must have had room to spare before it starts to return to its ceiling.
const REST: f64 = 8.0;
/// How many seconds it then takes to rise by the whole ceiling.
const RECOVERY: f64 = 12.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adaptive {
    pub min: u64,
    pub latency: Micros,
    /// The limit that [`AdaptiveState`] holds a fraction of. Rules that share a budget share the fraction.
    pub limit: u64,
}

/// How a call went.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    pub is_overloaded: bool,
    pub latency: Micros,
    /// The limit that admitted the call, and the permits that were then in use, with its own.
    pub slots: u64,
    pub used: u64,
}

/// A budget's permits, as a call finds them.
#[derive(Clone, Copy)]
pub struct Permits {
    pub ceiling: u64,
    pub open: u64,
    /// How many have run out unsettled since the last call.
    pub expired: u64,
}

/// The current state of one budget's adaptive limit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AdaptiveState {
    /// The current limit as a fraction of [`Adaptive::limit`]. 0 means that it is still at the ceiling.
    fraction: f64,
    changed_at: Micros,
    /// What is left of [`REST`].
    rest: f64,
    window: Window,
    errors: ErrorState,
}

/// Sums over the calls that have been served since the last window closed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Window {
    calls: f64,
    latency: f64,
    /// Of the limits that admitted the calls, each times its call's weight.
    fraction: f64,
    instants: f64,
}

fn is_crowded(used: f64, slots: f64) -> bool {
    4.0 * used >= 3.0 * slots
}

impl AdaptiveState {
    /// When the state can be dropped.
    pub fn expires_at(&self) -> Micros {
        self.changed_at + DAY
    }

    /// Updates the state with the time that has passed and a finished call, and returns the limit.
    pub fn adapt(
        &mut self,
        adaptive: &Adaptive,
        permits: Permits,
        sample: Option<Sample>,
        now: Micros,
    ) -> u64 {
        if now >= self.expires_at() {
            *self = Self::default();
        }
        let (limit, min) = (adaptive.limit as f64, adaptive.min as f64);
        let (ceiling, used) = (permits.ceiling as f64, (permits.open + permits.expired) as f64);
        let mut slots =
            if self.fraction > 0.0 { (self.fraction * limit).min(ceiling) } else { ceiling };
        if slots < ceiling || permits.expired > 0 || sample.is_some() {
            // Another rule with a lower `min` may already have taken the limit below this rule's.
            let least = min.min(slots);
            slots = self.recover(slots, slots.max(min), used, ceiling, now);
            if slots >= ceiling {
                self.errors.end_search();
            }
            let before = slots;
            if permits.expired > 0 {
                slots = self.errors.add(permits.expired as f64, used, slots, slots, now);
            }
            match sample {
                Some(Sample { is_overloaded: true, used, slots: then, .. }) => {
                    slots = self.errors.add(1.0, used as f64, then as f64, slots, now);
                }
                Some(sample) => {
                    self.errors.forgive();
                    slots = self.add_served(adaptive, sample, used, slots, now);
                }
                None => {}
            }
            if slots < before {
                self.rest = REST;
            }
            slots = slots.max(least).min(ceiling);
            (self.fraction, self.changed_at) = (slots / limit, now.max(self.changed_at));
        }
        (slots + 0.5).floor().max(min).min(ceiling) as u64
    }

    /// Accounts for the time since the last call, throughout which at least `used` permits were open.
    /// Crowded time adds to the rest, so that a short lull in an overload does not lift the limit.
    fn recover(&mut self, slots: f64, in_force: f64, used: f64, ceiling: f64, now: Micros) -> f64 {
        let seconds = now.saturating_sub(self.changed_at) as f64 / SECOND as f64;
        if is_crowded(used, in_force) {
            self.rest = (self.rest + seconds).min(REST);
            return slots;
        }
        let rising = (seconds - self.rest).max(0.0);
        if rising > 0.0 && self.rest > 0.0 {
            // What is in the window belongs to the overload that has ended.
            self.window = Window::default();
        }
        self.rest = (self.rest - seconds).max(0.0);
        (slots + ceiling * rising / RECOVERY).min(ceiling)
    }

    /// Adds a call to the window. If that completes the window, returns the limit that follows from it.
    fn add_served(
        &mut self,
        adaptive: &Adaptive,
        sample: Sample,
        used: f64,
        slots: f64,
        now: Micros,
    ) -> f64 {
        let (target, limit) = (adaptive.latency as f64, adaptive.limit as f64);
        let (latency, window) = (sample.latency as f64, &mut self.window);
        window.calls += 1.0;
        window.latency += latency.min(SLOWEST * target);
        let is_instant = latency <= INSTANT * target;
        window.instants += f64::from(is_instant);
        window.fraction +=
            sample.slots as f64 / limit * if is_instant { INSTANT_WEIGHT } else { 1.0 };

        let others = window.calls - window.instants;
        let weight = others + INSTANT_WEIGHT * window.instants;
        let size = (sample.used as f64 / 2.0).clamp(SMALLEST_WINDOW, LARGEST_WINDOW);
        let counted = window.calls - window.instants.min(IGNORED_INSTANTS * others);
        // How many times quicker than the target the calls were.
        let speed = target * counted / window.latency.max(1.0);
        // A window is also complete once it is too slow for any further calls to make up.
        let is_complete =
            weight >= size || weight >= SMALLEST_WINDOW && window.latency > size * target;
        // Only a slow call lowers the limit, so that a window left over from an overload does not.
        if !is_complete || speed < 1.0 && latency <= target {
            return slots;
        }
        let then = window.fraction * limit / weight;
        let are_others_quick = others == 0.0 || window.latency <= target * others;
        *window = Window::default();
        if speed < 1.0 {
            return (then * speed).min(slots).max(slots / 2.0);
        }
        let then = then.min(slots);
        let wanted = match is_crowded(used.max(sample.used as f64), slots) {
            // Half the way, since a window's mean is noisy.
            true if are_others_quick => (then * (1.0 + speed) / 2.0).min(2.0 * then) + 1.0,
            _ => then * speed.min(1.1),
        };
        self.errors.allow_rise(then, slots, wanted.max(slots), now)
    }
}
