//! The interface through which a store keeps overrides, and through which replicas follow changes to them.

use async_trait::async_trait;

use crate::{store::Failure, time::Micros};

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
    /// The encoded `Details` and `Override` message. It is opaque to the store.
    pub description: Vec<u8>,
}

#[derive(Clone, Copy)]
pub enum Edit<'a> {
    /// Sets the override, with its description.
    Set(Allowance, &'a [u8]),
    /// Like `Set`, but only if the store holds what is expected.
    SetIf(Expected<'a>, Allowance, &'a [u8]),
    Remove,
    /// Removes the override only if it still has this allowance.
    Expire(Allowance),
}

#[derive(Clone, Copy)]
pub enum Expected<'a> {
    Nothing,
    /// An override with this allowance, whose description starts with these bytes.
    Override(Allowance, &'a [u8]),
}

#[derive(Debug, PartialEq)]
pub enum Edited {
    WasThere,
    WasAbsent,
    NoRoom,
    /// The store did not hold what was expected, and is unchanged.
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
    /// A random id that changes if the store loses its overrides. None until the first override is set.
    pub epoch: Option<u64>,
    /// How many changes there have been.
    pub version: u64,
    /// The key of the latest change. It exposes an older backup that has caught up to the same `version`.
    pub last_key: Option<u128>,
    /// Changes when the replica reconnects, since it may then have missed a restart.
    pub connection: u64,
}

pub enum Change {
    Set(StoredOverride),
    Removed(u128),
}

pub enum ChangeFeed {
    Nothing,
    Changes(Vec<Change>, Position),
    /// The changes cannot be listed one by one. Read every page, and then continue from this position.
    TooMany(Position),
    /// Like `TooMany`, but the cause is that the store has come back empty or older.
    Lost(Position),
}

#[async_trait]
pub trait OverrideStore: Send + Sync {
    async fn edit(&self, key: u128, edit: Edit<'_>) -> Result<Edited, Failure>;

    /// Reads one page. A scan from cursor 0 returns, at least once, each override that exists throughout it.
    async fn page(&self, cursor: u128) -> Result<Page, Failure>;

    /// Restores `some` of the overrides that were known at `lost`, skipping keys that have been set since.
    /// Returns false if a replica that was at least as up to date has already finished restoring.
    async fn restore(
        &self,
        lost: Position,
        some: &[StoredOverride],
        is_last: bool,
    ) -> Result<bool, Failure>;

    /// Returns what has changed in the store after `since`.
    async fn changes_since(&self, since: Position) -> Result<ChangeFeed, Failure>;
}
