//! Makes the limits of one rule.

use std::sync::Arc;

use super::Compiler;
use crate::{
    policy::{
        Limit, Problem,
        budget::override_tag,
        limit::Draft,
        node::{Field, Record, Value},
        pool,
        problem::suggest,
        scope::{BudgetScope, anchor_entry},
        stores,
    },
    time::format_span,
};

pub const MAX_LIMITS_PER_RULE: usize = 16;

impl<'r> Compiler<'_, 'r> {
    /// The rule's own limits, then its named ones.
    pub(super) fn drafts(&mut self, record: &'r Record<'r>) -> Result<Vec<Draft<'r>>, Problem> {
        if let (Some(_), Some(list)) = (record.get("rate_limit"), record.get("rate_limits")) {
            return Err(list.origin.problem("give `rate_limit` or `rate_limits`, not both"));
        }
        let is_blank =
            |field: &&Field| field.key == "rate_limit" && matches!(field.value, Value::Null);
        let blank = record.fields.iter().find(is_blank);
        self.set.warnings.extend(
            blank.map(|field| field.origin.problem("`rate_limit` is empty, so it limits nothing")),
        );
        let mut drafts = Vec::new();
        for own in record.records("rate_limit").chain(record.records("rate_limits")) {
            drafts.push(Draft::read(own, None, &mut self.set.warnings)?);
        }
        if let Some(field) = record.get("policy") {
            for name in field.texts() {
                drafts.push(self.policies.get(name).cloned().ok_or_else(|| {
                    let hint = suggest(name, self.policies.keys().copied());
                    field.origin.problem(format!("this domain has no policy {name:?}: {hint}"))
                })?);
            }
        }
        if drafts.len() > MAX_LIMITS_PER_RULE {
            let cause = format!("a rule has at most {MAX_LIMITS_PER_RULE} limits");
            return Err(record.origin.problem(cause));
        }
        if drafts.len() > 1 && drafts.iter().any(|draft| draft.rate.is_none()) {
            return Err(record.origin.problem("`unlimited` cannot stand beside other limits"));
        }
        Ok(drafts)
    }

    pub(super) fn limits(
        &mut self,
        record: &Record,
        drafts: &[Draft<'r>],
        rule_is_shadow: bool,
    ) -> Result<Arc<[Limit]>, Problem> {
        let mut limits = Vec::<Limit>::with_capacity(drafts.len());
        for draft in drafts {
            let Some(rate) = draft.rate else { continue };
            let shadow = rule_is_shadow || draft.shadow;
            let scope = BudgetScope::read(
                draft.record,
                &self.path,
                &rate,
                draft.calendar.as_ref(),
                shadow,
            )?;
            if let Some(twin) = limits.iter().position(|limit| limit.scope == scope) {
                return Err(record.origin.problem(format!(
                    "the limits at {} and {} would draw on one budget, having the same kind of \
                     meter and period: give one of them its own `budget` name",
                    drafts[twin].record.origin, draft.record.origin
                )));
            }
            let pool = pool::read(draft.record, &self.path, &rate, draft.charge)?;
            let store = stores::enter(&mut self.set.stores, draft.record)?;
            self.named_budgets.check(draft.record, &rate, store, pool.as_deref())?;
            let made_up = || {
                let keys = self.path.iter().map(|step| &*step.key).collect::<Vec<_>>().join(".");
                if drafts.len() > 1 { format!("{keys}/{}", format_span(rate.period)) } else { keys }
            };
            let mut public_name =
                printable(&draft.name.as_deref().map_or_else(made_up, Into::into));
            if limits.iter().any(|limit| *limit.public_name == public_name) {
                public_name = format!("{public_name}/{}", limits.len() + 1);
            }
            let anchor_entry = anchor_entry(draft.record, &self.path)?;
            self.set.has_prices |= draft.prices.is_some();
            self.set.has_anchor_keys |= anchor_entry.is_some();
            limits.push(Limit {
                name: draft.name.clone(),
                public_name: public_name.into(),
                rate,
                calendar: draft.calendar.clone(),
                anchor_entry,
                hold: draft.hold,
                lease: draft.lease,
                block: draft.block.clone(),
                pool,
                override_tag: override_tag(draft.name.as_deref(), limits.len()),
                charge: draft.charge,
                cost: draft.cost,
                prices: draft.prices.clone(),
                shadow,
                on_store_failure: draft.on_store_failure,
                store,
                scope,
            });
        }
        Ok(limits.into())
    }
}

/// Percent-encodes what a quoted header string cannot hold, or would have to escape.
fn printable(name: &str) -> String {
    use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
    const UNSAFE: &AsciiSet = &CONTROLS.add(b'"').add(b'\\');
    utf8_percent_encode(name, UNSAFE).collect()
}
