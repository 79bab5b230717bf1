//! How long to wait before another attempt.

use std::time::Duration;

const SHORTEST: Duration = Duration::from_millis(50);
const LONGEST: Duration = Duration::from_secs(2);

/// A random time, up to one that starts at `scale` and doubles with each earlier wait.
pub fn jitter(scale: Duration, earlier_waits: u32) -> Duration {
    let longest = scale.clamp(SHORTEST, LONGEST) * (1 << earlier_waits.min(8));
    longest.min(LONGEST).mul_f64(fastrand::f64())
}

/// For when nobody has said how long.
pub fn backoff(earlier_waits: u32) -> Duration {
    SHORTEST + jitter(2 * SHORTEST, earlier_waits)
}
