//! Stores each replica's summary as a string, with a sorted set that lists them by expiry time. It uses plain
//! commands, since a script would copy each summary twice more.

use async_trait::async_trait;
use futures_util::future::try_join_all;
use redis::Cmd;

use crate::{
    store::{Failure, MAX_SUMMARIES, Store, SummaryStore, redis::RedisStore},
    time::{MILLISECOND, Micros},
};

impl RedisStore {
    fn summary_list(&self) -> String {
        self.deployment.keys.special(0, "summaries")
    }

    fn summary_key(&self, replica: u64) -> String {
        self.deployment.keys.special(0, &format!("summary:{replica}"))
    }
}

#[async_trait]
impl SummaryStore for RedisStore {
    async fn publish(
        &self,
        replica: u64,
        contents: Vec<u8>,
        lifetime: Micros,
    ) -> Result<(), Failure> {
        let (list, key) = (self.summary_list(), self.summary_key(replica));
        let (now, lifetime) = (self.now() / MILLISECOND, lifetime / MILLISECOND);
        let commands = [
            (&key, Cmd::pset_ex(&key, contents, lifetime)),
            (&list, Cmd::zadd(&list, replica, now + lifetime)),
            (&list, Cmd::zrembyscore(&list, "-inf", now)),
            (&list, Cmd::pexpire(&list, lifetime as i64)),
        ];
        try_join_all(commands.map(|(key, command)| self.command::<()>(key, command)))
            .await
            .map(drop)
    }

    async fn withdraw(&self, replica: u64) -> Result<(), Failure> {
        let (list, key) = (self.summary_list(), self.summary_key(replica));
        let commands = [(&key, Cmd::del(&key)), (&list, Cmd::zrem(&list, replica))];
        try_join_all(commands.map(|(key, command)| self.command::<()>(key, command)))
            .await
            .map(drop)
    }

    async fn read_all(&self) -> Result<Vec<Vec<u8>>, Failure> {
        let list = self.summary_list();
        let latest = Cmd::zrevrange(&list, 0, MAX_SUMMARIES as isize - 1);
        let replicas: Vec<u64> = self.command(&list, latest).await?;
        let read = replicas.into_iter().map(|replica| {
            let key = self.summary_key(replica);
            self.command::<Option<Vec<u8>>>(key.clone(), Cmd::get(key))
        });
        Ok(try_join_all(read).await?.into_iter().flatten().collect())
    }
}
