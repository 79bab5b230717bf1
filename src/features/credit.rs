//! Credit: a grant that outlives its window.
//!
//! A paid top-up must not vanish at the end of the month. So credit is a balance, which is spent once the
//! window's own limit is. The balances are in the budget's row, so they are checked and changed under the
//! same lock as its count, with no further statement.

mod algorithm;
mod limiter;
pub mod postgres;
mod store;

#[cfg(test)]
mod tests;

pub use self::{
    algorithm::{Change, NEVER},
    store::{
        CreditChange, CreditEdit, CreditQuery, CreditRefusal, CreditResult, CreditStore,
        ListedCredit,
    },
};
