//! Overrides in PostgreSQL. Each row has the version of the change that last touched it.

use std::sync::Arc;

use anyhow::{Context, Result};
use async_trait::async_trait;
use tokio_postgres::Row;

use super::store::{
    Allowance, Change, ChangeFeed, Edit, Edited, Expected, MAX_OVERRIDES, OverrideStore, Page,
    Position, StoredOverride,
};
use crate::store::{
    Failure,
    postgres::{
        queries::AdminQueries,
        statement::{Statement, key_of, signed, unsigned},
    },
};

/// A removed override's row stays for this many changes. A replica further behind reloads everything.
pub const CHANGES_KEPT: i64 = 1_000;
const PAGE: usize = 500;

/// This lock is held until the commit, so that changes become visible in order of version.
const LOCK: &str = "SELECT FROM override_log FOR UPDATE";

/// Sets an override. If `$6` is true, it does so only if nothing has been set or removed under the key. If
/// `$7` is true, the key must hold the override that `$8` to `$10` describe, or none if `$8` is null.
const SET: &str = "\
    WITH old AS (
        SELECT count(*) > 0 AS is_known, coalesce(bool_or(is_set), false) AS was_there,
            NOT $7 OR coalesce(
                bool_or(is_set AND (allowance, expires, substr(description, 1, length($10))) = ($8, $9, $10))
                    FILTER (WHERE $8 IS NOT NULL),
                $8 IS NULL AND NOT coalesce(bool_or(is_set), false)) AS is_expected
        FROM overrides WHERE key = $1),
    logged AS (
        UPDATE override_log SET version = version + 1, count = count + (NOT was_there)::int FROM old
        WHERE (was_there OR count < $5) AND NOT ($6 AND is_known) AND is_expected RETURNING version),
    written AS (
        INSERT INTO overrides SELECT $1, $2, $3, $4, version, true FROM logged
        ON CONFLICT (key) DO UPDATE SET allowance = $2, expires = $3, description = $4,
            version = excluded.version, is_set = true)
    SELECT was_there, is_expected, EXISTS (SELECT FROM logged) AS is_done FROM old";

const REMOVE: &str = "\
    WITH logged AS (
        UPDATE override_log SET version = version + 1, count = count - 1
        WHERE EXISTS (
            SELECT FROM overrides WHERE key = $1 AND is_set AND ($2 IS NULL OR (allowance, expires) = ($2, $3)))
        RETURNING version)
    UPDATE overrides SET is_set = false, description = '', version = logged.version FROM logged
    WHERE key = $1 RETURNING key";

/// Gives the windows that are open at `$1` their policy's limit back, in the usage reports, if their override has
/// gone. A locked row is skipped, since a call is writing its limit.
macro_rules! restore_limits {
    ($which:literal) => {
        concat!(
            "UPDATE budgets SET allowance = policy_allowance, override = NULL, policy_allowance = NULL
            WHERE key = ANY(ARRAY(
                SELECT key FROM budgets AS own WHERE ",
            $which,
            " AND ends > $1 AND NOT EXISTS (SELECT FROM overrides WHERE key = own.override AND is_set)
                FOR UPDATE SKIP LOCKED))"
        )
    };
}

const RESTORE_LIMIT: &str = restore_limits!("override = $2");
/// For the rows that were locked, or were written by a replica that had not heard of the removal yet.
pub const RESTORE_ALL_LIMITS: &str = restore_limits!("override IS NOT NULL");

const LIST: &str = "SELECT * FROM overrides WHERE key >= $1 AND is_set ORDER BY key LIMIT $2";

const CHANGES: &str = "\
    SELECT log.epoch, log.version AS latest, own.* FROM override_log AS log
    LEFT JOIN overrides AS own ON own.version > $1 AND log.version - $1 <= $2";

pub struct PostgresOverrides(pub Arc<AdminQueries>);

impl PostgresOverrides {
    async fn set(
        &self,
        key: u128,
        allowance: Allowance,
        description: &[u8],
        only_unknown: bool,
        expected: Option<Expected<'_>>,
    ) -> Result<Edited, Failure> {
        let (old, start) = match expected {
            Some(Expected::Override(old, start)) => (Some(old), start),
            Some(Expected::Nothing) | None => (None, &[][..]),
        };
        let set = Statement::new(SET)
            .with(key.to_be_bytes().to_vec())
            .with(signed(allowance.limit))
            .with(signed(allowance.expires))
            .with(description.to_vec())
            .with(MAX_OVERRIDES as i64)
            .with(only_unknown)
            .with(expected.is_some())
            .with(old.map(|old| signed(old.limit)))
            .with(old.map(|old| signed(old.expires)))
            .with(start.to_vec());
        let read = |rows: Vec<Row>| {
            let row = rows.first().context("an edit gave no row")?;
            Ok(match (row.try_get("is_done")?, row.try_get("was_there")?) {
                _ if !row.try_get("is_expected")? => Edited::Unexpected,
                (_, true) => Edited::WasThere,
                (true, false) => Edited::WasAbsent,
                (false, false) => Edited::NoRoom,
            })
        };
        self.0.run(vec![Statement::new(LOCK), set], read).await
    }
}

#[async_trait]
impl OverrideStore for PostgresOverrides {
    async fn edit(&self, key: u128, edit: Edit<'_>) -> Result<Edited, Failure> {
        let only = match edit {
            Edit::Set(allowance, description) => {
                return self.set(key, allowance, description, false, None).await;
            }
            Edit::SetIf(expected, allowance, description) => {
                return self.set(key, allowance, description, false, Some(expected)).await;
            }
            Edit::Remove => None,
            Edit::Expire(allowance) => Some(allowance),
        };
        let remove = Statement::new(REMOVE)
            .with(key.to_be_bytes().to_vec())
            .with(only.map(|only| signed(only.limit)))
            .with(only.map(|only| signed(only.expires)));
        let read =
            |rows: Vec<Row>| Ok(if rows.is_empty() { Edited::WasAbsent } else { Edited::WasThere });
        let edited = self.0.run(vec![Statement::new(LOCK), remove], read).await?;
        // The override is gone whether or not this works, and expiry tries it again.
        let restore = Statement::new(RESTORE_LIMIT)
            .with(signed(self.0.database.now()))
            .with(key.to_be_bytes().to_vec());
        self.0.run(vec![restore], |_| Ok(())).await.ok();
        Ok(edited)
    }

    async fn page(&self, cursor: u128) -> Result<Page, Failure> {
        let list = Statement::new(LIST).with(cursor.to_be_bytes().to_vec()).with(PAGE as i64 + 1);
        let read = |rows: Vec<Row>| {
            let mut overrides: Vec<_> = rows.iter().map(read_override).collect::<Result<_>>()?;
            let next = overrides.get(PAGE).map(|first_of_next| first_of_next.key);
            overrides.truncate(PAGE);
            Ok(Page { overrides, next })
        };
        self.0.run(vec![list], read).await
    }

    async fn restore(
        &self,
        _: Position,
        some: &[StoredOverride],
        _: bool,
    ) -> Result<bool, Failure> {
        for stored in some {
            self.set(stored.key, stored.allowance, &stored.description, true, None).await?;
        }
        Ok(true)
    }

    async fn changes_since(&self, since: Position) -> Result<ChangeFeed, Failure> {
        let connection = self.0.database.connections();
        let changes_since = Statement::new(CHANGES).with(signed(since.version)).with(CHANGES_KEPT);
        self.0.run(vec![changes_since], move |rows| read_changes(&rows, since, connection)).await
    }
}

fn read_changes(rows: &[Row], since: Position, connection: u64) -> Result<ChangeFeed> {
    let log = rows.first().context("the table override_log is empty")?;
    let (epoch, version) = (Some(unsigned(log, "epoch")?), unsigned(log, "latest")?);
    let reached = Position { epoch, version, last_key: None, connection };
    let change = |row: &Row| {
        let stored = read_override(row)?;
        anyhow::Ok(if row.try_get("is_set")? {
            Change::Set(stored)
        } else {
            Change::Removed(stored.key)
        })
    };
    Ok(match version.checked_sub(since.version).filter(|_| since.epoch == epoch) {
        None if since.epoch.is_some() => ChangeFeed::Lost(reached),
        // After a reconnect, an equal version proves nothing: an older backup may have caught up to it.
        Some(0) if since.connection == connection => ChangeFeed::Nothing,
        Some(behind) if since.connection == connection && signed(behind) <= CHANGES_KEPT => {
            ChangeFeed::Changes(rows.iter().map(change).collect::<Result<_>>()?, reached)
        }
        _ => ChangeFeed::TooMany(reached),
    })
}

fn read_override(row: &Row) -> Result<StoredOverride> {
    Ok(StoredOverride {
        key: u128::from_be_bytes(key_of(row)?),
        allowance: Allowance {
            limit: unsigned(row, "allowance")?,
            expires: unsigned(row, "expires")?,
        },
        description: row.try_get("description")?,
    })
}
