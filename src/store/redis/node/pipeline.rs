//! The requests of one round trip to one node, and the handling of their replies.

use std::sync::Arc;

use foldhash::HashMap;
use redis::{ServerError, Value};

use super::request::{Request, Work};
use crate::store::{
    Call, Cause, Failure,
    batcher::Request as _,
    redis::{
        batch::{Batch, encoding::REFUSED},
        deployment::{Deployment, mode::Mode},
        errors,
        settings::url::Address,
    },
};

/// The key in `by_partition` of the multi-slot batch.
const ANY_SLOT: u64 = u64::MAX;

/// Requests that are sent as one command.
struct Group {
    requests: Vec<Request>,
    batch: Batch,
}

/// Where to resend a request that a Cluster node has redirected.
pub enum Redirect {
    /// To the node that owns its slot in the known topology.
    Home,
    To(Address),
}

pub struct Pipeline {
    deployment: Arc<Deployment>,
    node: Address,
    pub mode: Mode,
    groups: Vec<Group>,
    by_partition: HashMap<u64, usize>,
    /// Redis does not have the script cached, so the next try sends its text.
    with_source: bool,
    /// Redis was recently out of memory.
    pub may_be_full: bool,
    /// All calls share one script, whatever their slots. This is cleared if the node refuses that script.
    pub is_multi_slot: bool,
    /// The code of an error that may affect more than the requests that got it.
    pub error_code: Option<String>,
}

impl Pipeline {
    pub fn new(deployment: Arc<Deployment>, node: Address, mode: Mode) -> Self {
        Self {
            deployment,
            node,
            mode,
            groups: Vec::new(),
            by_partition: HashMap::default(),
            with_source: false,
            may_be_full: false,
            is_multi_slot: false,
            error_code: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub fn requests(&self) -> impl Iterator<Item = &Request> {
        self.groups.iter().flat_map(|group| &group.requests)
    }

    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.requests().filter_map(Request::call)
    }

    /// Returns this pipeline's requests, and leaves it empty.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(self.deployment.clone(), self.node.clone(), self.mode))
    }

    /// Adds a request, and returns the weight that it adds.
    pub fn push(&mut self, request: Request) -> usize {
        let Some(call) = request.call() else {
            self.groups.push(Group { requests: vec![request], batch: Batch::default() });
            return 1;
        };
        let (first, new) = (&call.items[0], self.groups.len());
        let partition = self.mode.partition_of(first);
        let is_scattered =
            call.items[1..].iter().any(|item| self.mode.partition_of(item) != partition);
        let index = match (request.alone, self.is_multi_slot) {
            (false, true) => *self.by_partition.entry(ANY_SLOT).or_insert(new),
            // The call was planned for a single server, or for a node that allowed multi-slot scripts.
            _ if is_scattered => {
                request.fail(Cause::Scattered.not_run());
                return 0;
            }
            (false, false) => *self.by_partition.entry(partition).or_insert(new),
            (true, _) => new,
        };
        if index == new {
            let batch = Batch::new(self.mode.routing_key_of(first, &self.deployment.keys));
            self.groups.push(Group { requests: Vec::new(), batch });
        }
        let Group { requests, batch } = &mut self.groups[index];
        batch.is_multi_slot |=
            is_scattered || requests.first().is_some_and(|first| first.slot != request.slot);
        let weight = batch.push(call);
        requests.push(request);
        weight
    }

    pub fn commands(&self) -> redis::Pipeline {
        let mut pipeline = redis::Pipeline::with_capacity(self.groups.len());
        for Group { requests, batch } in &self.groups {
            if requests[0].asking {
                pipeline.cmd("ASKING");
            }
            pipeline.add_command(match &requests[0].work {
                Work::Command(command, _) => (**command).clone(),
                Work::Decide(..) => {
                    batch.command(&self.deployment, self.with_source, self.may_be_full)
                }
            });
        }
        pipeline
    }

    /// Answers the requests. One is sent again only if an error proves that its command did not run: it stays
    /// in this pipeline or, if a cluster redirects it, goes to `reroute`.
    pub fn finish(&mut self, replies: Vec<Value>, mut reroute: impl FnMut(Request, Redirect)) {
        let (had_source, was_full) = (self.with_source, self.may_be_full);
        let mut replies = replies.into_iter();
        for mut group in self.take_groups() {
            let reply = replies.nth(group.requests[0].asking.into()).unwrap_or(Value::Nil);
            if group.batch.is_multi_slot && is_refusal(&reply) {
                self.is_multi_slot = false;
                for request in group.requests {
                    self.push(request);
                }
                continue;
            }
            let Value::ServerError(error) = &reply else {
                if let Err(error) = group.answer(reply, was_full) {
                    self.error_code = Some(error.to_string());
                }
                continue;
            };
            let is_batch = group.requests[0].call().is_some();
            match error.code() {
                _ if self.mode == Mode::Cluster && errors::is_redirection(error) => {
                    group.redirect(error, &self.deployment, &self.node, &mut reroute);
                }
                "NOSCRIPT" if !is_batch => drop(group.answer(reply, false)),
                "NOSCRIPT" if !had_source => {
                    self.with_source = true;
                    self.groups.push(group);
                }
                _ if is_batch && errors::is_out_of_memory(error) && !was_full => {
                    self.may_be_full = true;
                    self.groups.push(group);
                }
                // The error may be about only one call's key, so each call is retried alone.
                "NOPERM" if group.requests.len() > 1 => {
                    for request in group.requests {
                        self.push(Request { alone: true, ..request });
                    }
                }
                code => {
                    self.error_code = Some(code.to_owned());
                    group.fail(errors::failure_of(error));
                }
            }
        }
    }

    fn take_groups(&mut self) -> Vec<Group> {
        self.by_partition.clear();
        self.with_source = false;
        std::mem::take(&mut self.groups)
    }
}

/// Whether a node has refused a script because a slot has moved or is moving.
fn is_refusal(reply: &Value) -> bool {
    match reply {
        Value::ServerError(error) => errors::is_redirection(error),
        reply => *reply == Value::Int(REFUSED.into()),
    }
}

impl Group {
    /// If this returns an error, the requests are dropped, so their callers get a failure that is in doubt.
    fn answer(mut self, reply: Value, may_be_full: bool) -> anyhow::Result<()> {
        if let Some(Request { work: Work::Command(_, answer), .. }) =
            self.requests.pop_if(|request| request.call().is_none())
        {
            answer.send(Ok(reply)).ok();
            return Ok(());
        }
        let Value::BulkString(reply) = reply else {
            anyhow::bail!("the reply is not the script's")
        };
        let verdicts =
            self.batch.answers(self.requests.iter().filter_map(Request::call), &reply)?;
        for (request, verdict) in self.requests.drain(..).zip(verdicts) {
            if let Work::Decide(_, reply) = request.work {
                let no_room = |failure| if may_be_full { Cause::Full.not_run() } else { failure };
                reply.send(verdict.map_err(no_room)).ok();
            }
        }
        Ok(())
    }

    fn redirect(
        &mut self,
        error: &ServerError,
        deployment: &Deployment,
        node: &Address,
        reroute: &mut impl FnMut(Request, Redirect),
    ) {
        let target = error.details().and_then(|text| {
            let (host, port) = text.split_once(' ')?.1.rsplit_once(':')?;
            Some(node.peer(host, port.parse().ok()?))
        });
        if !matches!(error.code(), "ASK" | "TRYAGAIN") {
            deployment.request_refresh();
        }
        for request in self.requests.drain(..) {
            match (error.code(), target.clone()) {
                ("MOVED", Some(target)) => {
                    reroute(Request { asking: false, ..request }, Redirect::To(target))
                }
                ("ASK" | "TRYAGAIN", _) if !request.alone => {
                    reroute(Request { alone: true, ..request }, Redirect::Home)
                }
                ("ASK", Some(target)) => {
                    reroute(Request { asking: true, ..request }, Redirect::To(target))
                }
                ("TRYAGAIN", _) => request.fail(Cause::Scattered.not_run()),
                _ => request.fail(Cause::Unavailable.not_run()),
            }
        }
    }

    fn fail(&mut self, failure: Failure) {
        self.requests.drain(..).for_each(|request| request.fail(failure));
    }
}
