//! The first half of a transaction: lock the rows, and decide in Rust what to write.

use anyhow::Context;
use foldhash::HashSet;

use super::{
    budgets::{BUDGETS, Budgets},
    ended_windows::EndedWindows,
    locks::{self, Key, OnLock},
    records::{RECORDS, Records},
    work::{Outcome, Work},
};
use crate::{
    features::credit::postgres::Grants,
    store::{
        Call, Failure, Item, Record, RecordEdit, Verdict,
        postgres::{
            connection::Connection,
            database::Database,
            errors::{Fault, check_writable},
            schema,
            statement::{Statement, unsigned},
        },
    },
};

/// Runs after the locks are taken, so that its time is later than every earlier change to those rows.
const STATUS: &str = "\
    SELECT (extract(epoch FROM clock_timestamp()) * 1e6)::bigint AS now, version,
        current_setting('transaction_read_only')::boolean AS is_read_only
    FROM schema_version";

pub struct Decided {
    /// In the order of the requests. The outcomes are valid only once the writes have committed.
    pub outcomes: Vec<Outcome>,
    pub writes: Vec<Statement>,
}

/// The keys of the rows that a batch needs.
#[derive(Default)]
struct Keys {
    budgets: HashSet<Key>,
    written_records: HashSet<Key>,
    read_records: HashSet<Key>,
}

impl Keys {
    fn of(work: &[&Work], on_lock: OnLock) -> Self {
        let mut keys = Self::default();
        for item in work.iter().flat_map(|work| work.items()) {
            keys.budgets.extend((!item.is_placeholder()).then_some(item.key.digest));
            let Some(write) = &item.record else { continue };
            let is_written = !matches!(write.edit, RecordEdit::None);
            keys.written_records.extend(is_written.then_some(write.key().digest));
            keys.read_records.extend(write.expected.iter().map(|(key, _)| key.digest));
        }
        if on_lock == OnLock::Wait {
            keys.read_records.retain(|key| !keys.written_records.contains(key));
        }
        keys
    }
}

/// Begins a transaction, locks the batch's rows and decides it. The transaction is left open.
pub async fn begin(
    connection: &Connection,
    database: &Database,
    work: &[&Work],
    on_lock: OnLock,
) -> Result<Decided, Fault> {
    let keys = Keys::of(work, on_lock);
    // The budgets are locked first, so that the record of a reset that held their locks is then visible.
    let reads = [
        BUDGETS.lock(&keys.budgets, on_lock),
        BUDGETS.read(&keys.budgets).filter(|_| on_lock == OnLock::Skip),
        EndedWindows::lock(work.iter().flat_map(|work| work.items()), database.now()),
        RECORDS.lock(&keys.written_records, on_lock),
        RECORDS.read(&keys.read_records),
        Grants::read(work.iter().filter_map(|work| work.credit_change())),
        Some(Statement::prepared(STATUS)),
    ];
    let present = reads.each_ref().map(Option::is_some);
    let reads: Vec<_> = reads.into_iter().flatten().collect();
    let mut results = connection.begin(&reads).await?.into_iter();
    let [locked_budgets, read_budgets, ended_windows, locked_records, read_records, grants, status] =
        present.map(|is_there| is_there.then(|| results.next()).flatten().unwrap_or_default());

    let status = status.first().context("the table schema_version is empty")?;
    schema::check_version(unsigned(status, "version")?)?;
    check_writable(status.get("is_read_only"))?;
    let now = database.answered_at(unsigned(status, "now")?);
    let mut skipped = locks::skipped(&keys.budgets, &locked_budgets, &read_budgets)?;
    skipped.extend(locks::skipped(&keys.written_records, &locked_records, &read_records)?);
    let is_skipped = |item: &Item| {
        let record = item.record.as_ref().map(|write| write.key().digest);
        skipped.contains(&item.key.digest) || record.is_some_and(|key| skipped.contains(&key))
    };

    let mut records = Records::of(locked_records.iter().chain(&read_records), now)?;
    let mut budgets = Budgets::of(&locked_budgets, &ended_windows, now)?;
    let mut grants = Grants::of(&grants, &database.settings, now)?;
    let run = |work: &&Work| match work {
        _ if work.items().iter().any(is_skipped) => Outcome::Locked,
        Work::Decide(call, _) => Outcome::Decided(decide(call, &mut budgets, &mut records)),
        Work::Reset(item, _) => {
            let life = Record::life_of_reset(item.params()).max(database.settings.charge_retention);
            records.note_reset(item.key.of_reset(budgets.reset(item)), life);
            Outcome::Done
        }
        Work::Credit(change, _) => Outcome::Credit(budgets.change_credit(change, &mut grants)),
        Work::Ping(_) => Outcome::Done,
    };
    let outcomes = work.iter().map(run).collect();
    let writes = budgets.writes().into_iter().chain(records.writes()).chain(grants.writes);
    Ok(Decided { outcomes, writes: writes.collect() })
}

fn decide(call: &Call, budgets: &mut Budgets, records: &mut Records) -> Result<Verdict, Failure> {
    if let Some(conflict) = records.conflict_of(call)? {
        return Ok(Verdict::of_conflict(call, conflict));
    }
    let verdict = budgets.decide(call)?;
    if verdict.allowed {
        records.write(call, &verdict);
    }
    Ok(verdict)
}
