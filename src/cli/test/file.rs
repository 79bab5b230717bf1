//! Reads a file of policy tests.

use foldhash::HashSet;
use jiff::Timestamp;

use crate::{
    algorithm::Wait,
    cli::descriptors::DescriptorArg,
    features::{pricing::Amounts, reservations::Actual},
    limiter::{Descriptor, Request},
    policy::{Field, Origin, Problem, Record, Schema, Shape, Source, read_records},
    time::{Micros, SECOND, YEAR},
};

const MAX_TIMES: u64 = 1_000_000;
/// 1 January 2024, a Monday, so that a day, a week, a month and a year all start with the test.
const USUAL_START: Micros = 1_704_067_200 * SECOND;
const LATEST_START: Micros = 230 * YEAR;

static FILE: Shape = Shape::Record(&Schema {
    what: "a file of tests",
    fields: &[("tests", Shape::List(&Shape::Record(&TEST)))],
});

static TEST: Schema = Schema {
    what: "a test",
    fields: &[
        ("name", Shape::Text),
        ("start", Shape::Text),
        ("steps", Shape::List(&Shape::Record(&STEP))),
    ],
};

static STEP: Schema = Schema {
    what: "a step",
    fields: &[
        ("call", Shape::Texts),
        ("wait", Shape::Text),
        ("settle", Shape::Text),
        ("id", Shape::Text),
        ("times", Shape::Text),
        ("every", Shape::Text),
        ("cost", Shape::Text),
        ("amounts", Shape::Named(&Shape::Text)),
        ("refund", Shape::Text),
        ("allowed", Shape::Text),
        ("shadow_denied", Shape::Text),
        ("denied_by", Shape::Text),
        ("shortage", Shape::Text),
        ("retry_after", Shape::Text),
        ("remaining", Shape::Text),
        ("delay", Shape::Text),
        ("unmatched", Shape::Text),
        ("overloaded", Shape::Text),
        ("status", Shape::Text),
        ("pause", Shape::Text),
        ("settled", Shape::Text),
    ],
};

/// The keys that only a `settle` step has.
const SETTLE_KEYS: [&str; 4] = ["overloaded", "status", "pause", "settled"];

pub struct Test {
    pub name: String,
    pub start: Micros,
    pub steps: Vec<(Origin, Step)>,
}

pub enum Step {
    Calls(Box<Calls>),
    Wait(Micros),
    Settle { id: String, actual: Actual, is_open: bool },
}

pub struct Calls {
    pub request: Request,
    pub id: Option<String>,
    pub times: u64,
    pub every: Micros,
    pub unmatched: bool,
    pub allowed: Option<u64>,
    pub shadow_denied: Option<u64>,
    // The expectations below apply only to the last of the repeated calls.
    pub denied_by: Option<String>,
    pub shortage: Option<&'static str>,
    pub retry_after: Option<Wait>,
    pub remaining: Option<u64>,
    pub delay: Option<Micros>,
}

pub fn read(source: &Source) -> Result<Vec<Test>, Problem> {
    let mut warnings = Vec::new();
    let documents = read_records(source, &FILE, &mut warnings)?;
    // A warning is an error here: of a key that is given twice, one expectation would go unchecked.
    warnings.into_iter().next().map_or(Ok(()), Err)?;
    let tests = documents.iter().flat_map(|document| document.records("tests")).map(read_test);
    let tests: Vec<_> = tests.collect::<Result<_, _>>()?;
    if tests.is_empty() {
        return Err(
            Origin { file: source.name.clone(), line: 1 }.problem("the file has no `tests`")
        );
    }
    Ok(tests)
}

fn read_test(record: &Record) -> Result<Test, Problem> {
    let name = record.text("name").ok_or_else(|| record.origin.problem("a test needs a `name`"))?;
    let (mut steps, mut call_ids) = (Vec::new(), HashSet::<String>::default());
    for written in record.records("steps") {
        let step = read_step(written, |id| call_ids.contains(id))?;
        if let Step::Calls(calls) = &step {
            call_ids.extend(calls.id.clone());
        }
        steps.push((written.origin.clone(), step));
    }
    if !steps.iter().any(|(_, step)| matches!(step, Step::Calls(_))) {
        return Err(record.origin.problem("a test needs `steps`, with a `call` among them"));
    }
    let start = record.get("start").map_or(Ok(USUAL_START), read_start)?;
    Ok(Test { name: name.to_owned(), start, steps })
}

fn read_start(field: &Field) -> Result<Micros, Problem> {
    let start = field.text().parse::<Timestamp>().ok();
    let start = start.and_then(|start| Micros::try_from(start.as_microsecond()).ok());
    (start.filter(|&start| start < LATEST_START)).ok_or_else(|| {
        field.invalid("must be a time from 1970 to 2199, as in 2027-01-31T23:59:00Z")
    })
}

/// `is_earlier` returns whether an earlier call has the given id.
fn read_step(record: &Record, is_earlier: impl Fn(&str) -> bool) -> Result<Step, Problem> {
    if let Some(blank) = record.fields.iter().find(|field| record.get(&field.key).is_none()) {
        return Err(blank.origin.problem(format!("`{}` has no value", blank.key)));
    }
    let only = |kind: &str, fits: &dyn Fn(&str) -> bool| {
        let stray = record.fields.iter().find(|field| field.key != kind && !fits(&field.key));
        stray.map_or(Ok(()), |field| {
            Err(field
                .origin
                .problem(format!("`{}` cannot be used with a `{kind}` step", field.key)))
        })
    };
    match ["call", "wait", "settle"].map(|key| record.get(key)) {
        [Some(call), None, None] => {
            only("call", &|key| !SETTLE_KEYS.contains(&key))?;
            if let Some(id) = record.get("id").filter(|id| is_earlier(id.text())) {
                return Err(id.invalid("must be one that no earlier call has"));
            }
            read_calls(record, call).map(|calls| Step::Calls(calls.into()))
        }
        [None, Some(wait), None] => {
            only("wait", &|_| false)?;
            wait.span(0, YEAR).map(Step::Wait)
        }
        [None, None, Some(id)] => {
            only("settle", &|key| {
                ["cost", "amounts"].contains(&key) || SETTLE_KEYS.contains(&key)
            })?;
            if !is_earlier(id.text()) {
                return Err(id.invalid("must be the `id` of an earlier call"));
            }
            let is_open = record.get("settled").is_none() || record.flag("settled")?;
            let actual = Actual {
                cost: count(record, "cost", u64::MAX)?,
                amounts: read_amounts(record)?,
                overloaded: record.flag("overloaded")?,
                status: record.get("status").map_or(Ok(0), |field| field.number(100, 599))? as u32,
                pause: record.get("pause").map_or(Ok(0), |field| field.span(0, YEAR))?,
            };
            Ok(Step::Settle { id: id.text().into(), actual, is_open })
        }
        _ => Err(record.origin.problem("a step has one of `call`, `wait` and `settle`")),
    }
}

fn read_calls(record: &Record, call: &Field) -> Result<Calls, Problem> {
    let span = |key| record.get(key).map(|field| field.span(0, 100 * YEAR)).transpose();
    let times = record.get("times").map_or(Ok(1), |field| field.number(1, MAX_TIMES))?;
    let retry_after = match record.text("retry_after") {
        Some(text) if text.eq_ignore_ascii_case("never") => Some(Wait::Never),
        _ => span("retry_after")?.map(Wait::For),
    };
    let denied_by = record.text("denied_by").map(str::to_owned);
    let shortage = record.get("shortage").map(|field| {
        field.choice(&["pool", "share", "paused", "no_price"].map(|word| (word, word)))
    });
    let expects_a_denial = denied_by.is_some() || shortage.is_some() || retry_after.is_some();
    Ok(Calls {
        request: read_request(record, call)?,
        id: record.text("id").map(str::to_owned),
        times,
        every: span("every")?.unwrap_or(0),
        unmatched: record.flag("unmatched")?,
        allowed: count(record, "allowed", times)?.or((!expects_a_denial).then_some(times)),
        shadow_denied: count(record, "shadow_denied", times)?,
        denied_by,
        shortage: shortage.transpose()?,
        retry_after,
        remaining: count(record, "remaining", u64::MAX)?,
        delay: span("delay")?,
    })
}

/// A `call` that is one string is split at spaces. The list form is for values that contain spaces.
fn read_request(record: &Record, call: &Field) -> Result<Request, Problem> {
    let words: Vec<_> = match call.texts().count() {
        1 => call.text().split_whitespace().collect(),
        _ => call.texts().collect(),
    };
    let [domain, descriptors @ ..] = &words[..] else { return Err(not_a_call(call)) };
    if descriptors.is_empty() {
        return Err(not_a_call(call));
    }
    let (cost, refund) = (count(record, "cost", u64::MAX)?.unwrap_or(1), record.flag("refund")?);
    let descriptor = |text: &&str| {
        let typed: DescriptorArg =
            text.parse().map_err(|cause: String| call.origin.problem(cause))?;
        Ok(Descriptor { refund, ..Descriptor::costing(typed.entries(), cost) })
    };
    let descriptors = descriptors.iter().map(descriptor).collect::<Result<_, Problem>>()?;
    Ok(Request {
        amounts: read_amounts(record)?,
        ..Request::new((*domain).to_owned().into(), descriptors)
    })
}

fn read_amounts(record: &Record) -> Result<Amounts, Problem> {
    let fields = record.records("amounts").flat_map(|amounts| &amounts.fields);
    fields.map(|field| Ok((field.key.to_string().into(), field.number(0, u64::MAX)?))).collect()
}

fn not_a_call(call: &Field) -> Problem {
    call.invalid("must be a domain and then descriptors, as in `api account=ada`")
}

fn count(record: &Record, key: &str, most: u64) -> Result<Option<u64>, Problem> {
    record.get(key).map(|field| field.number(0, most)).transpose()
}
