//! What a store that keeps credit must do.

use async_trait::async_trait;

use crate::{
    algorithm::MAX_USED,
    store::{Failure, Item},
    time::Micros,
};

/// Bounded because each decision reads all its budget's balances.
pub const MAX_BALANCES: usize = 1_000;

pub struct CreditChange {
    /// An item of no cost on the budget, with its label.
    pub item: Item,
    pub id: String,
    pub edit: CreditEdit,
}

#[derive(Clone, Copy, PartialEq)]
pub enum CreditEdit {
    Give {
        amount: u64,
        expires: Micros,
    },
    TakeBack,
    /// Only finds out whether the id has been used.
    Look,
}

#[derive(Debug, PartialEq)]
pub struct CreditResult {
    /// False if the edit had been made before.
    pub changed: bool,
    /// The grant's amount or, if it has just been taken back, what was left of it.
    pub amount: u64,
    pub expires: Micros,
    /// All the credit that the budget had before the edit, and has after it.
    pub before: u64,
    pub left: u64,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum CreditRefusal {
    #[error("no credit has been granted with this `id`")]
    Unknown,
    #[error("the grant with this `id` has been taken back")]
    TakenBack,
    #[error("this `id` has been granted as {0} of credit, with another amount or expiry")]
    IdIsUsed(u64),
    #[error("`expires` has passed")]
    HasExpired,
    #[error("this budget has {MAX_BALANCES} grants of credit that are unspent or taken back")]
    TooMany,
    #[error("`amount` would take this budget's credit past {MAX_USED}")]
    TooMuch,
}

#[derive(Clone)]
pub struct CreditQuery {
    pub domain: String,
    pub name: Option<String>,
    pub owner: Option<String>,
    /// The time and the key of the previous page's last row.
    pub after: Option<(Micros, [u8; 16])>,
    pub most: usize,
}

/// One grant of credit. Its `amount` is the sum of `spent`, `expired` and `left`.
#[derive(Debug)]
pub struct ListedCredit {
    pub key: [u8; 16],
    pub at: Micros,
    pub name: String,
    pub owner: String,
    pub id: String,
    pub amount: u64,
    pub spent: u64,
    /// Includes what was taken back.
    pub expired: u64,
    pub left: u64,
    pub expires: Micros,
    pub is_taken_back: bool,
}

#[async_trait]
pub trait CreditStore: Send + Sync {
    /// Makes a change in one atomic step with the budget's calls, and at most once for each id.
    async fn change(
        &self,
        change: CreditChange,
    ) -> Result<Result<CreditResult, CreditRefusal>, Failure>;

    /// Returns a page of grants, ordered by time and then by key.
    async fn list(&self, query: CreditQuery) -> Result<Vec<ListedCredit>, Failure>;
}

impl CreditChange {
    /// The key of the grant's row. It is stored, so its derivation must not change.
    pub fn key(&self) -> [u8; 16] {
        let mut hasher = blake3::Hasher::new_derive_key("penstock credit id");
        let hash = hasher.update(&self.item.key.digest).update(self.id.as_bytes()).finalize();
        std::array::from_fn(|index| hash.as_bytes()[index])
    }
}
