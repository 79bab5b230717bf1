//! What is behind an address, and so which budgets one script may touch.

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
    /// One address in front of what may be several servers, with no telling how it deals out keys.
    Proxy,
}

impl Mode {
    pub fn partition_of(self, item: &Item) -> u64 {
        match self {
            Self::Single => 0,
            Self::Cluster => keys::slot_of_item(item).into(),
            // Each goes alone, to the server on which envoyproxy/ratelimit finds it.
            Self::Proxy if item.place.classic_key.is_some() => {
                u128::from_le_bytes(item.key.digest) as u64 | 1 << 63
            }
            Self::Proxy => item.key.partition.into(),
        }
    }

    /// A proxy routes a script by its first key. With the same one ahead of all of a partition's
    /// budgets, they stay on one server whatever it makes of hash tags.
    pub fn routing_key_of(self, item: &Item, keys: &KeyFormat) -> Option<String> {
        let is_needed = self == Self::Proxy && item.place.classic_key.is_none();
        is_needed.then(|| keys.routing_key(item.key.partition.into()))
    }
}

const WHICH_SERVER: &str = "return string.match(redis.call('INFO', 'server'), 'run_id:(%x+)')";

/// Whether an address shows itself to be one server: it says so, and a script finds itself on that
/// very server whichever partition it is for, and may name keys of them all, or none. A proxy
/// cannot route the last, which gives it away even while it has one server and may be given more.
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
    let mut questions = redis::pipe();
    for named in routing_keys.chunks(1).chain([&routing_keys[..], &[]]) {
        questions.cmd("EVAL").arg(WHICH_SERVER).arg(named.len()).arg(named);
    }
    let mut is_same = true;
    for answer in connection.send(&questions).await? {
        match answer {
            Value::ServerError(error) if errors::is_passing(&error) => bail!(error),
            Value::ServerError(error) if error.code() == "MOVED" => bail!(CLUSTER_NODE),
            answer => is_same &= answer == Value::BulkString(run_id.clone().into()),
        }
    }
    Ok(is_same)
}
