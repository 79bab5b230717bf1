//! The status page's search, which filters the rows of each list.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use tonic::Status;

use crate::{
    policy::{PolicySet, is_digest},
    telemetry::shown,
};

const MAX_SEARCH_BYTES: usize = 1_024;
const MAX_RESPELLING_DOMAINS: usize = 64;
pub const ROWS: usize = 100;

/// The first `ROWS` rows of a list, and how many it has in all.
#[derive(Serialize)]
pub struct Listed<T> {
    pub total: usize,
    pub rows: Vec<T>,
}

/// The words of a search, each as a set of spellings. A row matches if it has some spelling of every word.
pub struct Search(Vec<BTreeSet<String>>);

impl Search {
    pub fn text_in(query: &str) -> Result<String, Status> {
        let mut parameters = url::form_urlencoded::parse(query.as_bytes());
        let text = parameters.find(|(key, _)| key == "search").unwrap_or_default().1;
        if text.len() > MAX_SEARCH_BYTES {
            return Err(Status::invalid_argument(format!(
                "`search` has at most {MAX_SEARCH_BYTES} bytes"
            )));
        }
        Ok(text.into())
    }

    pub fn new(text: &str, policy: &PolicySet) -> Self {
        Self(text.split_whitespace().map(|word| spellings(word, policy)).collect())
    }

    pub fn matches<'a>(&self, texts: impl IntoIterator<Item = &'a str>) -> bool {
        if self.0.is_empty() {
            return true;
        }
        let text = plain(&texts.into_iter().collect::<Vec<_>>().join(" "));
        self.0.iter().all(|word| word.iter().any(|spelling| text.contains(spelling)))
    }
}

/// Returns what the user has typed, by each way that a list could show it inexactly, as a digest or cut short. So
/// a click on a row that the search has found can explain the real caller.
pub fn real_values<'t>(text: &'t str, policy: &PolicySet) -> BTreeMap<String, &'t str> {
    let values = text.split_whitespace().flat_map(splits).map(|(_, value)| value);
    let pairs = values.flat_map(|value| shown_forms(value, policy).map(move |form| (form, value)));
    pairs.filter(|(form, _)| is_digest(form.as_bytes()) || form.ends_with('…')).collect()
}

/// A word is a value, or perhaps `key=` and a value.
fn splits(word: &str) -> impl Iterator<Item = (&str, &str)> {
    [0].into_iter().chain(word.find('=').map(|at| at + 1)).map(|at| word.split_at(at))
}

/// Returns the ways that a list could show a value: as typed or normalized, and each of those as a digest.
fn shown_forms(value: &str, policy: &PolicySet) -> impl Iterator<Item = String> + use<> {
    let typed = policy.domains().iter().filter(|domain| !domain.keys.is_empty());
    let respelt =
        typed.take(MAX_RESPELLING_DOMAINS).flat_map(|domain| domain.keys.spellings(value));
    let all = Vec::from_iter(respelt.chain([value.to_owned().into()]));
    all.into_iter().flat_map(|value| [false, true].map(|is_secret| shown(&value, is_secret).into()))
}

fn spellings(word: &str, policy: &PolicySet) -> BTreeSet<String> {
    let forms = splits(word).flat_map(|(key, value)| {
        shown_forms(value, policy).map(move |form| plain(&format!("{key}{form}")))
    });
    forms.chain([plain(word)]).collect()
}

/// Lowercases text and drops backslashes, so that a search ignores letter case and escapes.
fn plain(text: &str) -> String {
    text.to_lowercase().replace('\\', "")
}

impl<T> Listed<T> {
    pub fn of(all: impl IntoIterator<Item = T>) -> Self {
        let mut all = all.into_iter().fuse();
        let rows: Vec<_> = all.by_ref().take(ROWS).collect();
        Self { total: rows.len() + all.count(), rows }
    }

    pub fn map<U>(self, describe: impl FnMut(T) -> U) -> Listed<U> {
        Listed { total: self.total, rows: self.rows.into_iter().map(describe).collect() }
    }
}
