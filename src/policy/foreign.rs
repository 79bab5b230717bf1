//! Recognises another product's limits in a file that is not a valid policy.

use std::sync::LazyLock;

use regex::RegexSet;

const FORMATS: [(&str, &str); 2] = [
    (
        r#"(?m)^\W*kind"?: *["']?BackendTrafficPolicy\b"#,
        "this is an Envoy Gateway BackendTrafficPolicy, not a Penstock policy: apply it to the cluster, and \
         Envoy Gateway sends its limits to Penstock over xDS (see docs/deploying.md)",
    ),
    (
        r#"(?m)^[^#\n]*\bmax_value"?:"#,
        "this is a Limitador file, not a Penstock policy: write each `namespace` as a `domain`, `conditions` \
         and `variables` as `descriptors`, and `max_value` and `seconds` as `limit` and `per` (see docs/policy.md)",
    ),
];

static PATTERNS: LazyLock<RegexSet> = LazyLock::new(|| {
    RegexSet::new(FORMATS.map(|(pattern, _)| pattern)).expect("the patterns are valid")
});

/// Says whose file this is, and what to do with it. None if it is not recognised, or is meant as a policy.
pub fn advice(text: &str) -> Option<&'static str> {
    if text.lines().any(|line| line.starts_with("domain:")) {
        return None;
    }
    PATTERNS.matches(text).iter().next().map(|index| FORMATS[index].1)
}
