//! Reads a limit's algorithm and numbers.

use crate::{
    algorithm::{Algorithm, MAX_LIMIT, MAX_PERIOD, MIN_PERIOD, Rate},
    features::LimitFeatures,
    policy::{
        Problem,
        yaml::node::{Field, Record},
    },
    time::{DAY, HOUR, MINUTE, Micros, SECOND, YEAR, format_span},
};

pub const MAX_DELAY: Micros = HOUR;

/// The lengths that envoyproxy/ratelimit gives its units. Windows are counted from the epoch.
const UNITS: [(&str, Micros); 7] = [
    ("second", SECOND),
    ("minute", MINUTE),
    ("hour", HOUR),
    ("day", DAY),
    ("week", 7 * DAY),
    ("month", 30 * DAY),
    ("year", YEAR),
];

pub fn names_a_unit(field: &Field) -> bool {
    field.choice(&UNITS).is_ok()
}

pub fn read(
    record: &Record,
    algorithm: Algorithm,
    features: &LimitFeatures,
    warnings: &mut Vec<Problem>,
) -> Result<Rate, Problem> {
    let (limit, period) = match (implied_period(record, algorithm, features)?, record.get("limit"))
    {
        (Some(period), Some(limit)) => (limit.number(0, MAX_LIMIT)?, period),
        (Some(_), None) => return Err(record.origin.problem("`limit` is missing")),
        (None, _) => read_numbers(record, algorithm, warnings)?,
    };
    let warning = algorithm.warning(limit, record.get("burst").is_some());
    warnings.extend(warning.map(|cause| record.origin.problem(cause)));
    Ok(Rate { algorithm, limit, period })
}

/// Reads `algorithm` and the setting that goes with it, `burst` or `max_delay`.
pub fn read_algorithm(record: &Record) -> Result<Algorithm, Problem> {
    let choices: Vec<_> =
        Algorithm::ALL.iter().map(|&algorithm| (algorithm.name(), algorithm)).collect();
    let Some(field) = record.get("algorithm") else {
        let keys = ["limit", "per", "burst", "max_delay"];
        return match keys.iter().find_map(|key| record.get(key)) {
            Some(field) => Err(field.origin.problem(format!(
                "`{}` needs `algorithm`: one of {}",
                field.key,
                choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ")
            ))),
            None => Ok(Algorithm::Classic),
        };
    };
    let named = field.choice(&choices)?;
    let (name, queues) = (named.name(), named.max_delay().is_some());
    if named.has_permits() {
        refuse(record, &["charge", "cost"], name, "an admitted call takes one slot")?;
    }
    if queues {
        refuse(record, &["burst"], name, "`max_delay` sets the length of its queue")?;
        let cause = format!("{name} needs `max_delay`, the longest that a call may be held");
        let delay = record.get("max_delay").ok_or_else(|| record.origin.problem(cause))?;
        return Ok(named.with_max_delay(delay.span(0, MAX_DELAY)?).unwrap_or(named));
    }
    refuse(record, &["max_delay"], name, "only leaky_bucket holds calls; a bucket has `burst`")?;
    if !named.has_burst() {
        refuse(record, &["burst"], name, "its burst is its `limit`; use token_bucket or gcra")?;
    }
    let burst = record.get("burst").map(|field| field.number(1, MAX_LIMIT)).transpose()?;
    Ok(burst.and_then(|burst| named.with_burst(burst)).unwrap_or(named))
}

/// Returns the period of a limit that cannot have `per`: the `hold` of a concurrency limit, or the nominal
/// length of a calendar's window.
fn implied_period(
    record: &Record,
    algorithm: Algorithm,
    features: &LimitFeatures,
) -> Result<Option<Micros>, Problem> {
    let periods = ["per", "unit", "requests_per_unit"];
    if algorithm.has_permits() {
        let name = algorithm.name();
        refuse(record, &periods, name, "it has `limit` slots, each open for at most `hold`")?;
        let cause = format!("{name} needs `hold`, after which a slot frees itself");
        return features.hold.map(Some).ok_or_else(|| record.origin.problem(cause));
    }
    let Some(calendar) = &features.calendar else { return Ok(None) };
    refuse(record, &periods, "`calendar`", "give `limit` alone")?;
    Ok(Some(calendar.period()))
}

/// Fails if the limit has any of these keys, with an error that says the key cannot be used with `what`.
fn refuse(record: &Record, keys: &[&str], what: &str, advice: &str) -> Result<(), Problem> {
    keys.iter().find_map(|key| record.get(key)).map_or(Ok(()), |field| {
        Err(field.origin.problem(format!("`{}` cannot be used with {what}: {advice}", field.key)))
    })
}

/// Reads the limit and its period from `limit` and `per`, or from `requests_per_unit` and `unit`.
fn read_numbers(
    record: &Record,
    algorithm: Algorithm,
    warnings: &mut Vec<Problem>,
) -> Result<(u64, Micros), Problem> {
    let missing = |cause: &str| Err(record.origin.problem(cause));
    match ["limit", "per", "requests_per_unit", "unit"].map(|key| record.get(key)) {
        [Some(limit), Some(per), None, None] => {
            let period = per.span(MIN_PERIOD, MAX_PERIOD)?;
            Ok((read_count(limit, period)?, period))
        }
        [None, None, Some(count), Some(unit)] => {
            let period = unit.choice(&UNITS)?;
            Ok((read_count(count, period)?, period))
        }
        [None, None, None, Some(unit)] if algorithm.is_classic() => {
            let period = unit.choice(&UNITS)?;
            let cause = "no `requests_per_unit`, so the limit is 0 and denies everything";
            warnings.push(record.origin.problem(cause));
            Ok((0, period))
        }
        [Some(_), None, None, None] => missing("`limit` needs `per`, as in `per: 1m`"),
        [None, Some(_), None, None] => missing("`per` needs `limit`"),
        [None, None, Some(_), None] => {
            missing("`requests_per_unit` needs `unit`, as in `unit: minute`")
        }
        _ => missing("give either `limit` with `per`, or `requests_per_unit` with `unit`"),
    }
}

/// For a fraction, the error suggests a longer period in which the count is whole.
fn read_count(field: &Field, period: Micros) -> Result<u64, Problem> {
    field.number(0, MAX_LIMIT).map_err(|mut problem| {
        let fraction = field.text().parse::<f64>().ok().filter(|number| number.fract() > 0.0);
        let whole = fraction.and_then(|number| {
            [SECOND, MINUTE, HOUR, DAY, 10 * DAY, 100 * DAY].into_iter().find_map(|longer| {
                let count = number * longer as f64 / period as f64;
                let is_whole = count >= 0.5 && (count - count.round()).abs() < 1e-6;
                (longer > period && is_whole).then(|| (count.round(), format_span(longer)))
            })
        });
        if let Some((count, per)) = whole {
            problem.cause.push_str(&format!(": for that rate write `limit: {count}, per: {per}`"));
        }
        problem
    })
}
