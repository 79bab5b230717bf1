//! The arguments of `redis.lua`.

use bytes::BufMut;

use super::store::Tenant;
use crate::{
    algorithm::Action,
    store::{Call, Item},
};

/// Writes the tenant's weight (`u16`). The tenant's meter is the call's next check.
pub fn write_arguments(tenant: Tenant, packed: &mut Vec<u8>) {
    packed.put_u16_le(tenant.weight);
}

/// If an expanded call is a plain check on one fair bucket, returns the pool's item, the tenant's item and
/// the weight. `redis.lua` has a fast path for runs of such calls.
pub fn as_bucket_call(call: &Call) -> Option<(&Item, &Item, u16)> {
    let [pool, tenant] = &call.items[..] else { return None };
    let (params, weight) = (pool.params(), pool.features.tenant()?.weight);
    let is_plain = !call.vetoed
        && params.action == Action::ChargeAdmitted
        && !params.shadow
        && !params.kind.is_large()
        && pool.check.quota.is_none()
        && pool.features.keys(pool.key).count() == 1;
    is_plain.then_some((pool, tenant, weight))
}
