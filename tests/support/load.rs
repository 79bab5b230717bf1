//! Calls at a steady rate, on a thread of their own, so that a test may block meanwhile.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use tonic::Status;

use super::{
    client::{Grpc, RateLimitResponse, request},
    process::{is_strict, now},
};

pub struct Record {
    pub number: u64,
    pub sent: Instant,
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

pub struct Load {
    stopped: Arc<AtomicBool>,
    thread: JoinHandle<Vec<Record>>,
}

impl Load {
    /// `call` gives the descriptors of each call, by its number.
    pub fn start(address: &str, timeout: Option<Duration>, call: fn(u64) -> String) -> Self {
        let address = address.to_owned();
        Self::routed(timeout, move |number| (address.clone(), call(number)))
    }

    /// `call` gives each call's address too.
    pub fn routed(
        timeout: Option<Duration>,
        call: impl Fn(u64) -> (String, String) + Send + 'static,
    ) -> Self {
        let stopped = Arc::new(AtomicBool::new(false));
        let own = stopped.clone();
        Self { stopped, thread: thread::spawn(move || drive(timeout, call, &own)) }
    }

    pub fn finish(self) -> Vec<Record> {
        self.stopped.store(true, SeqCst);
        self.thread.join().unwrap()
    }
}

#[tokio::main(flavor = "current_thread")]
async fn drive(
    timeout: Option<Duration>,
    call: impl Fn(u64) -> (String, String),
    stopped: &AtomicBool,
) -> Vec<Record> {
    let mut ticks =
        tokio::time::interval(Duration::from_secs(1) / if is_strict() { 2_000 } else { 200 });
    let (mut calls, mut clients) = (Vec::new(), std::collections::HashMap::new());
    for number in (0..).take_while(|_| !stopped.load(SeqCst)) {
        ticks.tick().await;
        let (address, descriptors) = call(number);
        if !clients.contains_key(&address) {
            clients.insert(address.clone(), Grpc { timeout, ..Grpc::connect(&address).await });
        }
        let (client, sent) = (clients[&address].clone(), now());
        calls.push(tokio::spawn(async move {
            let answer = client.send(request(&descriptors)).await;
            // Only what tests ask about, since a long run keeps a million of these.
            let answer = answer.map(|all| RateLimitResponse {
                statuses: Vec::new(),
                response_headers_to_add: Vec::new(),
                raw_body: Vec::new(),
                ..all
            });
            Record { number, sent, answer }
        }));
    }
    // One by one: tokio yields every 128 results, and `join_all` would poll all the rest each time.
    let mut records = Vec::with_capacity(calls.len());
    for call in calls {
        records.push(call.await.unwrap());
    }
    records
}

/// Lets real processes run on.
pub fn pass_seconds(seconds: f64) {
    thread::sleep(Duration::from_secs_f64(seconds));
}
