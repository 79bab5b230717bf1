//! Errors and warnings about a policy, with their file and line.

use std::{fmt, sync::Arc};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub file: Arc<str>,
    /// 0 stands for the whole file.
    pub line: usize,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            0 => write!(f, "{}", self.file),
            line => write!(f, "{}:{line}", self.file),
        }
    }
}

impl Origin {
    pub fn problem(&self, cause: impl Into<String>) -> Problem {
        Problem { origin: self.clone(), cause: cause.into() }
    }
}

/// An error, or a warning.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{origin}: {cause}")]
pub struct Problem {
    pub origin: Origin,
    pub cause: String,
}

/// The errors of several files, a line each.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))]
pub struct Problems(pub Vec<Problem>);

/// Returns a hint for a word that is not in `known`: the closest match if there is a good one, or else a
/// list.
pub fn suggest<'a>(word: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    let word = format!("{word:.128}").to_lowercase().replace(['-', ' '], "_");
    let score = |candidate: &'a str| (similarity(&word, &candidate.to_lowercase()), candidate);
    match known.clone().map(score).max_by(|(a, _), (b, _)| a.total_cmp(b)) {
        Some((score, candidate)) if score > 0.82 => format!("did you mean `{candidate}`?"),
        Some(_) => format!("expected one of {}", known.take(24).collect::<Vec<_>>().join(", ")),
        None => "none is defined".to_owned(),
    }
}

/// Jaro-Winkler scores one typo in a short word too low, so that case gets a floor.
fn similarity(word: &str, other: &str) -> f64 {
    let one_typo = word.len() > 2 && strsim::damerau_levenshtein(word, other) == 1;
    strsim::jaro_winkler(word, other).max(if one_typo { 0.85 } else { 0.0 })
}
