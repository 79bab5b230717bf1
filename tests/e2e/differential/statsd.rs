//! A StatsD server that adds up counters.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader},
    net::{TcpListener, TcpStream},
    sync::Arc,
    thread,
};

use parking_lot::Mutex;

use crate::support::{client::Grpc, process::eventually};

const REQUESTS: &str = "ratelimit_server.ShouldRateLimit.total_requests";
/// The rest are about Go's runtime, its pool and its loader.
const COMPARED: [&str; 2] = ["ratelimit.service.", REQUESTS];

pub struct Statsd {
    pub port: u16,
    totals: Arc<Mutex<BTreeMap<String, u64>>>,
}

impl Statsd {
    /// It serves one connection at a time.
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let statsd = Self { port: listener.local_addr().unwrap().port(), totals: Arc::default() };
        let totals = Arc::downgrade(&statsd.totals);
        thread::spawn(move || {
            for stream in listener.incoming() {
                let Some(totals) = totals.upgrade() else { return };
                for line in BufReader::new(stream.unwrap()).lines().map_while(Result::ok) {
                    let counter = line.strip_suffix("|c").and_then(|line| line.rsplit_once(':'));
                    if let Some((name, count)) =
                        counter.filter(|_| COMPARED.iter().any(|start| line.starts_with(start)))
                    {
                        *totals.lock().entry(name.to_owned()).or_default() +=
                            count.parse::<u64>().unwrap();
                    }
                }
            }
        });
        statsd
    }

    /// Three more calls, each seen to arrive, show that a whole flush has followed the last real one.
    pub async fn totals(&self, client: &Grpc) -> BTreeMap<String, u64> {
        for calls in (super::CALLS as u64 + 1..).take(3) {
            client.ask("unmatched").await;
            let has_all =
                |(name, &count): (&String, &u64)| name.starts_with(REQUESTS) && count == calls;
            eventually("StatsD has every call", || {
                self.totals.lock().iter().any(has_all).then_some(())
            });
        }
        self.totals.lock().clone()
    }
}

impl Drop for Statsd {
    /// Wakes the thread, which then finds the totals gone.
    fn drop(&mut self) {
        self.totals = Arc::default();
        TcpStream::connect(("127.0.0.1", self.port)).ok();
    }
}
