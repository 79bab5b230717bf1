//! Fair shares: `fair` and `weight`.
//!
//! When tenants share one budget, the busiest can take it all. When each has a fixed part, most of it sits
//! idle. With `fair`, a lone tenant may use the whole budget, which is called the pool, and busy tenants
//! get it in the ratio of their weights. Each tenant has a small meter of its own beside the pool's.

pub mod algorithm;
mod limiter;
mod memory;
pub mod policy;
mod redis;
pub mod store;

#[cfg(test)]
pub mod tests;

pub use self::{
    algorithm::bucket::share_of,
    limiter::plan,
    memory::Pools,
    policy::{Fair, KEYS, in_words, is_tenant_key, lint, pool_tag, read},
    redis::{as_bucket_call, read_reply, write_arguments},
    store::{Tenant, conclude, is_tenant_item, key_of, prepare, with_tenant_items},
};
