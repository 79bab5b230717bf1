//! Warnings that every call could cause, held to one a minute on each subject.

use std::{collections::HashSet, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

const INTERVAL: Duration = Duration::from_secs(60);
const MAX_SUBJECTS: usize = 64;

/// Those given since the moment.
#[derive(Debug)]
pub struct Warnings(Mutex<(Instant, HashSet<String>)>);

impl Warnings {
    pub fn new() -> Self {
        Self(Mutex::new((Instant::now(), HashSet::new())))
    }

    pub fn give(&self, text: &str) {
        let (since, given) = &mut *self.0.lock();
        if since.elapsed() >= INTERVAL {
            (*since, *given) = (Instant::now(), HashSet::new());
        }
        if given.len() < MAX_SUBJECTS && !given.contains(text) {
            given.insert(text.to_owned());
            tracing::warn!("{text}");
        }
    }
}
