//! Explains a match: lists the steps that a descriptor matches and, if they lead to no rule, says why.

use std::sync::Arc;

use super::{Branch, Level};
use crate::policy::{Domain, Entry, Pattern, PolicySet, Step, problem::suggest};

const MAX_REORDERED: usize = 8;
const MAX_LISTED: usize = 8;

pub struct Trail<'p> {
    /// The step that each entry matched, up to the first entry that matched none.
    pub steps: Vec<&'p Arc<Step>>,
    /// Why no rule applies, if none does.
    pub miss: Option<String>,
}

impl PolicySet {
    pub fn trail(&self, domain: &[u8], entries: &[Entry]) -> Trail<'_> {
        let Some(domain) = self.domain(domain) else {
            let name = String::from_utf8_lossy(domain);
            let known = self.domains().iter().map(|domain| &*domain.name);
            return Trail {
                steps: Vec::new(),
                miss: Some(format!("there is no domain {name:?}: {}", hint(&name, known))),
            };
        };
        if let Some(rule) = self.find(domain, entries) {
            return Trail { steps: rule.path.iter().collect(), miss: None };
        }
        let is_live = domain.live_root().find(entries).is_some();
        let mut level = Some(if is_live { domain.live_root() } else { &domain.root });
        let mut branches = Vec::<&Branch>::new();
        while let Some(branch) =
            level.zip(entries.get(branches.len())).and_then(|(level, entry)| level.choose(entry))
        {
            level = branch.below.as_deref();
            branches.push(branch);
        }
        let steps = branches.iter().map(|branch| &branch.step).collect();
        if branches.len() == entries.len()
            && branches.last().is_some_and(|last| last.rule.is_some())
        {
            let cause = "this rule is `unlimited`, so it does not match a path that had to be \
                         normalized, and no other rule matches";
            return Trail { steps, miss: Some(cause.into()) };
        }
        let cause = match (entries.get(branches.len()), level) {
            (Some(entry), Some(level)) => why_not_chosen(level, entry),
            (Some(_), None) => format!(
                "the descriptor is too deep: this rule has no level below entry {}",
                branches.len()
            ),
            (None, Some(level)) => format!(
                "the descriptor is too shallow: the next entry must be {}",
                list_steps(level.steps())
            ),
            (None, None) => "this rule has no limit".to_owned(),
        };
        let order = matching_order(self, domain, entries)
            .map(|keys| format!("the entries are in the wrong order: they match as {keys}"));
        let miss = order.unwrap_or_else(|| cause + &hidden_match_note(domain, &branches, entries));
        Trail { steps, miss: Some(miss) }
    }
}

fn why_not_chosen(level: &Level, entry: &Entry) -> String {
    let key = String::from_utf8_lossy(&entry.key);
    let value = String::from_utf8_lossy(entry.matched_value());
    let same_key = || level.steps().filter(|step| *step.key == key);
    if same_key().next().is_none() {
        let keys: indexmap::IndexSet<_> = level.steps().map(|step| &*step.key).collect();
        return match keys.iter().find(|other| other.eq_ignore_ascii_case(&key)) {
            Some(other) => format!("keys are case-sensitive: {key:?} is not `{other}`"),
            None => {
                format!("no rule here has the key {key:?}: {}", hint(&key, keys.iter().copied()))
            }
        };
    }
    let is_alike = |step: &&Step| matches!(&step.pattern, Pattern::Exact(exact) if exact.eq_ignore_ascii_case(value.trim()));
    match same_key().find(is_alike) {
        Some(step) => format!("values must match in letter case and spaces: the rule is `{step}`"),
        None => {
            format!("no rule for `{key}` takes this value: there is {}", list_steps(same_key()))
        }
    }
}

/// Like [`suggest`], but points out white space at either end, which is hard to see.
fn hint<'a>(word: &str, mut known: impl Iterator<Item = &'a str> + Clone) -> String {
    let all = known.clone();
    match known.find(|other| *other == word.trim()) {
        Some(other) if word.starts_with(other) => format!("it has a space after `{other}`"),
        Some(other) => format!("it has a space before `{other}`"),
        None => suggest(word, all),
    }
}

/// There is no backtracking, so a specific rule can hide a general one that would have matched.
fn hidden_match_note(domain: &Domain, chosen: &[&Branch], entries: &[Entry]) -> String {
    let levels =
        [Some(&domain.root)].into_iter().chain(chosen.iter().map(|branch| branch.below.as_deref()));
    let hidden = levels.zip(chosen).enumerate().find_map(|(depth, (level, chosen))| {
        let general = level?.catch_all(&entries[depth].key)?;
        let rest = &entries[depth + 1..];
        let matches =
            if rest.is_empty() { general.rule } else { general.below.as_ref()?.find(rest) };
        matches.map(|_| {
            format!(
                "; `{}` at {} would match, but `{}` wins and there is no backtracking",
                general.step, general.step.origin, chosen.step
            )
        })
    });
    hidden.unwrap_or_default()
}

/// Returns the label of a rule that the entries would match in a different order.
fn matching_order(policy: &PolicySet, domain: &Domain, entries: &[Entry]) -> Option<String> {
    fn arrange(level: &Level, placed: &mut Vec<Entry>, left: &[Entry]) -> bool {
        (0..left.len()).any(|index| {
            let Some(branch) = level.choose(&left[index]) else { return false };
            let others = [&left[..index], &left[index + 1..]].concat();
            placed.push(left[index].clone());
            let found = match &branch.below {
                _ if others.is_empty() => branch.rule.is_some(),
                below => below.as_ref().is_some_and(|below| arrange(below, placed, &others)),
            };
            placed.truncate(placed.len() - usize::from(!found));
            found
        })
    }
    let mut placed = Vec::new();
    let found = entries.len() <= MAX_REORDERED && arrange(&domain.root, &mut placed, entries);
    Some(policy.find(domain, &placed).filter(|_| found)?.label.to_string())
}

fn list_steps<'a>(mut steps: impl Iterator<Item = &'a Step>) -> String {
    let shown: Vec<_> = steps.by_ref().take(MAX_LISTED).map(|step| format!("`{step}`")).collect();
    match steps.count() {
        0 => shown.join(" or "),
        more => format!("{} or one of {more} more", shown.join(", ")),
    }
}
