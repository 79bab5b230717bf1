//! Keeps a shadow rule from switching off the live one that would otherwise match.

use std::sync::Arc;

use crate::policy::{
    Domain, Entry, Limit, PolicySet, Problem, Rule, Step,
    matching::{Level, samples::sample_values},
};

impl Limit {
    /// Whether it is a shadow that applies beside live limits, and never in their place. A classic one
    /// displaces them, as it does in the Go service.
    pub fn is_added_shadow(&self) -> bool {
        self.shadow && !self.is_classic()
    }
}

impl Rule {
    fn has_only(&self, is_wanted: fn(&Limit) -> bool) -> bool {
        !self.limits.is_empty() && self.limits.iter().all(is_wanted)
    }
}

impl Domain {
    /// The rule tree without the shadows that apply beside live limits.
    pub fn live_root(&self) -> &Level {
        self.live_root.as_ref().unwrap_or(&self.root)
    }
}

pub fn live_root(root: &Level, rules: &[Rule]) -> Option<Level> {
    root.without(&|id| rules[id].has_only(Limit::is_added_shadow))
}

impl PolicySet {
    /// Like [`Self::find`], but also returns any shadow rule that matches more closely and applies as well.
    pub fn find_with_shadow(
        &self,
        domain: &Domain,
        entries: &[Entry],
    ) -> (Option<&Rule>, Option<&Rule>) {
        let find = |root: &Level| self.find_in(root, entries);
        let closest = find(&domain.root);
        let Some(live_root) = &domain.live_root else { return (closest, None) };
        let shadow = closest.filter(|rule| rule.has_only(Limit::is_added_shadow));
        match find(live_root) {
            None => (shadow, None),
            live => (live, shadow),
        }
    }
}

/// Warns of each classic shadow that takes the place of a live limit.
pub fn lint(policy: &PolicySet, domain: &Domain) -> Vec<Problem> {
    let is_shadow = |rule: &Rule| rule.has_only(|limit| limit.shadow);
    let is_classic = |rule: &&Rule| is_shadow(rule) && !rule.has_only(Limit::is_added_shadow);
    let rules = || policy.rules.iter().filter(|rule| rule.domain == domain.name);
    let Some(live_root) = rules()
        .find(is_classic)
        .and_then(|_| domain.root.without(&|id| is_shadow(&policy.rules[id])))
    else {
        return Vec::new();
    };
    let live_limits = rules().flat_map(|rule| &*rule.limits).filter(|limit| !limit.shadow);
    let live_names: foldhash::HashSet<_> =
        live_limits.filter_map(|limit| limit.name.as_deref()).collect();
    let warn = |rule: &Rule| {
        let entry = |step: &Arc<Step>| {
            let value = sample_values(step).into_iter().next()?;
            Some(Entry::new(step.key.to_string().into(), value.into()))
        };
        let entries: Option<Vec<_>> = rule.path.iter().map(entry).collect();
        let hidden = entries.and_then(|entries| live_root.find(&entries));
        let hidden = hidden.map(|id| &policy.rules[id]).filter(|live| !live.limits.is_empty());
        let replaced = rule.replaces.iter().find(|replaced| live_names.contains(&*replaced.name));
        let live = hidden.map(|live| &*live.label).or(replaced.map(|replaced| &*replaced.name))?;
        Some(rule.path.last()?.origin.problem(format!(
            "this shadow has no `algorithm`, so it switches the live limit `{live}` off for its callers: \
             give it an `algorithm`, and both will apply"
        )))
    };
    rules().filter(is_classic).filter_map(warn).collect()
}

#[cfg(test)]
mod tests {
    use crate::policy::testing::{entries, rules};

    const LIVE: &str = "rate_limit: { name: live, algorithm: sliding_log, limit: 3, per: 1d }";
    const SHADOW: &str =
        "shadow_mode: true, rate_limit: { algorithm: sliding_log, limit: 1, per: 1d }";

    #[test]
    fn a_shadow_hides_no_live_rule_at_any_depth() {
        let policy = rules(&format!(
            "- {{ key: user, {LIVE}, descriptors: [{{ key: path, {LIVE} }}] }}\n\
             - {{ key: user, value: 'bot-*', {SHADOW} }}\n\
             - {{ key: user, value: ada, descriptors: [{{ key: path, value: /a, {SHADOW} }}] }}\n\
             - {{ key: user, value: exempt }}\n\
             - {{ key: other, {SHADOW} }}"
        ));
        for (descriptor, expected) in [
            ("user=bot-1", [Some("user"), Some("user=bot-*")]),
            ("user=bot-1,path=/a", [Some("user,path"), None]),
            ("user=ada", [Some("user"), None]),
            ("user=ada,path=/a", [Some("user,path"), Some("user=ada,path=/a")]),
            ("user=exempt", [None, None]),
            ("other=x", [Some("other"), None]),
        ] {
            let found = policy.find_with_shadow(&policy.domains()[0], &entries(descriptor));
            let labels = <[_; 2]>::from(found).map(|rule| rule.map(|rule| &*rule.label));
            assert_eq!(labels, expected, "{descriptor}");
        }
        assert_eq!(policy.warnings, []);
    }

    #[test]
    fn a_classic_shadow_that_displaces_a_live_limit_is_pointed_out() {
        let classic = "shadow_mode: true, rate_limit: { unit: day, requests_per_unit: 1";
        for (rule, warning) in [
            (format!("key: user, value: 'bot-*', {classic} }}"), Some("limit `user` off")),
            (
                format!("key: b, {classic}, replaces: [{{ name: live }}] }}"),
                Some("limit `live` off"),
            ),
            (format!("key: b, {classic} }}"), None),
            ("key: b, shadow_mode: true, rate_limit: { unlimited: true }".into(), Some("is live")),
        ] {
            let warnings = rules(&format!("- {{ key: user, {LIVE} }}\n- {{ {rule} }}")).warnings;
            assert_eq!(warnings.len(), warning.iter().len(), "{rule}");
            assert!(
                warnings.iter().zip(warning).all(|(problem, words)| problem.cause.contains(words))
            );
        }
    }
}
