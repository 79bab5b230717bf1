//! Release 0.2's reservations in PostgreSQL: the table `reservations`.

use async_trait::async_trait;
use tokio_postgres::Row;

use super::store::{LegacyReservation, LegacyReservations};
use crate::store::{
    Failure,
    postgres::{
        PostgresStore,
        statement::{Statement, unsigned},
    },
};

#[async_trait]
impl LegacyReservations for PostgresStore {
    async fn find(&self, key: [u8; 16]) -> Result<Option<LegacyReservation>, Failure> {
        let find = Statement::new(
            "SELECT since, ends - since AS hold, contents FROM reservations WHERE key = $1",
        );
        let read = |row: &Row| {
            Ok(LegacyReservation {
                renewed_at: unsigned(row, "since")?,
                hold: unsigned(row, "hold")?,
                contents: row.try_get("contents")?,
            })
        };
        self.admin_queries
            .run(vec![find.with(key.to_vec())], move |rows| rows.first().map(read).transpose())
            .await
    }

    async fn remove(&self, key: [u8; 16]) -> Result<(), Failure> {
        let delete = Statement::new("DELETE FROM reservations WHERE key = $1");
        self.admin_queries.run(vec![delete.with(key.to_vec())], |_| Ok(())).await
    }
}
