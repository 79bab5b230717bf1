//! Reads what one level of a rule asks of an entry.

use ipnet::IpNet;

use super::{
    Pattern, Problem, Step,
    node::{Field, Record},
    pattern_set::parse_regex,
};

const MAX_REGEX_BYTES: usize = 1 << 20;

pub fn read_step(record: &Record) -> Result<Step, Problem> {
    let key =
        record.text("key").ok_or_else(|| record.origin.problem("`key` is missing or empty"))?;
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
        [None, Some(cidr), None] => read_cidr(cidr)?,
        [None, None, Some(regex)] => read_regex(regex)?,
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
        origin: record.origin.clone(),
    })
}

fn read_cidr(field: &Field) -> Result<Pattern, Problem> {
    let text = field.text().trim();
    let network = text.parse().or_else(|_| text.parse::<std::net::IpAddr>().map(IpNet::from));
    let network = network.map_err(|_| field.invalid("must be a network such as 10.0.0.0/8"))?;
    Ok(Pattern::Cidr(network.trunc(), network.trunc().to_string().into()))
}

fn read_regex(field: &Field) -> Result<Pattern, Problem> {
    let refuse = |error: &dyn std::error::Error| field.origin.problem(format!("`regex`: {error}"));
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
