//! How work that waits in a queue is answered.

use futures_util::FutureExt;
use tokio::sync::oneshot;

use super::failure::{Cause, Failure};

/// Where a job's answer goes.
pub type Reply<T> = oneshot::Sender<Result<T, Failure>>;

pub fn channel<T>() -> (Reply<T>, impl Future<Output = Result<T, Failure>>) {
    let (reply, answer) = oneshot::channel();
    (reply, answer.map(|answer| answer.unwrap_or(Err(Cause::Unavailable.in_doubt()))))
}
