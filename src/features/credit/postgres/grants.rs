//! The grants of credit that one transaction makes and takes back.

use anyhow::Result;
use foldhash::HashMap;
use tokio_postgres::Row;

use crate::{
    algorithm::MAX_USED,
    features::credit::{
        algorithm::{Balance, Balances},
        store::{CreditChange, CreditEdit, CreditRefusal, CreditResult, MAX_BALANCES},
    },
    store::postgres::{
        Key, PostgresSettings,
        statement::{Statement, key_of, signed, unsigned},
    },
    time::{Micros, YEAR},
};

/// A grant's row changes only while its budget's row is locked.
const READ: &str = "\
    SELECT key, number, amount, expires, taken_back_at IS NOT NULL AS is_taken_back
    FROM credit_grants WHERE key = ANY($1)";

const INSERT: &str = "\
    INSERT INTO credit_grants (key, budget, number, at, amount, expires, id, domain, name, owner)
    VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)";

const TAKE_BACK: &str = "UPDATE credit_grants SET taken_back_at = $2 WHERE key = $1";

/// A refund may have brought a balance back after it was last moved here.
const MOVE_EXPIRED: &str = "\
    UPDATE credit_grants SET expired = expired + moved.unspent FROM unnest($2, $3) AS moved (number, unspent)
    WHERE budget = $1 AND credit_grants.number = moved.number";

#[derive(Clone, Copy)]
struct Grant {
    number: u64,
    amount: u64,
    expires: Micros,
    is_taken_back: bool,
}

pub struct Grants<'s> {
    known: HashMap<Key, Grant>,
    pub writes: Vec<Statement>,
    settings: &'s PostgresSettings,
    now: Micros,
}

impl<'s> Grants<'s> {
    pub fn read<'c>(changes: impl Iterator<Item = &'c CreditChange>) -> Option<Statement> {
        let keys: Vec<_> = changes.map(|change| change.key().to_vec()).collect();
        (!keys.is_empty()).then(|| Statement::new(READ).with(keys))
    }

    pub fn of(rows: &[Row], settings: &'s PostgresSettings, now: Micros) -> Result<Self> {
        let read = |row: &Row| {
            let grant = Grant {
                number: unsigned(row, "number")?,
                amount: unsigned(row, "amount")?,
                expires: row.try_get::<_, i64>("expires")?.try_into()?,
                is_taken_back: row.try_get("is_taken_back")?,
            };
            anyhow::Ok((key_of(row)?, grant))
        };
        let known = rows.iter().map(read).collect::<Result<_>>()?;
        Ok(Self { known, writes: Vec::new(), settings, now })
    }

    /// Applies a change to its budget's balances. A refusal leaves what can be spent as it was.
    pub(super) fn apply(
        &mut self,
        change: &CreditChange,
        balances: &mut Balances,
    ) -> Result<CreditResult, CreditRefusal> {
        let (before, known) = (balances.left(self.now), self.known.get(&change.key()).copied());
        let (changed, amount, expires) = match (change.edit, known) {
            (CreditEdit::Give { amount, expires }, None) => {
                self.give(change, balances, amount, expires)?;
                (true, amount, expires)
            }
            (_, None) => return Err(CreditRefusal::Unknown),
            (CreditEdit::Give { .. }, Some(grant)) if grant.is_taken_back => {
                return Err(CreditRefusal::TakenBack);
            }
            (CreditEdit::Give { amount, expires }, Some(grant))
                if (amount, expires) != (grant.amount, grant.expires) =>
            {
                return Err(CreditRefusal::IdIsUsed(grant.amount));
            }
            (CreditEdit::TakeBack, Some(grant)) if !grant.is_taken_back => {
                self.known.insert(change.key(), Grant { is_taken_back: true, ..grant });
                self.writes.push(
                    Statement::new(TAKE_BACK).with(change.key().to_vec()).with(signed(self.now)),
                );
                (true, balances.take_back(grant.number, grant.expires, self.now), grant.expires)
            }
            (_, Some(grant)) => (false, grant.amount, grant.expires),
        };
        Ok(CreditResult { changed, amount, expires, before, left: balances.left(self.now) })
    }

    fn give(
        &mut self,
        change: &CreditChange,
        balances: &mut Balances,
        amount: u64,
        expires: Micros,
    ) -> Result<(), CreditRefusal> {
        let label = change.item.place.label.as_ref().ok_or(CreditRefusal::Unknown)?;
        if expires <= self.now {
            return Err(CreditRefusal::HasExpired);
        }
        if balances.left(self.now) + amount > MAX_USED {
            return Err(CreditRefusal::TooMuch);
        }
        self.move_expired(change.item.key.digest, balances);
        if balances.count() >= MAX_BALANCES {
            return Err(CreditRefusal::TooMany);
        }
        let number = balances.give(amount, expires);
        self.known.insert(change.key(), Grant { number, amount, expires, is_taken_back: false });
        let row = Statement::new(INSERT)
            .with(change.key().to_vec())
            .with(change.item.key.digest.to_vec());
        let row =
            [number, self.now, amount, expires].map(signed).into_iter().fold(row, Statement::with);
        let texts = [&*change.id, &label.domain, &label.name, &label.owner];
        self.writes.push(texts.map(String::from).into_iter().fold(row, Statement::with));
        Ok(())
    }

    /// Keeps a budget's row small. An expired balance stays in it while a late settle may draw on it, and one
    /// that was taken back stays while an adjustment could bring it back.
    fn move_expired(&mut self, budget: Key, balances: &mut Balances) {
        let (settings, is_full) = (self.settings, balances.count() >= MAX_BALANCES);
        let kept_for = |balance: &Balance| match balance.is_taken_back {
            // The retention counts from the end of a window, which may be a year away.
            true => settings.usage_retention.max(settings.charge_retention) + YEAR,
            false if is_full => 0,
            false => settings.charge_retention,
        };
        let moved = balances
            .remove_where(|balance| balance.expires.saturating_add(kept_for(balance)) <= self.now);
        if !moved.is_empty() {
            let statement = Statement::new(MOVE_EXPIRED)
                .with(budget.to_vec())
                .with_column(&moved, |balance| signed(balance.grant))
                .with_column(&moved, |balance| signed(balance.unspent));
            self.writes.push(statement);
        }
    }
}
