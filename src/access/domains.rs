//! A set of domains, given by name or by pattern.

use crate::wildcard;

#[derive(Clone)]
pub struct Domains(Vec<String>);

impl Domains {
    pub fn all() -> Self {
        Self(vec!["*".into()])
    }

    /// Returns `None` if there are none, or one is blank. A comma or a quote in one is a list written wrongly.
    pub fn of(patterns: Vec<String>) -> Option<Self> {
        let is_name =
            |pattern: &String| !pattern.trim().is_empty() && !pattern.contains([',', '"', '\'']);
        let is_valid = !patterns.is_empty() && patterns.iter().all(is_name);
        is_valid.then_some(Self(patterns))
    }

    pub fn has(&self, domain: impl AsRef<[u8]>) -> bool {
        self.0.iter().any(|pattern| pattern == "*" || wildcard::matches(pattern, domain.as_ref()))
    }

    pub fn is_all(&self) -> bool {
        self.0.iter().any(|pattern| pattern == "*")
    }

    pub fn patterns(&self) -> &[String] {
        &self.0
    }
}
