//! The policy of a fault run, and the calls that are made on it.

use std::{
    collections::HashMap,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tonic::body::Body;

use crate::support::{
    client::wire::penstock::v1::{
        CheckRequest, Descriptor, Entry, SettleRequest, limiter_client::LimiterClient,
    },
    load::Load,
    process::{in_time, now},
};

pub const BUDGET: usize = 6;
/// The limit of the budgets that only count what one call was charged.
pub const TALLY: u64 = 1_000;
pub const ESTIMATE: u64 = 10;
/// Half the calls have it.
pub const DEADLINE: Duration = Duration::from_millis(100);
pub const STANDING_BUDGETS: [&str; 3] = ["open_window", "open_log", "open_bucket"];
/// In a turn, each replica gets one call for each purpose.
const TURNS_PER_BUDGET: u64 = 10;

const BY_TENANT: &str = "descriptors: [{ key: tenant, rate_limit:";
const SLOTS: &str = "algorithm: concurrency, hold: 1h, fair: tenant, adaptive: { latency: 50m }";

/// The gRPC addresses of the two replicas.
pub type Addresses = Arc<Mutex<[String; 2]>>;

/// `filler` only makes each version differ.
pub fn rules(version: u32) -> String {
    let rule = |key: &str, limit: u64, on_failure: &str, terms: &str| {
        let usual = format!("limit: {limit}, per: 365d, on_store_failure: {on_failure}");
        format!("- {{ key: {key}, rate_limit: {{ {usual}, algorithm: {terms} }} }}\n")
    };
    let budget = BUDGET as u64;
    [
        rule("log", budget, "closed", "sliding_log"),
        rule("bucket", budget, "closed", "token_bucket"),
        rule("leased", budget, "closed", "fixed_window, lease: 2"),
        rule("open_window", budget, "open", "fixed_window"),
        rule("open_log", budget, "open", "sliding_log"),
        rule("open_bucket", budget, "open", "token_bucket"),
        rule("pool", budget, "closed", "token_bucket, fair: tenant").replace("rate_limit:", BY_TENANT) + "]}\n",
        format!("- {{ key: slots, {BY_TENANT} {{ limit: {budget}, on_store_failure: closed, {SLOTS} }} }}]}}\n"),
        rule("tally", TALLY, "closed", "token_bucket, charge: always"),
        rule("metered_window", TALLY, "open", "fixed_window, hold: 10m"),
        rule("metered_log", TALLY, "open", "sliding_log, hold: 10m"),
        rule("filler", version.into(), "open", "fixed_window"),
    ]
    .concat()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    Closed,
    Leased,
    /// A `closed` pool: a fair bucket, or fair and adaptive permits, of which half are settled as overloaded.
    Pooled,
    /// An `open` budget that is spent before the round's first fault.
    Standing,
    /// An `open` budget that is spent among the faults.
    Open,
    /// Reserves and settles, on a budget of its own.
    Metered,
}

const PURPOSES: [Purpose; 6] = [
    Purpose::Closed,
    Purpose::Leased,
    Purpose::Pooled,
    Purpose::Standing,
    Purpose::Open,
    Purpose::Metered,
];

#[derive(Debug)]
pub struct Call {
    pub purpose: Purpose,
    pub budget: String,
    /// A second descriptor, with a budget that no other call has.
    pub tally: Option<String>,
    /// Which of the two places its replica had.
    pub side: usize,
    pub replica: String,
    pub began: Instant,
    /// With its settle, if it has one.
    pub ended: Instant,
    pub allowed: bool,
    pub degraded: bool,
    pub retry_after: Duration,
    pub settle: Option<Settle>,
}

#[derive(Debug)]
pub struct Settle {
    pub cost: u64,
    pub has_failed: bool,
}

impl Call {
    pub fn is_denied_by_redis(&self) -> bool {
        !self.allowed && !self.degraded
    }
}

pub fn start(round: usize, addresses: Addresses) -> Load<Call> {
    let connections = Arc::new(Connections::default());
    Load::of(move |number| {
        let (connections, addresses) = (connections.clone(), addresses.lock().clone());
        in_time("a call is answered", async move {
            make_call(round, number, &addresses, &connections).await
        })
    })
}

fn budget_of(purpose: Purpose, round: usize, turn: u64) -> String {
    let index = turn / TURNS_PER_BUDGET;
    let pick = |keys: &[&'static str], number: u64| keys[number as usize % keys.len()];
    match purpose {
        Purpose::Closed => format!("{}={round}.{index}", pick(&["log", "bucket"], index)),
        Purpose::Leased => format!("leased={round}.{index}"),
        Purpose::Pooled => format!("{}={round}.{index}", pick(&["pool", "slots"], index)),
        Purpose::Standing => format!("{}={round}", pick(&STANDING_BUDGETS, turn)),
        Purpose::Open => format!("{}={round}.{index}", pick(&STANDING_BUDGETS, index)),
        Purpose::Metered => {
            format!("{}={round}", pick(&["metered_window", "metered_log"], turn / 2))
        }
    }
}

async fn make_call(round: usize, number: u64, addresses: &[String; 2], to: &Connections) -> Call {
    let (side, purposes) = (number as usize % 2, PURPOSES.len() as u64);
    let (purpose, turn) = (PURPOSES[(number / 2 % purposes) as usize], number / 2 / purposes);
    let (mut budget, mut cost) = (budget_of(purpose, round, turn), 1);
    if purpose == Purpose::Metered {
        (budget, cost) = (format!("{budget}.{number}"), ESTIMATE);
    }
    // The others can meet the denial cache.
    let is_tallied = purpose == Purpose::Closed && !turn.is_multiple_of(3);
    let tally = is_tallied.then(|| format!("tally={round}.{number}"));
    let mut descriptors: Vec<_> =
        [&budget].into_iter().chain(&tally).map(|text| descriptor(text, cost)).collect();
    if purpose == Purpose::Pooled {
        descriptors[0]
            .entries
            .push(Entry { key: "tenant".into(), value: (turn % 7).to_string().into() });
    }
    let check =
        CheckRequest { domain: "test".into(), descriptors, no_wait: true, ..Default::default() };
    let mut request = tonic::Request::new(check);
    if turn % 2 == 1 {
        request.set_timeout(DEADLINE);
    }

    let began = now();
    let answer = to.client(&addresses[side]).await.check(request).await;
    let answer = answer.unwrap_or_else(|error| panic!("{budget} got {error}")).into_inner();
    let mut settle = None;
    if !answer.reservation.is_empty() && (purpose != Purpose::Pooled || turn.is_multiple_of(2)) {
        let (cost, settler) = ([4, 25, 31][turn as usize % 3], (side + turn as usize / 4) % 2);
        let request = SettleRequest {
            reservation: answer.reservation,
            cost: Some(cost),
            overloaded: true,
            ..Default::default()
        };
        let reply = to.client(&addresses[settler]).await.settle(request).await;
        settle = Some(Settle { cost, has_failed: reply.is_err() });
    }
    let retry_after = answer.retry_after.map_or(0, |wait| wait.seconds as u64);
    Call {
        purpose,
        budget,
        tally,
        side,
        replica: addresses[side].clone(),
        began,
        ended: now(),
        allowed: answer.allowed,
        degraded: answer.degraded,
        retry_after: Duration::from_secs(retry_after),
        settle,
    }
}

fn descriptor(text: &str, cost: u64) -> Descriptor {
    let (key, value) = text.split_once('=').unwrap();
    let entries = vec![Entry { key: key.into(), value: value.into() }];
    Descriptor { entries, cost: Some(cost), refund: false }
}

/// Not tonic's channels, which give up at the deadline: the history needs every answer.
#[derive(Default)]
struct Connections(tokio::sync::Mutex<HashMap<String, Connection>>);

#[derive(Clone)]
struct Connection(SendRequest<Body>);

impl Connections {
    async fn client(&self, address: &str) -> LimiterClient<Connection> {
        let mut open = self.0.lock().await;
        if !open.contains_key(address) {
            let stream = tokio::net::TcpStream::connect(address).await.unwrap();
            stream.set_nodelay(true).unwrap();
            let handshake = http2::handshake(TokioExecutor::new(), TokioIo::new(stream));
            let (sender, connection) = handshake.await.unwrap();
            tokio::spawn(connection);
            open.insert(address.to_owned(), Connection(sender));
        }
        let origin = format!("http://{address}").parse().unwrap();
        LimiterClient::with_origin(open[address].clone(), origin)
    }
}

impl tower::Service<http::Request<Body>> for Connection {
    type Response = http::Response<hyper::body::Incoming>;
    type Error = hyper::Error;
    type Future = futures_util::future::BoxFuture<'static, hyper::Result<Self::Response>>;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<hyper::Result<()>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        Box::pin(self.0.send_request(request))
    }
}
