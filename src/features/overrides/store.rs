//! Where operators' overrides are kept, and how a replica hears of changes to them.

use async_trait::async_trait;

use crate::{store::call::failure::Failure, time::Micros};

pub const MAX_OVERRIDES: usize = 250_000;

/// What a decision needs of an override.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Allowance {
    pub limit: u64,
    /// `Micros::MAX` for never.
    pub expires: Micros,
}

#[derive(Clone, Debug)]
pub struct StoredOverride {
    pub key: u128,
    pub allowance: Allowance,
    /// Only listings read it.
    pub description: Vec<u8>,
}

#[derive(Clone, Copy)]
pub enum Edit<'a> {
    /// With its description.
    Set(Allowance, &'a [u8]),
    /// The same, but only if the store holds what is expected.
    SetIf(Expected<'a>, Allowance, &'a [u8]),
    Remove,
    /// Removes it unless it has been set anew.
    Expire(Allowance),
}

#[derive(Clone, Copy)]
pub enum Expected<'a> {
    Nothing,
    /// With the start of its description.
    Override(Allowance, &'a [u8]),
}

#[derive(Debug, PartialEq)]
pub enum Edited {
    WasThere,
    WasAbsent,
    NoRoom,
    /// The store holds something else than was expected, and is unchanged.
    Unexpected,
}

pub struct Page {
    pub overrides: Vec<StoredOverride>,
    /// The cursor of the next page, if there is one.
    pub next: Option<u128>,
}

/// How far a replica has followed the changes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Position {
    /// Tells the store's overrides from any that it had before and lost. None until one is set.
    pub epoch: Option<u64>,
    /// How many changes there have been.
    pub version: u64,
    /// What the latest of them touched. It tells an older copy that has caught up in `version`.
    pub last_key: Option<u128>,
    /// Changes when the replica reconnects, and may have missed a restart.
    pub connection: u64,
}

pub enum Change {
    Set(StoredOverride),
    Removed(u128),
}

pub enum ChangeFeed {
    Nothing,
    Changes(Vec<Change>, Position),
    /// The changes cannot be told one by one: read every page, and then go on from here.
    TooMany(Position),
    /// As `TooMany`, because the store has come back empty or older.
    Lost(Position),
}

#[async_trait]
pub trait OverrideStore: Send + Sync {
    async fn edit(&self, key: u128, edit: Edit<'_>) -> Result<Edited, Failure>;

    /// From cursor 0, the pages show each override that stands throughout at least once.
    async fn page(&self, cursor: u128) -> Result<Page, Failure>;

    /// Puts back `some` of those known at `lost`, where none has been set since. False if a replica
    /// that had followed as far has already put back the last of them.
    async fn restore(
        &self,
        lost: Position,
        some: &[StoredOverride],
        is_last: bool,
    ) -> Result<bool, Failure>;

    /// What other replicas have changed.
    async fn changes_since(&self, since: Position) -> Result<ChangeFeed, Failure>;
}
