//! Budgets in Redis, decided there by a script, a batch at a time.

mod batch;
mod census;
mod connection;
mod deployment;
mod job;
mod keys;
mod lane;
mod layout;
mod overrides;
mod reservations;
mod round;
mod router;
mod script;
mod topology;
mod url;

use std::{path::PathBuf, sync::Arc, time::Duration};

use futures_util::future::join_all;
use redis::{Cmd, FromRedisValue};
use tokio::{sync::oneshot, time::timeout_at};

pub(super) use self::keys::slot_of;
pub use self::{
    census::Census,
    deployment::Deployment,
    overrides::{News, OverrideFeed},
    url::RedisUrl,
};
use self::{
    job::{Answer, Job, Work},
    router::Router,
};
use super::{Call, Failure, Verdict};
use crate::{
    policy::BudgetKey,
    time::{self, Instant},
    tls::ClientTls,
};

#[derive(Clone)]
pub struct RedisSettings {
    pub url: RedisUrl,
    pub password_file: Option<PathBuf>,
    pub tls: ClientTls,
    pub key_prefix: String,
    pub timeout: Duration,
    pub max_reservations: usize,
    /// Stands in for Redis's `TIME`.
    #[cfg(test)]
    pub clock: time::Clock,
}

impl RedisSettings {
    /// Redis may come later, but a file that cannot be read is a mistake.
    pub fn check_files(&self) -> anyhow::Result<()> {
        self.password_file.as_deref().map(crate::tls::read_secret).transpose()?;
        self.url.tls.then(|| self.tls.load()).transpose().map(drop)
    }
}

/// One thread's connections to Redis, and their queues.
#[derive(Clone)]
pub struct RedisStore {
    /// By the `store` of a budget's key. The first also holds all that is not a budget.
    routers: Arc<[Arc<Router>]>,
}

impl RedisStore {
    /// Returns once the first attempts to connect have ended, either way.
    pub async fn start(deployments: &[Arc<Deployment>]) -> Self {
        let store = Self { routers: deployments.iter().cloned().map(Router::start).collect() };
        store.flush().await;
        store
    }

    /// Waits until what has been submitted is answered.
    pub async fn flush(&self) {
        let nodes = (0..).zip(&*self.routers).flat_map(|(store, router)| {
            router.landmarks().into_iter().map(move |slot| (store, slot))
        });
        let pings: Vec<_> = nodes
            .map(|place| self.submit(place, None, redis::cmd("PING").into(), Work::Command))
            .collect();
        join_all(pings).await;
    }

    fn deployment(&self, store: u8) -> &Deployment {
        &self.routers[usize::from(store)].deployment
    }

    pub(super) fn slot_of(&self, key: &BudgetKey) -> u16 {
        if self.deployment(key.store).is_cluster() { keys::slot_of_budget(key) } else { 0 }
    }

    pub(super) fn decide(
        &self,
        call: &Arc<Call>,
        deadline: Option<Instant>,
    ) -> impl Future<Output = Result<Verdict, Failure>> + use<> {
        let place = call.keys.first().map_or((0, 0), |key| (key.store, self.slot_of(key)));
        self.submit(place, deadline, call.clone(), Work::Decide)
    }

    pub(super) fn now(&self) -> time::Micros {
        self.deployment(0).now()
    }

    pub(super) fn name_of(&self, call: &Call, index: usize) -> bytes::Bytes {
        match call.aliases.get(index) {
            Some(Some(alias)) => alias.name.clone(),
            _ => self.deployment(call.keys[index].store).keys.name(&call.keys[index]).into(),
        }
    }

    pub(super) async fn forget(&self, call: &Call, index: usize) -> Result<(), Failure> {
        let (key, unlink) = (&call.keys[index], Cmd::unlink(&self.name_of(call, index)[..]));
        read_reply(
            self.submit((key.store, self.slot_of(key)), None, unlink.into(), Work::Command).await?,
        )
    }

    fn special_key(&self, name: &str) -> String {
        self.deployment(0).keys.special(0, name)
    }

    /// Runs a command whose keys are all in the slot of `key`.
    async fn command<T: FromRedisValue>(&self, key: &str, command: Cmd) -> Result<T, Failure> {
        read_reply(self.send(key, command, None).await?)
    }

    fn send(
        &self,
        key: &str,
        command: Cmd,
        deadline: Option<Instant>,
    ) -> impl Future<Output = Result<redis::Value, Failure>> + use<> {
        let slot = if self.deployment(0).is_cluster() { keys::slot_of(key.as_bytes()) } else { 0 };
        self.submit((0, slot), deadline, command.into(), Work::Command)
    }

    /// Queues the work at once; the future only waits for its answer.
    fn submit<W, T>(
        &self,
        (store, slot): (u8, u16),
        deadline: Option<Instant>,
        what: W,
        work: fn(W, Answer<T>) -> Work,
    ) -> impl Future<Output = Result<T, Failure>> + use<W, T> {
        let (answer, answered) = oneshot::channel();
        let expires = time::now() + self.deployment(store).settings.timeout;
        let health =
            self.routers[usize::from(store)].submit(Job::new(work(what, answer), slot, expires));
        let rounds = health.as_ref().map_or(0, |health| health.rounds());
        async move {
            match timeout_at(deadline.map_or(expires, |at| at.min(expires)), answered).await {
                Ok(answer) => answer.unwrap_or(Err(Failure::Unavailable)),
                Err(_) => Err(health.map_or(Failure::Unavailable, |health| health.blame(rounds))),
            }
        }
    }
}

fn read_reply<T: FromRedisValue>(reply: redis::Value) -> Result<T, Failure> {
    let value = reply.extract_error().and_then(|value| Ok(redis::from_redis_value(value)?));
    value.map_err(|error| {
        tracing::debug!(%error, "Redis refused a command");
        Failure::Unavailable
    })
}
