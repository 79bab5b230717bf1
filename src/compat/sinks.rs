//! Sends the statistics to StatsD or DogStatsD.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result};
use foldhash::HashMap;
use tokio::{
    io::AsyncWriteExt,
    net::{UdpSocket, lookup_host},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{Environment, mapper::Mapper, stats::Stats};
use crate::net;

const SEND_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DATAGRAM: usize = 1400;

pub struct StatsdSink {
    address: String,
    over_udp: bool,
    /// Only for DogStatsD: rules that move parts of a name into tags. "Mogrifier" is the Go service's word.
    mogrifiers: Option<Mapper>,
}

#[derive(PartialEq, Eq, Hash)]
enum Statistic {
    Counter {
        name: String,
    },
    /// Counts the calls that took this long.
    Timer {
        name: String,
        milliseconds: usize,
    },
}

type Counts = HashMap<Statistic, u64>;

impl StatsdSink {
    pub fn from_env(env: &Environment) -> Result<Option<Self>> {
        let is_dogstatsd = env.flag("USE_DOG_STATSD")?;
        if !is_dogstatsd && !env.flag_or("USE_STATSD", true)? {
            return Ok(None);
        }
        Ok(Some(Self {
            address: env.address("STATSD_", "localhost", 8125)?,
            over_udp: is_dogstatsd || env.text("STATSD_PROTOCOL", "tcp") == "udp",
            mogrifiers: is_dogstatsd.then(|| Mapper::for_dogstatsd(env)).transpose()?,
        }))
    }

    /// Sends what is new at each interval, and once more at `stop`.
    pub async fn run(self, stats: Arc<Stats>, interval: Duration, stop: CancellationToken) {
        let sink = Arc::new(self);
        let mut sent = Arc::new(Counts::default());
        let mut failing = false;
        while !stop.is_cancelled() {
            stop.run_until_cancelled(sleep(interval)).await;
            let render = {
                let sink = sink.clone();
                let stats = stats.clone();
                let sent = sent.clone();
                move || sink.lines_since(&stats, &sent)
            };
            let Ok((counts, lines)) = tokio::task::spawn_blocking(render).await else {
                return;
            };
            match timeout(SEND_TIMEOUT, sink.send(lines)).await.ok().context("no answer").flatten()
            {
                Ok(()) => {
                    sent = Arc::new(counts);
                    failing = false;
                }
                Err(_) if failing => {}
                Err(error) => {
                    failing = true;
                    tracing::warn!(error = format!("{error:#}"), "StatsD is unavailable");
                }
            }
        }
    }

    /// Returns the current counts, and a StatsD line for each that has grown since `sent`.
    fn lines_since(&self, stats: &Stats, sent: &Counts) -> (Counts, Vec<String>) {
        let mut counts = Counts::default();
        stats.each(|counter, count| {
            counts.insert(Statistic::Counter { name: counter.name.clone() }, count);
        });
        let times = stats.response_times.iter().map(|calls| calls.load(Relaxed)).enumerate();
        counts.extend(times.filter(|(_, calls)| *calls > 0).map(|(milliseconds, calls)| {
            (Statistic::Timer { name: stats.response_time_name(), milliseconds }, calls)
        }));
        let line = |(key, count): (&Statistic, &u64)| {
            let new =
                count.checked_sub(sent.get(key).copied().unwrap_or(0)).filter(|&new| new > 0)?;
            Some(match key {
                Statistic::Counter { name } => self.line(name, &format!("{new}|c")),
                // The sample rate makes one line count for all the calls that took this long.
                Statistic::Timer { name, milliseconds } => {
                    self.line(name, &format!("{milliseconds}|ms|@{}", 1.0 / new as f64))
                }
            })
        };
        let lines = counts.iter().filter_map(line).collect();
        (counts, lines)
    }

    fn line(&self, name: &str, value: &str) -> String {
        let mut parts = name.split(".__");
        let Some(series) = self.mogrifiers.as_ref().and_then(|all| all.map(parts.next()?, false))
        else {
            return format!("{name}:{value}\n");
        };
        let mapped_tags = series.labels.iter().map(|(key, value)| format!("{key}:{value}"));
        let tags: Vec<_> = parts
            .map(|tag| tag.replacen('=', ":", 1))
            .chain(mapped_tags)
            .map(|tag| tag.replace(',', "_"))
            .collect();
        format!(
            "{}:{value}{}{}\n",
            series.name,
            if tags.is_empty() { "" } else { "|#" },
            tags.join(",")
        )
    }

    async fn send(&self, lines: Vec<String>) -> Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        if !self.over_udp {
            return Ok(net::dial(&self.address, None)
                .await?
                .write_all(lines.concat().as_bytes())
                .await?);
        }
        let target = lookup_host(&self.address)
            .await?
            .min_by_key(|target| target.is_ipv6())
            .context("no such host")?;
        let socket = UdpSocket::bind(if target.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).await?;
        let mut datagram = String::new();
        for line in lines {
            if !datagram.is_empty() && datagram.len() + line.len() > MAX_DATAGRAM {
                socket.send_to(std::mem::take(&mut datagram).as_bytes(), target).await?;
            }
            datagram += &line;
        }
        Ok(socket.send_to(datagram.as_bytes(), target).await.map(drop)?)
    }
}
