//! Whether an address is a single server, a cluster or a proxy. That decides which keys a script may use.

use anyhow::{Result, bail};
use redis::{InfoDict, Value};

use crate::{
    policy::PARTITIONS,
    store::{
        Item,
        redis::{
            errors::{self, CLUSTER_NODE, SENTINEL},
            keys::{self, KeyFormat},
            node::connection::Connection,
        },
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// One server holds every key.
    Single,
    Cluster,
    /// One address in front of what may be several servers. How it distributes keys is unknown.
    Proxy,
}

impl Mode {
    pub fn partition_of(self, item: &Item) -> u64 {
        match self {
            Self::Single => 0,
            Self::Cluster => keys::slot_of_item(item).into(),
            // A classic key is sent alone, so that it reaches the server where envoyproxy/ratelimit finds it.
            Self::Proxy if item.place.classic_key.is_some() => {
                u128::from_le_bytes(item.key.digest) as u64 | 1 << 63
            }
            Self::Proxy => item.key.partition.into(),
        }
    }

    /// Returns the routing key, if one is needed. A proxy routes a script by its first key, so one key for
    /// each partition keeps its budgets on one server even if the proxy ignores hash tags.
    pub fn routing_key_of(self, item: &Item, keys: &KeyFormat) -> Option<String> {
        let is_needed = self == Self::Proxy && item.place.classic_key.is_none();
        is_needed.then(|| keys.routing_key(item.key.partition.into()))
    }
}

const WHICH_SERVER: &str = "return string.match(redis.call('INFO', 'server'), 'run_id:(%x+)')";

/// Tests whether an address is a single server. `INFO` must say so, and a script must run on that same server
/// with a key of any partition, with keys of all of them, and with no key. A proxy cannot route the last, so
/// it is detected even while it has only one server behind it.
pub async fn is_single(
    connection: &mut Connection,
    info: &InfoDict,
    keys: &KeyFormat,
) -> Result<bool> {
    let run_id = match info.get::<String>("redis_mode").or_else(|| info.get("server_mode")) {
        Some(mode) if mode == "sentinel" => bail!(SENTINEL),
        Some(mode) if mode == "standalone" => info.get::<String>("run_id"),
        _ => None,
    };
    let Some(run_id) = run_id else { return Ok(false) };
    let routing_keys: Vec<_> =
        (0..PARTITIONS).map(|partition| keys.routing_key(partition)).collect();
    let mut pipeline = redis::pipe();
    for named in routing_keys.chunks(1).chain([&routing_keys[..], &[]]) {
        pipeline.cmd("EVAL").arg(WHICH_SERVER).arg(named.len()).arg(named);
    }
    let mut is_same = true;
    for answer in connection.send(&pipeline).await? {
        match answer {
            Value::ServerError(error) if errors::is_transient(&error) => bail!(error),
            Value::ServerError(error) if error.code() == "MOVED" => bail!(CLUSTER_NODE),
            answer => is_same &= answer == Value::BulkString(run_id.clone().into()),
        }
    }
    Ok(is_same)
}
