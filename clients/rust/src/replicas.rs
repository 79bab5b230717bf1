//! The addresses that a client calls in turn, each behind a circuit breaker.

use std::{
    error::Error as _,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tonic::{
    Code, ConnectError, Request, Response, Status, metadata::AsciiMetadataValue, transport::Channel,
};

use crate::{retry_budget::Retries, warnings::Warnings, wire::limiter_client::LimiterClient};

const STORE_FAILED: &str = "penstock-store-failed";
const FAILURES_TO_OPEN: u32 = 3;
/// An open breaker lets one attempt through in each such span.
const REST: Duration = Duration::from_secs(1);

pub struct Replicas {
    all: Vec<Replica>,
    turn: AtomicUsize,
    timeout: Duration,
    authorization: Option<AsciiMetadataValue>,
    pub retries: Retries,
    pub warnings: Arc<Warnings>,
}

struct Replica {
    address: String,
    service: LimiterClient<Channel>,
    breaker: Mutex<Breaker>,
}

#[derive(Default)]
struct Breaker {
    failures: u32,
    open_until: Option<Instant>,
}

pub enum Failure {
    /// It surely did not leave this process.
    NotSent(String),
    /// No reply came, and Penstock may have acted on it.
    InDoubt(String),
    /// The replica gives back what a check has charged, and goes on trying a settle.
    StoreFailed(String),
    Refused(String),
}

impl Failure {
    pub fn cause(&self) -> &str {
        let (Self::NotSent(cause)
        | Self::InDoubt(cause)
        | Self::StoreFailed(cause)
        | Self::Refused(cause)) = self;
        cause
    }
}

impl Replicas {
    pub fn new(
        channels: Vec<(String, Channel)>,
        timeout: Duration,
        authorization: Option<AsciiMetadataValue>,
        retries: Retries,
    ) -> Self {
        let replica = |(address, channel)| Replica {
            address,
            service: LimiterClient::new(channel),
            breaker: Mutex::default(),
        };
        Self {
            all: channels.into_iter().map(replica).collect(),
            turn: fastrand::usize(..).into(),
            timeout,
            authorization,
            retries,
            warnings: Warnings::new().into(),
        }
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn next_turn(&self) -> usize {
        self.turn.fetch_add(1, Relaxed) % self.all.len()
    }

    /// The first from this position on whose breaker lets an attempt through.
    pub fn choose(&self, from: usize) -> Option<usize> {
        (from..from + self.all.len()).map(|at| at % self.all.len()).find(|&at| {
            let (mut breaker, now) = (self.all[at].breaker.lock(), Instant::now());
            let is_resting = breaker.open_until.is_some_and(|until| now < until);
            if !is_resting && breaker.open_until.is_some() {
                breaker.open_until = Some(now + REST);
            }
            !is_resting
        })
    }

    pub fn are_all_away(&self) -> bool {
        self.all.iter().all(|replica| replica.breaker.lock().open_until.is_some())
    }

    /// One attempt, under the deadline.
    pub async fn send<M, A, F>(
        &self,
        at: usize,
        message: M,
        call: impl FnOnce(LimiterClient<Channel>, Request<M>) -> F,
    ) -> Result<A, Failure>
    where
        F: Future<Output = Result<Response<A>, Status>>,
    {
        let (replica, mut request) = (&self.all[at], Request::new(message));
        // The server hears of it, and answers in time even if its store does not.
        request.set_timeout(self.timeout);
        if let Some(header) = &self.authorization {
            request.metadata_mut().insert("authorization", header.clone());
        }
        let answer = timeout(self.timeout, call(replica.service.clone(), request)).await;
        let outcome = match answer {
            Ok(Err(status)) if status.metadata().contains_key(STORE_FAILED) => {
                self.warnings.give(&format!("Penstock's store has failed: {}", status.message()));
                Err(Failure::StoreFailed(status.message().to_owned()))
            }
            Ok(answer) => answer.map(Response::into_inner).map_err(failure_of),
            Err(_) => Err(Failure::InDoubt("no answer in time".to_owned())),
        };
        match &outcome {
            // An open breaker would switch off the limits that a replica enforces without its store.
            Ok(_) | Err(Failure::Refused(_) | Failure::StoreFailed(_)) => replica.has_answered(),
            Err(Failure::NotSent(cause) | Failure::InDoubt(cause)) => replica.has_failed(cause),
        }
        outcome
    }
}

impl Replica {
    fn has_answered(&self) {
        if std::mem::take(&mut *self.breaker.lock()).failures > 0 {
            tracing::info!(address = self.address, "Penstock is back");
        }
    }

    fn has_failed(&self, cause: &str) {
        let mut breaker = self.breaker.lock();
        breaker.failures = breaker.failures.saturating_add(1);
        if breaker.failures == 1 {
            tracing::warn!(address = self.address, cause, "Penstock gives no answer");
        }
        if breaker.failures >= FAILURES_TO_OPEN {
            breaker.open_until = Some(Instant::now() + REST);
        }
    }
}

fn failure_of(status: Status) -> Failure {
    let causes = || std::iter::successors(status.source(), |&cause| cause.source());
    let cause = causes().last().map_or_else(|| status.message().to_owned(), ToString::to_string);
    match status.code() {
        _ if causes().any(|cause| cause.is::<ConnectError>()) => Failure::NotSent(cause),
        Code::InvalidArgument | Code::PermissionDenied | Code::ResourceExhausted
            if status.source().is_none() =>
        {
            Failure::Refused(cause)
        }
        _ => Failure::InDoubt(cause),
    }
}
