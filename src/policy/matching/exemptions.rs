//! Stops a path from escaping its limits by normalizing to the path of an exempt rule (one with no limit).
//!
//! A server may route `/admin/..%2Fhealth` to `/admin`, although it normalizes to `/health`. If `/health` is
//! exempt, such a path gets the next rule that matches it and has a limit.

use std::ptr;

use super::{Branch, Level};
use crate::policy::{Entry, PolicySet, Rule};

impl PolicySet {
    pub fn find_in(&self, root: &Level, entries: &[Entry]) -> Option<&Rule> {
        let found = root.find(entries).map(|id| &self.rules[id]);
        if has_limits(found) || !entries.iter().any(Entry::is_respelt_path) {
            return found;
        }
        self.find_past_exemptions(root, entries)
    }

    fn find_past_exemptions(&self, level: &Level, entries: &[Entry]) -> Option<&Rule> {
        let (entry, rest) = entries.split_first()?;
        let outcome = |branch: &Branch| {
            let found = match &branch.below {
                _ if rest.is_empty() => branch.rule.map(|id| &self.rules[id]),
                Some(below) => self.find_past_exemptions(below, rest),
                None => None,
            };
            (has_limits(found) || branch.step.may_exempt(entry)).then_some(found)
        };
        let closest = level.choose(entry)?;
        let others = level.general_matches(entry).filter(|&other| !ptr::eq(other, closest));
        [closest].into_iter().chain(others).find_map(outcome)?
    }
}

fn has_limits(rule: Option<&Rule>) -> bool {
    rule.is_some_and(|rule| !rule.limits.is_empty())
}
