//! The reservations that one transaction opens, renews and settles.

use std::collections::BTreeMap;

use anyhow::Result;
use tokio_postgres::Row;

use super::{
    statement::{Statement, key_of, signed, unsigned},
    work::Work,
};
use crate::{
    store::{Claim, Claimed, ReservationKey},
    time::Micros,
};

const LOCK: &str = "SELECT key, since, ends, contents FROM reservations WHERE key = ANY($1) ORDER BY key FOR UPDATE";
const WRITE: &str = "\
    INSERT INTO reservations (key, since, ends, contents) SELECT * FROM unnest($1, $2, $3, $4)
    ON CONFLICT (key) DO UPDATE SET since = excluded.since, ends = excluded.ends";
const DELETE: &str = "DELETE FROM reservations WHERE key = ANY($1)";

pub struct Reservations {
    open: BTreeMap<ReservationKey, Reservation>,
    settled: Vec<Vec<u8>>,
    now: Micros,
}

struct Reservation {
    since: Micros,
    ends: Micros,
    contents: Vec<u8>,
    is_changed: bool,
}

impl Reservations {
    pub fn lock(work: &[Work]) -> Option<Statement> {
        let claimed = work.iter().filter_map(|work| match work {
            Work::Claim(key, ..) => Some(key.to_vec()),
            _ => None,
        });
        let keys: Vec<_> = claimed.collect();
        (!keys.is_empty()).then(|| Statement::new(LOCK).with(keys))
    }

    pub fn of(rows: &[Row], now: Micros) -> Result<Self> {
        let read = |row: &Row| {
            let (since, ends) = (unsigned(row, "since")?, unsigned(row, "ends")?);
            let contents = row.try_get("contents")?;
            anyhow::Ok((key_of(row)?, Reservation { since, ends, contents, is_changed: false }))
        };
        Ok(Self { open: rows.iter().map(read).collect::<Result<_>>()?, settled: Vec::new(), now })
    }

    pub fn open(&mut self, key: ReservationKey, hold: Micros, contents: &[u8]) {
        let (since, contents) = (self.now, contents.into());
        self.open
            .insert(key, Reservation { since, ends: since + hold, contents, is_changed: true });
    }

    pub fn claim(&mut self, key: ReservationKey, claim: Claim) -> Option<Claimed> {
        let found = self.open.get_mut(&key).filter(|found| self.now < found.ends)?;
        let (age, contents) = (self.now.saturating_sub(found.since), found.contents.clone());
        if claim == Claim::Renew {
            (found.since, found.ends, found.is_changed) =
                (found.since + age, found.ends + age, true);
        } else {
            self.open.remove(&key);
            self.settled.push(key.into());
        }
        Some(Claimed { age, contents, amended: None })
    }

    pub fn writes(self) -> Vec<Statement> {
        let rows: Vec<_> = self.open.iter().filter(|(_, own)| own.is_changed).collect();
        let write = (!rows.is_empty()).then(|| {
            Statement::new(WRITE)
                .with_column(&rows, |(key, _)| key.to_vec())
                .with_column(&rows, |(_, own)| signed(own.since))
                .with_column(&rows, |(_, own)| signed(own.ends))
                .with_column(&rows, |(_, own)| own.contents.clone())
        });
        let delete = (!self.settled.is_empty()).then(|| Statement::new(DELETE).with(self.settled));
        write.into_iter().chain(delete).collect()
    }
}
