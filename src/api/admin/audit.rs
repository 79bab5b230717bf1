//! The log of operators' changes.

/// Who makes a change, and why.
#[derive(Clone, Copy)]
pub struct Author<'a> {
    pub actor: &'a str,
    pub reason: Option<&'a str>,
}

/// What a change does to one limit of one descriptor. A figure is None if it is not known.
#[derive(Default)]
pub struct Change<'a> {
    pub id: Option<&'a str>,
    pub domain: Option<&'a str>,
    pub descriptor: Option<String>,
    pub name: Option<&'a str>,
    /// Set if `descriptor` is a budget's owner.
    pub owner: Option<bool>,
    pub old: Option<u64>,
    pub new: Option<u64>,
    pub expires: Option<String>,
    /// This field and the next two are set only for an override.
    pub burst: Option<u64>,
    pub limit: Option<u64>,
    pub ttl: Option<&'a str>,
    /// Set only for an adjustment.
    pub window_end: Option<String>,
}

impl Author<'_> {
    pub fn log(self, what: &str, change: Change) {
        let Change {
            id,
            domain,
            descriptor,
            name,
            owner,
            old,
            new,
            limit,
            burst,
            ttl,
            expires,
            window_end,
        } = change;
        let (actor, reason) = (self.actor, self.reason.map(|reason| format!("{reason:.512}")));
        tracing::info!(
            actor, id, domain, descriptor, name, owner, old, new, limit, burst, ttl, expires,
            window_end, reason, "{what}"
        );
    }
}

/// Logs a failed change. A store that gave no answer may still have made it.
pub fn log_failure(actor: &str, route: &str, error: &str) {
    tracing::warn!(actor, route, error, "a change has failed, but may have been made");
}
