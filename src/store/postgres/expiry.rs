//! Deletes expired rows, a few at a time. It skips locked rows rather than wait for them.

use std::{sync::Arc, time::Duration};

use super::{
    ledger::groups::by_index,
    queries::AdminQueries,
    statement::{Statement, signed},
};
use crate::{
    features::overrides::postgres::{CHANGES_KEPT, RESTORE_ALL_LIMITS},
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

pub async fn remove_expired_for_ever(queries: Arc<AdminQueries>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        remove_expired(&queries).await.ok();
    }
}

pub async fn remove_expired(queries: &Arc<AdminQueries>) -> Result<(), Failure> {
    let (database, now) = (&queries.database, queries.database.now() - MARGIN);
    let retained_since = signed(now.saturating_sub(database.settings.usage_retention));
    let charged_since = signed(now.saturating_sub(database.settings.charge_retention));
    for (sql, bound) in [
        (delete!("budgets", "label = 0 AND expires < $1"), signed(now)),
        (delete!("budgets", "label <> 0 AND expires < $1"), retained_since),
        (delete!("ended_windows", "ends < $1"), retained_since),
        (delete!("records", "expires < $1"), signed(now)),
        (OLD_CHARGES, charged_since),
        (delete!("resets", "at < $1"), charged_since),
        // Release 0.2's reservations, which can be settled for as long as any others.
        (delete!("reservations", "ends < $1"), charged_since),
        (delete!("commits", "at < $1"), retained_since.min(signed(now - 30 * DAY))),
        (
            delete!(
                "overrides",
                "NOT is_set AND version < (SELECT version - $1 FROM override_log)"
            ),
            CHANGES_KEPT,
        ),
        // These are kept long, since a replica that finds its row missing concludes that data was lost.
        (delete!("replicas", "beat < $1"), signed(now - 7 * DAY)),
    ] {
        delete_all(queries, sql, bound).await?;
    }
    let restore = Statement::new(RESTORE_ALL_LIMITS).with(signed(database.now()));
    queries.run(vec![by_index(), restore], |_| Ok(())).await
}

async fn delete_all(
    queries: &Arc<AdminQueries>,
    sql: &'static str,
    bound: i64,
) -> Result<(), Failure> {
    let delete = || Statement::new(sql).with(bound).with(AT_ONCE as i64);
    while queries.run(vec![by_index(), delete()], |rows| Ok(rows.len())).await? == AT_ONCE {}
    Ok(())
}
