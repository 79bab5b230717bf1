//! The Redis store. Lua scripts decide the calls inside Redis, a batch at a time.

mod batch;
mod deployment;
mod errors;
mod keys;
mod node;
mod replicas;
mod router;
pub mod scripts;
mod settings;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::future::join_all;
use redis::{Cmd, FromRedisValue, Value};

#[cfg(test)]
pub use self::keys::KeyFormat;
pub use self::{
    deployment::Deployment,
    settings::{RedisSettings, url::RedisUrl},
};
use self::{
    deployment::mode::Mode,
    node::request::{Request, Work},
    router::Router,
    scripts::{RESET, Script},
};
use super::{
    Answer, Backend, Call, Cause, Failure, Heartbeat, Item, PolicyNeeds, Record, Remote, Store,
    SummaryStore, Verdict,
    batcher::{Breaker, reply_channel},
    new_version,
};
use crate::{
    features::{overrides::OverrideStore, reservations::LegacyReservations},
    policy::BudgetKey,
    time::{self, Micros},
};

const PAUSE_FOR_MOVE: Duration = Duration::from_millis(20);
const LONGEST_WAIT_FOR_MOVE: Duration = Duration::from_millis(200);

/// One thread's connections to one Redis deployment, and their queues.
pub struct RedisStore {
    pub deployment: Arc<Deployment>,
    router: Arc<Router>,
}

#[async_trait]
impl Backend for Deployment {
    fn kind(&self) -> &'static str {
        "redis"
    }

    fn prepare_for(&self, needs: PolicyNeeds) {
        if needs != **self.needs.load() {
            self.needs.store(needs.into());
        }
    }

    fn is_misconfigured(&self) -> bool {
        Deployment::is_misconfigured(self)
    }

    async fn start(self: Arc<Self>) {
        self.follow_topology().await;
    }

    async fn connect(self: Arc<Self>) -> Arc<dyn Store> {
        let router = Router::start(self.clone());
        let store = RedisStore { deployment: self, router };
        store.flush().await;
        Arc::new(store)
    }
}

#[async_trait]
impl Store for RedisStore {
    fn decide(&self, call: &Arc<Call>) -> Answer<Verdict> {
        let slot = call.items.first().map_or(0, |item| self.slot_of_item(item));
        let timeout = self.deployment.settings.timeout;
        let answer = submit(&self.router, call, slot, timeout);
        if self.deployment.mode() != Mode::Cluster || !call.has_records() {
            return Box::pin(answer);
        }
        // While a slot is moving, a budget and a new record can be on different nodes, and then no script can
        // use both. Most moves are short, so the call is retried for a while.
        let (router, call) = (self.router.clone(), call.clone());
        Box::pin(async move {
            let (mut answer, end) =
                (answer.await, time::now() + timeout.min(LONGEST_WAIT_FOR_MOVE));
            while answer.as_ref().is_err_and(|failure| failure.cause == Cause::Scattered)
                && time::now() + PAUSE_FOR_MOVE < end
                && call.split(0..call.items.len()).len() == 1
            {
                tokio::time::sleep(PAUSE_FOR_MOVE).await;
                answer = submit(&router, &call, slot, timeout).await;
            }
            answer
        })
    }

    fn partition_of(&self, item: &Item) -> u64 {
        match self.deployment.mode() {
            Mode::Cluster => self.router.group_of(keys::slot_of_item(item)).into(),
            mode => mode.partition_of(item),
        }
    }

    fn record_partition(&self, budget: BudgetKey) -> u8 {
        budget.partition
    }

    async fn reset(&self, item: &Item) -> Result<(), Failure> {
        let routing_key = self.deployment.mode().routing_key_of(item, &self.deployment.keys);
        let name_of = |key| self.deployment.keys.name(&Item { key, ..item.clone() });
        for key in item.keys() {
            let name = name_of(key);
            // Reservations never refund a classic key, so its reset needs no record.
            if key == item.key && item.place.classic_key.is_none() {
                let routed_by = routing_key.clone().map(String::into_bytes);
                let keys: Vec<_> =
                    routed_by.into_iter().chain([name, name_of(key.of_reset(None))]).collect();
                let arguments = (new_version(), Record::life_of_reset(item.params()));
                self.run_script_on::<()>(&RESET, &keys, arguments).await?;
            } else {
                self.command::<()>(&name, scripts::unlink(routing_key.clone(), &name)).await?;
            }
        }
        Ok(())
    }

    fn name_of(&self, item: &Item) -> Option<String> {
        Some(String::from_utf8_lossy(&self.deployment.keys.name(item)).into_owned())
    }

    fn now(&self) -> Micros {
        self.deployment.now()
    }

    fn overrides(&self) -> &dyn OverrideStore {
        self
    }

    fn remote(&self) -> Option<&dyn Remote> {
        Some(self)
    }
}

#[async_trait]
impl Remote for RedisStore {
    fn timeout(&self) -> Duration {
        self.deployment.settings.timeout
    }

    fn breaker(&self, item: &Item) -> Option<Arc<Breaker>> {
        self.router.breaker(self.slot_of_item(item))
    }

    async fn flush(&self) {
        let ping = |slot| {
            // A proxy needs a command with a key, but a cluster could redirect one to another node.
            let command = match self.deployment.mode() {
                Mode::Cluster => redis::cmd("PING"),
                Mode::Single | Mode::Proxy => Cmd::exists(self.deployment.keys.routing_key(0)),
            };
            let (reply, answer) = reply_channel();
            self.queue(slot, Work::Command(command.into(), reply));
            answer
        };
        join_all(self.router.slot_of_each_node().into_iter().map(ping)).await;
    }

    async fn heartbeat(&self) -> Heartbeat {
        self.deployment.replicas.heartbeat(self).await
    }

    async fn leave(&self) {
        self.deployment.replicas.leave(self).await;
    }

    fn summaries(&self) -> Option<&dyn SummaryStore> {
        Some(self)
    }

    fn legacy_reservations(&self) -> Option<&dyn LegacyReservations> {
        Some(self)
    }
}

impl RedisStore {
    fn slot_of(&self, key: &[u8]) -> u16 {
        if self.deployment.mode() == Mode::Cluster { keys::slot_of(key) } else { 0 }
    }

    fn slot_of_item(&self, item: &Item) -> u16 {
        if self.deployment.mode() == Mode::Cluster { keys::slot_of_item(item) } else { 0 }
    }

    /// Runs a command whose keys are all in the slot of `key`.
    pub async fn command<T: FromRedisValue>(
        &self,
        key: impl AsRef<[u8]>,
        command: Cmd,
    ) -> Result<T, Failure> {
        read_reply(self.send(key.as_ref(), command).await?)
    }

    /// Runs a script on one key. The time for `scripts/shared/clock.lua` is appended to `arguments`.
    pub async fn run_script<T: FromRedisValue>(
        &self,
        script: &Script,
        key: &str,
        arguments: impl redis::ToRedisArgs,
    ) -> Result<T, Failure> {
        self.run_script_on(script, &[key.into()], arguments).await
    }

    /// Like [`Self::run_script`], for several keys in one slot.
    async fn run_script_on<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: &[Vec<u8>],
        arguments: impl redis::ToRedisArgs,
    ) -> Result<T, Failure> {
        let send = |with_source| {
            let mut command = script.command(with_source);
            command.arg(keys.len()).arg(keys).arg(&arguments);
            command.arg(self.deployment.script_time());
            self.send(&keys[0], command)
        };
        read_reply(match send(false).await? {
            Value::ServerError(error) if error.code() == "NOSCRIPT" => send(true).await?,
            reply => reply,
        })
    }

    fn send(
        &self,
        key: &[u8],
        command: Cmd,
    ) -> impl Future<Output = Result<Value, Failure>> + use<> {
        let (reply, answer) = reply_channel();
        self.queue(self.slot_of(key), Work::Command(command.into(), reply));
        answer
    }

    fn queue(&self, slot: u16, work: Work) {
        self.router.submit(Request::new(
            work,
            slot,
            time::now() + self.deployment.settings.timeout,
        ));
    }
}

fn submit(
    router: &Router,
    call: &Arc<Call>,
    slot: u16,
    timeout: Duration,
) -> impl Future<Output = Result<Verdict, Failure>> + use<> {
    let (reply, answer) = reply_channel();
    router.submit(Request::new(Work::Decide(call.clone(), reply), slot, time::now() + timeout));
    answer
}

fn read_reply<T: FromRedisValue>(reply: Value) -> Result<T, Failure> {
    match reply {
        Value::ServerError(error) => Err(errors::failure_of(&error)),
        reply => redis::from_redis_value(reply).map_err(|_| Cause::Unreadable.in_doubt()),
    }
}
