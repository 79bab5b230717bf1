//! Creates and migrates the tables.

pub mod indexes;

use anyhow::{Result, ensure};

use super::{
    connection::{Connection, quoted},
    errors::{Diagnosis, Fault, TablesInUse},
    statement::{Statement, unsigned},
};

/// A database at version N has had the first N migrations. A release refuses a version that it does not know.
const MIGRATIONS: [&str; 1] = [include_str!("schema-1.sql")];

/// Changes that are compatible with earlier releases, and so do not raise the version.
const ADDITIONS: [&str; 2] = [include_str!("addition-1.sql"), include_str!("addition-2.sql")];

pub fn check_version(version: u64) -> Result<()> {
    let known = MIGRATIONS.len() as u64;
    let cause =
        || format!("the schema has version {version}, and this release knows up to {known}");
    ensure!(version <= known, Diagnosis { cause: cause(), remedy: Some("upgrade Penstock") });
    Ok(())
}

pub async fn migrate(connection: &Connection, schema: &str) -> Result<(), Fault> {
    while !take_step(connection, schema).await? {}
    Ok(())
}

/// Returns whether the schema is complete. Tables that may be in use get one addition in each transaction, since
/// the locks of two together could deadlock with a decision.
async fn take_step(connection: &Connection, schema: &str) -> Result<bool, Fault> {
    // Replicas that start together take turns. `look` is a separate statement so that it sees what the
    // previous holder of the lock committed.
    let lock = Statement::new("SELECT pg_advisory_xact_lock(hashtext('penstock ' || $1))");
    let look = Statement::new(
        "SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = $1) AS has_schema,
            EXISTS (SELECT FROM pg_tables WHERE schemaname = $1 AND tablename = 'schema_version') AS has_tables,
            EXISTS (SELECT FROM pg_tables WHERE schemaname = $1 AND tablename = 'schema_additions') AS has_additions",
    );
    let found =
        connection.begin(&[lock.with(schema.to_owned()), look.with(schema.to_owned())]).await?;
    let flag = |name: &str| found[1].first().is_some_and(|row| row.get(name));
    let count = async |is_there: bool, sql| {
        if !is_there {
            return Ok::<_, Fault>(0);
        }
        let rows = connection.execute(None, &[Statement::new(sql)]).await?;
        Ok(rows[0].first().map_or(Ok(0), |row| unsigned(row, "number"))?)
    };
    let version = count(flag("has_tables"), "SELECT version AS number FROM schema_version").await?;
    check_version(version)?;
    let added =
        count(flag("has_additions"), "SELECT count(*) AS number FROM schema_additions").await?;

    let mut script = String::new();
    script.extend((!flag("has_schema")).then(|| format!("CREATE SCHEMA {};", quoted(schema))));
    script += &MIGRATIONS[version as usize..].concat();
    let at_once = if version == 0 { ADDITIONS.len() } else { 1 };
    for (number, sql) in (1..).zip(ADDITIONS).skip(added as usize).take(at_once) {
        script += &format!("{sql} INSERT INTO schema_additions VALUES ({number});");
    }
    script.extend((version == 0).then(|| indexes::on_empty_tables(schema)));
    if version < MIGRATIONS.len() as u64 {
        script += &format!("UPDATE schema_version SET version = {}", MIGRATIONS.len());
    }
    if !script.is_empty() {
        let outcome = connection.execute(Some(&script), &[]).await;
        if version > 0 && outcome.as_ref().is_err_and(Fault::is_timeout) {
            return Err(anyhow::Error::new(TablesInUse).into());
        }
        outcome?;
    }
    connection.commit(&[]).await?;
    Ok(added as usize + at_once >= ADDITIONS.len())
}

/// Fails if the user lacks a privilege that some call needs. A trial charge would use only a few of them.
pub async fn check_privileges(connection: &Connection) -> Result<()> {
    const LACKING: &str = "\
        SELECT privilege || ' on the table ' || name AS lacking
        FROM unnest('{budgets,ended_windows,records,charge_rows,resets,commits,credit_grants,events}'::text[]) AS name,
            unnest('{SELECT,INSERT,UPDATE}'::text[]) AS privilege
        WHERE NOT has_table_privilege(name, privilege)
        UNION ALL SELECT 'EXECUTE on the function ' || proname FROM pg_proc
        WHERE pronamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'budgets'::regclass)
            AND prorettype <> 'trigger'::regtype AND NOT has_function_privilege(oid, 'EXECUTE')";
    let rows =
        connection.transact(&[Statement::new(LACKING)]).await.map_err(|fault| fault.error)?;
    let Some(row) = rows[0].first() else { return Ok(()) };
    let cause = format!("the user lacks {}", row.try_get::<_, &str>("lacking")?);
    Err(Diagnosis { cause, remedy: Some("grant it, or make the user the owner of the schema") }
        .into())
}

#[cfg(test)]
mod tests {
    /// Every later release must be able to open the database that an earlier one made.
    #[test]
    fn a_released_migration_is_never_edited() {
        let digests =
            super::MIGRATIONS.map(|sql| blake3::hash(sql.as_bytes()).to_hex()[..16].to_owned());
        assert_eq!(digests, ["e3070403e5a87153"]);
        let digests =
            super::ADDITIONS.map(|sql| blake3::hash(sql.as_bytes()).to_hex()[..16].to_owned());
        assert_eq!(digests, ["4c87af62b5728f1a", "27eab31bb757ec42"]);
    }
}
