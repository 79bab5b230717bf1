//! Adjusts a concurrency limit until calls take the target latency.
//!
//! In a saturated service, latency grows with the calls in flight (Little's law). So if a window of calls
//! took twice the target, the limit should be half of the one that admitted them. Each sample carries the
//! limit that admitted its call, so that slow calls from an old limit do not lower the new one again.
//! `redis.lua` does the same in Redis.

use crate::time::{DAY, HOUR, Micros};

/// How long expired permits are kept, so that those which expire during a pause in the calls are counted.
pub const PERMIT_RETENTION: Micros = HOUR;
const SMALLEST_WINDOW: f64 = 8.0;
const LARGEST_WINDOW: f64 = 128.0;
/// Caps a sample's latency at this multiple of the target, so that one very slow call cannot dominate.
const SLOWEST: f64 = 8.0;
/// After an overload or an expired permit, the limit does not rise for this many windows.
const WINDOWS_OF_REST: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Adaptive {
    pub min: u64,
    pub latency: Micros,
    /// The limit that [`AdaptiveState`] holds a fraction of. Rules that share a budget share the fraction.
    pub limit: u64,
}

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sample {
    Overloaded,
    Served {
        latency: Micros,
        /// The limit when the call was admitted.
        slots: u64,
        /// Whether that limit was the bottleneck.
        was_crowded: bool,
    },
}

impl Sample {
    pub fn is_crowded(used: u64, slots: u64) -> bool {
        4 * used >= 3 * slots
    }
}

/// The current state of one budget's adaptive limit.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AdaptiveState {
    /// The current limit as a fraction of [`Adaptive::limit`]. 0 means that it is still at the ceiling.
    fraction: f64,
    changed_at: Micros,
    windows_of_rest: f64,
    window: Window,
}

/// Sums over the calls that have been served since the last window closed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Window {
    calls: f64,
    latency: f64,
    fraction: f64,
    crowded: f64,
}

impl AdaptiveState {
    /// When the state expires, and the limit returns to its ceiling.
    pub fn expires_at(&self) -> Micros {
        self.changed_at + DAY
    }

    /// Updates the state with the number of `expired` permits and a finished call, and returns the limit.
    pub fn adapt(
        &mut self,
        adaptive: &Adaptive,
        ceiling: u64,
        expired: u64,
        sample: Option<Sample>,
        now: Micros,
    ) -> u64 {
        if now >= self.expires_at() {
            *self = Self::default();
        }
        let (ceiling, limit, min) = (ceiling as f64, adaptive.limit as f64, adaptive.min as f64);
        let mut slots =
            if self.fraction > 0.0 { (self.fraction * limit).min(ceiling) } else { ceiling };
        if expired > 0 || sample.is_some() {
            // Another rule with a lower `min` may already have taken the limit below this rule's.
            let least = min.min(slots);
            let troubles = (expired + u64::from(sample == Some(Sample::Overloaded))) as f64;
            if troubles > 0.0 {
                slots -= troubles * (slots / 64.0).max(1.0);
                self.windows_of_rest = WINDOWS_OF_REST;
            }
            if let Some(Sample::Served { latency, slots: then, was_crowded }) = sample {
                self.window.calls += 1.0;
                self.window.latency += (latency as f64).min(SLOWEST * adaptive.latency as f64);
                self.window.fraction += then as f64 / limit;
                self.window.crowded += f64::from(was_crowded);
                if self.window.calls >= (slots / 2.0).clamp(SMALLEST_WINDOW, LARGEST_WINDOW) {
                    slots = self.close_window(adaptive, slots);
                }
            }
            slots = slots.max(least).min(ceiling);
            (self.fraction, self.changed_at) = (slots / limit, now.max(self.changed_at));
        }
        (slots + 0.5).floor().max(min).min(ceiling) as u64
    }

    /// Ends the window, and returns the new limit. It falls by at most half, and rises by at most 10% plus 1.
    fn close_window(&mut self, adaptive: &Adaptive, slots: f64) -> f64 {
        let Window { calls, latency, fraction, crowded } = std::mem::take(&mut self.window);
        let (target, may_rise) = (adaptive.latency as f64, self.windows_of_rest == 0.0);
        self.windows_of_rest = (self.windows_of_rest - 1.0).max(0.0);
        let wanted = fraction * adaptive.limit as f64 * target / latency.max(1.0);
        if latency > target * calls {
            wanted.min(slots).max(slots / 2.0)
        } else if may_rise && crowded > 0.0 {
            (wanted + 1.0).max(slots).min(slots * 1.1 + 1.0)
        } else {
            slots
        }
    }
}
