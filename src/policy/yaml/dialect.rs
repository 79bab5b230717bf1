//! The few differences between how Penstock and envoyproxy/ratelimit (the Go service) read a policy file.

use super::{
    node::{Record, Value},
    schema::is_known_to_go_service,
};
use crate::policy::{HeaderFamilies, Problem};

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Native,
    GoService,
}

impl Dialect {
    /// Returns the header families for domains that do not set `headers`.
    pub fn headers(self) -> HeaderFamilies {
        match self {
            Self::Native => HeaderFamilies::NATIVE_DEFAULT,
            Self::GoService => HeaderFamilies::default(),
        }
    }

    /// Removes the settings that this dialect ignores from a document or a rule.
    pub fn drop_ignored(self, record: &mut Record, warnings: &mut Vec<Problem>) {
        if self == Self::Native {
            return;
        }
        for field in &mut record.fields {
            match (&*field.key, &mut field.value) {
                ("rate_limit", Value::Record(limit)) => drop_shadow_mode(limit, warnings),
                ("descriptors", Value::List(rules)) => {
                    for rule in rules {
                        if let Value::Record(rule) = rule {
                            self.drop_ignored(rule, warnings);
                        }
                    }
                }
                _ => {}
            }
        }
    }
}

/// The Go service ignores `shadow_mode` inside a `rate_limit`, and enforces the limit. A limit with any
/// Penstock-only key was not written for that service, so it keeps the setting.
fn drop_shadow_mode(limit: &mut Record, warnings: &mut Vec<Problem>) {
    if !limit.fields.iter().all(|field| is_known_to_go_service(&field.key)) {
        return;
    }
    for field in limit.fields.extract_if(.., |field| field.key == "shadow_mode") {
        warnings.push(field.origin.problem(
            "`shadow_mode` has no effect in a rate_limit, as in envoyproxy/ratelimit: it belongs in a descriptor",
        ));
    }
}
