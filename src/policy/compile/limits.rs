//! Compiles the limits of one rule.

use std::sync::Arc;

use super::Compiler;
use crate::{
    features::overrides,
    policy::{
        Limit, Problem,
        budget::scope::BudgetScope,
        limit::{spec::LimitSpec, stores},
        problem::suggest,
        yaml::node::{Field, Record, Value},
    },
    time::format_span,
};

pub const MAX_LIMITS_PER_RULE: usize = 16;

pub const NOT_IN_DOMAIN: &str = "this domain has no";

impl<'r> Compiler<'_, 'r> {
    /// Returns the limits written in the rule, followed by those that it names from `policies`.
    pub(super) fn specs(&mut self, record: &'r Record<'r>) -> Result<Vec<LimitSpec<'r>>, Problem> {
        if let (Some(_), Some(list)) = (record.get("rate_limit"), record.get("rate_limits")) {
            return Err(list.origin.problem("give `rate_limit` or `rate_limits`, not both"));
        }
        let is_blank =
            |field: &&Field| field.key == "rate_limit" && matches!(field.value, Value::Null);
        let blank = record.fields.iter().find(is_blank);
        self.set.warnings.extend(
            blank.map(|field| field.origin.problem("`rate_limit` is empty, so it limits nothing")),
        );
        let mut specs = Vec::new();
        for inline in record.records("rate_limit").chain(record.records("rate_limits")) {
            specs.push(LimitSpec::read(inline, None, &mut self.set.warnings)?);
        }
        if let Some(field) = record.get("policy") {
            for name in field.texts() {
                specs.push(self.policies.get(name).cloned().ok_or_else(|| {
                    let hint = suggest(name, self.policies.keys().copied());
                    field.origin.problem(format!("{NOT_IN_DOMAIN} policy {name:?}: {hint}"))
                })?);
            }
        }
        if specs.len() > MAX_LIMITS_PER_RULE {
            let cause = format!("a rule has at most {MAX_LIMITS_PER_RULE} limits");
            return Err(record.origin.problem(cause));
        }
        if specs.len() > 1 && specs.iter().any(|spec| spec.rate.is_none()) {
            return Err(record.origin.problem("`unlimited` cannot be used with other limits"));
        }
        Ok(specs)
    }

    pub(super) fn limits(
        &mut self,
        record: &Record,
        specs: &[LimitSpec<'r>],
        rule_is_shadow: bool,
    ) -> Result<Arc<[Limit]>, Problem> {
        let mut limits = Vec::<Limit>::with_capacity(specs.len());
        for spec in specs {
            let Some(rate) = spec.rate else { continue };
            let shadow = rule_is_shadow || spec.shadow;
            let scope = BudgetScope::read(
                spec.record,
                &self.path,
                &rate,
                spec.features.calendar.as_ref(),
                shadow,
            )?;
            if let Some(duplicate) = limits.iter().position(|limit| limit.scope == scope) {
                return Err(record.origin.problem(format!(
                    "the limits at {} and {} would draw on one budget, because they have the same kind of \
                     algorithm and period: give one of them its own `budget` name",
                    specs[duplicate].record.origin, spec.record.origin
                )));
            }
            let features =
                spec.features.for_rule(spec.record, &self.path, &rate, &self.price_tables)?;
            let store = stores::enter(&mut self.set.stores, spec.record)?;
            self.named_budgets.check(spec.record, &rate, store, &features)?;
            let default_name = || {
                let keys = self.path.iter().map(|step| &*step.key).collect::<Vec<_>>().join(".");
                if specs.len() > 1 { format!("{keys}/{}", format_span(rate.period)) } else { keys }
            };
            let mut public_name =
                printable(&spec.name.as_deref().map_or_else(default_name, Into::into));
            if limits.iter().any(|limit| *limit.public_name == public_name) {
                public_name = format!("{public_name}/{}", limits.len() + 1);
            }
            self.set.has_prices |= features.prices.is_some();
            self.set.has_anchor_keys |= features.anchor_entry.is_some();
            limits.push(Limit {
                name: spec.name.clone(),
                public_name: public_name.into(),
                rate,

                lease: spec.lease,
                overdraft: spec.overdraft,
                features,
                supported_stores: spec.supported_stores,
                override_tag: overrides::limit_tag(spec.name.as_deref(), limits.len()),
                charge: spec.charge,
                cost: spec.cost,

                shadow,
                on_store_failure: spec.on_store_failure,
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
