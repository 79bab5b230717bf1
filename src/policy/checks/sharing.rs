//! Refuses a policy in which two limits that name no `budget` would draw on the same counter.
//!
//! Two limits share a counter if they have the same meter and owner keys, and some owner can reach both. The
//! check searches for such an owner one key at a time, using sample values generated from the rules'
//! patterns. A policy is therefore refused only if such an owner really exists.

#[cfg(test)]
mod tests;

use std::{cell::OnceCell, ptr, sync::Arc};

use foldhash::{HashMap, HashSet};
use indexmap::{IndexMap, IndexSet};
use regex::bytes::{Regex, RegexBuilder};
use regex_syntax::hir::Hir;

use crate::policy::{
    Domain, Entry, Limit, Pattern, PolicySet, Problem, Rule, Step,
    budget::scope::groups,
    keys::{KeyType, read_network},
    matching::{
        Level,
        samples::{sample_values, samples_of},
        step::group_patterns,
    },
};

/// Bounds the number of values tried and limits examined, so that loading time stays linear in policy size.
const BASE_WORK: usize = 2_000_000;
const WORK_PER_LIMIT: usize = 32;

/// The values that one key of a limit's owner can have.
enum Part<'p> {
    /// The values for which the level chooses this step.
    Step(&'p Level, &'p Step),
    /// The values that a regex group can capture, as the group's pattern in text and parsed form.
    Group(String, Hir),
}

struct Candidate<'p> {
    rule: &'p Rule,
    limit: &'p Limit,
    parts: Vec<Part<'p>>,
}

/// What two limits must have in common to share a counter: the meter, the store and the owner keys, each with
/// its pattern if it has `share_threshold`.
type CounterKey<'p> = (u128, Option<usize>, Vec<(&'p str, Option<&'p str>)>);

struct OutOfWork;

/// Fails if two limits would share a counter. Returns a warning if the policy is too complex to check.
pub fn check(
    policy: &PolicySet,
    domain: &Domain,
    rules: &[Rule],
) -> Result<Option<Problem>, Problem> {
    if !rules.iter().any(|rule| rule.limits.iter().any(|limit| may_share(rule, limit))) {
        return Ok(None);
    }
    let mut alike = IndexMap::new();
    gather(policy, domain.live_root(), false, &mut Vec::new(), &mut alike);
    gather(policy, &domain.root, true, &mut Vec::new(), &mut alike);
    for all in alike.values_mut() {
        let mut pools = HashSet::default();
        all.retain(|candidate| path_of_pool(candidate).is_none_or(|path| pools.insert(path)));
    }
    let mut work_left = BASE_WORK + WORK_PER_LIMIT * alike.values().map(Vec::len).sum::<usize>();
    for ((.., keys), all) in alike
        .iter()
        .filter(|(_, all)| all.iter().any(|candidate| may_share(candidate.rule, candidate.limit)))
    {
        match find_pair(&Vec::from_iter(all), 0, &mut work_left) {
            Ok(None) => {}
            Ok(Some(pair)) => return Err(refusal(pair, keys)),
            Err(OutOfWork) => {
                let cause = "this limit and too many others have no `budget` to tell whether \
                             any share a counter: name their budgets";
                return Ok(Some(last_step(all[0].rule).origin.problem(cause)));
            }
        }
    }
    Ok(None)
}

/// Returns the path of a `fair` limit with the patterns of its tenant keys blanked out. Rules that differ
/// only in those patterns give tenants of one pool their own `weight`, so they count as one limit.
fn path_of_pool<'p>(
    Candidate { rule, limit, .. }: &Candidate<'p>,
) -> Option<Vec<(&'p str, &'p str)>> {
    let position_of = |&at: &u8| {
        let group = usize::from(at).checked_sub(rule.path.len());
        group.and_then(|number| groups(&rule.path).nth(number)).map_or(at.into(), |group| group.0)
    };
    let tenants: Vec<usize> =
        limit.features.fair.as_ref()?.positions.iter().map(position_of).collect();
    let steps = rule.path.iter().enumerate();
    Some(
        steps
            .map(|(at, step)| {
                (&*step.key, if tenants.contains(&at) { "" } else { step.pattern_text() })
            })
            .collect(),
    )
}

/// Each descriptor matches one rule, so two rules can share a counter only if one owner covers several
/// descriptors. That happens with `by`, or when addresses are grouped into networks.
fn may_share(rule: &Rule, limit: &Limit) -> bool {
    let divides_addresses = |step: &Arc<Step>| {
        matches!(step.key_type, Some(KeyType::Address(_))) && !matches!(step.pattern, Pattern::Any)
    };
    limit.scope.name.is_none()
        && (limit.scope.by.is_some() || rule.path.iter().any(divides_addresses))
}

fn last_step(rule: &Rule) -> &Step {
    &rule.path[rule.path.len() - 1]
}

fn refusal(mut pair: [&Candidate; 2], keys: &[(&str, Option<&str>)]) -> Problem {
    pair.sort_by_key(|candidate| candidate.rule.id);
    let [first, second] = pair.map(|candidate| {
        format!("{:?} under `{}`", candidate.limit.public_name, candidate.rule.label)
    });
    let [at, here] = pair.map(|candidate| &last_step(candidate.rule).origin);
    let keys: Vec<_> = keys.iter().map(|(key, _)| *key).collect();
    here.problem(format!(
        "the limit {second} would draw on the same counter as {first} at {at}, because they have the same kind of \
         algorithm, period and owner keys [{}]. To share it, give both the same `budget` name. To keep them \
         apart, give each a `budget` name of its own",
        keys.join(", ")
    ))
}

/// Adds to `alike` the limits with no `budget` at and below a level: either the shadows or the live ones.
fn gather<'p>(
    policy: &'p PolicySet,
    level: &'p Level,
    of_shadows: bool,
    levels: &mut Vec<&'p Level>,
    alike: &mut IndexMap<CounterKey<'p>, Vec<Candidate<'p>>>,
) {
    levels.push(level);
    for branch in level.branches() {
        if let Some(rule) = branch.rule.map(|id| &policy.rules[id]) {
            let is_wanted =
                |limit: &&Limit| limit.scope.name.is_none() && limit.shadow == of_shadows;
            for limit in rule.limits.iter().filter(is_wanted) {
                let (keys, parts) = owner_of(rule, limit, levels);
                let counter = (limit.scope.meter, limit.store, keys);
                let others: &mut Vec<_> = alike.entry(counter).or_default();
                if !others.last().is_some_and(|above| repeats(rule, limit, above)) {
                    others.push(Candidate { rule, limit, parts });
                }
            }
        }
        if let Some(below) = &branch.below {
            gather(policy, below, of_shadows, levels, alike);
        }
    }
    levels.pop();
}

/// Whether a nested rule repeats a named limit of a rule above it. The two count as one limit.
fn repeats(rule: &Rule, limit: &Limit, above: &Candidate) -> bool {
    let mut steps = above.rule.path.iter().zip(&rule.path);
    above.rule.path.len() < rule.path.len()
        && steps.all(|(a, b)| Arc::ptr_eq(a, b))
        && limit.name.is_some()
        && (&limit.name, limit.rate) == (&above.limit.name, above.limit.rate)
}

/// Returns a limit's owner keys and their parts. A key with `share_threshold` has no part, since its value
/// does not affect the owner.
fn owner_of<'p>(
    rule: &'p Rule,
    limit: &Limit,
    levels: &[&'p Level],
) -> (Vec<(&'p str, Option<&'p str>)>, Vec<Part<'p>>) {
    let all: Vec<u8> = (0..rule.path.len() as u8).collect();
    let (mut keys, mut parts) = (Vec::new(), Vec::new());
    for position in limit.scope.by.as_deref().unwrap_or(&all).iter().map(|&at| usize::from(at)) {
        if let Some(step) = rule.path.get(position) {
            keys.push((&*step.key, step.shared_pattern()));
            parts.extend((!step.share_threshold).then(|| Part::Step(levels[position], step)));
        } else if let Some((at, name)) = groups(&rule.path).nth(position - rule.path.len()) {
            let mut patterns = group_patterns(&rule.path[at].regex_source()).into_iter();
            let pattern = patterns
                .find(|(group, _)| group == name)
                .map_or_else(Hir::empty, |(_, pattern)| pattern);
            keys.push((name, None));
            parts.push(Part::Group(pattern.to_string(), pattern));
        }
    }
    (keys, parts)
}

/// Finds two limits in `all` that one owner can reach. The caller has already established that one owner
/// satisfies all of them in the parts before the index `part`.
fn find_pair<'c, 'p>(
    all: &[&'c Candidate<'p>],
    part: usize,
    work_left: &mut usize,
) -> Result<Option<[&'c Candidate<'p>; 2]>, OutOfWork> {
    let &[first, second, ..] = all else { return Ok(None) };
    if part == first.parts.len() {
        return Ok(Some([first, second]));
    }
    let index = CandidateIndex::of(all, part);
    for values in index.values.values() {
        let mut seen = HashSet::default();
        let some = values.iter().flat_map(|value| index.of_value(value));
        let some: Vec<_> =
            some.filter(|&candidate| seen.insert(ptr::from_ref(candidate))).collect();
        let work = some.len() + values.len() * (1 + index.by_level.len() + index.by_group.len());
        *work_left = work_left.checked_sub(work).ok_or(OutOfWork)?;
        if let Some(pair) = find_pair(&some, part + 1, work_left)? {
            return Ok(Some(pair));
        }
    }
    Ok(None)
}

type Candidates<'c, 'p> = Vec<&'c Candidate<'p>>;

/// Limits indexed by the values that they accept for one part.
#[derive(Default)]
struct CandidateIndex<'c, 'p> {
    /// The sample values to try, grouped by owner. Only an owner that is a network has several.
    values: IndexMap<Vec<u8>, IndexSet<Vec<u8>>>,
    by_value: HashMap<&'p [u8], Candidates<'c, 'p>>,
    /// For each level: one of its steps, which supplies the key, and the limits under each of its steps.
    by_level:
        IndexMap<*const Level, (&'p Level, &'p Step, HashMap<*const Step, Candidates<'c, 'p>>)>,
    by_group: IndexMap<&'c str, (OnceCell<Option<Regex>>, Candidates<'c, 'p>)>,
}

impl<'c, 'p> CandidateIndex<'c, 'p> {
    fn of(all: &[&'c Candidate<'p>], part: usize) -> Self {
        let mut index = Self::default();
        for &candidate in all {
            let list = match &candidate.parts[part] {
                Part::Step(_, Step { pattern: Pattern::Exact(value), .. }) => {
                    index.by_value.entry(value.as_bytes()).or_default()
                }
                &Part::Step(level, step) => {
                    let of_level = index.by_level.entry(level);
                    let (.., by_step) =
                        of_level.or_insert_with(|| (level, step, HashMap::default()));
                    by_step.entry(step).or_default()
                }
                Part::Group(text, _) => &mut index.by_group.entry(text).or_default().1,
            };
            list.push(candidate);
            match &candidate.parts[part] {
                _ if list.len() > 1 => {}
                Part::Step(_, step) => index.add_values(sample_values(step), step.key_type),
                Part::Group(_, pattern) => index.add_values(samples_of(pattern).into(), None),
            }
        }
        index
    }

    fn add_values(&mut self, values: Vec<Vec<u8>>, key_type: Option<KeyType>) {
        for value in values {
            let owner = match key_type {
                Some(KeyType::Address(address)) => {
                    address.normalize(&value).map(|(owner, _)| owner)
                }
                _ => None,
            };
            let network = owner.as_deref().and_then(read_network);
            let ends = network.iter().flat_map(|net| [net.network(), net.broadcast()]);
            let key = owner.filter(|_| network.is_some()).unwrap_or_else(|| value.clone());
            let all = self.values.entry(key).or_default();
            all.extend(ends.map(|end| end.to_string().into()).chain([value]));
        }
    }

    fn of_value(&self, value: &[u8]) -> Candidates<'c, 'p> {
        let of_levels = self.by_level.values().filter_map(|(level, step, by_step)| {
            let entry = Entry::new(step.key.to_string().into(), value.to_vec().into());
            by_step.get(&ptr::from_ref(&*level.choose(&entry)?.step))
        });
        let of_groups = self.by_group.iter().filter_map(|(text, (regex, some))| {
            let build = || RegexBuilder::new(&format!(r"\A(?:{text})\z")).build().ok();
            regex.get_or_init(build).as_ref()?.is_match(value).then_some(some)
        });
        self.by_value
            .get(value)
            .into_iter()
            .chain(of_levels)
            .chain(of_groups)
            .flatten()
            .copied()
            .collect()
    }
}
