//! Tests a node with the real decision scripts, on keys and algorithms like those of the policy.

use anyhow::{Result, bail};
use redis::{Cmd, ServerError, Value};

use super::connection::Connection;
use crate::{
    algorithm::{ChargePosition, Kind, Params},
    policy::{BudgetKey, PARTITIONS},
    store::{
        Call, Item, PolicyNeeds, StoreId,
        redis::{
            batch::Batch,
            deployment::{Deployment, mode::Mode},
            errors::{self, CLUSTER_NODE},
            scripts,
            settings::url::Address,
        },
    },
    time::SECOND,
};

/// Returns Redis's time, or 0 if a script may not read the time and then write.
const CLOCK: &str = "local time = redis.pcall('TIME') \
    local written = redis.pcall('UNLINK', KEYS[1]) \
    if not time[1] or (type(written) == 'table' and written.err:find('non deterministic')) then return 0 end \
    return time[1] * 1e6 + time[2]";

/// Returns 1 if a script may read an undeclared key of another slot. The node must also refuse a key of
/// another node. Otherwise it could be a proxy, where a script would mistake such a key for a new budget.
///
/// A script must never pass keys of two slots to one command: Valkey 9.1.0 then fails every later script.
const ALLOWS_MULTI_SLOT: &str = "return redis.pcall('MGET', ARGV[1])[1] == false \
    and redis.pcall('MGET', ARGV[2]).err ~= nil";

#[derive(Default)]
pub struct Findings {
    pub any_works: bool,
    /// The first error, other than running out of memory.
    pub error: Option<ServerError>,
    pub is_full: bool,
    pub allows_multi_slot: bool,
}

pub struct Probe<'a> {
    pub deployment: &'a Deployment,
    pub node: &'a Address,
    pub mode: Mode,
}

impl Probe<'_> {
    /// Runs the probe, which deletes the keys that it writes.
    pub async fn run(&self, connection: &mut Connection, needs: &PolicyNeeds) -> Result<Findings> {
        let home = self.deployment.partition_on(self.node);
        let refusal = self.read_clock(connection, home).await?;
        // A user who may not run scripts would get an error for each partition, five times a second.
        let may_run_scripts = refusal.as_ref().is_none_or(|error| error.code() != "NOPERM");
        let samples = self.samples(needs, home, self.mode == Mode::Proxy && may_run_scripts);
        let mut findings = Findings { error: refusal, ..Findings::default() };
        for error in self.try_all(connection, samples).await? {
            match error {
                Some(error) if error.code() == "MOVED" && self.mode != Mode::Cluster => {
                    bail!(CLUSTER_NODE)
                }
                Some(error) if errors::is_out_of_memory(&error) => {
                    findings.is_full = true;
                    findings.any_works = true;
                }
                Some(error) if !(self.mode == Mode::Cluster && errors::is_redirection(&error)) => {
                    findings.error.get_or_insert(error);
                }
                _ => findings.any_works = true,
            }
        }
        findings.allows_multi_slot =
            self.mode == Mode::Cluster && self.allows_multi_slot(connection).await?;
        Ok(findings)
    }

    async fn allows_multi_slot(&self, connection: &mut Connection) -> Result<bool> {
        let local: Vec<_> = self.deployment.partitions_on(self.node).collect();
        let foreign = (0..PARTITIONS).find(|partition| !local.contains(partition));
        let (&[first, second, ..], Some(foreign)) = (&local[..], foreign) else { return Ok(false) };
        let keys = [first, second, foreign].map(|at| self.deployment.keys.special(at, "probe"));
        let mut pipeline = redis::pipe();
        pipeline.cmd("EVAL").arg(ALLOWS_MULTI_SLOT).arg(1).arg(&keys[..]);
        Ok(connection.send(&pipeline).await? == [Value::Int(1)])
    }

    /// Reads Redis's clock. Returns the error if Redis forbids `EVAL`, which the samples would not show
    /// because they use `EVALSHA` while the script is cached.
    async fn read_clock(
        &self,
        connection: &mut Connection,
        partition: usize,
    ) -> Result<Option<ServerError>> {
        let key = self.deployment.keys.special(partition, "probe");
        match connection.send(redis::pipe().cmd("EVAL").arg(CLOCK).arg(1).arg(key)).await?[..] {
            [Value::Int(0)] => self.deployment.use_own_clock(),
            [Value::Int(now)] => self.deployment.set_clock(now as u64),
            // Stop here, since before login Redis answers a longer command by hanging up.
            [Value::ServerError(ref error)] if error.code() == "NOAUTH" => bail!(error.clone()),
            [Value::ServerError(ref error)] if is_refusal(error) => {
                return Ok(Some(error.clone()));
            }
            // The samples will show what is wrong.
            _ => {}
        }
        Ok(None)
    }

    fn samples(&self, needs: &PolicyNeeds, home: usize, of_all_partitions: bool) -> Vec<Item> {
        let sample = |kind: Kind, partition: usize, cost| {
            let params = Params {
                cost,
                charge_position: kind.has_permits().then(ChargePosition::new_permit),
                ..Params::of_past_charge(kind, 60 * SECOND, 1_000_000, 1_000_000)
            };
            // The key is random, or another probe could delete it between this one's two writes.
            let digest = fastrand::u128(..).to_le_bytes();
            Item::new(StoreId::DEFAULT, BudgetKey::new(digest, partition as u8), params)
        };
        let kinds = if needs.kinds.is_empty() { &[Kind::SIMPLEST] } else { &needs.kinds[..] };
        let mut samples: Vec<_> = kinds.iter().map(|&kind| sample(kind, home, 1)).collect();
        for key in &needs.classic_keys {
            let mut item = sample(Kind::SIMPLEST, home, 1);
            item.use_classic_key(key.clone());
            samples.push(item);
        }
        if of_all_partitions {
            // Read every partition, to reach every server behind the proxy. The first sample tests writes.
            samples.extend((0..PARTITIONS).map(|partition| sample(Kind::SIMPLEST, partition, 0)));
        }
        samples
    }

    /// Runs the samples, and returns the first error of each.
    async fn try_all(
        &self,
        connection: &mut Connection,
        mut samples: Vec<Item>,
    ) -> Result<Vec<Option<ServerError>>> {
        let mut errors = Vec::new();
        for with_source in [false, true] {
            let trials: Vec<_> = samples.iter().map(|item| self.trial(item, with_source)).collect();
            let mut pipeline = redis::pipe();
            for command in trials.iter().flatten() {
                pipeline.add_command(command.clone());
            }
            let mut replies = connection.send(&pipeline).await?.into_iter();
            let mut trials = trials.iter();
            samples.retain(|_| {
                let of_sample: Vec<_> =
                    replies.by_ref().take(trials.next().map_or(0, Vec::len)).collect();
                let error = of_sample.into_iter().find_map(|reply| match reply {
                    Value::ServerError(error) => Some(error),
                    _ => None,
                });
                let needs_source = error.as_ref().is_some_and(|error| error.code() == "NOSCRIPT");
                errors.extend((with_source || !needs_source).then_some(error));
                needs_source
            });
            if samples.is_empty() {
                break;
            }
        }
        Ok(errors)
    }

    fn trial(&self, item: &Item, with_source: bool) -> Vec<Cmd> {
        let routing_key = self.mode.routing_key_of(item, &self.deployment.keys);
        let mut batch = Batch::new(routing_key.clone());
        batch.push(&Call::of([item.clone()]));
        let decide = |with_source| batch.command(self.deployment, with_source, false);
        if item.params().cost == 0 {
            return vec![decide(with_source)];
        }
        // A key's first write and its later ones use different commands.
        let reset = scripts::unlink(routing_key, &self.deployment.keys.name(item));
        vec![decide(with_source), decide(false), reset]
    }
}

fn is_refusal(error: &ServerError) -> bool {
    !errors::is_redirection(error)
        && !errors::is_out_of_memory(error)
        && errors::remedy(&error.clone().into()).is_some()
}
