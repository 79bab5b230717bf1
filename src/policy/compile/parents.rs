//! Joins the rules of several files that are the same parent, so that each file can add children under it.

use foldhash::HashMap;
use smallvec::{SmallVec, smallvec};

use crate::policy::yaml::node::Record;

/// The keys that say what a rule matches.
const MATCHING: [&str; 4] = ["key", "value", "cidr", "regex"];

/// A rule, as one file or several have written it.
pub struct Node<'r> {
    /// The one of `parts` that has the rule's limits and settings, if any has.
    pub record: &'r Record<'r>,
    pub parts: SmallVec<[&'r Record<'r>; 1]>,
}

/// Whether the record does nothing but hold children.
fn is_bare_parent(record: &Record) -> bool {
    let is_plain = |key: &str| key == "descriptors" || MATCHING.contains(&key);
    record.records("descriptors").next().is_some()
        && record.fields.iter().all(|field| is_plain(&field.key))
}

/// Returns the rules under `parents`, in order. Rules of different files that match alike become one if `joins`,
/// and at most one is more than a bare parent. Any other pair stays apart, and is refused as a duplicate later.
pub fn children_of<'r>(parents: &[&'r Record<'r>], joins: bool) -> Vec<Node<'r>> {
    let (mut nodes, mut positions) = (Vec::<Node>::new(), HashMap::default());
    for record in parents.iter().flat_map(|parent| parent.records("descriptors")) {
        let position = match joins && parents.len() > 1 {
            true => *positions.entry(MATCHING.map(|key| record.text(key))).or_insert(nodes.len()),
            false => nodes.len(),
        };
        let can_join = |node: &&mut Node| {
            node.parts.last().is_some_and(|last| last.origin.file != record.origin.file)
                && (is_bare_parent(record) || is_bare_parent(node.record))
        };
        match nodes.get_mut(position).filter(can_join) {
            Some(node) => {
                node.parts.push(record);
                node.record = if is_bare_parent(record) { node.record } else { record };
            }
            None => nodes.push(Node { record, parts: smallvec![record] }),
        }
    }
    nodes
}
