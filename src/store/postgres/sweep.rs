//! Deletes the rows that count for nothing any more, a few at a time. It waits for no row's lock.

use std::{sync::Arc, time::Duration};

use super::{
    errands::Errands,
    groups::by_index,
    overrides::CHANGES_KEPT,
    statement::{Statement, signed},
};
use crate::{
    store::Failure,
    time::{DAY, Micros, SECOND},
};

const INTERVAL: Duration = Duration::from_secs(10);
/// This replica knows the database's time only to within a round trip.
const MARGIN: Micros = 5 * SECOND;
const AT_ONCE: usize = 1_000;

macro_rules! delete {
    ($table:literal, $condition:literal) => {
        concat!(
            "DELETE FROM ",
            $table,
            " WHERE ctid = ANY(ARRAY(SELECT ctid FROM ",
            $table,
            " WHERE ",
            $condition,
            " LIMIT $2 FOR UPDATE SKIP LOCKED)) RETURNING true"
        )
    };
}

pub const OLD_CHARGES: &str = delete!("charge_rows", "at < $1 ORDER BY at");

pub async fn sweep_for_ever(errands: Arc<Errands>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        sweep(&errands).await.ok();
    }
}

pub async fn sweep(errands: &Arc<Errands>) -> Result<(), Failure> {
    let (link, now) = (&errands.link, errands.link.now() - MARGIN);
    let retained_since = signed(now.saturating_sub(link.settings.usage_retention));
    let charged_since = signed(now.saturating_sub(link.settings.charge_retention));
    for (sql, bound) in [
        (delete!("budgets", "label = 0 AND expires < $1"), signed(now)),
        (delete!("budgets", "label <> 0 AND expires < $1"), retained_since),
        (delete!("ended_windows", "ends < $1"), retained_since),
        (delete!("records", "expires < $1"), signed(now)),
        (OLD_CHARGES, charged_since),
        (delete!("resets", "at < $1"), charged_since),
        // Those of release 0.2, which can be settled for as long as any other.
        (delete!("reservations", "ends < $1"), charged_since),
        (delete!("commits", "at < $1"), retained_since.min(signed(now - 30 * DAY))),
        (
            delete!(
                "overrides",
                "NOT is_set AND version < (SELECT version - $1 FROM override_log)"
            ),
            CHANGES_KEPT,
        ),
        // Much later, since a replica that misses its row takes that for a loss of data.
        (delete!("replicas", "beat < $1"), signed(now - 7 * DAY)),
    ] {
        delete_all(errands, sql, bound).await?;
    }
    Ok(())
}

async fn delete_all(errands: &Arc<Errands>, sql: &'static str, bound: i64) -> Result<(), Failure> {
    let delete = || Statement::new(sql).with(bound).with(AT_ONCE as i64);
    while errands.run(vec![by_index(), delete()], |rows| Ok(rows.len())).await? == AT_ONCE {}
    Ok(())
}
