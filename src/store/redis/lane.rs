//! One thread's queue for one node. While a round is in flight, the calls that arrive gather into the
//! next, so a lone call waits for nothing and a crowd shares one round trip.

use std::sync::Arc;

use tokio::sync::mpsc::{self, error::TrySendError};

use super::{
    deployment::Deployment,
    driver::{Divert, Driver},
    health::Health,
    job::Job,
    url::Address,
};
use crate::store::Cause;

const QUEUE: usize = 8192;

#[derive(Clone)]
pub struct Lane {
    jobs: mpsc::Sender<Job>,
    pub health: Arc<Health>,
}

impl Lane {
    /// Calls queue while the first attempt to connect lasts.
    pub fn start(deployment: Arc<Deployment>, node: Address, divert: Divert) -> Self {
        let (jobs, queue) = mpsc::channel(QUEUE);
        let lane = Self { jobs, health: Arc::default() };
        tokio::spawn(Driver::new(deployment, node, lane.health.clone(), divert, queue).run());
        lane
    }

    /// Its node has left the cluster.
    pub fn has_ended(&self) -> bool {
        self.jobs.is_closed()
    }

    pub fn submit(&self, job: Job) {
        if !self.health.is_up() {
            return job.fail(Cause::Unavailable.not_run());
        }
        if let Err(TrySendError::Full(job) | TrySendError::Closed(job)) = self.jobs.try_send(job) {
            job.fail(Cause::Overloaded.not_run());
        }
    }
}
