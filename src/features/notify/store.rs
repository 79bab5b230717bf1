//! The queue of events that a store keeps for the webhook.

use async_trait::async_trait;

use super::algorithm::Share;
use crate::{
    store::{Failure, UsageRow},
    time::Micros,
};

pub struct Event {
    pub id: String,
    pub at: Micros,
    /// None if the budget is exhausted.
    pub share: Option<Share>,
    pub domain: String,
    pub usage: UsageRow,
    /// How often it has been claimed, including this time.
    pub attempts: u64,
}

#[derive(Default)]
pub struct Backlog {
    pub events: u64,
    /// The age of the oldest.
    pub age: Micros,
}

#[async_trait]
pub trait EventQueue: Send + Sync {
    /// Takes up to `most` events that are due, and keeps them from other replicas for `span`. Those with the
    /// fewest attempts come first, so that events which are always refused hold up no others.
    async fn claim(&self, most: usize, span: Micros) -> Result<Vec<Event>, Failure>;

    /// Deletes the `accepted` events. Each of the `failed` ones is due again after its own wait.
    async fn conclude(
        &self,
        accepted: Vec<String>,
        failed: Vec<(String, Micros)>,
    ) -> Result<(), Failure>;

    /// Deletes and returns some of the oldest events, if there are more than `most`.
    async fn trim(&self, most: usize) -> Result<Vec<Event>, Failure>;

    async fn backlog(&self) -> Result<Backlog, Failure>;
}
