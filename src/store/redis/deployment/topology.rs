//! Which node serves each slot, and how that is found out.

use std::{ops::RangeInclusive, time::Duration};

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use futures_util::future::join_all;
use redis::{Value, cmd, from_redis_value_ref};

use crate::store::redis::{
    RedisSettings,
    node::connection::{self, Connection},
    settings::url::{Address, Layout, Login},
};

const STEP_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topology {
    /// Ranges of slots in order, each with its primary.
    pub ranges: Vec<(RangeInclusive<u16>, Address)>,
}

impl Topology {
    pub fn single(address: Address) -> Self {
        Self { ranges: vec![(0..=u16::MAX, address)] }
    }

    pub fn nodes(&self) -> indexmap::IndexSet<&Address> {
        self.ranges.iter().map(|(_, address)| address).collect()
    }
}

/// Looks up the topology from sentinels or cluster nodes, and keeps its connections for the next lookup.
pub struct Discovery {
    settings: RedisSettings,
    connections: HashMap<Address, Connection>,
    /// Selects which of the cluster's nodes to ask. It advances after an error.
    turn: usize,
    /// How many failovers the sentinels have counted.
    epoch: u64,
}

impl Discovery {
    pub fn new(settings: RedisSettings) -> Self {
        Self { settings, connections: HashMap::default(), turn: 0, epoch: 0 }
    }

    /// `after_error` says that the `known` topology is not working.
    pub async fn look_up(&mut self, known: &Topology, after_error: bool) -> Result<Topology> {
        match self.settings.url.layout.clone() {
            Layout::Single | Layout::Proxy => Ok(known.clone()),
            Layout::Cluster => self.ask_cluster(known, after_error).await,
            Layout::Sentinel { name, login } => {
                let (epoch, primary) = self.ask_sentinels(&name, &login).await?;
                // A lower epoch comes from a sentinel that missed a failover, or from a new Sentinel setup.
                if epoch < self.epoch && !after_error {
                    return Ok(known.clone());
                }
                self.epoch = epoch;
                Ok(Topology::single(primary))
            }
        }
    }

    async fn ask_cluster(&mut self, known: &Topology, after_error: bool) -> Result<Topology> {
        let mut nodes = known.nodes();
        nodes.extend(&self.settings.url.seeds);
        self.turn += usize::from(after_error);
        let node = nodes[self.turn % nodes.len()].clone();
        let kept = self.connections.remove(&node);
        self.connections.clear();
        let asking = async {
            let mut connection = match kept {
                Some(connection) => connection,
                None => Connection::to_node(&self.settings, &node).await?,
            };
            let ranges: Vec<Value> = connection.query(cmd("CLUSTER").arg("SLOTS")).await?;
            let ranges = ranges.iter().map(|range| read_range(range, &node));
            let mut ranges: Vec<_> = ranges.collect::<Option<_>>().context("unreadable slots")?;
            ensure!(!ranges.is_empty(), "the cluster has no slots assigned");
            ranges.sort_by_key(|(slots, _)| *slots.start());
            Ok((connection, Topology { ranges }))
        };
        let answer = in_time(asking).await.with_context(|| node.to_string());
        let (connection, topology) =
            answer.inspect_err(|_| self.turn += usize::from(!after_error))?;
        self.connections.insert(node, connection);
        Ok(topology)
    }

    /// Asks every sentinel, and returns the answer with the highest epoch.
    async fn ask_sentinels(&mut self, name: &str, login: &Login) -> Result<(u64, Address)> {
        let settings = &self.settings;
        let questions = settings.url.seeds.iter().map(|sentinel| {
            let kept = self.connections.remove(sentinel);
            in_time(async move {
                let mut connection = match kept {
                    Some(connection) => connection,
                    None => reach_sentinel(settings, sentinel, login).await?,
                };
                let view = ask_sentinel(&mut connection, name).await?;
                Ok((connection, view))
            })
        });
        let answers = join_all(questions.collect::<Vec<_>>()).await;
        let mut newest = Err(anyhow::anyhow!("no sentinel is given"));
        for (sentinel, answer) in settings.url.seeds.iter().zip(answers) {
            let view = answer.with_context(|| sentinel.to_string()).map(|(connection, view)| {
                self.connections.insert(sentinel.clone(), connection);
                view
            });
            let epoch = |view: &Result<(u64, _)>| view.as_ref().ok().map(|(epoch, _)| *epoch);
            if epoch(&view) >= epoch(&newest) {
                newest = view;
            }
        }
        newest
    }
}

async fn in_time<T>(attempt: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(STEP_TIMEOUT, attempt).await.ok().context("no answer")?
}

fn read_range(range: &Value, asked: &Address) -> Option<(RangeInclusive<u16>, Address)> {
    let [first, last, primary, ..] = range.as_sequence()? else { return None };
    let [host, port, ..] = primary.as_sequence()? else { return None };
    let host: Option<String> = from_redis_value_ref(host).ok()?;
    let number = |value| from_redis_value_ref::<u16>(value).ok();
    Some((number(first)?..=number(last)?, asked.peer(&host.unwrap_or_default(), number(port)?)))
}

/// Connects to a sentinel. If it wants a password and was given none, this tries the primary's login.
async fn reach_sentinel(
    settings: &RedisSettings,
    at: &Address,
    login: &Login,
) -> Result<Connection> {
    let mut connection = Connection::open(settings, at, login, 0).await?;
    match connection.query::<()>(&cmd("PING")).await {
        Err(error) if error.code() == Some("NOAUTH") => {
            Connection::open(settings, at, &connection::login(settings).await?, 0).await
        }
        _ => Ok(connection),
    }
}

async fn ask_sentinel(connection: &mut Connection, name: &str) -> Result<(u64, Address)> {
    // `MASTER` names the old primary until every replica has switched, so only its epoch is used.
    let fields: std::collections::HashMap<String, String> =
        connection.query(cmd("SENTINEL").arg("MASTER").arg(name)).await?;
    let (host, port) =
        connection.query(cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(name)).await?;
    let epoch = fields.get("config-epoch").context("no config-epoch")?.parse()?;
    Ok((epoch, Address::Tcp { host, port }))
}
