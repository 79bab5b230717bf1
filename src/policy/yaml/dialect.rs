//! The few things that a policy file means otherwise to envoyproxy/ratelimit.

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
    /// For the domains that name none.
    pub fn headers(self) -> HeaderFamilies {
        match self {
            Self::Native => HeaderFamilies::NATIVE_DEFAULT,
            Self::GoService => HeaderFamilies::default(),
        }
    }

    /// Takes out of a document or a rule what the dialect does not act on.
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

/// The Go service enforces such a limit. One with any key of Penstock's was not written for it.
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
