//! Budgets in Redis, decided there by a script, a batch at a time.

mod batch;
mod blocks;
mod census;
mod connection;
mod deployment;
mod driver;
mod errors;
mod health;
mod inline;
mod keys;
mod lane;
mod layout;
mod loss;
mod mode;
mod overrides;
mod pools;
mod probe;
mod records;
mod request;
mod round;
mod router;
mod script;
mod settings;
mod summaries;
mod topology;
mod url;
mod variant;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Buf;
use futures_util::future::join_all;
use redis::{Cmd, FromRedisValue, Value};

#[cfg(test)]
pub use self::keys::KeyFormat;
use self::{
    census::Census,
    loss::LossDetector,
    mode::Mode,
    request::{Request, Work},
    router::Router,
    script::{RESET, Script},
};
pub use self::{deployment::Deployment, settings::RedisSettings, url::RedisUrl};
use super::{
    Answer, Backend, Call, Cause, Failure, Item, Ledger, LegacyReservation, OverrideStore,
    PolicyNeeds, Record, Store, SummaryStore, Verdict, new_version, reply,
};
use crate::{
    policy::{BudgetKey, Limit, PARTITIONS},
    time::{self, Instant, Micros},
};

const PAUSE_FOR_MOVE: Duration = Duration::from_millis(20);
const LONGEST_WAIT_FOR_MOVE: Duration = Duration::from_millis(200);

/// One thread's connections to one Redis deployment, and their queues.
pub struct RedisStore {
    deployment: Arc<Deployment>,
    router: Arc<Router>,
    census: Census,
    losses: LossDetector,
}

#[async_trait]
impl Backend for Deployment {
    fn kind(&self) -> &'static str {
        "redis"
    }

    fn objection(&self, _: &Limit) -> Option<&'static str> {
        None
    }

    fn ledger(&self) -> Option<&dyn Ledger> {
        None
    }

    fn expect(&self, needs: PolicyNeeds) {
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
        let store = RedisStore {
            deployment: self,
            router,
            census: Census::new(),
            losses: LossDetector::new(),
        };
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
        // While a slot moves, no script can have both a budget and a new record in it. Most moves are short.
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
            // No reservation refunds a classic key.
            if key == item.key && item.place.classic_key.is_none() {
                let routed_by = routing_key.clone().map(String::into_bytes);
                let keys: Vec<_> =
                    routed_by.into_iter().chain([name, name_of(key.of_reset(None))]).collect();
                let arguments = (new_version(), Record::life_of_reset(item.params()));
                self.run_script_on::<()>(&RESET, &keys, arguments).await?;
            } else {
                self.command::<()>(&name, script::unlink(routing_key.clone(), &name)).await?;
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

    fn timeout(&self) -> Option<Duration> {
        Some(self.deployment.settings.timeout)
    }

    fn can_reach(&self, item: &Item) -> bool {
        self.router.can_reach(self.slot_of_item(item))
    }

    fn timeout_cause(&self, item: &Item, asked_at: Instant) -> Cause {
        self.router.timeout_cause(self.slot_of_item(item), asked_at)
    }

    async fn heartbeat(&self) -> Result<u64, Failure> {
        self.census.beat(self).await
    }

    async fn has_lost_data(&self) -> bool {
        self.losses.check(self).await
    }

    async fn leave(&self) {
        tokio::join!(self.census.leave(self), self.losses.leave(self));
    }

    async fn flush(&self) {
        let question = |slot| {
            // Behind a proxy it must have a key, and on a cluster a key could be redirected.
            let command = match self.deployment.mode() {
                Mode::Cluster => redis::cmd("PING"),
                Mode::Single | Mode::Proxy => Cmd::exists(self.deployment.keys.routing_key(0)),
            };
            let (reply, answer) = reply::channel();
            self.queue(slot, Work::Command(command.into(), reply));
            answer
        };
        join_all(self.router.slot_of_each_node().into_iter().map(question)).await;
    }

    async fn earlier_reservation(
        &self,
        key: [u8; 16],
    ) -> Result<Option<LegacyReservation>, Failure> {
        let hash = self.hash_of_earlier_reservation(key);
        let stored: Option<Vec<u8>> = self.command(&hash, Cmd::hget(&hash, &key[..])).await?;
        // Its value is the moment (7 bytes), the longest hold (7) and the contents.
        let read = |stored: Vec<u8>| {
            let (mut header, contents) = stored.split_at_checked(14)?;
            let (renewed_at, hold) = (header.get_uint_le(7), header.get_uint_le(7));
            Some(LegacyReservation { renewed_at, hold, contents: contents.into() })
        };
        stored.map(|stored| read(stored).ok_or(Cause::Unreadable.not_run())).transpose()
    }

    async fn remove_earlier_reservation(&self, key: [u8; 16]) -> Result<(), Failure> {
        let hash = self.hash_of_earlier_reservation(key);
        self.command(&hash, Cmd::hdel(&hash, &key[..])).await
    }

    fn overrides(&self) -> &dyn OverrideStore {
        self
    }

    fn summaries(&self) -> Option<&dyn SummaryStore> {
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

    fn hash_of_earlier_reservation(&self, key: [u8; 16]) -> String {
        self.deployment.keys.routing_key(usize::from(key[0]) % PARTITIONS)
    }

    /// Runs a command whose keys are all in the slot of `key`.
    async fn command<T: FromRedisValue>(
        &self,
        key: impl AsRef<[u8]>,
        command: Cmd,
    ) -> Result<T, Failure> {
        read_reply(self.send(key.as_ref(), command).await?)
    }

    /// Runs a script on one key. It gets `arguments`, and then what `lua/clock.lua` reads.
    async fn run_script<T: FromRedisValue>(
        &self,
        script: &Script,
        key: &str,
        arguments: impl redis::ToRedisArgs,
    ) -> Result<T, Failure> {
        self.run_script_on(script, &[key.into()], arguments).await
    }

    /// The same on several keys of one slot.
    async fn run_script_on<T: FromRedisValue>(
        &self,
        script: &Script,
        keys: &[Vec<u8>],
        arguments: impl redis::ToRedisArgs,
    ) -> Result<T, Failure> {
        let send = |with_source| {
            let mut command = script.command(with_source);
            command.arg(keys.len()).arg(keys).arg(&arguments);
            self.deployment.write_clock(&mut command);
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
        let (reply, answer) = reply::channel();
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
    let (reply, answer) = reply::channel();
    router.submit(Request::new(Work::Decide(call.clone(), reply), slot, time::now() + timeout));
    answer
}

fn read_reply<T: FromRedisValue>(reply: Value) -> Result<T, Failure> {
    match reply {
        Value::ServerError(error) => Err(errors::failure_of(&error)),
        reply => redis::from_redis_value(reply).map_err(|_| Cause::Unreadable.in_doubt()),
    }
}
