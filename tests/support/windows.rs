//! Keeps a test from straddling the end of a fixed window, where its budgets would start afresh.

use std::{
    cell::Cell,
    thread,
    time::{Duration, SystemTime},
};

use super::process::PATIENCE;

const DAY_SECONDS: u64 = 86_400;

/// If a window ends too soon for a test to fit in it, waits for the next.
pub fn wait_out_if_ending(left: Duration) {
    if left < PATIENCE {
        thread::sleep(left + Duration::from_secs(1));
    }
}

/// Every window of whole days in UTC ends at a midnight. Only a test's first server waits for it.
pub fn keep_clear_of_midnight() {
    thread_local!(static HAS_LOOKED: Cell<bool> = const { Cell::new(false) });
    if !HAS_LOOKED.replace(true) {
        let second = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        wait_out_if_ending(Duration::from_secs(DAY_SECONDS - second % DAY_SECONDS));
    }
}
