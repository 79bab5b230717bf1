//! The rate-limit headers of an answer.

use smallvec::SmallVec;

use crate::{
    algorithm::Wait,
    limiter::{Applied, Decision},
    policy::HeaderFamilies,
    time::{Micros, whole_seconds},
};

/// A call with more limits than this lists only its tightest.
const MAX_ITEMS: usize = 16;

/// The largest integer that an HTTP structured field can hold.
const MAX_INTEGER: u64 = 999_999_999_999_999;

/// Whether a limit's rule has turned a family of headers on.
type Family = fn(HeaderFamilies) -> bool;

/// The names in a family that describes one limit with three headers.
struct Triple {
    family: Family,
    limit: &'static str,
    remaining: &'static str,
    reset: &'static str,
    /// What is added to the time until the reset: zero, or the time of the reading for a Unix timestamp.
    start: fn(&Applied) -> Micros,
}

const TRIPLES: [Triple; 2] = [
    Triple {
        family: |on| on.draft_06,
        limit: "RateLimit-Limit",
        remaining: "RateLimit-Remaining",
        reset: "RateLimit-Reset",
        start: |_| 0,
    },
    Triple {
        family: |on| on.x_ratelimit || on.x_ratelimit_epoch,
        limit: "X-RateLimit-Limit",
        remaining: "X-RateLimit-Remaining",
        reset: "X-RateLimit-Reset",
        start: |applied| applied.read_at.unwrap_or(0),
    },
];

pub fn write(decision: &Decision, mut add: impl FnMut(&'static str, String)) {
    let shown = |family: Family| {
        let visible = move |applied: &&Applied| {
            applied.is_measured() && !applied.is_private && family(applied.headers)
        };
        decision.limits.iter().filter(|applied| applied.enforced).filter(visible)
    };
    for Triple { family, limit, remaining, reset, start } in TRIPLES {
        // These headers describe only one limit, so it must be one that agrees with the call's verdict.
        let agreeing = shown(family).filter(|applied| applied.reading.fits == decision.allowed);
        if let Some(applied) = agreeing.rev().max_by_key(|applied| applied.tightness()) {
            add(limit, applied.limit.rate.quota().to_string());
            add(remaining, remaining_shown(applied).to_string());
            let reset_time = start(applied) + time_to_reset(applied, decision.retry);
            add(reset, whole_seconds(reset_time).to_string());
        }
    }

    let items = distinct(shown(|on| on.draft_10 || on.draft_12).collect());
    if !items.is_empty() {
        add(
            "RateLimit-Policy",
            list(&items, |applied, text| {
                let rate = &applied.limit.rate;
                parameter(text, ";q=", rate.quota());
                if rate.algorithm.has_permits() {
                    text.push_str(";qu=\"concurrent-requests\"");
                } else {
                    parameter(text, ";w=", whole_seconds(rate.quota_period()).min(MAX_INTEGER));
                }
            }),
        );
        add(
            "RateLimit",
            list(&items, |applied, text| {
                let on = applied.headers;
                let names = [(on.draft_10, ";r=", ";t="), (on.draft_12, ";a=", ";w=")];
                for (_, left, window) in names.into_iter().filter(|(is_on, ..)| *is_on) {
                    parameter(text, left, remaining_shown(applied));
                    parameter(text, window, seconds_to_reset(applied, applied.reading.retry));
                }
            }),
        );
    }
    if let (false, Wait::For(wait)) = (decision.allowed, decision.retry) {
        add("Retry-After", whole_seconds(wait).to_string());
    }
}

/// Returns the remainder to show. It is zero on a denial, even if a smaller cost would have fitted.
pub fn remaining_shown(applied: &Applied) -> u64 {
    if applied.reading.fits { applied.reading.remaining } else { 0 }
}

pub fn seconds_to_reset(applied: &Applied, retry: Wait) -> u64 {
    whole_seconds(time_to_reset(applied, retry))
}

/// Returns `retry` for a limit that denies, and otherwise the time until its budget is full again.
fn time_to_reset(applied: &Applied, retry: Wait) -> Micros {
    match retry {
        Wait::For(wait) if applied.denies() => wait,
        _ => applied.reading.reset,
    }
}

type Items<'d, 'r> = SmallVec<[&'d Applied<'r>; 4]>;

/// Returns the tightest limit of each name, in the call's order.
pub fn distinct<'d, 'r>(limits: Items<'d, 'r>) -> Items<'d, 'r> {
    if limits.len() < 2 {
        return limits;
    }
    let mut order: Vec<usize> = (0..limits.len()).collect();
    order.sort_by_key(|&index| std::cmp::Reverse(limits[index].tightness()));
    let mut kept = SmallVec::<[usize; MAX_ITEMS]>::new();
    for index in order {
        let name = |index: usize| &limits[index].limit.public_name;
        if kept.len() < MAX_ITEMS && kept.iter().all(|&other| name(other) != name(index)) {
            kept.push(index);
        }
    }
    kept.sort_unstable();
    kept.into_iter().map(|index| limits[index]).collect()
}

fn list(items: &[&Applied], parameters: impl Fn(&Applied, &mut String)) -> String {
    let mut text = String::with_capacity(48 * items.len());
    for applied in items {
        text.push_str(if text.is_empty() { "\"" } else { ", \"" });
        text.push_str(&applied.limit.public_name);
        text.push('"');
        parameters(applied, &mut text);
    }
    text
}

fn parameter(text: &mut String, start: &str, value: u64) {
    text.push_str(start);
    text.push_str(itoa::Buffer::new().format(value));
}
