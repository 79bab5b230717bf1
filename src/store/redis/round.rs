//! The jobs of one round trip to one node, and what becomes of each reply.

use anyhow::{Result, bail};
use foldhash::HashMap;
use redis::{Pipeline, ServerError, Value};

use super::{
    batch::Batch,
    deployment::Deployment,
    job::{Job, Work},
    script,
    url::Address,
};
use crate::store::{Cause, Failure};

/// A round closes at this many checks, so that Redis is never held for long.
const MAX_CHECKS: usize = 512;
const CROWD: usize = 8;

/// Jobs that travel as one command.
#[derive(Default)]
struct Group {
    jobs: Vec<Job>,
    batch: Batch,
}

/// Where a job goes that did not run.
pub enum Detour {
    Home,
    To(Address),
}

#[derive(Default)]
pub struct Round {
    groups: Vec<Group>,
    by_slot: HashMap<u16, usize>,
    checks: usize,
    /// Redis has forgotten the script, so its text goes along.
    with_source: bool,
}

impl Round {
    pub fn is_full(&self) -> bool {
        self.checks >= MAX_CHECKS
    }

    pub fn is_crowded(&self) -> bool {
        self.checks >= CROWD
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub fn calls(&self) -> usize {
        self.groups.iter().flat_map(|group| &group.jobs).filter_map(Job::call).count()
    }

    pub fn push(&mut self, job: Job) {
        let (call, new) = (job.call(), self.groups.len());
        let index = match call {
            Some(_) if !job.alone => *self.by_slot.entry(job.slot).or_insert(new),
            _ => new,
        };
        if index == new {
            self.groups.push(Group::default());
        }
        let group = &mut self.groups[index];
        call.inspect(|call| group.batch.push(call));
        self.checks += call.map_or(1, |call| call.items.len());
        group.jobs.push(job);
    }

    pub fn pipeline(&self, deployment: &Deployment) -> Pipeline {
        let mut pipeline = Pipeline::with_capacity(self.groups.len());
        for Group { jobs, batch } in &self.groups {
            if jobs[0].asking {
                pipeline.cmd("ASKING");
            }
            pipeline.add_command(match &jobs[0].work {
                Work::Command(command, _) => (**command).clone(),
                Work::Decide(..) => {
                    let mut command = script::DECIDE.command(self.with_source);
                    batch.write(&deployment.keys, &mut command);
                    deployment.write_clock(&mut command);
                    command
                }
            });
        }
        pipeline
    }

    /// Answers the jobs. Only an error that proves a command did not run sends it again: `NOSCRIPT`
    /// keeps it in this round, and a cluster's redirections go to `divert`. Fails if the node should
    /// not be used as it is.
    pub fn finish(
        &mut self,
        replies: Vec<Value>,
        deployment: &Deployment,
        node: &Address,
        mut divert: impl FnMut(Job, Detour),
    ) -> Result<()> {
        let (mut replies, mut health) = (replies.into_iter(), Ok(()));
        let Self { groups, with_source, .. } = std::mem::take(self);
        for mut group in groups {
            let outcome = match replies.nth(group.jobs[0].asking.into()).unwrap_or(Value::Nil) {
                Value::ServerError(error) if error.code() == "NOSCRIPT" && !with_source => {
                    self.with_source = true;
                    self.groups.push(group);
                    continue;
                }
                Value::ServerError(error) if deployment.is_cluster() && is_redirection(&error) => {
                    group.redirect(&error, deployment, node, &mut divert);
                    Ok(())
                }
                reply => group.answer(reply),
            };
            group.fail(Cause::Unavailable.in_doubt());
            health = health.and(outcome);
        }
        health
    }

    pub fn fail(&mut self, failure: Failure) {
        std::mem::take(self).groups.iter_mut().for_each(|group| group.fail(failure));
    }
}

/// These speak of one slot, not of the node.
pub fn is_redirection(error: &ServerError) -> bool {
    let unserved = error.details().is_some_and(|text| text.contains("not served"));
    matches!(error.code(), "MOVED" | "ASK" | "TRYAGAIN") || unserved
}

impl Group {
    fn answer(&mut self, reply: Value) -> Result<()> {
        if let Some(Job { work: Work::Command(_, answer), .. }) =
            self.jobs.pop_if(|job| job.call().is_none())
        {
            let demoted = matches!(&reply, Value::ServerError(error) if error.to_string().contains("READONLY"));
            answer.send(Ok(reply)).ok();
            return if demoted { bail!("the node has become a replica") } else { Ok(()) };
        }
        let reply: Vec<u8> = redis::from_redis_value(reply.extract_error()?)?;
        let verdicts = self.batch.answers(self.jobs.iter().filter_map(Job::call), &reply)?;
        for (job, verdict) in self.jobs.drain(..).zip(verdicts) {
            if let Work::Decide(_, reply) = job.work {
                reply.send(verdict).ok();
            }
        }
        Ok(())
    }

    fn redirect(
        &mut self,
        error: &ServerError,
        deployment: &Deployment,
        node: &Address,
        divert: &mut impl FnMut(Job, Detour),
    ) {
        let target = error.details().and_then(|text| {
            let (host, port) = text.split_once(' ')?.1.rsplit_once(':')?;
            Some(node.peer(host, port.parse().ok()?))
        });
        if !matches!(error.code(), "ASK" | "TRYAGAIN") {
            deployment.request_refresh();
        }
        for job in self.jobs.drain(..) {
            match (error.code(), target.clone()) {
                ("MOVED", Some(target)) => divert(Job { asking: false, ..job }, Detour::To(target)),
                ("ASK" | "TRYAGAIN", _) if !job.alone => {
                    divert(Job { alone: true, ..job }, Detour::Home)
                }
                ("ASK", Some(target)) => divert(Job { asking: true, ..job }, Detour::To(target)),
                ("TRYAGAIN", _) => job.fail(Cause::Scattered.not_run()),
                _ => job.fail(Cause::Unavailable.not_run()),
            }
        }
    }

    fn fail(&mut self, failure: Failure) {
        self.jobs.drain(..).for_each(|job| job.fail(failure));
    }
}
