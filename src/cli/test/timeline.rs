//! Follows one test's steps, through the server's own limiter on a manual clock.

use std::{fmt::Display, sync::Arc};

use foldhash::HashMap;

use super::file::{Calls, Step};
use crate::{
    algorithm::Wait,
    features::{
        pricing::Amounts,
        reservations::{Actual, SettleState},
    },
    limiter::{Decision, Limiter, Request},
    policy::{Origin, PolicySet, Problem},
    time::{Clock, MILLISECOND, Micros, SECOND, YEAR, format_span},
};

/// About the year 2300.
const LATEST_TIME: Micros = 330 * YEAR;

pub struct Timeline<'a> {
    limiter: Arc<Limiter>,
    clock: Clock,
    /// The open reservations, by the id of the step that opened them.
    reservations: HashMap<String, Vec<String>>,
    /// The names of the amounts that a step's limits price, by the step's id.
    priced: HashMap<String, Vec<String>>,
    /// Whether any test has matched each rule, by rule id.
    reached: &'a mut [bool],
}

impl<'a> Timeline<'a> {
    pub fn start(policy: PolicySet, at: Micros, reached: &'a mut [bool]) -> anyhow::Result<Self> {
        let clock = Clock::manual();
        clock.set(at);
        let limiter = Limiter::offline(policy, clock.clone())?;
        Ok(Self {
            limiter,
            clock,
            reservations: HashMap::default(),
            priced: HashMap::default(),
            reached,
        })
    }

    /// Runs the steps. It stops at the first that fails, since the later ones depend on it.
    pub async fn follow(&mut self, steps: &[(Origin, Step)]) -> Result<(), Problem> {
        for (origin, step) in steps {
            let outcome = match step {
                Step::Calls(calls) => self.call(calls).await,
                Step::Wait(span) => self.wait(*span),
                Step::Settle { id, actual, is_open } => self.settle(id, actual, *is_open).await,
            };
            outcome.map_err(|cause| origin.problem(cause))?;
        }
        Ok(())
    }

    fn wait(&self, span: Micros) -> Result<(), String> {
        let later = Some(self.clock.now() + span).filter(|&later| later < LATEST_TIME);
        later.map(|later| self.clock.set(later)).ok_or("the clock stops in the year 2299".into())
    }

    async fn call(&mut self, calls: &Calls) -> Result<(), String> {
        let (rules, mut allowed, mut shadow_denied) = (self.limiter.shared.rules(), 0, 0);
        let mut first_denial = None;
        for number in 1..=calls.times {
            let decision = self.limiter.decide(&rules, &calls.request).await;
            let decision = decision.map_err(|failure| failure.to_string())?;
            if number == 1 {
                self.check_match(&rules.policy, calls, &decision)?;
                let lists =
                    decision.limits.iter().filter_map(|one| one.limit.features.prices.as_ref());
                let priced: Vec<_> =
                    lists.flat_map(|list| list.names()).map(str::to_owned).collect();
                check_priced(&calls.request.amounts, &priced)?;
                self.priced.extend(calls.id.clone().map(|id| (id, priced)));
            }
            allowed += u64::from(decision.allowed);
            first_denial = first_denial.or_else(|| describe_denial(&decision, number, calls.times));
            shadow_denied +=
                u64::from(decision.limits.iter().any(|one| !one.enforced && !one.reading.fits));
            if let Some(id) = &calls.id {
                self.reservations
                    .entry(id.clone())
                    .or_default()
                    .extend(decision.reservation.clone());
            }
            if number < calls.times {
                self.wait(calls.every)?;
                continue;
            }
            let mut misses = misses_of_last(calls, &decision);
            misses.splice(0..0, miss("allowed", calls.allowed, allowed));
            misses.extend(miss("shadow_denied", calls.shadow_denied, shadow_denied));
            if !misses.is_empty() {
                return Err(Vec::from_iter(misses.into_iter().chain(first_denial)).join("; "));
            }
        }
        Ok(())
    }

    fn check_match(
        &mut self,
        policy: &PolicySet,
        calls: &Calls,
        decision: &Decision,
    ) -> Result<(), String> {
        let rules: Vec<_> = decision.descriptors.iter().filter_map(|one| one.rule).collect();
        rules.iter().for_each(|rule| self.reached[rule.id] = true);
        match (rules.first(), calls.unmatched) {
            (Some(rule), true) => Err(format!("expected no rule to match, got `{}`", rule.label)),
            (None, false) => Err(format!(
                "expected a rule to match, or `unmatched: true`, got none: {}",
                why_unmatched(policy, &calls.request)
            )),
            _ => Ok(()),
        }
    }

    async fn settle(&self, id: &str, actual: &Actual, is_open: bool) -> Result<(), String> {
        let reservations = self.reservations.get(id).filter(|all| !all.is_empty());
        let none = || format!("{id:?} has no reservation: it was denied, or no limit has `hold`");
        check_priced(&actual.amounts, &self.priced[id])?;
        for reservation in reservations.ok_or_else(none)? {
            let settled = self.limiter.settle(reservation.as_bytes(), actual.clone()).await;
            let settled =
                settled.map_err(|failure| failure.to_string())?.state == SettleState::Settled;
            miss("settled", Some(is_open), settled).map_or(Ok(()), Err)?;
        }
        Ok(())
    }
}

/// Says which limit has denied a step's call, and for how long.
fn describe_denial(decision: &Decision, number: u64, times: u64) -> Option<String> {
    let denying = decision.denying_limit()?;
    let (limit, own_wait) = (&denying.limit.public_name, denying.reading.retry);
    let call = if times > 1 { format!("call {number}") } else { "the call".to_owned() };
    let rounded = |span| format_span(rounded_like(span, if span < SECOND { span } else { SECOND }));
    Some(match decision.retry {
        Wait::For(span) if own_wait > decision.retry => {
            format!(
                "{call} was denied by `{limit}`, and another of its quotas admits it after {}",
                rounded(span)
            )
        }
        Wait::For(span) => format!("{call} was denied by `{limit}`, for {}", rounded(span)),
        Wait::Never => format!("{call} was denied by `{limit}`, and no wait would admit it"),
    })
}

fn check_priced(amounts: &Amounts, priced: &[String]) -> Result<(), String> {
    let unpriced =
        amounts.keys().find(|name| priced.iter().all(|known| known.as_bytes() != &name[..]));
    unpriced.map_or(Ok(()), |name| {
        Err(format!("no limit of the call prices {:?}", String::from_utf8_lossy(name)))
    })
}

fn why_unmatched(policy: &PolicySet, request: &Request) -> String {
    let request = request.normalized(policy);
    policy.trail(&request.domain, &request.descriptors[0].entries).miss.unwrap_or_default()
}

fn misses_of_last(calls: &Calls, decision: &Decision) -> Vec<String> {
    const ADMITTED: &str = "an allowed call";
    let denied_by = decision.denying_limit().map_or(ADMITTED, |one| &one.limit.public_name);
    let retry_after = calls.retry_after.and_then(|expected| {
        let got = match (decision.retry, expected) {
            _ if decision.allowed => ADMITTED.to_owned(),
            (Wait::For(got), Wait::For(like)) => format_span(rounded_like(got, like)),
            (got, _) => wait_text(got),
        };
        miss("retry_after", Some(wait_text(expected)), got)
    });
    let delay = calls.delay.and_then(|expected| {
        let got = rounded_like(decision.delay, expected);
        miss("delay", Some(format_span(expected)), format_span(got))
    });
    let enforced = decision.limits.iter().filter(|one| one.enforced);
    let remaining = enforced.map(|one| one.reading.remaining).min();
    let remaining = remaining.map_or("no limit".to_owned(), |left| left.to_string());
    let shortage = decision.denying_limit().and_then(|one| one.shortage());
    let misses = [
        miss("denied_by", calls.denied_by.as_deref(), denied_by),
        miss("shortage", calls.shortage, shortage.unwrap_or("none")),
        retry_after,
        miss("remaining", calls.remaining.map(|left| left.to_string()), remaining),
        delay,
    ];
    misses.into_iter().flatten().collect()
}

/// Rounds up to whole seconds, as `Retry-After` does, or to milliseconds if `like` is not whole seconds.
fn rounded_like(span: Micros, like: Micros) -> Micros {
    span.next_multiple_of(if like.is_multiple_of(SECOND) { SECOND } else { MILLISECOND })
}

fn wait_text(wait: Wait) -> String {
    match wait {
        Wait::For(span) => format_span(span),
        Wait::Never => "never".to_owned(),
    }
}

fn miss<T: PartialEq + Display>(key: &str, expected: Option<T>, got: T) -> Option<String> {
    expected
        .filter(|expected| *expected != got)
        .map(|expected| format!("expected {key}: {expected}, got {got}"))
}
