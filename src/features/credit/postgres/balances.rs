//! The credit of one transaction's budgets.

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use tokio_postgres::Row;

use super::grants::Grants;
use crate::{
    algorithm::{AnyState, CreditRoom, Kind},
    features::credit::{
        algorithm::{Balances, Change, Draws, NEVER},
        store::{CreditChange, CreditRefusal, CreditResult},
    },
    store::postgres::{
        Key, WindowId,
        statement::{Arrays, Statement, key_of, numbers, signed, unsigned},
    },
    time::Micros,
};

/// This opens no window, since the budget's billing date may not be known yet. A missing row cannot be locked.
/// If another replica inserts it first, this statement fails, and the transaction is tried again.
const INSERT: &str = "\
    INSERT INTO budgets (key, state, expires, starts, ends, used, allowance, label, credit)
    VALUES ($1, $4, $2, 0, 0, 0, 0, 0, $3)";

const UPDATE: &str = "UPDATE budgets SET expires = $2, credit = $3 WHERE key = $1";

const UPDATE_ENDED: &str = "UPDATE ended_windows SET draws = $3 WHERE key = $1 AND ends = $2";

/// A value that is written only if it differs from the one that was read.
#[derive(Default)]
struct Tracked<T> {
    read: T,
    value: T,
}

impl<T: Clone + PartialEq> Tracked<T> {
    fn of(read: T) -> Self {
        Self { value: read.clone(), read }
    }

    fn has_changed(&self) -> bool {
        self.value != self.read
    }
}

/// This holds nothing for a budget that has never had credit.
#[derive(Default)]
pub struct Credits {
    balances: HashMap<Key, Tracked<Balances>>,
    draws: HashMap<WindowId, Tracked<Draws>>,
    unreadable: HashSet<Key>,
    now: Micros,
}

impl Credits {
    pub fn of(budgets: &[Row], ended_windows: &[Row], now: Micros) -> Result<Self> {
        let mut credits = Self { now, ..Self::default() };
        for row in budgets {
            let Some(stored) = numbers(row, "credit")? else { continue };
            match Balances::read(&stored) {
                Some(balances) => {
                    drop(credits.balances.insert(key_of(row)?, Tracked::of(balances)))
                }
                None => drop(credits.unreadable.insert(key_of(row)?)),
            }
            credits.read_draws(row)?;
        }
        ended_windows.iter().try_for_each(|row| credits.read_draws(row))?;
        Ok(credits)
    }

    /// The column starts with its window's end, since an earlier release moves a row on without clearing it.
    fn read_draws(&mut self, row: &Row) -> Result<()> {
        let (window, stored) = ((key_of(row)?, unsigned(row, "ends")?), numbers(row, "draws")?);
        match stored.as_ref().and_then(|stored| stored.strip_prefix(&[window.1])).map(Draws::read) {
            Some(Some(draws)) => drop(self.draws.insert(window, Tracked::of(draws))),
            Some(None) => drop(self.unreadable.insert(window.0)),
            None => {}
        }
        Ok(())
    }

    pub fn has(&self, budget: &Key) -> bool {
        self.balances.contains_key(budget)
    }

    pub fn is_readable(&self, budget: &Key) -> bool {
        !self.unreadable.contains(budget)
    }

    /// How many grants of credit a budget has had.
    pub fn grant_count(&self, budget: &Key) -> u64 {
        self.balances.get(budget).map_or(0, |balances| balances.value.grants)
    }

    /// The part of a window's usage that neither its limit nor credit has paid for.
    pub fn overrun(&self, window: WindowId) -> u64 {
        self.draws.get(&window).map_or(0, |draws| draws.value.overrun())
    }

    pub fn room(&self, window: WindowId, used: u64, is_suspended: bool) -> Option<CreditRoom> {
        let left = self.balances.get(&window.0)?.value.left(self.now);
        let credit_used = self.draws.get(&window).map_or(0, |draws| draws.value.credit_used());
        Some(CreditRoom {
            own_used: used.saturating_sub(credit_used),
            credit_used,
            left,
            is_suspended,
        })
    }

    /// Spends or refunds credit for a change in a window's usage. If it `comes_first`, it also changes what later
    /// windows have drawn.
    pub fn follow(&mut self, window: WindowId, change: Change, comes_first: bool) {
        if comes_first && window.1 <= self.now {
            if let Some((balances, draws, mut later)) = self.with_later_windows(window) {
                balances.follow(draws, change, &mut later);
            }
        } else if let Some((balances, draws)) = self.of_window(window) {
            balances.follow(draws, change, &mut []);
        }
    }

    /// Pays for the overrun of a budget's open window, if there is now something to pay it with.
    pub fn pay_overrun(&mut self, window: WindowId, used: u64, limit: u64) {
        let now = self.now;
        if let Some((balances, draws)) = self.of_window(window) {
            balances.pay_overrun(draws, used, limit, now);
        }
    }

    pub fn change(
        &mut self,
        change: &CreditChange,
        grants: &mut Grants,
    ) -> Result<CreditResult, CreditRefusal> {
        let budget = change.item.key.digest;
        let mut balances = self.balances.remove(&budget).unwrap_or_default();
        let result = grants.apply(change, &mut balances.value);
        if balances.value.grants > 0 {
            self.balances.insert(budget, balances);
        }
        result
    }

    fn of_window(&mut self, window: WindowId) -> Option<(&mut Balances, &mut Draws)> {
        let balances = &mut self.balances.get_mut(&window.0)?.value;
        Some((balances, &mut self.draws.entry(window).or_default().value))
    }

    /// Also returns the draws of the budget's later windows that have been read, oldest first.
    fn with_later_windows(
        &mut self,
        window: WindowId,
    ) -> Option<(&mut Balances, &mut Draws, Vec<&mut Draws>)> {
        let balances = &mut self.balances.get_mut(&window.0)?.value;
        self.draws.entry(window).or_default();
        let is_wanted = |(key, ends): &WindowId| *key == window.0 && *ends >= window.1;
        let mut all: Vec<_> = self.draws.iter_mut().filter(|(id, _)| is_wanted(id)).collect();
        all.sort_by_key(|((_, ends), _)| *ends);
        let mut all = all.into_iter().map(|(_, draws)| &mut draws.value);
        Some((balances, all.next()?, all.collect()))
    }

    pub fn has_changed_draws(&self, window: WindowId) -> bool {
        self.draws.get(&window).is_some_and(Tracked::has_changed)
    }

    /// Takes the columns of a budget's row that is about to be written. Returns whether it has had credit.
    pub fn take_columns(
        &mut self,
        window: WindowId,
        credit: &mut Arrays,
        draws: &mut Arrays,
    ) -> bool {
        let balances = self.balances.remove(&window.0);
        credit.push(balances.as_ref().map(|balances| balances.value.stored()));
        draws.push(
            self.draws.remove(&window).as_ref().map(|draws| stored_draws(window, &draws.value)),
        );
        balances.is_some()
    }

    /// Writes the changes that [`Self::take_columns`] has not taken. `is_new` says whether a budget has no row.
    pub fn writes(&self, is_new: impl Fn(&Key) -> bool) -> impl Iterator<Item = Statement> {
        let balances = self.balances.iter().filter(|(_, balances)| balances.has_changed());
        let balances = balances.map(move |(key, balances)| {
            let with_columns = |sql| {
                let credit = Vec::from_iter(balances.value.stored().map(signed));
                Statement::new(sql).with(key.to_vec()).with(signed(NEVER)).with(credit)
            };
            match is_new(key) {
                true => with_columns(INSERT).with(AnyState::untouched(Kind::FixedWindow).stored()),
                false => with_columns(UPDATE),
            }
        });
        let ended = self.draws.iter().filter(|(_, draws)| draws.has_changed());
        balances.chain(ended.map(|(&window, draws)| {
            let stored = Vec::from_iter(stored_draws(window, &draws.value).map(signed));
            Statement::new(UPDATE_ENDED).with(window.0.to_vec()).with(signed(window.1)).with(stored)
        }))
    }
}

fn stored_draws((_, ends): WindowId, draws: &Draws) -> impl Iterator<Item = u64> {
    std::iter::once(ends).chain(draws.stored())
}
