//! Reads where a fixed window stands, for a grant.

use super::{Descriptor, Limiter, Request, Rules, plan::plan};
use crate::{
    algorithm::Mark,
    policy::{Entry, Rule},
    store::{Failure, Item},
    time::Micros,
};

pub struct OpenWindow {
    pub ends: Micros,
    /// With overrides and grants.
    pub limit: u64,
}

impl Limiter {
    /// Of the rule's limit that has this public name. Reading it also brings its usage report up to date.
    pub async fn open_window(
        &self,
        rules: &Rules,
        rule: &Rule,
        entries: &[Entry],
        name: &str,
    ) -> Result<Option<OpenWindow>, Failure> {
        let descriptor = Descriptor::costing(entries.to_vec(), 0);
        let request = Request::new(rule.domain.to_string().into(), vec![descriptor]);
        let (decision, call) = plan(self, rules, &request);
        let Some(index) = decision.limits.iter().position(|own| *own.limit.public_name == *name)
        else {
            return Ok(None);
        };
        // A block would hide the window.
        let reading = self.chain.read(&Item { guard: None, ..call.items[index].clone() }).await?;
        let limit = decision.limits[index].limit.rate.limit;
        Ok(reading.mark.map(|mark| OpenWindow { ends: Mark::number(Some(mark)), limit }))
    }
}
