//! Hands freed memory back to the system.
//!
//! mimalloc does that only while allocating, so a thread that goes idle after a burst of traffic would keep
//! all the memory that the burst took.

use std::time::Duration;

use tokio::{task::spawn_blocking, time::sleep};

const INTERVAL: Duration = Duration::from_secs(3);

/// Periodically releases the calling thread's empty pages, which no other thread can do for it.
pub async fn release_own_pages() {
    loop {
        sleep(INTERVAL).await;
        mimalloc::collect(false);
    }
}

/// Periodically returns released pages to the system, on a blocking thread so that no call waits for it.
pub async fn purge() {
    loop {
        sleep(INTERVAL).await;
        spawn_blocking(|| mimalloc::collect(true)).await.ok();
    }
}
