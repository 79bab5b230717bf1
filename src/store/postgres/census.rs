//! Counts the replicas that share the database, and notices when it has come back empty or older.

use std::sync::Arc;

use anyhow::Context;
use parking_lot::Mutex;

use super::{
    queries::AdminQueries,
    statement::{Statement, signed, unsigned},
};
use crate::{
    store::Failure,
    time::{Micros, SECOND},
};

const ALIVE_FOR: Micros = 3 * SECOND;

/// The last two columns are read from before the write.
const BEAT: &str = "\
    WITH written AS (
        INSERT INTO replicas VALUES ($1, $2)
        ON CONFLICT (id) DO UPDATE SET beat = greatest(replicas.beat + 1, excluded.beat) RETURNING beat)
    SELECT beat,
        coalesce((SELECT beat FROM replicas WHERE id = $1), 0) AS found,
        1 + (SELECT count(*) FROM replicas WHERE id <> $1 AND beat > $3) AS alive
    FROM written";

pub struct Census {
    queries: Arc<AdminQueries>,
    own_id: i64,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    /// The latest beat that has been committed.
    beat: Micros,
    has_lost: bool,
    /// The first replica back after an outage finds itself alone, so the largest of these counts.
    recent_counts: [u64; 3],
}

impl Census {
    pub fn new(queries: Arc<AdminQueries>) -> Self {
        Self { queries, own_id: fastrand::i64(..), seen: Mutex::default() }
    }

    pub async fn beat(&self) -> Result<u64, Failure> {
        let (now, confirmed) = (self.queries.database.now(), self.seen.lock().beat);
        let beat =
            Statement::new(BEAT).with(self.own_id).with(signed(now)).with(signed(now - ALIVE_FOR));
        let answer = self.queries.run(vec![beat], |rows| {
            let row = rows.first().context("no heartbeat was written")?;
            Ok((unsigned(row, "beat")?, unsigned(row, "found")?, unsigned(row, "alive")?))
        });
        let (beat, found, alive) = answer.await?;
        let mut seen = self.seen.lock();
        (seen.beat, seen.has_lost) = (beat, seen.has_lost || found < confirmed);
        seen.recent_counts.rotate_right(1);
        seen.recent_counts[0] = alive;
        Ok(seen.recent_counts.into_iter().fold(1, u64::max))
    }

    pub fn take_loss(&self) -> bool {
        std::mem::take(&mut self.seen.lock().has_lost)
    }

    pub async fn leave(&self) {
        let leave = Statement::new("DELETE FROM replicas WHERE id = $1").with(self.own_id);
        self.queries.run(vec![leave], |_| Ok(())).await.ok();
    }
}
