//! Checks the compatibility tables against the docs and the list of algorithms.

use super::*;

fn ticks(stores: u8) -> String {
    STORES.iter().map(|(_, bit, _)| tick(stores & bit != 0)).collect()
}

fn tick(is_supported: bool) -> &'static str {
    if is_supported { " yes |" } else { " |" }
}

fn heading(first: &str, columns: impl Iterator<Item = String>) -> String {
    let columns: Vec<_> = columns.collect();
    format!("| {first} | {} |\n|{}\n", columns.join(" | "), "---|".repeat(columns.len() + 1))
}

fn algorithm_table() -> String {
    let features = FEATURES.iter().map(|feature| feature.name.to_owned());
    let mut table = heading("Algorithm", features.chain(STORES.map(|(name, ..)| name.to_owned())));
    for (name, stores) in ALGORITHMS {
        let features: String =
            FEATURES.iter().map(|feature| tick(feature.algorithms.contains(&name))).collect();
        let shown = if name == CLASSIC { name.to_owned() } else { format!("`{name}`") };
        table += &format!("| {shown} |{features}{}\n", ticks(stores));
    }
    table
}

fn feature_table() -> String {
    let stores = STORES.map(|(name, ..)| name.to_owned());
    let mut table = heading("Feature", ["Not with".to_owned()].into_iter().chain(stores));
    let excludes = |a: &Feature, b: &Feature| a.conflicts.iter().any(|(name, _)| *name == b.name);
    for feature in &FEATURES {
        let others =
            FEATURES.iter().filter(|other| excludes(feature, other) || excludes(other, feature));
        let others: Vec<_> = others.map(|other| other.name).collect();
        let stores = feature.not_in.iter().fold(EVERY_STORE, |stores, (bit, _)| stores & !bit);
        table += &format!("| {} | {} |{}\n", feature.name, others.join(", "), ticks(stores));
    }
    table.replace("|  |", "| |")
}

#[test]
fn the_docs_show_these_tables() {
    for table in [algorithm_table(), feature_table()] {
        let docs = include_str!("../../../docs/policy.md");
        assert!(docs.contains(&table), "docs/policy.md must have:\n{table}");
    }
}

#[test]
fn the_tables_name_every_algorithm_and_nothing_that_does_not_exist() {
    let listed = ALGORITHMS.map(|(name, _)| name);
    let known: Vec<_> = [CLASSIC]
        .into_iter()
        .chain(Algorithm::ALL.iter().map(|algorithm| algorithm.name()))
        .collect();
    assert_eq!(listed[..], known);
    for feature in &FEATURES {
        assert!(feature.algorithms.iter().all(|name| listed.contains(name)), "{}", feature.name);
        let exists = |name| FEATURES.iter().any(|other| other.name == name);
        assert!(feature.conflicts.iter().all(|(name, _)| exists(*name)), "{}", feature.name);
    }
}
