//! Reads a limit's algorithm and numbers.

use super::{
    Calendar, Problem,
    node::{Field, Record},
};
use crate::{
    algorithm::{Algorithm, MAX_LIMIT, MAX_PERIOD, MIN_PERIOD, Rate},
    time::{DAY, HOUR, MINUTE, Micros, SECOND, YEAR, format_span},
};

pub(super) const MAX_DELAY: Micros = HOUR;
const MAX_HOLD: Micros = 7 * DAY;

/// As envoyproxy/ratelimit counts them, from the epoch.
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

pub fn read_hold(record: &Record) -> Result<Option<Micros>, Problem> {
    record.get("hold").map(|field| field.span(MIN_PERIOD, MAX_HOLD)).transpose()
}

pub fn read(
    record: &Record,
    calendar: Option<&Calendar>,
    warnings: &mut Vec<Problem>,
) -> Result<Rate, Problem> {
    let algorithm = read_algorithm(record)?;
    refuse_inapplicable_keys(record, algorithm)?;
    let implied_period = match (algorithm, calendar) {
        (Algorithm::Concurrency, _) => Some(read_hold(record)?.ok_or_else(|| {
            record.origin.problem("concurrency needs `hold`, after which a slot frees itself")
        })?),
        (_, calendar) => calendar.map(Calendar::period),
    };
    let (limit, period) = match (implied_period, record.get("limit")) {
        (Some(period), Some(limit)) => (limit.number(0, MAX_LIMIT)?, period),
        (Some(_), None) => return Err(record.origin.problem("`limit` is missing")),
        (None, _) => read_numbers(record, algorithm, warnings)?,
    };
    let mut warn = |cause: &str| warnings.push(record.origin.problem(cause));
    match algorithm {
        Algorithm::Gcra { .. } if record.get("burst").is_none() => warn(
            "gcra with no `burst` denies much of at-limit traffic that has any jitter: set `burst`",
        ),
        Algorithm::SlidingCounter if matches!(limit, 1 | 2) => warn(
            "sliding_counter admits about half of even traffic at a limit of 1 or 2: use sliding_log",
        ),
        _ => {}
    }
    Ok(Rate { algorithm, limit, period })
}

fn read_algorithm(record: &Record) -> Result<Algorithm, Problem> {
    let choices: Vec<_> =
        Algorithm::ALL.iter().map(|&algorithm| (algorithm.name(), algorithm)).collect();
    let named = match record.get("algorithm") {
        Some(field) => field.choice(&choices)?,
        None => {
            let keys = ["limit", "per", "burst", "max_delay", "calendar"];
            return match keys.iter().find_map(|key| record.get(key)) {
                Some(field) => Err(field.origin.problem(format!(
                    "`{}` needs `algorithm`: one of {}",
                    field.key,
                    choices.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ")
                ))),
                None => Ok(Algorithm::Classic),
            };
        }
    };
    let refuse_key = |field: &Field, advice: &str| {
        Err(field.origin.problem(format!(
            "`{}` does not fit {}: {advice}",
            field.key,
            named.name()
        )))
    };
    match (named, record.get("burst"), record.get("max_delay")) {
        (Algorithm::LeakyBucket { .. }, Some(burst), _) => {
            refuse_key(burst, "`max_delay` sets the length of its queue")
        }
        (Algorithm::LeakyBucket { .. }, None, Some(delay)) => {
            Ok(Algorithm::LeakyBucket { max_delay: delay.span(0, MAX_DELAY)? })
        }
        (Algorithm::LeakyBucket { .. }, None, None) => Err(record
            .origin
            .problem("leaky_bucket needs `max_delay`, the longest that a call may be held")),
        (_, _, Some(delay)) => {
            refuse_key(delay, "only leaky_bucket holds calls; a bucket has `burst`")
        }
        (Algorithm::TokenBucket { .. }, Some(burst), _) => {
            Ok(Algorithm::TokenBucket { burst: Some(burst.number(1, MAX_LIMIT)?) })
        }
        (Algorithm::Gcra { .. }, Some(burst), _) => {
            Ok(Algorithm::Gcra { burst: burst.number(1, MAX_LIMIT)? })
        }
        (_, Some(burst), _) => {
            refuse_key(burst, "its burst is its `limit`; use token_bucket or gcra")
        }
        (_, None, None) => Ok(named),
    }
}

fn refuse_inapplicable_keys(record: &Record, algorithm: Algorithm) -> Result<(), Problem> {
    let refuse = |keys: &[&str], what: &str, advice: &str| {
        keys.iter().find_map(|key| record.get(key)).map_or(Ok(()), |field| {
            Err(field.origin.problem(format!("`{}` does not fit {what}: {advice}", field.key)))
        })
    };
    let name = algorithm.name();
    let periods = ["per", "unit", "requests_per_unit"];
    match algorithm {
        Algorithm::FixedWindow if record.get("calendar").is_some() => {
            return refuse(&periods, "`calendar`", "give `limit` alone");
        }
        Algorithm::Concurrency => {
            refuse(&periods, name, "it has `limit` slots, each open for at most `hold`")?;
            refuse(&["charge", "cost"], name, "an admitted call takes one slot")?;
        }
        Algorithm::LeakyBucket { .. } => refuse(&["hold"], name, "use token_bucket")?,
        _ => {}
    }
    refuse(&["calendar"], name, "use fixed_window")
}

/// The limit and its period, in either of the two ways to write them.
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
        [None, None, None, Some(unit)] if algorithm == Algorithm::Classic => {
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
