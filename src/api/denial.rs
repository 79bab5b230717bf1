//! What a denied caller is told: an RFC 9457 problem, and the limit that denied it.

use serde::Serialize;

use super::headers;
use crate::{
    algorithm::Wait,
    limiter::{Applied, Decision},
    time::whole_seconds,
};

pub const CONTENT_TYPE: &str = "application/problem+json";

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct Problem<'a> {
    r#type: &'static str,
    title: &'static str,
    status: u16,
    detail: String,
    violated_policies: Vec<&'a str>,
}

/// The limit that denies longest.
pub fn denying_limit<'d, 'r>(decision: &'d Decision<'r>) -> Option<&'d Applied<'r>> {
    let denying = decision.limits.iter().filter(|applied| applied.denies() && !decision.allowed);
    denying.rev().max_by_key(|applied| applied.tightness())
}

pub fn body(decision: &Decision, denying_limit: &Applied) -> Vec<u8> {
    let name = &denying_limit.limit.public_name;
    let rate = &denying_limit.limit.rate;
    let detail = match decision.retry {
        _ if !denying_limit.is_measured() => {
            "The limit cannot be checked just now. Retry shortly.".to_owned()
        }
        Wait::For(wait) => format!("Retry in {} s.", whole_seconds(wait)),
        Wait::Never if rate.limit == 0 => format!("The limit of {name} is 0: no retry will pass."),
        Wait::Never => {
            format!("This request costs more than {name} ever admits: no retry will pass.")
        }
    };
    let denying = decision.limits.iter().filter(|applied| applied.denies()).collect();
    let names = headers::distinct(denying).into_iter().map(|applied| &*applied.limit.public_name);
    let problem = Problem {
        r#type: "https://iana.org/assignments/http-problem-types#quota-exceeded",
        title: "Too Many Requests",
        status: 429,
        detail,
        violated_policies: names.collect(),
    };
    serde_json::to_vec(&problem).unwrap_or_default()
}
