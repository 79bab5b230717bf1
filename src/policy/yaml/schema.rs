//! Which keys a policy file may hold, and where.

use crate::{
    features::{LimitFeatures, pricing},
    policy::problem::suggest,
};

pub enum Shape {
    /// A scalar, exactly as typed.
    Text,
    /// One scalar, or a list of them.
    Texts,
    /// Any YAML, as in `metadata`.
    Free,
    List(&'static Shape),
    /// A mapping from names that the user chooses.
    Named(&'static Shape),
    TextOrNamed(&'static Shape),
    Record(&'static Schema),
    TextOrRecord(&'static Schema),
}

/// A key, and the shape of its value.
pub type SchemaField = (&'static str, Shape);

pub struct Schema {
    pub what: &'static str,
    pub fields: &'static [SchemaField],
}

pub static POLICY: Shape = Shape::Record(&DOCUMENT);

pub static DOCUMENT: Schema = Schema {
    what: "the top of a file",
    fields: &[
        ("domain", Shape::Text),
        ("headers", Shape::Texts),
        ("denial", Shape::TextOrRecord(&DENIAL)),
        ("refunds", Shape::Text),
        ("keys", Shape::Named(&Shape::Record(&KEY))),
        ("requests", Shape::List(&Shape::Named(&Shape::Text))),
        ("prices", Shape::Named(&Shape::Record(&pricing::TABLE))),
        ("policies", Shape::Named(&Shape::Record(&LIMIT))),
        ("descriptors", Shape::List(&Shape::Record(&RULE))),
    ],
};

static DENIAL: Schema = Schema {
    what: "a denial",
    fields: &[
        ("body", Shape::Text),
        ("content_type", Shape::Text),
        ("headers", Shape::Named(&Shape::Text)),
    ],
};

static KEY: Schema = Schema {
    what: "an item of `keys`",
    fields: &[
        ("type", Shape::Text),
        ("v4", Shape::Text),
        ("v6", Shape::Text),
        ("hops", Shape::Text),
        ("exact", Shape::Text),
        ("secret", Shape::Text),
    ],
};

static RULE: Schema = Schema {
    what: "a descriptor",
    fields: &[
        ("key", Shape::Text),
        ("value", Shape::Text),
        ("cidr", Shape::Text),
        ("regex", Shape::Text),
        ("descriptors", Shape::List(&Shape::Record(&RULE))),
        ("rate_limit", Shape::Record(&LIMIT)),
        ("rate_limits", Shape::List(&Shape::Record(&LIMIT))),
        ("policy", Shape::Texts),
        ("headers", Shape::Texts),
        ("denial", Shape::TextOrRecord(&DENIAL)),
        ("redact", Shape::Text),
        ("shadow_mode", Shape::Text),
        ("quota_mode", Shape::Text),
        ("share_threshold", Shape::Text),
        ("detailed_metric", Shape::Text),
        ("value_to_metric", Shape::Text),
        ("metadata", Shape::Free),
    ],
};

/// A limit may also have the keys of [`LimitFeatures`].
static LIMIT: Schema = Schema {
    what: "a rate_limit",
    fields: &[
        ("name", Shape::Text),
        ("algorithm", Shape::Text),
        ("limit", Shape::Text),
        ("per", Shape::Text),
        ("requests_per_unit", Shape::Text),
        ("unit", Shape::Text),
        ("unlimited", Shape::Text),
        ("burst", Shape::Text),
        ("max_delay", Shape::Text),
        ("lease", Shape::Text),
        ("overdraft", Shape::Text),
        ("charge", Shape::Text),
        ("cost", Shape::TextOrNamed(&Shape::Text)),
        ("budget", Shape::Text),
        ("by", Shape::Texts),
        ("store", Shape::Text),
        ("on_store_failure", Shape::Text),
        ("shadow_mode", Shape::Text),
        ("replaces", Shape::List(&Shape::Record(&REPLACED))),
    ],
};

static REPLACED: Schema =
    Schema { what: "an item of `replaces`", fields: &[("name", Shape::Text)] };

/// envoyproxy/ratelimit accepts each of these at any level, and ignores it where it means nothing.
const TOLERATED_ANYWHERE: [&str; 16] = [
    "descriptors",
    "detailed_metric",
    "domain",
    "key",
    "metadata",
    "name",
    "quota_mode",
    "rate_limit",
    "replaces",
    "requests_per_unit",
    "shadow_mode",
    "share_threshold",
    "unit",
    "unlimited",
    "value",
    "value_to_metric",
];

pub fn is_known_to_go_service(key: &str) -> bool {
    TOLERATED_ANYWHERE.contains(&key)
}

/// Names that other rate limiters use, each with the key to suggest instead.
const SYNONYMS: [(&str, &str); 9] = [
    ("capacity", "burst"),
    ("interval", "per"),
    ("max_tokens", "burst"),
    ("max_value", "limit"),
    ("period", "per"),
    ("rate", "limit"),
    ("rules", "descriptors"),
    ("seconds", "per"),
    ("window", "per"),
];

pub enum UnknownKey {
    Ignored(String),
    Refused(String),
}

impl Schema {
    fn all_fields(&self) -> impl Iterator<Item = &'static SchemaField> + Clone {
        let of_features = std::ptr::eq(self, &LIMIT).then(LimitFeatures::keys);
        self.fields.iter().chain(of_features.into_iter().flatten())
    }

    pub fn field(&self, key: &str) -> Option<&'static SchemaField> {
        self.all_fields().find(|(name, _)| *name == key)
    }

    /// Decides whether an unknown key is ignored or refused, and with what message.
    pub fn unknown_key(&self, key: &str) -> UnknownKey {
        if key.contains('=') {
            let cause =
                format!("unknown key {key:?}: inside {{ }}, quote a value that has a comma");
            return UnknownKey::Refused(cause);
        }
        let of_policy = [&LIMIT, &RULE, &DOCUMENT, &DENIAL, &KEY, &REPLACED];
        let is_of_policy = of_policy.iter().any(|&other| std::ptr::eq(other, self));
        let belongs_in =
            of_policy[..3].iter().find(|other| is_of_policy && other.field(key).is_some());
        let synonym =
            SYNONYMS.iter().find(|(other, ours)| *other == key && self.field(ours).is_some());
        match (belongs_in, synonym) {
            (Some(belongs_in), _) if is_known_to_go_service(key) => UnknownKey::Ignored(format!(
                "`{key}` has no effect in {}: it belongs in {}",
                self.what, belongs_in.what
            )),
            (Some(belongs_in), _) => UnknownKey::Refused(format!(
                "`{key}` belongs in {}, not in {}",
                belongs_in.what, self.what
            )),
            (None, Some((_, ours))) => {
                UnknownKey::Refused(format!("unknown key {key:?}: did you mean `{ours}`?"))
            }
            (None, None) => {
                let known = self.all_fields().map(|(name, _)| *name);
                UnknownKey::Refused(format!("unknown key {key:?}: {}", suggest(key, known)))
            }
        }
    }
}
