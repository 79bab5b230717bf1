//! Reads what one level of a rule asks of an entry.

use ipnet::IpNet;
use regex_syntax::hir::{Capture, Hir, HirKind};

use super::{
    Pattern, Problem, Secrets, Step,
    node::{Field, Record},
    pattern_set::parse_regex,
};

const MAX_REGEX_BYTES: usize = 1 << 20;

pub fn read_step(record: &Record, secrets: &Secrets) -> Result<Step, Problem> {
    let key =
        record.text("key").ok_or_else(|| record.origin.problem("`key` is missing or empty"))?;
    let is_secret = secrets.covers(key.as_bytes());
    let given = ["value", "cidr", "regex"].map(|key| record.text(key).and(record.get(key)));
    let pattern = match given {
        [None, None, None] => Pattern::Any,
        [Some(value), None, None] if value.text().contains('*') || key.contains('*') => {
            Pattern::Wildcard(value.text().into())
        }
        [Some(value), None, None] => Pattern::Exact(value.text().into()),
        [None, Some(field), None] | [None, None, Some(field)] if key.contains('*') => {
            return Err(field.origin.problem(format!("`{}` needs a key with no `*`", field.key)));
        }
        [None, Some(cidr), None] => read_cidr(cidr, is_secret)?,
        [None, None, Some(regex)] => read_regex(regex, is_secret)?,
        _ => return Err(record.origin.problem("give only one of `value`, `cidr` and `regex`")),
    };
    let share_threshold = record.flag("share_threshold")?;
    if share_threshold && matches!(pattern, Pattern::Any | Pattern::Exact(_)) && !key.contains('*')
    {
        let cause = "`share_threshold` needs a pattern: a `value` with `*`, a `cidr` or a `regex`";
        return Err(record.origin.problem(cause));
    }
    Ok(Step {
        key: key.into(),
        pattern,
        share_threshold,
        value_to_metric: record.flag("value_to_metric")?,
        is_secret,
        origin: record.origin.clone(),
    })
}

fn read_cidr(field: &Field, is_secret: bool) -> Result<Pattern, Problem> {
    let text = field.text().trim();
    let network = text.parse().or_else(|_| text.parse::<std::net::IpAddr>().map(IpNet::from));
    let rule = "must be a network such as 10.0.0.0/8";
    let network = network.map_err(|_| match is_secret {
        true => field.origin.problem(format!("`cidr` {rule}")),
        false => field.invalid(rule),
    })?;
    Ok(Pattern::Cidr(network.trunc(), network.trunc().to_string().into()))
}

/// The name and pattern of each named group. Empty if it is not valid, which [`read_step`] reports.
pub(super) fn group_patterns(regex: &str) -> Vec<(String, Hir)> {
    fn collect(part: &Hir, groups: &mut Vec<(String, Hir)>) {
        if let HirKind::Capture(Capture { name: Some(name), sub, .. }) = part.kind() {
            groups.push((name.to_string(), (**sub).clone()));
        }
        part.kind().subs().iter().for_each(|part| collect(part, groups));
    }
    let mut groups = Vec::new();
    if let Some(Ok(parsed)) = regex.contains('<').then(|| parse_regex(regex)) {
        collect(&parsed, &mut groups);
    }
    groups
}

fn read_regex(field: &Field, is_secret: bool) -> Result<Pattern, Problem> {
    let refuse = |error: &dyn std::error::Error| {
        let cause = error.to_string();
        // The lines before the last quote the expression.
        let cause = if is_secret { cause.lines().last().unwrap_or_default() } else { &cause };
        field.origin.problem(format!("`regex`: {cause}"))
    };
    // Parsed alone first, so that an error shows the user's own text and `a)|(b` is one.
    parse_regex(field.text()).map_err(|error| refuse(&error))?;
    // With the same syntax as `parse_regex`.
    let regex = regex::bytes::RegexBuilder::new(&format!(r"\A(?:{})\z", field.text()))
        .unicode(false)
        .dot_matches_new_line(true)
        .size_limit(MAX_REGEX_BYTES)
        .build()
        .map_err(|error| refuse(&error))?;
    Ok(Pattern::Regex(regex, field.text().into()))
}
