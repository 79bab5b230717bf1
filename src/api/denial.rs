//! The body of a denial, which is an RFC 9457 problem or the policy's own template, and the policy's own headers.

use serde::Serialize;

use super::headers;
use crate::{
    algorithm::Wait,
    limiter::{Applied, Decision},
    policy::{DenialBody, Rule, Template},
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
    #[serde(skip_serializing_if = "Option::is_none")]
    shortage: Option<&'static str>,
}

fn rule_of<'r>(decision: &Decision<'r>, limit: &Applied) -> Option<&'r Rule> {
    let is_it = |applied: &Applied| std::ptr::addr_eq(applied, limit);
    decision.descriptors.iter().find(|one| decision.limits_of(one).iter().any(is_it))?.rule
}

/// Adds the headers that the denying limit's rule asks for, if the call is denied.
pub fn write_headers(decision: &Decision, mut add: impl FnMut(&str, String)) {
    let (Some(limit), Some(domain)) = (decision.denying_limit(), decision.domain) else { return };
    let headers =
        rule_of(decision, limit).map_or(&domain.denial_headers, |rule| &rule.denial_headers);
    headers.0.iter().for_each(|(name, value)| add(name, value.clone()));
}

/// Returns the content type and body that the denying limit's rule asks for, if it asks for any.
pub fn body<'r>(decision: &Decision<'r>, denying_limit: &Applied) -> Option<(&'r str, Vec<u8>)> {
    match rule_of(decision, denying_limit).map_or(&decision.domain?.denial, |rule| &rule.denial) {
        DenialBody::Problem => Some((CONTENT_TYPE, problem(decision, denying_limit))),
        DenialBody::None => None,
        DenialBody::Own(template) => {
            let body = fill(template, &denying_limit.limit.public_name, decision.retry);
            Some((&template.content_type, body.into()))
        }
    }
}

/// Fills in a template. A public name has no quote, backslash or control character to escape for JSON.
fn fill(template: &Template, name: &str, retry: Wait) -> String {
    let is = |format| template.content_type.to_lowercase().contains(format);
    let name = match is("html") || is("xml") {
        true => name
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;")
            .replace('\'', "&#39;"),
        false => name.to_owned(),
    };
    let retry_after = match retry {
        Wait::For(wait) => whole_seconds(wait).to_string(),
        Wait::Never => if is("json") { "null" } else { "never" }.to_owned(),
    };
    template.body.replace("{retry_after}", &retry_after).replace("{name}", &name)
}

fn problem(decision: &Decision, denying_limit: &Applied) -> Vec<u8> {
    let name = &denying_limit.limit.public_name;
    let rate = &denying_limit.limit.rate;
    let table =
        denying_limit.limit.features.price_table.as_ref().filter(|_| denying_limit.has_no_price);
    let detail = match decision.retry {
        _ if let Some(used) = table => format!("{name} has no price for this {}.", used.table.key),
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
        shortage: denying_limit.shortage(),
    };
    serde_json::to_vec(&problem).unwrap_or_default()
}
