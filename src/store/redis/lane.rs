//! One thread's queue for one node. While a round is in flight, the calls that arrive gather into the
//! next, so a lone call waits for nothing and a crowd shares one round trip.

use std::sync::Arc;

use tokio::sync::mpsc::{self, error::TrySendError};

use super::{
    deployment::Deployment,
    driver::{Driver, Reroute},
    health::Health,
    request::Request,
    url::Address,
};
use crate::store::Cause;

const QUEUE: usize = 8192;

#[derive(Clone)]
pub struct Lane {
    requests: mpsc::Sender<Request>,
    pub health: Arc<Health>,
}

impl Lane {
    /// Calls queue while the first attempt to connect lasts.
    pub fn start(deployment: Arc<Deployment>, node: Address, reroute: Reroute) -> Self {
        let (requests, queue) = mpsc::channel(QUEUE);
        let lane = Self { requests, health: Arc::default() };
        tokio::spawn(Driver::new(deployment, node, lane.health.clone(), reroute, queue).run());
        lane
    }

    /// Its node has left the cluster.
    pub fn has_ended(&self) -> bool {
        self.requests.is_closed()
    }

    pub fn submit(&self, request: Request) {
        if !self.health.is_up() {
            return request.fail(Cause::Unavailable.not_run());
        }
        if let Err(TrySendError::Full(request) | TrySendError::Closed(request)) =
            self.requests.try_send(request)
        {
            request.fail(Cause::Overloaded.not_run());
        }
    }
}
