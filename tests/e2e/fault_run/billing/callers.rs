//! The callers of the billing run. Each ends up knowing what it owes.
//!
//! If a replica is killed between a commit and its answer, only a retry of the check can find out about
//! the commit. So the callers that do not retry keep to the replica that survives the round.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use fastrand::Rng;
use tokio::time::{sleep, timeout};
use tonic::{Code, Status, transport::Channel};

use super::{
    plan::{Habit, Plan},
    wire::{self, Addresses, Answer},
};
use crate::support::{
    client::wire::penstock::v1::{RenewRequest, SettleRequest, limiter_client::LimiterClient},
    load::Load,
    process::{NEVER, in_time},
};

const CALLERS_AT_ONCE: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    HungUpAndRetried,
    LeftForGood,
    /// A replica went away, or said that a store had.
    RetriedAfterError,
    RetriedAfterRefusal,
    AcceptedRefusal,
    DeniedBySpentBudget,
    AdmittedWithoutRedis,
    RepeatedAdmittedCheck,
    Renewed,
    /// The first answer to a settle said that an earlier sending had gone through.
    FoundItselfSettled,
    RepeatedSettle,
}

pub const EVENTS: [Event; 11] = {
    use Event::*;
    [
        HungUpAndRetried,
        LeftForGood,
        RetriedAfterError,
        RetriedAfterRefusal,
        AcceptedRefusal,
        DeniedBySpentBudget,
        AdmittedWithoutRedis,
        RepeatedAdmittedCheck,
        Renewed,
        FoundItselfSettled,
        RepeatedSettle,
    ]
};

#[derive(Clone, Debug)]
pub struct Call {
    pub plan: Plan,
    /// What it owes on each of its limits, slots aside. None if it was not admitted.
    pub cost: Option<u64>,
    pub events: Vec<Event>,
    /// Answers that break the contract, whatever the bill says.
    pub wrong_answers: Vec<String>,
}

struct Replicas {
    addresses: [Addresses; 2],
    /// Made on the load's own thread.
    clients: OnceLock<[LimiterClient<Channel>; 2]>,
    survivor: usize,
}

struct Caller {
    call: Call,
    replicas: Arc<Replicas>,
    rng: Rng,
}

pub fn start(round: usize, seed: u64, addresses: [Addresses; 2], survivor: usize) -> Load<Call> {
    let replicas = Arc::new(Replicas { addresses, clients: OnceLock::new(), survivor });
    Load::within(CALLERS_AT_ONCE, move |number| {
        let mut rng = Rng::with_seed(seed.wrapping_add(number));
        let plan = Plan::draw(round, number, &mut rng);
        let call = Call { plan, cost: None, events: Vec::new(), wrong_answers: Vec::new() };
        in_time("a caller is done", Caller { call, replicas: replicas.clone(), rng }.run())
    })
}

impl Caller {
    async fn run(mut self) -> Call {
        let plan = self.call.plan.clone();
        let answer = match plan.habit {
            // A caller stops at a real denial, which another sending on a killed replica could outlive.
            Habit::Retries if plan.may_be_denied() => {
                Some(self.check_until_decided(Some(self.replicas.survivor)).await)
            }
            Habit::Retries => Some(self.check_until_decided(None).await),
            Habit::AsksOnce => Some(self.check_once(NEVER).await.expect("no answer")),
            Habit::Leaves => {
                let patience = self.short_while();
                self.check_once(patience).await
            }
        };
        match answer {
            None => self.note(Event::LeftForGood),
            Some(answer) if answer.allowed => self.go_ahead(&plan, answer).await,
            Some(answer) if answer.degraded => self.note(Event::AcceptedRefusal),
            Some(_) if plan.may_be_denied() => self.note(Event::DeniedBySpentBudget),
            Some(answer) => self.call.wrong_answers.push(format!("denied with room: {answer:?}")),
        }
        self.call
    }

    async fn go_ahead(&mut self, plan: &Plan, answer: Answer) {
        self.call.cost = Some(plan.cost());
        if answer.degraded {
            self.note(Event::AdmittedWithoutRedis);
        }
        if plan.has_request_id && self.rng.u8(..4) == 0 {
            let again = self.check_until_decided(None).await;
            if !again.allowed || again.reservation != answer.reservation {
                self.call.wrong_answers.push(format!("{answer:?} and then {again:?}"));
            }
            self.note(Event::RepeatedAdmittedCheck);
        }
        if !plan.reserves() {
            return;
        }
        if self.rng.u8(..8) == 0 {
            self.renew(&answer.reservation).await;
        }
        match &*self.settle(&answer.reservation, plan.actual).await {
            "settled" => {}
            "already_settled" => self.note(Event::FoundItselfSettled),
            state => self.call.wrong_answers.push(format!("its settle said {state}")),
        }
        if self.rng.u8(..4) == 0 {
            // Its record in Redis may be written late, and is then closed by whichever settle is next.
            let cost = if plan.spans_stores() { plan.actual } else { Some(self.rng.u64(..100)) };
            let state = self.settle(&answer.reservation, cost).await;
            if state != "already_settled" && !(plan.spans_stores() && state == "settled") {
                self.call.wrong_answers.push(format!("a repeat of its settle said {state}"));
            }
            self.note(Event::RepeatedSettle);
        }
    }

    async fn check_once(&self, patience: Duration) -> Option<Answer> {
        let survivor = &self.replicas.addresses[self.replicas.survivor];
        wire::check_over_http(survivor, &self.call.plan, patience).await
    }

    async fn check_until_decided(&mut self, side: Option<usize>) -> Answer {
        let plan = self.call.plan.clone();
        loop {
            let deadline = (self.rng.u8(..4) == 0).then(|| 4 * self.short_while());
            let check = |client| wire::check_over_grpc(client, &plan, deadline);
            match self.try_once(side, check).await {
                Some(answer) if answer.allowed || !answer.degraded => return answer,
                Some(_) => self.pause_after(Event::RetriedAfterRefusal).await,
                None => {}
            }
        }
    }

    async fn renew(&mut self, reservation: &str) {
        let renew = |mut client: LimiterClient<Channel>| {
            let request = RenewRequest { reservation: reservation.to_owned() };
            async move { client.renew(request).await }
        };
        match self.try_once(None, renew).await.map(|answer| answer.get_ref().renewed) {
            Some(true) => self.note(Event::Renewed),
            Some(false) => self.call.wrong_answers.push("it could not be renewed".into()),
            None => {}
        }
    }

    /// Asks until it has an answer, and gives its `state`.
    async fn settle(&mut self, reservation: &str, cost: Option<u64>) -> String {
        let settle = |mut client: LimiterClient<Channel>| {
            let reservation = reservation.to_owned();
            let request = SettleRequest { reservation, cost, ..SettleRequest::default() };
            async move { client.settle(request).await }
        };
        loop {
            if let Some(answer) = self.try_once(None, settle).await {
                return answer.into_inner().state;
            }
        }
    }

    /// Asks the replica on that side, or either. None if that fails, or the caller hangs up.
    async fn try_once<T, F: Future<Output = Result<T, Status>>>(
        &mut self,
        side: Option<usize>,
        send: impl FnOnce(LimiterClient<Channel>) -> F,
    ) -> Option<T> {
        let Replicas { addresses, clients, .. } = &*self.replicas;
        let clients = clients.get_or_init(|| addresses.each_ref().map(wire::grpc_client));
        let client = clients[side.unwrap_or(self.rng.usize(..2))].clone();
        let patience = if self.rng.u8(..4) == 0 { self.short_while() } else { NEVER };
        match timeout(patience, send(client)).await {
            Ok(Ok(answer)) => return Some(answer),
            Ok(Err(status)) => {
                assert_ne!(status.code(), Code::InvalidArgument, "{:?}: {status}", self.call);
                self.pause_after(Event::RetriedAfterError).await;
            }
            Err(_) => self.note(Event::HungUpAndRetried),
        }
        None
    }

    async fn pause_after(&mut self, event: Event) {
        self.note(event);
        sleep(Duration::from_millis(self.rng.u64(..150))).await;
    }

    /// From 1 to 64 ms, so that on any machine some end in the middle of a call.
    fn short_while(&mut self) -> Duration {
        Duration::from_millis(1).mul_f64((6.0 * self.rng.f64()).exp2())
    }

    fn note(&mut self, event: Event) {
        self.call.events.push(event);
    }
}
