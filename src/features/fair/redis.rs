//! The arguments and the reply of `bucket.lua` and `permits.lua`.

use bytes::{Buf, BufMut, TryGetError};

use super::store::Tenant;
use crate::{
    algorithm::Action,
    store::{Call, Item},
};

/// Writes the number of the pool's key for its tenants (`u16`), the tenant's weight (`u16`) and id (`u32`),
/// and 1 if it only reads (`u8`). The tenant's meter is the call's next check.
pub fn write_arguments(tenant: Tenant, key: u16, packed: &mut Vec<u8>) {
    packed.put_u16_le(key);
    packed.put_u16_le(tenant.weight);
    packed.put_u32_le(tenant.id());
    packed.put_u8(tenant.only_reads.into());
}

/// Reads a fair bucket's reserve. That of permits is not sent, since the reports on them give the verdict.
pub fn read_reply(item: &Item, reply: &mut &[u8]) -> Result<f64, TryGetError> {
    let is_bucket = item.features.tenant().is_some() && !item.params().kind.has_permits();
    if is_bucket { reply.try_get_f64_le() } else { Ok(0.0) }
}

/// If an expanded call is a plain charge to one fair bucket, returns the pool's item, the tenant's item and
/// the tenant. `bucket.lua` has a fast path for runs of such calls.
pub fn as_bucket_call(call: &Call) -> Option<(&Item, &Item, Tenant)> {
    let [pool, own] = &call.items[..] else { return None };
    let (params, tenant) = (pool.params(), pool.features.tenant()?);
    let is_plain = !call.vetoed
        && params.action == Action::ChargeAdmitted
        && !tenant.only_reads
        && params.rate > 0
        && !params.shadow
        && !params.kind.is_large()
        && pool.check.quota.is_none()
        && pool.features.is_only_fair();
    is_plain.then_some((pool, own, tenant))
}
