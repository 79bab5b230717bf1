//! Hands freed memory back to the system.
//!
//! mimalloc does so only in the course of allocating, so a thread that falls idle after a flood
//! would keep all that the flood took.

use std::time::Duration;

use tokio::{task::spawn_blocking, time::sleep};

const INTERVAL: Duration = Duration::from_secs(3);

/// Gives up the calling thread's empty pages, which no other thread can do for it.
pub async fn release_own_pages() {
    loop {
        sleep(INTERVAL).await;
        mimalloc::collect(false);
    }
}

/// Returns the pages that threads have given up. The system calls stay off the threads that decide.
pub async fn purge() {
    loop {
        sleep(INTERVAL).await;
        spawn_blocking(|| mimalloc::collect(true)).await.ok();
    }
}
