//! One transaction: lock the rows in order of key, decide in Rust, write, commit, and only then answer.

use anyhow::{Context, Result};

use super::{
    budgets::Budgets,
    connection::Connection,
    errors::Fault,
    link::Link,
    reservations::Reservations,
    schema,
    statement::{Statement, unsigned},
    work::Work,
};
use crate::store::{Claimed, Failure, Verdict};

/// A conflict means that another replica has made a row first, so each try finds more to lock.
const ATTEMPTS: usize = 16;

/// It comes after the locks, so that the time is later than that of every change before them.
const STATUS: &str = "\
    SELECT (extract(epoch FROM clock_timestamp()) * 1e6)::bigint AS now, version,
        current_setting('transaction_read_only')::boolean AS is_read_only
    FROM schema_version";

/// In the order of the work.
#[derive(Default)]
struct Answers {
    verdicts: Vec<Result<Verdict, Failure>>,
    claims: Vec<Option<Claimed>>,
}

/// Answers all of the work. After an error the connection is of no more use.
pub async fn run(connection: &Connection, link: &Link, work: Vec<Work>) -> Result<()> {
    let mut outcome = attempt(connection, link, &work).await;
    for _ in 1..ATTEMPTS {
        if !outcome.as_ref().is_err_and(Fault::is_conflict) {
            break;
        }
        outcome = attempt(connection, link, &work).await;
    }
    match outcome {
        Ok(answers) => {
            answer(work, answers);
            Ok(())
        }
        Err(fault) => {
            work.into_iter().for_each(|work| work.fail(fault.failure()));
            Err(fault.error)
        }
    }
}

async fn attempt(connection: &Connection, link: &Link, work: &[Work]) -> Result<Answers, Fault> {
    let (lock_reservations, lock_budgets) = (Reservations::lock(work), Budgets::lock(work));
    let present = [lock_reservations.is_some(), lock_budgets.is_some(), true];
    let reads = [lock_reservations, lock_budgets, Some(Statement::new(STATUS))];
    let reads: Vec<_> = reads.into_iter().flatten().collect();
    let mut results = match connection.begin(&reads).await {
        Err(fault) if fault.is_conflict() => return connection.roll_back().await.and(Err(fault)),
        results => results?.into_iter(),
    };
    let [reserved, found, status] =
        present.map(|is_there| is_there.then(|| results.next()).flatten().unwrap_or_default());

    let status = status.first().context("the table schema_version is empty")?;
    schema::check_version(unsigned(status, "version")?)?;
    schema::check_writable(status.get("is_read_only"))?;
    let now = link.answered_at(unsigned(status, "now")?);
    let mut reservations = Reservations::of(&reserved, now)?;
    let mut budgets = Budgets::of(&found, now)?;
    let mut answers = Answers::default();
    for work in work {
        match work {
            Work::Decide(call, _) => answers.verdicts.push(budgets.decide(call)),
            Work::Forget(item, _) => budgets.forget(item),
            Work::Open { key, hold, contents, .. } => reservations.open(*key, *hold, contents),
            Work::Claim(key, claim, _) => answers.claims.push(reservations.claim(*key, *claim)),
            Work::Ping(_) => {}
        }
    }

    let writes: Vec<_> = reservations.writes().into_iter().chain(budgets.writes()).collect();
    // To commit mere locks would wait for the disk.
    match writes.is_empty() {
        true => connection.roll_back().await?,
        false => drop(connection.commit(&writes).await?),
    }
    Ok(answers)
}

fn answer(work: Vec<Work>, answers: Answers) {
    let (mut verdicts, mut claims) = (answers.verdicts.into_iter(), answers.claims.into_iter());
    for work in work {
        match work {
            Work::Decide(_, reply) => drop(verdicts.next().map(|verdict| reply.send(verdict))),
            Work::Claim(_, _, reply) => drop(reply.send(Ok(claims.next().flatten()))),
            Work::Forget(_, reply) | Work::Open { reply, .. } | Work::Ping(reply) => {
                reply.send(Ok(())).ok();
            }
        }
    }
}
