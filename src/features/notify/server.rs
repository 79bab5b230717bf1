//! Sends the recorded events to the webhook, and keeps their backlog bounded.

mod webhook;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::future::join_all;
use metrics::{Counter, Gauge, counter, gauge};
use serde::Serialize;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

pub use self::webhook::Webhook;
use super::store::{Event, EventQueue};
use crate::{
    api::{Usage, shown_time},
    limiter::{Rules, Shared, owner},
    store::{Failure, NamedStore},
    telemetry::LogCap,
    time::{self, Micros, SECOND},
};

const INTERVAL: Duration = Duration::from_secs(1);
/// The backlog is trimmed and counted once in this many intervals, since that reads all of it.
const INTERVALS_PER_COUNT: u64 = 5;
const AT_ONCE: usize = 32;
/// If a replica dies while it sends an event, another sends it this long after the timeout.
const CLAIM_MARGIN: Micros = 5 * SECOND;
const LONGEST_WAIT: Micros = 30 * SECOND;

pub struct Settings {
    /// Without one, this replica leaves the events for those that have one.
    pub webhook: Option<Webhook>,
    pub max_backlog: usize,
}

#[derive(Serialize)]
struct Body {
    r#type: &'static str,
    timestamp: String,
    data: Data,
}

#[derive(Serialize)]
struct Data {
    domain: String,
    #[serde(flatten)]
    usage: Usage,
    threshold: Option<String>,
}

/// Runs until `stop` is cancelled, and then finishes the deliveries that are under way.
pub async fn run(settings: Settings, shared: Arc<Shared>, stop: CancellationToken) {
    let senders =
        shared.catalog.stores.iter().filter_map(|store| Sender::new(&settings, &shared, store));
    join_all(senders.map(|sender| sender.run(&stop))).await;
}

/// Sends the events of one store.
pub(super) struct Sender<'a> {
    settings: &'a Settings,
    shared: &'a Shared,
    store: &'a NamedStore,
    queue: &'a dyn EventQueue,
    log_cap: LogCap,
    accepted: Counter,
    failed: Counter,
    dropped: Counter,
    backlog: Gauge,
    backlog_age: Gauge,
}

impl<'a> Sender<'a> {
    pub(super) fn new(
        settings: &'a Settings,
        shared: &'a Shared,
        store: &'a NamedStore,
    ) -> Option<Self> {
        let (queue, labels) = (store.backend.events()?, || store.metrics.labels.clone());
        let events = |result| {
            let labels = [labels(), vec![metrics::Label::new("result", result)]].concat();
            counter!("penstock_webhook_events_total", labels)
        };
        Some(shared.metrics.with(|| Self {
            settings,
            shared,
            store,
            queue,
            log_cap: LogCap::default(),
            accepted: events("accepted"),
            failed: events("failed"),
            dropped: events("dropped"),
            backlog: gauge!("penstock_webhook_backlog", labels()),
            backlog_age: gauge!("penstock_webhook_backlog_age_seconds", labels()),
        }))
    }

    /// A store logs its own failures, and whatever has failed is tried again.
    async fn run(self, stop: &CancellationToken) {
        let delivering = async {
            let Some(webhook) = &self.settings.webhook else { return };
            while !stop.is_cancelled() {
                if !self.deliver(webhook).await.unwrap_or(false) {
                    stop.run_until_cancelled(sleep(INTERVAL)).await;
                }
            }
        };
        tokio::join!(delivering, stop.run_until_cancelled(self.watch_backlog()));
    }

    /// Sends some of the events that are due. Returns true if more should follow at once.
    pub(super) async fn deliver(&self, webhook: &Webhook) -> Result<bool, Failure> {
        let events =
            self.queue.claim(AT_ONCE, time::micros(Webhook::TIMEOUT) + CLAIM_MARGIN).await?;
        if events.is_empty() {
            return Ok(false);
        }
        let is_full = events.len() == AT_ONCE;
        let send = async |event: Event| {
            let (id, attempts) = (event.id.clone(), event.attempts);
            let sent = webhook.send(&id, &self.body(event), self.shared.clock.now()).await;
            (id, attempts, sent)
        };
        let (mut accepted, mut failed) = (Vec::new(), Vec::new());
        for (id, attempts, sent) in join_all(events.into_iter().map(send)).await {
            let Err(error) = sent else {
                accepted.push(id);
                continue;
            };
            if let Some(suppressed) = self.log_cap.admit(1, self.shared.clock.now()) {
                let error = format!("{error:#}");
                tracing::warn!(
                    id,
                    attempts,
                    error,
                    suppressed,
                    "the webhook has not accepted an event"
                );
            }
            failed.push((id, wait_after(attempts)));
        }
        self.accepted.increment(accepted.len() as u64);
        self.failed.increment(failed.len() as u64);
        let is_working = !accepted.is_empty();
        self.queue.conclude(accepted, failed).await?;
        Ok(is_full && is_working)
    }

    async fn watch_backlog(&self) {
        let (mut seen, mut is_used) = (Weak::new(), self.settings.webhook.is_some());
        for round in 0.. {
            let rules = self.shared.rules();
            if self.settings.webhook.is_none() && !seen.ptr_eq(&Arc::downgrade(&rules)) {
                (seen, is_used) =
                    (Arc::downgrade(&rules), self.warn_of_no_webhook(&rules) || is_used);
            }
            drop(rules);
            if is_used && round % INTERVALS_PER_COUNT == 0 {
                self.count_backlog().await.ok();
            }
            sleep(INTERVAL).await;
        }
    }

    /// Returns whether a limit in this store has `notify`.
    fn warn_of_no_webhook(&self, rules: &Rules) -> bool {
        let mut limits = rules.policy.rules.iter().flat_map(|rule| &*rule.limits);
        let found = limits.find(|limit| {
            limit.features.notify.is_some()
                && self.shared.catalog.get(rules.store_of(limit)).name == self.store.name
        });
        let Some(limit) = found else { return false };
        tracing::warn!(
            name = &*limit.public_name,
            "a limit has `notify`, but there is no --webhook-url: its events wait for a replica that has one"
        );
        true
    }

    /// Drops the oldest events if there are too many, and updates the gauges.
    pub(super) async fn count_backlog(&self) -> Result<(), Failure> {
        loop {
            let backlog = self.queue.backlog().await?;
            self.backlog.set(backlog.events as f64);
            self.backlog_age.set(backlog.age as f64 / SECOND as f64);
            if backlog.events <= self.settings.max_backlog as u64 {
                return Ok(());
            }
            for event in self.queue.trim(self.settings.max_backlog).await? {
                let (id, Body { r#type: event, data, .. }) = (event.id.clone(), self.body(event));
                let (Data { domain, threshold, .. }, Usage { name, owner, .. }) =
                    (&data, &data.usage);
                tracing::warn!(
                    id,
                    event,
                    domain,
                    name,
                    owner,
                    threshold,
                    "the backlog is full, so an event is dropped"
                );
                self.dropped.increment(1);
            }
        }
    }

    fn body(&self, Event { at, share, domain, mut usage, .. }: Event) -> Body {
        let rules = self.shared.rules();
        let is_secret = |key: &[u8]| rules.policy.secrets_of(&domain).covers(key);
        usage.owner = owner::without_secrets(usage.owner, is_secret);
        Body {
            r#type: if share.is_some() { "budget.threshold" } else { "budget.exhausted" },
            timestamp: shown_time(at),
            data: Data {
                domain,
                usage: usage.into(),
                threshold: share.map(|share| share.to_string()),
            },
        }
    }
}

/// Doubles from a second, less some jitter so that events which failed together do not return together.
fn wait_after(attempts: u64) -> Micros {
    let wait = (SECOND << attempts.saturating_sub(1).min(8)).min(LONGEST_WAIT);
    fastrand::u64(wait / 2..=wait)
}
