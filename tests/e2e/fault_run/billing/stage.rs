//! The processes of the billing run, and what can be done to them.
//!
//! Each fault waits for a sign that it has struck, so none can be counted without having happened.

use std::time::Duration;

use fastrand::Rng;

use super::{plan::rules, wire::Addresses};
use crate::support::{
    load::pass_seconds,
    penstock::Penstock,
    postgres::{self, Postgres},
    process::{Signal, eventually, free_port, span_text},
    proxy::{Exchange, Proxy},
    redis::Redis,
};

const STORE_TIMEOUT: Duration = Duration::from_millis(500);

const COMMIT_OF_CHECK: Exchange =
    Exchange { request: "INSERT INTO charge_rows", reply: "COMMIT\0" };
const COMMIT_OF_SETTLE: Exchange = Exchange { request: "UPDATE charge_rows", reply: "COMMIT\0" };
const SCRIPT: Exchange = Exchange { request: "EVALSHA", reply: "\r\n" };

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillPostgres,
    StopPostgres,
    /// Nothing travels either way until calls have timed out, and then it all arrives.
    StallPostgres,
    CutPostgres,
    /// PostgreSQL commits, and the connection breaks before the reply.
    DropCheckReply,
    DropSettleReply,
    /// As those, but the connection stays open, so the replica has to give up on it.
    DropReplySilently,
    /// The replica can ask about its commit only after PostgreSQL has recovered from a crash.
    DropReplyAndKillPostgres,
    KillReplica,
    KillReplicaAfterCommit,
    StopReplica,
    /// It comes back empty.
    KillRedis,
    FlushRedis,
    StallRedis,
    DropRedisReply,
}

pub const FAULTS: [Fault; 15] = {
    use Fault::*;
    [
        KillPostgres,
        StopPostgres,
        StallPostgres,
        CutPostgres,
        DropCheckReply,
        DropSettleReply,
        DropReplySilently,
        DropReplyAndKillPostgres,
        KillReplica,
        KillReplicaAfterCommit,
        StopReplica,
        KillRedis,
        FlushRedis,
        StallRedis,
        DropRedisReply,
    ]
};

impl Fault {
    /// Redis loses its data, or a replica loses a record that it had yet to write there.
    pub fn can_lose_redis_charges(self) -> bool {
        use Fault::*;
        matches!(self, KillRedis | FlushRedis | KillReplica | KillReplicaAfterCommit | StopReplica)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Store {
    Postgres,
    Redis,
}

/// What stays of a replica when it is replaced: its addresses, and its own ways to the stores.
struct Side {
    addresses: Addresses,
    admin: String,
    to_postgres: Proxy,
    to_redis: Proxy,
}

impl Side {
    fn start_replica(&self) -> Penstock {
        let flags = [
            format!("--redis={}", self.to_redis.url()),
            format!("--store=ledger={}", postgres::url_at(self.to_postgres.port)),
            format!("--store-timeout={}", span_text(STORE_TIMEOUT)),
            format!("--grpc-addr={}", self.addresses.grpc),
            format!("--http-addr={}", self.addresses.http),
            format!("--admin-addr={}", self.admin),
            "--denial-log-rate=0".to_owned(),
        ];
        Penstock::start(&rules(), &flags.each_ref().map(String::as_str))
    }
}

pub struct Stage {
    pub replicas: [Penstock; 2],
    sides: [Side; 2],
    pub postgres: Postgres,
    redis: Redis,
}

impl Stage {
    pub fn start() -> Self {
        let (postgres, redis) = (Postgres::start(), Redis::start());
        let address = || format!("127.0.0.1:{}", free_port());
        let sides = [(); 2].map(|()| Side {
            addresses: Addresses { grpc: address(), http: address() },
            admin: address(),
            to_postgres: Proxy::start(postgres.port),
            to_redis: Proxy::start(redis.port),
        });
        Self { replicas: sides.each_ref().map(Side::start_replica), sides, postgres, redis }
    }

    pub fn addresses(&self) -> [Addresses; 2] {
        self.sides.each_ref().map(|side| side.addresses.clone())
    }

    pub fn admin_addresses(&self) -> [String; 2] {
        self.sides.each_ref().map(|side| side.admin.clone())
    }

    pub fn stop_replicas(&mut self) {
        self.replicas.iter_mut().for_each(Penstock::stop);
    }

    /// Only the `victim` is killed or stopped. The other faults strike either replica, or both.
    pub fn inflict(&mut self, fault: Fault, victim: usize, rng: &mut Rng) {
        let (side, seconds) = (rng.usize(..2), rng.f64() * 0.6);
        let commit = if rng.bool() { COMMIT_OF_CHECK } else { COMMIT_OF_SETTLE };
        let Side { to_postgres, to_redis, .. } = &self.sides[side];
        match fault {
            Fault::KillPostgres => self.take_postgres_down(Postgres::kill, seconds),
            Fault::StopPostgres => self.take_postgres_down(Postgres::stop, seconds),
            Fault::StallPostgres => {
                to_postgres.hold_back();
                self.await_failure(side, Store::Postgres);
                pass_seconds(3.0 * seconds);
                to_postgres.let_through();
            }
            Fault::CutPostgres => {
                let failures = self.failures(side, Store::Postgres);
                // A connection that is cut while idle can be replaced before any call needs it.
                eventually("a cut fails a call", || {
                    to_postgres.cut();
                    (self.failures(side, Store::Postgres) > failures).then_some(())
                });
            }
            Fault::DropCheckReply | Fault::DropSettleReply => {
                let is_check = fault == Fault::DropCheckReply;
                to_postgres.drop_reply(if is_check { COMMIT_OF_CHECK } else { COMMIT_OF_SETTLE });
                to_postgres.cut();
            }
            Fault::DropReplySilently => {
                to_postgres.drop_reply(commit);
                self.await_failure(side, Store::Postgres);
            }
            Fault::DropReplyAndKillPostgres => {
                to_postgres.drop_reply(commit);
                self.take_postgres_down(Postgres::kill, seconds);
            }
            Fault::KillReplica => self.replace(victim, |replica| replica.process.kill()),
            Fault::KillReplicaAfterCommit => {
                self.sides[victim].to_postgres.drop_reply(commit);
                self.replace(victim, |replica| replica.process.kill());
            }
            Fault::StopReplica => self.replace(victim, Penstock::stop),
            Fault::KillRedis => {
                self.redis.process.kill();
                self.await_failure(side, Store::Redis);
                self.redis.restart();
            }
            Fault::FlushRedis => {
                eventually("Redis holds budgets", || self.redis.budget_keys().pop());
                self.redis.run::<()>("FLUSHALL");
            }
            Fault::StallRedis => {
                self.redis.process.signal(Signal::STOP);
                self.await_failure(side, Store::Redis);
                pass_seconds(seconds);
                self.redis.process.signal(Signal::CONT);
            }
            Fault::DropRedisReply => {
                to_redis.drop_reply(SCRIPT);
                to_redis.cut();
            }
        }
    }

    fn take_postgres_down(&mut self, end: fn(&mut Postgres), seconds: f64) {
        end(&mut self.postgres);
        (0..2).for_each(|side| self.await_failure(side, Store::Postgres));
        pass_seconds(seconds);
        self.postgres.restart();
    }

    fn replace(&mut self, side: usize, end: fn(&mut Penstock)) {
        end(&mut self.replicas[side]);
        self.replicas[side] = self.sides[side].start_replica();
    }

    fn failures(&self, side: usize, store: Store) -> f64 {
        let page = self.replicas[side].get("/metrics").body;
        let is_of_store = |line: &&str| {
            line.starts_with("penstock_store_failures_total")
                && line.contains(r#"store="ledger""#) == (store == Store::Postgres)
        };
        let count = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
        page.lines().filter(is_of_store).map(count).sum()
    }

    fn await_failure(&self, side: usize, store: Store) {
        let failures = self.failures(side, store);
        eventually(&format!("a call to {store:?} fails"), || {
            (self.failures(side, store) > failures).then_some(())
        });
    }
}
