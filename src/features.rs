//! The optional behaviour of a limit, with one folder for each feature.
//!
//! A feature spans several layers. So each of its files is named for the layer that it belongs to, and
//! imports only from that layer and those below it:
//!
//! | File | Holds |
//! |---|---|
//! | `algorithm` | Its state and arithmetic. |
//! | `policy` | Its YAML keys, and how they are read and checked. |
//! | `store`, `memory`, `redis`, `postgres` | What a store does and keeps for it. |
//! | `limiter` | Its part in planning, answering and counting a call. |
//! | `server` | What it runs in the background. |
//!
//! The files directly under `features/` with those names combine all the features for one layer, so that the
//! layer need not know each one. [`compatibility`] says which features, algorithms and stores go together.

pub mod adaptive;
pub mod blocks;
pub mod calendars;
pub mod compatibility;
pub mod credit;
pub mod fair;
mod limiter;
mod memory;
pub mod notify;
pub mod overrides;
pub mod pauses;
mod policy;
pub mod pricing;
mod redis;
pub mod reservations;
pub mod shadows;
mod store;
mod table;

#[cfg(test)]
pub use self::store::FeatureChecks;
pub use self::{
    compatibility::StoreKinds,
    limiter::{learn, plan},
    memory::{FeatureTables, Loading, Visited},
    policy::LimitFeatures,
    redis::{FeatureKeys, read_state, write_entries},
    store::{FeatureState, ItemFeatures, decide, expand, original_items},
};
