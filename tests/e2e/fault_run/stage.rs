//! The processes of a fault run, and what can be done to them.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use fastrand::Rng;
use parking_lot::Mutex;
use tempfile::TempDir;

use super::{
    alerts::Scrapes,
    traffic::{Addresses, Call, DEADLINE, Purpose, rules},
};
use crate::support::{
    fleet::{Cluster, Move},
    load::{Load, pass_seconds},
    penstock::Penstock,
    process::{Signal, eventually, free_port, now},
    proxy::Proxy,
    redis::Redis,
};

const SLOTS_AT_ONCE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Pause,
    Cut,
    FlushScripts,
    Reload,
    ReplaceReplica,
    /// Past the callers' deadline, and not past `--store-timeout`.
    Slow,
    Fill,
    /// Redis is killed, and starts from a snapshot.
    Restore,
    Reshard,
}

enum Store {
    Single { redis: Box<Redis>, proxy: Proxy, snapshots: TempDir },
    Cluster(Cluster),
}

/// Redis has lost what it did between these times.
#[derive(Clone, Copy, Debug)]
pub struct Loss {
    pub from: Instant,
    pub until: Instant,
}

pub struct Stage {
    pub replicas: [Penstock; 2],
    store: Store,
    addresses: Addresses,
    /// The rest is of the current round. Empty for a replica that has started in it.
    first_pages: [String; 2],
    stopped: Vec<Scrapes>,
    pub loss: Option<Loss>,
}

fn start_redis(port: u16, snapshots: &TempDir) -> Redis {
    Redis::start_on(port, &[&format!("dir {}", snapshots.path().display())])
}

impl Store {
    fn nodes(&self) -> &[Redis] {
        match self {
            Self::Single { redis, .. } => std::slice::from_ref(redis),
            Self::Cluster(cluster) => &cluster.nodes,
        }
    }

    fn start_replica(&self) -> Penstock {
        let url = match self {
            Self::Single { proxy, .. } => proxy.url(),
            Self::Cluster(cluster) => cluster.url(),
        };
        let flags = ["--redis", &url, "--store-timeout", "250ms", "--denial-log-rate", "0"];
        Penstock::start(&rules(0), &flags)
    }
}

impl Stage {
    pub fn on_single_server() -> Self {
        let snapshots = TempDir::new().unwrap();
        let redis = start_redis(free_port(), &snapshots);
        Self::on(Store::Single { proxy: Proxy::start(redis.port), redis: redis.into(), snapshots })
    }

    pub fn on_cluster() -> Self {
        Self::on(Store::Cluster(Cluster::start()))
    }

    fn on(store: Store) -> Self {
        let replicas = [(); 2].map(|()| store.start_replica());
        let addresses = replicas.each_ref().map(|one| one.address("grpc").to_owned());
        Self {
            replicas,
            store,
            addresses: Arc::new(Mutex::new(addresses)),
            first_pages: Default::default(),
            stopped: Vec::new(),
            loss: None,
        }
    }

    pub fn faults(&self) -> Vec<Fault> {
        use Fault::*;
        let own = if matches!(self.store, Store::Cluster(_)) { Reshard } else { Restore };
        vec![Pause, Cut, FlushScripts, Reload, ReplaceReplica, Slow, Fill, own]
    }

    pub fn addresses(&self) -> Addresses {
        self.addresses.clone()
    }

    pub fn resident_megabytes(&self) -> f64 {
        self.replicas.iter().map(Penstock::resident_megabytes).fold(0.0, f64::max)
    }

    pub fn begin_round(&mut self) {
        self.first_pages = self.replicas.each_ref().map(|one| one.get("/metrics").body);
        (self.stopped, self.loss) = (Vec::new(), None);
    }

    /// Of every replica that has served in this round.
    pub fn scrapes(&self) -> Vec<Scrapes> {
        self.stopped.iter().cloned().chain([0, 1].map(|side| self.scrape(side))).collect()
    }

    fn scrape(&self, side: usize) -> Scrapes {
        let replica = &self.replicas[side];
        Scrapes {
            replica: replica.address("grpc").to_owned(),
            first: self.first_pages[side].clone(),
            last: replica.get("/metrics").body,
        }
    }

    pub fn delete_budgets(&self) {
        for node in self.store.nodes() {
            let mut deletions = redis::pipe();
            for key in node.budget_keys() {
                deletions.unlink(key);
            }
            deletions.ping().exec(&mut redis::Client::open(node.url()).unwrap()).unwrap();
        }
    }

    pub fn inflict(&mut self, fault: Fault, load: &Load<Call>, rng: &mut Rng) {
        let (side, seconds) = (rng.usize(..2), rng.f64() * 0.6);
        let nodes = self.store.nodes();
        let node = &nodes[rng.usize(..nodes.len())];
        match fault {
            Fault::Pause => {
                node.process.signal(Signal::STOP);
                pass_seconds(seconds);
                node.process.signal(Signal::CONT);
            }
            Fault::Cut => match &self.store {
                Store::Single { proxy, .. } => proxy.cut(),
                Store::Cluster(_) => node.run("CLIENT KILL TYPE normal"),
            },
            Fault::FlushScripts => node.run("SCRIPT FLUSH"),
            Fault::Reload => self.replicas[side].rewrite(&rules(rng.u32(..))),
            Fault::ReplaceReplica => self.replace_replica(side, load),
            Fault::Slow => self.slow_down(load, seconds),
            Fault::Fill => {
                node.run::<()>("CONFIG SET maxmemory 1");
                self.replicas[side].await_metric("penstock_store_full", 1.0);
                pass_seconds(seconds);
                node.run::<()>("CONFIG SET maxmemory 0");
            }
            Fault::Restore => self.restore(),
            Fault::Reshard => self.reshard(load, rng),
        }
    }

    fn replace_replica(&mut self, side: usize, load: &Load<Call>) {
        let new = self.store.start_replica();
        self.addresses.lock()[side] = new.address("grpc").to_owned();
        // As a balancer would, before the replica stops listening.
        load.await_calls(0);
        // A replica that stops before Redis is back in its reach takes its writes with it.
        self.replicas[side].await_metric("penstock_waiting_writes", 0.0);
        self.stopped.push(self.scrape(side));
        self.first_pages[side].clear();
        std::mem::replace(&mut self.replicas[side], new).stop();
    }

    /// Until a call on a spent budget has been answered without Redis, and so much longer.
    fn slow_down(&self, load: &Load<Call>, seconds: f64) {
        let delay = DEADLINE * 3 / 2;
        let hold_up = || match &self.store {
            Store::Single { proxy, .. } => proxy.delay(delay),
            Store::Cluster(cluster) => {
                // A node answers this only once its last pause is over.
                let pause = format!("CLIENT PAUSE {}", delay.as_millis());
                cluster.nodes.iter().for_each(|node| node.run(&pause));
            }
        };
        let started = now();
        std::thread::scope(|scope| {
            let watcher = scope.spawn(|| {
                load.await_answers("a spent budget is judged without Redis", |calls| {
                    calls.iter().any(|call| call.purpose == Purpose::Standing && call.degraded)
                });
            });
            while !watcher.is_finished() || started.elapsed().as_secs_f64() < seconds {
                hold_up();
                pass_seconds(0.01);
            }
        });
        if let Store::Single { proxy, .. } = &self.store {
            proxy.delay(Duration::ZERO);
        }
    }

    fn restore(&mut self) {
        let losses = |replicas: &[Penstock; 2]| -> f64 {
            replicas.iter().map(|one| one.metric("penstock_store_losses_total")).sum()
        };
        let Store::Single { redis, snapshots, .. } = &mut self.store else { unreachable!() };
        let (from, counted) = (now(), losses(&self.replicas));
        redis.run::<()>("SAVE");
        await_confirmed_beat(redis);
        redis.process.kill();
        self.loss = Some(Loss { from, until: now() });
        **redis = start_redis(redis.port, snapshots);
        eventually("the loss is counted", || (losses(&self.replicas) > counted).then_some(()));
    }

    fn reshard(&self, load: &Load<Call>, rng: &mut Rng) {
        let Store::Cluster(cluster) = &self.store else { unreachable!() };
        let fullest = (0..3).max_by_key(|&node| cluster.nodes[node].run::<u64>("DBSIZE"));
        let source = fullest.unwrap();
        let target = (source + rng.usize(1..3)) % 3;
        let keys: Vec<String> = cluster.nodes[source].run("KEYS *");
        let slots: BTreeSet<_> =
            (0..SLOTS_AT_ONCE).map(|_| cluster.slot_of(rng.choice(&keys).unwrap())).collect();
        let moves = || slots.iter().map(|&slot| Move { slot, source, target });
        moves().for_each(|step| cluster.begin(step));
        for _ in 0..4 {
            for step in moves() {
                cluster.move_keys(step, 1);
            }
            load.await_calls(30);
        }
        moves().for_each(|step| cluster.finish(step));
    }
}

/// A replica sees a loss by missing a heartbeat that Redis had confirmed. Of three new heartbeats from two
/// replicas, one has been followed by the next.
fn await_confirmed_beat(redis: &Redis) {
    let keys: Vec<String> = redis.run("KEYS *:beats");
    let [key] = &keys[..] else { panic!("a replica has taken Redis for a proxy: {keys:?}") };
    let beats = || redis.run::<Vec<(String, String)>>(&format!("ZRANGE {key} 0 -1 WITHSCORES"));
    let mut seen: HashSet<_> = beats().into_iter().collect();
    let in_snapshot = seen.len();
    eventually("the replicas beat", || {
        seen.extend(beats());
        (seen.len() >= in_snapshot + 3).then_some(())
    });
}
