//! Several Redis servers: replicas, sentinels and clusters.
//!
//! None of them fails over by itself, which a starved machine would set off. A test says when.

use super::{
    process::{NEVER, eventually, free_port},
    redis::Redis,
};

const QUICK_SYNC: &str = "repl-diskless-sync-delay 0";

pub fn primary() -> Redis {
    Redis::start_on(free_port(), &[QUICK_SYNC])
}

pub fn replica_of(primary: &Redis) -> Redis {
    let follow = format!("replicaof 127.0.0.1 {}", primary.port);
    let replica = Redis::start_on(free_port(), &[QUICK_SYNC, &follow]);
    await_sync(&replica);
    replica
}

pub fn await_sync(replica: &Redis) {
    let linked = || replica.try_run::<String>("INFO replication").ok()?.find("link_status:up");
    eventually("a replica is in sync", linked);
}

/// Waits until the replica has all that the primary has now.
pub fn await_copy(primary: &Redis, replica: &Redis) {
    let written: u64 = primary.info("master_repl_offset");
    eventually("the writes are copied", || {
        (replica.info::<u64>("slave_repl_offset") >= written).then_some(())
    });
}

/// Watches the primary under the name `main`.
pub fn sentinel(primary: &Redis, more: &[&str]) -> Redis {
    let own: [&str; _] = [
        &format!("sentinel monitor main 127.0.0.1 {} 1", primary.port),
        &format!("sentinel down-after-milliseconds main {}", NEVER.as_millis()),
        &format!("sentinel failover-timeout main {}", NEVER.as_millis()),
    ];
    Redis::start_on(free_port(), &[&own, more].concat())
}

pub fn fail_over(sentinel: &Redis, replica: &Redis) {
    eventually("the replica is promoted", || {
        // Sentinel closes the replica's connections as it promotes it.
        let promoted = replica.try_run::<String>("INFO replication").ok()?.find("role:master");
        if promoted.is_none() {
            // Refused until the sentinel knows the replica, and while a failover is under way.
            sentinel.try_run::<()>("SENTINEL FAILOVER main").ok();
        }
        promoted
    });
}

pub fn addresses(servers: &[Redis]) -> String {
    servers.iter().map(Redis::address).collect::<Vec<_>>().join(",")
}

pub struct Cluster {
    pub nodes: Vec<Redis>,
}

/// A slot on its way from one node to another.
#[derive(Clone, Copy)]
pub struct Move {
    pub slot: u16,
    pub source: usize,
    pub target: usize,
}

impl Cluster {
    /// Three primaries, each with a third of the slots.
    pub fn start() -> Self {
        let mut cluster = Self { nodes: Vec::new() };
        for third in 0..3 {
            let slots = (16384 * third / 3..16384 * (third + 1) / 3).map(|slot| slot.to_string());
            let slots = slots.collect::<Vec<_>>().join(" ");
            cluster.join(&[format!("SET-CONFIG-EPOCH {}", third + 1), format!("ADDSLOTS {slots}")]);
        }
        cluster.await_on_all("CLUSTER INFO", "cluster_slots_ok:16384");
        cluster.await_on_all("CLUSTER INFO", "cluster_state:ok");
        cluster
    }

    pub fn url(&self) -> String {
        format!("redis+cluster://{}", addresses(&self.nodes[..3]))
    }

    pub fn id(&self, node: usize) -> String {
        self.nodes[node].run("CLUSTER MYID")
    }

    pub fn slot_of(&self, key: &str) -> u16 {
        self.nodes[0].run(&format!("CLUSTER KEYSLOT {key}"))
    }

    pub fn begin(&self, Move { slot, source, target }: Move) {
        let set =
            |node: usize, state| self.nodes[node].run(&format!("CLUSTER SETSLOT {slot} {state}"));
        let () = set(target, format!("IMPORTING {}", self.id(source)));
        set(source, format!("MIGRATING {}", self.id(target)));
    }

    /// False if none was left to move.
    pub fn move_keys(&self, Move { slot, source, target }: Move, most: usize) -> bool {
        let (source, port, timeout) =
            (&self.nodes[source], self.nodes[target].port, NEVER.as_millis());
        let keys: Vec<String> = source.run(&format!("CLUSTER GETKEYSINSLOT {slot} {most}"));
        if !keys.is_empty() {
            // The two spaces are an empty argument, in the place of a single key.
            source.run::<()>(&format!(
                "MIGRATE 127.0.0.1 {port}  0 {timeout} KEYS {}",
                keys.join(" ")
            ));
        }
        !keys.is_empty()
    }

    /// Moves the keys that are left, and hands the slot over.
    pub fn finish(&self, step: Move) {
        while self.move_keys(step, 500) {}
        let hand_over = format!("CLUSTER SETSLOT {} NODE {}", step.slot, self.id(step.target));
        for node in [step.target, step.source] {
            self.nodes[node].run::<()>(&hand_over);
        }
    }

    /// The replica becomes the last node.
    pub fn add_replica_of(&mut self, node: usize) {
        let id = self.id(node);
        self.join(&[]);
        let replica = self.nodes.last().unwrap();
        eventually("nodes meet", || replica.try_run::<()>(&format!("CLUSTER REPLICATE {id}")).ok());
        await_sync(replica);
        self.await_on_all("CLUSTER NODES", &format!("slave {id}"));
    }

    fn join(&mut self, preparations: &[String]) {
        let settings = [
            "cluster-enabled yes",
            &format!("cluster-node-timeout {}", NEVER.as_millis()),
            "cluster-require-full-coverage no",
        ];
        let node = Redis::start_on(free_port(), &[&settings[..], &[QUICK_SYNC]].concat());
        preparations.iter().for_each(|command| node.run::<()>(&format!("CLUSTER {command}")));
        for other in &self.nodes {
            node.run::<()>(&format!("CLUSTER MEET 127.0.0.1 {}", other.port));
        }
        self.nodes.push(node);
    }

    fn await_on_all(&self, command: &str, text: &str) {
        for node in &self.nodes {
            eventually(text, || node.try_run::<String>(command).ok()?.find(text));
        }
    }
}
