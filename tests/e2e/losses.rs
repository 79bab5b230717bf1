//! A Redis that comes back empty or older, and changes that lose nothing.

use crate::support::{
    fleet::{self, Cluster},
    mode::{MODES, Mode},
    penstock::Penstock,
    process::{NEVER, Signal, eventually},
    proxy::Proxy,
    redis::Redis,
};

const RULES: &str = "- { key: k, rate_limit: { unit: year, requests_per_unit: 3 } }";
const LOSSES: &str = "penstock_store_losses_total";

fn pair(mode: Mode, url: &str) -> [Penstock; 2] {
    [(); 2].map(|()| mode.start(url, RULES))
}

/// Until the store lists just these, as `VALUE:LIMIT`, and every replica enforces just these.
#[track_caller]
fn await_overrides(servers: &[Penstock], expected: &[&str]) {
    for server in servers {
        let enforces = |one: &&str| {
            let (value, limit) = one.split_once(':').unwrap();
            let answer = server.check(&format!("k={value}*0"));
            !answer.degraded && answer.remaining == [limit.parse::<u64>().unwrap()]
        };
        eventually(&format!("the overrides are {expected:?}"), || {
            let is_listed = server.listed_overrides()? == expected;
            let are_all = server.metric("penstock_overrides") == expected.len() as f64;
            (is_listed && are_all && expected.iter().all(enforces)).then_some(())
        });
    }
}

/// Waits until each replica has written two more heartbeats, and so has judged what it found at the first.
fn await_beats(redis: &Redis, replicas: usize) {
    let beats = || {
        let keys: Vec<String> = redis.run("KEYS *:beats");
        let of_key = |key| redis.try_run(&format!("ZRANGE {key} 0 -1 WITHSCORES")).ok();
        keys.iter().filter_map(of_key).flat_map(|all: Vec<(String, u64)>| all).collect::<Vec<_>>()
    };
    for _ in 0..2 {
        let before = beats();
        let new = || beats().iter().filter(|beat| !before.contains(beat)).count();
        eventually("the replicas beat", || (new() >= replicas).then_some(()));
    }
}

#[track_caller]
fn assert_losses(servers: &[Penstock], redis: &Redis, count: usize) {
    await_beats(redis, servers.len());
    for server in servers {
        assert_eq!(server.metric(LOSSES), count as f64);
        let log = server.process.log();
        let warnings =
            log.lines().filter(|line| line.contains("lost data") && line.contains("WARN"));
        assert_eq!(warnings.count(), count);
    }
}

#[test]
fn an_emptied_redis_is_noticed_and_gets_its_overrides_back() {
    for mode in MODES {
        let mut redis = Redis::start();
        let servers = pair(mode, &redis.url());
        for (descriptor, limit) in [("k=banned", 0), ("k=removed", 7), ("k=vip", 9)] {
            servers[0].set_override(descriptor, limit);
        }
        servers[1].remove_override("k=removed");
        await_overrides(&servers, &["banned:0", "vip:9"]);

        redis.restart();
        await_overrides(&servers, &["banned:0", "vip:9"]);
        assert_losses(&servers, &redis, 1);
        redis.run::<()>("FLUSHALL");
        await_overrides(&servers, &["banned:0", "vip:9"]);
        assert_losses(&servers, &redis, 2);
    }
}

/// Two replicas, of which the second can be kept from Redis.
fn one_behind_a_link(redis: &Redis) -> ([Penstock; 2], Proxy) {
    let link = Proxy::start(redis.port);
    let servers = [redis.url(), link.url()].map(|url| Mode::Serve.start(&url, RULES));
    for descriptor in ["k=a", "k=b"] {
        servers[0].set_override(descriptor, 5);
    }
    await_overrides(&servers, &["a:5", "b:5"]);
    link.point_at(None);
    link.cut();
    (servers, link)
}

#[test]
fn a_replica_that_is_late_to_see_a_loss_brings_back_nothing_that_was_removed() {
    for removed_before in [&["k=a"][..], &["k=a", "k=b"]] {
        let redis = Redis::start();
        let (servers, link) = one_behind_a_link(&redis);
        removed_before.iter().for_each(|descriptor| servers[0].remove_override(descriptor));
        redis.run::<()>("FLUSHALL");
        assert_losses(&servers[..1], &redis, 1);
        servers[0].remove_override("k=b");
        link.point_at(Some(redis.port));
        await_overrides(&servers, &[]);
    }
}

#[test]
fn a_replica_that_is_behind_does_not_keep_another_from_putting_back_what_it_missed() {
    let redis = Redis::start();
    let (servers, link) = one_behind_a_link(&redis);
    servers[0].set_override("k=c", 0);
    await_overrides(&servers[..1], &["a:5", "b:5", "c:0"]);
    await_beats(&redis, 1);

    servers[0].process.signal(Signal::STOP);
    redis.run::<()>("FLUSHALL");
    link.point_at(Some(redis.port));
    servers[1].logged("put back");
    // Each thread reconnects in its own time.
    eventually("it is set", || (servers[1].try_override("k=d", 8).status == 200).then_some(()));
    servers[0].process.signal(Signal::CONT);
    await_overrides(&servers, &["a:5", "b:5", "c:0", "d:8"]);
}

#[test]
fn replicas_agree_after_a_restart_from_an_older_snapshot() {
    for mode in MODES {
        let mut redis = Redis::start();
        let servers = pair(mode, &redis.url());
        servers[0].set_override("k=a", 5);
        redis.run::<()>("SAVE");
        servers[0].set_override("k=lost", 6);
        await_overrides(&servers, &["a:5", "lost:6"]);
        await_beats(&redis, 2);

        // It looks again only when the changes have outnumbered those that it had seen.
        servers[1].process.signal(Signal::STOP);
        redis.restart();
        for descriptor in ["k=b", "k=c"] {
            eventually("it is set", || {
                (servers[0].try_override(descriptor, 7).status == 200).then_some(())
            });
        }
        servers[1].process.signal(Signal::CONT);
        await_overrides(&servers, &["a:5", "b:7", "c:7"]);
        assert_losses(&servers, &redis, 1);
    }
}

#[test]
fn each_emptied_shard_of_a_cluster_is_one_loss() {
    let cluster = Cluster::start();
    let servers = MODES.map(|mode| mode.start(&cluster.url(), RULES));
    servers[0].set_override("k=vip", 9);
    await_overrides(&servers, &["vip:9"]);
    // The first holds the overrides.
    for (losses, node) in (1..).zip([&cluster.nodes[2], &cluster.nodes[0]]) {
        node.run::<()>("FLUSHALL");
        await_overrides(&servers, &["vip:9"]);
        assert_losses(&servers, node, losses);
    }
}

#[test]
fn a_clean_restart_or_failover_is_no_loss() {
    let mut primary = fleet::primary();
    let address = Proxy::start(primary.port);
    let servers = MODES.map(|mode| mode.start(&address.url(), RULES));
    servers[0].set_override("k=vip", 9);
    await_overrides(&servers, &["vip:9"]);
    primary.try_run::<()>("SHUTDOWN SAVE").ok();
    primary.process.wait();
    primary.restart();
    assert_losses(&servers, &primary, 0);

    let replica = fleet::replica_of(&primary);
    // It waits for the replica to have every write.
    eventually("a failover begins", || primary.try_run::<()>("FAILOVER").ok());
    eventually("it ends", || replica.try_run::<String>("INFO").ok()?.find("role:master"));
    address.point_at(Some(replica.port));
    assert_losses(&servers, &replica, 0);
    await_overrides(&servers, &["vip:9"]);
}

/// Leaves the slot half moved: its keys are on `to`, and it still belongs to `from`.
fn move_keys(cluster: &Cluster, slot: u16, from: usize, to: usize) {
    let (source, target) = (&cluster.nodes[from], &cluster.nodes[to]);
    target.run::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", cluster.id(from)));
    source.run::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", cluster.id(to)));
    for key in source.run::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 100")) {
        source.run::<()>(&format!(
            "MIGRATE 127.0.0.1 {} {key} 0 {}",
            target.port,
            NEVER.as_millis()
        ));
    }
}

fn slot_of_a_key(node: &Redis, pattern: &str) -> u16 {
    let key = node.run::<Vec<String>>(&format!("KEYS {pattern}")).pop().unwrap();
    node.run(&format!("CLUSTER KEYSLOT {key}"))
}

#[test]
fn resharding_is_no_loss() {
    let cluster = Cluster::start();
    let servers = MODES.map(|mode| mode.start(&cluster.url(), RULES));
    servers[0].set_override("k=vip", 9);
    await_overrides(&servers, &["vip:9"]);
    let slot = slot_of_a_key(&cluster.nodes[0], "*:beats");
    for (from, to) in [(0, 1), (1, 0)] {
        move_keys(&cluster, slot, from, to);
        assert_losses(&servers, &cluster.nodes[2], 0);
        for node in [to, from, 2] {
            cluster.nodes[node]
                .run::<()>(&format!("CLUSTER SETSLOT {slot} NODE {}", cluster.id(to)));
        }
        assert_losses(&servers, &cluster.nodes[2], 0);
    }
    await_overrides(&servers, &["vip:9"]);
}

#[test]
fn a_node_that_only_a_redirection_named_may_leave() {
    let mut cluster = Cluster::start();
    let node = Redis::start_on(crate::support::process::free_port(), &["cluster-enabled yes"]);
    node.run::<()>(&format!("CLUSTER MEET 127.0.0.1 {}", cluster.nodes[0].port));
    cluster.nodes.push(node);
    eventually("the nodes meet", || {
        cluster.nodes[0].run::<String>("CLUSTER NODES").find(&cluster.id(3))?;
        cluster.nodes[3].run::<String>("CLUSTER INFO").find("cluster_state:ok")
    });
    let server = Mode::Serve.start(&cluster.url(), RULES);
    let call = (0..)
        .map(|owner| format!("k={owner}"))
        .find(|call| server.check(call).allowed && !cluster.nodes[0].budget_keys().is_empty());
    let (call, key) = (call.unwrap(), cluster.nodes[0].budget_keys().pop().unwrap());
    let slot = slot_of_a_key(&cluster.nodes[0], &key);
    move_keys(&cluster, slot, 0, 3);
    assert_eq!(server.left(&call), 2);

    cluster.nodes[0].run::<()>(&format!("CLUSTER SETSLOT {slot} STABLE"));
    cluster.nodes[3].process.kill();
    await_beats(&cluster.nodes[1], 1);
    assert_eq!(server.metric("penstock_store_up"), 1.0);
    assert!(!server.check(&call).degraded);
}
