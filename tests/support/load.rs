//! Calls at a steady rate, on a thread of their own, so that a test may block meanwhile.

use std::{
    collections::BTreeSet,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::OnceCell, task::JoinSet};
use tonic::Status;

use super::{
    client::{Grpc, RateLimitResponse, request},
    process::{eventually, is_strict},
};

/// On a machine that cannot keep up, the load slows down rather than leave the server no time for the
/// rest of the test.
fn most_open_calls() -> usize {
    if is_strict() { 1_000 } else { 64 }
}

pub struct Record {
    pub number: u64,
    pub answer: Result<RateLimitResponse, Status>,
}

impl Record {
    /// Whether Redis decided it.
    pub fn is_exact(&self) -> bool {
        self.answer.as_ref().is_ok_and(|answer| !answer.is_degraded())
    }

    pub fn is_allowed(&self) -> bool {
        self.answer.as_ref().is_ok_and(RateLimitResponse::is_allowed)
    }
}

/// Runs until it is finished or dropped, so it ends with its test.
pub struct Load<R = Record> {
    progress: Arc<Mutex<Progress<R>>>,
    thread: Option<JoinHandle<()>>,
}

struct Progress<R> {
    next_number: u64,
    /// The numbers of the calls that have no answer yet.
    open: BTreeSet<u64>,
    /// In the order of their answers.
    records: Vec<R>,
    stopped: bool,
}

impl Load {
    /// `call` gives the descriptors of each call, by its number.
    pub fn start(address: &str, timeout: Option<Duration>, call: fn(u64) -> String) -> Self {
        Self::start_within(most_open_calls(), address, timeout, call)
    }

    /// With one call open at a time, it leaves a starved server time for other work.
    pub fn start_within(
        most_open: usize,
        address: &str,
        timeout: Option<Duration>,
        call: fn(u64) -> String,
    ) -> Self {
        let (address, client) = (address.to_owned(), Arc::new(OnceCell::new()));
        Self::within(most_open, move |number| {
            let (address, client) = (address.clone(), client.clone());
            async move {
                let connect = async || Grpc { timeout, ..Grpc::connect(&address).await };
                let answer = client.get_or_init(connect).await.send(request(&call(number))).await;
                // Only what tests ask about, since a long run keeps many of these.
                let answer = answer.map(|all| RateLimitResponse {
                    statuses: Vec::new(),
                    response_headers_to_add: Vec::new(),
                    raw_body: Vec::new(),
                    ..all
                });
                Record { number, answer }
            }
        })
    }
}

impl<R: Send + 'static> Load<R> {
    /// `call` makes each call, by its number, and gives its record.
    pub fn of<F>(call: impl Fn(u64) -> F + Send + 'static) -> Self
    where
        F: Future<Output = R> + Send + 'static,
    {
        Self::within(most_open_calls(), call)
    }

    pub fn within<F>(most_open: usize, call: impl Fn(u64) -> F + Send + 'static) -> Self
    where
        F: Future<Output = R> + Send + 'static,
    {
        let progress =
            Progress { next_number: 0, open: BTreeSet::new(), records: Vec::new(), stopped: false };
        let progress = Arc::new(Mutex::new(progress));
        let own = progress.clone();
        Self { progress, thread: Some(thread::spawn(move || drive(most_open, call, &own))) }
    }

    /// Waits until the calls made so far, and so many more, are all answered.
    #[track_caller]
    pub fn await_calls(&self, more: u64) {
        let end = self.progress.lock().next_number + more;
        eventually("the calls are answered", || {
            let progress = self.progress.lock();
            (*progress.open.first().unwrap_or(&progress.next_number) >= end).then_some(())
        });
    }

    /// Waits until the answers that come from now on show something.
    #[track_caller]
    pub fn await_answers(&self, what: &str, show_it: impl Fn(&[R]) -> bool) {
        let start = self.progress.lock().records.len();
        eventually(what, || show_it(&self.progress.lock().records[start..]).then_some(()));
    }

    /// Waits for the calls that are open, and gives every call's record.
    pub fn finish(mut self) -> Vec<R> {
        self.progress.lock().stopped = true;
        self.thread.take().unwrap().join().unwrap();
        std::mem::take(&mut self.progress.lock().records)
    }
}

impl<R> Drop for Load<R> {
    fn drop(&mut self) {
        self.progress.lock().stopped = true;
    }
}

impl<R> Progress<R> {
    /// Gives the new call's number, unless the load has been stopped.
    fn begin_call(&mut self) -> Option<u64> {
        if self.stopped {
            return None;
        }
        let number = self.next_number;
        self.next_number += 1;
        self.open.insert(number);
        Some(number)
    }

    fn end_call(&mut self, number: u64, record: R) {
        self.open.remove(&number);
        self.records.push(record);
    }
}

#[tokio::main(flavor = "current_thread")]
async fn drive<R, F>(most_open: usize, call: impl Fn(u64) -> F, progress: &Arc<Mutex<Progress<R>>>)
where
    R: Send + 'static,
    F: Future<Output = R> + Send + 'static,
{
    let mut ticks =
        tokio::time::interval(Duration::from_secs(1) / if is_strict() { 2_000 } else { 200 });
    let mut calls = JoinSet::new();
    for number in std::iter::from_fn(|| progress.lock().begin_call()) {
        ticks.tick().await;
        if calls.len() == most_open {
            calls.join_next().await.unwrap().unwrap();
        }
        let (record, progress) = (call(number), progress.clone());
        calls.spawn(async move {
            let record = record.await;
            progress.lock().end_call(number, record);
        });
    }
    calls.join_all().await;
}

/// Lets real processes run on. Only for a wait that does no harm by lasting longer.
pub fn pass_seconds(seconds: f64) {
    thread::sleep(Duration::from_secs_f64(seconds));
}
