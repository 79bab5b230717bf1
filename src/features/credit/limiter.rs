//! Gives a budget credit, or takes it back.

use tokio::time::timeout;

use super::store::{CreditChange, CreditEdit, CreditRefusal, CreditResult};
use crate::{
    algorithm::Action,
    limiter::{Limiter, Rules},
    policy::Target,
    store::{Cause, Failure},
};

/// The longest wait, as a multiple of `--store-timeout`. A store can take indefinitely long to find out
/// whether a write took effect.
const TIMEOUTS_TO_WAIT: u32 = 4;

impl Limiter {
    /// Why the target's budget cannot be given credit. None if it can.
    pub fn why_no_credit(&self, rules: &Rules, target: &Target) -> Option<String> {
        let (limit, name) = (target.limit, &target.limit.public_name);
        let store = self.shared.catalog.get(rules.store_of(limit));
        Some(match store.backend.credit() {
            None => format!(
                "credit needs PostgreSQL, and {name} is in the store {:?} ({})",
                store.name,
                store.backend.kind()
            ),
            _ if self.shared.settings.shadow => {
                "this replica runs under --shadow, where credit is not the live replicas'".into()
            }
            _ if limit.shadow => format!("{name} is a shadow, so it takes no credit"),
            _ if limit.charge == Action::ChargeAlways => {
                format!("{name} charges denied calls too, so they would spend the credit")
            }
            _ if limit.lease.is_some() => {
                format!(
                    "{name} has `lease`, so a replica that dies would lose the credit that it holds"
                )
            }
            _ => return None,
        })
    }

    pub async fn change_credit(
        &self,
        rules: &Rules,
        target: &Target<'_>,
        id: &str,
        edit: CreditEdit,
    ) -> Result<Result<CreditResult, CreditRefusal>, Failure> {
        let (item, _) = self.item_for(rules, target);
        let (stores, store) = (&self.chain.stores, item.place.store);
        let credit = self.shared.catalog.get(store).backend.credit();
        let Some(credit) = credit.filter(|_| item.place.label.is_some()) else {
            return Ok(Err(CreditRefusal::Unknown));
        };
        self.refresh_reported_limit(&item).await?;
        let longest_wait = TIMEOUTS_TO_WAIT * stores.get(store).timeout().unwrap_or_default();
        let changing = credit.change(CreditChange { item: item.clone(), id: id.into(), edit });
        let result = timeout(longest_wait, changing).await;
        stores.forget_denials(&item);
        result.unwrap_or(Err(Cause::TimedOut.in_doubt())).map_err(stores.naming(store))
    }
}
